"""Effects that vary with the covariates: linear projections and kernel-smoothed curves."""

from typing import Any

import jax
import numpy as np

from jaxdr.analysis.results import Joined, Results
from jaxdr.analysis.store import Inputs, Store
from jaxdr.analysis.study import Study
from jaxdr.core.estimate import Moments
from jaxdr.core.nuisances import Nuisances
from jaxdr.core.score import Rows, each_score, project
from jaxdr.core.smoothing import KERNELS, Windows, undersmoothed_bandwidth
from jaxdr.core.tracing import HostOrDevice, compiled
from jaxdr.data.errors import DataError, check_limit, listing
from jaxdr.data.frame import as_names

DEFAULT_POINTS = 50


def _results(
    labels: dict[str, list[Any]],
    name: str,
    inner: list[Any],
    moments: Moments,
    joint: bool,
    freedom: float,
) -> Results:
    """From `[repeats, methods, terms, inner]` moments. Terms are joined as if independent,
    which makes bands over several terms conservative.
    """
    terms = range(len(labels["term"]))
    parts = [Moments(moments.value[:, :, k], moments.covariance[:, :, k]) for k in terms]
    return _spread(labels, name, inner, Joined.of(parts, joint), freedom)


def _spread(
    labels: dict[str, list[Any]], name: str, inner: list[Any], joined: Joined, freedom: float
) -> Results:
    """Results with a row for each method, term and inner label."""
    repeated = {
        k: v if k == "method" else [one for one in v for _ in inner] for k, v in labels.items()
    }
    return Results.of({**repeated, name: inner * len(labels["term"])}, joined, freedom)


@compiled()
def _project(question: Any, fitted: Nuisances, basis: HostOrDevice, rows: Rows) -> Moments:
    a, b = question.scores(fitted, rows)
    return each_score(lambda a, b: rows.moments(project(a, b, basis, rows.weights)).alone(), a, b)


def projection(
    study: Study, store: Store, labels: dict[str, list[Any]], columns: Any, freedom: float
) -> Results:
    """The coefficients of the effect on an intercept and the columns."""
    names, rows = ["intercept"], []
    for name in as_names(columns):
        column = study.covariates.require(name, "A projection")
        if column.labels is None:
            names.append(str(name))
            rows.append(column.values)
        else:
            names += [f"{name}={label}" for label in column.labels[1:]]
            rows += [column.values == code for code in range(1, len(column.labels))]
    check_limit("groups", len(names), "Project on fewer columns.")
    # Solve on standardised columns, which an offset cannot make collinear, and then undo that.
    raw = np.array([np.ones(len(study.weights)), *rows])
    centre, spread = raw.mean(1), raw.std(1)
    centre[0], spread = 0, np.where(spread > 0, spread, 1)
    basis = (raw - centre[:, None]) / spread[:, None]
    if np.linalg.matrix_rank((basis * study.weights) @ basis.T) < len(basis):
        raise DataError(
            f"Of {listing(names[1:])}, one is constant or follows from the others. Leave it out."
        )
    undo = np.diag(1 / spread)
    undo[0] -= centre / spread
    basis = basis.astype(study.compute.dtype)
    solved = store.ask(lambda inputs, fitted: _project(inputs.question, fitted, basis, inputs.rows))
    moments = Moments(solved.value @ undo.T, undo @ solved.covariance @ undo.T)
    return _results(labels, "coefficient", names, moments, True, freedom)


class Smoother:
    """Kernel windows on one covariate."""

    def __init__(
        self, study: Study, store: Store, name: Any, at: Any, kernel: str, bandwidth: float | None
    ) -> None:
        column = study.covariates.require(name, "A curve")
        if column.labels is not None:
            raise DataError(
                f"A curve needs numbers, but {name!r} holds labels. Use table(by={name!r})."
            )
        if kernel not in KERNELS:
            raise ValueError(f"kernel must be one of {listing(KERNELS)}, not {kernel!r}.")
        values = column.values[study.weights > 0]
        bandwidth = undersmoothed_bandwidth(values) if bandwidth is None else float(bandwidth)
        if not 0 < bandwidth < np.inf:
            raise DataError(
                f"The bandwidth for {name!r} is {bandwidth}. It must be positive, and the "
                "column must vary."
            )
        if at is None:
            low, high = np.quantile(values, [0.05, 0.95])
            at = np.linspace(low, high, DEFAULT_POINTS)
        self._at = np.ravel(at).astype(float)
        if not len(self._at) or not np.isfinite(self._at).all():
            raise ValueError("at must hold one or more finite numbers.")
        check_limit("points", len(self._at), "Ask for fewer.")
        # An offset would use up the digits of float32.
        values, at = (
            (v - values[0]).astype(study.compute.dtype) for v in (column.values, self._at)
        )
        self._windows = Windows(values, at, bandwidth, kernel)
        self._study, self._store = study, store

    def effective_rows(self, arms: np.ndarray) -> np.ndarray:
        """`[points]` effective size of the arm that has least data there."""
        weights = (arms == np.arange(arms.max() + 1)[:, None]) * self._study.weights
        with jax.enable_x64(True):
            return np.asarray(self._windows.effective_rows(weights)).min(1)

    def results(
        self, labels: dict[str, list[Any]], freedom: float, joint: bool
    ) -> tuple[Results, Moments]:
        """The local effects, and the `[repeats, rows, 2]` moments of their scores."""

        def ask(inputs: Inputs, nuisances: Nuisances) -> Any:
            a, b = inputs.question.scores(nuisances, inputs.rows)
            moments = self._windows.joint_moments(a, b, inputs.rows) if joint else None
            return self._windows.score_moments(a, b, inputs.rows), moments

        score, moments = self._store.ask(ask)
        shape = (*score.value.shape[:2], -1)
        flat = Moments(
            score.value.reshape(shape[0], -1, 2), score.covariance.reshape(shape[0], -1, 2, 2)
        )
        at = self._at.tolist()
        if joint:
            return _results(labels, "at", at, moments, True, freedom), flat
        (b, a), spread = np.moveaxis(score.value, -1, 0), score.covariance
        with np.errstate(divide="ignore", invalid="ignore"):
            effect = b / a
            variance = (
                spread[..., 0, 0] - 2 * effect * spread[..., 0, 1] + effect**2 * spread[..., 1, 1]
            ) / a**2
        return _spread(
            labels, "at", at, Joined(effect.reshape(shape), variance.reshape(shape), None), freedom
        ), flat
