"""`jaxvision inspect`."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tyro.conf import Positional

from jaxvision.files import cache_folder, refuse_existing
from jaxvision.reports.text import printable

if TYPE_CHECKING:
    from jaxvision.data.dataset import Dataset
    from jaxvision.data.survey import Survey


@dataclass
class Flags:
    """Count, measure and check a data set. The exit status is 1 if an image is missing or broken."""

    data: Positional[str]
    """digits, a TensorFlow Datasets name, a folder, a table or an archive."""
    out: Path | None = None
    """Where to draw the labelled sample grid; by default, in the cache folder."""
    overwrite: bool = False
    """Replace the file at --out."""
    json: bool = False
    """Print JSON."""


def run(flags: Flags) -> int:
    from jaxvision.data.decode import load_images
    from jaxvision.data.preprocess import Preprocess
    from jaxvision.data.sources import open_dataset
    from jaxvision.data.survey import survey
    from jaxvision.reports.fonts import legible
    from jaxvision.reports.grid import save_grid

    if flags.out and not flags.overwrite:
        refuse_existing(flags.out)
    dataset = open_dataset(flags.data)
    if not flags.json:
        print(*map(printable, dataset.reading), sep="\n  ", end="\n\n", flush=True)
    found, usable = survey(dataset)
    grid = None
    if shown := usable.by_turns(40):
        shown = shown.select(shown.labels.argsort(kind="stable"))
        grid = flags.out or cache_folder("samples") / f"{dataset.fingerprint}.png"
        side = min(160, max(found.sizes[0][:2]))
        pictures = [shown.pool.picture(row) for row in shown.rows]
        images = load_images(pictures, Preprocess(side, (0, 0, 0), (1, 1, 1)))
        with legible(dataset.class_names) as names:
            save_grid(grid, images, [names[label] for label in shown.labels], title=Path(dataset.name).name)
    if flags.json:
        about = {"classes": dataset.class_names, "held_out": dataset.held_out, "grid": grid and str(grid)}
        print(json.dumps({"reading": dataset.reading} | about | asdict(found)))
    else:
        print("\n".join(map(printable, _report(dataset, found, grid))))
    return 1 if found.broken else 0


def _report(dataset: "Dataset", found: "Survey", grid: Path | None) -> list[str]:
    def row(cells: list[object], label: str) -> str:
        # The label comes last, where its width on a terminal moves no column.
        return "".join(f"{cell:>9}" if isinstance(cell, str) else f"{cell:>9,}" for cell in cells) + f"  {label}"

    counts = found.counts.values()
    lines = [row(list(found.counts), "class")]
    lines += [row([split[name] for split in counts], name) for name in dict.fromkeys(dataset.class_names)]
    lines += [row([sum(split.values()) for split in counts], "(all)"), ""]
    return lines + found.facts + ([f"Sample grid: {grid}"] if grid else [])
