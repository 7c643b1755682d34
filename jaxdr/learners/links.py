"""From a model's scores to predictions and losses, for regression and any number of classes.

Scores have an axis of outputs before the rows, `[..., outputs, n]`, so that rows stay
contiguous. There is one output, or one per class beyond two classes.
"""

import jax
import jax.numpy as jnp
from jax import Array


def output_count(classes: int) -> int:
    """How many scores a model needs per row."""
    return classes if classes > 2 else 1


def as_outputs(y: Array, classes: int) -> Array:
    """Targets `[..., n]` as `[..., outputs, n]`, one-hot beyond two classes."""
    y = y[..., None, :]
    return (y == jnp.arange(classes)[:, None]).astype(y.dtype) if classes > 2 else y


def mean_of(scores: Array, classes: int) -> Array:
    """The inverse link: identity, logistic or softmax."""
    if classes > 2:
        return jax.nn.softmax(scores, axis=-2)
    return jax.nn.sigmoid(scores) if classes else scores


def as_predictions(scores: Array, classes: int) -> Array:
    """Scores in the form that `Learner.predict` returns."""
    mean = mean_of(scores, classes)
    return jnp.swapaxes(mean, -1, -2) if classes > 2 else mean[..., 0, :]


def row_loss(scores: Array, outputs: Array, classes: int) -> Array:
    """`[..., n]` negative log likelihood; for regression, half the squared error."""
    if classes > 2:
        return jax.nn.logsumexp(scores, axis=-2) - (outputs * scores).sum(-2)
    loss = jax.nn.softplus(scores) - outputs * scores if classes else (scores - outputs) ** 2 / 2
    return loss[..., 0, :]
