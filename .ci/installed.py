"""The main job, run from an installed jaxdr that has none of its extras."""

import jaxdr

assert "site-packages" in jaxdr.__file__
data = jaxdr.designs.Nonlinear(1000).frame()
fit = jaxdr.treatment_effect(
    data, outcome="y", treatment="a", covariates=["x1", "x2", "x3", "x4", "x5"]
)
assert "Stack" in fit.report()
assert (fit.table().query("estimand == 'ate'").eval("abs(estimate - 1) < 3 * se")).all()
try:
    fit.plot()
except ModuleNotFoundError as error:
    assert "pip install matplotlib" in str(error)
else:
    raise AssertionError("matplotlib should not be among the dependencies")
