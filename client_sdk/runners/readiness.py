"""Tells an agent that failed from one whose gateway did."""

import aiohttp

from client_sdk.records import Session

READY_SECONDS = 10.0


async def outage_of(session: Session) -> str | None:
    """Asks at the agent's own address, which is the only one known on another machine."""
    url = session.base_url.rpartition("/sessions/")[0] + "/readyz"
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=READY_SECONDS)) as http,
            http.get(url, allow_redirects=False) as response,
        ):
            # A proxy that hides the route says nothing of the gateway, and must not excuse every failure.
            return f"{url} answered {response.status}" if response.status >= 500 else None
    except (aiohttp.ClientError, TimeoutError) as error:
        return f"{url} cannot be reached ({str(error) or type(error).__name__})"
