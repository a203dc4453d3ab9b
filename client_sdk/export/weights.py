"""Makes SGLang workers load new weights from a folder."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from os import PathLike

from client_sdk.errors import RolloutError
from client_sdk.export.engine_admin import Weights, Worker, engine_urls, last_pushed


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
    workers = [Worker(url, admin_key, timeout) for url in engine_urls(engines)]
    weights = Weights.checked(folder, version, worker_folder, adapter)
    last_pushed.update((worker.url, weights) for worker in workers)
    try:
        _on_all(workers, Worker.pause)
        _on_all(workers, Worker.flush)
        _on_all(workers, lambda worker: worker.load(weights))
    except BaseException:
        with suppress(RolloutError):
            _on_all(workers, Worker.resume)
        raise
    _on_all(workers, Worker.resume)


def _on_all(workers: list[Worker], step: Callable[[Worker], None]) -> None:
    with ThreadPoolExecutor(len(workers)) as pool:
        futures = [pool.submit(step, worker) for worker in workers]
    for future in futures:
        future.result()
