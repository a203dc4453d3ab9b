"""The task, and the agent that plays it. The agent knows only a URL, a key and the `openai` client.

    user       Rose took the cup from James. Who has the cup?
    assistant  Rose has the cup.
    user       I moved it from the garage to the closet. Where is the cup?
    assistant  It is in the closet.

Only the right person tells where the thing is, and only the second message names a place.
"""

import random
import re
from typing import Any, NamedTuple

from openai import AsyncOpenAI

from client_sdk import Session, TaskResult


class Words(NamedTuple):
    people: str
    things: str
    places: str


# No person, thing or place is in both.
TRAIN = Words(
    "Tom Anna Ben Mary Sam Lucy Jack Emma Paul Kate Mark Jane",
    "key pen book coin ring map",
    "box bag car kitchen garden drawer attic basket office barn",
)
HELD_OUT = Words(
    "David Sarah Peter Alice James Laura Henry Rose",
    "hat cup ball watch",
    "shed closet garage cellar truck bedroom desk tent",
)
# The right answer comes first in half of each list, so its position gives nothing away.
HANDOVERS = (
    "{wrong} gave the {thing} to {right}.",
    "{wrong} lent the {thing} to {right}.",
    "{right} took the {thing} from {wrong}.",
    "{right} got the {thing} from {wrong}.",
)
HINTS = ("I moved it from the {wrong} to the {right}.", "It is in the {right}, not the {wrong}.")


def make_tasks(words: Words, count: int, seed: int) -> list[dict[str, Any]]:
    rng = random.Random(seed)

    def question(forms: tuple[str, ...], choices: str, thing: str, ask: str) -> dict[str, str]:
        right, wrong = rng.sample(choices.split(), 2)
        text = f"{rng.choice(forms)} {ask}".format(right=right, wrong=wrong, thing=thing)
        return {"text": text, "right": right, "wrong": wrong}

    def task(thing: str) -> dict[str, Any]:
        who = question(HANDOVERS, words.people, thing, "Who has the {thing}?")
        where = question(HINTS, words.places, thing, "Where is the {thing}?")
        return {"questions": [who, where]}

    return [task(rng.choice(words.things.split())) for _ in range(count)]


def is_right(reply: str, question: dict[str, str]) -> bool:
    """A reply may have any form, but one that names both candidates is wrong."""
    words = re.findall(r"[a-z]+", reply.lower())
    return question["right"].lower() in words and question["wrong"].lower() not in words


async def play(*, session: Session, questions: list[dict[str, str]]) -> TaskResult:
    messages: list[Any] = [{"role": "system", "content": "Answer in one word."}]
    passed = 0
    async with AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as client:
        for question in questions:
            messages.append({"role": "user", "content": question["text"]})
            answer = await client.chat.completions.create(model="policy", messages=messages, max_tokens=8)
            reply = answer.choices[0].message.content or ""
            messages.append({"role": "assistant", "content": reply})
            if not is_right(reply, question):
                break
            passed += 1
    return TaskResult(reward=passed / len(questions), accuracy=passed == len(questions), finished=True)
