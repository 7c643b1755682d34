"""What a fit of `treatment_effect` does, on the inputs that break similar libraries."""

import pickle
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

import jaxdr
from jaxdr import Compute, core, designs
from jaxdr.learners import GLM, BayesianMLP, Mean, Stack

DATA = designs.Linear(400, 3).frame().assign(sex=np.resize(["f", "m"], 400), id=np.arange(400) // 8)
COVARIATES = ["x1", "x2", "x3", "sex"]
NUMBERS = ["estimate", "se", "lower", "upper", "p_value"]


def fitted(data=DATA, **options):
    defaults = {
        "outcome": "y",
        "treatment": "a",
        "covariates": COVARIATES,
        "learner": GLM(),
        "repeats": 3,
    }
    return jaxdr.treatment_effect(data, **defaults | options)


def same(left, right, tolerance=1e-7):
    np.testing.assert_allclose(left[NUMBERS], right[NUMBERS], atol=tolerance)


def arrays(fit, data=DATA):
    predictions = fit.predictions()
    q, g = (predictions.filter(like=name).to_numpy() for name in ("outcome", "propensity"))
    return data["y"].to_numpy(), data["a"].to_numpy(), q, g


@pytest.fixture(scope="module")
def fit():
    return fitted()


def test_table_and_predictions_have_the_documented_layout(fit):
    table = fit.table()
    assert list(table) == ["method", "estimand", "term", *NUMBERS]
    assert table[["method", "estimand", "term"]].to_numpy().tolist() == [
        [method, *row]
        for method in ("aipw", "tmle")
        for row in (("mean", 0), ("mean", 1), ("ate", 1))
    ]
    assert (table[NUMBERS].dtypes == np.float64).all()
    np.testing.assert_allclose(
        table["p_value"], 2 * stats.norm.sf(abs(table["estimate"] / table["se"]))
    )
    assert list(fit.predictions(2)) == [
        "fold",
        "propensity[0]",
        "propensity[1]",
        "outcome[0]",
        "outcome[1]",
    ]
    assert not jax.config.jax_enable_x64


def test_table_pools_its_repeats_by_the_median_rule(fit):
    repeats = fit.table(per_repeat=True).query("method == 'tmle' and estimand == 'ate'")
    centre = repeats["estimate"].median()
    variance = (repeats["se"] ** 2 + (repeats["estimate"] - centre) ** 2).median()
    assert repeats["repeat"].tolist() == [0, 1, 2]
    np.testing.assert_allclose(
        fit.table().iloc[-1][["estimate", "se"]].astype(float), [centre, variance**0.5]
    )
    assert "median rule" in " ".join(str(fit).split())


def test_a_repeat_ignores_chunks_memory_and_the_number_of_repeats(fit):
    other = fitted(repeats=7, seed=jax.random.key(0), compute=Compute(chunk_size=2, memory=0))
    same(other.table(per_repeat=True).query("repeat < 3"), fit.table(per_repeat=True))
    same(
        other.table(per_repeat=True, clip=0.2).query("repeat < 3"),
        fit.table(per_repeat=True, clip=0.2),
    )
    pd.testing.assert_frame_equal(other.predictions(2), fit.predictions(2), atol=1e-7)


def test_new_seed_clip_penalty_or_repeat_count_compiles_nothing(fit, compilations):
    fit.table(clip=0.02)
    compilations.clear()
    fitted(seed=5, clip=0.05, repeats=120, learner=GLM(penalty=1)).table(clip=0.01)
    assert compilations == []


def test_predictions_round_trip_in_whole_or_in_part(fit):
    frames = [fit.predictions(r) for r in range(3)]
    same(fitted(predictions=frames).table(), fit.table(), 1e-12)
    same(fitted(predictions=[f[["fold", "propensity[1]"]] for f in frames]).table(), fit.table())


def test_fit_survives_pickling_in_full_precision(fit):
    same(pickle.loads(pickle.dumps(fit)).table(target="att"), fit.table(target="att"), 1e-12)


def test_float32_is_close(fit):
    same(
        fitted(DATA.assign(x1=DATA["x1"] + 1e9), compute=Compute(dtype="float32")).table(),
        fit.table(),
        1e-4,
    )


def test_a_rows_outcome_does_not_move_its_own_prediction():
    for learner in (GLM(), Stack([GLM(), Mean()])):
        before, after = (
            fitted(
                DATA.assign(y=DATA["y"] + shift * (DATA.index == 7)), learner=learner
            ).predictions()
            for shift in (0, 50)
        )
        np.testing.assert_allclose(after.loc[7], before.loc[7], atol=1e-10)
        assert abs(after - before).max().max() > 0.1


def test_double_cross_fit_rotates_three_folds():
    predictions = fitted(folds=3, double_cross_fit=True, learner=Mean()).predictions()
    means = DATA.groupby([predictions["fold"], "a"])["y"].mean()
    shares = DATA.groupby(predictions["fold"])["a"].mean()
    for fold, rows in predictions.groupby("fold"):
        np.testing.assert_allclose(rows["propensity[1]"], shares[(fold + 1) % 3])
        np.testing.assert_allclose(rows["outcome[1]"], means[(fold + 2) % 3, 1])


def test_zero_weight_equals_dropping_the_row_and_the_scale_of_weights_means_nothing():
    data = DATA.assign(w=np.resize([0.0, 1, 10], 400))
    full, dropped = (
        fitted(data, weights="w"),
        fitted(data.query("w > 0").eval("w = 1e6 * w"), weights="w"),
    )
    for target in ("ate", "att"):
        same(full.table(target=target), dropped.table(target=target))


def test_subgroups_and_trimming_are_row_weights(x64):
    fit = fitted(repeats=1, clip=0)
    y, a, q, g = arrays(fit)
    men, kept = (DATA["sex"] == "m").to_numpy(), g.min(1) >= 0.3
    for rows, table in (
        (men, fit.table(by="sex").query("group == 'm'")),
        (kept, fit.table(trim=0.3)),
    ):
        means = core.tmle(y, a, q, g, weights=rows * 1.0)
        np.testing.assert_allclose(table[["estimate", "se"]].iloc[3:5].T, [means.value, means.se])
    assert set(table["estimand"]) == {"mean_trimmed", "ate_trimmed"}
    assert set(table["rows"]) == {kept.sum()}
    with pytest.raises(jaxdr.DataError, match="covariate"):
        fit.table(by="id")


def test_equal_subgroups_are_tested_with_their_covariance(x64):
    fit = fitted(repeats=1, cluster="id", clip=0)
    ate = [
        core.aipw(*arrays(fit), weights=(DATA["sex"] == sex).to_numpy()).map(lambda m: m[1] - m[0])
        for sex in "fm"
    ]
    sums = pd.Series(np.asarray(ate[0].influence - ate[1].influence)).groupby(DATA["id"]).sum()
    statistic = (ate[0].value - ate[1].value) ** 2 / ((sums**2).sum() * 50 / 49 / 400**2)
    row = fit.heterogeneity("sex").query("method == 'aipw' and estimand == 'ate'").iloc[0]
    assert (row.statistic, row.df) == (pytest.approx(float(statistic)), 1)
    assert (fit.predictions()["fold"].groupby(DATA["id"]).nunique() == 1).all()


def test_baselines_equal_their_formulas_and_need_a_parametric_model_for_an_interval():
    fit = fitted(repeats=1, clip=0)
    y, a, q, g = arrays(fit)
    table = fit.table(method=["gcomp", "ipw", "naive"]).query("estimand == 'mean' and term == 1")
    np.testing.assert_allclose(
        table["estimate"], [q[:, 1].mean(), np.average(y, weights=a / g[:, 1]), y[a == 1].mean()]
    )
    np.testing.assert_allclose(
        table["se"], [*[fit.table()["se"][1]] * 2, y[a == 1].std() / a.sum() ** 0.5], rtol=0.15
    )
    flexible = fitted(learner=Stack([GLM(), Mean()])).table(method=["gcomp", "ipw"])
    assert flexible["estimate"].notna().all()
    assert flexible[["se", "lower", "upper", "p_value"]].isna().all(axis=None)
    assert flexible["note"].str.contains("no valid interval").all()


def test_three_named_arms_equal_a_loop_over_pairs(x64):
    arms = np.random.default_rng(0).integers(0, 3, 400)
    data = DATA.assign(
        a=np.array(["a", "b", "c"])[arms], y=DATA["x1"] + np.array([0, 1, 5])[arms] + DATA["y"]
    )
    fit = fitted(data, reference="b", repeats=1, clip=0)
    y, _, q, g = arrays(fit, data)
    np.testing.assert_allclose(g.sum(1), 1)
    table = fit.table(method="aipw", target="att").query("estimand == 'att'")
    assert table["term"].tolist() == ["a", "c"]
    for column, row in enumerate(table.itertuples(), 1):
        pair = data["a"].isin(["b", row.term]).to_numpy()
        means = core.aipw(
            y[pair],
            (data["a"] != "b").to_numpy()[pair],
            q[pair][:, [0, column]],
            g[pair][:, [0, column]],
            target="att",
        )
        effect = means.map(lambda m: m[1] - m[0])
        np.testing.assert_allclose([row.estimate, row.se], [effect.value, effect.se])
    assert fit.sensitivity(target="att")["estimate"].tolist() == pytest.approx(
        table["estimate"].tolist()
    )


def test_zero_propensities_give_finite_results_and_a_warning_that_leads_the_summary():
    chance = np.where(DATA["x1"] < -1, 0, 0.5)
    data = DATA.assign(a=DATA["a"] * (chance > 0))
    with pytest.warns(jaxdr.OverlapWarning, match="target='att'.*target='ato'"):
        fit = fitted(data, predictions=pd.DataFrame({"propensity[1]": chance}), repeats=1)
    assert str(fit).startswith("WARNING: Poor overlap")
    assert fit.overlap().clipped == (chance == 0).sum()
    assert fit.predictions()["propensity[1]"].min() == 0
    for options in ({}, {"target": "att"}, {"target": "ato"}, {"clip": 0}):
        assert np.isfinite(fit.table(**options)[NUMBERS]).all(axis=None)


def test_overlap_figures_equal_their_formulas(fit):
    overlap, (_, a, _, g) = fit.overlap(), arrays(fit)
    weights = [(a == k) / g[:, k] for k in (0, 1)]
    np.testing.assert_allclose(
        overlap.arms["effective_size"], [w.sum() ** 2 / (w**2).sum() for w in weights]
    )
    rows = np.bincount(a.astype(int))
    np.testing.assert_allclose(overlap.arms["floor"], rows / 400 * 5 / np.sqrt(rows) / np.log(rows))
    x = DATA["x1"]
    after = (np.average(x, weights=weights[1]) - np.average(x, weights=weights[0])) / x.groupby(
        a
    ).var(ddof=0).mean() ** 0.5
    assert overlap.balance["after"][0] == pytest.approx(after)
    bounds = fit.across_bounds([0.01, 0.3])
    same(bounds.query("clip == 0.3"), fit.table(clip=0.3).query("estimand == 'ate'"))


@pytest.mark.parametrize("events", [1, 40])
def test_an_arm_without_events_has_a_difference_but_no_ratio(events):
    data = DATA.assign(y=(DATA["a"] == 1) & (DATA["a"].cumsum() <= events))
    fit = fitted(data)
    table = fit.table()
    ratio = table["estimand"].str.endswith("ratio")
    assert (fit.predictions()["outcome[0]"] == 0).all()
    assert table.loc[ratio, NUMBERS].isna().all(axis=None)
    assert table.loc[ratio, "note"].str.startswith("undefined").all()
    assert np.isfinite(table.loc[~ratio, NUMBERS]).all(axis=None)


def test_rare_outcomes_and_rare_arms_are_spread_over_the_folds():
    data = DATA.assign(y=DATA.index % 80 == 0, a=DATA.index % 80 < 40)
    assert fitted(data, balance_outcome=True).predictions()["fold"][data["y"]].nunique() == 5
    with pytest.warns(jaxdr.InferenceWarning, match="Few clusters"), warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxdr.OverlapWarning)
        fit = fitted(DATA.assign(a=DATA["id"] < 2), cluster="id")
    assert fit.predictions()["fold"][DATA["id"] < 2].nunique() == 2


