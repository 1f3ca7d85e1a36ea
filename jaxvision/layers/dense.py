"""The fully connected layer."""

import flax.linen as nn
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float

from jaxvision.backend import wide
from jaxvision.layers import init
from jaxvision.layers.lowerings import choose
from jaxvision.layers.lowerings.matmul import project


class Dense(nn.Module):
    """`torch.nn.Linear`, with the kernel stored as [inputs, outputs]."""

    features: int
    kernel_init: Initializer = init.torch_default
    bias_init: Initializer | None = None  # None: PyTorch's default

    @nn.compact
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        fan_in, dtype = x.shape[-1], wide(x.dtype)
        kernel = self.param("kernel", self.kernel_init, (fan_in, self.features), dtype)
        bias = self.param("bias", self.bias_init or init.torch_default_bias(fan_in), (self.features,), dtype)
        return project(x, kernel, bias, choose(fast=not self.is_initializing(), plain=False))
