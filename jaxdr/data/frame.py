"""The columns of the caller's frame that an analysis uses, found and checked for gaps."""

import contextlib
import difflib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
lazy import narwhals

from jaxdr.data.columns import Column, read_column
from jaxdr.data.errors import DataError, check_limit, listing
from jaxdr.data.threads import map_columns

INCOMPLETE_COVARIATES = (
    "Either drop those rows (data.dropna(subset=...)), which changes the population; or impute "
    "the gaps and add an indicator column that marks them; or leave the covariate out."
)
MOST_NAMED = 20  # columns in one message


def as_names(names: Any) -> list[Any]:
    """No name, one name or several, as a list without repeats."""
    if names is None:
        return []
    if isinstance(names, np.ndarray) and names.dtype.kind in "OUT":
        names = names.tolist()
    if hasattr(names, "shape") and np.ndim(names) and not isinstance(names, pd.Index):
        raise TypeError(
            f"Give columns by name, not as values ({type(names).__name__}). Add the values to "
            "the data as a column, or give a list of names."
        )
    if isinstance(names, Iterator):  # it could be read only once
        raise TypeError("Give the column names as a list, not as an iterator.")
    if isinstance(names, set | frozenset):
        return sorted(names, key=str)  # a set's own order changes from one process to the next
    many = isinstance(names, Iterable) and not isinstance(names, str)
    return list(dict.fromkeys(names)) if many else [names]


class Frame:
    """Named columns of a pandas, Polars or Arrow frame, without its empty rows.

    Attributes:
        index: the caller's index on the rows that are used.
        used: `[all rows]` whether each is used; a row is left out only if every column is empty.
    """

    def __init__(self, data: Any, roles: dict[str, list[Any]], gaps_allowed: str = "") -> None:
        header, fetch, self.full_index = _open(data)
        check_limit("rows", len(self.full_index), "Analyse a random sample of the rows.")
        width, fix = len(roles["covariate"]), "Use fewer covariates or rows."
        check_limit("encoded columns", width, fix)
        check_limit("cells (rows times encoded columns)", width * len(self.full_index), fix)
        role_of = _roles_by_column(roles)
        _check_present(header, self.full_index, role_of)
        self._columns = {
            name: read_column(name, fetch(name), ids=role == "cluster")
            for name, role in role_of.items()
        }
        self.used = np.zeros(len(self.full_index), bool)
        for column in self._columns.values():
            self.used |= ~column.gaps
            if self.used.all():
                break
        if not self.used.any():
            raise DataError("The data has no rows with values. Check how it was read or filtered.")
        self.index = self.full_index
        if not self.used.all():
            self.index = self.index[self.used]
            self._columns = {name: c.take(self.used) for name, c in self._columns.items()}
        self._check_complete(role_of, gaps_allowed)

    def __getitem__(self, name: Any) -> Column:
        return self._columns[name]

    def __len__(self) -> int:
        return len(self.index)

    def release(self) -> None:
        """Let go of the columns, which may be views of the caller's."""
        self._columns = {}

    def align(self, other: Any, what: str) -> Any:
        """A pandas object with a row for each of the data's, in the order of those used."""
        if other.index.equals(self.index):
            return other
        if other.index.equals(self.full_index):
            return other[self.used]
        if other.index.is_unique and self.index.is_unique and len(other) <= len(self.used):
            places = other.index.get_indexer(self.index)
            if (places >= 0).all():
                return other.iloc[places]
        raise DataError(
            f"The index of the {what} ({len(other):,} rows) does not match the data's "
            f"({len(self.used):,} rows), so their rows cannot be paired. Give both the same index."
        )

    def _check_complete(self, role_of: dict[Any, str], gaps_allowed: str) -> None:
        gaps, infinities = {}, {}
        finite = map_columns(_all_finite, self._columns.values(), len(self))
        for (name, column), complete in zip(self._columns.items(), finite, strict=True):
            if complete:
                continue
            if column.labels is None and (count := int(np.isinf(column.values).sum())):
                infinities[name] = count
            if role_of[name] != gaps_allowed and (count := int(column.gaps.sum())):
                gaps[name] = count

        def where(counts: dict[Any, int]) -> str:
            parts = [f"{role_of[n]} {n!r} ({c:,} of {len(self):,} rows)" for n, c in counts.items()]
            rest = f" and {len(parts) - MOST_NAMED:,} more" if parts[MOST_NAMED:] else ""
            return ", ".join(parts[:MOST_NAMED]) + rest

        if infinities:
            raise DataError(
                f"Infinite values in {where(infinities)}. They often come from a division by zero "
                "or the log of zero: correct them, or drop those rows."
            )
        if gaps:
            imputable = all(role_of[name] == "covariate" for name in gaps)
            fix = "Fill them in from your records, or drop those rows (data.dropna(subset=...))."
            raise DataError(
                f"Missing values in {where(gaps)}. {INCOMPLETE_COVARIATES if imputable else fix}"
            )


