"""Risks, counts and state occupancy after each subject's landmark, given draws of theta and the random effects."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from jaxjoint.backend.compilation import jit_for_devices
from jaxjoint.data.cohort import index_within_groups, make_sort_keys
from jaxjoint.design.encoders.at_risk import SubintervalEncoder, extend_hazard_domain, split_at_breakpoints
from jaxjoint.design.encoders.hazards import HazardDesign
from jaxjoint.design.encoders.subintervals import Subintervals
from jaxjoint.errors import ModelError
from jaxjoint.inference.random_effects import ParameterDraws, map_draws
from jaxjoint.kernel.factors import Kernel
from jaxjoint.numerics.quadrature import compute_gauss_legendre
from jaxjoint.prediction.landmarks import LandmarkData
from jaxjoint.prediction.occupancy import (
    Transition,
    compute_mean_survival,
    find_reachable_states,
    iterate_transition_flows,
)
from jaxjoint.spec.model import Specification

Quantity = tuple[str, Any]
"""A (kind, name) pair: ("risk", event), ("count", event), ("occupancy", state), or one of the constants below."""
EVENT_FREE = "event-free"
SURVIVAL = ("survival", EVENT_FREE)
RMST = ("rmst", EVENT_FREE)
"""The restricted mean survival time."""
ANY_RISK = ("risk", None)
"""The risk of any event that ends follow-up."""

_MIN_NODES_PER_CELL = 4
_MIN_CELL_COUNTS = {"one": 1, "competing": 8, "several": 24}
"""The minimum number of cells per subject for one terminal event, for competing risks, and for any other forecast."""
_MAX_HORIZON_CELL_COUNT = 64
"""The most cells that a long horizon alone can require. Breakpoints and prediction times can add more."""
_RELATIVE_CLOCK_TIMES = np.r_[0, np.geomspace(1e-6, 1e2, 1023)]
"""The times since a clock reset at which H0 is tabulated, in units of the longest follow-up on that clock."""

_CUMULATIVE_BASELINE_CACHE: WeakKeyDictionary[ParameterDraws, dict[tuple[str, int], np.ndarray]] = WeakKeyDictionary()
"""For each set of draws, the table of H0 for each (event, stratum), shaped (time, draw)."""


def build_state_graph(model: Specification) -> tuple[list[Any], list[Transition]]:
    """Return the model's states, followed by one for each terminal event, and the transitions between them.

    A model without states starts in `EVENT_FREE`. Recurrent events do not change the state, and have no transition.
    """
    states = model.states or [EVENT_FREE]
    transient_states = model.transient_states or [EVENT_FREE]
    transitions = []
    for name, event in model.events.items():
        if event.transition:
            transitions.append(Transition(name, states.index(event.transition[0]), states.index(event.transition[1])))
        elif event.is_terminal:
            transitions += [Transition(name, states.index(state), len(states)) for state in transient_states]
            states = [*states, name]
    return states, transitions


def describe_undefined_fraction(fraction: float) -> str:
    """Return the note for a result in which that `fraction` of the draws left a transformation's domain."""
    if not fraction > 0:
        return ""
    return (
        f"in {100 * fraction:.2g}% of the draws a functional form leaves its transformation's domain, "
        "and is held at the edge"
    )


def list_live_state_indices(model: Specification) -> list[int]:
    """Return the indices, among the states of `build_state_graph`, of those in which follow-up continues."""
    states, _ = build_state_graph(model)
    return [states.index(state) for state in model.transient_states or [EVENT_FREE]]


def list_quantities(model: Specification) -> tuple[list[Quantity], list[Quantity]]:
    """Return the quantities that a prediction reports by default, and all those that it can report."""
    states, transitions = build_state_graph(model)
    repeatable_events = {transition.event for transition in transitions if _is_on_cycle(transition, transitions)}
    event_quantities: list[Quantity] = [
        ("count" if event.recurrent or name in repeatable_events else "risk", name)
        for name, event in model.events.items()
    ]
    occupancies: list[Quantity] = [("occupancy", state) for state in (states if model.state else states[:1])]
    recurrence_risks = [("risk", name) for name, event in model.events.items() if event.recurrent]
    default_quantities = event_quantities + occupancies if model.state else event_quantities
    return default_quantities, event_quantities + recurrence_risks + occupancies


