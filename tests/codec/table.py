"""The table of templates in docs/models.md. Rewrite it with `python -m tests.codec.table`."""

import re
from collections import defaultdict
from pathlib import Path

from gateway_service.check.model import check_model
from gateway_service.codec.template.probes import CONTINUATIONS
from tests.codec.stock import stock
from tools.support.models import STOCK

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
TABLE = re.compile(r"^\| Templates \|.*\n(?:\|.*\n)*", re.MULTILINE)
COLUMNS = ["Templates", "Reply format", "Tools", "Late system message", "Earlier reasoning", "Not exact"]


def cells(name):
    codec = stock(name)
    found = {finding.name: finding for finding in check_model(codec)}
    inexact = [
        f"{finding.name}: {'FAIL' if finding.verdict == 'FAIL' else re.match('[a-z]+', finding.detail)[0]}"
        for finding in found.values()
        if finding.verdict == "FAIL" or (finding.verdict == "note" and finding.name in CONTINUATIONS)
    ]
    return (
        f"`{codec.reply_format}`",
        "own" if found["tools"].verdict == "ok" else "system prompt",
        "as user" if "system_as_user" in found["late system message"].detail else "own",
        re.match("[a-z]+", found["earlier reasoning"].detail)[0],
        "; ".join(inexact),
    )


def table():
    names = defaultdict(list)
    for name in STOCK:
        names[cells(name)].append(name)
    rows = [COLUMNS, ["---"] * len(COLUMNS), *([", ".join(group), *row] for row, group in names.items())]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda _: table(), PAGE.read_text()))