def _all_finite(column: Column) -> bool:
    return column.labels is None and bool(np.isfinite(column.values).all())


def _open(data: Any) -> tuple[list[Any], Any, pd.Index]:
    """A frame's column names, a way to fetch one as a pandas Series, and its index."""
    if isinstance(data, pd.DataFrame):
        return data.columns.tolist(), data.__getitem__, data.index.copy()
    frame = narwhals.from_native(data, eager_only=True, pass_through=True)
    if not isinstance(frame, narwhals.DataFrame):
        raise TypeError(
            f"data must be a pandas, Polars or Arrow data frame, not {type(data).__name__}. "
            "Collect a lazy frame, and put a dict or arrays in pandas.DataFrame(...)."
        )

    def fetch(name: str) -> pd.Series:
        series = frame[name]
        dtype = series.dtype
        if dtype in (narwhals.Categorical, narwhals.Enum, narwhals.String):
            # By way of Arrow, since NumPy is slow on text and fills an Arrow dictionary's gaps.
            with contextlib.suppress(ImportError):  # Polars does not need pyarrow
                return series.to_arrow().to_pandas()
        values = series.to_numpy()
        if values.ndim > 1:  # arrays or structs, which are refused along with lists
            return pd.Series(list(values))
        if isinstance(dtype, narwhals.Enum):
            return pd.Series(pd.Categorical(values, dtype.categories, ordered=True))
        return pd.Series(values, dtype="category" if dtype == narwhals.Categorical else None)

    return frame.columns, fetch, pd.RangeIndex(len(frame))


def _roles_by_column(roles: dict[str, list[Any]]) -> dict[Any, str]:
    """Each column's role. One that describes the design may be a covariate too."""
    role_of: dict[Any, str] = {}
    for role, names in roles.items():
        for name in names:
            first = role_of.setdefault(name, role)
            if first != role and first in ("outcome", "treatment", "instrument"):
                raise DataError(
                    f"Column {name!r} is given both as the {first} and as the {role}. "
                    "Give it one role."
                )
    return role_of


def _check_present(header: list[Any], index: pd.Index, role_of: dict[Any, str]) -> None:
    counts = Counter(header)
    for name, role in role_of.items():
        if name not in counts:
            spelled = {str(column).strip().casefold(): column for column in counts}
            near = difflib.get_close_matches(str(name).strip().casefold(), spelled, 1, 0.5)
            hint = f"Did you mean {spelled[near[0]]!r}?" if near else f"It has {listing(counts)}."
            if name is not None and name in index.names:
                hint = "It is in the index: pass data.reset_index()."
            raise DataError(f"The data has no column {name!r} for the {role}. {hint}")
        if counts[name] > 1:
            raise DataError(
                f"The data has {counts[name]} columns named {name!r}. Rename or drop one."
            )
