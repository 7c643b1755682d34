"""The Super Learner: a weighted average of other learners."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdr.core.folds import Table, as_table
from jaxdr.core.learner import Answers, Query, QueryLearner, Task
from jaxdr.core.tracing import compiled
from jaxdr.learners.adapter import as_learner
from jaxdr.learners.boosting import Boosting
from jaxdr.learners.gam import GAM
from jaxdr.learners.glm import GLM
from jaxdr.learners.lasso import Lasso
from jaxdr.learners.scaling import safe_divide

INNER_FOLDS = 4
MOST_SHARED_FOLDS = 10  # beyond it, pairs of folds outnumber the fits of inner folds


class Stack(QueryLearner):
    """The Super Learner, with non-negative weights that sum to one in every outer fold.

    The weights minimise the squared error of the members' inner out-of-fold predictions. Each
    member then predicts with the average of its inner fits, so nothing is fitted twice. With 4 to
    10 outer folds, those serve as the inner folds too, and every fit that leaves out two of them
    serves both; otherwise the training rows are cut into four.

    Args:
        members: learners or scikit-learn estimators; by default `GLM()`,
            `GAM(products=True)` and `Boosting()`. Trees alone are slow to learn a product.
            `Lasso()` takes the place of the `GAM` beyond 500 columns, or beyond 100 if there
            are fewer than ten rows to each.
    """

    traced = ("members",)

    def __init__(self, members: Sequence[Any] | None = None) -> None:
        chosen = (GLM(), GAM(products=True), Boosting()) if members is None else members
        self.members = tuple(as_learner(member) for member in chosen)
        if not self.members:
            raise ValueError("A Stack needs at least one member.")
        self._is_default = members is None
        self.on_host = any(member.on_host for member in self.members)
        self.symmetric = all(member.symmetric for member in self.members)

    def __repr__(self) -> str:
        return f"Stack({list(self.members)})"

    def batch_size(self, rows: int, columns: int) -> int:
        return min(member.batch_size(rows, columns) for member in self.members) // 2

    def suited_to(self, rows: int, columns: int) -> Stack:
        if self._is_default and columns > np.clip(rows // 10, 100, 500):
            return Stack([GLM(), Lasso(), Boosting()])
        return Stack([member.suited_to(rows, columns) for member in self.members])

    def objection(self, classes: int, weighted: bool) -> str | None:
        return next(filter(None, (m.objection(classes, weighted) for m in self.members)), None)

    def share(self, x: Array, y: Array, weight: Array, classes: int) -> tuple[Any, ...]:
        return tuple(member.share(x, y, weight, classes) for member in self.members)

    def answer(self, task: Task, queries: tuple[Query, ...]) -> Answers:
        if len(self.members) == 1:
            alone = self.members[0].answer(replace(task, shared=task.shared[0]), queries)
            return Answers(alone.predictions, alone.converged)
        plan = _plan(task.trains, task.y.ndim == 2)
        split = task.split.refine(INNER_FOLDS) if plan.refined else task.split
        y = task.y if task.y.ndim == 1 else jnp.repeat(task.y, INNER_FOLDS, axis=0)
        inner = replace(task, y=y, split=split, trains=plan.trains)
        held_out = Query(task.x, np.zeros((1, 0), task.x.dtype), split.folds, plan.validators)
        asked = [replace(query, sources=_through(plan.fits_of, query.sources)) for query in queries]
        answers = [
            member.answer(replace(inner, shared=shared), (held_out, *asked))
            for member, shared in zip(self.members, task.shared, strict=True)
        ]
        # Only shapes and folds are needed from here on.
        outer = replace(task, shared=None)
        return _combine(outer, queries, [replace(a, draws=None) for a in answers], plan.fits_of)


class Plan(NamedTuple):
    """The inner fits behind a repeat's outer fits."""

    refined: bool  # whether folds are cut into inner parts, rather than serving themselves
    trains: Table  # [inner fits, folds]
    fits_of: Table  # [outer fits, parts] the inner fit that also leaves out that part
    validators: Table  # [outer fits, folds] the inner fit that is validated on the fold


