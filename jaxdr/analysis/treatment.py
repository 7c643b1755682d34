"""The entry for a treatment with two or more arms."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxdr.analysis.study import Nuisance, Settings, Study
from jaxdr.analysis.treatment_fit import Choices, TreatmentFit, floors_for
from jaxdr.batch.sizing import Compute
from jaxdr.core.crossfit import Regression
from jaxdr.core.nuisances import Models
from jaxdr.core.questions import ArmQuestion
from jaxdr.data import roles, supplied
from jaxdr.data.errors import DataError
from jaxdr.data.frame import as_names
from jaxdr.data.splitting import clusters_per_arm


def treatment_effect(
    data: Any,
    *,
    outcome: str,
    treatment: str,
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
    response_learner: Any = None,
    per_arm: bool | None = None,
    propensity: Any = None,
    predictions: Any = None,
    clip: float | str = "auto",
    folds: Any = 5,
    repeats: int | None = None,
    seed: Any = 0,
    double_cross_fit: bool = False,
    balance_outcome: bool = False,
    compute: Compute | None = None,
) -> TreatmentFit:
    """The effect of a treatment with two or more arms, by AIPW and TMLE on repeated splits.

    Args:
        data: a pandas, Polars or Arrow data frame. It is not changed.
        outcome: a numeric or two-level column. Gaps are taken to be missing at random.
        treatment: the column of arms.
        covariates: the confounders: numbers, text, categories, booleans or dates.
        outcome_covariates: other covariates for the outcome model.
        treatment_covariates: other covariates for the propensity model.
        reference: the comparison arm; by default the lowest number, false or "no".
        event: the outcome label that counts as 1; by default the higher number, true or "yes".
        weights: a column of sampling weights, on any scale.
        cluster: a column of ids of rows that are not independent.
        learner: the model of every nuisance, from `jaxdr.learners` or scikit-learn; by default
            `Stack()`.
        outcome_learner: another model for the outcome.
        treatment_learner: another model for the propensity.
        response_learner: another model for the chance that the outcome is observed; by default
            the treatment's.
        per_arm: whether each arm gets its own outcome model, rather than one with the arm as a
            feature. By default it does, unless an arm has under 10 rows per covariate.
        propensity: the chance of the non-reference arm where it is known by design, as a number
            or a column's name; or a dict of those by arm. It is not clipped by default.
        predictions: some or all nuisances made elsewhere, laid out as `fit.predictions()`
            returns them; a list gives one frame per repeat.
        clip: the floor of every arm's probability; `"auto"` fits it to the arm's size.
        folds: a count, where 1 means no cross-fitting; or ids, `[n]` or `[repeats, n]`.
        repeats: the number of splits. By default 10, falling to 1 past 100,000 rows.
        seed: an integer or a JAX key, which fixes everything random.
        double_cross_fit: train the outcome model and the others on separate folds.
        balance_outcome: balance the folds on a rare binary outcome as well as on the treatment.
        compute: chunks, memory, precision and progress.

    Raises:
        DataError: before any fitting, if the data is ambiguous or cannot answer the question.
    """
    if len(as_names(treatment)) != 1:
        raise TypeError("treatment must be one column. For several, use jaxdr.partially_linear.")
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
    variables = {
        "outcome": as_names(outcome),
        "treatment": as_names(treatment),
        "propensity": supplied.propensity_columns(propensity),
    }
    study = Study(data, variables, settings)
    arms = roles.read_treatment(study.frame[variables["treatment"][0]], reference)
    y = roles.read_variable(study.frame[variables["outcome"][0]], "outcome", study.weights, event)
    if balance_outcome and not y.classes:
        raise DataError(
            f"balance_outcome needs a binary outcome, and {y.name!r} is not. Leave it out."
        )
    study.encode().check_not_copied(y, "outcome")
    if propensity is not None:
        study.supplied["propensity"] = supplied.read_propensity(propensity, study.frame, arms)

    observed = ~np.isnan(y.values)
    values = np.where(observed, y.values, 0)
    took = arms.codes == np.arange(len(arms.labels))[:, None]
    own = took & observed

    def by_arm(name: str, target: np.ndarray, classes: int, *how: Any) -> Nuisance:
        count = len(arms.labels)
        return Nuisance(
            [f"{name}[{label}]" for label in arms.labels], [target] * count, [classes] * count, *how
        )

    nuisances = {
        "propensity": Nuisance(
            [f"propensity[{label}]" for label in arms.labels],
            [arms.codes],
            [len(arms.labels)],
            study.treatment_covariates,
            study.learner(treatment_learner),
            np.ones((1, len(values)), bool),
        ),
        "outcome": by_arm(
            "outcome",
            values,
            y.classes,
            study.outcome_covariates,
            study.learner(outcome_learner),
            own,
        ),
    }
    if not (observed | (study.weights == 0)).all():
        own_learner = treatment_learner if response_learner is None else response_learner
        nuisances["response"] = by_arm(
            "response", observed * 1.0, 2, study.all_covariates, study.learner(own_learner), took
        )
    study.declare(nuisances)
    study.check_splitting(arms, observed)
    study.covariates.check_not_determined(arms)
    floors = floors_for(
        clip, own, study.weights, known=propensity is not None and "response" not in nuisances
    )
    shifts = _shifts(study, arms, observed) if double_cross_fit else ((), ())

    with jax.enable_x64(True):
        models = _models(study, arms, per_arm, shifts)
        drawn = any(one.learner.draws for part in models.values() for one in part)
        question = ArmQuestion(
            study.floats(values),
            jax.device_put(arms.codes),
            jax.device_put(observed) if "response" in nuisances else None,
            study.floats(floors),
            bool(y.classes),
            ("aipw", "tmle", "posterior_tmle")[: 2 + drawn],
        )
        kinds = 2 * arms.codes + (values > 0) if balance_outcome else arms.codes
        store = study.store(question, models, kinds, observed)
    choices = Choices(floors, propensity is not None, double_cross_fit)
    return TreatmentFit(study, store, arms, y, choices)


def _models(study: Study, arms: roles.Treatment, per_arm: bool | None, shifts: Any) -> Models:
    def build(name: str, nuisance: Nuisance) -> tuple[Regression, ...]:
        part: tuple[Regression, ...]
        if name == "propensity":
            part = (study.regression(nuisance, study.x(nuisance)),)
        elif _separate(study, name, nuisance) if per_arm is None else per_arm:
            part = study.per_arm(nuisance)
        else:
            part = study.with_arm(nuisance, arms.codes)
        return tuple(replace(one, shifts=shifts[name == "outcome"]) for one in part)

    return study.models(build)


def _separate(study: Study, name: str, nuisance: Nuisance) -> bool:
    """Whether each arm should have its own model."""
    seen = [nuisance.targets[0].compress(rows & (study.weights > 0)) for rows in nuisance.rows]
    if any(np.ptp(target) == 0 for target in seen):
        return True  # only a model of its own predicts a constant arm exactly
    # What limits a model of missingness is the rarer of its two classes.
    counts = [min(t.sum(), len(t) - t.sum()) if name == "response" else len(t) for t in seen]
    return study.enough_rows(np.array(counts), nuisance.covariates)


def _shifts(
    study: Study, arms: roles.Treatment, observed: np.ndarray
) -> tuple[tuple[int, ...], ...]:
    """The folds after a row's own train its propensity, and the rest its outcome model."""
    plan, used = study.splitting, observed & (study.weights > 0)
    if plan.folds < 3:
        raise DataError(f"Double cross-fitting needs three folds or more, not {plan.folds}.")
    layouts = [] if plan.given is None else list(plan.given)
    spreads = [clusters_per_arm(ids[used], arms.codes[used]) for ids in layouts]
    if study.clusters is not None:
        spreads.append(clusters_per_arm(study.clusters[used], arms.codes[used]))
    if any(spread.min() < plan.folds for spread in spreads):
        raise DataError(
            f"Double cross-fitting needs every arm of {arms.name!r} in each of the {plan.folds} "
            f"folds, but one can reach only {min(s.min() for s in spreads)}. Use fewer folds."
        )
    middle = (plan.folds + 1) // 2
    return tuple(range(1, middle)), tuple(range(middle, plan.folds))
