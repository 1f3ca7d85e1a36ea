"""Compares a ported model with its source, whose tensors correspond one to one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
import torch

from jaxvision.convert.closeness import relative_error
from jaxvision.convert.tracing.probe import as_returned, output_of
from jaxvision.convert.tracing.verify import ENDINGS, TOLERANCE_64
from jaxvision.convert.tracing.widening import Widened
from jaxvision.parity.by_stage import Twins
from jaxvision.parity.comparison import Outputs
from jaxvision.parity.report import Bounds
from jaxvision.parity.taps import torch_taps
from jaxvision.ported.model import Ported
from jaxvision.ported.program import TRAIN


def without_chance(model: Ported) -> Ported:
    """The model in which training reaches BatchNorm only, and every parameter has a gradient."""
    program = model.program
    steps = (x if x.word == "batch_norm" else x.mapped(lambda y: y is not TRAIN and y) for x in program.steps)
    tensors = {path: tensor._replace(frozen=False) for path, tensor in program.tensors.items()}
    return model.clone(program=replace(program, steps=tuple(steps), tensors=tensors, untrainable=""))


@dataclass
class Source(Twins):
    """An inner stage's axes may lie in any order, so its values are compared sorted. A wrong order shows later."""

    # A constant that the port holds in float32 rounds at about 1e-7.
    bounds: Bounds = field(default_factory=lambda: Bounds(float64=TOLERANCE_64, trajectory=1e-5))
    ending: str | None = None

    def torch_side(self, dtype: type, train: bool) -> tuple[Any, torch.Tensor]:
        module, images = super().torch_side(dtype, train=False)
        moving = {x.scope[-1].path for x in self.model.program.steps if x.scope and x.options.get("train") is TRAIN}
        for path, layer in module.named_modules():
            layer.training = train and path in moving
        return module, images

    def run(self, dtype: type, train: bool, gradients: bool) -> tuple[dict[str, Outputs], dict[str, float]]:
        if self.ending is None:
            module, images = self.torch_side(np.float32, train=False)
            logits = torch.tensor(np.asarray(jax.jit(self.model.apply)(*self.flax_side(np.float32))))
            theirs = output_of(module, images).detach()
            gaps = [relative_error(form, theirs) for form in as_returned(logits)]
            names = ["", "sigmoid"] if len(gaps) == 2 else ["", "log_softmax", "softmax"]
            self.ending = names[int(np.argmin(gaps))]
        stages, errors = super().run(dtype, train, gradients)
        hidden = [error for name, error in errors.items() if name not in stages]  # these count for the last row
        return stages, errors | ({"head": max(errors["head"], *hidden)} if hidden else {})

    def why_not_trainable(self) -> str | None:
        return "the module returns probabilities" if self.ending in ("softmax", "sigmoid") else None

    def their_stages(self, module: Any, images: torch.Tensor) -> dict[str, torch.Tensor]:
        with Widened() if images.dtype == torch.float64 else torch.enable_grad():
            *taps, (_, logits) = torch_taps(module, images).items()
        steps, found = self.model.program.steps, dict(taps)
        ends = {name: steps[end + 1].scope for name, end in self.model.program.stages.items() if name in found}
        whole = [name for name, following in ends.items() if name not in [call.path for call in following]]
        return {name: found[name] for name in whole} | {"head": logits.reshape(len(images), -1)}

    def returned(self, logits: Any) -> Any:
        return ENDINGS[self.ending or ""](logits)

    def paired(self, ours: Mapping[str, np.ndarray], theirs: Mapping[str, np.ndarray]) -> dict[str, Outputs]:
        inner = [name for name in list(theirs)[:-1] if ours[name].size == theirs[name].size]
        stages = {n: Outputs(n, *(np.sort(x[n], None).reshape(ours[n].shape) for x in (theirs, ours))) for n in inner}
        return stages | {"head": Outputs("head", theirs["head"], ours["head"])}
