"""Elastic-net solutions of a quadratic model, for every fit and every penalty at once.

Accelerated proximal gradient steps (FISTA, with restarts) need only products with the curvature,
so a whole path is one matrix product a step. Paths are `[fits, outputs * d, penalties]`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdr.learners import likelihood
from jaxdr.learners.links import mean_of
from jaxdr.learners.perfit import select
from jaxdr.learners.scaling import safe_divide

POWER_STEPS = 16
STEPS_PER_CHECK = 6
CHECKS = 5000


class Quadratic(NamedTuple):
    """The negated log likelihood near `coef`, to second order."""

    coef: Array  # [fits, outputs * d, 1]
    slope: Array  # of the log likelihood there
    diagonal: Array  # of the curvature
    curve: Callable[[Array], Array]  # multiplies a path by the curvature

    @staticmethod
    def of(problem: likelihood.Problem, coef: Array, wanted: Array | None = None) -> Quadratic:
        """The model at `[fits, outputs, d]` coefficients; fits not `wanted` may be skipped."""
        design, (fits, outputs, d) = problem.design, coef.shape
        if outputs * d <= design.shape[1]:
            hessian = problem.hessian(coef, wanted)
            diagonal = jnp.diagonal(hessian, axis1=1, axis2=2)

            def curve(path: Array) -> Array:
                return hessian @ path

        else:
            # The curvature would be larger than the design, so it is never formed.
            mean = mean_of(coef @ design, problem.classes)
            weights = problem.weights[:, None]
            variance = weights * (mean * (1 - mean) if problem.classes else 1)
            diagonal = variance @ design.T**2

            def curve(path: Array) -> Array:
                scores = path.mT.reshape(fits, -1, outputs, d) @ design
                if outputs == 1:
                    change = variance[:, None] * scores
                else:
                    average = (mean[:, None] * scores).sum(2, keepdims=True)
                    change = (weights * mean)[:, None] * (scores - average)
                return (change @ design.T).reshape(fits, -1, outputs * d).mT

        parts = coef, problem.gradient(coef), diagonal
        coef, slope, diagonal = (part.reshape(fits, -1, 1) for part in parts)
        return Quadratic(coef, slope, diagonal, curve)

    def loss(self, path: Array) -> Array:
        """`[fits, penalties]` change of the negated log likelihood from `coef`."""
        move = path - self.coef
        return (move * (self.curve(move) / 2 - self.slope)).sum(1)

    def safe_rate(self) -> Array:
        """Step sizes that cannot diverge, from a power iteration on the equilibrated curvature."""
        scale = safe_divide(jnp.ones_like(self.diagonal), jnp.sqrt(self.diagonal))

        def multiply(_: Array, vector: Array) -> Array:
            unit = safe_divide(vector, jnp.linalg.norm(vector, axis=1, keepdims=True))
            return scale * self.curve(scale * unit)

        irregular = np.sin(1.0 + np.arange(scale.shape[1]) ** 2).astype(scale.dtype)
        start = jnp.broadcast_to(irregular[:, None], scale.shape)
        vector = lax.fori_loop(0, POWER_STEPS, multiply, start)
        return scale**2 / jnp.maximum(1.1 * jnp.linalg.norm(vector, axis=1, keepdims=True), 1)


class Descent(NamedTuple):
    """Where each penalty of each fit stands."""

    path: Array
    ahead: Array  # the point from which the next step is taken
    age: Array  # [fits, 1, penalties] steps since the momentum was last dropped


def descend(
    model: Quadratic,
    lasso: Array,
    ridge: Array,
    start: Array,
    done: Array,
    judge: Callable[[Array, Array], tuple[Array, Array]],
) -> tuple[Array, Array, Array]:
    """Minimise the model plus `sum(lasso * abs(path) + ridge * path**2 / 2)`.

    `judge(path, error)` gives each fit's choice of penalty, and whether it is done; `error` is
    the `[fits, penalties]` squared slope that remains, in standard errors. Returns the path and
    the last judgement. Fits that are `done` already stay at `start`.
    """
    rate = model.safe_rate()
    pull = model.slope + model.curve(model.coef)
    metric = safe_divide(jnp.ones_like(rate), rate)

    def step_from(point: Array) -> Array:
        moved = point + rate * (pull - model.curve(point))
        return (moved - jnp.clip(moved, -rate * lasso, rate * lasso)) / (1 + rate * ridge)

    def step(_: Array, old: Descent) -> Descent:
        path = step_from(old.ahead)
        move = path - old.path
        uphill = (metric * move * (path - old.ahead)).sum(1, keepdims=True) < 0
        age = jnp.where(uphill, 0, old.age + 1)
        return Descent(path, path + age / (age + 3) * move, age)

    def check(state: tuple[Descent, Array, Array, Array]) -> tuple[Descent, Array, Array, Array]:
        old, choice, done, count = state
        new = lax.fori_loop(0, STEPS_PER_CHECK, step, old)
        remaining = metric * (step_from(new.path) - new.path)
        error = safe_divide(remaining**2, model.diagonal).sum(1)
        return *select(done, (old, choice, done), (new, *judge(new.path, error))), count + 1

    def unfinished(state: tuple[Descent, Array, Array, Array]) -> Array:
        return (state[3] < CHECKS) & (~state[2] & jnp.isfinite(state[0].path[:, 0, 0])).any()

    first = Descent(start, start, jnp.zeros_like(start[:, :1]))
    end, choice, done, _ = lax.while_loop(
        unfinished, check, (first, jnp.zeros(len(start), int), done, jnp.int32(0))
    )
    return end.path, choice, done
