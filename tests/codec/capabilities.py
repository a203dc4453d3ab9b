"""What probing finds in each stock template. Save it anew with `python -m tests.codec.capabilities`.

Other tests choose their cases by these values, so one that was lost would skip its own test.
"""

import json
from functools import cache
from pathlib import Path

from msgspec.structs import asdict

from tests.codec.stock import stock
from tests.codec.talk import assistant, chat, user
from tools.support.models import STOCK

SAVED = Path(__file__).with_suffix(".jsonl")
KWARGS = [{}, {"enable_thinking": True, "thinking": True}, {"enable_thinking": False, "thinking": False}]
NEW_MESSAGES = {"reach": [user("On.")], "reach_with_own_replies": [assistant("Mine."), user("On.")]}


def probed(name):
    """Each reach is given for each of `KWARGS`."""
    codec = stock(name)
    # The codec's own, since the other tests need the same probes, which are slow.
    renderer, windows = codec.renderer, codec._windows
    found = {"template": name} | {key: value for key, value in asdict(renderer.capabilities).items() if value}
    for key, new in NEW_MESSAGES.items():
        conversations = (chat(user("Go"), assistant("Hi"), *new, template_kwargs=one) for one in KWARGS)
        found[key] = [windows.reach(conversation, 2).name for conversation in conversations]
    return found


@cache
def saved():
    return {found["template"]: found for found in map(json.loads, SAVED.read_text().splitlines())}


if __name__ == "__main__":
    SAVED.write_text("".join(json.dumps(probed(name)) + "\n" for name in STOCK))
