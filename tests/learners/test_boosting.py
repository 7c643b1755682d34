import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract import Contract, out_of_fold, sample
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingRegressor

from jaxdr.core.learner import Task
from jaxdr.learners import trees
from jaxdr.learners.binning import Bins
from jaxdr.learners.boosting import PATIENCE, Boosting


class TestContract(Contract):
    learner = Boosting()


@jax.jit
def fit_and_predict(learner, task, x_new):
    state = learner.train(task)
    return learner.predict(state, x_new)[0], state.rounds[0]


def boost(x, y, x_new=None, classes=0, **settings):
    """Predictions and number of rounds of one fit on all rows."""
    task = Task.of(
        jax.random.key(0), jnp.asarray(x), jnp.asarray(y), jnp.ones((1, len(x))), classes
    )
    predicted, rounds = fit_and_predict(Boosting(**settings), task, x if x_new is None else x_new)
    return np.asarray(predicted), int(rounds)


def smooth(x):
    return x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + np.abs(x[:, 3]) * (x[:, 4] > 0)


def steps(x):
    return 3.0 * (x[:, 0] > 0.3) + 3.0 * (x[:, 1] > -0.5) * (x[:, 2] > 0.7)


@pytest.mark.parametrize("n", [2000, 20_000])
@pytest.mark.parametrize("truth", [smooth, steps])
@pytest.mark.optimised
def test_predicts_as_well_as_scikit_learn(truth, n):
    rng = np.random.default_rng(0)
    x, x_new = rng.normal(size=(2, n, 8))
    x = x[np.argsort(x[:, 0])]  # so that no run of rows resembles the rest
    y = truth(x) + rng.normal(size=n)
    peer = HistGradientBoostingRegressor(random_state=0).fit(x, y).predict(x_new)
    ours, theirs = (1 + np.mean((p - truth(x_new)) ** 2) for p in (boost(x, y, x_new)[0], peer))
    assert ours < 1.03 * theirs


def test_rounds_follow_the_signal():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2000, 8)), rng.normal(size=2000)
    flat, few = boost(x, noise)
    assert few <= 2 * PATIENCE
    assert flat.std() < 0.1
    assert boost(x, smooth(x) + 0.1 * noise)[1] > 5 * PATIENCE


@pytest.mark.parametrize("share", [0.5, 0.1])
@pytest.mark.optimised
def test_stratum_where_a_class_is_rare_is_calibrated(share):
    rng = np.random.default_rng(0)
    z, stratum = rng.normal(size=(100_000, 3)), rng.random(100_000) < share
    y = rng.random(100_000) < np.where(stratum, 0.01, expit(z[:, 0] / 2))
    chance = boost(np.column_stack([z, stratum]), y * 1.0, classes=2)[0][stratum]
    # The inverse weights of the stratum's events should add up to its size.
    assert np.mean(y[stratum] / chance) == pytest.approx(1, abs=3 / np.sqrt(y[stratum].sum()))


def test_splits_are_those_of_an_exhaustive_search():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, size=(400, 12)).astype(np.float32)
    curvature = rng.uniform(0.5, 1.5, size=(3, 400))
    gradient = rng.normal(size=(3, 400)) + x[:, 3] * x[:, 7] - 0.5
    slopes = jnp.asarray(np.stack([gradient, curvature])[:, None], jnp.float32)
    bins = jax.jit(Bins.of)(x, np.ones(400))
    choose = jax.jit(trees.choose_splits, static_argnums=3)
    splits = choose(bins, 0, slopes, 4, 2.0, jnp.ones(3), None)

    def gain(leaf, fit):
        return (
            np.bincount(leaf, gradient[fit]) ** 2 / (np.bincount(leaf, curvature[fit]) + 2)
        ).sum()

    for fit in range(3):
        leaf = np.zeros(400, int)
        for _ in range(4):
            leaf = max(
                (2 * leaf + column for column in x.T.astype(int)), key=lambda c: gain(c, fit)
            )
        np.testing.assert_array_equal(splits.leaves(bins.codes)[fit], leaf)


def test_a_level_counts_by_its_james_stein_factor():
    # Two levels over leaves of 50 rows: means of -1 and 1, then differences that chance explains.
    means = np.array([-1.05, -0.95, 1.05, 0.95])
    sums = jnp.asarray(np.stack([50 * means, np.full(4, 50.0)])[:, None, None], jnp.float32)
    values, _ = trees.leaf_values(sums, 0.0, jnp.ones(1))
    factor = 1 - trees.LEVEL_EVIDENCE / 200
    np.testing.assert_allclose(values[0, 0], factor * np.array([-1, -1, 1, 1]), rtol=1e-5)


def test_both_ways_of_summing_by_group_agree(monkeypatch):
    rng = np.random.default_rng(0)
    values, group = rng.normal(size=(2, 3, 50)), rng.integers(0, 4, size=(3, 50))
    wanted = [[np.bincount(g, v, 4) for g, v in zip(group, part, strict=True)] for part in values]
    for branch in ("cpu", "default"):
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda b=branch, **ways: ways[b]())
        sums = trees.sum_by(jnp.asarray(values), jnp.asarray(group), 4)
        np.testing.assert_allclose(sums, wanted, atol=1e-5)


def test_indicators_are_candidates_in_every_round_however_rare():
    x = np.random.default_rng(0).normal(size=(10_000, 5)).astype(np.float32)
    x[:, 0], x[:, 1], x[:, 2] = np.arange(10_000) == 9000, np.arange(10_000) != 9500, 7
    bins = jax.jit(Bins.of)(x, np.ones(10_000))
    codes, columns, cuts = map(np.asarray, (bins.codes, bins.columns, bins.cuts))
    assert (columns != 2).all()
    for column in (0, 1):
        assert (columns == column).any(1).all()
        for cut in np.unique(cuts[columns == column]):
            np.testing.assert_array_equal(codes[column] > cut, x[:, column])


def test_without_covariates_it_predicts_the_mean():
    y = np.random.default_rng(0).normal(size=50)
    predicted, _ = boost(np.zeros((50, 0)), y, depth=1, max_rounds=3)
    np.testing.assert_allclose(predicted, y.mean(), atol=1e-5)


def test_derivatives_are_refused():
    x, y, _ = sample(0)
    with pytest.raises(TypeError, match="not differentiable"):
        jax.grad(lambda y: out_of_fold(Boosting(), jnp.asarray(x), y, 0).sum())(jnp.asarray(y))


@pytest.mark.parametrize(
    "setting",
    [{"depth": 0}, {"depth": 9}, {"max_rounds": 2.5}, {"learning_rate": 0}, {"penalty": 0}],
)
def test_bad_settings_are_refused(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        Boosting(**setting)
