"""Oblivious trees, grown for a batch of fits at once.

All nodes on one level of an oblivious tree ask the same question, so a row's leaf is the binary
number that its answers spell. Trees are fitted to `slopes`, `[2, outputs, fits, rows]`: the
weighted log likelihood's gradient with respect to the scores, and its negated curvature.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdr.learners.binning import Bins
from jaxdr.learners.scaling import safe_divide

# Gains are chi-squared statistics, once divided by `noise`, the variance of a unit of curvature.
MOVE_EVIDENCE = 4.0  # for a cut to displace the round's own candidate
LEVEL_EVIDENCE = 2.0  # per node that a level adds, for it to count at all
ROOT_EVIDENCE = 12.0  # about the most that chance gives the best of a round's candidates


class Splits(NamedTuple):
    """The question on each level of each fit's tree; see `Bins`."""

    columns: Array  # [depth, fits], or [fits] for one level
    cuts: Array

    def leaves(self, codes: Array) -> Array:
        """`[fits, rows]`, the leaf in which each row ends."""
        root = jnp.zeros((self.cuts.shape[1], codes.shape[1]), jnp.uint8)
        leaf, _ = lax.scan(lambda node, split: (_descend(codes, node, split), None), root, self)
        return leaf.astype(jnp.int32)


def _descend(codes: Array, node: Array, split: Splits) -> Array:
    return 2 * node + (_take(codes, split.columns, 0) > split.cuts[:, None])


def _take(values: Array, index: Array, axis: int) -> Array:
    """`jnp.take` without the checks on indices, which would cost more than the copy."""
    where = (slice(None),) * (axis % values.ndim) + (index,)
    return values.at[where].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _across_fits(group: Array, groups: int) -> Array:
    return group + groups * np.arange(len(group), dtype=np.int32)[:, None]


def look_up(table: Array, group: Array) -> Array:
    """Each row's entry, `[..., fits, rows]`, in a `[..., fits, groups]` table."""
    return _take(table.reshape(*table.shape[:-2], -1), _across_fits(group, table.shape[-1]), -1)


def sum_by(values: Array, group: Array, groups: int) -> Array:
    """`[..., fits, groups]` sums of `[..., fits, rows]` values within each fit's groups."""

    def scatter() -> Array:
        zero = jnp.zeros((*values.shape[:-2], len(group) * groups), values.dtype)
        slots = zero.at[..., _across_fits(group, groups)]
        sums = slots.add(values, mode="promise_in_bounds", wrap_negative_indices=False)
        return sums.reshape(*values.shape[:-1], groups)

    def mask() -> Array:
        member = group[:, None] == np.arange(groups, dtype=np.int32)[:, None]
        return jnp.where(member, values[..., None, :], 0).sum(-1)

    # A GPU scatters by atomic additions, which contend for few slots and in no fixed order.
    return lax.platform_dependent(cpu=scatter, default=mask)


def choose_splits(
    bins: Bins,
    turn: Array,
    slopes: Array,
    depth: int,
    penalty: Array,
    noise: Array,
    fallback: Splits | None,
) -> Splits:
    """Greedy splits, level by level, among the candidates of round `turn`.

    The sums above every candidate, in every node of every fit, are one matrix product. Only
    left children need it, since a right child holds the rest of its parent. Where no candidate
    stands out at the root, the root is the fit's `fallback`, if there is one.
    """
    _, outputs, fits, rows = slopes.shape
    columns, cuts = bins.candidates(turn)
    above = _take(bins.codes, jnp.append(columns, 0), 0) > jnp.append(cuts, -1)[:, None]
    above = above.astype(slopes.dtype)  # the last row is all ones, and gives the totals
    widths = [2**level for level in range(max(1, depth - 1))]
    nothing = jnp.zeros((2, outputs, fits, widths[-1], len(above)), slopes.dtype)

    def sum_left_children(count: int, node: Array) -> Array:
        member = node[:, None] == 2 * np.arange(count, dtype=np.int32)[:, None]
        sums = jnp.where(member, slopes[..., None, :], 0).reshape(-1, rows) @ above.T
        return lax.dynamic_update_slice(nothing, sums.reshape(2, outputs, fits, count, -1), [0] * 5)

    def split(carry: tuple[Array, Array], level: Array) -> tuple[tuple[Array, Array], Splits]:
        node, parents = carry
        # One loop body serves all levels, which compiles fast; only the product is cut to size.
        left = lax.switch(level - 1, [partial(sum_left_children, width) for width in widths], node)
        sums = jnp.stack([left, jnp.where(level > 0, parents - left, 0)], -2)
        sums = sums.reshape(2, outputs, fits, -1, len(above))
        best, gain, per_unit = _best_candidate(sums, penalty)
        column, cut = _take(columns, best, 0), _take(cuts, best, 0)
        row_gains = (slopes * look_up(per_unit, node)).sum((0, 1))
        cut = _move_cut(bins, column, cut, row_gains, noise)
        if fallback is not None:
            unclear = (level == 0) & (gain < ROOT_EVIDENCE * noise)
            column = jnp.where(unclear, fallback.columns, column)
            cut = jnp.where(unclear, fallback.cuts, cut)
        chosen = Splits(column, cut)
        return (_descend(bins.codes, node, chosen), sums[..., : widths[-1], :]), chosen

    root = jnp.zeros((fits, rows), jnp.int32)
    return lax.scan(split, (root, nothing), jnp.arange(depth, dtype=jnp.int32))[1]


