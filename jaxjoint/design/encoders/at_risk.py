"""The encoding of follow-up as the kernel's risk and censoring intervals, with their quadrature nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import numpy as np

from jaxjoint.data.cohort import Cohort, FollowUp, index_within_groups, is_last_row
from jaxjoint.data.columns import ColumnValues, evaluate_numeric, normalize_label, take_rows
from jaxjoint.data.validation import checks
from jaxjoint.design.associations.breakpoints import extend_domain
from jaxjoint.design.associations.expansion import ORIGIN_COLUMN
from jaxjoint.design.associations.integrals import evaluate_with_integrals
from jaxjoint.design.encoders.hazards import HazardDesign
from jaxjoint.design.encoders.subintervals import Subintervals
from jaxjoint.errors import DataError, format_values
from jaxjoint.formula.functions import list_columns
from jaxjoint.kernel.factors import PopulationQuadrature
from jaxjoint.kernel.survival import (
    CensoringIntervals,
    HazardStructure,
    NodeDesign,
    QuadratureGrid,
    RiskIntervals,
    find_effect_projections,
)
from jaxjoint.numerics import collectives
from jaxjoint.numerics.quadrature import Panels, QuadratureRule, build_integration_matrix, compute_gauss_hermite
from jaxjoint.numerics.row_batches import run_batches, split_rows

_HERMITE_NODE_COUNT_BY_DIMENSION = {1: 12, 2: 7, 3: 5, 4: 4}
"""The number of Gauss-Hermite nodes per axis of the population quadrature, under the default rule."""


def _compute_grid_nodes(panels: Panels, rule: QuadratureRule) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes and weights of every panel but the last, as flat arrays ordered by panel."""
    nodes, weights = panels.compute_nodes(panels.edges[:-2], panels.edges[1:-1], rule)
    return nodes.T.ravel(), weights.T.ravel()


def _build_grid(design: HazardDesign, rule: QuadratureRule) -> QuadratureGrid | None:
    """Return the nodes that all intervals share, or None if the hazard has only one panel."""
    panels = design.panels
    if len(panels.edges) <= 2:
        return None
    nodes, weights = _compute_grid_nodes(panels, rule)
    basis = None
    if design.has_shared_basis:
        placeholder_subject_index = np.zeros(len(nodes), int)
        shared_basis = np.array(
            [
                evaluate_with_integrals(function, {design.time_column: nodes}, {}, placeholder_subject_index)
                for function in design.factorization.time_functions
            ]
        )
        if np.isfinite(shared_basis).all():
            basis = shared_basis
    nodes_per_panel = panels.count_nodes(rule)
    return QuadratureGrid(
        panel_index=np.repeat(np.arange(len(panels.edges) - 2, dtype=float), nodes_per_panel),
        weight=weights,
        baseline_basis=design.baseline.evaluate_basis(nodes),
        basis=basis,
    )


def encode_hazard(design: HazardDesign, rule: QuadratureRule) -> HazardStructure:
    """Build the kernel's structure for one hazard, including the quadrature grid that its intervals share."""
    factorization = design.factorization
    return HazardStructure(
        baseline_coefficient_fn=design.baseline.compute_coefficients,
        baseline_indices=design.baseline_indices,
        stratum_count=len(design.baseline_indices_by_stratum),
        tensor_shape=factorization.coefficient_shape,
        monomials=factorization.monomials,
        random_inputs=factorization.random_inputs,
        associations=factorization.transformation_inputs,
        transformations=factorization.transformations,
        fill_value=design.fill_values,
        grid=_build_grid(design, rule),
    )


def extend_hazard_domain(hazard: HazardStructure) -> HazardStructure:
    """Return `hazard` with the argument of each transformation clipped to its domain."""
    return replace(hazard, transformations=tuple(map(extend_domain, hazard.transformations)))


