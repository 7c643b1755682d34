import json
from pathlib import Path

import numpy as np
import pandas as pd

CASES = Path(__file__).parent / "cases"


class Case:
    def __init__(self, name, folder=CASES):
        self.data = pd.read_csv(folder / name / "data.csv")
        self.record = json.loads((folder / name / "expected.json").read_text())
        self.n, self.repeats = len(self.data), self.record["n_rep"]
        self.covariates = list(self.data.filter(regex=r"^x\d+$"))
        self.folds = np.array([self.data[f"fold_{r}"] for r in range(self.repeats)])

    def run(self, name):
        """The run's settings, and its target values."""
        run = self.record["runs"][name]
        return run["settings"], _overlay(run["expected"], run.get("corrected", {}))

    def predictions(self, columns):
        """One frame per repeat, from a dict of jaxdr's names to the stored ones."""
        columns = {"fold": "fold", **columns}
        return [
            pd.DataFrame({ours: self.data[f"{theirs}_{r}"] for ours, theirs in columns.items()})
            for r in range(self.repeats)
        ]


def _overlay(expected, corrected):
    if not (isinstance(expected, dict) and isinstance(corrected, dict)):
        return corrected
    return expected | {key: _overlay(expected.get(key), value) for key, value in corrected.items()}


def close(got, wanted, tolerance=1e-9):
    np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance)


def check_repeats(fit, wanted, query="index >= 0", tolerance=1e-9, **options):
    """Every repeat's estimate and SE, and the pooled pair."""
    repeats = fit.table(per_repeat=True, **options).query(query)
    close(repeats["estimate"], np.ravel(wanted["repeat_estimates"]), tolerance)
    close(repeats["se"], np.ravel(wanted["repeat_ses"]), tolerance)
    pooled = fit.table(**options).query(query)
    close(pooled["estimate"], wanted["estimate"], tolerance)
    if "se_with_split_spread" in wanted:
        close(pooled["se"], wanted["se_with_split_spread"], tolerance)
