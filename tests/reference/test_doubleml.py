"""Against DoubleML, from its stored nuisances or by fitting the same models."""

import numpy as np
import pytest
from peers import Case, check_repeats, close
from scipy.stats import norm
from sklearn.linear_model import LinearRegression

import jaxdr
from jaxdr import core
from jaxdr.learners import GLM

pytestmark = pytest.mark.filterwarnings(
    "ignore::jaxdr.OverlapWarning", "ignore::jaxdr.InferenceWarning"
)
ARMS = {"outcome[0]": "q0", "outcome[1]": "q1", "propensity[1]": "g"}
RESIDUALS = {"outcome": "ey", "treatment": "ea"}


def fitted(entry, case, columns, repeats=slice(None), **options):
    data = case.data.assign(square=case.data["x1"] ** 2)
    covariates = [*case.covariates, "square", *({"group"} & set(data))]
    options = {"treatment": "a", "predictions": case.predictions(columns)[repeats], **options}
    return entry(data, outcome="y", covariates=covariates, **options)


def capped(case, clip, pattern="^g.?_"):
    columns = case.data.filter(regex=pattern).columns
    case.data[columns] = case.data[columns].clip(clip, 1 - clip)
    return case


@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("dml_irm", "ate"),
        ("dml_irm", "ate_clip05"),
        ("dml_irm", "att"),
        ("dml_irm_binary", "ate"),
        ("dml_irm_binary", "att"),
    ],
)
def test_average_effects(name, run):
    settings, wanted = Case(name).run(run)
    fit = fitted(jaxdr.treatment_effect, capped(Case(name), settings["clip"]), ARMS, clip=0)
    check_repeats(fit, wanted, f"method == 'aipw' and estimand == '{run[:3]}'", target=run[:3])


def test_three_arms():
    case = capped(Case("dml_apos"), 0.01)
    columns = {
        f"{ours}[{k}]": f"{theirs}{k}"
        for ours, theirs in [("outcome", "q"), ("propensity", "g")]
        for k in range(3)
    }
    fit, wanted = fitted(jaxdr.treatment_effect, case, columns, clip=0), case.run("apo")[1]
    for name, values in wanted.items():
        estimand, term = ("mean", name[2]) if name.startswith("ey") else ("ate", name[9])
        check_repeats(
            fit, values, f"method == 'aipw' and estimand == '{estimand}' and term == {term}"
        )


MODELS = [
    (jaxdr.treatment_effect, "dml_irm", "ate", ARMS),
    (jaxdr.partially_linear, "dml_plr", "partialling_out", RESIDUALS),
]


@pytest.mark.parametrize(("entry", "name", "run", "columns"), MODELS)
def test_subgroups_and_projection(entry, name, run, columns):
    case = capped(Case(name), 0.01)
    wanted, options = case.run(run)[1], {"clip": 0} if name == "dml_irm" else {}
    fit = fitted(entry, case, columns, **options)
    check_repeats(fit, wanted["gate"], "method != 'tmle' and estimand != 'mean'", by="group")
    projection = fit.projection(["x1", "square"])
    values, ses = (np.array(wanted["cate"][key]) for key in ("repeat_estimates", "repeat_ses"))
    close(projection["estimate"], wanted["cate"]["estimate"])
    close(projection["se"] ** 2, np.median(ses**2 + (values - np.median(values, 0)) ** 2, 0))


@pytest.mark.parametrize(
    ("entry", "name", "run", "columns"), [*MODELS, (*MODELS[0][:2], "att", ARMS)]
)
def test_sensitivity(entry, name, run, columns):
    case = capped(Case(name), 0.01)
    settings, wanted = case.run(run)
    given, wanted = settings["sensitivity"], wanted["sensitivity"]
    options = {"target": run, "clip": 0} if name == "dml_irm" else {}
    row = (
        fitted(entry, case, columns)
        .sensitivity(given["cf_y"], given["cf_d"], given["rho"], **options)
        .iloc[0]
    )
    close([row.bound_lower, row.bound_upper], wanted["bounds"])
    close(row.robustness, wanted["rv"], 1e-5)
    # The limits differ by the pooling rule alone, which widens them a little.
    close([row.lower, row.upper], wanted["ci"], 0.2 * max(wanted["bound_ses"]))
    close(row.robustness_limit, wanted["rva"], 0.02)


