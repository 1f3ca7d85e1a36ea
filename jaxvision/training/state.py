"""Everything that a training step reads and writes, as one pytree."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from jaxvision.errors import unknown


class TrainState(struct.PyTreeNode):
    """All that a training step reads and writes, as one pytree. `create` makes the first.

    A step donates its state, so only the state that it returns stays readable.

    Examples:
        >>> variables = {"params": {"body": np.ones(3), "head": np.ones(2)}}
        >>> state = jv.TrainState.create(variables, optax.sgd(0.1), jax.random.key(0), frozen=("body",))
        >>> list(state.params), sorted(state.variables["params"])
        (['head'], ['body', 'head'])
    """

    step: Int[Array, ""]
    params: PyTree  # what the optimiser updates
    frozen: PyTree  # the other parameters: they get no gradient and no optimiser state
    collections: PyTree  # the other variable collections, such as "batch_stats"
    opt_state: optax.OptState
    key: PRNGKeyArray  # never advanced: each step folds its own number into it

    @classmethod
    def create(
        cls,
        variables: Mapping[str, Any],
        optimizer: optax.GradientTransformation,
        key: PRNGKeyArray,
        *,
        frozen: tuple[str, ...] = (),
    ) -> Self:
        """Copies `variables` and `key`, so that yours survive donation. `frozen` names parameters or groups of
        them, as in "layer1" or "layer1/0/conv1/kernel".
        """
        groups = {path: set(accumulate(path, "{}/{}".format)) for path in flatten_dict(dict(variables["params"]))}
        for name in set(frozen).difference(*groups.values()):
            raise unknown("frozen parameter", name, variables["params"])

        def build(variables: Mapping[str, Any], key: PRNGKeyArray) -> Any:
            variables, key = jax.tree.map(jnp.copy, (variables, key))
            leaves = flatten_dict(dict(variables["params"]))
            still = {path: leaves.pop(path) for path in groups if not groups[path].isdisjoint(frozen)}
            params = unflatten_dict(leaves)
            return cls(
                step=jnp.zeros((), jnp.int32),
                params=params,
                frozen=unflatten_dict(still),
                collections={name: value for name, value in variables.items() if name != "params"},
                opt_state=optimizer.init(params),
                key=key,
            )

        # One program instead of one per shape. Under an outer `jit`, nothing is really copied.
        return jax.jit(build)(variables, key)

    @property
    def variables(self) -> dict[str, Any]:
        """What `model.apply` takes."""
        return {"params": unflatten_dict(flatten_dict(self.frozen) | flatten_dict(self.params)), **self.collections}

    @property
    def size(self) -> int:
        """How many numbers the variables hold."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.variables))