@dataclass(frozen=True)
class SubintervalEncoder:
    """The evaluator of one hazard's design on subintervals of the rows of `follow_up`."""

    design: HazardDesign
    cohort: Cohort
    follow_up: FollowUp
    subintervals: Subintervals

    @cached_property
    def subject_index(self) -> np.ndarray:
        """The subject of each subinterval."""
        return self.follow_up.subject_index[self.subintervals.row_index]

    @cached_property
    def clock_origin(self) -> np.ndarray:
        """The origin of the baseline's time scale, for each subinterval."""
        return self.follow_up.clock_origin[self.subintervals.row_index]

    @cached_property
    def covariates(self) -> dict[str, ColumnValues]:
        """The value of each covariate on each subinterval."""
        columns = take_rows(self.follow_up.columns, self.subintervals.row_index)
        origin = self.cohort.origin[self.subject_index]
        locf_covariates = self.cohort.get_locf_covariates(
            self.design.factorization.lagged_covariates, self.subject_index, self.subintervals.midpoint
        )
        return columns | {ORIGIN_COLUMN: origin} | locf_covariates

    def evaluate_basis(self, time: np.ndarray, is_used: np.ndarray) -> np.ndarray:
        """Evaluate the hazard's functions of time.

        Args:
            time: the nodes on the baseline's time scale, shaped (node, subinterval), or (node,) if they are shared.
            is_used: a mask of the nodes to evaluate, shaped (node, subinterval).

        Returns:
            An array shaped (function, node, subinterval), which is 0 at unused nodes.

        Raises:
            DataError: if a function is not finite at a used node.
        """
        design = self.design
        functions = design.factorization.time_functions
        histories = {
            name: self.cohort.histories[covariate]
            for name, (covariate, _) in design.factorization.lagged_covariates.items()
        }
        basis = np.zeros((len(functions), *is_used.shape))
        used_indices = np.flatnonzero(is_used)
        required_covariates = {
            name: self.covariates[name]
            for function in functions
            for name in list_columns(function)
            if name != design.time_column
        }
        clock_origin = self.clock_origin
        subject_index = self.subject_index

        def evaluate_batch(batch: slice) -> None:
            flat_index = used_indices[batch]
            node_index = flat_index // len(subject_index)
            subinterval_index = flat_index - node_index * len(subject_index)
            study_time = time.take(node_index if time.ndim == 1 else flat_index) + clock_origin[subinterval_index]
            variables = take_rows(required_covariates, subinterval_index) | {design.time_column: study_time}
            batch_subject_index = subject_index[subinterval_index]
            for values, function in zip(basis, functions, strict=True):
                values.ravel()[flat_index] = evaluate_with_integrals(
                    function, variables, histories, batch_subject_index
                )

        run_batches(evaluate_batch, split_rows(len(used_indices)))
        for values, function in zip(basis, functions, strict=True):
            if not np.isfinite(values).all():
                label = f"In {design.name!r}, {function}"
                checks.require_finite(values.sum(axis=0), label, self.cohort.ids, self.subject_index, "subject")
        return basis

    def encode_nodes(self, time: np.ndarray, is_used: np.ndarray, panel_count: int = 1) -> NodeDesign:
        """Evaluate the hazard's design at interval-specific nodes.

        Args:
            time: the nodes on the baseline's time scale, shaped (node, subinterval).
            is_used: a mask of the nodes to evaluate, with the same shape.
            panel_count: 1 if each subinterval's nodes lie in one panel, or 2 if the first `len(time) // 2` lie in one
                panel and the remainder in another.
        """
        covariate_exprs = self.design.factorization.covariates
        subinterval_count = len(self.subject_index)
        covariates = np.array([evaluate_numeric(expr, self.covariates, subinterval_count) for expr in covariate_exprs])
        for values, expr in zip(covariates, covariate_exprs, strict=True):
            checks.require_finite(values, expr, self.cohort.ids, self.subject_index, "subject")
        stratum_index = self._find_stratum_indices()
        first_basis_index, baseline_basis = self._evaluate_baseline_basis(time, is_used, panel_count)
        return NodeDesign(
            covariates=covariates,
            stratum_index=stratum_index,
            first_basis_index=first_basis_index,
            baseline_basis=baseline_basis,
            basis=self.evaluate_basis(time, is_used),
        )

    def _evaluate_baseline_basis(
        self, time: np.ndarray, is_used: np.ndarray, panel_count: int
    ) -> tuple[np.ndarray | None, np.ndarray]:
        """Return the fields `first_basis_index` and `baseline_basis` of a `NodeDesign`."""
        baseline = self.design.baseline
        first_panel_node_count = len(time) // panel_count
        time_by_panel = np.split(time, [first_panel_node_count])[:panel_count]
        panel_index = np.array(
            [np.searchsorted(baseline.edges[1:-1], panel_time.max(axis=0)) for panel_time in time_by_panel]
        )
        basis = np.zeros((baseline.nonzero_basis_count or len(baseline.parameter_labels), *time.shape))

        def evaluate_batch(batch: slice) -> None:
            for node in range(len(time)):
                panel = 0 if node < first_panel_node_count else 1
                values = baseline.evaluate_local_basis(time[node, batch], panel_index[panel, batch])
                np.copyto(basis[:, node, batch], values, where=is_used[node, batch])

        run_batches(evaluate_batch, split_rows(time.shape[1]))
        return (panel_index.astype(np.int32) if baseline.nonzero_basis_count else None), basis

    def _find_stratum_indices(self) -> np.ndarray | None:
        """Return each subinterval's stratum, or None without strata. Raise `DataError` if no stratum matches."""
        strata = self.design.strata
        if not strata:
            return None
        indicators = np.array(
            [evaluate_numeric(stratum.expr, self.covariates, len(self.subject_index)) for stratum in strata]
        )
        unmatched_indices = np.flatnonzero(~indicators.any(axis=0))
        if len(unmatched_indices):
            values = ", ".join(
                f"{name} = {normalize_label(self.covariates[name][unmatched_indices[0]])!r}"
                for name in list_columns(strata[0].expr)
            )
            labels = format_values([stratum.label for stratum in strata], 25)
            raise DataError(f"{self.design.name!r} has no stratum for {values}; it has {labels}.")
        return indicators.argmax(axis=0).astype(np.int32)


