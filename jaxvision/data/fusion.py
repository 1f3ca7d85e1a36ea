"""Keeps XLA from fusing a copy of pixels into the arithmetic that follows."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

Arrays = TypeVar("Arrays")


def unfused(compute: Callable[[], Arrays], true: Bool[Array, ""]) -> Arrays:
    """`compute()`, written to memory. `true` is any condition that always holds but that the compiler cannot foresee.

    Fused, the indices of a shuffle or a crop are worked out again for every value and nothing is vectorised, which is
    three to ten times slower. The CPU back end ignores barriers when it fuses, but it cannot see through a branch.
    """
    return jax.lax.platform_dependent(
        cpu=lambda: jax.lax.cond(true, compute, lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(compute))),
        default=lambda: jax.lax.optimization_barrier(compute()),
    )
