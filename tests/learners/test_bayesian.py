from contract import Contract

from jaxdr.learners.bayesian import BayesianMLP


class TestContract(Contract):
    learner = BayesianMLP()
