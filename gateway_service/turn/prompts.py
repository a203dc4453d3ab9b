"""From a request to the ids that the engine is given, decoding and rendering only what is new."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from sys import getsizeof
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from client_sdk.records import SessionOptions
from gateway_service.codec import Codec, Context
from gateway_service.core.checkpoints import checkpoint
from gateway_service.core.conversation import NO_TOOLS, Conversation, Message, TurnRequest
from gateway_service.core.images import ImageFile, added_tokens, may_hold_images
from gateway_service.core.tokens import ID_BYTES, pack_ids, unpack_ids
from gateway_service.errors import BodyTooLarge, ContextOverflow
from gateway_service.protocols.base import TurnRoute
from gateway_service.protocols.reader import Reader
from gateway_service.runtime.attempts import Outline
from gateway_service.runtime.gateway import LARGE_BODY_BYTES, Gateway
from gateway_service.runtime.replica import JSON_BYTES_PER_ID, SessionCopy
from gateway_service.sessions.agents import agent_of
from gateway_service.sessions.echoes import is_same
from gateway_service.sessions.matching import Match, find_match
from gateway_service.sessions.tree import Tree
from gateway_service.sessions.turns import Turn
from gateway_service.turn.images import RequestImages, TurnImages

T = TypeVar("T")

LARGE_TEXT_BYTES = 32_000
MANY_MESSAGES = 64
LEAST_SECONDS_A_MESSAGE = 0.00002
SLICE_CHARS = 100_000
# Some versions of SGLang refuse a prompt that comes closer than this to their context length.
PROMPT_MARGIN = 7


class Received(Struct):
    """A request, before it is decoded."""

    body: bytes
    url_params: Mapping[str, str] = {}

    @property
    def is_large(self) -> bool:
        return len(self.body) > LARGE_BODY_BYTES


async def decode_request(
    gateway: Gateway, session: SessionCopy, decode: Callable[[bytes, Reader], T], received: Received
) -> tuple[T, list[ImageFile]]:
    excess = len(received.body) - gateway.settings.max_body_bytes
    if excess > 0 and not may_hold_images(received.body):
        raise BodyTooLarge(gateway.settings.max_body_bytes)
    await gateway.engines.learn_context_length()
    limit = prompt_limit(gateway.context_length, session.header.options)
    reader = Reader(
        session.seen,
        replace_images=gateway.settings.replace_images,
        image_limits=gateway.image_limits,
        prompt_limit=limit,
        url_params=received.url_params,
        turn_id_tag=session.turn_id_tag,
    )
    read = partial(reader.read, received.body, decode)
    try:
        if received.is_large:
            decoded = await gateway.compute(read, large=True)
        else:
            decoded = await gateway.timeshare.run(read, small=True)
    finally:
        session.note_seen(reader.new_bytes)
    if excess > sum(len(file.base64) for file in reader.images):
        raise BodyTooLarge(gateway.settings.max_body_bytes)
    return decoded, reader.images


async def outline(gateway: Gateway, route: TurnRoute, received: Received) -> Outline:
    """For a request whose session could not be opened."""
    reader = Reader(
        {},
        replace_images=gateway.settings.replace_images,
        image_limits=gateway.image_limits,
        url_params=received.url_params,
    )
    return await gateway.compute(
        lambda: Outline.of(route.decode(received.body, reader)[0]), large=received.is_large
    )


async def find_parent(
    gateway: Gateway, session: SessionCopy, request: TurnRequest, received: Received
) -> tuple[Conversation, Match]:
    """The conversation under the session's own options, and the turn that it goes on from."""
    header, sent = session.header, request.conversation
    template_kwargs = sent.template_kwargs | header.options.template_kwargs
    conversation = replace(sent, template_kwargs=template_kwargs, date=header.created_at)
    agent = agent_of(header.options, request.model)
    match = await gateway.compute(
        lambda: find_match(session.tree, conversation, agent), large=received.is_large
    )
    return conversation, match


class Prompt(Struct, frozen=True):
    conversation: Conversation
    match: Match
    parent: Turn | None
    messages: Sequence[Message]
    """Those that follow the parent's reply."""
    context: Context
    """Without its ids, which as a list would take ten times the memory."""
    context_ids: bytes
    json_parts: list[bytes]
    start: int
    """How many ids come before the context. Like `length`, it counts images as expanded."""
    length: int
    images: TurnImages

    def memory(self) -> int:
        """What it adds to its session's copy, at the commit: that holds it as a record and a command too."""
        stored = len(msgspec.msgpack.encode(self.messages)) + len(self.context_ids)
        # One emoji makes Python keep all of a text at 4 bytes a character, beside its UTF-8.
        wide = sum(getsizeof(text) for message in self.messages if not (text := message.text).isascii())
        return 3 * stored + wide + JSON_BYTES_PER_ID * len(self.context_ids) // ID_BYTES


