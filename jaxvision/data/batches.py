"""Which examples make up each batch, and how they reach the device.

The order is a pure function of the seed and the step, and is the same whether the data is resident or streamed.
A resumed run therefore needs no loader state.
"""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxvision.backend import fence
from jaxvision.data.cache import Rows
from jaxvision.errors import InputError

_PREFETCH_BYTES = 1 << 28
_ROUNDS = 8


def steps_per_epoch(examples: int, batch_size: int) -> int:
    """Whole batches only, so that nothing compiles twice. Which examples are left over changes with each epoch."""
    return max(1, examples // batch_size)


def example_order(seed: int | Array, step: int | Array, examples: int, batch_size: int) -> Any:
    """The int32 indices of batch number `step`: by NumPy for plain integers, by JAX for arrays and tracers.

    Each epoch is a permutation that is computed for the batch's own positions only, so the cost does not depend on
    `examples`. A round scrambles the positions below the largest power of two by an invertible hash, and then
    reverses or riffles the whole range, which brings the others within reach. A batch larger than the data repeats it.
    """
    xp: Any = jnp if isinstance(seed, jax.Array) or isinstance(step, jax.Array) else np
    seed, step = (xp.asarray(x % 2**32 if isinstance(x, int) else x).astype(np.uint32).reshape(1) for x in (seed, step))
    steps, bits = steps_per_epoch(examples, batch_size), examples.bit_length() - 1
    keys = _hash(_hash(_hash(seed) + step // steps) + xp.arange(_ROUNDS, dtype=np.uint32))
    index = (step % steps * batch_size + xp.arange(batch_size, dtype=np.uint32)) % examples
    for number, key in enumerate(keys):
        scrambled = (index * (key | 1) + (key >> 11)) & (2**bits - 1)
        index = xp.where(index < 2**bits, scrambled ^ (scrambled >> (bits // 2 + bits % 2 or 1)), index)
        index = (index >> 1) + (index & 1) * ((examples + 1) // 2) if number % 2 else examples - 1 - index
    return index.astype(np.int32)


def _hash(x: Any) -> Any:
    """MurmurHash3's finaliser, after a step that moves zero."""
    x = x + np.uint32(0x9E3779B9)
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def take_batch(
    images: Array, labels: Int[Array, " n"], seed: int | Array, step: int | Array, batch_size: int
) -> tuple[Array, Int[Array, " batch"]]:
    """Batch number `step` of data that is on the device. Call it inside `jax.jit`, with the data as arguments."""
    # Fused with its neighbours, a copy works out its indices again for every value and is not vectorised.
    order = fence(example_order(seed, jnp.asarray(step), len(labels), batch_size))
    return fence((images.at[order].get(mode="promise_in_bounds"), labels[order]))


def stream_batches(
    images: Rows,
    labels: np.ndarray,
    *,
    seed: int,
    batch_size: int,
    start: int = 0,
    stop: int,
    process_index: int = 0,
    process_count: int = 1,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """This process's share of the batches from step `start` to before `stop`, read ahead by grain's threads.

    The shares, joined in the order of the processes, are the batches of `take_batch`.
    """
    import grain

    if batch_size % process_count:
        raise InputError(f"A batch of {batch_size} does not divide among {process_count} processes. Use a multiple.")

    def read(step: int) -> tuple[np.ndarray, np.ndarray]:
        order = example_order(seed, step, len(labels), batch_size).reshape(process_count, -1)[process_index]
        return images[order], labels[order]

    if start < stop:
        ahead = int(np.clip(_PREFETCH_BYTES // (images.nbytes // len(images) * batch_size // process_count), 2, 8))
        options = grain.ReadOptions(num_threads=min(4, ahead), prefetch_buffer_size=ahead)
        with closing(iter(grain.MapDataset.range(start, stop).map(read).to_iter_dataset(options))) as batches:
            yield from batches


def evaluation_batches(
    images: Rows, labels: np.ndarray, batch_size: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """(images, labels, mask) with every example once, in order. The last batch is padded, where the mask is False."""
    for start in range(0, len(labels), batch_size):
        index = np.arange(start, start + batch_size)
        real = np.minimum(index, len(labels) - 1)
        yield images[real], labels[real], index == real
