"""Against R's IVDML, from its stored nuisances."""

import functools

import numpy as np
import pytest
from peers import Case, check_repeats, close
from scipy.stats import norm

import jaxdr
from jaxdr.core.smoothing import undersmoothed_bandwidth
from jaxdr.learners import GAM

pytestmark = pytest.mark.filterwarnings("ignore::jaxdr.InferenceWarning")
METHODS = {"mlIV": "ml_iv", "linearIV": "linear_iv"}


@functools.cache
def fitted(name):
    case = Case(name)
    instruments = list(case.data.filter(regex=r"^z\d$"))
    columns = {"outcome": "ey", "treatment": "ea", "first_stage": "f", "first_stage_mean": "ef"}
    columns |= {
        f"instrument[{z}]" if instruments[1:] else "instrument": f"e{z}" for z in instruments
    }
    return case, jaxdr.instrumental(
        case.data,
        outcome="y",
        treatment="a",
        instruments=instruments,
        covariates=case.covariates,
        predictions=case.predictions(columns),
    )


def statistic(case, run, effects, near=1, spread_share=1):
    """The pooled robust test, written plainly. IVDML counts only `1 / N` of the splits' spread."""
    data, means, variances = case.data, [], []
    for r in range(case.repeats):
        v = data[f"f_{r}"] - data[f"ef_{r}"] if run == "mlIV" else data["z1"] - data[f"ez1_{r}"]
        ry, ra = ((data[c] - data[f"e{c}_{r}"]).to_numpy() for c in "ya")
        u = (near * v.to_numpy()) * (ry - np.array(effects)[:, None] * ra)
        means.append(u.mean(1))
        variances.append(u.var(1) / case.n)
    centre = np.median(means, 0)
    return abs(centre) / np.sqrt(np.median(variances + spread_share * (means - centre) ** 2, 0))


def check_set(pieces, test):
    """The set's finite ends are where the test just rejects, and it holds all that is accepted."""
    ends = np.ravel(pieces)
    close(test(ends[np.isfinite(ends)]), norm.ppf(0.975), 1e-7)
    effects = np.tan(np.linspace(-1.57, 1.57, 999))
    inside = sum((lower <= effects) & (effects <= upper) for lower, upper in pieces)
    np.testing.assert_array_equal(inside, test(effects) <= norm.ppf(0.975))


@pytest.mark.parametrize(
    ("name", "run"),
    [
        *(
            (name, run)
            for name in ("ivdml_readme_homogeneous", "ivdml_readme_heterogeneous", "ivdml_weak")
            for run in METHODS
        ),
        ("ivdml_two_instruments", "mlIV"),
    ],
)
def test_estimates_and_robust_sets(name, run):
    case, fit = fitted(name)
    wanted = case.run(run)[1]
    check_repeats(fit, wanted, f"method == '{METHODS[run]}'")
    candidates = case.record["settings"]["robust_p_candidates"]
    close(
        2 * norm.sf(statistic(case, run, candidates, spread_share=1 / case.n)), wanted["robust_p"]
    )
    check_set(fit.robust_set(METHODS[run]), functools.partial(statistic, case, run))


@pytest.mark.parametrize("kernel", ["gaussian", "boxcar", "epanechnikov", "tricube"])
def test_curves(kernel):
    case, fit = fitted("ivdml_readme_heterogeneous")
    for simultaneous in (False, True):
        curve = fit.curve("x1", [-1, 0, 1], kernel=kernel, simultaneous=simultaneous).set_index(
            ["method", "at"]
        )
        for run, method in METHODS.items():
            for at in (-1, 0, 1):
                settings, wanted = case.run(f"{run}_{kernel}_{at}")
                row = curve.loc[method, at]
                close([row.estimate, row.se], [wanted["estimate"], wanted["se_with_split_spread"]])
                if kernel == "gaussian":
                    near = norm.pdf((case.data["x1"].to_numpy() - at) / settings["bandwidth"])
                    check_set(row.robust_set, functools.partial(statistic, case, run, near=near))
    close(undersmoothed_bandwidth(case.data["x1"].to_numpy()), settings["bandwidth"])


def test_own_splines_land_within_a_standard_error():
    case, stored = fitted("ivdml_readme_homogeneous")
    close(stored.table()["estimate"], [-2.062829, -2.192405], 1e-6)
    own = jaxdr.instrumental(
        case.data, outcome="y", treatment="a", instruments="z1", covariates=["x1"], learner=GAM()
    )
    assert (abs(own.table()["estimate"] - stored.table()["estimate"]) < [0.1257, 0.1991]).all()