def test_few_clusters_get_t_intervals():
    data = DATA.assign(id=DATA.index % 4)
    for folds in (2, 4):
        with pytest.warns(jaxdr.InferenceWarning, match="Few clusters"):
            table = fitted(data, cluster="id", folds=folds).table()
        np.testing.assert_allclose(
            (table["upper"] - table["estimate"]) / table["se"], stats.t.ppf(0.975, 3)
        )
    with pytest.raises(jaxdr.DataError, match=r"clusters in .id. \(4\) for 10 folds"):
        fitted(data, cluster="id", folds=10)


def test_summary_tells_of_missing_outcomes_and_of_a_flexible_full_sample_fit():
    data = DATA.assign(y=DATA["y"].where(DATA.index % 10 > 0))
    fit = fitted(data, folds=1, repeats=1, learner=Stack([GLM(), Mean()]))
    summary = " ".join(str(fit).split())
    assert "missing in 40" in summary
    assert "too narrow" in summary
    assert "too narrow" not in str(fitted(folds=1, repeats=1))
    weights = fit.losses().dropna(subset="weight").groupby("model")["weight"]
    np.testing.assert_allclose(weights.sum(), np.ones(4))
    report = fit.report()
    assert all(
        item in report for item in ("| Estimand |", "| Overlap |", "## Across trimming bounds")
    )


