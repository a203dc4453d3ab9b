"""The way from a sandbox to the gateway. In a container, a loopback address is the container itself."""

import re
import shlex
import socket
from ipaddress import ip_address
from urllib.parse import urlsplit

from harbor.models.trial.config import EnvironmentConfig
from harbor.trial.trial import Trial

from client_sdk.errors import InfrastructureError, SetupError
from client_sdk.records import Session
from client_sdk.runners.harbor.probes import answer_to

CONNECT_SECONDS = 10
# Behind a proxy, a direct connection says nothing of the agent's.
WITHOUT_PROXY = '[ -z "$http_proxy$https_proxy$all_proxy$HTTP_PROXY$HTTPS_PROXY$ALL_PROXY" ]'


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


def address_of(session: Session) -> str:
    return urlsplit(session.base_url).netloc


async def is_open(trial: Trial, session: Session) -> bool | None:
    """None if the sandbox cannot tell."""
    sandbox = trial.agent_environment
    if sandbox.network_policy.network_mode != "public":
        return None  # It may let the gateway through only while the agent runs.
    url = urlsplit(session.base_url)
    port = url.port or (443 if url.scheme == "https" else 80)
    connect = shlex.join(["bash", "-c", 'exec 3<>"/dev/tcp/$0/$1"', str(url.hostname), str(port)])
    # The status is printed, since a dead sandbox gives one of its own.
    command = f"{WITHOUT_PROXY} && {{ timeout {CONNECT_SECONDS} {connect}; echo connect=$?; }}"
    answer = await answer_to(sandbox, command, cwd="/", env=trial.agent.extra_env)
    status = re.search(r"connect=(0|1|124)\b", (answer and answer.stdout) or "")
    return status[1] == "0" if status else None


def out_of_reach(agent: str, session: Session) -> SetupError:
    url = urlsplit(session.base_url)
    return SetupError(
        f"{agent} calls the model from inside its sandbox, where {url.hostname} is not this machine, so it "
        "cannot reach the gateway. Start the gateway with --host 0.0.0.0, an admin key, and "
        f"--public-url http://ADDRESS:{url.port or 8000}, where ADDRESS is one that the sandbox can reach "
        "(for Docker on Linux, 172.17.0.1). Or choose an agent that calls from the host, such as terminus-2."
    )


def closed(session: Session) -> InfrastructureError:
    return InfrastructureError(
        f"The sandbox cannot connect to the gateway at {address_of(session)}. "
        "Check the gateway's --host and --public-url, and any firewall between them."
    )
