"""Makes a harness ready to start on a session, in a home of its own."""

import re
import shutil
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from os import fspath
from pathlib import Path

import aiohttp
from msgspec import Struct

from client_sdk.errors import InfrastructureError
from client_sdk.optional import NotInstalled
from client_sdk.records import Session
from client_sdk.runners.config_files import config_text
from client_sdk.runners.process import Command, command_environment, scratch
from client_sdk.runners.recipes import filled, filled_text, recipe_of

# A vendor's name would make a harness change its prompt, tools and limits.
NEUTRAL_MODEL = "policy"

LONGEST_REPLY = 32_000
MODELS_SECONDS = 60.0

# Linux's limit for one argument, with the NUL that ends it.
ARGUMENT_BYTES = 2**17

# These could lead a harness to a vendor's model, or by D-Bus to the logins in the user's keyring.
VENDORS_VARIABLE = re.compile(r"(ANTHROPIC|OPENAI|GEMINI|GOOGLE|AZURE|AWS|LITELLM|DBUS)_.*|.*_API_KEY")

FOLDERS = {
    "HOME": ".",
    "XDG_CONFIG_HOME": ".config",
    "XDG_CACHE_HOME": ".cache",
    "XDG_DATA_HOME": ".local/share",
    "XDG_STATE_HOME": ".local/state",
    "XDG_RUNTIME_DIR": ".run",
    "TMPDIR": ".tmp",
}


class Launch(Struct, frozen=True):
    """`env` is all that the program gets, but for the session's variables."""

    command: list[str]
    env: dict[str, str]
    stdin: str


class Harness:
    """Making one checks that the program is installed."""

    def __init__(
        self,
        name: str,
        args: Command = (),
        model: str = NEUTRAL_MODEL,
        env: Mapping[str, str] | None = None,
        inherit_env: bool = True,
    ) -> None:
        if isinstance(args, str):
            raise TypeError(f'args is a list such as ["--max-turns", "20"], not {args!r:.80}')
        if not isinstance(model, str) or not model.strip() or not model.isprintable():
            raise ValueError(f"The model's name must be printable text, not {model!r:.80}")
        self.name, self.recipe = name, recipe_of(name)
        self.args = [fspath(word) for word in args]
        self.model = model
        self.env = dict(env or {})
        self.inherit_env = inherit_env
        self._program()

    @asynccontextmanager
    async def launch(self, session: Session, folder: Path, prompt: str | None) -> AsyncIterator[Launch]:
        """To work in `folder`. With no prompt, the user talks to it. Its home lasts as long as the block."""
        context = await _context_length(session)
        output = max(1, min(context // 4, LONGEST_REPLY))
        with scratch() as home:
            values = {
                "base_url": session.base_url,
                "key": session.api_key,
                "key_end": session.api_key[-20:],
                "model": self.model,
                "context": context,
                "input": context - output,
                "output": output,
                "home": home,
                "folder": str(folder),
                "prompt": self.recipe.as_text(prompt or ""),
            }
            self._furnish(Path(home), values)
            words = [filled_text(word, values) for word in self._words(prompt)]
            self._require_passable(words)
            own = {name: str(Path(home, place)) for name, place in FOLDERS.items()} | {"PWD": str(folder)}
            settings = {name: filled_text(value, values) for name, value in self.recipe.env.items()}
            yield Launch(
                [self._program(), *words, *self.args],
                self._inherited() | own | settings | self.env,
                filled_text(self.recipe.stdin, values),
            )

    def _program(self) -> str:
        """In full, since the PATH may have entries that are relative to the folder that we are in."""
        program = self.recipe.command[0]
        if found := shutil.which(program, path=self.env.get("PATH")):
            return str(Path(found).absolute())
        raise NotInstalled(
            f"The harness {self.name} is not installed: there is no {program} on the PATH. "
            f"Run: {self.recipe.install}"
        )

    def _words(self, prompt: str | None) -> list[str]:
        always = self.recipe.command[1:]
        if prompt is not None:
            return always + self.recipe.unattended
        return always if self.args else always + self.recipe.interactive

    def _require_passable(self, words: Sequence[str]) -> None:
        if any("\0" in word or len(word.encode()) >= ARGUMENT_BYTES for word in words):
            raise ValueError(
                f"{self.name} takes its prompt as an argument, which must be under 128 KiB and hold no NUL"
            )

    def _furnish(self, home: Path, values: Mapping[str, object]) -> None:
        for place in FOLDERS.values():
            (home / place).mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, template in self.recipe.files.items():
            content = filled(template, values)
            text = content if isinstance(content, str) else config_text(name, content)
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_bytes(text.encode())

    def _inherited(self) -> dict[str, str]:
        return {
            name: value
            for name, value in command_environment(None, {}, inherit=self.inherit_env).items()
            if not name.startswith(self.recipe.prefixes) and not VENDORS_VARIABLE.fullmatch(name)
        }


async def _context_length(session: Session) -> int:
    """The least of the model's, the engine's, the gateway's and the session's own."""
    url = f"{session.base_url}/models"
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=MODELS_SECONDS)) as http,
            http.get(url, headers={"Authorization": f"Bearer {session.api_key}"}) as response,
        ):
            response.raise_for_status()
            return int((await response.json())["data"][0]["max_model_len"])
    except (aiohttp.ClientError, TimeoutError) as error:
        cause = str(error) or type(error).__name__
        raise InfrastructureError(f"Cannot learn the context length from {url} ({cause})") from None
