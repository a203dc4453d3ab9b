"""A turn asks the engine about its new images first, so that is where it meets an outage."""

import asyncio

from tests.engines.tiny_vision import picture
from tests.gateway.test_engine_restarts import waiting
from tests.images.support import image
from tools.support.gateway import user


async def test_a_turn_that_waited_for_the_size_of_its_image_has_the_note(start_vision, monkeypatch):
    monkeypatch.setattr("gateway_service.engines.waiting.POLL_SECONDS", 0.002)
    monkeypatch.setattr("gateway_service.engines.pool.POLL_SECONDS", 0.05)
    async with start_vision(engine_restart_seconds=60) as gateway:
        session = await gateway.session()
        gateway.say("A cat.")
        await gateway.engine.stop()
        reply = asyncio.create_task(session.chat([user([image(picture(1))])]))
        await waiting(gateway, 1)
        await gateway.engine.start()
        await reply
        [row] = await session.rows()
    assert list(row.turns[0].notes) == ["waited_for_engine"]
