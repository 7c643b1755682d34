"""The facts of a fit in plain words."""

from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from jaxdr.report.render import Account, number

Levels = tuple[Any, Any] | None


@dataclass(frozen=True)
class Design:
    """How any fit was made."""

    rows: int
    empty_rows: int
    zero_weights: int
    weights: Any
    cluster: Any
    clusters: int
    freedom: float
    folds: int
    given_folds: bool
    double: bool
    repeats: int
    seed: Any
    models: dict[str, tuple[str, list[Any]] | None]  # learner and covariates, unless supplied
    flexible: bool


@dataclass(frozen=True)
class OverlapFacts:
    """Overlap in the first split."""

    least: float
    greatest: float
    clipped: int
    rows: int
    kept: np.ndarray  # [arms] share of the effective size that is left after weighting
    floors: np.ndarray
    poor: bool


@dataclass(frozen=True)
class TreatmentFacts:
    """What is particular to a treatment with arms."""

    treatment: Any
    arms: dict[Any, int]  # rows in each, the reference first
    outcome: Any
    levels: Levels
    missing: int
    overlap: OverlapFacts
    known_propensity: bool
    per_arm: int  # the number of outcome models
    bounded: int


@dataclass(frozen=True)
class SlopeFacts:
    """What is particular to numeric treatments."""

    outcome: Any
    levels: Levels
    treatments: dict[Any, Levels]
    instruments: list[Any]


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _names(names: Any, most: int | None = None) -> str:
    names = [str(name) for name in names]
    rest = f" and {len(names) - most} more" if most and names[most:] else ""
    return ", ".join(names[:most]) + rest or "none"


def _outcome(name: Any, levels: Levels) -> str:
    return f"the risk of {name} = {levels[1]}" if levels else str(name)


def _interval(row: Any) -> str:
    if note := getattr(row, "note", ""):
        return f"{number(row.estimate)} ({note})"
    return f"{number(row.estimate)} (95% CI {number(row.lower)} to {number(row.upper)})"


def pieces(found: list[tuple[float, float]]) -> str:
    """A confidence set."""
    if found == [(-np.inf, np.inf)]:
        return "the whole line"
    return " or ".join(f"{number(lower)} to {number(upper)}" for lower, upper in found) or "empty"


def unconverged(name: str, failed: int, fits: int) -> str:
    """A nuisance model's failure."""
    return (
        f"The {name} model did not converge in {failed:,} of {_count(fits, 'fit')}. A covariate "
        "may predict it perfectly or hold extreme values: correct that, or add a penalty."
    )


def few_clusters(freedom: float) -> str:
    """Too few clusters."""
    return (
        f"Few clusters: an arm is in only {freedom + 1:.0f} of them. Intervals use the t "
        f"distribution with {freedom:.0f} degrees of freedom, and may still be too narrow."
    )


def _overlap(facts: OverlapFacts, labels: list[Any]) -> str:
    return (
        f"Propensities run from {facts.least:.3g} to {facts.greatest:.3g}; {facts.clipped:,} of "
        f"{facts.rows:,} rows are clipped; weighting leaves at least {facts.kept.min():.0%} of "
        f"each arm's effective size (least in arm {labels[facts.kept.argmin()]})."
    )


def poor_overlap(facts: OverlapFacts, labels: list[Any]) -> str:
    """Poor overlap, and what to try."""
    return (
        f"Poor overlap. {_overlap(facts, labels)} The average effect rests on extrapolation. "
        "See fit.overlap(), and try a population that the arms share: fit.table(target='att'), "
        "overlap weights with target='ato', or trim=0.1."
    )


def poor_instrument_overlap(facts: OverlapFacts) -> str:
    """Poor overlap of a binary instrument."""
    return (
        f"Poor overlap of the instrument. {_overlap(facts, [0, 1])} The late estimate rests on "
        "extrapolation; linear_iv and ml_iv weigh such rows down."
    )


