"""JIT compilation, in the foreground and in the background."""

import gc
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import jax

from jaxjoint.backend.devices import Devices
from jaxjoint.backend.precision import with_caller_settings
from jaxjoint.numerics.jit import clear_jit_caches, jit

_MAX_MAP_COUNT_PATH = Path("/proc/sys/vm/max_map_count")

COMPILED_SIGNATURES: set[tuple[Any, ...]] = set()
"""The argument structures and shapes that callers have precompiled for. `evict_jit_caches` empties it."""


def jit_for_devices(function: Callable[..., Any], devices: Devices | None = None) -> Any:
    """Return `function` jitted with the compiler options for `devices`. Repeated calls return the same object.

    On a CPU it is compiled at LLVM optimisation level 1, at which this package's loops are up to twice as fast.
    """
    if (devices or Devices()).is_accelerator or jax.config.values.get("jax_disable_most_optimizations"):
        return _jit_with_options(function)
    return _jit_with_options(function, xla_backend_optimization_level=1)


@cache
def _jit_with_options(function: Callable[..., Any], **compiler_options: int) -> Any:
    return jit(function, compiler_options=compiler_options or None)


def evict_jit_caches() -> None:
    """Free the package's compiled code if the process uses more than half of the memory mappings that Linux allows.

    The compiled functions of one model use a thousand mappings or more, and XLA crashes at the limit. The caller's
    own compiled functions are not affected.
    """
    with suppress(OSError):
        mapping_count = Path("/proc/self/maps").read_bytes().count(b"\n")
        if mapping_count > int(_MAX_MAP_COUNT_PATH.read_text()) / 2:
            clear_jit_caches()
            COMPILED_SIGNATURES.clear()
            gc.collect()


def compile_in_background(jitted_fn: Any, *args: Any) -> Future[Any]:
    """Start compiling `jitted_fn` in another thread, for the shapes, dtypes and devices of `args`.

    The calling thread traces it, because JAX cannot differentiate one cached function in two threads at once.
    The calling thread also lowers it, because lowering runs in Python and would contend with the caller for the GIL.
    """
    lowered = jitted_fn.trace(*args).lower()
    executor = ThreadPoolExecutor(1)
    future = executor.submit(with_caller_settings(lowered.compile))
    executor.shutdown(wait=False)
    return future
