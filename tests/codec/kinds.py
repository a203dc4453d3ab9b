"""Small templates of our own, one for each kind of syntax. Their vocabulary is bytes, which loads at once."""

import json
import re
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from gateway_service.codec import Codec
from gateway_service.codec.files import ModelFiles

FRAME = """
{%- if tools %}<|turn|>tools
{{ tools | tojson }}HINT<|over|>{% endif %}
{%- for m in messages %}<|turn|>{{ m.role }}
{% if m.role == "tool" %}RESULT{% endif %}
{%- if m.reasoning_content %}<|muse|>{{ m.reasoning_content }}<|/muse|>{% endif %}
{{- m.content }}
{%- if m.tool_calls %}CALLS{% endif %}<|over|>
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>assistant
{% endif %}"""


def each(call, separator=""):
    between = f"{{% if not loop.last %}}{separator}{{% endif %}}"
    return f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}{between}{{% endfor %}}"


def pairs(argument, separator=""):
    between = f"{{% if not loop.last %}}{separator}{{% endif %}}"
    return f"{{% for k, v in f.arguments.items() %}}{argument}{between}{{% endfor %}}"


def template(calls="", *, result="", hint="", start=""):
    return start + FRAME.replace("CALLS", calls).replace("RESULT", result).replace("HINT", hint)


def python(value, separator=", "):
    return template("[" + each("{{ f.name }}(" + pairs("{{ k }}=" + value, separator) + ")", ", ") + "]")


def tagged(argument, **options):
    call = '<use tool="{{ f.name }}">\n' + pairs(argument) + "</use>\n"
    return template(f"<uses>\n{each(call)}</uses>", **options)


ARGUMENTS, TEXT = "{{ f.arguments | tojson }}", "{{ v if v is string else v | tojson }}"
RESULT_ID = "{{ m.tool_call_id }}: "
NINE = '{% if ID | length != 9 %}{{ raise_exception("nine") }}{% endif %}'
NESTING = """
{%- macro nest(v) %}
{%- if v is mapping %}{% for k, w in v.items() %}<|x|><{{ k }}>{{ nest(w) }}<|x|></{{ k }}>{% endfor %}
{%- elif v is string %}{{ v }}
{%- elif v is iterable %}{% for w in v %}<|x|><li>{{ nest(w) }}<|x|></li>{% endfor %}
{%- elif v is not none %}{{ v | tojson }}{% endif %}
{%- endmacro %}"""

