"""Batches made without a gateway: of any size, and with any text."""

import io
import random

from msgspec.structs import replace
from PIL import Image, ImageDraw

from client_sdk import Batch
from client_sdk.blobs import PackedExperts, RowImage, blob_digest
from client_sdk.episode import Attempt, Episode, Group
from client_sdk.records import Fork, Sampling, Trajectory, TurnSpan, VersionSpan, Vocabulary

WORDS = [" the", " test", " fails", " because", ".\n", " of", "    ", " return", " value", "(", ")", " 42"]
VOCABULARY = Vocabulary(dict(enumerate(WORDS)))
PLACEHOLDER = 99
MARKUP = '</script><!--<script></style><img src=x onerror="document.title=1"><b id=made>&amp;'
CONTROLS = "\u202egnp.exe\u2066\x00\x1b[31m\r\u200b\u00a0\u2028\U000e0041"


def long_row(turns, context, sampled, seed=0):
    """Each turn has `context` tokens at mask 0 and then `sampled` at mask 1."""
    draw, stride = random.Random(seed), context + sampled
    ids = draw.choices(range(len(WORDS)), k=turns * stride)
    mask = (([0] * context + [1] * sampled) * turns)[context:]
    spans = [(turn * stride, turn * stride + sampled) for turn in range(turns)]
    exchange = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
    return Trajectory(
        prompt_ids=ids[:context],
        response_ids=ids[context:],
        response_mask=mask,
        response_logprobs=[-draw.expovariate(2) if trained else 0.0 for trained in mask],
        num_turns=turns,
        kind="main",
        messages=exchange * turns,
        turns=[
            TurnSpan(
                f"t{n}", f"t{n - 1}" if n else None, *span, "stop", [VersionSpan("0", *span)], Sampling()
            )
            for n, span in enumerate(spans)
        ],
    )


def episode(*rows, **fields):
    defaults = {"group_id": "0", "sample_index": 0, "repeat_index": 0, "status": "ok"}
    return Episode(trajectories=list(rows), **defaults | fields)


