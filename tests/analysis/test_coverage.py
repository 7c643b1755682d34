"""Known truths, through the front end: every target and design covers, and is doubly robust."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

import jaxdr
from jaxdr import designs
from jaxdr.learners import GLM

pytestmark = [
    pytest.mark.optimised,
    pytest.mark.filterwarnings("ignore::jaxdr.OverlapWarning", "ignore::jaxdr.InferenceWarning"),
]
REPLICATES = 300
QUICK = {
    "outcome": "y",
    "treatment": "a",
    "learner": GLM(),
    "repeats": 1,
    "compute": jaxdr.Compute(chunk_size=1),
}


def population(rng, n, arms=2, clustered=False):
    """Effects that vary with `x1`. `x2` is a square, so an outcome model without it is wrong."""
    ids = np.arange(n) // 10
    x1 = rng.uniform(-1.5, 1.5, n)
    chances = softmax(np.outer(0.6 * x1 + 0.5 * x1**2 - 0.5, np.linspace(0, 1, arms)), 1)
    a = (rng.random((n, 1)) > chances.cumsum(1)).sum(1)
    effect = 1 + x1 + (rng.normal(size=n)[ids] if clustered else 0)
    y = x1 + x1**2 + a * effect + rng.normal(size=n)
    return pd.DataFrame({"x1": x1, "x2": x1**2, "a": a, "y": y, "id": ids}), effect, chances


def check(tables, truths):
    """About 95% coverage, and a bias that is small beside the spread."""
    estimate, lower, upper = (
        np.array([t[c] for t in tables]) for c in ("estimate", "lower", "upper")
    )
    coverage = ((lower <= truths) & (truths <= upper)).mean(0)
    assert coverage.min() > 0.915, coverage  # three Monte Carlo SEs
    assert coverage.max() < 0.99, coverage
    check_unbiased(estimate, truths)


def check_unbiased(estimate, truths):
    bias = (np.mean(estimate, 0) - truths) / np.std(estimate, 0)
    assert abs(bias).max() < 3.5 / len(estimate) ** 0.5, bias


@pytest.mark.parametrize("design", ["plain", "double", "arms", "missing weighted clustered"])
def test_every_target_covers_and_survives_a_wrong_outcome_model(design):
    arms, messy = 2 + (design == "arms"), design.startswith("missing")
    rng = np.random.default_rng(0)
    large, effect, chances = population(rng, 1_000_000, arms)
    # Where weighted, the population is the one that the weights describe.
    weight = expit(large["x1"]) if messy else 1
    tilts = {
        "ate": lambda k: 1 + 0 * effect,
        "att": lambda k: chances[:, k],
        "atc": lambda k: chances[:, 0],
        "ato": lambda k: 1 / (1 / chances).sum(1),
    }
    truths = np.concatenate(
        [
            [k * np.average(effect, weights=weight * tilt(k)) for k in range(1, arms)] * 2
            for tilt in tilts.values()
        ]
    )
    options = {
        **QUICK,
        "covariates": ["x1", "x2"],
        "double_cross_fit": design == "double",
        "per_arm": True,
    }
    options |= {"weights": "w", "cluster": "id"} if messy else {}

    def effects(data, **more):
        fit = jaxdr.treatment_effect(data, **options, **more)
        table = pd.concat([fit.table(target=target) for target in tilts])
        return table[table["estimand"] != "mean"]

    right, wrong = [], []
    for replicate in range(REPLICATES):
        data = population(rng, 1000, arms, clustered=messy)[0].assign(w=lambda d: expit(d["x1"]))
        if messy:
            data["y"] = data["y"].where(
                rng.random(1000) < expit(2 - 0.7 * data["x2"] - 0.5 * data["a"])
            )
        right.append(effects(data, seed=replicate))
        if replicate < 100:
            wrong.append(effects(data, outcome_covariates=["x1"])["estimate"])
    check(right, truths)
    check_unbiased(wrong, truths)


def test_wrong_propensity_model_trials_subgroups_and_ratios():
    rng, tables = np.random.default_rng(1), []
    large, effect, _ = population(rng, 1_000_000)
    risks = [np.mean(large["y"] + (k - large["a"]) * effect > 1) for k in (0, 1)]
    odds = [risk / (1 - risk) for risk in risks]
    for _ in range(2 * REPLICATES):
        data, _, chances = population(rng, 1000)
        data = data.assign(high=data["x1"] > 0, known=chances[:, 1], event=data["y"] > 1)
        options = {**QUICK, "covariates": ["x1", "x2", "high"]}
        wrong = jaxdr.treatment_effect(data, **options, treatment_covariates=["x1"])
        trial = jaxdr.treatment_effect(data, **{**options, "outcome": "event"}, propensity="known")
        tables.append(
            pd.concat([wrong.table(by="high"), trial.table()]).query("estimand != 'mean'")
        )
    check(
        tables,
        np.array(
            [0.25, 1.75] * 2 + [risks[1] - risks[0], risks[1] / risks[0], odds[1] / odds[0]] * 2
        ),
    )


def test_bootstrap_of_the_baselines_matches_their_spread():
    rng, estimates, ses = np.random.default_rng(2), [], []
    for replicate in range(REPLICATES):
        data = population(rng, 1000, clustered=True)[0]
        fit = jaxdr.treatment_effect(data, **QUICK, covariates=["x1", "x2"], cluster="id")
        fitted = fit.predictions()
        means = [
            (
                fitted[f"outcome[{k}]"].mean(),
                np.average(data["y"], weights=(data["a"] == k) / fitted[f"propensity[{k}]"]),
            )
            for k in (0, 1)
        ]
        estimates.append(np.diff(means, axis=0)[0])
        if replicate < 6:
            ses.append(fit.table(method=["gcomp", "ipw"]).query("estimand == 'ate'")["se"])
    np.testing.assert_allclose(np.mean(ses, 0), np.std(estimates, 0), rtol=0.12)


@pytest.mark.parametrize("repeats", [1, 10])
@pytest.mark.parametrize("instruments", [1, 5])
def test_robust_set_covers_weak_instruments_where_the_usual_interval_does_not(instruments, repeats):
    design = designs.LinearInstruments(500, instruments, strength=0.3)
    robust, usual = [], []
    for seed in range(REPLICATES):
        data = design.frame(seed)
        fit = jaxdr.instrumental(
            data,
            **{**QUICK, "repeats": repeats, "compute": None},
            instruments=list(data.filter(like="z")),
            covariates=["x1", "x2"],
            seed=seed,
        )
        robust.append(
            [
                any(lower <= 1 <= upper for lower, upper in pieces)
                for pieces in fit.strength()["robust_set"]
            ]
        )
        usual.append(fit.table().eval("lower <= 1 <= upper"))
    assert np.mean(robust, 0).min() > 0.915
    assert np.mean(usual, 0).min() < 0.9


def test_slopes_and_late_cover():
    tables = []
    for seed in range(REPLICATES):
        options = {**QUICK, "covariates": ["x1", "x2", "x3"]}
        iv = jaxdr.instrumental(designs.Compliers().frame(seed), **options, instruments="z1")
        tables.append(
            pd.concat(
                [
                    iv.table(),
                    jaxdr.partially_linear(designs.Linear(p=3).frame(seed), **options).table(),
                ]
            )
        )
    check(tables, 1.0)


def test_simultaneous_band_covers_the_whole_curve():
    rng, at, covered = np.random.default_rng(3), np.linspace(-1, 1, 9), []
    for _ in range(REPLICATES):
        fit = jaxdr.treatment_effect(population(rng, 1000)[0], **QUICK, covariates=["x1", "x2"])
        bands = [fit.curve("x1", at, simultaneous=joint) for joint in (False, True)]
        covered.append(
            [((band["lower"] <= 1 + at) & (1 + at <= band["upper"])).all() for band in bands]
        )
    pointwise, joint = np.mean(covered, 0)
    assert pointwise < 0.85
    assert 0.915 < joint < 0.99
