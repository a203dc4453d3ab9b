"""Where a template shows no ids, the model can pair a result with its call only by its place."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from itertools import pairwise

from gateway_service.codec.template import probes
from gateway_service.core.conversation import Message, ToolCall


def pairs_by_id(render: Callable[..., str]) -> bool:
    """Whether a template tells which of two calls to one tool a result is for."""
    calls = probes.WRITE, probes.call(probes.WRITE.name, {"text": "eggs"}, 2)

    def answering(first: ToolCall, second: ToolCall) -> str:
        results = probes.result(first, "One."), probes.result(second, "Two.")
        return render(probes.QUESTION, probes.calling(*calls), *results)

    return answering(*calls) != answering(*reversed(calls))


def in_call_order(
    messages: Sequence[Message], is_paired: Callable[[Sequence[ToolCall]], bool]
) -> list[Message]:
    """The results that follow a reply change places with one another. All else stays where it is."""
    ordered = list(messages)
    replies = [index for index, message in enumerate(messages) if message.role == "assistant"]
    for start, end in pairwise([*replies, len(messages)]):
        if (calls := messages[start].tool_calls) and not is_paired(calls):
            places = [index for index in range(start, end) if messages[index].role == "tool"]
            for place, result in zip(places, _sorted([messages[at] for at in places], calls), strict=True):
                ordered[place] = result
    return ordered


def _sorted(results: Sequence[Message], calls: Sequence[ToolCall]) -> list[Message]:
    """A result that answers no call stands in for a missing one, or else comes last."""
    unanswered: dict[str, deque[int]] = defaultdict(deque)
    for index, call in enumerate(calls):
        unanswered[call.id].append(index)
    answers: dict[int, Message] = {}
    strays: deque[Message] = deque()
    for result in results:
        if waiting := unanswered.get(result.tool_call_id):
            answers[waiting.popleft()] = result
        else:
            strays.append(result)
    for index in range(len(calls)):
        if strays and index not in answers:
            answers[index] = strays.popleft()
    return [*(answers[index] for index in sorted(answers)), *strays]
