"""What must not move the answer, and what a fit must not touch."""

import jax
import numpy as np
import pandas as pd
import pytest
from inputs.frames import COVARIATES, ROWS, clean, every_entry, figures, run

import jaxdr
from jaxdr.data.columns import read_column
from jaxdr.data.covariates import Covariates

DESIGN = {"weights": "w", "cluster": "site"}
NUMERIC = ["x", "age", "smokes", "day"]


def other_units(data, rng):
    scales = rng.choice([-1, 1], 4) * 10 ** rng.uniform(-9, 9, 4)
    return data.assign(**(data[NUMERIC] + rng.uniform(-1e4, 1e4, 4)) * scales)


def other_spelling(data, rng):
    def respelt(column):
        codes, distinct = pd.factorize(column)
        return np.array([f"label {k}" for k in rng.permutation(len(distinct))])[codes]

    return data.assign(**{name: respelt(data[name]) for name in ("region", "smokes", "site", "z")})


def other_dtypes(data, rng):
    whole = ["int32", "uint64", "float32", "Int64", "Float64", "int64[pyarrow]", "object"]
    options = dict.fromkeys(["age", "day"], whole)
    options |= {name: [*whole, "category", "str"] for name in ("a", "z", "smokes", "site")}
    options |= {name: ["Float64", "double[pyarrow]", "object"] for name in ("x", "y", "w")}
    options["region"] = ["object", "string", "category"]
    return data.astype({name: str(rng.choice(dtypes)) for name, dtypes in options.items()})


def other_weight_scale(data, rng):
    return data.assign(w=data["w"] * 10 ** rng.uniform(-12, 12))


@every_entry
@pytest.mark.parametrize("seed", range(1, 4))
@pytest.mark.parametrize("change", [other_units, other_spelling, other_dtypes, other_weight_scale])
def test_storage_and_order_do_not_move_the_answer(entry, change, seed):
    rng, data = np.random.default_rng(seed), clean(seed)
    changed = change(data, rng)[rng.permutation(data.columns)]
    fit = run(entry, changed, covariates=rng.permutation(COVARIATES), **DESIGN)
    np.testing.assert_allclose(figures(fit), figures(run(entry, data, **DESIGN)), rtol=1e-7)


@every_entry
@pytest.mark.parametrize("scale", [1e-9, 2.2, 1e9])
def test_the_effect_is_in_the_units_of_the_outcome(entry, scale):
    fit = run(entry, clean().assign(y=lambda data: (data["y"] + 100) * scale))
    np.testing.assert_allclose(figures(fit) / scale, figures(run(entry, clean())), rtol=1e-7)


def test_the_spelling_of_arms_does_not_move_the_answer():
    data, options = clean(), {"treatment": "region", "covariates": NUMERIC}
    respelt = data.replace({"east": "c", "north": "b", "west": "a"})
    first = run("treatment_effect", data, reference="east", **options).table()
    second = run("treatment_effect", respelt, reference="c", **options).table()
    second["term"] = second["term"].map({"c": "east", "b": "north", "a": "west"})
    keys = ["method", "estimand", "term"]
    pd.testing.assert_frame_equal(
        first.set_index(keys).sort_index(), second.set_index(keys).sort_index(), rtol=1e-6
    )


def test_the_spelling_of_an_instruments_labels_does_not_move_the_answer():
    data = clean().assign(z=lambda d: (d["z"] * (1 + d["site"] % 2)).map(dict(enumerate("abc"))))
    respelt = data.assign(z=data["z"].map({"a": "z", "b": "y", "c": "x"}))
    first, second = (figures(run("instrumental", d, method="linear_iv")) for d in (data, respelt))
    np.testing.assert_allclose(first, second, rtol=1e-9)


@every_entry
def test_the_callers_frame_and_settings_are_left_alone(entry):
    data = clean().assign(region=lambda d: " " + d["region"]).reindex(range(ROWS + 2))
    before, config, errors = data.copy(deep=True), dict(jax.config.values), np.geterr()
    state = np.random.get_state()
    fit = run(entry, data, **DESIGN)
    str(fit), fit.predictions()
    pd.testing.assert_frame_equal(data, before, check_exact=True)
    np.testing.assert_equal(np.random.get_state(), state)
    assert (dict(jax.config.values), np.geterr()) == (config, errors)
    np.random.random()
    np.testing.assert_array_equal(figures(run(entry, data, **DESIGN)), figures(fit))


@every_entry
def test_later_edits_do_not_reach_the_fit(entry):
    numbers = clean().drop(columns="region").astype(float)
    arrays = {name: numbers[name].to_numpy(copy=True) for name in numbers}
    data = pd.DataFrame(arrays | {"region": clean()["region"]}, copy=False)
    assert np.shares_memory(data["x"].to_numpy(), arrays["x"])
    fit, untouched = run(entry, data), run(entry, clean())
    for values in arrays.values():
        values[:] = 0
    data.loc[:, "region"] = "east"
    data.index.name = "edited"
    for ask in (lambda f: f.table(by="region"), lambda f: f.curve("x"), lambda f: f.predictions()):
        pd.testing.assert_frame_equal(ask(fit), ask(untouched))
    assert str(fit) == str(untouched)


def encoded(**columns):
    read = [read_column(name, pd.Series(values)) for name, values in columns.items()]
    return Covariates(read, np.ones(len(read[0].values)))


def kept(**columns):
    covariates = encoded(**columns)
    return [covariates.names[row] for row in covariates.select(list(columns), False)[0]]


@pytest.mark.parametrize("seed", range(5))
def test_among_many_columns_exactly_the_copies_are_dropped(seed):
    rng = np.random.default_rng(seed)
    originals = np.concatenate([rng.normal(size=(150, ROWS)), np.eye(ROWS)[:150]])
    copies = [originals * rng.uniform(-9, 9) + offset for offset in (0, 1e9, -1e6)]
    columns = {f"c{k}": values for k, values in enumerate(np.concatenate([originals, *copies]))}
    assert kept(**columns) == list(columns)[:300]


def test_columns_that_are_only_alike_are_kept():
    data, unknown = clean(), np.arange(ROWS) < 5
    one_row = data["x"] + 0.01 * (np.arange(ROWS) == 9)
    assert len(kept(x=data["x"], one_row=one_row, rounded=data["x"].round(3))) == 3
    assert len(kept(year=data["age"] + 1950, squared=(data["age"] + 1950) ** 2)) == 2
    assert len(kept(**data[NUMERIC].mask(np.outer(unknown, [True] * 4), 999_999_999_999))) == 4
    assert len(kept(**data[NUMERIC] + 1e12)) == 4


def test_copies_add_no_coefficients():
    region = clean()["region"]
    columns = {"east": region == "east", "region": region, "again": region.str.upper(), "one": 1}
    assert encoded(**pd.DataFrame(columns)).width(list(columns)) == 2


def test_long_columns_are_read_by_several_threads_alike():
    values = np.random.default_rng(0).normal(size=(2**17, 5))
    values[:, 3] = 2 - values[:, 1]
    columns = dict(zip("abcde", values.T, strict=True))
    np.testing.assert_array_equal(encoded(**columns).matrix, values.T)
    assert kept(**columns) == ["a", "b", "c", "e"]
    values[-1, 2] = np.nan
    with pytest.raises(jaxdr.DataError, match=r"Missing values in covariate 'c' \(1 of"):
        jaxdr.partially_linear(
            pd.DataFrame(columns), outcome="a", treatment="b", covariates=["c", "e"]
        )
