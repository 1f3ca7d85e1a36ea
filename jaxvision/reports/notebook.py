"""What a notebook shows of an object: a short table, in which users' text stays text."""

import html
from collections.abc import Iterable, Sequence

from jaxvision.reports.text import printable


def escaped(text: object) -> str:
    """Neither a browser nor MathJax acts on the result. MathJax needs both dollar signs in one piece of text."""
    plain = html.escape(printable(str(text)))
    return plain.replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def html_table(rows: Sequence[Sequence[object]], *, left: int = 1, notes: Iterable[str] = (), most: int = 12) -> str:
    """Lines of `notes` over a table, whose first row is its header and whose first `left` columns are text."""

    def line(cells: Sequence[object], tag: str) -> str:
        sides = ["left"] * left + ["right"] * len(cells)
        return "".join(
            f'<{tag} style="text-align:{s}">{escaped(x)}</{tag}>' for x, s in zip(cells, sides, strict=False)
        )

    body = "".join(f"<tr>{line(row, 'td')}</tr>" for row in rows[1 : most + 1])
    table = f"<table><thead><tr>{line(rows[0], 'th')}</tr></thead><tbody>{body}</tbody></table>" if body else ""
    rest = f"<p>and {len(rows) - 1 - most:,} more rows</p>" * (len(rows) > most + 1)
    return f'<div class="tex2jax_ignore mathjax_ignore"><p>{"<br>".join(map(escaped, notes))}</p>{table}{rest}</div>'
