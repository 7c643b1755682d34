"""What every fit can do with its stored predictions."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes

from jaxdr.analysis import sensitivity, varying
from jaxdr.analysis.results import Joined, Results
from jaxdr.analysis.store import Inputs, Store
from jaxdr.analysis.study import Study
from jaxdr.core.estimate import Moments
from jaxdr.core.learner import Learner
from jaxdr.core.nuisances import Nuisances, all_arms
from jaxdr.data.errors import InferenceWarning, check_limit
from jaxdr.data.roles import Variable
from jaxdr.data.splitting import clusters_per_arm
from jaxdr.learners import GLM, Mean, Stack
from jaxdr.report import plots, render, wording

FEW_CLUSTERS = 10  # degrees of freedom below which even t intervals are doubtful
FEW_ROWS = 10  # in an arm of a subgroup, or near a point of a curve
Group = tuple[Any, np.ndarray | None]


class Fit:
    """The base of the fits that the three entries return. No method here refits a model."""

    table: Callable[..., pd.DataFrame]
    # Set by a subclass before `_finish`.
    _outcome: Variable
    _arms: np.ndarray  # [n] the arm of each row, or zeros where there are none
    _scores: dict[str, list[Any]]  # the labels of `question.scores`: method, estimand and term

    def __init__(self, study: Study, store: Store) -> None:
        self._study, self._store = study, store
        self._alerts: list[str] = []

    def _finish(self) -> None:
        """Fit the models, keep the default table, and warn of what could make it wrong."""
        self._default = self._results()
        self._first = self._predictions(0)
        for name, part in self._store.status.items():
            done = np.concatenate([converged for converged, _ in part])
            if not done.all():
                self._alert(wording.unconverged(name, int((~done).sum()), len(done)))
        if (freedom := self._freedom(None)) < FEW_CLUSTERS:
            self._alert(wording.few_clusters(freedom))

    def _alert(self, text: str, category: type[Warning] = InferenceWarning) -> None:
        self._alerts.append(text)
        warnings.warn(text, category, stacklevel=5)

    @property
    def repeats(self) -> int:
        """The number of repeated splits."""
        return self._store.plan.repeats

    def _results(self, by: Any = None, joint: bool = False, **options: Any) -> Results:
        raise NotImplementedError

    def _account(self, full: bool = False) -> render.Account:
        raise NotImplementedError

    def _freedom(self, member: np.ndarray | None) -> float:
        """One less than the clusters of the arm that is in fewest, which may be all it has."""
        if (clusters := self._study.clusters) is None:
            return np.inf
        used = (self._study.weights > 0) & (True if member is None else member)
        spread = clusters_per_arm(clusters[used], self._arms[used])
        return float(spread[spread > 0].min(initial=len(clusters)) - 1) or np.nan

    def _groups(self, by: Any) -> list[Group]:
        """Each subgroup's label and members."""
        if by is None:
            return [(None, None)]
        codes, labels = self._study.covariates.require(by, "by=").levels()
        check_limit("groups", len(labels), f"Cut {by!r} into bands, or use fit.curve({by!r}).")
        return [(label, codes == code) for code, label in enumerate(labels)]

    def _effects(
        self, store: Store, changes: dict[str, Any], groups: list[Group], joint: bool
    ) -> tuple[Joined, Any]:
        """Ask the question within each subgroup; its details come as `[repeats, groups, ...]`."""

        def ask(inputs: Inputs, nuisances: Nuisances) -> Any:
            question, parts = replace(inputs.question, **changes), []
            for _, member in groups:
                rows = inputs.rows
                if member is not None:
                    rows = replace(rows, weights=self._study.floats(self._study.weights * member))
                moments, details = question.effects(nuisances, rows)
                parts.append((moments if joint else moments.alone(), details))
            moments, details = zip(*parts, strict=True)
            stacked = jax.tree.map(lambda *leaves: np.stack(leaves, 1), *details)
            return Joined.of(list(moments), joint), stacked

        return store.ask(ask)

    def _labelled(
        self, labels: dict[str, list[Any]], joined: Joined, groups: list[Group]
    ) -> Results:
        """Results, given the labels of one subgroup's rows."""
        each = len(labels["term"])
        if groups[0][1] is not None:
            labels = {k: v if k == "method" else v * len(groups) for k, v in labels.items()}
            labels["group"] = [label for label, _ in groups for _ in range(each)]
        freedom = np.repeat([self._freedom(member) for _, member in groups], each)
        results = Results.of(labels, joined, freedom)
        results.note(np.isnan(results.freedom), "no interval: an arm is in one cluster")
        solved = all(done.all() for part in self._store.status.values() for done, _ in part)
        results.note(not solved, "a nuisance model did not converge")
        return results

    def _table(
        self, options: dict[str, Any], level: float, per_repeat: bool, simultaneous: bool
    ) -> pd.DataFrame:
        options = {name: value for name, value in options.items() if value is not None}
        results = (
            self._results(joint=simultaneous, **options)
            if options or simultaneous
            else self._default
        )
        return results.table(level, per_repeat, simultaneous)

    def heterogeneity(self, by: Any, **options: Any) -> pd.DataFrame:
        """Wald tests that each result is the same in all subgroups of the covariate `by`.

        Other options are those of `table`. Subgroups without an estimate are left out of `df`.
        """
        return self._results(by, joint=True, **options).equal_groups()

    def projection(
        self, columns: Any, *, level: float = 0.95, simultaneous: bool = False
    ) -> pd.DataFrame:
        """The effect's best linear approximation in some covariates, with a row per `coefficient`.

        A labelled covariate gets an indicator for each label but the first.
        """
        results = varying.projection(
            self._study, self._store, self._scores, columns, self._freedom(None)
        )
        return results.table(level, simultaneous=simultaneous)

    def curve(
        self,
        column: Any,
        at: Sequence[float] | None = None,
        *,
        kernel: str = "gaussian",
        bandwidth: float | None = None,
        level: float = 0.95,
        simultaneous: bool = False,
    ) -> pd.DataFrame:
        """The effect along one numeric covariate, by kernel smoothing.

        Args:
            column: the covariate.
            at: where to estimate; by default 50 points between its 5th and 95th percentiles.
            kernel: `"gaussian"`, `"epanechnikov"`, `"tricube"` or `"boxcar"`, at unit variance.
            bandwidth: by default the normal reference rule, undersmoothed by `n**0.1`.
            level: of the intervals.
            simultaneous: whether they cover all of a method's points at once.

        Returns:
            The usual table with an `at` column, and a `note` where there is too little data.
            An instrumental fit adds each point's `robust_set`.
        """
        smoother = varying.Smoother(self._study, self._store, column, at, kernel, bandwidth)
        results, score = smoother.results(self._scores, self._freedom(None), simultaneous)
        sparse = smoother.effective_rows(self._arms) < FEW_ROWS * (1 if self._arms.any() else 2)
        results.note(np.resize(sparse, len(results.freedom)), "too little data near this point")
        self._add_robust_sets(results, score, level)
        return results.table(level, simultaneous=simultaneous)

    def _add_robust_sets(self, results: Results, score: Moments, level: float) -> None:
        """Only instrumental fits have them."""

    def _bounds(
        self, changes: dict[str, Any], confounder: sensitivity.Confounder, level: float, null: float
    ) -> pd.DataFrame:
        elements = self._store.ask(
            lambda inputs, nuisances: replace(inputs.question, **changes).confounding(
                nuisances, inputs.rows
            )
        )
        rows = [
            {
                "method": self._scores["method"][0],
                "estimand": changes.get("target", "effect"),
                "term": term,
            }
            | sensitivity.bounds(
                Moments(elements.value[:, k], elements.covariance[:, k]),
                confounder,
                level,
                null,
                self._freedom(None),
            )
            for k, term in enumerate(self._scores["term"])
        ]
        return pd.DataFrame(rows)

    def _predictions(self, repeat: int) -> dict[str, np.ndarray]:
        predictions = self._store.repeat(repeat)
        if "propensity" in predictions:
            predictions["propensity"] = all_arms(predictions["propensity"])
        return predictions

    def predictions(self, repeat: int = 0) -> pd.DataFrame:
        """One repeat's folds and raw out-of-fold predictions, on the data's index."""
        if not 0 <= repeat < self.repeats:
            raise ValueError(f"repeat must be from 0 to {self.repeats - 1}, not {repeat}.")
        return self._study.layout(self._predictions(repeat))

    def losses(self) -> pd.DataFrame:
        """Each model's out-of-fold loss in the first split, and each member's of a `Stack`.

        `loss` is the mean squared error; for classes that is the Brier score, and `log_loss`
        is given too. A member's `loss` and `weight` are means over the inner validations of all
        folds and repeats.
        """
        rows = []
        for name, nuisance in self._study.nuisances.items():
            fits = self._store.status.get(name, [(None, None)])
            # One model may give several columns: classes, or arms when they are a feature.
            columns = np.array_split(np.arange(len(nuisance.columns)), len(fits))
            learners: Sequence[Learner | None] = self._learners(name) or (None,)
            for (_, members), own, learner in zip(fits, columns, learners, strict=True):
                model = name if len(own) > 1 else nuisance.columns[own[0]]
                losses = nuisance.losses(self._first[name], own, self._study.weights)
                rows.append((model, repr(learner) if learner else "supplied", *losses, np.nan))
                if members is not None and isinstance(learner, Stack):
                    means = zip(learner.members, members.mean(0, dtype=float), strict=True)
                    rows += [
                        (model, repr(one), loss, np.nan, weight) for one, (loss, weight) in means
                    ]
        return pd.DataFrame(rows, columns=["model", "learner", "loss", "log_loss", "weight"])

    def _learners(self, name: str) -> list[Learner]:
        """Those that fitted a nuisance's models, which the data's shape may have changed."""
        return [one.learner for one in self._store.inputs.models.get(name, ())]

    def _is_parametric(self, name: str) -> bool:
        learners = self._learners(name)
        return bool(learners) and all(isinstance(one, GLM | Mean) for one in learners)

    def _design(self, double: bool = False) -> wording.Design:
        study = self._study
        return wording.Design(
            rows=len(study.weights),
            empty_rows=int((~study.frame.used).sum()),
            zero_weights=int((study.weights == 0).sum()),
            weights=study.settings.weights,
            cluster=study.settings.cluster,
            clusters=0
            if study.clusters is None
            else len(np.unique(study.clusters[study.weights > 0])),
            freedom=self._freedom(None),
            folds=study.splitting.folds,
            given_folds=study.splitting.given is not None,
            double=double,
            repeats=self.repeats,
            seed=study.settings.seed,
            models={
                name: (" and ".join(dict.fromkeys(map(repr, self._learners(name)))), one.covariates)
                if name in study.fitted
                else None
                for name, one in study.nuisances.items()
            },
            flexible=not all(map(self._is_parametric, study.fitted)),
        )

    def __repr__(self) -> str:
        return render.text(self._account())

    def _repr_html_(self) -> str:
        return render.html(self._account())

    def report(self) -> render.Markdown:
        """The reporting checklist of a doubly robust analysis, filled in, as Markdown text."""
        return render.markdown(self._account(full=True))

    def plot(self, ax: Axes | None = None, **options: Any) -> Axes:
        """A forest plot of `table(**options)`; `estimand=` picks one other than the effect."""
        estimand = options.pop("estimand", None)
        return plots.forest({"": self.table(**options)}, ax, estimand)

    def plot_repeats(self, ax: Axes | None = None) -> Axes:
        """The pooled effect and its interval as repeats accumulate."""
        counts = np.unique(np.linspace(1, self.repeats, 100).round().astype(int))
        full = self._default
        tables = [
            replace(full, values=full.values[:count], ses=full.ses[:count])
            .table()
            .assign(repeats=count)
            for count in counts
        ]
        return plots.along(pd.concat(tables), "repeats", "Repeated splits", ax)

    def plot_curve(self, column: Any, ax: Axes | None = None, **options: Any) -> Axes:
        """A plot of `curve(column, **options)`."""
        return plots.along(self.curve(column, **options), "at", str(column), ax)
