"""`jaxvision embed`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from jaxvision.cli.weights import RunningFlags
from jaxvision.errors import InputError
from jaxvision.files import refuse_existing
from jaxvision.reports.text import printable


@dataclass(kw_only=True)
class Flags(RunningFlags):
    """Writes each image's features: what the model's head sees."""

    paths: Annotated[tyro.conf.Positional[tuple[Path, ...]], tyro.conf.arg(metavar="PATH...")]
    """Image files, or folders to search for them."""
    out: Annotated[Path, tyro.conf.arg(metavar="X.npy")]
    """Gets a row for each image. X.txt gets their paths, one a line."""
    overwrite: bool = False
    """Replace both files if they exist."""


def run(flags: Flags) -> None:
    if not flags.paths:
        raise InputError("Name at least one image file or folder after the weights.")
    if flags.out.suffix != ".npy":
        raise InputError(f"This command writes a NumPy file, so {flags.out} must end in .npy.")
    names = flags.out.with_suffix(".txt")
    for file in () if flags.overwrite else (flags.out, names):
        refuse_existing(file)
    from jaxvision.backend import warn_of_idle_gpu
    from jaxvision.reports.streams import write_vectors

    warn_of_idle_gpu()
    count = write_vectors(flags.out, names, flags.load(new_head="unused").embeddings(flags.paths, progress=True))
    print(printable(f"Wrote {count:,} rows to {flags.out}, and their paths to {names}."))
