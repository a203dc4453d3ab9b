"""A protocol needs only its own package and its entry in `PROTOCOLS`."""

from gateway_service.core.conversation import Conversation, Message, TurnRequest
from gateway_service.protocols.base import TurnRoute, WireProtocol
from gateway_service.protocols.registry import PROTOCOLS
from gateway_service.protocols.wire import new_id


class Writer:
    def __init__(self, model):
        self.model = model

    def whole(self, reply):
        return f"{self.model}: {reply.message.text}".encode()


def decode(body, reader):
    conversation = Conversation(messages=[Message("user", body.decode())])
    return TurnRequest(id=new_id("plain-"), conversation=conversation), Writer(reader.url_params["model"])


PLAIN = WireProtocol(
    routes=[TurnRoute("/plain/{model}:say", decode)],
    read_keys=lambda request: request.query_params.getlist("key"),
    error_body=lambda error, status: f"{status} {error.code}".encode(),
    recognises=lambda request: "/plain/" in request.url.path,
)


async def test_its_routes_keys_and_errors_are_served(start_gateway):
    PROTOCOLS.append(PLAIN)
    try:
        async with start_gateway(admin_key="admin") as gateway:
            session = await gateway.session()

            async def post(path):
                return (await gateway.request("POST", path, b"Hi.", key="")).body

            for root in ("", session.path):
                gateway.say("Hello.")
                assert await post(f"{root}/plain/big:say?key={session.api_key}") == b"big: Hello."
                assert await post(f"{root}/plain/big:say?key=wrong") == b"401 invalid_api_key"
                assert await post(f"{root}/plain/big:sing") == b"404 not_found"
            assert len(await session.rows()) == 2
    finally:
        PROTOCOLS.remove(PLAIN)
