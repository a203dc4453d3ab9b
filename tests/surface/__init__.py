"""What users rely on, as one fact a line.

A compatible change only adds facts. Any other change takes one away: that is why what a call requires is one
fact, and not one for each argument.
"""

from pathlib import Path

from tests.surface import commands, gateway, names, sdk

SAVED = Path(__file__).with_name("promised.txt")


def promised():
    return set(SAVED.read_text().splitlines())


async def current():
    return {*names.facts(), *commands.facts(), *await sdk.facts(), *await gateway.facts()}


def save(facts, path=SAVED):
    if lost := set(path.read_text().splitlines()) - facts:
        raise SystemExit(listed("Nothing was saved, since users rely on these:", lost))
    path.write_text("".join(f"{fact}\n" for fact in sorted(facts)))


def listed(heading, facts):
    return "\n  ".join([heading, *sorted(facts)])
