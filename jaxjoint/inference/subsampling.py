"""A systematic subsample of a large cohort, for the pilot fit and for the check of the quadrature."""

from dataclasses import replace

import numpy as np

from jaxjoint.data.cohort import Cohort
from jaxjoint.inference.encoding import build_problem
from jaxjoint.inference.problem import Problem
from jaxjoint.numerics import collectives

# A subsample takes one subject in every `stride`, and must be expected to contain this many subjects and events.
MIN_SUBSAMPLE_SUBJECT_COUNT = 3_000
MIN_SUBSAMPLE_EVENT_COUNT = 200
_MIN_STRIDE = 5
_PREFERRED_STRIDE = 32
_MAX_PREFERRED_SUBJECT_COUNT = 28_000  # With its padding, this is within `MAX_HOST_SUBJECT_COUNT`.


def _select_stride(cohort: Cohort) -> int | None:
    """Return the ratio of the size of `cohort` to that of its subsample, or None if it is too small to have one."""
    event_counts = [collectives.all_reduce_sum(table.event.sum()) for table in cohort.follow_up.values()]
    subject_count = collectives.all_reduce_sum(len(cohort.ids))
    stride = min(
        subject_count / MIN_SUBSAMPLE_SUBJECT_COUNT,
        min(event_counts, default=np.inf) / MIN_SUBSAMPLE_EVENT_COUNT,
        max(_PREFERRED_STRIDE, subject_count / _MAX_PREFERRED_SUBJECT_COUNT),
    )
    return int(stride) if stride >= _MIN_STRIDE else None


def build_subsample(problem: Problem) -> Problem | None:
    """Encode the subsample of the cohort of `problem`, under the same quadrature rule and hierarchy, if it has one."""
    stride = _select_stride(problem.cohort)
    if stride is None:
        return None
    design = problem.design
    cohort = problem.cohort.select_subjects(np.arange(0, len(problem.cohort.ids), stride))
    layout = problem.layout.plan_subsample(design.estimate_row_counts(cohort))
    subsample = build_problem(design, cohort, layout, problem.quadrature_rule.level)
    subsample = replace(subsample, gradient_program=problem.gradient_program)
    return subsample.with_hierarchy(problem.parameter_transform.hierarchy)
