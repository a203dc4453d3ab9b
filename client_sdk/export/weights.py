"""Makes SGLang workers load new weights from a folder."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from msgspec import Struct

from client_sdk.errors import RolloutError
from client_sdk.formats.values import http_url


def push_weights(
    engines: str | Sequence[str],
    folder: str | PathLike[str],
    version: str,
    *,
    admin_key: str | None = None,
    timeout: float = 1800,
) -> None:
    """Pause, flush the cache, load, continue. Each worker must see `folder` at the same path.

    No worker continues until all have loaded, so an episode never goes back to older weights. If a step
    fails, it raises and leaves none paused; the workers may then differ, so push again before sampling.
    `admin_key` is SGLang's `--admin-api-key`, or else its `--api-key`.
    """
    workers = [_Worker(url, admin_key, timeout) for url in engine_urls(engines)]
    update = {"model_path": str(Path(folder).absolute()), "weight_version": version}
    try:
        _on_all(workers, lambda worker: worker.post("/pause_generation", {"mode": "abort"}))
        _on_all(workers, lambda worker: worker.post("/flush_cache", {}))
        _on_all(workers, lambda worker: worker.post("/update_weights_from_disk", update))
    except BaseException:
        with suppress(RolloutError):
            _resume(workers)
        raise
    _resume(workers)


def engine_urls(engines: str | Sequence[str]) -> list[str]:
    urls = [engines] if isinstance(engines, str) else list(engines)
    if not urls:
        raise ValueError("Name the URL of each SGLang worker that should get the weights.")
    return [http_url(url, "A worker's URL").rstrip("/") for url in urls]


class _Worker(Struct):
    url: str
    admin_key: str | None
    timeout: float

    def post(self, path: str, body: dict[str, Any]) -> None:
        request = Request(self.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"})
        if self.admin_key:
            request.add_unredirected_header("Authorization", f"Bearer {self.admin_key}")
        try:
            # As in the rest of the SDK, a proxy in the environment is not for the cluster's own hosts.
            with build_opener(ProxyHandler({})).open(request, timeout=self.timeout) as response:
                response.read()
        except HTTPError as error:
            with error:
                answer = error.read(500).decode(errors="replace")
            hint = " Pass the worker's key as admin_key." if error.code in (401, 403) else ""
            raise RolloutError(f"{self.url}{path} answered {error.code}: {answer!r}.{hint}") from None
        except (OSError, HTTPException) as error:
            raise RolloutError(f"Cannot reach the worker at {self.url}{path} ({error}).") from None


def _resume(workers: list[_Worker]) -> None:
    _on_all(workers, lambda worker: worker.post("/continue_generation", {}))


def _on_all(workers: list[_Worker], step: Callable[[_Worker], None]) -> None:
    with ThreadPoolExecutor(len(workers)) as pool:
        futures = [pool.submit(step, worker) for worker in workers]
    for future in futures:
        future.result()
