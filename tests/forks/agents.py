"""An agent that a test steers, request by request."""

import json

from client_sdk import Batch, GatewayClient
from tests.viewer.batches import episode
from tools.support.gateway import system, tool_result, user

RULES = system("You are a careful coding agent. Work step by step.")
TASK = user("Fix the pager, which loses its last page.")
REMINDER = user("<reminder>Keep your list of tasks up to date.</reminder>")
TOOLS = [{"type": "function", "function": {"name": "bash", "parameters": {"cmd": {"type": "string"}}}}]


def call(command):
    return f"<tool_call>\n{json.dumps({'name': 'bash', 'arguments': {'cmd': command}})}\n</tool_call>"


async def batch_of(session):
    async with GatewayClient(session.gateway.url) as client:
        return Batch([episode(*await session.rows())], await client.vocabulary())


class Agent:
    def __init__(self, session):
        self.session, self.turn_ids = session, []

    async def ask(self, messages, reply=None, **parameters):
        """The reply, ready to be echoed. By default, no two are the same."""
        self.session.gateway.say(reply or f"Answer {len(self.turn_ids)}.")
        response = await self.session.ask(messages, **parameters)
        assert response.status == 200, response.body
        self.turn_ids.append(response.json["id"])
        return response.json["choices"][0]["message"]

    async def talk(self, opening, turns, **parameters):
        """The whole conversation, with a question at its end that is yet to be asked."""
        messages = list(opening)
        for _ in range(turns):
            messages += [await self.ask(messages, **parameters), user(f"Question {len(self.turn_ids)}?")]
        return messages

    async def work(self, opening, turns, tidy=lambda reply: reply):
        """The same, with a call and its result in each turn."""
        messages = list(opening)
        for number in range(turns):
            reply = await self.ask(messages, call(f"cat {number}.py"), tools=TOOLS)
            messages += [tidy(reply), tool_result(reply["tool_calls"][0], f"The text of file {number}.")]
        return messages

    async def play(self, moves):
        """With a window of four messages."""
        history = []
        for cell, move in enumerate(moves):
            history += [await self.ask([RULES, TASK, *history[-4:]], move), user(f"You are at cell {cell}.")]

    async def think_and_work(self, commands, thought):
        """The template drops the thoughts once the user speaks again."""
        messages = [TASK]
        for command in commands:
            reply = await self.ask(messages, thought + call(command), tools=TOOLS)
            messages += [reply, tool_result(reply["tool_calls"][0], "1 failed")]
        await self.ask([*messages, user("Go on.")], tools=TOOLS)

    async def forks(self):
        """Each turn's, in the order of the requests."""
        forks = {turn.id: turn.fork for row in await self.session.rows() for turn in row.turns}
        return [forks[turn_id] for turn_id in self.turn_ids]

    async def told(self):
        """Of each fork: its cause, its change, the other request by number, and its counts of messages."""
        return [
            fork
            and (
                fork.cause,
                fork.change,
                self.turn_ids.index(fork.other_id),
                fork.old_messages,
                fork.new_messages,
            )
            for fork in await self.forks()
        ]
