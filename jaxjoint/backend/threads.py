"""Parallel execution of compiled functions. JAX's settings are thread-local, so every worker repeats them."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from threadpoolctl import ThreadpoolController

from jaxjoint.backend.compilation import compile_in_background
from jaxjoint.backend.devices import Devices
from jaxjoint.backend.precision import with_caller_settings
from jaxjoint.numerics.jit import jit
from jaxjoint.numerics.row_batches import count_available_cores

_WORKER_NAME_PREFIX = "jaxjoint-worker"


def map_in_threads[Result](
    function: Callable[[Any], Result], items: Iterable[Any], devices: Devices | None = None
) -> list[Result]:
    """Apply `function`, which blocks on compiled code, to `items` in a pool of one thread per available core.

    The calls are sequential if `devices` has several devices, because all of them must execute the calls in the
    same order. They are also sequential on an accelerator, which a single call saturates, and inside a worker.
    """
    items = list(items)
    is_nested = threading.current_thread().name.startswith(_WORKER_NAME_PREFIX)
    if len(items) <= 1 or is_nested or (devices is not None and (devices.device_count > 1 or devices.is_accelerator)):
        return list(map(function, items))
    with ThreadPoolExecutor(count_available_cores(), _WORKER_NAME_PREFIX) as executor:
        return list(executor.map(with_caller_settings(function), items))


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()


def limit_blas_threads() -> AbstractContextManager[Any]:
    """Return a context in which BLAS uses one thread, because its idle threads spin and compete with a thread pool."""
    return _get_threadpool_controller().limit(limits=1, user_api="blas")


@cache
def _vectorize_over_chains(chain_fn: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def run_vectorized(shared_input: Any, chain_inputs: Sequence[Any]) -> list[Any]:
        stacked_inputs = jax.tree.map(lambda *leaves: jnp.stack(leaves), *chain_inputs)
        stacked_outputs = jax.vmap(chain_fn, (None, 0))(shared_input, stacked_inputs)
        return [jax.tree.map(lambda leaf, k=k: leaf[k], stacked_outputs) for k in range(len(chain_inputs))]

    return jit(run_vectorized)


def precompile_chains(chain_fn: Any, shared_input: Any, chain_inputs: Sequence[Any], devices: Devices) -> Future[Any]:
    """Start compiling, in the background, the function that `run_chains` calls for the same arguments."""
    if devices.is_accelerator:
        return compile_in_background(_vectorize_over_chains(chain_fn), shared_input, list(chain_inputs))
    return compile_in_background(chain_fn, shared_input, chain_inputs[0])


def run_chains(chain_fn: Any, shared_input: Any, chain_inputs: Sequence[Any], devices: Devices) -> list[Any]:
    """Return the result of the jitted `chain_fn(shared_input, chain_input)` for each item of `chain_inputs`.

    On a CPU the calls go through `map_in_threads`. On an accelerator they are vectorised into a single call.
    """
    if devices.is_accelerator:
        return _vectorize_over_chains(chain_fn)(shared_input, list(chain_inputs))
    chain_fn.trace(shared_input, chain_inputs[0])  # Trace in one thread only: see `compile_in_background`.
    return map_in_threads(
        lambda chain_input: jax.block_until_ready(chain_fn(shared_input, chain_input)), chain_inputs, devices
    )


@jax.custom_batching.custom_vmap
def reduce_any_chain(condition: jax.Array) -> jax.Array:
    """Return whether the scalar `condition` holds for any of the chains that are vectorised together.

    Control flow that depends only on the result is not vectorised, so a branch that no chain needs is skipped.
    """
    return condition


reduce_any_chain.def_vmap(lambda _size, _is_batched, conditions: (conditions.any(), False))
