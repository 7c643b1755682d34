"""Host threads that keep the caller's JAX settings, which otherwise belong to one thread."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax


def with_settings[T](function: Callable[..., T]) -> Callable[..., T]:
    """The function, to run in any thread under this one's precision and device."""
    x64, device = jax.enable_x64.value, jax.default_device.value

    def call(*arguments: Any) -> T:
        with jax.enable_x64(x64), jax.default_device(device):
            return function(*arguments)

    return call


def side_by_side[T](function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """`map`, with the first item in this thread and the rest in another."""
    if len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(1) as pool:
        rest = pool.submit(with_settings(lambda: list(map(function, items[1:]))))
        return [function(items[0]), *rest.result()]
