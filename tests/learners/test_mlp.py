from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from contract import Contract, N, out_of_fold, sample, split
from sklearn.neural_network import MLPRegressor

from jaxdr.core.crossfit import Regression
from jaxdr.learners import GLM
from jaxdr.learners.mlp import MLP
from jaxdr.learners.network import Pool, Sample

pytestmark = pytest.mark.usefixtures("x64")


class TestContract(Contract):
    learner = MLP()
    rounding = 1e-5  # it trains in float32


def curved():
    """Standard covariates, a target that no linear or additive model fits, and its true mean."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(N, 4))
    truth = x[:, 0] ** 2 + x[:, 1] * x[:, 2]
    return x, truth + 0.5 * rng.normal(size=N), truth


def converged(learner, x, y):
    regression = Regression.of(learner, jnp.asarray(x), jnp.asarray(y), np.ones(N), 0)
    return regression.cross_fit(split()).converged


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_loss_on_linear_data_is_within_two_percent_of_glm(classes):
    def loss(learner, seed):
        x, y, _ = sample(classes, seed=seed)
        predicted = np.asarray(out_of_fold(learner, x, y, classes)[0])
        if classes > 2:
            return -np.log(predicted[np.arange(N), y.astype(int)])
        return -np.log(np.abs(1 - y - predicted)) if classes else (predicted - y) ** 2

    network, linear = (np.mean([loss(model, s) for s in range(10)]) for model in (MLP(), GLM()))
    assert network < 1.02 * linear


def test_without_validation_rows_it_is_glm():
    x, y, _ = curved()
    lumped = replace(split(), inner=jnp.ones_like(split().inner))
    network, linear = (out_of_fold(model, x, y, 0, on=lumped) for model in (MLP(), GLM()))
    np.testing.assert_allclose(network, linear, atol=1e-5)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_fits_curves_as_well_as_scikit_learn():
    x, y, _ = curved()
    folds, peer = np.asarray(split().folds[0]), np.zeros(N)
    for fold in np.unique(folds):
        model = MLPRegressor(max_iter=500, random_state=0).fit(x[folds != fold], y[folds != fold])
        peer[folds == fold] = model.predict(x[folds == fold])
    assert np.mean((out_of_fold(MLP(), x, y, 0) - y) ** 2) < 1.03 * np.mean((peer - y) ** 2)


def test_layers_activation_and_optimizer_can_be_set():
    x, y, truth = curved()
    optimizer = optax.sgd(0.03, momentum=0.9)
    learner = MLP(hidden=(24, 12), activation=jax.nn.relu, optimizer=optimizer, minibatch=32)
    assert np.mean((out_of_fold(learner, x, y, 0) - truth) ** 2) < 0.2 * np.var(truth)


def test_a_fit_that_blows_up_or_runs_out_of_steps_says_so():
    x, y, _ = curved()
    assert converged(MLP(), x, y).all()
    assert not converged(MLP(learning_rate=1e30), x, y).any()
    assert not converged(MLP(max_steps=10), x, y).any()


def test_minibatches_cover_the_weighted_rows_evenly():
    weight = jnp.tile(jnp.float32([0, 1, 3]), 100)
    row = jnp.arange(300, dtype=jnp.float32)
    pool = Pool.of(Sample(row[:, None], row[None], weight, 0))
    batches = jax.vmap(lambda step: pool.minibatch(step, 64))(jnp.arange(100))
    seen = np.bincount(np.int64(batches.inputs).ravel(), np.ravel(batches.weight), 300) / 100
    np.testing.assert_allclose(seen, weight / weight.sum(), rtol=0.1)


def test_equal_settings_compile_once():
    assert MLP(hidden=[8], penalty=1) == MLP(hidden=(8,))
    assert hash(MLP(hidden=[8], penalty=1)) == hash(MLP(hidden=(8,)))
    assert jax.tree.structure(MLP(learning_rate=0.1, penalty=0)) == jax.tree.structure(MLP())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("hidden", 32),
        ("hidden", (32, 0)),
        ("activation", "relu"),
        ("optimizer", "adam"),
        ("learning_rate", 0),
        ("penalty", -1),
        ("minibatch", 0),
        ("patience", 2.5),
    ],
)
def test_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        MLP(**{name: value})
