"""Fixed numbers in place of random ones, so that two models can be compared in training mode."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from jaxvision.layers.dropout import Noise

DRAWS = {"bernoulli": 1.0, "uniform": 0.999, "normal": 0.5}


@contextmanager
def fixed_draws() -> Iterator[None]:
    """Inside it, dropout keeps every value and only scales it, and noise is constant."""

    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if context.method_name == "__call__" and isinstance(layer, nn.Dropout) and not layer.deterministic:
            return args[0] / (1 - layer.rate) if layer.rate < 1 else args[0] * 0
        if context.method_name == "__call__" and isinstance(layer, Noise) and args[1]:
            return jnp.full(args[0], DRAWS[layer.kind])
        return method(*args, **kwargs)

    with nn.intercept_methods(intercept):
        yield
