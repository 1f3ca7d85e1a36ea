"""`jaxvision convert`."""

from dataclasses import dataclass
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
    to: Literal["jax", "torch", "timm"] = "jax"
    """A saved model, a state dict for torch_ref and torchvision, or a folder for timm."""
    new_head: bool = False
    """Replace the head, however many layers it has, by a new and untrained one."""
    overwrite: bool = False
    """Replace the model files at DEST."""


def run(flags: Flags) -> None:
    from jaxvision.classifier import Classifier
    from jaxvision.convert.exporting import check_destination, save_timm, save_torch

    check_destination(flags.destination, flags.to, flags.overwrite)  # before any download
    save = {"jax": Classifier.save, "torch": save_torch, "timm": save_timm}[flags.to]
    save(flags.load(flags.new_head), flags.destination, flags.overwrite)
    print(f"Wrote {printable(str(flags.destination))}")
