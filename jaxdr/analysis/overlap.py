"""Whether the arms can be compared: propensities, effective sizes and covariate balance."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxdr.core.arms import inverse_weights, raise_to_floors
from jaxdr.data.covariates import Covariates
from jaxdr.report import render, wording

MOST_CLIPPED = 0.05  # share of the rows
LEAST_EFFECTIVE = 0.3  # share of an arm's size


@dataclass(frozen=True, repr=False)
class Overlap:
    """Overlap in the first split.

    Attributes:
        arms: for each arm, its `rows`; the least and greatest raw chance of that arm, over all
            rows; its `floor`; the rows `clipped` to it; and its `effective_size` once weighted.
        balance: each covariate's standardised mean difference from the reference arm, `before`
            and `after` weighting, in units of the pooled standard deviation before.
        clipped: rows with any probability raised to its floor.
        poor: whether over 5% of the rows are clipped, or weighting leaves an arm under 30% of
            its size.
    """

    arms: pd.DataFrame
    balance: pd.DataFrame
    clipped: int
    poor: bool

    def _account(self) -> render.Account:
        verdict = (
            f"Overlap is {'poor' if self.poor else 'adequate'}; {self.clipped:,} rows clipped."
        )
        return render.Account(verdict, tables={"Arms": self.arms, "Balance": self.balance})

    def __repr__(self) -> str:
        return render.text(self._account())

    def _repr_html_(self) -> str:
        return render.html(self._account())


class Weighting:
    """The inverse-probability weights of one split."""

    def __init__(
        self,
        fitted: dict[str, np.ndarray],
        own: np.ndarray,
        weights: np.ndarray,
        floors: np.ndarray,
        target: str,
    ) -> None:
        counted = slice(None) if weights.all() else weights > 0
        self._counted, self._floors = counted, floors
        self._raw, response = (
            fitted["propensity"][:, counted].astype(float, copy=False),
            fitted.get("response"),
        )
        response = None if response is None else response[:, counted]
        g, floored = raise_to_floors(self._raw, response, floors, target)
        self._clipped = (g > self._raw) | (response is not None and floored > response)
        self._before = own[:, counted] * weights[counted]
        self._after = (
            self._before * inverse_weights(g, target) / (1 if floored is None else floored)
        )

    @staticmethod
    def _size(weights: np.ndarray) -> np.ndarray:
        return weights.sum(1) ** 2 / np.einsum("kn,kn->k", weights, weights)

    def summary(self) -> wording.OverlapFacts:
        """The figures that decide whether overlap is poor."""
        clipped, rows = int(self._clipped.any(0).sum()), self._raw.shape[1]
        kept = self._size(self._after) / self._size(self._before)
        poor = bool(clipped > MOST_CLIPPED * rows or kept.min() < LEAST_EFFECTIVE)
        chances = self._raw[len(self._raw) == 2 :]
        return wording.OverlapFacts(
            chances.min(), chances.max(), clipped, rows, kept, self._floors, poor
        )

    def overlap(self, labels: list[Any], covariates: Covariates) -> Overlap:
        """The full diagnosis."""
        arms = {
            "arm": labels,
            "rows": (self._before > 0).sum(1),
            "min_propensity": self._raw.min(1),
            "max_propensity": self._raw.max(1),
            "floor": self._floors,
            "clipped": self._clipped.sum(1),
            "effective_size": self._size(self._after),
        }
        before, after = (w / w.sum(1, keepdims=True) for w in (self._before, self._after))
        rows = []
        for name, values in zip(covariates.names, covariates.matrix, strict=True):
            values = values[self._counted] - values[self._counted][0]
            means, weighted = before @ values, after @ values
            variances = before @ values**2 - means**2
            for arm, label in enumerate(labels[1:], 1):
                if (pooled := (variances[arm] + variances[0]) / 2) > 0:
                    gaps = np.array([means[arm] - means[0], weighted[arm] - weighted[0]])
                    rows.append((name, label, *gaps / pooled**0.5))
        balance = pd.DataFrame(rows, columns=["covariate", "arm", "before", "after"])
        facts = self.summary()
        return Overlap(pd.DataFrame(arms), balance, facts.clipped, facts.poor)
