"""The survival factor d log h(T) - H(T), computed by Gauss-Legendre quadrature.

For every event structure, the time at risk is a set of intervals on which the covariates are constant. On an interval,
every linear functional of a trajectory is a *basis expansion*: a sum of a few functions of time, with coefficients
`tensor @ inputs`. The inputs are the interval's covariates and their products with random effects. The log hazard is

    log h0(t) + expansion_0(t) + sum_g expansion_g(t) * transformation_g(associations(t)),

where each association is also a basis expansion, and expansion_0 collects every term that is linear in an association.

The panels that an interval covers completely use one grid of nodes for the whole cohort, so that their hazards are a
matrix product. Only its partial panels and its endpoint have interval-specific nodes.
"""

from collections.abc import Callable, Container, Sequence
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxjoint.formula.expression import Expr
from jaxjoint.formula.functions import evaluate_expr
from jaxjoint.kernel.longitudinal import slice_rows
from jaxjoint.numerics.contractions import contract_rows, contract_rows_batched, gather_columns, masked_exp, sum_rows
from jaxjoint.numerics.pytree import Array, pytree_dataclass, static_field

IntervalEffects = Float[Array, "effect interval"]
PanelRange = tuple[Float[Array, " interval"], Float[Array, " interval"]]
PerNode = Float[Array, "node interval"]


@pytree_dataclass
class QuadratureGrid:
    """The quadrature nodes that all intervals share.

    Attributes:
        panel_index: the panel of each node.
        weight: the quadrature weights.
        baseline_basis: the basis of the log baseline hazard at the nodes.
        basis: the functions of time at the nodes, or None if they are in `RiskIntervals.grid_basis` instead, as when
            they vary by subject.
    """

    panel_index: Float[Array, " node"]
    weight: Float[Array, " node"]
    baseline_basis: Float[Array, "coefficient node"]
    basis: Float[Array, "function node"] | None

    def find_covered_nodes(self, full_panels: PanelRange) -> Bool[Array, "node interval"]:
        """Return whether each node is in one of an interval's `full_panels`, which are as in `RiskIntervals`."""
        panel_index = self.panel_index[:, None]
        return (full_panels[0] <= panel_index) & (panel_index < full_panels[1])


@pytree_dataclass
class NodeDesign:
    """One hazard's design at interval-specific nodes, which lie in one panel or are divided equally between two.

    Attributes:
        covariates: the covariates, which are constant on each interval.
        stratum_index: each interval's stratum, or None if the baseline is not stratified.
        first_basis_index: for a local baseline basis, the first function that is nonzero on each panel.
        baseline_basis: the basis of the log baseline hazard. Of a local basis, only the nonzero functions are stored.
        basis: the functions of time.
    """

    covariates: Float[Array, "covariate *interval"]
    stratum_index: Int[Array, "*interval"] | None
    first_basis_index: Int[Array, "panel *interval"] | None
    baseline_basis: Float[Array, "coefficient node *interval"]
    basis: Float[Array, "function node *interval"]


@pytree_dataclass
class RiskIntervals:
    """Intervals of time at risk for one hazard, on the baseline's time scale.

    Attributes:
        subject_index: the subject of each interval, or None if interval k is the only interval of subject k.
        start: the start of each interval.
        stop: the end of each interval.
        full_panels: the half-open range of the panels that each interval covers completely. Unlike a comparison of
            times, it does not depend on their precision. XLA does not vectorise the hazard if the two are stacked.
        event: 1 if the event occurs at `stop`, and otherwise 0.
        weight: the quadrature weights of the interval-specific nodes. The last node is `stop`, with weight 0.
        nodes: the design at those nodes.
        grid_basis: the functions of time at the shared grid's nodes, if `QuadratureGrid.basis` is None.
        grid_node_count: the number of leading grid nodes that the intervals need, or None to use all.
    """

    subject_index: Int[Array, " interval"] | None
    start: Float[Array, " interval"]
    stop: Float[Array, " interval"]
    full_panels: PanelRange
    event: Float[Array, " interval"]
    weight: Float[Array, "node interval"]
    nodes: NodeDesign
    grid_basis: Float[Array, "function grid interval"] | None
    grid_node_count: int | None = static_field(default=None)


