"""Linear, logistic and multinomial regression with an elastic-net penalty."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdr.core.learner import Learner, Task
from jaxdr.learners import likelihood
from jaxdr.learners.glm import Design, Linear
from jaxdr.learners.links import as_outputs
from jaxdr.learners.perfit import dot, select, target_moments
from jaxdr.learners.proximal import Quadratic, descend
from jaxdr.learners.scaling import safe_divide

PENALTIES = 24
LOOK_AHEAD = 3  # how many penalties below the best must be solved too; the least are the slowest
TUNING_STEPS = 8  # after these the choice stays put, so that the search cannot cycle
NEWTON_STEPS = 100


@dataclass(frozen=True)
class Lasso(Learner):
    """Main-terms linear, logistic or multinomial regression with an elastic-net penalty.

    It minimises the mean negated log likelihood (for regression, half the mean squared error)
    plus `penalty * (l1_ratio * sum(abs(b)) + (1 - l1_ratio) * sum(b**2) / 2)`, where `b` are the
    slopes of the standardised covariates. There may be more covariates than rows.

    Args:
        penalty: scikit-learn's `alpha`, or `1 / (C * rows)` for classes. By default every fit
            chooses among 24 values by generalised cross-validation on its own training rows,
            with a numeric target standardised. That needs no inner folds, but takes rows as
            independent, so with strongly dependent clusters it penalises too little.
        l1_ratio: the lasso's share of the penalty, from 0 (ridge) to 1. Near 0, the default
            penalty is too large if the covariates are correlated and outnumber the rows.
    """

    penalty: float | None = None
    l1_ratio: float = 1.0
    traced = ("penalty", "l1_ratio")
    differentiable = False
    symmetric = True

    def __post_init__(self) -> None:
        if isinstance(self.penalty, int | float):
            if not 0 < self.penalty < float("inf"):
                raise ValueError(
                    f"penalty must be positive or None, not {self.penalty}. For no penalty, use "
                    "GLM(penalty=0)."
                )
            object.__setattr__(self, "penalty", float(self.penalty))
        if isinstance(self.l1_ratio, int | float):
            if not 0 <= self.l1_ratio <= 1:
                raise ValueError(f"l1_ratio must be from 0 to 1, not {self.l1_ratio}.")
            object.__setattr__(self, "l1_ratio", float(self.l1_ratio))

    def batch_size(self, rows: int, columns: int) -> int:
        return 400_000 // (rows + 8 * PENALTIES * columns)

    def prepare(self, x: Array, y: Array, weight: Array, classes: int) -> Design:
        return Design.of(x, weight)

    def fit(self, task: Task) -> Linear:
        columns, weights, classes = task.shared.columns, task.weights, task.classes
        y = as_outputs(task.y, classes)
        centre, spread = target_moments(y, weights)
        problem = likelihood.Problem(columns, y, weights, jnp.zeros_like(columns[:, 0]), classes)
        null = jnp.zeros((*centre.shape[:2], len(columns)), columns.dtype)
        if classes:
            chance = jnp.clip(centre, 1e-6, 1 - 1e-6)
            null = null.at[..., :1].set(jnp.log(chance if classes > 2 else chance / (1 - chance)))
            coef, converged = _climb(problem, null, self._menu(problem, null, 1.0))
        else:
            problem = replace(problem, y=safe_divide(y - centre, spread))
            menu = self._menu(problem, null, jnp.where(spread > 0, spread, 1))
            _, _, coef, converged = menu.solve(Quadratic.of(problem, null), menu.at(null))
            coef = (coef[:, None] * spread).at[..., :1].add(centre)
        return task.shared.in_raw_units(coef, converged, classes)

    def _menu(self, problem: likelihood.Problem, null: Array, unit: Array | float) -> Menu:
        """The penalties on offer; `null` is the fit without slopes, `unit` the target's scale."""
        (d, n), dtype = problem.design.shape, null.dtype
        mass = problem.mass[:, None, None]
        ratio = jnp.asarray(self.l1_ratio, dtype)
        if self.penalty is None:
            # From the least lasso penalty that leaves no slope; a ridge has to start higher.
            steepest = jnp.abs(problem.gradient(null)).max((1, 2), keepdims=True)
            top, bottom = 1 / jnp.maximum(ratio, 0.01), 1e-3 if d < n else 1e-2
            grid = top * (bottom / top) ** np.linspace(0, 1, PENALTIES, dtype=dtype)
            lasso = ridge = jnp.maximum(steepest, 1e-6 * mass) * grid
        else:
            ridge = mass * jnp.asarray(self.penalty, dtype)
            lasso = ridge / unit
        slopes = np.tile(np.arange(d) > 0, null.shape[1]).astype(dtype)[:, None]
        return Menu(problem, slopes, ratio * lasso, (1 - ratio) * ridge)

    def predict(self, state: Linear, x: Array) -> Array:
        return state.predict(x)

    def converged(self, state: Linear) -> Array:
        return state.converged


