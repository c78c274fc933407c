"""Save a run's checkpoint state to a file periodically; without a file, keep it in memory on an interrupt."""

import glob
import json
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from jaxjoint.atomic import PathLike, atomic_write, find_temporary_files, require_writable_path
from jaxjoint.errors import CheckpointWarning, DataError, ModelError
from jaxjoint.inference.checkpoint_state import CheckpointState, NamedArrays
from jaxjoint.numerics import collectives
from jaxjoint.version import VERSION

FORMAT_VERSION = 4
MIN_SAVE_INTERVAL_SECONDS = 5.0
SAVE_INTERVAL_FACTOR = 25
"""The interval between saves is at least this multiple of the last save's duration."""
_INTERRUPTED: dict[str, NamedArrays] = {}  # the last run to be interrupted, under its identity


class _CheckpointFile:
    """One process's file. Saves are numbered, so that several processes can find one that all of them finished."""

    def __init__(self, path: PathLike, identity: Mapping[str, Any]) -> None:
        group = collectives.get_process_group()
        base_path = require_writable_path(path)
        first_path, self.path = (
            base_path.with_name(f"{base_path.name}.{rank}-of-{group.size}") if group.size > 1 else base_path
            for rank in (0, group.rank)
        )
        for other in (base_path, *base_path.parent.glob(f"{glob.escape(base_path.name)}.0-of-*[0-9]")):
            if other.exists() and other != first_path:
                raise ModelError(f"{other} is from another number of processes. Give another path, or delete it.")
        self.pending_path = self.path.with_name(f"{self.path.name}.next")  # complete, but perhaps not in every process
        self.identity = json.loads(json.dumps({"version of jaxjoint": [VERSION, FORMAT_VERSION], **identity}))
        self.save_number = 0
        self.next_save_time = time.monotonic() + MIN_SAVE_INTERVAL_SECONDS

    def _read_checkpoint(self, path: Path) -> tuple[int, NamedArrays]:
        """Return the save number and arrays in `path`. Raise if it is damaged or does not match `self.identity`."""
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                arrays = dict(archive)
            header = json.loads(str(arrays.pop("header")))
            number, identity = header["number"], header["identity"]
        except (BadZipFile, EOFError, KeyError, OSError, TypeError, ValueError) as error:
            raise DataError(f"{path} is not a checkpoint, or is damaged. Give another path, or delete it.") from error
        for key, expected in self.identity.items():
            if json.dumps(identity.get(key)) != json.dumps(expected):
                is_long = key in ("model", "data", "factor levels")
                values = "" if is_long else f" ({identity.get(key)}, not {expected})"
                raise (DataError if key == "data" else ModelError)(
                    f"{path} is the checkpoint of another run: it differs in its {key}{values}. "
                    "Repeat the call that made it; or give another path, or delete it, to start afresh."
                )
        return number, arrays

    def resume(self) -> NamedArrays:
        """Return the arrays of the latest save that every process has, and delete any later one."""
        saves: dict[int, tuple[Path | None, NamedArrays]] = {0: (None, {})}
        for path in (
            candidate for candidate in (self.path, self.pending_path) if candidate.exists() and candidate.stat().st_size
        ):
            number, arrays = self._read_checkpoint(path)
            saves = ({} if path == self.path else saves) | {number: (path, arrays)}
        if not (shared_numbers := set.intersection(*map(set, collectives.all_gather(list(saves))))):
            raise DataError(
                f"The processes' checkpoints, such as {self.path}, are from different times, or one is lost."
            )
        self.save_number = max(shared_numbers)
        latest_path, arrays = saves[self.save_number]
        if latest_path is not None:
            latest_path.replace(self.path)
        for stale in (self.pending_path, *find_temporary_files(self.pending_path)):
            stale.unlink(missing_ok=True)
        return arrays

    def save(self, state: CheckpointState) -> bool:
        """Write `state`, and return whether that succeeded. No process replaces its file until all have written."""
        start_time = time.monotonic()
        failure = None
        header = np.array(json.dumps({"number": self.save_number + 1, "identity": self.identity}))
        try:
            with atomic_write(self.pending_path, is_private=True) as file:
                np.savez(file, allow_pickle=False, header=header, **state.to_arrays())
        except (DataError, OSError) as error:
            failure = str(error)
        if failures := list(filter(None, collectives.all_gather(failure))):
            self.pending_path.unlink(missing_ok=True)
            text = f"Could not write the checkpoint {self.path}: {failures[0]}. Any earlier one is intact."
            warnings.warn(text, CheckpointWarning, stacklevel=2)
        else:
            self.save_number += 1
            self.pending_path.replace(self.path)
        duration = time.monotonic() - start_time
        self.next_save_time = time.monotonic() + max(MIN_SAVE_INTERVAL_SECONDS, duration * SAVE_INTERVAL_FACTOR)
        return not failures


@contextmanager
def open_checkpoint(path: PathLike | None, identity: Mapping[str, Any]) -> Iterator[CheckpointState]:
    """Yield the checkpoint state of a run, restored from any earlier attempt.

    Args:
        path: the checkpoint file. With None, an interrupted run can be resumed only in this process.
        identity: JSON data that identifies the run. A file with another identity is an error.
    """
    key = json.dumps(identity)
    checkpoint = None if path is None else _CheckpointFile(path, identity)

    def on_progress() -> None:
        if checkpoint and collectives.all_reduce_any(time.monotonic() >= checkpoint.next_save_time):
            checkpoint.save(state)

    saved = checkpoint.resume() if checkpoint else {}
    state = CheckpointState(_INTERRUPTED.get(key) or saved, on_progress)
    _INTERRUPTED.clear()
    del saved
    try:
        yield state
    except KeyboardInterrupt as interrupt:
        if collectives.get_process_group().size > 1:  # the others may be inside a compiled program, and so cannot save
            raise
        if not (is_saved := checkpoint and checkpoint.save(state)):
            _INTERRUPTED[key] = state.to_arrays()
        interrupt.add_note(f"The same call{'' if is_saved else ', in this process,'} will resume the run.")
        raise
    if checkpoint:
        checkpoint.save(state)
