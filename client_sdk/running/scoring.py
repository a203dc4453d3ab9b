"""Gives an episode that has ended its reward, and each of its rows and turns what they earned."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

from client_sdk import rewards
from client_sdk.adapters import RewardAdapter
from client_sdk.calling import describe, supervised
from client_sdk.episode import Episode
from client_sdk.errors import is_excused
from client_sdk.layouts import for_scorer
from client_sdk.records import Trajectory
from client_sdk.result import TaskResult, finite
from client_sdk.rows.lazy import label_turns, peek, trained_count, untrained
from client_sdk.runners.base import Runners, own_copy, runner_for
from client_sdk.runners.command import crash_of
from client_sdk.runners.needs import required_keys
from client_sdk.running.endings import Ending, fail
from client_sdk.running.finalized import Finalized
from client_sdk.running.options import Plan
from client_sdk.running.references import result_mistake
from client_sdk.warning import WarnOnce

OPTIONS = {
    "context_overflow": "limit_reward",
    "max_turns": "limit_reward",
    "timeout": "timeout_reward",
    "error": "error_reward",
}

logger = logging.getLogger(__name__)


class Scoring:
    """That of one call, which gives each of its warnings once."""

    def __init__(self, runners: Runners, plan: Plan) -> None:
        self._runners = runners
        self._plan = plan
        self._warn_once = WarnOnce(logger)
        own_scorer = None if plan.scorer is rewards.compute_score else plan.scorer
        self._needs_ground_truth = "ground_truth" in required_keys(own_scorer)

    async def settle(self, episode: Episode, ending: Ending) -> None:
        if ending.rows is not None and episode.stop_reason != "infrastructure":
            await self._score(episode, ending.rows, ending.error)
            self._warn_of(episode)
        self._label_rows(episode)

    async def _score(self, episode: Episode, rows: Finalized, error: Exception | None) -> None:
        if episode.main is None:
            _fail_for_no_answer(episode, rows)
        elif episode.result is None:
            reward = self._option_reward(episode)
            if reward is None and episode.status == "timeout" and not is_excused(error):
                # An agent that is refused for a limit may try until its time is up, and has run out of it.
                reward = self._plan.timeout_reward
            _share_out(episode, TaskResult(), rows, reward)
        elif mistake := result_mistake(episode.result, rows, self._plan.session):
            fail(episode, mistake)
            self._score_ungraded(episode, rows, episode.result.reward)
        else:
            await self._score_result(episode, episode.result, episode.main, rows)

    async def _score_result(
        self, episode: Episode, result: TaskResult, main: Trajectory, rows: Finalized
    ) -> None:
        step, score = "reward adapter", result.reward
        try:
            reward = rewards.runner_reward(result, self._adapter_for(episode.sample))
            if self._plan.scorer:
                step, score = "scorer", reward.score
                scoring = rewards.scorer_reward(
                    self._plan.scorer, own_copy(episode.sample), main, result, reward
                )
                reward = await supervised(scoring, self._plan.timeout)
            step, score = "sum of the rewards", reward.score
            if _has_reward(episode, score):
                _share_out(episode, result, rows, score)
            else:
                _share_out(episode, result, rows, self._option_reward(episode))
        except Exception as error:
            fail(episode, f"The {step} failed. {describe(error)}")
            self._score_ungraded(episode, rows, score)
            return
        episode.reward_metrics = reward.metrics
        episode.reward_components = reward.components

    def _score_ungraded(self, episode: Episode, rows: Finalized, score: float | None) -> None:
        """Grading often fails for want of an answer, and that must be no way out of the policy's failure."""
        if not _has_reward(episode, score):
            _share_out(episode, TaskResult(), rows, self._option_reward(episode))

    def _option_reward(self, episode: Episode) -> float | None:
        """For an episode with no other reward. Only then is a graded command's crash an error."""
        if episode.stop_reason == "done" and crash_of(episode.result):
            episode.stop_reason = "error"
        option = OPTIONS.get(episode.stop_reason or "")
        reward: float | None = getattr(self._plan, option) if option else None
        return reward

    def _adapter_for(self, sample: Mapping[str, Any]) -> RewardAdapter | None:
        chosen = self._plan.reward_adapter
        if isinstance(chosen, Mapping):
            chosen = chosen.get(sample.get("data_source", ""))
        if chosen is not None:
            return chosen
        return getattr(runner_for(sample, self._runners), "reward_adapter", None)

    def _label_rows(self, episode: Episode) -> None:
        result = episode.result or TaskResult(finished=episode.finished)
        episode.metadata = rewards.metadata_of(result, episode.reward_score, f"{_name_of(episode)},")
        for index, row in enumerate(episode.trajectories):
            row.finished = episode.finished
            row.reward_metrics = dict(episode.reward_metrics)
            if row.kind == "frozen":
                continue
            if self._plan.mask_unfinished_episode and episode.finished is False:
                _stop_training(episode, index, "unfinished")
            elif episode.scored and row.reward_score is None:
                _stop_training(episode, index, "unrewarded")
                self._warn_once(
                    "In %s, the agent %r has no reward, so its rows are not trained. "
                    'Name it in agent_rewards, give a reward as well, or set its "train" to false.',
                    _name_of(episode),
                    row.agent,
                )

    def _warn_of(self, episode: Episode) -> None:
        if self._needs_ground_truth and "ground_truth" not in for_scorer(episode.sample):
            self._warn_once(
                "In %s, the scorer gets None for ground_truth. If one of the sample's keys, %s, "
                "holds the answer, rename it to ground_truth.",
                _name_of(episode),
                list(episode.sample),
            )
        if episode.main_guessed:
            self._warn_once(
                "In %s, more than one row could hold the answer, so the main row is a guess. "
                "Freeze a judge or a simulated user with the option agents, "
                "or give TaskResult(final_turn=reply.id).",
                _name_of(episode),
            )
        named = episode.result.agent_rewards if episode.result else {}
        for row in episode.trajectories:
            if row.agent in named and any(turn.reward for turn in peek(row, "turns")):
                self._warn_once(
                    "In %s, the agent %r has turn rewards, which are not added to its entry in agent_rewards "
                    "but to the episode's reward. If it is to earn them, add them to that entry.",
                    _name_of(episode),
                    row.agent,
                )
        if not episode.scored and episode.stop_reason in OPTIONS:
            self._warn_once(
                "The policy's own failure (%s) goes unscored in %s. It is left out of training and of the "
                "mean reward. Set %s to train on such failures. summary() counts them as stop/REASON.",
                episode.stop_reason,
                _name_of(episode),
                OPTIONS[episode.stop_reason],
            )