def _best_candidate(sums: Array, penalty: Array) -> tuple[Array, Array, Array]:
    """From `[2, outputs, fits, nodes, candidates + 1]` sums, each fit's best split and its gain.

    The third result, `[2, outputs, fits, nodes]`, is what a unit of each slope gains by lying
    above that split rather than below it.
    """
    high = sums[..., :-1]
    low = sums[..., -1:] - high
    # Subtraction can leave an empty side with a curvature just under zero.
    down, up = (side[0] / (jnp.abs(side[1]) + penalty) for side in (low, high))
    gains = (down * low[0] + up * high[0]).sum((0, 2))
    best = lax.argmax(gains, 1, jnp.int32)
    down, up = (
        jnp.take_along_axis(step, best[None, :, None, None], -1, "promise_in_bounds")[..., 0]
        for step in (down, up)
    )
    return best, gains.max(1), jnp.stack([2 * (up - down), down**2 - up**2])


def _move_cut(bins: Bins, column: Array, cut: Array, row_gains: Array, noise: Array) -> Array:
    """Slide each fit's cut to any clearly better bin, so that a sharp step is found exactly."""
    every_cut = jnp.arange(bins.count - 1, dtype=jnp.int32)
    above = jnp.arange(bins.count, dtype=jnp.int32)[:, None] > every_cut
    by_bin = sum_by(row_gains, _take(bins.codes, column, 0).astype(jnp.int32), bins.count)
    head_start = jnp.where(every_cut == cut[:, None], MOVE_EVIDENCE * noise[:, None], 0)
    gains = by_bin @ above.astype(by_bin.dtype) + head_start
    return lax.argmax(gains, 1, jnp.int32).astype(jnp.uint8)


def leaf_values(sums: Array, penalty: Array, noise: Array) -> tuple[Array, Array]:
    """Newton steps, from the `[2, ..., outputs, fits, leaves]` sums of the slopes in each leaf.

    What each level adds to the one above is shrunk by a James-Stein factor, so that a tree is
    only as deep as the data bear out. The second result, `[..., fits, depth]`, is how far each
    level's gain exceeds chance.
    """
    leaf = np.arange(sums.shape[-1])
    below = np.arange(len(leaf).bit_length())[::-1, None]
    same_node = (leaf[:, None, None] >> below) == (leaf >> below)  # [leaves, depth + 1, leaves]
    # Not a matrix product, whose rounding would depend on the number of fits.
    gradient, curvature = jnp.where(same_node, sums[..., None, None], 0).sum(-3)
    own, step = sums[1, ..., None, :], gradient / (curvature + penalty)
    change = jnp.diff(step, axis=-2)
    variance = jnp.diff(curvature / (curvature + penalty) ** 2, axis=-2)
    gain, freedom = ((own * term).sum((-4, -1)) for term in (change**2, variance))
    excess = gain - LEVEL_EVIDENCE * noise[:, None] * freedom
    share = jnp.clip(safe_divide(excess, gain), 0, 1)
    return step[..., 0, :] + (share[..., None, :, :, None] * change).sum(-2), excess
