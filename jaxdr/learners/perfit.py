"""Small operations on arrays whose first axis runs over the fits of a batch."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxdr.learners.scaling import safe_divide


def dot(left: Array, right: Array) -> Array:
    """`[fits]` inner products of `[fits, outputs, d]` coefficients."""
    return (left * right).sum((1, 2))


def select[T](condition: Array, yes: T, no: T) -> T:
    """Choose between two pytrees, by a `[fits]` condition."""

    def choose(left: Array, right: Array) -> Array:
        return jnp.where(condition.reshape(-1, *[1] * (left.ndim - 1)), left, right)

    return jax.tree.map(choose, yes, no)


def target_moments(y: Array, weights: Array) -> tuple[Array, Array]:
    """`[fits, outputs, 1]` mean and standard deviation of `[..., outputs, n]` targets."""
    share = safe_divide(weights, weights.sum(1, keepdims=True))[:, None]
    centre = (share * y).sum(2, keepdims=True)
    return centre, jnp.sqrt((share * (y - centre) ** 2).sum(2, keepdims=True))
