"""Several sums over the rows in one pass.

On a CPU, XLA writes out the input of an ordinary sum or product before reading it back. A
reduction of several inputs at once is fused with what computes them, and is one small kernel to
compile. It adds in sequence, so it is only accurate enough in float64.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

MOST_TERMS = 12  # beyond it, a matrix product is faster


def sums(*terms: Array) -> tuple[Array, ...]:
    """Each term summed over its last axis, once all are broadcast together."""
    terms = tuple(jnp.broadcast_arrays(*terms))
    return _fused(terms) if terms[0].dtype == jnp.float64 else tuple(t.sum(-1) for t in terms)


@jax.custom_jvp
def _fused(terms: tuple[Array, ...]) -> tuple[Array, ...]:
    def add(left: Any, right: Any) -> Any:
        return jax.tree.map(lax.add, left, right)

    return lax.reduce(terms, (0.0,) * len(terms), add, (terms[0].ndim - 1,))


@_fused.defjvp
def _fused_derivative(primals: Any, tangents: Any) -> Any:
    return _fused(*primals), tuple(tangent.sum(-1) for tangent in tangents[0])


def products(left: Array, right: Array | list[Array]) -> Array:
    """`[len(right), k]` inner products of `[n]` vectors with the rows of a `[k, n]` matrix."""
    if len(left) * len(right) > MOST_TERMS:
        return jnp.matmul(jnp.asarray(right), left.T, precision=lax.Precision.HIGHEST)
    terms = (row * vector for vector in right for row in left)
    return jnp.stack(sums(*terms)).reshape(len(right), len(left))
