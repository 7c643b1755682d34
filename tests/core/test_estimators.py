"""The estimators against plain NumPy, closed forms and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import expit, logit

from jaxdr import core, designs
from jaxdr.core.folds import draw_split, line_up
from jaxdr.learners import GLM, Boosting

pytestmark = pytest.mark.usefixtures("x64")
KEY = jax.random.key(0)


def given(n=2500, arms=2, seed=0, skewed=False):
    rng = np.random.default_rng(seed)
    g = rng.dirichlet(np.full(arms, 2.0), n)
    a = (rng.random((n, 1)) > g.cumsum(1)).sum(1)
    q = rng.normal(size=(n, arms)) + np.arange(arms)
    y = q[np.arange(n), a] + rng.normal(size=n)
    return np.exp(y) if skewed else y, a, q, g


def plain_scores(y, a, q, g):
    return q + (a[:, None] == np.arange(q.shape[1])) * (y[:, None] - q) / g


@pytest.mark.parametrize("arms", [2, 4])
def test_aipw_equals_numpy(arms):
    data, weights = given(arms=arms), np.resize([0.0, 1, 10], 2500)
    means, scores = jax.jit(core.aipw)(*data, weights=weights), plain_scores(*data)
    value = np.average(scores, 0, weights)
    influence = (weights / weights.mean())[:, None] * (scores - value)
    np.testing.assert_allclose(means.value, value, rtol=1e-12)
    np.testing.assert_allclose(means.influence, influence, atol=1e-9)
    np.testing.assert_allclose(means.covariance, influence.T @ influence / 2500**2, rtol=1e-9)


@pytest.mark.parametrize("fluctuation", ["weighted", "covariate"])
@pytest.mark.parametrize("skewed", [False, True])
def test_tmle_equals_numpy_solves_its_score_and_stays_in_range(fluctuation, skewed):
    y, a, q, g = given(arms=3, skewed=skewed)
    g[:25] = [0.001, 0.499, 0.5]
    means = core.tmle(y, a, q, g, fluctuation=fluctuation)
    scaled = (y - y.min()) / np.ptp(y)
    start = logit(((q - y.min()) / np.ptp(y)).clip(0.0005, 0.9995))
    for k in range(3):

        def bent(epsilon, k=k):
            return expit(start[:, k] + epsilon / (1 if fluctuation == "weighted" else g[:, k]))

        root = brentq(
            lambda e, k=k: ((a == k) * (scaled - bent(e)) / g[:, k]).sum(), -9, 9, xtol=1e-14
        )
        assert means.value[k] == pytest.approx(y.min() + np.ptp(y) * bent(root).mean(), rel=1e-8)
    assert means.converged
    assert abs(means.influence.mean(0)).max() < 1e-7 * means.influence.std()
    assert y.min() < means.value.min() < means.value.max() < y.max()


def test_tmle_of_an_arm_without_events_is_zero():
    _, a, q, g = given()
    y = (a == 1) & (q[:, 0] > 0)
    means = core.tmle(y, a, expit(q), g)
    assert means.converged
    assert means.value[0] == 0 < means.value[1]


@pytest.mark.parametrize("estimator", [core.aipw, core.tmle])
@pytest.mark.parametrize("target", ["ate", "att", "atc", "ato"])
def test_zero_weight_equals_dropping_the_row(estimator, target):
    data, weights = given(200), np.resize([0.0, 1, 10], 200)
    data[0][0] = 1e6
    kept = weights > 0
    full = estimator(*data, weights=weights, target=target)
    dropped = estimator(*(part[kept] for part in data), weights=7 * weights[kept], target=target)
    np.testing.assert_allclose([full.value, full.se], [dropped.value, dropped.se], rtol=1e-9)


def test_delta_method_equals_its_closed_form():
    y, a, q, g = given()
    means = core.aipw(y > 0, a, expit(q), g)
    ratio = means.map(lambda m: jnp.log(m[1] / m[0]))
    influence = means.influence @ (np.array([-1, 1]) / means.value)
    np.testing.assert_allclose(ratio.influence, influence, atol=1e-10)
    assert ratio.se == pytest.approx(influence.std() / 50)


def test_cluster_variance_equals_its_closed_form():
    means, ids = core.aipw(*given(200)), np.random.default_rng(0).integers(0, 17, 200)
    sums = np.array([means.influence[ids == c].sum(0) for c in range(17)])
    np.testing.assert_allclose(
        means.by_cluster(ids, 17).se, np.sqrt((sums**2).sum(0) * 17 / 16) / 200
    )


def test_results_keep_their_layout_under_vmap():
    batch = [np.stack(parts) for parts in zip(given(200), given(200, seed=1), strict=True)]
    together, alone = jax.vmap(core.tmle)(*batch), core.tmle(*given(200, seed=1))
    for name in ("value", "se", "influence"):
        np.testing.assert_allclose(getattr(together, name)[1], getattr(alone, name), atol=1e-8)


def newton(x, y, logistic):
    design = np.column_stack([np.ones(len(x)), x])
    coef = np.zeros(design.shape[1])
    for _ in range(12):
        mean = expit(design @ coef) if logistic else design @ coef
        curvature = mean * (1 - mean) if logistic else 1
        coef += np.linalg.solve(design.T * curvature @ design, design.T @ (y - mean))
    return lambda new: (expit if logistic else np.asarray)(coef[0] + new @ coef[1:])


@pytest.mark.parametrize(("n", "p", "repeats"), [(2000, 10, 30), (6000, 40, 2), (200_000, 20, 1)])
@pytest.mark.optimised
def test_cross_fitted_effect_equals_numpy(n, p, repeats):
    x, a, y = map(np.asarray, designs.Linear(n, p)(KEY))
    run = jax.jit(lambda *data: core.ate(KEY, *data, learner=GLM(0), repeats=repeats, clip=0.1))
    effect, values, ses = run(x, a, y), [], []
    for folds in np.asarray(draw_split(KEY, line_up(a * 1, 2), jnp.arange(repeats), 5).folds):
        q, g = np.zeros((2, n, 2))
        for own in folds == np.arange(5)[:, None]:
            g[own, 1] = newton(x[~own], a[~own], True)(x[own])
            for k in (0, 1):
                q[own, k] = newton(x[~own & (a == k)], y[~own & (a == k)], False)(x[own])
        g[:, 0] = 1 - g[:, 1]
        scores = plain_scores(y, a, q, g.clip(0.1)) @ [-1, 1]
        values.append(scores.mean())
        ses.append(scores.std() / n**0.5)
    centre = np.median(values)
    assert effect.converged
    np.testing.assert_allclose(effect.values, values, atol=1e-8)
    assert effect.value == pytest.approx(centre, abs=1e-8)
    assert effect.se == pytest.approx(np.median(np.square(ses) + (values - centre) ** 2) ** 0.5)


def estimators(learner):
    options = {"learner": learner, "repeats": 2}
    return {
        "aipw": lambda x, a, y, z: core.ate(KEY, x, a, y, per_arm=False, **options),
        "tmle": lambda x, a, y, z: core.ate(KEY, x, a, y, method="tmle", **options),
        "plr": lambda x, a, y, z: core.partially_linear(KEY, x, a, y, **options),
        **{
            method: lambda *data, method=method: core.instrumental(
                KEY, *data, method=method, **options
            )
            for method in ("ml_iv", "linear_iv", "late")
        },
    }


@pytest.mark.parametrize("name", estimators(None))
def test_transformations(name):
    """`grad` equals finite differences, `vmap` a loop, and float32 float64; all lower for CUDA."""
    estimate = estimators(GLM())[name]
    x, a, y, z = designs.Compliers(300)(KEY)
    dx, dy = jax.random.normal(jax.random.key(1), x.shape), jnp.cos(x[:, 0])

    def moved(step):
        result = estimate(x + step * dx, a, y + step * dy, z)
        return result.value + result.se

    value, slope = map(float, jax.jit(jax.value_and_grad(moved))(0.0))
    below, centre, above = jax.jit(jax.vmap(moved))(jnp.array([-1e-4, 0, 1e-4])).tolist()
    assert centre == pytest.approx(value, abs=1e-8)
    assert slope == pytest.approx((above - below) / 2e-4, rel=1e-4)

    single = (np.float32(x), a, np.float32(y), z)
    result = estimate(*single)
    assert result.value.dtype == result.se.dtype == np.float32
    assert result.converged
    assert result.value + result.se == pytest.approx(value, abs=1e-4)
    module = jax.export.export(jax.jit(estimate), platforms=["cuda"])(*single).mlir_module()
    assert "callback" not in module
    assert all("HIGHEST" in line for line in module.splitlines() if "dot_general %" in line)


def test_second_derivatives_pass_through_the_solvers():
    x, a, y = designs.Eager(100)(KEY)

    def effect(power):
        return core.ate(
            KEY,
            x[:, 3:4] ** power,
            a,
            y,
            learner=GLM(),
            folds=2,
            per_arm=False,
            binary=True,
            method="tmle",
        ).value

    slope = jax.jit(lambda power: jax.jvp(jax.jacfwd(effect), (power,), (1.0,)))
    assert slope(1.0)[1] == pytest.approx(
        float(slope(1.001)[0] - slope(0.999)[0]) / 0.002, rel=1e-3
    )


def test_what_is_not_differentiable_says_so():
    x, a, y = designs.Linear(100)(KEY)
    with pytest.raises(TypeError, match="Boosting is not differentiable"):
        jax.eval_shape(jax.grad(lambda y: core.ate(KEY, x, a, y, learner=Boosting()).value), y)


def test_miscoded_or_empty_arms_give_nan_and_bad_arguments_raise():
    x, a, y = designs.Linear(100)(KEY)
    result = core.ate(KEY, x, a + 1, y, learner=GLM())
    assert np.isnan(result.value)
    assert not result.converged
    assert np.isnan(core.ate(KEY, x, 0 * a, y, learner=GLM()).value)
    y, a, q, g = given(200)
    assert np.isnan(core.aipw(y, a + 1, q, g).value).all()
    assert np.isnan(core.tmle(y, a + 1, q, g).value).all()
    with pytest.raises(ValueError, match=r"\[n, arms\]"):
        core.aipw(y, a, q, g[:, 1])
    with pytest.raises(TypeError, match="Sklearn"):
        core.ate(KEY, q, a, y, learner="glm")
