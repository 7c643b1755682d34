"""One column, however it was stored, as numbers or as labels."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from jaxdr.data.errors import LIMITS, DataError, listing

MANY_LEVELS = 30  # fewer labels than this are never taken for ids or measurements
# What text may stand for: how it looks, how many labels must look so, and what converts it.
# A single one proves nothing: think of "0", "1-5" and "6+".
DISGUISES = {
    "dates": (r"\d{1,4}([-/.])\d\d?\1(\d\d|\d{4})([ T]\d.*)?", 2, "pandas.to_datetime"),
    "numbers": (
        r"[-+\u2212$€£ ]{0,3}[.,]?\d[\d.,' ]*([eE][-+]?\d+)?[%$€£]?",
        2,
        "pandas.to_numeric",
    ),
    "numbers with a unit": (
        r"-?\d[\d.,]* ?(?!st|nd|rd|th)[a-z][\w/]*",
        MANY_LEVELS,
        "remove the unit, then pandas.to_numeric",
    ),
}
LABELS_LOOKED_AT = 500  # enough to tell what a column holds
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

    def take(self, rows: np.ndarray) -> Column:
        """Some of the rows."""
        return replace(self, values=self.values[rows])

    def label(self, value: Any) -> Any:
        """What one of the values stands for."""
        return plain(value) if self.labels is None else self.labels[value]

    def levels(self) -> tuple[np.ndarray, list[Any]]:
        """Each row's position among the distinct values, and those values in order."""
        if self.labels is not None:
            return self.values, self.labels
        codes, distinct = pd.factorize(self.values, sort=True)
        return codes, [plain(value) for value in distinct.tolist()]

    def check_labels(self) -> None:
        """Refuse text whose meaning would have to be guessed."""
        if not self.text or self.labels is None:
            return
        folded = [label.casefold() for label in self.labels]
        if len(set(folded)) < len(folded):
            counts = Counter(folded)
            clashes = [label for label in self.labels if counts[label.casefold()] > 1]
            raise DataError(
                f"Column {self.name!r} has labels that differ only by case: "
                f"{listing(sorted(clashes, key=str.casefold))}. Spell them one way or, if they "
                "are different, give it the 'category' dtype."
            )

    def check_not_numbers(self) -> None:
        """Refuse text that is mostly numbers or dates, which might be amounts or codes."""
        # Two values give the same model either way.
        if not self.text or self.labels is None or len(self.labels) <= 2:
            return
        some = slice(None, None, 1 + len(self.labels) // LABELS_LOOKED_AT)
        labels = self.labels[some]
        for kind, (pattern, least, convert) in DISGUISES.items():
            alike = np.array([bool(re.fullmatch(pattern, label)) for label in labels])
            if alike.sum() < least:
                continue
            rows = np.bincount(self.values + 1)[1:][some]
            if max(alike.mean(), np.average(alike, weights=rows)) > 0.5:
                others = [label for label, like in zip(labels, alike, strict=True) if not like]
                beside = f", beside {listing(others, 4)}" if others else ""
                raise DataError(
                    f"Column {self.name!r} is text, but mostly {kind}, such as "
                    f"{labels[alike.argmax()]!r}{beside}. If they are {kind}, convert the column "
                    f"({convert}); if they are codes, give it the 'category' dtype."
                )


def read_column(name: Any, series: pd.Series, ids: bool = False) -> Column:
    """Numbers and dates (in days) become floats. All else, and `ids`, become labels."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "iuf" and not ids:
        return Column(name, series.to_numpy(np.float64))
    if dtype == np.bool_ and (flags := series.to_numpy()).any() and not flags.all():
        return Column(name, flags.astype(np.intp), [False, True])
    if isinstance(dtype, pd.CategoricalDtype) or str(dtype).startswith("dictionary"):
        return replace(_labelled(name, series), text=False)
    if ids:
        return _labelled(name, series)
    if (amounts := _amounts(name, series)) is not None:
        return Column(name, amounts)
    column = _labelled(name, series)
    # Spreadsheets leave blank text in the gaps between numbers or dates.
    if not column.text and (amounts := _amounts(name, pd.Series(column.labels))) is not None:
        return Column(name, np.append(amounts, np.nan)[column.values])
    return column


def plain(value: Any) -> Any:
    """A label as it is seen: without stray spaces, or the decimal point of a whole number."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", " ".join(value.split()))
    if isinstance(value, bytes):
        return plain(value.decode(errors="backslashreplace"))
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _amounts(name: Any, series: pd.Series) -> np.ndarray | None:
    """The values as floats, if they are numbers, dates or durations."""
    dtype = series.dtype
    kind = types.infer_dtype(series, skipna=True) if types.is_object_dtype(dtype) else ""
    if types.is_bool_dtype(dtype):
        return None
    if types.is_complex_dtype(dtype) or kind == "complex":
        raise DataError(f"Column {name!r} holds complex numbers. Use real ones.")
    if kind.startswith("mixed") and all(isinstance(value, Number) for value in series):
        kind = "floating"
    if types.is_numeric_dtype(dtype) or kind in NUMERIC_OBJECTS:
        return series.to_numpy(np.float64, na_value=np.nan)
    if isinstance(dtype, pd.PeriodDtype):
        series, kind = series.dt.to_timestamp(), "date"
    if dtype.kind == "M" or kind in ("date", "datetime", "datetime64"):
        moments = pd.DatetimeIndex(pd.to_datetime(series, utc=True, cache=False))
        return (moments.tz_localize(None).to_numpy() - np.datetime64(0, "D")) / DAY
    if dtype.kind == "m" or kind in ("timedelta", "timedelta64"):
        return pd.TimedeltaIndex(series).to_numpy() / DAY
    return None


def _labelled(name: Any, series: pd.Series) -> Column:
    ordered = isinstance(series.dtype, pd.CategoricalDtype) and series.dtype.ordered
    try:
        codes, distinct = pd.factorize(series, sort=bool(ordered))
    except TypeError, NotImplementedError:
        raise DataError(
            f"Column {name!r} holds lists or the like. Keep one value a cell."
        ) from None
    found = distinct.tolist()
    many = len(found) > LIMITS["encoded columns"]  # they can only be ids, which need no order
    if many and distinct.dtype.kind in "iuf":
        return Column(name, codes, found)
    found = [plain(label) for label in found]
    kinds = {type(label) for label in found if label != ""}
    # Numbers among other things are as doubtful as numbers among words.
    if text := str in kinds or len({issubclass(kind, Number) for kind in kinds}) > 1:
        found = [str(label) for label in found]  # so that 1 and "1" are one label
    labels = [label for label in dict.fromkeys(found) if label != ""]
    if not (ordered or many):
        labels.sort(key=_natural)
    if labels != found:
        position = {label: index for index, label in enumerate(labels)}
        codes = np.array([*(position.get(label, -1) for label in found), -1])[codes]
    return Column(name, codes, labels, text)


def as_number(label: Any) -> float | None:
    """The finite number that a label spells, if any."""
    try:
        number = float(label)
    except TypeError, ValueError:
        return None
    return number if np.isfinite(number) else None


def _natural(label: Any) -> tuple[float, str]:
    """Numbers by size, then all else by spelling."""
    number = as_number(label)
    return np.inf if number is None else number, str(label)
