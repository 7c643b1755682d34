"""Covariates as bin numbers, and the few thresholds that each round of boosting tries."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdr.core.tracing import record

MOST_BINS = 256
SAMPLE_ROWS = 4096  # quantiles come from at most this many rows
SCHEDULE_ROUNDS = 64  # the candidates repeat after this many rounds
GOLDEN = (5**0.5 - 1) / 2  # its multiples fill the unit interval most evenly


@record
class Bins:
    """Binned covariates. The split `(column, cut)` asks whether `codes[column] > cut`."""

    edges: Array  # [p, bins - 1]
    codes: Array  # [p, n] bytes
    columns: Array  # [SCHEDULE_ROUNDS, candidates]
    cuts: Array  # [SCHEDULE_ROUNDS, candidates]

    @staticmethod
    def of(x: Array, weight: Array) -> Bins:
        """Bin `x`, whose rows must be in random order if there are many."""
        p = x.shape[1]
        # About three cuts a column, and one short of a multiple of the CPU's vector width.
        candidates = max(min(16 * (p // 5 + 1), 256) - 1, 31, p)
        quantiles = _quantiles(_by_column(x), weight > 0)
        edges = quantiles[:, :-1] / 2 + quantiles[:, 1:] / 2
        return Bins(edges, encode(edges, x), *_schedule(quantiles, candidates))

    @property
    def count(self) -> int:
        """How many bins a column can have."""
        return self.edges.shape[1] + 1

    def candidates(self, turn: Array) -> tuple[Array, Array]:
        """The columns and cuts that round `turn` tries."""
        return self.columns[turn % SCHEDULE_ROUNDS], self.cuts[turn % SCHEDULE_ROUNDS]


def encode(edges: Array, x: Array) -> Array:
    """`[p, n]`, how many of its column's edges each value of `x` exceeds."""
    return lax.map(lambda pair: jnp.searchsorted(*pair).astype(jnp.uint8), (edges, _by_column(x)))


def _by_column(x: Array) -> Array:
    """`[p, n]`, with a constant standing in if there are no covariates."""
    return x.T if x.shape[1] else jnp.zeros((1, len(x)), x.dtype)


def _quantiles(columns: Array, used: Array) -> Array:
    """`[p, bins]` evenly spaced order statistics of the used rows, from least to greatest."""
    n = len(used)
    levels = np.linspace(0, 1, np.clip(n // 4, 2, MOST_BINS), dtype=np.float32)
    ranks = (levels * (used[:SAMPLE_ROWS].sum() - 1)).round().astype(jnp.int32)
    unused_last = jnp.where(used, columns, jnp.inf)
    quantiles = lax.sort(unused_last[:, :SAMPLE_ROWS], is_stable=False)[:, ranks]
    if n <= SAMPLE_ROWS:
        return quantiles
    # The sample may miss the rare level of an indicator.
    least = unused_last.min(1, keepdims=True)
    greatest = jnp.where(used, columns, -jnp.inf).max(1, keepdims=True)
    return jnp.hstack([least, jnp.minimum(quantiles[:, 1:-1], greatest), greatest])


def _schedule(quantiles: Array, candidates: int) -> tuple[Array, Array]:
    """Each round's columns and cuts: a systematic sample of the gaps between distinct values.

    A gap's chance grows with the rows tied on either side of it, up to certainty. So an indicator
    takes one slot in every round, and a continuous column gets a grid that shifts each time.
    """
    gap = quantiles[:, 1:] > quantiles[:, :-1]
    ties = lax.map(lambda values: (values[:, None] == values).sum(0, dtype=jnp.float32), quantiles)
    importance = jnp.where(gap, jnp.maximum(ties[:, 1:], ties[:, :-1]), 0).ravel()

    def fill_slots(_: Array, chance: Array) -> Array:
        return jnp.minimum(1, chance * candidates / jnp.maximum(chance.sum(), 1))

    chance = lax.fori_loop(0, 8, fill_slots, importance)
    reach = jnp.cumsum(chance)
    offsets = (0.5 + GOLDEN * np.arange(SCHEDULE_ROUNDS)[:, None]) % 1
    points = ((np.arange(candidates) + offsets) / candidates).astype(np.float32) * reach[-1]
    return jnp.divmod(jnp.searchsorted(reach[:-1], points), gap.shape[1])
