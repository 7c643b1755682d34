"""jaxdr's figures beside published ones, and its coverage where the truth is known."""

import functools
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

import jaxdr
from bench import datasets, pages, peers
from jaxdr import core, designs, learners
from jaxdr.report.render import number

QUIET = jaxdr.Compute(progress=False)
ONE_SPLIT = {"repeats": 1, "compute": jaxdr.Compute(chunk_size=1, progress=False)}


def each(function, items):
    """Single splits keep one core busy, so run two at a time."""
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(function, items))


def effects(table):
    return table[~table["estimand"].str.contains("mean|ratio")]


def shown(table, row=0):
    row = effects(table).iloc[row]
    return f"{number(row.estimate)} ({number(row.se)})"


def simulated(entry, design, seed, **options):
    data = design.frame(seed)
    if entry is jaxdr.instrumental:
        options["instruments"] = list(data.filter(like="z"))
    treatments = list(data.filter(regex="^a"))
    return entry(
        data,
        outcome="y",
        treatment=treatments,
        covariates=list(data.filter(like="x")),
        seed=seed,
        **options,
    )


def with_robust(table, sets, truth):
    """The table, and for each row another that covers the truth just if its robust set does."""
    inside = [any(low <= truth <= high for low, high in pieces) for pieces in sets]
    lower = np.where(inside, -np.inf, np.inf)
    return pd.concat([table, table.assign(estimand="robust_set", lower=lower, upper=np.inf)])


def performance(tables, truth):
    """For each method and estimand of many tables: bias, spread and coverage."""
    rows = pd.concat(tables)
    rows = rows.assign(
        error=rows["estimate"] - truth, covers=(rows["lower"] <= truth) & (truth <= rows["upper"])
    )
    for (method, estimand), one in rows.groupby(["method", "estimand"], sort=False):
        share = one["covers"].mean()
        figures = {
            "Bias": one["error"].mean(),
            "SD": one["error"].std(),
            "Mean SE": one["se"].mean(),
        }
        yield {
            "Estimator": f"`{method}`" + f", `{estimand}`" * (estimand != "effect"),
            **{name: f"{v:.3f}" * (estimand != "robust_set") for name, v in figures.items()},
            "Coverage (MC SE)": f"{share:.1%} ({(share * (1 - share) / len(one)) ** 0.5:.1%})",
        }


def titled(title, rows):
    print(title, file=sys.stderr)
    return [{"Design": title * (k == 0), **row} for k, row in enumerate(rows)]


def small_samples(options):
    published = {
        ("GLM", 1): (-0.002, 0.005, 0.268, "94.8%"),
        ("GAM", 1): (-0.002, 0.005, 0.261, "93.8%"),
        ("GAM", 10): (-0.002, 0.005, 0.310, "96.6%"),
        ("Stack", 1): (-0.009, 0.005, 0.246, "93.0%"),
        ("Stack", 10): (-0.002, 0.005, 0.281, "95.6%"),
    }
    design, rows = designs.Eager(), []
    for name in ("GLM", "GAM", "Stack"):
        for folds in (1, 10):
            settings = {
                "learner": getattr(learners, name)(),
                "folds": folds,
                "binary": True,
                "per_arm": False,
            }

            def estimate(key, data, settings=settings):
                return {"aipw": core.ate(key, *data, **settings)}

            row = (
                jaxdr.simulate(
                    design,
                    estimate,
                    truth=design.truth,
                    replicates=2 * options.replicates,
                    compute=QUIET,
                )
                .table()
                .iloc[0]
            )
            rows.append(
                {
                    "Learner": f"`{name}`",
                    "Folds": folds,
                    "Bias": f"{row.bias:.3f}",
                    "MSE": f"{row.rmse**2:.3f}",
                    "Width": f"{row.width:.3f}",
                    "Coverage (MC SE)": f"{row.coverage:.1%} ({row.coverage_mcse:.1%})",
                    "Failed": row.failed,
                    "Published, in that order": ", ".join(
                        map(str, published.get((name, folds), ()))
                    ),
                }
            )
    return rows


