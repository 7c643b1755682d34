"""Frames as people keep them give the result of the clean frame."""

import datetime
import html
import re
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from inputs.frames import (
    COVARIATES,
    ROWS,
    assert_as_clean,
    cases,
    clean,
    every_entry,
    expected,
    figures,
    printed,
    recoded,
    run,
)
from matplotlib.figure import Figure
from matplotlib.text import Text

TWO_LEVELS = {
    "bool": (False, True, bool),
    "object bool": (False, True, object),
    "nullable bool": (False, True, "boolean"),
    "arrow bool": (False, True, "bool[pyarrow]"),
    "float": (0.0, 1.0, float),
    "1 and 2": (1, 2, "Int8"),
    "digits": ("0", "1", "str"),
    "digits that sort wrongly": ("9", "10", object),
    "yes and no": ("no", "yes", "str"),
    "capitals": ("N", "Y", "string[python]"),
    "spreadsheet": ("FALSE", "TRUE", pd.ArrowDtype(pa.string())),
    "bytes": (b"no", b"yes", object),
    "stray spaces": (" No", "Yes\u00a0", object),
    "unused category": ("no", "yes", pd.CategoricalDtype(["yes", "unsure", "no"])),
    "ordered backwards": (0, 1, pd.CategoricalDtype([1, 0], ordered=True)),
}


@every_entry
@cases("coding", TWO_LEVELS)
def test_any_coding_of_two_levels(entry, coding):
    *labels, dtype = coding
    names = ("died", "a", "z", "smokes")
    data = clean().assign(**{name: recoded(name, *labels, dtype=dtype)[name] for name in names})
    assert_as_clean(entry, data, shared={"outcome": "died"})


@every_entry
def test_named_labels_and_the_printed_direction(entry):
    data = recoded("a", "untreated", "treated")
    data["died"] = recoded("died", "survived", "died")["died"]
    data["z"] = recoded("z", "not invited", "invited")["z"]
    shared = {"outcome": "died"}
    # The instrument is coded the other way round, so the solver's own tolerance shows.
    fit = assert_as_clean(entry, data, 1e-7, shared, reference="untreated ", event="died")
    assert "a = treated rather than untreated" in printed(fit)
    assert "died = died" in printed(fit)
    flipped = run(entry, data, reference="treated", event="died", **shared)
    np.testing.assert_allclose(figures(flipped)[:, 0], -figures(fit)[:, 0], rtol=1e-6)


@every_entry
def test_one_label_typed_in_several_ways(entry):
    data, odd = recoded("region", "Côte Nord", "north", "west"), np.arange(ROWS) % 2 == 1
    data["region"] = data["region"].mask(odd, data["region"].str.replace("ô", "o\u0302") + " ")
    data["region"] = data["region"].mask(odd, data["region"].str.replace(" N", "  N"))
    data["a"] = data["a"].astype(object).mask(odd, data["a"].astype(str))
    assert_as_clean(entry, data)


def test_an_instrument_with_any_two_numbers_is_binary():
    assert_as_clean("instrumental", recoded("z", -1, 1))


def test_a_dose_of_two_sizes_keeps_its_unit_unless_one_is_the_reference():
    data = recoded("a", 0, 10)
    assert_as_clean("partially_linear", data, reference=0)
    slope = figures(run("partially_linear", data))[0, 0]
    assert slope == pytest.approx(expected("partially_linear")[0, 0] / 10, rel=0.05)


def typed():
    data = clean()
    return data.assign(smokes=data["smokes"] == 1, day=pd.to_datetime(data["day"], unit="D"))


def arrow_backed(data):
    return pa.table(data).to_pandas(types_mapper=pd.ArrowDtype)


def with_column(name, change):
    return lambda data: data.assign(**{name: change(data[name])})


def in_polars(*changes):
    return lambda data: pl.from_pandas(data).with_columns(*changes)


def chunked(data):
    return pa.concat_tables([pa.table(data[:100]), pa.table(data[100:])])


