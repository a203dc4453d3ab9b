"""Cutting out the messages that a request repeats never changes what is read from it."""

import json
import random

import pytest
from msgspec.structs import replace

from gateway_service.errors import InvalidRequest
from gateway_service.protocols import anthropic_messages, openai_chat, openai_responses
from gateway_service.protocols.reader import Reader

PROTOCOLS = {
    "chat": (openai_chat, "messages", {"type": "image_url", "image_url": {"url": "x"}}),
    "messages": (anthropic_messages, "messages", {"type": "image", "source": {}}),
    "responses": (openai_responses, "input", {"type": "input_image", "image_url": "x"}),
}


def outcome(read):
    try:
        return replace(read()[0], id="")
    except InvalidRequest as error:
        return str(error)


@pytest.mark.parametrize("name", PROTOCOLS)
def test_a_session_reads_each_request_as_a_new_one_would(name):
    protocol, key, image = PROTOCOLS[name]
    choose, seen, scanned = random.Random(0), {}, []
    messages = [{"role": "user", "content": "word " * 10_000}]

    def decode(body, reader):
        scanned.append(len(body))
        return protocol.request.decode(body, reader)

    for number in range(300):
        match choose.choice(["append"] * 5 + ["edit", "edit last", "cut", "image"]):
            case "append":
                messages += [{"role": role, "content": str(number)} for role in ("assistant", "user")]
            case "edit":
                choose.choice(messages)["role"] = choose.choice(["user", "assistant"])
            case "edit last":
                messages[-1] = {"role": "user", "content": f"{messages[-1]['content']}!"}
            case "cut":
                del messages[choose.randrange(len(messages)) + 1 :]
            case "image":
                messages.append({"role": "user", "content": [image]})
        items = json.dumps(messages)[:-1]
        ending = choose.choice(
            ["]}"] * 8
            + [
                ",]}",
                "]",
                ', {"role": 5}]}',
                ', {"role": "user", "content": "\\ud83d"}]}',
                '], "top_p": 0.5}',
            ]
            + [f'], "{key}": [{{"role": "user", "content": "Twice."}}]}}', f'], "{key}": []}}']
        )
        body = f'{{"max_output_tokens": 9, "{key}": {items}{ending}'.encode()
        body = body if key == "input" else body.replace(b"max_output_tokens", b"max_tokens")

        assert outcome(lambda body=body: Reader(seen, replace_images=True).read(body, decode)) == outcome(
            lambda body=body: protocol.request.decode(body, Reader({}, replace_images=True))
        )
    assert sum(size < 10_000 for size in scanned) > 100
