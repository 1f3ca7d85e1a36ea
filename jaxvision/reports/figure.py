"""What every plot shares. pyplot is never used, so no back end is chosen and no window opens."""

import io
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from jaxvision.errors import InputError
from jaxvision.files import PathLike, atomic, expanded, refuse_existing
from jaxvision.reports.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


Target = PathLike | BinaryIO  # a stream gets a PNG


@dataclass(frozen=True)
class Plot:
    """A picture that is drawn when a notebook shows it, or when it is saved."""

    draw: Callable[[Target], None] = field(repr=False)

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Writes a .png, .svg or .pdf file."""
        if not overwrite:
            refuse_existing(expanded(path))
        self.draw(expanded(path))

    def _repr_png_(self) -> bytes:
        self.draw(stream := io.BytesIO())
        return stream.getvalue()


@contextmanager
def figure(path: Target, width: float, height: float) -> Iterator["Figure"]:
    """Yields a figure of this size in inches, and saves it at `path`. Dollar signs in its text stay dollar signs."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        drawing = Figure((width, height), dpi=120, layout="constrained")
        if not isinstance(path, str | os.PathLike):
            yield drawing
            drawing.savefig(path, format="png", dpi=90)
            return
        if Path(path).suffix[1:].lower() not in drawing.canvas.get_supported_filetypes():
            raise InputError(f"{path} does not name a kind of picture. End it in .png, .svg or .pdf.")
        yield drawing
        with atomic(Path(path)) as draft:
            drawing.savefig(draft)


def caption(text: str, length: int = 24) -> str:
    """A user's text, printable and no longer than `length`."""
    text = printable(text)
    return text if len(text) <= length else text[: length - 1] + "…"
