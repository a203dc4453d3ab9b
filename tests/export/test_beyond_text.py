"""Images, experts, masks and a teacher in each export. tests/full gives them to the trainers' own classes."""

from copy import deepcopy
from functools import partial

import numpy as np
import pytest
from PIL import Image

from client_sdk import export
from client_sdk.export import to_arrays, to_skyrl, to_slime, to_trl, to_verl_queue
from tests.export.pictured import SQUARE, WIDE, pictured, tiny_processor
from tests.export.rich_rows import (
    IMAGE_ID,
    experts_of,
    seeing,
    with_experts,
    with_images,
    with_masks,
    with_stray,
    with_teacher,
)
from tests.export.sharing import assert_shares_nothing
from tests.export.support import batch_of, episode, row

arrays_of = partial(to_arrays, pad_token_id=0)
queue_of = partial(to_verl_queue, global_steps=1)
ADD = {"routed_experts": with_experts, "sampling_mask": with_masks, "teacher_logprobs": with_teacher}
EXPORTS = {
    "arrays": (arrays_of, set(ADD)),
    "verl": (queue_of, {"routed_experts", "teacher_logprobs"}),
    "slime": (to_slime, set(ADD)),
    "miles": (partial(to_slime, trainer="miles"), {"routed_experts", "teacher_logprobs"}),
    "skyrl": (to_skyrl, {"routed_experts"}),
    "trl": (to_trl, set()),
    "async trl": (
        lambda batch, **options: export.to_trl_rollout(batch.episodes[0], **options).turns,
        {"sampling_mask"},
    ),
}


@pytest.fixture(scope="module")
def processor():
    return tiny_processor()


def rich(plain):
    return with_teacher(with_masks(with_experts(plain)))


@pytest.mark.parametrize("extra", ADD)
@pytest.mark.parametrize("name", EXPORTS)
def test_an_extra_is_carried_or_refused_and_dropped_only_on_request(name, extra):
    run, carried = EXPORTS[name]
    plain = repr(run(batch_of(episode(1.0))))
    batch = batch_of(episode(1.0, ADD[extra](row())))
    assert repr(run(batch, omit=[extra])) == plain
    if extra in carried:
        assert repr(run(batch)) != plain
    else:
        with pytest.raises(ValueError, match=f"have {extra}, but .*omit="):
            run(batch)


@pytest.mark.parametrize("name", sorted(EXPORTS.keys() - {"arrays"}))
def test_images_are_never_dropped(name):
    with pytest.raises(ValueError, match="takes no images" if "trl" in name else "Pass processor="):
        EXPORTS[name][0](batch_of(episode(1.0, seeing())))


@pytest.mark.parametrize("omit", [["images"], "routed_experts"])
def test_a_wrong_name_to_omit_is_refused(omit):
    with pytest.raises(ValueError, match="omit must be a list"):
        arrays_of(batch_of(episode(1.0)), omit=omit)


def test_arrays_have_each_value_at_its_token():
    batch = batch_of(episode(1.0, rich(row(mask=[1, 0, 1]))), episode(0.0, rich(row([7], [8]))))
    arrays = arrays_of(batch)
    experts = arrays["routed_experts"]
    assert (experts.shape, experts.dtype) == ((2, 5, 3, 2), np.int16)
    assert (experts[0, :4] == experts_of([1, 2, 3, 4, 5])).all()
    assert experts[:, :, 0, 0].tolist() == [[1, 2, 3, 4, -1], [7, -1, -1, -1, -1]]
    assert (arrays["teacher_logprobs"] == 2 * arrays["logprobs"]).all()
    assert arrays["sampling_mask_sizes"].tolist() == [[0, 0, 2, 0, 2], [0, 2, 0, 0, 0]]
    assert arrays["sampling_mask_ids"].tolist() == [3, 103, 5, 105, 8, 108]
    assert_shares_nothing(arrays, batch)


def test_arrays_have_the_images_of_rows_that_have_any(processor):
    batch = batch_of(episode(1.0), episode(0.0, pictured()))
    arrays = arrays_of(batch, processor=processor.image_processor)
    assert [[image.data for image in images] for images in arrays["images"]] == [[], [SQUARE, WIDE]]
    assert (arrays["mm_token_type_ids"] == (arrays["input_ids"] == IMAGE_ID)).all()
    assert arrays["image_grid_thw"].tolist() == [[1, 4, 4], [1, 4, 6]]
    assert len(arrays["pixel_values"]) == 16 + 24
    assert "pixel_values" not in arrays_of(batch)


def test_a_processor_that_resizes_otherwise_than_the_engine_is_refused(processor):
    with pytest.raises(ValueError, match="image of 4 tokens, of which the processor makes 6"):
        to_slime([episode(1.0, pictured(WIDE))], processor=processor)


def test_a_models_name_is_no_processor():
    with pytest.raises(TypeError, match="A str is no processor"):
        to_slime([episode(1.0, pictured(WIDE))], processor="Qwen/Qwen3-VL-2B-Instruct")


