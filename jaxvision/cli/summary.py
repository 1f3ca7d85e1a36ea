"""`jaxvision summary`."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import tyro

from jaxvision.cli.weights import parse_option
from jaxvision.reports.table import shape_text, table


@dataclass
class Flags:
    """List a model's stages with their output shapes, parameters and FLOPs. A name allocates no weights."""

    model: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="M")]
    """A name that `jaxvision models` lists, or weights to load, such as a saved port."""
    num_classes: int | None = None
    """The size of the head."""
    image_size: int | None = None
    """The side of the input."""
    in_channels: int | None = None
    """The channels of the input."""
    option: Annotated[tyro.conf.UseAppendAction[tuple[str, ...]], tyro.conf.arg(metavar="NAME=VALUE")] = ()
    """Any other model option, such as depth=6."""
    json: bool = False
    """Print JSON instead of a table."""


def run(flags: Flags) -> None:
    from jaxvision.models import MODELS, create_model
    from jaxvision.summary import summarize

    options = {name: getattr(flags, name) for name in ("num_classes", "image_size", "in_channels")}
    options = {name: value for name, value in options.items() if value is not None}
    options |= dict(map(parse_option, flags.option))
    if flags.model in MODELS or (flags.model.isidentifier() and not Path(flags.model).exists()):
        summary = summarize(create_model(flags.model, **options))
    else:
        from jaxvision.convert.loading import load

        summary = summarize(load(flags.model, **options).model)
    if flags.json:
        print(json.dumps({"model": flags.model, **asdict(summary)}))
        return
    rows = [["stage", "output", "parameters", "FLOPs"], ["input", shape_text(summary.input_shape), "", ""]]
    for layer in summary.layers:
        rows.append(
            [layer.name, shape_text(layer.shape), *(f"{n:,}" if n else "" for n in (layer.parameters, layer.flops))]
        )
    print(table([*rows, ["total", "", f"{summary.parameters:,}", f"{summary.flops:,}"]], left=2))
    print(
        f"\nIn float32: weights {summary.weight_bytes / 1e6:,.2f} MB, "
        f"with gradients and Adam's state {(summary.weight_bytes + 12 * summary.parameters) / 1e6:,.2f} MB; "
        f"stage outputs {summary.activation_bytes / 1e6:,.2f} MB an image.\n"
        "Shapes have their channels last. FLOPs are for one image's forward pass, at two per multiply-add."
    )
