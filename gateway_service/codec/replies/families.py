"""The formats that have a name, by which `--reply-format` and stored sessions know them."""

from msgspec.structs import replace

from gateway_service.codec.replies import calls
from gateway_service.codec.replies.formats import Family, Headed, Inline, Thinking
from gateway_service.codec.template.syntax import HERMES, Syntax


def _deepseek(text: str) -> str:
    """Its tokens have wide bars and low blocks."""
    return text.replace("|", "\uff5c").replace("_", "\u2581")


_DSML = "\uff5cDSML\uff5c"
_LLAMA3 = '{"name": "$name", "parameters": $arguments}'
_PYTHON = Syntax(call="$name($arguments)", argument="$key=$value", argument_separator=", ", values="literal")
_PYTHONIC = replace(_PYTHON, open="<|tool_call_start|>[", separator=", ", close="]<|tool_call_end|>")
_HARMONY_TEXT = ["final", "commentary", "final <|constrain|>json", "final <|constrain|>JSON", "final json"]

THINKING = {
    thinking.name: thinking
    for thinking in [
        Thinking("think", "<think>", "</think>"),
        Thinking("bracket_think", "[THINK]", "[/THINK]"),
        Thinking("thought_channel", "<|channel>thought", "<channel|>"),
    ]
}


FAMILIES: dict[str, Family] = {
    "hermes": Inline(HERMES),
    "qwen_xml": Inline(
        Syntax(
            after_text="\n\n",
            call="<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
            separator="\n",
            argument="<parameter=$key>\n$value\n</parameter>\n",
            values="text",
        )
    ),
    "glm": Inline(
        Syntax(
            after_text="\n",
            call="<tool_call>$name\n$arguments</tool_call>",
            separator="\n",
            argument="<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n",
            values="text",
        )
    ),
    "llama3": Inline(
        Syntax(call=f"<|python_tag|>{_LLAMA3}", other_calls=(_LLAMA3,)), leading=('{"name"', '{"type"')
    ),
    "deepseek": Inline(
        Syntax(
            open=_deepseek("<|tool_calls_begin|>"),
            call=_deepseek("<|tool_call_begin|>$name<|tool_sep|>$arguments<|tool_call_end|>"),
            other_calls=(
                _deepseek(
                    "<|tool_call_begin|>$type<|tool_sep|>$name\n```json\n$arguments\n```<|tool_call_end|>"
                ),
            ),
            close=_deepseek("<|tool_calls_end|>"),
        )
    ),
    "dsml": Inline(
        Syntax(
            after_text="\n\n",
            open=f"<{_DSML} calls>\n",
            call=f'<{_DSML} invoke name="$name">\n$arguments</{_DSML} invoke>\n',
            close=f"</{_DSML} calls>",
            argument=f'<{_DSML} parameter name="$key" string="$type">$value</{_DSML} parameter>\n',
            values="text",
            string_type="true",
        )
    ),
    "mistral": Inline(
        Syntax(
            call="[TOOL_CALLS]$name[ARGS]$arguments",
            other_calls=("[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments",),
        )
    ),
    "gemma": Inline(
        Syntax(call="<|tool_call>call:$name$arguments<tool_call|>", values="literal", quote='<|"|>'),
        headers=("<|turn>model",),
    ),
    "olmo": Inline(replace(_PYTHON, open="<function_calls>", separator="\n", close="</function_calls>")),
    "pythonic": Inline(_PYTHONIC),
    "pythonic_raw": Inline(replace(_PYTHONIC, values="unescaped")),
    "harmony": Headed(
        calls.harmony,
        start="<|start|>assistant",
        end="<|end|>",
        reasoning="<|channel|>analysis<|message|>",
        content=tuple(f"<|channel|>{channel}<|message|>" for channel in _HARMONY_TEXT),
    ),
    "muse": Headed(
        calls.muse,
        start="<|start|>assistant",
        end="<|eom|>",
        reasoning="to=self<|message|>",
        content=("to=user<|message|>", "to=commentary<|message|>", "<|message|>"),
    ),
    "inkling": Headed(
        calls.inkling,
        start="<|message_model|>",
        end="<|end_message|>",
        reasoning="<|content_thinking|>",
        content=("<|content_text|>",),
        header_ends=("<|content_thinking|>", "<|content_text|>", "<|content_invoke_tool_json|>"),
    ),
}
