"""Whole estimators for JAX code: arrays in, pytrees out, under `jit`, `vmap` and `grad`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdr.batch.sizing import repeats_per_chunk
from jaxdr.core import targeting
from jaxdr.core.arms import Arms, automatic_floors, raise_to_floors
from jaxdr.core.crossfit import Regression
from jaxdr.core.estimate import Estimate, Pooled, pool
from jaxdr.core.folds import draw_split, line_up
from jaxdr.core.learner import Learner
from jaxdr.core.nuisances import Models, all_arms, cross_fit
from jaxdr.core.residuals import NEEDS, Variables, adjusted_for_others, with_columns
from jaxdr.core.score import Rows, score_moments, solve
from jaxdr.core.tracing import compiled, record, static


@record
class Call:
    """The arguments that the cross-fitted estimators share."""

    key: Array
    x: Array
    a: Array
    y: Array
    weights: Array | None
    outcome_learner: Learner
    treatment_learner: Learner
    folds: int = static()
    repeats: int = static()
    classes: int = static()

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
    ) -> Pooled:
        """Cross-fit, apply `estimate` (giving also rows clipped and score moments), and pool."""
        units = line_up(strata[0].astype(jnp.int32), strata[1])

        def chunk(repeats: Array) -> Any:
            split = draw_split(self.key, units, repeats, self.folds)
            nuisances, status = cross_fit(models, split)
            result, clipped, score = jax.vmap(estimate)(nuisances.columns())
            fits = [done.reshape(len(repeats), -1) for part in status.values() for done, _ in part]
            converged = jnp.hstack(fits).all(1) & result.converged
            return result.value, result.se, converged, clipped, score

        fits = min(r.batch_size for part in models.values() for r in part)
        size = repeats_per_chunk(fits, self.folds, len(self.y))
        if self.on_host or self.repeats <= size:
            results = chunk(jnp.arange(self.repeats))
        else:
            padded = np.minimum(np.arange(-(-self.repeats // size) * size), self.repeats - 1)
            results = jax.tree.map(
                lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[: self.repeats],
                jax.lax.map(chunk, padded.reshape(-1, size)),
            )
        values, ses, converged, clipped, score = results
        return Pooled(*pool(values, ses), values, ses, converged.all(), clipped.mean(), score)


def _call(call: Call, estimator: Callable[..., Pooled], traced: Any, fixed: Any) -> Pooled:
    dtype = jnp.result_type(call.x, call.y, float)
    weights = _row_weights(call.weights, call.y.astype(dtype))
    x, a, y = (jnp.asarray(values, dtype) for values in (call.x, call.a, call.y))
    # XLA would spend seconds evaluating, at compile time, whatever it sees to be constant.
    x, a, y, weights = jax.lax.optimization_barrier((x, a, y, weights))
    return estimator(replace(call, x=x, a=a, y=y, weights=weights), traced, *fixed)


_compiled_call = compiled("estimator", "fixed")(_call)


def _row_weights(weights: Array | None, like: Array) -> Array:
    """Weights whose positive entries average one."""
    if weights is None:
        return jnp.ones_like(like)
    weights = jnp.asarray(weights, like.dtype)
    return weights * ((weights > 0).sum(dtype=like.dtype) / weights.sum())


def _floors(clip: Any, arm: Array, arms: int, weights: Array) -> Array:
    if clip is None:
        return automatic_floors(arm == jnp.arange(arms)[:, None], weights)
    return jnp.full(arms, clip, weights.dtype)


def _unless_miscoded(result: Pooled, *coded: tuple[Array, int]) -> Pooled:
    """NaN if any of the `(values, levels)` is not among `0 .. levels - 1`: the core cannot raise."""
    wrong = sum(((v != jnp.round(v)) | (v < 0) | (v >= k)).sum() for v, k in coded if k) > 0
    value, se = (jnp.where(wrong, jnp.nan, part) for part in (result.value, result.se))
    return replace(result, value=value, se=se, converged=result.converged & ~wrong)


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
    return replace(arms, member=member), _row_weights(options["weights"], y)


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
        a: `[n]` arms, boolean or numbered from 0; any other value gives NaN.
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
    learners = (learner, treatment_learner or learner)
    call = Call(key, *map(_array, (x, a, y, weights)), *learners, folds, repeats, 2 * binary)
    return call.run(_ate, _bound(clip), method, per_arm, arms, target)


def _array(values: Any) -> Any:
    return values if values is None or isinstance(values, Array) else np.asarray(values)


def _bound(clip: Any) -> Any:
    if isinstance(clip, str) and clip != "auto":
        raise ValueError(f"clip must be 'auto' or a number, not {clip!r}.")
    return None if isinstance(clip, str) else clip


def _per_arm(call: Call, learner: Learner, y: Array, classes: int, arm: Array, arms: int) -> Any:
    return tuple(
        Regression.of(learner, call.x, y, call.weights * (arm == k), classes) for k in range(arms)
    )


def _ate(call: Call, clip: Any, method: str, per_arm: bool, arms: int, target: str) -> Pooled:
    x, a, y, weights, learner = call.x, call.a, call.y, call.weights, call.outcome_learner
    assert weights is not None
    models = {"propensity": (Regression.of(call.treatment_learner, x, a, weights, arms),)}
    if per_arm:
        models["outcome"] = _per_arm(call, learner, y, call.classes, a, arms)
    else:
        arm = a.astype(jnp.int32)
        models["outcome"] = (Regression.with_arm(learner, x, y, weights, call.classes, arm, arms),)
    floors = _floors(clip, a, arms, weights)

    def estimate(fitted: dict[str, Array]) -> tuple[Estimate, Array, None]:
        raw = all_arms(fitted["propensity"])
        g, _ = raise_to_floors(raw, None, floors, target)
        rows = Arms.of(y, a, fitted["outcome"], g, target)
        means = rows.aipw(weights) if method == "aipw" else targeting.target(rows, weights)
        effect = means.map(lambda mean: mean[1] - mean[0] if arms == 2 else mean[1:] - mean[0])
        return effect, (g > raw).any(0).sum(dtype=y.dtype), None

    return _unless_miscoded(call.pooled(models, (a, arms), estimate), (a, arms), (y, call.classes))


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
    learners = (learner, treatment_learner or learner)
    call = Call(key, *map(_array, (x, a, y, weights)), *learners, folds, repeats, 0)
    return call.run(_partially_linear, None, 2 * binary_treatment)


def _partially_linear(call: Call, _: None, classes: int) -> Pooled:
    x, y, weights = call.x, call.y, call.weights
    assert weights is not None
    a = call.a.reshape(len(y), -1).T
    treatments = [(column, classes) for column in a]
    models = {
        "outcome": adjusted_for_others(call.outcome_learner, x, a, [(y, 0)] * len(a), weights),
        "treatment": adjusted_for_others(call.treatment_learner, x, a, treatments, weights),
    }

    def estimate(fitted: dict[str, Array]) -> tuple[Estimate, Array, None]:
        score = Variables(y, a).score("plr", fitted, weights)
        shaped = (part.reshape(call.a.T.shape) for part in score)
        return solve(*shaped, weights), jnp.zeros((), y.dtype), None

    strata = (a[0], 2) if classes else (jnp.zeros_like(y), 1)
    return _unless_miscoded(call.pooled(models, strata, estimate), (a, classes))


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
    learners = (learner, treatment_learner or learner)
    call = Call(key, *map(_array, (x, a, y, weights)), *learners, folds, repeats, 0)
    return call.run(_instrumental, (_array(z), _bound(clip)), method)


def _instrumental(call: Call, traced: tuple[Array, Any], method: str) -> Pooled:
    x, a, y, weights, learner = call.x, call.a, call.y, call.weights, call.treatment_learner
    assert weights is not None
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
        score = [part[0] for part in variables.score(method, fitted, weights)]
        low = all_arms(fitted["instrument"]) < floors[:, None] if classes else jnp.zeros(1)
        moments = score_moments(*score, Rows(weights))
        return solve(*score, weights), low.sum(dtype=y.dtype), moments

    models = {name: builders[name]() for name in NEEDS[method]}
    strata = (z[0], 2) if classes else (jnp.zeros_like(y), 1)
    return _unless_miscoded(call.pooled(models, strata, estimate), (a, classes), (z, classes))
