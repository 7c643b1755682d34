"""One job, for each library. Run as a module, it times one of them in a process of its own."""

import json
import re
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from bench import peers

NHEFS = [
    "sex",
    "age",
    "race",
    "education",
    "smokeintensity",
    "smokeyrs",
    "exercise",
    "active",
    "wt71",
]


@dataclass(frozen=True)
class Job:
    model: str = "ate"
    rows: int = 0  # 0 is NHEFS
    columns: int = 10
    repeats: int = 100
    binary: bool = False
    learner: str = "GLM"
    peer_repeats: int = 0  # if a slow peer is timed on fewer, and scaled up

    def frame(self):
        """The data, and the names of its covariates."""
        if not self.rows:
            from causaldata import nhefs_complete

            data = nhefs_complete.load_pandas().data[[*NHEFS, "qsmk", "wt82_71"]].astype(float)
            return data.rename(columns={"qsmk": "a", "wt82_71": "y"}), NHEFS
        rng, n = np.random.default_rng(0), self.rows
        x = rng.normal(size=(n, self.columns))
        index = x @ rng.normal(size=self.columns) / self.columns**0.5
        if self.learner != "GLM":
            index += np.sin(2 * x[:, 0]) + 0.5 * x[:, 1] * x[:, 2]
        hidden, z = rng.normal(size=n), 0.5 * index + rng.logistic(size=n)
        a = 0.7 * index + rng.logistic(size=n)
        if self.model == "late":
            z, a = z > 0, a + hidden + 4 * (z > 0) > 2
        elif self.model == "iv":
            a = a + z + hidden
        elif self.model != "plr":
            a = np.digitize(a, [-0.7, 0.7] if self.model == "arms" else [0])
        y = index + 0.5 * a + hidden
        names = [f"x{column}" for column in range(self.columns)]
        data = pd.DataFrame(x, columns=names, copy=False).assign(
            a=a * 1.0,
            y=(y > 0) * 1.0 if self.binary else y,
            z=z * 1.0,
            id=np.arange(n) // 10,
            w=rng.uniform(0.5, 1.5, n),
        )
        if self.model == "missing":
            data["y"] = data["y"].where(rng.logistic(size=n) + 0.5 * index > -2)
        return data, names


def jaxdr_call(job, data, names):
    """A whole front-end call, from frame to table."""
    import jaxdr

    if job.learner == "Sklearn":
        regressor, classifier = peers.models("Sklearn")
        options = {"outcome_learner": regressor, "treatment_learner": classifier}
    else:
        options = {"learner": getattr(jaxdr.learners, job.learner)()}
    entry, own = {
        "plr": (jaxdr.partially_linear, {}),
        "iv": (jaxdr.instrumental, {"instruments": "z", "method": "linear_iv"}),
        "late": (jaxdr.instrumental, {"instruments": "z", "method": "late"}),
        "weights": (jaxdr.treatment_effect, {"weights": "w"}),
        "clusters": (jaxdr.treatment_effect, {"cluster": "id"}),
        "double": (jaxdr.treatment_effect, {"double_cross_fit": True}),
        "trial": (jaxdr.treatment_effect, {"propensity": 0.5}),
    }.get(job.model, (jaxdr.treatment_effect, {}))
    options |= {"repeats": job.repeats, "compute": jaxdr.Compute(progress=False), **own}
    fit = entry(data, outcome="y", treatment="a", covariates=names, **options)
    table = fit.table(target="att") if job.model == "att" else fit.table()
    row = table[table["estimand"] != "mean"].iloc[0]
    return row.estimate, row.se


