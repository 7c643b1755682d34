import jax
import joblib
import numpy as np
import pytest
from contract import Contract, N, out_of_fold, sample, split
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.ensemble import RandomForestRegressor, StackingClassifier, VotingClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import jaxdr
from jaxdr import core, designs
from jaxdr.learners import GLM, Sklearn

pytestmark = pytest.mark.usefixtures("x64")
ROLES = {"outcome": "y", "treatment": "a", "covariates": ["x1", "x2"], "repeats": 2}


class EitherKind(Sklearn):
    """The contract tells one learner to do both kinds of target."""

    def share(self, x, y, weight, classes):
        return None

    def answer(self, task, queries):
        model = LogisticRegression() if task.classes else LinearRegression()
        return Sklearn(make_pipeline(StandardScaler(), model), n_jobs=1).answer(task, queries)


class TestContract(Contract):
    learner = EitherKind(LinearRegression())


class Failing(RegressorMixin, BaseEstimator):
    def fit(self, x, y):
        raise ZeroDivisionError("its own message")


def test_equals_a_plain_loop_with_weights_through_a_pipeline_and_a_search():
    x, y, _ = sample(0)
    weight, folds = np.resize([0.0, 0.5, 1.5], N), np.asarray(split().folds[0])
    search = GridSearchCV(make_pipeline(StandardScaler(), Ridge()), {"ridge__alpha": [1, 50]})
    ours = out_of_fold(Sklearn(search, n_jobs=1), x, y, 0, weight)[0]
    for own in folds == np.arange(4)[:, None]:
        train = ~own & (weight > 0)
        model = clone(search).fit(x[train], y[train], ridge__sample_weight=weight[train])
        np.testing.assert_allclose(ours[own], model.predict(x[own]))
    assert not hasattr(search, "best_params_")


@pytest.mark.parametrize(
    "model",
    [
        StackingClassifier([("a", LogisticRegression()), ("b", LinearSVC())], cv=2),
        VotingClassifier([("a", LogisticRegression()), ("b", "drop")], voting="soft"),
    ],
)
def test_ensembles_give_probabilities_and_take_weights(model):
    x, y, _ = sample(2)
    x = StandardScaler().fit_transform(x)
    weight, own = np.resize([0.5, 1.5], N), np.asarray(split().folds[0]) == 0
    ours = out_of_fold(Sklearn(make_pipeline(model), n_jobs=1), x, y, 2, weight)[0]
    plain = clone(model).fit(x[~own], y[~own], sample_weight=weight[~own])
    np.testing.assert_allclose(ours[own], plain.predict_proba(x[own])[:, 1])


def test_seed_reaches_every_fit_whatever_the_workers_and_the_global_generator():
    data = designs.Linear(200).frame()
    forest = RandomForestRegressor(5)
    search = GridSearchCV(forest, {"max_depth": [1, 3]}, cv=KFold(2, shuffle=True))

    def table(workers, seed=0):
        learner = Sklearn(search, workers)
        return jaxdr.partially_linear(data, **ROLES, learner=learner, seed=seed, folds=2).table()

    np.random.seed(1)
    first = table(1)
    assert np.random.random() == np.random.RandomState(1).random()
    assert first.equals(table(2))
    assert not first.equals(table(1, seed=1))
    assert forest.random_state is None


def test_follows_the_callers_joblib_back_end():
    used = []

    class Recording(joblib.parallel.ThreadingBackend):
        def configure(self, n_jobs=1, parallel=None, **options):
            used.append(n_jobs)
            return super().configure(n_jobs, parallel, **options)

    with joblib.parallel_config(backend=Recording(), n_jobs=3):
        jaxdr.partially_linear(
            designs.Linear(200).frame(),
            **ROLES,
            learner=LinearRegression(),
            compute=jaxdr.Compute(chunk_size=1),
        )
    assert used == [3] * 4


def test_own_exceptions_arrive_intact():
    with pytest.raises(ZeroDivisionError, match="its own message"):
        jaxdr.partially_linear(designs.Linear(200).frame(), **ROLES, learner=Sklearn(Failing(), 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learner": LinearRegression()}, "propensity.*is a regressor"),
        ({"learner": LogisticRegression()}, "outcome.*is a classifier"),
        ({"treatment_learner": LinearSVC()}, "no probabilities"),
        ({"outcome_learner": KNeighborsRegressor(), "weights": "w"}, "no sample_weight"),
    ],
)
def test_wrong_kind_of_estimator_is_refused(options, message):
    data = designs.Linear(200).frame().assign(w=np.arange(200))
    with pytest.raises(jaxdr.DataError, match=message):
        jaxdr.treatment_effect(data, **ROLES, **options)


def test_callback_keeps_float64_on_large_inputs_and_has_no_derivative():
    key = jax.random.key(0)
    x, a, y = designs.Linear(20_000)(key)

    def effect(y, learner):
        return core.ate(key, x, a, y, learner=learner, treatment_learner=GLM(), per_arm=False).value

    host = Sklearn(LinearRegression(), n_jobs=1)
    traced = jax.jit(lambda y: effect(y, host))
    np.testing.assert_allclose([traced(y) for _ in range(5)], effect(y, GLM(0)), atol=1e-7)
    with pytest.raises(TypeError, match="Sklearn is not differentiable"):
        jax.grad(traced)(y)
