"""The progress of a sampler run, from which an interrupted run can be resumed.

Every decision of the sampler is determined by the seed and by the records of its iterations. A run is therefore resumed
by restarting it and replaying those records instead of computing the iterations. Only the latest chain states are kept.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxjoint.backend.devices import to_host
from jaxjoint.inference.mcmc.state import ChainState, IterationRecord, concatenate_records
from jaxjoint.inference.optimization.laplace import LaplaceApproximation
from jaxjoint.inference.problem import Problem

NamedArrays = Mapping[str, np.ndarray]


class _ChainSnapshot(NamedTuple):
    """The state of the chains after the first `record_count` records."""

    record_count: int
    states: list[ChainState]
    local_proposal_probability: jax.typing.ArrayLike


def _flatten_tree(prefix: str, tree: Any) -> dict[str, np.ndarray]:
    """Return the leaves of `tree` as host arrays, keyed by `prefix` followed by each leaf's path."""
    return {prefix + jax.tree_util.keystr(path): to_host(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def _unflatten_tree(prefix: str, template: Any, arrays: NamedArrays) -> Any:
    """Invert `_flatten_tree`, for a pytree with the structure of `template`."""
    return jax.tree.map_with_path(lambda path, _: arrays[prefix + jax.tree_util.keystr(path)], template)


def _extract_fitted_arrays(laplace: LaplaceApproximation) -> dict[str, Any]:
    """Return the parts of `laplace` that cannot be rebuilt by encoding the cohort, under their stored names."""
    target = laplace.problem.target
    return {
        "expansion": replace(target.approximation, gram=None),  # type: ignore[arg-type]
        "hierarchy": target.kernel.transform.hierarchy,
        "reference": target.reference_coordinates,
        "theta": laplace.theta,
        "root": laplace.covariance_factor,
    }


class CheckpointState:
    """The initial Laplace approximation, the iteration records and the latest chain states of a run.

    Args:
        saved_arrays: the result of `to_arrays` in the interrupted run, or None to start a new run.
        on_progress: called after the mode is found and after each new record.
    """

    def __init__(self, saved_arrays: NamedArrays | None = None, on_progress: Callable[[], None] = lambda: None) -> None:
        self._saved_arrays = dict(saved_arrays or {})
        self._on_progress = on_progress
        self._laplace: LaplaceApproximation | None = None
        self._snapshot: _ChainSnapshot | None = None
        self._records: list[IterationRecord] = []
        self._unreplayed_count = 0
        if "local" in self._saved_arrays:
            template = IterationRecord._make(IterationRecord._fields)
            saved_record = _unflatten_tree("record", template, self._saved_arrays)
            self._records.append(saved_record)
            self._unreplayed_count = saved_record.divergent.shape[1]

    @property
    def is_replaying(self) -> bool:
        """Whether any saved iterations remain to be replayed."""
        return self._unreplayed_count > 0

    def restore_or_find_mode(
        self, find_mode: Callable[[], LaplaceApproximation], build_problem: Callable[[int], Problem]
    ) -> LaplaceApproximation:
        """Return the initial Laplace approximation, which is restored if it was saved and computed otherwise.

        Args:
            find_mode: computes the approximation.
            build_problem: encodes the cohort at a quadrature level. The saved arrays are restored into its result.
        """
        if "level" not in self._saved_arrays:
            self._laplace = find_mode()
            self._on_progress()
            return self._laplace
        problem = build_problem(int(self._saved_arrays["level"]))
        restored = _unflatten_tree(
            "start", _extract_fitted_arrays(LaplaceApproximation(problem, np.zeros(0), np.zeros(0))), self._saved_arrays
        )
        approximation = replace(restored["expansion"], gram=problem.target.approximation.gram)
        problem = problem.with_hierarchy(restored["hierarchy"]).replace_target(
            approximation=approximation, reference_coordinates=restored["reference"]
        )
        self._laplace = LaplaceApproximation(problem, restored["theta"], restored["root"])
        return self._laplace

    def replay_records(self, iteration_count: int) -> IterationRecord:
        """Return the record of the next `iteration_count` saved iterations, or of all that remain if they are fewer."""
        saved_record = self._records[0]
        start = saved_record.divergent.shape[1] - self._unreplayed_count
        self._unreplayed_count = max(self._unreplayed_count - iteration_count, 0)
        return IterationRecord(*(array[:, start : start + iteration_count] for array in saved_record))

    def restore_states(
        self, templates: list[ChainState], transfer_to_devices: Callable[[ChainState], ChainState]
    ) -> tuple[list[ChainState], jax.typing.ArrayLike]:
        """Restore the chains as they were after the last saved iteration.

        Args:
            templates: one state per chain, of which only the pytree structure is used.
            transfer_to_devices: transfers a state from the host to the devices.

        Returns:
            The state of each chain, and each subject's probability of a local proposal.
        """
        states = [transfer_to_devices(state) for state in _unflatten_tree("chain", templates, self._saved_arrays)]
        self._snapshot = _ChainSnapshot(1, states, self._saved_arrays["local"])
        self._saved_arrays = {}
        return self._snapshot.states, self._snapshot.local_proposal_probability

    def append_record(
        self, record: IterationRecord, states: list[ChainState], local_proposal_probability: jax.Array
    ) -> None:
        """Add the `record` of new iterations, with the `states` of the chains after them.

        The update is atomic: after an interrupt at any point, `to_arrays` includes all of these iterations or none.
        """
        self._records.append(record)
        self._snapshot = _ChainSnapshot(len(self._records), states, local_proposal_probability)
        self._on_progress()

    def to_arrays(self) -> NamedArrays:
        """Serialize this process's part of the checkpoint as named host arrays."""
        if self._saved_arrays and self._snapshot is None:
            return self._saved_arrays
        arrays: dict[str, np.ndarray] = {}
        if self._laplace is not None:
            arrays["level"] = np.array(self._laplace.problem.quadrature_rule.level)
            arrays |= _flatten_tree("start", _extract_fitted_arrays(self._laplace))
        snapshot = self._snapshot
        if snapshot is not None:
            arrays |= _flatten_tree("record", concatenate_records(self._records[: snapshot.record_count]))
            arrays |= _flatten_tree("chain", snapshot.states)
            arrays["local"] = to_host(snapshot.local_proposal_probability)
        return arrays
