"""How the core meets JAX's transformations: records, compilation and undefined derivatives."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn, dataclass_transform

import jax
from jax.extend.core import take_current_trace

type HostOrDevice = Any  # a NumPy or a JAX array

# XLA uses half of an AVX-512 register unless told otherwise. Only an outermost `jit` may say so.
WIDE_VECTORS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}


def static(**options: Any) -> Any:
    """Mark a field of a `record` as part of its structure: changing it compiles again."""
    return field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def record[T](cls: type[T]) -> type[T]:
    """Make a class an immutable dataclass that can pass through `jit` and `vmap`."""
    return jax.tree_util.register_dataclass(dataclass(frozen=True, eq=False)(cls))


def compiled[**P, T](
    *static_names: str, **options: str
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`jax.jit` with exact matrix products; GPUs would round float32 ones to 10 bits."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def exact(*args: P.args, **kwargs: P.kwargs) -> T:
            with jax.default_matmul_precision("highest"):
                return function(*args, **kwargs)

        inner = jax.jit(exact, static_argnames=static_names)
        outermost = jax.jit(
            exact, static_argnames=static_names, compiler_options=WIDE_VECTORS | options
        )

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            return (inner if is_tracing() else outermost)(*args, **kwargs)

        return call

    return decorate


def is_tracing() -> bool:
    """Whether this code runs under `jit`, `vmap`, `grad` or another transformation."""
    with take_current_trace() as current:
        return type(current).__name__ != "EvalTrace"


def refuse_derivatives[T](tree: T, name: str) -> T:
    """Pass `tree` through, but raise if it is differentiated, which would silently be wrong."""

    @jax.custom_jvp
    def identity(value: T) -> T:
        return value

    @identity.defjvp
    def refuse(primals: Any, tangents: Any) -> NoReturn:
        raise TypeError(
            f"{name} is not differentiable with respect to its training data or settings. Use "
            "GLM, or fit first and differentiate core.aipw or core.tmle with the predictions."
        )

    return identity(tree)
