"""A runner that plays the OpenEnv environment at $OPENENV_URL. It needs: pip install openenv

rollout-gateway run examples/guessing_tasks.csv examples/openenv_agent.py:play -n 4
"""

import json
import os
from typing import Any

import aiohttp
from openai import AsyncOpenAI
from openenv.core import GenericEnvClient

from client_sdk import InfrastructureError, Session, TaskResult

URL = os.environ.get("OPENENV_URL", "http://127.0.0.1:8001")
MAX_TURNS = 20


async def play(*, session: Session, raw_prompt: str, seed: int | str) -> TaskResult:
    """The episodes of a group share their task's seed, so their rewards can be compared."""
    async with (
        AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as model,
        GenericEnvClient(base_url=URL) as env,
    ):
        tool, observation = await _start(env, int(seed))
        messages: list[Any] = [{"role": "user", "content": f"{raw_prompt}\n\n{observation}"}]
        total = 0.0
        for _ in range(MAX_TURNS):
            reply = await model.chat.completions.create(model="policy", messages=messages, tools=[tool])
            messages.append(message := reply.choices[0].message)
            if not message.tool_calls:
                break
            for call in message.tool_calls:
                observation, reward, done = await _step(env, json.loads(call.function.arguments))
                total += reward
                if done:
                    return TaskResult(reward=total, finished=True)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": observation})
    return TaskResult(reward=total, finished=False)


async def _start(env: GenericEnvClient, seed: int) -> tuple[Any, str]:
    """The environment's action as a tool, and its first observation."""
    try:
        async with aiohttp.ClientSession(raise_for_status=True) as http, http.get(f"{URL}/schema") as answer:
            action = (await answer.json())["action"]
        first = await env.reset(seed=seed)
    except Exception as error:
        raise InfrastructureError(f"The environment did not start: {error}") from error
    action["properties"].pop("metadata", None)
    function = {"name": "act", "description": "Takes a step in the environment.", "parameters": action}
    return {"type": "function", "function": function}, json.dumps(first.observation, ensure_ascii=False)


async def _step(env: GenericEnvClient, action: dict[str, Any]) -> tuple[str, float, bool]:
    """An action that does not fit is the policy's mistake. Any other failure must not cost it reward."""
    try:
        step = await env.step(action)
    except Exception as error:
        if str(error).endswith("(code: VALIDATION_ERROR)"):
            return "The action does not fit the tool's parameters.", 0, False
        raise InfrastructureError(f"The environment failed: {error}") from error
    return json.dumps(step.observation, ensure_ascii=False), step.reward or 0, step.done
