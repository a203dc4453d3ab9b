"""Numbers for people to read, by the same rule as `text.js` in the viewer."""

from decimal import ROUND_HALF_UP, Context, localcontext

TRUSTED_DIGITS = Context(prec=12, rounding=ROUND_HALF_UP)
"""Two ways to add up a mean differ in its last digits, which must not decide how it is rounded."""
NOISE = 1e-9
"""Anything smaller is taken for the error of floating-point sums, as in 0.1 + 0.2 - 0.3."""


def fixed(value: float, places: int) -> str:
    """A half is rounded away from zero, and zero has no sign."""
    return _rounded(value, f"z.{places}f")


def decimal(value: float) -> str:
    """With three places. Only noise is rounded to zero, and a huge value stays short."""
    size = abs(float(_rounded(value, "e")))
    return _rounded(value, ".1e") if NOISE <= size < 0.001 or size >= 1e6 else fixed(value, 3)


def brief(value: float) -> str:
    """A count in full, and any other number as `decimal` has it, less the zeros at its end."""
    if isinstance(value, int):
        return f"{value:,}"
    text = decimal(value)
    return text if "e" in text else f"{float(text):,}"


def _rounded(value: float, spec: str) -> str:
    with localcontext(TRUSTED_DIGITS) as context:
        return format(context.create_decimal_from_float(float(value)), spec)
