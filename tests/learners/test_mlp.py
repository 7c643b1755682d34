from contract import Contract

from jaxdr.learners.mlp import MLP


class TestContract(Contract):
    learner = MLP()
