"""What all output goes through. What agents and models wrote is only ever shown as text."""

from io import TextIOWrapper

from rich.console import Console
from rich.text import Text

from client_sdk.formats.numbers import NOISE, decimal
from client_sdk.formats.values import printable

GUTTER_WIDTH = 10


class Screen:
    """Unless `full`, long lists and long stretches of context are shortened."""

    def __init__(self, *, stderr: bool = False, full: bool = False) -> None:
        self.console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
        self.full = full
        if isinstance(self.console.file, TextIOWrapper):
            # Tokens can be any character, and not every terminal takes UTF-8.
            self.console.file.reconfigure(errors="backslashreplace")

    def say(self, text: str = "", style: str = "") -> None:
        self.console.print(Text(printable(text), style), soft_wrap=True)

    def tell(self, kind: str, text: str, style: str = "") -> None:
        """One line that starts with its kind, so no text can pass for a line of another kind."""
        self.say(gutter(kind) + one_line(text), style)


def gutter(kind: str) -> str:
    return f"{kind:<7} │ "


def one_line(text: str) -> str:
    return text.replace("\n", "↵")


def number(value: float | None) -> str:
    return "none" if value is None else decimal(value)


def signed(value: float | None) -> str:
    return ("+" if value and value >= NOISE else "") + number(value)
