"""The requests that a trainer makes of one SGLang worker."""

import json
from collections.abc import Sequence
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from client_sdk.errors import RolloutError
from client_sdk.export.checkpoints import require_kind, share_weights
from client_sdk.formats.values import http_url
from client_sdk.sockets import keep_alive

KEY_HINT = "Start SGLang with --admin-api-key, and pass that key as admin_key."
UNLOAD_SECONDS = 60
STUCK_ADAPTER_HINT = (
    "SGLang 0.5 waits for ever to unload an adapter if a request for it was aborted while in the queue. "
    "Restart the worker, and use SGLang 1.0 or push only while nothing samples."
)
# What a proxy answers for a worker that is gone.
GONE = (502, 503, 504)


class Unreachable(RolloutError):
    """The worker is down, as far as can be told from here."""


class NoAnswer(Unreachable):
    pass


class Weights(Struct, frozen=True):
    """What one push loads. `path` is the folder as the workers see it."""

    path: str
    label: str
    adapter: str | None

    @classmethod
    def checked(
        cls,
        folder: str | PathLike[str],
        version: str | int,
        worker_folder: str | PathLike[str] | None,
        adapter: str | None,
    ) -> Self:
        local = Path(folder).absolute()
        if adapter is not None and worker_folder is None and not local.is_dir():
            # The workers would say so only after they have unloaded the adapter that is in use.
            raise ValueError(
                f"{local} is not a folder. If only the workers see it, pass it as worker_folder too."
            )
        # It may exist only where the workers run.
        if local.is_dir():
            require_kind(local, is_adapter=adapter is not None)
            share_weights(local)
        return cls(str(local) if worker_folder is None else fspath(worker_folder), str(version), adapter)


def engine_urls(engines: str | Sequence[str]) -> list[str]:
    urls = [engines] if isinstance(engines, str) else list(engines)
    if not urls:
        raise ValueError("Name the URL of each SGLang worker that should get the weights.")
    return [http_url(url, "A worker's URL", 30000).rstrip("/") for url in urls]


class Worker(Struct, frozen=True):
    url: str
    key: str | None
    timeout: float

    def __post_init__(self) -> None:
        if self.key and not (self.key.isascii() and self.key.isprintable()):
            raise ValueError("A worker's key must be printable ASCII. Does it end in a newline?")

    def pause(self) -> None:
        self._post("/pause_generation", {"mode": "abort"})

    def flush(self) -> None:
        self._post("/flush_cache", {})

    def resume(self) -> None:
        self._post("/continue_generation", {})

    def load(self, *loads: Weights) -> None:
        for weights in loads:
            path, label, name = weights.path, weights.label, weights.adapter
            if name is None:
                self._post("/update_weights_from_disk", {"model_path": path, "weight_version": label})
            else:
                self._unload_adapter(name)
                self._post("/load_lora_adapter", {"lora_name": name, "lora_path": path})
                self._post("/update_weight_version", {"new_version": label, "abort_all_requests": False})

    def require_answer(self) -> None:
        self._ask("/model_info")

    def require_warm(self) -> None:
        """SGLang listens before it has warmed up. Only /health tells that in every release."""
        if (status := self._ask("/health")[0]) >= 500:
            raise Unreachable(f"{self.url}/health answered {status}.")

    def label(self, connection: HTTPConnection) -> str | None:
        """None if the worker answers, but does not tell."""
        status, answer = self._ask_on(connection, "/model_info")
        if status == 404:
            _, answer = self._ask_on(connection, "/get_model_info")
        try:
            label = json.loads(answer)["weight_version"]
        except (ValueError, LookupError, TypeError):
            return None
        return label if isinstance(label, str) else None

    def connection(self) -> HTTPConnection:
        """As in the rest of the SDK, a proxy in the environment is not for the cluster's own hosts."""
        parts = urlsplit(self.url)
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        try:
            return kind(parts.netloc, timeout=self.timeout)
        except HTTPException as error:
            raise RolloutError(f"Cannot reach the worker at {self.url} ({error}).") from None

    def _ask_on(
        self, connection: HTTPConnection, path: str, body: dict[str, Any] | None = None
    ) -> tuple[int, bytes]:
        headers = {"Content-Type": "application/json"}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        try:
            connection.request(method, urlsplit(self.url).path + path, content, headers)
            # A load is silent for minutes. Without these, so would be a host that vanished during it.
            keep_alive(connection.sock, idle_seconds=15, probe_seconds=5, probes=9)
            response = connection.getresponse()
            status, answer = response.status, response.read()
        except (OSError, HTTPException) as error:
            if isinstance(error, TimeoutError) and error.errno is None:
                raise NoAnswer(f"{self.url}{path} did not answer in {self.timeout:g} s.") from None
            raise Unreachable(f"Cannot reach the worker at {self.url}{path} ({error}).") from None
        if status in GONE:
            raise Unreachable(self._refusal(path, status, answer))
        return status, answer

    def _ask(self, path: str, body: dict[str, Any] | None = None) -> tuple[int, bytes]:
        with closing(self.connection()) as connection:
            return self._ask_on(connection, path, body)

    def _post(self, path: str, body: dict[str, Any]) -> None:
        status, answer = self._ask(path, body)
        if status >= 300:
            raise RolloutError(self._refusal(path, status, answer))

    def _refusal(self, path: str, status: int, answer: bytes) -> str:
        hint = f" {KEY_HINT}" if status in (401, 403) else ""
        return f"{self.url}{path} answered {status}: {answer[:500].decode(errors='replace')!r}.{hint}"

    def _unload_adapter(self, name: str) -> None:
        impatient = replace(self, timeout=min(self.timeout, UNLOAD_SECONDS))
        try:
            impatient._post("/unload_lora_adapter", {"lora_name": name})
        except NoAnswer as error:
            raise RolloutError(f"{error} {STUCK_ADAPTER_HINT}") from None
        except RolloutError:
            # The first push has nothing to unload. If an old one stays for another reason, the load fails.
            pass
