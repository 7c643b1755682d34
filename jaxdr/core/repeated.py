"""Repeated cross-fitting as one traceable function, for the estimators that take arrays."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdr.batch.sizing import repeats_per_chunk
from jaxdr.core.estimate import Estimate, Pooled, pool
from jaxdr.core.folds import draw_split, line_up
from jaxdr.core.learner import Learner
from jaxdr.core.nuisances import Models, cross_fit
from jaxdr.core.tracing import compiled, record, static


@record
class Call:
    """The arguments that the cross-fitted estimators share."""

    key: Array
    x: Array
    a: Array
    y: Array
    weights: Array  # [n], with positive entries that average one
    outcome_learner: Learner
    treatment_learner: Learner
    folds: int = static()
    repeats: int = static()

    @staticmethod
    def of(
        key: Array, data: tuple[Any, ...], learners: tuple[Any, Any], folds: int, repeats: int
    ) -> Call:
        """From `(x, a, y, weights)` and the two learners as the caller gave them."""
        x, a, y, weights = map(as_array, data)
        treatment_learner = learners[0] if learners[1] is None else learners[1]
        return Call(key, x, a, y, weights, learners[0], treatment_learner, folds, repeats)

    def run(self, estimator: Callable[..., Pooled], traced: Any, *fixed: Any) -> Pooled:
        """Check the shapes, then call the estimator; compiled whole unless a learner is not JAX."""
        for learner in (self.outcome_learner, self.treatment_learner):
            if not isinstance(learner, Learner):
                raise TypeError(
                    f"{learner!r} is not a jaxdr learner. Wrap a scikit-learn estimator as "
                    "jaxdr.learners.Sklearn(estimator)."
                )
        x, a, y = self.x, self.a, self.y
        if x.ndim != 2 or y.shape != x.shape[:1] or a.shape[:1] != y.shape:
            raise ValueError(
                f"x must be [n, p], with n rows of a and y; got {x.shape}, {a.shape} and {y.shape}."
            )
        if not 1 <= self.folds <= len(y) or self.repeats < 1:
            raise ValueError("folds must be between 1 and the number of rows; repeats at least 1.")
        return (_call if self.on_host else _compiled_call)(self, estimator, traced, fixed)

    @property
    def on_host(self) -> bool:
        """Whether some fits run outside JAX."""
        return self.outcome_learner.on_host or self.treatment_learner.on_host

    def pooled(
        self,
        models: Models,
        strata: tuple[Array, int],
        estimate: Callable[[dict[str, Array]], tuple[Estimate, Any, Any]],
        *coded: tuple[Array, int],
    ) -> Pooled:
        """Cross-fit, apply `estimate` (giving also rows clipped and score moments), and pool.

        `strata` and `coded` are variables with their numbers of levels, or 0 if they have none.
        """
        units = line_up(strata[0].astype(jnp.int32), strata[1])

        def chunk(repeats: Array) -> Any:
            split = draw_split(self.key, units, repeats, self.folds)
            nuisances, status = cross_fit(models, split)
            result, clipped, score = jax.vmap(estimate)(nuisances.columns())
            fits = [done.reshape(len(repeats), -1) for part in status.values() for done, _ in part]
            converged = jnp.hstack(fits).all(1) & result.converged
            return result.value, result.se, converged, clipped, score

        fits = min(r.batch_size for part in models.values() for r in part)
        size = repeats_per_chunk(fits, self.folds, len(self.y), self.repeats)
        if self.on_host or self.repeats <= size:
            results = chunk(jnp.arange(self.repeats))
        else:
            padded = np.minimum(np.arange(-(-self.repeats // size) * size), self.repeats - 1)
            results = jax.tree.map(
                lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[: self.repeats],
                jax.lax.map(chunk, padded.reshape(-1, size)),
            )
        values, ses, converged, clipped, score = results
        # The core cannot raise, so data that no estimate can come from gives NaN.
        sizes = (strata[0] == jnp.arange(strata[1])[:, None]) & (self.weights > 0)
        valid = (sizes.sum(1) > 1).all() & jnp.isfinite(self.x).all() & (self.weights >= 0).all()
        for codes, levels in (strata, *coded):
            valid &= jnp.isin(codes, jnp.arange(levels)).all() if levels else True
        values, ses = (jnp.where(valid, part, jnp.nan) for part in (values, ses))
        return Pooled(
            *pool(values, ses), values, ses, valid & converged.all(), clipped.mean(), score
        )


def _call(call: Call, estimator: Callable[..., Pooled], traced: Any, fixed: Any) -> Pooled:
    dtype = jnp.result_type(call.x, call.y, float)
    weights = row_weights(call.weights, call.y.astype(dtype))
    x, a, y = (jnp.asarray(values, dtype) for values in (call.x, call.a, call.y))
    # XLA would spend seconds evaluating, at compile time, whatever it sees to be constant.
    x, a, y, weights = jax.lax.optimization_barrier((x, a, y, weights))
    return estimator(replace(call, x=x, a=a, y=y, weights=weights), traced, *fixed)


_compiled_call = compiled("estimator", "fixed")(_call)


def row_weights(weights: Array | None, like: Array) -> Array:
    """Weights whose positive entries average one."""
    if weights is None:
        return jnp.ones_like(like)
    weights = jnp.asarray(weights, like.dtype)
    return weights * ((weights > 0).sum(dtype=like.dtype) / weights.sum())


def as_array(values: Any) -> Any:
    """Lists and the like as arrays."""
    return values if values is None or isinstance(values, Array) else np.asarray(values)
