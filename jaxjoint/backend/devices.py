"""The devices over which a cohort is sharded, in one process or in several."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxjoint.errors import ModelError, format_count
from jaxjoint.numerics.collectives import ProcessGroup

SHARD_AXIS = "shard"
_INITIAL_BUFFER_BYTES = 1024  # A message that fits, with its length prefix, needs only one all-gather.


def get_default_device() -> Any:
    """Return the device that `jax.default_device` selects in this thread, or else the first local device."""
    setting = jax.config.jax_default_device
    return setting if isinstance(setting, jax.Device) else jax.local_devices(backend=setting)[0]


@dataclass(frozen=True)
class Devices:
    """A one-dimensional device mesh, or only `default_device` if `mesh` is None.

    `default_device` is read at construction, so that later calls use the device that holds the arrays.
    """

    mesh: Mesh | None = None
    default_device: Any = field(default_factory=get_default_device)

    @classmethod
    def from_argument(cls, argument: str | Sequence[Any] | None) -> Devices:
        """Validate and convert the `devices` argument of a fit: None, "all" or a sequence of JAX devices."""
        if argument is None:
            return cls()
        devices = jax.devices() if isinstance(argument, str) and argument == "all" else argument
        are_devices = isinstance(devices, Sequence) and all(isinstance(device, jax.Device) for device in devices)
        if not (are_devices and devices and len(set(devices)) == len(devices)):
            raise ModelError(
                f"devices must be 'all', or a list of distinct devices from jax.devices(); not {argument!r}."
            )
        sorted_devices: list[Any] = sorted(devices, key=lambda device: (device.process_index, device.id))
        process_indices = [device.process_index for device in sorted_devices]
        counts_by_process = np.bincount(process_indices, minlength=jax.process_count())
        if counts_by_process[jax.process_index()] != len(sorted_devices) and np.ptp(counts_by_process):
            raise ModelError(
                "devices must be local to this process, "
                f"or equally many from each process; not {counts_by_process.tolist()}."
            )
        if len({device.platform for device in sorted_devices}) > 1:
            raise ModelError(f"devices must be all CPUs or all GPUs, unlike {argument!r}.")
        if sorted_devices == [get_default_device()]:
            return cls()
        return cls(Mesh(np.array(sorted_devices), (SHARD_AXIS,)))

    @property
    def local_devices(self) -> list[Any]:
        """The devices that belong to this process."""
        return [self.default_device] if self.mesh is None else list(self.mesh.local_devices)

    @property
    def device_count(self) -> int:
        """The number of devices in all processes."""
        return 1 if self.mesh is None else self.mesh.size

    @property
    def is_accelerator(self) -> bool:
        """Whether the devices are not CPUs, and so use large blocks and vectorised chains."""
        return self.local_devices[0].platform != "cpu"

    @property
    def process_group(self) -> ProcessGroup:
        """The processes to which the devices belong."""
        process_count = self.device_count // len(self.local_devices)
        if process_count == 1:
            return ProcessGroup()
        return ProcessGroup(rank=jax.process_index(), size=process_count, all_gather_bytes=_all_gather_bytes)

    def __str__(self) -> str:
        kind = self.local_devices[0].device_kind
        if kind == "cpu":
            kind = kind.upper()
        if self.device_count == 1:
            return kind
        description = format_count(self.device_count, f"{kind} device")
        process_count = self.process_group.size
        if process_count > 1:
            description += f" in {process_count} processes"
        return description

    def shard_arrays(self, stacks: Any) -> Any:
        """Transfer a pytree of this process's stacks to its devices, splitting the block axis evenly among them."""
        return self._transfer_arrays(stacks, PartitionSpec(SHARD_AXIS))

    def replicate_arrays(self, arrays: Any) -> Any:
        """Copy a pytree of arrays, which must be identical in all processes, to every device."""
        return self._transfer_arrays(arrays, PartitionSpec())

    def _transfer_arrays(self, tree: Any, spec: PartitionSpec) -> Any:
        if self.mesh is None:  # Commit every array to the device, because uncommitted arrays cause recompilation.
            leaves, treedef = jax.tree.flatten(tree)
            uncommitted = {
                index: leaf for index, leaf in enumerate(leaves) if not (isinstance(leaf, jax.Array) and leaf.committed)
            }
            transferred = jax.device_put(uncommitted, self.local_devices[0]) if uncommitted else {}
            return jax.tree.unflatten(treedef, [transferred.get(index, leaf) for index, leaf in enumerate(leaves)])
        sharding = NamedSharding(self.mesh, spec)

        def transfer_leaf(leaf: Any) -> jax.Array:
            if isinstance(leaf, jax.Array) and leaf.sharding.is_equivalent_to(sharding, leaf.ndim):
                return leaf
            return jax.make_array_from_process_local_data(sharding, np.asarray(leaf))

        return jax.tree.map(transfer_leaf, tree)

    @property
    def memory_limit_bytes(self) -> int | None:
        """The total memory that JAX may use on this process's accelerators, or None if a device reports no limit."""
        limits = [(device.memory_stats() or {}).get("bytes_limit") for device in self.local_devices]
        return sum(limits) if all(limits) else None  # type: ignore[arg-type]


def to_host(array: Any) -> np.ndarray:
    """Convert `array` to NumPy. If it is sharded across processes, return only this process's blocks."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    return np.concatenate([shard.data for shard in sorted(array.addressable_shards, key=lambda shard: shard.index)])


def _all_gather_bytes(message: bytes) -> list[bytes]:
    """Return every process's message. If any length-prefixed message is truncated, retry with a larger buffer."""
    from jax.experimental.multihost_utils import process_allgather

    payload = len(message).to_bytes(8) + message
    buffer_size = _INITIAL_BUFFER_BYTES
    while True:
        buffers = process_allgather(np.frombuffer(payload[:buffer_size].ljust(buffer_size), np.uint8))
        payload_sizes = [8 + int.from_bytes(buffer[:8].tobytes()) for buffer in buffers]
        if max(payload_sizes) <= buffer_size:
            return [buffer[8:size].tobytes() for buffer, size in zip(buffers, payload_sizes, strict=True)]
        buffer_size = 1 << max(payload_sizes).bit_length()


def get_host_memory_limit() -> float:
    """Return the smaller of the physical memory and the cgroup limit of a container or Slurm job, in bytes."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, cgroup_path = line.split(":", 2)
            limit_name = "limit_in_bytes" if controller else "max"
            for cgroup in (Path(cgroup_path), *Path(cgroup_path).parents):
                with suppress(OSError, ValueError):
                    limit_path = Path(f"/sys/fs/cgroup/{controller}{cgroup}/memory.{limit_name}")
                    limits.append(int(limit_path.read_text()))
    return min(limits)
