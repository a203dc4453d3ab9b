"""What an episode was asked and how it ended, as a line of text each."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any

from client_sdk.episode import Episode
from client_sdk.formats.calls import functions_called
from client_sdk.formats.values import to_jsonable
from client_sdk.records import RecordedTurn, Trajectory
from client_sdk.rows.lazy import peek, recorded_turns

Message = Mapping[str, Any]

PROMPT_KEYS = ("raw_prompt", "prompt", "messages", "question", "problem", "problem_statement")
PREAMBLE = re.compile(
    r"<(system[-_]reminder|environment_context|environment_details|session_context|user_instructions)>"
    r".*?(</\1>|\Z)|\A# AGENTS\.md instructions for .*?(</INSTRUCTIONS>|\Z)",
    re.DOTALL,
)
"""What coding agents write in the user's name."""
SHORTEST_CLUE = 8


def task_of(episode: Episode, opening: Sequence[Message]) -> str:
    """The last thing that the user says, since examples and preambles come before the task."""
    for key in PROMPT_KEYS:
        if texts := _requests(_as_messages(to_jsonable(episode.sample.get(key)))):
            return texts[-1]
    texts = _requests(opening)
    # An agent may add words of its own after the task. The task is what came from the sample.
    clues = [value.strip() for value in episode.sample.values() if isinstance(value, str)]
    clues = [clue for clue in clues if len(clue) >= SHORTEST_CLUE]
    from_sample = (text for text in reversed(texts) if any(clue in text for clue in clues))
    return next(from_sample, texts[-1] if texts else "")


def opening_of(episode: Episode) -> Sequence[Message]:
    """The request that the main row's conversation began with. After a fork, another row has it."""
    rows = [row for row in episode.trajectories if row.kind != "frozen"]
    if not rows:
        return []
    openings = [(row, _before_first_reply(row)) for row in rows if row.agent == rows[0].agent]
    main = openings[0][1]
    if not any(message.get("role") == "assistant" for message in main):
        return main
    asked = _requests(main)[:1]
    related = [pair for pair in openings if pair[1][:1] == main[:1] or _requests(pair[1])[:1] == asked]
    row, opening = min(related, key=lambda pair: (_began_at(pair[0]), len(pair[1])))
    if any(turn.fork and turn.fork.cause in ("reply", "message", "template") for turn in _first_turn(row)):
        # The row that it forked from was not kept, so the replies here are that row's and not examples.
        roles = [message.get("role") for message in opening]
        return opening[: [*roles, "assistant"].index("assistant")]
    return opening


def outcome_of(episode: Episode) -> str:
    if episode.error:
        return episode.error
    # The main row comes first, if there is one.
    row = next((row for row in episode.trajectories if row.kind != "frozen"), None)
    messages = reversed(peek(row, "messages") if row else [])
    return next((_reply(one) for one in messages if one.get("role") == "assistant"), "")


def shared_lines(tasks: Iterable[str]) -> str:
    """Those that different tasks all begin with: instructions, or examples within one text."""
    distinct = set(tasks) - {""}
    if len(distinct) < 2:
        return ""
    # What the first and the last in order share, all share.
    pairs = zip(min(distinct).split("\n")[:-1], max(distinct).split("\n")[:-1], strict=False)
    return "".join(f"{line}\n" for line, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _reply(message: Message) -> str:
    parts = [_text(message.get("content"))]
    for function in functions_called(message):
        if "arguments" in function:
            arguments = function["arguments"]
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            parts.append(f"{function['name']} {text}")
    return " ".join(filter(None, parts))


def _first_turn(row: Trajectory) -> Sequence[RecordedTurn]:
    return recorded_turns(row)[:1]


def _began_at(row: Trajectory) -> float:
    return next((turn.began_at or 0.0 for turn in _first_turn(row)), 0.0)


def _before_first_reply(row: Trajectory) -> Sequence[Message]:
    messages: list[Message] = peek(row, "messages")
    index = next((turn.message_index for turn in _first_turn(row)), None)
    if index is None:
        # An earlier release did not record it. The row's own replies are the last ones.
        replies = [place for place, message in enumerate(messages) if message.get("role") == "assistant"]
        index = next(iter(replies[-row.num_turns :]), None)
    return messages[:index]


def _as_messages(prompt: Any) -> list[Message]:
    items = prompt if isinstance(prompt, list) else [prompt]
    if all(isinstance(item, dict) and "role" in item for item in items):
        return items
    return [{"role": "user", "content": prompt}]


def _requests(messages: Sequence[Message]) -> list[str]:
    """The user's texts. Where there are none, the task is in the system prompt."""
    for roles in (("user",), ("system", "developer")):
        contents = (message.get("content") for message in messages if message.get("role") in roles)
        if texts := [text for content in contents if (text := _without_preambles(_text(content)))]:
            return texts
    return []


def _without_preambles(text: str) -> str:
    """A tag that is never closed is the user's own text."""
    return PREAMBLE.sub(lambda found: "" if found[2] or found[3] else found[0], text).strip()


def _text(content: object) -> str:
    match content:
        case None | {"type": "tool_result"}:
            return ""
        case list():
            return " ".join(map(_text, content))
        case {"text": str(text)}:
            return text
        case {"type": "image" | "image_url" | "input_image"}:
            return "[image]"
        case {"type": str(kind)}:
            return f"[{kind}]"
    return str(content)
