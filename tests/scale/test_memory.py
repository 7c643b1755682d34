import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="reads its peak memory from /proc")
def test_boosting_does_not_gather_memory_round_by_round():
    job = {"rows": 100_000, "columns": 20, "repeats": 1, "learner": "Boosting"}
    output = subprocess.check_output(
        [sys.executable, "-m", "bench.large", "analysis", json.dumps(job)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
    )
    # It needs about 800 MiB, imports included; holding each round's scratch takes 1,900 or more.
    assert json.loads(output)[1] < 1400
