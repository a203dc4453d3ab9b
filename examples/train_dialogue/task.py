"""A trained assistant talks to a frozen user. Both are the `openai` client with one URL and two model names.

    user       Rose took the cup from [her sister]. Who has the cup?
    assistant  Rose has the cup.
    user       I moved it from the garage to the [kitchen]. Where is the cup?
    assistant  It is in the kitchen.

The user's model says what is in brackets: the right answer, or the wrong one. It only goes on from an
opening, since a model this small follows no instructions.
"""

import random
import re
from typing import Any

from openai import AsyncOpenAI

from client_sdk import Group, Session, TaskResult
from examples.train_grpo.task import Words, is_right

AGENTS = {"assistant": {}, "user": {"train": False, "sampling": {"temperature": 0}}}

# Each opening names one candidate, and leaves the other to the user.
HANDOVERS = (
    "{wrong} gave the {thing} to",
    "{wrong} lent the {thing} to",
    "{right} took the {thing} from",
    "{right} got the {thing} from",
)
HINTS = ("I moved it from the {wrong} to the", "It is in the {right}, not the")


def make_tasks(words: Words, count: int, seed: int) -> list[dict[str, Any]]:
    rng = random.Random(seed)

    def cue(forms: tuple[str, ...], choices: str, thing: str, question: str) -> dict[str, str]:
        form, named = rng.choice(forms), rng.choice(choices.split())
        role = "right" if "{right}" in form else "wrong"
        return {"opening": form.format(thing=thing, **{role: named}), role: named, "question": question}

    def task(thing: str) -> dict[str, Any]:
        who = cue(HANDOVERS, words.people, thing, f"Who has the {thing}?")
        where = cue(HINTS, words.places, thing, f"Where is the {thing}?")
        return {"cues": [who, where]}

    return [task(rng.choice(words.things.split())) for _ in range(count)]


async def talk(*, session: Session, cues: list[dict[str, str]]) -> TaskResult:
    messages: list[Any] = [{"role": "system", "content": "Answer in one word."}]
    rewards = {}
    async with AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as client:
        for cue in cues:
            said = await _user_goes_on(client, messages[1:], cue["opening"])
            messages.append({"role": "user", "content": f"{cue['opening']} {said}. {cue['question']}"})
            answer = await client.chat.completions.create(model="assistant", messages=messages, max_tokens=8)
            reply = answer.choices[0].message.content or ""
            messages.append({"role": "assistant", "content": reply})
            rewards[answer.id] = is_right(reply, _candidates(cue, said)) / len(cues)
    return TaskResult(turn_rewards=rewards, accuracy=all(rewards.values()), finished=True)


async def _user_goes_on(client: AsyncOpenAI, dialogue: list[dict[str, str]], opening: str) -> str:
    """Its next word, with a word such as "the" or "her" before it."""
    other = {"user": "assistant", "assistant": "user"}
    messages: list[Any] = [
        {"role": "system", "content": "Tell a story."},
        *({"role": other[message["role"]], "content": message["content"]} for message in dialogue),
        {"role": "assistant", "content": opening},
    ]
    answer = await client.chat.completions.create(
        model="user", messages=messages, max_tokens=3, extra_body={"continue_final_message": True}
    )
    words = re.search(r"((the|an?|his|her|my|their) )?[A-Za-z]+", answer.choices[0].message.content or "")
    return words[0] if words else ""


def _candidates(cue: dict[str, str], said: str) -> dict[str, str]:
    word = said.rpartition(" ")[2]
    if word in re.findall(r"\w+", cue["question"]):
        word = ""  # After "The cup is in the shed, not the cup", an answer may still name the cup.
    return {"right": word, "wrong": word} | cue


def against_the_same_turn(group: Group) -> list[list[float]]:
    """Each turn's reward, less the group's mean at that turn. So a good answer never pays for a bad one."""
    rewards = [[turn.reward or 0.0 for turn in episode.turns] for episode in group.episodes]
    means = [sum(column) / len(column) for column in zip(*rewards, strict=True)]
    return [[reward - mean for reward, mean in zip(own, means, strict=True)] for own in rewards]
