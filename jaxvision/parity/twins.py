"""One of jaxvision's models and its twin in `torch_ref`, whose stages and tensors correspond one to one."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax.traverse_util import flatten_dict

import torch_ref
from jaxvision import backend
from jaxvision.convert.recognise import REGULARISERS
from jaxvision.convert.tables import to_variables, torch_keys
from jaxvision.errors import InputError
from jaxvision.models import FAMILIES, create_model, describe
from jaxvision.models.network import Network
from jaxvision.models.stages import Variables, record_stages
from jaxvision.parity.pair import Outputs, Pair, count
from jaxvision.parity.report import magnitude, relative_error
from jaxvision.training.losses import cross_entropy


def repeatable(model: Network) -> Network:
    """`model` without dropout, frozen stages or reduced precision."""
    rates: dict[str, Any] = {rate: 0.0 for rate in REGULARISERS if hasattr(model, rate)}
    return model.clone(dtype=None, frozen=(), **rates)


def narrow(model: Network) -> Network:
    """A small member of the model's family that keeps its other options, for checks in float64."""
    changes, caps = {}, FAMILIES[type(model)].narrow
    for option, cap in {"num_classes": 10, **caps}.items():
        value = getattr(model, option) or cap
        changes[option] = tuple(map(min, value, cap)) if isinstance(cap, tuple) else min(value, cap)
    if "num_heads" in caps:  # these must divide one another, so they are set together
        changes |= caps
    name, options = describe(model)
    return create_model(name, **options | changes, fast=model.fast, remat=model.remat)


def random_twin(model: Network, seed: int = 0) -> tuple[torch_ref.Network, dict[str, Any]]:
    """The model's `torch_ref` module and its variables, with every parameter and running statistic random.

    Initial weights would hide faults: a zero head ignores the body, and unit scales and zero biases ignore layout.
    """
    name, options = describe(model)
    torch_keys(model)  # traces the model, which refuses an image size that it cannot take
    with torch.device("meta"):
        module = torch_ref.create_model(name, **options)
    generator = torch.Generator().manual_seed(seed)
    gain = 1 if FAMILIES[type(model)].residual else 2  # either way, signals keep their size
    state = {}
    for key, blank in module.state_dict().items():
        state[key] = tensor = torch.zeros_like(blank, device="cpu")
        if key.endswith("weight") and tensor.ndim > 1:
            tensor.normal_(0, (gain / tensor[0].numel()) ** 0.5, generator=generator)
        elif key.endswith(("weight", "running_var")):
            tensor.uniform_(0.5, 1.5, generator=generator)
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.1, generator=generator)
    module.load_state_dict(state, assign=True)
    return module.eval(), to_variables(model, arrays(state.items()))


def random_images(model: Network, batch: int = 2, seed: int = 0) -> np.ndarray:
    """Noise whose colour and contrast differ between images, so that they differ after global pooling too."""
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=(batch, model.image_size, model.image_size, model.in_channels))
    contrast = np.linspace(0.5, 1.5, batch)[:, None, None, None]
    return (noise * contrast + rng.normal(size=(batch, 1, 1, model.in_channels))).astype(np.float32)


def arrays(tensors: Iterable[tuple[str, Any]]) -> dict[str, np.ndarray]:
    return {key: tensor.detach().numpy() for key, tensor in tensors}


def channels_last(x: torch.Tensor) -> np.ndarray:
    return (x.permute(0, 2, 3, 1) if x.ndim == 4 else x).detach().numpy()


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
