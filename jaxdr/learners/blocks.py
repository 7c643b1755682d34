"""Sums over many rows, a cache-sized block at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

BLOCK_CELLS = 2**17
LONG_CELLS = 2**22  # up to here, the cache holds everything at once


def is_long(*arrays: Array) -> bool:
    """Whether these arrays are too large to work on whole."""
    return sum(array.size for array in arrays) > LONG_CELLS


def sum_rows(
    term: Callable[..., Array], weights: Array, arrays: tuple[Array, ...], axis: int
) -> Array:
    """`term(weights, *arrays)`, a sum over the rows on `axis` that is linear in the weights.

    On a CPU, temporaries as long as the data would be fetched from the system afresh each time.
    """
    n = weights.shape[-1]
    size = max(1024, BLOCK_CELLS * n // sum(array.size for array in (weights, *arrays)))
    if not is_long(weights, *arrays) or n <= 2 * size:
        return term(weights, *arrays)

    def block(index: Array) -> Array:
        start = jnp.minimum(index * size, n - size)
        some, *rest = (
            lax.dynamic_slice_in_dim(a, start, size, axis % a.ndim) for a in (weights, *arrays)
        )
        return term(jnp.where(start + jnp.arange(size) >= index * size, some, 0), *rest)

    def in_blocks() -> Array:
        zero = jnp.zeros_like(jax.eval_shape(block, 0))
        return lax.fori_loop(0, -(-n // size), lambda i, total: total + block(i), zero)

    return lax.platform_dependent(cpu=in_blocks, default=lambda: term(weights, *arrays))
