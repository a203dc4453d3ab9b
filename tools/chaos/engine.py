"""A scripted engine as a process, which writes each token to a journal before sending it.

Replies and logprobs are random, so nothing but the journal can tell what they were.
"""

import asyncio
import random
import re
import sys
import time
from itertools import count
from pathlib import Path

import msgspec
import uvloop
from aiohttp import web

from tools.chaos.evidence import Step, prefix_of
from tools.support.gateway import tokenizer_of
from tools.support.scripted_engine import Scripted, ScriptedEngine, json_response

MODEL = "smollm2"
FIRST_WEIGHTS_SECONDS = 4
# Enough ids for a question and all of a reply that is being resumed.
TAIL = 160


class JournalledEngine(ScriptedEngine):
    def __init__(self, journal, port, api_key, reply_seconds):
        super().__init__(script=self._make_up, keep_log=False, port=port, api_key=api_key)
        self._journal, self._reply_seconds = journal, reply_seconds
        self._tokenizer = tokenizer_of(MODEL)
        vocabulary = self._tokenizer.get_vocab()
        # Pieces of words, side by side: their text would almost never be encoded as the same ids.
        self._pieces = [token for piece, token in vocabulary.items() if piece.isascii() and piece.isalpha()]
        self._stop = vocabulary["<|im_end|>"]
        self._requests = count(time.time_ns())
        self._takes_pushes_at = time.monotonic() + FIRST_WEIGHTS_SECONDS

    def routes(self):
        for_pushes = {"/flush_cache": self._flush, "/update_weights_from_disk": self._load}
        return [*super().routes(), *(web.post(*route) for route in for_pushes.items())]

    async def _pause(self, request):
        """A quick trainer would otherwise push again before any replica could meet the first weights."""
        await asyncio.sleep(self._takes_pushes_at - time.monotonic())
        return await super()._pause(request)

    async def _flush(self, request):
        return web.Response()

    async def _load(self, request):
        self.version = (await request.json())["weight_version"]
        return json_response({"success": True})

    def exchange_of(self, body, headers):
        exchange = super().exchange_of(body, headers)
        exchange.number = next(self._requests)
        return exchange

    async def _answer(self, request, exchange):
        questions = re.findall(r"Question \d+ of \S+\.", self._tokenizer.decode(exchange.prompt[-TAIL:]))
        self._write(exchange, "began", question="".join(questions[-1:]), replica=request.remote)
        try:
            return await super()._answer(request, exchange)
        finally:
            self._write(exchange, exchange.finish["type"] if exchange.finish else "hung_up")

    def _make_up(self, _):
        ids = [*random.choices(self._pieces, k=random.randint(20, 60)), self._stop]
        logprobs = [-random.random() for _ in ids]
        return Scripted(ids, per_event=8, delay=self._reply_seconds / 40, logprobs=logprobs)

    def _sample(self, exchange, reply, start, end):
        prefix = prefix_of(exchange.prompt + exchange.ids)
        super()._sample(exchange, reply, start, end)
        tokens = {"ids": exchange.ids[start:], "logprobs": exchange.logprobs[start:]}
        self._write(exchange, "sampled", prefix=prefix, version=self.version, **tokens)

    def _write(self, exchange, event, **fields):
        self._journal.write(msgspec.json.encode(Step(exchange.number, time.time(), event, **fields)) + b"\n")


class BadEngine(JournalledEngine):
    """Has NaN weights: it fails each request at once, and its `/ready` answers 200."""

    def _make_up(self, _):
        return Scripted([random.choice(self._pieces)], broken="nan")

    def _write(self, exchange, event, **fields):
        # With no tokens in the journal, any that reaches a row is wrong.
        if event != "sampled":
            super()._write(exchange, "nan" if event == "stop" else event, **fields)


ENGINES = {"good": JournalledEngine, "bad": BadEngine}


async def main(kind, journal, port, key_file, reply_seconds):
    with Path(journal).open("ab", buffering=0) as file:
        async with ENGINES[kind](file, int(port), Path(key_file).read_text().strip(), float(reply_seconds)):
            await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
