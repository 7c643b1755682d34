"""Covariates as bin numbers, and the few thresholds that each round of boosting tries."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdr.core.tracing import record

MOST_BINS = 256
SAMPLE_ROWS = 4096  # quantiles come from at most this many rows
SCHEDULE_ROUNDS = 64  # the candidates repeat after this many rounds
GOLDEN = (5**0.5 - 1) / 2


@record
class Bins:
    """Binned covariates. The split `(column, cut)` asks whether `codes[column] > cut`."""

    edges: Array  # [p, bins - 1]
    codes: Array  # [p, n] bytes
    columns: Array  # [SCHEDULE_ROUNDS, candidates]
    cuts: Array  # [SCHEDULE_ROUNDS, candidates]

    @staticmethod
    def of(x: Array, weight: Array, candidates: int) -> "Bins":
        """Bin `x`, whose rows must be in random order if there are many."""
        quantiles = _quantiles(x, weight > 0)
        edges = quantiles[:, :-1] / 2 + quantiles[:, 1:] / 2
        return Bins(edges, encode(edges, x), *_schedule(quantiles, candidates))


def encode(edges: Array, x: Array) -> Array:
    """`[p, n]`, how many of its column's edges each value of `x` exceeds."""
    return jax.vmap(jnp.searchsorted, (0, 1))(edges, x).astype(jnp.uint8)


def _quantiles(x: Array, used: Array) -> Array:
    """`[p, bins]` evenly spaced order statistics of the used rows, from least to greatest."""
    bins = int(np.clip(len(x) // 4, 2, MOST_BINS))
    columns = jnp.where(used, x.T, jnp.inf)
    ranks = np.linspace(0, 1, bins, dtype=np.float32) * (used[:SAMPLE_ROWS].sum() - 1)
    quantiles = lax.sort(columns[:, :SAMPLE_ROWS], is_stable=False)[:, ranks.round().astype(int)]
    if len(x) <= SAMPLE_ROWS:
        return quantiles
    # The sample may miss the rare level of an indicator.
    least, greatest = columns.min(1), jnp.where(used, x.T, -jnp.inf).max(1)
    return jnp.minimum(quantiles, greatest[:, None]).at[:, 0].set(least).at[:, -1].set(greatest)


def _schedule(quantiles: Array, candidates: int) -> tuple[Array, Array]:
    """Each round's columns and cuts: a systematic sample of the gaps between distinct values."""
    gap = quantiles[:, 1:] > quantiles[:, :-1]
    ties = (quantiles[:, :, None] == quantiles[:, None]).sum(1, dtype=jnp.float32)
    importance = jnp.where(gap, jnp.maximum(ties[:, 1:], ties[:, :-1]), 0).ravel()

    def fill_slots(_: Array, chance: Array) -> Array:
        return jnp.minimum(1, chance * candidates / jnp.maximum(chance.sum(), 1))

    chance = lax.fori_loop(0, 8, fill_slots, importance)
    reach = jnp.cumsum(chance)
    offsets = (0.5 + GOLDEN * np.arange(SCHEDULE_ROUNDS)[:, None]) % 1
    points = ((np.arange(candidates) + offsets) / candidates).astype(np.float32) * reach[-1]
    return jnp.divmod(jnp.searchsorted(reach[:-1], points), gap.shape[1])