def test_an_image_is_turned_upright_and_loses_its_alpha(processor, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGBA", (96, 64)).save(tmp_path / "turned.png", exif=exif)
    turned = with_images(row([IMAGE_ID] * 6), (tmp_path / "turned.png").read_bytes())
    (sample,) = to_slime([episode(1.0, turned)], processor=processor)
    assert sample["multimodal_train_inputs"]["image_grid_thw"].tolist() == [[1, 6, 4]]
    assert [image.mode for image in sample["multimodal_inputs"]["images"]] == ["RGB"]


def test_skyrl_gets_a_masked_blank_image_at_the_end_of_a_row_without_one(processor):
    batch = batch_of(episode(1.0, pictured()), episode(0.0), episode(None))
    before = deepcopy(batch)
    output = to_skyrl(batch, processor=processor, token_rewards=True)
    assert [len(pixels) for pixels in output["pixel_values"]] == [40, 16, 16]
    assert output["response_ids"][1:] == [[3, 4, 5, *[IMAGE_ID] * 4], [0, *[IMAGE_ID] * 4]]
    assert output["loss_masks"][1:] == [[1, 1, 1, 0, 0, 0, 0], [0] * 5]
    assert (output["rewards"][2], batch) == ([0.5, 0, 0, 0, 0], before)


@pytest.mark.parametrize(
    ("limit", "length", "images"), [(1, 1, 1), (2, 1, 1), (3, 1, 1), (4, 1, 1), (5, 5, 2)]
)
def test_a_limit_cuts_everything_at_one_token_and_never_through_an_image(limit, length, images):
    whole = rich(seeing())
    arrays = arrays_of(batch_of(episode(1.0, whole)), max_response_length=limit, overlong="truncate")
    ids = whole.prompt_ids + whole.response_ids[:length]
    assert (arrays["input_ids"].tolist(), arrays["images"][0]) == ([ids], whole.images[:images])
    assert arrays["routed_experts"][0, :, 0, 0].tolist() == [*ids[:-1], -1]
    assert (arrays["sampling_mask_ids"].tolist(), arrays["token_rewards"].sum()) == ([3, 103], 1)
    assert (arrays["teacher_logprobs"] == 2 * arrays["logprobs"]).all()


def test_a_row_that_an_image_leaves_nothing_to_train_is_dropped():
    late = with_images(row([1], [3, IMAGE_ID, IMAGE_ID, 5], [0, 0, 0, 1]), b"image")
    (sample,) = to_slime([episode(1.0, late)], max_response_length=2, overlong="truncate")
    assert (sample["tokens"], sample["reward"]) == ([0, 0], 1)


def test_a_placeholder_has_just_what_the_other_rows_have():
    _, failed = to_slime(batch_of(episode(1.0, rich(row())), episode(None)))
    assert failed["rollout_routed_experts"].tolist() == [[[0, 1]] * 3]
    assert (failed["rollout_top_p_token_offsets"], failed["teacher_log_probs"]) == ([0, 0], [0])
    real, failed = to_slime(batch_of(episode(1.0), episode(None, rich(row()))))
    assert real.keys() == failed.keys() == to_slime([episode(1.0)])[0].keys()


@pytest.mark.parametrize("extra", ADD)
def test_a_trained_row_that_lacks_what_others_have_is_refused(extra):
    mixed = batch_of(episode(1.0, ADD[extra](row())), episode(0.0))
    with pytest.raises(ValueError, match=f"repeat 1 has a row without {extra}"):
        arrays_of(mixed)
    mixed.episodes[1].main.response_mask = [0, 0, 0]
    assert len(arrays_of(mixed)["input_ids"]) == 2


def test_a_stray_placeholder_costs_its_row_and_not_its_reward(caplog):
    batch = batch_of(
        episode(-1.0, with_stray(row(response=[3, IMAGE_ID] * 9))),
        episode(1.0, with_stray(row()), row([7], [8], kind="branch")),
        episode(3.0),
    )
    samples = to_slime(batch, max_response_length=5)
    assert [(one["tokens"], one["reward"], one["remove_sample"]) for one in samples] == [
        ([0, 0], -1, False),
        ([7, 8], 1, False),
        ([1, 2, 3, 4, 5], 3, False),
    ]
    assert [one["metadata"]["episode"]["left_out_tokens"] for one in samples] == [18, 3, 0]
    assert "21 sampled tokens of 2 scored episodes" in caplog.text
    assert "placeholder id in 2 rows" in caplog.text
    arrays, summary = arrays_of(batch), batch.summary()
    assert arrays["advantages"].tolist() == [0, 2]
    assert (summary["stray_placeholders"], summary["tokens/dropped"]) == (2, 21)
    assert summary["tokens/trained"] == arrays["loss_mask"].sum() == 4
    assert to_trl(batch)["episode_reward"] == [-1, 1, 3]


@pytest.mark.parametrize("name", ["loss_mask", *ADD])
def test_a_row_refuses_a_value_that_no_export_would_read(name):
    with pytest.raises(AttributeError, match=f"no field '{name}'"):
        setattr(rich(row()), name, [0, 0, 0])


def test_a_rows_masks_follow_its_columns():
    one = with_masks(row())
    assert one.sampling_mask[0].tolist() == [3, 103]
    one.columns = {}
    assert one.sampling_mask is None
