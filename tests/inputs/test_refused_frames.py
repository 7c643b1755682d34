"""Ambiguous or hopeless frames are refused before any fitting, with the column, cause and fix."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from inputs.frames import (
    COVARIATES,
    ROWS,
    Untouchable,
    cases,
    clean,
    every_entry,
    recoded,
    refusal,
    run,
    with_cell,
)

every_library = cases(
    "store",
    {
        "pandas": lambda data: data,
        "object": lambda data: data.astype(object),
        "nullable": lambda data: data.convert_dtypes(),
        "arrow-backed": lambda data: pa.table(data).to_pandas(types_mapper=pd.ArrowDtype),
        "polars": pl.from_pandas,
        "arrow": pa.table,
    },
)


def refused_covariate(entry, values, *words, store=lambda data: data):
    data = store(clean().assign(extra=values))
    return refusal(entry, data, "extra", *words, covariates=[*COVARIATES, "extra"])


@every_entry
def test_the_learner_of_these_tests_would_notice_a_fit(entry):
    with pytest.raises(AssertionError, match="was fitted"):
        run(entry, clean(), learner=Untouchable())


@every_entry
@every_library
@pytest.mark.parametrize("column", ["smokes", "a", "died"])
def test_labels_that_differ_by_case(entry, store, column):
    data = recoded(column, "no", "yes")
    data.loc[5, column] = "Yes"
    refusal(entry, store(data), repr(column), "'Yes', 'yes'", "'category'", outcome="died")


NUMBERS_AS_TEXT = {
    "decimal commas": ["1,5", "12", "."],
    "digits": ["1", "2", "3"],
    "money": ["$1,200", "-$5", "3 400 €", "refused"],
    "percentages": ["5%", "10 %", "12.5%"],
    "mostly unknown": ["n/a"] * 20 + ["1.5", "2", "1e-3"],
    "many excuses": ["1", "2"] * 10 + ["refused", "unknown", "skipped"],
    "units": [f"{weight} kg" for weight in range(50, 90)],
    "below detection": ["<0.5", "0.7", "1.2"],
}


@every_entry
@every_library
@cases("cells", NUMBERS_AS_TEXT)
def test_text_that_is_mostly_numbers(entry, store, cells):
    refused_covariate(entry, np.resize(cells, ROWS), "to_numeric", "'category'", store=store)


@every_entry
@pytest.mark.parametrize("column", ["x", "y"])
def test_a_word_among_numbers_is_shown(entry, column):
    refusal(entry, with_cell(column, "unknown"), repr(column), "'unknown'", "to_numeric")


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%y", "%Y-%m-%d %H:%M"])
def test_dates_as_text(form):
    days = pd.to_datetime(18_000 + np.arange(ROWS) % 20, unit="D")
    refused_covariate("treatment_effect", days.strftime(form), "to_datetime", "'category'")


def test_dates_among_a_spreadsheets_serial_numbers():
    cells = [*pd.date_range("2020", periods=5).date, 44_000] * (ROWS // 6)
    refused_covariate("treatment_effect", cells, "'44000'", "to_datetime")


@every_entry
@every_library
@pytest.mark.parametrize("visits", [1, 3])
def test_ids_among_the_covariates(entry, store, visits):
    ids = [f"P{row // visits:04}" for row in range(ROWS)]
    refused_covariate(entry, ids, "looks like an id", "cluster=", store=store)


@every_entry
@every_library
@pytest.mark.parametrize("column", ["x", "age", "region", "a"])
def test_gaps(entry, store, column):
    data = store(with_cell(column, None, rows=(0, 7)))
    refusal(entry, data, f"{column!r} (2 of 240 rows)", "Missing", "dropna")


@every_entry
def test_gaps_of_every_kind_are_listed_together(entry):
    data = with_cell("region", "  ").assign(
        day=pd.to_datetime(with_cell("day", None)["day"], unit="D"),
        smokes=with_cell("smokes", None)["smokes"].astype("category"),
        x=np.nan,
    )
    refusal(entry, data, "'region' (1 ", "'day' (1 ", "'smokes' (1 ", "'x' (240 ", "impute")


@every_library
def test_gaps_in_a_category(store):
    data = store(with_cell("region", None).astype({"region": "category"}))
    refusal("treatment_effect", data, "'region' (1 of 240 rows)")


def test_gaps_in_very_many_columns_give_a_short_message():
    extra = pd.DataFrame(np.nan, range(ROWS), [f"c{k}" for k in range(200)])
    refusal("treatment_effect", clean().join(extra), "180 more", covariates=extra.columns)


@pytest.mark.parametrize("entry", ["partially_linear", "instrumental"])
def test_gaps_in_the_outcome_of_a_slope(entry):
    refusal(entry, with_cell("y", None), "outcome 'y' (1 of 240 rows)")


@every_entry
@pytest.mark.parametrize("mark", ["nan", ".", "NA"])
def test_a_gap_written_as_text_is_not_an_arm(entry, mark):
    data = with_cell("a", mark, rows=range(30)).astype({"a": str})
    refusal(entry, data, "'a'", repr(mark))
    refusal(entry, data, "'a'", repr(mark), reference="0")
    refusal(entry, recoded("died", "1", mark), "'died'", repr(mark), outcome="died")


@every_entry
@every_library
@pytest.mark.parametrize("column", ["y", "a", "x", "w"])
def test_infinity(entry, store, column):
    with np.errstate(invalid="ignore"):
        data = store(with_cell(column, -np.inf))
    refusal(entry, data, "Infinite", f"{column!r} (1 of 240 rows)", "correct", weights="w")


@every_entry
@every_library
@pytest.mark.parametrize(
    ("options", "nearest"),
    [
        ({"covariates": ["x", "regoin"]}, "region"),
        ({"outcome": "Died "}, "died"),
        ({"treatment": "A"}, "a"),
        ({"cluster": "sites"}, "site"),
    ],
)
def test_a_misspelt_column(entry, store, options, nearest):
    refusal(entry, store(clean()), f"Did you mean {nearest!r}?", **options)


@every_entry
def test_columns_that_cannot_be_told_or_reached(entry):
    data = clean()
    refusal(entry, data.set_index("age"), "'age'", "reset_index")
    refusal(entry, pd.concat([data, data["x"]], axis=1), "2 columns named 'x'")
    refusal(entry, data, "'a'", "treatment", "covariate", covariates=["x", "a"])
    refusal(entry, data, "'y'", "outcome", "covariate", covariates=["x", "y"])


@every_entry
@every_library
def test_no_rows(entry, store):
    refusal(entry, store(clean()[:0]), "no rows")


@every_entry
def test_one_arm_or_one_outcome(entry):
    refusal(entry, clean().query("a == 1"), "treatment 'a'", "filtered")
    refusal(entry, clean().assign(y=2.5), "outcome 'y'", "does not vary", "2.5")
    refusal(entry, clean().assign(y=np.nan), "outcome 'y'")


@every_entry
def test_an_arm_smaller_than_the_fold_count(entry):
    data = clean().assign(a=np.arange(ROWS) < 4)
    refusal(entry, data, "'a'", "False: 236, True: 4", "5 folds", "fewer folds")


GIVEAWAYS = {
    "copy": lambda d: d["a"],
    "in words": lambda d: d["a"].map({0: "placebo", 1: "drug"}),
    "dose": lambda d: d["a"] * d["age"],
    "ward": lambda d: (2 * d["smokes"] + d["a"]).map(dict(enumerate("pqrs"))),
}


@every_entry
@cases("giveaway", GIVEAWAYS)
def test_a_covariate_that_determines_the_treatment(entry, giveaway):
    refused_covariate(entry, giveaway(clean()), "treatment 'a'", "Remove it")


@every_entry
def test_rows_without_weight_do_not_hide_such_a_covariate(entry):
    data = with_cell("w", 0, rows=range(20))
    data["extra"] = (data["a"] * data["age"]).where(data["w"] > 0, data["age"])
    refusal(entry, data, "'extra' determines", covariates=["x", "extra"], weights="w")


@every_entry
def test_a_covariate_that_copies_the_outcome(entry):
    refused_covariate(entry, 1e9 - 3 * clean()["y"], "copy of the outcome 'y'")


def test_a_covariate_that_is_the_outcome_with_its_gaps_filled():
    data = with_cell("y", None, rows=range(20)).assign(filled=lambda d: d["y"].fillna(0))
    refusal("treatment_effect", data, "'filled' is a copy", covariates=["x", "filled"])


def test_instruments_that_add_nothing():
    data = clean().assign(z2=lambda d: 1 - d["z"], one=1)
    refusal("instrumental", data, "'z2' is a copy of the instrument", covariates=["x", "z2"])
    refusal("instrumental", data, "'z', 'z2'", "Leave it out", instruments=["z", "z2"])
    refusal("instrumental", data, "instrument 'one' does not vary", instruments="one")


@every_library
@pytest.mark.parametrize("column", ["w", "age"])
def test_a_continuous_treatment(store, column):
    words = (repr(column), "partially_linear")
    refusal("treatment_effect", store(clean()), *words, treatment=column, covariates=["x"])


@every_entry
def test_labels_without_a_natural_order_must_be_named(entry):
    refusal(entry, recoded("a", "untreated", "treated"), "'a'", "sign", "reference=")
    refusal(entry, recoded("died", "alive", "dead"), "'died'", "event=", outcome="died")
    refusal(entry, recoded("a", "no", "yes"), "reference='No'", "'no', 'yes'", reference="No")
    refusal(entry, clean(), "event=", "'y'", event=1)
    refusal(entry, clean(), "'region' has 3 labels", outcome="region", covariates=["x"])


@every_entry
@every_library
@pytest.mark.parametrize("cell", [[1, 2], {"k": 1, "m": 2}], ids=["list", "struct"])
def test_several_values_in_a_cell(entry, store, cell):
    refused_covariate(entry, [cell] * ROWS, "one value a cell", store=store)


def test_complex_numbers():
    refused_covariate("treatment_effect", clean()["x"] * 1j, "complex")


@pytest.mark.parametrize("store", [pd.DataFrame.to_numpy, dict, pl.LazyFrame, lambda d: d["y"]])
def test_data_that_is_no_frame(store):
    refusal("treatment_effect", store(clean()), "data frame", error=TypeError)


@every_entry
@pytest.mark.parametrize("kind", [pd.Series, pl.Series, np.array])
@pytest.mark.parametrize("argument", ["weights", "cluster", "covariates"])
def test_values_in_place_of_a_name(entry, kind, argument):
    refusal(entry, clean(), "by name", error=TypeError, **{argument: kind(np.ones(ROWS))})


def test_names_that_can_be_read_only_once():
    refusal("treatment_effect", clean(), "a list", error=TypeError, covariates=iter(COVARIATES))
