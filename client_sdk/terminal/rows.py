"""An episode's rows: which of them are printed, and what is said of each."""

from collections.abc import Container, Mapping, Sequence
from itertools import compress
from statistics import fmean

from client_sdk.columns import SAMPLING_MASK
from client_sdk.formats.numbers import fixed
from client_sdk.formats.values import counted
from client_sdk.records import Trajectory, TurnSpan, Vocabulary
from client_sdk.rows.lazy import token_count, trained_count
from client_sdk.terminal.forks import print_fork
from client_sdk.terminal.places import Place
from client_sdk.terminal.screen import Screen, number, one_line, signed
from client_sdk.terminal.tokens import print_tokens

PRINTED_ROWS = 5
LISTED_ROWS = 10
TURNS_AT_EACH_END = 3


def rows_to_print(rows: Sequence[Trajectory]) -> list[int]:
    """The first of each kind and agent go before any second."""
    firsts: dict[tuple[str, str | None], int] = {}
    for index, row in enumerate(rows):
        firsts.setdefault((row.kind, row.agent), index)
    return sorted(list(dict.fromkeys([*firsts.values(), *range(len(rows))]))[:PRINTED_ROWS])


def list_rows(screen: Screen, rows: dict[int, Trajectory], *, scored: bool) -> None:
    """Those that are not printed, by their index."""
    screen.say(f"{counted(len(rows), 'more row')}. --row N prints one, and --full prints all.", "bold")
    for index in list(rows)[:LISTED_ROWS]:
        screen.say(_heading(rows[index], index, scored=scored))
    if rest := list(rows.values())[LISTED_ROWS:]:
        tokens = counted(sum(map(token_count, rest)), "token")
        screen.say(f"... and {len(rest)} more, with {tokens}", "dim")


def print_row(
    screen: Screen,
    row: Trajectory,
    vocabulary: Vocabulary,
    *,
    scored: bool,
    index: int | None = None,
    told: Container[str] = (),
    abridged: bool = False,
    places: Mapping[str, Place] = {},
) -> None:
    """`told` has the ids of the turns whose facts were printed with another row.

    If `abridged`, a long row is printed without the turns in its middle. `places` is from `turn_places`.
    """
    screen.say(_heading(row, index, scored=scored), "bold")
    if row.stray_placeholder:
        screen.tell(
            "note", "The model sampled an image's placeholder, so exports leave this row out.", "yellow"
        )
    if row.kind == "frozen":
        screen.tell("note", "This agent is frozen: its replies are recorded, and never trained.", "dim")
    if extras := _extras(row):
        screen.tell("has", ", ".join(extras))
    kept = TURNS_AT_EACH_END
    middle = row.turns[kept:-kept] if abridged and len(row.turns) > 3 * kept else []
    skipped = {turn.id for turn in middle}
    for place, turn in enumerate(row.turns, 1):
        if turn.id in told or turn.id in skipped:
            continue
        if turn.fork:
            print_fork(screen, turn.fork, Place(place, index, row, turn), places, vocabulary)
        if facts := _turn_facts(turn, full=screen.full):
            screen.tell(f"turn {place}", ", ".join(facts))
    replies = _kind_of_replies(row, scored=scored)
    rest = 0
    if middle:
        cut, rest = (len(row.prompt_ids) + turn.end for turn in (row.turns[kept - 1], middle[-1]))
        print_tokens(screen, row, vocabulary, replies, slice(cut))
        screen.say(f"... {len(middle)} more turns. --row {index} prints them ...", "dim")
    print_tokens(screen, row, vocabulary, replies, slice(rest, None))


def _heading(row: Trajectory, index: int | None, *, scored: bool) -> str:
    owner = "" if row.agent is None else f" of {one_line(row.agent)}"
    place = "" if index is None else f"row {index}, "
    size = f"{counted(row.num_turns, 'turn')}, {counted(token_count(row), 'token')}"
    return f"{row.kind} row{owner}: {place}{size}, {_use(row, scored=scored)}"


def _is_unpaid(row: Trajectory) -> bool:
    return row.agent is not None and row.reward_score is None


def _is_masked(row: Trajectory) -> bool:
    return bool(row.turns) and not trained_count(row)


def _kind_of_replies(row: Trajectory, *, scored: bool) -> str:
    if row.kind == "frozen":
        return "frozen"
    is_untrained = row.stray_placeholder or _is_masked(row) or (scored and _is_unpaid(row))
    return "sampled" if is_untrained else "trained"


def _use(row: Trajectory, *, scored: bool) -> str:
    count = trained_count(row)
    if row.kind == "frozen":
        return "none trained"
    if scored and _is_unpaid(row):
        return "none trained, since its agent has no reward"
    if row.finished is False and _is_masked(row):
        return "none trained, since the episode is unfinished (mask_unfinished_episode)"
    if row.stray_placeholder:
        return f"{count} sampled, but left out of exports"
    if not scored:
        return f"{count} trainable, but the episode is unscored"
    if row.agent is None:
        return f"{count} trained"
    return f"{count} trained, reward {number(row.reward_score)}, advantage {signed(row.advantage)}"


def _extras(row: Trajectory) -> list[str]:
    extras = []
    if row.images:
        extras.append(counted(len(row.images), "image"))
    if experts := row.packed_experts:
        extras.append(f"routed experts ({experts.per_token} a token in {counted(experts.layers, 'layer')})")
    if SAMPLING_MASK.name in row.columns:
        extras.append("sampling masks")
    if row.teacher_logprobs is not None:
        trained = list(compress(row.teacher_logprobs, row.response_mask))
        extras.append(f"teacher logprobs (mean {number(fmean(trained) if trained else None)})")
    return extras


def _turn_facts(turn: TurnSpan, *, full: bool) -> list[str]:
    facts = []
    if turn.reward is not None:
        facts.append(f"reward {number(turn.reward)}")
    if turn.advantage is not None:
        facts.append(f"advantage {signed(turn.advantage)}")
    if full and turn.seconds is not None:
        facts.append(f"{fixed(turn.seconds, 3)} s")
    if full and turn.cached_tokens is not None:
        facts.append(counted(turn.cached_tokens, "cached token"))
    if full and turn.weight_versions:
        facts.append("weights " + " then ".join(one_line(span.version) for span in turn.weight_versions))
    return facts + [note for note in turn.notes if full or note == "malformed_call"]