def test_simultaneous_intervals_of_independent_rows_follow_sidak(fit):
    slopes = jaxdr.partially_linear(
        DATA.assign(four=DATA.index % 4),
        outcome="y",
        treatment="a",
        covariates=["x1", "x2", "four"],
        learner=GLM(),
    )
    table = slopes.table(by="four", simultaneous=True)
    critical = stats.norm.isf((1 - 0.95**0.25) / 2)
    np.testing.assert_allclose(
        (table["upper"] - table["estimate"]) / table["se"], critical, rtol=0.01
    )


def test_e_value_has_its_closed_form():
    fit = fitted(DATA.assign(y=DATA["y"] > 0.5))
    ratio = fit.table().query("method == 'aipw' and estimand == 'risk_ratio'").iloc[0]
    row = fit.sensitivity().iloc[0]
    for value, risk_ratio in ((row.e_value, ratio.estimate), (row.e_value_limit, ratio.lower)):
        assert value**2 / (2 * value - 1) == pytest.approx(risk_ratio)
    with pytest.raises(ValueError, match="ato"):
        fit.sensitivity(target="ato")


def test_posterior_tmle_adds_the_spread_of_its_draws():
    data = DATA.assign(y=np.random.default_rng(0).random(400) < expit(DATA["y"]))
    fit = fitted(data, learner=BayesianMLP(draws=20), repeats=1)
    table = fit.table().query("estimand == 'ate'").set_index("method")
    draws = fit.posterior_draws().query("estimand == 'ate'")["estimate"]
    assert len(draws) == 20
    assert table.loc["posterior_tmle", "estimate"] == pytest.approx(draws.mean())
    within = (table.loc["posterior_tmle", "se"] ** 2 - draws.var()) ** 0.5
    assert within == pytest.approx(table.loc["tmle", "se"], rel=0.15)


def test_unconverged_fits_are_reported():
    class Failing(Mean):
        def converged(self, state):
            return False

    with pytest.warns(jaxdr.InferenceWarning, match="outcome model did not converge in 30 of 30"):
        fit = fitted(outcome_learner=Failing())
    assert fit.table()["note"].str.contains("did not converge").all()
