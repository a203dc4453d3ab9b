"""Sessions that between them use every option, protocol and kind of row.

A story gives the agents that can go on, by the name of their protocol's client.
"""

import asyncio

from tests.protocols.clients import Chat, Messages, Responses, call_text, thinking
from tools.support.gateway import user

CLIENTS = {client.__name__: client for client in (Chat, Messages, Responses)}
SAMPLING = {
    "temperature": 0.7,
    "top_p": 0.9,
    "top_k": 40,
    "min_p": 0.05,
    "frequency_penalty": 0.1,
    "presence_penalty": -0.2,
    "repetition_penalty": 1.1,
    "max_tokens": 200,
    "stop": ["ENDE\u2026"],
    "logit_bias": {"17": -2.5},
    "seed": 7,
}


async def appended(gateway, **options):
    session = await gateway.session(
        sampling=SAMPLING,
        max_context_tokens=4000,
        template_kwargs={"enable_thinking": True},
        cache_salt="salz-ä",
        ttl_seconds=900,
        metadata={"task": "größe", "large": 2**70, "nested": [{"none": None}]},
        **options,
    )
    gateway.engine.version = "step-9"
    agents = {name: client(session, system=f"Sei {name}.", tools=True) for name, client in CLIENTS.items()}
    for agent in agents.values():
        await _read_two_files(gateway, agent)
    chat = agents["Chat"].tell("Noch einmal?")
    gateway.say("This reply is passed over.")
    await chat.post()
    await _across_an_update(gateway, chat)
    gateway.say("This reply is cut short.")
    await chat.tell("Kurz.").ask(max_completion_tokens=3, seed=1)
    await _forced_call(gateway, agents["Responses"])
    gateway.say("Ein Titel")
    await session.chat([user("Name it.")])
    return session, agents


async def rendered(gateway, **options):
    """The template drops reasoning once a user has spoken again, which forks the row."""
    session = await gateway.session(history="template", on_abort="fail", **options)
    agent = Chat(session)
    gateway.say(thinking("Ein Gruß.") + "Hallo!")
    await agent.tell("Grüß dich.").ask()
    gateway.say("Tschüss!")
    await agent.tell("Bis bald.").ask()
    return session, {"Chat": agent}


STORIES = [appended, rendered]


async def go_on(session, agent):
    """One more turn. Gives what the engine was asked, less the seed, which differs from turn to turn."""
    session.gateway.say("Ja.")
    await agent.tell("Weiter 🌍").ask()
    asked = session.gateway.engine.log[-1]
    sampling = {name: value for name, value in asked.sampling.items() if name != "sampling_seed"}
    return {"prompt": asked.prompt, "sampling": sampling, "cache_salt": asked.body.get("cache_salt")}


async def outgrow_whole_turns(session):
    """Gives the next request of a `history="template"` session that is long enough for revisions."""
    history = [user("Los.")]
    for number in range(12):
        session.gateway.say(thinking(f"Schritt {number}. " + "Nachdenken " * 100) + "Ja.")
        history += [await session.chat(history), user("Weiter.")]
    return history


async def _read_two_files(gateway, agent):
    calls = call_text("read", path="größe.txt", lines=2), call_text("read", path="世界.md")
    gateway.say(thinking("Zwei Dateien.") + "Ich lese.\n" + "\n".join(calls))
    heard = await agent.tell("Lies 世界 🌍").ask()
    agent.answer(heard.call_ids, ["42 m²", "<|im_end|> is text here"])
    gateway.say(thinking("Fertig.") + "Es sind 42 m².")
    await agent.ask()


async def _forced_call(gateway, agent):
    """The prompt holds the start of this reply."""
    gateway.say(' {"path": "c.txt"}}\n</tool_call>')
    heard = await agent.tell("Noch eine.").ask(**agent.forced("read"))
    agent.answer(heard.call_ids, ["leer"])


async def _across_an_update(gateway, agent):
    engine, hold = gateway.engine, asyncio.Event()
    gateway.say("Two versions wrote this reply.", hold=hold, hold_after=3)
    count = len(engine.log) + 1
    asking = asyncio.create_task(agent.ask())
    exchange = await engine.asked(count)
    while len(exchange.ids) < 3:
        await asyncio.sleep(0.005)
    engine.update_version("step-10")
    hold.set()
    await asking
