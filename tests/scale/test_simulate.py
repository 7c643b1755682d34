import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxdr
from jaxdr import Compute, core, designs
from jaxdr.learners import GLM


def normals(key):
    return jax.random.normal(key, (25,))


def means(key, data):
    return {"right": (data.mean(), 0.2), "narrow": (data.mean() + 0.1, 0.1)}


def test_figures_and_their_monte_carlo_errors_match_closed_forms():
    table = jaxdr.simulate(normals, means, truth=0, replicates=20_000).table().set_index("method")
    assert list(table.index) == ["right", "narrow"]
    z = stats.norm.ppf(0.975)
    narrow = np.diff(stats.norm.cdf([-z * 0.1, z * 0.1], 0.1, 0.2))[0]
    known = {"bias": [0, 0.1], "sd": 0.2, "rmse": [0.2, 0.05**0.5], "coverage": [0.95, narrow]}
    for name, values in known.items():
        assert (abs(table[name] - values) < 3.5 * table[f"{name}_mcse"]).all()
    np.testing.assert_allclose(table["width"], 2 * z * np.array([0.2, 0.1]))
    errors = table.loc["right", ["bias_mcse", "sd_mcse", "coverage_mcse"]] * 20_000**0.5
    np.testing.assert_allclose(errors, [0.2, 0.2 / 2**0.5, (0.95 * 0.05) ** 0.5], rtol=0.05)


def test_a_replicate_depends_on_the_seed_and_its_number_alone(compilations):
    def run(count, **options):
        return jaxdr.simulate(normals, means, truth=0, replicates=count, **options).replicates()[
            "estimate"
        ][:10]

    first = run(10)
    compilations.clear()
    np.testing.assert_allclose(run(333), first)
    assert not np.allclose(run(10, seed=1), first)
    assert compilations == []
    for size in (1, 7):
        np.testing.assert_allclose(run(20, compute=Compute(chunk_size=size)), first)


def test_existing_data_sets_with_their_own_truths_and_failures_left_out():
    values = np.array([1.0, 2.5, np.nan, 4.0, 99.0])

    def estimate(key, data):
        converged = data["value"] < 50
        return {"only": core.Pooled(data["value"], jnp.ones(()), None, None, converged, None)}

    study = jaxdr.simulate({"value": values}, estimate, truth=np.arange(5.0))
    assert study.replicates()["failed"].tolist() == [False, False, True, False, True]
    row = study.table().iloc[0]
    assert (row.bias, row.failed, row.coverage) == (pytest.approx(3.5 / 3), 2, 1)
    with pytest.raises(ValueError, match="truth"):
        jaxdr.simulate({"value": values}, estimate, truth=[1, 2])
    with pytest.raises(jaxdr.DataError, match="limit"):
        jaxdr.simulate(normals, means, truth=0, replicates=10**10)


@pytest.mark.optimised
def test_logistic_aipw_and_tmle_cover_on_small_samples():
    def estimate(key, data):
        options = {"learner": GLM(), "binary": True, "folds": 10}
        return {
            method: core.ate(key, *data, method=method, **options) for method in ("aipw", "tmle")
        }

    design = designs.Eager()
    table = jaxdr.simulate(design, estimate, truth=design.truth, replicates=2000).table()
    assert table["coverage"].between(0.935, 0.975).all()
    assert (abs(table["bias"]) < 3 * table["bias_mcse"]).all()
    assert (table["failed"] == 0).all()


def test_designs_know_their_truths():
    hidden, two = designs.HiddenConfounder(), designs.TwoTreatments()
    np.testing.assert_allclose([hidden.truth, hidden.causal_effect], [0.0857, 0.0685], atol=2e-4)
    np.testing.assert_allclose([two.slopes, two.truth], [[2.7714, -1.8095], [0, 0.5]], atol=1e-4)
    trial = designs.Eager(400_000, trial=True)
    risks = trial.frame().groupby(["x1", "a"])["y"].mean().unstack()
    assert (risks[1] - risks[0]).mean() == pytest.approx(trial.truth, abs=0.005)
