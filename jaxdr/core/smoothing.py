"""The linear score near chosen values of one covariate, by kernel weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdr.core.estimate import Moments
from jaxdr.core.score import Rows, each_score, score_moments, solve
from jaxdr.core.tracing import HostOrDevice, compiled, record, static

# Each kernel's shape, and the standard deviation by which it is scaled to unit variance.
KERNELS: dict[str, tuple[Any, float]] = {
    "gaussian": (lambda u: jnp.exp(-(u**2) / 2), 1.0),
    "epanechnikov": (lambda u: jnp.maximum(1 - u**2, 0), 5**-0.5),
    "tricube": (lambda u: jnp.maximum(1 - jnp.abs(u) ** 3, 0) ** 3, (35 / 243) ** 0.5),
    "boxcar": (lambda u: (jnp.abs(u) <= 1).astype(u.dtype), 3**-0.5),
}
WINDOW_CELLS = 2**23  # kernel weights held at once


def undersmoothed_bandwidth(values: np.ndarray) -> float:
    """Silverman's normal reference rule, shrunk by `n**0.1` so that intervals cover."""
    spread = values.std(ddof=1)
    quartiles = np.subtract(*np.quantile(values, [0.75, 0.25])) / 1.34
    return float(1.06 * min(spread, quartiles or spread) / len(values) ** 0.3)


@record
class Windows:
    """Kernel weights around the points `at`."""

    values: HostOrDevice  # [n]
    at: HostOrDevice  # [points]
    bandwidth: Any
    kernel: str = static()

    def weights(self, at: Array) -> Array:
        """`[..., n]` weights around these points."""
        shape, spread = KERNELS[self.kernel]
        return shape((self.values - at[..., None]) * (spread / self.bandwidth))

    def _each(self, function: Any) -> Any:
        """Apply a function to every point's weights, many points at a time."""
        batch = max(1, WINDOW_CELLS // len(self.values))
        return jax.lax.map(lambda at: function(self.weights(at)), self.at, batch_size=batch)

    @compiled()
    def effective_rows(self, weights: HostOrDevice) -> Array:
        """`[points, k]` effective sample sizes, under `[k, n]` row weights.

        The nearest rows count for no more than their kernel weight, even when they are alone.
        """
        unit = weights * ((weights > 0).sum(1) / weights.sum(1))[:, None]
        mass, square = self._each(lambda near: (unit @ near, unit**2 @ near**2))
        return jnp.nan_to_num(jnp.minimum(mass**2 / square, 2 * mass))

    @compiled()
    def score_moments(self, a: Array, b: Array, rows: Rows) -> Moments:
        """The means of the weighted `b` and `a`: `[..., points, 2]` for `[..., n]` scores."""
        if rows.clusters is not None:

            def one(a: Array, b: Array) -> Moments:
                return self._each(lambda near: score_moments(near * a, near * b, rows).alone())

            return each_score(one, a, b)
        # Every point, repeat and method in two matrix products.
        linear, square = jnp.stack([b, a], -2), jnp.stack([b * b, a * b, a * a], -2)
        sums, squares = self._each(
            lambda near: (linear @ (near * rows.weights), square @ (near * rows.weights) ** 2)
        )
        count = (rows.weights > 0).sum(dtype=b.dtype)
        mean = jnp.moveaxis(sums, 0, -2) / count
        second = jnp.moveaxis(squares, 0, -2)[..., np.array([[0, 1], [1, 2]])] / count
        return Moments(mean, (second - mean[..., None] * mean[..., None, :]) / count)

    @compiled()
    def joint_moments(self, a: Array, b: Array, rows: Rows) -> Moments:
        """The local effects, with their covariance between points."""
        near = self.weights(self.at)

        def one(a: Array, b: Array) -> Moments:
            return rows.moments(solve(near * a, near * b, rows.weights)).alone()

        return each_score(one, a, b)
