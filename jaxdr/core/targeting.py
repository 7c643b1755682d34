"""Targeted maximum likelihood: bend the outcome model until it solves the efficient score."""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from jaxdr.core.arms import Arms, of_own_arm
from jaxdr.core.estimate import Estimate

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
    lows = jnp.where(own, arms.y, jnp.inf).min(1)
    highs = jnp.where(own, arms.y, -jnp.inf).max(1)
    low, high = lows.min(), highs.max()
    span = jnp.where(high > low, high - low, 1)
    # With all of an arm's outcomes at one end of the range, epsilon is infinite.
    stuck = (highs <= low) | (lows >= high)

    start = jnp.clip((arms.q - low) * (1 / span), MARGIN, 1 - MARGIN)
    own_start, own_inverse = of_own_arm(arms.own, start), of_own_arm(arms.own, arms.inverse)
    weighted = fluctuation == "weighted"
    by_arm = (arms.own * weights).T

    def bend(q: Array, odds_ratio: Array) -> Array:
        return q * odds_ratio / (1 - q + q * odds_ratio)

    def odds_ratios(epsilon: Array) -> Array:
        shift = epsilon[:, None] if weighted else epsilon[:, None] * arms.inverse
        return jnp.exp(jnp.clip(shift, -60, 60))

    mass = own_inverse @ by_arm
    goal = jnp.where(stuck, 0.5, (own_inverse * (arms.y - low)) @ by_arm / (span * mass))

    def gap(epsilon: Array) -> tuple[Array, Array]:
        """The score equation on the logit scale, where it is nearly linear, and its slope."""
        q = bend(own_start, of_own_arm(arms.own, odds_ratios(epsilon)))
        mean = jnp.where(stuck, 0.5, (own_inverse * q) @ by_arm / mass)
        slope = (own_inverse * (1 if weighted else own_inverse) * q * (1 - q)) @ by_arm / mass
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


def _bracketed_newton(
    function: Callable[[Array], tuple[Array, Array]], start: Array
) -> tuple[Array, Array]:
    """Roots of increasing functions, given with their slopes; and ones where they were found."""
    # The last step is still taken, which squares this error.
    tolerance = 1e-5 if start.dtype == jnp.float64 else 5e-4

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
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
