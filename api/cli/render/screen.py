"""What the terminal can show, and lines that keep within its width."""

import locale
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from skerry.api.text import printable, width_of

# Select Graphic Rendition codes. The sixteen basic colours follow the user's theme.
BOLD, DIM, RED, GREEN, YELLOW = "1", "2", "1;31", "32", "1;33"
JOB_COLOURS = tuple(f"7;{colour}" for colour in (36, 32, 35, 34, 33, 96, 92, 95, 94, 93))

_NARROWEST = 40
_IN_A_PIPE = 100


class Span(NamedTuple):
    """Text in one style."""

    text: str
    style: str = ""


Word = str | Span | list[Span]  # It stays on one line, if any line can hold it.


class Screen(NamedTuple):
    """The width of the output, and whether it can show colour and Unicode."""

    width: int
    has_colour: bool = False
    has_unicode: bool = False

    @classmethod
    def of_stdout(cls) -> "Screen":
        env = os.environ
        has_colour = sys.stdout.isatty() and not env.get("NO_COLOR") and env.get("TERM") != "dumb"
        # Python turns the C locale into UTF-8, which says nothing about the terminal.
        is_plain = (env.get("LC_ALL") or env.get("LANG")) in ("C", "POSIX")
        encodings = {locale.getencoding().upper(), sys.stdout.encoding.upper()}
        width = max(shutil.get_terminal_size((_IN_A_PIPE, 0)).columns, _NARROWEST)
        return cls(width, has_colour, has_unicode=encodings == {"UTF-8"} and not is_plain)

    def flow(self, words: Iterable[Word], first: str = "", rest: str | None = None) -> list[str]:
        """Wrap the words, escaped, behind the equally wide margins `first` and `rest`."""
        rest = " " * len(first) if rest is None else rest
        room = max(self.width - len(first), 10)
        lines: list[list[Span]] = [[]]
        used = -1
        for word in (piece for each in words for piece in self._cut(each, room)):
            length = sum(width_of(span.text) for span in word)
            if used + 1 + length > room:
                lines.append([])
                used = -1
                word = [word[0]._replace(text=word[0].text.lstrip(" ")), *word[1:]]
            lines[-1] += [Span(" "), *word] if lines[-1] else word
            used += 1 + length
        return [
            (self.paint(Span(rest if number else first, DIM)) + self.paint(*line)).rstrip()
            for number, line in enumerate(lines)
        ]

    def paint(self, *spans: Span) -> str:
        """Join spans of text that is escaped already, in colour if the screen has it."""
        return "".join(
            f"\x1b[{style}m{text}\x1b[0m" if style and self.has_colour and text.strip() else text
            for text, style in spans
        )

    def _cut(self, word: Word, room: int) -> Iterator[list[Span]]:
        given = word if isinstance(word, list) else [Span(word) if isinstance(word, str) else word]
        spans = [Span(self._escaped(text), style) for text, style in given]
        if sum(width_of(span.text) for span in spans) <= room:
            yield spans
            return
        for text, style in spans:
            for piece in text.split():
                step = room if piece.isascii() else room // 2  # No character is wider than two.
                yield from ([Span(piece[i : i + step], style)] for i in range(0, len(piece), step))

    def _escaped(self, text: str) -> str:
        text = printable(text)
        return text if self.has_unicode else text.encode("ascii", "backslashreplace").decode()


def prose(text: str, style: str = "") -> list[Word]:
    return [Span(word, style) for word in text.split(" ")]


def run_of(cells: Iterable[Span]) -> list[Span]:
    """Join neighbouring cells of one style into one span."""
    runs = groupby(cells, lambda cell: cell.style)
    return [Span("".join(cell.text for cell in same), style) for style, same in runs]
