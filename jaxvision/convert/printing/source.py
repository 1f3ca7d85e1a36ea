"""The whole of `model.py`, and the folder that holds it. It is run and checked before it is written."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxvision import backend, layers
from jaxvision.classifier import Classifier
from jaxvision.convert.closeness import relative_error
from jaxvision.convert.printing.classes import Class, class_name
from jaxvision.convert.printing.loops import looped
from jaxvision.convert.printing.statements import Body
from jaxvision.convert.printing.text import literal, wrapped
from jaxvision.convert.printing.units import Unit, divide, users_of
from jaxvision.errors import InputError
from jaxvision.files import atomic
from jaxvision.layers.lowerings import lowered
from jaxvision.models.stages import blank_images, variable_shapes
from jaxvision.ported.draws import fixed_draws
from jaxvision.ported.model import Ported
from jaxvision.ported.program import Batch, Ref
from jaxvision.store.saved_model import make_config, write_model

SOURCE = "model.py"
BOUND = 1e-4
_BATCH = 10_007  # a prime, as in tracing
Paths = dict[str, tuple[str, ...]]  # for each of the program's variables, its path in the printed model


def write_flax(classifier: Classifier, folder: Path) -> None:
    """Writes `model.py`, the weights under its names, and a config with the preprocessing and class names."""
    text, paths = print_source(classifier.model)
    script = ModuleType(__name__)
    exec(compile(text, SOURCE, "exec", dont_inherit=True), vars(script))  # our own text, of checked names and literals
    leaves = flatten_dict(dict(classifier.variables), sep="/")
    _verify(classifier.model, script.Model(), leaves, paths)
    write_model(
        folder, make_config(script.Model(), classifier.preprocess, classifier.class_names), _moved(leaves, paths)
    )
    with atomic(folder / SOURCE) as draft:
        draft.write_text(text)


def print_source(model: Ported) -> tuple[str, Paths]:
    program, results = model.program, _results(model)
    counts = {
        number: len(x) for number, x in results.items() if program.steps[number].word.endswith(("split", "unstack"))
    }
    root, users, blocks, taken = divide(program), users_of(program), list[str](), set[str]()

    def shape_of(ref: Ref) -> tuple[int | Batch, ...]:
        shape = np.shape(results[ref.step] if ref.part is None else results[ref.step][ref.part])
        return tuple(Batch(n // _BATCH) if n % _BATCH == 0 else n for n in shape)

    for units in _in_order(root):
        classes: list[Class] = []
        bodies = [Body(program, users, counts, unit) for unit in units]
        for unit, body in zip(units, bodies, strict=True):
            inputs, lines = body.lines(bodies, taken)
            call = unit, inputs, shape_of(unit.inputs[0]), looped(lines, is_only=len(units) == 1)
            if not any(other.adopt(*call) for other in classes):
                is_nameless = unit is root and unit.call.kind in ("Sequential", "Model")
                taken.add(name := "Model" if is_nameless else class_name(unit.call.kind, taken))
                classes.append(Class(name, inputs))
                classes[-1].adopt(*call)
        blocks += ["\n".join(x.source(is_root=root in x.shapes)) for x in classes]
    if program.untrainable:
        refusal = '        if train:\n            raise ValueError("This port is proven for prediction only.")\n'
        blocks[-1] = blocks[-1].replace("= False):\n", f"= False):\n{refusal}", 1)
    blocks += [f"Model = {root.constructor[0]}"] * (root.constructor[0] != "Model")
    if frozen := tuple("/".join(root.weights[f"params/{path}"][1:]) for path in model.fixed):
        blocks.append(f"# The source does not train these. Pass them to TrainState.create.\nFROZEN = {literal(frozen)}")
    blocks.append(
        'def load_variables() -> dict:\n    """What `Model().apply` takes."""\n    return variables_beside(__file__)'
    )
    code = "\n\n\n".join(blocks)
    rows = [part for line in f"{_header(model, code)}\n\n\n{code}".split("\n") for part in wrapped(line)]
    return "\n".join(rows) + "\n", root.weights


def _header(model: Ported, body: str) -> str:
    code, (height, width, channels) = re.sub(r'"[^"\n]*"', "", body), model.input_shape
    ours = [name for name in layers.__all__ if re.search(rf"(?<![\w.]){name}\(", code)]
    imports = ["import flax.linen as nn", "import jax", *["import jax.numpy as jnp"] * ("jnp." in code), ""]
    listed = f"from jaxvision.layers import {', '.join(ours)}"
    if len(listed) > 120:
        listed = "\n".join(["from jaxvision.layers import (", *(f"    {name}," for name in ours), ")"])
    return "\n".join(
        [
            '"""A PyTorch model in Flax.\n',
            f"It was verified on images of shape [batch, {height}, {width}, {channels}], channels last:\n",
            '    output = Model().apply(load_variables(), images)\n"""\n',
            *imports,
            *[listed] * bool(ours),
            "from jaxvision.store.printed import variables_beside",
        ]
    )