as_category = with_column("region", lambda c: c.astype("category"))
STORAGE = {
    "typed": lambda data: data,
    "object": lambda data: data.astype(object),
    "numpy scalars": with_column("age", lambda c: pd.Series(list(c.to_numpy()), dtype=object)),
    "nullable": lambda data: data.convert_dtypes(),
    "arrow-backed": arrow_backed,
    "arrow-backed dictionary": lambda data: arrow_backed(as_category(data)),
    "arrow-backed dates": with_column("day", lambda c: c.astype("date32[pyarrow]")),
    "category": as_category,
    "digit category": with_column(
        "region", lambda c: pd.Categorical(pd.factorize(c)[0].astype(str))
    ),
    "integer category": with_column("region", lambda c: pd.Categorical(pd.factorize(c)[0])),
    "intervals": with_column("region", lambda c: pd.cut(pd.factorize(c)[0], 3)),
    "small types": lambda data: data.astype({"age": "uint8", "a": "int8", "z": "float16"}),
    "sparse": lambda data: data.astype({"smokes": "Sparse[bool]", "age": "Sparse[int]"}),
    "decimal": with_column("age", lambda c: c.map(Decimal)),
    "decimal among ints": with_column("age", lambda c: [Decimal(v) if v % 2 else v for v in c]),
    "date objects": with_column("day", lambda c: c.dt.date),
    "time zone": with_column("day", lambda c: c.dt.tz_localize("Asia/Tokyo")),
    "nanoseconds": with_column("day", lambda c: c.astype("datetime64[ns]")),
    "period": with_column("day", lambda c: c.dt.to_period("D")),
    "duration": with_column("day", lambda c: c - c.min()),
    "polars": in_polars(),
    "polars categorical": in_polars(pl.col("region").cast(pl.Categorical)),
    "polars enum": in_polars(pl.col("region").cast(pl.Enum(["west", "south", "north", "east"]))),
    "polars date and decimal": in_polars(
        pl.col("day").cast(pl.Date), pl.col("age").cast(pl.Decimal(10, 2))
    ),
    "polars time zone": in_polars(pl.col("day").dt.replace_time_zone("Asia/Tokyo")),
    "arrow": pa.table,
    "arrow in chunks": chunked,
    "arrow dictionary in chunks": lambda data: chunked(as_category(data)),
}


@every_entry
@cases("store", STORAGE)
def test_any_storage(entry, store):
    assert_as_clean(entry, store(typed()))


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Enum(["west", "north", "east"])])
def test_polars_needs_no_pyarrow(dtype, monkeypatch):
    data = pl.from_pandas(typed()).with_columns(pl.col("region").cast(dtype))

    def absent(*args, **kwargs):
        raise ModuleNotFoundError("pyarrow")

    monkeypatch.setattr(pl.Series, "to_arrow", absent)
    assert_as_clean("treatment_effect", data)


@every_entry
def test_text_equals_indicators_made_by_hand(entry):
    data = pd.get_dummies(clean(), columns=["region"])
    assert_as_clean(entry, data, covariates=[*COVARIATES[:-1], *data.filter(like="region_")])


LABELS = {
    "ordinals": ("1st", "2nd", "3rd"),
    "doses": ("5 mg", "10 mg", "20 mg"),
    "bands": ("18-25", "26-40", "41+"),
    "open bands": ("<18", "18-65", ">65"),
    "one plain number": ("0", "1-5", "6+"),
    "prices": ("$0-$10", "$10-$50", "$50+"),
    "codes": ("E11.9", "I10", "4A"),
    "gap words": ("NA", "None", "nan"),
    "times": tuple(datetime.time(hour) for hour in (8, 12, 18)),
}


@cases("labels", LABELS)
def test_labels_with_digits_are_not_taken_for_numbers(labels):
    assert_as_clean("treatment_effect", recoded("region", *labels))


def test_labels_that_differ_by_case_are_kept_apart_in_a_category():
    assert_as_clean("treatment_effect", recoded("region", "AA", "Aa", "aa", dtype="category"))


@pytest.mark.parametrize(
    ("labels", "dtype"),
    [
        (["low", "mid", "high"], pd.CategoricalDtype(["low", "mid", "high"], ordered=True)),
        (["5", "10", "100"], "category"),
    ],
)
def test_subgroups_come_in_their_natural_order(labels, dtype):
    fit = run("treatment_effect", recoded("region", *labels, dtype=dtype))
    assert fit.table(by="region")["group"].unique().tolist() == labels


