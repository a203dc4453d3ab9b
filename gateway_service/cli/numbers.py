"""Flags that take a number. Of `1GB`, click itself says only that it is "not a valid integer range"."""

import math
from typing import Any

import click


class Whole(click.IntRange):
    wanted = "a whole number. Write it in digits, with no unit"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            number = int(value)
        except ValueError:
            self.fail(f"{value!r} is not {self.wanted}.", param, ctx)
        return int(super().convert(number, param, ctx))


class Bytes(Whole):
    wanted = "a whole number of bytes. Write it with no unit, such as 1073741824 for 1 GiB"


class Seconds(click.FloatRange):
    """No comparison fails for NaN, so a range alone lets it in."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            seconds = float(value)
        except ValueError:
            seconds = math.nan
        if math.isnan(seconds):
            self.fail(f"{value!r} is not a number of seconds. Write it in digits, with no unit.", param, ctx)
        return float(super().convert(seconds, param, ctx))
