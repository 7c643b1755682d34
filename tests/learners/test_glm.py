import jax
import numpy as np
import pytest
from contract import Contract
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, Ridge

from jaxdr.learners import GLM, Task

pytestmark = pytest.mark.usefixtures("x64")


class TestContract(Contract):
    learner = GLM()
    leak = 1e-7


@jax.jit
def _train(learner, task):
    state = learner.train(task)
    return learner.predict(state, task.x), learner.converged(state)


def train(learner, x, y, weights, classes):
    predictions, converged = _train(learner, Task.of(jax.random.key(0), x, y, weights, classes))
    assert converged.all()
    return np.asarray(predictions)


def draw(n, p, classes, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, p)) + 0.5 * rng.normal(size=(n, 1))
    x[:, 0] = np.exp(1.5 * x[:, 0])
    x[:, 1] = np.arange(n) < 3  # a rare level, which some fits never see
    scores = x[:, -1:] * np.arange(max(classes, 2)) + rng.gumbel(size=(n, max(classes, 2)))
    y = scores.argmax(1) * 1.0 if classes else scores[:, 1]
    return x, y, rng.choice([0.0, 1, 2], (4, n))


@pytest.mark.parametrize(
    ("n", "p", "classes"),
    [
        (80, 5, 0),
        (80, 5, 2),
        (3000, 8, 2),
        (3000, 50, 0),
        (1500, 6, 4),
        (40, 90, 0),
        (40, 90, 2),
        (150_000, 30, 2),
    ],
)
@pytest.mark.optimised
def test_agrees_with_scikit_learn(n, p, classes):
    x, y, weights = draw(n, p, classes)
    standard = (x - x.mean(0)) / x.std(0)
    for ours, weight in zip(train(GLM(), x, y, weights, classes)[:2], weights, strict=False):
        peer = (
            LogisticRegression(alpha=0.16, solver="newton-cholesky", tol=1e-13)
            if classes
            else Ridge(0.16)
        )
        peer.fit(standard, y, sample_weight=weight)
        theirs = peer.predict_proba(standard) if classes else peer.predict(standard)
        np.testing.assert_allclose(ours, theirs[:, 1] if classes == 2 else theirs, atol=2e-6)


@pytest.mark.parametrize("classes", [0, 2])
def test_collinear_columns_change_nothing_without_a_penalty(classes):
    x, y, weights = draw(3000, 8, classes)
    x[:, 1] = x[:, 2] ** 2
    padded = np.column_stack([x, x[:, 3] - 2 * x[:, 4], x[:, 5], np.ones(len(x))])
    plain, collinear = (train(GLM(0), columns, y, weights, classes) for columns in (x, padded))
    np.testing.assert_allclose(collinear, plain, atol=1e-6)


@pytest.mark.parametrize("penalty", [0, 0.16])
@pytest.mark.parametrize("n", [80, 3000])
def test_separated_classes_converge_on_the_right_side(penalty, n):
    for seed in range(10):
        x, _, weights = draw(n, 5 if n == 80 else 8, 2, seed)
        y = (x[:, 2] + 0.1 * x[:, 0] > 0.5) * 1.0
        right = (train(GLM(penalty), x, y, weights, 2) > 0.5) == y
        assert right[weights > 0].mean() > (0.999 if penalty == 0 else 0.9)


def test_hard_small_samples_all_converge():
    for seed in range(200):
        rng = np.random.default_rng(seed)
        x = rng.standard_t(1.5, size=(80, 5))
        y = (rng.random(80) < expit(x @ rng.normal(size=5) - rng.uniform(0, 5))) * 1.0
        for penalty in (0, 0.16):
            assert np.isfinite(train(GLM(penalty), x, y, rng.choice([0.0, 1], (4, 80)), 2)).all()


@pytest.mark.parametrize("penalty", [0, 0.16])
@pytest.mark.parametrize("classes", [0, 2])
def test_the_full_sample_start_leaves_no_trace_in_a_level_that_a_fit_lacks(penalty, classes):
    """One fit each lacks: a single row's level, a large site, and the baseline of the dummies."""
    rng, n = np.random.default_rng(0), 30_000
    site = np.where(np.arange(n) == 0, 3, rng.integers(0, 3, n))
    x = np.column_stack([site[:, None] == np.arange(1, 4), rng.normal(size=(n, 12))])
    weights = 1.0 * (site != np.array([[3], [1], [0]]))
    y = 1.0 * (rng.random(n) < 0.3)
    before = train(GLM(penalty), x, y, weights, classes)
    for fit, weight in enumerate(weights):
        after = train(GLM(penalty), x, np.where(weight > 0, y, 1 - y), weights, classes)
        np.testing.assert_allclose(after[fit], before[fit], atol=1e-4 if penalty == 0 else 1e-7)


def test_an_offset_or_an_unseen_outlier_in_the_target_costs_no_accuracy():
    x, y, weights = draw(3000, 50, 0)
    weights[:, 5] = 0
    plain = train(GLM(), x, y, weights, 0)
    np.testing.assert_allclose(train(GLM(), x, y + 1e6, weights, 0) - 1e6, plain, atol=1e-5)
    y[5] = 1e9
    np.testing.assert_allclose(train(GLM(), x, y, weights, 0), plain, atol=1e-5)
