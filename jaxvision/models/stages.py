"""Reading a model's named stages, and running it on from one of them."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jaxtyping import Array

from jaxvision.models.network import Images, Network

Variables = Mapping[str, Any]


def record_stages(model: Network, variables: Variables, images: Images, **call: Any) -> OrderedDict[str, Array]:
    """Every stage's output in order, ending with the logits as "head". `call` goes to `model.apply`."""
    _, state = model.apply(variables, images, mutable=["intermediates", "batch_stats"], **call)
    return OrderedDict(state["intermediates"]["stages"])


def blank_images(model: Network, batch: int = 1) -> jax.ShapeDtypeStruct:
    """The shape and dtype of the model's input."""
    return jax.ShapeDtypeStruct((batch, *model.input_shape), jnp.float32)


def variable_shapes(model: Network) -> Variables:
    """The model's variables as shapes and dtypes. Nothing is allocated."""
    return _shapes(model)[0]


def stage_shapes(model: Network) -> OrderedDict[str, jax.ShapeDtypeStruct]:
    """Every stage's output for a batch of one, in order. Nothing is allocated."""
    return _shapes(model)[1]


def output_shape(model: Network) -> tuple[int, ...] | None:
    """Of the logits for one image, if it gives logits."""
    return getattr(stage_shapes(model).get("head"), "shape", None)


def _shapes(model: Network) -> tuple[Variables, OrderedDict[str, jax.ShapeDtypeStruct]]:
    """Models that differ only in how they run share one trace, which JAX keeps."""
    return _initialise.eval_shape(model.clone(fast=False, remat=False, frozen=()), blank_images(model))


@partial(jax.jit, static_argnums=0)
def _initialise(model: Network, images: Images) -> tuple[Variables, OrderedDict[str, Array]]:
    variables = dict(model.init(jax.random.key(0), images, mutable=True))
    return variables, variables.pop("intermediates", {}).get("stages", OrderedDict())


def replace_stage(name: str, change: Callable[[Array], Array]) -> AbstractContextManager[None]:
    """While tracing inside this context, a model passes the output of stage `name` through `change`.

    If `change` ignores its argument, the compiler drops every earlier stage.
    """

    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name == "stage" and args[0] == name:
            return method(name, change(args[1]))
        return method(*args, **kwargs)

    return nn.intercept_methods(intercept)


def flax_shapes(model: Network) -> dict[tuple[str, ...], tuple[int, ...]]:
    """The shape of every variable, by its path. No weights are allocated."""
    return {path: leaf.shape for path, leaf in flatten_dict(dict(variable_shapes(model))).items()}