def _has_reward(episode: Episode, score: float | None) -> bool:
    """One that reaches a trained row. Turn rewards are only added to it."""
    named = episode.result.agent_rewards if episode.result else {}
    return score is not None or any(row.agent in named for row in _trained_rows(episode))


def _share_out(episode: Episode, result: TaskResult, rows: Finalized, base: float | None) -> None:
    score, own, shared = base, result.agent_rewards, base
    if result.turn_rewards:
        score = finite(sum(result.turn_rewards.values(), base or 0.0), "The episode's reward")
        if base is None and result.agent_rewards:
            own = _turn_rewards_by_agent(result, rows) | own
        else:
            shared = score
    if episode.result and episode.result.turn_rewards:
        episode.base_reward = base
    trained, turn_rewards = _trained_rows(episode), dict(result.turn_rewards)
    for row in trained:
        row.reward_score = own.get(row.agent or "", shared)
        label_turns(row, "reward", turn_rewards)
    if score is None:
        # The main row comes first.
        score = next((row.reward_score for row in trained if row.reward_score is not None), None)
    episode.reward_score = score


def _turn_rewards_by_agent(result: TaskResult, rows: Finalized) -> dict[str, float]:
    sums: dict[str, float] = {}
    for turn_id, reward in result.turn_rewards.items():
        agent = rows.turns[turn_id].agent or ""
        sums[agent] = finite(sums.get(agent, 0.0) + reward, f"The reward of {agent!r}")
    return sums


def _trained_rows(episode: Episode) -> list[Trajectory]:
    return [row for row in episode.trajectories if row.kind != "frozen"]


def _fail_for_no_answer(episode: Episode, rows: Finalized) -> None:
    if episode.status != "ok":
        return
    crash = crash_of(episode.result)
    if crash and episode.stop_reason == "done":
        episode.stop_reason = "error"
    if rows.turns:
        names = sorted({turn.agent or "" for turn in rows.turns.values()})
        fail(
            episode,
            f"Only frozen agents got a reply ({names}), so there is no main row. {crash or ''}".strip(),
        )
    elif rows.limit:
        fail(episode, f"The agent got no reply from the model: it was refused for {rows.limit}.")
    else:
        cause = crash or "Does it use the session's URL and key?"
        fail(episode, f"The agent got no reply from the model. {cause}")


def _stop_training(episode: Episode, index: int, reason: str) -> None:
    row = episode.trajectories[index]
    episode.dropped = dict(Counter(episode.dropped) + Counter({reason: trained_count(row)}))
    episode.trajectories[index] = untrained(row)


def _name_of(episode: Episode) -> str:
    return f"sample {episode.sample_index}, repeat {episode.repeat_index}"
