"""Several processes on one port, which start and stop together."""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, wait

from gateway_service.errors import StartupError
from gateway_service.metrics import SHARED_FOLDER_VARIABLE


def run_workers(count: int, work: Callable[[socket.socket], None], listener: socket.socket) -> None:
    """When one worker ends the rest drain, so that whatever runs the replica can start it again."""
    spawn = multiprocessing.get_context("spawn")
    complaints, complain = spawn.Pipe(duplex=False)
    workers = [spawn.Process(target=_worker, args=(work, listener, complain)) for _ in range(count)]

    def stop(*_: object) -> None:
        for worker in workers:
            worker.terminate()

    with tempfile.TemporaryDirectory(prefix="rollout-gateway-metrics-") as folder:
        os.environ[SHARED_FOLDER_VARIABLE] = folder
        for worker in workers:
            worker.start()
        # Held open here, the port would go on taking connections while the workers drain.
        listener.close()
        signal.signal(signal.SIGINT, stop)
        signal.signal(signal.SIGTERM, stop)
        wait([worker.sentinel for worker in workers])
        stop()
        for worker in workers:
            worker.join()
    if complaints.poll():
        raise StartupError(complaints.recv())
    if failed := [worker.exitcode for worker in workers if worker.exitcode not in (0, -signal.SIGTERM)]:
        sys.exit(f"A worker process ended with status {failed[0]}.")


def _worker(
    work: Callable[[socket.socket], None], listener: socket.socket, complain: "Connection[str, str]"
) -> None:
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        work(listener)
    except StartupError as error:
        complain.send(str(error))


def _stop_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
