"""Posterior predictive checks, which simulate replicates of the study, including dropout, under draws of theta."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from jaxjoint.data.cohort import (
    Cohort,
    FollowUp,
    Measurements,
    is_first_row,
    is_last_row,
    select_rows,
    select_subject_rows,
)
from jaxjoint.data.cohort_builder import compute_follow_up_bounds, find_absorbed_subjects
from jaxjoint.data.responses import censor_responses
from jaxjoint.data.ties import SINGLE_TOLERANCE
from jaxjoint.design.design import Design
from jaxjoint.inference.random_effects import ParameterDraws
from jaxjoint.prediction.episodes import get_state_indices
from jaxjoint.prediction.forecast import EVENT_FREE, build_state_graph, list_live_state_indices, list_quantities
from jaxjoint.simulation import trajectories
from jaxjoint.simulation.event_times import CohortSimulator, EventHistory, draw_events, find_censoring_intervals
from jaxjoint.spec.model import Specification

_TIME_BIN_COUNT = 10
_CURVE_POINT_COUNT = 40

CheckStatistics = dict[tuple[str, str], np.ndarray]
"""The values of each statistic over time, keyed by (statistic, submodel)."""

_ImputedVisits = list[tuple[np.ndarray, np.ndarray]]
"""Batches of visits to add, each as (subject indices, times)."""


def impute_study_plan(model: Specification, cohort: Cohort, rng: np.random.Generator) -> Cohort:
    """Return `cohort` with the visits and follow-up that it would have had without events.

    This is hot-deck imputation. A subject with an absorbing event receives its later visits and its censoring time
    from a random donor with longer follow-up. If the donor also had an absorbing event, a further donor is drawn.
    """
    subject_count = len(cohort.ids)
    episodes = cohort.episodes
    entry_time, end_time = compute_follow_up_bounds(episodes, cohort.follow_up, subject_count)
    is_absorbed = find_absorbed_subjects(model, cohort.follow_up, subject_count)
    planned_duration, imputed_visits = _impute_from_donors(
        cohort, model.time, entry_time, end_time - entry_time, is_absorbed, rng
    )
    planned_end_time = entry_time + planned_duration

    def extend_stop_times(subject_index: np.ndarray, stop: np.ndarray) -> np.ndarray:
        is_extended = is_last_row(subject_index) & is_absorbed[subject_index]
        return np.where(is_extended, planned_end_time[subject_index], stop)

    zeros = 0 * episodes.start
    planned_follow_up = {}
    for name, event in model.events.items():
        follow_up = cohort.follow_up[name]
        if model.has_episode_times(event):
            first_start = episodes.start[is_first_row(episodes.subject_index)][episodes.subject_index]
            resets_clock = event.clock == "reset"
            follow_up = FollowUp(
                subject_index=episodes.subject_index,
                start=episodes.start,
                stop=episodes.stop,
                right_bound=zeros,
                event=zeros,
                clock_origin=first_start * resets_clock,
                columns={column: episodes.columns[column] for column in follow_up.columns},
            )
        stop = extend_stop_times(follow_up.subject_index, follow_up.stop)
        planned_follow_up[name] = replace(follow_up, stop=stop, right_bound=stop, event=0 * stop)
    planned_episodes = replace(episodes, stop=extend_stop_times(episodes.subject_index, episodes.stop))
    markers = {name: _add_visits(visits, imputed_visits[name], model.time) for name, visits in cohort.markers.items()}
    return replace(cohort, episodes=planned_episodes, follow_up=planned_follow_up, markers=markers, is_study_plan=True)


def _impute_from_donors(
    cohort: Cohort,
    time_column: str,
    entry_time: np.ndarray,
    duration: np.ndarray,
    is_absorbed: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, dict[str, _ImputedVisits]]:
    """Return each subject's planned duration of follow-up, and each marker's visits after the observed `duration`."""
    planned_duration = duration.copy()
    duration_order = np.argsort(duration)
    imputed_visits: dict[str, _ImputedVisits] = {name: [] for name in cohort.markers}
    recipients = np.flatnonzero(is_absorbed)
    while True:
        recipients = recipients[planned_duration[recipients] < duration.max()]
        if not len(recipients):
            return planned_duration, imputed_visits
        min_donor_rank = np.searchsorted(duration[duration_order], planned_duration[recipients], "right")
        donors = duration_order[rng.integers(min_donor_rank, len(cohort.ids))]
        for name, visits in cohort.markers.items():
            donor_visits = select_subject_rows(visits, donors)
            subject_index = recipients[donor_visits.subject_index]
            time_since_entry = donor_visits.columns[time_column] - entry_time[donors][donor_visits.subject_index]
            is_later = time_since_entry > planned_duration[subject_index]
            times = entry_time[subject_index] + time_since_entry
            imputed_visits[name].append((subject_index[is_later], times[is_later]))
        planned_duration[recipients] = duration[donors]
        recipients = recipients[is_absorbed[donors]]


def _add_visits(visits: Measurements, imputed_visits: _ImputedVisits, time_column: str) -> Measurements:
    """Add visits that copy the subject's last visit, except for the time. A subject without visits gets none."""
    no_visits = [np.zeros(0, int)]
    subject_index = np.concatenate([indices for indices, _ in imputed_visits] or no_visits)
    imputed_times = np.concatenate([times for _, times in imputed_visits] or no_visits)
    last_rows = np.searchsorted(visits.subject_index, subject_index, "right") - 1
    has_visits = np.append(visits.subject_index, -1)[last_rows] == subject_index
    source_rows = np.r_[np.arange(len(visits.subject_index)), last_rows[has_visits]]
    times = np.r_[visits.columns[time_column], imputed_times[has_visits]]
    order = np.lexsort([times, visits.subject_index[source_rows]])
    extended_visits = select_rows(visits, source_rows[order])
    return replace(extended_visits, columns={**extended_visits.columns, time_column: times[order]})


