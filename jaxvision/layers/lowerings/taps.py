"""What a sliding window of any shape reads, as slices of the image."""

from typing import NamedTuple

import numpy as np
from jax import lax
from jaxtyping import Array, Shaped

Pair = tuple[int, int]  # rows, columns
Sides = int | Pair  # one number stands for both


def pair(sides: Sides) -> Pair:
    rows, columns = sides if isinstance(sides, tuple) else (sides, sides)
    return rows, columns


class Taps(NamedTuple):
    """The places of a window."""

    size: Pair
    stride: Pair
    dilation: Pair = (1, 1)

    @property
    def span(self) -> Pair:
        return (self.size[0] - 1) * self.dilation[0] + 1, (self.size[1] - 1) * self.dilation[1] + 1

    def of(self, x: Shaped[Array, "batch h w c"]) -> list[Shaped[Array, "batch h2 w2 c"]]:
        """What all windows hold at their first place, at their second, and so on, row by row."""
        rows, columns = (length - span + 1 for length, span in zip(x.shape[1:3], self.span, strict=True))
        starts = ((i * self.dilation[0], j * self.dilation[1]) for i, j in np.ndindex(self.size))
        return [
            lax.slice(x, (0, i, j, 0), (x.shape[0], i + rows, j + columns, x.shape[-1]), (1, *self.stride, 1))
            for i, j in starts
        ]
