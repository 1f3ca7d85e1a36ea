"""Convolution layers."""

import flax.linen as nn
from jax import lax
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float

from jaxvision.layers import init
from jaxvision.layers.backend import PRECISION, wide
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
        y = lax.conv_general_dilated(
            x,
            kernel.astype(x.dtype),
            (self.stride,) * 2,
            [(self.padding,) * 2] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            precision=PRECISION,
        )
        if not self.use_bias:
            return y
        bias_init = self.bias_init or init.torch_default_bias(self.size**2 * x.shape[-1])
        return y + self.param("bias", bias_init, (self.features,), dtype).astype(x.dtype)[None, None, None]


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
        return BatchNorm(name="norm")(conv(x), train)
