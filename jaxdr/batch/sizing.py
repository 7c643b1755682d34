"""How much work to hand a device at once, and how much to keep on it."""

import os
from dataclasses import dataclass

import jax

# Sizes that divide the usual numbers of repeats. While padding is cheap, a size does not depend
# on that number itself, so that one compiled program serves them all.
CHUNK_SIZES = (1, 2, 5, 10, 25, 50, 100)
BYTES_PER_CELL = 64  # of scratch memory, for each row of each fit
CPU_MEMORY = 2**30
MOST_CPU_FITS = 125  # more gain nothing, and a job with few repeats pays for a whole chunk
CACHE_CELLS = 2**17
CPU_BATCHES_PER_ACCELERATOR = 512
FREE_CPU_BATCHES = 8  # an accelerator does this much in the time that it takes to start anything


@dataclass(frozen=True)
class Compute:
    """How a job is run. Only `dtype` changes the results by more than rounding.

    Args:
        chunk_size: repeats or replicates computed at once; by default it follows from the size
            of the problem and the device's memory.
        memory: bytes of predictions to keep. Past it, each new table fits the models again.
            The default is 1 GiB on a CPU, and a quarter of an accelerator's memory.
        dtype: `"float64"` or `"float32"`. Tables are float64 either way.
        progress: whether to show a progress bar once a job has run for two seconds.
    """

    chunk_size: int | None = None
    memory: int | None = None
    dtype: str = "float64"
    progress: bool = True

    def __post_init__(self) -> None:
        if self.dtype not in ("float64", "float32"):
            raise ValueError(f"dtype must be 'float64' or 'float32', not {self.dtype!r}.")
        if self.chunk_size is not None and self.chunk_size < 1:
            raise ValueError(f"chunk_size must be at least 1, not {self.chunk_size}.")


def on_cpu() -> bool:
    """Whether JAX computes on the CPU."""
    return jax.default_backend() == "cpu"


def memory_budget() -> int:
    """Bytes that a job may use for scratch, and again for stored results."""
    return CPU_MEMORY if on_cpu() else jax.local_devices()[0].memory_stats()["bytes_limit"] // 4


def repeats_per_chunk(best_fits: int, folds: int, rows: int, repeats: int) -> int:
    """What fits in a CPU's cache, as the learners judge it; on an accelerator, in its memory."""
    if on_cpu():
        fits = min(best_fits, MOST_CPU_FITS)
    else:
        share = -(-repeats // jax.device_count())
        needed = folds * min(size for size in CHUNK_SIZES if size >= min(share, CHUNK_SIZES[-1]))
        fits = min(
            max(needed, FREE_CPU_BATCHES * best_fits),
            CPU_BATCHES_PER_ACCELERATOR * max(best_fits, 1),
            memory_budget() // (BYTES_PER_CELL * rows),
        )
    return max(size for size in CHUNK_SIZES if size == 1 or size * folds <= fits)


def chunks_at_once(cells: int) -> int:
    """Host threads per device. XLA keeps about one core busy with a cache-sized chunk."""
    if not on_cpu():
        return 1
    cores = (os.cpu_count() or 1) // jax.local_device_count()
    return max(1, min(cores, memory_budget() // (BYTES_PER_CELL * cells)))


def replicates_per_chunk(cells: int) -> int:
    """How many data sets to analyse at once, when the largest array of one has `cells` numbers."""
    room = CACHE_CELLS if on_cpu() else memory_budget() // BYTES_PER_CELL
    return max(1, min(room // cells, 100 if on_cpu() else 2000))
