"""jaxvision's side of the step benchmark: the public train step and a `Classifier`'s forward pass."""

import json
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxvision as jv
from jaxvision.backend import compile_aside, jit, loops_on_device, return_freed_memory, training_dtype
from jaxvision.layers import init
from jaxvision.models.stages import blank_images
from jaxvision.summary import forward_flops
from scripts.benchmark.worker import Case, Side


def prepare(case: Case, mode: str) -> Side:
    """`mode` is "jax", or "jax-float32" to run in float32 whatever precision the other side uses."""
    assert jax.default_backend() == case.device, f"JAX runs on the {jax.default_backend()}"
    model, weights = _model(case, "float32" if mode == "jax-float32" else case.dtype)
    random = np.random.default_rng(0)
    images = jnp.asarray(random.standard_normal(blank_images(model, case.batch).shape, np.float32))
    labels = jnp.asarray(random.integers(10, size=case.batch, dtype=np.int32))
    optimizer = optax.adam(1e-5)

    def draw() -> Any:
        return model.init(init.key(0), images[:1])

    def device_bytes() -> int:
        return jax.devices()[0].memory_stats()["peak_bytes_in_use"]

    if case.work == "infer":
        classifier = jv.Classifier(model, weights or jit(draw)())
        return Side(lambda: classifier(images), jax.block_until_ready, device_bytes, fresh_memory=True)

    create = jit(lambda given: jv.TrainState.create(given or draw(), optimizer, jax.random.key(0)))
    traced = create.trace(weights)
    state, creating = traced.out_info, compile_aside(traced.lower())  # beside the step, as the command does
    step: Any = jv.make_train_step(model, optimizer)
    count = sum(x.size for x in jax.tree.leaves(state.params))
    steps = (25 if count < 1e6 else 3) if loops_on_device(count, model.fast) and not case.own_loop else 1
    if steps > 1:  # as the training loop does
        one = step
        step = jax.jit(lambda state, x, y: jax.lax.scan(lambda s, batch: one(s, *batch), state, (x, y)))
        images, labels = jnp.stack([images] * steps), jnp.stack([labels] * steps)
    step = (
        (step if case.own_loop else jit(step, single_rows=False, donate_argnums=0))
        .lower(state, images, labels)
        .compile()
    )
    state = creating.result()(weights)
    return_freed_memory()

    def run() -> Any:
        nonlocal state
        state, metrics = step(state, images, labels)
        return metrics

    return Side(run, jax.block_until_ready, device_bytes, steps, fresh_memory=True)


def _model(case: Case, dtype: str) -> tuple[Any, Any]:
    """The model and, if it is a port, its weights."""
    if not case.port:
        return jv.create_model(case.model, **case.options, dtype=dtype), None
    classifier = jv.load(case.port, dtype=dtype)
    return classifier.model, classifier.variables


def facts(case: Case) -> dict[str, Any]:
    flops = forward_flops(_model(case, "float32")[0]) * (3 if case.work == "train" else 1)
    return {"version": f"jax {jax.__version__}", "flops_per_image": flops}


def matrix_rate(dtype: str) -> float:
    """FLOP/s of a large matrix product: the limit of any direct method."""
    n = 2048 if jax.default_backend() == "cpu" else 8192
    a = jax.random.normal(jax.random.key(0), (n, n), dtype)
    product = jax.jit(lambda a: jnp.dot(a, a, precision="highest", preferred_element_type=jnp.float32))
    times = []
    for _ in range(10):
        start = time.perf_counter()
        jax.block_until_ready([product(a) for _ in range(3)])
        times.append((time.perf_counter() - start) / 3)
    return 2 * n**3 / min(times)


if __name__ == "__main__":
    rates = {dtype: matrix_rate(dtype) for dtype in ("float32", "bfloat16")}
    machine = {"device": jax.default_backend(), "kind": jax.devices()[0].device_kind}
    print(json.dumps(machine | {"training_dtype": training_dtype(), "matrix_rate": rates}))
