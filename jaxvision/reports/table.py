"""Plain-text tables, which keep their shape in a pipe, a log and a narrow terminal."""

from collections.abc import Sequence

from jaxvision.reports.text import printable


def table(rows: Sequence[Sequence[str]], left: int) -> str:
    """Aligns the first `left` columns to the left, and the rest to the right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    line = "  ".join(f"{{:{'<' if index < left else '>'}{width}}}" for index, width in enumerate(widths))
    return "\n".join(line.format(*row).rstrip() for row in rows)


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
