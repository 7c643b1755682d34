"""Deal equal chunks of a job to every device of every process."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm
lazy from jax.experimental.multihost_utils import process_allgather

from jaxdr.batch.threads import with_settings

PROGRESS_DELAY = 2  # seconds


class Runner:
    """Runs `work(data, lanes)` over the lanes `0 .. total - 1`, a chunk at a time.

    Every chunk has the same size, so it compiles once; the last is padded with the lane -1.
    A chunk always goes to the same device, which is where anything kept from it lives.
    `threads` is the number of chunks at once per device; with 0, all run in the calling thread.
    """

    def __init__(self, data: Any, total: int, size: int, threads: int, label: str | None) -> None:
        self.total, self.size, self.threads, self.label = total, size, threads, label
        self.chunks = -(-total // size)
        self.data = data
        self._copies: dict[int, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        # Unpickled outside `enable_x64`, JAX arrays would be rounded to float32.
        return {**vars(self), "data": jax.device_get(self.data), "_copies": {}}

    def lanes(self, chunk: int) -> np.ndarray:
        """The lanes of one chunk."""
        lanes = np.arange(chunk * self.size, (chunk + 1) * self.size, dtype=np.int32)
        return np.where(lanes < self.total, lanes, -1)

    def call(self, work: Callable[[Any, np.ndarray], Any], chunk: int) -> Any:
        """Run one chunk, on a copy of the data that its device receives once."""
        slot = chunk // jax.process_count() % jax.local_device_count()
        if slot == 0:
            return work(self.data, self.lanes(chunk))
        device = jax.local_devices()[slot]
        if slot not in self._copies:
            self._copies[slot] = jax.tree.map(
                lambda leaf: jax.device_put(leaf, device) if isinstance(leaf, jax.Array) else leaf,
                self.data,
            )
        with jax.default_device(device):
            return work(self._copies[slot], self.lanes(chunk))

    def map(self, work: Callable[[Any, np.ndarray], Any]) -> Any:
        """Run every chunk, and join the results as NumPy arrays with the lanes first.

        A result's leaves may each hold several consecutive rows per lane.
        """
        processes = jax.process_count()
        rounds = -(-self.chunks // processes)
        # A process with no chunk left repeats the last one, as all must gather equal shapes.
        mine = np.minimum(np.arange(rounds) * processes + jax.process_index(), self.chunks - 1)
        joined: Any = None
        for position, result in self._results(work, mine.tolist()):
            if joined is None:
                joined = jax.tree.map(lambda a: np.empty((rounds, *a.shape), a.dtype), result)
            jax.tree.map(functools.partial(_store, position), joined, result)
        if processes > 1:
            joined = jax.tree.map(
                lambda leaf: np.concatenate(leaf.swapaxes(0, 1)), process_allgather(joined)
            )
        return jax.tree.map(self._without_padding, joined)

    def _without_padding(self, leaf: np.ndarray) -> np.ndarray:
        return leaf.reshape(-1, *leaf.shape[2:])[: self.total * leaf.shape[1] // self.size]

    def _results(self, work: Any, chunks: list[int]) -> Iterator[tuple[int, Any]]:
        @with_settings
        def finish(chunk: int) -> Any:
            return jax.tree.map(np.asarray, self.call(work, chunk))

        workers = min(self.threads * jax.local_device_count(), len(chunks))
        quiet = self.label is None or jax.process_index() > 0
        pool = ThreadPoolExecutor(workers) if workers > 1 else None
        try:
            with tqdm(
                total=self.total, desc=self.label, delay=PROGRESS_DELAY, disable=quiet, leave=False
            ) as bar:
                for position, result in enumerate((pool.map if pool else map)(finish, chunks)):
                    bar.update(min(self.size * jax.process_count(), self.total - bar.n))
                    yield position, result
        finally:
            if pool:
                pool.shutdown(wait=False, cancel_futures=True)


def _store(position: int, joined: np.ndarray, result: np.ndarray) -> None:
    joined[position] = result


def as_key(seed: Any) -> np.ndarray:
    """The raw key of an integer or of a JAX key; `jax.random.key(s)` and `s` give the same."""
    if isinstance(seed, int | np.integer):
        return np.array(divmod(int(seed) % 2**64, 2**32), np.uint32)
    if isinstance(seed, jax.Array) and seed.ndim <= 1 and jax.random.key_data(seed).ndim == 1:
        return np.asarray(jax.random.key_data(seed))[-2:]
    raise TypeError(f"seed must be an integer or one JAX key, not {seed!r}.")
