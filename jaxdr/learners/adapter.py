"""Any scikit-learn estimator as a learner. This is the only module that imports scikit-learn."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array, lax
lazy from joblib.parallel import get_active_backend
lazy from sklearn.base import clone, is_classifier
lazy from sklearn.utils.parallel import Parallel, delayed
lazy from sklearn.utils.validation import has_fit_parameter

from jaxdr.core.learner import Answers, Learner, Query, QueryLearner, Task
from jaxdr.core.tracing import compiled, refuse_derivatives

FITS_PER_BATCH = 50
CELLS_PER_BATCH = 2**23


@dataclass(frozen=True, eq=False)
class Sklearn(QueryLearner):
    """A scikit-learn estimator or pipeline, cloned for every fit and trained on the host.

    It sees the encoded covariates as a NumPy array. Every `random_state` left at `None` is
    seeded per fit. Under `jit` or `vmap` it runs as a callback; it has no derivatives.

    Args:
        estimator: a regressor for a numeric target; for classes, a classifier with
            `predict_proba`.
        n_jobs: fits to run at once through joblib, whose back end is the caller's to choose.
            The default is the caller's `joblib.parallel_config`, or else every core.
    """

    estimator: Any
    n_jobs: int | None = None
    on_host = True

    def __post_init__(self) -> None:
        if isinstance(self.estimator, type) or not hasattr(self.estimator, "get_params"):
            raise TypeError(
                f"{self.estimator!r} is not a learner. Pass an instance of a class in "
                "jaxdr.learners, such as GLM(), or of a scikit-learn estimator."
            )

    def __repr__(self) -> str:
        return " ".join(repr(self.estimator).split())

    def batch_size(self, rows: int, columns: int) -> int:
        return min(FITS_PER_BATCH, CELLS_PER_BATCH // rows)

    def objection(self, classes: int, weighted: bool) -> str | None:
        classifies = is_classifier(self.estimator)
        if classes and not classifies:
            return f"{self} is a regressor, but the target has {classes} classes: use a classifier"
        if classifies and not classes:
            return f"{self} is a classifier, but the target is numeric: use a regressor"
        if classifies and not _gives_probabilities(self.estimator):
            return f"{self} gives labels but no probabilities: use one with predict_proba"
        if weighted and _weight_argument(self.estimator) is None:
            return f"{self} takes no sample_weight, so it cannot honour the weights"
        return None

    def share(self, x: Array, y: Array, weight: Array, classes: int) -> None:
        if objection := self.objection(classes, weighted=False):
            raise TypeError(f"{objection}.")

    def answer(self, task: Task, queries: tuple[Query, ...]) -> Answers:
        inputs = (task.x, task.y, *_weights_and_seeds(task), queries)
        on_host = functools.partial(self._predictions, task.classes)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(inputs)):
            shapes = tuple(
                jax.ShapeDtypeStruct(_answer_shape(query, task.classes), task.x.dtype)
                for query in queries
            )
            predictions = _callback(on_host, shapes, refuse_derivatives(inputs, "Sklearn"))
        else:
            predictions = jax.device_put(on_host(*jax.device_get(inputs)))
        return Answers(predictions, np.ones(len(inputs[2]), bool))

    def _predictions(
        self, classes: int, x: Any, y: Any, weights: Any, seeds: Any, queries: tuple[Query, ...]
    ) -> tuple[np.ndarray, ...]:
        """Every fit predicts just the rows asked of it, inside its worker."""
        weighted = bool(((weights != 0) & (weights != weights.max(1, keepdims=True))).any())
        if objection := self.objection(classes, weighted):
            raise TypeError(f"{objection}.")
        per_repeat = len(weights) // len(queries[0].folds)
        fits = np.flatnonzero(weights.any(1)).tolist()

        def asked(query: Query, fit: int) -> tuple[np.ndarray, ...]:
            """The slots and rows that a fit fills."""
            sources = np.take(query.sources, query.folds[fit // per_repeat], axis=1, mode="clip")
            return np.nonzero(sources == fit % per_repeat)

        def job(fit: int) -> Any:
            train = weights[fit] > 0
            new = [
                np.hstack([query.x[rows], np.tile(setting, (len(rows), 1))])
                for query in queries
                for rows in [asked(query, fit)[1]]
                for setting in query.settings
            ]
            target = (y if y.ndim == 1 else y[fit])[train]
            sample = (x[train], target, weights[fit, train] if weighted else None)
            return delayed(_fit_and_predict)(
                self.estimator, seeds[fit], classes, sample, np.vstack(new)
            )

        workers = self.n_jobs or get_active_backend()[1] or -1
        answers = [np.zeros(_answer_shape(query, classes), x.dtype) for query in queries]
        results = Parallel(workers, max_nbytes=None)(job(fit) for fit in fits)
        for fit, predicted in zip(fits, results, strict=True):
            for query, answer in zip(queries, answers, strict=True):
                slots, rows = asked(query, fit)
                for under_setting in answer:
                    under_setting[slots, fit // per_repeat, rows] = predicted[: len(rows)]
                    predicted = predicted[len(rows) :]
        return tuple(answers)


def as_learner(model: Any) -> Learner:
    """A learner as it is, and a bare scikit-learn estimator wrapped."""
    return model if isinstance(model, Learner) else Sklearn(model)


@compiled()
def _weights_and_seeds(task: Task) -> tuple[Array, Array]:
    return task.weights, jax.random.key_data(task.keys)[:, 0] >> 1


def _answer_shape(query: Query, classes: int) -> tuple[int, ...]:
    shape = (len(query.settings), len(query.sources), *query.folds.shape)
    return (*shape, classes) if classes > 2 else shape


def _gives_probabilities(classifier: Any) -> bool:
    """A stack left to its default final step only shows `predict_proba` once it is fitted."""
    return hasattr(classifier, "predict_proba") or any(
        value is None and name.rpartition("__")[2] == "final_estimator"
        for name, value in classifier.get_params().items()
    )


def _weight_argument(estimator: Any) -> str | None:
    """The argument of `fit` that takes row weights, looking inside composite estimators."""
    if has_fit_parameter(estimator, "sample_weight"):
        return "sample_weight"
    if hasattr(estimator, "estimators"):  # stacks and votes hand the weights to every member
        members = [member for _, member in estimator.estimators if member != "drop"]
        members.append(getattr(estimator, "final_estimator", None))
        taken = all(m is None or _weight_argument(m) == "sample_weight" for m in members)
        return "sample_weight" if taken else None
    if hasattr(estimator, "steps"):
        name, last = estimator.steps[-1]
        inner = _weight_argument(last)
        return inner and f"{name}__{inner}"
    inner = getattr(estimator, "estimator", None) or getattr(estimator, "regressor", None)
    forwards = inner is not None and (
        hasattr(estimator, "refit") or hasattr(estimator, "regressor")
    )
    return _weight_argument(inner) if forwards else None


def _fit_and_predict(estimator: Any, seed: int, classes: int, sample: Any, new: Any) -> np.ndarray:
    x, y, weight = sample
    if len(new) == 0 or (y == y[0]).all():  # classifiers refuse a single class
        return (
            np.full((len(new), classes), y[0] == np.arange(classes))
            if classes > 2
            else np.full(len(new), y[0])
        )
    model = clone(estimator)
    for name, value in model.get_params().items():
        if value is None and name.rpartition("__")[2] == "random_state":
            model.set_params(**{name: int(seed)})
        elif getattr(value, "shuffle", False) and getattr(value, "random_state", 0) is None:
            value.random_state = int(seed)  # a splitter, whose settings `set_params` cannot reach
    options = {} if weight is None else {str(_weight_argument(model)): weight}
    model.fit(x, y.astype(int) if classes else y, **options)
    if not classes:
        return np.ravel(model.predict(new))
    chances = np.zeros((len(new), classes))
    chances[:, np.unique(y).astype(int)] = model.predict_proba(new)
    return chances if classes > 2 else chances[:, 1]


def _callback(function: Any, shapes: Any, inputs: Any) -> Any:
    """`pure_callback` with floats sent as bytes: XLA's threads would round them to float32."""
    leaves, structure = jax.tree.flatten(inputs)
    dtypes = [leaf.dtype for leaf in leaves]

    def on_host(*raw: Any) -> Any:
        arrays = (np.asarray(r).view(dtype)[..., 0] for r, dtype in zip(raw, dtypes, strict=True))
        results = function(*jax.tree.unflatten(structure, arrays))
        return tuple(result[..., None].view(np.uint8) for result in results)

    results = jax.pure_callback(
        on_host,
        tuple(jax.ShapeDtypeStruct((*s.shape, s.dtype.itemsize), np.uint8) for s in shapes),
        *(lax.bitcast_convert_type(leaf, np.uint8) for leaf in leaves),
        vmap_method="sequential",
    )
    return tuple(lax.bitcast_convert_type(r, s.dtype) for r, s in zip(results, shapes, strict=True))
