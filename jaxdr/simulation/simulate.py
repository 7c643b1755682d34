"""Generating and estimating, compiled together and run in chunks over replicates."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
lazy from matplotlib.axes import Axes
lazy from scipy.special import ndtri

from jaxdr.batch.runner import Runner, as_key
from jaxdr.batch.sizing import Compute, chunks_at_once, replicates_per_chunk
from jaxdr.core.tracing import HostOrDevice, compiled
from jaxdr.data.errors import DataError, check_limit
from jaxdr.report import plots, render

Estimator = Callable[[Array, Any], Mapping[str, Any]]


class Simulation:
    """What `simulate` returns. Print it for its table."""

    def __init__(self, draws: dict[str, np.ndarray]) -> None:
        self._draws = draws  # by method, [replicates, 3]: estimate, standard error and truth

    def replicates(self) -> pd.DataFrame:
        """Every replicate's `estimate`, `se` and `truth`, by `method`, and whether it `failed`."""
        draws = np.concatenate(list(self._draws.values()))
        count = len(draws) // len(self._draws)
        return pd.DataFrame(
            {
                "method": pd.Index(list(self._draws)).repeat(count),
                "replicate": np.resize(np.arange(count), len(draws)),
                **dict(zip(("estimate", "se", "truth"), draws.T, strict=True)),
                "failed": _failed(draws),
            }
        )

    def table(self, level: float = 0.95) -> pd.DataFrame:
        """Each method's performance over the replicates that did not fail.

        The Monte Carlo standard errors (`_mcse`) are those of sample means, and by the delta
        method for `sd` and `rmse`, so they do not assume normal errors.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95; not {level!r}.")
        critical, rows = ndtri(0.5 + level / 2), []
        for method, draws in self._draws.items():
            failed = _failed(draws)
            estimate, se, truth = draws[~failed].T
            error, count = estimate - truth, len(estimate)
            unbiased = count / max(count - 1, 1)
            figures = {
                "bias": _mean(error),
                "sd": _root(*_mean((error - _mean(error)[0]) ** 2 * unbiased)),
                "rmse": _root(*_mean(error**2)),
                "mean_se": _mean(se),
                "coverage": _mean(abs(error) <= critical * se),
                "width": _mean(2 * critical * se),
            }
            rows.append(
                {"method": method}
                | {name: value for name, (value, _) in figures.items()}
                | {"failed": int(failed.sum())}
                | {f"{name}_mcse": mcse for name, (_, mcse) in figures.items()}
            )
        return pd.DataFrame(rows)

    def plot(self, ax: Axes | None = None) -> Axes:
        """The distribution of each method's errors, labelled with its coverage."""
        return plots.errors(self.replicates(), self.table().set_index("method")["coverage"], ax)

    def _account(self) -> render.Account:
        table, count = self.table(), len(next(iter(self._draws.values())))
        errors = table.filter(regex="^method$|_mcse$").rename(
            columns=lambda c: c.removesuffix("_mcse")
        )
        tables = {
            "Performance": table.filter(regex="(?<!_mcse)$"),
            "Monte Carlo standard errors": errors,
        }
        return render.Account(f"Simulation of {count:,} replicates", tables=tables)

    def __repr__(self) -> str:
        return render.text(self._account())

    def _repr_html_(self) -> str:
        return render.html(self._account())


def _failed(draws: np.ndarray) -> np.ndarray:
    return ~np.isfinite(draws).all(1)


def _mean(values: np.ndarray) -> tuple[float, float]:
    if len(values) < 2:
        return float(values[0]) if len(values) else np.nan, np.nan
    return values.mean(), values.std() / len(values) ** 0.5


def _root(mean: float, se: float) -> tuple[float, float]:
    return mean**0.5, se / (2 * mean**0.5) if mean else 0.0