async def build_prompt(
    gateway: Gateway, session: SessionCopy, conversation: Conversation, match: Match, images: RequestImages
) -> Prompt:
    codec, tree, options = gateway.codec, session.tree, session.header.options
    limit = prompt_limit(gateway.context_length, options)

    async def render(first: int, work: Callable[[], T]) -> T:
        shown = replace(
            conversation,
            messages=conversation.messages[first - 1 if first and match.added else first :],
            tools=NO_TOOLS if first else conversation.tools,
        )
        small = _is_small(shown) and not _needs_large_history(codec, conversation, first)

        def checked() -> T:
            if not small:
                _refuse_hopeless(codec, shown, limit)
            return work()

        least_seconds = len(shown.messages) * LEAST_SECONDS_A_MESSAGE
        return await gateway.timeshare.run(checked, small=small, least_seconds=least_seconds)

    parent, first_new, context = match.turn, match.first_new, None
    if parent and options.history == "append":
        context = await render(first_new, partial(_appended, codec, conversation, tree, parent, match))
    if context is None:
        path = tree.path(parent) if parent and options.history == "template" else []
        parent, first_new, context = await render(
            0, lambda: _rendered_afresh(codec, _with_own_ids(conversation, tree, match), path)
        )
    json_parts, start = tree.prompt(parent, context.ids, context.drops_last_id)
    shown = await images.place(parent, context, start, limit)
    messages, length = conversation.messages[first_new:], start + len(context.ids) + added_tokens(shown.spans)
    context, ids = replace(context, ids=[]), pack_ids(context.ids)
    return Prompt(conversation, match, parent, messages, context, ids, json_parts, start, length, shown)


def prompt_limit(context_length: int, options: SessionOptions) -> int:
    return min(context_length - PROMPT_MARGIN, (options.max_context_tokens or context_length) - 1)


def _is_small(shown: Conversation) -> bool:
    """The lengths come first, since encoding a huge text would itself take long."""
    return (
        len(shown.messages) <= MANY_MESSAGES
        and len(shown.prefill) + sum(len(message.text) for message in shown.messages) <= LARGE_TEXT_BYTES
        and len(msgspec.json.encode(shown)) <= LARGE_TEXT_BYTES
    )


def _needs_large_history(codec: Codec, conversation: Conversation, first_new: int) -> bool:
    return first_new > 0 and codec.renders_history(conversation, first_new) and not _is_small(conversation)


def _appended(
    codec: Codec, conversation: Conversation, tree: Tree, parent: Turn, match: Match
) -> Context | None:
    if any(message.tool_calls for message in conversation.messages[match.first_new :]):
        conversation = _with_own_ids(conversation, tree, match)
    return codec.extend(
        conversation,
        match.first_new,
        reply_prefix=parent.reply_prefix,
        sampled=unpack_ids(parent.sampled),
        reply=parent.reply,
        added=match.added,
        stop_string=parent.stop_string,
    )


def _with_own_ids(conversation: Conversation, tree: Tree, match: Match) -> Conversation:
    """Each echoed call with the id that the model wrote for it, even where the agent has given it another."""
    made = (call for turn in list(tree.turns.values()) for call in turn.reply.tool_calls)
    # An id may stand for the name, so a call that the agent has turned to another tool loses it.
    own_ids = {(call.id, call.name): call.own_id for call in made}
    if not any(own_ids.values()):
        return conversation
    messages = list(conversation.messages)
    for index, echo in enumerate(messages):
        if not echo.tool_calls:
            continue
        replies = (turn.reply for turn in reversed(tree.by_request.get(match.chain[index], [])))
        sampled = next((reply for reply in replies if is_same(reply, echo)), echo).tool_calls
        calls = (
            replace(call, own_id=own_ids.get((call.id, call.name), original.own_id))
            for call, original in zip(echo.tool_calls, sampled, strict=True)
        )
        messages[index] = replace(echo, tool_calls=tuple(calls))
    return replace(conversation, messages=messages)


def _rendered_afresh(
    codec: Codec, conversation: Conversation, path: list[Turn]
) -> tuple[Turn | None, int, Context]:
    """Continues as much of `path` as the whole render extends."""
    if not path:
        return None, 0, codec.start(conversation)
    kept, context = codec.follow(conversation, [unpack_ids(turn.context + turn.sampled) for turn in path])
    return path[kept - 1] if kept else None, sum(len(turn.messages) + 1 for turn in path[:kept]), context


def _refuse_hopeless(codec: Codec, shown: Conversation, limit: int) -> None:
    """Text of more than twice the limit is not tokenized to its end, so its length is an estimate."""
    texts = [shown.prefill, *(msgspec.json.encode(schema).decode() for schema in shown.tools.schemas)]
    for message in shown.messages:
        texts += [message.text, *(call.name + call.arguments for call in message.tool_calls)]
    if (total := sum(map(len, texts))) < max(SLICE_CHARS, 8 * limit):
        return
    chars = tokens = 0
    for piece in _slices(texts):
        checkpoint()
        chars, tokens = chars + len(piece), tokens + len(codec.encode(piece))
        if tokens > 2 * limit:
            raise ContextOverflow(tokens * total // chars, limit)


def _slices(texts: Iterable[str]) -> Iterator[str]:
    """Long texts are cut. Short ones are joined, since each call to the tokenizer waits for its thread."""
    joined = ""
    for piece in (text[at : at + SLICE_CHARS] for text in texts for at in range(0, len(text), SLICE_CHARS)):
        joined += piece
        if len(joined) >= SLICE_CHARS:
            yield joined
            joined = ""
    yield joined
