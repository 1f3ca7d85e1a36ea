"""Matrix products in the forms that XLA runs fastest. Leading axes are batch axes.

Automatic differentiation asks for transposed operands and results, which XLA pays for with copies of whole kernels
and activations, so the gradients are written out here. On a CPU, the best kernels take a left operand that is not
transposed, and in 16 bits neither operand transposed and a float32 result. cuBLAS takes any form.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal
from jaxtyping import Array, Float

from jaxvision.backend import PRECISION, fence, platform, prefers_eigen, row_major, wide


def _dot(a: Array, b: Array, a_axis: int, b_axis: int) -> Array:
    batch = tuple(range(a.ndim - 2))
    axes = (((a.ndim + a_axis,), (b.ndim + b_axis,)), (batch, batch))
    dtype = wide(a.dtype) if platform() == "cpu" else a.dtype
    return lax.dot_general(a, b, axes, precision=PRECISION, preferred_element_type=dtype)


def _transposed(x: Float[Array, "*batch m n"]) -> Float[Array, "*batch n m"]:
    """A real transpose, which XLA cannot fold back into the product."""
    return fence(x.mT)


def a_b(a: Float[Array, "*batch m k"], b: Float[Array, "*batch k n"]) -> Float[Array, "*batch m n"]:
    """`a @ b`."""
    if platform() == "cpu" and a.shape[:-1] == (1,):  # XLA's product of a single row is up to twenty times slower
        return (a.T.astype(wide(a.dtype)) * b.astype(wide(a.dtype))).sum(0, keepdims=True)
    return _dot(a, b, -1, -2)


def a_bt(a: Float[Array, "*batch m k"], b: Float[Array, "*batch n k"]) -> Float[Array, "*batch m n"]:
    """`a @ b.T`."""
    if platform() != "cpu":
        return _dot(a, b, -1, -1)
    if a.shape[-2] <= 64 and b.shape[-2] >= 256:  # the right operand is repacked, so make it the small one
        return fence(a_b(b, _transposed(a))).mT
    return a_b(a, _transposed(b)) if a.dtype.itemsize == 2 else _dot(a, b, -1, -1)


def at_b(a: Float[Array, "*batch k m"], b: Float[Array, "*batch k n"]) -> Float[Array, "*batch m n"]:
    """`a.T @ b`."""
    if platform() != "cpu":
        return _dot(a, b, -2, -2)
    if a.ndim == 2 and len(a) <= 8:  # a few outer products fuse into the optimiser, and are never stored
        a, b = a.astype(wide(a.dtype)), b.astype(wide(b.dtype))
        return sum((jnp.outer(a[i], b[i]) for i in range(1, len(a))), jnp.outer(a[0], b[0]))
    is_long = a.ndim == 2 and a.dtype.itemsize > 2 and len(a) >= 16_000 and a.shape[1] * b.shape[1] <= 65_536
    heights = [len(a) // 2] if prefers_eigen() else range(1024, 255, -1)
    if is_long and (rows := next((n for n in heights if len(a) % n == 0), None)):
        # XLA shares out a product by its result, which here is small. Blocks of rows also stay in the cache. Eigen
        # does both by itself, and is slow at many small products.
        return fence(at_b(*(x.reshape(-1, rows, x.shape[1]) for x in (a, b)))).sum(0)
    if a.ndim > 2 or (a.dtype.itemsize > 2 and a.shape[1] * b.shape[1] <= 10_000 and len(a) > 4096):
        # Neither many small products nor one thin one repays a transpose.
        return _dot(a, b, -2, -2)
    if a.size <= b.size + a.shape[1] * b.shape[1]:  # transpose whichever side is less to copy
        return a_b(_transposed(a), b)
    return fence(a_b(_transposed(b), a)).T


@jax.custom_vjp
def _product(x: Float[Array, "m k"], kernel: Float[Array, "k n"]) -> Float[Array, "m n"]:
    return a_b(x, kernel.astype(x.dtype))


def _forward(x: CustomVJPPrimal, kernel: CustomVJPPrimal) -> tuple[Array, tuple[Array, ...]]:
    # Layers that share a trace share one structure of residuals, so a shape says whether `x` needs its gradient.
    return _product(x.value, kernel.value), (x.value, kernel.value, jnp.zeros((0, int(x.perturbed))))


def _backward(saved: tuple[Array, ...], g: Array) -> tuple[Array | None, Array]:
    x, kernel, wanted = saved
    x, g = fence((x, g.astype(x.dtype)))  # or XLA transposes `x` in the forward pass, and keeps both
    dx = None
    if wanted.shape[1]:
        # Unless this product provably precedes the optimiser's update, XLA copies the kernel on every step.
        dx, g = fence((a_bt(g, kernel.astype(x.dtype)), g))
        dx = dx.astype(x.dtype)
    return dx, at_b(x, g).astype(wide(x.dtype))


_product.defvjp(_forward, _backward, symbolic_zeros=True)


def matmul(x: Float[Array, "*batch k"], kernel: Float[Array, "k n"]) -> Float[Array, "*batch n"]:
    """`x @ kernel` with operands in the dtype of `x`, for a kernel stored in at least float32."""
    y = _product(row_major(x).reshape(-1, x.shape[-1]), kernel)
    return row_major(y.reshape(*x.shape[:-1], kernel.shape[-1]))


@partial(jax.jit, static_argnames="fast")
def project(
    x: Float[Array, "*batch inputs"],
    kernel: Float[Array, "inputs outputs"],
    bias: Float[Array, " outputs"] | None,
    fast: bool,
) -> Float[Array, "*batch outputs"]:
    """`x @ kernel + bias` in the dtype of `x`."""
    if fast:
        return add_bias(matmul(x, kernel.astype(wide(x.dtype))), bias).astype(x.dtype)
    return add_bias(jnp.matmul(x, kernel.astype(x.dtype), precision=PRECISION), bias)


def add_bias(
    y: Float[Array, "*batch outputs"], bias: Float[Array, " outputs"] | None
) -> Float[Array, "*batch outputs"]:
    return y if bias is None else y + jnp.broadcast_to(bias.astype(y.dtype), y.shape)
