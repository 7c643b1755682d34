"""Penalised maximum likelihood for a batch of linear, logistic or multinomial models.

The fits share one design and differ in their row weights. On long data they all start at the
full-sample fit and borrow its Hessian, so that a step costs two matrix products for the whole
batch. Fits that stall, and all fits on short data, take exact Newton steps.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdr.core.tracing import record, static
from jaxdr.learners.links import mean_of

BLOCK_CELLS = 2**18  # numbers in a block of rows that should stay in the CPU's cache
PAIR_CELLS = 2**22  # the most products of two columns that are worth tabulating
BORROWED_STEPS = 24
NEWTON_STEPS = 100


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

    @property
    def mass(self) -> Array:
        """`[fits]` total weight, at least one so that an empty fit divides by nothing."""
        return jnp.maximum(self.weights.sum(1), 1)

    def sum_rows(self, term: Callable[["Problem"], Array]) -> Array:
        """Add up `term` over blocks of rows, which long data would otherwise stream from memory."""
        (d, n), fits = self.design.shape, len(self.weights)
        size = max(1024, BLOCK_CELLS // (d + fits * self.y.shape[-2]))
        if n <= 8 * size:
            return term(self)

        def block(index: Array) -> Array:
            start = jnp.minimum(index * size, n - size)
            design, y, weights = (
                lax.dynamic_slice_in_dim(values, start, size, values.ndim - 1)
                for values in (self.design, self.y, self.weights)
            )
            unseen = start + jnp.arange(size) >= index * size
            return term(replace(self, design=design, y=y, weights=weights * unseen))

        def in_blocks() -> Array:
            zero = jnp.zeros_like(jax.eval_shape(block, 0))
            return lax.fori_loop(0, -(-n // size), lambda i, total: total + block(i), zero)

        return lax.platform_dependent(cpu=in_blocks, default=lambda: term(self))

    def gradient(self, coef: Array) -> Array:
        """The objective's slope at `coef`."""

        def term(rows: Problem) -> Array:
            residual = rows.y - mean_of(coef @ rows.design, self.classes)
            return (rows.weights[:, None] * residual) @ rows.design.T

        return self.sum_rows(term) - self.penalty * coef

    def hessian(self, coef: Array, wanted: Array | None = None) -> Array:
        """`[fits, outputs * d, outputs * d]` negated curvature; fits not `wanted` may be skipped."""
        (d, n), (fits, outputs, _) = self.design.shape, coef.shape
        if outputs == 1 and fits > 1 and n * d * d <= PAIR_CELLS:
            mean = mean_of(coef @ self.design, self.classes)[:, 0]
            gram = grams(self.design, self.weights * (mean * (1 - mean) if self.classes else 1))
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


def grams(design: Array, weights: Array) -> Array:
    """`[fits, d, d]` weighted Gram matrices of a `[d, n]` design, as one matrix product."""
    first, second = np.triu_indices(len(design))
    position = np.zeros((len(design),) * 2, np.int32)
    position[first, second] = position[second, first] = np.arange(len(first))
    return (weights @ (design[first] * design[second]).T)[:, position]


def solve_positive(matrix: Array, vector: Array) -> Array:
    """Solve a batch of positive definite systems; `vector` is `[fits, ...]`."""
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    flat = vector.reshape(len(vector), -1, 1)
    return jax.scipy.linalg.cho_solve((factor, True), flat).reshape(vector.shape)


def stabilised(problem: Problem) -> Problem:
    """Floor the penalty just above rounding, so collinear or separated fits have one optimum."""
    dtype = problem.design.dtype
    # The intercept's floor is far lower: it, not a constant column, should carry the mean.
    floor = np.full(len(problem.design), 1e-11 if dtype == np.float64 else 2e-6, dtype)
    floor[0] *= 1e-3 if problem.y.shape[-2] == 1 else 1
    mass = lax.stop_gradient(problem.mass)[:, None, None]
    return replace(problem, penalty=jnp.maximum(problem.penalty, floor * mass))


