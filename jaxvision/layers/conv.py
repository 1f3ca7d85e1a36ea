"""Convolution layers."""

import flax.linen as nn
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float

from jaxvision.layers import init, lowering
from jaxvision.layers.backend import wide
from jaxvision.layers.norm import BatchNorm


class Conv(nn.Module):
    """`torch.nn.Conv2d` on channels-last images, with the kernel stored as [rows, columns, inputs, outputs].

    Padding is the same on all four sides, unlike "SAME", which is lopsided at stride 2.
    """

    features: int
    size: int
    stride: int = 1
    padding: int = 0
    use_bias: bool = True
    kernel_init: Initializer = init.torch_default
    bias_init: Initializer | None = None  # None: PyTorch's default
    fast: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "batch h w inputs"]) -> Float[Array, "batch h2 w2 outputs"]:
        shape, dtype = (self.size, self.size, x.shape[-1], self.features), wide(x.dtype)
        kernel = self.param("kernel", self.kernel_init, shape, dtype)
        bias_init = self.bias_init or init.torch_default_bias(self.size**2 * x.shape[-1])
        bias = self.param("bias", bias_init, (self.features,), dtype).astype(dtype) if self.use_bias else None
        convolve = lowering.fastest if self.fast and not self.is_initializing() else lowering.plain
        return convolve(x, kernel.astype(dtype), bias, self.stride, self.padding)


class ConvNorm(nn.Module):
    """A He-initialised convolution, padded by half its size, then BatchNorm."""

    features: int
    size: int
    stride: int = 1
    use_bias: bool = False
    fast: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "batch h w inputs"], train: bool) -> Float[Array, "batch h2 w2 outputs"]:
        conv = Conv(
            self.features,
            self.size,
            self.stride,
            self.size // 2,
            self.use_bias,
            init.he_fan_out,
            init.zeros,
            self.fast,
            name="conv",
        )
        return BatchNorm(fast=self.fast, name="norm")(conv(x), train)
