"""`jaxvision parity`."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from jaxvision.cli.weights import SourceFlags
from jaxvision.errors import InputError, require_extra, unknown
from jaxvision.files import expanded
from jaxvision.reports.text import printable

if TYPE_CHECKING:
    from jaxvision.models.network import Network
    from jaxvision.parity.report import Report

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Flags(SourceFlags):
    """Compare a model with its PyTorch twin, stage by stage. The exit status is 1 if they part."""

    target: Annotated[tyro.conf.Positional[str | None], tyro.conf.arg(metavar="M_OR_W")] = None
    """A model's name, checked with random weights, or weights to load. Default: a narrow member of each family."""
    float64: bool = True
    """Also compare in float64, with gradients and optimiser steps. It takes 56 bytes of memory a parameter."""
    steps: int | None = None
    """Optimiser steps of the model itself. Default: 20, which a large model leaves to a narrow member of its family."""
    seed: int = 0
    """For the random images and weights."""


def run(flags: Flags) -> int:
    require_extra("torch", "torch", "Comparing with PyTorch")
    from jaxvision.convert.exporting import to_torch
    from jaxvision.convert.live.script import build_module
    from jaxvision.models import MODELS, create_model
    from jaxvision.parity.twins import narrow
    from jaxvision.ported.model import Ported
    from jaxvision.store.json_fields import read_json
    from jaxvision.store.saved_model import CONFIG

    if flags.seed < 0 or (flags.steps or 0) < 0:
        raise InputError("--seed and --steps must not be negative.")
    target = flags.target or flags.model
    if target is None:
        if flags.options():
            raise InputError("Model options need a model. Name one, as in: jaxvision parity vit_ti16 --eps 1e-5")
        members = {type(model).__name__: narrow(model) for model in MODELS.values()}
        return max([_check(f"A narrow {family}, random weights", model, flags) for family, model in members.items()])
    if target in MODELS:
        if Path(target).exists():
            log.warning(
                "Taking %s for the model's name. To check the weights at that path, write ./%s.", target, target
            )
        return _check(f"{target}, random weights", create_model(target, **flags.options()), flags)
    if target.isidentifier() and not Path(target).exists():
        raise unknown("model or path", target, MODELS)
    is_saved = (expanded(target) / CONFIG).is_file() and "program" in read_json(expanded(target) / CONFIG)
    classifier = (replace(flags, module=None) if is_saved else flags).load_from(target)
    is_own = flags.module and isinstance(classifier.model, Ported)
    module = to_torch(classifier, build_module(flags.module, flags.module_args) if flags.module and is_own else None)
    return _check(target, classifier.model, flags, (module, classifier.variables))


def _check(title: str, model: "Network", flags: Flags, weights: tuple | None = None) -> int:
    from jaxvision.models import FAMILIES
    from jaxvision.parity.compare import STEPS, compare
    from jaxvision.parity.twins import narrow, random_images, random_twin

    def check(model: "Network", weights: tuple | None, steps: int | None) -> "Report":
        module, variables = weights or random_twin(model, flags.seed)
        images = random_images(model, seed=flags.seed)
        return compare(module, model, variables, images, float64=flags.float64, steps=steps)

    print(printable(title), flush=True)
    report = check(model, weights, flags.steps)
    if report.ok and flags.float64 and flags.steps is None and report.trajectory is None and type(model) in FAMILIES:
        stand_in = check(narrow(model), None, STEPS)
        if not stand_in.ok:
            print(report, "\nA narrow member of the family, random weights", stand_in, sep="\n")
            return 1
        report.trajectory = stand_in.trajectory
        report.notes = ["The steps are those of a narrow member of the family. --steps 20 trains the model itself."]
    print(report, end="\n\n", flush=True)
    return int(not report.ok)
