"""The time and peak memory of one large job, compilation included."""

import json
import sys

import jaxdr
from bench.jobs import Job, best_time, jaxdr_call, peak_mebibytes


def estimate(key, data):
    return {"aipw": jaxdr.core.ate(key, *data, learner=jaxdr.learners.GLM())}


if __name__ == "__main__":
    size = json.loads(sys.argv[2])
    if sys.argv[1] == "study":
        design = jaxdr.designs.Linear(100, 2)
        seconds = best_time(
            lambda: jaxdr.simulate(design, estimate, truth=1, replicates=size).table(), 1e-9
        )[0]
    else:
        job = Job(**size)
        data = job.frame()
        seconds = best_time(lambda: jaxdr_call(job, *data), 1e-9)[0]
    print(json.dumps([seconds, peak_mebibytes()]))
