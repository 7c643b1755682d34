"""Linear, logistic and multinomial regression on the covariates as they are."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdr.core.learner import Learner, Task
from jaxdr.core.tracing import record, static
from jaxdr.learners import likelihood, newton
from jaxdr.learners.borrowing import Borrowed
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
        # Without the barrier XLA folds the transpose into the product, and is seven times slower.
        slopes = lax.optimization_barrier(self.slopes.reshape(self.intercept.size, x.shape[1]).T)
        scores = lax.optimization_barrier(x @ slopes).T.reshape(*self.intercept.shape, len(x))
        return as_predictions(scores + self.intercept[..., None], self.classes)


@record
class Design:
    """Standardised covariates."""

    columns: Array  # [1 + p, n], ones first
    centre: Array
    scale: Array

    @staticmethod
    def of(x: Array, weight: Array) -> Design:
        """Standardise `x` under the row weights."""
        centre, scale = standardiser(x, weight)
        columns = jnp.vstack([jnp.ones_like(weight), ((x - centre) * scale).T])
        return Design(columns, centre, scale)

    def in_raw_units(self, coef: Array, converged: Array, classes: int) -> Linear:
        """The models with these `[fits, outputs, 1 + p]` standardised coefficients."""
        slopes = coef[..., 1:] * self.scale
        return Linear(coef[..., 0] - slopes @ self.centre, slopes, converged, classes)


class Shared(NamedTuple):
    """What a data set's fits have in common; see `newton`."""

    design: Design
    pairs: Array | None = None
    start: Array | None = None
    borrowed: Borrowed | None = None
    rotation: Array | None = None  # [p, n] from the design's columns back to the covariates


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
        return 400_000 // (rows + min(rows, columns) ** 2 // 2)

    def _problem(
        self, shared: Shared, y: Array, weights: Array, classes: int
    ) -> likelihood.Problem:
        columns = shared.design.columns
        penalty = jnp.full(len(columns), self.penalty, columns.dtype).at[0].set(0)
        outputs = as_outputs(y, classes)
        return likelihood.Problem(columns, outputs, weights, penalty, classes, shared.pairs)

    def prepare(self, x: Array, y: Array, weight: Array, classes: int) -> Shared:
        shared = Shared(Design.of(x, weight))
        if x.shape[1] > len(x):
            # A ridge fit lies in the span of the rows, so n rotated columns give the same one.
            # Adding one restores the rank that centring took, which the derivative needs.
            ones, columns = jnp.split(shared.design.columns, [1])
            rotation = jnp.linalg.qr(columns + 1)[0]
            rotated = replace(shared.design, columns=jnp.vstack([ones, rotation.T @ columns]))
            shared = Shared(rotated, rotation=rotation)
        d, n = shared.design.columns.shape
        borrows = n >= ROWS_TO_BORROW * d
        narrow = d <= (16 if classes else 32)
        if n * d * d <= likelihood.PAIR_CELLS and classes <= 2 and (narrow or not borrows):
            shared = shared._replace(pairs=likelihood.column_pairs(shared.design.columns))
            if not classes:
                return shared
        problem = likelihood.stabilised(self._problem(shared, y, weight[None], classes))
        start, borrowed = newton.starting_point(lax.stop_gradient(problem))
        return shared._replace(start=start, borrowed=borrowed if borrows else None)

    def fit(self, task: Task) -> Linear:
        shared, weights = task.shared, task.weights
        problem = self._problem(shared, task.y, weights, task.classes)
        if shared.start is None:
            coef = likelihood.least_squares(problem)
            converged = jnp.isfinite(coef).all((1, 2))
        else:
            start = shared.start.repeat(len(weights), 0)
            coef, converged = newton.maximise(
                likelihood.stabilised(problem), start, shared.borrowed
            )
        if shared.rotation is not None:
            coef = jnp.dstack([coef[..., :1], coef[..., 1:] @ shared.rotation.T])
        return shared.design.in_raw_units(coef, converged > 0, task.classes)

    def predict(self, state: Linear, x: Array) -> Array:
        return state.predict(x)

    def converged(self, state: Linear) -> Array:
        return state.converged
