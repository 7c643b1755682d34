"""What a table asks of a chunk of stored predictions, compiled over all its repeats."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdr.core import targeting
from jaxdr.core.arms import Arms, of_own_arm, raise_to_floors
from jaxdr.core.estimate import Estimate, Moments
from jaxdr.core.nuisances import Nuisances, all_arms
from jaxdr.core.residuals import Variables
from jaxdr.core.score import Rows, score_moments, solve
from jaxdr.core.sums import products
from jaxdr.core.tracing import compiled, record, static

DRAW_CELLS = 2**18  # rows times posterior draws that are targeted at once
Fitted = dict[str, Array]


def _stacked(parts: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *parts)


@record
class ArmQuestion:
    """Means and contrasts of a treatment's arms.

    A result lists the means, the differences from arm 0 and, for a binary outcome, the logs of
    the risk ratios and odds ratios. Beyond two arms, the effect on the treated compares each
    arm with arm 0 among those who took that arm, so arm 0 has no single mean.
    """

    y: Array
    a: Array
    observed: Array | None
    floors: Array  # [arms]
    binary: bool = static()
    methods: tuple[str, ...] = static()
    target: str = static(default="ate")
    fluctuation: str = static(default="weighted")
    trim: Any = None

    @property
    def _in_pairs(self) -> bool:
        return self.target == "att" and len(self.floors) > 2

    def _each(self, function: Any, fitted: Fitted) -> Any:
        """Apply a function to the `Arms` of one repeat, or to each pair's."""
        g, response = raise_to_floors(
            all_arms(fitted["propensity"]), fitted.get("response"), self.floors, self.target
        )

        def on(a: Array, q: Array, g: Array, response: Array | None) -> Any:
            missing = None if response is None else (self.observed, response)
            return function(Arms.of(self.y, a, q, g, self.target, missing))

        def on_pair(arm: Array) -> Any:
            a = jnp.where(self.a == arm, 1, jnp.where(self.a == 0, 0, -1))
            pair = jnp.array([0, arm])
            return on(a, *jax.tree.map(lambda part: part[pair], (fitted["outcome"], g, response)))

        if self._in_pairs:
            return jax.vmap(on_pair)(jnp.arange(1, len(g)))
        return on(self.a, fitted["outcome"], g, response)

    def _contrasts(self, means: Array) -> Array:
        if self._in_pairs:
            control, treated = means.reshape(-1, 2).T
            parts = [treated]
        else:
            parts, control, treated = [means], means[0], means[1:]
        parts.append(treated - control)
        if self.binary:
            ratio = jnp.log(treated) - jnp.log(control)
            parts += [ratio, ratio + jnp.log1p(-control) - jnp.log1p(-treated)]
        return jnp.concatenate(parts)

    def _kept(self, fitted: Fitted, rows: Rows) -> Rows:
        if self.trim is None:
            return rows
        keep = (all_arms(fitted["propensity"]) >= self.trim).all(0)
        return replace(rows, weights=rows.weights * keep)

    def _estimate(self, method: str, fitted: Fitted, rows: Rows) -> tuple[Moments, Array]:
        def means(arms: Arms) -> Estimate:
            if method == "tmle":
                return targeting.target(arms, rows.weights, self.fluctuation)
            return getattr(arms, method)(rows.weights)

        estimate = self._each(means, fitted)
        return rows.moments(estimate).map(self._contrasts), jnp.all(estimate.converged)

    def _per_draw(self, fitted: Fitted, drawn: Fitted, rows: Rows) -> tuple[Moments, Array]:
        count = min(len(draws) for draws in drawn.values())
        batch = max(
            d
            for d in range(1, count + 1)
            if d == 1 or (count % d == 0 and d * len(self.y) <= DRAW_CELLS)
        )
        return jax.lax.map(
            lambda draw: self._estimate("tmle", {**fitted, **draw}, rows),
            {name: draws[:count] for name, draws in drawn.items()},
            batch_size=batch,
        )

    def _posterior(self, fitted: Fitted, drawn: Fitted, rows: Rows) -> tuple[Moments, Array]:
        """The mean over draws. The spread between them alone would omit the sampling error."""
        draws, converged = self._per_draw(fitted, drawn, rows)
        mean = draws.value.mean(0)
        spread = (draws.value - mean).T @ (draws.value - mean) / max(len(draws.value) - 1, 1)
        root = None if draws.root is None else draws.root.mean(0)
        return Moments(mean, draws.covariance.mean(0) + spread, root), converged.all()

    @compiled()
    def effects(self, nuisances: Nuisances, rows: Rows) -> tuple[Moments, dict[str, Array]]:
        """`[repeats, methods, m]` results; whether they converged, and what they rest on."""

        def one(fitted: Fitted, drawn: Fitted, resample: Array | None) -> Any:
            used = rows if resample is None else replace(rows, weights=rows.weights * resample)
            used = self._kept(fitted, used)
            moments, converged = _stacked(
                [
                    self._posterior(fitted, drawn, used)
                    if method == "posterior_tmle"
                    else self._estimate(method, fitted, used)
                    for method in self.methods
                ]
            )
            own = self.a == jnp.arange(len(self.floors))[:, None]
            own = own if self.observed is None else own & self.observed
            counted = (used.weights > 0).astype(self.y.dtype)
            seen, events = products(own.astype(self.y.dtype), [counted, counted * self.y])
            return moments, {
                "converged": converged,
                "seen": seen,
                "events": events,
                "rows": counted.sum(),
            }

        return jax.vmap(one)(nuisances.columns(), nuisances.drawn_columns(), nuisances.resample)

    @compiled()
    def posterior_draws(self, nuisances: Nuisances, rows: Rows) -> Array:
        """`[repeats, draws, m]` results of TMLE on each posterior draw."""
        return jax.vmap(lambda fitted, drawn: self._per_draw(fitted, drawn, rows)[0].value)(
            nuisances.columns(), nuisances.drawn_columns()
        )

    @compiled()
    def scores(self, nuisances: Nuisances, rows: Rows) -> tuple[Array, Array]:
        """The AIPW score of each difference from arm 0, as `[repeats, 1, arms - 1, n]`."""
        return jax.vmap(lambda fitted: self._each(_difference_score, fitted))(nuisances.columns())

    @compiled()
    def confounding(self, nuisances: Nuisances, rows: Rows) -> Moments:
        """`[repeats, arms - 1, 4]`: the effect, the residual variance, and two estimates of the
        second moment of the effect's Riesz representer, the first doubly robust.
        """

        def elements(arms: Arms) -> tuple[Array, Array]:
            a, b = (part[0] for part in _difference_score(arms))
            share = (rows.weights * arms.member).sum() / rows.weights.sum()
            error = of_own_arm(arms.own, arms.y - arms.q) ** 2
            own = jnp.where(arms.own, arms.inverse / share, 0)
            square = (own[1:] - own[0]) ** 2
            robust = 2 * arms.member * (arms.inverse[1:] + arms.inverse[0]) / share**2 - square
            one = jnp.ones_like(a)
            return jnp.stack([a, one, one, one], 1), jnp.stack([b, one * error, robust, square], 1)

        def one(fitted: Fitted) -> Moments:
            a, b = (part.reshape(-1, 4, len(self.y)) for part in self._each(elements, fitted))
            return jax.vmap(lambda a, b: rows.moments(solve(a, b, rows.weights)).alone())(a, b)

        return jax.vmap(one)(nuisances.columns())