class Menu(NamedTuple):
    """The penalties from which each fit chooses, largest first, on the scale of summed losses."""

    problem: likelihood.Problem
    slopes: np.ndarray  # [outputs * d, 1] zero for the intercepts
    lasso: Array  # [fits, 1, penalties]
    ridge: Array

    @property
    def tolerance(self) -> Array | float:
        """In squared standard errors. A given penalty is solved as far as rounding allows."""
        if self.lasso.shape[2] > 1:
            return 1e-5
        return (1e-20 if self.lasso.dtype == np.float64 else 1e-11) * self.problem.mass[:, None]

    def at(self, coef: Array) -> Array:
        """The path that is `coef` at every penalty."""
        return jnp.repeat(coef.reshape(len(coef), -1, 1), self.lasso.shape[2], axis=2)

    def cost(self, coef: Array, choice: Array) -> Array:
        """`[fits]` the chosen penalty on `coef`."""
        slopes = coef.reshape(len(coef), -1, 1) * self.slopes
        costs = (self.lasso * jnp.abs(slopes) + self.ridge * slopes**2 / 2).sum(1)
        return costs[np.arange(len(coef)), choice]

    def criterion(self, model: Quadratic, path: Array) -> Array:
        """`[fits, penalties]` generalised cross-validation, on the scale of a deviance.

        With many rows it is Akaike's criterion. Weighted rows count by their effective number.
        """
        weights, mass = self.problem.weights, self.problem.mass[:, None]
        rows = jnp.maximum(safe_divide(mass**2, (weights**2).sum(1, keepdims=True)), 1)
        change = 2 * model.loss(path) / mass
        misfit = change if self.problem.classes else jnp.log(jnp.maximum(1 + change, 1e-6))
        room = rows * max(self.problem.classes - 1, 1)
        # The lasso uses a degree of freedom per slope. What a ridge leaves of them is exact for
        # many uncorrelated covariates (the Marchenko-Pastur law).
        active = ((path != 0) * self.slopes).sum(1)
        crowding = active / jnp.maximum(room - 1, 1)
        middle = (1 + safe_divide(self.ridge[:, 0], model.diagonal[:, 0]) + crowding) / 2
        used = 1 + active / (middle + jnp.sqrt(jnp.maximum(middle**2 - crowding, 0)))
        # A lasso's count moves in jumps, so a fit that nearly interpolates could win by luck.
        used *= 1 + 0.1 * safe_divide(self.lasso, self.lasso + self.ridge)[:, 0]
        return rows * misfit - 2 * room * jnp.log(jnp.maximum(1 - used / room, 1e-9))

    def solve(
        self, model: Quadratic, start: Array, skip: Array | bool = False, held: Array | int = -1
    ) -> tuple[Array, Array, Array, Array]:
        """The path, each fit's choice and its coefficients, and whether they converged.

        A choice that is `held` at zero or more is kept.
        """

        def judge(path: Array, error: Array) -> tuple[Array, Array]:
            choice = jnp.where(held < 0, self.criterion(model, path).argmin(1), held)
            spare = np.arange(path.shape[2]) > choice[:, None] + LOOK_AHEAD
            return choice, jnp.all(spare | (error <= self.tolerance), axis=1)

        penalties = self.slopes * self.lasso, self.slopes * self.ridge
        path, choice, done = descend(model, *penalties, start, jnp.full(len(start), skip), judge)
        return path, choice, path[np.arange(len(path)), :, choice], done


class Search(NamedTuple):
    """Where each fit stands."""

    coef: Array  # [fits, outputs, d] after the last step
    step: Array
    length: Array  # [fits] of that step, in squared standard errors
    choice: Array
    path: Array
    done: Array
    converged: Array


def _climb(problem: likelihood.Problem, null: Array, menu: Menu) -> tuple[Array, Array]:
    """Proximal Newton steps for classes, choosing the penalty afresh on each quadratic model."""

    def advance(state: tuple[Search, Array]) -> tuple[Search, Array]:
        old, count = state
        model = Quadratic.of(problem, old.coef, ~old.done)
        dearer = menu.cost(old.coef, old.choice) - menu.cost(old.coef - old.step, old.choice)
        overshot = dot(model.slope.reshape(null.shape), old.step) - dearer < -old.length
        half = old.step / 2
        retreat = old._replace(coef=old.coef - half, step=half, length=old.length / 2)

        held = jnp.where(count < TUNING_STEPS, -1, old.choice)
        path, choice, coef, solved = menu.solve(model, old.path, old.done | overshot, held)
        move = coef[..., None] - model.coef
        length = (move * model.curve(move)).sum(1)
        done = (length <= 1e4 * menu.tolerance)[:, 0]
        coef = coef.reshape(null.shape)
        new = Search(
            coef, coef - old.coef, length[:, 0], choice, path, done | ~solved, done & solved
        )
        return select(old.done, old, select(overshot, retreat, new)), count + 1

    no, unknown = jnp.zeros(len(null), bool), jnp.full_like(problem.mass, jnp.inf)
    start = Search(null, jnp.zeros_like(null), unknown, no.astype(int), menu.at(null), no, no)
    end, _ = lax.while_loop(
        lambda state: (state[1] < NEWTON_STEPS) & ~state[0].done.all(),
        advance,
        (start, jnp.int32(0)),
    )
    return end.coef, end.converged
