"""Checks that the arrays read by the posterior kernel represent the data, and that the kernel is accurate."""

from collections.abc import Iterator
from dataclasses import dataclass

import jax
import numpy as np
import pandas as pd

from jaxjoint.data.columns import normalize_label
from jaxjoint.data.summary import DataSummary, format_data_summary
from jaxjoint.errors import format_count, format_section
from jaxjoint.formula.functions import list_columns
from jaxjoint.inference.optimization.laplace import QUADRATURE_TOLERANCE, LaplaceApproximation
from jaxjoint.inference.optimization.objective import build_surrogate_objective
from jaxjoint.inference.problem import Problem
from jaxjoint.spec.model import Specification

Finding = tuple[bool | None, str]
"""Whether a check passed (None for an informational line), and its description."""

_MAX_STATUS_LINES = 25


@dataclass(frozen=True)
class Audit:
    """The results of the checks on how a model uses the data. Print it to read them.

    Attributes:
        findings: a list of `(passed, description)` pairs for each section title. `passed` is None for a line that
            is only informational.
    """

    findings: dict[str, list[Finding]]

    @property
    def passed(self) -> bool:
        """Whether every check passed."""
        return all(passed is None or passed for findings in self.findings.values() for passed, _ in findings)

    def __repr__(self) -> str:
        prefixes = {None: "      ", True: "ok    ", False: "FAILED"}
        sections = [
            format_section(title, [f"{prefixes[passed]} {description}" for passed, description in findings])
            for title, findings in self.findings.items()
        ]
        return "\n".join([*sections, "All checks passed." if self.passed else "SOME CHECKS FAILED."])


def run_audit(model: Specification, laplace: LaplaceApproximation) -> Audit:
    """Run every check on `laplace.problem`. The numerical checks use `laplace.theta`, near the posterior mode."""
    problem = laplace.problem
    findings: dict[str, list[Finding]] = {
        "Data": [(None, line) for line in format_data_summary(DataSummary.from_cohort(problem.cohort))],
        "Measurements": list(_check_measurements(problem)),
        "Follow-up": [*_describe_statuses(model, problem), *_check_follow_up(problem)] if model.events else [],
        "Random effects and prior": [*_describe_effect_dependencies(problem), *_check_density_counts(problem)],
        "Numerical accuracy": [_check_quadrature(laplace)] if model.events else [],
    }
    findings["Numerical accuracy"].append(_check_gradient(laplace))
    return Audit({title: section for title, section in findings.items() if section})


def _check_measurements(problem: Problem) -> Iterator[Finding]:
    """Compare the number of each marker's measurements in the kernel with that in the data."""
    for (name, visits), chunks in zip(problem.cohort.markers.items(), problem.target.blocks.chunks, strict=True):
        kernel_count = int(np.sum(np.asarray(chunks.is_observed if chunks.visit_count is None else chunks.visit_count)))
        expected_count = len(visits.subject_index)
        unmeasured_count = len(problem.cohort.ids) - len(np.unique(visits.subject_index))
        description = (
            f"{name}: the kernel counts {kernel_count:,} of {expected_count:,} measurements, each once; "
            f"{format_count(unmeasured_count, 'subject')} with none"
        )
        yield kernel_count == expected_count, description


def _describe_statuses(model: Specification, problem: Problem) -> Iterator[Finding]:
    """Report how each combination of state and status values is interpreted: as events, or as censoring."""
    episodes = problem.cohort.episodes
    roles = np.full(len(episodes.subject_index), "", object)
    for name, indicator in episodes.event_indicators.items():
        roles[indicator > 0] += f" and event {name!r}"
    roles[:] = [role.removeprefix(" and ") or "censored" for role in roles]

    state_columns = [model.state] if model.state else []
    status_columns = [column for event in model.events.values() for column in list_columns(event.outcome.status)]
    columns = list(dict.fromkeys([*state_columns, *status_columns]))
    table = pd.DataFrame({k: episodes.columns[column] for k, column in enumerate(columns)}).assign(role=roles)
    row_counts = table.groupby(list(table), observed=True).size()
    unit = "row" if model.episode_outcome else "subject"
    for (*values, role), row_count in row_counts.head(_MAX_STATUS_LINES).items():
        status = ", ".join(
            f"{column} = {normalize_label(value)!r}" for column, value in zip(columns, values, strict=True)
        )
        yield None, f"{status}: {format_count(row_count, unit)}, {role}"
    if len(row_counts) > _MAX_STATUS_LINES:
        yield None, f"and {len(row_counts) - _MAX_STATUS_LINES:,} more values"


