"""Covariates encoded once, before any splitting."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxdr.data.columns import MANY_LEVELS, Column
from jaxdr.data.errors import DataError, check_limit, listing
from jaxdr.data.roles import Treatment, Variable
from jaxdr.data.threads import map_columns

FIRST_LOOK = 256  # rows that settle most questions about a column
SAME_ANGLE = 1e-4  # fingerprints this close may be those of copies
ROUNDING = 4 * np.finfo(float).eps  # relative differences that arithmetic alone can leave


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
        numbers = []
        for column, labels in zip(columns, levels, strict=True):
            rows = range(len(self.names), len(self.names) + len(labels))
            if column.labels is None:
                numbers.append((self.matrix[rows[0]], column.values))
                column = replace(column, values=self.matrix[rows[0]])
                self.names.append(str(column.name))
            else:
                codes = np.arange(len(column.labels))[-len(labels) :, None]
                np.equal(column.values, codes, out=self.matrix[rows.start : rows.stop])
                self.names += [f"{column.name}={label}" for label in labels]
            self.columns[column.name], self._rows_of[column.name] = column, rows
        map_columns(lambda pair: np.copyto(*pair), numbers, n)
        self._counted = slice(None) if weights.all() else weights > 0
        self._probes = np.random.default_rng(0).random((2, len(weights[self._counted]))) - 0.5
        self._probes -= self._probes.mean(1, keepdims=True)
        prints = map_columns(lambda row: self._fingerprint(row[self._counted]), self.matrix, n)
        self._angles, self._signs = np.reshape(prints, (-1, 2)).T
        self._originals = self._find_originals()

    def _fingerprint(self, values: np.ndarray) -> tuple[float, float]:
        """An angle that no change of units or coding moves (NaN if constant), and a sign."""
        first, second = np.einsum("kn,n->k", self._probes, values - values[0])
        noise = ROUNDING * abs(values[0])
        if abs(first) <= noise * len(values) and np.ptp(values) <= noise:
            return np.nan, 0
        return np.arctan(second / first), np.sign(first)

    def _find_originals(self) -> np.ndarray:
        """For each row of `matrix`, the first row that it is a copy of, or -1 if it is constant."""
        originals = np.where(np.isnan(self._angles), -1, np.arange(len(self._angles)))
        order = np.argsort(self._angles)[: (originals >= 0).sum()]
        # Only rows with a close neighbour on the half circle of angles need a second look.
        close = _same_angle(self._angles[order], np.roll(self._angles[order], 1))
        crowded = np.sort(order[close | np.roll(close, -1)])
        for place, row in enumerate(crowded):
            earlier = crowded[:place]
            for other in earlier[_same_angle(self._angles[earlier], self._angles[row])]:
                if originals[other] == other and _is_copy(
                    self.matrix[row, self._counted], self.matrix[other, self._counted]
                ):
                    originals[row] = other
                    break
        return originals

    def select(self, names: list[Any], canonical: bool) -> tuple[np.ndarray, np.ndarray]:
        """The rows of `matrix` for these covariates, less constants and copies, and their signs.

        In `canonical` form the order and signs depend on the values alone.
        """
        rows = np.array([row for name in names for row in self._rows_of[name]], int)
        originals, first = np.unique(self._originals[rows], return_index=True)
        rows = rows[np.sort(first[originals >= 0])]
        if canonical:
            rows = rows[np.argsort(self._angles[rows])]
            return rows, self._signs[rows]
        return rows, np.ones(len(rows))

    def width(self, names: list[Any]) -> int:
        """How many free coefficients these covariates give a main-terms model."""
        originals = self._originals.tolist()
        parts = {frozenset(originals[row] for row in self._rows_of[name]) - {-1} for name in names}
        # The indicators of one covariate sum to the intercept.
        return len(frozenset().union(*parts)) - sum(len(part) > 1 for part in parts)

    def check_not_copied(self, variable: Variable, role: str) -> None:
        """Refuse a covariate that is this variable under another name, wherever that is seen."""
        seen = np.zeros(len(variable.values), bool)
        seen[self._counted] = ~np.isnan(variable.values[self._counted])
        rows = np.flatnonzero(seen)
        values = variable.values[rows]
        # A copy follows it on a few rows too. Its extremes make sure that it varies on those.
        few = np.r_[values.argmin(), values.argmax(), : len(rows) : 1 + len(rows) // FIRST_LOOK]
        for row in np.flatnonzero(_on_a_line(self.matrix[:, rows[few]], values[few])):
            if _is_copy(self.matrix[row, rows], values):
                raise DataError(
                    f"The covariate {self.names[row]!r} is a copy of the {role} {variable.name!r}, "
                    "so adjusting for it removes the effect. Remove it from the covariates."
                )

    def check_not_determined(self, treatment: Treatment) -> None:
        """Refuse a covariate from which the arm can be read off."""
        arms, codes = len(treatment.labels), treatment.codes[self._counted]
        # What a few rows do not give away, all rows do not either.
        few = slice(None, None, 1 + len(codes) // FIRST_LOOK)
        looked_at = np.arange(len(treatment.codes))[self._counted][few]
        apart = _separates(self.matrix[:, looked_at], codes[few], arms)
        for name, column in self.columns.items():
            if column.labels is None:
                determines = apart[self._rows_of[name][0]] and (
                    _separates(column.values[None, self._counted], codes, arms).item()
                )
            else:
                determines = _one_arm_each(column.values[looked_at], codes[few], arms) and (
                    _one_arm_each(column.values[self._counted], codes, arms)
                )
            if determines:
                raise DataError(
                    f"The covariate {name!r} determines the treatment {treatment.name!r}: "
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


def _same_angle(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    apart = abs(first - second)
    return np.minimum(apart, np.pi - apart) < SAME_ANGLE


def _on_a_line(candidates: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Which of `[k, n]` candidates are perfectly correlated with the values."""
    candidates = candidates - candidates.mean(1, keepdims=True)
    values = values - values.mean()
    squares = np.einsum("kn,kn->k", candidates, candidates) * np.einsum("n,n", values, values)
    return np.einsum("kn,n->k", candidates, values) ** 2 > (1 - 2e-10) * squares


