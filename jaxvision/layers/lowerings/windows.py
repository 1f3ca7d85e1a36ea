"""Cutting images into overlapping windows, and adding windows back into images.

Both directions are gathers by tables known at trace time. XLA fuses and vectorises those, whereas its CPU back end
runs scatters, concatenations and the padded gradients of strided slices several times slower.
"""

import itertools
import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from jaxvision.backend import fence

Table = Int[np.ndarray, "..."]  # positions to read, where -1 is "nothing"
Pair = tuple[int, int]


class Windows(NamedTuple):
    """A grid of square windows over an image. Windows may hang over its edges."""

    image: Pair
    grid: Pair
    size: int
    step: int
    padding: int

    @classmethod
    def sliding(cls, shape: Sequence[int], size: int, step: int, padding: int) -> Self:
        """The windows of a convolution or a pool over a batch of images with this shape."""
        rows, columns = ((length + 2 * padding - size) // step + 1 for length in shape[1:3])
        return cls((shape[1], shape[2]), (rows, columns), size, step, padding)

    def tiled(self, tile: int) -> tuple["Windows", "Windows"]:
        """Groups the outputs of these windows into square tiles: what each tile reads, and what it writes."""
        grid = (-(-self.grid[0] // tile), -(-self.grid[1] // tile))
        reads = Windows(self.image, grid, (tile - 1) * self.step + self.size, tile * self.step, self.padding)
        return reads, Windows(self.grid, grid, tile, tile, 0)

    def pixels(self) -> Table:
        """[size * size, *grid]: the pixel at each place of each window."""
        rows, columns = (np.arange(self.size)[:, None] + self.step * np.arange(n) - self.padding for n in self.grid)
        return flat(rows[:, None, :, None], columns[None, :, None, :], self.image).reshape(-1, *self.grid)

    def covers(self) -> Iterator[tuple[Table, Table]]:
        """The inverse: each pixel's place and window. One pair of tables for each layer of overlap."""
        rows, columns = (index + self.padding for index in np.ogrid[: self.image[0], : self.image[1]])
        for up, left in itertools.product(range(-(-self.size // self.step)), repeat=2):
            row, column = rows // self.step - up, columns // self.step - left
            place = flat(rows - row * self.step, columns - column * self.step, (self.size, self.size))
            window = flat(row, column, self.grid)
            yield np.where(window < 0, -1, place), np.where(place < 0, -1, window)


def flat(row: Table, column: Table, bounds: Sequence[int]) -> Table:
    """Positions in a flattened map, and -1 outside it."""
    inside = (row >= 0) & (row < bounds[0]) & (column >= 0) & (column < bounds[1])
    return np.where(inside, row * bounds[1] + column, -1)


def gather(
    x: Shaped[Array, "..."], tables: Sequence[Table], *, batch_axes: Pair = (0, 0), run: int | None = None
) -> Shaped[Array, "..."]:
    """Indexes each example of `x` by `tables`, reading zeros where the first table says -1.

    The batch moves from axis `batch_axes[0]` to axis `batch_axes[1]`, and stays sharded. The tables index all other
    axes but the last, which is read whole. With `run`, they index the last too, and that many values are read.
    """
    (source, target), shape = batch_axes, tables[0].shape
    indexed = tuple(axis for axis in range(x.ndim - (run is None)) if axis != source)
    index = jnp.expand_dims(np.stack(tables, -1).clip(0).astype(np.int32), target)
    index = jnp.broadcast_to(index, (*shape[:target], x.shape[source], *shape[target:], len(tables)))
    numbers = lax.GatherDimensionNumbers((len(shape) + 1,), () if run else indexed, indexed, (source,), (target,))
    y = lax.gather(x, index, numbers, (1,) * (x.ndim - 1) + (run or x.shape[-1],), mode="promise_in_bounds")
    present = np.expand_dims(tables[0] >= 0, (target, -1))
    return y if present.all() else jnp.where(present, y, 0)


def take(x: Shaped[Array, "batch h w c"], table: Table) -> Shaped[Array, "batch *table c"]:
    """The pixels that `table` numbers."""
    return gather(x.reshape(len(x), -1, x.shape[-1]), [table])


def cut(x: Float[Array, "batch h w c"], windows: Windows) -> Float[Array, "place batch window c"]:
    """Every window of `x`, with zeros past its edges."""
    table = windows.pixels().reshape(windows.size**2, -1)
    # Fused with the caller's reshape, the gather would loop over single values instead of whole pixels.
    return fence(gather(fence(x).reshape(len(x), -1, x.shape[-1]), [table], batch_axes=(0, 1)))


def paste(x: Float[Array, "place batch window c"], windows: Windows) -> Float[Array, "batch h w c"]:
    """The transpose of `cut`: each pixel is the sum of its copies."""
    return reduce(operator.add, (gather(x, tables, batch_axes=(1, 0)) for tables in windows.covers()))
