"""Linear, logistic and multinomial regression on the covariates as they are."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from jaxdr.core.learner import Learner, Task
from jaxdr.core.tracing import record, static
from jaxdr.learners import newton
from jaxdr.learners.links import as_outputs, as_predictions
from jaxdr.learners.scaling import standardiser

# With fewer rows per coefficient, the folds' Hessians are too unlike the full sample's.
ROWS_TO_BORROW = 30


@record
class Linear:
    """Fitted models, with coefficients in the units of the raw covariates."""

    intercept: Array  # [fits, outputs]
    slopes: Array  # [fits, outputs, p]
    converged: Array  # [fits]
    classes: int = static()

    def predict(self, x: Array) -> Array:
        """Every fit's predictions for the rows of `x`."""
        return as_predictions(self.slopes @ x.T + self.intercept[..., None], self.classes)


@record
class Design:
    """Standardised covariates."""

    columns: Array  # [1 + p, n], ones first
    centre: Array
    scale: Array

    @staticmethod
    def of(x: Array, weight: Array) -> "Design":
        """Standardise `x` under the row weights."""
        centre, scale = standardiser(x, weight)
        columns = jnp.vstack([jnp.ones_like(weight), ((x - centre) * scale).T])
        return Design(columns, centre, scale)

    def in_raw_units(self, coef: Array, converged: Array, classes: int) -> Linear:
        """The models with these `[fits, outputs, 1 + p]` standardised coefficients."""
        slopes = coef[..., 1:] * self.scale
        return Linear(coef[..., 0] - slopes @ self.centre, slopes, converged, classes)


@dataclass(frozen=True)
class GLM(Learner):
    """Main-terms linear, logistic or multinomial regression with a light ridge penalty.

    Args:
        penalty: precision of a normal prior on the standardised slopes; the intercept is free.
            The default keeps separated samples finite. Zero is plain maximum likelihood.
    """

    penalty: float = 0.16
    traced = ("penalty",)
    symmetric = True

    def __post_init__(self) -> None:
        if isinstance(self.penalty, int | float):
            if not 0 <= self.penalty < float("inf"):
                raise ValueError(f"penalty must be zero or more, not {self.penalty}.")
            object.__setattr__(self, "penalty", float(self.penalty))

    def batch_size(self, rows: int, columns: int) -> int:
        return 700_000 // (rows + columns**2)

    def _problem(self, design: Design, y: Array, weights: Array, classes: int) -> newton.Problem:
        columns = design.columns
        penalty = jnp.full(len(columns), self.penalty, columns.dtype).at[0].set(0)
        problem = newton.Problem(columns, as_outputs(y, classes), weights, penalty, classes)
        return newton.stabilised(problem)

    def prepare(
        self, x: Array, y: Array, weight: Array, classes: int
    ) -> tuple[Design, Array | None, Array | None]:
        design = Design.of(x, weight)
        d, n = design.columns.shape
        if not classes and d <= 32 and n * d * d <= newton.PAIR_CELLS:
            return design, None, None
        problem = lax.stop_gradient(self._problem(design, y, weight[None], classes))
        start = jnp.zeros((1, problem.y.shape[0], d), x.dtype)
        coef = newton.maximise(problem, start)[0]
        if n < ROWS_TO_BORROW * d:
            return design, coef, None
        return design, coef, jnp.linalg.inv(problem.hessian(coef)[0]) * problem.mass[0]

    def fit(self, task: Task) -> Linear:
        design, start, borrowed = task.shared
        weights = task.weights
        problem = self._problem(design, task.y, weights, task.classes)
        if start is None:
            zero = jnp.zeros((len(weights), 1, len(design.columns)), weights.dtype)
            coef = newton.solve_positive(problem.hessian(zero), problem.gradient(zero))
            return design.in_raw_units(coef, jnp.isfinite(coef).all((1, 2)), task.classes)
        coef, converged = newton.maximise(problem, start.repeat(len(weights), 0), borrowed)
        return design.in_raw_units(coef, converged > 0, task.classes)

    def predict(self, state: Linear, x: Array) -> Array:
        return state.predict(x)

    def converged(self, state: Linear) -> Array:
        return state.converged
