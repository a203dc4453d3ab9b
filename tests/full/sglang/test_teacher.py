"""A student on the embedded engine, and a teacher with other weights on SGLang."""

import pytest

from client_sdk import Batch, RolloutError, score_tokens
from tests.engines.teacher import TOLERANCE, assert_taught_by, forked_batch, gap, gateway_of, rows_of
from tests.engines.test_local_engine import serving
from tests.engines.tiny_vision import make_vision_model, picture
from tests.full.sglang.servers import sglang

FILES = [picture(0), picture(1)]


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    return make_vision_model(tmp_path_factory.mktemp("student"))


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return make_vision_model(tmp_path_factory.mktemp("teacher"), seed=1)


@pytest.fixture(scope="module")
def url(teacher):
    # So that a row's logprobs come from several passes.
    with sglang("--enable-token-space-processor", "--chunked-prefill-size", 32, model=teacher) as url:
        yield url


@pytest.fixture
async def gateway(student):
    async with serving(student) as (engine, _), gateway_of(student, engine) as gateway:
        yield gateway


async def test_a_saved_batch_gets_the_teachers_logprobs(gateway, student, teacher, url, tmp_path):
    (await forked_batch(gateway)).save(tmp_path / "batch.jsonl")
    batch = Batch.load(tmp_path / "batch.jsonl")
    for _ in ("cold", "with the rows in the teacher's cache"):
        await score_tokens(batch, url)
        assert_taught_by(teacher, student, batch)


async def test_the_teacher_sees_the_images(gateway, student, teacher, url):
    batch = await forked_batch(gateway, FILES)
    await score_tokens(batch, url)
    assert_taught_by(teacher, student, batch)
    row = next(row for row in rows_of(batch) if len(row.images) == 2)
    assert gap(teacher, row, row.teacher_logprobs, FILES[::-1]) > 10 * TOLERANCE


@pytest.mark.parametrize(("model", "end"), [("qwen3", "<|im_end|>"), ("llama3_1", "<|eot_id|>")])
async def test_a_student_with_another_vocabulary_is_refused(start_gateway, url, model, end):
    async with start_gateway(model) as gateway:
        gateway.engine.script = lambda _: gateway.encode(f"Red.{end}")
        batch = await forked_batch(gateway)
    with pytest.raises(RolloutError, match="another vocabulary"):
        await score_tokens(batch, url)
    assert [row.teacher_logprobs for row in rows_of(batch)] == [None] * 4


async def test_an_id_that_would_crash_the_teacher_is_refused(gateway, url):
    batch = await forked_batch(gateway)
    rows_of(batch)[0].response_ids[0] = 60_000
    with pytest.raises(RolloutError, match="60000 is out of vocabulary"):
        await score_tokens(batch, url)
