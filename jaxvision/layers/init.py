"""PyTorch's initial distributions. JAX's namesakes truncate their normals or scale them differently."""

from functools import partial

from jax import random
from jax.extend.random import define_prng_impl
from jax.nn import initializers
from jax.nn.initializers import Initializer
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxvision.backend import fence

# `nn.Linear` and `nn.Conv2d`: uniform within 1 / sqrt(fan_in).
torch_default = initializers.variance_scaling(1 / 3, "fan_in", "uniform")
uniform_fan_out = initializers.variance_scaling(1 / 3, "fan_out", "uniform")
he_fan_in = initializers.variance_scaling(2, "fan_in", "normal")
he_fan_out = initializers.variance_scaling(2, "fan_out", "normal")
lecun = initializers.variance_scaling(1, "fan_in", "normal")
xavier = initializers.xavier_uniform()
normal = initializers.normal
constant = initializers.constant
zeros = initializers.zeros


def torch_default_bias(fan_in: int) -> Initializer:
    """Uniform within 1 / sqrt(fan_in), which a bias cannot read from its own shape."""
    unit = initializers.uniform(2.0)
    return lambda *args, **kwargs: (unit(*args, **kwargs) - 1) * fan_in**-0.5


_philox = partial(random.wrap_key_data, impl="philox4x32")
_FENCED_PHILOX = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: random.key_data(random.key(seed, impl="philox4x32")),
    split=lambda key, shape: random.key_data(random.split(_philox(key), shape)),
    random_bits=lambda key, width, shape: random.bits(_philox(fence(key)), shape, f"uint{width}"),
    fold_in=lambda key, data: random.key_data(random.fold_in(_philox(key), fence(data))),
    name="fenced_philox",
    tag="fenced_philox",
)


def key(seed: ArrayLike) -> PRNGKeyArray:
    """A key for `model.init` under `jit`, which draws what a Philox key does and compiles much sooner.

    Flax folds a constant into each weight's key. Fused with the draw, it would make a kernel for each weight, where
    one for each shape will do.
    """
    return random.key(seed, impl=_FENCED_PHILOX)
