"""Ports one model as `jaxvision.from_torch` does, and keeps the errors that its checks found."""

import os
import resource
import time
import warnings
from dataclasses import asdict
from typing import Any

import torch

from jaxvision.convert.tracing.porting import prove, trace
from jaxvision.convert.tracing.probe import probe_for
from scripts.port_sweep.catalogue import Entry, build


def measure(entry: Entry) -> dict[str, Any]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // 2))
    module, example = build(entry)
    row, start = asdict(entry), time.perf_counter()
    try:
        probe = probe_for(module.eval(), example, None, is_classifier=not entry.name.endswith("Model"))
        port = prove(probe, trace(probe), training=entry.small)
        row |= {name: finding.error for name, finding in port.findings.items()}
        row["untrainable"] = port.model.program.untrainable
    except Exception as error:
        row["refused"] = f"{type(error).__name__}: {error!s:.400}"
    return row | {"seconds": time.perf_counter() - start, "peak_kb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}