def _build_simulated_follow_up(
    model: Specification, plan: Cohort, history: EventHistory, initial_states: np.ndarray
) -> dict[str, FollowUp]:
    """Return each event's intervals at risk in a replicate, by splitting those of `plan` at the simulated events."""
    simulated_follow_up = {}
    for event_index, (name, event) in enumerate(model.events.items()):
        planned = plan.follow_up[name]
        subintervals, cause_index, states = history.split_intervals(
            model, planned.subject_index, planned.start, planned.stop, initial_states
        )
        follow_up = replace(
            planned.select_intervals(subintervals.row_index),
            start=subintervals.start,
            stop=subintervals.stop,
            right_bound=subintervals.stop,
            event=1.0 * (cause_index == event_index),
        )
        if event.outcome.right_bound:
            left_bounds, right_bounds = find_censoring_intervals(plan, model.time, history)
            left = left_bounds[follow_up.subject_index]
            right = right_bounds[follow_up.subject_index]
            follow_up = replace(follow_up, stop=left, right_bound=np.where(np.isnan(right), left, right))
        if event.transition:
            follow_up = follow_up.select_intervals(states == event.transition[0])
        simulated_follow_up[name] = follow_up
    return simulated_follow_up


def _estimate_hazard_increments(follow_up: Mapping[str, FollowUp]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the distinct event times, and each event's Nelson-Aalen increments at those times."""
    stop_times = {name: intervals.midpoint_time for name, intervals in follow_up.items()}
    event_times = {name: stop_times[name][intervals.event > 0] for name, intervals in follow_up.items()}
    jump_times = np.unique(np.concatenate(list(event_times.values())))
    increments = {}
    for name, intervals in follow_up.items():
        entry_count = np.searchsorted(np.sort(intervals.start), jump_times)
        exit_count = np.searchsorted(np.sort(stop_times[name]), jump_times)
        event_count = np.bincount(np.searchsorted(jump_times, event_times[name]), minlength=len(jump_times))
        increments[name] = event_count / np.maximum(entry_count - exit_count, 1)
    return jump_times, increments


def estimate_event_curves(
    model: Specification, follow_up: Mapping[str, FollowUp], initial_state_index: np.ndarray, times: np.ndarray
) -> CheckStatistics:
    """Compute Aalen-Johansen estimates, which for a single event equal the Kaplan-Meier estimates.

    An interval-censored event is assigned to the midpoint of its interval.

    Args:
        model: the specification that defines the states and transitions.
        follow_up: each event's intervals at risk.
        initial_state_index: the index of each subject's first state.
        times: the times at which to evaluate the curves.

    Returns:
        Each event's risk or expected count, and event-free survival if the model has an absorbing event.
    """
    jump_times, hazard_increments = _estimate_hazard_increments(follow_up)
    states, transitions = build_state_graph(model)
    transition_matrices = np.tile(np.eye(len(states)), (len(jump_times), 1, 1))
    for transition in transitions:
        increments = hazard_increments[transition.event]
        transition_matrices[:, transition.source_index, transition.target_index] += increments
        transition_matrices[:, transition.source_index, transition.source_index] -= increments
    occupancy = np.zeros((len(jump_times) + 1, len(states)))
    occupancy[0] = np.bincount(initial_state_index, minlength=len(states)) / len(initial_state_index)
    for k, transition_matrix in enumerate(transition_matrices):
        occupancy[k + 1] = occupancy[k] @ transition_matrix
    survival = occupancy[:, list_live_state_indices(model)].sum(axis=1)

    curves: CheckStatistics = {}
    if any(map(model.is_absorbing_event, model.events.values())):
        curves["survival", EVENT_FREE] = survival
    default_quantities, _ = list_quantities(model)
    for kind, name in default_quantities:
        if kind == "occupancy":
            continue
        source_indices = [transition.source_index for transition in transitions if transition.event == name]
        at_risk_probability = occupancy[:-1, source_indices].sum(axis=1) if source_indices else survival[:-1]
        curves[kind, name] = np.r_[0, np.cumsum(at_risk_probability * hazard_increments[name])]
    step_index = np.searchsorted(jump_times, times, "right")
    return {key: curve[step_index] for key, curve in curves.items()}


def compute_bin_edges(times: np.ndarray) -> np.ndarray:
    """Return the interior edges of bins that hold equal numbers of `times`, as far as ties allow."""
    return np.setdiff1d(
        np.quantile(times, np.arange(1, _TIME_BIN_COUNT) / _TIME_BIN_COUNT, method="higher"), times.min()
    )


def compute_binned_statistics(
    marker_name: str, times: np.ndarray, values: np.ndarray, bin_edges: np.ndarray
) -> CheckStatistics:
    """Return the mean, SD and count of `values` in each time bin. `bin_edges` has the interior edges only."""
    bin_index = np.searchsorted(bin_edges, times, "right")
    bin_count = len(bin_edges) + 1
    visit_count = np.bincount(bin_index, np.ones(len(bin_index)), bin_count)
    total = np.bincount(bin_index, values, bin_count)
    with np.errstate(all="ignore"):
        mean = total / visit_count
        sum_of_squares = np.bincount(bin_index, (values - mean[bin_index]) ** 2, bin_count)
        sd = np.sqrt(sum_of_squares / visit_count)
    return {("mean", marker_name): mean, ("sd", marker_name): sd, ("visits", marker_name): visit_count}


def get_initial_state_indices(model: Specification, cohort: Cohort) -> np.ndarray:
    """Return the index of each subject's first state."""
    return get_state_indices(model, cohort.episodes)[is_first_row(cohort.episodes.subject_index)]


def simulate_study(
    model: Specification, design: Design, cohort: Cohort, parameter_values: np.ndarray, rng: np.random.Generator
) -> tuple[Cohort, dict[str, FollowUp], dict[str, Measurements]]:
    """Simulate one replicate of the study of `cohort`, given one draw of the parameters in `parameter_values`.

    Returns:
        The study plan, each event's simulated follow-up, and each marker's simulated measurements up to the end of
        the subject's simulated follow-up.
    """
    initial_states = np.array(model.states or [None], object)[get_initial_state_indices(model, cohort)]
    simulator = CohortSimulator.from_parameters(
        design, impute_study_plan(model, cohort, rng), parameter_values, rng, is_extended=True
    )
    history = draw_events(model, simulator, initial_states, rng)
    plan = simulator.cohort
    markers = dict(plan.markers)
    for name, visits in plan.markers.items():
        if not len(visits.subject_index):
            continue
        uncensored_response = simulator.sample_marker(name, rng)
        response = censor_responses(model.markers[name], visits.columns, uncensored_response)
        observed = replace(visits.observed, response=response, censoring_side=np.sign(uncensored_response - response))
        is_attended = visits.columns[model.time] <= history.follow_up_end[visits.subject_index]
        markers[name] = select_rows(replace(visits, observed=observed), is_attended)
    return plan, _build_simulated_follow_up(model, plan, history, initial_states), markers


def _drop_visits_after_follow_up(cohort: Cohort, time_column: str, end_time: np.ndarray) -> Cohort:
    markers = {}
    for name, visits in cohort.markers.items():
        time_limit = end_time[visits.subject_index] * (1 + SINGLE_TOLERANCE)
        markers[name] = select_rows(visits, visits.columns[time_column] <= time_limit)
    return replace(cohort, markers=markers)


def _summarize_replicates(replicates: pd.DataFrame, observed: np.ndarray) -> dict[str, pd.Series]:
    """Return the mean, 95% interval and upper-tail mid-p-value of `replicates`, shaped (replicate, time)."""
    return {
        "estimate": replicates.mean(),
        "lower": replicates.quantile(0.025),
        "upper": replicates.quantile(0.975),
        "p_value": ((replicates > observed).sum() + (replicates == observed).sum() / 2) / replicates.count(),
    }


def run_predictive_check(
    model: Specification,
    draws: ParameterDraws,
    cohort: Cohort,
    replicate_count: int,
    max_subject_count: int | None,
    seed: int,
) -> pd.DataFrame:
    """Compare the observed marker statistics and event curves with those of replicates, for `Fit.predictive_check`.

    Args:
        model: the specification of the fitted model.
        draws: the posterior draws, from which the replicates take evenly spaced ones.
        cohort: the observed data.
        replicate_count: the number of studies to simulate.
        max_subject_count: the size of the random subsample that replaces a larger cohort, or None to use all subjects.
        seed: the random seed.

    Returns:
        A table with one row per submodel, statistic and time.
    """
    rng = np.random.default_rng(seed)
    design = draws.design
    if max_subject_count is not None and len(cohort.ids) > max_subject_count:
        cohort = cohort.select_subjects(np.sort(rng.choice(len(cohort.ids), max_subject_count, replace=False)))
    entry_time, end_time = compute_follow_up_bounds(cohort.episodes, cohort.follow_up, len(cohort.ids))
    # No replicate has visits after the end of follow-up, so the observed data must not have any either.
    cohort = _drop_visits_after_follow_up(cohort, model.time, end_time)
    curve_times = np.linspace(entry_time.min(), np.quantile(end_time, 0.98), _CURVE_POINT_COUNT + 1)[1:]
    initial_state_index = get_initial_state_indices(model, cohort)
    visit_times = {
        name: visits.columns[model.time] for name, visits in cohort.markers.items() if len(visits.subject_index)
    }
    bin_edges = {name: compute_bin_edges(times) for name, times in visit_times.items()}

    def compute_statistics(follow_up: Mapping[str, FollowUp], markers: Mapping[str, Measurements]) -> CheckStatistics:
        statistics: CheckStatistics = {}
        for name in visit_times:
            scores = trajectories.score_responses(design.markers[name], markers[name].observed.response)
            statistics |= compute_binned_statistics(name, markers[name].columns[model.time], scores, bin_edges[name])
        if model.events:
            statistics |= estimate_event_curves(model, follow_up, initial_state_index, curve_times)
        return statistics

    def simulate_statistics(replicate_index: int) -> CheckStatistics:
        draw_index = replicate_index * len(draws.values) // replicate_count
        _, follow_up, markers = simulate_study(model, design, cohort, draws.values[draw_index], rng)
        return compute_statistics(follow_up, markers)

    observed_statistics = compute_statistics(cohort.follow_up, cohort.markers)
    replicated_statistics = [simulate_statistics(index) for index in range(replicate_count)]
    tables = []
    for (kind, name), observed in observed_statistics.items():
        if kind in ("mean", "sd", "visits"):  # A bin is reported at the mean time of its observed visits.
            time_statistics = compute_binned_statistics(name, visit_times[name], visit_times[name], bin_edges[name])
            times = time_statistics["mean", name]
        else:
            times = curve_times
        replicates = pd.DataFrame([statistics[kind, name] for statistics in replicated_statistics])
        summary = _summarize_replicates(replicates, observed)
        columns = {"submodel": name, "statistic": kind, "time": times, "observed": observed, **summary}
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)
