"""One model's way from a conversation to token ids, and from sampled ids to a reply."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from threading import Lock
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from client_sdk.records import Vocabulary
from gateway_service.codec.extend.bridge import BridgeBuilder, beyond_stop_string, follow
from gateway_service.codec.extend.reply_prefix import ReplyPrefix, dictated
from gateway_service.codec.extend.windows import Reach, Windows
from gateway_service.codec.files import ModelFiles, read_model
from gateway_service.codec.replies.detect import HERMES, Chooser, named
from gateway_service.codec.replies.format_file import read_format
from gateway_service.codec.replies.formats import Choice, Inline
from gateway_service.codec.replies.hints import hinted
from gateway_service.codec.replies.parser import Parser
from gateway_service.codec.replies.style import ASKED
from gateway_service.codec.template import probes
from gateway_service.codec.template.capabilities import Trial, probe_capabilities
from gateway_service.codec.template.endings import Endings, stub
from gateway_service.codec.template.jinja import Template
from gateway_service.codec.template.rendering import Render, Renderer
from gateway_service.codec.template.syntax import HERMES as HERMES_SYNTAX
from gateway_service.codec.tokens.symbols import Symbols
from gateway_service.codec.tokens.tokenizer import Tokenizer
from gateway_service.codec.vision import Vision
from gateway_service.core.conversation import Conversation, Image, Message, ToolCall, digest
from gateway_service.core.decoding import MAX_DEPTH
from gateway_service.core.notes import Note
from gateway_service.errors import InvalidRequest, StartupError

CACHE_BYTES = 32 * 2**20
# Where config.json does not tell: embeddings are padded past the last token, and the padding can be sampled.
MAX_PADDING_IDS = 2048
ENTRY_OVERHEAD = 256
UNREADABLE_CALLS = (
    "The gateway cannot learn from the chat template how this model writes tool calls. "
    "Start it with --reply-format NAME, or describe them in a --reply-format-file."
)


class Context(Struct, frozen=True):
    ids: list[int]
    """The ids to append. Sampling starts after them."""
    reply_prefix: str = ""
    """The part of the reply that is in the prompt: reasoning opened, a prefill, a forced call's start."""
    drops_last_id: bool = False
    """The parent's last sampled id is left out, because it opens another role's message than came."""
    json_schema: dict[str, Any] | None = None
    notes: tuple[Note, ...] = ()
    """Each way in which the model sees something other than what the agent sent, or is constrained."""
    images: tuple[Image, ...] = ()
    """One for each placeholder in `ids`."""


