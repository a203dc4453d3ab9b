"""A row's tokens. Each line starts with its kind, so the mask shows without colour too."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby

from rich.cells import cell_len, chop_cells
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from client_sdk.blobs import RowImage
from client_sdk.formats.values import counted, printable
from client_sdk.records import Trajectory, Vocabulary
from client_sdk.terminal.screen import GUTTER_WIDTH, Screen, gutter, one_line
from client_sdk.terminal.spelling import Spelling
from client_sdk.thumbnails import thumbnail

CONTEXT_TOKENS_AT_EACH_END = 100
THUMBNAIL_PIXELS = (64, 36)
# Two shades, so that one can see where a token ends.
TRAINED_STYLES = ("black on green", "black on bright_green")

Part = tuple[str, int, int]
"""Some of a token's text, its width, and the token's place in its stretch."""


def print_tokens(screen: Screen, row: Trajectory, vocabulary: Vocabulary, replies: str, part: slice) -> None:
    """`replies` is the kind of the tokens that the model sampled. `part` counts from the prompt's start."""
    ids, end = (row.prompt_ids + row.response_ids)[part], 0
    spelling = Spelling(row, vocabulary)
    for kind, run in groupby(_kinds(row, replies)[part]):
        start, end = end, end + len(list(run))
        if isinstance(kind, RowImage):
            _print_image(screen, kind)
            continue
        pieces, kept = spelling.pieces(ids[start:end]), CONTEXT_TOKENS_AT_EACH_END
        if screen.full or kind in ("trained", "sampled") or len(pieces) <= 3 * kept:
            _print_stretch(screen, kind, pieces)
        else:
            _print_stretch(screen, kind, pieces[:kept])
            screen.tell(kind, f"... {len(pieces) - 2 * kept} more tokens ...", "dim")
            _print_stretch(screen, kind, pieces[-kept:])


def _kinds(row: Trajectory, replies: str) -> list[str | RowImage]:
    kinds: list[str | RowImage] = [replies if mask else "context" for mask in row.response_mask]
    if not any(row.response_mask):
        for turn in row.turns:
            kinds[turn.start : turn.end] = [replies] * len(kinds[turn.start : turn.end])
    kinds[:0] = ["context"] * len(row.prompt_ids)
    for image in row.images:
        kinds[image.start : image.end] = [image] * (image.end - image.start)
    return kinds


def _print_stretch(screen: Screen, kind: str, pieces: Sequence[str]) -> None:
    """As segments: laying out a `Text` with a style for each token takes many times as long."""
    shades, segments = [Style.parse(style) for style in TRAINED_STYLES], []
    for line in _wrapped(pieces, max(screen.console.width - GUTTER_WIDTH, 10)):
        if kind == "trained":
            segments.append(Segment("trained ┃ ", Style.parse("bold green")))
            segments += [Segment(text, shades[place % 2]) for text, _, place in line]
        else:
            segments.append(Segment(gutter(kind), Style.parse("dim")))
            segments.append(Segment("".join([text for text, _, _ in line])))
        segments.append(Segment.line())
    screen.console.print(Segments(segments), soft_wrap=True)


def _wrapped(pieces: Sequence[str], width: int) -> Iterator[list[Part]]:
    """A line ends at a newline, or else before the last word that began in it, or else between tokens."""
    line: list[Part] = []
    used = word_start = 0
    for place, piece in enumerate(filter(None, pieces)):
        for text, size, ends_line in _parts(piece, width):
            if text.startswith(" "):
                word_start = len(line)
            while line and used + size > width:
                cut, word_start = word_start or len(line), 0
                yield line[:cut]
                del line[:cut]
                used = sum(part[1] for part in line)
            line.append((text, size, place))
            used += size
            if ends_line:
                yield line
                line, used, word_start = [], 0, 0
    if line:
        yield line


@lru_cache(maxsize=2**16)
def _parts(piece: str, width: int) -> list[tuple[str, int, bool]]:
    """Each fits in a line, and comes with its width and whether a newline ends it."""
    parts = []
    for line in printable(piece).replace("\n", "↵\n").splitlines(keepends=True):
        chunks = chop_cells(line.removesuffix("\n"), width)
        for count, chunk in enumerate(chunks, 1):
            parts.append((chunk, cell_len(chunk), count == len(chunks) and line.endswith("\n")))
    return parts


def _print_image(screen: Screen, image: RowImage) -> None:
    margin, console = Text(gutter("image"), "dim"), screen.console
    width, height = THUMBNAIL_PIXELS
    small = thumbnail(image.data, max(min(width, console.width - GUTTER_WIDTH), 1), height)
    facts = [one_line(image.media_type), counted(len(image.data), "byte")]
    if small:
        facts.append("{}x{} pixels".format(*small.size))
    facts.append(f"{counted(image.end - image.start, 'token')} at {image.start}:{image.end}")
    console.print(Text.assemble(margin, printable(", ".join(facts))), soft_wrap=True)
    has_colours = console.color_system in ("256", "truecolor") and not console.no_color
    if small and has_colours and not console.options.ascii_only:
        for line in small.lines():
            console.print(Text.assemble(margin, line), soft_wrap=True)