def _check_follow_up(problem: Problem) -> Iterator[Finding]:
    """Compare each hazard's event count and total quadrature weight with the events and time at risk in the data."""
    cohort = problem.cohort
    at_risk = jax.device_get(problem.target.blocks.at_risk)
    censoring_intervals = at_risk.censoring_intervals
    for hazard_index, (name, hazard) in enumerate(problem.design.hazards.items()):
        intervals = at_risk.intervals[hazard_index]
        covered_time = intervals.weight.sum()
        event_count = int(intervals.event.sum())
        grid = problem.target.kernel.hazards[hazard_index].grid
        if grid is not None:
            covered_time += sum(
                np.sum(grid.weight @ grid.find_covered_nodes(block))
                for block in zip(*intervals.full_panels, strict=True)
            )
        if censoring_intervals is not None:
            covered_time = covered_time + censoring_intervals.weight.sum()
            event_count += int(censoring_intervals.cause_indicator[:, hazard_index].sum())

        follow_up = cohort.follow_up[name]
        if problem.design.is_marginal:
            follow_up = follow_up.extend_to_origin(cohort.origin)
        expected_count = int(follow_up.event.sum())
        expected_time = np.sum(follow_up.right_bound - follow_up.start)
        yield (
            event_count == expected_count,
            f"{name}: the kernel counts {event_count:,} of {format_count(expected_count, 'event')}",
        )
        yield (
            bool(np.isclose(covered_time, expected_time, rtol=1e-9, atol=0)),
            f"{name}: the quadrature covers {covered_time:.8g} of {expected_time:.8g} units of time at risk",
        )
        for covariate in dict.fromkeys(covariate for covariate, _ in hazard.factorization.lagged_covariates.values()):
            if cohort.histories[covariate].is_time_varying:
                yield None, f"{name}: {covariate!r} changes between visits, and is carried forward from the last one"


def _describe_effect_dependencies(problem: Problem) -> Iterator[Finding]:
    """Report the random effects on which each linear predictor and each hazard depends."""
    design = problem.design
    effect_labels = {effect.index: ":".join(effect.label) for effect in design.subject_effects}
    effect_labels |= {effect.index: f"its group's {':'.join(effect.label)}" for effect in design.group_effects}
    dependencies = {
        name: predictor.layout.effect_indices
        for marker in design.markers.values()
        for name, predictor in marker.predictors.items()
    }
    for name, hazard in design.hazards.items():
        dependencies[name] = tuple(effect_index for _, effect_index in hazard.factorization.random_inputs)
    for name, effect_indices in dependencies.items():
        labels = [label for index, label in effect_labels.items() if index in effect_indices]
        yield None, f"{name} depends on {', '.join(labels) or 'no random effect'}"


def _check_density_counts(problem: Problem) -> Iterator[Finding]:
    """Check that each subject has exactly one random-effects density, and each parameter exactly one prior."""
    density_count = int(np.asarray(problem.target.blocks.is_valid).sum())
    yield density_count == len(problem.cohort.ids), f"{density_count:,} random-effects densities, one per subject"

    design = problem.design
    transform = design.parameter_transform
    parameter_count = transform.layout.value_count
    indices_with_prior = [index % parameter_count for group in transform.priors for index in group.indices]
    if transform.hierarchy:
        indices_with_prior.extend(transform.hierarchy.member_indices)
    has_one_prior_each = sorted(indices_with_prior) == list(range(parameter_count))
    yield has_one_prior_each, f"one prior for the whole cohort, over {format_count(len(design.labels), 'parameter')}"


def _check_quadrature(laplace: LaplaceApproximation) -> Finding:
    """Check that doubling the quadrature nodes moves no estimate by more than `QUADRATURE_TOLERANCE` posterior SDs."""
    quadrature_error = laplace.estimate_quadrature_error()
    problem = laplace.problem
    node_counts = " and ".join(
        str(hazard.panels.count_nodes(problem.quadrature_rule) * (len(hazard.panels.edges) - 1))
        for hazard in problem.design.hazards.values()
    )
    description = (
        f"doubling the {node_counts} quadrature nodes would move an estimate by at most {quadrature_error:.1g} "
        "posterior SDs"
    )
    return quadrature_error <= QUADRATURE_TOLERANCE, description


def _check_gradient(laplace: LaplaceApproximation) -> Finding:
    """Compare the gradient with central differences along each column of the covariance factor."""
    objective = build_surrogate_objective(laplace.problem, laplace.problem.zero_latent)
    step_size = 1e-3
    differences = [
        objective(laplace.theta + step_size * direction)[0] - objective(laplace.theta - step_size * direction)[0]
        for direction in laplace.covariance_factor.T
    ]
    gradient = objective(laplace.theta)[1] @ laplace.covariance_factor
    numerical_gradient = np.array(differences) / (2 * step_size)
    relative_error = np.abs(numerical_gradient - gradient).max() / max(1, np.abs(gradient).max())
    return bool(relative_error < 1e-3), f"the gradient and central differences agree to {relative_error:.1g}"
