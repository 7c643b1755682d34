"""Penalised fits that learn their own penalties, by approximate marginal likelihood.

A penalty is the precision of a normal prior. Every Newton step is followed by a Fellner-Schall
update, which sets the prior variance of a group of coefficients to their sum of squares over the
degrees of freedom they use. Fits start from zero, so they see nothing but their own rows.
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdr.core.tracing import record
from jaxdr.learners import likelihood
from jaxdr.learners.linalg import inverse_root
from jaxdr.learners.links import mean_of
from jaxdr.learners.perfit import dot, select
from jaxdr.learners.scaling import safe_divide

TUNING_STEPS = 20  # after these the penalties stay put, so that the search cannot cycle
STEPS = 100
TOLERANCE = 0.1  # squared length of the last step, in standard errors
STALE = 0.25  # root mean square change of the scores after which the curvature is renewed
LEAST_PENALTY = 0.02  # keeps separated and noiseless fits finite


@record
class Prior:
    """Groups of coefficients that share a variance, arranged in families of like groups."""

    member: Array  # [families, groups, d] ones and zeros; a coefficient in no group is free
    roughness: Array  # [d] a coefficient's precision relative to its group's
    pooling: Array  # [fits, families, 1] pull of a family on its groups, in degrees of freedom
    caution: ArrayLike  # [families, 1] cost of a degree of freedom; 1 is the marginal likelihood

    def penalty(self, variance: Array) -> Array:
        """`[fits, 1, d]` precisions, from `[fits, families, groups]` variances."""
        precision = jnp.tensordot(1 / jnp.maximum(variance, 1e-9), self.member) * self.roughness
        return jnp.where(precision > 0, jnp.maximum(precision, LEAST_PENALTY), 0)[:, None]

    def update(self, squares: Array, freedom: Array) -> Array:
        """New penalties, from each coefficient's `[fits, d]` square and degrees of freedom."""
        by_coefficient = jnp.stack([squares * self.roughness, jnp.maximum(freedom, 0)])
        size, used = jnp.tensordot(by_coefficient, self.member, (2, 2))
        used *= self.caution
        common = safe_divide(size.sum(2, keepdims=True), used.sum(2, keepdims=True))
        return self.penalty((size + self.pooling * common) / (used + self.pooling))


class Search(NamedTuple):
    """Where each fit stands."""

    coef: Array  # [fits, outputs, d] after the last step
    step: Array
    rise: Array  # [fits] the objective's slope along that step, at its start
    penalty: Array  # [fits, 1, d] under which it was taken
    next_penalty: Array
    drift: Array  # [fits] how far the scores have moved since the curvature was taken
    done: Array


