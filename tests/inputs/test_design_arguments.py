"""Weights, clusters, given folds, supplied nuisances and the limits."""

import tracemalloc
from contextlib import contextmanager

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from inputs.frames import (
    ROWS,
    assert_as_clean,
    cases,
    clean,
    every_entry,
    expected,
    figures,
    refusal,
    run,
    with_cell,
)

import jaxdr
from jaxdr.data.errors import LIMITS

FOLDS = np.arange(ROWS) % 5


@every_entry
def test_bad_weights(entry):
    refusal(entry, with_cell("w", -1), "'w'", "negative in 1 rows", weights="w")
    refusal(entry, with_cell("w", None), "weight 'w' (1 of 240", weights="w")
    refusal(entry, clean().assign(w=0), "'w'", "all zero", weights="w")
    refusal(entry, clean().astype({"w": str}), "'w'", "numeric", weights="w")
    refusal(entry, clean().assign(w=lambda data: data["a"]), "'a'", weights="w")
    refusal(entry, clean(), "one column", error=TypeError, weights=["w", "age"])


@every_entry
def test_equal_weights_are_no_weights(entry):
    assert_as_clean(entry, clean().assign(w=1e300), weights="w")


@every_entry
def test_bad_clusters(entry):
    data = clean()
    refusal(entry, with_cell("site", None), "cluster 'site' (1 of 240", cluster="site")
    refusal(entry, data.assign(site=1), "'site'", "(1)", cluster="site")
    refusal(entry, data, "'region'", "(3) for 5 folds", "fewer folds", cluster="region")
    refusal(entry, data.assign(a=data["site"] == 0), "'site'", "two clusters", cluster="site")
    refusal(entry, data, "split clusters of 'site'", cluster="site", folds=FOLDS)
    refusal(entry, data, "one column", error=TypeError, cluster=["site", "region"])


