"""The submit host's services to a job. It notes on whose terms each question was put."""

from ec2e.job_services.sealing import seal
from ec2e.protocol.failures import fault


class FakeServices:
    def __init__(self):
        self.asked = []  # each question, with its AskingJob
        self.failure = None  # the Cause of every answer's fault, while set

    def check(self, work, progress):
        pass

    def answer(self, question, asker, progress):
        if self.failure:
            raise fault(self.failure, "a credential")
        self.asked.append((question, asker))
        return seal(asker.owner, asker.key)
