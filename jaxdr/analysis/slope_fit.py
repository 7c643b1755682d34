"""The fits of the partially linear and instrumental-variable models."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxdr.analysis.fit import FEW_ROWS, Fit
from jaxdr.analysis.overlap import Weighting
from jaxdr.analysis.results import Results, critical_value
from jaxdr.analysis.robust import Pieces, first_stage_f, robust_sets
from jaxdr.analysis.sensitivity import Confounder
from jaxdr.analysis.store import Store
from jaxdr.analysis.study import Study
from jaxdr.core.estimate import Moments
from jaxdr.core.nuisances import all_arms
from jaxdr.data.errors import OverlapWarning, listing
from jaxdr.data.frame import as_names
from jaxdr.data.roles import Variable
from jaxdr.report import render, wording

WEAK = 10  # the first-stage F below which Wald intervals fail
LEAST_UNEXPLAINED = 1e-4  # share of a treatment's variance


class SlopeFit(Fit):
    """What the two models share."""

    def __init__(
        self,
        study: Study,
        store: Store,
        outcome: Variable,
        treatments: list[Variable],
        instruments: Sequence[Variable] = (),
    ) -> None:
        super().__init__(study, store)
        self._outcome, self._treatments, self._instruments = outcome, treatments, instruments
        source = (instruments or treatments)[0]
        self._arms = (
            source.values.astype(int) if source.levels else np.zeros(len(study.weights), int)
        )
        terms = [one.name for one in treatments]
        methods = list(store.inputs.question.methods)
        self._scores = {"method": methods, "estimand": ["effect"] * len(terms), "term": terms}
        self._finish()
        self._diagnose()

    def _diagnose(self) -> None:
        """Warn if the covariates leave a treatment no variation to learn from."""
        for one, fitted in zip(self._treatments, self._first.get("treatment", ()), strict=False):
            if np.var(one.values - fitted) < LEAST_UNEXPLAINED * np.var(one.values):
                self._alert(wording.explained_treatment(one.name), OverlapWarning)

    def table(
        self,
        *,
        method: str | Sequence[str] | None = None,
        by: Any = None,
        level: float = 0.95,
        simultaneous: bool = False,
        per_repeat: bool = False,
    ) -> pd.DataFrame:
        """One row for each method and treatment; the options are those of `TreatmentFit.table`."""
        return self._table({"method": method, "by": by}, level, per_repeat, simultaneous)

    def _methods(self, method: Any) -> list[str]:
        fitted = self._scores["method"]
        methods = fitted if method is None else as_names(method)
        if not methods or not set(methods) <= set(fitted):
            raise ValueError(
                f"method must be among those fitted, {listing(fitted)}; not {method!r}."
            )
        return methods

    def _results(self, by: Any = None, joint: bool = False, **options: Any) -> Results:
        methods, groups = self._methods(options.pop("method", None)), self._groups(by)
        if options:
            raise TypeError(f"Unknown options: {listing(options)}.")
        joined, details = self._effects(self._store, {"methods": tuple(methods)}, groups, joint)
        results = self._labelled({**self._scores, "method": methods}, joined, groups)
        if by is not None:
            counted, arms = self._study.weights > 0, self._arms.max() + 1
            least = np.array(
                [
                    np.bincount(self._arms[member & counted], minlength=arms).min()
                    for _, member in groups
                    if member is not None
                ]
            )
            least = np.tile(least.repeat(len(self._treatments)), len(methods))
            results.note(least == 0, "undefined: an arm has no rows", undefined=True)
            results.note((least > 0) & (least < FEW_ROWS), f"an arm has under {FEW_ROWS} rows")
        if score := details.get("score"):
            repeats = len(score.value)
            value, covariance = score.value.swapaxes(1, 2), score.covariance.swapaxes(1, 2)
            results.score = Moments(
                value.reshape(repeats, -1, 2), covariance.reshape(repeats, -1, 2, 2)
            )
            _note_weak(results, results.score)
        return results

    def _account(self, full: bool = False) -> render.Account:
        facts = wording.SlopeFacts(
            self._outcome.name,
            self._outcome.levels,
            {one.name: one.levels for one in self._treatments},
            [one.name for one in self._instruments],
        )
        return wording.slope_account(
            facts, self._design(), self.table(), self._alerts, self.losses()
        )


def _note_weak(results: Results, score: Moments) -> None:
    results.note(
        ~(first_stage_f(score) >= WEAK), "weak instrument: use the robust set, not this interval"
    )


class PartiallyLinearFit(SlopeFit):
    """What `partially_linear` returns. Print it for a summary."""

    def covariance(self) -> pd.DataFrame:
        """The slopes' joint covariance: their pooled standard errors and mean correlation."""
        results, terms = self._results(joint=True), self._scores["term"]
        se = results.pooled()[1]
        return pd.DataFrame(results.correlations[0] * np.outer(se, se), terms, terms)

    def sensitivity(
        self,
        cf_y: float = 0.03,
        cf_d: float = 0.03,
        rho: float = 1.0,
        *,
        level: float = 0.95,
        null: float = 0.0,
    ) -> pd.DataFrame:
        """Bounds on each slope under hidden confounding; see `TreatmentFit.sensitivity`.

        Here `cf_d` is the share of the treatment's residual variance that the confounder explains.
        """
        return self._bounds({}, Confounder(cf_y, cf_d, rho), level, null)

    def _account(self, full: bool = False) -> render.Account:
        account = super()._account()
        if full:
            account.tables["Hidden confounding of 3%"] = self.sensitivity()
        return account


