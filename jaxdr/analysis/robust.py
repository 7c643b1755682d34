"""Confidence sets that hold however weak the instrument: every effect that its test accepts."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from jaxdr.core.estimate import Moments, median
from jaxdr.core.score import score_statistic

Pieces = list[tuple[float, float]]
GRID_POINTS = 1024  # shared among the sets, with at least `LEAST_GRID` for each
LEAST_GRID = 8
TOLERANCE = 1e-10


def first_stage_f(score: Moments) -> np.ndarray:
    """The squared statistic of no first stage, robust to unequal variances and clusters."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return score_statistic(score, -1, 0) ** 2


def robust_sets(score: Moments, critical: np.ndarray) -> list[Pieces]:
    """Invert the pooled test, for `[repeats, sets, 2]` score moments.

    The test only depends on the direction of `(1, -theta)`, so the whole line, infinity
    included, is half a circle. Turned so that the estimate lies at angle 0 and the score has
    equal variance in every direction, the statistic is close to a multiple of the sine of the
    angle (exactly so for one repeat). A grid that includes its peak brackets the crossings.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        mean, covariance = np.asarray(score.value), np.asarray(score.covariance)
        axes = _axes(mean, covariance)
        turned = np.einsum("sij,rsj->rsi", axes, mean)
        spread = np.einsum("sij,rsjk,slk->rsil", axes, covariance, axes, optimize=True)

        def excess(sets: np.ndarray, angle: np.ndarray) -> np.ndarray:
            """How far the statistic is past the critical value."""
            chosen = Moments(turned[:, sets], spread[:, sets])
            return abs(score_statistic(chosen, -np.sin(angle), np.cos(angle))) - critical[sets]

        count = mean.shape[1]
        angles = np.linspace(0, np.pi, max(LEAST_GRID, GRID_POINTS // count // 2 * 2) + 1)
        on_grid = excess(np.arange(count)[:, None], angles[:-1])
        on_grid = np.hstack([on_grid, on_grid[:, :1]])
        inside = on_grid <= 0
        sets, cells = np.nonzero(inside[:, 1:] != inside[:, :-1])
        ends = cells + np.array([[0], [1]])
        angle = _crossings(
            lambda some, at: excess(sets[some], at), angles[ends], on_grid[sets, ends]
        )
        direction = np.cos(angle)[:, None] * axes[sets, 0] + np.sin(angle)[:, None] * axes[sets, 1]
        effects, leaves = -direction[:, 1] / direction[:, 0], inside[sets, cells]

    found = []
    for number, span in enumerate(pairwise(np.searchsorted(sets, np.arange(count + 1)))):
        crossings = sorted(zip(effects[slice(*span)].tolist(), leaves[slice(*span)], strict=True))
        bounds = [effect for effect, _ in crossings]
        if crossings[0][1] if crossings else inside[number, 0]:
            bounds = [-np.inf, *bounds, np.inf]
        elif np.isnan(on_grid[number]).all():  # no data: nothing is ruled out
            bounds = [-np.inf, np.inf]
        found.append(list(zip(bounds[::2], bounds[1::2], strict=True)))
    return found


def _axes(mean: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """`[sets, 2, 2]`: the estimate's direction, then one toward larger effects, both whitened."""
    estimate = median(mean[..., 0] / mean[..., 1])
    # The added term keeps a first stage without noise (perfect compliance) from dividing by zero.
    centred = mean - mean.mean(0)
    metric = (covariance + centred[..., None] * centred[..., None, :]).mean(0)
    metric[:, 1, 1] += 1e-8 * mean[..., 1].mean(0) ** 2

    def inner(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.einsum("si,sij,sj->s", left, metric, right)[:, None]

    first = np.stack([np.ones_like(estimate), -estimate], 1)
    first /= np.sqrt(inner(first, first))
    larger = np.broadcast_to([0.0, -1.0], first.shape)
    second = larger - inner(larger, first) * first
    return np.stack([first, second / np.sqrt(inner(second, second))], 1)


def _crossings(
    function: Callable[..., np.ndarray], ends: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Roots within `[2, k]` brackets, by false position with the Anderson-Bjorck correction."""
    (kept, latest), (at_kept, at_latest) = ends, values
    active = np.arange(len(kept))
    for _ in range(100):
        if not len(active):
            break
        old, at_old, far, at_far = latest[active], at_latest[active], kept[active], at_kept[active]
        new = old - at_old * (old - far) / (at_old - at_far)
        value = function(active, new)
        crossed = (value > 0) != (at_old > 0)
        shrink = 1 - value / at_old
        kept[active] = np.where(crossed, old, far)
        at_kept[active] = np.where(crossed, at_old, at_far * np.where(shrink > 0, shrink, 0.5))
        latest[active], at_latest[active] = new, value
        active = active[(abs(value) > TOLERANCE) & (new != old)]
    return latest
