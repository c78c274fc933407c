"""An estimate of the memory that a fit needs, computed from counts before that memory is allocated."""

import numpy as np

from jaxjoint.backend.batching import ACCELERATOR_BLOCK_SIZE
from jaxjoint.backend.devices import get_host_memory_limit
from jaxjoint.data.cohort import Cohort
from jaxjoint.design.encoders.hazards import HazardDesign
from jaxjoint.design.encoders.markers import MarkerDesign, select_chunk_length
from jaxjoint.errors import DataError, ModelError
from jaxjoint.inference.initialization import FitTask
from jaxjoint.inference.mcmc.config import SamplerConfig
from jaxjoint.inference.mcmc.state import CHUNK_ITERATION_COUNT
from jaxjoint.inference.mcmc.transitions import MAX_JOINT_MOVE_SUBJECT_COUNT
from jaxjoint.inference.reparameterization.interpolation import INTERPOLATION_KNOT_COUNT
from jaxjoint.numerics.quadrature import QuadratureRule

MAX_STORED_DRAW_COUNT = 10_000_000
_RUNTIME_OVERHEAD_BYTES = 0.9e9  # This covers Python, JAX and the compiled functions.
_BYTES_PER_ELEMENT = 8  # Every `*_size` in this module is a number of float64 elements.
_ASSUMED_QUADRATURE_RULE = QuadratureRule(2)  # The largest cohorts usually need this level.
_ASSUMED_TOTAL_DRAW_COUNT = 4_000  # The draws of all chains in a run of automatic length.