@pytree_dataclass
class CensoringIntervals:
    """Intervals that each contain an interval-censored event, split into subintervals on which all hazards are smooth.

    Attributes:
        subject_index: the subject of each interval.
        cause_indicator: the one-hot encoding of the event's cause.
        weight: the quadrature weights, which all hazards share.
        nodes: each hazard's design at the nodes. Every array has a subinterval axis before its last axis.
    """

    subject_index: Int[Array, " interval"]
    cause_indicator: Float[Array, "hazard interval"]
    weight: Float[Array, "node subinterval interval"]
    nodes: tuple[NodeDesign, ...]


@pytree_dataclass
class HazardStructure:
    """The structure of one hazard.

    Attributes:
        baseline_coefficient_fn: maps one stratum's baseline parameters to its basis coefficients.
        baseline_indices: the indices of the baseline parameters in the values, ordered by stratum.
        stratum_count: the number of baselines.
        tensor_shape: the shape of `HazardCoefficients.tensor`, (expansion, function, input).
        monomials: tuples (expansion, function, input, i, j), each of which adds `values[i] * values[j]` to that entry
            of the tensor. An i or j of -1 denotes a factor of 1.
        random_inputs: the (covariate, effect) indices of each input that is a product with a random effect.
        associations: the arguments of the transformations, which are the last expansions.
        transformations: the nonlinear functions of `associations`, which multiply expansions 1, 2, and so on.
        fill_value: a value of each association at which the transformations are safe to evaluate, used for padding.
        grid: the shared nodes, or None if there is only one panel.
    """

    baseline_coefficient_fn: Callable[[Array], Array] = static_field()
    baseline_indices: range = static_field()
    stratum_count: int = static_field()
    tensor_shape: tuple[int, int, int] = static_field()
    monomials: tuple[tuple[int, ...], ...] = static_field()
    random_inputs: tuple[tuple[int, int], ...] = static_field()
    associations: tuple[Expr, ...] = static_field()
    transformations: tuple[Expr, ...] = static_field()
    fill_value: Float[Array, " association"]
    grid: QuadratureGrid | None


@pytree_dataclass
class HazardCoefficients:
    """The functions of the parameters that one hazard needs, computed once for all subjects."""

    tensor: Float[Array, "expansion function input"]
    baseline: Float[Array, "stratum coefficient"]
    grid_log_baseline: Float[Array, "node stratum"] | None


def compute_coefficients(hazard: HazardStructure, values: Float[Array, " value"]) -> HazardCoefficients:
    """Compute the baseline coefficients, and the tensor of products of hazard coefficients and fixed effects."""
    *tensor_index, first_index, second_index = np.array(hazard.monomials, int).reshape(-1, 5).T
    factors = jnp.append(values, 1.0)  # Index -1 selects this unit factor.
    baseline_parameters = slice_rows(values, hazard.baseline_indices).reshape(hazard.stratum_count, -1)
    baseline = jax.vmap(hazard.baseline_coefficient_fn)(baseline_parameters)
    return HazardCoefficients(
        tensor=jnp.zeros(hazard.tensor_shape).at[tuple(tensor_index)].add(factors[first_index] * factors[second_index]),
        baseline=baseline,
        grid_log_baseline=None if hazard.grid is None else hazard.grid.baseline_basis.T @ baseline.T,
    )


def find_effect_projections(hazard: HazardStructure, effect_indices: Container[int]) -> list[tuple[int, ...]]:
    """List the linear projections of the effects `effect_indices`. The hazard depends on them only through these.

    Returns:
        The sorted (expansion, function, covariate) indices whose coefficient is a linear combination of the effects.
    """
    first_random_input = hazard.tensor_shape[2] - len(hazard.random_inputs)
    covariate_by_input = {
        input_index: covariate
        for input_index, (covariate, effect) in enumerate(hazard.random_inputs, first_random_input)
        if effect in effect_indices
    }
    projections = {
        (expansion, function, covariate_by_input[input_index])
        for expansion, function, input_index, *_ in hazard.monomials
        if input_index in covariate_by_input
    }
    return sorted(projections)


def compute_projection_weights(
    hazard: HazardStructure, coefficients: HazardCoefficients, effect_count: int
) -> list[Float[Array, " effect"]]:
    """Return the weights of the subject-level effects in each projection that `find_effect_projections` lists."""
    input_covariates, input_effects = np.array(hazard.random_inputs, int).reshape(-1, 2).T[..., None]
    random_tensor = coefficients.tensor[..., hazard.tensor_shape[2] - len(input_effects) :]
    effect_indicator = input_effects == np.arange(effect_count)
    return [
        random_tensor[expansion, function] @ ((input_covariates == covariate) & effect_indicator)
        for expansion, function, covariate in find_effect_projections(hazard, range(effect_count))
    ]


