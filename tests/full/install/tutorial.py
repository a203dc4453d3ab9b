"""Follows docs/tutorial.md as a reader would."""

import re

from tests.full.install.environment import ROOT

PAGE = (ROOT / "docs" / "tutorial.md").read_text()
# A block, with the file that the sentence before it names, if any.
BLOCK = re.compile(r"(?:`([\w.]+)`:\n\n)?^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
NUMBER = re.compile(r"[+-]?\d[\d.]*(e-\d+)?")


def follow(environment):
    """Gives all that the commands printed."""
    (_, _, first), *blocks = BLOCK.findall(PAGE)
    assert first == "rollout-gateway serve\n"
    printed = []
    with environment.serving() as url:
        for name, kind, text in blocks:
            if kind == "sh":
                printed.append(environment.shell(text, GATEWAY_URL=url))
            elif kind == "text":
                _assert_shown(text, printed[-1])
            elif kind == "diff":
                _edit(environment.folder / name, text)
            else:
                (environment.folder / name).write_text(text.replace("http://127.0.0.1:8000", url))
    return "".join(printed)


def _assert_shown(shown, printed):
    """Numbers and sampled text differ from run to run."""
    lines = [_shape(line) for line in printed.splitlines()]
    assert [line for line in shown.splitlines() if _shape(line) not in lines] == [], printed


def _shape(line):
    return NUMBER.sub("0", line.partition("┃")[0].rstrip())


def _edit(path, diff):
    old, new = (line[1:] for line in diff.splitlines())
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
