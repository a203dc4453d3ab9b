"""A trainer and its gateway can be upgraded in either order."""

import json

from client_sdk import Batch
from tests.released import trainer
from tests.released.comparing import as_json, less_additions
from tests.released.files import BATCH
from tests.released.policy import follow_policy
from tests.released.tree import PACKAGES, released_python, released_tree
from tools.support.gateway import trained_ids, user

TIMEOUT, PROMPT = 120, "solve wander"


def repeatable(episode):
    """All but the ids and times that differ from run to run."""
    rows = [
        (
            (row.kind, row.prompt_ids, row.response_ids, row.response_mask, row.response_logprobs),
            [
                (message["role"], message["content"], message.get("reasoning_content"))
                for message in row.messages
            ],
            [(turn.start, turn.end, turn.finish_reason, turn.fork and turn.fork.cause) for turn in row.turns],
            [(turn.weight_versions, turn.sampling, turn.notes) for turn in row.turns],
        )
        for row in episode.trajectories
    ]
    released = json.loads(BATCH.read_bytes().splitlines()[0])
    return (
        less_additions(as_json(episode), released)
        | dict.fromkeys(["group_id", "session_id", "model", "seconds"])
        | {"trajectories": rows}
    )


def check(batch, engine, released_exports):
    assert [episode.reward_score for episode in batch.episodes] == [0.75, 0.35]
    trained = [
        token for episode in batch.episodes for row in episode.trajectories for token in trained_ids(row)
    ]
    assert sorted(trained) == sorted(token for exchange in engine.log for token in exchange.ids)
    assert list(map(repeatable, batch.episodes)) == list(map(repeatable, Batch.load(BATCH).episodes[:2]))
    assert less_additions(trainer.exports(batch), released_exports) == released_exports


async def test_the_released_sdk_works_with_todays_gateway(current, tmp_path):
    follow_policy(current)
    saved = tmp_path / "batch.jsonl"
    exports = await released_python(trainer.__file__, "run", current.url, saved, TIMEOUT, PROMPT)
    check(Batch.load(saved), current.engine, json.loads(exports))


async def test_todays_sdk_works_with_the_released_gateway(released, tmp_path):
    follow_policy(released)
    saved = tmp_path / "batch.jsonl"
    batch = await trainer.run(released.url, saved, TIMEOUT, PROMPT)
    check(batch, released.engine, json.loads(await released_python(trainer.__file__, "load", saved)))
    assert {row.tools for episode in batch.episodes for row in episode.trajectories} == {None}


async def test_a_child_imports_the_released_code_and_not_the_installed_one():
    code = "import client_sdk, gateway_service; print(*client_sdk.__path__, *gateway_service.__path__)"
    folders = (await released_python("-c", code)).split()
    assert folders == [str(released_tree() / package) for package in PACKAGES]


async def test_the_released_sdk_refuses_logprobs_whose_masks_it_would_drop(current):
    session = await current.session(record=["sampling_mask"], sampling={"top_k": 5})
    current.say("Yes.")
    await session.chat([user("Hi.")])
    script = (
        "import asyncio, sys, client_sdk\nasync def main():\n"
        "  async with client_sdk.GatewayClient(sys.argv[1]) as client:\n"
        "    try: await client.finalize(sys.argv[2])\n"
        "    except client_sdk.GatewayRefusal as error: print(error)\n"
        "asyncio.run(main())"
    )
    assert "Upgrade this SDK" in await released_python("-c", script, current.url, session.session_id)
