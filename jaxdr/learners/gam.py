"""Additive models of penalised splines, whose smoothness each fit learns from its own rows."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdr.core.learner import Learner, Task
from jaxdr.core.tracing import record, static
from jaxdr.learners import newton
from jaxdr.learners.links import as_outputs, as_predictions
from jaxdr.learners.scaling import safe_divide
from jaxdr.learners.splines import Splines

TUNING_STEPS = 20  # after these the penalties stay put, so that the search cannot cycle
STEPS = 100
TOLERANCE = 0.02  # squared length of the last step, in standard errors
STALE = 0.25  # root mean square change of the scores after which a Hessian is renewed
LEAST_PENALTY = 0.02
POOL = (1.0, 0.1)
INFLATE = 1.0
START = (2.0, 2.0)


@record
class Additive:
    """Fitted additive models."""

    splines: Splines
    coef: Array  # [fits, outputs, d]
    converged: Array  # [fits]
    classes: int = static()
    steps: Any = None


@dataclass(frozen=True)
class GAM(Learner):
    """Generalised additive model: a smooth curve per covariate, and no interactions.

    Args:
        basis: spline columns per covariate, on average, besides the linear term.
    """

    basis: int | None = None
    differentiable = False

    def __post_init__(self) -> None:
        if self.basis is not None and (not isinstance(self.basis, int) or self.basis < 1):
            raise ValueError(f"basis must be a positive whole number or None, not {self.basis!r}.")

    def _size(self, rows: int, columns: int) -> tuple[int, int]:
        """The number of spline columns in all, and the most that one covariate may take."""
        alone = round(4.5 * rows ** (1 / 6))
        if self.basis:
            return self.basis * columns, max(self.basis, alone)
        return min(max(round(alone * columns**0.4), columns), rows // 2), alone

    def batch_size(self, rows: int, columns: int) -> int:
        d = 1 + columns + self._size(rows, columns)[0]
        return 100_000 // (rows + d * d)

    def prepare(self, x: Array, y: Array, weight: Array, classes: int) -> tuple[Splines, Array]:
        x = _with_a_column(x)
        splines = Splines.of(x, weight, *self._size(*x.shape))
        return splines, splines.columns(x)

    def fit(self, task: Task) -> Additive:
        splines, design = task.shared
        weights, y = task.weights, as_outputs(task.y, task.classes)
        problem = newton.Problem(design, y, weights, jnp.zeros_like(design[:, 0]), task.classes)
        if task.classes:
            coef, converged, steps = _search(problem, splines, None)
            return Additive(splines, coef, converged, task.classes, steps)
        share = (weights / problem.mass[:, None])[:, None]
        centre = safe_divide((share * y).sum(2, keepdims=True), share.sum(2, keepdims=True))
        spread = jnp.sqrt((share * (y - centre) ** 2).sum(2, keepdims=True))
        standard = replace(problem, y=safe_divide(y - centre, spread))
        coef, converged, steps = _search(standard, splines, None)
        return Additive(splines, (coef * spread).at[..., :1].add(centre), converged, 0, steps)

    def predict(self, state: Additive, x: Array) -> Array:
        return as_predictions(state.splines.scores(state.coef, _with_a_column(x)), state.classes)

    def converged(self, state: Additive) -> Array:
        return state.converged


def _with_a_column(x: Array) -> Array:
    """Stand a constant in for no covariates at all."""
    return x if x.shape[1] else jnp.zeros((len(x), 1), x.dtype)


class Search(NamedTuple):
    """Where each fit stands. Slope and curvature are the likelihood's, without the penalty."""

    coef: Array  # [fits, outputs, d]
    penalty: Array  # [fits, 1, d]
    drift: Array  # [fits] how far the scores have moved since the curvature was taken
    done: Array  # [fits]
    steps: Array


