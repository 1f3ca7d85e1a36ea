"""`jaxvision summary`."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import tyro

from jaxvision.cli.weights import parse_option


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
    print(json.dumps({"model": flags.model, **asdict(summary)}) if flags.json else summary)
