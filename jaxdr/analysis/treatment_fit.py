"""The fit of a treatment with two or more arms."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes

from jaxdr.analysis.fit import FEW_ROWS, Fit, Group
from jaxdr.analysis.overlap import Overlap, Weighting
from jaxdr.analysis.results import RATIOS, Joined, Results
from jaxdr.analysis.sensitivity import Confounder, e_value
from jaxdr.analysis.store import Store
from jaxdr.analysis.study import Study
from jaxdr.core.arms import TARGETS, automatic_floors
from jaxdr.core.estimate import median
from jaxdr.core.targeting import MARGIN
from jaxdr.data.errors import OverlapWarning, listing
from jaxdr.data.frame import as_names
from jaxdr.data.roles import Treatment, Variable
from jaxdr.report import plots, render, wording

METHODS = ("aipw", "tmle", "posterior_tmle", "gcomp", "ipw", "naive")
# The baselines that rest on one kind of model, whose error their influence function ignores.
SINGLY_ROBUST = {"gcomp": ("outcome",), "ipw": ("propensity", "response")}
BOOTSTRAP_DRAWS = 500
BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1)


@dataclass(frozen=True)
class Choices:
    """Settings of the entry that tables and reports need."""

    floors: np.ndarray
    known_propensity: bool
    double_cross_fit: bool


def floors_for(clip: Any, own: np.ndarray, weights: np.ndarray, known: bool = False) -> np.ndarray:
    """`[arms]` floors of the probabilities."""
    if isinstance(clip, str) and clip == "auto":
        return np.zeros(len(own)) if known else automatic_floors(own, weights)
    return np.full(len(own), _bound("clip", clip, len(own)))


def _bound(name: str, value: Any, arms: int) -> float:
    if not isinstance(value, int | float | np.number) or not 0 <= value < 1 / arms:
        raise ValueError(f"{name} must be a number from 0 to below 1/{arms}, not {value!r}.")
    return float(value)


class TreatmentFit(Fit):
    """What `treatment_effect` returns. Print it for a summary."""

    def __init__(
        self, study: Study, store: Store, arms: Treatment, outcome: Variable, choices: Choices
    ) -> None:
        super().__init__(study, store)
        self._treatment, self._outcome, self._choices, self._arms = (
            arms,
            outcome,
            choices,
            arms.codes,
        )
        self._own = study.nuisances["outcome"].rows
        terms = arms.labels[1:]
        self._scores = {"method": ["aipw"], "estimand": ["ate"] * len(terms), "term": terms}
        self._bootstraps: dict[str, Store] = {}
        self._finish()
        self._overlap = self._weighting("ate", None).summary()
        if self._overlap.poor:
            self._alert(wording.poor_overlap(self._overlap, arms.labels), OverlapWarning)

    def table(
        self,
        *,
        target: str | None = None,
        method: str | Sequence[str] | None = None,
        clip: float | str | None = None,
        trim: float | None = None,
        fluctuation: str | None = None,
        by: Any = None,
        level: float = 0.95,
        simultaneous: bool = False,
        per_repeat: bool = False,
    ) -> pd.DataFrame:
        """Each arm's mean and its contrasts with the reference arm, one row a result.

        For a ratio, `se` is that of its logarithm. A `note` column appears where a row needs one.

        Args:
            target: the population: `"ate"` (everyone, the default), `"att"` (the treated),
                `"atc"` (the reference arm) or `"ato"` (the overlap population).
            method: one or more of `"aipw"`, `"tmle"`, `"posterior_tmle"`, and the baselines
                `"gcomp"`, `"ipw"` and `"naive"`.
            clip: another floor for the probabilities. It keeps every row.
            trim: drop rows with any propensity below this. That changes the population, so the
                estimands end in `_trimmed`, and `rows` says how many are left.
            fluctuation: TMLE's: `"weighted"`, the default, or `"covariate"`.
            by: a covariate whose subgroups are estimated apart, in a `group` column.
            level: of the intervals.
            simultaneous: whether they cover all of a method's rows at once.
            per_repeat: give each repeat's own rows, in a `repeat` column.
        """
        options = {
            "target": target,
            "method": method,
            "clip": clip,
            "trim": trim,
            "fluctuation": fluctuation,
            "by": by,
        }
        return self._table(options, level, per_repeat, simultaneous)

    def _floors(self, clip: Any) -> np.ndarray:
        if clip is None:
            return self._choices.floors
        known = self._choices.known_propensity and "response" not in self._study.nuisances
        return floors_for(clip, self._own, self._study.weights, known)

    def _changes(
        self,
        target: str = "ate",
        method: Any = None,
        clip: Any = None,
        trim: Any = None,
        fluctuation: str = "weighted",
    ) -> dict[str, Any]:
        """The options of `table` as changes to the fit's question."""
        default = self._store.inputs.question.methods
        methods = default if method is None else tuple(as_names(method))
        if target not in TARGETS:
            raise ValueError(f"target must be one of {listing(TARGETS)}, not {target!r}.")
        if not methods or not set(methods) <= set(METHODS):
            raise ValueError(f"method must be among {listing(METHODS)}, not {method!r}.")
        if "posterior_tmle" in methods and "posterior_tmle" not in default:
            raise ValueError(
                "posterior_tmle needs posterior draws: fit with learners.BayesianMLP()."
            )
        return {
            "target": target,
            "methods": methods,
            "floors": self._floors(clip).astype(self._study.compute.dtype),
            "trim": None if trim is None else _bound("trim", trim, len(self._own)),
            "fluctuation": fluctuation,
        }

    def _rows(self, target: str) -> tuple[list[str], np.ndarray]:
        """The estimand and the arm of each result."""
        others = np.arange(1, len(self._own))
        means = others if target == "att" and len(others) > 1 else np.arange(len(self._own))
        contrasts = [target, *RATIOS[: 2 * bool(self._outcome.classes)]]
        estimands = ["mean"] * len(means) + [name for name in contrasts for _ in others]
        return estimands, np.concatenate([means, np.tile(others, len(contrasts))])

    def _results(self, by: Any = None, joint: bool = False, **options: Any) -> Results:
        changes, groups = self._changes(**options), self._groups(by)
        methods, trimmed = changes["methods"], changes["trim"] is not None
        joined, details = self._effects(self._store, changes, groups, joint)
        invalid = [
            m
            for m in methods
            if m in SINGLY_ROBUST and not self._bootstrap(m, changes, groups, joined)
        ]
        estimands, arms = self._rows(changes["target"])
        labels = {
            "method": list(methods),
            "estimand": [name + "_trimmed" * trimmed for name in estimands],
            "term": [self._treatment.labels[arm] for arm in arms],
        }
        results = self._labelled(labels, joined, groups)
        shape = (len(methods), len(groups), len(arms))

        def note(rows: np.ndarray, text: str, undefined: bool = False) -> None:
            if rows.any():
                results.note(np.broadcast_to(rows, shape).ravel(), text, undefined)

        def either(flag: np.ndarray) -> np.ndarray:
            """From `[groups, arms]` flags, the results that rest on a flagged arm."""
            return flag[:, arms] | (flag[:, :1] & (np.array(estimands) != "mean"))

        seen, events = details["seen"].min(0), details["events"].min(0)
        empty = seen == 0
        focus = {"att": slice(1, None), "atc": slice(0, 1)}.get(changes["target"], slice(0))
        empty |= empty[:, focus].any(1, keepdims=True) & (len(self._own) == 2 or focus.start == 0)
        note(either(empty), "undefined: an arm has no rows", undefined=True)
        note(either((seen < FEW_ROWS) & ~empty), f"an arm has under {FEW_ROWS} rows")
        if self._outcome.classes:
            none, only = (
                (events == 0) & ~empty,
                ((details["seen"] - details["events"]).min(0) == 0) & ~empty,
            )
            odds = np.array(estimands) == "odds_ratio"
            undefined = (either(none) & np.isin(estimands, RATIOS)) | (either(only) & odds)
            note(undefined, "undefined: an arm has no events, or only events", undefined=True)
            note(
                either(none | only) & ~undefined,
                "an arm has no events, or only events: the interval is too narrow",
            )
        note(~details["converged"].all(0).T[..., None], "the fluctuation did not converge")
        unexplained = np.isnan(results.values).any(0) & ~np.isin(
            np.arange(np.prod(shape)), list(results.notes)
        )
        note(unexplained.reshape(shape), "undefined: an estimated risk is not between 0 and 1")
        note(
            np.isin(methods, invalid)[:, None, None],
            "no valid interval: it would ignore the error of a flexible model",
        )
        if trimmed:
            results.extras["rows"] = (
                np.broadcast_to(median(details["rows"])[:, None], shape).ravel().astype(int)
            )
        return results

    def _bootstrap(
        self, method: str, changes: dict[str, Any], groups: list[Group], joined: Joined
    ) -> bool:
        """Give a baseline its bootstrap variance if that is valid, and say whether it is."""
        names = [name for name in SINGLY_ROBUST[method] if name in self._study.nuisances]
        if changes["target"] == "ato" or changes["trim"] is not None:
            names.append("propensity")  # it defines the population
        known = {"propensity"} if self._choices.known_propensity else set()
        names, place = sorted(set(names) - known), changes["methods"].index(method)
        if not all(map(self._is_parametric, names)):
            joined.variance[:, place] = np.nan
            return False
        key = " ".join(names)
        if key not in self._bootstraps:
            self._bootstraps[key] = self._store.bootstrap(names, BOOTSTRAP_DRAWS)
        alone = {**changes, "methods": (method,)}
        draws = self._effects(self._bootstraps[key], alone, groups, joint=False)[0].value[:, 0]
        # Random weights on few clusters spread too little, by this factor.
        units = self._design().clusters or np.count_nonzero(self._study.weights)
        with np.errstate(invalid="ignore"):
            spread = (draws - draws.mean(0)) * ((units + 1) / (units - 1) / (len(draws) - 1)) ** 0.5
        joined.variance[:, place] = (spread**2).sum(0)
        if joined.covariance is not None:
            joined.covariance[:, place] = spread.T @ spread
        return True

    def _weighting(self, target: str, clip: Any) -> Weighting:
        return Weighting(self._first, self._own, self._study.weights, self._floors(clip), target)

    def overlap(self, *, target: str = "ate", clip: float | str | None = None) -> Overlap:
        """Propensity ranges, rows clipped, effective sample sizes and covariate balance."""
        if target == "att" and len(self._own) > 2:
            raise ValueError("Beyond two arms each contrast has its own treated: use target='ate'.")
        return self._weighting(target, clip).overlap(self._treatment.labels, self._study.covariates)

    def across_bounds(
        self, bounds: Sequence[float] = BOUNDS, *, trim: bool = False, **options: Any
    ) -> pd.DataFrame:
        """The contrasts of `table(**options)` at each clipping bound, or each trimming bound."""
        name = "trim" if trim else "clip"
        if bounds is BOUNDS:
            bounds = [bound * 2 / len(self._own) for bound in BOUNDS]
        settings: list[dict[str, Any]] = [{name: bound} for bound in bounds]
        tables = pd.concat(self.table(**options, **one).assign(**one) for one in settings)
        return tables[~tables["estimand"].str.startswith("mean")].reset_index(drop=True)

    def posterior_draws(self, **options: Any) -> pd.DataFrame:
        """TMLE on each posterior draw of each repeat; options are `target`, `clip`, `fluctuation`.

        Their spread shows the nuisance models' uncertainty alone. It is not an interval.
        """
        changes = self._changes(method="posterior_tmle", trim=None, **options)
        draws = self._store.ask(
            lambda inputs, fitted: replace(inputs.question, **changes).posterior_draws(
                fitted, inputs.rows
            )
        )
        estimands, arms = self._rows(changes["target"])
        draws[..., np.isin(estimands, RATIOS)] = np.exp(draws[..., np.isin(estimands, RATIOS)])
        repeat, draw, row = np.indices(draws.shape).reshape(3, -1)
        terms = pd.Series(self._treatment.labels).to_numpy()[arms]
        return pd.DataFrame(
            {
                "repeat": repeat,
                "draw": draw,
                "estimand": np.array(estimands)[row],
                "term": terms[row],
                "estimate": draws.ravel(),
            }
        )

    def sensitivity(
        self,
        cf_y: float = 0.03,
        cf_d: float = 0.03,
        rho: float = 1.0,
        *,
        target: str = "ate",
        clip: float | str | None = None,
        level: float = 0.95,
        null: float = 0.0,
    ) -> pd.DataFrame:
        """Bounds on the AIPW effect under hidden confounding of a given strength.

        Args:
            cf_y: the share of the outcome's residual variance that the confounder explains.
            cf_d: the share that it adds to the variance of the inverse-probability weights.
            rho: the correlation of those two errors; 1 is the worst case.
            target: `"ate"`, `"att"` or `"atc"`.
            clip: as in `table`.
            level: of the one-sided confidence limits on the bounds.
            null: the value that the robustness values refer to.

        Returns:
            `bound_lower` and `bound_upper`, with their limits `lower` and `upper`; `robustness`,
            the `cf_y = cf_d` at which a bound reaches the null, and `robustness_limit`, at which
            its limit does. A binary outcome adds the `e_value` of the risk ratio and the
            `e_value_limit` of its interval.
        """
        if target == "ato":
            raise ValueError(
                "No bound applies to target='ato': a confounder would change its population."
            )
        table = self._bounds(
            self._changes(target, clip=clip), Confounder(cf_y, cf_d, rho), level, null
        )
        if self._outcome.classes:
            ratios = self.table(target=target, clip=clip, level=level)
            ratios = ratios[(ratios["method"] == "aipw") & (ratios["estimand"] == "risk_ratio")]
            table["e_value"] = e_value(ratios["estimate"].to_numpy())
            table["e_value_limit"] = e_value(
                np.clip(1, ratios["lower"].to_numpy(), ratios["upper"].to_numpy())
            )
        return table

    def plot_overlap(self, ax: Axes | None = None, arm: Any = None) -> Axes:
        """Histograms, by the arm taken, of the chance of `arm`: by default the last."""
        labels, counted = self._treatment.labels, self._study.weights > 0
        shown = len(labels) - 1 if arm is None else labels.index(arm)
        chance = self._first["propensity"][shown]
        by_arm = {
            label: chance[counted & (self._arms == code)] for code, label in enumerate(labels)
        }
        return plots.overlap(by_arm, self._treatment.name, labels[shown], ax)

    def plot_balance(self, ax: Axes | None = None, **options: Any) -> Axes:
        """Standardised mean differences before and after weighting, from `overlap(**options)`."""
        return plots.balance(self.overlap(**options).balance, ax)

    def _account(self, full: bool = False) -> render.Account:
        counted = self._study.weights > 0
        seen = self._outcome.values[self._own.any(0) & counted]
        scaled = (self._first["outcome"][:, counted] - seen.min()) / np.ptp(seen)
        facts = wording.TreatmentFacts(
            treatment=self._treatment.name,
            arms=dict(
                zip(self._treatment.labels, np.bincount(self._arms[counted]).tolist(), strict=True)
            ),
            outcome=self._outcome.name,
            levels=self._outcome.levels,
            missing=int(counted.sum()) - len(seen),
            overlap=self._overlap,
            known_propensity=self._choices.known_propensity,
            per_arm=len(self._store.inputs.models.get("outcome", ())),
            bounded=int((abs(scaled - 0.5) > 0.5 - MARGIN).sum()),
        )
        account = wording.treatment_account(
            facts,
            self._design(self._choices.double_cross_fit),
            self.table(),
            self._alerts,
            self.losses(),
        )
        if full:
            overlap = self.overlap()
            account.tables["Overlap"], account.tables["Covariate balance"] = (
                overlap.arms,
                overlap.balance,
            )
            for title, trim in (
                ("Across clipping bounds", False),
                ("Across trimming bounds", True),
            ):
                table = self.across_bounds(trim=trim, method="aipw")
                account.tables[title] = table[table["estimand"].str.startswith("ate")].drop(
                    columns="p_value"
                )
        return account