def _is_copy(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether they are one variable, up to units, coding and rounding."""
    if np.array_equal(first, second):
        return True
    if not _on_a_line(first[None], second)[0]:
        return False
    # A shared outlier can put any two columns on a line, but rounding never reverses an order.
    if first[second.argmax()] < first[second.argmin()]:
        second = -second
    return bool((np.diff(second[np.lexsort((second, first))]) >= 0).all())


def _one_arm_each(labels: np.ndarray, codes: np.ndarray, arms: int) -> bool:
    """Whether no label is found in two arms."""
    cells = np.bincount(labels * arms + codes)
    return bool(np.count_nonzero(cells) == np.count_nonzero(np.bincount(labels)))


def _separates(values: np.ndarray, codes: np.ndarray, arms: int) -> np.ndarray:
    """For `[k, n]` values, whether the ranges of the arms that are present are disjoint."""
    parts = [part for arm in range(arms) if (part := values.compress(codes == arm, 1)).shape[1]]
    lows, highs = (np.sort([end(part, 1) for part in parts], axis=0) for end in (np.min, np.max))
    return np.asarray((highs[:-1] < lows[1:]).all(0))


def _check_not_id(column: Column, n: int) -> None:
    levels = len(column.labels or ())
    unique = levels > max(MANY_LEVELS, 0.9 * n) or levels == n > 2
    if unique or (column.text and levels > max(MANY_LEVELS, n / 4)):
        groups = "" if unique else " If the labels are true groups, give it the 'category' dtype."
        raise DataError(
            f"The covariate {column.name!r} looks like an id: {levels:,} different labels in "
            f"{n:,} rows. Remove it from the covariates. If it marks related rows, pass it as "
            f"cluster=.{groups}"
        )
