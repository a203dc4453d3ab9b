"""Makes a harness ready to start on a session, in a home of its own."""

import re
import shutil
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from os import fspath
from pathlib import Path
from typing import Any

import aiohttp
from msgspec import Struct

from client_sdk.errors import InfrastructureError, SetupError, excusing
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
VENDORS_VARIABLE = r"(ANTHROPIC|OPENAI|GEMINI|GOOGLE|AZURE|AWS|LITELLM|DBUS)_.*"
# A model that runs `env` would put the secrets into its rows. The others lead back to the user's own set-up.
USERS_VARIABLE = r".*_(API_KEY|TOKEN|SECRET|PASSWORD)|(GIT|GH)_.*|SSH_AUTH_SOCK|ZDOTDIR|TMUX"
WITHHELD = re.compile(f"{VENDORS_VARIABLE}|{USERS_VARIABLE}")

FOLDERS = {
    "HOME": ".",
    "XDG_CONFIG_HOME": ".config",
    "XDG_CACHE_HOME": ".cache",
    "XDG_DATA_HOME": ".local/share",
    "XDG_STATE_HOME": ".local/state",
    "XDG_RUNTIME_DIR": ".run",
    "TMPDIR": ".tmp",
    "TMUX_TMPDIR": ".tmp",  # Or episodes would share a tmux server, which ends with the one that started it.
}


class Launch(Struct, frozen=True):
    """`env` is all that the program gets, but for the session's variables."""

    command: list[str]
    env: dict[str, str]
    stdin: str


class Launcher:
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
        # Some harnesses expand {env:NAME} or ${NAME} anywhere in their settings.
        if not isinstance(model, str) or not model.strip() or not model.isprintable() or "{" in model:
            raise ValueError(f"The model's name must be printable text with no {{, not {model!r:.80}")
        self.name, self.recipe = name, recipe_of(name)
        self.args = [fspath(word) for word in args]
        self.model = model
        self.env = dict(env or {})
        self.inherit_env = inherit_env
        self._program()

    @asynccontextmanager
    async def launch(self, session: Session, folder: Path, prompt: str | None) -> AsyncIterator[Launch]:
        """To work in `folder`. With no prompt, the user talks to it. Its home lasts as long as the block."""
        with scratch() as home:
            with excusing():
                launch = await self._prepare(session, Path(home), folder, prompt)
            yield launch

    def require_passable(self, prompt: str) -> None:
        text = self.recipe.as_text(prompt)
        words = [word.replace("{prompt}", text) for word in self.recipe.unattended]
        if any("\0" in word or len(word.encode()) >= ARGUMENT_BYTES for word in words):
            raise ValueError(
                f"{self.name} takes its prompt as an argument, which must be under 128 KiB and hold no NUL"
            )

    async def _prepare(self, session: Session, home: Path, folder: Path, prompt: str | None) -> Launch:
        values = {
            "base_url": session.base_url,
            "root_url": session.anthropic_base_url,
            "key": session.api_key,
            "key_end": session.api_key[-20:],
            "model": self.model,
            "home": str(home),
            "folder": str(folder),
            "prompt": self.recipe.as_text(prompt or ""),
            **self._limits(await _models_of(session)),
        }
        self._furnish(home, values)
        words = [filled_text(word, values) for word in self._words(prompt)]
        own = {name: str(home / place) for name, place in FOLDERS.items()} | {"PWD": str(folder)}
        settings = {name: filled_text(value, values) for name, value in self.recipe.env.items()}
        return Launch(
            [self._program(), *words, *self.args],
            self._inherited() | own | settings | self.env,
            filled_text(self.recipe.stdin, values),
        )

    def _limits(self, models: list[dict[str, Any]]) -> dict[str, int]:
        context = models[0]["max_model_len"]
        if context < self.recipe.least_context:
            raise SetupError(
                f"{self.name} needs a context of {self.recipe.least_context:,} tokens, and the session has "
                f"{context:,}. Raise the engine's limit or max_context_tokens, or use another harness."
            )
        share = max(1, min(context // 4, LONGEST_REPLY))
        # The list does not say which entry is "*". Too high a limit is harmless: the gateway holds its own.
        ours = [model for model in models if model["id"] == self.model] or models
        output = min(max(model.get("max_tokens") or share for model in ours), context // 2)
        return {"context": context, "input": context - output, "output": output, "share": share}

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
            if not name.startswith(self.recipe.prefixes) and not WITHHELD.fullmatch(name)
        }


async def _models_of(session: Session) -> list[dict[str, Any]]:
    """Their context length is the least of the model's, the engine's, the gateway's and the session's."""
    url = f"{session.base_url}/models"
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=MODELS_SECONDS)) as http,
            http.get(url, headers={"Authorization": f"Bearer {session.api_key}"}) as response,
        ):
            response.raise_for_status()
            return list((await response.json())["data"])
    except (aiohttp.ClientError, TimeoutError) as error:
        cause = str(error) or type(error).__name__
        raise InfrastructureError(f"Cannot learn the context length from {url} ({cause})") from None
