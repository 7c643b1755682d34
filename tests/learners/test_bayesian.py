import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract import Contract, N, out_of_fold, split
from scipy.special import expit

from jaxdr.core.crossfit import Regression
from jaxdr.core.learner import Task
from jaxdr.learners import GLM
from jaxdr.learners.bayesian import BayesianMLP

pytestmark = pytest.mark.usefixtures("x64")


class TestContract(Contract):
    learner = BayesianMLP()
    rounding = 1e-5  # it trains in float32


def train(learner, x, y, classes=0):
    task = Task.of(
        jax.random.key(0), jnp.asarray(x), jnp.asarray(y), jnp.ones((1, len(x))), classes
    )
    return jax.jit(type(learner).train)(learner, task)


def curved(classes, seed=0):
    """A parabola in one of four covariates, and weights that leave 200 rows."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(N, 4))
    score = 2 * x[:, 0] ** 2 - 1.5 * x[:, 1] - 1
    truth = expit(score) if classes else score
    y = 1.0 * (rng.random(N) < truth) if classes else truth + rng.normal(size=N)
    return x, y, truth, 1.0 * (np.arange(N) < 200)


def test_linear_posterior_agrees_with_the_closed_form():
    rng = np.random.default_rng(0)
    n, p = 150, 3
    x = rng.normal(size=(n, p)) + 3 * rng.normal(size=(n, 1))  # correlations of 0.9
    x = (x - x.mean(0)) / x.std(0)
    y = 5 + x @ [1.0, -2.0, 0.5] + 0.7 * rng.normal(size=n)

    design, centred = np.column_stack([np.ones(n), x]), y - y.mean()
    prior = np.diag([10.0**-2] + [p / 2.5**2] * p) / y.var()
    noise = np.linalg.lstsq(design, y)[1][0] / (n - p - 1)
    covariance = np.linalg.inv(design.T @ design / noise + prior)
    mean = covariance @ design.T @ centred / noise + np.eye(1 + p)[0] * y.mean()

    learner = BayesianMLP(hidden=(), draws=20_000)
    at = np.asarray(learner.predict_draws(train(learner, x, y), jnp.eye(1 + p, p, -1))[0])
    coefficients = np.vstack([at[0], at[1:] - at[0]])
    # Whitened by the closed form, the draws are standard normal in every direction.
    white = np.linalg.solve(np.linalg.cholesky(covariance), coefficients - mean[:, None])
    np.testing.assert_allclose(white.mean(1), 0, atol=0.15)
    np.testing.assert_allclose(np.cov(white), np.eye(1 + p), atol=0.15)


@pytest.mark.parametrize("classes", [0, 2])
def test_small_sample_does_not_collapse_to_a_line(classes):
    x, y, truth, weight = curved(classes)
    network, linear = (
        np.mean((out_of_fold(model, x, y, classes, weight) - truth) ** 2)
        for model in (BayesianMLP(), GLM())
    )
    assert network < 0.3 * linear


@pytest.mark.parametrize("classes", [0, 2])
def test_spread_of_the_draws_is_about_the_size_of_the_error(classes):
    errors, variances = [], []
    for seed in range(5):
        x, y, truth, weight = curved(classes, seed)
        regression = Regression.of(BayesianMLP(), jnp.asarray(x), jnp.asarray(y), weight, classes)
        draws = np.asarray(regression.cross_fit(split()).draws[0][0, 0, 0])
        errors.append((draws.mean(1) - truth) ** 2)
        variances.append(draws.var(1))
    assert 0.5 < np.sqrt(np.mean(variances) / np.mean(errors)) < 2


def test_draws_are_whole_functions_whose_mean_is_the_prediction():
    x, y, _, _ = curved(0)
    learner = BayesianMLP(hidden=(8, 4), draws=7, steps=100)
    state = train(learner, x, np.digitize(y, [-1, 1]), classes=3)
    draws = learner.predict_draws(state, x)
    assert draws.shape == (1, N, 3, 7)
    np.testing.assert_allclose(draws.sum(2), 1, atol=1e-6)
    np.testing.assert_allclose(learner.predict_draws(state, x[::-7]), draws[:, ::-7], atol=1e-6)
    np.testing.assert_allclose(learner.predict(state, x), draws.mean(-1), atol=1e-6)


@pytest.mark.parametrize(("name", "value"), [("draws", 0), ("steps", 1.5), ("prior_scale", 0)])
def test_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        BayesianMLP(**{name: value})
