from contract import Contract

from jaxdr.learners.boosting import Boosting


class TestContract(Contract):
    learner = Boosting()
