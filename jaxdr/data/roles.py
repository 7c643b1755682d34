"""Columns in their roles: outcome, treatment, instrument, weight and cluster."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxdr.data.columns import Column, as_number, plain
from jaxdr.data.errors import LIMITS, DataError, check_limit, listing

NO_AND_YES = (("no", "yes"), ("n", "y"), ("false", "true"), ("f", "t"))
GAP_MARKS = {".", "?", "#n/a", "<na>", "n/a", "na", "nan", "nat", "null"}
FEW_DOSES = 10  # more distinct numbers than this are arms only if they are whole and common


@dataclass(frozen=True)
class Variable:
    """A numeric variable. One with two levels is coded 0 and 1."""

    name: Any
    values: np.ndarray  # NaN where missing
    levels: tuple[Any, Any] | None = None  # what 0 and 1 stand for

    @property
    def classes(self) -> int:
        """2 for a binary variable, else 0."""
        return 2 if self.levels else 0


@dataclass(frozen=True)
class Treatment:
    """Arms numbered from the reference."""

    name: Any
    codes: np.ndarray
    labels: list[Any]


def position(name: Any, labels: list[Any], given: Any, argument: str) -> int:
    """Where the label that the caller gave is among a column's."""
    for index, label in enumerate(labels):
        if label == given or str(label) == str(plain(given)):
            return index
    raise DataError(
        f"{argument}={given!r} is not a value of column {name!r}. Use one of {listing(labels)}."
    )


def _lowest(labels: list[Any]) -> int | None:
    """The position of the label that comes first in the natural order, if there is one."""
    words = [str(label).casefold() for label in labels]
    for pair in NO_AND_YES:
        if sorted(words) == sorted(pair):
            return words.index(pair[0])
    numbers = [number for label in labels if (number := as_number(label)) is not None]
    return int(np.argmin(numbers)) if len(set(numbers)) == len(labels) else None


def _baseline(name: Any, labels: list[Any], request: str) -> int:
    """The position of the label to compare with, where the caller has named none."""
    if (lowest := _lowest(labels)) is None:
        raise DataError(
            f"Column {name!r} has the labels {listing(labels)}, which have no natural order, and "
            f"a guess could flip the effect's sign. {request}"
        )
    return lowest


def read_variable(column: Column, role: str, weights: np.ndarray, named: Any = None) -> Variable:
    """An outcome, a numeric treatment or an instrument.

    `named` is the outcome's label that counts as 1, or the treatment's that counts as 0.
    """
    argument = "event" if role == "outcome" else "reference"
    present = column.values[~column.gaps & (weights > 0)]
    if len(present) == 0 or (low := present.min()) == (high := present.max()):
        found = listing(column.label(value) for value in present[:1]) or "none"
        raise DataError(
            f"The {role} {column.name!r} does not vary (values: {found}), so there is nothing to "
            "estimate. Check the column, and how the rows were filtered."
        )
    column.check_labels()
    two_levels = not ((present != low) & (present != high)).any()
    # A treatment of 0 or 10 mg keeps its unit, unless one of the two is named the reference.
    dose = role == "treatment" and named is None and high - low != 1
    if column.labels is None and (dose or not two_levels):
        if named is not None:
            raise DataError(
                f"{argument}= needs two levels, but {column.name!r} has more. Leave it out."
            )
        return Variable(column.name, column.values.copy())
    if not two_levels:
        column.check_not_numbers()
        labels = column.levels()[1]
        raise DataError(
            f"The {role} {column.name!r} has {len(labels):,} labels ({listing(labels)}). Recode it "
            "as numbers or as two labels, with missing values left empty."
        )
    labels = [column.label(low), column.label(high)]
    if named is not None:
        zero = position(column.name, labels, named, argument) ^ (role == "outcome")
    elif role == "instrument":
        zero = _lowest(labels) or 0  # an instrument's direction does not move the effect
    else:
        which = "counts as 1" if role == "outcome" else "is the comparison"
        zero = _baseline(
            column.name, labels, f"Say which one {which}: {argument}={labels[0]!r}, say."
        )
    values = np.where(column.gaps, np.nan, column.values == (high, low)[zero])
    return Variable(column.name, values, (labels[zero], labels[1 - zero]))


