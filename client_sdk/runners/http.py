"""An agent behind an HTTP service."""

import json
from collections.abc import Mapping
from typing import Any

import aiohttp
import msgspec

from client_sdk.adapters import RewardAdapter
from client_sdk.errors import InfrastructureError
from client_sdk.formats.values import exact_sample, http_url
from client_sdk.result import MAX_RESULT_BYTES, TaskResult, parse_result
from client_sdk.runners.base import OWN_ARGUMENTS
from client_sdk.runners.faults import UNAVAILABLE


class HttpRunner:
    """POSTs `{session, sample_index, repeat_index, sample}`; the answer is a `TaskResult` as JSON."""

    def __init__(
        self,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        reward_adapter: RewardAdapter | None = None,
    ) -> None:
        self.url = http_url(url, "The service's URL")
        self.headers = {"Content-Type": "application/json", **(headers or {})}
        self.reward_adapter = reward_adapter

    async def __call__(self, /, **arguments: Any) -> TaskResult:
        own = {name: arguments.pop(name) for name in OWN_ARGUMENTS}
        data = json.dumps(msgspec.to_builtins(own) | {"sample": exact_sample(arguments)}).encode()
        try:
            status, body = await self._post(data)
        except aiohttp.ClientError as error:
            raise InfrastructureError(f"Cannot reach the agent service: {error}") from None
        if status >= 300:
            kind = InfrastructureError if status in UNAVAILABLE else RuntimeError
            raise kind(f"The agent service answered {status}: {body[:500].decode(errors='replace')}")
        return parse_result(body, "The agent service's answer")

    async def _post(self, data: bytes) -> tuple[int, bytes]:
        # An episode takes as long as it takes: its `timeout` hangs up.
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_connect=30)) as http,
            http.post(self.url, data=data, headers=self.headers, allow_redirects=False) as response,
        ):
            body = bytearray()
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > MAX_RESULT_BYTES:
                    break
            return response.status, bytes(body)
