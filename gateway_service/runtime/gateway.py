"""The parts of one replica, opened and closed together."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import msgspec

from gateway_service.codec import Codec
from gateway_service.core.pixels import ImageLimits
from gateway_service.core.routing import Routing
from gateway_service.engines.pool import EnginePool
from gateway_service.engines.probe import TokenizerProbe
from gateway_service.engines.waiting import WaitingRoom
from gateway_service.errors import StartupError
from gateway_service.runtime.incidents import IncidentLog
from gateway_service.runtime.receipts import Receipts
from gateway_service.runtime.replica import SessionCache
from gateway_service.runtime.room import Room
from gateway_service.runtime.telemetry import Metrics
from gateway_service.runtime.timeshare import Timeshare
from gateway_service.runtime.watch import Watch
from gateway_service.settings import Settings
from gateway_service.stores.base import Store
from gateway_service.stores.memory import MemoryStore
from gateway_service.stores.redis import open_redis

T = TypeVar("T")

LARGE_BODY_BYTES = 2**20
LONG_JOB_SECONDS = 0.025
PAUSE_SECONDS = 0.1
TOKENIZER_PROBE = "Do the gateway and its engine spell 2048 tokens, naïvely, the same way?"


@dataclass
class Gateway:
    settings: Settings
    model: str
    codec: Codec
    engines: EnginePool
    store: Store
    side_thread: ThreadPoolExecutor
    routing: Routing | None = None
    """Read when a session first records routed experts."""

    def __post_init__(self) -> None:
        self.incidents = IncidentLog(self.store)
        self.sessions = SessionCache(
            self.store, self.settings.cache_bytes, on_lost=self.incidents.record_lost
        )
        self.receipts = Receipts(self.store)
        self.watch = Watch(self.store, self.sessions, self.engines, self.incidents, self.receipts)
        self.room = Room()
        self.timeshare = Timeshare()
        self.metrics = Metrics()
        self.engines.on_failure = self.metrics.engine_failures.inc
        self.engines.room.on_change = self.metrics.waiting_turns.set

    @property
    def context_length(self) -> int:
        limits = filter(None, (self.settings.context_length, self.engines.context_length))
        length = min(limits, default=self.codec.context_length)
        assert length, "checked at start-up"
        return length

    @cached_property
    def image_limits(self) -> ImageLimits | None:
        """None where no image is shown to the model."""
        settings = self.settings
        if settings.replace_images or not self.codec.vision.placeholder_ids:
            return None
        return ImageLimits(
            bytes=settings.max_image_bytes, pixels=settings.max_image_pixels, count=settings.max_images
        )

    @property
    def body_limit(self) -> int:
        return self.settings.max_body_bytes + (self.settings.max_body_image_bytes if self.image_limits else 0)

    @cached_property
    def vocabulary_json(self) -> bytes:
        return msgspec.json.encode(self.codec.vocabulary())

    async def compute(self, work: Callable[[], T], *, large: bool) -> T:
        """Large work takes turns on one thread, which leaves the event loop to everyone else."""
        if not large:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self.side_thread, _paced, work)


def _paced(work: Callable[[], T]) -> T:
    """Decoders hold the interpreter while they run, so a long job is followed by a pause for the others."""
    began = time.monotonic()
    try:
        return work()
    finally:
        if (took := time.monotonic() - began) > LONG_JOB_SECONDS:
            time.sleep(min(took, PAUSE_SECONDS))


@asynccontextmanager
async def open_gateway(settings: Settings) -> AsyncIterator[Gateway]:
    async with AsyncExitStack() as stack:
        store: Store = MemoryStore()
        if settings.redis:
            store = await stack.enter_async_context(open_redis(settings.redis))
        engines = await stack.enter_async_context(
            EnginePool(
                settings.engines,
                api_key=settings.engine_api_key,
                wait_seconds=settings.engine_wait_seconds,
                added=store.workers,
                pushes=store.share_pushes,
                room=WaitingRoom(settings.engine_restart_seconds, settings.max_waiting_turns),
            )
        )
        reported = (await engines.describe()).model if settings.engines else None
        model = settings.model or reported
        if model is None:
            raise StartupError("No engine says which model it serves. Name the model with --model.")
        codec = _load_codec(model, settings)
        stops = [codec.decode([token]) for token in codec.stop_ids]
        special = [TokenizerProbe(stop, codec.encode(stop)) for stop in stops]
        await engines.verify(TOKENIZER_PROBE, codec.encode(TOKENIZER_PROBE), special)
        if not (settings.context_length or engines.context_length or codec.context_length):
            raise StartupError(
                "Neither the engine nor the model gives a context length. Set --context-length."
            )
        side_thread = stack.enter_context(ThreadPoolExecutor(1, "large-input"))
        gateway = Gateway(settings, model, codec, engines, store, side_thread)
        stack.callback(gateway.timeshare.close)
        if gateway.image_limits and codec.vision.marker:
            await engines.prove_images(codec.vision.marker)
        await stack.enter_async_context(gateway.watch.running())
        yield gateway


def _load_codec(model: str, settings: Settings) -> Codec:
    try:
        return Codec.load(
            model,
            chat_template=settings.chat_template,
            reply_format=settings.reply_format,
            reply_format_file=settings.reply_format_file,
            escape_special_tokens=settings.escape_special_tokens,
        )
    except StartupError as error:
        if settings.model:
            raise
        raise StartupError(f"{error} That is the model the engine reports; --model overrides it.") from None
