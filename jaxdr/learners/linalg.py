"""Batches of small positive definite matrices."""

import jax
import jax.numpy as jnp
from jax import Array, lax

BAND_ROWS = 31


def solve_positive(matrix: Array, vector: Array) -> Array:
    """Solve a batch of positive definite systems; `vector` is `[fits, ...]`."""
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    flat = vector.reshape(len(vector), -1, 1)
    return jax.scipy.linalg.cho_solve((factor, True), flat).reshape(vector.shape)


def is_positive(matrix: Array) -> Array:
    """`[fits]`, whether each matrix is positive definite."""
    return lax.linalg.cholesky(matrix, symmetrize_input=False)[:, -1, -1] > 0


def inverse_root(matrix: Array) -> Array:
    """Lower triangular matrices with `root.mT @ root` the inverse."""
    return _invert_lower(lax.linalg.cholesky(matrix, symmetrize_input=False))


def _invert_lower(lower: Array) -> Array:
    """Invert `[fits, d, d]` lower triangular matrices, a band of rows at a time.

    OpenBLAS spreads a larger triangular solve over threads that spin while they wait, which
    makes it hundreds of times slower whenever the cores are busy.
    """
    fits, d, _ = lower.shape
    bands = -(-d // BAND_ROWS)
    size = -(-d // bands)
    padding = (0, bands * size - d)
    identity = jnp.eye(bands * size, dtype=lower.dtype)
    lower = jnp.pad(lower, ((0, 0), padding, padding)) + identity.at[:d].set(0)

    def fill(band: Array, inverse: Array) -> Array:
        start = band * size
        rows = lax.dynamic_slice_in_dim(lower, start, size, axis=1)
        corner = lax.linalg.triangular_solve(
            lax.dynamic_slice_in_dim(rows, start, size, axis=2),
            jnp.broadcast_to(identity[:size, :size], (fits, size, size)),
            left_side=True,
            lower=True,
        )
        solved = corner @ (lax.dynamic_slice_in_dim(identity, start, size) - rows @ inverse)
        return lax.dynamic_update_slice_in_dim(inverse, solved, start, axis=1)

    return lax.fori_loop(0, bands, fill, jnp.zeros_like(lower))[:, :d, :d]
