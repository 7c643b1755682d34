from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from contract import Contract, N, out_of_fold, sample, split
from scipy.optimize import minimize
from sklearn.linear_model import LassoCV, LinearRegression
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import KNeighborsRegressor

import jaxdr
from jaxdr.core.crossfit import Regression
from jaxdr.learners import GAM, GLM, Learner, Mean, Sklearn, Stack, Task

pytestmark = pytest.mark.usefixtures("x64")


class TestContract(Contract):
    learner = Stack([GLM(), Mean(), GLM(penalty=300)])
    leak = 1e-7


@dataclass(frozen=True)
class Memoriser(Learner):
    """Perfect on its training rows, and useless on others."""

    def fit(self, task):
        return task.x, jnp.where(task.weights > 0, task.y, 0)

    def predict(self, state, x):
        return state[1] @ (state[0][:, None] == x).all(-1)


@pytest.mark.parametrize(("folds", "shifts"), [(1, ()), (2, ()), (5, ()), (12, ()), (3, (1,))])
def test_inner_predictions_are_honest_in_every_scheme(folds, shifts):
    x, y, _ = sample(0)
    regression = Regression.of(Stack([Memoriser(), GLM()]), x, y, np.ones(N), 0)
    weights = replace(regression, shifts=shifts).cross_fit(split(folds=folds)).members[..., 1]
    assert weights.shape == (folds, 2)
    assert weights[:, 0].max() < 0.1


def test_equals_a_plain_super_learner_with_mixed_members():
    x, y, _ = sample(0)
    x = (x[:, :3] - x[:, :3].mean(0)) / x[:, :3].std(0)
    y = y + 60 * x[:, 0] ** 2
    models = [LinearRegression(), KNeighborsRegressor(3), KNeighborsRegressor(25)]
    stack = Stack([GLM(0), *(Sklearn(model, 1) for model in models[1:])])
    ours, folds = out_of_fold(stack, x, y, 0)[0], np.asarray(split().folds[0])
    for outer in range(4):
        inner, new = np.zeros((2, N, 3))
        for other in {0, 1, 2, 3} - {outer}:
            train = ~np.isin(folds, [outer, other])
            predicted = np.column_stack(
                [model.fit(x[train], y[train]).predict(x) for model in models]
            )
            inner[folds == other], new = predicted[folds == other], new + predicted / 3
        errors = (inner - y[:, None])[folds != outer] / y.std()
        best = minimize(
            lambda w, errors=errors: np.mean((errors @ w) ** 2),
            np.ones(3) / 3,
            bounds=[(0, 1)] * 3,
            constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
            tol=1e-14,
        )
        np.testing.assert_allclose(ours[folds == outer], (new @ best.x)[folds == outer], rtol=1e-5)


def test_one_member_is_that_member_and_fit_predict_works_by_hand():
    x, y, truth = sample(0)
    np.testing.assert_array_equal(out_of_fold(Stack([GLM()]), x, y, 0), out_of_fold(GLM(), x, y, 0))
    stack = Stack([GLM(), Mean()])
    state = stack.train(Task.of(jax.random.key(0), x, y, np.ones((2, N))))
    assert np.mean((stack.predict(state, x[:50]) - truth[:50]) ** 2) < 0.02 * truth.var()


def test_default_finds_a_sparse_signal_among_more_columns_than_a_gam_takes():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(120, 1001))).add_prefix("x")
    roles = {"outcome": "y", "treatment": "a", "covariates": list(data), "folds": 4, "repeats": 1}
    data["a"] = data["x0"] + rng.normal(size=120)
    data["y"] = 3 * data["x0"] + rng.normal(size=120)
    losses = jaxdr.partially_linear(data, **roles).losses().query("model == 'outcome'")
    # With four folds, each member is trained on half of the rows.
    peer = cross_val_predict(LassoCV(cv=3), data[roles["covariates"]], data["y"], cv=2)
    assert losses["loss"].iloc[0] < 1.1 * np.mean((peer - data["y"]) ** 2)
    assert losses.loc[losses["weight"].idxmax(), "learner"].startswith("Lasso")
    with pytest.raises(ValueError, match="at most 1,000 encoded columns"):
        jaxdr.partially_linear(data, **roles, learner=Stack([GLM(), GAM()]))
