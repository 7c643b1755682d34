"""Balanced folds from a key, for many repeats at once."""

from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdr.core.tracing import HostOrDevice, compiled, record, static

# Each round decouples any two rows with probability one half.
SHUFFLE_ROUNDS = 16

Table = tuple[tuple[int, ...], ...]


def as_table(values: np.ndarray) -> Table:
    """A small matrix in hashable form, to serve as a static argument."""
    return tuple(map(tuple, np.asarray(values, int).tolist()))


@record
class Units:
    """What is dealt into folds (rows, or whole clusters), lined up stratum by stratum."""

    rank: Array  # [units] place within the stratum
    size: Array  # [units] size of the stratum
    start: Array  # [units] units in earlier strata
    of_row: Array | None = None  # [n] each row's cluster


@record
class Split:
    """The folds of a chunk of repeats.

    Attributes:
        folds: `[repeats, n]`, the fold in which each row is scored. A repeat that only pads the
            chunk has the out-of-range fold `count` throughout, and so trains nothing.
        inner: `[repeats, n]`; `inner % k` gives `k` balanced parts that cut across the folds
            and keep clusters whole.
        key: the analysis's one key.
        repeats: `[repeats]`, the number of each repeat.
        count: the number of folds.
        resample: `[repeats, n]` multipliers of the row weights, for a bootstrap.
    """

    folds: Array
    inner: Array
    key: Array
    repeats: Array
    count: int = static()
    resample: Array | None = None

    @compiled()
    def take(self, rows: Array) -> Self:
        """The same split on some of its rows."""
        folds, inner, resample = jax.tree.map(
            lambda values: values[:, rows], (self.folds, self.inner, self.resample)
        )
        return replace(self, folds=folds, inner=inner, resample=resample)

    @compiled("parts")
    def refine(self, parts: int) -> Self:
        """Cut every fold into inner parts: part `j` of fold `k` becomes fold `k * parts + j`."""
        folds = self.folds * parts + self.inner % parts
        return replace(
            self, folds=folds, inner=_across(self.inner, parts), count=self.count * parts
        )


def line_up(strata: Any, count: int, of_row: Any = None) -> Units:
    """Order units by their stratum, an integer below `count`; NumPy or JAX."""
    xp = strata.__array_namespace__()
    seen = (strata == xp.arange(count)[:, None]).cumsum(1, dtype=xp.int32)
    sizes = seen[:, -1]
    starts = sizes.cumsum(dtype=xp.int32) - sizes
    return Units(seen[strata, xp.arange(len(strata))] - 1, sizes[strata], starts[strata], of_row)


@compiled("count")
def draw_split(
    key: Array, units: Units, repeats: HostOrDevice, count: int, given: Array | None = None
) -> Split:
    """Deal the units into `count` folds, as evenly as possible within every stratum.

    Repeat `r` depends on the key and `r` alone; a negative `r` is padding. With `given` fold
    ids, `[all repeats, n]`, only the inner parts are drawn.
    """
    place = units.start + _shuffle(key, units, repeats)
    if units.of_row is not None:
        place = place[:, units.of_row]
    folds = place % count if given is None else given[repeats].astype(place.dtype)
    folds = jnp.where(repeats[:, None] < 0, count, folds)
    return Split(folds, _across(place, count), key, repeats, count)


def _across(place: Array, count: int) -> Array:
    """A label that runs across `place % count` like the symbols of a Latin square."""
    return place // count + place % count if count > 1 else place


def _mix(bits: Array) -> Array:
    """A bijection of 32-bit integers in which every input bit flips half the output bits."""
    for shift, odd in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(odd)
    return bits ^ (bits >> 16)


def _shuffle(key: Array, units: Units, repeats: HostOrDevice) -> Array:
    """A random permutation of the ranks in every stratum, `[repeats, units]`.

    This is the swap-or-not shuffle: each round pairs every rank with its mirror image about a
    random pivot, and a hash of the pair decides whether the two swap. It is elementwise, where
    the usual sort of random keys would cost more than all the model fits together.
    """
    seed = repeats.astype(jnp.uint32)[:, None]
    for word in jax.random.key_data(key):
        seed = _mix(seed + np.uint32(0x9E3779B9)) ^ word
    seed = _mix(seed)
    size, salt = units.size, units.start.astype(jnp.uint32)
    rounds = np.arange(1, SHUFFLE_ROUNDS + 1, dtype=np.uint32) * np.uint32(0x9E3779B9)

    def swap_or_not(rank: Array, bits: Array) -> tuple[Array, None]:
        fraction = (bits >> 8).astype(jnp.float32) * np.float32(2.0**-24)
        mirror = jnp.minimum((fraction * size.astype(jnp.float32)).astype(rank.dtype), size - 1)
        mirror = jnp.where(mirror < rank, mirror - rank + size, mirror - rank)
        coin = _mix((jnp.maximum(rank, mirror).astype(jnp.uint32) + salt) ^ bits) >> 31
        return jnp.where(coin == 1, mirror, rank), None

    start = jnp.broadcast_to(units.rank, (len(repeats), len(size)))
    return jax.lax.scan(swap_or_not, start, _mix(seed + rounds[:, None, None]))[0]


@compiled()
def resampled(split: Split, units: Units, like: Array) -> Split:
    """The split with Bayesian bootstrap weights, which never leave an arm without rows."""

    def draw(repeat: Array) -> Array:
        key = jax.random.fold_in(jax.random.fold_in(split.key, 2**31), repeat.astype(jnp.uint32))
        return jax.random.exponential(key, units.rank.shape, jnp.float32).astype(like.dtype)

    multipliers = jax.vmap(draw)(split.repeats)
    of_row = slice(None) if units.of_row is None else units.of_row
    return replace(split, resample=multipliers[:, of_row])
