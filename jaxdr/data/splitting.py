"""How the rows are to be split, checked so that every fit will have what it needs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxdr.data.errors import DataError, check_limit
from jaxdr.data.frame import Frame
from jaxdr.data.roles import Treatment, by_appearance

ROW_REPEATS = 200_000  # by default, as many repeats as keep rows times repeats below this


@dataclass(frozen=True)
class Splitting:
    """Counts of folds and repeats, and the folds themselves if the caller gave them."""

    folds: int
    repeats: int
    given: np.ndarray | None = None  # [repeats, n]
    labels: np.ndarray | None = None  # the caller's name of each fold


def _whole_number(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise DataError(f"{name} must be a whole number, at least 1, not {value!r}.")
    check_limit(name, int(value), "Use fewer.")
    return int(value)


def read_splitting(frame: Frame, folds: Any, repeats: Any) -> Splitting:
    """`folds` is a count, or ids of shape `[n]` or `[repeats, n]`."""
    if repeats is not None:
        repeats = _whole_number(repeats, "repeats")
    if isinstance(folds, str):
        raise DataError(f"folds takes a count or the ids themselves: pass data[{folds!r}].")
    if not isinstance(folds, Iterable) or getattr(folds, "ndim", 1) == 0:
        count = _whole_number(folds, "folds")
        default = 1 if count == 1 else min(10, max(1, ROW_REPEATS // len(frame)))
        return Splitting(count, repeats or default)
    ids = _fold_ids(frame, folds)
    if repeats not in (None, _whole_number(len(ids), "repeats")):
        raise DataError(f"repeats={repeats}, but the folds hold {len(ids)}. Leave repeats out.")
    codes, labels = pd.factorize(ids.ravel(), sort=True)
    if (codes < 0).any():
        raise DataError(f"{(codes < 0).sum():,} fold ids are missing. Give every row a fold.")
    given = codes.reshape(ids.shape).astype(np.int32)
    return Splitting(_whole_number(len(labels), "folds"), len(ids), given, labels)


def _fold_ids(frame: Frame, folds: Any) -> np.ndarray:
    """`[repeats, n]` on the rows that are used."""
    if isinstance(folds, pd.Series):
        folds = [folds]
    if isinstance(folds, list | tuple) and all(isinstance(one, pd.Series) for one in folds):
        folds = [frame.align(one, "folds").to_numpy() for one in folds]
    try:
        ids = np.atleast_2d(folds)
    except ValueError:  # ragged, as pairs of training and test rows are
        ids = np.empty(0)
    if ids.ndim != 2 or ids.shape[1] not in (len(frame), len(frame.used)):
        found = f"have the shape {np.shape(folds)}" if np.ndim(ids) > 1 else "differ in length"
        raise DataError(
            f"The fold ids {found}, but the data has {len(frame.used):,} rows. Give each row the "
            "id of the fold in which it is held out, as [n] or [repeats, n]."
        )
    return ids if ids.shape[1] == len(frame) else ids[:, frame.used]


def check_splitting(
    splitting: Splitting,
    arms: Treatment | None,
    trainable: np.ndarray,
    clusters: tuple[Any, np.ndarray] | None,
) -> None:
    """Refuse folds that would split a cluster, stay empty, or leave a fit without an arm."""
    folds, given = splitting.folds, splitting.given
    units = trainable.sum() if clusters is None else len(pd.unique(clusters[1][trainable]))
    if units < max(folds, 2 if clusters else 3):
        what = "rows" if clusters is None else f"clusters in {clusters[0]!r}"
        raise DataError(
            f"Too few usable {what} ({units}) for {folds} folds. Use fewer folds, or more data."
        )
    if given is not None and clusters is not None:
        some_row = np.zeros(clusters[1].max() + 1, int)
        some_row[clusters[1]] = np.arange(len(trainable))
        if (given != given[:, some_row[clusters[1]]]).any():
            raise DataError(
                f"The given folds split clusters of {clusters[0]!r}, which would leak between "
                "training and scoring. Keep each cluster in one fold, or give a number of folds."
            )
    layouts = given if given is not None and folds > 1 else ()
    for repeat, ids in enumerate(layouts):
        if np.ptp(ids[trainable]) == 0:
            raise DataError(
                f"In repeat {repeat}, all usable rows are in one fold, which leaves none to train "
                "on. Spread them over the folds, or give a number of folds."
            )
    if arms is None:
        return
    counts = np.bincount(arms.codes[trainable], minlength=len(arms.labels))
    found = ", ".join(
        f"{label!r}: {count:,}" for label, count in zip(arms.labels, counts, strict=True)
    )
    if counts.min() < max(2, folds if given is None else 0):
        raise DataError(
            f"An arm of {arms.name!r} has too few usable rows for {folds} folds ({found}). Each "
            "needs two, and one per fold: use fewer folds, or merge or drop the small arm."
        )
    if clusters is not None:
        spread = clusters_per_arm(clusters[1][trainable], arms.codes[trainable])
        if spread.min() < 2:
            raise DataError(
                f"Arm {arms.labels[spread.argmin()]!r} of {arms.name!r} is in 1 of the {units} "
                f"clusters of {clusters[0]!r}, so its effect cannot be told from that cluster's. "
                "Each arm needs two clusters or more."
            )
    for repeat, ids in enumerate(layouts):
        cells = np.bincount((arms.codes * folds + ids)[trainable], minlength=len(counts) * folds)
        if (lumped := cells.reshape(-1, folds).max(1) == counts).any():
            raise DataError(
                f"In repeat {repeat}, all rows of arm {arms.labels[lumped.argmax()]!r} of "
                f"{arms.name!r} are in one fold ({found}), so a fit would lack that arm. Spread "
                "them over the folds, or give a number of folds."
            )


def clusters_per_arm(clusters: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """In how many clusters each arm is found."""
    arms = int(codes.max(initial=0)) + 1
    return np.bincount(pd.unique(clusters.astype(np.int64) * arms + codes) % arms, minlength=arms)


def strata_of_units(
    kinds: np.ndarray, trainable: np.ndarray, clusters: np.ndarray | None
) -> tuple[np.ndarray, int]:
    """The stratum of each row, or of each cluster, and how many there are.

    A cluster goes by its rarest kind of row, so that those reach every fold. Rows that train
    nothing come last, and leave the others' folds as they would be without them.
    """
    strata = np.zeros(len(kinds), np.int32)
    strata[trainable] = by_appearance(kinds[trainable])
    count = int(strata.max()) + 1
    if clusters is not None:
        spread = clusters_per_arm(clusters[trainable], strata[trainable])
        rarity = np.argsort(np.argsort(spread, kind="stable")).astype(np.int32)
        of_cluster = np.full(clusters.max() + 1, count, np.int32)
        np.minimum.at(of_cluster, clusters[trainable], rarity[strata[trainable]])
        return of_cluster, count + 1
    strata[~trainable] = count
    return strata, count + 1
