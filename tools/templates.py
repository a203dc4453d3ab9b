"""Measures a folder of chat templates against `transformers`: `python -m tools.templates FOLDER`.

Each template is put over SmolLM2's vocabulary, with the marker tokens that it writes. A `SOURCES.tsv` in the
folder may give a `file`'s `bos`, `stop tokens`, `other tokens` and `template kwargs`. Without a line there,
the stop token is the first marker after a reply's text.

The expected prompts and replies are those that `transformers` renders, and the expected calls are constants.
"""

import csv
import json
import re
import time
from collections import Counter
from contextlib import suppress
from functools import cache
from itertools import product, takewhile
from pathlib import Path

import click
from msgspec.structs import replace
from tokenizers import AddedToken, Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from gateway_service.check.model import check_model
from gateway_service.codec import Codec
from gateway_service.codec.files import ModelFiles
from gateway_service.codec.replies.patterns import shared_units
from gateway_service.codec.template.probes import calling
from gateway_service.core.conversation import Conversation, Message, ToolCall, Tools
from gateway_service.errors import InvalidRequest, StartupError
from tools.support.models import PLAIN, SPECIAL, model_folder

MARKER = re.compile(rf"{SPECIAL.pattern}|<\|[\w:/-]+\|>|<SPECIAL_\d+>|</?s>|<\w+:[be]os>")
TYPES = {"path": "string", "body": "string", "lines": "integer", "append": "boolean"}
PROPERTIES = {key: {"type": kind, "description": f"Its {key}."} for key, kind in TYPES.items()}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["path"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Uses a file.", "parameters": PARAMETERS}}
    for name in ("save_file", "load_file")
]
AWKWARD = ' def f(a, b):\n\treturn "it\'s" + \'\\n\' < {"é": [世界]} & (x, y)\n'
CALLS = [
    ("save_file", {"path": "007", "body": AWKWARD, "lines": 2, "append": False}),
    ("load_file", {"path": "my notes/zebra"}),
]
QUESTION = "Please copy the file."
ASKED = [{"role": "user", "content": QUESTION}]


class Wrong(Exception):
    pass


class Refused(Exception):
    """By `transformers`, so there is nothing to compare with."""


class Model:
    def __init__(self, path, given):
        self.source = path.read_text()
        self.kwargs = json.loads(given.get("template kwargs") or "{}")
        self.named = {"bos_token": given.get("bos") or "<s>", "eos_token": "</s>"}
        stops = (given.get("stop tokens") or self._stop_token()).split()
        self.named["eos_token"] = stops[0]
        plain = set(PLAIN.findall(self.source)) - set(stops)
        special = {*self.named.values(), *stops, *(given.get("other tokens") or "").split()}
        self.tokenizer = Tokenizer.from_str(_vocabulary())
        self.tokenizer.add_special_tokens(sorted(special | set(MARKER.findall(self.source)) - plain))
        self.tokenizer.add_tokens([AddedToken(token, normalized=False) for token in sorted(plain)])
        self.files = ModelFiles(
            tokenizer=self.tokenizer.to_str(),
            template=self.source,
            tool_template=None,
            named_tokens=self.named,
            eos_ids=list(map(self.tokenizer.token_to_id, stops)),
            vocab_size=None,
            context_length=None,
            response_template=None,
        )

    def render(self, messages, tools=TOOLS):
        try:
            (text,), _ = render_jinja_template(
                [messages], tools, None, self.source, add_generation_prompt=True, **self.named | self.kwargs
            )
        except Exception as error:
            raise Refused(error) from None
        return text

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def episode(self, calls, content=""):
        """The render of calls and their results, in the first spelling that shows them. None if none does."""
        own_ids = [f"functions.{name}:{index}" for index, (name, _) in enumerate(calls)]
        refusals = []
        for ids, spell in product([own_ids, ["a1b2c3d4e", "f5g6h7i8j"]], [dict, _json]):
            made = [
                {"id": id, "type": "function", "function": {"name": name, "arguments": spell(arguments)}}
                for id, (name, arguments) in zip(ids, calls, strict=False)
            ]
            results = [
                {"role": "tool", "tool_call_id": one["id"], "content": f"Done {index}."}
                for index, one in enumerate(made)
            ]
            reply = {"role": "assistant", "content": content} | ({} if content else {"tool_calls": made})
            try:
                text = self.render([*ASKED, reply, *results])
            except Refused as refusal:
                refusals.append(refusal)
                continue
            if re.search(".*".join(arguments["path"] for _, arguments in calls), text, re.DOTALL):
                return text
        if len(refusals) == 4:
            raise refusals[0]
        return None

    def _stop_token(self):
        with suppress(Refused):
            text = self.render([*ASKED, {"role": "assistant", "content": "zebra"}, *ASKED], None)
            if marker := MARKER.search(text.partition("zebra")[2]):
                return marker[0]
        return "</s>"


