"""`jaxvision explain`."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from jaxvision.cli.weights import WeightsFlags
from jaxvision.errors import InputError
from jaxvision.files import refuse_existing
from jaxvision.reports.text import printable

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Flags(WeightsFlags):
    """Draw what a model looked at: attention rollout for a ViT, Grad-CAM for the others."""

    image: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="IMAGE")]
    """An image file."""
    out: Path | None = None
    """The picture to write. Default: the image's name with -explained.png, in the current folder."""
    label: str | None = None
    """Grad-CAM: the class to explain, by name or index. Default: the likeliest."""
    stage: str | None = None
    """Grad-CAM: the stage to read, as `jaxvision summary` names it. An earlier one gives a finer map."""
    overwrite: bool = False
    """Replace the picture if it exists."""


def run(flags: Flags) -> None:
    import numpy as np

    from jaxvision.explain import explain

    out = flags.out or Path(f"{flags.image.stem}-explained.png")
    if not flags.image.is_file():
        raise InputError(f"{flags.image} is not a file. Name one image.")
    if out.exists() and out.samefile(flags.image):
        raise InputError(f"{out} is the image itself. Choose another name for --out.")
    if not flags.overwrite:
        refuse_existing(out)
    found = explain(flags.load(), flags.image, flags.label, flags.stage)
    if not np.any(found.heat):
        log.warning("No region speaks for this class, so the map is blank. Try an earlier --stage.")
    found.draw(out)
    print(printable(f"{found.label}: {found.probability:.1%}. {found.method} is in {out}"))
