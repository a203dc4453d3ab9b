"""Hooks ask the gateway for what their trainer replays. The trainers' few classes are stood in for."""

import sys
from argparse import Namespace
from types import SimpleNamespace

import pytest

from client_sdk import GatewayClient, RolloutError
from client_sdk.export.slime_hook import SlimeGenerate
from client_sdk.export.trl_async_hook import AsyncTrlRollout
from tests.export.rich_rows import ByHand, with_stray
from tests.export.support import agent, episode, row
from tests.export.test_slime_hook import SAMPLING, Sample
from tools.support.recording import Mixture, mask_of
from tools.support.scripted_engine import ScriptedEngine

MIXTURE = Mixture()
NUCLEUS = {"top_p": 0.9, "top_k": 20}


@pytest.fixture(scope="module")
async def served(start_gateway, tmp_path_factory):
    folder = MIXTURE.folder(tmp_path_factory.mktemp("mixture"))
    async with (
        ScriptedEngine(mixture=MIXTURE) as engine,
        start_gateway(engine=engine, folder=folder) as gateway,
        GatewayClient(gateway.url) as client,
    ):
        reply = gateway.encode("Fine<|im_end|>")
        engine.script = lambda _: reply
        yield SimpleNamespace(client=client, engine=engine)


@pytest.fixture
def args(served, monkeypatch):
    module = SimpleNamespace(GenerateState=lambda _: SimpleNamespace(aborted=False))
    monkeypatch.setitem(sys.modules, "slime.rollout.sglang_rollout", module)
    return Namespace(
        sglang_router_ip="127.0.0.1",
        sglang_router_port=served.engine.port,
        n_samples_per_prompt=1,
        rollout_max_context_len=None,
        eval_max_context_len=None,
        custom_reward_post_process_path="set",
        advantage_estimator="ppo",
        use_rollout_routing_replay=True,
        num_layers=MIXTURE.layers,
        moe_router_topk=MIXTURE.per_token,
    )


@pytest.fixture
def slime(served, args):
    generate = SlimeGenerate(served.client, agent)
    return lambda prompt, **options: generate(args, Sample(prompt, 0), SAMPLING | NUCLEUS, **options)


def masks_of(ids, loss_mask):
    start = len(ids) - len(loss_mask)
    return [mask_of(at, ids[at]) if bit else [] for at, bit in enumerate(loss_mask, start)]


async def test_slime_gets_the_experts_and_the_masks_of_each_row(slime):
    samples = await slime("fork")
    assert len(samples) == 2
    for sample in samples:
        assert sample.rollout_routed_experts.tolist() == MIXTURE.route(sample.tokens).tolist()
        ids, offsets = sample.rollout_top_p_token_ids, sample.rollout_top_p_token_offsets
        sets = [ids[offsets[at] : offsets[at + 1]] for at in range(sample.response_length)]
        assert sets == masks_of(sample.tokens, sample.loss_mask)


async def test_a_failure_fits_slimes_batch_and_evaluation_records_nothing(slime, served):
    [failed] = await slime("fail")
    assert (failed.rollout_routed_experts.shape, failed.rollout_top_p_token_offsets) == ((1, 3, 2), [0, 0])
    await slime("1", evaluation=True)
    assert not served.engine.log[-1].body.keys() & {"return_routed_experts", "return_sampling_mask"}


async def test_an_episode_with_nothing_to_score_does_not_pass_for_a_check_of_the_teacher(served, args):
    vars(args).update(use_rollout_routing_replay=False, use_opd=True, opd_type="sglang")
    args.rm_url = served.engine.url
    gateway, sampling = ByHand(episode(1.0, with_stray(row()))), SAMPLING | {"temperature": 1}
    generate = SlimeGenerate(gateway, agent)
    await generate(args, Sample("1", 0), sampling)
    gateway.episodes = [episode(1.0)]
    with pytest.raises(RolloutError, match="no vocabulary to compare"):
        await generate(args, Sample("1", 0), sampling)


async def test_trls_async_loop_gets_masks_only_if_it_replays_them(served):
    config = SimpleNamespace(
        **NUCLEUS, temperature=1.0, score_centering=False, max_completion_length=8, chat_template_kwargs=None
    )
    loop = SimpleNamespace(config=config, sampling_replay=True, lora_name=None)
    rollout = AsyncTrlRollout(served.client, agent)
    (turn,) = (await rollout(loop, "1", 0)).turns
    assert turn.output_sampling_mask == masks_of(turn.prompt_ids + turn.output_ids, turn.output_mask)
    assert served.engine.log[-1].sampling.items() >= NUCLEUS.items()
    loop.sampling_replay = False
    with pytest.raises(ValueError, match=r"top_p=0\.9"):
        await rollout(loop, "1", 0)
