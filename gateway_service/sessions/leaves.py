"""Gives each leaf of a session's tree its kind. Above all, it finds the one with the episode's answer."""

from collections import Counter
from collections.abc import Collection
from itertools import takewhile
from typing import NamedTuple

import msgspec

from client_sdk.records import Kind, SessionOptions
from gateway_service.core.conversation import Conversation, Tools
from gateway_service.sessions.agents import is_trained
from gateway_service.sessions.matching import find_match
from gateway_service.sessions.tree import Tree
from gateway_service.sessions.turns import Frame, Turn

# How many earlier sets of tools a conversation is tried with.
COMPARED_FRAMES = 4


class Leaves(NamedTuple):
    kinds: list[tuple[Turn, Kind]]
    """In the order of the rows."""
    main_guessed: bool


class Voice(NamedTuple):
    """Who is being asked: a system prompt with its tools."""

    agent: str | None
    system: tuple[bytes, ...]
    tools: bytes
    first_message: bytes = b""
    """Where there is neither, only this tells one conversation from another."""


def sort_leaves(
    tree: Tree, options: SessionOptions, replaced: Collection[str], final_turn: str | None
) -> Leaves:
    """`replaced` are the turns that the agent never got, and has gone on without."""
    continued = {tree.turns[turn_id].request for turn_id in tree.first_echo}
    lost = {
        turn_id
        for turn_id in replaced
        if turn_id not in tree.first_echo and is_trained(options, tree.turns[turn_id].agent)
    }
    leaves: dict[Kind, list[Turn]] = {"main": [], "branch": [], "superseded": [], "frozen": []}
    for turn in tree.turns.values():
        # Where only lost replies follow a turn, the agent's conversation ended with it.
        if not all(child.id in lost for child in tree.children.get(turn.id, ())):
            continue
        if not is_trained(options, turn.agent):
            leaves["frozen"].append(turn)
        elif turn.id in lost or (turn.id not in tree.first_echo and turn.request in continued):
            leaves["superseded"].append(turn)
        else:
            leaves["branch"].append(turn)

    main, guessed = None, False
    if holders := _holding(tree, leaves["superseded"] + leaves["branch"], final_turn):
        main = holders[-1]
    elif leaves["branch"]:
        main, guessed = _choose_main(tree, leaves["branch"], {turn.id for turn in leaves["superseded"]})
    kinds = [(turn, kind) for kind, turns in leaves.items() for turn in turns if turn is not main]
    return Leaves([(main, "main"), *kinds] if main else kinds, guessed)


def asked_again(tree: Tree) -> list[Turn]:
    """The turns that are either votes or lost replies: nothing went on from them or from their repeats."""
    doubtful = []
    for repeats in tree.by_request.values():
        if len(repeats) > 1 and not any(turn.id in tree.first_echo for turn in repeats):
            latest = _latest(repeats)
            doubtful += [turn for turn in repeats if turn.gets_receipt and turn is not latest]
    return doubtful


def _holding(tree: Tree, leaves: list[Turn], turn_id: str | None) -> list[Turn]:
    below = {turn_id} if turn_id else set()
    for turn in tree.turns.values():
        if turn.parent_id in below:
            below.add(turn.id)
    return [leaf for leaf in leaves if leaf.id in below]


def _choose_main(tree: Tree, leaves: list[Turn], superseded: set[str]) -> tuple[Turn, bool]:
    """And whether that is a guess."""
    if len(leaves) == 1:
        return leaves[0], False
    voices = _voices(tree)
    unprompted = {leaf.id for leaf in leaves if voices[leaf.id].first_message}
    if len(unprompted) < len(leaves):
        # Beside a voice with a system prompt or tools, having neither is a voice too.
        voices = {turn_id: voice._replace(first_message=b"") for turn_id, voice in voices.items()}
    candidates = {voices[leaf.id] for leaf in leaves}
    # In the order in which they first spoke.
    asked = Counter(
        voice for turn_id, voice in voices.items() if turn_id not in superseded and voice in candidates
    )
    # A title, a judge or a summary is asked for once.
    remaining = [voice for voice, count in asked.items() if count > 1] or list(asked)
    main, last = _latest([leaf for leaf in leaves if voices[leaf.id] in remaining]), _latest(leaves)
    voice = voices[main.id]
    converses = any(leaf.echoed_id for leaf in leaves if voices[leaf.id] == voice)
    doubts = (
        # A solver, and then a critic.
        voice != remaining[0],
        # One answer, and then several verdicts.
        voice != next(iter(asked)) and not converses,
        # With no system prompt, a title or a verdict looks just like an answer after a compaction.
        {main.id, last.id} <= unprompted
        and last.echoed_id is None
        and len({one.request for one in leaves}) > 1,
    )
    return main, any(doubts)


def _latest(leaves: list[Turn]) -> Turn:
    """A commit that stalls is stored after the retry that it caused, so for one request the clock decides."""
    repeats = [leaf for leaf in reversed(leaves) if leaf.request == leaves[-1].request]
    if any(leaf.began_at is None for leaf in repeats):
        return leaves[-1]
    return max(repeats, key=lambda leaf: leaf.began_at or 0.0)


def _voices(tree: Tree) -> dict[str, Voice]:
    voices: dict[str, Voice] = {}
    frames: dict[Voice, Frame] = {}
    for turn in tree.turns.values():
        if earlier := turn.parent_id or turn.echoed_id:
            voices[turn.id] = voices[earlier]
            continue
        assert turn.frame
        voice = _voice_of(turn, turn.frame)
        retooled = _retooled(tree, turn, voice, frames)
        voices[turn.id] = voices.get(retooled.id, voice) if retooled else voice
        frames[voice] = turn.frame
    return voices


def _voice_of(root: Turn, frame: Frame) -> Voice:
    system = tuple(one.digest for one in takewhile(lambda message: message.role == "system", root.messages))
    if system or frame.tools != b"[]":
        return Voice(root.agent, system, frame.tools)
    return Voice(root.agent, system, frame.tools, root.messages[0].digest)


def _retooled(tree: Tree, root: Turn, voice: Voice, frames: dict[Voice, Frame]) -> Turn | None:
    """The turn that a root goes on from but for its tools, as when an agent must answer without them."""
    if not any(message.role == "assistant" for message in root.messages):
        return None
    for other, frame in list(frames.items())[-COMPARED_FRAMES:]:
        if (other.agent, other.system) == (voice.agent, voice.system) and other.tools != voice.tools:
            conversation = Conversation(
                messages=root.messages,
                tools=Tools(msgspec.json.decode(frame.tools)),
                template_kwargs=msgspec.json.decode(frame.template_kwargs),
            )
            if turn := find_match(tree, conversation, root.agent).turn:
                return turn
    return None