def explained_treatment(name: Any) -> str:
    """A treatment without variation of its own."""
    return (
        f"The covariates predict the treatment {name} almost exactly, so its effect is not "
        "identified. Remove any covariate that is computed from it."
    )


def weak_instrument(strength: pd.DataFrame, least: float) -> str:
    """A weak instrument, with the sets to report."""
    weak = strength[~(strength["first_stage_f"] >= least)]
    sets = "; ".join(
        f"{row.method}: {pieces(row.robust_set)} (F = {row.first_stage_f:.3g})"
        for row in weak.itertuples()
    )
    return (
        f"Weak instrument. Report the robust 95% confidence set, {sets}. With a first-stage F "
        f"under {least}, the usual interval is not valid."
    )


def _data(design: Design) -> list[str]:
    return [
        f"{_count(design.empty_rows, 'empty row')} left out." * bool(design.empty_rows),
        f"Weighted by {design.weights}." * (design.weights is not None),
        f"Zero weight on {_count(design.zero_weights, 'row')}." * bool(design.zero_weights),
        f"{_count(design.clusters, 'cluster')} of {design.cluster}." * bool(design.clusters),
    ]


def _account(
    title: str, design: Design, table: pd.DataFrame, alerts: list[str], losses: pd.DataFrame
) -> Account:
    """What all fits say alike."""
    fitted = {name: model for name, model in design.models.items() if model}
    source = (
        "given"
        if design.given_folds
        else f"seed {design.seed}"
        if isinstance(design.seed, int)
        else "from a key"
    )
    splitting = f"{'Double cross-fitting on ' * design.double}{design.folds} folds"
    if not fitted:
        splitting = "Predictions as supplied"
    elif design.folds == 1:
        splitting = "None: every model is fitted on the full sample"
        if design.flexible:
            alerts = [
                *alerts,
                "Without cross-fitting, a flexible learner partly fits the noise, so the interval "
                "is too narrow. Use folds=5.",
            ]
    splitting += f"; {_count(design.repeats, 'repeat')} ({source})"
    if design.repeats > 1:
        splitting += ", pooled by the median rule, which adds the spread between splits to the SE"
    errors = "From the efficient influence function"
    if design.clusters:
        errors += (
            f", summed within clusters; t intervals with {design.freedom:.0f} degrees of freedom"
        )
    if table["estimand"].str.contains("ratio").any():
        errors += ". For a ratio, se is that of its logarithm"
    models = [
        f"{name}: {learner} on {_names(columns)}" for name, (learner, columns) in fitted.items()
    ]
    models += [f"{name}: supplied" for name in design.models if name not in fitted]
    shown = losses.assign(learner=losses["learner"].str.replace(r"\(.*", "", regex=True))
    shown.loc[shown["weight"].notna(), ["model", "learner"]] = shown.assign(
        model="", learner="  " + shown["learner"]
    )
    return Account(
        title,
        alerts,
        tables={"Estimates": table, "Out-of-fold fit": shown.dropna(axis=1, how="all")},
        details={"Cross-fitting": f"{splitting}.", "Standard errors": f"{errors}."},
        checklist={
            "Nuisance models": "; ".join(models) + ".",
            "Software": ", ".join(f"{name} {version(name)}" for name in ("jaxdr", "jax")) + ".",
        },
    )


def _adjusted(design: Design) -> str:
    columns = dict.fromkeys(name for model in design.models.values() if model for name in model[1])
    return f"Adjusted for {_names(columns, 12)}." if columns else ""


