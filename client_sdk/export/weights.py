"""Makes SGLang workers load new weights from a folder."""

from collections.abc import Sequence
from os import PathLike

from client_sdk import own_pushes
from client_sdk.export.engine_admin import Weights, Worker, engine_urls
from client_sdk.export.lockstep import Lockstep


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
    own_pushes.note((worker.url for worker in workers), weights.label)
    Lockstep(workers).while_paused(lambda worker: worker.load(weights))
