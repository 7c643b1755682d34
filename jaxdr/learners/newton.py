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
from jaxdr.learners.blocks import is_long, sum_rows
from jaxdr.learners.links import mean_of

PAIR_CELLS = 2**22  # the most products of two columns that are worth tabulating
BORROWED_STEPS = 24
NEWTON_STEPS = 100
THINNED_ROWS = 2**14
ACCURACY = {"float64": 1e-8, "float32": 2e-5}
ROUGH = 3e-8  # about as far as float32 steps can get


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
        return jnp.maximum(self.weights.sum(1), 1)

    def sum_rows(self, term: Callable[["Problem"], Array]) -> Array:
        """Add up `term` over blocks of rows."""

        def on(weights: Array, design: Array, y: Array) -> Array:
            return term(replace(self, design=design, y=y, weights=weights))

        return sum_rows(on, self.weights, (self.design, self.y), axis=-1)

    def gradient(self, coef: Array) -> Array:
        """The objective's slope at `coef`."""

        def term(rows: Problem) -> Array:
            residual = rows.y - mean_of(coef @ rows.design, self.classes)
            return (rows.weights[:, None] * residual) @ rows.design.T

        return self.sum_rows(term) - self.penalty * coef

    def hessian(self, coef: Array, wanted: Array | None = None) -> Array:
        """`[fits, outputs * d, outputs * d]` negated curvature; fits not `wanted` may be skipped."""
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


def solve_positive(matrix: Array, vector: Array) -> Array:
    """Solve a batch of positive definite systems; `vector` is `[fits, ...]`."""
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    flat = vector.reshape(len(vector), -1, 1)
    return jax.scipy.linalg.cho_solve((factor, True), flat).reshape(vector.shape)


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


class Search(NamedTuple):
    """Where each fit stands."""

    coef: Array
    gradient: Array
    step: Array  # the move to try next
    done: Array
    count: Any


Direction = Callable[[Problem, Search, Search], Array]


def _dot(left: Array, right: Array) -> Array:
    return (left * right).sum((1, 2), keepdims=True)


def _climb(
    problem: Problem, start: Search, direction: Direction, limit: int, accuracy: float
) -> Search:
    """Step along `direction`, halving after an overshoot, until every fit is done.

    The tests are on slopes alone, as a log likelihood would cost more than the step. `accuracy`
    is the root mean square error of the scores that may remain after the last step.
    """
    # A regression's errors count relative to its target's size.
    size = 1 if problem.classes else 1e-12 + _dot(start.coef, start.coef)
    tolerance = accuracy**2 * problem.mass[:, None, None] * size

    def advance(old: Search) -> Search:
        coef = old.coef + old.step
        new = old._replace(coef=coef, gradient=problem.gradient(coef))
        step = direction(problem, old, new)
        gain, last_gain = jnp.abs(_dot(step, new.gradient)), _dot(old.gradient, old.step)
        # Errors shrink about as the steps do; count on at most a hundredfold.
        shrinks = jnp.where(last_gain > 0, jnp.clip(gain / last_gain, 1e-4, 1), 1)
        done = gain * shrinks <= tolerance
        if problem.classes:
            reach = 4 + jnp.abs(coef).max((1, 2), keepdims=True)
            step *= jnp.minimum(1, reach / jnp.abs(step).max((1, 2), keepdims=True))
        back = old.done | (~done & (_dot(new.gradient, old.step) < -0.7 * last_gain))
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


def _newton(problem: Problem, old: Search, new: Search) -> Array:
    return solve_positive(problem.hessian(new.coef, ~old.done.ravel()), new.gradient)


def _quasi_newton(borrowed: Array, mass: Array) -> Direction:
    """Steps by the borrowed Hessian after one BFGS update, which halves the error they leave."""

    def direction(problem: Problem, old: Search, new: Search) -> Array:
        change = old.gradient - new.gradient
        curvature = _dot(change, old.step)
        inverse = jnp.where(curvature > 0, 1 / curvature, 0)
        along = _dot(old.step, new.gradient) * inverse
        rest = (new.gradient - along * change).reshape(len(change), -1)
        step = (rest @ borrowed.astype(rest.dtype)).reshape(change.shape)
        step /= mass.astype(rest.dtype)[:, None, None]
        return step + (along - _dot(change, step) * inverse) * old.step

    return direction


def _begin(coef: Array) -> Search:
    zero = jnp.zeros_like(coef)
    return Search(coef, zero, zero, jnp.zeros((len(coef), 1, 1), bool), 0)


def _search(problem: Problem, start: Array, borrowed: Array | None, accuracy: float) -> Search:
    search = _begin(start)
    if borrowed is not None:
        direction = _quasi_newton(borrowed, problem.mass)
        if problem.classes and accuracy < ROUGH and not is_long(problem.weights, problem.design):
            # Steps in float32 cost a third, and leave float64 only the last digit or two.
            rough, begin = jax.tree.map(lambda a: a.astype(jnp.float32), (problem, start))
            near = _climb(rough, _begin(begin), direction, BORROWED_STEPS, ROUGH)
            search = _begin((near.coef + near.step * near.done).astype(start.dtype))
        search = _climb(problem, search, direction, BORROWED_STEPS, accuracy)
        search = search._replace(step=jnp.where(search.done, search.step, 0))
    return _climb(problem, search, _newton, NEWTON_STEPS, accuracy)


def starting_point(problem: Problem) -> tuple[Array, Array]:
    """A `start` and a `borrowed` Hessian for fits that resemble this problem's only one."""
    (d, n), outputs = problem.design.shape, len(problem.y)
    coef, borrowed = jnp.zeros((1, outputs, d), problem.design.dtype), None
    if problem.classes:
        if (stride := n // max(THINNED_ROWS, 100 * d)) >= 4:
            design, y, weights = (
                a[:, ::stride] for a in (problem.design, problem.y, problem.weights)
            )
            thinned = Problem(design, y, weights, problem.penalty, problem.classes)
            coef, borrowed = starting_point(thinned)
        search = _search(problem, coef, borrowed, 0.03 * n**-0.5)
        coef = search.coef + search.step
    inverse = jnp.linalg.inv(problem.hessian(coef)[0])
    if not problem.classes:
        coef = problem.gradient(coef) @ inverse
    return coef, inverse * problem.mass[0]


@jax.custom_jvp
def maximise(problem: Problem, start: Array, borrowed: Array | None = None) -> tuple[Array, Array]:
    """Coefficients at the optimum, and `[fits]` ones where it was reached, else zeros.

    `start` is `[fits, outputs, d]`. `borrowed` is the inverse of a Hessian, per unit of weight,
    that is close to every fit's. Derivatives are those of the optimum, not of the search.
    """
    search = _search(problem, start, borrowed, ACCURACY[start.dtype.name])
    return search.coef + search.step, search.done.ravel().astype(start.dtype)


@maximise.defjvp
def _optimum_derivative(primals: Any, tangents: Any) -> Any:
    """The implicit function theorem: the optimum moves so that the gradient stays zero."""
    problem = primals[0]
    coef, converged = maximise(*primals)
    push = jax.jvp(lambda moved: moved.gradient(coef), (problem,), (tangents[0],))[1]
    shift = solve_positive(problem.hessian(coef), push)
    return (coef, converged), (shift, jnp.zeros_like(converged))
