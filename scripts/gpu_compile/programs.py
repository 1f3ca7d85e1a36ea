"""The programs that `train`, `evaluate` and `predict` would compile on a card."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import jax
import numpy as np

from jaxvision import backend
from jaxvision.backend import inference_batch_size
from jaxvision.classifier import forward_function
from jaxvision.models import create_model
from jaxvision.training.config import TrainConfig
from jaxvision.training.devices import Devices
from jaxvision.training.evaluation import judge, lower_sweep
from jaxvision.training.inputs import read_inputs
from jaxvision.training.plan import new_plan
from jaxvision.training.programs import lower_steps, state_shapes

CLASSES = 10


def lower_all(name: str, card: Any, dtypes: Sequence[str], batch: int) -> Iterator[tuple[str, str, int, Any]]:
    """Each program's work, precision and batch, and the program. Evaluation and prediction are always float32."""
    model, devices = create_model(name), Devices([card])
    shape = (model.image_size, model.image_size, model.in_channels)
    data = (
        np.random.default_rng(0).integers(256, size=(2 * batch, *shape), dtype=np.uint8),
        np.arange(2 * batch) % CLASSES,
    )
    for dtype in dtypes:
        plan, _ = new_plan(TrainConfig(model=name, dtype=dtype, batch_size=batch), None, data)  # type: ignore[arg-type]
        inputs, state = read_inputs(plan), devices.like_each(state_shapes(plan))
        with _traced_for(card):
            lowered = lower_steps(plan, inputs, devices, state)
        yield "train", dtype, batch, lowered

    forward, row = forward_function(plan.model, "__call__", plan.preprocess), inputs.splits["val"].shape[1:]
    with _traced_for(card):
        size = inference_batch_size(10_000, plan.preprocess.size)
        evaluate = lower_sweep(judge(forward), devices, state.variables, (size, *row), np.uint8)
        predict = backend.jit(forward).lower(state.variables, devices.like((1, *row), np.uint8))
    yield "evaluate", "float32", size, evaluate
    yield "predict", "float32", 1, predict


@contextmanager
def _traced_for(card: Any) -> Iterator[None]:
    with jax.default_device(card), patch("jax.nn.dot_product_attention", _opaque_attention):
        yield


def _opaque_attention(q: jax.Array, k: jax.Array, v: jax.Array, **_: Any) -> jax.Array:
    """cuDNN's attention needs a driver even to compile. Calls that XLA cannot see into stand in for it."""

    def call(results: Any, *operands: jax.Array) -> Any:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), results)
        return jax.ffi.ffi_call("attention", shapes)(*operands)

    attend = jax.custom_vjp(lambda *qkv: call(qkv[0], *qkv))
    attend.defvjp(lambda *qkv: (y := attend(*qkv), (*qkv, y)), lambda saved, g: tuple(call(saved[:3], *saved, g)))
    return attend(q, k, v)
