"""The linear score `mean(b - theta * a) = 0`, which every estimator but TMLE solves."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdr.core.estimate import Estimate, Moments, pool
from jaxdr.core.sums import sums
from jaxdr.core.tracing import compiled, record, static


@record
class Rows:
    """How the rows were sampled."""

    weights: Array  # [n]
    clusters: Array | None = None  # [n]
    cluster_count: int = static(default=0)

    def moments(self, estimate: Estimate) -> Moments:
        """The estimate, flattened, with the covariance that this sampling gives it."""
        value = estimate.value.ravel()
        if self.clusters is None:
            return Moments(value, estimate.covariance)
        summed = estimate.by_cluster(self.clusters, self.cluster_count, self.weights)
        root = summed.rowwise.reshape(len(value), -1) / self.cluster_count
        return Moments(value, summed.covariance, root)


@compiled()
def solve(a: Array, b: Array, weights: Array | None = None) -> Estimate:
    """Solve `mean(weights * (b - theta * a)) = 0` along the last axis."""
    weights = jnp.ones(b.shape[-1], b.dtype) if weights is None else weights
    slope, total = (part[..., None] for part in sums(weights * a, weights * b))
    value = total / slope
    rowwise = weights * (b - value * a) * (b.shape[-1] / slope)
    return Estimate(value[..., 0], rowwise, ndim=b.ndim - 1)


def score_moments(a: Array, b: Array, rows: Rows) -> Moments:
    """The means of `b` and `a`, which settle the test of every `theta`."""
    return rows.moments(solve(jnp.ones((), b.dtype), jnp.stack([b, a]), rows.weights))


def score_statistic(score: Moments, theta: Any, scale: Any = 1) -> Any:
    """The z statistic of the effect `theta / scale`, valid however weak the instrument is.

    This is the Anderson-Rubin test, pooled over the repeats on the first axis of `score` by the
    same rule as estimates. `scale=0` tests an infinite effect: it measures the first stage.
    """
    mean, covariance = score.value, score.covariance
    variance = (
        scale**2 * covariance[..., 0, 0]
        - 2 * scale * theta * covariance[..., 0, 1]
        + theta**2 * covariance[..., 1, 1]
    )
    centre, se = pool(scale * mean[..., 0] - theta * mean[..., 1], abs(variance) ** 0.5)
    return centre / se


@compiled()
def project(a: Array, b: Array, basis: Array, weights: Array) -> Estimate:
    """The coefficients of the effect's best linear approximation in a `[k, n]` basis."""
    weighted = basis * weights / len(b)
    slope = (weighted * a) @ basis.T
    value = jnp.linalg.solve(slope, weighted @ b)
    rowwise = jnp.linalg.inv(slope) @ (basis * weights * (b - a * (value @ basis)))
    return Estimate(value, rowwise)


def each_score(function: Any, a: Array, b: Array) -> Any:
    """Apply `function(a, b)` to `[..., n]` scores one at a time, to bound memory."""
    pairs = (a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1]))
    flat = jax.lax.map(lambda pair: function(*pair), pairs)
    return jax.tree.map(lambda leaf: leaf.reshape(*b.shape[:-1], *leaf.shape[1:]), flat)
