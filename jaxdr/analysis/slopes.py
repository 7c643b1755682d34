"""The entries for numeric treatments: the partially linear model, with or without instruments."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxdr.analysis.slope_fit import InstrumentalFit, PartiallyLinearFit
from jaxdr.analysis.study import Nuisance, Settings, Study
from jaxdr.analysis.treatment_fit import floors_for
from jaxdr.batch.sizing import Compute
from jaxdr.core.crossfit import Regression
from jaxdr.core.learner import Learner
from jaxdr.core.questions import SlopeQuestion
from jaxdr.core.residuals import NEEDS, Variables, with_columns
from jaxdr.data import roles
from jaxdr.data.errors import DataError, check_limit, listing
from jaxdr.data.frame import as_names
from jaxdr.data.roles import Treatment, Variable


def partially_linear(
    data: Any,
    *,
    outcome: str,
    treatment: str | Sequence[str],
    covariates: Sequence[str] | None = None,
    outcome_covariates: Sequence[str] | None = None,
    treatment_covariates: Sequence[str] | None = None,
    reference: Any = None,
    event: Any = None,
    weights: str | None = None,
    cluster: str | None = None,
    learner: Any = None,
    outcome_learner: Any = None,
    treatment_learner: Any = None,
    predictions: Any = None,
    folds: Any = 5,
    repeats: int | None = None,
    seed: Any = 0,
    compute: Compute | None = None,
) -> PartiallyLinearFit:
    """The slope `theta` in `outcome = theta * treatment + f(covariates) + noise`.

    `treatment` is one or several numeric or two-level columns, each adjusted for the others.
    Where the effect varies, the slope weighs rows by the variance of their treatment. The other
    arguments are those of `treatment_effect`. With separate covariate sets, the estimate rests on
    the treatment model holding every confounder.
    """
    settings = Settings(
        covariates,
        outcome_covariates,
        treatment_covariates,
        learner,
        folds,
        repeats,
        seed,
        weights,
        cluster,
        predictions,
        compute,
    )
    names = as_names(treatment)
    if not names:
        raise TypeError("treatment must name one column or more.")
    check_limit("arms", len(names), "Give fewer treatments.")
    study = Study(data, {"outcome": as_names(outcome), "treatment": names}, settings)
    y, treatments = _read(study, as_names(outcome)[0], event, names, reference)
    _check_independent(treatments, "treatment", study.weights)

    def columns(name: str) -> list[str]:
        return [f"{name}[{one}]" for one in names] if len(names) > 1 else [name]

    study.declare(
        {
            "outcome": _mean_of(
                [y] * len(names),
                columns("outcome"),
                study.outcome_covariates,
                study.learner(outcome_learner),
            ),
            "treatment": _mean_of(
                treatments,
                columns("treatment"),
                study.treatment_covariates,
                study.learner(treatment_learner),
            ),
        }
    )
    kinds = _check_binary(study, treatments)
    with jax.enable_x64(True):
        a = study.floats(np.array([one.values for one in treatments]))

        def build(_: str, nuisance: Nuisance) -> tuple[Regression, ...]:
            x = study.x(nuisance)
            return tuple(
                study.regression(nuisance, with_columns(x, a, k) if names[1:] else x, k)
                for k in range(len(names))
            )

        models = study.models(build)
        question = SlopeQuestion(Variables(study.floats(y.values), a), ("plr",))
        store = study.store(question, models, kinds, np.ones(len(kinds), bool))
    return PartiallyLinearFit(study, store, y, treatments)


def instrumental(
    data: Any,
    *,
    outcome: str,
    treatment: str,
    instruments: str | Sequence[str],
    covariates: Sequence[str] | None = None,
    outcome_covariates: Sequence[str] | None = None,
    treatment_covariates: Sequence[str] | None = None,
    method: str | Sequence[str] | None = None,
    reference: Any = None,
    event: Any = None,
    weights: str | None = None,
    cluster: str | None = None,
    learner: Any = None,
    outcome_learner: Any = None,
    treatment_learner: Any = None,
    instrument_learner: Any = None,
    predictions: Any = None,
    clip: float | str = "auto",
    folds: Any = 5,
    repeats: int | None = None,
    seed: Any = 0,
    compute: Compute | None = None,
) -> InstrumentalFit:
    """The effect of a treatment under hidden confounding, from one or several instruments.

    `method` limits the work to some of `"ml_iv"` (the learned, efficient instrument),
    `"linear_iv"` and, for one binary instrument and a binary treatment, `"late"`. By default it
    is all that apply. `instrument_learner` models the instruments, by default like the treatment,
    and `clip` floors their probabilities for `late`. The other arguments are those of
    `treatment_effect`.
    """
    settings = Settings(
        covariates,
        outcome_covariates,
        treatment_covariates,
        learner,
        folds,
        repeats,
        seed,
        weights,
        cluster,
        predictions,
        compute,
    )
    names = {
        "outcome": as_names(outcome),
        "treatment": as_names(treatment),
        "instrument": as_names(instruments),
    }
    if len(names["treatment"]) != 1 or not names["instrument"]:
        raise TypeError("Give one treatment column, and one instrument column or more.")
    study = Study(data, names, settings)
    z = roles.read_instruments([study.frame[name] for name in names["instrument"]], study.weights)
    y, (a,) = _read(study, names["outcome"][0], event, names["treatment"], reference)
    for one in z:
        study.covariates.check_not_copied(one, "instrument")
    _check_independent(z, "instrument", study.weights)
    binary = len(z) == 1 and bool(z[0].classes and a.classes)
    offered = tuple(name for name in NEEDS if binary or name != "late")
    methods = offered if method is None else tuple(as_names(method))
    if not methods or not set(methods) <= set(offered):
        raise DataError(
            f"method must be among {listing(offered)}, not {method!r}. ('late' needs one binary "
            "instrument and a binary treatment.)"
        )

    of_outcome = (study.outcome_covariates, study.learner(outcome_learner))
    of_treatment = (study.treatment_covariates, study.learner(treatment_learner))
    own_learner = treatment_learner if instrument_learner is None else instrument_learner
    z_columns = [f"instrument[{one.name}]" for one in z] if len(z) > 1 else ["instrument"]
    nuisances = {
        "outcome": _mean_of([y], ["outcome"], *of_outcome),
        "treatment": _mean_of([a], ["treatment"], *of_treatment),
        "instrument": _mean_of(z, z_columns, study.all_covariates, study.learner(own_learner)),
        "first_stage": _mean_of([a], ["first_stage"], *of_treatment),
        "first_stage_mean": _first_stage_mean(study, a, of_treatment[1], outcome_learner),
    }
    arms = z[0].values == np.arange(2)[:, None]
    for name, variable, how in (
        (("outcome_given", y, of_outcome), ("treatment_given", a, of_treatment)) if binary else ()
    ):
        columns = [f"{name}[{level}]" for level in z[0].levels or ()]
        nuisances[name] = replace(_mean_of([variable] * 2, columns, *how), rows=arms)
    if "late" in methods:  # inverse weights need probabilities
        nuisances["instrument"] = replace(nuisances["instrument"], classes=[2])
    study.declare(
        {name: one for name, one in nuisances.items() if any(name in NEEDS[m] for m in methods)}
    )
    if ("first_stage" in study.supplied) != ("first_stage_mean" in study.supplied):
        raise DataError("The predictions need both first_stage and first_stage_mean, or neither.")
    kinds = _check_binary(study, [*z[:1], a])
    floors = floors_for(clip, arms, study.weights)

    with jax.enable_x64(True):
        values = study.floats(np.array([one.values for one in z]))

        def build(name: str, nuisance: Nuisance) -> tuple[Regression, ...]:
            if name.endswith("_given"):
                return study.per_arm(nuisance)
            x = (
                with_columns(study.x(nuisance), values)
                if name == "first_stage"
                else study.x(nuisance)
            )
            return tuple(study.regression(nuisance, x, k) for k in range(len(nuisance.columns)))

        models = study.models(build)
        variables = Variables(
            study.floats(y.values),
            study.floats(a.values[None]),
            values,
            study.floats(floors),
            study.splitting.folds,
            "first_stage" not in study.supplied,
        )
        store = study.store(
            SlopeQuestion(variables, methods), models, kinds, np.ones(len(kinds), bool)
        )
    return InstrumentalFit(study, store, y, [a], z)


def _read(
    study: Study, outcome: Any, event: Any, treatments: list[Any], reference: Any
) -> tuple[Variable, list[Variable]]:
    y = roles.read_variable(study.frame[outcome], "outcome", study.weights, event)
    columns = [study.frame[name] for name in treatments]
    # Of several treatments, `reference` speaks to those that have that label.
    a = [
        roles.read_variable(
            c,
            "treatment",
            study.weights,
            reference if len(columns) == 1 or reference in (c.labels or ()) else None,
        )
        for c in columns
    ]
    covariates = study.encode()
    covariates.check_not_copied(y, "outcome")
    for one in a:
        covariates.check_not_copied(one, "treatment")
    return y, a


def _check_independent(variables: list[Variable], role: str, weights: np.ndarray) -> None:
    if (
        len(variables) > 1
        and np.linalg.eigvalsh(np.corrcoef([v.values[weights > 0] for v in variables]))[0] < 1e-10
    ):
        raise DataError(
            f"One of the {role}s {listing(v.name for v in variables)} follows from the others, so "
            "they cannot be told apart. Leave it out."
        )


def _mean_of(
    variables: list[Variable], columns: list[str], covariates: list[Any], learner: Learner
) -> Nuisance:
    """Conditional means. A binary variable is modelled as classes, if the learner can."""
    classes = [0 if learner.objection(one.classes, False) else one.classes for one in variables]
    everywhere = np.ones((1, len(variables[0].values)), bool)
    return Nuisance(
        columns, [one.values for one in variables], classes, covariates, learner, everywhere
    )


def _first_stage_mean(
    study: Study, a: Variable, learner: Learner, outcome_learner: Any
) -> Nuisance:
    """Its target is numeric, so if the treatment's learner only classifies, use the outcome's."""
    regressor = study.learner(outcome_learner) if learner.objection(0, False) else learner
    return _mean_of(
        [replace(a, levels=None)], ["first_stage_mean"], study.treatment_covariates, regressor
    )


def _check_binary(study: Study, variables: list[Variable]) -> np.ndarray:
    """Check the splitting, and return the kinds of row to balance: by the first two binaries."""
    kinds, everywhere = np.zeros(len(study.weights), np.int32), np.ones(len(study.weights), bool)
    study.check_splitting(None, everywhere)
    for number, one in enumerate(one for one in variables if one.levels):
        arms = Treatment(one.name, one.values.astype(np.int32), list(one.levels or ()))
        study.check_splitting(arms, everywhere)
        study.covariates.check_not_determined(arms)
        kinds = 2 * kinds + arms.codes if number < 2 else kinds
    return kinds