KINDS = {
    "json": template(each('<do>{"tool": "{{ f.name }}", "with": ' + ARGUMENTS + "}</do>", "\n\n")),
    "json_list": template("<|do|>{{ m.tool_calls | map(attribute='function') | list | tojson(indent=2) }}"),
    "json_bare": template("[" + each("{{ f | tojson }}", ", ") + "]"),
    "json_nested": template(each("<do>{{ c | tojson }}</do>"), result=RESULT_ID),
    "json_keyed": template("<|do|>[" + each('{"{{ f.name }}": ' + ARGUMENTS + "}", ", ") + "]<|done|>"),
    "json_keyed_bare": template(each('{"{{ f.name }}": ' + ARGUMENTS + "}", "\n")),
    "json_wrapped": template('{"calls": [' + each("{{ f | tojson }}", ", ") + "]}"),
    "json_as_string": template(
        each('<do>{"name": "{{ f.name }}", "input": {{ f.arguments | tojson | tojson }}}</do>')
    ),
    "json_counted": template(
        "Actions:\n" + each('{"n": {{ loop.index }}, "name": "{{ f.name }}", "args": ' + ARGUMENTS + "}", ";")
    ),
    "json_flat": template(
        each('<do>{"tool": "{{ f.name }}"' + pairs(', "{{ k }}": {{ v | tojson }}') + "}</do>")
    ),
    "prefixed_fields": template(
        each('<do>{"to": "tools.{{ f.name }}", "args": ' + ARGUMENTS + ', "id": "c_{{ c.id }}"}</do>'),
        result=f"c_{RESULT_ID}",
    ),
    "shortened_ids": template(
        each("<|do|>{{ f.name }}<|id|>{{ c.id[-6:] | upper }}<|with|>" + ARGUMENTS),
        result="{{ m.tool_call_id[-6:] | upper }}: ",
    ),
    "alphanumeric_ids": template(
        each(
            '{% if not c.id.isalnum() %}{{ raise_exception("plain") }}{% endif %}'
            "<|do|>{{ f.name }}<|id|>{{ c.id }}<|with|>" + ARGUMENTS
        ),
        result=RESULT_ID,
    ),
    "counted_ids": template(
        each('<do id="c{{ loop.index }}" tool="{{ f.name }}">' + ARGUMENTS + "</do>"), result=RESULT_ID
    ),
    "attributes": template(each('<do tool="{{ f.name }}"' + pairs(" {{ k }}={{ v | tojson }}") + "/>")),
    "nine_character_ids": template(
        "<|do|>["
        + each(
            NINE.replace("ID", "c.id")
            + '{"name": "{{ f.name }}", "args": '
            + ARGUMENTS
            + ', "id": "{{ c.id }}"}',
            ", ",
        )
        + "]",
        result=NINE.replace("ID", "m.tool_call_id") + RESULT_ID,
    ),
    "marked": template(each("<|do|>{{ f.name }}<|with|>" + ARGUMENTS + "<|done|>{{ f.name }}.")),
    "marked_python": template(each("<|do|>{{ f.name }}<|with|>{{ f.arguments }}<|done|>")),
    "marked_by_arrows": template(each(">>>{{ f.name }}\n" + ARGUMENTS)),
    "numbered_ids": template(
        each("<|do|>tools/{{ f.name }}-{{ loop.index0 }}<|with|>" + ARGUMENTS + "<|done|>"), result=RESULT_ID
    ),
    "ids_alone": template(each("<|do|>{{ c.id }}<|with|>" + ARGUMENTS + "<|done|>"), result=RESULT_ID),
    "named_results": template(
        each("<|do|>{{ f.name }}<|with|>" + ARGUMENTS + "<|done|>"), result='{{ m.name + ": " }}'
    ),
    "queued_ids": template(
        each("{% set _ = ns.ids.append(f.name) %}<|do|>{{ f.name }}<|with|>" + ARGUMENTS + "<|done|>"),
        result="{{ ns.ids.pop(0) }}: ",
        start="{% set ns = namespace(ids=[]) %}",
    ),
    "tagged": tagged('<arg name="{{ k }}">' + TEXT + "</arg>\n"),
    "tagged_on_lines": tagged("<set {{ k }}>\n" + TEXT + "{{ '\\n' }}</set>\n"),
    "tagged_by_key": tagged("<|x|><{{ k }}>" + TEXT + "</{{ k }}>"),
    "tagged_by_name": template(
        each("<{{ f.name }}>" + pairs("<{{ k }}>" + TEXT + "</{{ k }}>") + "</{{ f.name }}>")
    ),
    "tagged_with_types": tagged(
        """<arg name="{{ k }}" as="{{ 'raw' if v is string else 'json' }}">""" + TEXT + "</arg>"
    ),
    "tagged_type_first": tagged(
        """<arg as="{{ 'raw' if v is string else 'json' }}" name="{{ k }}">""" + TEXT + "</arg>"
    ),
    "tagged_verbatim": tagged(
        '<arg name="{{ k }}">{% if v is string and "<" in v %}<![CDATA[{{ v }}]]>{% else %}'
        + TEXT
        + "{% endif %}</arg>"
    ),
    "tagged_nested": tagged("<|x|><{{ k }}>{{ nest(v) }}<|x|></{{ k }}>", start=NESTING),
    "python": python("{{ v | tojson }}"),
    "python_unlisted": template(each("{{ f.name }}(" + pairs("{{ k }}={{ v | tojson }}", ", ") + ")", "\n")),
    "python_run_together": python("{{ v | tojson }}", ""),
    "python_unescaped": python("""{{ "'" + v + "'" if v is string else v }}"""),
    "python_quoted": python('"{{ v }}"'),
    "python_bare": python("{{ v }}"),
    "own_quote": template(
        each(
            "<|do|>{{ f.name }}{{ '{' }}"
            + pairs("{{ k }}:{{ '<|q|>' + v + '<|q|>' if v is string else v | tojson }}", ",")
            + "}<|done|>"
        )
    ),
}


def tokenizer_for(source, tokens=()):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(sorted({*re.findall(r"<\|/?\w+\|>", source), *tokens}))
    return tokenizer.to_str()


def codec_of(source, *, tokens=(), tool_template=None, **options):
    files = ModelFiles(
        tokenizer=tokenizer_for(source + (tool_template or ""), tokens),
        template=source,
        tool_template=tool_template,
        named_tokens={"eos_token": "<|over|>"},
        eos_ids=[],
        vocab_size=None,
        context_length=None,
        response_template=None,
    )
    return Codec(files, **options)


@cache
def kind(name):
    return codec_of(KINDS[name])


def save_model(folder, source, **settings):
    settings = {"eos_token": "<|over|>", "chat_template": source} | settings
    (folder / "tokenizer.json").write_text(tokenizer_for(source))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
