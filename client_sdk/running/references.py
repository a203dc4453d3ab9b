"""Checks that the agents and turns which a result names are there to be trained. Each gives what is wrong."""

from collections.abc import Iterable

from client_sdk.records import SessionOptions
from client_sdk.result import TaskResult
from client_sdk.rows.lazy import recorded_turns
from client_sdk.running.finalized import Finalized


def result_mistake(result: TaskResult, rows: Finalized, options: SessionOptions) -> str | None:
    agents = options.agents or {}
    for name in result.agent_rewards:
        if name not in agents:
            return f"agent_rewards names {name!r}, but the option agents has {list(agents)}."
        if not agents[name].train:
            return f"agent_rewards names {name!r}, which is frozen and can have no reward."
    if result.final_turn is not None and (mistake := final_turn_mistake(rows, result.final_turn)):
        return mistake
    return _turn_mistake(rows, result.turn_rewards, "turn_rewards")


def final_turn_mistake(rows: Finalized, turn_id: str) -> str | None:
    if mistake := _turn_mistake(rows, [turn_id], "final_turn"):
        return mistake
    turns = recorded_turns(rows.rows[0]) if rows.rows else []
    if not any(turn.id == turn_id and turn.message_index is not None for turn in turns):
        return f"The gateway did not take final_turn {turn_id!r}. Upgrade the gateway."
    return None


def _turn_mistake(rows: Finalized, turn_ids: Iterable[str], field: str) -> str | None:
    for turn_id in turn_ids:
        if turn_id not in rows.turns:
            return f"{field} names {turn_id!r}, which is not the id of a reply in this session."
        if rows.turns[turn_id].frozen:
            return f"{field} names {turn_id!r}, a reply of the frozen agent {rows.turns[turn_id].agent!r}."
    return None
