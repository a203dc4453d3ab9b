"""Holds the episodes' rewards against what their agents received."""

from collections import defaultdict

from tools.chaos.evidence import earned_by, finished_sessions


def wrongly_rewarded(episodes, receipts):
    """The ids of their sessions."""
    earned = defaultdict(dict)
    for receipt in receipts:
        earned[receipt.session_id][receipt.id] = earned_by(receipt.text)
    finished = finished_sessions(receipts)
    return [
        one.session_id
        for one in episodes
        if one.scored and not (one.session_id in finished and _is_right(one, earned[one.session_id]))
    ]


def _is_right(episode, earned):
    """`earned` has the reward of each reply, in order."""
    if episode.main is None:
        return False
    *_, answer = earned
    total = earned[answer] + sum(earned.values())
    trained = [row for row in episode.trajectories if row.kind != "superseded"]
    turns = [turn for row in trained for turn in row.turns]
    return (
        episode.main.turns[-1].id == answer
        and {episode.reward_score, *(row.reward_score for row in trained)} == {total}
        and all(turn.id in earned and turn.reward == earned[turn.id] for turn in turns)
    )
