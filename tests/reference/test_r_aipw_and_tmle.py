"""Against R's AIPW and tmle packages."""

import jax.numpy as jnp
import numpy as np
import pytest
from peers import Case, close

import jaxdr
from jaxdr import core
from jaxdr.learners import GLM

pytestmark = pytest.mark.filterwarnings("ignore::jaxdr.OverlapWarning")
CONTRASTS = {
    "ey0": lambda m: m[0],
    "ey1": lambda m: m[1],
    "ate": lambda m: m[1] - m[0],
    "rr": lambda m: jnp.log(m[1] / m[0]),
    "or": lambda m: jnp.log(m[1] / (1 - m[1]) * (1 - m[0]) / m[0]),
}
ROWS = {"ey0": 0, "ey1": 1, "ate": 2, "rr": 3, "or": 4}


def check(value, se, wanted, n, tolerance):
    close(np.exp(value) if "se_log" in wanted else value, wanted["estimate"], tolerance)
    close(se * np.sqrt(n / (n - 1)), wanted.get("se_log", wanted.get("se")), tolerance)


def check_core(means, wanted, n, tolerance=1e-10):
    for name in wanted.keys() & CONTRASTS:
        result = means.map(CONTRASTS[name])
        check(result.value, result.se, wanted[name], n, tolerance)


def check_table(table, wanted, divisor_correction, tolerance):
    for name in wanted.keys() & ROWS:
        row = table.iloc[ROWS[name]]
        close(row.estimate, wanted[name]["estimate"], tolerance)
        close(
            row.se * divisor_correction,
            wanted[name].get("se_log", wanted[name].get("se")),
            tolerance,
        )


def stored(case, suffix="", g="g_0", bounds=(0, 1)):
    data = case.data
    chance = data[g].clip(*bounds)
    q = data[[f"q0{suffix}_0", f"q1{suffix}_0"]].to_numpy()
    return data["y"].to_numpy(), data["a"].to_numpy(), q, np.column_stack([1 - chance, chance])


@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("aipw_binary_prognostic_k5", "default"),
        ("aipw_continuous_k5", "default"),
        ("aipw_continuous_k5", "asymmetric"),
        ("aipw_stratified_k5", "default"),
        ("aipw_stratified_continuous_k5", "default"),
    ],
)
def test_aipw_from_stored_predictions(x64, name, run):
    case = Case(name)
    settings, wanted = case.run(run)
    arrays = stored(case, bounds=settings["g_bounds"])
    check_core(core.aipw(*arrays), wanted, case.n)
    for target in wanted.keys() & {"att", "atc"}:
        effect = core.aipw(*arrays, target=target).map(CONTRASTS["ate"])
        check(effect.value, effect.se, wanted[target], case.n, 1e-10)


@pytest.mark.parametrize(
    "name", ["aipw_binary_prognostic_k5", "aipw_continuous_k5", "aipw_stratified_k5"]
)
def test_glm_refits_the_stored_predictions(name):
    case = Case(name)
    fit = jaxdr.treatment_effect(
        case.data,
        outcome="y",
        treatment="a",
        covariates=case.covariates,
        learner=GLM(penalty=0),
        folds=case.folds,
        per_arm=case.record["settings"]["stratified"],
    )
    ours = fit.predictions()[["outcome[0]", "outcome[1]", "propensity[1]"]]
    close(ours, case.data[["q0_0", "q1_0", "g_0"]], 1e-7)


@pytest.mark.parametrize("name", ["aipw_missing_k1", "aipw_missing_k5"])
def test_missing_outcomes_from_fitting_to_table(name):
    case = Case(name)
    fit = jaxdr.treatment_effect(
        case.data,
        outcome="y",
        treatment="a",
        covariates=case.covariates,
        learner=GLM(penalty=0),
        folds=case.folds,
        per_arm=False,
        clip=0.025,
    )
    check_table(fit.table(), case.run("default")[1], np.sqrt(case.n / (case.n - 1)), 1e-6)


@pytest.mark.parametrize("run", ["default", "weighted_g025", "covariate_g025"])
@pytest.mark.parametrize(
    "name",
    [
        "tmle_binary",
        "tmle_binary_crossfit",
        "tmle_continuous",
        "tmle_missing",
        "tmle_weights",
        "tmle_clusters",
    ],
)
def test_tmle_from_stored_predictions(name, run):
    case = Case(name)
    settings, wanted = case.run(run)
    columns = {"outcome[0]": "q0", "outcome[1]": "q1", "propensity[1]": "g"}
    if name == "tmle_missing":
        columns |= {"response[0]": "pobs0", "response[1]": "pobs1"}
    fit = jaxdr.treatment_effect(
        case.data,
        outcome="y",
        treatment="a",
        covariates=case.covariates,
        predictions=case.predictions(columns),
        clip=settings["g_lower_bound"],
        weights="weight" if "weight" in case.data else None,
        cluster="cluster" if "cluster" in case.data else None,
    )
    table = fit.table(
        method="tmle", fluctuation="weighted" if settings["target_gwt"] else "covariate"
    )
    check_table(
        table, wanted, 1 if "cluster" in case.data else np.sqrt(case.n / (case.n - 1)), 1e-6
    )
    for target in ("att", "atc") if run == "default" and name != "tmle_missing" else ():
        row = fit.table(method="tmle", target=target).iloc[2]
        assert abs(row.estimate - wanted[target]["estimate"]) < 0.35 * row.se


def test_core_tmle(x64):
    case = Case("tmle_weights")
    y, a, q, g = stored(case)
    means = core.tmle(y, a, q, g.clip(0.025), weights=case.data["weight"].to_numpy())
    assert means.converged
    check_core(means, case.run("weighted_g025")[1], case.n, 1e-6)
