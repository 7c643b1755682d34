"""Oblivious trees, grown for a batch of fits at once."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

K = dict(refine=1, js=1.0, tracks=2, block=4096, cand=0, patience=20, parts=5)


def pick(table: Array, index: Array) -> Array:
    """`table[fit, ..., index[fit, row]]`, as `[fits, ..., rows]`."""
    import jax

    flat = table.reshape(len(table), -1, table.shape[-1])
    return jax.vmap(jax.vmap(rows_of, (0, None)))(flat, index).reshape(*table.shape[:-1], -1)


def sum_by(values: Array, group: Array, groups: int) -> Array:
    """Sums of `[fits, ..., rows]` within the `[fits, rows]` groups: `[fits, ..., groups]`."""
    import jax

    def one(v, g):
        return (
            jnp.zeros(groups, v.dtype)
            .at[g]
            .add(v, mode="promise_in_bounds", wrap_negative_indices=False)
        )

    flat = values.reshape(len(values), -1, values.shape[-1])
    return jax.vmap(jax.vmap(one, (0, None)))(flat, group).reshape(*values.shape[:-1], groups)


def rows_of(codes, column):
    return codes.at[column].get(mode="promise_in_bounds", wrap_negative_indices=False)


def leaf_of(codes: Array, columns: Array, cuts: Array) -> Array:
    leaf = 0
    for level in range(columns.shape[1]):
        above = rows_of(codes, columns[:, level]) > cuts[:, level, None]
        leaf += above.astype(jnp.int32) << level
    return leaf


def choose_splits(codes, columns, cuts, slopes, depth, penalty, bins):
    """slopes [fits, 2, outputs, rows]"""
    fits, _, outputs, rows = slopes.shape
    above = (rows_of(codes, jnp.append(columns, 0)) > jnp.append(cuts, -1)[:, None]).astype(
        slopes.dtype
    )
    node = jnp.zeros((fits, rows), jnp.int32)
    chosen = []
    for level in range(depth):
        new = np.arange(2**level // 2, 2**level, dtype=np.int32)
        member = node[:, None, None, None] == new[:, None]
        sums = jnp.where(member, slopes[..., None, :], 0).reshape(-1, rows) @ above.T
        sums = sums.reshape(fits, 2, outputs, len(new), -1)
        hist = jnp.concatenate([hist - sums, sums], 3) if level else sums
        right = hist[..., :-1]
        left = hist[..., -1:] - right
        vr = right[:, 0] / (jnp.abs(right[:, 1]) + penalty)
        vl = left[:, 0] / (jnp.abs(left[:, 1]) + penalty)
        best = lax.argmax((vr * right[:, 0] + vl * left[:, 0]).sum((1, 2)), 1, jnp.int32)
        column, cut = columns[best], cuts[best]
        code = rows_of(codes, column)
        if level < K["refine"]:
            r, l = pick(vr, best[:, None])[..., 0], pick(vl, best[:, None])[..., 0]
            d = (
                slopes[:, 0] * pick(r - l, node) - slopes[:, 1] * pick((r * r - l * l) / 2, node)
            ).sum(1)
            by = sum_by(d, code.astype(jnp.int32), bins)
            cut = lax.argmax(
                by @ (jnp.arange(bins)[:, None] > jnp.arange(bins - 1)).astype(by.dtype),
                1,
                jnp.int32,
            )
        node += (code > cut[:, None]).astype(jnp.int32) << level
        chosen.append((column, cut))
    return jnp.stack([c[0] for c in chosen], 1), jnp.stack([c[1] for c in chosen], 1).astype(
        jnp.uint8
    )


def leaf_values(sums, penalty, noise):
    """sums [fits, tracks, 2, outputs, leaves]"""
    leaves = sums.shape[-1]
    leaf = np.arange(leaves)
    sizes = 2 ** np.arange(leaves.bit_length())
    same = ((leaf[:, None, None] - leaf) % sizes[:, None] == 0).astype(
        np.float32
    )  # leaf, level, leaf
    pooled = jnp.tensordot(sums, same, 1)
    g, h = pooled[:, :, 0], pooled[:, :, 1]
    value = g / (h + penalty)  # fits, tracks, outputs, level, leaf
    if not K["js"]:
        return value[..., -1, :]
    own = sums[:, :, 1, :, None]
    change = value[..., 1:, :] - value[..., :-1, :]
    gain = (own * change**2).sum((2, 4), keepdims=True)
    dof = own * h / (h + penalty) ** 2
    dof = jnp.abs(dof[..., 1:, :] - dof[..., :-1, :]) if 0 else (dof[..., 1:, :] - dof[..., :-1, :])
    dof = jnp.maximum(dof.sum((2, 4), keepdims=True), 0)
    keep = jnp.maximum(0, 1 - K["js"] * noise[:, None, None, None, None] * dof / (gain + 1e-20))
    return value[..., 0, :] + (keep * change).sum(-2)
