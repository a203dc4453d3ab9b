"""Logs of turns that are made up and put straight in the store, which is far quicker than asking for them."""

import asyncio
import random

import msgspec

from client_sdk.blobs import ImageSpan, StoredExperts, blob_digest
from client_sdk.columns import LOGPROBS, SAMPLING_MASK
from client_sdk.records import Sampling, VersionSpan
from gateway_service.core.conversation import Image, Message, Text, ToolCall, digest
from gateway_service.core.tokens import pack_ids
from gateway_service.sessions.turns import Frame, Turn, encode_turn
from gateway_service.stores.base import Entry

AGENTS = {"solver": {}, "critic": {}, "judge": {"train": False}}
PLACEHOLDER = 9


class Log:
    def __init__(self, seed=0, *, rich=False):
        """A `rich` one has images, experts, sampling masks and stray placeholders."""
        self.random, self.rich = random.Random(seed), rich
        self.turns, self.blobs, self._lengths = [], {}, {None: 0}

    def add(self, parent=None, *, agent=None, echoed=None, repeats=None, drops_last_id=False, image_bytes=0):
        """A root that goes on from `echoed` begins with some of the context and messages of `repeats`."""
        choose, number = self.random, len(self.turns)
        ids = [choose.randrange(300, 40_000) for _ in range(choose.randrange(20))]
        context, said = pack_ids(ids), f"Said {choose.randrange(30)}."
        messages = [Message("user", said)]
        if repeats and not repeats.images:
            context = repeats.context[: 4 * choose.randrange(60)] + context
            messages = [*repeats.messages[: choose.randrange(5)], *messages]
        start, images = self._lengths[parent and parent.id] - drops_last_id, ()
        if image_bytes:
            name, at = self._blob(choose.randbytes(image_bytes)), start + len(context) // 4
            images = (ImageSpan(name, "image/png", at, at + choose.randint(1, 5)),)
            context += pack_ids([PLACEHOLDER])
            messages.append(Message("user", (Text("See."), Image(name, "image/png", 32, 32))))
        context += pack_ids([1])
        sampled = [choose.randrange(300, 40_000) for _ in range(choose.randint(1, 6))]
        count, cut = len(sampled), choose.randrange(len(sampled))
        versions = [VersionSpan("1", 0, cut), VersionSpan(f"{number + 2}", cut, count)]
        calls = (ToolCall(f"call-{number}", "look", "{}"),) * choose.randrange(2)
        most = 7 if self.rich else 2**70
        tools = choose.choice([[], [{"type": "function", "function": {"name": "look", "most": most}}]])
        turn = Turn(
            id=f"turn-{number}",
            request=digest((parent and parent.id, said)),
            agent=parent.agent if parent else agent,
            parent_id=parent and parent.id,
            echoed_id=(parent or echoed) and (parent or echoed).id,
            frame=None if parent else Frame(msgspec.json.encode(tools), b"{}"),
            messages=messages,
            drops_last_id=drops_last_id,
            context=context,
            sampled=pack_ids(sampled),
            logprobs=LOGPROBS.pack([-choose.random() for _ in sampled]),
            images=images,
            blob_bytes=image_bytes,
            reply=Message("assistant", f"Reply {number}.", choose.choice(["", "Hm."]), calls),
            finish_reason=choose.choice(["stop", "length"]),
            weight_versions=[span for span in versions if span.start < span.end],
            sampling=Sampling(temperature=0.5),
            notes=("malformed_call",) * choose.randrange(2),
            began_at=1000.0 + number,
            seconds=choose.choice([0.5, 1.5]),
        )
        added = turn.context_tokens + count
        if self.rich:
            turn = msgspec.structs.replace(turn, **self._beyond_text(parent, sampled, added - drops_last_id))
        self._lengths[turn.id] = start + added
        self.turns.append(turn)
        return turn

    def _beyond_text(self, parent, sampled, added):
        """Now and then a turn lacks what the others have."""
        choose = self.random
        sets = [[token, *range(choose.randrange(3))] for token in sampled]
        experts = StoredExperts("u1", 2, 1, (self._blob(choose.randbytes(2 * (added - (not parent)))),))
        return {
            "columns": {SAMPLING_MASK.name: SAMPLING_MASK.pack(sets)} if choose.random() < 0.97 else {},
            "experts": experts if choose.random() < 0.97 else None,
            "stray_placeholder": choose.random() < 0.05,
        }

    def _blob(self, data):
        self.blobs[blob_digest(data)] = data
        return blob_digest(data)

    async def put(self, store, session):
        head = (await store.read(session.session_id, b"")).log_head
        for turn in self.turns:
            entry = Entry(
                id=turn.id,
                parent_id=turn.parent_id,
                data=encode_turn(turn),
                context_tokens=turn.context_tokens,
                sampled_tokens=turn.sampled_tokens,
                blobs={name: self.blobs[name] for name in turn.blobs()},
            )
            head, _ = await store.append(session.session_id, session.api_key, head, entry)


def random_log(seed):
    """Of `AGENTS`."""
    log = Log(seed, rich=seed % 2 == 0)
    choose = log.random
    trunk, forks = choose.choice([0, 0, 25]), choose.choice([1, 5, 25])
    last = None
    for _ in range(trunk):
        last = log.add(last, agent="solver", drops_last_id=bool(last) and choose.random() < 0.2)
    for _ in range(forks):
        other = choose.choice(log.turns[-12:]) if log.turns else None
        image_bytes = choose.choice([0, 0, 1, 20]) * log.rich
        if other and choose.random() < 0.75:
            log.add(other, drops_last_id=choose.random() < 0.4, image_bytes=image_bytes)
        else:
            roots = [turn for turn in log.turns if turn.parent_id is None]
            repeats = roots[-1] if roots else None
            echoed = choose.choice([None, repeats])
            agent = echoed.agent if echoed else choose.choice(list(AGENTS))
            log.add(agent=agent, echoed=echoed, repeats=repeats, image_bytes=image_bytes)
    return log


def game(moves, **options):
    """Before each move there is a side question."""
    log = Log(**options)
    last = log.add()
    for _ in range(moves):
        log.add(last)
        last = log.add(last)
    return log


def playing(store, log, result):
    """A runner, which a buffer may run on a loop of its own."""
    loop = asyncio.get_running_loop()

    async def runner(*, session):
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(log.put(store, session), loop))
        return result

    return runner
