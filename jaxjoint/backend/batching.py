"""The partition of subjects into blocks, whose shapes are rounded up so that refits reuse compiled functions."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jaxjoint.backend.devices import SHARD_AXIS, Devices, to_host
from jaxjoint.data.cohort import index_within_groups
from jaxjoint.kernel.factors import AtRiskData
from jaxjoint.kernel.longitudinal import ObservationChunks
from jaxjoint.kernel.survival import CensoringIntervals, RiskIntervals
from jaxjoint.numerics import collectives
from jaxjoint.numerics.pytree import Array
from jaxjoint.numerics.row_batches import run_batches, split_rows

MIN_BLOCK_SIZE = 56
"""Block sizes are multiples of this, because rows of a power-of-2 length would cause CPU cache conflicts."""
CPU_BLOCK_SIZE = 8 * MIN_BLOCK_SIZE
ACCELERATOR_BLOCK_SIZE = 4096 * MIN_BLOCK_SIZE
"""This size saturates a large GPU, while the intermediate arrays of four chains stay within a few GB."""
_MAX_SHARED_CAPACITY = 256 * CPU_BLOCK_SIZE
"""Up to this padded cohort size, a subsample is padded to the cohort's shapes, and reuses its compiled functions."""
_PREDICTION_BLOCK_SIZES = (8, MIN_BLOCK_SIZE, 4 * MIN_BLOCK_SIZE, 32 * MIN_BLOCK_SIZE)
"""Each size needs its own compilation. The last is only for accelerators."""
_MAX_PREDICTION_BLOCK_VALUE_COUNT = 2**23
_XLA_ALIGNMENT_BYTES = 64
_SCATTER_BLOCK_COUNT = 64  # The number of blocks that one thread transposes at a time.


