"""Images and the other extras, in a terminal and in a saved page's file."""

import random
import re
import sys

import pytest

from client_sdk.terminal import Terminal
from client_sdk.viewer import save_html
from tests.viewer.batches import CONTROLS, batch_with, long_row, row_with_images, screenshot, with_every_extra

RED, BLUE = screenshot("red"), screenshot("blue", (30, 7))


def test_an_image_is_one_line_in_its_place(show):
    output = show(batch_with(row_with_images(RED, BLUE)), "--episode", "0", "--full")
    assert re.findall(r"(?m)^image .*", output) == [
        f"image   │ image/png, {len(RED)} bytes, 640x360 pixels, 300 tokens at 2:302",
        f"image   │ image/png, {len(BLUE)} bytes, 30x7 pixels, 300 tokens at 310:610",
    ]
    assert re.search(r"(?s)\ncontext.*\nimage.*\ntrained.*\nimage.*\ntrained", output)
    assert "image_pad" not in output


def test_a_rows_extras_are_named(show):
    batch = batch_with(with_every_extra(row_with_images(RED)), long_row(1, 2, 2))
    assert re.findall(r"(?m)^(?:has|note) +│ (.*)", show(batch, "--episode", "0")) == [
        "The model sampled an image's placeholder, so exports leave this row out.",
        "1 image, routed experts (8 a token in 48 layers), sampling masks, teacher logprobs (mean -1.250)",
    ]
    assert not re.search(r"(?m)^(has|note) ", show(batch, "--episode", "1"))


@pytest.fixture
def in_colour(monkeypatch, capsys):
    for name, value in {
        "FORCE_COLOR": "1",
        "COLORTERM": "truecolor",
        "TERM": "xterm",
        "COLUMNS": "80",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("NO_COLOR", raising=False)

    def in_colour(row):
        Terminal().episode(batch_with(row), 0)
        return capsys.readouterr().out

    return in_colour


def test_a_terminal_with_colours_gets_the_picture(in_colour):
    output = in_colour(row_with_images(RED, BLUE))
    assert [line.count("▀") for line in output.splitlines() if "▀" in line] == [64] * 18 + [30] * 4
    assert output.index("38;2;255;0;0") < output.index("38;2;0;0;255")


def test_a_file_that_is_no_picture_gets_only_its_line(in_colour):
    output = in_colour(row_with_images(CONTROLS.encode(), RED[:100], media_type=f"{CONTROLS}\ntrained"))
    plain = re.sub(r"\x1b\[(0|1|2|1;32|30;42|30;102)m", "", output)
    assert len(re.findall(r"(?m)^image .*↵trained, \d+ bytes, 300 tokens", plain)) == 2
    assert plain.replace("\n", "").isprintable() and "▀" not in plain


def test_the_plain_install_gets_only_the_line(in_colour, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert f"image/png, {len(RED)} bytes, 300 tokens at 2:302\n" in in_colour(row_with_images(RED))


def test_a_saved_page_holds_each_image_once_and_no_experts(tmp_path):
    file, page = random.Random(0).randbytes(300_000), tmp_path / "page.html"
    save_html(batch_with(), page)
    empty = page.stat().st_size
    save_html(batch_with(*(with_every_extra(row_with_images(file, file)) for _ in range(20))), page)
    assert 400_000 < page.stat().st_size - empty < 450_000
