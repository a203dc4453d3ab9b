"""A run's figures, and what is wrong with it."""

from itertools import accumulate

from tools.chaos.evidence import TURNS
from tools.chaos.rewards import wrongly_rewarded


def report(outcome):
    """Gives the text, and the problems: a run that has none has passed."""
    verdict, receipts, expected = outcome.verdict(), outcome.receipts, len(outcome.episodes) * TURNS
    hits = [(fault, fault.count_hits()) for fault in outcome.faults.struck]
    turns = {turn.id: turn for rows in outcome.rows.values() for row in rows for turn in row.turns}
    found = {
        "Lost": verdict.lost,
        "Wrong": verdict.wrong,
        "Trained twice": verdict.trained_twice,
        "Wrong rewards": wrongly_rewarded(outcome.episodes, receipts),
        "Episodes with no reward": [one.session_id for one in outcome.episodes if not one.scored],
    }
    figures = {
        "Sessions": len(outcome.episodes),
        "Seconds": round(outcome.seconds),
        "Most turns in the engines at once": _most_at_once(outcome.steps),
        "Replies received": len(receipts),
        "  after a retry by the client": sum(receipt.retries > 0 for receipt in receipts),
        "  after a cut stream": sum(receipt.cut_streams > 0 for receipt in receipts),
        "Replies from two versions of the weights": sum(len(t.weight_versions) > 1 for t in turns.values()),
        "Replies stored but never received": verdict.undelivered.total(),
        "  in superseded rows": verdict.undelivered["superseded"],
        "Tokens checked": verdict.tokens,
        **{name: len(ids) for name, ids in found.items()},
    }
    lines = [f"{f.time - outcome.began:5.0f} s  {f.name:<30}{count:>5} turns {f.effect}" for f, count in hits]
    lines += ["", *(f"{name:<42}{value:>9,}" for name, value in figures.items())]

    problems = [f"{name}: {len(ids)}, such as {ids[0]}." for name, ids in found.items() if ids]
    problems += [f"{fault.name} hit no turn." for fault, count in hits if not count]
    if outcome.faults.to_come:
        problems.append(f"The agents ended with {len(outcome.faults.to_come)} faults still to come.")
    if len(receipts) != expected:
        problems.append(f"Agents got {len(receipts)} of {expected} replies; see agents.log.")
    return "\n".join(lines), problems


def _most_at_once(steps):
    spans = {}
    for step in steps:
        spans.setdefault(step.request, [step.time, step.time])[1] = step.time
    changes = sorted(change for first, last in spans.values() for change in [(first, 1), (last, -1)])
    return max(accumulate(change for _, change in changes), default=0)