def _compute_basis_coefficients(
    hazard: HazardStructure, coefficients: HazardCoefficients, b: IntervalEffects, nodes: NodeDesign
) -> list[Float[Array, "function interval"]]:
    """Return the coefficients of the functions of time in each basis expansion, for random effects `b`."""
    covariate_count = len(nodes.covariates)
    basis_coefficients = contract_rows(coefficients.tensor[..., :covariate_count], nodes.covariates)
    if hazard.random_inputs:
        random_inputs = [nodes.covariates[covariate] * b[effect] for covariate, effect in hazard.random_inputs]
        basis_coefficients += contract_rows(coefficients.tensor[..., covariate_count:], jnp.stack(random_inputs))
    return list(basis_coefficients)


def _compute_log_relative_hazard(
    hazard: HazardStructure,
    basis_coefficients: Sequence[Array],
    basis: Float[Array, "function node ..."],
    is_used: Array,
) -> PerNode:
    """Return log h - log h0 at a set of nodes.

    `basis` has a trailing interval axis unless all intervals share it. Where `is_used` is False, the transformations
    are evaluated at `hazard.fill_value`.
    """
    if basis.ndim == 2:
        expansions = [contract_rows(basis.T, weights) for weights in basis_coefficients]
    else:
        expansions = [contract_rows_batched(weights, basis) for weights in basis_coefficients]
    association_expansions = expansions[1 + len(hazard.transformations) :]
    association_values = {
        association: jnp.where(is_used, expansion, fill_value)
        for association, expansion, fill_value in zip(
            hazard.associations, association_expansions, hazard.fill_value, strict=True
        )
    }
    log_relative_hazard = expansions[0]
    for expansion, transformation in zip(expansions[1:], hazard.transformations, strict=False):
        log_relative_hazard += expansion * evaluate_expr(transformation, association_values, jnp)
    return log_relative_hazard


def _compute_log_baseline(coefficients: HazardCoefficients, nodes: NodeDesign) -> PerNode:
    """Return log h0 at the interval-specific nodes."""
    if nodes.first_basis_index is None and nodes.stratum_index is None:
        return contract_rows(coefficients.baseline[0], nodes.baseline_basis)
    basis_count, node_count, _ = nodes.baseline_basis.shape
    stratum_count, coefficient_count = coefficients.baseline.shape
    panel_count = coefficient_count - basis_count + 1  # This is 1 unless the basis is local.
    # The table has one column per (stratum, panel), which holds the coefficients of the stored basis functions.
    table = jnp.stack(
        [coefficients.baseline[:, k : k + panel_count].reshape(stratum_count * panel_count) for k in range(basis_count)]
    )
    stratum_offset = 0 if nodes.stratum_index is None else nodes.stratum_index * panel_count
    panel_indices = [0] if nodes.first_basis_index is None else nodes.first_basis_index
    panel_coefficients = [gather_columns(table, stratum_offset + panel_index) for panel_index in panel_indices]
    if len(panel_coefficients) == 1:
        return contract_rows_batched(panel_coefficients[0], nodes.baseline_basis)
    is_in_first_panel = np.arange(node_count)[:, None] < node_count // 2
    return jnp.where(
        is_in_first_panel,
        contract_rows_batched(panel_coefficients[0], nodes.baseline_basis),
        contract_rows_batched(panel_coefficients[-1], nodes.baseline_basis),
    )


def _integrate_on_grid(
    hazard: HazardStructure,
    grid: QuadratureGrid,
    coefficients: HazardCoefficients,
    basis_coefficients: Sequence[Array],
    intervals: RiskIntervals,
) -> Float[Array, " interval"]:
    """Return the cumulative hazard over the panels that each interval covers completely."""
    basis = intervals.grid_basis if grid.basis is None else grid.basis
    assert basis is not None and coefficients.grid_log_baseline is not None
    used_nodes = slice(intervals.grid_node_count)
    is_covered = grid.find_covered_nodes(intervals.full_panels)[used_nodes]
    log_relative_hazard = _compute_log_relative_hazard(hazard, basis_coefficients, basis[:, used_nodes], is_covered)
    log_baseline_by_stratum = coefficients.grid_log_baseline[used_nodes]
    if intervals.nodes.stratum_index is None:
        log_baseline = contract_rows(log_baseline_by_stratum, jnp.ones((1, len(intervals.stop))))
    else:
        log_baseline = gather_columns(log_baseline_by_stratum, intervals.nodes.stratum_index)
    return contract_rows(grid.weight[used_nodes], masked_exp(log_baseline + log_relative_hazard, is_covered))


