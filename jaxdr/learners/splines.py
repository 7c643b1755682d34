"""An additive spline basis of fixed size, shared out among the covariates that can use it.

Each covariate's quadratic spline is rotated into waves of rising frequency that are uncorrelated
with each other and with its linear term (the Demmler-Reinsch basis). The roughness penalty is
then diagonal, and dropping the fastest waves loses least.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdr.core.tracing import record
from jaxdr.learners.scaling import safe_divide, standardiser

SAMPLE_ROWS = 1024  # enough to place knots; sorting every row would cost more than a fit
ROUGHEST = 1e6  # waves this much rougher than a covariate's first are rounding noise


@record
class Splines:
    """`d` columns: a constant, the `p` standardised covariates, then the waves."""

    centre: Array  # [p]
    scale: Array  # [p]
    knots: Array  # [p, pieces + 1] in standard units
    covariate: Array  # [d] of which each column is a function
    recipe: Array  # [d, 2 + pieces] each column as a mix of that covariate's `_terms`
    roughness: Array  # [d] of a wave, relative to its covariate's first; otherwise one

    @staticmethod
    def of(x: Array, weight: Array, waves: int, pieces: int) -> "Splines":
        """Deal `waves` columns to the covariates in turn, each as long as it has values to spare.

        A covariate with `c` distinct values takes at most `min(c - 2, pieces)`. Columns that no
        covariate takes are zero.
        """
        p = x.shape[1]
        centre, scale = standardiser(x, weight)
        sample = lax.sort(((x[_spread_rows(weight)] - centre) * scale).T, is_stable=False)
        knots, distinct = _place_knots(sample, pieces)
        recipe, roughness = _rotate(_terms(sample, knots))
        turn = np.arange(pieces)
        usable = (turn < distinct[:, None] - 2) & (roughness > 0) & (roughness < ROUGHEST)
        queue = jnp.argsort(~usable.T.ravel(), stable=True)[:waves]
        dealt = queue % p, queue // p
        linear = np.eye(2 + pieces, dtype=x.dtype)[[0] + [1] * p]
        return Splines(
            centre,
            scale,
            knots,
            jnp.concatenate([np.r_[0, :p].astype(queue.dtype), dealt[0]]),
            jnp.vstack([linear, jnp.where(usable[..., None], recipe, 0)[dealt]]),
            jnp.concatenate([jnp.ones(1 + p, x.dtype), jnp.where(usable, roughness, 1)[dealt]]),
        )

    def owners(self) -> Array:
        """`[p, d]` whether a column is a function of a covariate."""
        return self.covariate == jnp.arange(len(self.knots))[:, None]

    def columns(self, x: Array) -> Array:
        """The `[d, n]` design."""
        standard = ((x - self.centre) * self.scale).T

        def column(of: tuple[Array, Array]) -> Array:
            return of[1] @ _terms(standard[of[0]], self.knots[of[0]])

        return lax.map(column, (self.covariate, self.recipe))

    def scores(self, coef: Array, x: Array) -> Array:
        """`coef @ self.columns(x)`, without holding all columns in memory."""
        mixes = jnp.einsum("...d,pdt->p...t", coef, self.owners()[..., None] * self.recipe)

        def add(total: Array, of: tuple[Array, Array, Array]) -> tuple[Array, None]:
            mix, values, knots = of
            return total + mix @ _terms(values, knots), None

        standard = ((x - self.centre) * self.scale).T
        zero = jnp.zeros((*coef.shape[:-1], len(x)), coef.dtype)
        return lax.scan(add, zero, (mixes, standard, self.knots))[0]


def _spread_rows(weight: Array) -> Array:
    """Rows at even steps of the cumulative weight: a sample in which all count equally."""
    size = min(len(weight), SAMPLE_ROWS)
    total = jnp.cumsum(weight)
    steps = (jnp.arange(size, dtype=weight.dtype) + 0.5) / size
    return jnp.searchsorted(total, steps * total[-1])


def _place_knots(ordered: Array, pieces: int) -> tuple[Array, Array]:
    """Knots at quantiles of the distinct values in each sorted row, and the number of those."""
    rank = jnp.cumsum(ordered > jnp.roll(ordered, 1, axis=1), axis=1)
    wanted = (rank[:, -1:] * np.arange(pieces + 1) + pieces // 2) // pieces
    place = (rank[:, None] < wanted[..., None]).sum(-1)
    return jnp.take_along_axis(ordered, place, axis=1), rank[:, -1] + 1


def _terms(values: Array, knots: Array) -> Array:
    """`[..., 2 + pieces, n]`: one, the values, and for each piece a curve that bends only there.

    With equal penalties, a piece's change of slope has a prior variance of `sqrt(width)`. The
    classic smoothing spline has `width`, which is too stiff where skewed covariates crowd.
    """
    values, width = values[..., None, :], jnp.diff(knots)[..., None]
    past = values - knots[..., :-1, None]
    within = jnp.clip(past, 0, width)
    bends = within * (past - within / 2) * safe_divide(jnp.ones_like(width), width**0.75)
    return jnp.concatenate([jnp.ones_like(values), values, bends], axis=-2)


def _rotate(terms: Array) -> tuple[Array, Array]:
    """Recipes `[p, pieces, 2 + pieces]` of waves with unit variance, and their roughness."""
    mean = terms[:, 1:].mean(-1, keepdims=True)
    centred = terms[:, 1:] - mean
    line, bends = centred[:, :1], centred[:, 1:]
    slope = safe_divide(bends @ line.mT, line @ line.mT)
    bends -= slope * line
    variance, axes = jnp.linalg.eigh(bends @ bends.mT / terms.shape[-1], symmetrize_input=False)
    variance = jnp.maximum(variance[:, ::-1], 0)
    mix = safe_divide(axes.mT[:, ::-1], jnp.sqrt(variance)[..., None])
    trend = jnp.concatenate([mean[:, 1:] - slope * mean[:, :1], slope], axis=-1)
    return jnp.concatenate([-mix @ trend, mix], axis=-1), safe_divide(variance[:, :1], variance)
