"""Holds what went into the loss against what each agent sampled.

The two agents say the same words, so a token is known by its id together with all the ids before it.
"""

from client_sdk import Batch

Token = tuple[int, ...]


def sampled_by(agent: str, batch: Batch) -> set[Token]:
    """From the turns' spans, and not from the masks that are being checked."""
    return {
        (*row.prompt_ids, *row.response_ids[: position + 1])
        for episode in batch.episodes
        for row in episode.trajectories
        if row.agent == agent
        for turn in row.turns
        for position in range(turn.start, turn.end)
    }


def require_only_the_assistant(trained: set[Token], batch: Batch) -> int:
    """Gives the number of the user's tokens that it looked for."""
    frozen = sampled_by("user", batch)
    if not frozen:
        raise SystemExit('The batch has no tokens of the user to look for. Keep them with select="all".')
    if leaked := trained & frozen:
        raise SystemExit(f"{len(leaked)} of the frozen user's tokens were trained.")
    # The user's words are in the assistant's rows too, as context.
    if context := trained - sampled_by("assistant", batch):
        raise SystemExit(f"{len(context)} tokens were trained that the assistant did not sample.")
    return len(frozen)
