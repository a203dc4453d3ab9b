"""Text to ids. `tokenizers` is the reference; `fastokens` does the work where it agrees."""

import re
import secrets
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import takewhile
from threading import get_ident

import fastokens
from tokenizers import AddedToken

from gateway_service.codec.strings import any_of
from gateway_service.codec.tokens.encoders import Reference, load_fast
from gateway_service.codec.tokens.pieces import Pieces
from gateway_service.core.checkpoints import checkpoint

PROBES = [
    "Hello, world! It's 2024; we'LL pay $1,234,567.89 for  12 CamelCase_items.",
    "def f(x):\n\tif x:\r\n        return {'a': [1,  2]}  \n\n\n   # done \n ",
    " é e\u0301 ß İ 世界 こんにちは 한국어 مرحبا ١٢٣ ² हिन्दी 👩\u200d💻 \u00a0\u2028\x00\x1b[0m\x85\ufeff",
    "=" * 300 + " " * 300 + "a" * 300,
]
# The encoders' Unicode tables differ here: one old space, and scripts that are still being added to.
DOUBTFUL = re.compile("[\u180e\U00010000-\U0001cfff]")
LONGEST_SLOW_TEXT = 2**21
SLICE_CHARS = 16_000
ALIAS_START = "\ue000"


class Tokenizer:
    """A control token is one that only the template and the model may write.

    `escape` breaks up its spelling with a guard of secret digits, which passes through a template unchanged.
    `encode` puts an alias for each intact control token, takes the guards out, and reads the rest as text.
    """

    def __init__(self, definition: str, *, frame: str = "", vocab_size: int | None = None) -> None:
        """Added tokens that occur in `frame`, or that the model has no row for, are control tokens too."""
        with ThreadPoolExecutor(1) as pool:
            fast = pool.submit(load_fast, definition)
            self._reference = Reference(definition)
        self._fast = fast.result()
        self._home, self._deputy = get_ident(), ThreadPoolExecutor(1, "tokenizer")
        self.pieces = Pieces(self._reference)
        self.vocab_size = vocab_size or self.pieces.size
        added = dict(sorted(self._reference.added_tokens().items()))
        control = {
            token_id: token
            for token_id, token in added.items()
            if len(token.content) > 1
            and (token.special or token_id >= self.vocab_size or _frames(token.content, frame))
        }
        self.control_ids = {token.content: token_id for token_id, token in control.items()}
        self.control = any_of(self.control_ids)
        self._breaks = {
            token.content
            for token in control.values()
            if not (token.lstrip or token.normalized or token.single_word)
        }
        self._guard = f"{secrets.randbits(96):030d}"
        secret = secrets.token_hex(12)
        self._anchor = f"{ALIAS_START}{secret}\ue001"
        self._aliases = {
            text: f"{ALIAS_START}{secret}.{token_id}\ue001" for text, token_id in self.control_ids.items()
        }
        probes = [
            *PROBES,
            *(f"a {token.content} b\n{token.content}\n" for token in list(added.values())[:32]),
        ]
        expected = [self._reference.encode(probe) for probe in probes]
        # Where a normalizer prepends a space, such a token and its alias would be found only after one.
        elusive = {
            token_id: AddedToken(token.content, special=token.special, normalized=False)
            for token_id, token in control.items()
            if token.normalized and token_id not in self._reference.encode(f".{token.content}")
        }
        self._real_ids = self._add_aliases((control | elusive).values())
        if elusive or not self._fast_agrees(probes, expected):
            self._fast = None

    @property
    def is_fast(self) -> bool:
        return self._fast is not None

    def token_id(self, token: str) -> int | None:
        return self._reference.token_to_id(token)

    def escape(self, text: str) -> str:
        # Again, since one control token may overlap another.
        while self.control.search(text):
            text = self.control.sub(self._break, text)
        return text

    def unescape(self, text: str) -> str:
        return text.replace(self._guard, "")

    def encode(self, text: str, *, inside: bool = False) -> list[int]:
        """`inside` says that other tokens come first: some tokenizers put a space at the start of a text."""
        ids: list[int] = []
        start = 0
        while end := self._next_break(text, start + SLICE_CHARS):
            ids += self._encode_slice(text[start:end], inside)
            start = end
            checkpoint()
        return ids + self._encode_slice(text[start:], inside)

    def _next_break(self, text: str, after: int) -> int:
        return next(
            (token.start() for token in self.control.finditer(text, after) if token[0] in self._breaks), 0
        )

    def _encode_slice(self, text: str, inside: bool) -> list[int]:
        """`fastokens` fills a cache of 16 MB for each thread that calls it, so only two threads do."""
        if get_ident() == self._home:
            return self._encode(text, inside)
        return self._deputy.submit(self._encode, text, inside).result()

    def _encode(self, text: str, inside: bool) -> list[int]:
        fast = self._fast if text.isascii() or not DOUBTFUL.search(text) else None
        if inside and not self.control.match(text):
            return self._encode_escaped(self._anchor, text, fast)[1:]
        if fast is None or self._guard in text:
            return self._encode_escaped("", text, fast)
        try:
            ids: list[int] = fast.encode(text).ids
        except ValueError:  # Its regex engine gives up on megabytes of spaces.
            return self.encode_slowly(text)
        return ids

    def last_break(self, text: str, before: int) -> int:
        """A place shortly before `before` where a text can be cut with no change to its ids, or else 0."""
        tokens = self.control.finditer(text, max(0, before - 200))
        starts = [
            token.start()
            for token in takewhile(lambda token: token.start() < before, tokens)
            if token[0] in self._breaks
        ]
        return starts[-1] if starts else 0

    def encode_slowly(self, text: str) -> list[int]:
        return self._encode_escaped("", text, None)

    def _encode_escaped(self, anchor: str, text: str, fast: fastokens.Tokenizer | None) -> list[int]:
        text = anchor + self.unescape(self.control.sub(lambda token: self._aliases[token[0]], text))
        ids = None
        if fast is not None:
            with suppress(ValueError):
                ids = fast.encode(text, split_special_tokens=True).ids
        if ids is None:
            ids = []
            for part in _parts(text):
                ids += self._reference.encode(part)
        return list(map(self._real_ids.get, ids, ids))

    def _break(self, token: re.Match[str]) -> str:
        return token[0][0] + self._guard + token[0][1:]

    def _add_aliases(self, control: Collection[AddedToken]) -> dict[int, int]:
        marked = [_copy(token, token.content, special=True) for token in control if not token.special]
        aliases = [_copy(token, self._aliases[token.content], special=False) for token in control]
        tokens = [*marked, *aliases, AddedToken(self._anchor, normalized=False)]
        self._reference.replace_special_tokens(tokens)
        if self._fast is not None:
            self._fast.add_tokens(tokens)
        added = {token.content: token_id for token_id, token in self._reference.added_tokens().items()}
        return {added[alias]: self.control_ids[text] for text, alias in self._aliases.items()}

    def _fast_agrees(self, probes: list[str], expected: list[list[int]]) -> bool:
        mixed = "".join(probe + self.escape(probe) for probe in probes)
        if list(map(self.encode, probes)) != expected:
            return False
        return self.encode(mixed) == self.encode_slowly(mixed)


def _parts(text: str) -> Iterator[str]:
    """The reference needs much memory, so a huge text is cut: between messages, where that can be done."""
    start = 0
    while len(text) - start > LONGEST_SLOW_TEXT:
        limit = start + LONGEST_SLOW_TEXT
        alias = text.rfind(ALIAS_START, start + 1, limit)
        end = limit if alias < 0 else alias
        yield text[start:end]
        start = end
    yield text[start:]


def _frames(token: str, frame: str) -> bool:
    return token in frame and token[0] in "<["


def _copy(token: AddedToken, content: str, *, special: bool) -> AddedToken:
    flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "normalized")}
    return AddedToken(content, special=special, **flags)