def treatment_account(
    facts: TreatmentFacts,
    design: Design,
    table: pd.DataFrame,
    alerts: list[str],
    losses: pd.DataFrame,
) -> Account:
    """The account of `treatment_effect`."""
    outcome, labels = _outcome(facts.outcome, facts.levels), list(facts.arms)
    title = (
        f"Effect of {facts.treatment} ({_names(labels[1:], 6)} against {labels[0]}) on {outcome}"
    )
    account = _account(title, design, table, alerts, losses)
    effects = table[(table["method"] == "aipw") & (table["estimand"] == "ate")]
    result = [
        f"If everyone had {facts.treatment} = {row.term} rather than {labels[0]}, {outcome} would "
        f"change by {_interval(row)} on average."
        for row in effects.head(5).itertuples()
    ]
    verdict = "Poor" if facts.overlap.poor else "Adequate"
    floors = _names((f"{floor:.3g}" for floor in facts.overlap.floors), 6)
    account.lead = {
        "Overlap": f"{verdict}. {_overlap(facts.overlap, labels)}",
        "Result": " ".join(result) + " This assumes that the covariates hold every confounder.",
    }
    sizes = _names(
        (f"{count:,} with {facts.treatment} = {arm}" for arm, count in facts.arms.items()), 6
    )
    data = [
        f"{_count(design.rows, 'row')}: {sizes}.",
        f"The outcome is missing in {facts.missing:,}, taken as at random given the covariates "
        "and treatment." * bool(facts.missing),
        *_data(design),
        _adjusted(design),
    ]
    models = {0: "", 1: " One outcome model has the arm as a feature."}.get(
        facts.per_arm, " Each arm has its own outcome model."
    )
    account.details = {
        "Data": " ".join(filter(None, data)),
        **account.details,
        "Bounds": f"Each arm's probability is floored, at {floors}; no row is trimmed. "
        f"TMLE bounded {_count(facts.bounded, 'prediction')} inside the outcome's range.",
    }
    account.checklist = {
        "Estimand": f"The average treatment effect in the whole sample's population. {title}.",
        "Identifying assumptions": "Consistency, no interference, no unmeasured confounding, and "
        "positivity; only the last can be checked in the data."
        + " The propensity is known by design."
        * facts.known_propensity,
        "Estimators": "AIPW and TMLE, from the same nuisance fits and folds. Each is consistent if "
        f"either the outcome model or the weights are right.{models}",
        "Sensitivity to trimming": "See the tables across bounds. Clipping keeps the "
        "population; trimming changes it.",
        **account.checklist,
    }
    return account


def slope_account(
    facts: SlopeFacts, design: Design, table: pd.DataFrame, alerts: list[str], losses: pd.DataFrame
) -> Account:
    """The account of `partially_linear` or `instrumental`."""
    outcome = _outcome(facts.outcome, facts.levels)
    title = f"Effect of {_names(facts.treatments)} on {outcome}"
    if facts.instruments:
        title += f", instrumented by {_names(facts.instruments)}"
        assumptions = (
            "Given the covariates, the instruments are as good as random, move the treatment, and "
            "reach the outcome through it alone."
        )
        meaning = (
            "Where the effect varies, each method averages it over those whom the instruments "
            "move, with its own weights."
        )
        if (table["method"] == "late").any():
            meaning += " late is the mean effect among compliers, if nobody defies the instrument."
    else:
        assumptions = "The covariates hold every confounder."
        meaning = (
            "This is a variance-weighted effect: rows count more where the treatment varies more. "
            "Where the effect varies, it is not the average effect and can rank treatments "
            "wrongly; treatment_effect gives the average."
        )
    account = _account(title, design, table, alerts, losses)

    def change(name: Any) -> str:
        levels = facts.treatments[name]
        return (
            f"{name} = {levels[1]} rather than {levels[0]}"
            if levels
            else f"One unit more of {name}"
        )

    first = table[table["method"] == table["method"][0]]
    result = [
        f"{change(row.term)} changes {outcome} by {_interval(row)}."
        for row in first.head(5).itertuples()
    ]
    account.lead = {
        "Result": " ".join(result),
        "Meaning": meaning,
        "Identifying assumptions": assumptions,
    }
    data = [f"{_count(design.rows, 'row')}.", *_data(design), _adjusted(design)]
    account.details = {"Data": " ".join(filter(None, data)), **account.details}
    return account
