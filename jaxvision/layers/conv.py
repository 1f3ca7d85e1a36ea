"""Convolution layers."""

from typing import Any

import flax.linen as nn
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float

from jaxvision.backend import wide
from jaxvision.layers import init
from jaxvision.layers.lowerings import choose, convolution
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

    @nn.compact
    def __call__(self, x: Float[Array, "batch h w inputs"]) -> Float[Array, "batch h2 w2 outputs"]:
        shape, dtype = (self.size, self.size, x.shape[-1], self.features), wide(x.dtype)
        kernel = self.param("kernel", self.kernel_init, shape, dtype)
        bias_init = self.bias_init or init.torch_default_bias(self.size**2 * x.shape[-1])
        bias = self.param("bias", bias_init, (self.features,), dtype).astype(dtype) if self.use_bias else None
        convolve = convolution.plain if self.is_initializing() else choose(convolution.fastest, convolution.plain)
        return convolve(x, kernel.astype(dtype), bias, self.stride, self.padding)


class ConvNorm(nn.Module):
    """A He-initialised convolution, padded by half its size, then BatchNorm."""

    features: int
    size: int
    stride: int = 1
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "batch h w inputs"], train: bool) -> Float[Array, "batch h2 w2 outputs"]:
        form: dict[str, Any] = {"stride": self.stride, "padding": self.size // 2, "use_bias": self.use_bias}
        conv = Conv(self.features, self.size, **form, kernel_init=init.he_fan_out, bias_init=init.zeros, name="conv")
        return BatchNorm(name="norm")(conv(x), train)
