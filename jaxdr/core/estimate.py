"""The one result type, a value with its influence function, and what is done with it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxdr.core.sums import products
from jaxdr.core.tracing import compiled, record, static

EXACT = jax.lax.Precision.HIGHEST


def _linearise(function: Callable[[Array], Array], value: Array) -> tuple[Array, Array]:
    """The function's value, and its Jacobian as a matrix."""
    mapped = jnp.asarray(function(value))
    jacobian = jax.jacfwd(lambda at: jnp.asarray(function(at)))(value)
    return mapped, jacobian.reshape(mapped.size, value.size)


@record
class Moments:
    """A vector of estimates and their covariance: all that tables need from the rows."""

    value: Array
    covariance: Array
    # [m, clusters] with `root @ root.T` the covariance, for joining estimates that share clusters.
    root: Array | None = None

    def map(self, function: Callable[[Array], Array]) -> Moments:
        """The delta method."""
        value, jacobian = _linearise(function, self.value)
        # An undefined entry must not spread to the others through the Jacobian's zeros.
        jacobian, covariance, root = jax.tree.map(
            lambda part: jnp.where(jnp.isfinite(part), part, 0),
            (jacobian, self.covariance, self.root),
        )
        root = None if root is None else jacobian @ root
        return Moments(value, jacobian @ covariance @ jacobian.T, root)

    def alone(self) -> Moments:
        """Without the means of joining it to other estimates."""
        return Moments(self.value, self.covariance)


@record
class Estimate:
    """An estimate with its influence function.

    Attributes:
        value: a scalar or a vector, such as one mean per arm.
        converged: whether any equation behind it was solved.
    """

    value: Array
    rowwise: Array  # the influence function with the rows last, where reductions are fastest
    converged: Any = True
    ndim: int = static(default=1)  # of `value` before any `vmap`

    @property
    def influence(self) -> Array:
        """`[n, ...]`; the estimate's error is close to the mean of these rows."""
        return jnp.moveaxis(self.rowwise, -1, -1 - self.ndim)

    @property
    def se(self) -> Array:
        """Standard errors, shaped like `value`."""
        return jnp.sqrt((self.rowwise**2).sum(-1)) / self.rowwise.shape[-1]

    @property
    def covariance(self) -> Array:
        """The covariance matrix of the entries of `value`."""
        rows = self.rowwise.reshape(self.value.size, -1)
        return products(rows, rows) / float(rows.shape[1]) ** 2

    def map(self, function: Callable[[Array], Array]) -> Estimate:
        """A smooth function of the estimate, by the delta method."""
        value, jacobian = _linearise(function, self.value)
        rowwise = jnp.matmul(jacobian, self.rowwise.reshape(self.value.size, -1), precision=EXACT)
        return Estimate(value, rowwise.reshape(*value.shape, -1), self.converged, value.ndim)

    @compiled("count")
    def by_cluster(self, ids: Array, count: int, weights: Array | None = None) -> Self:
        """Treat clusters, numbered below `count`, as the independent units.

        The variance gains the factor `C / (C - 1)`, for the `C` clusters with any weight.
        """
        sums = jnp.zeros((*self.value.shape, count), self.rowwise.dtype)
        sums = sums.at[..., ids].add(self.rowwise)
        present = jnp.zeros(count, bool).at[ids].max(True if weights is None else weights > 0)
        used = present.sum(dtype=sums.dtype)
        return replace(self, rowwise=sums * count / len(ids) * jnp.sqrt(used / (used - 1)))


@record
class Pooled:
    """An estimate pooled over repeated splits.

    Attributes:
        value: the median of `values`.
        se: its standard error, which includes the spread between splits.
        values: `[repeats, ...]` estimates.
        ses: their standard errors.
        converged: whether every nuisance fit and every fluctuation converged.
        clipped: the mean number of rows with a probability raised to its floor.
        score: for instrumental variables, what `score_statistic` needs.
    """

    value: Array
    se: Array
    values: Array
    ses: Array
    converged: Array
    clipped: Array
    score: Moments | None = None


def median(values: Any) -> Any:
    """The median along the first axis of a NumPy or JAX array; NaN if any entry is NaN."""
    count = len(values)
    if count == 1:
        return values[0]
    # Sorting short axes is several times faster than NumPy's own median. NaN sorts last.
    xp = values.__array_namespace__()
    ordered = xp.sort(values, axis=0)
    middle = (ordered[(count - 1) // 2] + ordered[count // 2]) / 2
    return xp.where(xp.isnan(ordered[-1]), xp.nan, middle)


def pool(values: Any, ses: Any) -> tuple[Any, Any]:
    """Pool the repeats on the first axis of NumPy or JAX arrays.

    Returns the median estimate, and the root of `median(se**2 + (estimate - median)**2)`
    (Chernozhukov et al., 2018).
    """
    centre = median(values)
    return centre, median(ses**2 + (values - centre) ** 2) ** 0.5
