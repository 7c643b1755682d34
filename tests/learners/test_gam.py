import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract import Contract, out_of_fold
from scipy.optimize import minimize_scalar
from scipy.special import expit, softmax

from jaxdr.learners import Task, likelihood
from jaxdr.learners.gam import GAM
from jaxdr.learners.smoothing import Prior, smooth_fit
from jaxdr.learners.splines import Splines

pytestmark = pytest.mark.usefixtures("x64")


class TestContract(Contract):
    learner = GAM()


@jax.jit(static_argnames=("classes", "learner"))
def fitted(x, y, new, classes=0, learner=GAM()):  # noqa: B008
    """`[targets, m]` predictions and convergence, with one fit on all rows per row of `y`."""
    y = jnp.atleast_2d(y)
    state = learner.train(Task.of(jax.random.key(0), x, y, jnp.ones(y.shape), classes))
    return learner.predict(state, new), state.converged


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


@pytest.mark.parametrize(
    "curve", [lambda z: np.sin(2 * z), lambda z: -2 * np.exp(-(z**2)), lambda z: z**2]
)
def test_wiggly_curve_costs_few_degrees_of_freedom(curve):
    x = noise(200, 1)
    truth = curve(x[:, 0])
    predicted, converged = fitted(x, truth + noise(50, 200, seed=1), x)
    assert converged.all()
    # Least squares on k columns that span the truth would have the error k / n.
    assert np.mean((predicted - truth) ** 2) < 8 / 200


def test_curves_go_on_as_straight_lines():
    x = noise(200, 1)
    beyond = np.linspace(x.max(), x.max() + 50, 200)[:, None]
    predicted, _ = fitted(x, x[:, 0] ** 2 + 0.1 * noise(50, 200, seed=1), beyond)
    slopes = np.diff(predicted) / np.diff(beyond[:, 0])
    np.testing.assert_allclose(np.ptp(slopes, axis=1), 0, atol=1e-9)
    np.testing.assert_allclose(slopes.mean(), 2 * x.max(), rtol=0.15)


def test_linear_truth_costs_little_more_than_least_squares():
    x = noise(2000, 5)
    truth = x @ [1, -1, 0.5, 0.3, 0]
    y = truth + noise(40, 2000, seed=1)
    design = np.column_stack([np.ones(2000), x])
    least_squares = (design @ np.linalg.lstsq(design, y.T)[0]).T
    assert np.mean((fitted(x, y, x)[0] - truth) ** 2) < 1.5 * np.mean((least_squares - truth) ** 2)


def test_additive_chances_are_recovered():
    x = noise(3000, 3)
    truth = expit(np.sin(2 * x[:, 0]) + x[:, 1] ** 2 - 2)
    y = np.random.default_rng(1).random((4, 3000)) < truth
    predicted, converged = fitted(x, y, x, 2)
    assert converged.all()
    assert np.sqrt(np.mean((predicted - truth) ** 2)) < 0.035


def test_separated_classes_settle():
    x = noise(3000, 3)
    y = np.stack([x[:, 0] > 0, x[:, 0] > 2.5, x[:, 0] ** 2 + x[:, 1] ** 2 > 1.5, x[:, 2] ** 2 > 1])
    predicted, converged = fitted(x, y, x, 2)
    assert converged.all()
    assert np.mean((predicted > 0.5) != y) < 0.005


def test_more_covariates_than_rows_do_not_fit_noise():
    predicted, converged = fitted(noise(80, 100), noise(5, 80, seed=1), noise(200, 100, seed=2))
    assert converged.all()
    assert np.mean(predicted**2) < 0.15


def test_without_covariates_it_predicts_the_mean():
    y = 5 + noise(50)
    np.testing.assert_allclose(fitted(np.zeros((50, 0)), y, np.zeros((3, 0)))[0], y.mean())


def test_larger_basis_follows_more_turns():
    x = np.linspace(0, 1, 500)[:, None]
    truth = np.sin(50 * x[:, 0])
    predicted, _ = fitted(x, truth + 0.1 * noise(500), x, learner=GAM(basis=60))
    assert np.mean((predicted - truth) ** 2) < 0.01 * np.var(truth)


def test_columns_go_to_covariates_with_values_to_spare():
    z = noise(3000, 5)
    x = np.column_stack([z[:, 0] > 0, np.digitize(z[:, 1], [-1, 1]), 0 * z[:, 2], z[:, 3:]])
    splines = jax.jit(Splines.of, static_argnums=(2, 3))(x, np.ones(3000), 13, 10)
    np.testing.assert_array_equal(splines.owners()[:, 6:].sum(1), [0, 1, 0, 6, 6])
    coef = noise(2, 19)
    np.testing.assert_allclose(splines.scores(coef, x), coef @ splines.columns(x), atol=1e-10)


def test_penalty_maximises_the_restricted_likelihood():
    n, d = 400, 21
    design = np.vstack([np.ones(n), noise(d - 1, n)])
    y = 0.15 * noise(d, seed=1) @ design + noise(n, seed=2)
    y = (y - y.mean()) / y.std()
    penalised = np.arange(d) > 0

    def ridge(log_penalty):
        hessian = design @ design.T + np.diag(np.exp(log_penalty) * penalised)
        return np.linalg.solve(hessian, design @ y), hessian

    def deviance(log_penalty):
        coef, hessian = ridge(log_penalty)
        misfit = (n - 1) * np.log(y @ y - coef @ design @ y)
        return misfit + np.linalg.slogdet(hessian)[1] - (d - 1) * log_penalty

    best = ridge(minimize_scalar(deviance, bounds=(-5, 10)).x)[0]
    problem = likelihood.Problem(jnp.asarray(design), y[None], jnp.ones((1, n)), jnp.zeros(d), 0)
    prior = Prior(1.0 * penalised[None, None], np.ones(d), np.ones((1, 1, 1)), np.ones((1, 1)))
    coef = smooth_fit(problem, prior)[0][0, 0]
    assert np.linalg.norm(coef - best) < 0.05 * np.linalg.norm(ridge(-np.inf)[0] - best)


@pytest.mark.parametrize("basis", [0, -1, 2.5])
def test_bad_basis_is_refused(basis):
    with pytest.raises(ValueError, match="basis must be"):
        GAM(basis=basis)


@pytest.mark.usefixtures("x64")
def test_products_find_the_one_interaction_that_an_additive_fit_misses():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 5))
    truth = np.sin(2 * x[:, 0]) + 0.5 * x[:, 1] * x[:, 2]
    y = truth + rng.normal(size=1000)
    additive, paired = (
        np.mean((out_of_fold(GAM(products=products), x, y, 0)[0] - truth) ** 2)
        for products in (False, True)
    )
    assert paired < 0.04 < 0.2 < additive


def test_many_classes_with_linear_scores_are_nearly_as_good_as_the_true_model():
    x, slopes = noise(4000, 4), 0.8 * noise(4, 7, seed=1)
    truth = softmax(x @ slopes, axis=1)
    y = (np.random.default_rng(2).random((4000, 1)) > truth.cumsum(1)).sum(1)
    predicted, converged = fitted(x, y, x, 7)
    assert converged.all()
    # Maximum likelihood in the true model loses half a unit for each of its 30 parameters.
    assert (truth * np.log(truth / predicted[0])).sum() < 2 * 15
