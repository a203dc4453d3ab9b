"""A replica that records incidents, but knows no revisions, meets a session that has some."""

from tests.released.model import MODEL, TEMPLATE
from tests.released.stories import outgrow_whole_turns
from tests.released.tree import released_replica
from tools.support.models import model_folder

BEFORE_REVISIONS = "d7de754"


async def test_the_policy_does_not_pay_for_it(start_gateway, redis_url, monkeypatch):
    flags = ["--model", model_folder(MODEL), "--chat-template", TEMPLATE, "--redis", redis_url]
    async with (
        start_gateway(MODEL, chat_template=TEMPLATE, redis=redis_url) as current,
        released_replica(current.engine, *flags, commit=BEFORE_REVISIONS) as older,
    ):
        session = await current.session(history="template")

        async def incidents():
            return (await current.request("GET", f"{session.path}/rows")).json["incidents"]

        history = await outgrow_whole_turns(session)
        assert (await session.on(older).ask(history)).status == 500
        assert await incidents() == {"mismatch": 1}

        current.say("Ja.")
        await session.chat(history)
        assert await incidents() == {}

        monkeypatch.setattr("gateway_service.turn.check_budget", lambda *_: 1 / 0)
        assert (await session.ask(history)).status == 500
        assert await incidents() == {"internal_error": 1}

        # The SDK asks again after a 500, until it reaches a replica that can answer.
        assert (await older.request("POST", f"{session.path}/finalize")).status == 500
        assert (await session.finalize())["trajectories"]
