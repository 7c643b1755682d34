from contract import Contract

from jaxdr.learners.gam import GAM


class TestContract(Contract):
    learner = GAM()
