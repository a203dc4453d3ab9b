"""What a check finds, and how that is printed."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from client_sdk.formats.values import printable
from gateway_service.codec import Codec

Verdict = Literal["ok", "note", "FAIL"]
Outcome = tuple[Verdict, str]
SHOWN_TOKENS = 8


class Finding(Struct, frozen=True):
    name: str
    verdict: Verdict
    detail: str

    def __str__(self) -> str:
        # A template's own words may be in the detail, and must not drive the terminal.
        detail = printable(self.detail).replace("\n", " ")
        return f"{self.verdict:<4}  {self.name:<25} {detail}"


def first_difference(codec: Codec, expected: Sequence[int], got: Sequence[int]) -> str:
    pairs = enumerate(zip(expected, got, strict=False))
    at = next((index for index, (one, other) in pairs if one != other), min(len(expected), len(got)))

    def shown(ids: Sequence[int]) -> str:
        return (
            " ".join(f"{token}={codec.decode([token])!r}" for token in ids[at : at + SHOWN_TOKENS])
            or "no more"
        )

    return f"from token {at}, expected {shown(expected)}; got {shown(got)}"
