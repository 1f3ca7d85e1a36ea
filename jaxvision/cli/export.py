"""`jaxvision export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from jaxvision.cli.weights import WeightsFlags
from jaxvision.reports.text import printable


@dataclass(kw_only=True)
class Flags(WeightsFlags):
    """Writes one file from uint8 images to logits, for any batch size, that runs without jaxvision."""

    destination: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DEST")]
    """NAME.onnx for ONNX. Any other name gives a jax.export file, with its class names and sizes in DEST.json."""
    overwrite: bool = False
    """Replace what exists under those names."""


def run(flags: Flags) -> None:
    from jaxvision.export import export, export_files, is_onnx

    files = export_files(flags.destination, flags.overwrite)  # refuses before the weights are fetched
    error, name = export(flags.load(), files[0], flags.overwrite), str(files[0])
    print(
        printable(f"Wrote {' and '.join(map(str, files))}. It agrees with the model within {error:.1e}. To serve it:")
    )
    if is_onnx(files[0]):
        print(f"  logits = onnxruntime.InferenceSession({name!r}).run(None, {{'images': uint8_images}})[0]")
    else:
        print(f"  logits = jax.export.deserialize(bytearray(open({name!r}, 'rb').read())).call(uint8_images)")
