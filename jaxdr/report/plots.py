"""Plots of tables. Each takes axes, or makes them, and returns them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes

AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}  # `$` in a label stays text
GUIDE: dict[str, Any] = {"color": "0.6", "linewidth": 0.8, "zorder": 0}
MOST_COVARIATES = 40
NAMES = {
    "ate": "Average effect",
    "att": "Effect on the treated",
    "atc": "Effect on the controls",
    "ato": "Effect in the overlap population",
}


def _axes(ax: Axes | None, rows: int = 9) -> Axes:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            "Plots need matplotlib. Run `pip install matplotlib`, or install jaxdr with its "
            '"plots" extra.'
        ) from None
    ax = pyplot.subplots(figsize=(6.4, min(1.2 + 0.3 * rows, 40)), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _legend(ax: Axes, handles: list[Any], labels: list[str], **options: Any) -> None:
    legend = ax.legend(handles, labels, frameon=False, **options)
    for text in (*legend.get_texts(), legend.get_title()):
        text.set(**AS_TYPED)


def _effects(table: pd.DataFrame, estimand: str | None = None) -> pd.DataFrame:
    """The rows of one estimand; by default the differences or slopes."""
    kinds = table["estimand"].str.removesuffix("_trimmed")
    chosen = table[kinds.isin([*NAMES, "effect"] if estimand is None else [estimand])]
    if chosen.empty:
        raise ValueError(f"The table has no {estimand!r}; it has {', '.join(kinds.unique())}.")
    return chosen


def _title(table: pd.DataFrame) -> str:
    kinds = table["estimand"].unique()
    if len(kinds) > 1:
        return "Effect"
    kind = kinds[0].removesuffix("_trimmed")
    return NAMES.get(kind, kind.replace("_", " ").capitalize()) + " (trimmed)" * (kind != kinds[0])


def _labels(table: pd.DataFrame) -> list[str]:
    """Each row's method, and whatever else tells the rows apart."""
    optional = ("estimand", "term", "group", "clip", "trim", "repeat")
    columns = ["method", *(c for c in optional if c in table and table[c].nunique() > 1)]
    return [
        ", ".join(str(v) for v in row if not pd.isna(v))
        for row in table[columns].astype(object).to_numpy()
    ]


def forest(fits: Mapping[str, Any], ax: Axes | None = None, estimand: str | None = None) -> Axes:
    """Estimates and intervals of several fits, or of their tables, by name.

    `estimand` picks rows other than the effects, such as `"risk_ratio"` or `"mean"`.
    """
    tables = [
        _effects(fit if isinstance(fit, pd.DataFrame) else fit.table(), estimand)
        for fit in fits.values()
    ]
    table = pd.concat(tables)
    names = [name for name, one in zip(fits, tables, strict=True) for _ in range(len(one))]
    ax = _axes(ax, len(table))
    places, colours = (
        -np.arange(len(table)),
        [f"C{code}" for code in pd.factorize(np.array(names))[0]],
    )
    ax.hlines(places, table["lower"], table["upper"], colors=colours)
    ax.scatter(table["estimate"], places, c=colours, zorder=3)
    labels = [
        f"{name}: {label}" if name else label
        for name, one in zip(fits, tables, strict=True)
        for label in _labels(one)
    ]
    ax.set_yticks(places, labels, **AS_TYPED)
    ax.set_ylim(0.4 - len(table), 0.6)
    if is_ratio := estimand in ("risk_ratio", "odds_ratio"):
        ax.set_xscale("log")
        for set_format in (ax.xaxis.set_major_formatter, ax.xaxis.set_minor_formatter):
            set_format("{x:g}")
    if estimand != "mean":
        ax.axvline(float(is_ratio), **GUIDE)
    ax.set_xlabel(_title(table))
    return ax


def along(table: pd.DataFrame, column: str, label: str, ax: Axes | None = None) -> Axes:
    """Effects and their bands against one of the table's columns; a noted row gets a cross."""
    ax, table = _axes(ax), _effects(table).sort_values(column, kind="stable")
    lines, names = [], []
    for name, rows in table.groupby(np.array(_labels(table)), sort=False):
        (line,) = ax.plot(rows[column], rows["estimate"], marker="o" if len(rows) == 1 else None)
        colour = line.get_color()
        sound = rows["note"] == "" if "note" in rows else None
        ax.fill_between(rows[column], rows["lower"], rows["upper"], sound, color=colour, alpha=0.15)
        lines.append(line)
        names.append(name)
    if "note" in table and len(noted := table[table["note"] != ""]):
        lines += ax.plot(noted[column], noted["estimate"], "kx", markersize=4)
        names.append("unreliable: see the table's note")
    _legend(ax, lines, names)
    ax.set_xlabel(label, **AS_TYPED)
    ax.set_ylabel(_title(table))
    return ax


def overlap(chances: dict[Any, np.ndarray], treatment: Any, arm: Any, ax: Axes | None) -> Axes:
    """Histograms of one arm's propensity among the rows of each arm."""
    ax, edges = _axes(ax), np.linspace(0, 1, 51)
    shares = (np.histogram(values, edges)[0] / len(values) for values in chances.values())
    steps = [ax.stairs(share, edges, fill=True, alpha=0.45) for share in shares]
    _legend(ax, steps, [f"{treatment} = {label}" for label in chances])
    ax.set_xlabel(f"Propensity: the chance of {treatment} = {arm}", **AS_TYPED)
    ax.set_ylabel("Share of the arm")
    ax.set_xlim(0, 1)
    return ax


def balance(table: pd.DataFrame, ax: Axes | None) -> Axes:
    """The least balanced covariates, each by its largest difference over the arms."""
    worst = table.set_index("covariate")[["before", "after"]].abs().groupby(level=0).max()
    worst = worst.loc[worst.max(axis=1).nlargest(MOST_COVARIATES).index].sort_values("before")
    ax, places = _axes(ax, len(worst)), np.arange(len(worst))
    before = ax.scatter(worst["before"], places, facecolors="none", edgecolors="C1")
    after = ax.scatter(worst["after"], places, color="C0")
    ax.axvline(0.1, linestyle="--", **GUIDE)
    ax.set_yticks(places, worst.index, **AS_TYPED)
    ax.set_xlabel("Absolute standardised mean difference")
    ax.set_xlim(left=0)
    _legend(ax, [before, after], ["Before weighting", "After weighting"], loc="lower right")
    return ax


def errors(draws: pd.DataFrame, coverage: pd.Series, ax: Axes | None) -> Axes:
    """Each method's errors over a simulation's replicates, labelled with its coverage."""
    ax, steps = _axes(ax), []
    error = (draws["estimate"] - draws["truth"])[~draws["failed"]]
    low, high = np.quantile(error, [0.002, 0.998]) if len(error) else (-1, 1)
    edges = np.linspace(low, high, 41)
    for method in coverage.index:
        counts = np.histogram(error[draws["method"] == method], edges)[0]
        steps.append(ax.stairs(counts, edges, linewidth=1.5))
    ax.axvline(0, **GUIDE)
    _legend(ax, steps, [f"{method}: covers {share:.1%}" for method, share in coverage.items()])
    ax.set_xlabel("Estimate minus truth")
    ax.set_ylabel("Replicates")
    return ax
