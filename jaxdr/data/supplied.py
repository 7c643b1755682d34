"""Nuisances that come from the caller: predictions made elsewhere, or a known propensity."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxdr.data.errors import DataError, listing
from jaxdr.data.frame import Frame
from jaxdr.data.roles import Treatment, position


def as_repeats(predictions: Any, frame: Frame) -> list[pd.DataFrame]:
    """One frame of predictions per repeat, in the order of the data's rows."""
    if predictions is None:
        return []
    frames = predictions if isinstance(predictions, list | tuple) else [predictions]
    if not frames or not all(isinstance(one, pd.DataFrame) for one in frames):
        raise TypeError("predictions must be a pandas DataFrame, or a list with one per repeat.")
    return [frame.align(one, "predictions") for one in frames]


def read_predictions(
    frames: list[pd.DataFrame], layout: dict[str, list[str]]
) -> dict[str, np.ndarray]:
    """`[repeats, k, n]` for each nuisance of the layout that is supplied."""
    known = ["fold", *(column for columns in layout.values() for column in columns)]
    for one in frames:
        if unknown := [column for column in one.columns if column not in known]:
            raise DataError(
                f"The predictions have the unknown columns {listing(unknown)}. Name them as "
                f"fit.predictions() does: {listing(known, 20)}."
            )
        if not one.columns.is_unique:
            repeated = one.columns[one.columns.duplicated()]
            raise DataError(f"The predictions repeat the columns {listing(repeated)}. Keep one.")
    supplied = {}
    for name, columns in layout.items():
        if not any(column in one for one in frames for column in columns):
            continue
        # Of two arms, one propensity gives the other.
        needed = 1 if name == "propensity" and len(columns) == 2 else len(columns)
        for one in frames:
            if sum(column in one for column in columns) < needed:
                absent = [column for column in columns if column not in one]
                raise DataError(
                    f"The predictions lack {listing(absent)}. Give all or none of {name}."
                )
        supplied[name] = np.array(
            [
                [
                    _numbers(one[c]) if c in one else 1 - _numbers(one[columns[1 - k]])
                    for k, c in enumerate(columns)
                ]
                for one in frames
            ]
        )
    return supplied


def _numbers(series: pd.Series) -> np.ndarray:
    values = pd.to_numeric(series, errors="coerce").to_numpy(float, na_value=np.nan)
    if bad := int((~np.isfinite(values)).sum()):
        raise DataError(
            f"The predictions {series.name!r} are missing or not finite numbers in {bad:,} rows. "
            "Every row needs a prediction, for every arm."
        )
    return values


def check_chances(values: np.ndarray, what: str, sum_to_one: bool = False) -> None:
    """Refuse `[repeats, k, n]` values that cannot be probabilities."""
    if values.min() < 0 or values.max() > 1:
        raise DataError(
            f"{what} must be probabilities, but run from {values.min():.4g} to {values.max():.4g}. "
            "Give values between 0 and 1."
        )
    if sum_to_one and abs(values.sum(1) - 1).max() > 1e-4:
        raise DataError(f"{what} do not sum to one over the arms. Check which column is which.")


def propensity_columns(propensity: Any) -> list[str]:
    """The columns of the data that a known propensity names."""
    parts = propensity.values() if isinstance(propensity, Mapping) else [propensity]
    return [part for part in parts if isinstance(part, str)]


def read_propensity(propensity: Any, frame: Frame, treatment: Treatment) -> np.ndarray:
    """`[1, arms, n]` from a number or column per arm; with two arms, the second one's is enough."""
    labels = treatment.labels

    def values(part: Any) -> np.ndarray:
        if isinstance(part, str):
            if frame[part].labels is not None:
                raise DataError(f"The propensity {part!r} holds labels. Make the column numeric.")
            return frame[part].values
        if np.ndim(part):
            raise TypeError("propensity must be a number or a column's name, or a dict of them.")
        if pd.isna(part):
            raise DataError(f"The propensity {propensity!r} is missing. Give a probability.")
        return np.full(len(frame), part, float)

    given = propensity if isinstance(propensity, Mapping) else {labels[1]: propensity}
    by_arm = {
        labels[position(treatment.name, labels, arm, "propensity: arm")]: part
        for arm, part in given.items()
    }
    absent = [label for label in labels if label not in by_arm]
    if len(by_arm) < len(given) or len(absent) > (len(labels) == 2):
        raise DataError(
            f"propensity needs an entry for each arm of {treatment.name!r}: give a dict with the "
            f"keys {listing(labels, 20)}."
        )
    known = {label: values(part) for label, part in by_arm.items()}
    chances = np.array([[known.get(label, 1 - sum(known.values())) for label in labels]])
    check_chances(chances, f"The propensities {propensity!r}", sum_to_one=True)
    if impossible := int((~(chances > 0)).any(1).sum()):
        raise DataError(
            f"Under the propensity {propensity!r}, {impossible:,} rows had no chance of some arm, "
            "so they say nothing of the effect. Drop those rows."
        )
    return chances
