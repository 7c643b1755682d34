from contract import Contract

from jaxdr.learners import GLM


class TestContract(Contract):
    learner = GLM()
    leak = 1e-7