def rust_call(job, data, names):
    """dml-rs has no classifier for a binary outcome, and fits a linear model to it."""
    import dml_rs

    regressor, classifier = peers.rust_models(job.learner)
    x, y, a = data[names].to_numpy(), data["y"].to_numpy(), data["a"].to_numpy()
    pair, options, more, rest = (regressor, classifier), {"n_rep": job.repeats}, [], {}
    kind = dml_rs.IRM
    if job.model == "plr":
        kind, pair = dml_rs.PLR, (regressor,) * 2
    elif job.model in ("iv", "late"):
        more = [data["z"].to_numpy()]
        kind, pair = (
            (dml_rs.PLIV, (regressor,) * 3)
            if job.model == "iv"
            else (dml_rs.IIVM, (*pair, classifier))
        )
    elif job.model == "arms":
        kind, options["treatment_levels"] = dml_rs.APOS, [0, 1, 2]
    elif job.model == "missing":
        kind, pair, more, y = (
            dml_rs.SSM,
            (*pair, classifier),
            [1.0 * ~np.isnan(y)],
            np.nan_to_num(y),
        )
    elif job.model == "att":
        options["score"] = "ATTE"
    elif job.model == "weights":
        options["weights"] = data["w"].to_numpy()
    elif job.model == "clusters":
        rest["cluster"] = data["id"].to_numpy()
    elif job.model == "trial":
        rest["external_predictions"] = {"ml_m": np.full((len(y), job.repeats), 0.5)}
    fit = kind(*pair, **options).fit(x, y, a, *more, **rest)
    fit = fit.causal_contrast(0) if job.model == "arms" else fit
    row = fit.summary.iloc[0]
    return row["coef"], row["std err"]


def doubleml_call(job, data, names, processes=None):
    import doubleml

    regressor, classifier = peers.models(job.learner, 1 if processes else None)
    kind, learners = {
        "plr": (doubleml.DoubleMLPLR, (regressor,) * 2),
        "iv": (doubleml.DoubleMLPLIV, (regressor,) * 3),
        "late": (doubleml.DoubleMLIIVM, (regressor, classifier, classifier)),
        "ate": (doubleml.DoubleMLIRM, (classifier if job.binary else regressor, classifier)),
    }[job.model]
    np.random.seed(0)
    columns = doubleml.DoubleMLData(
        data, "y", "a", names, "z" if job.model in ("iv", "late") else None
    )
    row = kind(columns, *learners, n_rep=job.repeats).fit(n_jobs_cv=processes).summary.iloc[0]
    return row["coef"], row["std err"]


CALLS = {"jaxdr": jaxdr_call, "dml-rs": rust_call, "DoubleML": doubleml_call}


def best_time(call, budget=3.0):
    """The least time over calls that fill the budget, and the last result."""
    times = []
    while sum(times) < budget and len(times) < 100:
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return min(times), result


def peak_mebibytes():
    """The most memory that this process has held, its data included."""
    # On Linux `getrusage` starts from the parent's peak, so read the process's own.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(library, job):
    """Seconds for the first call and for later ones, peak memory and the estimate."""
    data, names = job.frame()
    call, scale, first = CALLS[library], 1, np.nan
    if library == "jaxdr":
        import jaxdr  # noqa: F401

        first = best_time(lambda: call(job, data, names), 1e-9)[0]
    elif job.peer_repeats and (library == "DoubleML" or job.learner != "GLM" or job.rows >= 10**6):
        scale, job = job.repeats / job.peer_repeats, replace(job, repeats=job.peer_repeats)
    settings = [()]
    if library == "DoubleML":
        # Long single-threaded fits are plainly best in parallel; otherwise try both ways.
        settings = (
            [(-1,)]
            if job.rows >= 2000 and job.learner not in ("GLM", "Boosting")
            else [(None,), (-1,)]
        )
        small = replace(job, rows=200, repeats=1)
        call(small, *small.frame(), -1)  # start its workers
    seconds, result = min(best_time(lambda s=s: call(job, data, names, *s)) for s in settings)
    return {
        "first": first,
        "seconds": seconds * scale,
        "scaled": scale > 1,
        "peak": peak_mebibytes(),
        "result": result,
    }


if __name__ == "__main__":
    library, job = sys.argv[1], Job(**json.loads(sys.argv[2]))
    print(json.dumps(CALLS[library](job, *job.frame()) if sys.argv[3:] else measure(library, job)))
