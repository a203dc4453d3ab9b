"""Draws a run's rewards and logprob gaps as SVG."""

import math
from collections.abc import Callable
from typing import Any

LEFT, RIGHT = 60, 690
BLUE, ORANGE, GREY = "#1f6feb", "#c2570c", "#d0d7de"
HEAD = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 440" style="font:13px sans-serif">'


def draw(report: dict[str, Any], gap_title: str, gap_powers: tuple[int, ...]) -> str:
    """`gap_powers` are the powers of ten that the lower panel marks, from its top."""
    steps = report["steps"]
    last = len(steps)

    def x(step: float) -> float:
        return LEFT + (RIGHT - LEFT) * step / last

    def reward_y(reward: float) -> float:
        return 240 - 200 * reward

    def gap_y(gap: float) -> float:
        top, bottom = gap_powers[0], gap_powers[-1]
        return 300 + 90 * (top - math.log10(max(gap, 10**bottom))) / (top - bottom)

    parts = [
        _text(LEFT, 24, "Mean reward of each step's episodes, sampled", fill=BLUE),
        _text(RIGHT, 24, "On held-out tasks, greedy", "end", ORANGE),
        *_grid({f"{value:g}": value for value in (0, 0.25, 0.5, 0.75, 1)}, reward_y),
        _line([(x(step["step"]), reward_y(step["reward"])) for step in steps], BLUE),
        _mark(x(0), reward_y(report["before"]["reward"]), report["before"]["reward"], "start"),
        _mark(x(last), reward_y(report["after"]["reward"]), report["after"]["reward"], "end"),
        _text(LEFT, 284, gap_title, fill=BLUE),
        *_grid({f"1e{power}": 10**power for power in gap_powers}, gap_y),
        _line([(x(step["step"]), gap_y(step["gap"])) for step in steps], BLUE),
        *(_text(x(step), 410, str(step), "middle") for step in range(0, last + 1, math.ceil(last / 10))),
        _text(x(last / 2), 430, "step", "middle"),
    ]
    return "\n".join([HEAD, '<rect width="720" height="440" fill="white"/>', *parts, "</svg>\n"])


def _grid(ticks: dict[str, float], y: Callable[[float], float]) -> list[str]:
    return [
        _line([(LEFT, y(value)), (RIGHT, y(value))], GREY, 1) + _text(LEFT - 10, y(value) + 4, label, "end")
        for label, value in ticks.items()
    ]


def _line(points: list[tuple[float, float]], color: str, width: int = 2) -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{color}" stroke-width="{width}"/>'


def _mark(x: float, y: float, value: float, anchor: str) -> str:
    dot = f'<circle cx="{x:.1f}" cy="{y:.1f}" r="5" fill="{ORANGE}"/>'
    return dot + _text(x, y - 10, f"{value:.3f}", anchor, ORANGE)


def _text(x: float, y: float, text: str, anchor: str = "start", fill: str = "#24292f") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{fill}">{text}</text>'
