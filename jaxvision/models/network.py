"""What every model shares: its common options, its head, and named stages."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxvision.backend import wide
from jaxvision.errors import InputError
from jaxvision.layers import BatchNorm, Dense
from jaxvision.layers.lowerings import lowered

Images = Float[Array, "batch height width channels"]
Features = Float[Array, "batch features"]
Logits = Float[Array, "batch classes"]

# These say how to run a model, not which function it is, so they are never saved with its weights.
RUN_OPTIONS = ("dtype", "fast", "remat", "frozen")


class Network(nn.Module):
    """A `body` and a dense `head`. `model.apply(variables, images, method="features")` skips the head.

    A family writes `body`, and passes the output of each step through `stage`. A stage that has weights keeps them
    under its own name at the top of each variable collection, and `torch_ref` uses the same stage names. The options
    that say how to run a model are applied here, so that a family sees none of them.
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
        features = self.features(images, train, **inputs)
        with lowered(self.fast):
            logits = self.head(features)
        return self.stage("head", logits.astype(wide(logits.dtype)))

    def features(self, images: Images, train: bool = False, **inputs: Any) -> Features:
        """What the head sees."""

        def hold_statistics(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            layer = context.module
            is_norm = isinstance(layer, BatchNorm) and context.method_name == "__call__"
            if is_norm and layer.path[depth] in self.frozen:
                return method(args[0], False, *args[2:])
            return method(*args, **kwargs)

        depth = len(self.path)
        with lowered(self.fast), nn.intercept_methods(hold_statistics):
            return self.body(images, train, **inputs)

    def body(self, images: Images, train: bool) -> Features:
        raise NotImplementedError

    @nn.nowrap
    def make_head(self) -> Dense:
        return Dense(self.num_classes)

    @property
    def observed(self) -> bool:
        """Whether the caller reads more than the output, so that no stage may be cut short."""
        return self.is_mutable_collection("intermediates") or self.is_mutable_collection("attention")

    @property
    def title(self) -> str:
        """Its name in a message."""
        return type(self).__name__

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.image_size, self.image_size, self.in_channels

    @property
    def fixed(self) -> tuple[str, ...]:
        """The paths of parameters that are never trained."""
        return ()

    @nn.nowrap
    def parts(self, params: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
        """For each stage that has weights, their paths among `params`."""
        return {name: (name,) for name in params}

    @nn.nowrap
    def check_options(self) -> None:
        """Raises `InputError` for options that are each valid but do not fit together."""

    @nn.nowrap
    def accept(self, images: Images, *, smallest: int = 1, exact: bool = False) -> Images:
        """Checks the images' shape, and casts them to the dtype of the computation."""
        images, size = self.floats(images), (self.image_size,) * 2
        if images.ndim != 4 or images.shape[-1] != self.in_channels or (exact and images.shape[1:3] != size):
            raise InputError(
                f"{type(self).__name__} takes images of shape [batch, {size[0]}, {size[1]}, {self.in_channels}], "
                f"channels last, but got {list(images.shape)}. Reshape them, or set image_size and in_channels."
            )
        if min(images.shape[1:3]) < smallest:
            raise InputError(f"{type(self).__name__} needs images of at least {smallest} pixels a side.")
        return images

    @nn.nowrap
    def floats(self, images: Images) -> Images:
        if not jnp.issubdtype(images.dtype, jnp.floating):
            raise InputError(f"Images must be preprocessed floats, not {images.dtype}. Normalise them first.")
        return jnp.asarray(images, self.dtype or wide(images.dtype))

    @nn.nowrap
    def residual(self, block: nn.Module, x: Array, *args: Any) -> Array:
        """`block(x, *args)`, rematerialised if the options ask for it."""
        call: Any = lambda block, x: block(x, *args)  # noqa: E731
        return (nn.remat(call) if self.remat else call)(block, x)

    def stage(self, name: str, x: Float[Array, "batch *rest"]) -> Float[Array, "batch *rest"]:
        """Names an activation. `models.stages` reads and replaces these."""
        self.sow("intermediates", "stages", {name: x}, reduce_fn=operator.or_, init_fn=OrderedDict)
        return x


@dataclass(frozen=True, kw_only=True)
class Family:
    """What there is to know of a model class besides its layers."""

    presets: Mapping[str, Network]
    # The largest options of a member that is small enough to check in float64. Some layers should have 32 channels or
    # more, and the image size should leave odd maps.
    narrow: Mapping[str, Any] = field(default_factory=dict)
    residual: bool = False  # so that random weights keep the signal's size without He's gain
    # Settings of `TrainConfig` that suit it better than the general ones.
    from_scratch: Mapping[str, Any] = field(default_factory=dict)
    fine_tuning: Callable[[Any], Mapping[str, Any]] = lambda model: {}
    images_seen: int | None = None  # in a run from scratch, if that says more than a count of epochs
    small_batch: Callable[[Any, bool], int | None] = lambda model, pretrained: 16  # of large images; None: as usual
