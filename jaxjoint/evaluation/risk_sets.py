"""The subjects at risk of an event at a landmark, and their subsequent outcomes."""

from typing import Any

import numpy as np

from jaxjoint.data.cohort import FollowUp, is_first_row, is_last_row
from jaxjoint.data.cohort_builder import check_visit_times, compute_follow_up_bounds, find_absorbed_subjects
from jaxjoint.data.columns import evaluate_numeric, take_rows
from jaxjoint.data.follow_up import read_episode_columns, read_follow_up
from jaxjoint.data.joined_tables import JoinedTables
from jaxjoint.data.ties import tie_times
from jaxjoint.data.validation import checks
from jaxjoint.design.terms.encoder import TermEncoder
from jaxjoint.errors import ModelError
from jaxjoint.evaluation.censoring import CASE, CENSORED, COMPETING, LandmarkOutcomes
from jaxjoint.formula.associations import ASSOCIATION_SPECS
from jaxjoint.formula.expression import find_calls
from jaxjoint.formula.terms import Formula, parse_formula
from jaxjoint.prediction.dynamic import parse_finite_numbers
from jaxjoint.prediction.episodes import get_state_indices
from jaxjoint.prediction.forecast import build_state_graph, list_quantities
from jaxjoint.prediction.landmarks import read_landmarks
from jaxjoint.prediction.occupancy import find_reachable_states
from jaxjoint.spec.model import Specification

BRIER_STEP_COUNT = 10
"""The number of steps of the trapezoid rule for the integrated Brier score."""


def list_scorable_events(model: Specification) -> list[str]:
    """Return the names of the events that have a risk. For a recurrent event, it is the risk of the next occurrence."""
    _, available_quantities = list_quantities(model)
    return [name for kind, name in available_quantities if kind == "risk"]


def _subtract_landmarks(times: np.ndarray, landmark: np.ndarray, breakpoints: np.ndarray) -> np.ndarray:
    """Return `times - landmark`, or the nearest of `breakpoints` where the difference from it is only round-off."""
    durations = times - landmark
    nearest = breakpoints[np.searchsorted((breakpoints[:-1] + breakpoints[1:]) / 2, np.nan_to_num(durations))]
    return np.where(tie_times(times, landmark + nearest) == landmark + nearest, nearest, durations)


