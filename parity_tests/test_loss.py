"""`cross_entropy` against PyTorch's, value and gradient."""

from functools import partial

import jax
import numpy as np
import pytest
import torch

from jaxvision.convert.closeness import relative_error
from jaxvision.training.losses import cross_entropy


@pytest.mark.parametrize("soft", [False, True], ids=["classes", "probabilities"])
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_value_and_gradient(soft, weighted, smoothing):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(6, 5)) * np.array([[1], [1], [1], [10], [100], [1000]])  # a naive exp would overflow
    labels = rng.dirichlet(np.ones(5), 6) if soft else rng.integers(5, size=6)
    weights = rng.uniform(0.1, 3, 5) if weighted else None

    tensor = torch.tensor(logits, requires_grad=True)
    weight = torch.tensor(weights) if weighted else None
    expected = torch.nn.functional.cross_entropy(tensor, torch.tensor(labels), weight, label_smoothing=smoothing)
    expected.backward()
    with jax.enable_x64(True):
        loss = partial(cross_entropy, smoothing=smoothing, class_weights=weights)
        value, gradient = jax.jit(jax.value_and_grad(loss))(logits, labels)
    assert relative_error(value, expected.item()) < 1e-12
    assert relative_error(gradient, tensor.grad) < 1e-12


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_out_of_range_never_trains_quietly(label):
    assert np.isnan(jax.jit(cross_entropy)(np.array([[0.0, 1, 2]]), np.array([label])))
