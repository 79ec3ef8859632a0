"""Plain-text tables for reports."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")
MAX_ROWS = 30


def table(header: Sequence[str], rows: Sequence[Sequence[str]], *, figures: int) -> str:
    """The first `figures` columns are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    aligns = ">" * figures + "<" * (len(header) - figures)

    def line(row: Sequence[str]) -> str:
        cells = zip(row, aligns, widths, strict=True)
        return "  ".join(f"{cell:{align}{width}}" for cell, align, width in cells).rstrip()

    return "\n".join(map(line, [header, *rows]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def in_units(nbytes: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >> shift:
            return f"{nbytes / (1 << shift):.1f} {unit}"
    return f"{nbytes} B"


def split_at(rows: list[T], limit: int | None) -> tuple[list[T], list[T]]:
    """The rows that are shown, and the rest."""
    if limit is not None and limit < 0:
        raise ValueError(f"limit is a number of rows, or None for all, but got {limit}.")
    return rows[:limit], [] if limit is None else rows[limit:]
