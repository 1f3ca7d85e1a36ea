"""All that a program may call. The module that runs programs and the printer both read this table."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxvision import layers


class Word(NamedTuple):
    """Unless `form` says otherwise, it is printed as a call of its name."""

    function: Callable[..., Any]
    form: str | None = None  # "method", an operator's symbol, or "special" for the printer's own cases
    layer: type[nn.Module] | None = None  # what holds its weights in printed source


def _named(prefix: str, home: Any, names: str, form: str | None = None) -> dict[str, Word]:
    return {prefix + name: Word(getattr(home, name), form) for name in names.split()}


def _pad(x: Any, widths: Any, mode: str = "constant", constant_values: float = 0) -> Any:
    return jnp.pad(x, widths, constant_values=constant_values) if mode == "constant" else jnp.pad(x, widths, mode)


_KINDS: dict[str, Any] = {"float": float, "int32": jnp.int32, "bool": bool}
_OPERATORS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "floor_divide": "//",
    "remainder": "%",
    "power": "**",
    "matmul": "@",
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
}

WORDS: dict[str, Word] = {
    # Layers with weights
    "conv": Word(layers.conv, layer=layers.Conv),
    "conv_transpose": Word(layers.conv_transpose, layer=layers.ConvTranspose),
    "dense": Word(layers.dense, layer=layers.Dense),
    "batch_norm": Word(layers.batch_norm, layer=layers.BatchNorm),
    "layer_norm": Word(layers.layer_norm, layer=layers.LayerNorm),
    "group_norm": Word(layers.group_norm, layer=layers.GroupNorm),
    # Our functions
    **_named("", layers, "relu gelu leaky_relu softplus clamp absolute standardize length deviation first_max"),
    **_named("", layers, "max_pool avg_pool adaptive_avg_pool resize attend dropout drop_path noise"),
    # JAX's
    **_named("nn.", nn, "sigmoid silu gelu elu selu relu6 hard_swish hard_sigmoid log_sigmoid softmax log_softmax"),
    **_named("jax.nn.", jax.nn, "mish one_hot"),
    **_named("jax.lax.", jax.lax, "rsqrt erf stop_gradient"),
    **_named("jnp.", jnp, "negative exp expm1 log log1p log2 sqrt square sin cos tanh arctan arctan2 sign floor ceil"),
    **_named("jnp.", jnp, "trunc round maximum minimum where isnan logical_and logical_or logical_not einsum"),
    **_named("jnp.", jnp, "concatenate stack split unstack broadcast_to roll flip tile repeat tril triu"),
    **_named("jnp.", jnp, "take take_along_axis full arange"),
    **_named("", jnp, "reshape transpose mean sum prod max min var cumsum argmax argmin any all", "method"),
    "jnp.pad": Word(_pad),
    "astype": Word(lambda x, kind: jnp.astype(x, _KINDS[kind]), "method"),
    **{name: Word(getattr(jnp, name), symbol) for name, symbol in _OPERATORS.items()},
    # Python's
    "index": Word(lambda x, *index: jnp.asarray(x)[index], "special"),
    "update": Word(lambda x, values, *index: jnp.asarray(x).at[index].set(values), "special"),
    "accumulate": Word(lambda x, values, *index: jnp.asarray(x).at[index].add(values), "special"),
    "either": Word(lambda train, first, second: first if train else second, "special"),
    "tuple": Word(lambda *values: values, "special"),
    "list": Word(lambda *values: list(values), "special"),
    "dict": Word(lambda keys, *values: dict(zip(keys, values, strict=True)), "special"),
}

# Tracing these takes time or memory for each row or column, so their arguments and their maps' sides are limited.
TABLED = ("max_pool", "avg_pool", "adaptive_avg_pool", "resize", "conv", "conv_transpose", "jnp.split", "jnp.pad")
LARGEST_SIDE = 8192
