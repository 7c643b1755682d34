"""One clean frame, the three entries on it, and what it means to agree or to refuse."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import jaxdr
from jaxdr.learners import GLM

ROWS = 240
ENTRIES = ["treatment_effect", "partially_linear", "instrumental"]
COVARIATES = ["x", "age", "smokes", "day", "region"]
FIGURES = ["estimate", "se", "lower", "upper"]


class Untouchable(GLM):
    """A learner that must never be reached."""

    def prepare(self, *args, **kwargs):
        raise AssertionError("A model was fitted before the data was refused.")

    fit = prepare


def clean(seed=0):
    """Plain numbers, but for one column of three labels."""
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=ROWS), rng.integers(0, 2, ROWS)
    smokes, region = rng.integers(0, 2, ROWS), rng.choice(["east", "north", "west"], ROWS)
    age, day = rng.integers(20, 70, ROWS), rng.integers(18_000, 19_000, ROWS)
    a = (z + 0.2 * x + 0.6 * rng.normal(size=ROWS) > 0.5).astype(int)
    y = a + x + smokes + age / 30 + (region == "east") + rng.normal(size=ROWS)
    return pd.DataFrame(
        {
            "y": y,
            "died": (y + rng.normal(size=ROWS) > 2.8).astype(int),
            "a": a,
            "z": z,
            "x": x,
            "age": age,
            "smokes": smokes,
            "day": day,
            "region": region,
            "w": rng.uniform(0.5, 2, ROWS),
            "site": rng.permutation(ROWS) // 6,
        }
    )


def recoded(column, *labels, dtype=None):
    """The clean frame with other labels for a column's values, in their sorted order."""
    data = clean()
    codes = pd.factorize(data[column], sort=True)[0]
    return data.assign(**{column: pd.Series([labels[code] for code in codes], dtype=dtype)})


def with_cell(column, value, rows=(3,)):
    """The clean frame with another value in some rows of a column."""
    data = clean()
    cells = [value if row in rows else cell for row, cell in enumerate(data[column])]
    return data.assign(**{column: cells})


def run(entry, data, **options):
    defaults = {"outcome": "y", "treatment": "a", "covariates": COVARIATES, "learner": GLM()}
    if entry == "instrumental":
        defaults["instruments"] = "z"
    if "predictions" not in options and "folds" not in options:
        defaults["repeats"] = 1
    return getattr(jaxdr, entry)(data, **defaults | options)


def figures(fit, **options):
    """The effects with their errors and intervals."""
    table = fit.table(**options)
    found = table.loc[table["estimand"].isin(["ate", "effect"]), FIGURES].to_numpy()
    assert found.size and np.isfinite(found).all()
    return found


@cache
def expected(entry, **options):
    return figures(run(entry, clean(), **options))


def assert_as_clean(entry, data, rtol=1e-9, shared=None, **options):
    """The data gives what the clean frame gives; `shared` options apply to both."""
    fit = run(entry, data, **(shared or {}), **options)
    np.testing.assert_allclose(figures(fit), expected(entry, **shared or {}), rtol=rtol)
    return fit


def refusal(entry, data, *words, error=jaxdr.DataError, **options):
    """The call is refused before any fitting, by a short message with all these words."""
    with pytest.raises(error) as caught:
        run(entry, data, learner=Untouchable(), **options)
    message = str(caught.value)
    assert [word for word in words if word not in message] == [], message
    assert len(message) < 1500
    return message


def printed(fit):
    return " ".join(str(fit).split())


every_entry = pytest.mark.parametrize("entry", ENTRIES)


def cases(name, by_id):
    return pytest.mark.parametrize(name, by_id.values(), ids=by_id)
