"""The training step."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, Shaped

from jaxvision.models.modes import mode
from jaxvision.training.losses import Labels, cross_entropy
from jaxvision.training.state import TrainState

Batch = Shaped[Array, "batch height width channels"]
Loss = Callable[[Float[Array, "batch classes"], Labels], Float[Array, ""]]
Transform = Callable[[PRNGKeyArray, Batch, Labels], tuple[Batch, Labels]]
Metrics = dict[str, Float[Array, ""]]


def make_train_step(
    model: nn.Module,
    optimizer: optax.GradientTransformation,
    *,
    loss: Loss = cross_entropy,
    transform: Transform | None = None,
) -> Callable[[TrainState, Batch, Labels], tuple[TrainState, Metrics]]:
    """Makes the step that `train` runs, for a loop of your own.

    Args:
        model: a Linen module that maps images to logits. It is called with `train=True` if it takes that argument.
        optimizer: any optax optimiser. One that takes extra arguments gets the loss as `value`.
        loss: maps logits and labels to a scalar.
        transform: maps `(key, images, labels)` to `(images, labels)` inside the compiled step, for augmentation
            and for turning uint8 images into floats.

    Returns:
        A jitted `step(state, images, labels) -> (state, {"loss", "accuracy"})` that donates its state.

    Examples:
        >>> model, optimizer, images = jv.create_model("lenet5"), optax.sgd(0.1), np.ones((4, 32, 32, 1), np.float32)
        >>> state = jv.TrainState.create(jax.jit(model.init)(jax.random.key(0), images), optimizer, jax.random.key(1))
        >>> state, metrics = jv.make_train_step(model, optimizer)(state, images, np.arange(4))
        >>> int(state.step), sorted(metrics)
        (1, ['accuracy', 'loss'])
    """
    optimizer = optax.with_extra_args_support(optimizer)
    training = mode(model, train=True)

    def step(state: TrainState, images: Batch, labels: Labels) -> tuple[TrainState, Metrics]:
        transform_key, dropout_key = jax.random.split(jax.random.fold_in(state.key, state.step))
        if transform is not None:
            images, labels = transform(transform_key, images, labels)

        def objective(params: PyTree) -> tuple[Array, tuple[Array, PyTree]]:
            variables = state.replace(params=params).variables
            rngs, mutable = {"dropout": dropout_key}, list(state.collections)
            logits, collections = model.apply(variables, images, **training, rngs=rngs, mutable=mutable)
            return loss(logits, labels), (logits, collections)

        (value, (logits, collections)), grads = jax.value_and_grad(objective, has_aux=True)(state.params)
        updates, opt_state = optimizer.update(grads, state.opt_state, state.params, value=value)
        params = optax.apply_updates(state.params, updates)
        state = state.replace(step=state.step + 1, params=params, collections=collections, opt_state=opt_state)
        hits = logits.argmax(-1) == (labels if labels.ndim == 1 else labels.argmax(-1))
        return state, {"loss": value, "accuracy": hits.mean(dtype=jnp.float32)}

    return jax.jit(step, donate_argnums=0)
