"""A session as its agents saw it: which reply each request went on from, and which turns hold a message."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

from gateway_service.core.conversation import Message, digest
from gateway_service.sessions.echoes import END_THINK
from gateway_service.sessions.tree import Tree
from gateway_service.sessions.turns import Frame, Turn

COMPARED_HOLDERS = 8
HOLDERS_A_MESSAGE = 2
FAR_LONGER_BY = 256
"""Messages. Such a conversation is read last, and only under the same system prompt: to read it for each
request of a judge who quotes its latest step would take quadratic time."""


@dataclass(eq=False, slots=True)
class Step:
    """What a turn adds to the conversation whose last reply it echoes."""

    turn: Turn
    number: int
    """In the order of the log."""
    before: "Step | None"
    frame: Frame
    system: int | None
    """The key of its conversation's first message, if that is a system prompt."""
    offset: int
    """How many messages come before its own."""
    messages: Sequence[Message]
    keys: Sequence[int]
    """Of its messages and then its reply. The forms that agents give one message have one key."""
    followers: list["Step"] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.offset + len(self.keys)


class Rival(NamedTuple):
    """An earlier conversation, from where it has the same history as a request up to its latest reply."""

    steps: list[Step]
    keys: list[int]
    shared: set[int]
    """The keys that the request has too."""
    shares_reply: bool
    """The request holds a reply that was sampled in this session, and so does the rival."""
    shares_question: bool
    """Both hold a message that the model has answered. A system prompt or an example is none."""
    converses: bool
    """It is more than one request with its reply."""

    @property
    def is_related(self) -> bool:
        return self.shares_reply or self.shares_question

    def messages(self) -> list[Message]:
        return [message for step in self.steps for message in (*step.messages, step.turn.reply)]


