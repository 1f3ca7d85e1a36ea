"""Any PyTorch module and any Linen module, such as a user's own port."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax.traverse_util import flatten_dict

from jaxvision import backend
from jaxvision.convert.closeness import magnitude, relative_error
from jaxvision.models.network import Network
from jaxvision.models.stages import Variables
from jaxvision.parity.comparison import Outputs, Pair, count
from jaxvision.parity.partners import Match, match
from jaxvision.parity.report import Bounds
from jaxvision.parity.taps import OUTPUT, flax_mode, flax_taps, torch_taps, train_switches


@dataclass
class Port(Pair):
    """The layouts of the weights are unknown, so gradients are compared at each submodule's output instead."""

    # Sound ports often keep a float32 constant or a float32 softmax, which rounds at about 1e-7.
    bounds: Bounds = field(default_factory=lambda: Bounds(float64=1e-6, trajectory=1e-5))
    mapping: Mapping[str, str] | None = None
    partners: dict[str, Match] = field(default_factory=dict)

    def mode(self, train: bool) -> AbstractContextManager[None]:
        return flax_mode(self.model, train and self._has_training_mode)

    def torch_side(self, dtype: type, train: bool) -> tuple[Any, torch.Tensor]:
        return super().torch_side(dtype, train and self._has_training_mode)

    def run(self, dtype: type, train: bool, gradients: bool) -> tuple[dict[str, Outputs], dict[str, float]]:
        module, images = self.torch_side(dtype, train)
        with torch.set_grad_enabled(gradients):
            taps = torch_taps(module, images.requires_grad_().clone())
        theirs = {name: x.detach().numpy() for name, x in taps.items()}
        variables, inputs = self.flax_side(dtype)
        staged = isinstance(self.model, Network) and self.mapping is not None

        def record(variables: Variables, inputs: Any, shifts: Any) -> Any:
            with self.mode(train):
                return flax_taps(self.model, variables, inputs, shifts, staged)

        ours = jax.device_get(backend.jit(record)(variables, inputs, {}))
        # Our own layer names are no evidence: somebody else's `fc1` may well be another layer.
        by_name = not isinstance(self.model, Network)
        self.partners = self.partners or match(theirs, ours, self.mapping, by_name, self._same_size)
        stages = {
            name: Outputs(p.torch_name, theirs[p.torch_name].transpose(p.axes), ours[name])
            for name, p in self.partners.items()
        }
        if not gradients:
            return stages, {}

        # The loss is a random weighting of the outputs, which suits any kind of output.
        weighting: np.ndarray = np.random.default_rng(0).normal(size=theirs[OUTPUT].shape).astype(dtype)
        inner = {name: p for name, p in self.partners.items() if name != OUTPUT and taps[p.torch_name].requires_grad}
        if not (inner and taps[OUTPUT].requires_grad):
            return stages, {}
        wanted = [taps[p.torch_name] for p in inner.values()]
        found = torch.autograd.grad(taps[OUTPUT], wanted, torch.from_numpy(weighting), materialize_grads=True)
        reference = {name: g.numpy().transpose(p.axes) for (name, p), g in zip(inner.items(), found, strict=True)}

        def objective(shifts: Any, variables: Variables, inputs: Any) -> Any:
            return jnp.vdot(record(variables, inputs, shifts)[OUTPUT], weighting.transpose(self.partners[OUTPUT].axes))

        shifts = {name: np.zeros_like(ours[name]) for name in inner}
        grads = backend.jit(jax.grad(objective))(shifts, variables, inputs)
        largest = max(map(magnitude, reference.values()))
        return stages, {name: relative_error(grads[name], reference[name], largest) for name in inner}

    def parameters(self, stage: str) -> tuple[int, int]:
        return self._torch_count(self.partners[stage].torch_name), self._flax_count(stage)

    def why_not_trainable(self) -> str | None:
        ours = _sorted(jax.tree.leaves(self.variables.get("params")))
        theirs = _sorted([weights.detach().cpu().double() for weights in self.module.parameters()])
        if not ours.size or relative_error(ours, theirs) > 1e-6:
            return "the two sides do not hold the same parameters, so equal steps would move them apart"
        try:
            with self.mode(True):
                result, _ = jax.eval_shape(partial(self.model.apply, mutable=True), self.variables, self.images)
        except flax.errors.InvalidRngError:
            return "the Flax model draws random numbers in training, outside `nn.Dropout`"
        return None if hasattr(result, "shape") else "the Flax model returns more than its logits"

    def drift(self, module: torch.nn.Module, variables: Variables) -> dict[str, float]:
        trained = Port(module, self.model, variables, self.images, mapping=self.mapping, partners=self.partners)
        stages, _ = trained.run(np.float64, train=True, gradients=False)
        errors = {name: relative_error(stage.ours, stage.reference) for name, stage in stages.items()}
        statistics = flatten_dict(dict(variables.get("batch_stats", {})), sep="/")
        layers: dict[str, Any] = dict(module.named_modules())
        biased = 0.0
        for name, partner in self.partners.items():
            layer: Any = layers.get(partner.torch_name)
            if {f"{name}/mean", f"{name}/var"} <= statistics.keys() and hasattr(layer, "running_mean"):
                errors[name] = max(errors[name], relative_error(statistics[f"{name}/mean"], layer.running_mean))
                biased = max(biased, relative_error(statistics[f"{name}/var"], layer.running_var))
        if biased > self.bounds.trajectory:
            self.notes.append(
                f"Running variances drift by {biased:.1e}, which is not counted: flax.linen.BatchNorm keeps the "
                "biased variance and cannot be told otherwise. jaxvision.layers.BatchNorm keeps PyTorch's."
            )
        return errors

    @property
    def _has_training_mode(self) -> bool:
        return "batch_stats" in self.variables and bool(train_switches(self.model, True))

    def _same_size(self, torch_name: str, flax_name: str) -> bool:
        return self._torch_count(torch_name) == self._flax_count(flax_name) > 0

    def _torch_count(self, name: str) -> int:
        return count(list(self.module.get_submodule("" if name == OUTPUT else name.partition("#")[0]).parameters()))

    def _flax_count(self, name: str) -> int:
        tree = self.variables.get("params", {})
        for part in () if name == OUTPUT else name.partition("#")[0].split("/"):
            tree = tree.get(part, {})
        return count(tree)


def _sorted(tensors: list[Any]) -> np.ndarray:
    """All the values, in an order that no layout affects."""
    return np.sort(np.concatenate([np.zeros(0), *(np.asarray(tensor, np.float64).ravel() for tensor in tensors)]))