def many_episodes(count, tokens=8):
    """Groups of eight. The reward of episode `n` is `n % 100 / 100`."""
    episodes = [
        episode(
            long_row(2, tokens // 4, tokens // 4, seed=n),
            group_id=str(n // 8),
            sample_index=n // 8,
            repeat_index=n % 8,
            reward_score=n % 100 / 100,
        )
        for n in range(count)
    ]
    for start in range(0, count, 8):
        Group(episodes[start : start + 8]).assign_advantages()
    return Batch(episodes, VOCABULARY)


def screenshot(colour, size=(640, 360), kind="PNG"):
    """A window with a bar of that colour."""
    image, file = Image.new("RGB", size, "white"), io.BytesIO()
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, size[0], size[1] // 5), colour)
    draw.text((size[0] // 8, size[1] // 2), "Book a table", "black", font_size=size[1] // 8 + 1)
    image.save(file, kind)
    return file.getvalue()


def row_with_images(*files, media_type="image/png"):
    """A turn for each file. Of its 304 tokens of context, the middle 300 are that image."""
    row = long_row(len(files), 304, 4)
    ids, row.messages = row.prompt_ids + row.response_ids, []
    for turn, file in enumerate(files):
        image = RowImage(blob_digest(file), media_type, 308 * turn + 2, 308 * turn + 302, file)
        ids[image.start : image.end] = [PLACEHOLDER] * 300
        row.images.append(image)
        parts = [{"type": "text", "text": "Look:"}, {"type": "image", "digest": image.digest}]
        row.messages += [{"role": "tool" if turn else "user", "content": parts}]
        row.messages += [{"role": "assistant", "content": "I see."}]
    row.prompt_ids, row.response_ids = ids[:304], ids[304:]
    return row


def with_every_extra(row):
    tokens = len(row.prompt_ids) + len(row.response_ids)
    row.packed_experts = PackedExperts("u1", 48, 8, random.Random(0).randbytes((tokens - 1) * 48 * 8))
    row.columns = {
        "sampling_mask": [[1, 2, 3] * mask for mask in row.response_mask],
        "teacher_logprobs": [-1.25 * mask for mask in row.response_mask],
    }
    row.stray_placeholder = True
    return row


def batch_with(*rows):
    episodes = [episode(row, repeat_index=index, reward_score=1.0) for index, row in enumerate(rows)]
    return Batch(episodes, Vocabulary(VOCABULARY.pieces | {PLACEHOLDER: "<|image_pad|>"}, [PLACEHOLDER]))


def batch_of_bytes(tokens):
    """One reply, after a prompt of one token. Its tokens are bytes, so they can split a character."""
    row = long_row(1, 1, len(tokens))
    row.prompt_ids, row.response_ids = [0], list(range(1, len(tokens) + 1))
    row.messages[-1] = {"role": "assistant", "content": b"".join(tokens).decode(errors="replace")}
    pieces = [token.decode(errors="backslashreplace") for token in [b">", *tokens]]
    return Batch([episode(row)], Vocabulary(dict(enumerate(pieces))))


def with_text_everywhere(text):
    """A batch with `text` in every string that a model, a tool or a user can set."""
    call = {"id": text, "type": "function", "function": {"name": text, "arguments": text}}
    row = long_row(1, 3, 3)
    row.messages = [
        {"role": "user", "content": text, "name": text},
        {"role": "tool", "content": text, "tool_call_id": text},
        {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]},
    ]
    fork = Fork("message", text, 0, f"was {text}", f"{text} now")
    row.turns = [TurnSpan(text, None, 0, 3, "stop", [VersionSpan(text, 0, 3)], Sampling(), (text,), fork)]
    row.agent, row.turns[0].message_index = text, 2
    row.turns[0].began_at, row.turns[0].seconds = 0.0, 1.0
    # With a second turn, the timeline has a wait to name.
    row.turns.append(replace(row.turns[0], id="next", parent_id=text, start=3, fork=None, began_at=2.0))
    trouble = {
        "incidents": {text: 1},
        "earlier_attempts": [Attempt(stop_reason="error", error=text, session_id=text)],
    }
    mappings = {"metadata": {text: text}, "sample": {text: [text]}, "reward_metrics": {text: 1.0}}
    strings = dict.fromkeys(("group_id", "error", "session_id", "model", "run_id"), text)
    one = episode(
        row, status="timeout", reward_score=1.0, dropped={text: 1}, **strings, **mappings, **trouble
    )
    return Batch([one], Vocabulary(dict.fromkeys(VOCABULARY.pieces, text)))


def timed_row(name, *turns, **fields):
    """Each turn is its start and its seconds, and then the tools that it calls."""
    row = long_row(len(turns), 2, 2)
    for index, (turn, (start, seconds, *tools)) in enumerate(zip(row.turns, turns, strict=True)):
        turn.id, turn.parent_id = f"{name}{index}", f"{name}{index - 1}" if index else None
        turn.began_at, turn.seconds, turn.message_index = 1.8e9 + start, seconds, 2 * index + 1
        calls = [{"id": "c", "function": {"name": tool, "arguments": "{}"}} for tool in tools]
        row.messages[turn.message_index] = {"role": "assistant", "content": "So.", "tool_calls": calls}
    return replace(row, **{"kind": name if name == "main" else "branch"} | fields)


def timed_episodes():
    """By name, episodes with each kind of timeline."""
    main = timed_row("main", (0, 2, "bash"), (12, 1, "search", "bash"), (16, 4))
    # It shares main's first turn, and its second overlaps main's third.
    branch = timed_row("branch", (0, 2, "bash"), (17, 5))
    branch.turns[0].id = branch.turns[1].parent_id = "main0"
    half_timed = timed_row("main", (0, 1), (2, 1), (4, 1))
    half_timed.turns[1].began_at = None

    def timed(*rows, model=None, other=None):
        return episode(*rows, reward_score=1.0, model_seconds=model, other_seconds=other)

    return {
        "overlap": timed(main, branch, timed_row("title", (5, 1)), model=10.0, other=15.0),
        "not kept": timed(main, model=10.0, other=15.0),
        "clock behind": timed(timed_row("main", (10, 2), (9, 2)), model=3.0, other=2.0),
        "clock ahead": timed(timed_row("main", (0, 1), (3600, 1)), model=2.0, other=1.0),
        "no length": timed(timed_row("main", (0, 0), (0, 0)), model=0.0, other=0.0),
        "half timed": timed(half_timed),
        "plain": timed(timed_row("main", (0, 1), (3, 1)), model=2.0, other=6.0),
        "timed out": replace(timed(main, model=7.0, other=23.0), status="timeout"),
        "failed": replace(timed(main, model=7.0, other=23.0), status="failed"),
        "incident": replace(timed(main, model=7.0, other=23.0), incidents={"engine": 1}),
        "brief": timed(timed_row("main", (0, 0.00095), (0.001, 0.0002)), model=0.001, other=0.0),
        "no tools": timed(timed_row("main", (0, 1), (2, 1), (4, 1), (6, 1)), model=4.0, other=6.0),
        "no times": timed(long_row(2, 2, 2)),
        "long": timed(timed_row("main", *((4 * n, 1, f"tool{n % 9}") for n in range(1000)))),
        "in a row": timed(*(timed_row(f"r{n}-", (2 * n, 1)) for n in range(300))),
        "at once": timed(*(timed_row(f"r{n}-", (n / 64, 8)) for n in range(300))),
    }
