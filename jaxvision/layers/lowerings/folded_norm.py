"""A widening 1x1 convolution and its BatchNorm, in training, as one matrix product.

The output's mean and variance follow from the input's mean and covariance, and the input is the smaller array. So the
norm folds into the kernel, and no pass over the wide array is spent on statistics or on their gradient.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxvision.backend import PRECISION, fence, platform
from jaxvision.layers.lowerings import lowered
from jaxvision.layers.lowerings.batch_statistics import PIXELS, Activation, Channels, Maps, slope_times
from jaxvision.layers.lowerings.matmul import a_b, add_bias, at_b, matmul


def pays(x: Maps, outputs: int) -> bool:
    """It trades passes over memory for arithmetic, which thin layers on a CPU have to spare. 16 bits are too coarse."""
    inputs = x.shape[-1]
    is_thin = inputs <= min(64, outputs // 2, math.prod(x.shape[:-1]) // 64)
    return is_thin and platform() == "cpu" and x.dtype.itemsize > 2


@partial(jax.jit, static_argnums=(4, 5))
def normalise(
    x: Maps, kernel: Float[Array, "inputs c"], scale: Channels, bias: Channels, eps: float, activation: Activation
) -> tuple[Maps, Channels, Channels]:
    """The activation of the normalised `x @ kernel`, and the mean and variance before the norm."""
    centre = x.mean(PIXELS, keepdims=True)
    x = fence(x - centre)
    with_outputs = jnp.matmul(_covariance(x.reshape(-1, len(kernel))), kernel, precision=PRECISION)
    mean, var = (centre.reshape(-1, 1) * kernel).sum(0), jnp.maximum((kernel * with_outputs).sum(0), 0)
    y = matmul(x, kernel * (scale * lax.rsqrt(var + eps))[None])
    return _activate(activation, y, bias) if activation else add_bias(y, bias), mean, var


@jax.custom_vjp
def _covariance(x: Float[Array, "pixels c"]) -> Float[Array, "c c"]:
    return at_b(x, x) / len(x)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _activate(activation: Callable[[Array], Array], y: Maps, bias: Channels) -> Maps:
    with lowered(False):
        return fence(activation(add_bias(y, bias)))


def _activate_backward(activation: Callable[[Array], Array], saved: tuple[Array, ...], g: Maps) -> tuple[Array, Array]:
    g = fence(slope_times(activation, add_bias(*fence(saved)), g))
    return g, g.sum(PIXELS)


_activate.defvjp(lambda activation, *inputs: (_activate(activation, *inputs), inputs), _activate_backward)
_covariance.defvjp(lambda x: (_covariance(x), x), lambda x, g: (a_b(x, (g + g.T) / len(x)),))
