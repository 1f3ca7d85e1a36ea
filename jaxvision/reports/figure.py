"""What every plot shares. pyplot is never used, so no back end is chosen and no window opens."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from jaxvision.errors import InputError
from jaxvision.files import PathLike, atomic
from jaxvision.reports.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@contextmanager
def figure(path: PathLike, width: float, height: float) -> Iterator["Figure"]:
    """Yields a figure of this size in inches, and saves it at `path`. Dollar signs in its text stay dollar signs."""
    import matplotlib
    from matplotlib.figure import Figure

    path = Path(path)
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        drawing = Figure((width, height), dpi=120, layout="constrained")
        if path.suffix[1:].lower() not in drawing.canvas.get_supported_filetypes():
            raise InputError(f"{path} does not name a kind of picture. End it in .png, .svg or .pdf.")
        yield drawing
        with atomic(path) as draft:
            drawing.savefig(draft)


def caption(text: str, length: int = 24) -> str:
    """A user's text, printable and no longer than `length`."""
    text = printable(text)
    return text if len(text) <= length else text[: length - 1] + "…"
