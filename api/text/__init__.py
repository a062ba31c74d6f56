"""Plain text for people: safe escaping, messages on stderr, and aligned columns."""

import sys
from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """The text with every control, format and line-breaking character spelt as an escape."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(message: str) -> None:
    """One line on stderr."""
    if sys.stderr:
        print(f"skerry: {printable(message)}", file=sys.stderr, flush=True)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def columns(rows: Iterable[Sequence[object]]) -> list[str]:
    """One escaped line for each row, aligned. A column of empty cells takes no room."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(width_of, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell + " " * (width - width_of(cell))
            for cell, width in zip(row, widths, strict=True)
            if width
        ).rstrip()
        for row in cells
    ]


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