def coverage(options):
    """Targets differ only where the effect varies, so their truths come from one large sample."""

    def average(design, seed, targets, **settings):
        fit = simulated(jaxdr.treatment_effect, design, seed, **settings)
        return pd.concat(effects(fit.table(target=target)) for target in targets)

    def truths(design, targets):
        x = np.random.default_rng(0).normal(size=(4_000_000, design.p))
        g = 1 / (1 + np.exp(-design.intercept - design.confounding * x.sum(1) / design.p**0.5))
        tilts = {"ate": None, "att": g, "atc": 1 - g, "ato": g * (1 - g)}
        return {target: np.average(1 + 0.5 * x[:, 0], weights=tilts[target]) for target in targets}

    rows, seeds = [], range(options.replicates)

    def add(title, tables, truth):
        truth = pd.concat(tables)["estimand"].map(truth) if isinstance(truth, dict) else truth
        rows.extend(titled(title, performance(tables, truth)))

    for title, design, targets, settings in (
        ("Linear, n = 500", designs.Linear(500), ("ate", "att", "atc", "ato"), ONE_SPLIT),
        (
            "Poor overlap, n = 500",
            designs.Linear(500, confounding=2.5),
            ("ate", "att", "ato"),
            ONE_SPLIT,
        ),
        (
            "3% treated, n = 1,500, 10 repeats",
            designs.Linear(1500, intercept=-3.7),
            ("ate", "att"),
            {"compute": QUIET},
        ),
    ):
        add(
            title,
            each(functools.partial(average, design, targets=targets, **settings), seeds),
            truths(design, targets),
        )
    for title, design, settings in (
        ("Nonlinear, n = 2,500", designs.Nonlinear(2500), ONE_SPLIT),
        ("The same with `GLM`", designs.Nonlinear(2500), {**ONE_SPLIT, "learner": learners.GLM()}),
        ("Binary, n = 200, 10 repeats", designs.Eager(), {"compute": QUIET}),
    ):
        add(
            title,
            each(functools.partial(average, design, targets=["ate"], **settings), seeds),
            design.truth,
        )
    design = designs.Linear(500)
    add(
        "Linear, n = 500",
        each(lambda s: simulated(jaxdr.partially_linear, design, s, **ONE_SPLIT).table(), seeds),
        1.0,
    )
    return rows


def instruments(options):
    def analyse(design, seed, **settings):
        fit = simulated(jaxdr.instrumental, design, seed, **settings)
        return with_robust(fit.table(), fit.strength()["robust_set"], design.truth)

    rows, weak = [], {"compute": QUIET, "learner": learners.GLM()}
    for title, design, settings in (
        ("Compliers, n = 500", designs.Compliers(500), ONE_SPLIT),
        (
            "Nonlinear instrument, n = 500, 10 repeats",
            designs.NonlinearInstrument(500),
            {"compute": QUIET},
        ),
        ("One weak instrument, `GLM`, 10 repeats", designs.LinearInstruments(500, 1), weak),
        ("Five weak instruments, `GLM`, 10 repeats", designs.LinearInstruments(500, 5), weak),
        ("The same with one split", designs.LinearInstruments(500, 5), weak | ONE_SPLIT),
    ):
        count = options.replicates * (4 if "learner" in settings else 1)
        tables = each(functools.partial(analyse, design, **settings), range(count))
        rows += titled(title, performance(tables, design.truth))
    return rows


def schemes(options):
    published = {
        "nhefs": ["3.32, 3.33", "3.41 (0.48) for AIPW", "3.37, 3.36"],
        "rhc": ["0.033, 0.053 (0.006)", "0.044 (0.012), 0.047", "0.045, 0.050"],
    }
    settings = {
        "Full sample": {"folds": 1},
        "Cross-fit": {},
        "Double cross-fit": {"folds": 3, "double_cross_fit": True},
    }
    rows = []
    for name, figures in published.items():
        for (scheme, own), figure in zip(settings.items(), figures, strict=True):
            table = jaxdr.treatment_effect(
                **datasets.study(options.data, name), **own, compute=QUIET
            ).table()
            rows.append(
                {
                    "Data": name.upper(),
                    "Scheme": scheme,
                    "AIPW (SE)": shown(table),
                    "TMLE (SE)": shown(table, 1),
                    "Published AIPW, TMLE": figure,
                }
            )
    return rows


