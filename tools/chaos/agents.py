"""Agents on the stock `openai` client, with its default retries.

Reads sessions as JSON from standard input, and prints a `Receipt` for each reply. Every fourth agent streams.
"""

import asyncio
import random
import ssl
import sys

import msgspec
import openai
import uvloop

from client_sdk.records import Session
from tools.chaos.evidence import Receipt

STREAM_ATTEMPTS = 3


async def ask(client, messages):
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


async def converse(client, session, turns, ask):
    messages = []
    await asyncio.sleep(random.random())
    for turn in range(turns):
        question = f"Question {turn} of {session.session_id}."
        messages.append({"role": "user", "content": question})
        try:
            receipt = Receipt(session.session_id, question, *await ask(client, messages))
        except (openai.APIError, ConnectionError) as error:
            print(f"{session.session_id} gave up at turn {turn}: {error!r}", file=sys.stderr)
            return
        print(msgspec.json.encode(receipt).decode(), flush=True)
        messages.append({"role": "assistant", "content": receipt.text})


async def main(turns):
    # Each client would otherwise read all the certificates again.
    certificates = ssl.create_default_context()
    async with asyncio.TaskGroup() as agents:
        for number, session in enumerate(msgspec.json.decode(sys.stdin.read(), type=list[Session])):
            http = openai.DefaultAsyncHttpxClient(verify=certificates)
            # Hundreds of agents share this event loop, whose own delays can pass the default 5 s to connect.
            client = openai.AsyncOpenAI(
                base_url=session.base_url, api_key=session.api_key, http_client=http, timeout=600
            )
            agents.create_task(converse(client, session, turns, ask if number % 4 else ask_for_stream))


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
