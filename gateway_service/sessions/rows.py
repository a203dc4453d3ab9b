"""Shares a session's sampled tokens out among its rows, so that each is trained in exactly one."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from client_sdk.records import UNSELECTED, Kind
from gateway_service.sessions.tree import Tree
from gateway_service.sessions.turns import Turn


class Share(NamedTuple):
    leaf: Turn
    kind: Kind
    trains_from: int
    """An offset in the row's `response_ids`. Other rows train the sampled tokens before it, if any does."""
    trained_tokens: int


def share_out(
    tree: Tree, leaves: Sequence[tuple[Turn, Kind]], selected: Collection[str]
) -> tuple[list[Share], dict[str, int]]:
    """Those of the `selected` kinds, and by reason the sampled tokens that none of them trains."""
    claims = _Claims(tree)
    # No export holds a row with a stray placeholder, so the tokens that it shares go to another.
    by_claim = sorted(leaves, key=lambda found: found[0].stray_placeholder)
    by_leaf = {leaf.id: claims.share(leaf, kind) for leaf, kind in by_claim}
    shares = [by_leaf[leaf.id] for leaf, _ in leaves]
    frozen = {leaf.agent for leaf, kind in leaves if kind == "frozen"}
    dropped: Counter[str] = Counter()
    for turn in tree.turns.values():
        reason = "frozen" if turn.agent in frozen else "wrong_stop_token"
        dropped[reason] += turn.sampled_tokens - claims.trained.get(turn.id, 0)
    dropped[UNSELECTED] = sum(share.trained_tokens for share in shares if share.kind not in selected)
    return [share for share in shares if share.kind in selected], dict(+dropped)


class _Claims:
    def __init__(self, tree: Tree) -> None:
        self._turns = tree.turns
        self.trained: dict[str, int] = {}
        """For each turn that a row has claimed, how many of its first sampled tokens."""
        self._ends: dict[str, int] = {}
        for turn in tree.turns.values():
            self._ends[turn.id] = turn.sampled_tokens
            if turn.parent_id:
                self._ends[turn.id] += self._ends[turn.parent_id] - turn.drops_last_id + turn.context_tokens

    def share(self, leaf: Turn, kind: Kind) -> Share:
        """Takes what no earlier row has: any rest of the last turn that it shares, and those after it."""
        if kind == "frozen":
            return Share(leaf, kind, self._ends[leaf.id], 0)
        turn, held, taken = leaf, leaf.sampled_tokens, 0
        while turn.id not in self.trained:
            self.trained[turn.id] = held
            taken += held
            if turn.parent_id is None:
                return Share(leaf, kind, 0, taken)
            parent = self._turns[turn.parent_id]
            turn, held = parent, parent.sampled_tokens - turn.drops_last_id
        before = self.trained[turn.id]
        self.trained[turn.id] = max(held, before)
        start = self._ends[turn.id] - turn.sampled_tokens
        return Share(leaf, kind, start + min(held, before), taken + max(0, held - before))
