"""Finding a classifier's head among its steps, and giving it a new one."""

import math
from dataclasses import replace
from typing import Any

import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxvision.layers import Dense
from jaxvision.ported.program import Program, Ref, Step, Tensor, Var, downstream


def find_heads(program: Program) -> tuple[int, ...]:
    """The linear maps to the classes that every path from the images passes last. A distilled model has two."""
    steps, heads, reached = program.steps, list[int](), {len(program.steps) - 1}
    uses = [var.path for step in steps for var in step.operands(Var)]
    for number in range(len(steps) - 1, -1, -1):
        step = steps[number]
        if number not in reached:
            continue
        if step.word in ("dense", "conv") and number in program.varying:
            weights = [x for x in step.args[1:] if x is not None]
            if not all(isinstance(x, Var) and uses.count(x.path) == 1 for x in weights) or "groups" in step.options:
                return ()
            if program.tensors[weights[0].path].shape[-1] != program.classes:
                return ()
            heads.append(number)
        elif number == 0 or any(_is_per_class(program.tensors[var.path]) for var in step.operands(Var)):
            return ()
        else:
            reached |= {ref.step for ref in step.operands(Ref)}
    is_side_by_side = all(downstream(steps, {head}).intersection(heads) == {head} for head in heads)
    return tuple(reversed(heads)) if is_side_by_side else ()


def _is_per_class(tensor: Tensor) -> bool:
    return any(length > 1 for length in tensor.shape)


def with_new_head(program: Program, variables: Any, classes: int) -> tuple[Program, dict[str, Any]]:
    """With untrained heads for so many classes. A program that has none gets one on top of its output."""
    tensors, steps, heads = dict(program.tensors), list(program.steps), program.heads
    stages = dict(program.stages)
    if not heads:
        taken = {path.split("/")[1] for path in tensors}
        name = next(name for n in range(len(taken) + 1) if (name := "new_" * n + "head") not in taken)
        kernel, bias = Var(f"params/{name}/kernel"), Var(f"params/{name}/bias")
        tensors[kernel.path] = Tensor((program.classes, classes), "float", (f"{name}.weight",), (1, 0))
        tensors[bias.path] = Tensor((classes,), "float", (f"{name}.bias",), (0,))
        stages |= {} if len(steps) - 1 in stages.values() else {"output": len(steps) - 1}
        steps.append(Step("dense", (Ref(len(steps) - 1), kernel, bias)))
        heads = (len(steps) - 1,)
    for number in downstream(tuple(steps), set(heads)):
        if (step := steps[number]).word == "reshape":
            shape = tuple(classes if length == program.classes else length for length in step.args[1])
            steps[number] = replace(step, args=(step.args[0], shape))
    leaves = flatten_dict(dict(variables), sep="/")
    for number in heads:
        paths = [x.path for x in steps[number].args[1:] if x is not None]
        blank = jax.numpy.zeros(math.prod(tensors[paths[0]].shape[:-1]))
        new = Dense(classes).init(jax.random.key(number), blank)["params"]
        for path, value in zip(paths, (new["kernel"], new["bias"]), strict=False):
            tensors[path] = tensors[path]._replace(shape=(*tensors[path].shape[:-1], classes), frozen=False)
            leaves[path] = value.reshape(tensors[path].shape)
    changed = replace(program, tensors=tensors, steps=tuple(steps), stages=stages, classes=classes, heads=heads)
    return changed, unflatten_dict(leaves, sep="/")
