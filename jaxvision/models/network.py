"""What every model shares: its common options, its head, and named stages."""

import operator
from collections import OrderedDict
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxvision.errors import InputError
from jaxvision.layers import Dense
from jaxvision.layers.backend import wide

Images = Float[Array, "batch height width channels"]
Features = Float[Array, "batch features"]
Logits = Float[Array, "batch classes"]

# These say how to run a model, not which function it is, so they are never saved with its weights.
RUN_OPTIONS = ("dtype", "fast", "remat", "frozen")


class Network(nn.Module):
    """A body, `features`, and a dense `head`. `model.apply(variables, images, method="features")` skips the head.

    The output of each step of the body passes through `stage`. A stage that has weights keeps them under its own
    name at the top of each variable collection, and `torch_ref` uses the same stage names.
    """

    num_classes: int = 1000
    in_channels: int = 3
    image_size: int = 224
    dtype: DTypeLike | None = None  # of the computation; None: float32, or float64 for float64 images
    fast: bool = True  # False: plain `lax` operations, for forward-mode derivatives and export
    remat: bool = False  # recompute each residual block in the backward pass, to save memory
    frozen: tuple[str, ...] = ()  # stages whose BatchNorm keeps using its running statistics in training

    def setup(self) -> None:
        self.head = self.make_head()

    def __call__(self, images: Images, train: bool = False, **inputs: Any) -> Logits:
        """Logits, in at least float32. In training, dropout needs `rngs={"dropout": key}`."""
        logits = self.head(self.features(images, train, **inputs))
        return self.stage("head", logits.astype(wide(logits.dtype)))

    def features(self, images: Images, train: bool = False) -> Features:
        """What the head sees."""
        raise NotImplementedError

    @nn.nowrap
    def make_head(self) -> Dense:
        return Dense(self.num_classes, fast=self.fast)

    @nn.nowrap
    def check_options(self) -> None:
        """Raises `InputError` for options that are each valid but do not fit together."""

    @nn.nowrap
    def accept(self, images: Images, *, smallest: int = 1, exact: bool = False) -> Images:
        """Checks the images' shape, and casts them to the dtype of the computation."""
        if not jnp.issubdtype(images.dtype, jnp.floating):
            raise InputError(f"Images must be preprocessed floats, not {images.dtype}. Normalise them first.")
        size = (self.image_size,) * 2
        if images.ndim != 4 or images.shape[-1] != self.in_channels or (exact and images.shape[1:3] != size):
            raise InputError(
                f"{type(self).__name__} takes images of shape [batch, {size[0]}, {size[1]}, {self.in_channels}], "
                f"channels last, but got {list(images.shape)}. Reshape them, or set image_size and in_channels."
            )
        if min(images.shape[1:3]) < smallest:
            raise InputError(f"{type(self).__name__} needs images of at least {smallest} pixels a side.")
        return jnp.asarray(images, self.dtype or wide(images.dtype))

    @nn.nowrap
    def block(self, cls: type[nn.Module]) -> Any:
        """The class of a residual block, rematerialised if the options ask for it."""
        return nn.remat(cls) if self.remat else cls

    def stage(self, name: str, x: Float[Array, "batch *rest"]) -> Float[Array, "batch *rest"]:
        """Names an activation. `models.stages` reads and replaces these."""
        self.sow("intermediates", "stages", {name: x}, reduce_fn=operator.or_, init_fn=OrderedDict)
        return x
