"""Scores of the partially linear and instrumental-variable models, for one repeat."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxdr.core.arms import Arms, raise_to_floors
from jaxdr.core.crossfit import Regression
from jaxdr.core.estimate import Moments
from jaxdr.core.learner import Learner
from jaxdr.core.nuisances import all_arms
from jaxdr.core.tracing import compiled, record, static

# The nuisance functions that each instrumental method needs.
NEEDS = {
    "ml_iv": ("outcome", "treatment", "first_stage", "first_stage_mean"),
    "linear_iv": ("outcome", "treatment", "instrument"),
    "late": ("instrument", "outcome_given", "treatment_given"),
}


@record
class Variables:
    """The observed variables of a linear model, with rows last."""

    y: Array  # [n]
    a: Array  # [treatments, n]
    z: Array | None = None  # [instruments, n]
    floors: Array | None = None  # [2] for the chances of a binary instrument
    folds: int = static(default=1)
    own_first_stage: bool = static(default=True)  # rather than supplied with the predictions

    def score(self, method: str, fitted: dict[str, Array], weights: Array) -> tuple[Array, Array]:
        """The `[treatments, n]` arrays `a` and `b` of the linear score.

        Except for `late` it is `v * (ry - theta * ra)`, with `ry` and `ra` the residuals of the
        outcome and the treatment given the covariates, and `v` the instrument's.
        """
        if method == "late":
            assert self.z is not None
            assert self.floors is not None
            g, _ = raise_to_floors(all_arms(fitted["instrument"]), None, self.floors, "ate")
            uptake = Arms.of(self.a[0], self.z[0], fitted["treatment_given"], g).score()[1]
            response = Arms.of(self.y, self.z[0], fitted["outcome_given"], g).score()[1]
            return uptake[1:] - uptake[:1], response[1:] - response[:1]
        instrument, treatment = self._residuals(method, fitted, weights)
        return instrument * treatment, instrument * (self.y - fitted["outcome"])

    def for_robust_test(
        self, score: Moments, method: str, fitted: dict[str, Array], weights: Array
    ) -> Moments:
        """The moments of a score, with the covariance between folds that a learned `v` brings.

        Each fold's `v` holds the other folds' confounding, and theirs holds its own. This
        matters in so far as `v` is noise, so it does when the instruments are weak.
        """
        assert self.z is not None
        if not (self.own_first_stage if method == "ml_iv" else len(self.z) > 1):
            return score
        instrument, treatment = self._residuals(method, fitted, weights)
        signal = (weights * instrument * treatment).sum() / (weights * instrument**2).sum()
        with_slope = score.covariance[1]
        shared = jnp.clip(1 - signal, 0, 1) * jnp.outer(with_slope, with_slope / with_slope[1])
        return Moments(score.value, score.covariance + jnp.nan_to_num(shared))

    def _residuals(
        self, method: str, fitted: dict[str, Array], weights: Array
    ) -> tuple[Array, Array]:
        """`v` and `ra`."""
        treatment = self.a - fitted["treatment"]
        if method == "plr":
            return treatment, treatment
        if method == "ml_iv":
            return fitted["first_stage"] - fitted["first_stage_mean"], treatment
        assert self.z is not None
        instrument = self.z - fitted["instrument"]
        if len(instrument) > 1:
            instrument = self._combine(instrument, treatment[0], fitted["fold"][0], weights)
        return instrument, treatment

    def _combine(self, instruments: Array, treatment: Array, fold: Array, weights: Array) -> Array:
        """Several instruments as one: the treatment's regression on them, out of fold.

        Fitted on the rows it scores, this would carry their own confounding back in.
        """

        def slopes(left_out: Array) -> Array:
            weighted = instruments * weights * ((fold != left_out) | (self.folds == 1))
            gram = weighted @ instruments.T
            ridge = jnp.diag(jnp.diag(gram)) * 100 * jnp.finfo(gram.dtype).eps
            return jnp.linalg.solve(gram + ridge, weighted @ treatment)

        by_fold = jax.lax.map(slopes, jnp.arange(self.folds))
        return (by_fold.T.take(fold, axis=1, mode="clip") * instruments).sum(0, keepdims=True)


@compiled("without")
def with_columns(x: Array, columns: Array, without: int | None = None) -> Array:
    """`x` and then the `[k, n]` columns, less the one numbered `without`."""
    kept = [column[:, None] for index, column in enumerate(columns) if index != without]
    return jnp.hstack([x, *kept])


def adjusted_for_others(
    learner: Learner, x: Array, a: Array, targets: list[tuple[Array, int]], weight: Array
) -> tuple[Regression, ...]:
    """For each treatment, the regression of its `(target, classes)` on `x` and the others."""
    return tuple(
        Regression.of(learner, with_columns(x, a, index) if len(a) > 1 else x, y, weight, classes)
        for index, (y, classes) in enumerate(targets)
    )
