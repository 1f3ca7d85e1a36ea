"""What every model shares: its common options and named stages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_origin

from torch import Tensor, nn

Stage = Callable[[str, Tensor], Tensor]
Presets = dict[str, Callable[..., "Network"]]


def unobserved(name: str, x: Tensor) -> Tensor:
    return x


@dataclass(eq=False, repr=False, kw_only=True)
class Network(nn.Module):
    """A model whose options are its fields. `forward(images, stage)` passes each named activation through `stage`."""

    num_classes: int = 1000
    in_channels: int = 3
    image_size: int = 224

    def __post_init__(self) -> None:
        super().__init__()
        for field in fields(self):
            if get_origin(field.type) is Literal and getattr(self, field.name) not in get_args(field.type):
                raise ValueError(f"{field.name} must be one of {get_args(field.type)}.")
        self.setup()

    def setup(self) -> None:
        """Builds the layers."""
        raise NotImplementedError

    @property
    def options(self) -> dict[str, Any]:
        """Every option that defines the function."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def stages(self, images: Tensor, **inputs: Any) -> list[tuple[str, Tensor]]:
        """Every stage's name and output in order, ending with the logits as "head"."""
        seen = []

        def record(name: str, x: Tensor) -> Tensor:
            seen.append((name, x))
            return x

        self(images, stage=record, **inputs)
        return seen


def run(layers: nn.Sequential, x: Tensor, stage: Stage, names: Mapping[int, str]) -> Tensor:
    """`layers(x)`, where the output of layer `i` is the stage `names[i]`."""
    for index, layer in enumerate(layers):
        x = stage(names[index], layer(x)) if index in names else layer(x)
    return x


def drop_path(x: Tensor, rate: float, training: bool) -> Tensor:
    """Stochastic depth: drops a residual branch for whole examples."""
    if not (training and rate):
        return x
    return x * nn.functional.dropout(x.new_ones(len(x), *[1] * (x.ndim - 1)), rate)
