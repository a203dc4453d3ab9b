"""Holds the rows against the engines' journals and the agents' receipts."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import accumulate

from tools.chaos.evidence import extended, prefix_of


@dataclass
class Verdict:
    """Each list holds ids of replies, or of sessions where the fault is in no one reply."""

    lost: list = field(default_factory=list)
    wrong: list = field(default_factory=list)
    trained_twice: list = field(default_factory=list)
    left_behind: list = field(default_factory=list)
    """Once for each token that was sampled from weights after the push of later ones had returned."""
    tokens: int = 0
    undelivered: Counter = field(default_factory=Counter)
    """Replies that were stored but never reached their agent, by the kind of their row."""


def check(rows_by_session, receipts, steps, left_behind, decode):
    """`left_behind` has, for each version of the weights, the time from which it must not sample."""
    checker, received = Checker(steps, left_behind, decode), defaultdict(dict)
    for receipt in receipts:
        received[receipt.session_id][receipt.id] = receipt
    for session_id in rows_by_session.keys() | received.keys():
        checker.check_session(session_id, rows_by_session.get(session_id, []), received[session_id])
    return checker.verdict


class Checker:
    def __init__(self, steps, left_behind, decode):
        self.verdict = Verdict()
        self._decode = decode
        self._trained = set()
        self._sampled = {(*token, step.version) for step in steps for token in _sampled_tokens(step)}
        late = (step for step in steps if step.time > left_behind.get(step.version, math.inf))
        self._left_behind = {token for step in late for token in _sampled_tokens(step)}

    def check_session(self, session_id, rows, receipts):
        trained = {}
        for row in rows:
            tokens = _trained_tokens(row)
            for turn in row.turns:
                if own := [tokens.pop(at) for at in range(turn.start, turn.end) if at in tokens]:
                    trained[turn.id] = row.kind
                    self._check_turn(row, turn, own, receipts.get(turn.id))
            if tokens:
                self.verdict.wrong.append(session_id)
        # A reply that an agent went on from, filed as superseded, would never reach the trainer.
        self.verdict.lost += [id for id in receipts if trained.get(id) in (None, "superseded")]
        self.verdict.undelivered.update(kind for id, kind in trained.items() if id not in receipts)

    def _check_turn(self, row, turn, tokens, receipt):
        self.verdict.tokens += len(tokens)
        if not self._trained.isdisjoint(tokens):
            self.verdict.trained_twice.append(turn.id)
        self._trained.update(tokens)
        # Whatever label the row gives them.
        self.verdict.left_behind += [turn.id for token in tokens if token[:-1] in self._left_behind]
        exact = len(tokens) == turn.end - turn.start and self._sampled.issuperset(tokens)
        if not exact or (receipt and not self._is_what_the_agent_saw(row, turn, receipt)):
            self.verdict.wrong.append(turn.id)

    def _is_what_the_agent_saw(self, row, turn, receipt):
        context = self._decode(row.prompt_ids + row.response_ids[: turn.start])
        reply = self._decode(row.response_ids[turn.start : turn.end])
        asked = f"<|im_end|>\n<|im_start|>user\n{receipt.question}<|im_end|>\n<|im_start|>assistant\n"
        return context.endswith(asked) and reply == f"{receipt.text}<|im_end|>"


def _prefixes(prefix, ids):
    """For each id, the hash of all before it."""
    return list(accumulate(ids, extended, initial=prefix))[:-1]


def _sampled_tokens(step):
    return zip(_prefixes(step.prefix, step.ids), step.ids, step.logprobs, strict=True)


def _trained_tokens(row):
    """By position: all that went before the token, the token, its logprob and its weights."""
    spans = (span for turn in row.turns for span in turn.weight_versions)
    versions = {at: span.version for span in spans for at in range(span.start, span.end)}
    prefixes = _prefixes(prefix_of(row.prompt_ids), row.response_ids)
    tokens = zip(prefixes, row.response_ids, row.response_logprobs, strict=True)
    return {at: (*token, versions.get(at)) for at, token in enumerate(tokens) if row.response_mask[at]}
