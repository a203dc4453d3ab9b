"""A chat template, run as `transformers` runs it: in a sandbox, since it comes from the Hub."""

import json
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from gateway_service.codec.files import ModelFiles
from gateway_service.codec.template import loops
from gateway_service.errors import InvalidRequest, StartupError

# What the gateway gives a template, and the arguments of `apply_chat_template` that never reach one.
RESERVED = frozenset(
    {"messages", "tools", "documents", "add_generation_prompt", "strftime_now", "bos_token", "eos_token"}
    | {"chat_template", "continue_final_message", "conversation", "tokenize", "self"}
)
# Where a literal can be something that a template looks for, rather than something that it writes.
SEEKING = (nodes.Compare, nodes.Operand, nodes.Call, nodes.Filter, nodes.Test)
HOLDING = (nodes.Assign, nodes.List, nodes.Tuple, nodes.Pair)


class Template:
    def __init__(self, files: ModelFiles) -> None:
        sandbox = Sandbox()
        self.source = files.template + (files.tool_template or "")
        self._plain, words = sandbox.load(files.template)
        self._with_tools = self._plain
        if files.tool_template:
            self._with_tools, tool_words = sandbox.load(files.tool_template)
            words |= tool_words
        self.words = sorted(words)
        """The literals that the template may look for in a message, such as `/no_think`."""
        self._given = {**sandbox.globals, **files.named_tokens, "documents": None}
        self.reserved = RESERVED.union(self._given)
        self._no_tools: tuple[()] | None = None
        try:
            self.render([{"role": "user", "content": "Hi"}], (), {})
        except InvalidRequest as error:
            # One that was written for tools alone loops over them, even where there are none.
            if "NoneType" in str(error):
                self._no_tools = ()

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: Sequence[dict[str, Any]],
        kwargs: dict[str, Any],
        *,
        date: float = 0.0,
        prompt: bool = True,
    ) -> str:
        """`prompt` asks for the text that starts the next reply."""
        template = self._with_tools if tools else self._plain
        variables = kwargs | self._given
        variables["messages"] = messages
        variables["tools"] = tools or self._no_tools
        variables["add_generation_prompt"] = prompt
        variables["strftime_now"] = lambda form: datetime.fromtimestamp(date, UTC).strftime(form)
        try:
            return "".join(template.root_render_func(template.new_context(variables, shared=True)))
        except Exception as error:  # A template is a program, and may fail in any way.
            reason = " ".join(str(error)[:300].split()) or type(error).__name__
            raise InvalidRequest(
                f"The model's chat template refuses this request: {reason}", "messages"
            ) from None


class Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols])
        self.filters |= {"tojson": _to_json, **loops.FILTERS}
        self.globals |= {"raise_exception": _refuse, "namespace": PublicNamespace, "dict": _dict}

    def load(self, source: str) -> tuple[jinja2.Template, set[str]]:
        try:
            tree = self.parse(source)
            words = set(_words(tree))
            loops.end_idle_loops(tree)
            loops.add_checkpoints(tree)
            return self.from_string(tree), words
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template is broken at line {error.lineno}: {error.message}"
            ) from None
        except (RecursionError, SyntaxError):
            raise StartupError("The chat template is nested too deeply to compile.") from None

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return (type(obj) is OwnList and attr in ("append", "pop")) or super().is_safe_attribute(
            obj, attr, value
        )


class OwnList(list[Any]):
    """A copy that a template keeps in a namespace, and so may change."""


class Generation(Extension):
    """`{% generation %}` marks the trained text for other tools, and changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class PublicNamespace(Namespace):
    """Holds no name such as `__html__`, by which a template could get its own code called unchecked."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        given = dict(*args, **kwargs)
        super().__init__({name: OwnList(one) if type(one) is list else one for name, one in given.items()})
        for name in given:
            _require_public(name)

    def __setitem__(self, name: str, value: Any) -> None:
        _require_public(name)
        super().__setitem__(name, value)


def _require_public(name: str) -> None:
    if name.startswith("_"):
        _refuse(f"a namespace cannot hold {name!r}")


def _words(tree: nodes.Template) -> Iterator[str]:
    for parent in tree.find_all((*SEEKING, *HOLDING)):
        for child in parent.iter_child_nodes():
            if isinstance(child, nodes.Const) and isinstance(child.value, str) and child.value.strip():
                yield child.value


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    if isinstance(value, Iterator):
        value = list(value)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _dict(*args: Any, **kwargs: Any) -> dict[Any, Any]:
    return dict(*args, **kwargs)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