class InstrumentalFit(SlopeFit):
    """What `instrumental` returns. Print it for a summary."""

    def _diagnose(self) -> None:
        if "late" in self._scores["method"]:
            fitted = {"propensity": all_arms(self._first["instrument"])}
            floors = np.asarray(self._store.inputs.question.variables.floors)
            arms = self._arms == np.arange(2)[:, None]
            if (
                facts := Weighting(fitted, arms, self._study.weights, floors, "ate").summary()
            ).poor:
                self._alert(wording.poor_instrument_overlap(facts), OverlapWarning)
        super()._diagnose()
        assert self._default.score is not None
        if not (first_stage_f(self._default.score) >= WEAK).all():
            self._alert(wording.weak_instrument(self.strength(), WEAK))
            self._alerts.insert(0, self._alerts.pop())

    def _add_robust_sets(self, results: Results, score: Moments, level: float) -> None:
        results.extras["robust_set"] = robust_sets(score, critical_value(level, results.freedom))
        _note_weak(results, score)

    def strength(self, *, by: Any = None, level: float = 0.95) -> pd.DataFrame:
        """Each method's `first_stage_f` and `robust_set`, overall or in subgroups.

        The F statistic is robust to unequal variances and clusters, and pooled over repeats.
        Under 10, the instrument is weak and only the robust set is valid.
        """
        results = self._default if by is None else self._results(by)
        assert results.score is not None
        columns: dict[str, Any] = {
            name: results.labels[name] for name in ("method", "group") if name in results.labels
        }
        sets = robust_sets(results.score, critical_value(level, results.freedom))
        return pd.DataFrame(
            {**columns, "first_stage_f": first_stage_f(results.score), "robust_set": sets}
        )

    def robust_set(self, method: str | None = None, level: float = 0.95) -> Pieces:
        """The confidence set that holds however weak the instruments are.

        It is a list of `(lower, upper)` pairs: one interval, two rays, or the whole line.
        `method` is by default the table's first.
        """
        place = self._scores["method"].index(self._methods(method)[0])
        return self.strength(level=level)["robust_set"][place]

    def _account(self, full: bool = False) -> render.Account:
        account = super()._account()
        strength = self.strength()
        account.tables["Instrument"] = strength.assign(
            robust_set=strength["robust_set"].map(wording.pieces)
        )
        return account
