"""`score_tokens` against scripted engines. tests/full has real ones."""

import asyncio
import copy
import random

import pytest
from aiohttp import web
from msgspec.structs import replace

from client_sdk import Batch, InfrastructureError, RolloutError, score_tokens
from client_sdk.blobs import RowImage, blob_digest
from client_sdk.records import Sampling, Vocabulary
from tests.engines.scripted_vllm import ScriptedVllm
from tests.export.rich_rows import with_masks
from tests.export.support import episode, row
from tools.support.processes import free_port
from tools.support.scripted_engine import Scripted, ScriptedEngine, json_response, logprob_of

PIECES = {token: f" w{token}" for token in range(100)} | {1: "<s>", 2: " .", 3: "\\xe4"}
PLACEHOLDER = 99


class Teaching:
    """Scores, spells as a tokenizer that tidies spaces, and gives an image `image_tokens` tokens."""

    def __init__(self, **options):
        super().__init__(**options)
        self.pieces, self.image_tokens, self.edit = PIECES | {3: "\ufffd"}, 3, lambda event: None

    def routes(self):
        return [*super().routes(), *([web.post("/detokenize", self._spell)] if self.pieces else [])]

    async def _spell(self, request):
        tokens = (await request.json())["tokens"]
        if max(tokens) not in self.pieces:
            return self.refusal(400, f"token id {max(tokens)} is out of vocabulary", False)
        text = "".join(self.pieces[token] for token in tokens)
        return json_response({self.SPELLING: text.replace(" .", ".").removeprefix(" ")})

    def exchange_of(self, body, headers):
        exchange = super().exchange_of(body, headers)
        counts = {PLACEHOLDER: self.image_tokens}
        exchange.prompt = [token for token in exchange.prompt for _ in range(counts.get(token, 1))]
        return exchange

    async def _next_reply(self, exchange):
        return self.queue.popleft() if self.queue else Scripted([0])


class SGLang(Teaching, ScriptedEngine):
    SPELLING = "text"

    def event_of(self, exchange, reply, start):
        event = super().event_of(exchange, reply, start)
        if exchange.body.get("return_prompt_token_ids"):
            event["prompt_token_ids"] = list(exchange.prompt)
        self.edit(event)
        return event


class Vllm(Teaching, ScriptedVllm):
    SPELLING = "prompt"

    def event_of(self, exchange, reply, start):
        ids = {"prompt_token_ids": list(exchange.prompt)} if exchange.body.get("return_token_ids") else {}
        return super().event_of(exchange, reply, start) | ids


@pytest.fixture(params=[SGLang, Vllm])
async def teacher(request):
    async with request.param(context_length=64) as engine:
        yield engine


def batch_of(*rows):
    return Batch([episode(1.0, one) for one in rows or [row()]], Vocabulary(PIECES))


def rows_of(batch):
    return [one for member in batch.episodes for one in member.trajectories]


def expected(one):
    tokens = enumerate(zip(one.response_ids, one.response_mask, strict=True), len(one.prompt_ids))
    return [logprob_of(at, token) if mask else 0.0 for at, (token, mask) in tokens]


def with_images():
    one = row(
        [1, *[PLACEHOLDER] * 3, 4], [5, *[PLACEHOLDER] * 3, 6, *[PLACEHOLDER] * 3], [1, 0, 0, 0, 1, 0, 0, 0]
    )
    files = {1: b"first", 6: b"second", 10: b"unseen"}
    one.images = [RowImage(blob_digest(data), "image/png", at, at + 3, data) for at, data in files.items()]
    return one


async def refusal(batch, url, kind=RolloutError, **options):
    before = copy.deepcopy(batch)
    with pytest.raises(kind) as raised:
        await score_tokens(batch, url, **options)
    assert batch == before
    return str(raised.value)


