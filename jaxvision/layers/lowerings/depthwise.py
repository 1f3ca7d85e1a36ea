"""Depthwise convolution as a sum of shifted slices. On a CPU, XLA's own is up to a hundred times slower."""

import operator
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxvision.backend import fence
from jaxvision.layers.lowerings.taps import Taps


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve(
    x: Float[Array, "batch h w c"], kernel: Float[Array, "rows columns c"], taps: Taps
) -> Float[Array, "batch h2 w2 c"]:
    """Each channel by its own filter. `x` is padded already, and the sum has the kernel's dtype."""
    x, weights = fence((x, kernel.reshape(-1, 1, 1, 1, kernel.shape[-1])))
    products = (place.astype(kernel.dtype) * weights[n] for n, place in enumerate(taps.of(x)))
    return fence(reduce(operator.add, products).astype(x.dtype))


def _forward(x: Array, kernel: Array, taps: Taps) -> tuple[Array, tuple[Array, Array]]:
    return convolve(x, kernel, taps), (x, kernel)


def _backward(taps: Taps, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    (x, kernel), g = fence((saved, g))
    edges = [
        (span - 1, length - (count - 1) * step - 1, step - 1)
        for span, length, count, step in zip(taps.span, x.shape[1:3], g.shape[1:3], taps.stride, strict=True)
    ]
    spread = lax.pad(g, jnp.zeros((), g.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    dx = convolve(spread, kernel[::-1, ::-1], taps._replace(stride=(1, 1)))

    def add_image(total: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        # An image at a time, since a reduction stores its operand, which then stays in the cache.
        image, gradient = (part[None].astype(kernel.dtype) for part in pair)
        products = jnp.stack([place * gradient for place in taps.of(image)])
        return total + products.sum((1, 2, 3)).reshape(kernel.shape), None

    return dx, lax.scan(add_image, jnp.zeros_like(kernel), (x, g))[0]


convolve.defvjp(_forward, _backward)