def smooth_fit(problem: likelihood.Problem, prior: Prior) -> tuple[Array, Array]:
    """`[fits, outputs, d]` coefficients, and `[fits]` whether the search settled.

    The problem's own penalty must be zero, and a regression target standardised in every fit.
    """
    mass, outputs, d = problem.mass, problem.y.shape[-2], len(problem.design)
    zero = jnp.zeros((len(mass), outputs, d), mass.dtype)
    if problem.classes:
        curvature = jnp.zeros((len(mass), outputs, d, d), mass.dtype)
    else:
        curvature, moments = problem.hessian(zero)[:, None], problem.gradient(zero)

    def advance(state: tuple[Search, Array, Array]) -> tuple[Search, Array, Array]:
        old, curvature, count = state
        if problem.classes:
            stale = ~old.done & ((old.drift > STALE) | (count > TUNING_STEPS))
            curvature = lax.cond(
                stale.any(),
                lambda: select(stale, _curvature(problem, old.coef, stale), curvature),
                lambda: curvature,
            )
            slope = problem.gradient(old.coef)
        else:
            slope = moments - _times(curvature, old.coef)
        penalty = likelihood.stabilised(replace(problem, penalty=old.next_penalty)).penalty
        step, rise, freedom = _newton_step(curvature, penalty, slope - penalty * old.coef)
        coef, used = old.coef + step, freedom.sum(1)
        information = curvature[..., 0, 0].sum(1) * _identified(outputs)
        if problem.classes:
            drift = jnp.where(stale, 0, old.drift) + jnp.sqrt(safe_divide(rise, information))
            noise = jnp.ones_like(mass)
        else:
            unexplained = mass - dot(coef, moments + penalty * coef)
            drift, noise = old.drift, jnp.maximum(unexplained / jnp.maximum(mass - used, 1), 1e-6)
        # With few rows to a degree of freedom, the update would run on to a perfect fit.
        crowding = 1 + safe_divide(used, 2 * information)
        tuned = prior.update((coef**2).sum(1) / (noise * crowding)[:, None], freedom)
        tuned = jnp.where(count < TUNING_STEPS, tuned, penalty)
        done = (rise < TOLERANCE * noise) & (count > 1)
        new = Search(coef, step, rise, penalty, tuned, drift, done)
        if problem.classes:
            overshot = dot(slope - old.penalty * old.coef, old.step) < -old.rise
            half = old.step / 2
            retreat = old._replace(coef=old.coef - half, step=half, rise=old.rise / 2)
            new = select(overshot, retreat._replace(drift=unknown), new)
        return select(old.done, old, new), curvature, count + 1

    # To begin with, each family's groups together explain about as much as the noise.
    families, groups, _ = prior.member.shape
    first = prior.penalty(jnp.full((len(mass), families, groups), 1 / (4 + groups), mass.dtype))
    unknown = jnp.full_like(mass, jnp.inf)
    start = Search(zero, zero, unknown, first, first, unknown, jnp.zeros(len(mass), bool))
    end, *_ = lax.while_loop(
        lambda state: (state[2] < STEPS) & ~state[0].done.all(),
        advance,
        (start, curvature, jnp.int32(0)),
    )
    return end.coef, end.done


def _identified(outputs: int) -> float:
    """The share of the coefficients that matter: raising all classes alike changes nothing."""
    return max(outputs - 1, 1) / outputs


def _curvature(problem: likelihood.Problem, coef: Array, wanted: Array) -> Array:
    """`[fits, outputs, d, d]` blocks of the Hessian, one for each class.

    The whole Hessian would cost the cube of the classes. Scaled thus, the blocks give the same
    step if every row has the same chances, and one that converges otherwise.
    """
    fits, outputs, d = coef.shape
    if outputs == 1:
        return problem.hessian(coef, wanted)[:, None]
    chance = mean_of(coef @ problem.design, problem.classes)
    weights = problem.weights[:, None] * chance * (1 - chance) / _identified(outputs)
    flat = replace(
        problem, y=problem.design[:1], weights=weights.reshape(fits * outputs, -1), classes=0
    )
    return flat.hessian(coef.reshape(-1, 1, d), wanted.repeat(outputs)).reshape(fits, outputs, d, d)


def _newton_step(curvature: Array, penalty: Array, slope: Array) -> tuple[Array, Array, Array]:
    """The step, the slope along it, and each column's `[fits, d]` degrees of freedom."""
    _, outputs, d = slope.shape
    hessian = curvature + penalty[:, None] * jnp.eye(d, dtype=slope.dtype)
    root = inverse_root(hessian.reshape(-1, d, d)).reshape(hessian.shape)
    whitened = _times(root, slope)
    step = _times(root.mT, whitened)
    if outputs > 1:
        step -= step.mean(1, keepdims=True)  # the penalty is least where the classes sum to zero
    freedom = (1 - penalty * (root**2).sum(2)).sum(1) * _identified(outputs)
    return step, dot(whitened, whitened), freedom


def _times(matrix: Array, coef: Array) -> Array:
    return (matrix @ coef[..., None])[..., 0]
