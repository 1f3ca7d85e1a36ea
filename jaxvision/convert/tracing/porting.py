"""Ports a module as a program, and proves the port or refuses it."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxvision.convert.tracing import verify
from jaxvision.convert.tracing.assemble import finished, merged, tidied
from jaxvision.convert.tracing.capture import Capture, capture
from jaxvision.convert.tracing.probe import Probe
from jaxvision.convert.tracing.tensors import Tensors
from jaxvision.convert.tracing.translate import translate
from jaxvision.convert.tracing.verify import LEAST_SPREAD, TOLERANCE, TOLERANCE_64, Finding
from jaxvision.errors import InputError, some
from jaxvision.ported.model import Ported
from jaxvision.ported.program import Program, Var
from jaxvision.store.programs import MOST_STEPS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Traced:
    """A program that is not verified yet."""

    program: Program
    tensors: Tensors
    endings: tuple[str, str]  # of a classifier, in evaluation and in training


@dataclass(frozen=True)
class Port:
    model: Ported
    variables: dict[str, Any]
    findings: dict[str, Finding]  # with "own" and with "random" weights, and in "training"


def capture_evaluation(probe: Probe) -> Capture:
    return capture(probe.module, tuple(probe.images.shape[1:]), probe.pick, training=False)


def trace(probe: Probe, evaluation: Capture | None = None) -> Traced:
    """What cannot be ported in training mode leaves a program that may only predict."""
    tensors, (channels, height, width) = Tensors(probe.module), probe.images.shape[1:]
    steps, ending = translate(evaluation or capture_evaluation(probe), tensors, probe.is_classifier)
    steps, untrainable, other_ending = tidied(steps), "", ""
    try:
        training = capture(probe.module, (channels, height, width), probe.pick, training=True)
        other_steps, other_ending = translate(training, tensors, probe.is_classifier)
        steps = tidied(merged(tidied(other_steps), steps))
    except InputError as error:
        untrainable = f"In training mode: {error}"
    if len(steps) > MOST_STEPS:
        raise InputError(f"It takes {len(steps):,} steps, past the limit of {MOST_STEPS:,}. Port a part of it.")
    table = tensors.keep({var.path for step in steps for var in step.operands(Var)})
    classes = verify.reference(probe, probe.images[:2])[0].shape[1] if probe.is_classifier else 0
    if ending == "sigmoid" and classes > 1:
        raise InputError(
            "It ends in a sigmoid for each of several labels, and a classifier picks one. Use jaxvision.port."
        )
    name = type(probe.module).__name__
    program = Program(
        name, (height, width, channels), table, tuple(steps), classes=classes, untrainable=untrainable[:2000]
    )
    return Traced(finished(program), tensors, (ending, other_ending))


def prove(probe: Probe, traced: Traced, training: bool = True) -> Port:
    """Compares three times, and uses up the probe.

    Its own weights show that these very numbers arrived. Random ones show that the two are the same function, in
    evaluation and then in training.
    """
    program, tensors, images = traced.program, traced.tensors, probe.images
    model, variables = Ported.of(program), verify.variables_of(tensors)
    compare, expected = verify.predictor(model, traced.endings[0]), verify.reference(probe, images)
    if not all(np.isfinite(x).all() for x in expected):
        raise InputError("Its output is not finite, so nothing can be verified. Check its weights for NaN.")
    findings = {"own": _checked(compare, variables, images, expected)}
    if alone := verify.differs_alone(probe, expected):
        _checked(compare, variables, images[:1], alone)

    expected = verify.with_random_weights(probe, tensors)
    if np.isfinite(verify.spread_of(expected)):
        findings["random"] = _checked(compare, verify.variables_of(tensors), images, expected)
    if program.classes > 1 and not traced.endings[0] and expected[0].min() >= 0 and np.allclose(expected[0].sum(1), 1):
        raise InputError("It returns probabilities that no last softmax made, so it has no logits. Use jaxvision.port.")

    if training and not program.untrainable:
        try:
            findings["training"] = found = verify.compare_training(probe, tensors, model, traced.endings[1])
            if not found.error <= TOLERANCE_64:
                raise InputError(
                    f"In training, {found.worst} differs by {found.error:.1e}, as it does behind a custom "
                    "autograd.Function or a backward hook, which a trace cannot see. Take that out of the module."
                )
        except InputError as error:
            model = Ported.of(replace(program, untrainable=str(error)))
    bounds = {"training": TOLERANCE_64}
    if not any(x.spread > LEAST_SPREAD * bounds.get(name, TOLERANCE) for name, x in findings.items()):
        raise InputError("Its output hardly depends on its input, so nothing can be verified. Check its forward pass.")
    _announce(model.program, findings)
    return Port(model, variables, findings)


def _checked(compare: Any, *arguments: Any) -> Finding:
    advice = "It may depend on the batch size, on 16-bit rounding or on something outside PyTorch's operators."
    try:
        found: Finding = compare(*arguments)
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(f"Its trace does not run on another batch ({error!s:.200}). {advice}") from error
    if not found.error <= TOLERANCE:
        raise InputError(f"Its port's output differs by {found.error:.1e}, over the {TOLERANCE:.0e} allowed. {advice}")
    return found


def _announce(program: Program, findings: dict[str, Finding]) -> None:
    unused = [
        x.keys[0] for path, x in program.tensors.items() if path.startswith("unused/") and path.endswith("weight")
    ]
    if unused:
        log.warning("Skipped %s: the output does not depend on them. They are kept, but never trained.", some(unused))
    modes = "in evaluation" + " and in training" * ("training" in findings and not program.untrainable)
    height, width, _ = program.input
    error = findings["own"].error
    log.info("Verified against the module at %d x %d pixels, %s: relative error %.1e.", height, width, modes, error)
    if program.untrainable:
        log.warning("This port can predict, and will refuse to train. %s", program.untrainable)
