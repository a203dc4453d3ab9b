"""A small run, and then its own evidence with a fault planted in it."""

import copy
from dataclasses import replace

import pytest
from msgspec import structs

from client_sdk.records import VersionSpan
from tools.chaos.engine import MODEL
from tools.chaos.evidence import Step
from tools.chaos.faults import Absences
from tools.chaos.report import report
from tools.chaos.run import run_chaos
from tools.support.gateway import tokenizer_of


@pytest.fixture(scope="module")
async def outcome(tmp_path_factory):
    return await run_chaos(
        tmp_path_factory.mktemp("chaos"), 100, Absences(redis=5, only_engine=3), limit_seconds=900
    )


def test_every_fault_hits_turns_and_no_token_or_reward_is_lost_or_wrong(outcome):
    text, problems = report(outcome)
    print(text)
    assert problems == [], text
    assert len(outcome.episodes) == 100
    assert [silence.name for silence in outcome.silences] == ["freeze", "cut"]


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


@pytest.fixture
def one_session(outcome):
    """The run, with a copy of just one episode that has one row."""
    episode = copy.deepcopy(next(episode for episode in outcome.episodes if len(episode.trajectories) == 1))
    receipts = [receipt for receipt in outcome.receipts if receipt.session_id == episode.session_id]
    return replace(outcome, episodes=[episode], receipts=receipts)


def problems_of(outcome):
    return [problem.partition(", such as")[0] for problem in report(outcome)[1]]


def problems_after(one_session, plant):
    plant(one_session.episodes[0])
    return problems_of(one_session)


@pytest.mark.parametrize(("kind", "plant"), [(kind, plant) for kind in PLANTED for plant in PLANTED[kind]])
def test_the_checker_finds_a_planted_fault(one_session, kind, plant):
    problems = problems_after(one_session, lambda episode: plant(episode.trajectories))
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
def test_a_planted_wrong_reward_is_counted(one_session, plant):
    assert problems_after(one_session, plant) == ["Wrong rewards: 1"]


def test_an_episode_with_no_reward_is_lost(one_session):
    problems = problems_after(one_session, lambda episode: setattr(episode, "reward_score", None))
    assert problems == ["Lost episodes: 1"]


def test_an_episode_whose_agent_gave_up_is_lost_and_may_have_no_reward(one_session):
    del one_session.receipts[-1]
    assert problems_of(one_session) == ["Lost episodes: 1", "Wrong rewards: 1"]


@pytest.mark.parametrize("relabelled", [False, True])
def test_tokens_from_an_engine_that_fell_back_are_counted(one_session, relabelled):
    """The engine samples all with its first weights. The rows may say so, or not."""
    fallen = [structs.replace(step, version="default") for step in one_session.steps]
    turns = one_session.episodes[0].main.turns
    late = sum(s.end - s.start for turn in turns for s in turn.weight_versions if s.version != "default")
    if relabelled:
        for turn in turns:
            turn.weight_versions = [VersionSpan("default", turn.start, turn.end)]
    problems = problems_of(replace(one_session, steps=fallen))
    [count] = [int(one.split()[-1]) for one in problems if one.startswith("Tokens from weights left behind")]
    # An engine goes on a moment before the push returns.
    assert late / 2 < count <= late
    assert len(problems) == (1 if relabelled else 2)


@pytest.mark.parametrize("at", [0, 1])
@pytest.mark.parametrize("reached_an_engine", [False, True])
@pytest.mark.parametrize("seconds", [29, 31])
def test_a_turn_that_a_silent_replica_holds_for_over_30_s_fails_the_run(
    one_session, at, reached_an_engine, seconds
):
    silence, receipt = one_session.silences[at], one_session.receipts[0]
    began = silence.began + (-1 if reached_an_engine else 1)
    taken_over = max(began, silence.began) + seconds
    one_session.receipts[0] = structs.replace(receipt, began=began, ended=taken_over + 5)
    tries = [(began, silence.address)] * reached_an_engine + [(taken_over, "another")]
    steps = [step for step in one_session.steps if step.question != receipt.question]
    steps += [Step(0, time, "began", question=receipt.question, replica=address) for time, address in tries]
    problems = problems_of(replace(one_session, steps=steps, silences=[silence]))
    assert problems == [f"Under the {silence.name}, a turn was not taken over within 30 s."] * (seconds > 30)


def test_a_fault_that_hit_no_turn_fails_the_run(one_session):
    hits = [(fault, fault.count_hits([])) for fault, _ in one_session.hits if "SIGTERM" not in fault.name]
    assert problems_of(replace(one_session, hits=hits)) == [f"{fault.name} hit no turn." for fault, _ in hits]
