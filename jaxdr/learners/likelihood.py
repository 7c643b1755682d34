"""The penalised likelihood of a batch of linear, logistic or multinomial models."""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdr.core.tracing import record, static
from jaxdr.learners.blocks import sum_rows
from jaxdr.learners.linalg import solve_positive
from jaxdr.learners.links import mean_of

PAIR_CELLS = 2**22  # the most products of two columns that are worth tabulating


@record
class Problem:
    """Fits that maximise `sum(weights * log likelihood) - sum(penalty * coef**2) / 2`.

    Coefficients have the shape `[fits, outputs, d]`.
    """

    design: Array  # [d, n] of about unit scale, the intercept's row of ones first
    y: Array  # [outputs, n] or [fits, outputs, n]
    weights: Array  # [fits, n]
    penalty: Array  # [d] or [fits, 1, d]
    classes: int = static()
    pairs: Array | None = None  # `column_pairs(design)`, if made beforehand

    @property
    def mass(self) -> Array:
        """`[fits]` total weight, at least one so that an empty fit divides by nothing."""
        return jnp.maximum(self.weights @ self.design[0], 1)

    def sum_rows(self, term: Callable[[Problem], Array]) -> Array:
        """Add up `term` over blocks of rows."""

        def on(weights: Array, design: Array, y: Array) -> Array:
            return term(replace(self, design=design, y=y, weights=weights))

        return sum_rows(on, self.weights, (self.design, self.y), axis=-1)

    def take(self, rows: Array | slice) -> Problem:
        """The same fits on some of the rows."""
        design, y, weights = (values[..., rows] for values in (self.design, self.y, self.weights))
        return Problem(design, y, weights, self.penalty, self.classes)

    def gradient(self, coef: Array) -> Array:
        """The objective's slope at `coef`."""

        def term(rows: Problem) -> Array:
            residual = rows.y - mean_of(coef @ rows.design, self.classes)
            return (rows.weights[:, None] * residual) @ rows.design.T

        return self.sum_rows(term) - self.penalty * coef

    def hessian(self, coef: Array, wanted: Array | None = None) -> Array:
        """`[fits, outputs * d, outputs * d]` negated curvature, at least of the `wanted` fits."""
        (d, n), (fits, outputs, _) = self.design.shape, coef.shape
        if outputs == 1 and (self.pairs is not None or (fits > 1 and n * d * d <= PAIR_CELLS)):
            mean = mean_of(coef @ self.design, self.classes)[:, 0]
            weights = self.weights * mean * (1 - mean) if self.classes else self.weights
            gram = grams(self.design, weights, self.pairs)
        else:

            def one(fit: tuple[Array, Array, Array]) -> Array:
                alone = replace(self, y=self.y.reshape(-1, outputs, n)[0], weights=fit[1][None])
                return lax.cond(
                    fit[2],
                    lambda: alone.sum_rows(lambda rows: rows._curvature(fit[0])),
                    lambda: jnp.eye(outputs * d, dtype=coef.dtype),
                )

            gram = lax.map(
                one, (coef, self.weights, np.ones(fits, bool) if wanted is None else wanted)
            )
        penalty = jnp.broadcast_to(self.penalty, coef.shape).reshape(fits, -1, 1)
        return gram + penalty * jnp.eye(outputs * d, dtype=coef.dtype)

    def _curvature(self, coef: Array) -> Array:
        """The likelihood's part of the Hessian, for a problem with one fit."""
        design, (outputs, d) = self.design, coef.shape
        mean = mean_of(coef @ design, self.classes)
        if outputs == 1:
            return (design * self.weights * (mean * (1 - mean) if self.classes else 1)) @ design.T
        tilted = (mean[:, None] * design).reshape(outputs * d, -1)
        weighted = tilted * self.weights
        own_class = np.kron(np.eye(outputs), np.ones((d, d))).astype(bool)
        return jnp.where(own_class, jnp.tile(weighted @ design.T, outputs), 0) - weighted @ tilted.T


def column_pairs(design: Array) -> Array:
    """`[n, d * (d + 1) / 2]` products of two columns."""
    first, second = np.triu_indices(len(design))
    return (design[first] * design[second]).T


def grams(design: Array, weights: Array, pairs: Array | None = None) -> Array:
    """`[fits, d, d]` weighted Gram matrices of a `[d, n]` design, as one matrix product."""
    first, second = np.triu_indices(len(design))
    position = np.zeros((len(design),) * 2, np.int32)
    position[first, second] = position[second, first] = np.arange(len(first))
    return (weights @ (column_pairs(design) if pairs is None else pairs))[:, position]


def _floor(problem: Problem, mass: Array) -> Array:
    """`[fits, 1, d]` penalties of at least a little above rounding."""
    dtype = problem.design.dtype
    # The intercept's floor is far lower: it, not a constant column, should carry the mean.
    floor = np.full(len(problem.design), 1e-11 if dtype == np.float64 else 2e-6, dtype)
    floor[0] *= 1e-3 if problem.y.shape[-2] == 1 else 1
    return jnp.maximum(problem.penalty, floor * lax.stop_gradient(mass)[:, None, None])


def stabilised(problem: Problem) -> Problem:
    """Floor the penalty, so that collinear or separated fits have one optimum."""
    return replace(problem, penalty=_floor(problem, problem.mass))


def least_squares(problem: Problem) -> Array:
    """The `stabilised` optimum of a regression with `pairs`, in closed form."""
    design, weights, y = problem.design, problem.weights, problem.y[..., 0, :]
    gram = grams(design, weights, problem.pairs)
    moment = weights @ (design * y).T if y.ndim == 1 else (weights * y) @ design.T
    penalty = _floor(problem, jnp.maximum(gram[:, 0, 0], 1))
    return solve_positive(gram + penalty * jnp.eye(len(design), dtype=gram.dtype), moment[:, None])
