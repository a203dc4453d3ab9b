"""An agent for each protocol, on its official client, which echoes replies as that client's users do."""

# ruff: noqa: RUF012

import json
from dataclasses import dataclass, field

import pytest

PARAMETERS = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "lines": {"type": "integer"}},
    "required": ["path"],
}
READ = {"name": "read", "description": "Read a file."}
SCHEMA = {"type": "object", "properties": {"answer": {"type": "integer"}}, "required": ["answer"]}


def call_text(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def thinking(text):
    return f"<think>\n{text}\n</think>\n\n"


@dataclass
class Heard:
    """A reply, whatever protocol brought it."""

    text: str
    reasoning: str = ""
    calls: list = field(default_factory=list)
    cut: bool = False
    id: str = field(default="", compare=False)
    call_ids: list = field(default_factory=list, compare=False)
    usage: tuple = field(default=(), compare=False)


class Agent:
    streamed = {"stream": True}
    content_field = "content"

    @classmethod
    def text(cls, words):
        return {"type": cls.text_type, "text": words}

    @staticmethod
    def message(role, content):
        return {"role": role, "content": content}

    @property
    def stream_route(self):
        return self.route

    def __init__(self, session, stream=False, system=None, tools=False):
        self.session, self.stream, self.history = session, stream, []
        self.options = {"model": "policy", "tools": [self.tool]} if tools else {"model": "policy"}
        if system:
            self.set_system(system)

    def tell(self, text):
        self.history.append(self.message("user", text))
        return self

    def body(self, **changes):
        return {**self.options, self.field: self.history, **changes}

    async def post(self, **changes):
        return await self.session.post(self.route, self.body(**changes))

    async def ask(self, **options):
        self.reply = await self.send(self.body(**options))
        return self.hear(self.reply)


class Chat(Agent):
    route, field, limit = "chat/completions", "messages", "max_completion_tokens"
    tool = {"type": "function", "function": {**READ, "parameters": PARAMETERS}}
    schema_path = "tools[0].function.parameters"
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    text_type = "text"
    any_tool = {"tool_choice": "required"}
    no_tool = {"tool_choice": "none"}
    one_call = {"parallel_tool_calls": False}

    @staticmethod
    def forced(name):
        return {"tool_choice": {"type": "function", "function": {"name": name}}}

    @staticmethod
    def structured(schema):
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}}

    def set_system(self, text):
        self.history.append({"role": "developer", "content": text})

    def answer(self, call_ids, texts):
        for call_id, text in zip(call_ids, texts, strict=True):
            self.history.append({"role": "tool", "tool_call_id": call_id, "content": text})

    async def send(self, body):
        completions = self.session.openai.chat.completions
        if not self.stream:
            return await completions.create(**body)
        async with completions.stream(**body, stream_options={"include_usage": True}) as stream:
            self.events = [event async for event in stream]
            return stream.current_completion_snapshot

    def hear(self, completion):
        message, usage = completion.choices[0].message, completion.usage
        self.history.append(message.model_dump())
        calls = message.tool_calls or []
        return Heard(
            message.content or "",
            getattr(message, "reasoning_content", ""),
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            completion.choices[0].finish_reason == "length",
            completion.id,
            [call.id for call in calls],
            (usage.prompt_tokens, usage.completion_tokens),
        )


class Messages(Agent):
    route, field, limit = "messages", "messages", "max_tokens"
    tool = {"input_schema": PARAMETERS, **READ}
    schema_path = "tools[0].input_schema"
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    text_type = "text"
    any_tool = {"tool_choice": {"type": "any"}}
    no_tool = {"tool_choice": {"type": "none"}}
    one_call = {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}

    @staticmethod
    def forced(name):
        return {"tool_choice": {"type": "tool", "name": name}}

    @staticmethod
    def structured(schema):
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}

    def set_system(self, text):
        self.options["system"] = [{"type": "text", "text": text}]

    def answer(self, call_ids, texts):
        results = [
            {"type": "tool_result", "tool_use_id": call_id, "content": text}
            for call_id, text in zip(call_ids, texts, strict=True)
        ]
        self.history.append({"role": "user", "content": results})

    async def send(self, body):
        messages, body = self.session.anthropic.messages, {"max_tokens": 4096} | body
        if not self.stream:
            return await messages.create(**body)
        async with messages.stream(**body) as stream:
            self.events = [event async for event in stream]
            return await stream.get_final_message()

    def hear(self, message):
        self.history.append({"role": "assistant", "content": [block.to_dict() for block in message.content]})
        calls = [block for block in message.content if block.type == "tool_use"]
        return Heard(
            "".join(block.text for block in message.content if block.type == "text"),
            "".join(block.thinking for block in message.content if block.type == "thinking"),
            [(call.name, call.input) for call in calls],
            message.stop_reason == "max_tokens",
            message.id,
            [call.id for call in calls],
            (message.usage.input_tokens, message.usage.output_tokens),
        )


