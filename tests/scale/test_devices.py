"""The same user code gives the same numbers on several devices, and in several processes."""

import _thread
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from jaxdr.batch.runner import Runner


def start(*arguments):
    command = [sys.executable, Path(__file__).with_name("job.py"), *arguments]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"JAX_PLATFORMS": "cpu"}
    )


def result(process):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return json.loads(output.split("RESULT ")[1].splitlines()[0])


@pytest.fixture(scope="module")
def alone():
    return result(start("1"))


def test_three_devices(alone):
    shared = result(start("3"))
    assert (alone["devices"], shared["devices"]) == (1, 3)
    np.testing.assert_allclose(shared["numbers"], alone["numbers"], rtol=1e-12)


def test_two_processes(alone):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    for shared in map(result, [start("1", address, rank) for rank in "01"]):
        assert shared["chunks"] < alone["chunks"]
        np.testing.assert_allclose(shared["numbers"], alone["numbers"], rtol=1e-12)


def test_an_interrupt_abandons_the_remaining_chunks():
    started = []

    def work(data, lanes):
        started.append(lanes[0])
        if lanes[0] == 20:
            _thread.interrupt_main()
        threading.Event().wait(0.01)
        return lanes

    # A process started in the background ignores interrupts.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        Runner(None, 1000, 1, 2, None).map(work)
    signal.signal(signal.SIGINT, previous)
    assert len(started) < 500


def test_importing_loads_neither_scikit_learn_nor_matplotlib():
    code = "import sys, jaxdr; print({'sklearn', 'matplotlib', 'scipy.stats'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