@functools.cache
def _plan(outer_trains: Table, own_targets: bool) -> Plan:
    outer = np.array(outer_trains, bool)
    sizes = outer.sum(1)
    refined = own_targets or not 3 <= sizes.min() == sizes.max() < MOST_SHARED_FOLDS
    if refined:
        outer = outer.repeat(INNER_FOLDS, axis=1)
        part = np.broadcast_to(np.arange(outer.shape[1]) % INNER_FOLDS, outer.shape)
    else:
        part = np.maximum(outer.cumsum(1) - 1, 0)
    parts = part.max() + 1
    trains = (outer[:, None] & (part[:, None] != np.arange(parts)[:, None])).reshape(
        -1, outer.shape[1]
    )
    fits = np.arange(len(trains))
    if not refined:
        trains, fits = np.unique(trains, axis=0, return_inverse=True)
    fits_of = fits.reshape(len(outer), parts)
    validators = np.where(outer, np.take_along_axis(fits_of, part, axis=1), fits_of[:, :1])
    return Plan(refined, as_table(trains), as_table(fits_of), as_table(validators))


@functools.cache
def _through(fits_of: Table, sources: Table) -> Table:
    """Each slot of a query as one slot per inner fit of its source."""
    inner = np.array(fits_of)[np.array(sources)]
    return as_table(inner.swapaxes(1, 2).reshape(-1, inner.shape[1]))


@compiled("fits_of")
def _combine(
    task: Task, queries: tuple[Query, ...], members: list[Answers], fits_of: Table
) -> Answers:
    repeats, n = task.split.folds.shape
    weights = task.weights
    y = task.y[..., None]
    y = y == jnp.arange(task.classes) if task.classes > 2 else y
    held_out = jnp.stack([member.predictions[0][0].swapaxes(0, 1) for member in members], 2)
    errors = held_out.reshape(len(weights), len(members), n, -1) - y[..., None, :, :]
    errors = jnp.where(weights[:, None, :, None] > 0, errors, 0)
    share = safe_divide(weights, weights.sum(1, keepdims=True))
    products = jnp.einsum("fn,fmnc,fknc->fmk", share, errors, errors)
    mix = jax.vmap(_on_simplex)(products)

    predictions = []
    for number, query in enumerate(queries, 1):
        total = jnp.zeros((), weights.dtype)
        for member, weight in zip(members, mix.T, strict=True):
            answer = member.predictions[number]
            mean = answer.reshape(len(answer), len(query.sources), -1, *answer.shape[2:]).mean(2)
            of_row = query.pick(jnp.broadcast_to(weight[:, None], (len(weight), len(query.x))))
            total += mean * (of_row[..., None] if task.classes > 2 else of_row)
        predictions.append(jnp.clip(total, 0, 1) if task.classes else total)
    solved = jnp.stack([member.converged for member in members]).all(0).reshape(repeats, -1)
    summary = jnp.stack([jnp.diagonal(products, axis1=1, axis2=2), mix], -1)
    return Answers(tuple(predictions), solved[:, np.array(fits_of)].all(2).ravel(), None, summary)


def _on_simplex(products: Array) -> Array:
    """The weights `w >= 0` with `sum(w) = 1` that minimise `w @ products @ w`.

    Each step moves weight between the two members whose slopes differ most, as far as helps.
    """
    members = len(products)

    def shift(_: Array, mix: Array) -> Array:
        slope = products @ mix
        move = jnp.eye(members, dtype=mix.dtype)
        donor = jnp.argmax(jnp.where(mix > 0, slope, -jnp.inf))
        move = move[jnp.argmin(slope)] - move[donor]
        amount = safe_divide(-slope @ move, move @ products @ move)
        return mix + jnp.clip(amount, 0, mix[donor]) * move

    even = jnp.full(members, 1 / members, products.dtype)
    return jax.lax.fori_loop(0, 20 * members, shift, even)
