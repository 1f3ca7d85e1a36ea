"""From a state dict to Flax variables and back, by the family's table."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxvision.convert.families import converter_of
from jaxvision.models import Network
from jaxvision.models.stages import Variables, flax_shapes
from jaxvision.ported.model import Ported
from jaxvision.store.tensors import State, check_shapes, owned

LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
KERNEL_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}  # Flax's axes, in terms of PyTorch's


def torch_keys(model: Network) -> dict[tuple[str, ...], str]:
    """The state-dict key of every variable, by its path: `("params", "fc1", "kernel")` to `"classifier.0.weight"`."""
    if isinstance(model, Ported):
        return {tuple(path.split("/")): x.keys[0] for path, x in model.program.tensors.items() if x.keys}
    table = converter_of(model).table(model)
    return {
        path: table.get("/".join(path[1:])) or table["/".join(path[1:-1])] + LEAVES[path[-1]]
        for path in flax_shapes(model)
    }


def torch_shapes(model: Network) -> dict[str, tuple[int, ...]]:
    """The shape of every tensor of the model's state dict, BatchNorm's counters aside."""
    shapes = flax_shapes(model)
    return {
        key: tuple(shapes[path][axis] for axis in np.argsort(_axes(model, path, len(shapes[path]))))
        for path, key in torch_keys(model).items()
    }


def to_variables(model: Network, state: Mapping[str, np.ndarray], copy: Callable[[Any], Any] = owned) -> dict[str, Any]:
    """Flax variables from a state dict with torchvision's keys: copies, made by `copy`, of the same dtype.

    Parameters alone, such as gradients, give `{"params": ...}` alone.
    """
    keys, shapes = torch_keys(model), torch_shapes(model)
    state = {key: x for key, x in state.items() if key in shapes or not key.endswith(".num_batches_tracked")}
    if not any(key in state for path, key in keys.items() if path[0] != "params"):
        keys = {path: key for path, key in keys.items() if path[0] == "params"}
    check_shapes(state, {key: shapes[key] for key in keys.values()})
    return unflatten_dict(
        {path: copy(state[key].transpose(_axes(model, path, state[key].ndim))) for path, key in keys.items()}
    )


def to_state_dict(model: Network, variables: Variables) -> State:
    """The inverse of `to_variables`, as NumPy copies. BatchNorm's batch counters, which Flax lacks, are zero."""
    keys, state = torch_keys(model), {}
    leaves = flatten_dict(dict(variables))
    wanted = {"/".join(path): shape for path, shape in flax_shapes(model).items() if path[0] in variables}
    check_shapes({"/".join(path): leaf for path, leaf in leaves.items()}, wanted)
    for path, leaf in ((path, leaf) for path, leaf in leaves.items() if path in keys):
        state[keys[path]] = owned(as_in_torch(model, path, leaf))
        if isinstance(model, Ported):
            state |= dict.fromkeys(model.program.tensors["/".join(path)].keys, state[keys[path]])
        elif path[-1] == "var":
            state[keys[path].replace("running_var", "num_batches_tracked")] = np.zeros((), np.int64)
    return state


def as_in_torch(model: Network, path: tuple[str, ...], leaf: Any) -> np.ndarray:
    """A view of one variable, with PyTorch's axes."""
    return np.asarray(leaf).transpose(np.argsort(_axes(model, path, leaf.ndim)).tolist())


def _axes(model: Network, path: tuple[str, ...], ndim: int) -> tuple[int, ...]:
    if isinstance(model, Ported):
        return model.program.tensors["/".join(path)].axes
    return KERNEL_AXES[ndim] if path[-1] == "kernel" else tuple(range(ndim))
