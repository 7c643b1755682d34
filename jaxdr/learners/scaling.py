"""Weighted moments, for learners that standardise their inputs."""

import jax.numpy as jnp
from jax import Array

from jaxdr.learners.blocks import sum_rows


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
    mean = sum_rows(lambda share, x: share @ (x - origin), share, (x,), axis=0)
    variance = sum_rows(lambda share, x: share @ (x - origin - mean) ** 2, share, (x,), axis=0)
    varies = variance > 0
    return origin + mean, jnp.where(varies, jnp.where(varies, variance, 1) ** -0.5, 0)
