"""Additive models of penalised splines, whose smoothness each fit learns from its own rows."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdr.core.learner import Learner, Task
from jaxdr.core.tracing import record, static
from jaxdr.learners import likelihood
from jaxdr.learners.links import as_outputs, as_predictions
from jaxdr.learners.perfit import target_moments
from jaxdr.learners.scaling import safe_divide
from jaxdr.learners.smoothing import Prior, smooth_fit
from jaxdr.learners.splines import Splines

# For the linear terms, the curves, then the products. Slopes tend to be of like size, whereas most
# of the others are absent; and the plain marginal likelihood finds an absent one too often.
POOLING = (3.0, 0.02, 0.02)
CAUTION = (1.0, 1.2, 2.0)
MOST_COLUMNS = 1000
MOST_PRODUCTS = 66  # those of 12 covariates
ROWS_PER_PRODUCT = 20
REACH = 3  # standard deviations at which a product's factors level off


@record
class Additive:
    """Fitted additive models."""

    splines: Splines
    coef: Array  # [fits, outputs, d]
    converged: Array  # [fits]
    classes: int = static()


@dataclass(frozen=True)
class GAM(Learner):
    """Generalised additive model: a smooth curve for each covariate.

    A curve is a line plus a penalised quadratic spline with knots at quantiles, and goes on as
    a straight line beyond the data. Every fit chooses each curve's smoothness, and how far to
    shrink each slope, by the approximate marginal likelihood of its own training rows, so a
    linear truth gets a nearly linear fit. Binary covariates get no spline columns, and those
    with few values only as many as they can use.

    Time grows with the square of the number of columns, and with its cube once they outnumber
    the rows. Beyond a few hundred covariates, prefer `Lasso`; beyond 1,000 it refuses.

    Args:
        basis: spline columns per covariate, on average. The default grows with the rows and
            falls with the covariates: about 11 for one covariate and 200 rows, 4 for ten and
            2,000, and 5 for twenty and 200,000. Raise it for curves with many turns.
        products: also try the product of every two covariates, each with its own shrinkage,
            where there are at most 12 covariates and at least 20 rows for each product.
    """

    basis: int | None = None
    products: bool = False
    differentiable = False
    symmetric = True

    def __post_init__(self) -> None:
        if self.basis is not None and (not isinstance(self.basis, int) or self.basis < 1):
            raise ValueError(f"basis must be a positive whole number or None, not {self.basis!r}.")

    def _size(self, rows: int, columns: int) -> tuple[int, int]:
        """The number of spline columns in all, and the most that one covariate may take."""
        alone = min(round(4.5 * rows ** (1 / 6)), 30)
        if self.basis:
            return self.basis * columns, max(self.basis, alone)
        return min(max(round(alone * columns**0.4), columns), rows // 2), alone

    def _pairs(self, rows: int, columns: int) -> int:
        pairs = columns * (columns - 1) // 2
        return (
            pairs if self.products and pairs <= min(MOST_PRODUCTS, rows / ROWS_PER_PRODUCT) else 0
        )

    def suited_to(self, rows: int, columns: int) -> GAM:
        if columns > MOST_COLUMNS:
            raise ValueError(
                f"GAM takes at most {MOST_COLUMNS:,} encoded columns, not {columns:,}. Use Lasso, "
                "or the default learner."
            )
        return self

    def batch_size(self, rows: int, columns: int) -> int:
        d = 1 + columns + self._size(rows, columns)[0] + self._pairs(rows, columns)
        return 100_000 // (rows + d * d)

    def prepare(self, x: Array, y: Array, weight: Array, classes: int) -> tuple[Splines, Array]:
        x = _with_a_column(x)
        splines = Splines.of(x, weight, *self._size(*x.shape))
        columns = splines.columns(x)
        if self._pairs(*x.shape):
            columns = jnp.vstack([columns, _products(splines, x)])
        return splines, columns

    def share(self, x: Array, y: Array, weight: Array, classes: int) -> tuple[Splines, Array]:
        # The basis ignores the target, so one compilation can serve every kind.
        return super().share(x, weight, weight, 0)

    def fit(self, task: Task) -> Additive:
        splines, design = task.shared
        weights, y = task.weights, as_outputs(task.y, task.classes)
        problem = likelihood.Problem(design, y, weights, jnp.zeros_like(design[:, 0]), task.classes)
        prior = _prior(splines, problem.mass, len(design))
        if task.classes:
            return Additive(splines, *smooth_fit(problem, prior), task.classes)
        centre, spread = target_moments(y, weights)
        standard = replace(problem, y=safe_divide(y - centre, spread))
        coef, converged = smooth_fit(standard, prior)
        return Additive(splines, (coef * spread).at[..., :1].add(centre), converged, 0)

    def predict(self, state: Additive, x: Array) -> Array:
        additive, paired = jnp.split(state.coef, [len(state.splines.roughness)], axis=-1)
        scores = state.splines.scores(additive, _with_a_column(x))
        if paired.shape[-1]:
            scores += paired @ _products(state.splines, x)
        return as_predictions(scores, state.classes)

    def converged(self, state: Additive) -> Array:
        return state.converged


def _with_a_column(x: Array) -> Array:
    """Stand a constant in for no covariates at all."""
    return x if x.shape[1] else jnp.zeros((len(x), 1), x.dtype)


def _products(splines: Splines, x: Array) -> Array:
    """`[pairs, n]` products of two standardised covariates."""
    factors = jnp.clip((x - splines.centre) * splines.scale, -REACH, REACH).T
    first, second = np.triu_indices(len(factors), 1)
    return factors[first] * factors[second]


def _prior(splines: Splines, mass: Array, d: int) -> Prior:
    """One variance for each slope, each curve and each product; the intercept is free."""
    p, additive, dtype = len(splines.knots), len(splines.roughness), splines.knots.dtype
    pairs = d - additive
    family = np.repeat([-1, 0, 1, 2], [1, p, additive - p - 1, pairs])
    groups, families = max(p, pairs), 3 if pairs else 2
    owners = jnp.pad(splines.owners(), ((0, groups - p), (0, 0)))
    owners = jnp.hstack([owners, np.eye(groups, pairs, dtype=bool)])
    member = (family == np.arange(families)[:, None, None]) & owners
    pooling, caution = np.array([POOLING, CAUTION], dtype)[:, :families, None]
    # With few rows to a covariate, separate variances would mostly fit noise.
    pooling = pooling + (4 * p / mass[:, None, None]) ** 2
    roughness = jnp.pad(splines.roughness, (0, pairs), constant_values=1)
    return Prior(member.astype(dtype), roughness, pooling, caution)