def _search(problem: newton.Problem, splines: Splines, _: Any) -> Any:
    fits, outputs, d = len(problem.weights), problem.y.shape[-2], len(problem.design)
    p = len(splines.knots)
    zero = jnp.zeros((fits, outputs, d), problem.design.dtype)
    identity = jnp.eye(outputs * d, dtype=zero.dtype)
    mass = problem.mass
    if not problem.classes:
        gram, moments = problem.hessian(zero), problem.gradient(zero)

    def times(matrix: Array, coef: Array) -> Array:
        return (matrix * coef.reshape(fits, 1, -1)).sum(2).reshape(coef.shape)

    def advance(state: Any) -> Any:
        old, curvature, count = state
        if problem.classes:
            renew = ~old.done & ((old.drift > STALE) | (count > TUNING_STEPS))
            curvature = lax.cond(
                renew.any(),
                lambda: jnp.where(
                    renew[:, None, None], problem.hessian(old.coef, renew), curvature
                ),
                lambda: curvature,
            )
            slope, drift = problem.gradient(old.coef), jnp.where(renew, 0, old.drift)
        else:
            slope, drift = moments - times(gram, old.coef), old.drift
        penalty = newton.stabilised(replace(problem, penalty=old.penalty)).penalty
        hessian = curvature + jnp.tile(penalty, outputs) * identity
        factor = lax.linalg.cholesky(hessian, symmetrize_input=False)
        root = lax.linalg.triangular_solve(
            factor, jnp.broadcast_to(identity, factor.shape), left_side=True, lower=True
        )
        whitened = times(root, slope - penalty * old.coef)
        step = times(root.mT, whitened)
        length = (whitened**2).sum((1, 2))
        coef = old.coef + step
        freedom = (1 - penalty * (root**2).sum(1).reshape(coef.shape)).sum(1)
        noise = jnp.ones_like(mass)
        if problem.classes:
            drift += jnp.sqrt(length / curvature[:, 0, 0])
        else:
            unexplained = mass - (coef * (moments + penalty * coef)).sum((1, 2))
            noise = jnp.maximum(unexplained / jnp.maximum(mass - freedom.sum(1), 1), 1e-6)
        tuned = _retune(splines, (coef**2).sum(1) / noise[:, None], freedom)
        tuned = jnp.maximum(tuned, LEAST_PENALTY * bool(problem.classes))
        new = Search(
            coef,
            jnp.where(count < TUNING_STEPS, tuned.at[:, 0].set(0)[:, None], penalty),
            drift,
            (length < TOLERANCE * noise) & (count > 1),
            old.steps + 1 + (100 * renew if problem.classes else 0),
        )
        keep = jax.vmap(lambda done, a, b: jax.tree.map(lambda u, v: jnp.where(done, u, v), a, b))
        return keep(old.done, old, new), curvature, count + 1

    first = splines.roughness * np.r_[0, [START[0]] * p, [START[1]] * (d - p - 1)].astype(
        zero.dtype
    )
    start = Search(
        zero,
        jnp.broadcast_to(first, (fits, 1, d)),
        jnp.full_like(mass, jnp.inf),
        jnp.zeros(fits, bool),
        jnp.zeros(fits, int),
    )
    curvature = jnp.zeros((fits, *identity.shape), zero.dtype) if problem.classes else gram
    end = lax.while_loop(
        lambda state: (state[2] < STEPS) & ~state[0].done.all(), advance, (start, curvature, 0)
    )[0]
    return end.coef, end.done, end.steps


def _retune(splines: Splines, squares: Array, freedom: Array) -> Array:
    """`[fits, d]` penalties that raise the marginal likelihood: the Fellner-Schall update."""
    p, d = len(splines.knots), len(splines.covariate)
    kind = np.r_[-1, [0] * p, [1] * (d - p - 1)]
    member = (kind == np.arange(2)[:, None, None]) & (splines.covariate == jnp.arange(p)[:, None])
    member = member.astype(squares.dtype)
    size, used = jnp.einsum(
        "sfd,kpd->sfkp", jnp.stack([squares * splines.roughness, jnp.maximum(freedom, 0)]), member
    )
    used = used * np.array([1, INFLATE], squares.dtype)[:, None]
    common = safe_divide(size.sum(2, keepdims=True), used.sum(2, keepdims=True))
    pool = np.array(POOL, squares.dtype)[:, None]
    variance = (size + pool * common) / (used + pool)
    return jnp.einsum("fkp,kpd->fd", 1 / jnp.maximum(variance, 1e-9), member) * splines.roughness
