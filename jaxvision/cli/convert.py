"""`jaxvision convert`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import tyro

from jaxvision.cli.weights import WeightsFlags
from jaxvision.reports.text import printable


@dataclass(kw_only=True)
class Flags(WeightsFlags):
    """Moves weights between PyTorch and JAX. What the source does not show is asked for, never guessed."""

    destination: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DEST")]
    """A folder; for --to torch, a .pt or .safetensors file."""
    to: Literal["jax", "torch", "timm", "flax"] = "jax"
    """A saved model, a PyTorch state dict, a folder for timm, or Flax source with its weights."""
    new_head: bool = False
    """Replace the head, however many layers it has, by a new and untrained one."""
    overwrite: bool = False
    """Replace the model files at DEST."""


def run(flags: Flags) -> None:
    from jaxvision.classifier import Classifier
    from jaxvision.convert.exporting import check_destination, save_flax, save_timm, save_torch

    check_destination(flags.destination, flags.to, flags.overwrite)  # before any download
    save = {"jax": Classifier.save, "torch": save_torch, "timm": save_timm, "flax": save_flax}[flags.to]
    if flags.to == "flax" and flags.module and not flags.model:
        flags = replace(flags, model="ported")  # so that the classes are the user's own
    save(flags.load(flags.new_head), flags.destination, flags.overwrite)
    print(f"Wrote {printable(str(flags.destination))}")
