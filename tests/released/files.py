"""What the released code wrote. record.py says how."""

from pathlib import Path

STORED = Path(__file__).with_name("stored")
BATCH = STORED / "batch.jsonl"


def session_file(story):
    """A session's Redis key and hash, the gateway's answers about it, and the state of its agents."""
    return STORED / f"session-{story.__name__}.json"
