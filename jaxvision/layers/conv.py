"""Convolution layers."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from einops import rearrange
from jax import lax
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxvision.backend import wide
from jaxvision.layers import init
from jaxvision.layers.dense import dense
from jaxvision.layers.lowerings import choose, folded_norm, general, lowered
from jaxvision.layers.lowerings.batch_statistics import Activation
from jaxvision.layers.lowerings.general import Bias, Images, Kernel
from jaxvision.layers.lowerings.matmul import add_bias
from jaxvision.layers.lowerings.taps import Sides, Taps, pair
from jaxvision.layers.norm import BatchNorm


def conv(
    x: Images,
    kernel: Kernel,
    bias: Bias = None,
    *,
    stride: Sides = 1,
    padding: Sides = 0,
    dilation: Sides = 1,
    groups: int = 1,
) -> Images:
    """`torch.nn.functional.conv2d`."""
    taps, dtype = Taps((kernel.shape[0], kernel.shape[1]), pair(stride), pair(dilation)), wide(x.dtype)
    convolve = choose(general.fastest, general.plain)
    return convolve(x, kernel.astype(dtype), None if bias is None else bias.astype(dtype), taps, pair(padding), groups)


def conv_transpose(
    x: Images,
    kernel: Float[Array, "rows columns k_per_group c"],
    bias: Bias = None,
    *,
    stride: Sides = 1,
    padding: Sides = 0,
    output_padding: Sides = 0,
    dilation: Sides = 1,
    groups: int = 1,
) -> Images:
    """`torch.nn.functional.conv_transpose2d`, with the kernel of the convolution that it transposes."""
    taps = Taps((kernel.shape[0], kernel.shape[1]), pair(stride), pair(dilation))
    if (taps.stride, taps.span, padding, output_padding, groups) == (taps.size, taps.size, 0, 0, 1):
        blocks = dense(x, kernel.reshape(-1, x.shape[-1]).T).reshape(*x.shape[:3], *kernel.shape[:3])
        y = blocks.swapaxes(2, 3).reshape(x.shape[0], x.shape[1] * taps.size[0], -1, kernel.shape[2])
        return add_bias(y, bias)
    edges = [
        (span - 1 - cut, span - 1 - cut + more, step - 1)
        for span, cut, more, step in zip(taps.span, pair(padding), pair(output_padding), taps.stride, strict=True)
    ]
    spread = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    kernel = rearrange(kernel[::-1, ::-1], "i j k (g c) -> i j c (g k)", g=groups)
    return conv(spread, kernel, bias, dilation=dilation, groups=groups)


class Conv(nn.Module):
    """`torch.nn.Conv2d` on channels-last images, with the kernel stored as [rows, columns, inputs, outputs].

    Padding is the same on opposite sides, unlike "SAME", which is lopsided at stride 2.
    """

    features: int
    size: Sides
    stride: Sides = 1
    padding: Sides = 0
    use_bias: bool = True
    kernel_init: Initializer = init.torch_default
    bias_init: Initializer | None = None  # None: PyTorch's default
    dilation: Sides = 1
    groups: int = 1

    @nn.compact
    def __call__(self, x: Float[Array, "batch h w inputs"]) -> Float[Array, "batch h2 w2 outputs"]:
        weights = self.weights(x.shape[-1] // self.groups, self.features, wide(x.dtype))
        with lowered(not self.is_initializing()):
            return conv(x, *weights, **self.form)

    @property
    def form(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}

    @nn.nowrap
    def weights(self, inputs: int, outputs: int, dtype: DTypeLike) -> tuple[Kernel, Bias]:
        kernel = self.param("kernel", self.kernel_init, (*pair(self.size), inputs, outputs), dtype)
        bias_init = self.bias_init or init.torch_default_bias(kernel.size // outputs)
        return kernel, self.param("bias", bias_init, (self.features,), dtype) if self.use_bias else None


class ConvTranspose(Conv):
    """`torch.nn.ConvTranspose2d`, with the kernel stored as [rows, columns, outputs, inputs]."""

    output_padding: Sides = 0

    @nn.compact
    def __call__(self, x: Float[Array, "batch h w inputs"]) -> Float[Array, "batch h2 w2 outputs"]:
        weights = self.weights(self.features // self.groups, x.shape[-1], wide(x.dtype))
        return conv_transpose(x, *weights, **self.form, output_padding=self.output_padding)


class ConvNorm(nn.Module):
    """A He-initialised convolution, padded by half its size, then BatchNorm, then any activation."""

    features: int
    size: int
    stride: int = 1
    use_bias: bool = False
    groups: int = 1
    eps: float = 1e-5
    momentum: float = 0.1
    activation: Activation = None

    @nn.compact
    def __call__(self, x: Float[Array, "batch h w inputs"], train: bool) -> Float[Array, "batch h2 w2 outputs"]:
        form: dict[str, Any] = {"stride": self.stride, "padding": self.size // 2, "groups": self.groups}
        form |= {"use_bias": self.use_bias, "kernel_init": init.he_fan_out, "bias_init": init.zeros}
        norm = BatchNorm(momentum=self.momentum, eps=self.eps, activation=self.activation, name="norm")
        is_product = (self.size, self.stride, self.groups, self.use_bias) == (1, 1, 1, False)
        if train and is_product and choose(fast=folded_norm.pays(x, self.features), plain=False):
            return norm(x, train, _KernelOnly(self.features, 1, **form, name="conv")(x).astype(x.dtype)[0, 0])
        return norm(Conv(self.features, self.size, **form, name="conv")(x), train)


class _KernelOnly(Conv):
    """Leaves the product to the norm that follows."""

    @nn.compact
    def __call__(self, x: Images) -> Kernel:
        return self.weights(x.shape[-1], self.features, wide(x.dtype))[0]