def simulate(
    generate: Any,
    estimate: Estimator,
    *,
    truth: Any,
    replicates: int | None = None,
    seed: Any = 0,
    compute: Compute | None = None,
) -> Simulation:
    """The bias and coverage of estimators, all on the same simulated data sets.

    Args:
        generate: a JAX function from a key to one data set; or existing data sets, as a pytree
            of arrays with the data sets on their first axis.
        estimate: a JAX function of `(key, data)` that returns a dict of results by method. A
            result has a scalar `value` and `se`, or is that pair. A replicate fails if either is
            not finite, or if the result says that it has not `converged`.
        truth: a number, one for each data set, or a dict of those by method.
        replicates: how many; by default 1,000, or all the existing data sets.
        seed: an integer or a JAX key. Replicate `i` depends on it and `i` alone.
        compute: chunks, precision and progress. The functions are traced with 64-bit types on,
            unless its `dtype` is `"float32"`.
    """
    compute = compute or Compute()
    generator, stack = (
        (generate, None) if callable(generate) else (None, jax.tree.map(np.asarray, generate))
    )
    sizes = {len(leaf) if leaf.ndim else 0 for leaf in jax.tree.leaves(stack)}
    if generator is None and (len(sizes) != 1 or min(sizes) < (replicates or 1)):
        raise DataError(
            f"Existing data sets need the same first axis in every array, as long as the "
            f"replicates; found the lengths {sorted(sizes)}."
        )
    count = min(sizes, default=1000) if replicates is None else replicates
    if count < 1:
        raise ValueError(f"replicates must be at least 1, not {count}.")
    check_limit("replicates", count, "Run several studies with different seeds.")
    key = as_key(seed)

    def work(key: np.ndarray, lanes: np.ndarray) -> dict[str, Array]:
        lanes = np.where(lanes < 0, lanes[0], lanes)
        return _chunk(
            key, lanes, jax.tree.map(lambda leaf: leaf[lanes], stack), generator, estimate
        )

    with jax.enable_x64(compute.dtype == "float64"):
        first = jax.tree.map(lambda leaf: leaf[0], stack)
        trace = jax.make_jaxpr(_replicate, static_argnums=(3, 4), return_shape=True)
        program, methods = trace(key, np.int32(0), first, generator, estimate)
        truths = {name: _truth(truth, name, count, max(sizes, default=count)) for name in methods}
        cells = _largest_array(program)
        size = compute.chunk_size or replicates_per_chunk(cells)
        label = "Replicates" if compute.progress else None
        draws = Runner(key, count, size, chunks_at_once(size * cells), label).map(work)
    return Simulation({name: np.column_stack([draws[name], truths[name]]) for name in truths})


def _truth(truth: Any, method: str, count: int, available: int) -> np.ndarray:
    if isinstance(truth, Mapping):
        if method not in truth:
            raise ValueError(f"truth has no entry for the method {method!r}.")
        truth = truth[method]
    values = np.asarray(truth, float)
    if values.shape not in ((), (count,), (available,)) or not np.isfinite(values).all():
        raise ValueError(
            f"truth must be one finite number, or one for each of the {count:,} data sets."
        )
    return np.resize(values, count)


@compiled("generate", "estimate")
def _replicate(key: Array, number: Array, data: Any, generate: Any, estimate: Estimator) -> Any:
    data_key, estimate_key = jax.random.split(
        jax.random.fold_in(jax.random.wrap_key_data(key), number)
    )
    results = estimate(estimate_key, data if generate is None else generate(data_key))
    if not isinstance(results, Mapping) or not results:
        raise TypeError("estimate must return a dict of results, such as {'aipw': core.ate(...)}.")
    pairs = OrderedDict()  # a plain dict would come back sorted
    for name, result in results.items():
        value, se = (result.value, result.se) if hasattr(result, "se") else result
        if jnp.ndim(value) or jnp.ndim(se):
            raise ValueError(
                f"The result {name!r} is not a scalar. Return each part under its own name."
            )
        converged = jnp.all(getattr(result, "converged", True))
        pairs[name] = jnp.where(converged, jnp.array([value, se], float), jnp.nan)
    return pairs


@compiled("generate", "estimate")
def _chunk(
    key: HostOrDevice, numbers: HostOrDevice, data: Any, generate: Any, estimate: Estimator
) -> Any:
    def one(lane: tuple[Array, Any]) -> Any:
        return _replicate(key, *lane, generate, estimate)

    # Under `vmap` both sides of a branch run, so a lone replicate goes without it.
    return (
        jax.lax.map(one, (numbers, data)) if len(numbers) == 1 else jax.vmap(one)((numbers, data))
    )


def _largest_array(jaxpr: Any) -> int:
    """The size of the largest array that a traced function makes, which its memory follows."""
    own = (getattr(out.aval, "size", 1) for equation in jaxpr.eqns for out in equation.outvars)
    settings = jax.tree.leaves([equation.params for equation in jaxpr.eqns])
    return max([1, *own, *(_largest_array(inner) for inner in settings if hasattr(inner, "eqns"))])