def _is_on_cycle(transition: Transition, transitions: Sequence[Transition]) -> bool:
    source, target = transition.source_index, transition.target_index
    if source not in find_reachable_states(transitions, source):
        return False
    return source == target or source in find_reachable_states(transitions, target)


def _count_cells_per_batch(block_size: int) -> int:
    """Return the number of cells per subject in one compiled call. More need fewer calls, but add padding."""
    return 4 if block_size < 64 else 2


def _integrate_cell_batch(kernel: Kernel, hazard_coefficients: Any, b: jax.Array, quadratures: Any) -> jax.Array:
    """Integrate each hazard over one batch of cells, giving shape (draw, hazard, cell, subject)."""
    hazards = kernel.hazards
    cell_count = _count_cells_per_batch(b.shape[-1])

    def integrate_draw(draw: Any) -> jax.Array:
        draw_coefficients, draw_effects = draw
        cell_effects = jnp.tile(draw_effects, (1, cell_count))
        log_survival = [
            kernel.event_likelihood.compute_log_survival(hazard, coefficients, cell_effects, nodes, weights)
            for hazard, coefficients, (nodes, weights) in zip(hazards, draw_coefficients, quadratures, strict=True)
        ]
        return -jnp.stack(log_survival)

    integrals = map_draws(integrate_draw, (hazard_coefficients, b), b.shape[-1])
    return integrals.reshape(len(b), len(hazards), cell_count, b.shape[-1])