class RiskSets:
    """The follow-up of a cohort on which predictions are scored.

    Args:
        tables: the cohort's data, including the outcomes.
        censoring: the covariates of a Cox model of censoring, such as "age + sex", or None.
        landmark: one or more times, or a column with one time per subject.

    Attributes:
        landmarks: each landmark's label, with its time for every subject.
        entry: each subject's entry time.
        end: the end of each subject's follow-up. For an interval-censored absorbing event, it is the right bound.
        last_event_free_time: the left bound for an interval-censored absorbing event, and otherwise `end`.
    """

    def __init__(self, tables: JoinedTables, censoring: str | None, landmark: Any) -> None:
        self.model = tables.model
        self.ids = tables.ids
        subject_count = len(tables.ids)
        labels = [landmark] if isinstance(landmark, str) else parse_finite_numbers("landmark", landmark).tolist()
        self.landmarks = [
            (label, read_landmarks(tables, label) if isinstance(label, str) else np.broadcast_to(label, subject_count))
            for label in labels
        ]
        episode_columns = read_episode_columns(tables, include_outcomes=True)
        censoring_data = None if censoring is None else _read_censoring_columns(tables, censoring)
        self.episodes, self.follow_up = read_follow_up(tables, episode_columns, include_outcomes=True)
        self.censoring_covariates = None if censoring_data is None else _build_design_matrix(tables, *censoring_data)
        self.entry, self.end = compute_follow_up_bounds(self.episodes, self.follow_up, subject_count)
        if self.model.check_times:
            visit_times = tables.read_visit_column(self.model.time)
            is_checked = tables.is_included[tables.subject_index] & tables.is_measured & np.isfinite(visit_times)
            check_visit_times(tables, visit_times, self.entry, self.end, is_checked)
        self.state_index = get_state_indices(self.model, self.episodes)
        self.notes = tables.notes
        self.last_event_free_time = self.end.copy()
        self.is_absorbed = find_absorbed_subjects(self.model, self.follow_up, subject_count)
        for name, follow_up in self.follow_up.items():
            if self.model.is_absorbing_event(self.model.events[name]):
                is_event = follow_up.event > 0
                subject_index = follow_up.subject_index[is_event]
                self.last_event_free_time[subject_index] = follow_up.stop[is_event]
                self.end[subject_index] = follow_up.right_bound[is_event]

    def is_at_risk(self, landmark: np.ndarray) -> np.ndarray:
        """Return the mask of the subjects who may be in follow-up at their `landmark`."""
        return (tie_times(self.entry, landmark) <= landmark) & (landmark < tie_times(self.end, landmark))

    def build_outcomes(
        self, event_name: str, is_scored: np.ndarray, landmark: np.ndarray, times: np.ndarray
    ) -> LandmarkOutcomes:
        """Build the outcomes of one event, with times measured from each subject's landmark.

        An interval-censored event is distributed uniformly over its interval, with one row for each subinterval
        between consecutive evaluation times.

        Args:
            event_name: the event to score.
            is_scored: the mask of the subjects to include. If the event is a transition, subjects who have already
                made it, or who cannot reach its source state, are also excluded.
            landmark: each subject's landmark time.
            times: the increasing evaluation times, measured from the landmark.
        """
        follow_up = self.follow_up[event_name]
        transition = self.model.events[event_name].transition
        if transition is not None:
            is_scored = is_scored & self._can_make_transition(transition[0], follow_up, landmark)

        # Each subject's outcome is its first event after the landmark, or else the end of its follow-up.
        left_bound = self.last_event_free_time.copy()
        right_bound = self.end.copy()
        status = np.where(self.is_absorbed, COMPETING, CENSORED)
        row_landmark = landmark[follow_up.subject_index]
        event_rows = np.flatnonzero(
            (follow_up.event > 0) & (tie_times(follow_up.right_bound, row_landmark) > row_landmark)
        )
        first_event_rows = event_rows[is_first_row(follow_up.subject_index[event_rows])]
        case_indices = follow_up.subject_index[first_event_rows]
        left_bound[case_indices] = follow_up.stop[first_event_rows]
        right_bound[case_indices] = follow_up.right_bound[first_event_rows]
        status[case_indices] = CASE
        breakpoints = np.r_[0, times, np.inf]
        left_bound = _subtract_landmarks(left_bound, landmark, breakpoints)
        right_bound = _subtract_landmarks(right_bound, landmark, breakpoints)

        exact_indices = np.flatnonzero(is_scored & (left_bound == right_bound))
        interval_indices = np.flatnonzero(is_scored & (left_bound < right_bound))
        edges = np.clip(breakpoints, left_bound[interval_indices, None], right_bound[interval_indices, None])
        widths = np.diff(edges)
        interval, step = np.nonzero(widths)
        subinterval_fractions = widths[interval, step] / (right_bound - left_bound)[interval_indices[interval]]
        subinterval_midpoints = (edges[interval, step] + edges[interval, step + 1]) / 2

        subject_index = np.r_[exact_indices, interval_indices[interval]]
        fraction = np.r_[np.ones(len(exact_indices)), subinterval_fractions]
        outcome_time = np.r_[right_bound[exact_indices], subinterval_midpoints]
        order = np.lexsort([status[subject_index] == CENSORED, outcome_time])
        subject_index = subject_index[order]
        covariates = None if self.censoring_covariates is None else self.censoring_covariates[subject_index]
        return LandmarkOutcomes(
            subject_index=subject_index,
            fraction=fraction[order],
            time=outcome_time[order],
            status=status[subject_index],
            censoring_covariates=covariates,
        )

    def _can_make_transition(self, source_state: Any, follow_up: FollowUp, landmark: np.ndarray) -> np.ndarray:
        """Return the mask of the subjects who, at `landmark`, can reach `source_state` and have not had the event."""
        states, transitions = build_state_graph(self.model)
        source_index = states.index(source_state)
        can_reach_source = np.array(
            [source_index in {index, *find_reachable_states(transitions, index)} for index in range(len(states))]
        )
        episodes = self.episodes
        episode_landmark = landmark[episodes.subject_index]
        started_rows = np.flatnonzero(tie_times(episodes.start, episode_landmark) <= episode_landmark)
        current_rows = started_rows[is_last_row(episodes.subject_index[started_rows])]
        is_eligible = np.ones(len(self.ids), bool)
        is_eligible[episodes.subject_index[current_rows]] = can_reach_source[self.state_index[current_rows]]
        row_landmark = landmark[follow_up.subject_index]
        is_past_event = (follow_up.event > 0) & (tie_times(follow_up.stop, row_landmark) <= row_landmark)
        is_eligible[follow_up.subject_index[is_past_event]] = False
        return is_eligible


def parse_censoring_formula(censoring: str) -> Formula:
    """Parse the covariates of the censoring model, such as "age + sex".

    Raises:
        ModelError: if `censoring` is not a string, or has random effects, strata, offsets or associations.
    """
    if not isinstance(censoring, str):
        raise ModelError(f"censoring must be covariates such as 'age + sex', not {censoring!r}.")
    formula = parse_formula(f"censoring ~ {censoring.strip().removeprefix('~')}")
    if (
        formula.random_terms
        or formula.strata
        or formula.offsets
        or any(find_calls(factor, *ASSOCIATION_SPECS) for factor in formula.factors)
    ):
        raise ModelError(f"censoring takes plain covariates of the subjects, unlike {censoring!r}.")
    return formula


def _read_censoring_columns(tables: JoinedTables, censoring: str) -> tuple[Any, dict[str, Any]]:
    """Return the parsed formula `censoring`, and each of its covariates with one value per subject."""
    formula = parse_censoring_formula(censoring)
    tables.model.check_predictors("censoring", formula)
    tables.schema.add_expressions(term_exprs=formula.factors)
    hint = "The censoring model takes one value per subject."
    return formula, {name: tables.read_subject_column(name, hint) for name in formula.covariates}


def _build_design_matrix(tables: JoinedTables, formula: Any, covariates: dict[str, Any]) -> np.ndarray | None:
    """Return the design matrix without an intercept, shaped (subject, column), or None if it has no columns.

    The rows of excluded subjects are 0.
    """
    included_indices = np.flatnonzero(tables.is_included)
    encoder = TermEncoder(take_rows(covariates, included_indices), tables.schema.logical_columns)
    columns = [column for column in encoder.fit_columns(formula.terms) if column.factors]
    matrix = np.zeros((len(tables.ids), len(columns)))
    for k, column in enumerate(columns):
        values = evaluate_numeric(column.expr, take_rows(covariates, included_indices), len(included_indices))
        matrix[included_indices, k] = checks.require_finite(
            values, column.label, tables.ids, included_indices, "subject"
        )
    return matrix if columns else None
