"""The opt-in to JAX's compilation cache."""

import os

import jax


def cache_compilations(directory: str | os.PathLike[str]) -> None:
    """Keep compiled programs in a directory, so that later processes start faster.

    This sets JAX's own cache for the whole process, with no limit on its size. JAX runs what it
    finds there, so use a directory that only you can write to.
    """
    jax.config.update("jax_compilation_cache_dir", os.path.expanduser(directory))
    # By default JAX stores only programs that took a second to compile, and ours are smaller.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
