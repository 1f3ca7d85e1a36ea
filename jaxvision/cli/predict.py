"""`jaxvision predict`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from jaxvision.cli.weights import RunningFlags
from jaxvision.errors import InputError
from jaxvision.files import refuse_existing
from jaxvision.reports.text import printable


@dataclass(kw_only=True)
class Flags(RunningFlags):
    """Prints the likeliest classes of each image."""

    paths: Annotated[tyro.conf.Positional[tuple[Path, ...]], tyro.conf.arg(metavar="PATH...")]
    """Image files, or folders to search for them."""
    top_k: int = 5
    """How many classes to list for each image."""
    flip: bool = False
    """Take the mean of the logits of each image and its mirror image. It takes twice as long."""
    csv: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None
    """Write a table instead: path, label, probability, then the runners-up."""
    overwrite: bool = False
    """Replace that file if it exists."""
    json: bool = False
    """Print [{"path", "top": [{"index", "label", "probability"}]}]."""


def run(flags: Flags) -> None:
    if not flags.paths:
        raise InputError("Name at least one image file or folder after the weights.")
    if flags.csv and (flags.json or flags.csv.suffix.lower() != ".csv"):
        raise InputError("--csv takes the name of a file that ends in .csv, and does not go with --json.")
    if flags.csv and not flags.overwrite:
        refuse_existing(flags.csv)
    from jaxvision.backend import warn_of_idle_gpu
    from jaxvision.reports.streams import write_predictions

    warn_of_idle_gpu()
    predictions = flags.load().predictions(flags.paths, flags.top_k, flip=flags.flip, progress=bool(flags.csv))
    if flags.csv:
        print(printable(f"Wrote {write_predictions(flags.csv, predictions):,} rows to {flags.csv}."))
        return
    if flags.json:
        done: list[Any] = []
        try:
            done.extend(predictions)
        finally:  # the error for a broken file comes after the others' results
            if done:
                print(json.dumps(done, indent=1))
        return
    for prediction in predictions:
        print(printable(prediction["path"]))
        for guess in prediction["top"]:
            print(f"  {guess['probability']:6.1%}  {printable(guess['label'])}")
