"""From every repeat's estimates to a pooled table, and joint inference on its rows."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from scipy import special

from jaxdr.core.estimate import Moments, pool

RATIOS = ("risk_ratio", "odds_ratio")
BOOTSTRAP_DRAWS = 20_000


@dataclass
class Results:
    """Rows of results in every repeat, with ratios on the log scale.

    Attributes:
        labels: columns that name the rows.
        values: `[repeats, rows]`, as is `ses`.
        freedom: `[rows]` degrees of freedom; infinite without clusters.
        correlations: one matrix for each method's consecutive rows, if they were asked for.
    """

    labels: dict[str, list[Any]]
    values: np.ndarray
    ses: np.ndarray
    freedom: np.ndarray
    correlations: list[np.ndarray]
    notes: dict[int, list[str]] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)  # more columns, shown last
    score: Moments | None = None  # [repeats, rows, 2] for tests with instruments

    @staticmethod
    def of(labels: dict[str, list[Any]], joined: Joined, freedom: Any) -> Results:
        """Rows labelled by the product of the methods and each method's other labels."""
        repeats, methods, each = joined.value.shape
        labels = {
            name: [v for v in values for _ in range(each)] if name == "method" else values * methods
            for name, values in labels.items()
        }
        ses = np.sqrt(joined.variance.clip(min=0))
        correlations = []
        if joined.covariance is not None:
            with np.errstate(divide="ignore", invalid="ignore"):
                correlation = joined.covariance / (ses[..., None] * ses[..., None, :])
            correlations = list(np.where(np.isfinite(correlation), correlation, 0).mean(0))
        values = np.where(np.isfinite(joined.value), joined.value, np.nan).reshape(repeats, -1)
        freedom = np.broadcast_to(freedom, (methods, each)).ravel()
        return Results(labels, values, ses.reshape(repeats, -1), freedom, correlations)

    def note(self, rows: Any, text: str, undefined: bool = False) -> None:
        """Explain some rows, and blank those that have no meaning."""
        rows = np.broadcast_to(rows, self.freedom.shape)
        for row in np.flatnonzero(rows).tolist():
            self.notes.setdefault(row, []).append(text)
        if undefined:
            self.values[:, rows] = np.nan

    @property
    def is_ratio(self) -> np.ndarray:
        """`[rows]`, whether each is a ratio."""
        return np.array([estimand.startswith(RATIOS) for estimand in self.labels["estimand"]])

    def pooled(self) -> tuple[np.ndarray, np.ndarray]:
        """`[rows]` estimates and standard errors."""
        return pool(self.values, self.ses)

    def table(
        self, level: float = 0.95, per_repeat: bool = False, simultaneous: bool = False
    ) -> pd.DataFrame:
        """Estimates with Wald intervals and two-sided p-values."""
        value, se = (self.values, self.ses) if per_repeat else self.pooled()
        se = np.where(np.isnan(value), np.nan, se)
        critical = critical_value(level, self.freedom)
        if simultaneous:
            critical = np.maximum(critical, self._simultaneous(level))
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            ends = np.array([value, value - critical * se, value + critical * se])
            estimate, lower, upper = np.where(self.is_ratio, np.exp(ends), ends)
            p_value = two_sided(np.where(value == 0, 0 * se, value / se), self.freedom)
        numbers = {
            "estimate": estimate,
            "se": se,
            "lower": lower,
            "upper": upper,
            "p_value": p_value,
        }
        first, later = list(self.labels.items())[:3], list(self.labels.items())[3:]
        others = {**dict(later), **self.extras}
        if self.notes:
            others["note"] = ["; ".join(self.notes.get(row, ())) for row in range(len(critical))]
        copies = len(self.values) if per_repeat else 1
        columns: dict[str, Any] = {name: values * copies for name, values in first}
        columns |= {name: values.ravel() for name, values in numbers.items()}
        if per_repeat:
            columns["repeat"] = np.arange(copies).repeat(len(critical))
        return pd.DataFrame(columns | {name: list(v) * copies for name, v in others.items()})

    def _simultaneous(self, level: float) -> np.ndarray:
        """`[rows]` critical values for the largest statistic among each method's rows.

        Given the data, the influence function under Gaussian multipliers is exactly normal with
        the estimates' correlation, so the bootstrap draws from that and never visits the rows.
        """
        critical = []
        for correlation, freedom in zip(
            self.correlations, np.split(self.freedom, len(self.correlations)), strict=True
        ):
            random = np.random.default_rng(0)
            variances, axes = np.linalg.eigh(correlation)
            root = axes * np.sqrt(variances.clip(min=0)) @ axes.T
            largest = abs(random.standard_normal((BOOTSTRAP_DRAWS, len(root))) @ root).max(1)
            # With clusters, keep that bound's tail probability and read it from the t distribution.
            tail = two_sided(np.quantile(largest, level, keepdims=True), np.array([np.inf]))[0]
            critical.append(critical_value(1 - min(tail, 1 - level), freedom))
        return np.concatenate(critical)

    def equal_groups(self) -> pd.DataFrame:
        """For each kind of row, a Wald test that it is the same in all groups."""
        value, se = self.pooled()
        each = len(self.correlations[0])
        kinds = pd.DataFrame(self.labels).groupby(["method", "estimand", "term"], sort=False)
        tests = []
        for kind, members in kinds.indices.items():
            rows = members[np.isfinite(value[members] * se[members])]
            count, statistic, p_value = len(rows) - 1, np.nan, np.nan
            if count > 0:
                correlation = self.correlations[rows[0] // each][np.ix_(rows % each, rows % each)]
                contrast = np.diff(np.diag(se[rows]), axis=0)
                gaps = np.diff(value[rows])
                statistic = gaps @ np.linalg.pinv(contrast @ correlation @ contrast.T) @ gaps
                freedom = self.freedom[rows].min()
                p_value = (
                    special.chdtrc(count, statistic)
                    if np.isinf(freedom)
                    else special.fdtrc(count, freedom, statistic / count)
                )
            tests.append((members[0], *kind, statistic, max(count, 0), p_value))
        columns = ["method", "estimand", "term", "statistic", "df", "p_value"]
        return pd.DataFrame([test[1:] for test in sorted(tests)], columns=columns)


class Joined(NamedTuple):
    """Results of several subgroups side by side, as `[repeats, methods, groups * m]`."""

    value: np.ndarray
    variance: np.ndarray
    covariance: np.ndarray | None

    @staticmethod
    def of(parts: list[Moments], joint: bool) -> Joined:
        """Subgroups are independent unless they share clusters."""
        value = np.concatenate([np.asarray(part.value) for part in parts], -1)
        blocks = [np.asarray(part.covariance) for part in parts]
        variance = np.concatenate([block.diagonal(0, -2, -1) for block in blocks], -1)
        if not joint:
            return Joined(value, variance, None)
        covariance = np.zeros((*value.shape, value.shape[-1]))
        if parts[0].root is not None:
            root = np.concatenate([np.asarray(part.root) for part in parts], -2)
            covariance += root @ root.swapaxes(-1, -2)
        for number, block in enumerate(blocks):
            span = slice(number * block.shape[-1], (number + 1) * block.shape[-1])
            covariance[..., span, span] = block
        return Joined(value, variance, covariance)


def critical_value(level: float, freedom: Any) -> Any:
    """The two-sided quantile of the t distribution, which is normal at infinite freedom."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95; not {level!r}.")
    return special.stdtrit(freedom, 0.5 + level / 2)


def two_sided(statistic: Any, freedom: Any) -> Any:
    """The p-value of a t statistic."""
    return 2 * special.stdtr(freedom, -abs(statistic))
