"""Covariates encoded once, before any splitting."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from jaxdr.data.columns import Column
from jaxdr.data.errors import DataError, check_limit, listing
from jaxdr.data.roles import Treatment, Variable

MANY_LEVELS = 30  # fewer labels than this are never taken for ids
FIRST_LOOK = 1000  # rows that settle most questions about a column


class Covariates:
    """Numbers as they are, and an indicator for every label.

    Attributes:
        matrix: `[encoded, n]`, a copy that the caller's later edits cannot reach.
        names: the name of each of its rows.
        columns: the covariates by name.
    """

    def __init__(self, columns: list[Column], weights: np.ndarray) -> None:
        n = len(weights)
        for column in columns:
            column.check_not_numbers()
            _check_not_id(column, n)
            column.check_labels()
        # Of two labels, one indicator says all; of more, none is singled out as the baseline.
        levels = [[None] if c.labels is None else c.labels[len(c.labels) == 2 :] for c in columns]
        width = sum(map(len, levels))
        if columns:
            widest = columns[int(np.argmax([len(some) for some in levels]))].name
            fix = f"Use fewer covariates, or merge rare labels: {widest!r} has the most."
            check_limit("encoded columns", width, fix)
            check_limit("cells (rows times encoded columns)", width * n, fix)
        self.matrix = _aligned((width, n))
        self.names: list[str] = []
        self.columns: dict[Any, Column] = {}
        self._rows_of: dict[Any, range] = {}
        for column, labels in zip(columns, levels, strict=True):
            rows = range(len(self.names), len(self.names) + len(labels))
            if column.labels is None:
                self.matrix[rows[0]] = column.values
                column = replace(column, values=self.matrix[rows[0]])
                self.names.append(str(column.name))
            else:
                codes = np.arange(len(column.labels))[-len(labels) :, None]
                self.matrix[rows.start : rows.stop] = column.values == codes
                self.names += [f"{column.name}={label}" for label in labels]
            self.columns[column.name], self._rows_of[column.name] = column, rows
        self._counted = slice(None) if weights.all() else weights > 0
        self._probes = np.random.default_rng(0).random((2, len(weights[self._counted]))) - 0.5
        self._probes -= self._probes.mean(1, keepdims=True)
        self._prints = np.array([self._fingerprint(row) for row in self.matrix]).reshape(-1, 2)

    def _fingerprint(self, values: np.ndarray) -> tuple[float, float]:
        """An angle that no change of units or coding moves (NaN if constant), and a sign."""
        values = values[self._counted]
        first, second = np.einsum("kn,n->k", self._probes, values - values[0])
        return (np.arctan(second / first), np.sign(first)) if first else (np.nan, 0)

    def _is_copy(self, values: np.ndarray, row: int) -> bool:
        """Whether they are one variable, up to units and coding."""
        pair = np.stack([values[self._counted], self.matrix[row, self._counted]])
        return bool(abs(np.corrcoef(pair)[0, 1]) > 1 - 1e-12)

    def select(self, names: list[Any], canonical: bool) -> tuple[np.ndarray, np.ndarray]:
        """The rows of `matrix` for these covariates, less constants and copies, and their signs.

        In `canonical` form the order and signs depend on the values alone.
        """
        rows = np.array([row for name in names for row in self._rows_of[name]], int)
        rows = rows[~np.isnan(self._prints[rows, 0])]
        angle, sign = self._prints[rows].T
        order = np.argsort(angle)
        kept = np.ones(len(rows), bool)
        # Copies have the same angle, so they lie in runs of the sorted order.
        for place in np.flatnonzero(np.diff(angle[order]) < 1e-6):
            pair = np.sort(order[place : place + 2])
            if self._is_copy(self.matrix[rows[pair[0]]], rows[pair[1]]):
                order[place : place + 2] = pair[::-1]
                kept[pair[1]] = False
        if canonical:
            return rows[order[kept[order]]], sign[order[kept[order]]]
        return rows[kept], np.ones(kept.sum())

    def width(self, names: list[Any]) -> int:
        """How many free coefficients these covariates give a main-terms model."""
        redundant = sum(len(self._rows_of[name]) > 1 for name in names)
        return len(self.select(names, False)[0]) - redundant

    def check_not_copied(self, variable: Variable, role: str) -> None:
        """Refuse a covariate that is this variable under another name."""
        if np.isnan(variable.values).any():
            return
        angle = self._fingerprint(variable.values)[0]
        for row in np.flatnonzero(abs(self._prints[:, 0] - angle) < 1e-6):
            if self._is_copy(variable.values, row):
                raise DataError(
                    f"The covariate {self.names[row]!r} is a copy of the {role} {variable.name!r}, "
                    "so adjusting for it removes the effect. Remove it from the covariates."
                )

    def check_not_determined(self, treatment: Treatment) -> None:
        """Refuse a covariate from which the arm can be read off."""
        arms = len(treatment.labels)
        # What a few rows do not give away, all rows do not either.
        few = slice(None, None, 1 + len(treatment.codes) // FIRST_LOOK)
        numeric = [c for c in self.columns.values() if c.labels is None]
        rows = [self._rows_of[column.name][0] for column in numeric]
        suspect = _separates(self.matrix[:, few][rows], treatment.codes[few], arms)
        labelled = [c for c in self.columns.values() if c.labels is not None]
        for column in [*itertools.compress(numeric, suspect), *labelled]:
            if column.labels is None:
                determines = _separates(column.values[None], treatment.codes, arms)[0]
            else:
                cells = np.bincount(column.values * arms + treatment.codes)
                determines = np.count_nonzero(cells) == np.count_nonzero(np.bincount(column.values))
            if determines:
                raise DataError(
                    f"The covariate {column.name!r} determines the treatment {treatment.name!r}: "
                    "the arms share none of its values, so no rows can be compared. Remove it "
                    "from the covariates; if it is a true confounder, the effect is not identified."
                )

    def require(self, name: Any, use: str) -> Column:
        """A covariate that effects are to vary with."""
        if name not in self.columns:
            raise DataError(
                f"{use} needs a covariate of the fit, since a variable measured after treatment "
                f"would bias it, and {name!r} is not among {listing(self.columns)}. If it was "
                "measured before, add it to the covariates and fit again."
            )
        return self.columns[name]


def _aligned(shape: tuple[int, int]) -> np.ndarray:
    """An empty matrix on a 64-byte boundary, which JAX's CPU back end reads without a copy."""
    size = shape[0] * shape[1]
    room = np.empty(size + 8)
    start = -room.ctypes.data % 64 // 8
    return room[start : start + size].reshape(shape)


def _separates(values: np.ndarray, codes: np.ndarray, arms: int) -> np.ndarray:
    """For `[k, n]` values, whether the ranges of the arms that are present are disjoint."""
    parts = [part for arm in range(arms) if (part := values.compress(codes == arm, 1)).shape[1]]
    lows, highs = (np.sort([end(part, 1) for part in parts], axis=0) for end in (np.min, np.max))
    return (highs[:-1] < lows[1:]).all(0)


def _check_not_id(column: Column, n: int) -> None:
    levels = len(column.labels or ())
    if levels > max(MANY_LEVELS, n / 4 if column.text else 0.9 * n) or levels == n > 2:
        raise DataError(
            f"The covariate {column.name!r} looks like an id: {levels:,} different labels in "
            f"{n:,} rows. Remove it from the covariates. If it marks related rows, pass it as "
            "cluster=; if it holds dates, convert it with pandas.to_datetime."
        )
