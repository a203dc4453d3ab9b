"""The embedded engine on tiny vision models, against plain transformers."""

import asyncio
import io
import json
import random
import shutil
from pathlib import Path

import aiohttp
import pytest
import torch
import transformers
from PIL import ExifTags, Image

from client_sdk import score_tokens
from gateway_service.local_engine import scheduler
from gateway_service.local_engine.scoring import largest_logprob_gap
from tests.engines.teacher import assert_taught_by, forked_batch, gateway_of, rows_of
from tests.engines.test_local_engine import one_thread, serving, tiny  # noqa: F401
from tests.engines.tiny_vision import data_url, make_vision_model, picture, token_logprobs

CAT, DOG, WIDE = picture(0), picture(1), picture(2, 200, 70)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return make_vision_model(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(scope="module")
def slot(model):
    config = json.loads(Path(model, "config.json").read_text())
    return [config[f"{role}_token_id"] for role in ("vision_start", "image", "vision_end")]


async def post(url, body):
    async with aiohttp.request("POST", url, json=body) as response:
        return response.status, await response.json()


async def generate(engine, ids, files, tokens=3, **fields):
    body = {"input_ids": ids, "image_data": list(map(data_url, files)), "return_prompt_token_ids": True}
    sampling = {"max_new_tokens": tokens, "ignore_eos": True, "sampling_seed": 0}
    status, answer = await post(f"{engine.url}/generate", body | {"sampling_params": sampling} | fields)
    assert status == 200, answer
    return answer


def gap(model, answer, files):
    prompt = answer["prompt_token_ids"]
    assert answer["meta_info"]["prompt_tokens"] == len(prompt)
    expected = token_logprobs(model, prompt + answer["output_ids"], files, len(prompt))
    pairs = zip(answer["meta_info"]["output_token_logprobs"], expected, strict=True)
    return max(abs(entry[0] - value) for entry, value in pairs)


async def test_requests_in_one_batch_agree_with_transformers_wherever_a_step_cuts(model, slot, monkeypatch):
    monkeypatch.setattr(scheduler, "PROMPT_TOKENS_A_STEP", 7)
    chance, files = random.Random(0), [CAT, DOG, WIDE, picture(3, 33, 150, "JPEG"), picture(4, 1, 1, "GIF")]
    shown = [chance.choices(files, k=count) for count in (0, 1, 2, 3, 3, 4)]
    prompts = [
        [9]
        + [token for _ in some for token in [*chance.choices(range(20, 99), k=chance.randrange(4)), *slot]]
        for some in shown
    ]
    async with serving(model) as (engine, _):
        answers = await asyncio.gather(
            *(generate(engine, *pair) for pair in zip(prompts, shown, strict=True))
        )
    assert max(gap(model, *pair) for pair in zip(answers, shown, strict=True)) < 1e-3


async def test_the_cache_takes_an_image_only_for_itself(model, slot):
    ids = [5, *slot, 6, *slot, 7]
    async with serving(model) as (engine, _):
        for files, cached in (([CAT, DOG], 0), ([DOG, CAT], 2), ([CAT, CAT], 11), ([CAT, DOG], 18)):
            answer = await generate(engine, ids, files)
            assert answer["prompt_token_ids"].count(slot[1]) == 12
            assert answer["meta_info"]["cached_tokens"] == cached
            assert gap(model, answer, files) < 1e-3
        assert gap(model, answer, [DOG, CAT]) > 1e-2
        as_text = await generate(engine, answer["prompt_token_ids"], [])
        assert as_text["meta_info"]["cached_tokens"] == 2
        assert gap(model, as_text, []) < 1e-3


async def test_given_tokens_are_scored_after_images(model, slot):
    async with serving(model) as (engine, _):
        answer = await generate(
            engine, [5, 6, *slot, 7, *slot, 8], [WIDE, CAT], tokens=0, logprob_start_len=0
        )
    ids, (_, *entries) = answer["prompt_token_ids"], answer["meta_info"]["input_token_logprobs"]
    assert [entry[1] for entry in entries] == ids[1:]
    assert [entry[0] for entry in entries] == pytest.approx(token_logprobs(model, ids, [WIDE, CAT]), abs=1e-3)


async def test_a_sampled_placeholder_is_a_plain_token(model, slot):
    sampling = {"max_new_tokens": 3, "logit_bias": {slot[1]: 100}}
    async with serving(model) as (engine, _):
        answer = await generate(engine, [5, *slot], [CAT], sampling_params=sampling)
    assert answer["output_ids"] == [slot[1]] * 3


async def test_an_image_is_turned_as_its_exif_says(model, slot):
    file, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(io.BytesIO(CAT)).rotate(90, expand=True).save(file, "PNG", exif=exif)
    async with serving(model) as (engine, _):
        assert gap(model, await generate(engine, [5, *slot], [file.getvalue()]), [CAT]) < 1e-3


async def test_new_weights_see_the_images_anew(model, other, slot):
    async with serving(model) as (engine, _):
        await generate(engine, [5, *slot], [CAT])
        await engine.admin("/update_weights_from_disk", model_path=other)
        assert gap(other, await generate(engine, [5, *slot], [CAT]), [CAT]) < 1e-3


async def test_an_episode_with_images_is_exact_and_another_model_scores_it(model, other):
    async with serving(model) as (engine, _), gateway_of(model, engine) as gateway:
        batch = await forked_batch(gateway, [WIDE, CAT, DOG])
    rows = rows_of(batch)
    assert [[image.data for image in row.images] for row in rows] == [[WIDE, CAT, DOG], [WIDE]] * 2
    assert largest_logprob_gap(model, rows) < 1e-3
    async with serving(other) as (teacher, _):
        await score_tokens(batch, teacher.url)
    assert_taught_by(other, model, batch)


async def test_bad_images_get_400_and_the_engine_goes_on(model, slot, tmp_path):
    (tmp_path / "cat.png").write_bytes(CAT)
    huge = io.BytesIO()
    Image.new("1", (8193, 8192)).save(huge, "PNG")
    async with serving(model) as (engine, _):
        for images, cause in (
            ([str(tmp_path / "cat.png")], "image_data[0] cannot be read: it is no base64 data URL"),
            ([f"{engine.url}/health"], "no base64 data URL"),
            (["data:image/png;base64,?"], "cannot be read"),
            ([data_url(CAT[:200])], "truncated"),
            ([data_url(picture(0, kind="BMP"))], "none of PNG"),
            ([data_url(picture(0, 500, 2))], "aspect ratio"),
            ([data_url(huge.getvalue())], "pixels"),
            ([data_url(CAT)] * 2, "1 image placeholders, and image_data has 2"),
        ):
            status, answer = await post(f"{engine.url}/generate", {"input_ids": slot, "image_data": images})
            assert status == 400 and cause in answer["error"]["message"]
        body = {"input_ids": slot, "image_data": data_url(CAT), "sampling_params": {"max_new_tokens": 32764}}
        assert "total of 32772 tokens" in str(await post(f"{engine.url}/generate", body))
        assert gap(model, await generate(engine, slot, [CAT]), [CAT]) < 1e-3


async def test_a_text_model_refuses_images(tmp_path):
    tiny(tmp_path)
    async with serving(tmp_path) as (engine, _):
        status, answer = await post(f"{engine.url}/generate", {"input_ids": [5], "image_data": data_url(CAT)})
        assert status == 400 and "text only" in answer["error"]["message"]
        assert not (await post(f"{engine.url}/server_info", {}))[1]["enable_token_space_processor"]


@pytest.mark.parametrize(
    ("kind", "text", "vision"),
    [
        ("qwen2_vl", {}, {"embed_dim": 32, "hidden_size": 128}),
        ("qwen2_5_vl", {}, {"window_size": 64, "fullatt_block_indexes": [1]}),
        ("qwen3_vl_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}, {}),
    ],
)
async def test_the_other_families_agree_too(model, slot, tmp_path, kind, text, vision):
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    settings = json.loads(Path(model, "config.json").read_text())
    settings["text_config"] |= {"hidden_size": 128, "bos_token_id": 1} | text
    settings["vision_config"] |= {"out_hidden_size": 128} | vision
    for part in (settings, settings["text_config"], settings["vision_config"]):
        del part["model_type"]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    async with serving(tmp_path) as (engine, _):
        answer = await generate(engine, [5, *slot, 6, *slot], [WIDE, CAT])
    assert gap(tmp_path, answer, [WIDE, CAT]) < 1e-3
