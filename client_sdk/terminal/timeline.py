"""An episode's time as a chart and a few lines."""

from collections.abc import Iterable, Iterator, Sequence
from math import ceil

from rich.text import Text

from client_sdk.episode import Episode
from client_sdk.formats.numbers import fixed
from client_sdk.formats.values import counted, printable
from client_sdk.terminal.screen import GUTTER_WIDTH, Screen, gutter, one_line
from client_sdk.terminal.timing import Bar, Timing

FEW_TURNS = 3
DRAWN_LANES = 8
NAMED_TOOLS = 5
LABEL_WIDTH = 20
UNANSWERED = "any request that never got its reply"
# A wait after no tool call, a wait after one, and then the model in ever more of a column's time.
MARKS, ASCII_MARKS = "·░▁▂▃▄▅▆▇█", ".~_=#"


def print_timeline(screen: Screen, episode: Episode) -> None:
    timing = Timing(episode)
    can_be_drawn = timing.span > 0 and len(timing.bars) > 1
    if can_be_drawn and (screen.full or not _is_plain(timing)):
        screen.tell("time", _totals(timing))
        _print_chart(screen, timing)
        for line in _findings(timing, full=screen.full):
            screen.tell("time", line)
    elif can_be_drawn and timing.has_totals and timing.is_whole:
        screen.tell("time", f"{_totals(timing)}, of which {_seconds(timing.gaps)} between turns")
    elif timing.bars or timing.has_totals:
        screen.tell("time", _totals(timing))
    for caveat in _caveats(timing):
        screen.tell("time", caveat, "bold" if timing.bars else "dim")


def _is_plain(timing: Timing) -> bool:
    """Whether a chart would add little to the totals."""
    bars = timing.bars
    return len(bars) <= FEW_TURNS and not any(bar.tools for bar in bars) and len(timing.lanes()) == 1


def _seconds(value: float) -> str:
    return f"{fixed(value, 3)} s"


def _totals(timing: Timing) -> str:
    total = timing.model + timing.other
    share = f" ({fixed(100 * timing.model / total, 0)}%)" if total else ""
    other = "other" if timing.has_totals else "between turns"
    return f"model {_seconds(timing.model)}{share}, {other} {_seconds(timing.other)}"


def _findings(timing: Timing, *, full: bool) -> Iterator[str]:
    slowest = max(timing.bars, key=lambda bar: bar.seconds)
    yield f"slowest turn: {_seconds(slowest.seconds)}, {_name(slowest)}"
    if not timing.is_whole:
        return
    if (longest := max(timing.bars, key=lambda bar: bar.wait)).wait:
        called = f", which called {longest.tools}" if longest.tools else ""
        yield f"longest wait: {_seconds(longest.wait)}, after {_name(longest)}{called}"
    between, outside = "tools and the agent's own work", "set-up, grading"
    if timing.may_lack_replies:
        between = outside = f"including {UNANSWERED}"
    yield f"between turns ({between}): {_seconds(timing.gaps)}"
    calls = sorted(filter(None, timing.between), key=lambda tools: -timing.between[tools])
    named = calls if full else calls[:NAMED_TOOLS]
    for tools in named:
        yield f"  {_seconds(timing.between[tools])} after calls of {tools}"
    if rest := calls[len(named) :]:
        yield f"  {_seconds(sum(timing.between[tools] for tools in rest))} after calls of other tools"
    if calls and "" in timing.between:
        yield f"  {_seconds(timing.between[''])} after replies with no tool call"
    if timing.has_totals:
        seconds = _seconds(max(0.0, timing.other - timing.gaps))
        yield f"before the first turn and after the last ({outside}): {seconds}"


def _caveats(timing: Timing) -> Iterator[str]:
    if timing.may_lack_replies and (timing.bars or timing.has_totals):
        yield f"Only recorded turns count as model time. The rest includes {UNANSWERED}."
    if timing.untimed:
        yield f"Not drawn: {counted(timing.untimed, 'turn')} with no recorded time."
    if timing.undrawn:
        yield f"Not drawn: {_seconds(timing.undrawn)} of model time, in turns whose rows were not kept."
    if timing.skewed:
        yield "The clocks that timed these turns disagree, so the gaps and overlaps are not exact."


def _name(bar: Bar) -> str:
    return f"turn {bar.number} of row {bar.row}"


def _print_chart(screen: Screen, timing: Timing) -> None:
    lanes = [(_label(lane), lane) for lane in timing.lanes()]
    if not screen.full and len(lanes) > DRAWN_LANES:
        rest = lanes[DRAWN_LANES - 1 :]
        lanes[DRAWN_LANES - 1 :] = [(f"{len(rest)} more lanes", [bar for _, lane in rest for bar in lane])]
    labels = [Text(printable(one_line(label))) for label, _ in lanes]
    indent = min(LABEL_WIDTH, max(label.cell_len for label in labels))
    columns = max(screen.console.width - GUTTER_WIDTH - indent - 1, 20)
    marks = ASCII_MARKS if screen.console.options.ascii_only else MARKS
    for label, (_, lane) in zip(labels, lanes, strict=True):
        label.truncate(indent, overflow="crop", pad=True)
        chart = _lane(lane, timing.span / columns, columns, marks)
        screen.console.print(Text.assemble(gutter("time"), label, " ", chart), soft_wrap=True)
    screen.tell("time", f"{'':{indent}} 0{_seconds(timing.span):>{columns - 1}}", "dim")
    legend = f"{marks[-1]} model ({marks[2]} briefly)  {marks[1]} after a tool call  {marks[0]} after no call"
    screen.tell("time", legend, "dim")


def _label(lane: Sequence[Bar]) -> str:
    rows, agent = {bar.row for bar in lane}, lane[0].agent
    name = f"row {min(rows)}" + (f" +{len(rows) - 1}" if len(rows) > 1 else "")
    return name if agent is None else f"{name} ({agent})"


def _lane(bars: Sequence[Bar], step: float, columns: int, marks: str) -> Text:
    model = _shares(((bar.start, bar.end) for bar in bars), step, columns)
    tools = _shares(((bar.end, bar.end + bar.wait) for bar in bars if bar.tools), step, columns)
    idle = _shares(((bar.end, bar.end + bar.wait) for bar in bars if not bar.tools), step, columns)
    # Even a turn of no length is to be seen.
    begun = {min(int(bar.start / step), columns - 1) for bar in bars}
    heights, chart = marks[2:], Text()
    for column in range(columns):
        if model[column] or column in begun:
            chart.append(heights[max(round(model[column] * len(heights)) - 1, 0)], "blue")
        elif tools[column] > idle[column]:
            chart.append(marks[1], "yellow")
        else:
            chart.append(marks[0] if idle[column] else " ", "dim")
    chart.rstrip()
    return chart


def _shares(spans: Iterable[tuple[float, float]], step: float, columns: int) -> list[float]:
    """How much of each column at least one of the spans covers."""
    shares, reached = [0.0] * columns, 0.0
    for begins, ends in sorted(spans):
        start, end = max(begins / step, reached), ends / step
        for column in range(int(start), min(ceil(end), columns)):
            shares[column] += max(0.0, min(end, column + 1) - max(start, column))
        reached = max(reached, end)
    return [round(share, 6) for share in shares]