@cache
def _vocabulary():
    return (model_folder("smollm2") / "tokenizer.json").read_text()


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def compare(model, codec):
    """Raises where the codec differs from `transformers`, and otherwise gives a remark."""
    asked = Conversation(
        messages=[Message("user", QUESTION)],
        tools=Tools(TOOLS),
        template_kwargs=model.kwargs,
        date=time.time(),
    )
    first, prompt = codec.start(asked), model.render(ASKED)
    if "load_file" in prompt and first.ids != model.encode(prompt):
        raise Wrong("the first prompt differs")
    writes_calls = model.episode(CALLS[1:]) is not None
    remarks = set() if writes_calls else {"the template writes no calls, so they are in the gateway's words"}
    for calls in CALLS[1:], CALLS:
        made = [ToolCall(f"call_{n}", name, _json(arguments)) for n, (name, arguments) in enumerate(calls)]
        try:
            whole = model.episode(calls, "" if writes_calls else codec.renderer.syntax.write(made))
        except Refused:
            whole = None
        if whole is None and (len(calls) == 1 or _renders(codec, _answered(asked, calling(*made)))):
            raise Refused("it does not show each call")
        if whole is None:
            return "one call at a time"
        sampled = _sampled(model, codec.stop_ids, prompt, whole)
        for pieces in [sampled], [[token] for token in sampled]:
            reply = _read(codec.parser(asked, first), pieces)
            if (
                reply.text.strip()
                or [(one.name, one.parsed_arguments()) for one in reply.tool_calls] != calls
            ):
                raise Wrong(f"{model.decode(sampled)!r} is read as {reply}")
        answered = _answered(asked, reply)
        fresh = codec.start(answered).ids
        _same(model, "a fresh render", fresh, whole, "" if "load_file" in prompt else QUESTION)
        context = codec.extend(answered, 2, reply_prefix=first.reply_prefix, sampled=sampled, reply=reply)
        if context is None:
            remarks.add("forks")
        else:
            row = sampled[: -1 if context.drops_last_id else None] + context.ids
            _same(model, "the row", row, whole, "zebra")
    return ", ".join(sorted(remarks))


def _renders(codec, conversation):
    with suppress(InvalidRequest):
        return bool(codec.start(conversation))
    return False


def _answered(asked, reply):
    results = [Message("tool", f"Done {n}.", tool_call_id=one.id) for n, one in enumerate(reply.tool_calls)]
    return replace(asked, messages=[*asked.messages, reply, *results])


def _same(model, what, ids, text, word):
    """Compares ids and text: all of them, or those after the word."""
    got, expected = (one.rpartition(word)[2] if word else one for one in (model.decode(ids), text))
    # The first token may reach back into the word.
    tail = model.encode(expected)[1 if word else 0 :]
    if got != expected or ids[len(ids) - len(tail) :] != tail:
        at = max(0, len(shared_units(got, expected)) - 20)
        raise Wrong(f"{what} has {got[at : at + 120]!r}, not {expected[at : at + 120]!r}")


def _sampled(model, stop_ids, prompt, whole):
    """What the render has beyond the prompt, up to where an engine would stop."""
    before, after = (model.encode(text.rpartition(QUESTION)[2]) for text in (prompt, whole))
    # Some templates indent a reply's header otherwise than the prompt's.
    seen = [token for token in before if model.decode([token]).strip()]
    visible = [at for at, token in enumerate(after) if model.decode([token]).strip()]
    shared = list(takewhile(lambda pair: after[pair[0]] == pair[1], zip(visible, seen, strict=False)))
    ids = after[shared[-1][0] + 1 if shared else 0 :]
    return ids[: next((at + 1 for at, token in enumerate(ids) if token in stop_ids), None)]


def _read(parser, pieces):
    for piece in pieces:
        parser.feed(piece)
    return parser.finish(cut=False)[1]


def measure(model):
    """The verdict, the reply format and a remark."""
    try:
        codec = Codec(model.files)
    except StartupError as error:
        return "fails loudly", "", str(error)
    if failed := [found for found in check_model(codec, model.kwargs) if found.verdict == "FAIL"]:
        return "fails loudly", codec.reply_format, f"{failed[0].name}: {failed[0].detail}"
    try:
        if "load_file" not in model.render(ASKED) and model.episode(CALLS[1:]) is None:
            return "has no tools", codec.reply_format, ""
        return "right", codec.reply_format, compare(model, codec)
    except Refused as refusal:
        return "no reference", codec.reply_format, f"`check` passes, but transformers refuses it: {refusal}"
    except InvalidRequest as error:
        return "fails loudly", codec.reply_format, str(error)
    except Wrong as wrong:
        return "silently wrong", codec.reply_format, str(wrong)


def models(folder):
    table = folder / "SOURCES.tsv"
    lines = table.read_text().splitlines() if table.exists() else []
    given = {row["file"]: row for row in csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)}
    return {path: given.get(path.name, {}) for path in sorted(folder.glob("*.jinja"))}


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--only", default="", metavar="REGEX", help="Only the files whose names match.")
def main(folder, only):
    verdicts = Counter()
    for path, given in models(folder).items():
        if re.search(only, path.name):
            verdict, reply_format, remark = measure(Model(path, given))
            verdicts[verdict] += 1
            click.echo(f"{verdict:<15} {path.stem}  {reply_format}  {remark}".rstrip())
    if not verdicts:
        raise click.UsageError(f"{folder} has no such .jinja file.")
    click.echo("; ".join(f"{verdict}: {count}" for verdict, count in verdicts.most_common()))
    if verdicts["silently wrong"]:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