def _results(model: Ported) -> dict[int, Any]:
    """The shape of each step's result."""

    def run(variables: Any, images: Any) -> dict[int, Any]:
        values: Any = model.clone(fast=False).apply(variables, images, False, method="run")
        return {number: values[number] for number in range(len(model.program.steps))}

    return jax.eval_shape(run, variable_shapes(model), blank_images(model, _BATCH))


def _in_order(root: Unit) -> Iterator[list[Unit]]:
    """The calls of one class at a time, each after the calls that it makes."""

    def below(unit: Unit) -> list[Unit]:
        return [x for item in unit.items if isinstance(item, Unit) for x in below(item)] + [unit]

    waiting = below(root)
    while waiting:
        ready = [x for x in waiting if all(item.constructor for item in x.items if isinstance(item, Unit))]
        blocked = {x.call.kind for x in waiting if x not in ready and x is not root}
        kind = next((x for x in ready if x.call.kind not in blocked), ready[0]).call.kind
        yield [x for x in ready if x.call.kind == kind]
        waiting = [x for x in waiting if not x.constructor]


def _moved(leaves: dict[str, Any], paths: Paths) -> dict[str, Any]:
    return unflatten_dict({new: leaves[old] for old, new in paths.items() if old in leaves})


def _verify(model: Ported, printed: nn.Module, leaves: dict[str, Any], paths: Paths) -> None:
    """With every parameter nudged, so that none hides another: outputs in both modes, and the new statistics."""
    random = np.random.default_rng(0)
    images = random.standard_normal(blank_images(model, 2).shape, np.float32)

    def nudged(x: Any) -> Any:
        return x + (float(np.std(x)) or 0.1) / 4 * random.standard_normal(x.shape, np.float32)

    leaves = {path: nudged(np.asarray(x)) if path.startswith("params/") else x for path, x in leaves.items()}

    def both(leaves: dict[str, Any], images: Any, train: bool) -> list[Any]:
        settings: Any = {"train": train, "mutable": ["batch_stats"], "rngs": {"dropout": jax.random.key(0)}}
        with lowered(False), fixed_draws(), jax.default_matmul_precision("highest"):
            output, moved = model.apply(unflatten_dict(leaves, sep="/"), images, **settings)
            theirs = printed.apply(_moved(leaves, paths), images, **settings)
        return [jax.tree.leaves(x) for x in (theirs, (output, _moved(flatten_dict(moved, sep="/"), paths)))]

    for train in (False, True)[: 1 if model.program.untrainable else 2]:
        found, wanted = backend.jit(partial(both, train=train))(leaves, images)
        error = max(
            relative_error(np.asarray(a, float), np.asarray(b, float)) for a, b in zip(found, wanted, strict=True)
        )
        if not error <= BOUND:
            raise InputError(f"The printed source is off by {error:.1e} (bound {BOUND:.0e}), so nothing was written.")
