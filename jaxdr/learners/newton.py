"""The search for the optimum of a batch of penalised likelihoods.

The fits share one design and differ in their row weights. On long data they all start at the
full-sample fit and borrow its Hessian, so that a step costs two matrix products for the whole
batch. Fits that stall, and all fits on short data, take exact Newton steps.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdr.learners.blocks import is_long
from jaxdr.learners.borrowing import Borrowed
from jaxdr.learners.likelihood import Problem
from jaxdr.learners.linalg import solve_positive

BORROWED_STEPS = 24
NEWTON_STEPS = 100
THINNED_ROWS = 2**14
ACCURACY = {"float64": 1e-8, "float32": 2e-5}
ROUGH = 5e-8  # about as far as float32 steps can get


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
    tolerance = accuracy**2 * problem.mass[:, None, None]

    def size(coef: Array) -> Array | int:
        """What a regression's errors are relative to: its slopes, down to its mean's rounding."""
        if problem.classes:
            return 1
        rounding = 10 * jnp.finfo(coef.dtype).eps / accuracy
        return _dot(coef[..., 1:], coef[..., 1:]) + (rounding * coef[..., :1]) ** 2 + 1e-30

    def advance(old: Search) -> Search:
        coef = old.coef + old.step
        new = old._replace(coef=coef, gradient=problem.gradient(coef))
        step = direction(problem, old, new)
        gain, last_gain = jnp.abs(_dot(step, new.gradient)), _dot(old.gradient, old.step)
        # Errors shrink about as the steps do; count on at most a hundredfold.
        at_first = 1e-4 if direction is _newton else 1
        shrinks = jnp.where(last_gain > 0, jnp.clip(gain / last_gain, 1e-4, 1), at_first)
        done = gain * shrinks <= tolerance * size(coef)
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


def _search(problem: Problem, start: Array, borrowed: Borrowed | None, accuracy: float) -> Search:
    search = _begin(start)
    if borrowed is None:
        return _climb(problem, search, _newton, NEWTON_STEPS, accuracy)
    direction = _quasi_newton(borrowed.inverse, problem.mass)
    if problem.classes and not is_long(problem.weights, problem.design):
        # Steps in float32 cost a third, and leave float64 only the last digit or two.
        rough, begin = jax.tree.map(lambda a: a.astype(jnp.float32), (problem, start))
        near = _climb(rough, _begin(begin), direction, BORROWED_STEPS, max(accuracy, ROUGH))
        search = _begin((near.coef + near.step * near.done).astype(start.dtype))
    if borrowed.witnesses is not None:
        search = _climb(problem, search, direction, BORROWED_STEPS, accuracy)
        done = search.done & borrowed.witnesses.vouch_for(problem, start)[:, None, None]
        search = search._replace(step=jnp.where(done, search.step, 0), done=done)
    return _climb(problem, search, _newton, NEWTON_STEPS, accuracy)


def starting_point(problem: Problem) -> tuple[Array, Borrowed]:
    """A start and a Hessian for fits that resemble this problem's only one."""
    (d, n), outputs = problem.design.shape, len(problem.y)
    coef, borrowed = jnp.zeros((1, outputs, d), problem.design.dtype), None
    if not problem.classes:
        borrowed = Borrowed.of(problem, coef)
        return problem.gradient(coef) @ borrowed.inverse / problem.mass, borrowed
    if (stride := n // max(THINNED_ROWS, 100 * d)) >= 4:
        coef, borrowed = starting_point(problem.take(slice(None, None, stride)))
    search = _search(problem, coef, borrowed, 0.03 * n**-0.5)
    return search.coef + search.step, Borrowed.of(problem, search.coef + search.step)


@jax.custom_jvp
def maximise(
    problem: Problem, start: Array, borrowed: Borrowed | None = None
) -> tuple[Array, Array]:
    """Coefficients at the optimum, and `[fits]` ones where it was reached, else zeros.

    `start` is `[fits, outputs, d]`. Derivatives are those of the optimum, not of the search.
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