IDS = {
    "too long for a float": lambda site: site + 2**62,
    "digits": lambda site: site.astype(str).str.zfill(5),
    "fractions": lambda site: site / 7,
    "dates": lambda site: pd.to_datetime(site, unit="D"),
    "pairs": lambda site: list(zip(site // 5, site % 5, strict=True)),
}


@every_entry
@cases("ids", IDS)
def test_any_kind_of_cluster_id(entry, ids):
    data = clean()
    assert_as_clean(entry, data.assign(site=ids(data["site"])), shared={"cluster": "site"})


@every_entry
@pytest.mark.parametrize("name", ["folds", "repeats"])
@pytest.mark.parametrize("value", [0, -1, 2.5, True])
def test_counts_must_be_whole_and_positive(entry, name, value):
    refusal(entry, clean(), name, repr(value), "whole number", **{name: value})


BAD_FOLDS = {
    "too many": (ROWS + 1, "241 folds"),
    "a name": ("site", "data['site']"),
    "too short": (FOLDS[1:], "(239,)"),
    "transposed": (np.c_[FOLDS, FOLDS], "[repeats, n]"),
    "index pairs": ([(np.arange(200), np.arange(200, ROWS))] * 2, "held out"),
    "gaps": (np.where(FOLDS == 0, np.nan, FOLDS), "48 fold ids are missing"),
    "nullable gaps": (pd.Series(FOLDS, dtype="Int64").replace(0, pd.NA), "48 fold ids are missing"),
    "another index": (pd.Series(FOLDS, np.arange(ROWS) + 1), "index"),
    "nothing to train on": ([FOLDS, 0 * FOLDS], "In repeat 1"),
    "an arm in one fold": (np.where(clean()["a"], 0, FOLDS), "arm 1 of 'a'"),
}


@every_entry
@cases("bad", BAD_FOLDS)
def test_bad_folds(entry, bad):
    refusal(entry, clean(), bad[1], folds=bad[0])


def test_folds_that_leave_a_numeric_treatment_nothing_to_train_on():
    refusal("partially_linear", clean(), "In repeat 1", treatment="w", folds=[FOLDS, 0 * FOLDS])


@every_entry
def test_repeats_must_agree_with_the_folds(entry):
    refusal(entry, clean(), "repeats=3", "Leave repeats out", folds=FOLDS, repeats=3)


SHUFFLED = pd.Series(FOLDS).sample(frac=1, random_state=0)
GIVEN_FOLDS = {
    "list": FOLDS.tolist(),
    "from one": FOLDS + 1.0,
    "letters": np.array(list("abcde"))[FOLDS],
    "category": pd.Series(FOLDS, dtype="category"),
    "polars": pl.Series(FOLDS),
    "jax": jnp.asarray(FOLDS),
    "in another order": SHUFFLED,
    "a list of them": [SHUFFLED],
}


@every_entry
@cases("folds", GIVEN_FOLDS)
def test_given_folds_in_any_form(entry, folds):
    fit = run(entry, clean(), folds=folds)
    np.testing.assert_array_equal(figures(fit), figures(run(entry, clean(), folds=FOLDS)))
    np.testing.assert_array_equal(pd.factorize(fit.predictions()["fold"])[0], FOLDS)


@pytest.mark.parametrize("length", [ROWS, ROWS + 2])
def test_given_folds_may_cover_the_empty_rows_or_not(length):
    fit = run("treatment_effect", clean().reindex(range(ROWS + 2)), folds=np.resize(FOLDS, length))
    np.testing.assert_array_equal(fit.predictions()["fold"], FOLDS)


@every_entry
def test_predictions_are_paired_by_index_and_copied(entry):
    predictions = run(entry, clean()).predictions().sample(frac=1, random_state=0)
    fit = assert_as_clean(entry, clean(), predictions=predictions.convert_dtypes())
    assert_as_clean(entry, clean(), predictions=[predictions])
    predictions.iloc[:, 1:] = 0.5
    np.testing.assert_allclose(figures(fit, level=0.95), expected(entry), rtol=1e-9)


@every_entry
def test_bad_predictions(entry):
    data = clean()
    good = run(entry, data).predictions()
    last = good.columns[-1]

    def refused(predictions, *words, **options):
        refusal(entry, data, *words, predictions=predictions, **options)

    refused(good[1:], "index", "239 rows")
    refused(good.set_axis(good.index + 1), "index")
    refused(good.set_axis(good.index // 2), "index")
    refused(good.set_axis(pd.MultiIndex.from_arrays([good.index] * 2)), "index")
    refused(good.rename(columns={last: "guess"}), "'guess'", repr(last))
    refused(pd.concat([good, good[last]], axis=1), repr(last), "Keep one")
    for value in (np.nan, np.inf, "high"):
        refused(good.assign(**{last: value}), repr(last), "240 rows")
    refused([good, good.drop(columns=last)], repr(last))
    refused([good, good], "repeats", repeats=3)
    refused(good.to_numpy(), "DataFrame", error=TypeError)


def test_predicted_propensities_must_be_probabilities():
    def refused(columns, *words, **options):
        predictions = pd.DataFrame(columns, range(ROWS))
        refusal("treatment_effect", clean(), *words, predictions=predictions, **options)

    refused({"propensity[1]": 40}, "between 0 and 1")
    refused({"propensity[0]": 0.3, "propensity[1]": 0.3}, "sum to one")
    refused({"outcome[1]": 0.3}, "'outcome[0]'")
    refused({"propensity[1]": 0.5}, "twice", propensity=0.5)


@pytest.mark.parametrize(
    "propensity", ["p", {1: 0.4}, {0: 0.6}, {"1": "p"}, {False: 0.6, True: "p"}, np.float64(0.4)]
)
def test_a_known_propensity_in_any_form(propensity):
    fit = run("treatment_effect", clean().assign(p=0.4), propensity=propensity)
    np.testing.assert_allclose(figures(fit), expected("treatment_effect", propensity=0.4))
    np.testing.assert_allclose(fit.predictions()["propensity[1]"], 0.4)


@pytest.mark.parametrize(
    ("propensity", "words"),
    [
        (50, "between 0 and 1"),
        (0, "no chance"),
        (1, "no chance"),
        (np.nan, "missing"),
        ("age", "between 0 and 1"),
        ("region", "numeric"),
        ("ww", "Did you mean 'w'"),
        ("a", "one role"),
        ({}, "each arm"),
        ({2: 0.5}, "0, 1"),
        ({0: 0.5, 1: 0.6}, "sum to one"),
    ],
)
def test_a_bad_propensity(propensity, words):
    refusal("treatment_effect", clean(), words, propensity=propensity)


def test_three_arms_need_three_propensities():
    options = {"treatment": "region", "reference": "east", "covariates": ["x"]}
    refusal("treatment_effect", clean(), "'east', 'north', 'west'", propensity=0.3, **options)


@contextmanager
def within_megabytes(most):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most * 2**20
    finally:
        tracemalloc.stop()


def hollow(rows, names):
    """A frame of any size that takes no memory."""
    return pd.DataFrame(np.broadcast_to(np.int8(1), (rows, len(names))), columns=names, copy=False)


@every_entry
@pytest.mark.parametrize(
    ("rows", "columns", "words"),
    [
        (LIMITS["rows"] + 1, 1, "100,000,001 rows"),
        (1000, LIMITS["encoded columns"] + 1, "10,001 encoded columns"),
        (LIMITS["rows"], 21, "2,100,000,000 cells"),
    ],
)
def test_a_frame_past_the_limits_is_not_read(entry, rows, columns, words):
    covariates = [f"c{k}" for k in range(columns)]
    data = hollow(rows, ["y", "a", "z", *covariates])
    with within_megabytes(5):
        refusal(entry, data, words, "limit", covariates=covariates)


@every_entry
@pytest.mark.parametrize(("levels", "words"), [(10_100, "encoded columns"), (48_000, "an id")])
def test_too_many_labels_are_not_encoded(entry, levels, words):
    data = pd.concat([clean()] * 200)
    data["region"] = [f"r{row % levels}" for row in range(len(data))]
    with within_megabytes(30):
        refusal(entry, data, "'region'", words)


@every_entry
@pytest.mark.parametrize("name", ["folds", "repeats"])
def test_too_many_folds_or_repeats(entry, name):
    with within_megabytes(5):
        refusal(entry, clean(), name, f"{LIMITS[name]:,}", **{name: 10**9})


def test_too_many_given_repeats():
    with within_megabytes(5):
        refusal("treatment_effect", clean(), "repeats", folds=np.broadcast_to(FOLDS, (10**7, ROWS)))


def test_too_many_arms_instruments_or_groups():
    data = clean().assign(many=pd.Categorical(np.arange(ROWS) // 2))
    refusal("treatment_effect", data, "120 arms", "'many'", treatment="many")
    refusal("instrumental", data, "120", "instrument 'many'", instruments="many")
    fit = run("treatment_effect", data)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(jaxdr.DataError, match="bands"):
        patch.setitem(LIMITS, "groups", 100)
        fit.table(by="x")