class Search(NamedTuple):
    """Where each fit stands."""

    coef: Array
    gradient: Array
    step: Array  # the move to try next
    done: Array
    count: Any


def _dot(left: Array, right: Array) -> Array:
    return (left * right).sum((1, 2), keepdims=True)


def _climb(
    problem: Problem, start: Search, direction: Callable[[Search, Search], Array], limit: int
) -> Search:
    """Step along `direction(old, new)`, halving after an overshoot, until every fit is done.

    The test is on slopes alone, as a log likelihood would cost more than the step.
    """
    # On the scale of the scores, squared; the step that passes the test is still taken.
    tolerance = (1e-8 if start.coef.dtype == np.float64 else 3e-5) ** 2 * problem.mass
    tolerance = tolerance[:, None, None] * (
        1 if problem.classes else 1e-12 + _dot(start.coef, start.coef)
    )

    def advance(old: Search) -> Search:
        coef = old.coef + old.step
        new = old._replace(coef=coef, gradient=problem.gradient(coef))
        step = direction(old, new)
        done = jnp.abs(_dot(step, new.gradient)) <= tolerance
        if problem.classes:
            reach = 4 + jnp.abs(coef).max((1, 2), keepdims=True)
            step *= jnp.minimum(1, reach / jnp.abs(step).max((1, 2), keepdims=True))
        overshot = _dot(new.gradient, old.step) < -0.7 * _dot(old.gradient, old.step)
        back = old.done | (overshot & ~done)
        return Search(
            jnp.where(back, old.coef, coef),
            jnp.where(back, old.gradient, new.gradient),
            jnp.where(old.done, old.step, jnp.where(back, old.step / 2, step)),
            old.done | done,
            old.count + 1,
        )

    def unfinished(search: Search) -> Array:
        return (search.count < limit) & (~search.done & jnp.isfinite(search.step)).any()

    return lax.while_loop(unfinished, advance, start._replace(count=0))


@jax.custom_jvp
def maximise(problem: Problem, start: Array, borrowed: Array | None = None) -> tuple[Array, Array]:
    """Coefficients at the optimum, and `[fits]` ones where it was reached, else zeros.

    `start` is `[fits, outputs, d]`. `borrowed` is the inverse of a Hessian, per unit of weight,
    that is close to every fit's. Derivatives are those of the optimum, not of the search.
    """
    zero = jnp.zeros_like(start)
    search = Search(start, zero, zero, jnp.zeros((len(start), 1, 1), bool), 0)
    mass = problem.mass[:, None, None]

    def quasi_newton(old: Search, new: Search) -> Array:
        """One BFGS update of the borrowed Hessian, which halves the error left by a step."""
        assert borrowed is not None
        change = old.gradient - new.gradient
        curvature = _dot(change, old.step)
        inverse = jnp.where(curvature > 0, 1 / curvature, 0)
        along = _dot(old.step, new.gradient) * inverse
        rest = (new.gradient - along * change).reshape(len(start), -1)
        step = (rest @ borrowed).reshape(start.shape) / mass
        return step + (along - _dot(change, step) * inverse) * old.step

    def newton(old: Search, new: Search) -> Array:
        return solve_positive(problem.hessian(new.coef, ~old.done.ravel()), new.gradient)

    if borrowed is not None:
        search = _climb(problem, search, quasi_newton, BORROWED_STEPS)
        search = search._replace(step=jnp.where(search.done, search.step, 0))
    search = _climb(problem, search, newton, NEWTON_STEPS)
    return search.coef + search.step, search.done.ravel().astype(start.dtype)


@maximise.defjvp
def _optimum_derivative(primals: Any, tangents: Any) -> Any:
    """The implicit function theorem: the optimum moves so that the gradient stays zero."""
    problem = primals[0]
    coef, converged = maximise(*primals)
    push = jax.jvp(lambda moved: moved.gradient(coef), (problem,), (tangents[0],))[1]
    shift = solve_positive(problem.hessian(coef), push)
    return (coef, converged), (shift, jnp.zeros_like(converged))
