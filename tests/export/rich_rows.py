"""Rows made by hand that have more than text. Each value can be told from the token that it belongs to."""

from copy import deepcopy

import numpy as np
from msgspec import structs

from client_sdk import Batch, GatewayClient
from client_sdk.blobs import PackedExperts, RowImage, blob_digest
from client_sdk.records import Vocabulary
from tests.export.support import row

IMAGE_ID = 9
LAYERS, PER_TOKEN = 3, 2


def experts_of(ids, dtype="u1"):
    """Of every token but the last."""
    offsets = np.arange(LAYERS * PER_TOKEN).reshape(LAYERS, PER_TOKEN)
    return ((np.array(ids[:-1])[:, None, None] + offsets) % 64).astype(dtype)


def with_experts(plain, dtype="u1"):
    data = experts_of(plain.prompt_ids + plain.response_ids, dtype).tobytes()
    return structs.replace(plain, packed_experts=PackedExperts(dtype, LAYERS, PER_TOKEN, data))


def with_masks(plain):
    pairs = zip(plain.response_ids, plain.response_mask, strict=True)
    sets = [[token, token + 100] if bit else [] for token, bit in pairs]
    return structs.replace(plain, columns=plain.columns | {"sampling_mask": sets})


def with_teacher(plain):
    logprobs = [logprob * 2 for logprob in plain.response_logprobs]
    return structs.replace(plain, columns=plain.columns | {"teacher_logprobs": logprobs})


def with_images(plain, *files, image_id=IMAGE_ID):
    """One file for each run of `image_id`."""
    is_image = np.array([0, *(token == image_id for token in plain.prompt_ids + plain.response_ids), 0])
    spans = np.flatnonzero(np.diff(is_image)).reshape(-1, 2).tolist()
    images = [
        RowImage(blob_digest(data), "image/png", start, end, data)
        for data, (start, end) in zip(files, spans, strict=True)
    ]
    return structs.replace(plain, images=images)


def with_stray(plain):
    return structs.replace(plain, stray_placeholder=True)


def seeing(first=b"first", second=b"second", **fields):
    """An image in the prompt, and one in a tool's result."""
    return with_images(row([1, 9, 9, 2], [3, 4, 9, 9, 9, 5], [1, 0, 0, 0, 0, 1], **fields), first, second)


class ByHand(GatewayClient):
    """Has no gateway behind it. Each episode is a copy of the next of `episodes`, whatever the runner."""

    def __init__(self, *episodes):
        super().__init__("http://127.0.0.1:1")
        self.episodes, self.options = episodes, []

    async def add_engine(self, url):
        pass

    async def vocabulary(self):
        return Vocabulary()

    async def run_episode(self, sample, runner, repeat_index=0, group_id="g", **options):
        self.options.append(options)
        found = deepcopy(self.episodes[repeat_index % len(self.episodes)])
        return structs.replace(found, sample=sample, repeat_index=repeat_index, group_id=group_id)

    async def run_batch(self, samples, runner, **options):
        return Batch(
            [await self.run_episode(one, runner, index, **options) for index, one in enumerate(samples)]
        )