def _estimate_marker_sizes(
    design: MarkerDesign, visit_counts: np.ndarray, *, has_time_varying_covariates: bool
) -> tuple[float, float]:
    """Estimate the number of elements that a marker stores, and the number that it needs while it is encoded."""
    column_count = 3 + sum(len(predictor.trajectory_columns) for predictor in design.predictors.values())
    if design.is_qr_compressed:
        max_rank = column_count if has_time_varying_covariates else design.max_rank
        stored_size = len(visit_counts) * column_count * min(max_rank, int(visit_counts.max()))
    else:
        chunk_length = select_chunk_length(visit_counts)
        chunk_count = np.sum(np.maximum(-(-visit_counts // chunk_length), 1))
        stored_size = column_count * chunk_length * chunk_count
    encoding_size = 2 * stored_size + 2 * column_count * visit_counts.sum()
    return stored_size, encoding_size


def _estimate_hazard_size(design: HazardDesign, cohort: Cohort) -> float:
    """Estimate the number of elements in a hazard's risk intervals and censoring intervals."""
    follow_up = cohort.follow_up[design.name]
    edge_count = len(design.panels.edges)
    nodes_per_panel = design.panels.count_nodes(_ASSUMED_QUADRATURE_RULE)
    time_function_count = len(design.factorization.time_functions)

    lagged_histories = (cohort.histories[name] for name, _ in design.factorization.lagged_covariates.values())
    lagged_change_count = sum(np.isfinite(history.time).sum() for history in lagged_histories)
    interval_count = len(follow_up.subject_index) * (1 + len(design.subject_breakpoints)) + lagged_change_count

    node_count = 1 + nodes_per_panel * (1 if design.is_single_interval else 2)
    basis_count = design.baseline.nonzero_basis_count or len(design.baseline.parameter_labels)
    node_size = 1 + basis_count + time_function_count
    grid_size = 0 if design.has_shared_basis else time_function_count * nodes_per_panel * (edge_count - 2)
    interval_size = 6 + len(design.factorization.covariates) + node_count * node_size + grid_size
    censoring_size = np.sum(follow_up.right_bound > follow_up.stop) * edge_count * node_count * node_size
    return float(interval_count * interval_size + censoring_size)


def _estimate_cohort_size(cohort: Cohort) -> int:
    """Estimate the number of elements in the cohort's tables of visits and follow-up."""
    visit_size = sum(len(table.subject_index) * (5 + 2 * len(table.columns)) for table in cohort.markers.values())
    follow_up_size = sum(len(table.subject_index) * (7 + 2 * len(table.columns)) for table in cohort.follow_up.values())
    return visit_size + follow_up_size


def estimate_required_bytes(task: FitTask, chain_count: int, draw_count: int | None = None) -> tuple[float, float]:
    """Estimate the peak memory of a fit in this process.

    Args:
        task: the design, cohort and devices.
        chain_count: the number of chains, or 0 for a fit that does not sample.
        draw_count: the number of draws stored per chain, or None for a run of automatic length.

    Returns:
        The bytes needed on the host, and those needed on accelerators. The latter is 0 for a fit on the CPU.
    """
    design = task.design
    cohort = task.cohort
    subject_count = len(cohort.ids)
    effect_count = design.layout.effect_count
    parameter_count = len(design.labels)

    has_time_varying_covariates = bool(design.state.time_varying_covariates)
    visit_counts = {
        name: np.bincount(visits.subject_index, minlength=subject_count) for name, visits in cohort.markers.items()
    }
    sizes_by_marker = [
        _estimate_marker_sizes(marker, visit_counts[name], has_time_varying_covariates=has_time_varying_covariates)
        for name, marker in design.markers.items()
    ]
    marker_size = sum(stored_size for stored_size, _ in sizes_by_marker)
    max_encoding_size = max((encoding_size for _, encoding_size in sizes_by_marker), default=0)
    hazard_size = sum(_estimate_hazard_size(hazard, cohort) for hazard in design.hazards.values())
    if design.is_marginal:
        hazard_size *= 2

    cross_hessian_rows = len(design.nonconjugate_parameter_indices) / 2  # A float32 counts as half an element.
    approximation_size = subject_count * effect_count * (2 * effect_count + 1 + cross_hessian_rows)
    fitting_stack_count = 4 * len(design.nonconjugate_effect_indices) + 12
    fitting_size = approximation_size + subject_count * effect_count * fitting_stack_count
    if chain_count > 0 and subject_count <= MAX_JOINT_MOVE_SUBJECT_COUNT:
        # Interpolation holds the approximation at each knot, the stack of all of them, and a copy of that stack.
        fitting_size += 3 * INTERPOLATION_KNOT_COUNT * approximation_size

    chain_state_size = subject_count * (4 * effect_count + 2) * chain_count * 5
    cohort_size = _estimate_cohort_size(cohort)
    total_draw_count = chain_count * draw_count if draw_count else _ASSUMED_TOTAL_DRAW_COUNT
    record_size = parameter_count * (12 * total_draw_count + 4 * CHUNK_ITERATION_COUNT * chain_count)
    target_size = 1.06 * (marker_size + hazard_size + approximation_size)  # The factor allows for padding blocks.

    has_float32_copy = chain_count > 0 and subject_count >= SamplerConfig.min_float32_subject_count
    float32_size = target_size / 2 if has_float32_copy else 0

    device_size = (
        target_size + float32_size + max(fitting_size, hazard_size) + chain_state_size + 8 * parameter_count**2
    )
    host_size = 2 * cohort_size + hazard_size + record_size
    peak_encoding_size = max_encoding_size + marker_size + 1.5 * cohort_size
    if not task.devices.is_accelerator:
        return _RUNTIME_OVERHEAD_BYTES + _BYTES_PER_ELEMENT * max(host_size + device_size, peak_encoding_size), 0.0

    concurrent_subject_count = min(subject_count, ACCELERATOR_BLOCK_SIZE * len(task.devices.local_devices))
    intermediate_size_per_subject = 2 * target_size / subject_count + 8 * effect_count**2
    intermediate_size = concurrent_subject_count * max(chain_count, 1) * intermediate_size_per_subject
    host_bytes = _RUNTIME_OVERHEAD_BYTES + _BYTES_PER_ELEMENT * max(host_size, peak_encoding_size)
    return host_bytes, _BYTES_PER_ELEMENT * (device_size + intermediate_size)


def check_memory(task: FitTask, chain_count: int, draw_count: int | None = None) -> None:
    """Reject a fit that would exceed the memory of the host or its devices. See `estimate_required_bytes`.

    Raises:
        ModelError: if `chain_count * draw_count` exceeds `MAX_STORED_DRAW_COUNT`.
        DataError: if the estimated memory exceeds a limit.
    """
    if draw_count and chain_count * draw_count > MAX_STORED_DRAW_COUNT:
        raise ModelError(
            f"draws={draw_count:,} in each of {chain_count} chains exceeds the limit of "
            f"{MAX_STORED_DRAW_COUNT:,} in all."
        )
    preallocation_hint = (
        " By default JAX preallocates 75% of a GPU's memory, and uses no more. To raise that limit, set "
        "XLA_CLIENT_MEM_FRACTION=0.95 (formerly XLA_PYTHON_CLIENT_MEM_FRACTION) before Python starts."
    )
    limits = [
        ("this machine or job", get_host_memory_limit(), ""),
        (str(task.devices), task.devices.memory_limit_bytes or np.inf, preallocation_hint),
    ]
    estimates = estimate_required_bytes(task, chain_count, draw_count)
    for (location, limit_bytes, hint), required_bytes in zip(limits, estimates, strict=True):
        if required_bytes > limit_bytes:
            raise DataError(
                f"This fit of {len(task.cohort.ids):,} subjects would need about {required_bytes / 1e9:,.1f} GB of "
                f"memory, and {location} has {limit_bytes / 1e9:,.1f} GB. Use fewer draws, chains, random effects or "
                f"columns; or more memory; or several machines, with devices='all'.{hint}"
            )