def split_at_breakpoints(
    design: HazardDesign, cohort: Cohort, follow_up: FollowUp, subintervals: Subintervals
) -> Subintervals:
    """Split `subintervals` of the rows of `follow_up` at the breakpoints that the hazard's panels do not contain.

    These are the changes of time-varying covariates, the subject-specific breakpoints of the hazard's terms, and the
    boundary knots of a baseline that has knots.
    """
    for covariate, lag in design.factorization.lagged_covariates.values():
        if np.isfinite(lag):
            history = cohort.histories[covariate]
            subintervals = subintervals.split_at_covariate_changes(history, follow_up.subject_index, lag)
    for breakpoint_expr in design.subject_breakpoints:
        split_time = evaluate_numeric(
            breakpoint_expr,
            SubintervalEncoder(design, cohort, follow_up, subintervals).covariates,
            len(subintervals.row_index),
        )
        subintervals = subintervals.split_at_time(split_time)
    if design.baseline.default_knot_count:
        for edge in design.panels.edges[[0, -1]]:
            clock_origin = follow_up.clock_origin[subintervals.row_index]
            contains_edge = (subintervals.start - clock_origin < edge) & (edge < subintervals.stop - clock_origin)
            subintervals = subintervals.split_at_time(np.where(contains_edge, clock_origin + edge, np.nan))
    return subintervals


