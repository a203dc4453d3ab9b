"""A gateway at a loopback address, which in a container is the container itself."""

import shlex
import socket
from ipaddress import ip_address
from urllib.parse import urlsplit

from harbor.environments.base import BaseEnvironment
from harbor.models.trial.config import EnvironmentConfig

from client_sdk.errors import SetupError
from client_sdk.records import Session


def is_loopback(session: Session) -> bool:
    host = urlsplit(session.base_url).hostname or ""
    if host.rstrip(".").rpartition(".")[2] == "localhost":
        return True
    try:
        address = ip_address(socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST)[0][4][0])
    except socket.gaierror:
        return False
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def may_share_network(config: EnvironmentConfig) -> bool:
    """With the host. A Compose overlay can ask for that, and a user's own class can do anything."""
    return bool(config.import_path or config.extra_docker_compose or config.type == "singularity")


async def is_refused_in(sandbox: BaseEnvironment, session: Session) -> bool:
    if sandbox.network_policy.network_mode != "public":
        return False  # It may let the gateway through only once the agent runs.
    url = urlsplit(session.base_url)
    port = url.port or (443 if url.scheme == "https" else 80)
    connect = ["bash", "-c", 'exec 3<>"/dev/tcp/$0/$1"', str(url.hostname), str(port)]
    try:
        # Another status means that there is no bash to ask.
        return bool((await sandbox.exec(shlex.join(connect))).return_code == 1)
    except Exception:
        # The agent will meet a broken sandbox too, and Harbor would grade the task after a hook's error.
        return False


def out_of_reach(agent: str, session: Session) -> SetupError:
    url = urlsplit(session.base_url)
    return SetupError(
        f"{agent} calls the model from inside its sandbox, where {url.hostname} is not this machine, so it "
        "cannot reach the gateway. Start the gateway with --host 0.0.0.0, an admin key, and "
        f"--public-url http://ADDRESS:{url.port or 8000}, where ADDRESS is one that the sandbox can reach "
        "(for Docker on Linux, 172.17.0.1). Or choose an agent that calls from the host, such as terminus-2."
    )
