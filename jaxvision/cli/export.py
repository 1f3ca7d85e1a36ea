"""`jaxvision export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from jaxvision.cli.weights import WeightsFlags
from jaxvision.reports.text import printable


@dataclass(kw_only=True)
class Flags(WeightsFlags):
    """Write a jax.export file from uint8 images to logits: any batch size, CPU or CUDA, no jaxvision needed."""

    destination: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DEST")]
    """The file to write. DEST.json gets the class names and says how to bring images to size."""
    overwrite: bool = False
    """Replace both files if they exist."""


def run(flags: Flags) -> None:
    from jaxvision.export import export, export_files

    artefact, sidecar = export_files(flags.destination, flags.overwrite)  # refuses before the weights are fetched
    error = export(flags.load(), artefact, flags.overwrite)
    print(printable(f"Wrote {artefact} and {sidecar}. It agrees with the model within {error:.1e}. To serve it:"))
    print(f"  logits = jax.export.deserialize(bytearray(open({str(artefact)!r}, 'rb').read())).call(uint8_images)")
