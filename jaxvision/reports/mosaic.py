"""Many small maps in rows and columns: a stage's channels, an image's patches, the heads of an attention."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jaxvision.reports.figure import Target, caption, figure

GAP = 0.08  # of a map's side


def save_mosaic(
    path: Target,
    maps: Float[np.ndarray, "rows columns height width *rgb"],
    title: str,
    *,
    rows: Sequence[str] = (),
    columns: Sequence[str] = (),
    scale: tuple[float, float] | None = None,
) -> None:
    """Colour maps hold values from 0 to 1. The others get a colour bar over `scale`, and NaN leaves a place empty."""
    count, (height, width) = maps.shape[:2], maps.shape[2:4]
    gap, zoom = max(1, round(GAP * max(width, 12))), max(1, 12 // width)
    maps = maps.astype(float).repeat(zoom, 2).repeat(zoom, 3)
    edges = [(0, 0), (0, 0), (0, gap), (0, gap)] + [(0, 0)] * (maps.ndim - 4)
    sheet = np.pad(maps, edges, constant_values=1 if maps.ndim == 5 else np.nan).swapaxes(1, 2)
    sheet = sheet.reshape(count[0] * sheet.shape[1], -1, *maps.shape[4:])[:-gap, :-gap]
    inches = min(1.1, 7 / max(count))
    with figure(path, max(4, inches * count[1] + 1.6), max(2.2, inches * count[0] + 0.9)) as drawing:
        axes = drawing.subplots()
        low, high = scale or (0, 1)
        picture = axes.imshow(sheet, cmap="viridis", vmin=low, vmax=high, interpolation="nearest")
        for place, names, side in (axes.set_yticks, rows, height * zoom), (axes.set_xticks, columns, width * zoom):
            place([n * (side + gap) + side / 2 for n in range(len(names))], list(map(caption, names)), size=8)
        axes.tick_params(length=0, labeltop=True, labelbottom=False)
        axes.spines[:].set_visible(False)
        drawing.suptitle(caption(title, 90), size=10, wrap=True)
        if scale:
            drawing.colorbar(picture, shrink=0.7)
