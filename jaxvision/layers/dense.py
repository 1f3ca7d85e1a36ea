"""The fully connected layer."""

import flax.linen as nn
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float

from jaxvision.backend import wide
from jaxvision.layers import init
from jaxvision.layers.lowerings import choose, lowered
from jaxvision.layers.lowerings.matmul import project


def dense(
    x: Float[Array, "*batch inputs"],
    kernel: Float[Array, "inputs outputs"],
    bias: Float[Array, " outputs"] | None = None,
) -> Float[Array, "*batch outputs"]:
    """`torch.nn.functional.linear`."""
    return project(x, kernel, bias, choose(fast=True, plain=False))


class Dense(nn.Module):
    """`torch.nn.Linear`, with the kernel stored as [inputs, outputs]."""

    features: int
    kernel_init: Initializer = init.torch_default
    bias_init: Initializer | None = None  # None: PyTorch's default
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        fan_in, dtype = x.shape[-1], wide(x.dtype)
        kernel = self.param("kernel", self.kernel_init, (fan_in, self.features), dtype)
        bias_init = self.bias_init or init.torch_default_bias(fan_in)
        bias = self.param("bias", bias_init, (self.features,), dtype) if self.use_bias else None
        with lowered(not self.is_initializing()):
            return dense(x, kernel, bias)