class Responses(Agent):
    route, field, limit = "responses", "input", "max_output_tokens"
    tool = {"parameters": PARAMETERS, "type": "function", **READ}
    schema_path = "tools[0].parameters"
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    text_type = "input_text"
    any_tool, no_tool, one_call = Chat.any_tool, Chat.no_tool, Chat.one_call

    @staticmethod
    def forced(name):
        return {"tool_choice": {"type": "function", "name": name}}

    @staticmethod
    def structured(schema):
        return {"text": {"format": {"type": "json_schema", "name": "it", "schema": schema}}}

    def set_system(self, text):
        self.options["instructions"] = text

    def answer(self, call_ids, texts):
        for call_id, text in zip(call_ids, texts, strict=True):
            self.history.append({"type": "function_call_output", "call_id": call_id, "output": text})

    async def send(self, body):
        responses = self.session.openai.responses
        if not self.stream:
            return await responses.create(**body)
        async with responses.stream(**body) as stream:
            self.events = [event async for event in stream]
            return await stream.get_final_response()

    def hear(self, response):
        self.history += [item.model_dump(warnings=False) for item in response.output]
        calls = [item for item in response.output if item.type == "function_call"]
        return Heard(
            response.output_text,
            "".join(item.content[0].text for item in response.output if item.type == "reasoning"),
            [(call.name, json.loads(call.arguments)) for call in calls],
            response.status == "incomplete",
            response.id,
            [call.call_id for call in calls],
            (response.usage.input_tokens, response.usage.output_tokens),
        )


class Gemini(Agent):
    """Like a Python chat, it echoes a content for each chunk."""

    route, field, limit = "models/policy:generateContent", "contents", "max_output_tokens"
    stream_route, streamed = "models/policy:streamGenerateContent?alt=sse", {}
    content_field = "parts"
    tool = {"functionDeclarations": [{**READ, "parametersJsonSchema": PARAMETERS}]}
    schema_path = "tools[0].functionDeclarations[0].parametersJsonSchema"
    image = {"inlineData": {"mimeType": "image/png", "data": "AAAA"}}
    any_tool = {"toolConfig": {"functionCallingConfig": {"mode": "ANY"}}}
    no_tool = {"toolConfig": {"functionCallingConfig": {"mode": "NONE"}}}
    thoughts = {"thinkingConfig": {"includeThoughts": True}}

    @staticmethod
    def forced(*names):
        return {"toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": list(names)}}}

    @staticmethod
    def structured(schema):
        return {"generationConfig": {"responseMimeType": "application/json", "responseJsonSchema": schema}}

    @staticmethod
    def text(words):
        return {"text": words}

    @staticmethod
    def message(role, content):
        parts = [{"text": content}] if isinstance(content, str) else content
        return {"role": "model" if role == "assistant" else role, "parts": parts}

    def set_system(self, text):
        self.options["systemInstruction"] = {"parts": [{"text": text}]}

    def answer(self, call_ids, contents):
        results = []
        for call_id, content in zip(call_ids, contents, strict=True):
            parts = self.message("user", content)["parts"]
            response = {"output": "".join(part.get("text", "") for part in parts)}
            images = [part for part in parts if "text" not in part] or None
            result = {"id": call_id, "name": "read", "response": response, "parts": images}
            results.append({"functionResponse": result})
        self.tell(results)

    async def send(self, body):
        config = self.thoughts | body.pop("generationConfig", {})
        config["http_options"] = {"extra_body": body.pop("extra_body", None)}
        asked = {"model": body.pop("model"), "contents": body.pop("contents"), "config": config | body}
        models = self.session.gemini.models
        if not self.stream:
            return [await models.generate_content(**asked)]
        return [chunk async for chunk in await models.generate_content_stream(**asked)]

    def hear(self, chunks):
        contents, last = [chunk.candidates[0].content for chunk in chunks], chunks[-1]
        self.history += [one.model_dump(mode="json", by_alias=True, exclude_none=True) for one in contents]
        parts = [part for content in contents for part in content.parts]
        calls = [part.function_call for part in parts if part.function_call]
        return Heard(
            "".join(part.text for part in parts if part.text and not part.thought),
            "".join(part.text for part in parts if part.thought),
            [(call.name, call.args) for call in calls],
            last.candidates[0].finish_reason == "MAX_TOKENS",
            last.response_id,
            [call.id for call in calls],
            (last.usage_metadata.prompt_token_count, last.usage_metadata.candidates_token_count),
        )


CLIENTS = [Chat, Messages, Responses, Gemini]
every_client = pytest.mark.parametrize("client", CLIENTS)
# Gemini's requests have too little in common with the others' for some tests. It has its own of those.
clients_with_messages = pytest.mark.parametrize("client", [Chat, Messages, Responses])
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
