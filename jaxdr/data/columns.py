"""One column, however it was stored, as numbers or as labels."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from jaxdr.data.errors import DataError, listing

NUMBER_LIKE = re.compile(r"[<>$€£]?\s*[-+]?[$€£]?[\d.,' ]*\d[\d.,]*([eE][-+]?\d+)?\s*[%$€£]?")
NUMERIC_OBJECTS = ("integer", "floating", "mixed-integer-float", "decimal", "empty")
DAY = np.timedelta64(1, "D")


@dataclass(frozen=True)
class Column:
    """Floats with NaN for gaps; or, with `labels`, their positions with -1 for gaps."""

    name: Any
    values: np.ndarray
    labels: list[Any] | None = None
    text: bool = False  # labels that nobody declared to be categories

    @property
    def gaps(self) -> np.ndarray:
        """Where a value is missing."""
        return np.isnan(self.values) if self.labels is None else self.values < 0

    def take(self, rows: np.ndarray) -> "Column":
        """Some of the rows."""
        return replace(self, values=self.values[rows])

    def levels(self) -> tuple[np.ndarray, list[Any]]:
        """Each row's position among the distinct values, and those values in order."""
        if self.labels is not None:
            return self.values, self.labels
        codes, distinct = pd.factorize(self.values, sort=True)
        return codes, [_plain(value) for value in distinct.tolist()]

    def check_labels(self) -> None:
        """Refuse text whose meaning would have to be guessed."""
        if not self.text or self.labels is None:
            return
        spellings = defaultdict(list)
        for label in self.labels:
            spellings[str(label).casefold()].append(label)
        if clashes := [label for alike in spellings.values() if alike[1:] for label in alike]:
            raise DataError(
                f"Column {self.name!r} has labels that differ only by case: {listing(clashes)}. "
                "Spell them one way or, if they are different, give it the 'category' dtype."
            )

    def check_not_numbers(self) -> None:
        """Refuse text that is mostly numbers, which might be amounts or codes."""
        if not self.text or self.labels is None:
            return
        # A sample of rows is enough to tell, and bounds the time on a column of ids.
        codes = self.values[self.values >= 0]
        sample = [self.labels[code] for code in codes[:: 1 + len(codes) // 500]]
        numbers = [label for label in sample if NUMBER_LIKE.fullmatch(str(label))]
        if 2 * len(numbers) > len(sample) or 2 * len(set(numbers)) > len(set(sample)) > 2:
            raise DataError(
                f"Column {self.name!r} is text, but mostly numbers: {listing(dict.fromkeys(sample))}. "
                "If they are amounts, make the column numeric (pandas.to_numeric); if they are "
                "codes, give it the 'category' dtype."
            )


def read_column(name: Any, series: pd.Series, ids: bool = False) -> Column:
    """Numbers and dates (in days) become floats. All else, and `ids`, become labels."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "iuf" and not ids:
        return Column(name, series.to_numpy(np.float64))
    declared = isinstance(dtype, pd.CategoricalDtype) or str(dtype).startswith("dictionary")
    if ids or declared or types.is_bool_dtype(dtype):
        return _labelled(name, series, text=not declared)
    kind = types.infer_dtype(series, skipna=True) if dtype == object else ""  # noqa: E721
    if types.is_complex_dtype(dtype) or kind == "complex":
        raise DataError(f"Column {name!r} holds complex numbers. Use real ones.")
    if types.is_numeric_dtype(dtype) or kind in NUMERIC_OBJECTS:
        return Column(name, series.to_numpy(np.float64, na_value=np.nan))
    if isinstance(dtype, pd.PeriodDtype):
        series, kind = series.dt.to_timestamp(), "date"
    if dtype.kind == "M" or kind in ("date", "datetime"):
        moments = pd.DatetimeIndex(pd.to_datetime(series, utc=True)).tz_localize(None).to_numpy()
        return Column(name, (moments - np.datetime64(0, "D")) / DAY)
    if dtype.kind == "m" or kind == "timedelta":
        return Column(name, pd.TimedeltaIndex(series).to_numpy() / DAY)
    return _labelled(name, series, text=kind != "boolean")


def _plain(value: Any) -> Any:
    """A label without stray spaces, and a whole number without its decimal point."""
    if isinstance(value, str):
        return value.strip()
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _labelled(name: Any, series: pd.Series, text: bool) -> Column:
    try:
        codes, distinct = pd.factorize(series)
    except TypeError:
        raise DataError(
            f"Column {name!r} holds lists or the like. Keep one value a cell."
        ) from None
    found = [_plain(label) for label in distinct.tolist()]
    labels = list(dict.fromkeys(label for label in found if label != ""))
    numeric = all(isinstance(label, int | float) for label in labels)
    labels.sort(key=None if numeric else str)
    position = {label: index for index, label in enumerate(labels)}
    recode = np.array([*(position.get(label, -1) for label in found), -1])
    return Column(name, recode[codes], labels, text and any(isinstance(v, str) for v in labels))