class Codec:
    """Every method may be called from any thread."""

    @classmethod
    def load(
        cls,
        model: str,
        *,
        chat_template: Path | None = None,
        reply_format: str | None = None,
        reply_format_file: Path | None = None,
        escape_special_tokens: bool = True,
    ) -> "Codec":
        files = read_model(model, chat_template)
        return cls(
            files,
            reply_format=reply_format,
            reply_format_file=reply_format_file,
            escape_special_tokens=escape_special_tokens,
        )

    def __init__(
        self,
        files: ModelFiles,
        tokenizer: Tokenizer | None = None,
        *,
        reply_format: str | None = None,
        reply_format_file: Path | None = None,
        escape_special_tokens: bool = True,
    ) -> None:
        choice = _given(reply_format, reply_format_file)
        template = Template(files)
        capabilities = probe_capabilities(template)
        tokenizer = tokenizer or Tokenizer(
            files.tokenizer, frame=capabilities.between_turns, vocab_size=files.vocab_size
        )
        eos_ids = [*files.eos_ids, tokenizer.token_id(files.named_tokens.get("eos_token", ""))]
        self.tokenizer = tokenizer
        if choice and not capabilities.calls:
            flag = "--reply-format-file" if reply_format_file else "--reply-format"
            choice = replace(choice, evidence=flag)
        elif not capabilities.calls:
            choice = hinted(Trial(template, capabilities), tokenizer) if capabilities.tools else HERMES
        syntax = choice.family.syntax if choice and isinstance(choice.family, Inline) else HERMES_SYNTAX
        self.vision = Vision(files.placeholder_ids, template, capabilities, tokenizer)
        escape = tokenizer.escape if escape_special_tokens else self.vision.escape
        self.renderer = Renderer(template, capabilities, escape, syntax, self.vision.support)
        self.endings = Endings(self.renderer, tokenizer, {token for token in eos_ids if token is not None})
        self.stop_ids = self.endings.stop_ids
        if not self.stop_ids:
            raise StartupError(
                "No token ends a reply. Set `eos_token_id` in the model's generation_config.json."
            )
        chooser = Chooser(self.renderer, Symbols(tokenizer, self.stop_ids), self.endings)
        if capabilities.calls:
            choice = chooser.tried(choice) if choice else chooser.probed(files.response_template)
        self.choice = choice
        """None where the model's calls cannot be read."""
        self.style = chooser.style(choice or HERMES)
        self._windows = Windows(self.renderer)
        self._bridges = BridgeBuilder(tokenizer, self.endings, self.style)
        self._roots = Cache(CACHE_BYTES)
        self._is_dated = "strftime_now" in template.source
        self.vocab_size = tokenizer.vocab_size
        self.embedding_size = files.vocab_size or self.vocab_size + MAX_PADDING_IDS
        self.context_length = files.context_length
        self.reply_format = self.style.format.name
        self.tokenizer_id = digest(files.tokenizer).hex()
        self.fingerprint = digest(
            (
                files.tokenizer,
                template.source,
                files.named_tokens,
                self.stop_ids,
                (syntax, self.style.format.thinking) if reply_format_file else self.reply_format,
                escape_special_tokens,
            )
        ).hex()
        self.remarks = self._remarks()

    def start(self, conversation: Conversation) -> Context:
        """The context of a new root. The episodes of a group share theirs, so it is kept."""
        key = self._key(conversation)
        if kept := self._roots.get(key):
            return msgspec.msgpack.decode(kept, type=Context)
        render = self.renderer.render(conversation)
        text, reply_prefix = self._open(conversation, render.text)
        context = self._context(self._encode_root(conversation, text), reply_prefix, render)
        if context.json_schema is None:
            self._roots.put(key, msgspec.msgpack.encode(context))
        return context

    def extend(
        self,
        conversation: Conversation,
        first_new: int,
        *,
        reply_prefix: str,
        sampled: Sequence[int],
        reply: Message,
        added: str = "",
        stop_string: str | None = None,
    ) -> Context | None:
        """What follows a recorded reply, of which the message before `first_new` is the agent's echo.

        `added` is what the echo appends to the reply's text. None where the template cannot go on from the
        sampled ids.
        """
        calls = _as_echoed(reply.tool_calls, conversation.messages[first_new - 1].tool_calls)
        render = self._windows.after(conversation, first_new, stub(calls))
        if render is None:
            return None
        if added and stop_string:
            added = beyond_stop_string(added, stop_string, self.decode(sampled))
        added = self.renderer.escape(added)
        bridge = self._bridges.join(render.text, reply_prefix, sampled, called=bool(calls), added=added)
        if bridge is None:
            return None
        text, next_reply_prefix = self._open(conversation, bridge.text)
        ids = self.tokenizer.encode(text, inside=True)
        if bridge.has_first_id:
            del ids[0]
        return self._context(ids, next_reply_prefix, render, drops_last_id=bridge.drops_last_id)

    def renders_history(self, conversation: Conversation, first_new: int) -> bool:
        """Whether `extend` renders the whole conversation, and not just a window before the new messages."""
        return self._windows.reach(conversation, first_new) is Reach.HISTORY

    def follow(self, conversation: Conversation, turns: Sequence[Sequence[int]]) -> tuple[int, Context]:
        """How many of the leading turns (each its context, then its sampled ids) a fresh render extends.

        With that comes the rest of the render.
        """
        fresh = self.start(conversation)
        count, rest = follow(self.tokenizer, fresh.ids, turns)
        left = sum(map(rest.count, self.vision.placeholder_ids))
        return count, replace(fresh, ids=rest, images=fresh.images[len(fresh.images) - left :])

    def parser(self, conversation: Conversation, context: Context, stop: Sequence[str] = ()) -> Parser:
        return self.style.parser(conversation, context.reply_prefix, stop)

    def encode(self, text: str) -> list[int]:
        """Special tokens in the text become their ids, and none is added."""
        return self.tokenizer.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.pieces.join(ids).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        return self.tokenizer.pieces[token_id]

    def vocabulary(self) -> Vocabulary:
        ids = range(self.tokenizer.pieces.size)
        pieces = {token_id: self.token_bytes(token_id).decode(errors="backslashreplace") for token_id in ids}
        return Vocabulary(pieces, sorted(self.tokenizer.control_ids.values()))

    def _key(self, conversation: Conversation) -> bytes:
        try:
            return msgspec.json.encode(
                replace(conversation, date=conversation.date // 1 if self._is_dated else 0)
            )
        except RecursionError:
            raise InvalidRequest(f"The request is nested more than {MAX_DEPTH} levels deep.") from None

    def _encode_root(self, conversation: Conversation, text: str) -> list[int]:
        """The system prompt and tools are shared even where tasks differ."""
        task = next((message.text for message in conversation.messages if message.role == "user"), "")
        cut = self.tokenizer.last_break(text, text.rfind(task.strip()[:200]))
        key = b"head:" + text[:cut].encode()
        if (kept := self._roots.get(key)) is None:
            kept = array("I", self.tokenizer.encode(text[:cut])).tobytes()
            self._roots.put(key, kept)
        return array("I", kept).tolist() + self.tokenizer.encode(text[cut:])

    def _open(self, conversation: Conversation, prompt: str) -> tuple[str, ReplyPrefix]:
        if conversation.tools.schemas and self.choice is None:
            raise InvalidRequest(UNREADABLE_CALLS, "tools")
        own = self.style.reply_prefix(prompt)
        reply_prefix = dictated(conversation, self.style, self.endings, self.renderer.escape)
        if reply_prefix is None:
            return prompt, ReplyPrefix(own)
        return prompt.removesuffix(own) + reply_prefix.text, reply_prefix

    def _context(
        self,
        ids: list[int],
        reply_prefix: ReplyPrefix,
        render: Render,
        *,
        drops_last_id: bool = False,
    ) -> Context:
        if self.tokenizer.pieces.size > self.vocab_size and max(ids, default=0) >= self.vocab_size:
            raise InvalidRequest(
                f"The model has no embedding for the token {self.decode([max(ids)])!r}.", "messages"
            )
        text = self.tokenizer.unescape(reply_prefix.text)
        notes = render.notes + reply_prefix.notes
        if reply_prefix.json_schema is not None:
            notes += (Note.SAMPLED_UNDER_GRAMMAR,)
        return Context(ids, text, drops_last_id, reply_prefix.json_schema, notes, render.images)

    def _remarks(self) -> list[str]:
        capabilities = self.renderer.capabilities
        style = (
            "Hermes-style tools"
            if not capabilities.calls and self.renderer.syntax is HERMES_SYNTAX
            else "tools"
        )
        unreadable = self.choice is None
        misreads = bool(self.choice and self.choice.misreads)
        evidence = self.choice.evidence if self.choice else ""
        remarks = {
            f"the template shows no tools, so {style} go into the system prompt": not capabilities.tools,
            "no reply format reads the model's tool calls, so tools are refused: run `check`": unreadable,
            f"the template writes no calls, so their format is taken from {evidence}": bool(evidence),
            "the reply format misreads the template's own calls: run `check`": misreads,
            "the template needs the whole history rendered each turn": self.renders_history(ASKED, 1),
            "the fast tokenizer does not fit this model, so the slow one is used": not self.tokenizer.is_fast,
        }
        if forks := [name for name, messages in probes.CONTINUATIONS.items() if self._forks(messages)]:
            remarks[f"the template cannot be extended, so a session forks at: {'; '.join(forks)}"] = True
        return [remark for remark, holds in remarks.items() if holds]

    def _forks(self, continuation: list[Message]) -> bool:
        conversation = Conversation(messages=[*probes.HISTORY, *continuation])
        try:
            return not self.extend(
                conversation, len(probes.HISTORY) + 1, reply_prefix="", sampled=[], reply=continuation[0]
            )
        except InvalidRequest:
            return False


def _given(name: str | None, file: Path | None) -> Choice | None:
    if name is not None and file:
        raise StartupError("Give either --reply-format or --reply-format-file.")
    if file:
        return read_format(file)
    return None if name is None else named(name)


def _as_echoed(calls: Sequence[ToolCall], echoed: Sequence[ToolCall]) -> Sequence[ToolCall]:
    """The sampled calls under the ids that the agent's tool results use."""
    if len(calls) != len(echoed) or {call.id for call in calls} == {call.id for call in echoed}:
        return calls
    return [replace(call, id=echo.id) for call, echo in zip(calls, echoed, strict=True)]


class Cache:
    """Recently used values, up to a size in bytes."""

    def __init__(self, max_bytes: int) -> None:
        self.size = 0
        self._max_bytes = max_bytes
        self._entries: OrderedDict[bytes, bytes] = OrderedDict()
        self._lock = Lock()

    def get(self, key: bytes) -> bytes | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: bytes, value: bytes) -> None:
        with self._lock:
            # One huge prompt must not push out all the others.
            if key in self._entries or _size(key, value) > self._max_bytes // 8:
                return
            self._entries[key] = value
            self.size += _size(key, value)
            while self.size > self._max_bytes:
                self.size -= _size(*self._entries.popitem(last=False))


def _size(key: bytes, value: bytes) -> int:
    return len(key) + len(value) + ENTRY_OVERHEAD