def _compute_quadrature(
    design: HazardDesign, start: np.ndarray, stop: np.ndarray, node_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return Gauss-Legendre nodes and weights for the intervals from `start` to `stop`, shaped (node, interval).

    If the baseline can be singular at 0, as a Weibull hazard can, intervals near 0 use the substitution t = u ** 4.
    """
    is_singular = not np.isfinite(design.baseline.evaluate_basis(np.zeros(1))).all()
    power = np.where(is_singular & (start < stop / 4), 4, 1)
    return compute_gauss_legendre(start, stop, node_count, power)


def _tabulate_cumulative_baseline(
    draws: ParameterDraws, design: HazardDesign, stratum: int, grid: np.ndarray
) -> np.ndarray:
    """Return the cumulative baseline hazard H0 at the times `grid`, shaped (time, draw)."""
    hazard_index = list(draws.design.hazards).index(design.name)
    coefficients = np.asarray(draws.global_terms.kernel_terms.hazard_coefficients[hazard_index].baseline)[:, stratum]
    node_times, weights = _compute_quadrature(design, grid[:-1], grid[1:], 3)
    log_baselines = (np.minimum(design.baseline.evaluate_basis(time).T @ coefficients.T, 300) for time in node_times)
    increments = sum(
        weight[:, None] * np.exp(log_baseline) for weight, log_baseline in zip(weights, log_baselines, strict=True)
    )
    return np.cumsum(np.vstack([0 * coefficients[:, 0], increments]), axis=0)


def _interpolate_cumulative_baseline(
    draws: ParameterDraws, design: HazardDesign, stratum: int, clock_times: np.ndarray
) -> np.ndarray:
    """Interpolate H0 linearly in a cached table, at times since a clock reset. The result gains a last draw axis."""
    grid = _RELATIVE_CLOCK_TIMES * design.baseline.edges[-1]
    tables = _CUMULATIVE_BASELINE_CACHE.setdefault(draws, {})
    if (design.name, stratum) not in tables:
        tables[design.name, stratum] = _tabulate_cumulative_baseline(draws, design, stratum, grid)
    table = tables[design.name, stratum]
    lower_index = np.clip(np.searchsorted(grid, clock_times) - 1, 0, len(grid) - 2)
    fraction = ((clock_times - grid[lower_index]) / np.diff(grid)[lower_index])[..., None]
    return table[lower_index] * (1 - fraction) + table[lower_index + 1] * fraction


def _subdivide_cells(cells: Subintervals, max_width: np.ndarray) -> Subintervals:
    """Split each cell into the fewest equal parts that are no wider than its `max_width`."""
    cell_width = cells.stop - cells.start
    part_counts = np.maximum(np.ceil(cell_width / np.maximum(max_width, 1e-300) - 1e-9), 1).astype(int)
    row_index, start, stop, width, part_count = (
        np.repeat(array, part_counts) for array in (cells.row_index, cells.start, cells.stop, cell_width, part_counts)
    )
    part_index = index_within_groups(part_counts)
    part_start = start + width * part_index / part_count
    part_stop = np.where(part_index + 1 == part_count, stop, start + width * (part_index + 1) / part_count)
    return Subintervals(row_index, part_start, part_stop)


class Forecast:
    """The time after each subject's landmark, divided into *cells*: intervals on which every hazard is smooth.

    Args:
        model: the model's specification.
        draws: the draws of the parameters.
        landmark_data: the subjects at their landmarks.
        times: the prediction times, shaped (subject, time). Each is a cell boundary.
        requested_quantities: the quantities that `ForecastBlock.compute_quantities` returns.
        hold_time: the time after which each subject's relative hazard is constant, or None.
    """

    def __init__(
        self,
        model: Specification,
        draws: ParameterDraws,
        landmark_data: LandmarkData,
        times: np.ndarray,
        requested_quantities: Sequence[Quantity],
        hold_time: float | None = None,
    ) -> None:
        self.hold_time = hold_time
        self.model = model
        self.draws = draws
        self.landmark_data = landmark_data
        self.requested_quantities = requested_quantities
        self.states, self.transitions = build_state_graph(model)
        designs = list(draws.design.hazards.values())
        cells = self._build_cells(designs, times)
        self.cell_counts = np.bincount(cells.row_index, minlength=len(times))
        self.first_cell_indices = np.cumsum(self.cell_counts) - self.cell_counts

        # Arrays over cells end with one padding cell, which the index -1 selects.
        self.start = np.append(cells.start, 0)
        self.stop = np.append(cells.stop, 0)
        has_elapsed = np.vstack([cells.stop[:, None] <= times[cells.row_index], 0 * times[:1]])
        self.elapsed_cell_counts = np.add.reduceat(has_elapsed, self.first_cell_indices).astype(int)
        del has_elapsed  # It is shaped (cell, time), and can be large.
        subject_index = landmark_data.future_follow_up[designs[0].name].subject_index
        self.cell_quadratures = [self._encode_quadrature(design, cells, subject_index) for design in designs]

    def _get_min_cell_count(self) -> int:
        model = self.model
        has_only_terminal_events = not model.state and all(event.is_terminal for event in model.events.values())
        if not has_only_terminal_events or RMST in self.requested_quantities:
            return _MIN_CELL_COUNTS["several"]
        return _MIN_CELL_COUNTS["competing" if len(self.draws.design.hazards) > 1 else "one"]

    def _build_cells(self, designs: Sequence[HazardDesign], times: np.ndarray) -> Subintervals:
        """Partition (landmark, max of `times`] of each subject into quadrature cells. `row_index` is the subject."""
        cohort, landmark = self.landmark_data.cohort, self.landmark_data.landmark
        future_follow_up = self.landmark_data.future_follow_up
        end_time = times.max(axis=1)
        intervals = future_follow_up[designs[0].name]  # Every event has the same future intervals.
        subject_index = intervals.subject_index
        is_needed = (intervals.start < end_time[subject_index]) | (intervals.start == landmark[subject_index])
        rows = np.flatnonzero(is_needed)
        cells = Subintervals(rows, intervals.start[rows], np.minimum(intervals.stop, end_time[subject_index])[rows])
        for design in designs:
            cells = split_at_breakpoints(design, cohort, future_follow_up[design.name], cells)
            if not design.has_clock_reset:
                for edge in design.panels.edges[1:-1]:
                    cells = cells.split_at_time(edge)

        if self.hold_time is not None:
            cells = cells.split_at_time(self.hold_time)
        cells = replace(cells, row_index=subject_index[cells.row_index])
        is_sorted = np.all(np.diff(times) >= 0)  # If so, the last time is already a cell boundary.
        split_times = times.T[:-1] if is_sorted else times.T
        for split_time in split_times:
            cells = cells.split_at_time(split_time[cells.row_index])

        horizon = end_time - landmark
        baseline_resolution = min(np.ptp(design.baseline.edges) for design in designs) / 6
        max_width = np.minimum(
            horizon / self._get_min_cell_count(), np.maximum(baseline_resolution, horizon / _MAX_HORIZON_CELL_COUNT)
        )
        return _subdivide_cells(cells, max_width[cells.row_index])

    def _encode_quadrature(self, design: HazardDesign, cells: Subintervals, subject_index: np.ndarray) -> Any:
        """Return one hazard's encoded nodes and their weights, for every cell and then the padding cell.

        `subject_index` is the subject of each interval of future follow-up.
        """
        follow_up = self.landmark_data.future_follow_up[design.name]
        interval_keys = make_sort_keys(subject_index, follow_up.start)
        interval_index = np.searchsorted(interval_keys, make_sort_keys(cells.row_index, cells.start), "right") - 1
        node_count = _MIN_NODES_PER_CELL << ((self.draws.quadrature_level + 1) // 3)
        node_times, weights = _compute_quadrature(design, cells.start, cells.stop, node_count)
        encoder = SubintervalEncoder(
            design,
            self.landmark_data.cohort,
            replace(follow_up, clock_origin=0 * follow_up.clock_origin),
            replace(cells, row_index=interval_index),
        )
        nodes = encoder.encode_nodes(node_times, weights > 0)
        if self.hold_time is not None:
            hold_times = np.maximum(self.hold_time, self.landmark_data.landmark[cells.row_index])
            nodes = replace(nodes, basis=encoder.evaluate_basis(np.minimum(node_times, hold_times), weights > 0))
        if design.has_clock_reset:
            # The baseline depends on the time of the last reset, so this rule gives the mean relative hazard alone.
            nodes = replace(nodes, baseline_basis=0 * nodes.baseline_basis)
            weights = weights / np.maximum(cells.stop - cells.start, 1e-300)
        return jax.tree.map(lambda array: np.concatenate([array, 0 * array[..., :1]], -1), (nodes, weights))

    def build_block(self, subject_indices: np.ndarray, block_size: int) -> ForecastBlock:
        """Gather the cells of `subject_indices`, padded to `block_size` subjects and to whole batches of cells."""
        cell_counts = self.cell_counts[subject_indices]
        cells_per_batch = _count_cells_per_batch(block_size)
        padded_cell_count = -(-cell_counts.max() // cells_per_batch) * cells_per_batch
        cell_offset = np.arange(padded_cell_count)[:, None]
        cell_indices = np.full((padded_cell_count, block_size), -1)
        cell_indices[:, : len(subject_indices)] = np.where(
            cell_offset < cell_counts, self.first_cell_indices[subject_indices] + cell_offset, -1
        )
        return ForecastBlock(self, subject_indices, cell_indices)


class ForecastBlock:
    """The cells of one block of subjects, in batches of a fixed shape for the compiled integration function.

    Args:
        forecast: the forecast that holds the cells.
        subject_indices: the block's subjects, as indices into the subjects of `forecast`.
        padded_cell_indices: indices into the cells of `forecast`, shaped (cell, subject in block). Padding is -1.
    """

    def __init__(self, forecast: Forecast, subject_indices: np.ndarray, padded_cell_indices: np.ndarray) -> None:
        self.forecast = forecast
        self.subject_indices = subject_indices
        self.cell_indices = padded_cell_indices[: forecast.cell_counts[subject_indices].max(), : len(subject_indices)]
        self.cell_start = forecast.start[self.cell_indices]
        self.cell_stop = forecast.stop[self.cell_indices]
        self.clock_origins = {
            name: follow_up.clock_origin[np.searchsorted(follow_up.subject_index, subject_indices)]
            for name, follow_up in forecast.landmark_data.future_follow_up.items()
            if forecast.model.events[name].clock == "reset"
        }
        block_size = padded_cell_indices.shape[1]
        batch_indices = padded_cell_indices.reshape(-1, _count_cells_per_batch(block_size) * block_size)
        self.cell_batches = [
            jax.tree.map(partial(np.take, indices=indices, axis=-1), forecast.cell_quadratures)
            for indices in batch_indices
        ]

    def compute_quantities(self, draws: ParameterDraws, b: Any) -> np.ndarray:
        """Compute the forecast's requested quantities at its prediction times.

        Where a trajectory leaves the domain of its transformation, the hazard takes its limit at the domain's
        boundary. This method sets `undefined_fraction` to each subject's fraction of such draws.

        Args:
            draws: the parameter draws, from the forecast's posterior.
            b: the random effects, shaped (draw, effect, subject in block), including the block's padding.

        Returns:
            The quantities, shaped (quantity, time, subject, draw).
        """
        forecast = self.forecast
        self.draws = draws
        kernel = draws.kernel
        integrals = self._integrate_hazards(kernel, b)
        is_undefined = np.isnan(integrals)
        self.undefined_fraction = is_undefined.any(axis=(0, 1)).mean(axis=-1)
        if is_undefined.any():
            extended_kernel = replace(kernel, hazards=tuple(map(extend_hazard_domain, kernel.hazards)))
            integrals = np.where(is_undefined, self._integrate_hazards(extended_kernel, b), integrals)
        if np.isnan(integrals).any():
            raise ModelError("A hazard is undefined for some draws. Check the transformations of its functional forms.")
        self.hazard_integrals = dict(zip(forecast.model.events, np.minimum(integrals, 1e6), strict=True))

        initial_state_index = forecast.landmark_data.state_index[self.subject_indices]
        occupancy, event_flows = self._solve_occupancy(forecast.transitions, initial_state_index, len(forecast.states))
        curves = [self._compute_curve(quantity, occupancy, event_flows) for quantity in forecast.requested_quantities]
        boundary_index = forecast.elapsed_cell_counts[self.subject_indices].T
        return np.array([curve[boundary_index, np.arange(len(self.subject_indices))] for curve in curves])

    def _integrate_hazards(self, kernel: Kernel, b: Any) -> np.ndarray:
        """Return each hazard's integral over each cell, shaped (hazard, cell, subject, draw).

        For a hazard whose clock resets, the result is instead the mean relative hazard over the cell.
        """
        coefficients = self.draws.global_terms.kernel_terms.hazard_coefficients
        cell_count, subject_count = self.cell_indices.shape
        integrals = [
            jit_for_devices(_integrate_cell_batch)(kernel, coefficients, b, batch) for batch in self.cell_batches
        ]
        # NumPy transposes the batches several times faster than XLA does.
        transposed = [np.moveaxis(np.asarray(batch), 0, -1).copy() for batch in integrals]
        return np.concatenate(transposed, axis=1)[:, :cell_count, :subject_count]

    def _solve_occupancy(
        self, transitions: Sequence[Transition], initial_state_index: np.ndarray, state_count: int
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Run the forward recursion from each subject's `initial_state_index`.

        Returns:
            The occupancy probabilities at the cell boundaries, shaped (cell + 1, state, subject, draw), and each
            event's expected count in each cell, shaped (cell, subject, draw).
        """
        cell_count, subject_count = self.cell_indices.shape
        draw_count = len(self.draws.values)
        transitions = [
            replace(transition, clock_origin=self.clock_origins.get(transition.event)) for transition in transitions
        ]
        initial_occupancy = np.equal.outer(np.arange(state_count), initial_state_index)[..., None] * 1.0
        occupancy = np.zeros((cell_count + 1, state_count, subject_count, draw_count))
        occupancy[0] = initial_occupancy
        event_flows = {
            transition.event: np.zeros((cell_count, subject_count, draw_count)) for transition in transitions
        }
        midpoints = (self.cell_start + self.cell_stop) / 2
        cell_flows = iterate_transition_flows(
            transitions, initial_occupancy, midpoints, self._compute_cumulative_hazard
        )
        for cell_index, flows in enumerate(cell_flows):
            occupancy[cell_index + 1] = occupancy[cell_index]
            for transition, flow in flows.items():
                occupancy[cell_index + 1, transition.source_index] -= flow
                occupancy[cell_index + 1, transition.target_index] += flow
                event_flows[transition.event][cell_index] += flow
        return np.clip(occupancy, 0, 1), event_flows

    def _compute_curve(
        self, quantity: Quantity, occupancy: np.ndarray, event_flows: Mapping[str, np.ndarray]
    ) -> np.ndarray:
        """Return `quantity` at the cell boundaries, shaped (cell + 1, subject, draw)."""
        kind, name = quantity
        if kind == "occupancy":
            return occupancy[:, self.forecast.states.index(name)]
        if name in event_flows and quantity not in (SURVIVAL, RMST):
            increments = event_flows[name]
        else:
            survival_curve = occupancy[:, list_live_state_indices(self.forecast.model)].sum(axis=1)
            if kind == "survival":
                return survival_curve
            if quantity == ANY_RISK:
                return np.maximum(1 - survival_curve, 0)
            # Weight each cell's increment by the mean probability of still being in follow-up during that cell.
            increments = self._compute_increments_given_survival(quantity)
            survival_ratio = np.maximum(survival_curve[1:], 1e-300) / np.maximum(survival_curve[:-1], 1e-300)
            increments = increments * survival_curve[:-1] * compute_mean_survival(-np.log(survival_ratio))
        curve = np.zeros((len(increments) + 1, *increments.shape[1:]))
        for cell_index, increment in enumerate(increments):
            np.add(curve[cell_index], increment, out=curve[cell_index + 1])
        if kind == "risk":
            np.minimum(curve, 1, out=curve)
        return curve

    def _compute_increments_given_survival(self, quantity: Quantity) -> np.ndarray:
        """Return each cell's increment of `RMST`, or of a recurrent event's count or risk, if follow-up never ends."""
        kind, name = quantity
        if kind == "rmst":
            return (self.cell_stop - self.cell_start)[..., None]
        if kind == "count" and name not in self.clock_origins:
            return self.hazard_integrals[name]
        # A risk is the flow into an absorbing state, and a count is the flow of a self-transition.
        transition = Transition(name, source_index=0, target_index=1 if kind == "risk" else 0)
        _, event_flows = self._solve_occupancy([transition], np.zeros(len(self.subject_indices), int), state_count=2)
        return event_flows[name]

    def _compute_cumulative_hazard(
        self, transition: Transition, cell_index: int, entry_times: np.ndarray | None
    ) -> np.ndarray:
        """Implement `CumulativeHazardFn` from `hazard_integrals`."""
        integral = self.hazard_integrals[transition.event][cell_index]
        if transition.clock_origin is None:
            return integral if entry_times is None else integral[None]

        # With a clock reset, `integral` is the mean relative hazard, and is multiplied by the increment of H0.
        forecast = self.forecast
        design = forecast.draws.design.hazards[transition.event]
        start, stop = self.cell_start[cell_index], self.cell_stop[cell_index]
        if entry_times is None:
            clock_times = np.array([0 * start, (stop - start) / 2])
        else:
            clock_times = np.array([start - entry_times, stop - entry_times])
        nodes, _ = forecast.cell_quadratures[list(forecast.model.events).index(transition.event)]
        if nodes.stratum_index is None:
            strata = np.zeros(len(start), int)
        else:
            strata = nodes.stratum_index[self.cell_indices[cell_index]]
        baseline_increment = np.zeros((*clock_times.shape[1:], integral.shape[-1]))
        for stratum in np.unique(strata):
            is_in_stratum = strata == stratum
            baseline_at_start, baseline_at_stop = _interpolate_cumulative_baseline(
                self.draws, design, stratum, np.maximum(clock_times[..., is_in_stratum], 0)
            )
            baseline_increment[..., is_in_stratum, :] = baseline_at_stop - baseline_at_start
        return np.minimum(baseline_increment * integral * (2 if entry_times is None else 1), 1e6)
