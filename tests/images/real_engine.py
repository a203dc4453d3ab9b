"""What must hold of images on any real engine. A subclass gives the fixtures `url` and `model`."""

from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from PIL import ExifTags, Image

from client_sdk import Batch, GatewayClient, TaskResult
from tests.engines.tiny_vision import picture, row_logprobs
from tests.images.support import blank, image, text
from tests.protocols.clients import Messages
from tools.support.gateway import SessionUnderTest, start_gateway, tool_result, user

# The first two have one size, so that they can change places.
FIRST, SECOND, THIRD = picture(1), picture(2), picture(3, 160, 128)
TURNED = Image.Exif()
TURNED[ExifTags.Base.Orientation] = 6


class ImageChecks:
    @pytest.fixture
    async def gateway(self, url, model, redis_url):
        engine = SimpleNamespace(url=url)
        async with start_gateway("qwen3_vl", engine=engine, folder=model, redis=redis_url) as gateway:
            yield gateway

    async def test_transformers_finds_the_logprobs_of_an_episode_with_a_fork(self, gateway, model, tmp_path):
        async def agent(*, session, **_):
            chat = SessionUnderTest(gateway, **msgspec.structs.asdict(session)).chat
            messages = [user([text("What is this?"), image(FIRST)])]
            messages.append(await chat(messages))
            await chat([*messages, user([image(THIRD)])])
            await chat([*messages, tool_result({"id": "1"}, [text("The screen:"), image(SECOND)])])
            return TaskResult(reward=1.0)

        async with GatewayClient(gateway.url) as client:
            batch = await client.run_batch([{}], agent, sampling={"max_tokens": 8})
        batch.save(tmp_path / "batch.jsonl")
        [episode] = Batch.load(tmp_path / "batch.jsonl").episodes
        main, branch = episode.trajectories
        assert [[one.data for one in row.images] for row in (main, branch)] == [
            [FIRST, SECOND],
            [FIRST, THIRD],
        ]
        for row in (main, branch):
            assert (row.num_turns, any(row.response_mask)) == (2, True)
            gap = np.abs(np.subtract(row_logprobs(model, row), row.response_logprobs)).max()
            print("gap", gap)
            assert gap < 1e-3
        swapped = np.abs(
            np.subtract(row_logprobs(model, main, [SECOND, FIRST]), main.response_logprobs)
        ).max()
        print("swapped", swapped)
        assert swapped > 0.05

    async def test_images_of_any_size_and_kind_are_counted_as_they_run(self, gateway):
        """The gateway refuses a turn whose length the engine does not confirm."""
        session = await gateway.session(sampling={"max_tokens": 2, "temperature": 0})
        files = [
            picture(1, 1, 1),
            picture(2, 3, 3, "GIF"),
            picture(3, 700, 9, "WEBP"),
            picture(4, 233, 117, "JPEG"),
            blank((64, 96), "PNG", "I;16"),
            blank((64, 96), "PNG", "RGBA", colour="teal"),
            blank((64, 96), "JPEG", "CMYK", exif=TURNED),
        ]
        agent = Messages(session, stream=True)
        for file in files:
            counted = await session.anthropic.messages.count_tokens(
                **agent.tell([image(file, Messages)]).body()
            )
            await agent.ask()
        [row] = await session.rows()
        assert [one.data for one in row.images] == files
        assert len(row.prompt_ids) + row.turns[-1].start == counted.input_tokens
