"""Joins the files in `static` into one page that loads nothing."""

import hashlib
import json
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator
from importlib.resources import files

IMPORT = re.compile(r"^import [^;]+;\n", re.MULTILINE)


class Page:
    """A `live` page may call the server that it came from. Any other may call nobody."""

    def __init__(self, *, live: bool) -> None:
        self.style = _joined(".css")
        # Joined, the modules share one scope and need no imports.
        self.script = IMPORT.sub("", _joined(".js")) + f"start({{ live: {json.dumps(live)} }});\n"
        self.policy = (
            f"default-src 'none'; script-src {_digest(self.script)}; style-src {_digest(self.style)}; "
            "img-src data:; base-uri 'none'; form-action 'none'; "
            "require-trusted-types-for 'script'; trusted-types 'none'"
        )
        if live:
            self.policy += "; connect-src 'self'"

    def html(self, data: Iterable[bytes] = ()) -> Iterator[bytes]:
        yield (
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
            f'<meta http-equiv="Content-Security-Policy" content="{self.policy}">\n'
            '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
            '<title>rollout-gateway</title>\n<link rel="icon" href="data:,">\n'
            f'<style>{self.style}</style>\n<script type="module">{self.script}</script>\n'
            "<body>\n<noscript>The viewer needs JavaScript.</noscript>\n"
        ).encode()
        yield from data
        yield b"</body>\n</html>\n"


def _joined(suffix: str) -> str:
    sources = sorted((files(__package__) / "static").iterdir(), key=lambda source: source.name)
    return "\n".join(source.read_text("utf-8") for source in sources if source.name.endswith(suffix))


def _digest(text: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
