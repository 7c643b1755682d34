"""Targeted maximum likelihood: bend the outcome model until it solves the efficient score."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxdr.core.arms import Arms, of_own_arm
from jaxdr.core.estimate import Estimate
from jaxdr.core.sums import products

FLUCTUATIONS = ("weighted", "covariate")
MARGIN = 0.0005  # predictions stay this share of the outcome's range inside it, as in R's tmle
STEPS = 60


def target(arms: Arms, weights: Array, fluctuation: str = "weighted") -> Estimate:
    """Each arm's mean after one logistic fluctuation (van der Laan and Rubin, 2006).

    On the outcome's range scaled to `[0, 1]`, arm `k` moves `logit(q_k)` by `epsilon_k`, with the
    inverse propensity as a weight, or by `epsilon_k` times the inverse propensity.
    """
    if fluctuation not in FLUCTUATIONS:
        raise ValueError(f"fluctuation must be one of {FLUCTUATIONS}, not {fluctuation!r}.")
    own = arms.own & (weights > 0)
    lows, highs = _ranges(arms.y, own)
    low, high = lows.min(), highs.max()
    span = jnp.where(high > low, high - low, 1)
    # With all of an arm's outcomes at one end of the range, epsilon is infinite.
    stuck = (highs <= low) | (lows >= high)

    start = jnp.clip((arms.q - low) * (1 / span), MARGIN, 1 - MARGIN)
    own_start, own_inverse = of_own_arm(arms.own, start), of_own_arm(arms.own, arms.inverse)
    weighted = fluctuation == "weighted"
    by_arm = arms.own * weights

    def bend(q: Array, odds_ratio: Array) -> Array:
        return q * odds_ratio / (1 - q + q * odds_ratio)

    def odds_ratios(epsilon: Array) -> Array:
        shift = epsilon[:, None] if weighted else epsilon[:, None] * arms.inverse
        return jnp.exp(jnp.clip(shift, -60, 60))

    mass, total = products(by_arm, [own_inverse, own_inverse * (arms.y - low)])
    goal = jnp.where(stuck, 0.5, total / (span * mass))

    def gap(epsilon: Array) -> tuple[Array, Array]:
        """The score equation on the logit scale, where it is nearly linear, and its slope."""
        q = bend(own_start, of_own_arm(arms.own, odds_ratios(epsilon)))
        variance = (1 if weighted else own_inverse) * q * (1 - q)
        mean, slope = products(by_arm, [own_inverse * q, own_inverse * variance]) / mass
        mean = jnp.where(stuck, 0.5, mean)
        distance = jnp.log(mean * (1 - goal) / ((1 - mean) * goal))
        return jnp.where(stuck, epsilon, distance), jnp.where(stuck, 1, slope / (mean * (1 - mean)))

    epsilon, solved = lax.custom_root(
        lambda epsilon: gap(epsilon)[0],
        jnp.zeros_like(goal),
        lambda _, zero: _bracketed_newton(gap, zero),
        lambda linear, right: right / linear(jnp.ones_like(right)),
        has_aux=True,
    )
    q = jnp.where(
        stuck[:, None],
        jnp.minimum(lows, high)[:, None],
        low + span * bend(start, odds_ratios(epsilon)),
    )
    plug_in = replace(arms, q=q).gcomp(weights)
    rowwise = plug_in.rowwise + weights * arms.correction(q) * (1 / (weights * arms.member).mean())
    return Estimate(plug_in.value, rowwise, solved.all())


def _ranges(y: Array, own: Array) -> tuple[Array, Array]:
    """Each arm's least and greatest outcome; an infinite, empty range for an arm with none."""
    # Unlike `min`, `argmin` fuses with the selection, and so makes no copy as long as the data.
    ends = jnp.stack([jnp.where(own, y, jnp.inf).argmin(1), jnp.where(own, y, -jnp.inf).argmax(1)])
    found = jnp.take_along_axis(own, ends.T, axis=1).T
    return jnp.where(found[0], y[ends[0]], jnp.inf), jnp.where(found[1], y[ends[1]], -jnp.inf)


def _bracketed_newton(
    function: Callable[[Array], tuple[Array, Array]], start: Array
) -> tuple[Array, Array]:
    """Roots of increasing functions, given with their slopes; and ones where they were found."""
    # The last step is still taken, which squares this error.
    tolerance = 1e-5 if start.dtype == jnp.float64 else 5e-4

    def advance(state: Any) -> Any:
        at, below, above, _, count = state
        value, slope = function(at)
        below, above = jnp.where(value < 0, at, below), jnp.where(value > 0, at, above)
        reach = 2 + jnp.abs(at)
        proposal = at - jnp.clip(jnp.nan_to_num(value / slope, nan=jnp.sign(value)), -reach, reach)
        inside = (below <= proposal) & (proposal <= above)
        return jnp.where(inside, proposal, (below + above) / 2), below, above, value, count + 1

    def unfinished(state: tuple[Array, ...]) -> Array:
        return (jnp.abs(state[3]) > tolerance).any() & (state[4] < STEPS)

    far = jnp.full_like(start, jnp.inf)
    root, _, _, value, _ = lax.while_loop(
        unfinished, advance, (start, -far, far, far, jnp.int32(0))
    )
    return root, (jnp.abs(value) <= tolerance).astype(start.dtype)
