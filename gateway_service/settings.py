"""A gateway's settings. Each is a flag of `serve`, and is also read from `GATEWAY_<FLAG>`."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str | None = None
    engines: tuple[str, ...] = ()
    engine_api_key: str | None = field(default=None, repr=False)
    redis: str | None = field(default=None, repr=False)
    host: str = "127.0.0.1"
    port: int = 8000
    workers: int = 1
    admin_key: str | None = field(default=None, repr=False)
    public_url: str | None = None

    context_length: int | None = None
    chat_template: Path | None = None
    reply_format: str | None = None
    reply_format_file: Path | None = None
    escape_special_tokens: bool = True
    replace_images: bool = False

    max_body_bytes: int = 32 * 2**20
    max_requests: int = 4096
    max_waiting_turns: int = 2048
    max_in_flight_bytes: int = 2**31
    max_session_turns: int = 4096
    max_session_tokens: int = 16_000_000
    max_session_blob_bytes: int = 2**30
    max_images: int = 1024
    max_image_bytes: int = 32 * 2**20
    max_image_pixels: int = 64_000_000
    max_body_image_bytes: int = 256 * 2**20
    cache_bytes: int = 2**30

    stream_interval: int = 64
    engine_wait_seconds: float = 600
    engine_restart_seconds: float = 0
    keep_alive_seconds: float = 15
    drain_seconds: float = 600
    log_level: str = "info"
