"""Agents on the stock `openai` client, with its default retries.

The SDK runs them as one batch, which is saved. A `Receipt` is printed for each reply.
Every fourth agent streams, and every third names its final turn. All go on until `end_file` exists.
"""

import asyncio
import random
import ssl
import sys
import time
from functools import partial
from pathlib import Path

import msgspec
import openai
import uvloop

from client_sdk import BatchFailed, GatewayClient, TaskResult
from tools.chaos.evidence import Receipt, earned_by

STREAM_ATTEMPTS = 3
# Each client would otherwise read all the certificates again.
CERTIFICATES = ssl.create_default_context()


async def ask_for_whole(client, messages):
    response = await client.chat.completions.with_raw_response.create(model="policy", messages=messages)
    reply = response.parse()
    return reply.id, reply.choices[0].message.content, response.retries_taken, 0


async def ask_for_stream(client, messages):
    """The client retries nothing once a stream has begun, so there the agent has to."""
    for cut_streams in range(STREAM_ATTEMPTS):
        response = await client.chat.completions.with_raw_response.create(
            model="policy", messages=messages, stream=True
        )
        try:
            chunks = [chunk async for chunk in response.parse()]
        except Exception as error:  # The client passes on the errors of its HTTP library as they are.
            print(f"A stream was cut: {error!r}", file=sys.stderr)
            continue
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        return chunks[0].id, text, response.retries_taken, cut_streams
    raise ConnectionError(f"{STREAM_ATTEMPTS} streams in a row were cut.")


async def converse(end_file, session, sample_index):
    """Gives each reply a reward, and the episode that of the last."""
    ask = ask_for_whole if sample_index % 4 else ask_for_stream
    http = openai.DefaultAsyncHttpxClient(verify=CERTIFICATES)
    messages, rewards, is_last = [], {}, False
    await asyncio.sleep(random.random())
    # Hundreds of agents share this event loop, whose own delays can pass the default 5 s to connect.
    async with openai.AsyncOpenAI(
        base_url=session.base_url, api_key=session.api_key, http_client=http, timeout=600
    ) as client:
        while not is_last:
            question, began = f"Question {len(rewards)} of {session.session_id}.", time.time()
            messages.append({"role": "user", "content": question})
            reply, is_last = await ask(client, messages), end_file.exists()
            receipt = Receipt(session.session_id, question, *reply, began, time.time(), is_last)
            print(msgspec.json.encode(receipt).decode(), flush=True)
            messages.append({"role": "assistant", "content": receipt.text})
            rewards[receipt.id] = earned_by(receipt.text)
    final_turn = receipt.id if sample_index % 3 == 0 else None
    return TaskResult(reward=rewards[receipt.id], turn_rewards=rewards, final_turn=final_turn)


async def main(url, key_file, count, batch_file, end_file, weight_version):
    # With no retries and an `error_reward`, any outage that reaches an episode shows.
    options = {"select": "all", "retries": 0, "error_reward": -1, "weight_version": weight_version or None}
    runner = partial(converse, Path(end_file))
    async with GatewayClient(url, Path(key_file).read_text().strip()) as gateway:
        try:
            batch = await gateway.run_batch([{}] * int(count), runner, concurrency=int(count), **options)
        except BatchFailed as failure:
            batch = failure.batch
    batch.save(batch_file)
    for episode in batch.episodes:
        if episode.error:
            print(f"{episode.session_id} failed: {episode.error}", file=sys.stderr)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