class Histories:
    """Reads a tree as far as it has grown. What it says of a turn rests only on the turns before that one."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._steps: dict[str, Step] = {}
        self._roots: list[Step] = []
        self._holders: dict[int, list[Step]] = {}
        self._by_agent: dict[tuple[str | None, Step | None], list[Step]] = {}
        self._by_request: dict[bytes, list[Step]] = {}
        self._keys: dict[Message, int] = {}
        self._reply_keys: dict[bytes | str, int] = {}
        """By the digest of an echo, and by the id of a call."""
        # By key, the number of the first step that had it as its reply, or as its request's last message.
        self._sampled: dict[int, int] = {}
        self._answered: dict[int, int] = {}

    def step(self, turn: Turn) -> Step:
        turns = self._tree.turns
        for unread in reversed(list(islice(reversed(turns.values()), len(turns) - len(self._steps)))):
            self._add(unread)
        return self._steps[turn.id]

    def repeated(self, step: Step) -> Step | None:
        """The latest earlier step with the same request."""
        return next(iter(_latest(self._by_request[step.turn.request], step)), None)

    def is_reply(self, key: int, step: Step) -> bool:
        """Whether the model had sampled that message before `step`."""
        return self._sampled.get(key, step.number) < step.number

    def nearest(self, step: Step) -> Rival | None:
        """`None` if no earlier request went on from the same reply."""
        siblings = _latest(step.before.followers if step.before else self._roots, step)
        own = _latest(self._by_agent[step.turn.agent, step.before], step)
        holders, longest = self._likely_holders(step), step.end + FAR_LONGER_BY
        near = [holder for holder in holders if holder.end <= longest]
        rivals = self._rivals([*siblings, *own, *near], step)
        if not any(rival.is_related for rival in rivals):
            far = [holder for holder in holders if holder.end > longest and holder.system == step.system]
            rivals += self._rivals(far, step)
        return max(rivals, key=lambda rival: _nearness(rival, step), default=None)

    def _likely_holders(self, step: Step) -> list[Step]:
        """The latest to hold the request's rarest messages, which tell most, or its first ones."""
        counts = {key: _count_before(self._holders[key], step) for key in reversed(step.keys[:-1])}
        rarest = sorted(filter(counts.get, counts), key=counts.__getitem__)
        found: dict[Step, None] = {}
        for key in rarest:
            found |= dict.fromkeys(_latest(self._holders[key], step, HOLDERS_A_MESSAGE))
            if len(found) >= COMPARED_HOLDERS:
                break
        openers = (_latest(self._holders[key], step, HOLDERS_A_MESSAGE) for key in step.keys[:-1][:2])
        return [*found, *chain.from_iterable(openers)]

    def _rivals(self, holders: list[Step], step: Step) -> list[Rival]:
        rivals, read, asked = [], set[Step](), set(step.keys[:-1])
        for holder in sorted(holders, key=attrgetter("number"), reverse=True):
            if holder in read or not (steps := _conversation(holder, step)):
                continue
            read.update(steps)
            keys = list(chain.from_iterable(one.keys for one in steps))
            shared = asked.intersection(keys)
            rivals.append(
                Rival(
                    steps,
                    keys,
                    shared,
                    shares_reply=any(self.is_reply(key, step) for key in shared),
                    shares_question=any(self._answered.get(key, step.number) < step.number for key in shared),
                    converses=len(steps) > 1 or any(self.is_reply(key, steps[0]) for key in keys[:-1]),
                )
            )
        return rivals

    def _add(self, turn: Turn) -> None:
        before = self._steps[turn.echoed_id] if turn.echoed_id else None
        offset, messages = before.end if before else 0, turn.messages
        if before:
            self._reply_keys[turn.echo] = before.keys[-1]
        if turn.echoed_id != turn.parent_id:
            # The template made it store the history too.
            messages = messages[offset - (self._steps[turn.parent_id].end if turn.parent_id else 0) :]
        keys = [*map(self._key, messages), _content_key(turn.reply)]
        if before:
            frame, system = before.frame, before.system
        else:
            assert turn.frame
            frame, system = turn.frame, keys[0] if messages and messages[0].role == "system" else None
        step = Step(turn, len(self._steps), before, frame, system, offset, messages, keys)
        self._steps[turn.id] = step
        (before.followers if before else self._roots).append(step)
        self._by_agent.setdefault((turn.agent, before), []).append(step)
        self._by_request.setdefault(turn.request, []).append(step)
        for key in set(keys):
            self._holders.setdefault(key, []).append(step)
        self._reply_keys |= {call.id: keys[-1] for call in turn.reply.tool_calls}
        self._sampled.setdefault(keys[-1], step.number)
        if messages:
            self._answered.setdefault(keys[-2], step.number)

    def _key(self, message: Message) -> int:
        if (key := self._keys.get(message)) is None:
            names: list[bytes | str] = []
            if message.role == "assistant":
                names = [message.digest, *(call.id for call in message.tool_calls)]
            known = (self._reply_keys[name] for name in names if name in self._reply_keys)
            key = self._keys[message] = next(known, None) or _content_key(message)
        return key


def _content_key(message: Message) -> int:
    """Without what agents change at will: call ids, reasoning, the spelling of JSON and outer whitespace."""
    text = message.text.rpartition(END_THINK)[2] if message.role == "assistant" else message.text
    calls = [digest((call.name, call.parsed_arguments())) for call in message.tool_calls]
    return hash((message.role, text.strip(), *calls, *message.images))


def _conversation(holder: Step, step: Step) -> list[Step]:
    """The steps through `holder`, from a sibling of `step` on. None if it is not below such a sibling."""
    steps = [holder]
    while (earlier := steps[-1].before) is not step.before:
        if earlier is None or earlier.offset < step.offset:
            return []
        steps.append(earlier)
    steps.reverse()
    while later := _latest(steps[-1].followers, step):
        steps += later
    return steps


def _nearness(rival: Rival, step: Step) -> tuple[int, ...]:
    first = rival.steps[0]
    return (
        rival.is_related,
        first.turn.agent == step.turn.agent,
        first.turn.added == step.turn.added,
        len(rival.shared),
        first.frame == step.frame,
        rival.converses and rival.shares_question,
        rival.steps[-1].number,
    )


def _count_before(steps: list[Step], step: Step) -> int:
    return bisect_left(steps, step.number, key=attrgetter("number"))


def _latest(steps: list[Step], step: Step, count: int = 1) -> list[Step]:
    """The last `count` of those that came before `step`."""
    end = _count_before(steps, step)
    return steps[max(0, end - count) : end]
