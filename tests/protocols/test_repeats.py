"""Cutting out the messages that a request repeats never changes what is read from it."""

import json
import random

from msgspec.structs import replace

from gateway_service.errors import InvalidRequest
from gateway_service.protocols.reader import Reader
from tests.protocols.clients import every_client
from tests.protocols.test_wire import PROTOCOLS


def reader(seen):
    return Reader(seen, replace_images=True, url_params={"model": "policy"})


def outcome(read):
    try:
        return replace(read()[0], id="")
    except InvalidRequest as error:
        return str(error)


@every_client
def test_a_session_reads_each_request_as_a_new_one_would(client):
    protocol, key, message = PROTOCOLS[client], client.field, client.message
    choose, seen, scanned = random.Random(0), {}, []
    messages = [message("user", "word " * 10_000)]

    half_a_pair, twice = (json.dumps(message("user", text)) for text in ("\ud83d", "Twice."))

    def decode(body, reader):
        scanned.append(len(body))
        return protocol.request.decode(body, reader)

    for number in range(300):
        match choose.choice(["append"] * 5 + ["edit", "edit last", "cut", "image"]):
            case "append":
                messages += [message(role, str(number)) for role in ("assistant", "user")]
            case "edit":
                choose.choice(messages)["role"] = message(choose.choice(["user", "assistant"]), "")["role"]
            case "edit last":
                messages[-1] = message("user", f"{messages[-1][client.content_field]}!")
            case "cut":
                del messages[choose.randrange(len(messages)) + 1 :]
            case "image":
                messages.append(message("user", [client.image]))
        items = json.dumps(messages)[:-1]
        ending = choose.choice(
            ["]}"] * 8
            + [
                ",]}",
                "]",
                ', {"role": 5}]}',
                f", {half_a_pair}]}}",
                '], "top_p": 0.5}',
            ]
            + [f'], "{key}": [{twice}]}}', f'], "{key}": []}}']
        )
        body = f'{{"{client.limit}": 9, "{key}": {items}{ending}'.encode()

        assert outcome(lambda body=body: reader(seen).read(body, decode)) == outcome(
            lambda body=body: protocol.request.decode(body, reader({}))
        )
    assert sum(size < 10_000 for size in scanned) > 100
