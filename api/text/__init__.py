"""Text for people, shared by the server, the command line and the adapters.

Here are safe escaping, messages on stderr, and aligned columns.
"""

import sys
from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """Return the text with every control, format and line-breaking character escaped."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(message: str) -> None:
    """Print one escaped line on stderr."""
    if sys.stderr:
        print(f"skerry: {printable(message)}", file=sys.stderr, flush=True)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def columns(rows: Iterable[Sequence[object]]) -> list[str]:
    """Return an escaped, aligned line for each row. A column of empty cells takes no room."""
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


def print_table(rows: Iterable[Sequence[object]]) -> None:
    print("\n".join(columns(rows)), flush=True)


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
