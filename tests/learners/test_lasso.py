import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract import Contract
from scipy.special import expit, softmax
from sklearn.linear_model import ElasticNet, LassoCV, LogisticRegression, RidgeCV

from jaxdr.learners import Task
from jaxdr.learners.lasso import Lasso

pytestmark = pytest.mark.usefixtures("x64")

TALL, WIDE = (2000, 12), (60, 100)


class TestContract(Contract):
    learner = Lasso()


@jax.jit(static_argnames="classes")
def train(learner, x, y, weights, classes=0):
    return learner.train(Task.of(jax.random.key(0), x, y, jnp.atleast_2d(weights), classes))


def sample(shape, classes=0, seed=0, common=0.7):
    """Correlated standardised covariates of which three matter, a target and its true mean."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=shape) + common * rng.normal(size=(shape[0], 1))
    x = (x - x.mean(0)) / x.std(0)
    signal = x[:, :3] @ [2, -1.5, 1]
    if not classes:
        return x, 50 + 3 * (signal + rng.normal(size=len(x))), 50 + 3 * signal
    chances = softmax(np.column_stack([0 * signal, signal, x[:, 1]])[:, :classes], axis=1)
    y = (rng.random((len(x), 1)) > chances.cumsum(1)).sum(1)
    return x, y, chances[:, 1] if classes == 2 else chances


@pytest.mark.parametrize("shape", [TALL, WIDE])
@pytest.mark.parametrize("l1_ratio", [1.0, 0.4])
def test_given_penalty_agrees_with_scikit_learn(shape, l1_ratio):
    x, y, _ = sample(shape)
    weights = np.resize([0, 0.5, 1, 2.5], len(x))
    state = train(Lasso(0.2, l1_ratio), 100 + 7 * x, y, weights)
    peer = ElasticNet(0.2, l1_ratio=l1_ratio, tol=1e-14, max_iter=100_000).fit(x, y, weights)
    assert state.converged.all()
    np.testing.assert_array_equal(state.slopes[0, 0] == 0, peer.coef_ == 0)
    np.testing.assert_allclose(state.predict(100 + 7 * x)[0], peer.predict(x), rtol=0, atol=1e-6)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("shape", "classes", "l1_ratio"),
    [(TALL, 2, 1.0), (TALL, 2, 0.4), (WIDE, 2, 1.0), (WIDE, 3, 0.4)],
)
def test_given_penalty_agrees_with_scikit_learn_on_classes(shape, classes, l1_ratio):
    x, y, _ = sample(shape, classes)
    state = train(Lasso(0.03, l1_ratio), x, y, np.ones(len(x)), classes)
    peer = LogisticRegression(
        alpha=0.03 * len(x), l1_ratio=l1_ratio, solver="saga", tol=1e-11, max_iter=100_000
    )
    wanted = peer.fit(x, y).predict_proba(x)
    assert state.converged.all()
    np.testing.assert_allclose(
        state.predict(x)[0], wanted if classes > 2 else wanted[:, 1], rtol=0, atol=1e-7
    )


def test_pure_ridge_has_its_closed_form():
    x, y, _ = sample(TALL)
    wanted = np.linalg.solve(x.T @ x / len(x) + 0.3 * np.eye(12), x.T @ y / len(x))
    state = train(Lasso(0.3, 0), x, y, np.ones(len(x)))
    np.testing.assert_allclose(state.slopes[0, 0], wanted, rtol=0, atol=1e-8)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("l1_ratio", "common", "samples", "peer"),
    [(1, 0.7, 6, LassoCV()), (0, 0, 40, RidgeCV(np.logspace(-1, 4, 20)))],
    ids=["correlated lasso", "uncorrelated ridge"],
)
def test_chosen_penalty_rivals_cross_validation_on_wide_data(l1_ratio, common, samples, peer):
    errors = []
    for seed in range(samples):
        x, y, _ = sample((1100, 200), seed=seed, common=common)
        state = train(Lasso(l1_ratio=l1_ratio), x[:100], y[:100], np.ones(100))
        assert state.converged.all()
        predicted = state.predict(x[100:])[0], peer.fit(x[:100], y[:100]).predict(x[100:])
        errors.append(np.mean((np.array(predicted) - y[100:]) ** 2, axis=1))
    ours, theirs = np.mean(errors, axis=0)
    assert ours < 1.03 * theirs


def test_chances_are_learned_with_more_covariates_than_rows():
    x, y, truth = sample((1200, 300), 2)
    state = train(Lasso(), x[:200], y[:200], np.ones(200), 2)
    assert state.converged.all()
    assert np.mean((state.predict(x[200:])[0] - truth[200:]) ** 2) < 0.3 * np.var(truth)


def test_separated_and_rare_classes_settle():
    x, _, _ = sample(TALL)
    chance = expit(3 * x[:, 0] - 9)
    y = np.stack([x[:, 0] > 0, x[:, 0] > 2.5, np.random.default_rng(1).random(len(x)) < chance])
    state = train(Lasso(), x, y, np.ones(y.shape), 2)
    predicted = state.predict(x)
    assert state.converged.all()
    assert np.mean((predicted[:2] > 0.5) != y[:2]) < 0.005
    assert np.mean((predicted[2] - chance) ** 2) < 0.2 * np.var(chance)


def test_unreachable_optimum_is_reported():
    x, y, _ = sample(TALL)
    x[:, 1] = x[:, 0] + 1e-6 * x[:, 1]
    assert not train(Lasso(1e-12), x, y, np.ones(len(x))).converged.any()


def test_without_covariates_it_predicts_the_mean():
    x, y, _ = sample(TALL)
    state = train(Lasso(), x[:, :0], y, np.ones(len(x)))
    np.testing.assert_allclose(state.predict(x[:, :0]), y.mean())


@pytest.mark.parametrize(
    "settings", [{"penalty": 0}, {"penalty": np.nan}, {"l1_ratio": -0.1}, {"l1_ratio": 2}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))} must be"):
        Lasso(**settings)
