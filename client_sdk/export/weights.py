"""Makes SGLang workers load new weights from a folder."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException
from os import PathLike, fspath
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from msgspec import Struct
from msgspec.structs import replace

from client_sdk.errors import RolloutError
from client_sdk.export.checkpoints import require_kind, share_weights
from client_sdk.formats.values import http_url

KEY_HINT = "Start SGLang with --admin-api-key, and pass that key as admin_key."
UNLOAD_SECONDS = 60
STUCK_ADAPTER_HINT = (
    "SGLang 0.5 waits for ever to unload an adapter if a request for it was aborted while in the queue. "
    "Restart the worker, and use SGLang 1.0 or push only while nothing samples."
)


def push_weights(
    engines: str | Sequence[str],
    folder: str | PathLike[str],
    version: str | int,
    *,
    admin_key: str | None = None,
    timeout: float = 1800,
    worker_folder: str | PathLike[str] | None = None,
    adapter: str | None = None,
) -> None:
    """Pause, flush the cache, load, continue. `worker_folder` is `folder` as the workers see it.

    No worker continues until all have loaded, so an episode never goes back to older weights. If a step
    fails, it raises and leaves none paused; the workers may then differ, so push again before sampling.
    With `adapter`, the folder holds a LoRA adapter, which takes the place of any other of that name.
    `admin_key` is the key that SGLang was started with as `--admin-api-key`.
    """
    workers = [_Worker(url, admin_key, timeout) for url in engine_urls(engines)]
    local = Path(folder).absolute()
    path = str(local) if worker_folder is None else fspath(worker_folder)
    label = str(version)
    if adapter is not None and worker_folder is None and not local.is_dir():
        # The workers would say so only after they have unloaded the adapter that is in use.
        raise ValueError(
            f"{local} is not a folder. If only the workers see it, pass it as worker_folder too."
        )
    # It may exist only where the workers run.
    if local.is_dir():
        require_kind(local, is_adapter=adapter is not None)
        share_weights(local)
    try:
        _on_all(workers, lambda worker: worker.post("/pause_generation", {"mode": "abort"}))
        _on_all(workers, lambda worker: worker.post("/flush_cache", {}))
        if adapter is None:
            _on_all(workers, lambda worker: worker.load_model(path, label))
        else:
            _on_all(workers, lambda worker: worker.load_adapter(adapter, path, label))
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


class _NoAnswer(RolloutError):
    pass


class _Worker(Struct):
    url: str
    admin_key: str | None
    timeout: float

    def load_model(self, path: str, version: str) -> None:
        self.post("/update_weights_from_disk", {"model_path": path, "weight_version": version})

    def load_adapter(self, name: str, path: str, version: str) -> None:
        impatient = replace(self, timeout=min(self.timeout, UNLOAD_SECONDS))
        try:
            impatient.post("/unload_lora_adapter", {"lora_name": name})
        except _NoAnswer as error:
            raise RolloutError(f"{error} {STUCK_ADAPTER_HINT}") from None
        except RolloutError:
            # The first push has nothing to unload. If an old one stays for another reason, the load fails.
            pass
        self.post("/load_lora_adapter", {"lora_name": name, "lora_path": path})
        self.post("/update_weight_version", {"new_version": version, "abort_all_requests": False})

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
            hint = f" {KEY_HINT}" if error.code in (401, 403) else ""
            raise RolloutError(f"{self.url}{path} answered {error.code}: {answer!r}.{hint}") from None
        except TimeoutError:
            raise _NoAnswer(f"{self.url}{path} did not answer in {self.timeout:g} s.") from None
        except (OSError, HTTPException) as error:
            raise RolloutError(f"Cannot reach the worker at {self.url}{path} ({error}).") from None


def _resume(workers: list[_Worker]) -> None:
    _on_all(workers, lambda worker: worker.post("/continue_generation", {}))


def _on_all(workers: list[_Worker], step: Callable[[_Worker], None]) -> None:
    with ThreadPoolExecutor(len(workers)) as pool:
        futures = [pool.submit(step, worker) for worker in workers]
    for future in futures:
        future.result()