def read_instruments(columns: list[Column], weights: np.ndarray) -> list[Variable]:
    """Instruments, where one with several labels becomes an indicator of each but one."""
    instruments = []
    for column in columns:
        if column.labels is None or len(column.labels) <= 2:
            instruments.append(read_variable(column, "instrument", weights))
            continue
        column.check_not_numbers()
        column.check_labels()
        fix = f"Each label of the instrument {column.name!r} counts as one: merge the rare ones."
        check_limit("arms", len(column.labels), fix)
        # In order of appearance, so that spelling decides neither the baseline nor the folds.
        codes = pd.unique(column.values[weights > 0])
        for code in codes[len(codes) > 1 :]:
            name = f"{column.name}={column.labels[code]}"
            indicator = Column(name, (column.values == code).astype(float))
            instruments.append(read_variable(indicator, "instrument", weights))
    return instruments


def read_treatment(column: Column, reference: Any) -> Treatment:
    """The arms of a treatment, with the reference first."""
    codes, labels = column.levels()
    if len(labels) == 1:
        raise DataError(
            f"The treatment {column.name!r} has one arm only: all {len(codes):,} rows are "
            f"{labels[0]!r}. An effect needs a comparison; check how the rows were filtered."
        )
    if column.labels is None and len(labels) > FEW_DOSES:
        whole = all(isinstance(label, int) for label in labels)
        if not whole or len(labels) > LIMITS["arms"] or np.bincount(codes).min() < FEW_DOSES:
            raise DataError(
                f"The treatment {column.name!r} looks continuous: it has {len(labels):,} distinct "
                "values. Use jaxdr.partially_linear for its slope or, if these are arms (at most "
                f"{LIMITS['arms']}), give it the 'category' dtype."
            )
    if len(labels) > FEW_DOSES:
        column.check_not_numbers()
    check_limit("arms", len(labels), f"Merge the rare labels of {column.name!r}.")
    column.check_labels()
    if column.text and (marks := [label for label in labels if label.casefold() in GAP_MARKS]):
        raise DataError(
            f"The treatment {column.name!r} has the label {marks[0]!r}, which often marks a "
            "gap. If so, drop those rows; if it is an arm, give the column the 'category' dtype."
        )
    if reference is None:
        first = _baseline(
            column.name, labels, f"Name the comparison arm: reference={labels[0]!r}, say."
        )
    else:
        first = position(column.name, labels, reference, "reference")
    order = [first, *(code for code in range(len(labels)) if code != first)]
    return Treatment(
        column.name, np.argsort(order).astype(np.int32)[codes], [labels[c] for c in order]
    )


def read_weights(column: Column) -> np.ndarray:
    """Sampling weights whose positive entries average one."""
    if column.labels is not None:
        raise DataError(f"The weights {column.name!r} are labels. Make the column numeric.")
    if negative := int((column.values < 0).sum()):
        raise DataError(
            f"The weights {column.name!r} are negative in {negative:,} rows. Correct them."
        )
    if not column.values.any():
        raise DataError(f"The weights {column.name!r} are all zero. Check the column.")
    relative = column.values / column.values.max()
    return relative / relative[relative > 0].mean()


def read_clusters(column: Column) -> np.ndarray:
    """Clusters numbered in order of appearance, so that their spelling cannot move the folds."""
    column.check_labels()
    return by_appearance(column.levels()[0])


def by_appearance(codes: np.ndarray) -> np.ndarray:
    """Codes, renumbered from zero in the order in which they first appear."""
    return pd.factorize(codes)[0].astype(np.int32)
