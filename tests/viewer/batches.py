"""Batches made without a gateway: of any size, and with any text."""

import random

from client_sdk import Batch
from client_sdk.episode import Episode, Group
from client_sdk.records import Fork, Sampling, Trajectory, TurnSpan, VersionSpan, Vocabulary

WORDS = [" the", " test", " fails", " because", ".\n", " of", "    ", " return", " value", "(", ")", " 42"]
VOCABULARY = Vocabulary(dict(enumerate(WORDS)))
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
    mappings = {"metadata": {text: text}, "sample": {text: [text]}, "reward_metrics": {text: 1.0}}
    strings = dict.fromkeys(("group_id", "error", "session_id", "model"), text)
    episodes = [episode(row, status="timeout", reward_score=1.0, dropped={text: 1}, **strings, **mappings)]
    return Batch(episodes, Vocabulary(dict.fromkeys(VOCABULARY.pieces, text)))
