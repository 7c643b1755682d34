"""Whole estimators for JAX code: arrays in, pytrees out, under `jit`, `vmap` and `grad`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdr.core import targeting
from jaxdr.core.arms import Arms, automatic_floors, raise_to_floors
from jaxdr.core.crossfit import Regression
from jaxdr.core.estimate import Estimate, Pooled
from jaxdr.core.learner import Learner
from jaxdr.core.nuisances import Models, all_arms
from jaxdr.core.repeated import Call, as_array
from jaxdr.core.residuals import NEEDS, Variables, adjusted_for_others, with_columns
from jaxdr.core.score import Rows, score_moments, solve


def ate(
    key: Array,
    x: ArrayLike,
    a: ArrayLike,
    y: ArrayLike,
    *,
    learner: Learner,
    treatment_learner: Learner | None = None,
    folds: int = 5,
    repeats: int = 1,
    method: str = "aipw",
    binary: bool = False,
    per_arm: bool = True,
    arms: int = 2,
    target: str = "ate",
    clip: ArrayLike | str = "auto",
    weights: ArrayLike | None = None,
) -> Pooled:
    """The average treatment effect, by repeated cross-fitting.

    Args:
        key: fixes the folds and the learners' random choices.
        x: `[n, p]` covariates.
        a: `[n]` arms, boolean or numbered from 0. Any other value gives NaN, as does an
            arm with under two rows.
        y: `[n]` outcomes.
        learner: the nuisance model.
        treatment_learner: another model for the propensity.
        folds: folds per split; 1 means no cross-fitting.
        repeats: the number of splits.
        method: `"aipw"` or `"tmle"`.
        binary: whether `y` is 0 or 1, to be modelled as classes.
        per_arm: one outcome model per arm, or one with the arm as a feature.
        arms: beyond two, the result has one contrast with arm 0 for each other arm.
        target: the population, as in `aipw`.
        clip: the floor of every arm's probability.
        weights: `[n]` row weights.
    """
    if method not in ("aipw", "tmle"):
        raise ValueError(f"method must be 'aipw' or 'tmle', not {method!r}.")
    if target == "att" and arms > 2:
        raise ValueError("target='att' needs two arms here: pass the two that you compare.")
    call = Call.of(key, (x, a, y, weights), (learner, treatment_learner), folds, repeats)
    return call.run(_ate, _bound(clip), method, 2 * binary, per_arm, arms, target)


def _floors(clip: Any, arm: Array, arms: int, weights: Array) -> Array:
    if clip is None:
        return automatic_floors(arm == jnp.arange(arms)[:, None], weights)
    return jnp.full(arms, clip, weights.dtype)


def _bound(clip: Any) -> Any:
    if isinstance(clip, str) and clip != "auto":
        raise ValueError(f"clip must be 'auto' or a number, not {clip!r}.")
    return None if isinstance(clip, str) else clip


def _per_arm(call: Call, learner: Learner, y: Array, classes: int, arm: Array, arms: int) -> Any:
    return tuple(
        Regression.of(learner, call.x, y, call.weights * (arm == k), classes) for k in range(arms)
    )


def _ate(
    call: Call, clip: Any, method: str, classes: int, per_arm: bool, arms: int, target: str
) -> Pooled:
    x, a, y, weights, learner = call.x, call.a, call.y, call.weights, call.outcome_learner
    models: Models = {"propensity": (Regression.of(call.treatment_learner, x, a, weights, arms),)}
    if per_arm:
        models["outcome"] = _per_arm(call, learner, y, classes, a, arms)
    else:
        arm = a.astype(jnp.int32)
        models["outcome"] = (Regression.with_arm(learner, x, y, weights, classes, arm, arms),)
    floors = _floors(clip, a, arms, weights)

    def estimate(fitted: dict[str, Array]) -> tuple[Estimate, Array, None]:
        raw = all_arms(fitted["propensity"])
        g, _ = raise_to_floors(raw, None, floors, target)
        rows = Arms.of(y, a, fitted["outcome"], g, target)
        means = rows.aipw(weights) if method == "aipw" else targeting.target(rows, weights)
        effect = means.map(lambda mean: mean[1] - mean[0] if arms == 2 else mean[1:] - mean[0])
        return effect, (g > raw).any(0).sum(dtype=y.dtype), None

    return call.pooled(models, (a, arms), estimate, (y, classes))


def partially_linear(
    key: Array,
    x: ArrayLike,
    a: ArrayLike,
    y: ArrayLike,
    *,
    learner: Learner,
    treatment_learner: Learner | None = None,
    folds: int = 5,
    repeats: int = 1,
    binary_treatment: bool = False,
    weights: ArrayLike | None = None,
) -> Pooled:
    """The slope `theta` in `y = theta * a + f(x) + noise`, by repeated cross-fitting.

    `a` is `[n]`, or `[n, treatments]` for several slopes, each adjusted for the other treatments.
    `binary_treatment` models it as classes. The other arguments are those of `ate`.
    """
    call = Call.of(key, (x, a, y, weights), (learner, treatment_learner), folds, repeats)
    return call.run(_partially_linear, None, 2 * binary_treatment)


def _partially_linear(call: Call, _: None, classes: int) -> Pooled:
    x, y, weights = call.x, call.y, call.weights
    a = call.a.reshape(len(y), -1).T
    treatments = [(column, classes) for column in a]
    models = {
        "outcome": adjusted_for_others(call.outcome_learner, x, a, [(y, 0)] * len(a), weights),
        "treatment": adjusted_for_others(call.treatment_learner, x, a, treatments, weights),
    }

    def estimate(fitted: dict[str, Array]) -> tuple[Estimate, Array, None]:
        score = Variables(y, a).score("plr", fitted, weights)
        slope, offset = (part.reshape(call.a.T.shape) for part in score)
        return solve(slope, offset, weights), jnp.zeros((), y.dtype), None

    strata = (a[0], 2) if classes else (jnp.zeros_like(y), 1)
    return call.pooled(models, strata, estimate, (a, classes))


def instrumental(
    key: Array,
    x: ArrayLike,
    a: ArrayLike,
    y: ArrayLike,
    z: ArrayLike,
    *,
    learner: Learner,
    treatment_learner: Learner | None = None,
    folds: int = 5,
    repeats: int = 1,
    method: str = "ml_iv",
    clip: ArrayLike | str = "auto",
    weights: ArrayLike | None = None,
) -> Pooled:
    """The effect of `a` on `y` identified by the instruments `z`, `[n]` or `[n, instruments]`.

    `method` is `"ml_iv"`, `"linear_iv"`, or `"late"` for one binary instrument and a binary
    treatment. `treatment_learner` models both of them. The other arguments are those of `ate`.
    `score_statistic(result.score, theta)` tests `theta` however weak the instruments are.
    """
    if method not in NEEDS:
        raise ValueError(f"method must be one of {tuple(NEEDS)}, not {method!r}.")
    if np.ndim(a) != 1 or (method == "late" and np.shape(z)[1:] not in ((), (1,))):
        raise ValueError("There must be one treatment, and for method='late' one instrument.")
    call = Call.of(key, (x, a, y, weights), (learner, treatment_learner), folds, repeats)
    return call.run(_instrumental, (as_array(z), _bound(clip)), method)


def _instrumental(call: Call, traced: tuple[Array, Any], method: str) -> Pooled:
    x, a, y, weights, learner = call.x, call.a, call.y, call.weights, call.treatment_learner
    z = jnp.asarray(traced[0], y.dtype).reshape(len(y), -1).T
    classes = 2 * (method == "late")
    builders = {
        "outcome": lambda: (Regression.of(call.outcome_learner, x, y, weights, 0),),
        "treatment": lambda: (Regression.of(learner, x, a, weights, 0),),
        "instrument": lambda: tuple(Regression.of(learner, x, one, weights, classes) for one in z),
        "first_stage": lambda: (Regression.of(learner, with_columns(x, z), a, weights, 0),),
        "first_stage_mean": lambda: (Regression.of(learner, x, a, weights, 0),),
        "outcome_given": lambda: _per_arm(call, call.outcome_learner, y, 0, z[0], 2),
        "treatment_given": lambda: _per_arm(call, learner, a, 2, z[0], 2),
    }
    floors = _floors(traced[1], z[0], 2, weights)
    variables = Variables(y, a[None], z, floors, call.folds)

    def estimate(fitted: dict[str, Array]) -> tuple[Estimate, Array, Any]:
        slope, offset = (part[0] for part in variables.score(method, fitted, weights))
        low = all_arms(fitted["instrument"]) < floors[:, None] if classes else jnp.zeros(1)
        moments = score_moments(slope, offset, Rows(weights))
        moments = variables.for_robust_test(moments, method, fitted, weights)
        return solve(slope, offset, weights), low.sum(dtype=y.dtype), moments

    models = {name: builders[name]() for name in NEEDS[method]}
    strata = (z[0], 2) if classes else (jnp.zeros_like(y), 1)
    return call.pooled(models, strata, estimate, (a, classes))
