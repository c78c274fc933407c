"""Scoped use of JAX's float64 mode and default device, which are thread-local settings."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import jax
import numpy as np

from jaxjoint.garbage_collection import raised_gc_threshold


def with_float64[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wrap `function` to enable float64 in JAX and raise the garbage collection threshold during each call only."""

    @wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with jax.enable_x64(True), raised_gc_threshold():
            return function(*args, **kwargs)

    return wrapper


@contextmanager
def use_precision(dtype: Any) -> Iterator[None]:
    """Trace the enclosed code with `dtype`, float32 or float64, as the type of every constant.

    A GPU needs the highest matrix precision, or it would keep only 10 bits of mantissa. On a CPU that setting only
    makes products several times slower.
    """
    if dtype == np.float64:
        yield
        return
    with jax.enable_x64(False), jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
        yield


def convert_to_32_bits[Tree](tree: Tree) -> Tree:
    """Convert the float64 and int64 arrays of a pytree to float32 and int32."""
    narrow_dtypes = {np.dtype(np.float64): np.float32, np.dtype(np.int64): np.int32}
    return jax.tree.map(lambda array: array.astype(narrow_dtypes.get(array.dtype, array.dtype)), tree)


def with_caller_settings[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wrap `function` for a worker thread, which then uses float64 and the default device of the calling thread."""
    default_device = jax.config.jax_default_device

    @with_float64
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with jax.default_device(default_device):
            return function(*args, **kwargs)

    return wrapper
