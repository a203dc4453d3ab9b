"""A batch whose episodes differ in all that a list can tell them apart by."""

from client_sdk.episode import Attempt
from tests.viewer.batches import many_episodes

ODD_NAMES = [
    *("pass@1", "unit tests", 'say "hi"', "it's", "a:b", "точность", "5-shot", "len<=100", "x=y"),
    *("a\\b\\", "two\nlines", "“curly”", "a/b", "-", "100% & #1+", "__proto__", ""),
]
METADATA = [
    {"env": "code", "step": 3, "hard": True, "cfg": {"lr": 0.5, "tags": ["a", "b"]}, "seed": 2**63 - 1},
    {"env": "two words", "step": 12, "hard": False, "cfg.lr": 2, "seed": 2**63 - 2},
    {"env": "none", "step": "7", "größe": 1},
    {},
]


def crowd():
    """Two groups of eight. Each odd name is a metric: 1 in episode 1, and 0 in episodes 0 and 2."""
    batch = many_episodes(16)
    episodes = batch.episodes
    for number, episode in enumerate(episodes):
        episode.stop_reason, episode.seconds = "done", 10.0
        episode.model_seconds, episode.other_seconds = number / 2, 10 - number / 2
        episode.sample = {"raw_prompt": f"Add up the numbers from 1 to {episode.sample_index + 10}."}
        episode.trajectories[0].agent = "solver"
    for number, episode in enumerate(episodes[:3]):
        episode.reward_metrics = dict.fromkeys(ODD_NAMES, float(number == 1))
    for episode, metadata in zip(episodes, METADATA, strict=False):
        episode.metadata = metadata
    episodes[2].reward_score, episodes[3].reward_score = 0.3125, 1.0
    episodes[4].status, episodes[4].stop_reason = "failed", "max_turns"
    episodes[4].error = 'It said "don\'t" at the cafe\u0301,\n  then print("hi") <think>'
    episodes[5].main_guessed = True
    episodes[6].incidents = {"engine": 2, "bad_request": 1}
    episodes[7].earlier_attempts = [Attempt(stop_reason="infrastructure", error=None, session_id="s")]
    episodes[9].trajectories[0].agent = "critic"
    return batch