def ihdp(options):
    arguments, rows = datasets.study(options.data, "ihdp"), []
    sets = [data for _, data in arguments.pop("data").groupby("realisation")]
    truth = np.repeat([(data["mu1"] - data["mu0"]).mean() for data in sets], 2)
    for scheme, own, published in (
        ("Full sample", {"folds": 1}, ("90%", "93%")),
        ("Cross-fit", {}, ("99%", "99%")),
        ("Double cross-fit", {"folds": 3, "double_cross_fit": True}, ("96%", "97%")),
    ):
        tables = each(
            lambda data, own=own: effects(
                jaxdr.treatment_effect(data, **arguments, **own, **ONE_SPLIT).table()
            ),
            sets,
        )
        rows += [
            {"Scheme": scheme, **row, "Published": figure}
            for row, figure in zip(performance(tables, truth), published, strict=True)
        ]
    return rows


def real_data(options):
    def study(name, **changes):
        return datasets.study(options.data, name) | {"compute": QUIET} | changes

    psid, nsw = (jaxdr.treatment_effect(**study(f"lalonde_{name}")) for name in ("psid", "nsw"))
    kept = psid.table(trim=0.025)["rows"][0] / len(psid.predictions())
    trial = jaxdr.treatment_effect(
        **study("eager_sim_rct", treatment_covariates=["eligibility"])
    ).table()
    pension = study("pension_401k", repeats=2)
    late = jaxdr.instrumental(**pension | {"treatment": "p401"}, instruments="e401", method="late")
    card = jaxdr.instrumental(**study("card"), instruments="nearc4", method="linear_iv")
    figures = [
        (
            "LaLonde-PSID: AIPW, TMLE",
            f"{shown(psid.table())}, {shown(psid.table(), 1)}",
            "-1,284, -5,186; the experiment gives 1,794",
        ),
        (
            "LaLonde-PSID: overlap",
            f"{'warns' if psid.overlap().poor else 'quiet'}; trim=0.025 drops {1 - kept:.0%}",
            "trimming drops 84 to 89%",
        ),
        (
            "LaLonde-PSID: effect on the treated",
            shown(psid.table(target="att")),
            "1,794 in the experiment",
        ),
        (
            "NSW experiment",
            f"{shown(nsw.table())}; {'warns' if nsw.overlap().poor else 'quiet'}",
            "1,794",
        ),
        (
            "Simulated EAGeR trial: RD, RR, OR",
            ", ".join(f"{v:.3f}" for v in trial["estimate"][2:5]),
            "0.136, 1.305, 1.727",
        ),
        (
            "401(k) eligibility: partially linear",
            shown(jaxdr.partially_linear(**pension).table()),
            "8,730",
        ),
        ("401(k) eligibility: AIPW", shown(jaxdr.treatment_effect(**pension).table()), ""),
        ("401(k) participation: LATE", shown(late.table()), "11,746"),
        (
            "Card: linear IV",
            f"{shown(card.table())}; F = {card.strength()['first_stage_f'][0]:.1f}",
            "0.1315 (0.0550) by 2SLS; F = 13.3",
        ),
    ]
    return [dict(zip(("Analysis", "jaxdr (SE)", "Published"), row, strict=True)) for row in figures]


def ranking(options):
    design = designs.TwoTreatments()
    data, slopes, rows = (
        design.frame(),
        simulated(jaxdr.partially_linear, design, 0, compute=QUIET).table(),
        [],
    )
    for k, (own, other) in enumerate((("a1", "a2"), ("a2", "a1"))):
        fit = jaxdr.treatment_effect(
            data, outcome="y", treatment=own, covariates=["x1", other], compute=QUIET
        )
        groups = fit.table(by="x1")
        rows.append(
            {
                "Treatment": own,
                "Slope (SE)": shown(slopes, k),
                "Average effect (SE)": shown(fit.table()),
                "Subgroups (SE)": f"{shown(groups)}, {shown(groups, 1)}",
                "Truths, in that order": "{:.4f}; {:g}; {:g}, {:g}".format(
                    design.slopes[k], design.truth[k], *design.effects[:, k]
                ),
            }
        )
    return rows


