"""An agent that sends a screenshot a turn, and keeps them all in its history."""

import base64
import io
import random
from dataclasses import dataclass, replace
from statistics import fmean
from tempfile import TemporaryDirectory

import msgspec
from PIL import Image

from benchmarks.load import run_side_by_side
from benchmarks.workloads import MODEL, Workload
from client_sdk.records import SessionRows
from tools.support.vision import VisionEngine, placeholder_id, vision_folder

SCREEN = 1280, 720
TEMPLATE = "qwen3_vl"


def screenshot(session, turn):
    """A plain window with a patch of noise, which makes a PNG of 150 to 350 kB."""
    choose = random.Random(f"{session}.{turn}")
    size = 400, choose.randrange(120, 290)
    screen, file = Image.new("RGB", SCREEN, "white"), io.BytesIO()
    screen.paste(Image.frombytes("RGB", size, choose.randbytes(3 * size[0] * size[1])))
    screen.save(file, "PNG", compress_level=1)
    return file.getvalue()


@dataclass(frozen=True)
class Screenshots(Workload):
    def observation(self, session, turn):
        url = f"data:image/png;base64,{base64.b64encode(screenshot(session, turn)).decode()}"
        return [{"type": "image_url", "image_url": {"url": url}}]


# The first request has no image yet.
WORKLOAD = Screenshots("screenshots", sessions=2, turns=51, reply_tokens=60)


async def screenshots(stack, targets, workload=WORKLOAD, waves=4):
    """Waves of sessions that all stay open. Only the first makes room for the requests in flight."""
    reply = workload.reply_ids()
    async with VisionEngine(placeholder_id(MODEL), script=lambda _: reply, keep_log=False) as engine:
        with TemporaryDirectory() as folder:
            vision_folder(folder, like=MODEL, template=TEMPLATE)
            target = await replace(stack, engine_url=engine.url).gateway(folder=folder)
        runs, memory, idle = [], [], target.memory()
        for wave in range(waves):
            runs += await run_side_by_side(stack.http, workload, [target], wave * workload.sessions)
            memory.append(target.memory())
    agents = [agent for run in runs for agent in run.agents]
    stored = stack.stored_bytes() / len(agents)
    raw = fmean([await _image_bytes(stack, agent) for agent in agents])
    figures = {
        "cpu_ms_by_turn": [fmean(costs) for costs in zip(*(run.costs for run in runs), strict=True)],
        "raw_mb_a_session": raw / 1e6,
        "redis_mb_a_session": stored / 1e6,
        "redis_over_raw": stored / raw,
        "memory_mb_of_first_wave": (memory[0] - idle) / 1e6,
        "memory_mb_a_later_session": (memory[-1] - memory[0]) / (len(agents) - workload.sessions) / 1e6,
    }
    return {target.name: figures}


async def _image_bytes(stack, agent):
    """Of the session's one row, which must have the images that were sent."""
    url = f"{agent.target.create_url}/{agent.session}/finalize"
    async with stack.http.post(url, headers={"Accept": "application/msgpack"}) as response:
        packed = msgspec.msgpack.decode(await response.read(), type=SessionRows)
    [row] = [row.unpack(packed.blobs) for row in packed.trajectories]
    sent = [screenshot(agent.number, turn) for turn in range(agent.workload.turns - 1)]
    assert [image.data for image in row.images] == sent, "a row has other images"
    return sum(map(len, sent))
