"""Out-of-fold predictions of one nuisance function, for a chunk of repeats at once."""

import functools
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdr.core.folds import Split, Table, as_table
from jaxdr.core.learner import Answers, Learner, Query, Task
from jaxdr.core.tracing import HostOrDevice, compiled, record, static


@record
class Regression:
    """One nuisance function, with the work that all its fits share already done."""

    learner: Learner
    x: Array  # [n, p] training rows
    y: Array
    weight: Array
    shared: Any
    x_new: Array  # [m, p - t] rows to predict; see `Query`
    settings: Any
    classes: int = static()
    rows: Array | None = None  # [n] which of the m rows train, unless all do
    salt: int = 0
    # Under double cross-fitting, fold v is predicted from the folds v + shift alone.
    shifts: tuple[int, ...] = static(default=())

    @staticmethod
    def of(
        learner: Learner,
        x: Array,
        y: Array,
        weight: Array,
        classes: int,
        rows: HostOrDevice | None = None,
    ) -> Regression:
        """The regression of `y` on `x`, trained on `rows`; a negative row number is padding."""
        x_new, learner = x, learner.suited_to(*x.shape)
        if rows is not None:
            x, y, weight, rows = _gather(x, y, weight, rows)
        shared = learner.share(x, y, weight, classes)
        no_settings = np.zeros((1, 0), x.dtype)
        return Regression(learner, x, y, weight, shared, x_new, no_settings, classes, rows)

    @staticmethod
    def with_arm(
        learner: Learner,
        x: Array,
        y: Array,
        weight: Array,
        classes: int,
        arm: HostOrDevice,
        arms: int,
    ) -> Regression:
        """One regression with the arm as a feature, to be predicted under every arm."""
        # Beyond two arms none is left out, so that a penalty treats them all alike.
        settings = np.eye(arms, dtype=x.dtype)[:, (arms == 2) :]
        joined = Regression.of(learner, _append(x, settings, arm), y, weight, classes)
        return replace(joined, x_new=x, settings=settings)

    @property
    def batch_size(self) -> int:
        """How many of its fits a CPU should train at once; fewer with many classes or arms."""
        width = max(1, self.classes - 1, len(self.settings) - 1)
        return self.learner.batch_size(len(self.x_new), self.x.shape[1]) // width

    def cross_fit(self, split: Split, every_fit: bool = False) -> Answers:
        """Predict each row from the fit that leaves out its fold.

        With `every_fit`, a second query has all fits predict all rows.
        """
        trains, sources = _tables(split.count, self.shifts)
        training = split if self.rows is None else split.take(self.rows)
        task = Task(
            self.x, self.y, self.weight, training, trains, self.classes, self.salt, self.shared
        )
        queries = (Query(self.x_new, self.settings, split.folds, table) for table in sources)
        return self.learner.answer(task, (*queries,)[: 1 + every_fit])


@functools.cache
def _tables(count: int, shifts: tuple[int, ...]) -> tuple[Table, tuple[Table, Table]]:
    """Which folds each fit trains on; and the sources of a fold: its own fit, or every fit."""
    folds = np.arange(count)
    trains = np.isin((folds - folds[:, None]) % count, shifts or folds[count > 1 :])
    return as_table(trains), (as_table(folds[None]), as_table(folds[:, None].repeat(count, 1)))


@compiled()
def _gather(x: Array, y: Array, weight: Array, rows: Array) -> tuple[Array, Array, Array, Array]:
    real = jnp.where(rows < 0, rows[0], rows)
    return x[real], y[real], jnp.where(rows < 0, 0, weight[real]), real


@compiled()
def _append(x: Array, settings: HostOrDevice, arm: HostOrDevice) -> Array:
    return jnp.hstack([x, settings[arm]])
