"""What the three entries share: checked data, and nuisance regressions built on it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from jaxdr.analysis.store import Inputs, Plan, Store
from jaxdr.batch.runner import as_key
from jaxdr.batch.sizing import Compute
from jaxdr.core.crossfit import Regression
from jaxdr.core.folds import line_up
from jaxdr.core.learner import Learner
from jaxdr.core.nuisances import Models
from jaxdr.core.score import Rows
from jaxdr.core.tracing import HostOrDevice, compiled
from jaxdr.data import roles, splitting, supplied
from jaxdr.data.covariates import Covariates
from jaxdr.data.errors import DataError
from jaxdr.data.frame import Frame, as_names
from jaxdr.learners import GLM, Mean, Stack
from jaxdr.learners.adapter import as_learner

ROWS_PER_COVARIATE = 10  # the least that an arm needs for a model of its own
FEW_ROWS = 2048  # up to here, sharing one compiled program matters more than skipping zeros


@dataclass(frozen=True)
class Settings:
    """The arguments that the entries share, as the caller gave them."""

    covariates: Any
    outcome_covariates: Any
    treatment_covariates: Any
    learner: Any
    folds: Any
    repeats: int | None
    seed: Any
    weights: Any
    cluster: Any
    predictions: Any
    compute: Compute | None


@dataclass(frozen=True)
class Nuisance:
    """One function to be learned, with a column of predictions per arm, class or target."""

    columns: list[str]
    targets: list[np.ndarray]  # [n] per column; or just one, with a column per class
    classes: list[int]  # per target
    covariates: list[Any]
    learner: Learner
    rows: np.ndarray  # [columns or 1, n] where each target is seen

    def losses(
        self, predicted: np.ndarray, columns: np.ndarray, weights: np.ndarray
    ) -> tuple[float, float]:
        """The mean squared error of some columns and, for classes, their log loss."""
        targets, predicted = (
            np.array([self.targets[c % len(self.targets)] for c in columns]),
            predicted[columns],
        )
        weights = np.broadcast_to(weights * self.rows[columns % len(self.rows)], targets.shape)
        if len(self.columns) > len(self.targets):  # a column per class of one target
            hit = self.targets[0] == columns[:, None]
            error = ((hit - predicted) ** 2).sum(0) / (1 + (len(hit) == 2))
            chance, weights = (hit * predicted).sum(0), weights[0]
        else:
            error, chance = (targets - predicted) ** 2, 1 - abs(targets - predicted)
        log_loss = -np.log(chance.clip(min=1e-15)) if self.classes[0] else np.nan * error
        return float(np.average(error, weights=weights)), float(
            np.average(log_loss, weights=weights)
        )


class Study:
    """The caller's data and settings, checked."""

    def __init__(self, data: Any, variables: dict[str, list[Any]], settings: Settings) -> None:
        self.settings = settings
        self.compute = settings.compute or Compute()
        self.key = as_key(settings.seed)
        common, *own = (
            settings.covariates,
            settings.outcome_covariates,
            settings.treatment_covariates,
        )
        if common is None and any(names is None for names in own):
            raise TypeError("Give covariates, or both outcome_covariates and treatment_covariates.")
        self.outcome_covariates, self.treatment_covariates = (
            as_names(common if names is None else names) for names in own
        )
        self.all_covariates = as_names([*as_names(common), *as_names(own[0]), *as_names(own[1])])
        design = {"weight": as_names(settings.weights), "cluster": as_names(settings.cluster)}
        for role, names in {"outcome": variables["outcome"], **design}.items():
            if len(names) > 1 or (role == "outcome" and not names):
                raise TypeError(f"The {role} must be one column, not {names}.")
        self.frame = frame = Frame(
            data,
            {**variables, "covariate": self.all_covariates, **design},
            gaps_allowed="outcome" if "propensity" in variables else "",
        )
        self.weights = np.ones(len(frame))
        if design["weight"]:
            self.weights = roles.read_weights(frame[design["weight"][0]])
        self.clusters = (
            roles.read_clusters(frame[design["cluster"][0]]) if design["cluster"] else None
        )
        self.predictions = supplied.as_repeats(settings.predictions, frame)
        self.splitting = self._read_splitting()
        self.nuisances: dict[str, Nuisance] = {}
        self.supplied: dict[str, np.ndarray] = {}
        self._matrices: dict[Any, Array] = {}

    def _read_splitting(self) -> splitting.Splitting:
        folds, repeats = self.settings.folds, self.settings.repeats
        if not self.predictions:
            return splitting.read_splitting(self.frame, folds, repeats)
        if all("fold" in one for one in self.predictions):
            folds = np.array([one["fold"].to_numpy() for one in self.predictions])
        split = splitting.read_splitting(self.frame, folds, repeats or len(self.predictions))
        if split.repeats != len(self.predictions):
            raise DataError(
                f"There are {split.repeats} repeats but {len(self.predictions)} frames of "
                "predictions. Give a list with one frame per repeat, or leave repeats out."
            )
        return split

    def encode(self) -> Covariates:
        """Encode the covariates, once the other columns have passed their cheaper checks."""
        columns = [self.frame[name] for name in self.all_covariates]
        self.covariates = Covariates(columns, self.weights)
        return self.covariates

    def learner(self, own: Any) -> Learner:
        """A nuisance's own learner, or else the common one, or else the default."""
        chosen = self.settings.learner if own is None else own
        return Stack() if chosen is None else as_learner(chosen)

    def declare(self, nuisances: dict[str, Nuisance]) -> None:
        """Take what is supplied, and check that the learners can fit the rest."""
        self.nuisances = nuisances
        layout = {name: nuisance.columns for name, nuisance in nuisances.items()}
        for name, values in supplied.read_predictions(self.predictions, layout).items():
            if name in self.supplied:
                raise DataError(f"The {name} is given twice: also in predictions. Keep one.")
            if name in ("propensity", "response"):
                binary = name == "propensity" and values.shape[1] == 2
                supplied.check_chances(values, f"The {name} predictions", sum_to_one=binary)
            self.supplied[name] = values
        weighted = bool(np.ptp(self.weights[self.weights > 0]))
        for name, nuisance in self.fitted.items():
            for classes in set(nuisance.classes):
                if objection := nuisance.learner.objection(classes, weighted):
                    raise DataError(
                        f"The {name} model cannot be fitted: {objection}. Each model can have its "
                        "own learner, such as outcome_learner= and treatment_learner=."
                    )

    @property
    def fitted(self) -> dict[str, Nuisance]:
        """The nuisances that are not supplied."""
        return {name: one for name, one in self.nuisances.items() if name not in self.supplied}

    def check_splitting(self, arms: roles.Treatment | None, trainable: np.ndarray) -> None:
        """Refuse folds that leave some fit without what it needs."""
        clusters = None if self.clusters is None else (self.settings.cluster, self.clusters)
        plan = self.splitting if self.fitted else splitting.Splitting(1, 1)
        splitting.check_splitting(plan, arms, trainable & (self.weights > 0), clusters)

    def enough_rows(self, counts: np.ndarray, covariates: list[Any]) -> bool:
        """Whether every arm has the rows for a model of its own."""
        return bool(counts.min() >= ROWS_PER_COVARIATE * self.covariates.width(covariates))

    def floats(self, values: np.ndarray) -> Array:
        """Values on the device, in the precision asked for."""
        return jax.device_put(values.astype(self.compute.dtype, copy=False))

    def x(self, nuisance: Nuisance) -> Array:
        """The nuisance's `[n, p]` covariates on the device."""
        key = (nuisance.learner.symmetric, *nuisance.covariates)
        if key not in self._matrices:
            rows, signs = self.covariates.select(nuisance.covariates, key[0])
            self._matrices[key] = _columns(
                self.covariates.matrix, rows, signs, self.compute.dtype, key[0]
            )
        return self._matrices[key]

    def models(self, build: Callable[[str, Nuisance], tuple[Regression, ...]]) -> Models:
        """The regressions of every nuisance that is not supplied."""
        return {name: build(name, nuisance) for name, nuisance in self.fitted.items()}

    def regression(
        self, nuisance: Nuisance, x: Array, column: int = 0, rows: np.ndarray | None = None
    ) -> Regression:
        """One of the nuisance's targets, regressed on `x` where it is seen."""
        seen = nuisance.rows[column % len(nuisance.rows)] & (self.weights > 0)
        target, learner = nuisance.targets[column], nuisance.learner
        if np.ptp(target.compress(seen)) == 0:
            learner = Mean()
        elif x.shape[1] == 0:
            learner = GLM()
        y, weight = self.floats(target), self.floats(self.weights * seen)
        return Regression.of(learner, x, y, weight, nuisance.classes[column], rows)

    def per_arm(self, nuisance: Nuisance) -> tuple[Regression, ...]:
        """One regression for each arm, on that arm's rows alone."""
        members = [np.flatnonzero(seen & (self.weights > 0)) for seen in nuisance.rows]
        largest = _rounded_up(max(map(len, members)))
        regressions = []
        for arm, rows in enumerate(members):
            # Few sizes, so that arms and similar data sets share compiled programs.
            size = largest
            while size > max(FEW_ROWS, 4 * len(rows)):
                size //= 4
            padded = np.full(size, -1, np.int32)
            padded[: len(rows)] = rows
            worthwhile = FEW_ROWS < len(self.weights) > size
            regressions.append(
                self.regression(nuisance, self.x(nuisance), arm, padded if worthwhile else None)
            )
        return tuple(regressions)

    def with_arm(self, nuisance: Nuisance, arms: np.ndarray) -> tuple[Regression]:
        """One regression with the arm as a feature."""
        y, weight = (
            self.floats(nuisance.targets[0]),
            self.floats(self.weights * nuisance.rows.any(0)),
        )
        learner, x, count = nuisance.learner, self.x(nuisance), len(nuisance.columns)
        return (Regression.with_arm(learner, x, y, weight, nuisance.classes[0], arms, count),)

    def store(
        self, question: Any, models: Models, kinds: np.ndarray, trainable: np.ndarray
    ) -> Store:
        """The predictions-to-be, on folds that are balanced on the kinds of row."""
        plan = self.splitting
        if plan.given is not None:  # so that no row's treatment moves the others' inner folds
            kinds = np.zeros_like(kinds)
        strata, count = splitting.strata_of_units(
            kinds, trainable & (self.weights > 0), self.clusters
        )
        units = line_up(strata, count, self.clusters)
        units, given, key = jax.device_put((units, plan.given, self.key))
        clusters = units.of_row
        rows = Rows(self.floats(self.weights), clusters, 0 if clusters is None else len(strata))
        inputs = Inputs(question, rows, models, units, key, given)
        # The fit must not hold on to the caller's frames.
        self._matrices, self.predictions = {}, []
        self.settings = replace(self.settings, predictions=None)
        self.frame.release()
        return Store(inputs, Plan(plan.folds, plan.repeats, self.supplied, self.compute))

    def layout(self, predictions: dict[str, np.ndarray]) -> pd.DataFrame:
        """One repeat's predictions as a frame on the data's index."""
        fold, labels = predictions["fold"][0], self.splitting.labels
        columns = {"fold": fold.astype(int) if labels is None else labels[fold]}
        for name, nuisance in self.nuisances.items():
            columns.update(zip(nuisance.columns, predictions[name].astype(float), strict=True))
        return pd.DataFrame(columns, index=self.frame.index)


def _rounded_up(count: int) -> int:
    """The next of eight sizes an octave."""
    step = 2 ** max(count.bit_length() - 4, 0)
    return -(-count // step) * step


@compiled("dtype", "centre")
def _columns(
    matrix: HostOrDevice, rows: HostOrDevice, signs: HostOrDevice, dtype: str, centre: bool
) -> Array:
    chosen = matrix[rows] * signs[:, None]
    if centre and dtype == "float32":  # an offset would use up the digits
        chosen -= jnp.mean(chosen, axis=1, keepdims=True)
    return chosen.T.astype(dtype)
