"""The training loss."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxvision.errors import InputError

Labels = Int[Array, " batch"] | Float[Array, "batch classes"]  # class numbers, or probabilities as mixup makes


def cross_entropy(
    logits: Float[Array, "batch classes"],
    labels: Labels,
    *,
    smoothing: float = 0.0,
    class_weights: Float[ArrayLike, " classes"] | None = None,
) -> Float[Array, ""]:
    """`torch.nn.functional.cross_entropy` with `label_smoothing` and `weight`, averaged over the batch.

    A compiled step cannot raise, so a class number out of range, negative ones included, makes the loss NaN.
    """
    hard = jnp.issubdtype(labels.dtype, jnp.integer)
    if labels.shape != (logits.shape[:1] if hard else logits.shape):
        raise InputError(
            f"Labels must be integers of shape {list(logits.shape[:1])} or probabilities of shape "
            f"{list(logits.shape)}, not {labels.dtype} of shape {list(labels.shape)}."
        )
    targets = jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype) if hard else labels
    if hard:
        targets /= targets.sum(-1, keepdims=True)  # 0 / 0 for a number out of range
    weights = jnp.ones_like(logits[:1]) if class_weights is None else jnp.asarray(class_weights, logits.dtype)[None]
    total = optax.softmax_cross_entropy(logits, optax.smooth_labels(targets, smoothing) * weights).sum()
    # PyTorch divides by the examples' own weights for class numbers, and by their count for probabilities.
    return total / ((targets * weights).sum() if hard else len(labels))
