"""How the core meets JAX's transformations: records, compilation and undefined derivatives."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn, ParamSpec, TypeVar, cast, dataclass_transform

import jax

P = ParamSpec("P")
T = TypeVar("T")


def static(**options: Any) -> Any:
    """Mark a field of a `record` as part of its structure: changing it compiles again."""
    return field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def record(cls: type[T]) -> type[T]:
    """Make a class an immutable dataclass that can pass through `jit` and `vmap`."""
    return jax.tree_util.register_dataclass(dataclass(frozen=True, eq=False)(cls))


def compiled(*static_names: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`jax.jit` with exact matrix products; GPUs would round float32 ones to 10 bits."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def exact(*args: P.args, **kwargs: P.kwargs) -> T:
            with jax.default_matmul_precision("highest"):
                return function(*args, **kwargs)

        return cast(Callable[P, T], jax.jit(exact, static_argnames=static_names))

    return decorate


def refuse_derivatives(tree: T, name: str) -> T:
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
