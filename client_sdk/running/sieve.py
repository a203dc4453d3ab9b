"""Which finished groups go to the trainer, and when to stop trying."""

import inspect
from collections.abc import Awaitable, Callable

from client_sdk.batch import Batch
from client_sdk.episode import Group, failed_unscored
from client_sdk.errors import BatchFailed
from client_sdk.running.options import require_count

Keep = Callable[[Group], bool | Awaitable[bool]]


class Sieve:
    """With an endless source, a broken runner or a task that is too hard would otherwise spin for ever."""

    def __init__(self, keep: Keep | None, give_up_after: int) -> None:
        if keep is not None and not callable(keep):
            raise TypeError(f"keep must be a function of a group, not {keep!r:.80}")
        require_count(give_up_after, "give_up_after")
        self._keep = keep
        self._give_up_after = give_up_after
        self._barren = 0

    async def keeps(self, group: Group) -> bool:
        kept = self._keep is None or self._keep(group)
        if inspect.isawaitable(kept):
            kept = await kept
        failed = has_failed(group)
        self._barren = 0 if kept and not failed else self._barren + 1
        if self._barren >= self._give_up_after:
            last = group.episodes[0].error if failed else f"its rewards were {group.rewards}"
            cause = f"{self._barren} groups in a row failed or were not kept (see give_up_after)"
            raise BatchFailed(f"{cause}. The last: {last}", Batch(group.episodes))
        return bool(kept)


def has_failed(group: Group) -> bool:
    return all(map(failed_unscored, group.episodes))
