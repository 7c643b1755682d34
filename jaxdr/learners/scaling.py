"""Weighted moments, for learners that standardise their inputs."""

import jax.numpy as jnp
from jax import Array


def safe_divide(top: Array, bottom: Array) -> Array:
    """`top / bottom`, and zero where `bottom` is zero."""
    return jnp.where(bottom != 0, top / jnp.where(bottom != 0, bottom, 1), 0)


def standardiser(x: Array, weight: Array) -> tuple[Array, Array]:
    """Each column's centre and inverse spread, so that `(x - centre) * scale` is standard.

    `x` is `[n, p]` and `weight` is `[n]`. A constant column gets the scale zero.
    """
    share = safe_divide(weight, weight.sum())
    # Measuring from a real row keeps a constant column exactly constant under rounding.
    origin = x[jnp.argmax(weight)]
    offset = x - origin
    mean = share @ offset
    variance = share @ (offset - mean) ** 2
    varies = variance > 0
    return origin + mean, jnp.where(varies, jnp.where(varies, variance, 1) ** -0.5, 0)