async def test_each_trained_token_gets_its_own_logprob_and_a_saved_batch_keeps_them(
    teacher, tmp_path, capsys
):
    chance = random.Random(0)
    sizes = [(chance.randint(1, 9), chance.randint(1, 9)) for _ in range(40)]
    rows = [
        row(
            chance.choices(range(99), k=prompt),
            chance.choices(range(99), k=size),
            chance.choices([0, 1], k=size),
        )
        for prompt, size in sizes
    ]
    batch_of(*rows).save(path := tmp_path / "batch.jsonl")
    batch = Batch.load(path)
    await asyncio.to_thread(lambda: asyncio.run(score_tokens(batch, teacher.url)))
    batch.save(path)
    assert [one.teacher_logprobs for one in rows_of(Batch.load(path))] == list(map(expected, rows))
    trained = sum(any(one.response_mask) for one in rows)
    assert len(teacher.log) == trained < len(rows)
    assert f"{trained}/{trained}" in capsys.readouterr().err


async def test_rows_run_side_by_side_up_to_the_limit(teacher):
    go_on = asyncio.Event()
    for _ in range(5):
        teacher.say([0], hold=go_on)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(score_tokens(batch_of(*(row() for _ in range(5))), teacher.url, concurrency=3))
        await teacher.asked(3)
        assert len(teacher.log) == 3
        go_on.set()
    assert len(teacher.log) == 5


async def test_images_go_inline_with_one_placeholder_each(teacher):
    await score_tokens(batch_of(one := with_images()), teacher.url)
    assert one.teacher_logprobs == expected(one)
    body = teacher.log[0].body
    assert (body.get("input_ids") or body["token_ids"]) == [1, PLACEHOLDER, 4, 5, PLACEHOLDER, 6]
    urls = body.get("image_data") or [part["url"] for part in body["content_parts"]]
    assert urls == ["data:image/png;base64,Zmlyc3Q=", "data:image/png;base64,c2Vjb25k"]


@pytest.mark.parametrize("tokens", [1, 4])
async def test_a_teacher_that_sizes_images_otherwise_is_refused(teacher, tokens):
    teacher.image_tokens = tokens
    assert "student's image processor" in await refusal(batch_of(with_images()), teacher.url)


async def test_a_row_with_a_stray_placeholder_is_left_out_with_a_warning(teacher, caplog):
    stray = replace(with_images(), stray_placeholder=True, columns={"teacher_logprobs": [0.0] * 8})
    await score_tokens(batch_of(stray, plain := row()), teacher.url)
    assert (stray.teacher_logprobs, plain.teacher_logprobs) == (None, expected(plain))
    assert "1 row with a stray image placeholder" in caplog.text


@pytest.mark.parametrize(("temperature", "warns"), [(None, False), (0, False), (1, False), (0.7, True)])
async def test_another_temperature_than_the_teachers_is_pointed_out(temperature, warns, caplog):
    one = row()
    one.turns[0].sampling = Sampling(temperature=temperature)
    async with SGLang() as teacher:
        await score_tokens(batch_of(one), teacher.url)
    assert (
        ("at temperature 1, but some response_logprobs are at 0.7" in caplog.text)
        == warns
        == bool(caplog.text)
    )


async def test_logprobs_within_sampling_masks_are_pointed_out(teacher, caplog):
    await score_tokens(batch_of(with_masks(row())), teacher.url)
    assert "response_logprobs of 1 row are within sampling masks" in caplog.text


@pytest.mark.parametrize(("token", "piece"), [(1, ""), (4, "w4"), (4, " w5"), (5, " w55")])
async def test_another_vocabulary_is_refused_by_the_id_that_differs(teacher, token, piece):
    teacher.pieces[token] = piece
    assert f"another vocabulary than the batch: it reads the id {token} " in await refusal(
        batch_of(), teacher.url
    )
    assert not teacher.log


async def test_an_id_without_text_that_the_teacher_lacks_is_never_scored(teacher):
    assert "id 100 is out of vocabulary" in await refusal(batch_of(row(response=[100, 4])), teacher.url)
    assert not teacher.log


