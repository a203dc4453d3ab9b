"""Where an episode's time went, from the times of its turns. The viewer's timing.js has the same rules."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from client_sdk.episode import Episode
from client_sdk.formats.calls import functions_called
from client_sdk.records import RecordedTurn, Trajectory
from client_sdk.rows.lazy import peek
from client_sdk.terminal.places import turn_places

SLACK_SECONDS = 0.005
"""Totals are rounded to milliseconds, so a smaller difference means nothing."""


@dataclass(eq=False)
class Bar:
    """A turn, as the first row that holds it has it."""

    turn: RecordedTurn
    row: int
    number: int
    agent: str | None
    tools: str
    """The names of those that its reply called."""
    start: float
    seconds: float
    wait: float = 0.0
    """From its end to the turn that followed it."""

    @property
    def end(self) -> float:
        return self.start + self.seconds


class Timing:
    """Times count from the start of the first turn."""

    def __init__(self, episode: Episode) -> None:
        self.bars, self.untimed = _bars(episode.trajectories)
        self.span = max((bar.end for bar in self.bars), default=0.0)
        self.between: dict[str, float] = defaultdict(float)
        """The time in which no turn was under way, by the tools that had been called."""
        self.skewed = False
        """Whether the times cannot all be of one clock."""
        self._follow_turns()
        self.gaps = sum(self.between.values())
        self.model, self.other = self.span - self.gaps, self.gaps
        self.undrawn = 0.0
        """The model time of turns whose rows were not kept."""
        self.may_lack_replies = episode.status != "ok" or bool(episode.incidents)
        """A request that never got its reply is no turn, so its time is not the model's."""
        self.has_totals = False
        if episode.model_seconds is not None and episode.other_seconds is not None:
            undrawn = episode.model_seconds - self.model
            self.undrawn = undrawn if undrawn > SLACK_SECONDS else 0.0
            self.model, self.other, self.has_totals = episode.model_seconds, episode.other_seconds, True
            self.skewed |= self.span > self.model + self.other + SLACK_SECONDS

    @property
    def is_whole(self) -> bool:
        """Whether the gaps between the bars are what they seem."""
        return not (self.skewed or self.undrawn or self.untimed)

    def _follow_turns(self) -> None:
        """A turn follows its parent, unless an earlier one did. Then it follows the last turn to end."""
        by_id = {bar.turn.id: bar for bar in self.bars}
        unfollowed, last = dict(by_id), None
        for bar in self.bars:
            parent_id = bar.turn.parent_id or ""
            if parent_id in by_id and bar.start < by_id[parent_id].end - SLACK_SECONDS:
                self.skewed = True
            before = unfollowed.pop(parent_id, None)
            if last and bar.start > last.end:
                before = before or last
                self.between[before.tools] += bar.start - last.end
            if before:
                before.wait = max(before.wait, bar.start - before.end)
            if not last or bar.end >= last.end:
                last = bar

    def lanes(self) -> list[list[Bar]]:
        """A row's turns stay in one lane. Rows share a lane if they are one agent's and do not overlap."""
        by_row = attrgetter("row")
        rows = [list(bars) for _, bars in groupby(sorted(self.bars, key=by_row), by_row)]
        lanes: list[list[Bar]] = []
        for bars in sorted(rows, key=lambda bars: bars[0].start):
            first = bars[0]
            free = (lane for lane in lanes if lane[-1].end <= first.start and lane[-1].agent == first.agent)
            if lane := next(free, None):
                lane += bars
            else:
                lanes.append(bars)
        return sorted(lanes, key=lambda lane: min(map(by_row, lane)))


def _bars(rows: list[Trajectory]) -> tuple[list[Bar], int]:
    """In the order in which they began, and the number of turns that have no times."""
    bars, places = [], turn_places(rows)
    for index, of_row in groupby(places.values(), attrgetter("row_index")):
        messages = peek(rows[index], "messages")
        for number, _, row, turn in of_row:
            if turn.began_at is not None and turn.seconds is not None:
                at = turn.message_index
                tools = _tools(messages[at]) if at is not None and at < len(messages) else ""
                bars.append(Bar(turn, index, number, row.agent, tools, turn.began_at, turn.seconds))
    origin = min((bar.start for bar in bars), default=0.0)
    for bar in bars:
        bar.start -= origin
    return sorted(bars, key=attrgetter("start")), len(places) - len(bars)


def _tools(reply: dict[str, object]) -> str:
    return " + ".join(sorted({str(function["name"]) for function in functions_called(reply)}))
