"""The third-party data sets, read from a folder. docs/validation.md says where to get them."""

import pandas as pd

from bench.jobs import NHEFS

RHC_UNUSED = [
    "dth30",
    "swang1",
    "death",
    "sadmdte",
    "dschdte",
    "dthdte",
    "lstctdte",
    "t3d30",
    "ptid",
    "cat2",
    "adld3p",
    "urin1",
]
LALONDE = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"]
PENSION = ["age", "inc", "educ", "fsize", "marr", "twoearn", "db", "pira", "hown"]
CARD = [
    "exper",
    "expersq",
    "black",
    "smsa",
    "south",
    "smsa66",
    *(f"reg66{k}" for k in range(2, 10)),
]
EAGER = ["loss_num", "age", "time_try_pregnant", "BMI", "meanAP"]
ROLES = {
    "nhefs": ("wt82_71", "qsmk", NHEFS),
    "rhc": ("dth30", "swang1", None),
    "ihdp": ("y_factual", "treatment", [f"x{k}" for k in range(1, 26)]),
    "lalonde_nsw": ("re78", "treat", LALONDE),
    "lalonde_psid": ("re78", "treat", LALONDE),
    "pension_401k": ("net_tfa", "e401", PENSION),
    "card": ("lwage", "educ", CARD),
    "eager_sim_rct": ("sim_Y", "sim_Tx", EAGER),
}


def study(folder, name):
    """The arguments of an analysis of this data set's rows with an outcome."""
    data = pd.read_csv(next(folder.glob(f"{name}.csv*")))
    outcome, treatment, covariates = ROLES[name]
    options = {
        "data": data.dropna(subset=outcome),
        "outcome": outcome,
        "treatment": treatment,
        "covariates": covariates,
    }
    if name == "rhc":
        options |= {"covariates": list(data.columns.drop(RHC_UNUSED)), "reference": "No RHC"}
    return options
