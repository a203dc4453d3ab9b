"""Each trainer's own flags and rollout manager, on rows made by hand."""

import numpy as np
import pytest
from transformers import Qwen2VLImageProcessorPil

from tests.engines.tiny_vision import RESIZING, picture
from tests.export.rich_rows import (
    LAYERS,
    PER_TOKEN,
    ByHand,
    experts_of,
    with_experts,
    with_images,
    with_masks,
    with_stray,
)
from tests.export.support import agent, episode, row
from tests.full.slime.checkouts import use
from tests.full.slime.trainers import DYNAMIC, Miles, Slime, only

ROLLOUTS = {Slime: "rollout.sglang_rollout", Miles: "rollout.inference_rollout.inference_rollout_train"}
NUCLEUS = "--rollout-top-p 0.9 --rollout-top-k 50"
TEACHER = "--use-opd --opd-type sglang --rollout-temperature 1 --rm-url"


@pytest.fixture
def by_hand(kind, models, monkeypatch, tmp_path):
    """Each group has an episode with the given row, one that is left with no row, and one that failed."""
    started = []

    def by_hand(trained, flags="", **options):
        failed = episode(None, status="failed")
        failed.trajectories = []
        client = ByHand(episode(1.0, trained), episode(0.0, with_stray(trained)), failed)
        trainer = kind(monkeypatch, tmp_path, models.old, client)
        trainer.configure("http://127.0.0.1:1", ["Hi"], f"{DYNAMIC} {flags}")
        vars(trainer.args).update(num_layers=LAYERS, moe_router_topk=PER_TOKEN)
        trainer.start(kind.hook(client, agent, **options))
        # It would ask the router for workers to abort.
        monkeypatch.setattr(trainer.module(ROLLOUTS[kind]), "abort", nothing_to_abort)
        started.append(trainer)
        return trainer

    yield by_hand
    for trainer in started:
        trainer.stop()


async def nothing_to_abort(*_, **__):
    return []


def first_group(trainer, name):
    found = {
        index: value
        for share in trainer.step()
        for index, value in zip(share["sample_indices"], share[name], strict=True)
    }
    return [found[index] for index in range(3)]


def as_lists(values):
    return [np.asarray(value).tolist() for value in values]


def test_routing_replay_gets_experts_for_every_sample(by_hand):
    trainer = by_hand(with_experts(row()), "--use-rollout-routing-replay")
    experts = first_group(trainer, "rollout_routed_experts")
    assert as_lists(experts) == [experts_of([1, 2, 3, 4, 5]).tolist(), *[[[[0, 1]] * LAYERS]] * 2]
    assert {np.asarray(found).dtype for found in experts} == {np.dtype(np.int32)}
    assert trainer.client.options[0]["record"] == ["routed_experts"]


@pytest.mark.parametrize("kind", [only(Slime)])
def test_top_p_replay_gets_the_sets(by_hand):
    trainer = by_hand(with_masks(row(mask=[1, 0, 1])), NUCLEUS)
    assert as_lists(first_group(trainer, "rollout_top_p_token_offsets")) == [[0, 2, 2, 4], [0, 0], [0, 0]]
    (options, *_) = trainer.client.options
    assert (options["record"], options["sampling"]["top_p"], options["sampling"]["top_k"]) == (
        ["sampling_mask"],
        0.9,
        50,
    )


def test_images_come_as_the_processors_tensors(kind, by_hand, monkeypatch):
    processor = Qwen2VLImageProcessorPil(**{k: v for k, v in RESIZING.items() if k != "processor_class"})
    use(kind.name)
    state = {Slime: "rollout.sglang_rollout", Miles: "rollout.inference_rollout.inference_rollout_common"}[
        kind
    ]
    monkeypatch.setattr(f"{kind.name}.{state}.load_processor", lambda *_, **__: processor)
    trainer = by_hand(with_images(row([1, *[9] * 6, 2]), picture(0)))
    seen, *others = first_group(trainer, "multimodal_train_inputs")
    assert (seen["image_grid_thw"].tolist(), seen["pixel_values"].shape[0], others) == (
        [[1, 4, 6]],
        24,
        [None] * 2,
    )


def test_distillation_gets_the_teachers_logprobs(start, servers):
    """The student's own worker is the teacher, so the two must agree."""
    for share in start(["1 0 fail"], f"{DYNAMIC} {TEACHER} {servers.worker}/generate").step():
        for taught, sampled in zip(share["teacher_log_probs"], share["rollout_log_probs"], strict=True):
            np.testing.assert_allclose(np.asarray(taught), np.asarray(sampled), atol=1e-3)
        assert any(np.any(np.asarray(taught)) for taught in share["teacher_log_probs"])


@pytest.mark.parametrize(
    ("kind", "flags", "options", "named"),
    [
        only(Slime, "--rollout-top-p 0.9", {}, "Add --rollout-top-k"),
        only(Slime, "--rollout-top-k 50", {}, "top_k=50"),
        only(Miles, NUCLEUS, {}, "top_p=0.9"),
        only(Slime, "", {"record": ["sampling_mask"]}, "--rollout-top-p"),
        only(Miles, "", {"record": ["routed_experts"]}, "--use-rollout-routing-replay"),
        only(Slime, f"{TEACHER} http://127.0.0.1:1 --rollout-temperature 0.7", {}, "--rollout-temperature 1"),
        only(
            Miles,
            f"{TEACHER} http://127.0.0.1:1 --opd-teacher-urls a=http://127.0.0.1:1",
            {},
            "--opd-teacher-urls",
        ),
    ],
)
def test_what_cannot_be_served_is_refused_before_any_episode(by_hand, flags, options, named):
    trainer = by_hand(row(), flags, **options)
    with pytest.raises(BaseException, match=named):
        trainer.step()
    assert trainer.client.options == []
