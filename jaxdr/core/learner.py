"""The protocol of nuisance models: many fits on one data set, trained as one batch."""

from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdr.core.folds import Split, Table
from jaxdr.core.tracing import HostOrDevice, compiled, record, refuse_derivatives, static


@record
class Task:
    """A batch of fits that share `x` and differ in their row weights.

    A learner reads `x`, `y`, `weights`, `keys`, `inner`, `classes` and `shared`. The other
    fields say how the batch comes from folds, so that `weights` is only built under `jit`.

    Attributes:
        x: `[n, p]` raw covariates.
        y: `[n]`, or `[fits, n]` for a target per fit; floating point, class numbers included.
        classes: 0 for regression, else the number of classes.
        shared: whatever the learner's `prepare` returned.
    """

    x: Array
    y: Array
    weight: Array  # [n] before any fold is left out; its positive entries average about one
    split: Split
    trains: Table = static()  # [fits per repeat, folds] whether the fit trains on the fold
    classes: int = static()
    salt: Any = 0  # keeps the random streams of different nuisances apart
    shared: Any = None

    @staticmethod
    def of(key: Array, x: Array, y: Array, weights: Array, classes: int = 0) -> Task:
        """The task with these `[fits, n]` weights, for calling a learner by hand."""
        fits, n = weights.shape
        inner = jnp.broadcast_to(jax.random.permutation(key, n).astype(jnp.int32), (fits, n))
        split = Split(jnp.zeros_like(inner), inner, key, jnp.arange(fits), 1, weights)
        return Task(x, y.astype(x.dtype), jnp.ones(n, x.dtype), split, ((1,),), classes)

    @property
    def weights(self) -> Array:
        """`[fits, n]` training weights. The target of a row with zero weight must not matter."""
        split = self.split
        weight = self.weight if split.resample is None else (self.weight * split.resample)[:, None]
        # A fit's folds are the bits of a few words: shifting is far faster than a table look-up.
        trains = np.pad(self.trains, ((0, 0), (0, -split.count % 32))).astype(bool)
        words = np.packbits(trains, axis=1, bitorder="little").view("<u4").T[..., None]
        folds = split.folds[:, None].astype(jnp.uint32)
        included = sum((word >> (folds - 32 * index)) & 1 for index, word in enumerate(words))
        return jnp.where(included > 0, weight, 0).astype(self.x.dtype).reshape(-1, len(self.x))

    @property
    def inner(self) -> Array:
        """`[fits, n]` integers; `inner % k` gives `k` validation folds that keep clusters whole."""
        return jnp.repeat(self.split.inner, len(self.trains), axis=0)

    @property
    def keys(self) -> Array:
        """`[fits]` random keys, the same for a fit whichever batch it is in."""
        per_repeat = len(self.trains)
        fits = self.split.repeats[:, None] * per_repeat + np.arange(per_repeat)
        key = jax.random.fold_in(self.split.key, self.salt)
        return jax.vmap(jax.random.fold_in, (None, 0))(key, fits.ravel().astype(jnp.uint32))


@record
class Query:
    """Rows to predict, and which fits should predict them.

    Its answer has the shape `[settings, slots, repeats, m]`, followed by any classes.
    """

    x: Array  # [m, p - t]
    settings: HostOrDevice  # [settings, t] values that the last t columns take in all rows, in turn
    folds: HostOrDevice  # [repeats, m]
    sources: Table = static()  # [slots, folds] the fit, within its repeat, that predicts the fold

    def rows(self, setting: Array) -> Array:
        """`[m, p]` covariates under one setting."""
        return jnp.hstack([self.x, jnp.broadcast_to(setting, (len(self.x), len(setting)))])

    def pick(self, predictions: Array) -> Array:
        """From `[fits, m, ...]`, keep each row's own sources: `[slots, repeats, m, ...]`."""
        repeats, m = self.folds.shape
        by_repeat = predictions.reshape(repeats, -1, *predictions.shape[1:])
        source = jnp.asarray(self.sources, jnp.int32).take(self.folds, axis=1, mode="clip")
        return by_repeat.at[jnp.arange(repeats)[:, None], source, jnp.arange(m)].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )


@record
class Answers:
    """What a batch of fits says about some queries."""

    predictions: tuple[Array, ...]  # one per query
    converged: HostOrDevice  # [fits]
    draws: tuple[Array, ...] | None = None  # like predictions, with posterior draws last
    members: Array | None = None  # [fits, members, 2] a stack's inner losses and weights


