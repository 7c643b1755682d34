"""Doubly robust causal estimators as one JAX kernel."""

from jaxdr import core, learners
from jaxdr.analysis.slope_fit import InstrumentalFit, PartiallyLinearFit
from jaxdr.analysis.slopes import instrumental, partially_linear
from jaxdr.analysis.treatment import treatment_effect
from jaxdr.analysis.treatment_fit import TreatmentFit
from jaxdr.batch.cache import cache_compilations
from jaxdr.batch.sizing import Compute
from jaxdr.data.errors import DataError, InferenceWarning, OverlapWarning
from jaxdr.report.plots import forest
from jaxdr.simulation import designs
from jaxdr.simulation.simulate import Simulation, simulate

__all__ = [
    "Compute",
    "DataError",
    "InferenceWarning",
    "InstrumentalFit",
    "OverlapWarning",
    "PartiallyLinearFit",
    "Simulation",
    "TreatmentFit",
    "cache_compilations",
    "core",
    "designs",
    "forest",
    "instrumental",
    "learners",
    "partially_linear",
    "simulate",
    "treatment_effect",
]
