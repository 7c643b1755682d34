"""Out-of-fold predictions of one nuisance function, for a chunk of repeats at once."""

from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array

from jaxdr.core.folds import Split, as_table
from jaxdr.core.learner import Answers, Learner, Query, Task
from jaxdr.core.tracing import record, static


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
    # Under double cross-fitting, fold v is predicted from fold v + shift alone.
    shift: int = static(default=0)

    @staticmethod
    def of(learner: Learner, x: Array, y: Array, weight: Array, classes: int) -> "Regression":
        """The regression of `y` on `x`, to be predicted on the same rows."""
        shared = learner.share(x, y, weight, classes)
        return Regression(learner, x, y, weight, shared, x, np.zeros((1, 0), x.dtype), classes)

    def cross_fit(self, split: Split, every_fit: bool = False) -> Answers:
        """Predict each row from the fit that leaves out its fold.

        With `every_fit`, a second query has all fits predict all rows.
        """
        own = np.eye(split.count, dtype=int)
        trains = np.roll(own, self.shift, axis=1) if self.shift or split.count == 1 else 1 - own
        training = split if self.rows is None else split.take(self.rows)
        task = Task(self.x, self.y, self.weight, training, as_table(trains), self.classes)
        folds = np.arange(split.count)
        sources = [folds[None], folds[:, None].repeat(split.count, 1)][: 1 + every_fit]
        queries = (Query(self.x_new, self.settings, split.folds, as_table(s)) for s in sources)
        return self.learner.answer(replace(task, salt=self.salt, shared=self.shared), (*queries,))