class Learner:
    """Base class of nuisance models. A subclass defines `fit` and `predict` in plain JAX.

    Subclasses are pytrees. The attributes named in `traced` are its leaves, so changing them
    compiles nothing; all others must be hashable.

    Attributes:
        traced: names of the attributes that may be arrays.
        differentiable: whether `jax.grad` through `fit` is right. If not, it raises.
        symmetric: whether the order and the signs of the columns mean nothing to it. It then
            gets them in a canonical form, so that they cannot reach its random choices either.
        on_host: whether the fits run outside JAX.
        draws: how many posterior draws `predict_draws` gives; 0 without a posterior.
    """

    traced: ClassVar[tuple[str, ...]] = ()
    differentiable: ClassVar[bool] = True
    symmetric: bool = False
    on_host: bool = False
    draws: int = 0

    def __init_subclass__(cls) -> None:
        def flatten(learner: Learner) -> tuple[list[Any], tuple[Any, ...]]:
            fixed = tuple(item for item in vars(learner).items() if item[0] not in cls.traced)
            return [getattr(learner, name) for name in cls.traced], fixed

        def unflatten(fixed: tuple[Any, ...], leaves: Any) -> Learner:
            learner = object.__new__(cls)
            vars(learner).update(fixed, **dict(zip(cls.traced, leaves, strict=True)))
            return learner

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def prepare(self, x: Array, y: Array, weight: Array, classes: int) -> Any:
        """Work done once for all folds and repeats, such as scaling; it becomes `task.shared`.

        `y` holds the rows that will be predicted, so it may only start a convex fit that then
        runs to convergence. `weight` is `[n]`.
        """
        return None

    def fit(self, task: Task) -> Any:
        """Train every fit of the task, and return their state as a pytree."""
        raise NotImplementedError

    def predict(self, state: Any, x: Array) -> Array:
        """`[fits, m]` means or chances of class 1; `[fits, m, classes]` beyond two classes."""
        raise NotImplementedError

    def predict_draws(self, state: Any, x: Array) -> Array:
        """Like `predict`, with a last axis of posterior draws."""
        raise NotImplementedError

    def converged(self, state: Any) -> Array | bool:
        """`[fits]`, whether each fit reached its optimum."""
        return True

    def batch_size(self, rows: int, columns: int) -> int:
        """How many fits of this size train best together on a CPU."""
        return 1 + 50_000 // rows

    def suited_to(self, rows: int, columns: int) -> Learner:
        """The learner to use on covariates of this shape."""
        return self

    def objection(self, classes: int, weighted: bool) -> str | None:
        """Why this learner cannot fit such a target, if it cannot."""
        return None

    def train(self, task: Task) -> Any:
        """`prepare`, then `fit`: the way to call a learner by hand."""
        shared = self.share(task.x, jnp.atleast_2d(task.y)[0], task.weight, task.classes)
        return self.fit(replace(task, shared=shared))

    @compiled("classes")
    def share(self, x: Array, y: Array, weight: Array, classes: int) -> Any:
        """`prepare`, compiled."""
        if not self.differentiable:
            self, x, y, weight = refuse_derivatives((self, x, y, weight), type(self).__name__)
        return self.prepare(x, y, weight, classes)

    @compiled()
    def answer(self, task: Task, queries: tuple[Query, ...]) -> Answers:
        """Fit, and predict the queries. This is what cross-fitting calls."""
        if not self.differentiable:
            self, task = refuse_derivatives((self, task), type(self).__name__)
        state = self.fit(task)

        def ask(predict: Any, query: Query) -> Array:
            def under(setting: Array) -> Array:
                return query.pick(predict(state, query.rows(setting))).astype(task.x.dtype)

            if len(query.settings) == 1:
                return under(query.settings[0])[None]
            return jax.lax.map(under, query.settings)

        fits = len(task.split.repeats) * len(task.trains)
        return Answers(
            tuple(ask(self.predict, query) for query in queries),
            jnp.broadcast_to(self.converged(state), fits),
            tuple(ask(self.predict_draws, query) for query in queries) if self.draws else None,
        )


class QueryLearner(Learner):
    """A learner that defines `answer` itself, since it must know the rows before it trains."""

    def fit(self, task: Task) -> Task:
        return task

    def predict(self, state: Task, x: Array) -> Array:
        repeats, per_repeat = len(state.split.repeats), len(state.trains)
        every_fit = tuple((fit,) * state.split.count for fit in range(per_repeat))
        query = Query(
            x, np.zeros((1, 0), x.dtype), np.zeros((repeats, len(x)), np.int32), every_fit
        )
        predictions = self.answer(state, (query,)).predictions[0][0].swapaxes(0, 1)
        return predictions.reshape(-1, *predictions.shape[2:])
