"""Nuisance models. Each does regression, two classes or several, as it is told."""

from jaxdr.core.learner import Learner, Task
from jaxdr.learners.glm import GLM

__all__ = ["GLM", "Learner", "Task"]
