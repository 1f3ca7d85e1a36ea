"""Compares one of jaxvision's models with its twin in `torch_ref`, whose stages and tensors correspond one to one."""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax.traverse_util import flatten_dict

from jaxvision import backend
from jaxvision.convert.state_dicts import to_variables, torch_keys
from jaxvision.errors import InputError
from jaxvision.models.stages import Variables, record_stages
from jaxvision.parity.comparison import Outputs, Pair, count
from jaxvision.parity.report import magnitude, relative_error
from jaxvision.parity.twins import arrays, channels_last
from jaxvision.training.losses import cross_entropy


class Twins(Pair):
    """Gradients are those of the cross-entropy, and are compared tensor by tensor through the key table."""

    def run(self, dtype: type, train: bool, gradients: bool) -> tuple[dict[str, Outputs], dict[str, float]]:
        labels = np.arange(len(self.images)) % self.model.num_classes
        module, images = self.torch_side(dtype, train)
        with torch.set_grad_enabled(gradients):
            theirs = dict(module.stages(images))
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
                return cross_entropy(logits, jnp.asarray(labels)), logits

            params = variables["params"]
            (loss, logits), grads = (
                jax.value_and_grad(objective, has_aux=True)(params) if gradients else (objective(params), None)
            )
            return record_stages(self.model, variables, images, train=train) | {"head": logits}, loss, grads

        ours, loss, grads = jax.device_get(backend.jit(program)(*self.flax_side(dtype)))
        if list(ours) != list(reference):
            raise InputError(
                f"The two are different models: PyTorch has the stages {', '.join(reference)}, and Flax "
                f"{', '.join(ours)}. Build both from the same name and options."
            )
        stages = {name: Outputs(name, reference[name], ours[name]) for name in ours}
        if not gradients:
            return stages, {}
        errors = self._tensor_errors({"params": grads}, their_grads)
        return stages, errors | {"head": max(errors["head"], relative_error(loss, reference_loss))}

    def parameters(self, stage: str) -> tuple[int, int]:
        keys = {key for path, key in torch_keys(self.model).items() if path[1] == stage}
        theirs = [weights for key, weights in self.module.named_parameters() if key in keys]
        return count(theirs), count(self.variables["params"].get(stage))

    def drift(self, module: torch.nn.Module, variables: Variables) -> dict[str, float]:
        return self._tensor_errors(variables, arrays(module.state_dict().items()))

    def _tensor_errors(self, ours: Variables, state: Mapping[str, np.ndarray]) -> dict[str, float]:
        """Each stage's worst tensor."""
        reference, leaves = flatten_dict(to_variables(self.model, state, copy=np.asarray)), flatten_dict(dict(ours))
        largest: dict[str, float] = defaultdict(float)
        for path, tensor in reference.items():
            largest[path[-1]] = max(largest[path[-1]], magnitude(tensor))
        errors: dict[str, float] = defaultdict(float)
        for path, tensor in reference.items():
            errors[path[1]] = max(errors[path[1]], relative_error(leaves[path], tensor, largest[path[-1]]))
        return dict(errors)
