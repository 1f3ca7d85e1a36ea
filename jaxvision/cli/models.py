"""`jaxvision models`."""

import json
from dataclasses import dataclass

from jaxvision.reports.table import shape_text, table


@dataclass
class Flags:
    """List the models, with their default input, classes, parameters and forward FLOPs."""

    json: bool = False
    """Print JSON, with every option, instead of a table."""


def run(flags: Flags) -> None:
    from jaxvision.models import MODELS, describe
    from jaxvision.summary import summarize

    summaries = {name: summarize(model) for name, model in MODELS.items()}
    if flags.json:
        entries = [
            {"name": name, "parameters": s.parameters, "flops": s.flops, "options": describe(MODELS[name])[1]}
            for name, s in summaries.items()
        ]
        print(json.dumps(entries))
        return
    rows = [
        [name, shape_text(s.input_shape), str(MODELS[name].num_classes), f"{s.parameters:,}", f"{s.flops / 1e9:.3f}"]
        for name, s in summaries.items()
    ]
    print(table([["model", "input", "classes", "parameters", "GFLOPs"], *rows], left=2))