INDEXES = {
    "reversed": pd.RangeIndex(ROWS)[::-1],
    "text": pd.Index([f"p{row}" for row in range(ROWS)], name="id"),
    "duplicates": pd.Index(np.arange(ROWS) % 7),
    "dates": pd.date_range("2020", periods=ROWS),
    "with gaps": pd.Index([np.nan, 1.5] * (ROWS // 2)),
    "multi": pd.MultiIndex.from_product([range(ROWS // 4), list("abcd")]),
    "multi with duplicates": pd.MultiIndex.from_arrays([np.arange(ROWS) % 2] * 2),
}


@every_entry
@cases("index", INDEXES)
def test_any_index(entry, index):
    data = clean().set_axis(index)
    predictions = assert_as_clean(entry, data).predictions()
    pd.testing.assert_index_equal(predictions.index, index)
    assert_as_clean(entry, data, predictions=predictions)


@every_entry
def test_names_that_are_not_text(entry):
    data = clean()
    number = {name: place for place, name in enumerate(data)}
    names = {"outcome": number["y"], "treatment": number["a"]}
    if entry == "instrumental":
        names["instruments"] = number["z"]
    covariates = [number[name] for name in COVARIATES]
    assert_as_clean(entry, data.rename(columns=number), covariates=covariates, **names)


@pytest.mark.parametrize("kind", [tuple, set, pd.Index, np.array, lambda names: names * 2])
def test_any_collection_of_names(kind):
    assert_as_clean("treatment_effect", clean(), covariates=kind(COVARIATES))


@every_entry
def test_columns_that_are_not_used_do_not_matter(entry):
    junk = pd.DataFrame({"notes": [[1]] * ROWS, "gaps": np.nan, "ratio": np.inf})
    assert_as_clean(entry, pd.concat([clean(), junk, junk], axis=1))


@every_entry
def test_dollars_and_offsets(entry):
    data = clean().eval("x = x * 1e8 + 1e9").eval("age = age + 1e9").eval("day = day * 1e-12")
    assert_as_clean(entry, data, rtol=1e-7)
    assert_as_clean(entry, data.eval("y = y + 1e9"), rtol=1e-5)


EXTRAS = {
    "constants": lambda d: {"zero": 0, "big": 1e9 + 0.1, "word": "same", "flag": True},
    "constant but for rounding": lambda d: {"one": (d["x"] + 0.3) / 3 * 3 / (d["x"] + 0.3)},
    "three copies": lambda d: {"x1": d["x"], "x2": -d["x"], "x3": d["x"] * 2.54},
    "copies with an offset": lambda d: {"x1": d["x"] + 1e9, "x2": 1e9 - d["x"] / 100},
    "a copy in single precision": lambda d: {"x1": (d["x"] * 2.2 + 150).astype("float32")},
    "a copy in words": lambda d: {"never": d["smokes"].map({0: "yes", 1: "no"})},
    "copies of labels": lambda d: {"r1": d["region"].str[::-1], "r2": d["region"].str.upper()},
    "one of the indicators": lambda d: {"east": d["region"] == "east"},
}


@every_entry
@cases("extras", EXTRAS)
def test_constants_and_copies_change_nothing(entry, extras):
    extra = extras(clean())
    assert_as_clean(entry, clean().assign(**extra), covariates=[*COVARIATES, *extra])
    assert_as_clean(entry, clean().assign(**extra), 1e-5, covariates=[*extra, *COVARIATES])


def with_empty_rows(data, filler=None):
    """Three empty rows: first, in the middle and last."""
    data = data.set_axis(np.delete(np.arange(ROWS + 3), [0, 100, ROWS + 2]))
    if filler is None:
        return data.reindex(range(ROWS + 3))
    return data.astype(object).reindex(range(ROWS + 3), fill_value=filler)


EMPTY_ROWS = {
    "nan": with_empty_rows,
    "nullable": lambda data: with_empty_rows(data.convert_dtypes()),
    "arrow-backed": lambda data: with_empty_rows(arrow_backed(as_category(data))),
    "object NA": lambda data: with_empty_rows(data, pd.NA),
    "blank text": lambda data: with_empty_rows(data, " "),
    "polars": lambda data: pl.from_pandas(with_empty_rows(as_category(data).convert_dtypes())),
    "arrow": lambda data: pa.table(with_empty_rows(as_category(data).convert_dtypes())),
}


@every_entry
@cases("pad", EMPTY_ROWS)
def test_empty_rows_are_left_out_and_counted(entry, pad):
    data = pad(typed())
    fit = assert_as_clean(entry, data)
    assert "3 empty rows" in printed(fit)
    assert fit.predictions().index.tolist() == with_empty_rows(clean()).dropna().index.tolist()
    assert_as_clean(entry, data, predictions=fit.predictions())


@every_entry
def test_labels_are_shown_as_typed(entry):
    names = {"y": "<b>cost</b> $x^$", "a": "a|b $_$", "z": "<b>z|$^$", "x": "$\\oops$ <b>|"}
    arms = ("<b>no|$^$", "$5 | $_ <b>")
    data = recoded("a", *arms).assign(region=recoded("region", "<b>", "|", "$^$")["region"])
    options = {"instruments": names["z"]} if entry == "instrumental" else {}
    fit = assert_as_clean(
        entry,
        data.rename(columns=names),
        outcome=names["y"],
        treatment=names["a"],
        covariates=[names["x"], *COVARIATES[1:]],
        reference=arms[0],
        **options,
    )
    page, report = fit._repr_html_(), fit.report()
    assert "<b>" not in page + report
    unescaped = html.unescape(re.sub(r"\\(\W|_)", r"\1", report))
    for label in (names["y"], names["a"], names["x"], *arms):
        assert label in printed(fit) and html.escape(label) in page and label in unescaped
    assert "$" not in report.replace("\\$", "")
    for block in report.split("\n\n"):
        if block.startswith("|"):
            assert len({line.replace("\\|", "").count("|") for line in block.splitlines()}) == 1

    plots = [
        (lambda ax: fit.plot(ax, by="region"), "$^$"),
        (lambda ax: fit.plot_curve(names["x"], ax), names["x"]),
    ]
    if entry == "treatment_effect":
        plots += [(fit.plot_overlap, arms[1]), (fit.plot_balance, names["x"])]
        plots += [(lambda ax: fit.plot(ax, estimand="mean"), arms[0])]
    for plot, label in plots:
        figure = Figure()
        plot(figure.subplots())
        figure.draw_without_rendering()  # these labels would fail to parse as mathematics
        assert any(label in text.get_text() for text in figure.findobj(Text))
