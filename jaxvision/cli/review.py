"""`jaxvision review`."""

import json
import sys
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from jaxvision.cli.weights import WeightsFlags
from jaxvision.errors import InputError
from jaxvision.files import refuse_existing
from jaxvision.reports.text import printable


@dataclass(kw_only=True)
class Flags(WeightsFlags):
    """Lists labels that are probably wrong, and near copies that straddle splits."""

    data: str
    """digits, a TensorFlow Datasets name, a folder, a table or an archive."""
    skip_broken: bool = False
    """Leave out missing and broken images instead of stopping."""
    sheet: Path | None = None
    """A PNG file for the pictures of the likeliest. By default review.png, or with --json none."""
    overwrite: bool = False
    """Replace that file."""
    json: bool = False
    """Print all of them, as {"suspects": [{"path", "label", "suggested", "score"}], "duplicates": [...]}."""


def run(flags: Flags) -> None:
    from jaxvision.label_review import review

    if flags.sheet and flags.sheet.suffix.lower() != ".png":
        raise InputError(f"The sheet is a PNG file, so {flags.sheet} must end in .png.")
    if flags.sheet and not flags.overwrite:
        refuse_existing(flags.sheet)
    report = review(flags.load(new_head="unused"), flags.data, skip_broken=flags.skip_broken)
    print(json.dumps(report.to_json(), indent=1) if flags.json else report)
    if report.suspects and (flags.sheet or not flags.json):
        names = (Path(f"review-{number}.png" if number > 1 else "review.png") for number in count(1))
        report.save_sheet(sheet := flags.sheet or next(name for name in names if not name.exists()))
        print(printable(f"Their pictures are in {sheet}"), file=sys.stderr)