def _ceil_divide(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def _round_up_to_power_of_two(count: int, unit: int = 1) -> int:
    """Round `count` up to `unit` times a power of 2."""
    return unit << max(_ceil_divide(count, unit) - 1, 0).bit_length()


def _round_up_to_bucket(count: int, unit: int, buckets_per_doubling: int) -> int:
    """Round `count` up to a multiple of `unit`, with at most `buckets_per_doubling` possible results per doubling."""
    step = max(_round_up_to_power_of_two(count, unit) // (2 * buckets_per_doubling), unit)
    return max(_ceil_divide(count, step), 1) * step


def _allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an array of zeros that is aligned so that JAX transfers it to a CPU device without copying."""
    byte_count = math.prod(shape) * dtype.itemsize
    buffer = np.zeros(byte_count + _XLA_ALIGNMENT_BYTES, np.uint8)
    offset = -buffer.ctypes.data % _XLA_ALIGNMENT_BYTES
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)


@dataclass(frozen=True)
class BlockLayout:
    """The round-robin assignment of this process's subjects to blocks, and of blocks to its devices.

    Subject i is in block `i % block_count`, and block k is on device `k % shard_count`. A *stack* is an array shaped
    (block, ..., subject in block), with `shard_capacity` consecutive blocks per device. Surplus blocks are padding.
    """

    subject_count: int
    block_size: int
    devices: Devices = field(default_factory=Devices)
    max_subject_count: int = 0  # The largest `subject_count` of any process.
    min_shard_capacity: int = 0

    chunk_length: ClassVar[int | None] = None
    """The length of an observation chunk. If None, it is selected from the data."""

    @classmethod
    def from_row_counts(
        cls, row_counts: np.ndarray, devices: Devices, max_block_size: int = ACCELERATOR_BLOCK_SIZE
    ) -> BlockLayout:
        """Choose the block size for a cohort.

        Every block is padded to the rows of the largest block. The block size is therefore made large enough that
        the subject with the most rows at most doubles the rows of a block.

        Args:
            row_counts: the number of data rows of each of this process's subjects.
            devices: the devices that will hold the blocks.
            max_block_size: the limit up to which blocks are enlarged on an accelerator.
        """
        max_subject_count = int(collectives.all_reduce_max(len(row_counts)))
        max_row_count = collectives.all_reduce_max(row_counts.max())
        max_to_mean_ratio = int(max_row_count / max(collectives.all_reduce_mean(row_counts), 1))
        preferred_size = max(CPU_BLOCK_SIZE, _round_up_to_power_of_two(max_to_mean_ratio, MIN_BLOCK_SIZE))
        block_size = min(_round_up_to_power_of_two(max_subject_count, MIN_BLOCK_SIZE), preferred_size)
        if devices.is_accelerator and max_subject_count > block_size:
            subjects_per_device = _ceil_divide(max_subject_count, len(devices.local_devices))
            blocks_per_device = _ceil_divide(subjects_per_device, max_block_size)
            subjects_per_block = _ceil_divide(subjects_per_device, blocks_per_device)
            block_size = max(block_size, _round_up_to_bucket(subjects_per_block, MIN_BLOCK_SIZE, 8))
        return cls(
            subject_count=len(row_counts), block_size=block_size, devices=devices, max_subject_count=max_subject_count
        )

    def plan_subsample(self, row_counts: np.ndarray) -> BlockLayout:
        """Choose the layout of a subsample of the cohort. `row_counts` is as in `from_row_counts`."""
        layout = self.from_row_counts(row_counts, self.devices)
        if self.shard_capacity * self.block_size > _MAX_SHARED_CAPACITY:
            return layout
        return replace(layout, block_size=self.block_size, min_shard_capacity=self.shard_capacity)

    @property
    def block_count(self) -> int:
        """The number of blocks that contain subjects."""
        return _ceil_divide(self.subject_count, self.block_size)

    @property
    def shard_count(self) -> int:
        """The number of this process's devices."""
        return len(self.devices.local_devices)

    @property
    def blocks_per_shard(self) -> int:
        """The largest number of blocks in use on any device."""
        return _ceil_divide(max(self.max_subject_count, self.subject_count), self.block_size * self.shard_count)

    @property
    def shard_capacity(self) -> int:
        """The number of blocks allocated on each device, including padding."""
        if self.devices.is_accelerator or self.min_shard_capacity:
            return max(self.blocks_per_shard, self.min_shard_capacity)
        if self.blocks_per_shard <= 32:
            return _round_up_to_power_of_two(self.blocks_per_shard)
        return _round_up_to_bucket(self.blocks_per_shard, 1, 8)

    @property
    def block_indices(self) -> np.ndarray:
        """The index of each block on the first axis of a stack."""
        index_in_shard, shard_index = np.divmod(np.arange(self.block_count), self.shard_count)
        return shard_index * self.shard_capacity + index_in_shard

    def allocate_stack(self, *shape: int, dtype: Any = float, row_count: int | None = None) -> np.ndarray:
        """Return a stack of zeros on the host, shaped (block, *shape, `row_count` or else `block_size`)."""
        stack_shape = self.shard_count * self.shard_capacity, *shape, row_count or self.block_size
        return _allocate_aligned(stack_shape, np.dtype(dtype))

    def scatter(self, array: Any, xp: Any = np) -> Any:
        """Convert an array shaped (..., subject) to a zero-padded stack, using the array namespace `xp`."""
        if xp is np:  # For small arrays, assignment is much faster than `np.pad`.
            stack = self.allocate_stack(*array.shape[:-1], dtype=array.dtype)
            min_block_length, remainder = divmod(self.subject_count, self.block_count)
            remainder_start = self.subject_count - remainder
            evenly_divided = array[..., :remainder_start].reshape(*array.shape[:-1], min_block_length, self.block_count)
            block_indices = self.block_indices

            def copy_blocks(blocks: slice) -> None:
                stack[block_indices[blocks], ..., :min_block_length] = np.moveaxis(evenly_divided[..., blocks], -1, 0)

            run_batches(copy_blocks, split_rows(self.block_count, _SCATTER_BLOCK_COUNT))
            if remainder:
                last_subjects = np.moveaxis(array[..., remainder_start:], -1, 0)
                stack[block_indices[:remainder], ..., min_block_length] = last_subjects
            return stack
        no_padding = [(0, 0)] * (array.ndim - 1)
        padded = xp.pad(array, [*no_padding, (0, self.block_count * self.block_size - self.subject_count)])
        stack = xp.moveaxis(padded.reshape(*array.shape[:-1], self.block_size, self.block_count), -1, 0)
        return xp.pad(stack, [(0, self.shard_capacity - self.block_count), *no_padding, (0, 0)])

    def gather(self, stack: Any, xp: Any = np) -> Any:
        """Convert a stack to an array shaped (..., subject). This is the inverse of `scatter`."""
        blocks = xp.moveaxis((to_host(stack) if xp is np else stack)[self.block_indices], 0, -1)
        return blocks.reshape(*blocks.shape[:-2], self.block_size * self.block_count)[..., : self.subject_count]

    def compute_row_capacity(self, row_count: int) -> int:
        """Return the padded length of a block that must hold `row_count` observation chunks or intervals."""
        return _round_up_to_bucket(row_count, MIN_BLOCK_SIZE, 4)

    def shard_stack(self, stack: np.ndarray) -> Any:
        """Transfer `stack` to the devices immediately, so that the host never holds copies of all stacks at once."""
        return self.devices.shard_arrays(stack)

    def scatter_to_devices(self, array: np.ndarray) -> jax.Array:
        """Convert an array shaped (..., subject) to a stack, and pass it to `shard_stack`."""
        return self.shard_stack(self.scatter(array))

    def partition_follow_up(self, at_risk: AtRiskData) -> AtRiskData:
        """Apply `partition_rows` to every table of intervals in `at_risk`."""
        return jax.tree.map(self.partition_rows, at_risk, is_leaf=lambda node: hasattr(node, "subject_index"))

    def partition_rows[Rows: (ObservationChunks, RiskIntervals, CensoringIntervals)](self, rows: Rows) -> Rows:
        """Assign each observation chunk or interval to its subject's block, on that block's device.

        Args:
            rows: arrays shaped (..., row). If `rows.subject_index` is None, there is one row per subject.

        Returns:
            The same arrays, shaped (block, ..., row in block), with `subject_index` relative to the block.
        """
        if rows.subject_index is None:
            return jax.tree.map(self.scatter_to_devices, rows)
        subject_offset, block_index = np.divmod(rows.subject_index, self.block_count)
        rows_per_block = np.bincount(block_index, minlength=1)
        stack_index = self.block_indices[block_index]
        row_offset = np.empty_like(block_index)
        sort_keys = block_index.astype(np.min_scalar_type(self.block_count))  # NumPy radix-sorts up to 16 bits.
        row_offset[np.argsort(sort_keys, kind="stable")] = index_within_groups(rows_per_block)
        row_capacity = self.compute_row_capacity(int(collectives.all_reduce_max(rows_per_block.max())))

        def build_stack(array: np.ndarray) -> jax.Array:
            stack = self.allocate_stack(*array.shape[:-1], dtype=array.dtype, row_count=row_capacity)
            stack[stack_index, ..., row_offset] = np.moveaxis(array, -1, 0)
            return self.shard_stack(stack)

        return jax.tree.map(build_stack, replace(rows, subject_index=subject_offset))


@dataclass(frozen=True)
class PredictionLayout(BlockLayout):
    """The layout for a batch of at most `BLOCK_COUNT` blocks of new subjects.

    Array shapes depend only on the block size and, beyond a limit, on the length of the subjects' histories.
    The blocks are small, because the functions that read them are vectorised over many posterior draws.
    """

    chunk_length = 8
    BLOCK_COUNT: ClassVar[int] = 32

    @staticmethod
    def select_block_size(subject_count: int, value_count: int) -> int:
        """Return the widest block that `subject_count` subjects half fill, with `value_count` results per subject."""
        sizes = _PREDICTION_BLOCK_SIZES if Devices().is_accelerator else _PREDICTION_BLOCK_SIZES[:-1]
        size_limit = min(2 * subject_count, _MAX_PREDICTION_BLOCK_VALUE_COUNT / value_count)
        return max((size for size in sizes if size <= size_limit), default=sizes[0])

    @property
    def shard_capacity(self) -> int:
        return self.BLOCK_COUNT

    def shard_stack(self, stack: np.ndarray) -> Any:
        """Leave `stack` on the host, because small stacks are faster to transfer together."""
        return stack

    def compute_row_capacity(self, row_count: int) -> int:
        return _round_up_to_power_of_two(row_count, 2 * self.block_size)


def map_reduce_blocks[Total, Stacks](
    block_fn: Callable[[Any, Array, Any], tuple[Total, Stacks]],
    replicated: Any,
    data: Any,
    output_template: tuple[Total, Stacks],
    blocks_per_shard: Array,
    mesh: Mesh | None,
    *,
    first_block: Any = 0,
    reuse_stacks: bool = False,
) -> tuple[Total, Stacks]:
    """Apply `block_fn` to every block, summing its first result and stacking its second.

    Each device loops over its local blocks, and only the sum is communicated between devices.

    Args:
        block_fn: called as `block_fn(replicated, block_index, block_data)`. It must not close over arrays, because
            they would not be local to the device.
        replicated: a pytree that is passed to every call.
        data: a pytree of stacks, of which each call receives one block.
        output_template: pytrees with the shapes and dtypes of the results.
        blocks_per_shard: the index after that of the last block to process on each device.
        mesh: the device mesh, or None for a single device.
        first_block: the number of leading blocks to skip on each device.
        reuse_stacks: whether to overwrite the stacks of `output_template`, instead of new stacks of zeros. Blocks that
            are not processed then keep their values, and cost nothing.

    Returns:
        The sum of the first results, and the stacks of the second results.
    """

    def reduce_shard(
        replicated_args: tuple[Any, Total, Any, Array], sharded_args: tuple[Any, Stacks]
    ) -> tuple[Total, Stacks]:
        replicated, total, start, stop = replicated_args
        local_data, stacks = sharded_args

        def process_block(k: Array, carry: tuple[Total, Stacks]) -> tuple[Total, Stacks]:
            total, stacks = carry
            block_data = jax.tree.map(lambda stack: lax.dynamic_index_in_dim(stack, k, 0, False), local_data)
            block_index = k if mesh is None else k * mesh.size + lax.axis_index(SHARD_AXIS)
            summand, outputs = block_fn(replicated, block_index, block_data)
            stacks = jax.tree.map(
                lambda stack, output: lax.dynamic_update_index_in_dim(stack, output, k, 0), stacks, outputs
            )
            return jax.tree.map(jnp.add, total, summand), stacks

        # The output stacks are written but never read. Otherwise XLA would copy them in full for each block.
        if not reuse_stacks:
            stacks = jax.tree.map(jnp.zeros_like, stacks)
        initial_carry = jax.tree.map(jnp.zeros_like, total), stacks
        total, stacks = lax.fori_loop(start, stop, process_block, initial_carry)
        if mesh is not None:
            total = lax.psum(total, SHARD_AXIS)
        return total, stacks

    total_template, stacks_template = output_template
    args = (replicated, total_template, jnp.asarray(first_block, jnp.int64), blocks_per_shard), (data, stacks_template)
    if mesh is None:
        return reduce_shard(*args)
    specs = PartitionSpec(), PartitionSpec(SHARD_AXIS)
    return jax.shard_map(reduce_shard, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)(*args)
