"""A small run, and then its own evidence with a fault planted in it."""

import copy
from dataclasses import replace

import pytest
from msgspec import structs

from client_sdk.records import VersionSpan
from tools.chaos.engine import MODEL
from tools.chaos.report import report
from tools.chaos.run import run_chaos
from tools.support.gateway import tokenizer_of


@pytest.fixture(scope="module")
async def outcome(tmp_path_factory):
    return await run_chaos(tmp_path_factory.mktemp("chaos"), 100, redis_away_seconds=5, limit_seconds=900)


def test_every_fault_hits_turns_and_no_token_or_reward_is_lost_or_wrong(outcome):
    text, problems = report(outcome)
    print(text)
    assert problems == [], text
    assert len(outcome.receipts) == 1000


def lose_the_session(rows):
    rows.clear()


def lose_the_last_turn(rows):
    row, start = rows[0], rows[0].turns.pop().start
    del row.response_ids[start:], row.response_mask[start:], row.response_logprobs[start:]


def mask_out_a_reply(rows):
    turn = rows[0].turns[4]
    rows[0].response_mask[turn.start : turn.end] = [0] * (turn.end - turn.start)


def file_as_superseded(rows):
    rows[0].kind = "superseded"


def change_a_sampled_id(rows):
    rows[0].response_ids[-2] += 1


def change_a_prompt_id(rows):
    rows[0].prompt_ids[1] += 1


def encode_the_last_reply_from_its_text(rows):
    row, turn, tokenizer = rows[0], rows[0].turns[-1], tokenizer_of(MODEL)
    ids = tokenizer.encode(tokenizer.decode(row.response_ids[turn.start :], False)).ids
    row.response_ids[turn.start :] = ids
    row.response_mask[turn.start :] = [1] * len(ids)
    row.response_logprobs[turn.start :] = (row.response_logprobs[turn.start :] * 3)[: len(ids)]
    turn.end = len(row.response_ids)


def change_a_logprob(rows):
    rows[0].response_logprobs[3] += 1e-9


def mask_out_one_token(rows):
    rows[0].response_mask[3] = 0


def train_on_context(rows):
    rows[0].response_mask[rows[0].turns[0].end] = 1


def change_a_weight_version(rows):
    turn = rows[0].turns[0]
    turn.weight_versions = [VersionSpan("step-9", turn.start, turn.end)]


def swap_two_replies(rows):
    first, second = rows[0].turns[:2]
    first.id, second.id = second.id, first.id


def repeat_a_row(rows):
    rows.append(copy.deepcopy(rows[0]))


def store_a_reply_again_under_another_id(rows):
    row = copy.deepcopy(rows[0])
    last = row.turns[-1]
    row.response_mask[: last.start] = [0] * last.start
    row.turns[-1] = structs.replace(last, id="again")
    rows.append(row)


PLANTED = {
    "Lost": [lose_the_session, lose_the_last_turn, mask_out_a_reply, file_as_superseded],
    "Wrong": [
        *(change_a_sampled_id, change_a_prompt_id, encode_the_last_reply_from_its_text, change_a_logprob),
        *(mask_out_one_token, train_on_context, change_a_weight_version, swap_two_replies),
    ],
    "Trained twice": [repeat_a_row, store_a_reply_again_under_another_id],
}


def problems_after(outcome, plant):
    episodes = list(outcome.episodes)
    at = next(at for at, episode in enumerate(episodes) if len(episode.trajectories) == 1)
    episodes[at] = copy.deepcopy(episodes[at])
    plant(episodes[at])
    return [problem.partition(",")[0] for problem in report(replace(outcome, episodes=episodes))[1]]


@pytest.mark.parametrize(("kind", "plant"), [(kind, plant) for kind in PLANTED for plant in PLANTED[kind]])
def test_the_checker_finds_a_planted_fault(outcome, kind, plant):
    problems = problems_after(outcome, lambda episode: plant(episode.trajectories))
    # Rows that lose a reply, or gain one, have their reward in the wrong place too.
    assert [problem.partition(":")[0] for problem in problems] in ([kind], [kind, "Wrong rewards"])


def charge_the_policy(episode):
    episode.reward_score = -1.0


def give_the_row_another_reward(episode):
    episode.main.reward_score += 2**-20


def swap_two_turns_rewards(episode):
    first, second = episode.main.turns[:2]
    first.reward, second.reward = second.reward, first.reward


def drop_a_turns_reward(episode):
    episode.main.turns[4].reward = None


def take_an_earlier_reply_for_the_answer(episode):
    early = copy.deepcopy(episode.main)
    episode.main.kind = "branch"
    del early.turns[-1]
    early.response_mask[:] = [0] * len(early.response_mask)
    episode.trajectories.append(early)


def reward_a_reply_that_never_arrived(episode):
    unheard = copy.deepcopy(episode.main)
    unheard.kind = "branch"
    unheard.turns[4:] = [structs.replace(unheard.turns[4], id="unheard", reward=None)]
    unheard.response_mask[:] = [0] * len(unheard.response_mask)
    episode.trajectories.append(unheard)


@pytest.mark.parametrize(
    "plant",
    [
        *(charge_the_policy, give_the_row_another_reward, swap_two_turns_rewards, drop_a_turns_reward),
        *(take_an_earlier_reply_for_the_answer, reward_a_reply_that_never_arrived),
    ],
)
def test_a_planted_wrong_reward_is_counted(outcome, plant):
    assert problems_after(outcome, plant) == ["Wrong rewards: 1"]


def test_an_episode_with_no_reward_fails_the_run(outcome):
    problems = problems_after(outcome, lambda episode: setattr(episode, "reward_score", None))
    assert problems == ["Episodes with no reward: 1"]


def test_an_agent_that_gave_up_fails_the_run_and_may_have_no_reward(outcome):
    _, problems = report(replace(outcome, receipts=outcome.receipts[:-1]))
    assert problems == [
        f"Wrong rewards: 1, such as {outcome.receipts[-1].session_id}.",
        "Agents got 999 of 1000 replies; see agents.log.",
    ]