async def test_a_vocabulary_that_cannot_be_checked_is_refused_unless_the_caller_vouches():
    teacher = SGLang()
    teacher.pieces = None
    async with teacher:
        assert "no tokenizer to ask" in await refusal(batch_of(), teacher.url)
        batch = Batch(batch_of().episodes)
        assert "batch has no vocabulary" in await refusal(batch, teacher.url)
        await score_tokens(batch, teacher.url, check_vocabulary=False)
    assert rows_of(batch)[0].teacher_logprobs == expected(row())


async def test_a_busy_aborting_or_dying_teacher_is_asked_again(teacher):
    for trouble in ({"status": 503}, {"abort_after": 0}, {"die_after": 0}):
        teacher.say([0], **trouble)
    await score_tokens(batch_of(one := row()), teacher.url)
    assert (one.teacher_logprobs, len(teacher.log)) == (expected(one), 4)


async def test_a_failure_after_other_rows_changes_none(teacher):
    batch = batch_of(row(), replace(row([1] * 9), columns={"teacher_logprobs": [-1.0] * 3}))
    teacher.say([0])
    teacher.say([0], status=503)
    message = await refusal(batch, teacher.url, InfrastructureError, concurrency=1, patience=0)
    assert "row 0 of episode 0" in message and "503: The request queue is full" in message
    teacher.say([0], hold=asyncio.Event())
    assert "timeout of 0.3 seconds" in await refusal(batch, teacher.url, timeout=0.3, patience=0)


async def test_a_row_that_is_too_long_fails_first(teacher):
    message = await refusal(batch_of(row(), row([1] * 70)), teacher.url, concurrency=1)
    assert "row 0 of episode 1" in message and "73" in message and len(teacher.log) == 1


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda meta: meta.update(prompt_tokens=4), "ran 4 tokens in place of 5"),
        (lambda meta: meta["input_token_logprobs"].pop(), "no logprob for the token at position 4"),
        (lambda meta: meta["input_token_logprobs"].pop(0), "no logprob"),
        (lambda meta: meta["input_token_logprobs"][1].__setitem__(0, None), "no logprob"),
        (lambda meta: meta["input_token_logprobs"][1].__setitem__(0, 7.5), "logits"),
        (lambda meta: meta.update(input_token_logprobs="none"), "does not answer as SGLang"),
    ],
)
async def test_an_answer_that_does_not_fit_is_refused(damage, cause):
    async with SGLang() as teacher:
        teacher.edit = lambda event: damage(event["meta_info"])
        assert cause in await refusal(batch_of(), teacher.url)


async def test_a_prompt_with_images_that_was_tokenized_anew_is_refused():
    async with SGLang() as teacher:
        teacher.edit = lambda event: event["prompt_token_ids"].__setitem__(0, 7)
        assert "--enable-token-space-processor" in await refusal(batch_of(with_images()), teacher.url)


async def test_the_key_is_sent_and_a_wrong_one_is_named(teacher):
    teacher.api_key = "right"
    message = await refusal(batch_of(), teacher.url, api_key="secret")
    assert "api_key" in message and "secret" not in message
    await score_tokens(batch_of(one := row()), teacher.url, api_key="right")
    assert one.teacher_logprobs == expected(one)


async def test_mistakes_are_named(gateway):
    url = f"http://127.0.0.1:{free_port()}"
    assert "cannot be reached" in await refusal(batch_of(), url, InfrastructureError, patience=0)
    assert "not a gateway's" in await refusal(batch_of(), gateway.url)
    assert "drop /v1" in await refusal(batch_of(), f"{url}/v1/", ValueError)
    assert "takes a Batch, not list" in await refusal([], url, TypeError)
    for name, value in (("concurrency", 0), ("timeout", 0), ("patience", float("nan")), ("api_key", "key\n")):
        assert name in await refusal(batch_of(), url, ValueError, **{name: value})
