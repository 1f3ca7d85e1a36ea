"""PyTorch's initial distributions. JAX's namesakes truncate their normals or scale them differently."""

from jax.nn import initializers
from jax.nn.initializers import Initializer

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
