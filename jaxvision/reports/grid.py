"""A sheet of images with titles."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import UInt8

from jaxvision.reports.figure import Target, caption, figure

_RED = "#c62828"
_COLUMNS = 8


def save_grid(
    path: Target,
    images: UInt8[np.ndarray, "n height width channels"],
    titles: Sequence[str],
    wrong: Sequence[bool] | np.ndarray | None = None,
    title: str | None = None,
) -> None:
    """Draws each image under its title, which may have two lines. Those marked `wrong` get a thick red frame."""
    columns = max(1, min(_COLUMNS, len(images)))
    rows = max(1, math.ceil(len(images) / columns))
    with figure(path, max(3, 1.4 * columns), 1.65 * rows + 0.3) as drawing:
        # One set of axes holds the whole sheet: laying out one for each image would take seconds.
        axes = drawing.add_axes((0.01, 0.01, 0.98, 1.65 * rows / (1.65 * rows + 0.3) - 0.01))
        for number, (image, text) in enumerate(zip(images, titles, strict=True)):
            x, y = 1.1 * (number % columns), 1.32 * (number // columns)
            mistake = wrong is not None and wrong[number]
            pixels = np.broadcast_to(image, (*image.shape[:2], 3))
            axes.imshow(pixels, extent=(x, x + 1, y + 1, y), interpolation="antialiased")
            lines = "\n".join(caption(line, 20) for line in text.split("\n")[:2])
            axes.text(x + 0.5, y - 0.03, lines, ha="center", va="bottom", size=8, color=_RED if mistake else "black")
            if mistake:
                axes.fill([x, x + 1, x + 1, x], [y, y, y + 1, y + 1], fill=False, edgecolor=_RED, linewidth=3)
        axes.set(xlim=(-0.05, 1.1 * columns - 0.05), ylim=(1.32 * rows - 0.28, -0.28))
        axes.set_axis_off()
        drawing.set_layout_engine("none")
        if title:
            drawing.suptitle(caption(title, 14 * max(2, columns)), y=1 - 0.08 / drawing.get_figheight())
