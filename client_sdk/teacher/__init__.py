"""A teacher's logprobs of a batch's trained tokens, for on-policy distillation."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator

from client_sdk.batch import Batch
from client_sdk.columns import SAMPLING_MASK, TEACHER_LOGPROBS
from client_sdk.errors import RolloutError
from client_sdk.formats.values import counted
from client_sdk.records import Trajectory
from client_sdk.running.control import PATIENCE_SECONDS
from client_sdk.teacher.apis import Question, api_of
from client_sdk.teacher.link import Link
from client_sdk.teacher.vocabulary import require_same_vocabulary
from client_sdk.terminal import counting_bar

logger = logging.getLogger(__name__)


async def score_tokens(
    batch: Batch,
    url: str,
    *,
    api_key: str | None = None,
    concurrency: int = 16,
    timeout: float = 600,
    patience: float = PATIENCE_SECONDS,
    check_vocabulary: bool = True,
    progress: bool = True,
) -> None:
    """Sets each row's `teacher_logprobs` from the engine at `url`: SGLang, vLLM or the embedded one.

    They are at temperature 1, whatever the rows were sampled at. If it raises, no row has changed.
    A request may take `timeout` seconds, and one that fails is repeated for `patience` seconds.
    """
    _check_arguments(batch, concurrency, timeout, patience)
    rows = dict(_named_rows(batch))
    asked = {name: row for name, row in rows.items() if is_asked_about(row)}
    scores: dict[str, list[float]] = {}
    async with Link(url, api_key, timeout, patience) as link:
        api = await api_of(link)
        if check_vocabulary and asked:
            await require_same_vocabulary(link, batch.vocabulary, asked.values())
        with counting_bar("Rows", len(asked), shown=progress) as advance:

            async def score(name: str) -> None:
                try:
                    scores[name] = await api.score(link, Question.about(asked[name]))
                except RolloutError as error:
                    raise type(error)(f"Cannot score {name}, so no row has changed. {error}") from None
                advance("")

            # Longest first, so that a row that the teacher has no room for fails the call at once.
            await _each(sorted(asked, key=lambda name: -_length(asked[name])), score, concurrency)
    for name, row in rows.items():
        _set_scores(row, scores.get(name))
    _warn(list(rows.values()))


def is_asked_about(row: Trajectory) -> bool:
    return any(row.response_mask) and not row.stray_placeholder


def _check_arguments(batch: object, concurrency: object, timeout: float, patience: float) -> None:
    if not isinstance(batch, Batch):
        raise TypeError(
            f"score_tokens takes a Batch, not {type(batch).__name__}. "
            "Make one with Batch.load(path) or Batch.from_groups(groups, vocabulary)."
        )
    if not isinstance(concurrency, int) or concurrency < 1:
        raise ValueError(f"concurrency must be a whole number from 1 up, not {concurrency!r}")
    if not timeout > 0:
        raise ValueError(f"timeout must be above 0, not {timeout!r}")
    if not patience >= 0:
        raise ValueError(f"patience must be 0 or more, not {patience!r}")


def _named_rows(batch: Batch) -> Iterator[tuple[str, Trajectory]]:
    for index, episode in enumerate(batch.episodes):
        for number, row in enumerate(episode.trajectories):
            yield f"row {number} of episode {index}", row


def _length(row: Trajectory) -> int:
    return len(row.prompt_ids) + len(row.response_ids)


async def _each(names: list[str], work: Callable[[str], Awaitable[None]], concurrency: int) -> None:
    """The first failure ends the others."""
    left = iter(names)

    async def go_on() -> None:
        for name in left:
            await work(name)

    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(min(concurrency, len(names))):
                tasks.create_task(go_on())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


def _set_scores(row: Trajectory, scores: list[float] | None) -> None:
    # A new dict, since a copy of the row may share the old one.
    row.columns = {name: items for name, items in row.columns.items() if name != TEACHER_LOGPROBS.name}
    if not row.stray_placeholder:
        values = iter(scores or ())
        row.columns[TEACHER_LOGPROBS.name] = [next(values) if mask else 0.0 for mask in row.response_mask]


def _warn(rows: list[Trajectory]) -> None:
    if strays := sum(row.stray_placeholder for row in rows):
        logger.warning("No teacher_logprobs for %s with a stray image placeholder.", counted(strays, "row"))
    if masked := sum(SAMPLING_MASK.name in row.columns for row in rows):
        logger.warning(
            "teacher_logprobs are over the whole vocabulary, but the response_logprobs of %s are within "
            "sampling masks. Compare the teacher with the student's logprobs over the whole vocabulary.",
            counted(masked, "row"),
        )
    trained = (turn for row in rows for turn in row.turns if any(row.response_mask[turn.start : turn.end]))
    # Greedy sampling reports its logprobs at temperature 1 too.
    if others := sorted({turn.sampling.temperature or 1.0 for turn in trained} - {1.0}):
        logger.warning(
            "teacher_logprobs are at temperature 1, but some response_logprobs are at %s. "
            "Compare the teacher with the student's logprobs at temperature 1, or sample at 1.",
            ", ".join(f"{value:g}" for value in others[:5]),
        )
