"""What jaxdr raises and warns, and the limits past which it refuses a job."""

from collections.abc import Iterable
from typing import Any

LIMITS = {
    "rows": 100_000_000,
    "encoded columns": 10_000,
    "cells (rows times encoded columns)": 2_000_000_000,
    "arms": 100,
    "folds": 1_000,
    "repeats": 10_000,
    "groups": 500,
    "points": 10_000,
    "replicates": 100_000_000,
}


class DataError(ValueError):
    """The data cannot be analysed as asked. The message names the cause and the fix."""


class OverlapWarning(UserWarning):
    """Some kinds of rows are almost never seen in one arm, so the estimate extrapolates."""


class InferenceWarning(UserWarning):
    """An interval may be wrong: a fit did not converge, or clusters or instruments fall short."""


def check_limit(what: str, count: int, fix: str) -> None:
    """Refuse a count past its limit."""
    if count > LIMITS[what]:
        raise DataError(f"{count:,} {what} is past the limit of {LIMITS[what]:,}. {fix}")


def listing(values: Iterable[Any], most: int = 8) -> str:
    """Some values, quoted, for a message."""
    given = list(values)
    rest = f" and {len(given) - most:,} more" if len(given) > most else ""
    return ", ".join(map(repr, given[:most])) + rest
