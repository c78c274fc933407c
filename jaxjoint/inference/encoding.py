"""The encoding of a cohort as a `Problem` on its devices."""

import numpy as np

from jaxjoint.backend.batching import BlockLayout, PredictionLayout
from jaxjoint.data.cohort import Cohort
from jaxjoint.design.design import Design
from jaxjoint.design.encoders.markers import encode_marker
from jaxjoint.inference.gradients import EFFECT_GRADIENT_PROGRAM, GRADIENT_PROGRAM
from jaxjoint.inference.problem import Problem
from jaxjoint.inference.target import QuadraticApproximation, Target
from jaxjoint.kernel.factors import Block
from jaxjoint.numerics import collectives
from jaxjoint.numerics.quadrature import QuadratureRule


def _compute_gram_matrices(effect_columns: np.ndarray) -> np.ndarray:
    """Return each subject's Z'Z, given the columns of Z shaped (effect, visit, subject)."""
    return np.einsum("avs,bvs->abs", effect_columns, effect_columns)


def _number_blocks(layout: BlockLayout) -> np.ndarray:
    """Return a number for each block of a stack, which differs between all blocks in use in all processes."""
    group = collectives.get_process_group()
    numbers = np.zeros(layout.shard_count * layout.shard_capacity, np.int64)
    numbers[layout.block_indices] = np.arange(layout.block_count) * group.size + group.rank
    return numbers


def build_problem(
    design: Design, cohort: Cohort, layout: BlockLayout, quadrature_level: int = 0, *, has_cross_hessian: bool = True
) -> Problem:
    """Encode a cohort and transfer it to the devices.

    Args:
        design: the model's design.
        cohort: this process's subjects.
        layout: the assignment of those subjects to blocks and devices.
        quadrature_level: the refinement level of the quadrature over time.
        has_cross_hessian: whether the cross Hessian has rows for the non-conjugate parameters. If False, the
            quadratic approximation cannot depend on them.

    Returns:
        A problem whose quadratic approximation is zero, until `fit_approximation` fits it.
    """
    effect_count = design.layout.effect_count
    gram = np.zeros((effect_count, effect_count, layout.subject_count))
    marker_chunks = []
    for name, marker in design.markers.items():
        chunks = encode_marker(marker, cohort.markers[name], cohort.ids, layout.chunk_length)
        if marker.layout.is_homoscedastic:
            effect_indices = marker.location_predictor.layout.subject_effect_indices
            marker_entries = np.ix_(effect_indices, effect_indices)
            gram[marker_entries] = _compute_gram_matrices(chunks.columns[0].random[: len(effect_indices)])
        marker_chunks.append(layout.partition_rows(chunks))

    rule = QuadratureRule(quadrature_level)
    kernel, at_risk = design.encode_hazards(cohort, rule, uniform_layout=isinstance(layout, PredictionLayout))
    at_risk = layout.partition_follow_up(at_risk)
    blocks = Block(
        is_valid=layout.scatter_to_devices(np.ones(layout.subject_count, bool)),
        group_indices=tuple(map(layout.scatter_to_devices, design.get_group_indices(cohort))),
        chunks=tuple(marker_chunks),
        at_risk=at_risk,
    )

    parameter_indices = design.nonconjugate_parameter_indices if has_cross_hessian else ()
    cross_hessian_row_count = len(parameter_indices) + len(design.group_effects)
    approximation = QuadraticApproximation(
        gram=layout.scatter(gram),
        curvature=layout.allocate_stack(effect_count, effect_count),
        linear_term=layout.allocate_stack(effect_count),
        cross_hessian=layout.allocate_stack(cross_hessian_row_count, effect_count, dtype=np.float32),
    )
    devices = layout.devices
    target = Target(
        kernel=devices.replicate_arrays(kernel),
        first_block=devices.replicate_arrays(np.int64(0)),
        blocks_per_shard=devices.replicate_arrays(np.int64(layout.blocks_per_shard)),
        blocks=devices.shard_arrays(blocks),
        approximation=devices.shard_arrays(approximation),
        reference_coordinates=devices.replicate_arrays(np.zeros(design.layout.value_count)),
        nonconjugate_parameter_indices=parameter_indices,
        nonconjugate_effect_indices=design.nonconjugate_effect_indices,
        mesh=devices.mesh,
    )
    # This barrier prevents a process from blocking in a compiled function after another has raised on invalid input.
    collectives.all_gather(None)
    return Problem(
        design=design,
        cohort=cohort,
        layout=layout,
        quadrature_rule=rule,
        target=target,
        gradient_program=EFFECT_GRADIENT_PROGRAM if isinstance(layout, PredictionLayout) else GRADIENT_PROGRAM,
        block_numbers=devices.shard_arrays(_number_blocks(layout)),
        zero_latent=devices.shard_arrays(layout.allocate_stack(effect_count)),
        zero_stack=devices.shard_arrays(layout.allocate_stack()),
    )
