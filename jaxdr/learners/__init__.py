"""Nuisance models. Each does regression, two classes or several, as it is told."""

from jaxdr.core.learner import Learner, Task
from jaxdr.learners.adapter import Sklearn
from jaxdr.learners.bayesian import BayesianMLP
from jaxdr.learners.boosting import Boosting
from jaxdr.learners.gam import GAM
from jaxdr.learners.glm import GLM
from jaxdr.learners.lasso import Lasso
from jaxdr.learners.mean import Mean
from jaxdr.learners.mlp import MLP
from jaxdr.learners.stack import Stack

__all__ = [
    "GAM",
    "GLM",
    "MLP",
    "BayesianMLP",
    "Boosting",
    "Lasso",
    "Learner",
    "Mean",
    "Sklearn",
    "Stack",
    "Task",
]