def _difference_score(arms: Arms) -> tuple[Array, Array]:
    a, b = arms.score()
    difference = (b[1:] - b[0])[None]
    return jnp.broadcast_to(a, difference.shape), difference


@record
class SlopeQuestion:
    """Slopes of a partially linear or instrumental-variable model."""

    variables: Variables
    methods: tuple[str, ...] = static()

    @compiled()
    def effects(self, nuisances: Nuisances, rows: Rows) -> tuple[Moments, dict[str, Any]]:
        """`[repeats, methods, treatments]` results; with instruments, also their score moments."""

        def one(method: str, fitted: Fitted) -> tuple[Moments, dict[str, Any]]:
            a, b = self.variables.score(method, fitted, rows.weights)
            if self.variables.z is None:
                return rows.moments(solve(a, b, rows.weights)), {}
            score = score_moments(a[0], b[0], rows)
            robust = self.variables.for_robust_test(score.alone(), method, fitted, rows.weights)
            return score.map(lambda mean: mean[:1] / mean[1:]), {"score": robust}

        return jax.vmap(lambda fitted: _stacked([one(m, fitted) for m in self.methods]))(
            nuisances.columns()
        )

    @compiled()
    def scores(self, nuisances: Nuisances, rows: Rows) -> tuple[Array, Array]:
        """The linear scores, as `[repeats, methods, treatments, n]`."""
        return jax.vmap(
            lambda fitted: _stacked(
                [self.variables.score(m, fitted, rows.weights) for m in self.methods]
            )
        )(nuisances.columns())

    @compiled()
    def confounding(self, nuisances: Nuisances, rows: Rows) -> Moments:
        """`[repeats, treatments, 4]`, as for `ArmQuestion`; here both second moments are one."""

        def one(ry: Array, ra: Array) -> Moments:
            slope = solve(ra * ra, ra * ry, rows.weights).value
            ones = jnp.ones_like(ra)
            a = jnp.stack([ra * ra, ones, ra * ra, ra * ra])
            b = jnp.stack([ra * ry, (ry - slope * ra) ** 2, ones, ones])
            return rows.moments(solve(a, b, rows.weights)).alone()

        fitted = nuisances.columns()
        residuals = self.variables.y - fitted["outcome"], self.variables.a - fitted["treatment"]
        return jax.vmap(jax.vmap(one))(*residuals)
