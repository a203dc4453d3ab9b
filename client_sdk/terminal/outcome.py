"""The head of an episode: how it ended, what it earned, and what a reader must know before its rows."""

from collections.abc import Iterator

from client_sdk.episode import Episode
from client_sdk.runners.command import crash_of
from client_sdk.terminal.screen import Screen, number, signed

STOPS = {
    "context_overflow": "Its last request did not fit in the context.",
    "max_turns": "It asked for more turns than max_turns allows.",
    "timeout": "It ran out of time.",
    "infrastructure": "The infrastructure failed, which is no fault of the policy.",
}


def print_outcome(screen: Screen, episode: Episode, index: int) -> None:
    screen.say(
        f"Episode {index}: sample {episode.sample_index}, {_ending(episode)}, "
        f"reward {number(episode.reward_score)}, advantage {signed(episode.advantage)}",
        "bold",
    )
    if episode.stop_reason in STOPS:
        screen.tell("stop", STOPS[episode.stop_reason], "yellow")
    for line in (episode.error or crash_of(episode.result) or "").splitlines():
        screen.tell("error", line, "red")
    for remark in _remarks(episode):
        screen.tell("note", remark, "yellow")


def _remarks(episode: Episode) -> Iterator[str]:
    if episode.main_guessed:
        yield "Which row is main is a guess. Name it with agents or final_turn."
    if episode.incidents:
        counts = ", ".join(f"{cause} {count}" for cause, count in episode.incidents.items())
        yield f"Incidents: {counts} (requests that failed and never got a reply, by cause)"
    for attempt in episode.earlier_attempts:
        cause = (attempt.error or "").partition("\n")[0]
        session = f" (session {attempt.session_id})" if attempt.session_id else ""
        yield f"An earlier attempt ended: {': '.join(filter(None, (attempt.stop_reason, cause)))}{session}"
    if episode.base_reward is not None:
        yield f"Before its turn rewards were added, the reward was {number(episode.base_reward)}."


def _ending(episode: Episode) -> str:
    if episode.stop_reason in (None, "done", episode.status):
        return episode.status
    return f"{episode.status} ({episode.stop_reason})"
