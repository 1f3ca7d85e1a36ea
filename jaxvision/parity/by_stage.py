"""Compares one of jaxvision's models with its twin in `torch_ref`, whose stages and tensors correspond one to one."""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax.traverse_util import flatten_dict

from jaxvision import backend
from jaxvision.convert.closeness import magnitude, relative_error
from jaxvision.convert.state_dicts import as_in_torch, torch_keys
from jaxvision.errors import InputError
from jaxvision.models.stages import Variables, record_stages
from jaxvision.parity.comparison import Outputs, Pair, count
from jaxvision.parity.twins import arrays, channels_last
from jaxvision.training.losses import cross_entropy


class Twins(Pair):
    """Gradients are those of the cross-entropy, and are compared tensor by tensor through the key table."""

    def run(self, dtype: type, train: bool, gradients: bool) -> tuple[dict[str, Outputs], dict[str, float]]:
        labels = np.arange(len(self.images)) % self.model.num_classes
        module, images = self.torch_side(dtype, train)
        with torch.set_grad_enabled(gradients):
            theirs = self.their_stages(module, images)
            their_loss = torch.nn.functional.cross_entropy(theirs["head"], torch.from_numpy(labels))
        their_grads = {}
        if gradients:
            keys, weights = zip(*module.named_parameters(), strict=True)
            found = torch.autograd.grad(their_loss, weights, materialize_grads=True)
            their_grads = arrays(zip(keys, found, strict=True))
            del weights
        reference, reference_loss = {name: channels_last(x) for name, x in theirs.items()}, their_loss.item()
        del module, theirs, their_loss  # a large model's float64 copies should not all be held at once

        def program(variables: dict[str, Any], images: Any) -> tuple[OrderedDict[str, Any], Any, Any]:
            # A model may take shortcuts when nobody watches its stages, so these logits come from a plain call.
            def objective(params: Any) -> tuple[Any, Any]:
                logits, _ = self.model.apply(variables | {"params": params}, images, train, mutable=["batch_stats"])
                logits = self.returned(logits)
                return cross_entropy(logits, jnp.asarray(labels)), logits

            params = variables["params"]
            (loss, logits), grads = (
                jax.value_and_grad(objective, has_aux=True)(params) if gradients else (objective(params), None)
            )
            return record_stages(self.model, variables, images, train=train) | {"head": logits}, loss, grads

        ours, loss, grads = jax.device_get(backend.jit(program)(*self.flax_side(dtype)))
        stages = self.paired(ours, reference)
        if not gradients:
            return stages, {}
        errors = self._tensor_errors({"params": grads}, their_grads)
        return stages, errors | {"head": max(errors.get("head", 0), relative_error(loss, reference_loss))}

    def their_stages(self, module: Any, images: torch.Tensor) -> dict[str, torch.Tensor]:
        return dict(module.stages(images))

    def returned(self, logits: Any) -> Any:
        """The logits in the form in which the module returns them."""
        return logits

    def paired(self, ours: Mapping[str, np.ndarray], theirs: Mapping[str, np.ndarray]) -> dict[str, Outputs]:
        if list(ours) != list(theirs):
            raise InputError(
                f"The two are different models: PyTorch has the stages {', '.join(theirs)}, and Flax "
                f"{', '.join(ours)}. Build both from the same name and options."
            )
        return {name: Outputs(name, theirs[name], ours[name]) for name in ours}

    def parameters(self, stage: str) -> tuple[int, int]:
        paths = [path for path, owner in self._owners.items() if owner == stage and path[0] == "params"]
        keys, leaves = set(map(torch_keys(self.model).get, paths)), flatten_dict(dict(self.variables))
        return count([x for key, x in self.module.named_parameters() if key in keys]), count([leaves[x] for x in paths])

    def drift(self, module: torch.nn.Module, variables: Variables) -> dict[str, float]:
        return self._tensor_errors(variables, arrays(module.state_dict().items()))

    @cached_property
    def _owners(self) -> dict[tuple[str, ...], str]:
        """The stage of each parameter and statistic. A statistic goes with the parameters beside it."""
        parts = self.model.parts(self.variables["params"])
        stages = {path: stage for stage, paths in parts.items() for path in paths}
        stages = {path.rpartition("/")[0]: stage for path, stage in stages.items()} | stages
        return {
            path: next((stages[x] for x in ("/".join(path[1:]), "/".join(path[1:-1]), path[1]) if x in stages), "head")
            for path in torch_keys(self.model)
            if path[0] in ("params", "batch_stats")
        }

    def _tensor_errors(self, ours: Variables, state: Mapping[str, np.ndarray]) -> dict[str, float]:
        """Each stage's worst tensor."""
        keys, leaves = torch_keys(self.model), flatten_dict(dict(ours))
        reference = {path: state[keys[path]] for path in self._owners if path in leaves}
        largest: dict[str, float] = defaultdict(float)
        for path, tensor in reference.items():
            largest[path[-1]] = max(largest[path[-1]], magnitude(tensor))
        errors: dict[str, float] = defaultdict(float)
        for path, tensor in reference.items():
            error = relative_error(as_in_torch(self.model, path, leaves[path]), tensor, largest[path[-1]])
            errors[self._owners[path]] = max(errors[self._owners[path]], error)
        return dict(errors)
