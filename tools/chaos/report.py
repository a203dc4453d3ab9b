"""A run's figures, and what is wrong with it."""

from itertools import accumulate

from tools.chaos.evidence import finished_sessions
from tools.chaos.rewards import wrongly_rewarded
from tools.chaos.takeover import TAKEOVER_SECONDS, takeover_in


def report(outcome):
    """Gives the text, and the problems: a run that has none has passed."""
    verdict, receipts, hits = outcome.verdict(), outcome.receipts, outcome.hits
    finished = finished_sessions(receipts)
    takeovers = {one.name: takeover_in(one, receipts, outcome.steps) for one in outcome.silences}
    turns = {turn.id: turn for rows in outcome.rows.values() for row in rows for turn in row.turns}
    found = {
        "Lost episodes": [
            e.session_id for e in outcome.episodes if not e.scored or e.session_id not in finished
        ],
        "Lost": verdict.lost,
        "Wrong": verdict.wrong,
        "Trained twice": verdict.trained_twice,
        "Tokens from weights left behind": verdict.left_behind,
        "Wrong rewards": wrongly_rewarded(outcome.episodes, receipts),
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
        **{
            f"Slowest turn under the {name}, s": round(one.slowest_turn, 1) for name, one in takeovers.items()
        },
        **{
            f"Slowest takeover under the {name}, s": round(one.longest_wait, 1)
            for name, one in takeovers.items()
        },
        "Tokens checked": verdict.tokens,
        **{name: len(ids) for name, ids in found.items()},
    }
    lines = [f"{f.time - outcome.began:5.0f} s  {f.name:<36}{count:>5} turns {f.effect}" for f, count in hits]
    lines += ["", *(f"{name:<42}{value:>9,}" for name, value in figures.items())]

    problems = [f"{name}: {len(ids)}, such as {ids[0]}." for name, ids in found.items() if ids]
    problems += [f"{fault.name} hit no turn." for fault, count in hits if not count]
    problems += [
        f"Under the {name}, a turn was not taken over within {TAKEOVER_SECONDS} s."
        for name, one in takeovers.items()
        if one.longest_wait > TAKEOVER_SECONDS
    ]
    if outcome.faults_to_come:
        problems.append(
            f"The agents ended with {outcome.faults_to_come} faults still to come; see agents.log."
        )
    return "\n".join(lines), problems


def _most_at_once(steps):
    spans = {}
    for step in steps:
        spans.setdefault(step.request, [step.time, step.time])[1] = step.time
    changes = sorted(change for first, last in spans.values() for change in [(first, 1), (last, -1)])
    return max(accumulate(change for _, change in changes), default=0)