def posterior(options):
    design = designs.HiddenConfounder()

    def replicate(seed):
        fit = simulated(
            jaxdr.treatment_effect, design, seed, learner=learners.BayesianMLP(), **ONE_SPLIT
        )
        table = effects(fit.table(method="posterior_tmle"))
        lower, upper = effects(fit.posterior_draws())["estimate"].quantile([0.025, 0.975])
        return pd.concat(
            [
                table,
                table.assign(
                    method="quantiles of the draws",
                    lower=lower,
                    upper=upper,
                    se=(upper - lower) / 3.92,
                ),
            ]
        )

    return list(performance(each(replicate, range(options.replicates)), design.truth))


def curve(options):
    design, at = designs.NonlinearInstrument(1000, heterogeneous=True), [-1.5, 0.0, 1.5]
    tables = each(
        lambda seed: simulated(
            jaxdr.instrumental, design, seed, learner=learners.GAM(), **ONE_SPLIT
        ).curve("x1", at),
        range(options.replicates),
    )
    rows = []
    for point in at:
        truth, near = design.effect(point).item(), [t[t["at"] == point] for t in tables]
        found = performance([with_robust(t, t["robust_set"], truth) for t in near], truth)
        rows += [{"At": point, "Truth": f"{truth:.3f}", **row} for row in found]
    return rows


def losses(options):
    """Each learner's out-of-fold loss over its peer's, on the same folds."""
    ihdp_first = datasets.study(options.data, "ihdp")
    ihdp_first["data"] = ihdp_first["data"].query("realisation == 1")
    nonlinear = {
        "data": designs.Nonlinear(2500).frame(),
        "outcome": "y",
        "treatment": "a",
        "covariates": [f"x{k}" for k in range(1, 6)],
    }
    studies = {
        "NHEFS": datasets.study(options.data, "nhefs"),
        "RHC": datasets.study(options.data, "rhc"),
        "IHDP": ihdp_first,
        "Nonlinear": nonlinear,
    }

    def loss(arguments, **models):
        table = jaxdr.treatment_effect(**arguments, **models, per_arm=True, **ONE_SPLIT).losses()
        table = table[table["weight"].isna()]
        return table["log_loss"].fillna(table["loss"]).to_numpy()

    rows = []
    for name in ("MLP", "Lasso", "GAM", "Boosting", "Stack"):
        rows.append({"Learner": f"`{name}`"})
        regressor, classifier = peers.models(name)
        for title, arguments in studies.items():
            theirs = loss(
                arguments,
                treatment_learner=classifier,
                outcome_learner=classifier if title == "RHC" else regressor,
            )
            ratios = loss(arguments, learner=getattr(learners, name)()) / theirs
            rows[-1][title] = ", ".join(f"**{r:.2f}**" if r > 1.03 else f"{r:.2f}" for r in ratios)
    return rows


def precision(options):
    """How far float32 moves the results, as a share of the standard error."""
    rows = []
    for design, learner in (
        (designs.Linear(2000, 10), "GLM"),
        (designs.Linear(1_000_000, 20), "GLM"),
        (designs.Nonlinear(2500), "Stack"),
    ):
        double, single = (
            simulated(
                jaxdr.treatment_effect,
                design,
                0,
                learner=getattr(learners, learner)(),
                repeats=1,
                compute=jaxdr.Compute(dtype=dtype, progress=False),
            ).table()
            for dtype in ("float64", "float32")
        )
        gaps = (
            (single[["estimate", "se"]] - double[["estimate", "se"]])
            .abs()
            .div(double["se"], axis=0)
            .max()
        )
        rows.append(
            {
                "Fit": f"`{learner}`, {design.n:,} rows",
                "Estimate": f"{gaps['estimate']:.0e}",
                "SE": f"{gaps['se']:.0e}",
            }
        )
    return rows


SECTIONS = {
    f.__name__: f
    for f in (
        coverage,
        instruments,
        small_samples,
        schemes,
        ihdp,
        real_data,
        ranking,
        posterior,
        curve,
        losses,
        precision,
    )
}


def main():
    parser = pages.parser(__doc__, SECTIONS)
    parser.add_argument("--data", type=Path, required=True, help="the folder of third-party data")
    parser.add_argument("--replicates", type=int, default=500)
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # several designs are meant to set off the warnings
    for name in options.sections or SECTIONS:
        pages.publish("validation.md", name, pages.markdown(SECTIONS[name](options)), options.write)
    pages.publish(
        "validation.md", "machine", pages.machine("scikit-learn", "lightgbm"), options.write
    )


if __name__ == "__main__":
    main()
