import os

import jax
import pytest

# Otherwise the first worker takes most of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Most tests spend their time compiling, so only those marked `optimised` optimise."""
    quick = not request.node.get_closest_marker("optimised")
    jax.config.update("jax_disable_most_optimizations", quick)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations():
    """The names of the programs that are compiled during a test."""
    names = []

    def listen(event, seconds, fun_name=None, **details):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)
