"""What every learner must do. A learner's test file subclasses `Contract` and names it."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdr.core.crossfit import Regression
from jaxdr.core.folds import draw_split, line_up

N, FOLDS = 300, 4


def sample(classes, n=N, seed=0):
    """Raw, badly scaled covariates (one constant, one binary), a target and its true mean."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(n, 3))
    x = np.column_stack([1e6 + 1e4 * z[:, 0], 1e-3 * z[:, 1], z[:, 2] > 0, np.full(n, 7.0)])
    signal = 1.5 * z[:, 0] - z[:, 1]
    if classes == 0:
        return x, 500 + 100 * (signal + rng.normal(size=n)), 500 + 100 * signal
    scores = np.column_stack([np.zeros(n), signal, 1.5 * z[:, 1]])[:, :classes]
    chances = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
    y = (rng.random((n, 1)) > chances.cumsum(1)).sum(1).astype(float)
    return x, y, chances[:, 1] if classes == 2 else chances


def split(repeats=(0,), seed=0, n=N, folds=FOLDS):
    units = line_up(jnp.zeros(n, int), 1)
    return draw_split(jax.random.key(seed), units, jnp.array(repeats), folds)


def out_of_fold(learner, x, y, classes, weight=None, on=None):
    """`[repeats, n, ...]` cross-fitted predictions."""
    weight = np.ones(len(x), x.dtype) if weight is None else weight
    regression = Regression.of(learner, jnp.asarray(x), jnp.asarray(y), weight, classes)
    return regression.cross_fit(split(n=len(x)) if on is None else on).predictions[0][0, 0]


@pytest.mark.usefixtures("x64")
class Contract:
    """Most checks share one shape, so that each kind of target compiles once."""

    learner = None
    leak = 0.0  # a convex fit may start from all rows, and so differs within its tolerance
    rounding = 1e-7  # between two compiled forms of the same fit, relative to the target's spread

    def close(self, got, wanted, y, tolerance):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * np.std(y))

    @pytest.mark.parametrize("classes", [0, 2, 3])
    def test_learns_from_raw_columns(self, classes):
        x, y, truth = sample(classes)
        predicted = np.asarray(out_of_fold(self.learner, x, y, classes)[0])
        assert predicted.dtype == np.float64
        assert np.mean((predicted - truth) ** 2) < 0.3 * np.mean((truth - truth.mean(0)) ** 2)
        if classes:
            assert 0 <= predicted.min() <= predicted.max() <= 1
        if classes > 2:
            np.testing.assert_allclose(predicted.sum(1), 1, atol=1e-6)

    @pytest.mark.parametrize("classes", [0, 2])
    def test_outcomes_of_a_fold_do_not_reach_its_predictions(self, classes):
        x, y, _ = sample(classes)
        own = np.asarray(split().folds[0] == 1)
        changed = np.where(own, 1 - y if classes else -3 * y, y)
        before, after = (out_of_fold(self.learner, x, t, classes)[0] for t in (y, changed))
        self.close(after[own], before[own], y, self.leak)
        assert np.abs(after - before)[~own].max() > 0.01 * np.std(y)

    @pytest.mark.parametrize("classes", [0, 2])
    def test_outcome_of_a_row_with_zero_weight_changes_nothing(self, classes):
        x, y, _ = sample(classes)
        weight = np.resize([0.0, 0.5, 1.5, 1.0], N)
        changed = np.where(weight == 0, 1 - y if classes else 1e6, y)
        before, after = (out_of_fold(self.learner, x, t, classes, weight) for t in (y, changed))
        self.close(after, before, y, self.leak)

    def test_weights_pull_the_fit(self):
        x, _, _ = sample(0)
        heavy = np.random.default_rng(1).random(N) < 0.5
        predicted = out_of_fold(self.learner, x, heavy * 1.0, 0, np.where(heavy, 1.8, 0.2))
        assert abs(predicted.mean() - 0.9) < 0.08

    @pytest.mark.parametrize("classes", [0, 2])
    def test_constant_target_is_predicted(self, classes):
        x, _, _ = sample(classes)
        predicted = out_of_fold(self.learner, x, np.ones(N), classes)
        np.testing.assert_allclose(predicted, 1, atol=0.01)

    @pytest.mark.parametrize("classes", [0, 2])
    def test_fit_without_rows_or_without_validation_rows_stays_finite(self, classes):
        x, y, truth = sample(classes)
        assert np.isfinite(out_of_fold(self.learner, x, y, classes, on=split([-1]))).all()
        for part in (0, 1):  # as with very few clusters: all training rows in one inner fold
            lumped = replace(split(), inner=jnp.full_like(split().inner, part))
            predicted = out_of_fold(self.learner, x, y, classes, on=lumped)[0]
            assert np.mean((predicted - truth) ** 2) < np.var(truth)

    def test_one_seed_gives_one_answer(self):
        x, y, _ = sample(0)
        first, again = (out_of_fold(self.learner, x, y, 0) for _ in range(2))
        np.testing.assert_array_equal(first, again)

    def test_batch_equals_loop(self):
        x, y, _ = sample(2)
        batch = out_of_fold(self.learner, x, y, 2, on=split([0, 1]))
        loop = [out_of_fold(self.learner, x, y, 2, on=split([r]))[0] for r in (0, 1)]
        self.close(batch, loop, y, self.rounding)

    def test_takes_a_target_per_fit(self):
        x, y, truth = sample(0)
        regression = Regression.of(self.learner, jnp.asarray(x), jnp.asarray(y), np.ones(N), 0)
        shifts = 1000.0 * np.arange(FOLDS)
        answers = replace(regression, y=jnp.asarray(y + shifts[:, None])).cross_fit(split())
        predicted = answers.predictions[0][0, 0, 0] - shifts[split().folds[0]]
        assert np.mean((predicted - truth) ** 2) < 0.3 * np.var(truth)

    def test_traces_under_jit_and_vmap(self):
        xs, ys, _ = zip(sample(0), sample(0, seed=1), strict=True)
        traced = jax.jit(jax.vmap(lambda x, y: out_of_fold(self.learner, x, y, 0)))
        loop = [out_of_fold(self.learner, x, y, 0) for x, y in zip(xs, ys, strict=True)]
        self.close(traced(np.stack(xs), np.stack(ys)), loop, ys, self.rounding)

    def test_lowers_for_cuda_in_float32_with_exact_products(self):
        if self.learner.on_host:
            pytest.skip("runs on the host")
        x, y, _ = sample(2)
        with jax.enable_x64(False):
            fit = jax.jit(lambda x, y: out_of_fold(self.learner, x, y, 2))
            exported = jax.export.export(fit, platforms=["cuda"])(np.float32(x), np.float32(y))
        assert exported.out_avals[0].dtype == np.float32
        products = [line for line in exported.mlir_module().splitlines() if "dot_general %" in line]
        assert all("HIGHEST" in line for line in products)
