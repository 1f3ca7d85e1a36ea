"""bfloat16 loses at most twice what PyTorch's autocast loses, both against float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxvision import backend
from jaxvision.convert.closeness import relative_error
from jaxvision.convert.state_dicts import to_variables
from jaxvision.layers import SelfAttention
from jaxvision.models.stages import replace_stage
from jaxvision.parity.compare import make_pair
from jaxvision.parity.twins import arrays, random_images, random_twin, repeatable
from jaxvision.training.losses import cross_entropy
from parity_tests.members import NARROW
from tests.layers.forms import as_form

BATCH, DRAWS = 8, 6


def torch_pass(pair, labels, autocast):
    module, images = pair.torch_side(np.float32, train=True)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        logits = module(images).float()
    torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels)).backward()
    grads = to_variables(pair.model, arrays((key, weights.grad) for key, weights in module.named_parameters()))
    return logits.detach().numpy(), grads["params"]


def errors(result, exact):
    """The logits' error, and the mean error of the gradients that are not truly zero."""
    tensors = list(zip(*(jax.tree.leaves(side[1]) for side in (result, exact)), strict=True))
    largest = max(np.abs(theirs).max() for _, theirs in tensors)
    grads = [relative_error(ours, theirs) for ours, theirs in tensors if np.abs(theirs).max() > 1e-4 * largest]
    return relative_error(result[0], exact[0]), np.mean(grads)


def error_ratios(model):
    """Our errors over autocast's. One ReLU on the wrong side of zero sways either, so several draws are averaged."""
    labels, reduced = np.arange(BATCH) % model.num_classes, repeatable(model).clone(dtype=jnp.bfloat16)

    @backend.jit
    def flax_pass(variables, images):
        def objective(params):
            logits, _ = reduced.apply(variables | {"params": params}, images, True, mutable=["batch_stats"])
            return cross_entropy(logits, jnp.asarray(labels)), logits

        grads, logits = jax.grad(objective, has_aux=True)(variables["params"])
        return logits, grads

    ours, theirs = [], []
    for seed in range(DRAWS):
        module, variables = random_twin(model, seed)
        pair = make_pair(module, model, variables, random_images(model, BATCH, seed))
        exact = torch_pass(pair, labels, autocast=False)
        ours.append(errors(flax_pass(variables, pair.images), exact))
        theirs.append(errors(torch_pass(pair, labels, autocast=True), exact))
    return np.mean(ours, 0) / np.mean(theirs, 0)


@pytest.mark.parametrize("name", NARROW)
def test_within_twice_autocast(name, measured):
    logits, gradients = error_ratios(NARROW[name])
    assert 0.1 < measured("bfloat16, error of the logits over autocast's", logits) < 2  # above 0.1: it is bfloat16
    assert measured("bfloat16, error of the gradients over autocast's", gradients) < 2


def test_a_coarser_activation_fails():
    with replace_stage("conv2", lambda x: jax.lax.reduce_precision(x, 8, 2)):
        assert error_ratios(NARROW["lenet5"])[0] > 2


@pytest.mark.parametrize("tokens", [50, 197])
def test_fused_attention_loses_no_more_than_the_written_out_form(tokens, measured):
    """On a GPU this is cuDNN's kernel, whose gradient needs padding at an odd length."""
    x, cotangent = np.random.default_rng(0).standard_normal((2, 3, tokens, 128), np.float32)
    variables = SelfAttention(2).init(jax.random.key(0), x, None, False)

    def results(fast, dtype):
        def attend(x):
            return as_form(fast, SelfAttention(2).apply)(variables, x.astype(dtype), None, False).astype(x.dtype)

        return backend.jit(lambda x: (attend(x), *jax.vjp(attend, x)[1](cotangent)))(x)

    sides = results(True, jnp.bfloat16), results(False, jnp.bfloat16), results(False, jnp.float32)
    for fused, plain, exact in zip(*sides, strict=True):
        ratio = np.linalg.norm(fused - exact) / np.linalg.norm(plain - exact)
        assert measured("bfloat16, error of fused attention over the written-out form's", ratio) < 2