def test_partially_linear_model_refitted():
    case = Case("dml_plr")
    for learner in (GLM(penalty=0), LinearRegression()):
        fit = jaxdr.partially_linear(
            case.data,
            outcome="y",
            treatment="a",
            covariates=case.covariates,
            folds=case.folds,
            learner=learner,
        )
        check_repeats(fit, case.run("partialling_out")[1], tolerance=1e-7)


def test_two_treatments_refitted():
    case = Case("dml_plr_two_treatments")
    fit = jaxdr.partially_linear(
        case.data,
        outcome="y",
        treatment=["a1", "a2"],
        covariates=case.covariates,
        folds=case.folds,
        learner=GLM(penalty=0),
    )
    for name, wanted in case.run("partialling_out")[1].items():
        check_repeats(fit, wanted, f"term == '{name}'", 1e-7)
    close(np.diag(fit.covariance()), fit.table()["se"] ** 2)


def test_linear_iv_refitted():
    case = Case("dml_pliv")
    fit = jaxdr.instrumental(
        case.data,
        outcome="y",
        treatment="a",
        instruments="z1",
        covariates=case.covariates,
        folds=case.folds,
        learner=GLM(penalty=0),
    )
    check_repeats(fit, case.run("partialling_out")[1], "method == 'linear_iv'", 1e-7)


def test_linear_iv_with_two_strong_instruments_is_close():
    case = Case("dml_pliv_two_instruments")
    columns = {**RESIDUALS, "instrument[z1]": "ez1", "instrument[z2]": "ez2"}
    row = (
        fitted(jaxdr.instrumental, case, columns, instruments=["z1", "z2"], method="linear_iv")
        .table()
        .iloc[0]
    )
    wanted = case.run("partialling_out")[1]
    close([row.estimate, row.se], [wanted["estimate"], wanted["se"]], 0.2 * wanted["se"])


@pytest.mark.parametrize("name", ["dml_iivm", "dml_iivm_one_sided", "dml_iivm_weak"])
def test_late_and_its_robust_set(name):
    case = capped(Case(name), 0.01)
    wanted = case.run("late")[1]
    columns = {"instrument": "gz"} | {
        f"{ours}_given[{k}]": f"{theirs}z{k}"
        for ours, theirs in [("outcome", "q"), ("treatment", "a")]
        for k in (0, 1)
    }
    options = {"instruments": "z1", "method": "late", "clip": 0}
    check_repeats(fitted(jaxdr.instrumental, case, columns, **options), wanted)
    # The peer's variance is not centred, which amounts to another critical value.
    z = norm.ppf(0.975)
    level = 2 * norm.cdf(z / np.sqrt(1 - z**2 / case.n)) - 1
    for r, pieces in enumerate(wanted["repeat_robust_sets"]):
        fit = fitted(jaxdr.instrumental, case, columns, slice(r, r + 1), **options)
        close(fit.robust_set("late", level), np.array(pieces, float), 1e-8)


def test_one_sided_late_refitted():
    case = Case("dml_iivm_one_sided")
    fit = jaxdr.instrumental(
        case.data,
        outcome="y",
        treatment="a",
        instruments="z1",
        covariates=case.covariates,
        folds=case.folds,
        learner=GLM(penalty=0),
        clip=0.01,
        method="late",
    )
    check_repeats(fit, case.run("late")[1], tolerance=1e-6)


@pytest.mark.parametrize(
    ("entry", "run", "columns"),
    [(jaxdr.treatment_effect, "irm_ate", ARMS), (jaxdr.partially_linear, "plr", RESIDUALS)],
)
def test_clusters_are_close(entry, run, columns):
    case = capped(Case("dml_clusters"), 0.01)
    table = fitted(entry, case, columns, cluster="cluster").table().query("estimand != 'mean'")
    row, wanted = table.iloc[0], case.run(run)[1]
    close(
        [row.estimate, row.se], [wanted["estimate"], wanted["se_with_split_spread"]], 0.1 * row.se
    )


def test_pooling_rule():
    assert core.pool(np.array([1.0, 2, 4]), np.full(3, 0.5)) == (2, np.sqrt(1.25))
