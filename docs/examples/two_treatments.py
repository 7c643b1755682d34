"""Slopes can rank treatments wrongly (Lal, Chou and Schaefer). Give a file name for the figure."""

import sys

import pandas as pd

import jaxdr

data = jaxdr.designs.TwoTreatments().frame()
slopes = jaxdr.partially_linear(
    data, outcome="y", treatment=["a1", "a2"], covariates=["x1"]
).table()
tables = {}
for own, other in (("a1", "a2"), ("a2", "a1")):
    fit = jaxdr.treatment_effect(data, outcome="y", treatment=own, covariates=["x1", other])
    tables[f"{own}, slope"] = slopes[slopes["term"] == own]
    tables[f"{own}, average effect"] = fit.table(method="aipw")
    for value, table in fit.table(method="aipw", by="x1").groupby("group"):
        tables[f"{own}, where x1 = {value}"] = table
print(pd.concat(tables).query("estimand != 'mean'").droplevel(1)[["estimate", "se"]])

if sys.argv[1:]:
    jaxdr.forest(tables).figure.savefig(sys.argv[1], dpi=100)
