"""Per-subject arithmetic on stacks, written once for NumPy and for JAX.

A large cohort's stacks never leave their devices. A small cohort's are processed by NumPy, which takes less time than
compiling would.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxjoint.backend.batching import BlockLayout, map_reduce_blocks
from jaxjoint.backend.compilation import jit_for_devices
from jaxjoint.backend.devices import to_host
from jaxjoint.numerics import collectives

MAX_HOST_SUBJECT_COUNT = 2**15
"""The largest number of subjects per process, including padding, whose stacks are processed by NumPy."""

StackFn = Callable[[Any, Any, Any], tuple[Any, Any]]
"""A function `(xp, replicated, stacks) -> (total, stacks)`, where `xp` is `numpy` or `jax.numpy`.

It receives any number of blocks of each stack, and must treat them independently. `total` is a scalar that is summed
over all blocks, or None.
"""


def map_stacks(layout: BlockLayout, stack_fn: StackFn, replicated: Any, stacks: Any) -> tuple[Any, Any]:
    """Apply `stack_fn` to the blocks of `stacks` that hold subjects.

    Args:
        layout: the layout of the stacks.
        stack_fn: a module-level function, whose compiled form is cached.
        replicated: a pytree of small host arrays, which must be identical in all processes.
        stacks: a pytree of stacks on the devices.

    Returns:
        The total over all processes, and the resulting stacks on the devices, which are 0 in the unused blocks.
    """
    devices = layout.devices
    if layout.blocks_per_shard * layout.shard_count * layout.block_size > MAX_HOST_SUBJECT_COUNT:
        compiled_fn = jit_for_devices(_build_block_loop(stack_fn, devices.mesh), devices)
        return compiled_fn(replicated, stacks, np.int64(layout.blocks_per_shard))

    block_indices = layout.block_indices
    with np.errstate(all="ignore"):
        total, outputs = stack_fn(np, replicated, jax.tree.map(lambda stack: to_host(stack)[block_indices], stacks))

    def pad_blocks(blocks: np.ndarray) -> np.ndarray:
        stack = layout.allocate_stack(*blocks.shape[1:-1], dtype=blocks.dtype, row_count=blocks.shape[-1])
        stack[block_indices] = blocks
        return stack

    output_stacks = devices.shard_arrays(jax.tree.map(pad_blocks, outputs))
    return (None if total is None else collectives.all_reduce_sum(total)), output_stacks


@cache
def _build_block_loop(stack_fn: StackFn, mesh: Mesh | None) -> Callable[[Any, Any, Any], tuple[Any, Any]]:
    """Return a function that applies `stack_fn` to one block at a time, so that its intermediate arrays are small."""

    def process_block(replicated: Any, _: jax.Array, block: Any) -> tuple[Any, Any]:
        total, outputs = stack_fn(jnp, replicated, jax.tree.map(lambda array: array[None], block))
        return total, jax.tree.map(lambda array: array[0], outputs)

    def loop_over_blocks(replicated: Any, stacks: Any, blocks_per_shard: jax.Array) -> tuple[Any, Any]:
        output_template = jax.tree.map(jnp.zeros_like, jax.eval_shape(partial(stack_fn, jnp), replicated, stacks))
        return map_reduce_blocks(process_block, replicated, stacks, output_template, blocks_per_shard, mesh)

    loop_over_blocks.__name__ = stack_fn.__name__
    return loop_over_blocks