def encode_intervals(
    design: HazardDesign,
    hazard: HazardStructure,
    cohort: Cohort,
    follow_up: FollowUp,
    rule: QuadratureRule,
    *,
    uniform_layout: bool = False,
) -> RiskIntervals:
    """Encode one hazard's time at risk as smooth intervals with quadrature nodes.

    Args:
        design: the hazard's design.
        hazard: the result of `encode_hazard` for `design` and `rule`.
        cohort: the subjects.
        follow_up: the rows of time at risk.
        rule: the resolution of the quadrature.
        uniform_layout: whether to use a layout that fits any subject, instead of the most compact one for these data.
    """
    panels = design.panels
    subintervals = Subintervals(np.arange(len(follow_up.subject_index)), follow_up.start, follow_up.stop)
    subintervals = split_at_breakpoints(design, cohort, follow_up, subintervals)
    encoder = SubintervalEncoder(design, cohort, follow_up, subintervals)
    start = subintervals.start - encoder.clock_origin
    stop = subintervals.stop - encoder.clock_origin
    exact_event = follow_up.event * (follow_up.right_bound == follow_up.stop)
    event = exact_event[subintervals.row_index] * is_last_row(subintervals.row_index)

    # The interval-specific nodes are those of the leading partial panel, the trailing partial panel and the endpoint.
    full_panel_start, full_panel_stop = panels.find_full_panel_bounds(start, stop)
    node_groups = [panels.compute_nodes(full_panel_stop, stop, rule), (stop[None], np.zeros((1, len(stop))))]
    has_leading_panel = collectives.all_reduce_any(full_panel_start > start)
    if has_leading_panel or (uniform_layout and hazard.grid is not None and not design.is_single_interval):
        node_groups.insert(0, panels.compute_nodes(start, full_panel_start, rule))
    time, weight = (np.vstack(arrays) for arrays in zip(*node_groups, strict=True))

    is_one_per_subject = all(collectives.all_gather(np.array_equal(encoder.subject_index, np.arange(len(cohort.ids)))))
    omit_subject_index = is_one_per_subject and (design.is_single_interval or not uniform_layout)
    full_panels = (
        np.searchsorted(panels.edges, start).astype(float),
        np.searchsorted(panels.edges[1:], stop).astype(float),
    )
    grid = hazard.grid
    grid_basis = None
    if grid is not None and grid.basis is None:
        grid_nodes, _ = _compute_grid_nodes(panels, rule)
        grid_basis = encoder.evaluate_basis(grid_nodes, is_used=grid.find_covered_nodes(full_panels))
    is_used = np.vstack([weight[:-1] > 0, event > 0])
    return RiskIntervals(
        subject_index=None if omit_subject_index else encoder.subject_index,
        start=start,
        stop=stop,
        full_panels=full_panels,
        event=event,
        weight=weight,
        nodes=encoder.encode_nodes(time, is_used, panel_count=len(node_groups) - 1),
        grid_basis=grid_basis,
    )


def trim_grid_nodes(hazard: HazardStructure, intervals: RiskIntervals) -> RiskIntervals:
    """Set `grid_node_count` to exclude the shared nodes whose panel does not end before the latest `stop`."""
    if hazard.grid is None:
        return replace(intervals, grid_node_count=0)
    panel_count = collectives.all_reduce_max(intervals.full_panels[1].max(initial=0))
    return replace(intervals, grid_node_count=int(np.sum(hazard.grid.panel_index < panel_count)))


