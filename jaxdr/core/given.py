"""AIPW and TMLE on predictions that the caller already has."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdr.core import targeting
from jaxdr.core.arms import Arms
from jaxdr.core.estimate import Estimate
from jaxdr.core.repeated import row_weights
from jaxdr.core.tracing import compiled


def _given(
    y: Any, a: Any, q: Any, g: Any, options: dict[str, Any], target: str
) -> tuple[Arms, Array]:
    """The arguments of `aipw` and `tmle`, checked and with arms first."""
    if jnp.ndim(q) != 2 or jnp.shape(g) != q.shape or not y.shape == a.shape == q.shape[:1]:
        raise ValueError(
            "y and a must be [n], and q and g [n, arms]; got "
            f"{y.shape}, {a.shape}, {jnp.shape(q)} and {jnp.shape(g)}."
        )
    if target == "att" and q.shape[1] > 2:
        raise ValueError("target='att' needs two arms here: pass the two that you compare.")
    observed, response = options["observed"], options["response"]
    if (observed is None) != (response is None):
        raise ValueError("Missing outcomes need both observed [n] and response [n, arms].")
    dtype = jnp.result_type(y, q, g, float)
    missing = None if observed is None else (observed.astype(bool), response.T.astype(dtype))
    y = jnp.where(jnp.isin(a, jnp.arange(q.shape[1])), y, jnp.nan).astype(dtype)
    arms = Arms.of(y, a, q.T.astype(dtype), g.T.astype(dtype), target, missing)
    member = jnp.where(jnp.isnan(arms.y), jnp.nan, arms.member)
    return replace(arms, member=member), row_weights(options["weights"], y)


@compiled("target")
def aipw(
    y: ArrayLike,
    a: ArrayLike,
    q: ArrayLike,
    g: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    target: str = "ate",
    observed: ArrayLike | None = None,
    response: ArrayLike | None = None,
) -> Estimate:
    """Each arm's mean outcome, by augmented inverse probability weighting.

    Args:
        y: `[n]` outcomes.
        a: `[n]` arms, numbered from 0; any other value gives NaN.
        q: `[n, arms]` predicted outcomes.
        g: `[n, arms]` probabilities of each arm, used as given.
        weights: `[n]` row weights.
        target: the population: `"ate"`, `"att"` (arm 1), `"atc"` (arm 0) or `"ato"` (overlap).
        observed: `[n]`, false where the outcome is missing.
        response: `[n, arms]` probabilities of being observed.
    """
    options = {"weights": weights, "observed": observed, "response": response}
    arms, weights = _given(y, a, q, g, options, target)
    return arms.aipw(weights)


@compiled("target", "fluctuation")
def tmle(
    y: ArrayLike,
    a: ArrayLike,
    q: ArrayLike,
    g: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    target: str = "ate",
    observed: ArrayLike | None = None,
    response: ArrayLike | None = None,
    fluctuation: str = "weighted",
) -> Estimate:
    """Each arm's mean outcome, by targeted maximum likelihood.

    The arguments are those of `aipw`. The inverse propensity enters the fluctuation as a weight,
    or with `fluctuation="covariate"` as the clever covariate. See `converged` on the result.
    """
    options = {"weights": weights, "observed": observed, "response": response}
    return targeting.target(*_given(y, a, q, g, options, target), fluctuation)
