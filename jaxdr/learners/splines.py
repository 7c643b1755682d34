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
    recipe: Array  # [p, 1 + pieces, 2 + pieces] a covariate's line and waves, from its `_terms`
    place: Array  # [p, 1 + pieces] the columns they fill; `d` or more for those left out
    roughness: Array  # [d] of a wave, relative to its covariate's first; otherwise one

    @staticmethod
    def of(x: Array, weight: Array, waves: int, pieces: int) -> Splines:
        """Deal `waves` columns to the covariates in turn, each as long as it has values to spare.

        A covariate with `c` distinct values takes at most `min(c - 2, pieces)`. Columns that no
        covariate takes are zero.
        """
        p = x.shape[1]
        centre, scale = standardiser(x, weight)
        sample = lax.sort(((x[_spread_rows(weight)] - centre) * scale).T, is_stable=False)
        knots, distinct = _place_knots(sample, pieces)
        recipe, roughness = _rotate(_terms(sample, knots))
        usable = (np.arange(pieces) < distinct[:, None] - 2) & (roughness < ROUGHEST)
        d = 1 + p + waves
        place = jnp.where(usable, p + jnp.cumsum(usable.T).reshape(pieces, p).T, d)
        line = np.broadcast_to(np.eye(2 + pieces, dtype=x.dtype)[1], (p, 1, 2 + pieces))
        return Splines(
            centre,
            scale,
            knots,
            jnp.hstack([line, jnp.where(usable[..., None], recipe, 0)]),
            jnp.hstack([np.arange(1, 1 + p)[:, None], place]),
            jnp.ones(d, x.dtype).at[place].set(roughness, mode="drop"),
        )

    def owners(self) -> Array:
        """`[p, d]` whether a column is a function of a covariate."""
        return (self.place[..., None] == np.arange(len(self.roughness))).any(1)

    def columns(self, x: Array) -> Array:
        """The `[d, n]` design."""

        def fill(design: Array, of: tuple[Array, ...]) -> tuple[Array, None]:
            place, recipe, values, knots = of
            return design.at[place].set(recipe @ _terms(values, knots), mode="drop"), None

        # A broadcast, which XLA does not work out in full while it compiles.
        d = len(self.roughness)
        constant = jnp.broadcast_to(np.eye(d, 1, dtype=x.dtype), (d, len(x)))
        return lax.scan(fill, constant, (self.place, self.recipe, self._standard(x), self.knots))[0]

    def scores(self, coef: Array, x: Array) -> Array:
        """`coef @ self.columns(x)`, without holding all columns in memory."""

        def add(total: Array, of: tuple[Array, ...]) -> tuple[Array, None]:
            mix, values, knots = of
            return total + mix @ _terms(values, knots), None

        own = jnp.take(coef, self.place, axis=-1, fill_value=0)
        mixes = jnp.einsum("...pw,pwt->p...t", own, self.recipe)
        constant = jnp.repeat(coef[..., :1], len(x), axis=-1)
        return lax.scan(add, constant, (mixes, self._standard(x), self.knots))[0]

    def _standard(self, x: Array) -> Array:
        return ((x - self.centre) * self.scale).T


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
    variance = jnp.maximum(variance[:, ::-1], 1e-30)
    mix = axes.mT[:, ::-1] / jnp.sqrt(variance)[..., None]
    trend = jnp.concatenate([mean[:, 1:] - slope * mean[:, :1], slope], axis=-1)
    return jnp.concatenate([-mix @ trend, mix], axis=-1), variance[:, :1] / variance
