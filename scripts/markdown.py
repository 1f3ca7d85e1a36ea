"""Markdown tables, a line at a time, so that each result is shown as it arrives."""

from collections.abc import Sequence


def line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def header(titles: Sequence[str]) -> str:
    return f"{line(titles)}\n{line(['---'] * len(titles))}"
