"""The effect of quitting smoking on weight gain (kg) in NHEFS, from 100 repeated splits.

The data is from the US National Center for Health Statistics, as prepared by Hernán and Robins.
Give a file name to save a figure as well.
"""

import sys

from causaldata import nhefs_complete

import jaxdr

data = nhefs_complete.load_pandas().data
covariates = [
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
fit = jaxdr.treatment_effect(
    data,
    outcome="wt82_71",
    treatment="qsmk",
    covariates=covariates,
    learner=jaxdr.learners.GLM(),
    repeats=100,
)
print(fit)

if sys.argv[1:]:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 3, figsize=(13, 3.6), layout="constrained")
    fit.plot_overlap(axes[0])
    fit.plot_balance(axes[1])
    fit.plot(axes[2], method=["aipw", "tmle", "gcomp", "ipw", "naive"])
    figure.savefig(sys.argv[1], dpi=100)
