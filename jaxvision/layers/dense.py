"""The fully connected layer."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float

from jaxvision.layers import init
from jaxvision.layers.backend import PRECISION, wide
from jaxvision.layers.matmul import matmul


class Dense(nn.Module):
    """`torch.nn.Linear`, with the kernel stored as [inputs, outputs]."""

    features: int
    kernel_init: Initializer = init.torch_default
    bias_init: Initializer | None = None  # None: PyTorch's default
    fast: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        fan_in, dtype = x.shape[-1], wide(x.dtype)
        kernel = self.param("kernel", self.kernel_init, (fan_in, self.features), dtype)
        bias = self.param("bias", self.bias_init or init.torch_default_bias(fan_in), (self.features,), dtype)
        return project(x, kernel, bias, self.fast and not self.is_initializing())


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
