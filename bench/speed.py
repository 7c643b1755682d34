"""jaxdr beside dml-rs and DoubleML: time, peak memory and estimates. Run on a quiet machine."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pandas as pd

from bench import pages, peers
from bench.jobs import Job, best_time

MODELS = {
    "ate": "Average effect",
    "att": "Effect on the treated",
    "arms": "Three arms",
    "missing": "Missing outcomes",
    "weights": "Sampling weights",
    "clusters": "Clusters",
    "trial": "Known propensity",
    "double": "Double cross-fit",
    "plr": "Partially linear",
    "iv": "Linear IV",
    "late": "LATE",
}


def run(*arguments):
    """The last line that a module prints in a fresh process."""
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent.parent)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def duration(seconds):
    return (
        f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:,.{int(seconds < 100)}f} s"
    )


def ratio(theirs, ours):
    return f"{theirs / ours:,.{int(theirs < 30 * ours)}f}x"


def compare(jobs, libraries=("dml-rs", "DoubleML")):
    rows = []
    for job in jobs:
        shape = f"{job.rows:,} x {job.columns}" if job.rows else "NHEFS"
        name = MODELS[job.model] if job.learner == "GLM" else f"`{job.learner}`"
        title = f"{name}, {shape}{', binary' * job.binary}, {job.repeats} repeat"
        title += "s" * (job.repeats > 1)
        for library in ("jaxdr", *libraries):
            if library == "dml-rs" and not peers.rust_models(job.learner):
                continue
            got = run("bench.jobs", library, json.dumps(asdict(job)))
            if own := library == "jaxdr":
                ours = got["seconds"]
            rows.append(
                {
                    "Job": title * own,
                    "Library": library,
                    "Time": duration(got["seconds"]) + " †" * got["scaled"],
                    "jaxdr's lead": "" if own else f"**{ratio(got['seconds'], ours)}**",
                    "First call": duration(got["first"]) if own else "",
                    "Peak MiB": f"{got['peak']:,.0f}",
                    "Estimate (SE)": "{:.3f} ({:.3f})".format(*got["result"]),
                }
            )
            print(*rows[-1].values(), sep="  ", file=sys.stderr, flush=True)
    return rows


def effects():
    return compare(
        [
            Job(),
            Job(rows=5000, columns=60, repeats=50, binary=True),
            Job(rows=500_000, columns=20, repeats=5),
            Job(rows=900, columns=14, peer_repeats=20),
            Job(rows=8000, columns=45, repeats=40, binary=True, peer_repeats=10),
            Job(rows=300_000, columns=30, repeats=6, peer_repeats=2),
            Job(repeats=10),
            Job(repeats=1),
        ]
    )


def cold():
    rows = []
    for library in ("jaxdr", "dml-rs", "DoubleML"):
        seconds = best_time(lambda library=library: run("bench.jobs", library, "{}", "once"), 6)[0]
        rows.append({"Library": library, "Whole process": duration(seconds)})
    return rows


def designs():
    models = ("att", "arms", "missing", "weights", "clusters", "trial", "double")
    return compare([Job(model, rows=3000) for model in models], ["dml-rs"])


def slopes():
    small = [Job(model, rows=3000, peer_repeats=20) for model in ("plr", "iv", "late")]
    return compare(
        [
            *small,
            *(replace(job, rows=300_000, columns=20, repeats=6, peer_repeats=1) for job in small),
        ]
    )


def learners():
    return compare(
        Job(rows=rows, repeats=10, learner=learner, peer_repeats=1 if rows > 2000 else 2)
        for learner in ("MLP", "Lasso", "GAM", "Boosting", "Stack", "Sklearn")
        for rows in (200, 2000, 50_000)
    )


def questions():
    """What each later question costs, beside its fit."""
    import matplotlib.pyplot as plt

    import jaxdr

    rows = []
    for n, repeats in ((3000, 100), (30_000, 100)):
        options = {
            "outcome": "y",
            "treatment": "a",
            "repeats": repeats,
            "learner": jaxdr.learners.GLM(),
            "compute": jaxdr.Compute(progress=False),
        }
        data, names = Job("late", rows=n).frame()
        data["band"] = pd.qcut(data["x0"], 5, labels=False)
        options |= {"data": data, "covariates": [*names, "band"]}
        fit, iv = jaxdr.treatment_effect(**options), jaxdr.instrumental(**options, instruments="z")
        points = data["x1"].quantile([k / 101 for k in range(1, 101)])
        asked = {
            "`treatment_effect` itself": lambda o=options: jaxdr.treatment_effect(**o).table(),
            "`table(clip=0.05)`": lambda f=fit: f.table(clip=0.05),
            '`table(target="att")`': lambda f=fit: f.table(target="att"),
            "`table(by=...)`, 5 groups": lambda f=fit: f.table(by="band"),
            "`table(simultaneous=True)`": lambda f=fit: f.table(simultaneous=True),
            "Bootstrapped `gcomp` and `ipw`": lambda f=fit: f.table(method=["gcomp", "ipw"]),
            "`overlap()`": fit.overlap,
            "`sensitivity()`": fit.sensitivity,
            "`report()`": fit.report,
            "`plot()`": lambda f=fit: plt.close(f.plot().figure),
            "`instrumental` itself, 3 methods": lambda o=options: jaxdr.instrumental(
                **o, instruments="z"
            ).table(),
            "`curve`, 100 points with robust sets": lambda f=iv, at=points: f.curve("x1", at),
        }
        rows = rows or [{"Call": name} for name in asked]
        for row, call in zip(rows, asked.values(), strict=True):
            first, later = best_time(call, 1e-9)[0], best_time(call, 0.3)[0]
            row[f"{n:,} rows"] = duration(later)
            row.setdefault("First time", "" if "itself" in row["Call"] else duration(first))
    return rows


def simulation():
    """2,000 data sets of 200 rows. The peers loop over some, and their time is scaled up."""
    import dml_rs
    import doubleml

    import jaxdr

    design, rows = jaxdr.designs.Eager(), []

    def study(learner, folds):
        def estimate(key, data):
            return {"aipw": jaxdr.core.ate(key, *data, learner=learner, folds=folds, binary=True)}

        return lambda: (
            jaxdr.simulate(
                design,
                estimate,
                truth=design.truth,
                replicates=2000,
                compute=jaxdr.Compute(progress=False),
            )
            .table()
            .iloc[0]
        )

    glm = study(jaxdr.learners.GLM(), 10)
    first, (ours, row) = best_time(glm, 1e-9)[0], best_time(glm)
    rows.append(
        {
            "Study": "Logistic AIPW, 10 folds",
            "Library": "jaxdr",
            "Time": duration(ours),
            "jaxdr's lead": "",
            "First call": duration(first),
            "Coverage": f"{row.coverage:.1%}",
        }
    )
    sets = [
        (d.filter(like="x").to_numpy(), d["y"].to_numpy(), d["a"].to_numpy())
        for d in map(design.frame, range(200))
    ]
    logistic = peers.models("GLM")[1]
    loops = {
        "dml-rs": (200, lambda data: dml_rs.IRM(*peers.rust_models("GLM"), n_folds=10).fit(*data)),
        "DoubleML": (
            20,
            lambda data: doubleml.DoubleMLIRM(
                doubleml.DoubleMLData.from_arrays(*data), logistic, logistic, n_folds=10
            ).fit(),
        ),
    }
    for library, (count, fit) in loops.items():
        theirs = (
            best_time(lambda fit=fit, count=count: list(map(fit, sets[:count])))[0] * 2000 / count
        )
        rows.append(
            {
                "Library": library,
                "Time": f"{duration(theirs)} †",
                "jaxdr's lead": f"**{ratio(theirs, ours)}**",
            }
        )
    first, row = best_time(study(jaxdr.learners.Stack(), 5), 1e-9)
    return [
        *rows,
        {
            "Study": "Default `Stack`, 5 folds",
            "Library": "jaxdr",
            "First call": duration(first),
            "Coverage": f"{row.coverage:.1%}",
        },
    ]


def scale():
    jobs = {
        "Default call on NHEFS": ("analysis", asdict(Job(repeats=10, learner="Stack"))),
        "`GLM`, 1,000,000 x 20, 10 repeats": (
            "analysis",
            asdict(Job(rows=10**6, columns=20, repeats=10)),
        ),
        "`GLM`, 1,000,000 x 20, 100 repeats": ("analysis", asdict(Job(rows=10**6, columns=20))),
        "`GLM`, 1,000,000 x 50, 100 repeats": ("analysis", asdict(Job(rows=10**6, columns=50))),
        "`GLM`, 10,000,000 x 20, 1 repeat": (
            "analysis",
            asdict(Job(rows=10**7, columns=20, repeats=1)),
        ),
        "`Stack`, 200,000 x 20, 1 repeat": (
            "analysis",
            asdict(Job(rows=200_000, columns=20, repeats=1, learner="Stack")),
        ),
        "1,000,000 replicates of 100 rows": ("study", 10**6),
    }
    rows = []
    for name, (kind, size) in jobs.items():
        seconds, peak = run("bench.large", kind, json.dumps(size))
        rows.append(
            {"Job": name, "First call": duration(seconds), "Peak GiB": f"{peak / 1024:.1f}"}
        )
    return rows


def gpu():
    return compare(
        [
            Job(),
            Job(rows=5000, columns=60, repeats=50, binary=True),
            Job(rows=10**6, columns=50, peer_repeats=3),
            Job(rows=50_000, repeats=10, learner="Boosting", peer_repeats=3),
            Job(rows=50_000, repeats=10, learner="MLP"),
            Job(repeats=10, learner="Stack"),
        ],
        ["dml-rs"],
    )


SECTIONS = {
    f.__name__: f for f in (effects, cold, designs, slopes, learners, questions, simulation, scale)
}


def main():
    # Otherwise this process would leave little of a GPU's memory to those that it starts.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    options = pages.parser(__doc__, [*SECTIONS, "gpu"]).parse_args()
    for name in options.sections or SECTIONS:
        if name == "gpu":  # from another machine than the rest of the page
            text = f"{pages.machine('dml-rs')}\n\n{pages.markdown(gpu())}"
        else:
            machine = pages.machine("dml-rs", "doubleml", "scikit-learn", "lightgbm")
            pages.publish("benchmarks.md", "machine", machine, options.write)
            text = pages.markdown(SECTIONS[name]())
        pages.publish("benchmarks.md", name, text, options.write)


if __name__ == "__main__":
    main()
