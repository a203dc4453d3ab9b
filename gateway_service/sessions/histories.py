"""A session as its agents saw it: which reply each request went on from, and which turns hold a message."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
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
FAR_READERS = 64
"""To read a conversation for each request of a judge who quotes its latest step would take quadratic time.
So one with far more messages is read last, and only for the first requests with its system prompt."""
# What the index takes in memory: for a step, for each of its messages, and for one that is new.
STEP_BYTES, PLACE_BYTES, KEY_BYTES = 900, 20, 200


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
    rank: int
    """How many earlier steps have the same `before` and `system`."""
    offset: int
    """How many messages come before its own."""
    messages: Sequence[Message]
    keys: Sequence[int]
    """Of its messages and then its reply. The forms that agents give one message have one key."""

    @property
    def end(self) -> int:
        return self.offset + len(self.keys)

    def path(self) -> "list[Step]":
        """From the start of its conversation."""
        steps = [self]
        while earlier := steps[-1].before:
            steps.append(earlier)
        return steps[::-1]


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


def messages_of(steps: list[Step]) -> list[Message]:
    return [message for step in steps for message in (*step.messages, step.turn.reply)]


class Histories:
    """Reads a tree as far as it has grown. What it says of a turn rests only on the turns before that one."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._steps: dict[str, Step] = {}
        self._followers: dict[Step | None, list[Step]] = {}
        """Not in the steps, since a cycle would keep a session's turns in memory until a collection."""
        self._ranks: Counter[tuple[Step | None, int | None]] = Counter()
        self._holders: dict[int, list[Step]] = {}
        self._by_agent: dict[tuple[str | None, Step | None], list[Step]] = {}
        self._by_request: dict[bytes, list[Step]] = {}
        self._keys: dict[Message, int] = {}
        self._reply_keys: dict[bytes | str | int, int] = {}
        """By the digest of an echo, the id of a call, and the content of the latest reply with such calls."""
        self._contents: dict[int, int] = {}
        """For each key that rests on call ids, the key without them."""
        self._by_reply: dict[int | str, list[Step]] = {}
        # By key, the number of the first step that had it as its reply, or as its request's last message.
        self._sampled: dict[int, int] = {}
        self._answered: dict[int, int] = {}
        self._places = 0

    @property
    def size(self) -> int:
        return STEP_BYTES * len(self._steps) + PLACE_BYTES * self._places + KEY_BYTES * len(self._keys)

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

    def echoes(self, other: Step, step: Step) -> list[bytes]:
        """The digests of the forms in which the reply of `other` was sent back before `step`."""
        return [one.turn.echo for one in self._followers.get(other, ()) if one.number < step.number]

    def contents(self, steps: list[Step]) -> list[int]:
        """Their keys without call ids, since a row may hold an equal reply in place of the one echoed."""
        return [self._contents.get(key, key) for step in steps for key in step.keys]

    def authors(self, step: Step, index: int) -> list[Step]:
        """Those that may have sampled the reply at `index` of its messages, latest first. -1 is its echo."""
        key = step.before.keys[-1] if step.before and index < 0 else step.keys[index]
        for name in self._names(key, [message.tool_call_id for message in step.messages[index + 1 :]]):
            if found := _latest(self._by_reply.get(name, []), step, COMPARED_HOLDERS):
                return [one for one in reversed(found) if one.end <= step.end + FAR_LONGER_BY]
        return []

    def nearest(self, step: Step) -> Rival | None:
        """`None` if no earlier request went on from the same reply."""
        siblings = _latest(self._followers[step.before], step)
        own = _latest(self._by_agent[step.turn.agent, step.before], step)
        holders, longest = self._likely_holders(step), step.end + FAR_LONGER_BY
        near = [holder for holder in holders if holder.end <= longest]
        rivals = self._rivals([*siblings, *own, *near], step)
        if step.rank < FAR_READERS and not any(rival.is_related for rival in rivals):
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
            if holder in read or not (steps := self._conversation(holder, step)):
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

    def _conversation(self, holder: Step, step: Step) -> list[Step]:
        """The steps through `holder`, from a sibling of `step` on. None if it is not below such a sibling."""
        steps = [holder]
        while (earlier := steps[-1].before) is not step.before:
            if earlier is None or earlier.offset < step.offset:
                return []
            steps.append(earlier)
        steps.reverse()
        while later := _latest(self._followers.get(steps[-1], []), step):
            steps += later
        return steps

    def _add(self, turn: Turn) -> None:
        before = self._steps[turn.echoed_id] if turn.echoed_id else None
        offset, messages = before.end if before else 0, turn.messages
        if before:
            self._reply_keys[turn.echo] = before.keys[-1]
        if turn.echoed_id != turn.parent_id:
            # The template made it store the history too.
            messages = messages[offset - (self._steps[turn.parent_id].end if turn.parent_id else 0) :]
        keys = [*map(self._key, messages), self._reply_key(turn.reply)]
        if before:
            frame, system = before.frame, before.system
        else:
            assert turn.frame
            frame, system = turn.frame, keys[0] if messages and messages[0].role == "system" else None
        rank = self._ranks[before, system]
        step = Step(turn, len(self._steps), before, frame, system, rank, offset, messages, keys)
        self._ranks[before, system] += 1
        self._places += len(keys)
        self._steps[turn.id] = step
        self._followers.setdefault(before, []).append(step)
        self._by_agent.setdefault((turn.agent, before), []).append(step)
        self._by_request.setdefault(turn.request, []).append(step)
        for key in set(keys):
            self._holders.setdefault(key, []).append(step)
        for name in self._names(keys[-1], [call.id for call in turn.reply.tool_calls]):
            self._by_reply.setdefault(name, []).append(step)
        self._sampled.setdefault(keys[-1], step.number)
        if messages:
            self._answered.setdefault(keys[-2], step.number)

    def _reply_key(self, reply: Message) -> int:
        """An agent in a loop makes the same call again and again, and only the ids tell those apart."""
        key = content = _content_key(reply)
        if ids := [call.id for call in reply.tool_calls]:
            key = self._with_ids(content, *ids)
            self._reply_keys |= dict.fromkeys([content, *ids], key)
        return key

    def _names(self, key: int, call_ids: list[str]) -> list[int | str]:
        """What a reply is found by, the surest first."""
        return [*call_ids, self._contents.get(key, key)]

    def _with_ids(self, content: int, *call_ids: str) -> int:
        key = hash((content, *call_ids))
        self._contents[key] = content
        return key

    def _key(self, message: Message) -> int:
        if (key := self._keys.get(message)) is None:
            key = _content_key(message)
            if message.role == "assistant":
                names: list[bytes | str | int] = [
                    message.digest,
                    *(call.id for call in message.tool_calls),
                    key,
                ]
                key = next((self._reply_keys[name] for name in names if name in self._reply_keys), key)
            elif message.tool_call_id in self._reply_keys:
                key = self._with_ids(key, message.tool_call_id)
            self._keys[message] = key
        return key


def _content_key(message: Message) -> int:
    """Without what agents change at will: call ids, reasoning, the spelling of JSON and outer whitespace."""
    text = message.text.rpartition(END_THINK)[2] if message.role == "assistant" else message.text
    calls = [digest((call.name, call.parsed_arguments())) for call in message.tool_calls]
    return hash((message.role, text.strip(), *calls, *message.images))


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