def compute_log_density(
    hazard: HazardStructure, coefficients: HazardCoefficients, b: IntervalEffects, intervals: RiskIntervals
) -> Float[Array, " interval"]:
    """Return `event * log h(stop)` minus the cumulative hazard, for each interval.

    `b` holds the effects of each interval's subject, followed by those of its group.
    """
    nodes = intervals.nodes
    basis_coefficients = _compute_basis_coefficients(hazard, coefficients, b, nodes)
    node_count = len(intervals.weight)
    is_endpoint = np.arange(node_count)[:, None] == node_count - 1
    is_at_risk = intervals.weight > 0
    is_event = is_endpoint & (intervals.event > 0)
    log_baseline = _compute_log_baseline(coefficients, nodes)
    is_used = is_at_risk | is_event
    log_hazard = log_baseline + _compute_log_relative_hazard(hazard, basis_coefficients, nodes.basis, is_used)
    log_density = sum_rows(jnp.where(is_event, log_hazard, 0) - intervals.weight * masked_exp(log_hazard, is_at_risk))
    if hazard.grid is not None and intervals.grid_node_count != 0:
        log_density -= _integrate_on_grid(hazard, hazard.grid, coefficients, basis_coefficients, intervals)
    return log_density


def compute_weighted_hazard(
    hazard: HazardStructure, coefficients: HazardCoefficients, nodes: NodeDesign, b: IntervalEffects, weight: PerNode
) -> PerNode:
    """Return the hazard at `nodes` times the quadrature `weight`. The result is 0 wherever `weight` is 0."""
    basis_coefficients = _compute_basis_coefficients(hazard, coefficients, b, nodes)
    log_relative_hazard = _compute_log_relative_hazard(hazard, basis_coefficients, nodes.basis, weight > 0)
    return weight * masked_exp(_compute_log_baseline(coefficients, nodes) + log_relative_hazard, weight > 0)


def compute_censoring_log_prob(
    hazards: Sequence[HazardStructure],
    hazard_coefficients: Sequence[HazardCoefficients],
    integration_matrix: Float[Array, "node node"],
    b: IntervalEffects,
    intervals: CensoringIntervals,
) -> Float[Array, " interval"]:
    """Return the log probability that each interval's event occurs in it, given no event before its start.

    A subinterval is reached with probability exp(-H before it), and then contains an event with probability
    1 - exp(-H within it). With competing causes, only the fraction due to the observed cause needs a nested integral.

    Args:
        hazards: the structure of each cause-specific hazard.
        hazard_coefficients: the coefficients of each hazard.
        integration_matrix: maps the weighted hazards at a subinterval's nodes to the cumulative hazard H at each node.
        b: the effects of each interval's subject, followed by those of its group.
        intervals: the censoring intervals. The result is 0 for padding.
    """
    shape = intervals.weight.shape
    flat_weight, flat_nodes = jax.tree.map(
        lambda array: array.reshape(*array.shape[:-2], -1), (intervals.weight, intervals.nodes)
    )
    flat_effects = jnp.tile(b, (1, shape[1]))
    weighted_hazards = [
        compute_weighted_hazard(hazard, coefficients, nodes, flat_effects, flat_weight).reshape(shape)
        for hazard, coefficients, nodes in zip(hazards, hazard_coefficients, flat_nodes, strict=True)
    ]
    all_cause_hazard = reduce(jnp.add, weighted_hazards)
    cumulative_hazard = sum_rows(all_cause_hazard)
    survival_to_start = jnp.exp(-np.tri(len(cumulative_hazard), k=-1) @ cumulative_hazard)
    event_prob = survival_to_start * -jnp.expm1(-cumulative_hazard)
    if len(hazards) > 1:
        node_survival = jnp.exp(-jnp.clip(contract_rows(integration_matrix, all_cause_hazard), 0, 500))
        cause_hazard = sum(map(jnp.multiply, intervals.cause_indicator, weighted_hazards, strict=False))
        cause_incidence = sum_rows(cause_hazard * node_survival)
        all_cause_incidence = jnp.where(cumulative_hazard > 0, sum_rows(all_cause_hazard * node_survival), 1)
        event_prob *= cause_incidence / all_cause_incidence
    return jnp.log(jnp.where(intervals.cause_indicator.any(axis=0), sum_rows(event_prob), 1))