def encode_censoring_intervals(
    designs: Mapping[str, HazardDesign], cohort: Cohort, rule: QuadratureRule
) -> tuple[CensoringIntervals, np.ndarray] | tuple[None, None]:
    """Encode the intervals that contain interval-censored events.

    Args:
        designs: the design of each hazard, by event name.
        cohort: the subjects.
        rule: the resolution of the quadrature.

    Returns:
        The intervals and the cumulative integration matrix of their nodes, or (None, None) if no process has any.
    """
    if not designs:
        return None, None
    follow_ups = [cohort.follow_up[name] for name in designs]
    first_follow_up = follow_ups[0]
    censored_rows = np.flatnonzero(first_follow_up.right_bound > first_follow_up.stop)
    if not collectives.all_reduce_sum(len(censored_rows)):
        return None, None
    edges = np.unique(np.concatenate([design.panels.edges for design in designs.values()]))
    panels = Panels(edges, max(4, *(design.panels.min_node_count for design in designs.values())))
    subintervals = Subintervals(
        row_index=censored_rows,
        start=first_follow_up.stop[censored_rows],
        stop=first_follow_up.right_bound[censored_rows],
    )
    for edge in edges[1:-1]:
        subintervals = subintervals.split_at_time(edge)
    for design, follow_up in zip(designs.values(), follow_ups, strict=True):
        subintervals = split_at_breakpoints(design, cohort, follow_up, subintervals)
    interval_index = np.searchsorted(censored_rows, subintervals.row_index)
    index_in_interval = index_within_groups(np.bincount(interval_index))
    max_subinterval_count = collectives.all_reduce_max(index_in_interval.max(initial=0)) + 1

    def pad_by_interval(array: np.ndarray) -> np.ndarray:
        """Convert an array shaped (..., subinterval) to (..., subinterval in interval, interval)."""
        padded = np.zeros((*array.shape[:-1], max_subinterval_count, len(censored_rows)), array.dtype)
        padded[..., index_in_interval, interval_index] = array
        return padded

    time, weight = panels.compute_nodes(subintervals.start, subintervals.stop, rule)
    encoders = (
        SubintervalEncoder(design, cohort, follow_up, subintervals)
        for design, follow_up in zip(designs.values(), follow_ups, strict=True)
    )
    nodes = jax.tree.map(pad_by_interval, tuple(encoder.encode_nodes(time, weight > 0) for encoder in encoders))
    intervals = CensoringIntervals(
        subject_index=first_follow_up.subject_index[censored_rows],
        cause_indicator=np.array([follow_up.event[censored_rows] for follow_up in follow_ups]),
        weight=pad_by_interval(weight),
        nodes=nodes,
    )
    return intervals, build_integration_matrix(len(time))


def build_population_quadrature(
    hazards: Sequence[HazardStructure], effect_indices: Sequence[int], rule: QuadratureRule
) -> PopulationQuadrature:
    """Build a rule for integrating over the random effects that the hazards depend on.

    In one to four dimensions this is a Gauss-Hermite product rule without its negligible nodes. Otherwise it uses
    antithetic Sobol points.

    Args:
        hazards: the structure of each hazard.
        effect_indices: the subject-level effects that the hazards depend on.
        rule: determines the number of nodes.
    """
    projection_count = sum(len(find_effect_projections(hazard, effect_indices)) for hazard in hazards)
    dimension_count = min(projection_count, len(effect_indices))
    spanned_effects = tuple(effect_indices) if dimension_count == len(effect_indices) else None
    default_node_count = _HERMITE_NODE_COUNT_BY_DIMENSION.get(dimension_count)
    if default_node_count is not None:
        node_count = round(default_node_count * rule.node_multiplier**0.5)
        points, log_weight = compute_gauss_hermite(node_count, dimension_count)
        is_kept = log_weight > np.log(1e-5) * (1 + rule.level / 2)
        normalized_log_weight = log_weight[is_kept] - np.logaddexp.reduce(log_weight[is_kept])
        return PopulationQuadrature(spanned_effects, points[is_kept], normalized_log_weight)
    from scipy import special
    from scipy.stats import qmc

    sobol_count = 64 << (rule.level // 2)
    points = special.ndtri(qmc.Sobol(dimension_count, rng=np.random.default_rng(0)).random(sobol_count))
    points = np.vstack([points, -points])
    # Whitening makes the covariance of the points exactly the identity.
    points = np.linalg.solve(np.linalg.cholesky(points.T @ points / len(points)), points.T).T
    return PopulationQuadrature(spanned_effects, points, np.full(len(points), -np.log(len(points))))
