"""The learner that ignores the covariates."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxdr.core.learner import Learner, Task
from jaxdr.learners.links import as_outputs
from jaxdr.learners.scaling import safe_divide


@dataclass(frozen=True)
class Mean(Learner):
    """The weighted mean of the target, or the share of each class."""

    symmetric = True

    def batch_size(self, rows: int, columns: int) -> int:
        return 2**22 // rows

    def fit(self, task: Task) -> Array:
        weights = task.weights[:, None]
        mean = safe_divide((weights * as_outputs(task.y, task.classes)).sum(-1), weights.sum(-1))
        return mean if task.classes > 2 else mean[:, 0]

    def predict(self, state: Array, x: Array) -> Array:
        return jnp.repeat(state[:, None], len(x), axis=1)
