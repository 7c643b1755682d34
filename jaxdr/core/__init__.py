"""The mathematics, in pure JAX. It follows the dtype of its inputs and never raises on values."""

from jaxdr.core.entries import ate, instrumental, partially_linear
from jaxdr.core.estimate import Estimate, Pooled, pool
from jaxdr.core.given import aipw, tmle
from jaxdr.core.score import project, score_statistic, solve

__all__ = [
    "Estimate",
    "Pooled",
    "aipw",
    "ate",
    "instrumental",
    "partially_linear",
    "pool",
    "project",
    "score_statistic",
    "solve",
    "tmle",
]
