"""Draws the `swe` figures of a results file as SVG: python -m benchmarks.plot out/benchmark.json"""

import json
import math
import sys
from html import escape
from pathlib import Path

LEFT, RIGHT, TOP, BOTTOM = 56, 560, 36, 320
TICKS = [0.2, 0.5, 1, 2, 5, 10, 20, 50]
COLOURS = ["#0b62d6", "#666666", "#c2410c", "#7e22ce", "#0f766e", "#a16207"]


def x_of(turn, turns):
    return LEFT + (RIGHT - LEFT) * (turn - 1) / (turns - 1)


def y_of(cost):
    return BOTTOM - (BOTTOM - TOP) * math.log(cost / TICKS[0]) / math.log(TICKS[-1] / TICKS[0])


def text(x, y, words, anchor="start", colour="#222"):
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{escape(str(words))}</text>'


def draw(curves):
    turns = max(map(len, curves.values()))
    parts = [
        text(LEFT, 18, "CPU ms a turn (log scale)"),
        text((LEFT + RIGHT) / 2, BOTTOM + 38, "turn", "middle"),
    ]
    for tick in TICKS:
        parts.append(f'<path d="M{LEFT} {y_of(tick):.0f}H{RIGHT}" stroke="#e4e4e4"/>')
        parts.append(text(LEFT - 8, y_of(tick) + 4, tick, "end"))
    parts += [text(x_of(turn, turns), BOTTOM + 18, turn, "middle") for turn in (1, *range(10, turns + 1, 10))]
    label_y = 0
    for colour, (name, costs) in sorted(
        zip(COLOURS, curves.items(), strict=False), key=lambda c: -c[1][1][-1]
    ):
        points = " ".join(f"{x_of(turn, turns):.0f},{y_of(cost):.1f}" for turn, cost in enumerate(costs, 1))
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        label_y = max(label_y + 15, y_of(costs[-1]) + 4)
        parts.append(text(RIGHT + 8, label_y, name, colour=colour))
    frame = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 700 370" style="font: 13px sans-serif">'
    return "\n".join([frame, '<rect width="700" height="370" fill="#fff"/>', *parts, "</svg>"])


if __name__ == "__main__":
    results = json.loads(Path(sys.argv[1]).read_text())["swe"]
    print(
        draw(
            {
                name: figures["cpu_ms_by_turn"]
                for name, figures in results.items()
                if name not in ("two replicas", "floor")
            }
        )
    )
