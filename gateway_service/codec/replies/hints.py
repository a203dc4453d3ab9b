"""How a model calls tools, where its template shows them but writes no calls."""

import re
from collections.abc import Iterator

from gateway_service.codec.replies.families import FAMILIES
from gateway_service.codec.replies.formats import Choice, Inline
from gateway_service.codec.replies.patterns import TAG, loose
from gateway_service.codec.template import probes
from gateway_service.codec.template.capabilities import Trial
from gateway_service.codec.template.syntax import SLOT, Syntax
from gateway_service.codec.tokens.tokenizer import Tokenizer

# It must be said of the reply: a prompt may also say that its tools are in a JSON list.
_JSON_LIST_AFTER_MARKER = re.compile(rf"({TAG.pattern}),? followed by an? JSON (?:list|array)", re.IGNORECASE)
_PLACEHOLDER = ".{0,120}?"


def hinted(trial: Trial, tokenizer: Tokenizer) -> Choice | None:
    """By the prompt's example of a call, by its words, or by tokens that only one known syntax has."""
    prompt = trial.render(probes.QUESTION) + trial.render(probes.SYSTEM, probes.QUESTION)
    for name, syntax in _known():
        if re.search(_example(syntax), prompt, re.DOTALL):
            return Choice(name, FAMILIES[name], "the example in its prompt")
    if told := _JSON_LIST_AFTER_MARKER.search(prompt):
        call = '{"name": "$name", "arguments": $arguments}'
        # Granite 3.1 is told a special token, and writes it as plain text without the bars.
        others = (f"{told[1].replace('|', '')}[",) if "|" in told[1] else ()
        syntax = Syntax(open=f"{told[1]}[", other_opens=others, call=call, separator=", ", close="]")
        return Choice("derived", Inline(syntax), "the words of its prompt")
    owners: dict[str, str] = {}
    for name, syntax in _known():
        opener = TAG.match(syntax.open + syntax.call)
        if opener and tokenizer.token_id(opener[0]) is not None:
            owners.setdefault(syntax.open + syntax.call + syntax.close, name)
    if len(owners) == 1:
        ((markers, name),) = owners.items()
        # A lone opener, such as Llama's, is inherited by models that write other calls after it, or none.
        tags = TAG.findall(markers)
        if len(tags) > 1 and None not in map(tokenizer.token_id, tags):
            return Choice(name, FAMILIES[name], "tokens of the vocabulary")
    return None


def _known() -> Iterator[tuple[str, Syntax]]:
    return ((name, family.syntax) for name, family in FAMILIES.items() if isinstance(family, Inline))


def _example(syntax: Syntax) -> str:
    """Matches a call that has anything in its slots."""
    call = syntax.call.replace('"$name"', "$name").replace("$arguments", syntax.argument or "$arguments")
    words = filter(None, map(loose, SLOT.split(syntax.open + call)[::2]))
    return _PLACEHOLDER.join(words)
