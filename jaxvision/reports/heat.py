"""An image beside its heat map."""

import numpy as np
from jaxtyping import Float

from jaxvision.reports.figure import Target, caption, figure


def save_heat_map(
    path: Target, image: Float[np.ndarray, "h w c"], heat: Float[np.ndarray, "rows columns"], titles: tuple[str, str]
) -> None:
    """Both have values from 0 to 1. The heat map is stretched over the image."""
    image = image if image.shape[-1] == 3 else image.mean(-1, keepdims=True).repeat(3, -1)
    with figure(path, 8.6, 4.3) as drawing:
        panels = drawing.subplots(1, 2)
        for axes, title in zip(panels, titles, strict=True):
            axes.imshow(image.clip(0, 1), extent=(0, 1, 0, 1))
            axes.set_title(caption(title, 44), fontsize=10)
            axes.set_axis_off()
        style = {"cmap": "inferno", "vmin": 0, "vmax": 1, "alpha": 0.6, "interpolation": "bicubic"}
        drawing.colorbar(panels[1].imshow(heat, extent=(0, 1, 0, 1), **style), shrink=0.8)
