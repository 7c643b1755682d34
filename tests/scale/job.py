"""One analysis and one study, printed as JSON. Arguments: devices [address rank]."""

import json
import sys

import jax

jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))
if sys.argv[2:]:
    address, rank = sys.argv[2:]
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )

import jaxdr  # noqa: E402

used = set()


def note(values):
    used.update(device.id for device in values.devices())


class Watched(jaxdr.learners.GLM):
    def answer(self, task, queries):
        answers = super().answer(task, queries)
        note(answers.predictions[0])
        calls.append(1)
        return answers


calls = []
fit = jaxdr.partially_linear(
    jaxdr.designs.Linear(200).frame(),
    outcome="y",
    treatment="x1",
    covariates=["x2", "a"],
    learner=Watched(),
    repeats=9,
    compute=jaxdr.Compute(chunk_size=2),
)
chunks = len(calls) // 2
study = jaxdr.simulate(jax.random.normal, lambda key, x: {"x": (x, 1.0)}, truth=0, replicates=450)
numbers = [
    *fit.table(per_repeat=True)["estimate"],
    *fit.table(by="a")["se"],
    *fit.predictions(3)["outcome"],
    *study.replicates()["estimate"],
]
print("RESULT", json.dumps({"numbers": numbers, "devices": len(used), "chunks": chunks}))
