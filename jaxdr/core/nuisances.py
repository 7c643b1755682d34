"""All the nuisance functions of an analysis, cross-fitted on the same folds."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdr.core.crossfit import Regression
from jaxdr.core.folds import Split
from jaxdr.core.learner import Answers
from jaxdr.core.tracing import HostOrDevice, compiled, record

Models = dict[str, tuple[Regression, ...]]


@record
class Nuisances:
    """Out-of-fold predictions for a chunk of repeats, by name, as the learners left them."""

    answers: dict[str, tuple[HostOrDevice, ...]]
    draws: dict[str, tuple[Array, ...]]
    folds: HostOrDevice  # [repeats, n]
    resample: Array | None = None  # [repeats, n] multipliers of the weights, in a bootstrap

    def columns(self) -> dict[str, Any]:
        """`[repeats, k, n]` arrays, with a column per arm, class or target; NumPy or JAX."""
        columns = {name: _columns(parts) for name, parts in self.answers.items()}
        return {**columns, "fold": self.folds[:, None]}

    def drawn_columns(self) -> dict[str, Array]:
        """`[repeats, draws, k, n]` arrays, for the nuisances that have a posterior."""
        return {name: jax.vmap(_columns, -1, 1)(parts) for name, parts in self.draws.items()}


def _columns(parts: tuple[Any, ...]) -> Any:
    if parts[0].ndim == 5:
        return parts[0][0, 0].swapaxes(1, 2)
    return (
        parts[0].__array_namespace__().concat([part[:, 0].swapaxes(0, 1) for part in parts], axis=1)
    )


def all_arms(propensity: Any) -> Any:
    """`[arms, n]` probabilities, where two arms are stored as the second one's alone."""
    if len(propensity) > 1:
        return propensity
    xp = propensity.__array_namespace__()
    return xp.where(xp.arange(2)[:, None] == 0, 1 - propensity, propensity)


def cross_fit(
    models: Models, split: Split, each: Callable[..., Iterable[Any]] = map
) -> tuple[Nuisances, dict[str, Any]]:
    """Predictions, and for each name a list of `(converged, members)` with repeats first.

    `each` maps a function over the names, perhaps in parallel.
    """
    names = sorted(models)

    def fit(name: str, every_fit: bool = False, **changes: Any) -> list[Answers]:
        salted = (replace(one, salt=names.index(name), **changes) for one in models[name])
        return [regression.cross_fit(split, every_fit) for regression in salted]

    def fit_with_dependants(name: str) -> dict[str, list[Answers]]:
        if name != "first_stage":
            return {name: fit(name)}
        # The learned instrument's mean regresses each fit of the first stage on the covariates.
        first = fit(name, every_fit=True)
        targets = _per_fit(first[0].predictions[1])
        return {name: first, "first_stage_mean": fit("first_stage_mean", y=targets)}

    parts = each(fit_with_dependants, [name for name in names if name != "first_stage_mean"])
    predictions, draws, status = {}, {}, {}
    for name, answers in (item for part in parts for item in part.items()):
        predictions[name] = tuple(answer.predictions[0] for answer in answers)
        if drawn := [answer.draws[0] for answer in answers if answer.draws]:
            shape = drawn[0].shape  # a constant arm has no posterior, and repeats its prediction
            draws[name] = tuple(
                answer.draws[0] if answer.draws else jnp.broadcast_to(point[..., None], shape)
                for answer, point in zip(answers, predictions[name], strict=True)
            )
        status[name] = [(answer.converged, answer.members) for answer in answers]
    return Nuisances(predictions, draws, split.folds, split.resample), status


@compiled()
def _per_fit(predictions: Array) -> Array:
    return predictions[0].swapaxes(0, 1).reshape(-1, predictions.shape[-1])
