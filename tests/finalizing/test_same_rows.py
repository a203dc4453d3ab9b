"""Over random trees, rows and episodes are those of the last release whose gateway built every row."""

import msgspec
import pytest
from msgspec.structs import replace

from client_sdk import Batch, GatewayClient, TaskResult
from tests.finalizing.logs import AGENTS, playing, random_log
from tests.released.comparing import as_json, less_additions
from tests.released.tree import released_replica
from tools.support.models import model_folder

BEFORE_TREES = "d7de754"
MSGPACK = {"Accept": "application/msgpack"}
SEEDS = 10


@pytest.fixture(scope="module")
async def earlier(gateway, redis_url):
    flags = "--model", model_folder("smollm2"), "--redis", redis_url
    async with released_replica(gateway.engine, *flags, commit=BEFORE_TREES) as replica:
        yield replica


def unexplained(rows):
    """That release forks at the same turns, but compares them with other conversations."""
    for turn in (turn for row in rows for turn in row.turns):
        turn.fork = bool(turn.fork)
    return rows


def take_forks(answer):
    return [turn.pop("fork") for row in answer["trajectories"] for turn in row["turns"]]


def assert_same_causes(ours, theirs):
    """That release blamed the template even where the agent had changed something too."""
    for fork, earlier in zip(ours, theirs, strict=True):
        assert bool(fork) == bool(earlier)
        if earlier and earlier["cause"] != "template":
            assert fork["cause"] == earlier["cause"]
        if earlier and fork["cause"] == earlier["cause"] in ("repeat", "template"):
            assert less_additions(fork, earlier) == earlier


async def test_each_form_gives_the_same_rows(gateway, earlier, client, store):
    met = set()
    async with GatewayClient(earlier.url) as through_earlier:
        for seed in range(SEEDS):
            session, log = await gateway.session(agents=AGENTS), random_log(seed)
            await log.put(store, session)
            for headers, codec in (({}, msgspec.json), (MSGPACK, msgspec.msgpack)):
                ours, theirs = [
                    codec.decode((await one.request("GET", f"{session.path}/rows", headers=headers)).body)
                    for one in (gateway, earlier)
                ]
                forks = take_forks(ours)
                assert_same_causes(forks, take_forks(theirs))
                assert ours == theirs, seed
            rows = await client.finalize(session.session_id, select="all")
            assert [as_json(turn.fork) for row in rows for turn in row.turns] == forks, seed
            earlier_rows = await through_earlier.finalize(session.session_id, select="all")
            assert unexplained(rows) == unexplained(earlier_rows), seed
            met |= {*theirs["dropped"], *(key for row in theirs["trajectories"] for key in row)}
            met |= {row.kind for row in rows}
    assert met >= {"wrong_stop_token", "frozen", "superseded", "branch"}
    assert met >= {"images", "routed_experts", "columns", "stray_placeholder"}


def any_result(log):
    choose, ids = log.random, [turn.id for turn in log.turns if turn.agent != "judge"] or ["unknown"]
    anyones = [turn.id for turn in log.turns]
    return TaskResult(
        reward=choose.choice([None, 1.0, 1.0]),
        finished=choose.choice([True, True, True, False]),
        agent_rewards=choose.choice([{}, {"solver": 2.0}]),
        turn_rewards={
            choose.choice(choose.choice([ids] * 9 + [anyones])): 0.25 for _ in range(choose.randrange(4))
        },
        final_turn=choose.choice([None, choose.choice(ids)]),
    )


def by_turn(group):
    return {turn.id: float(place) for place, turn in enumerate(group.episodes[0].turns)}


@pytest.mark.parametrize("select", ["main", "used", "all"])
async def test_an_episode_reports_the_same(earlier, client, store, select):
    async def outcome(client, runner):
        episode = await client.run_episode(
            {}, runner, group_id="0", select=select, agents=AGENTS, mask_unfinished_episode=True
        )
        batch = Batch([replace(episode, session_id="", run_id="", model="", seconds=0, other_seconds=0)])
        batch.groups[0].assign_advantages(of_group=by_turn)
        summary = batch.summary()
        unexplained(episode.trajectories)
        return summary, batch.groups[0].weight_versions, batch.episodes

    async with GatewayClient(earlier.url) as through_earlier:
        for seed in range(SEEDS):
            log = random_log(seed)
            runner = playing(store, log, any_result(log))
            assert await outcome(client, runner) == await outcome(through_earlier, runner), seed
