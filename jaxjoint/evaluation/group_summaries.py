"""Observed and fitted summaries of the groups of subjects that a covariate defines, such as a trial's arms."""

from dataclasses import replace

import numpy as np
import pandas as pd

from jaxjoint.data.cohort import Cohort, is_first_row, select_rows
from jaxjoint.data.cohort_builder import compute_follow_up_bounds
from jaxjoint.design.design import Design
from jaxjoint.errors import ModelError
from jaxjoint.evaluation.predictive_checks import (
    compute_bin_edges,
    compute_binned_statistics,
    estimate_event_curves,
    get_initial_state_indices,
)
from jaxjoint.inference.random_effects import ParameterDraws
from jaxjoint.prediction.forecast import SURVIVAL
from jaxjoint.prediction.monte_carlo import summarize_draws
from jaxjoint.prediction.treatment_effects import list_levels, read_initial_values
from jaxjoint.simulation.trajectories import compute_family_parameters, compute_response_mean, score_responses
from jaxjoint.spec.model import Specification

MAX_GROUP_COUNT = 10
_SAMPLED_SUBJECT_COUNT = 1_024
"""The number of subjects, each with an antithetic pair of random effects, over which a mean trajectory is averaged."""
_TRAJECTORY_POINT_COUNT = 25
_MAX_CURVE_POINT_COUNT = 2_000


def split_cohort(design: Design, cohort: Cohort, covariate: str | None) -> dict[str, Cohort]:
    """Return the subjects with each initial value of `covariate`, by label. None gives one group of all subjects."""
    if covariate is None:
        return {"all subjects": cohort}
    levels = list_levels(design, cohort, covariate, observed_only=True)
    if len(levels) > MAX_GROUP_COUNT:
        raise ModelError(f"{covariate!r} has {len(levels):,} values, and by= takes at most {MAX_GROUP_COUNT} groups.")
    values = np.asarray(read_initial_values(cohort, covariate), object)
    return {
        level if isinstance(level, str) else f"{covariate} = {level}": cohort.select_subjects(
            np.flatnonzero(values == level)
        )
        for level in levels
    }


def compute_observed_means(model: Specification, design: Design, cohort: Cohort, marker_name: str) -> pd.DataFrame:
    """Tabulate the mean `time` and the mean `observed` response in each decile of a marker's visit times."""
    visits = cohort.markers[marker_name]
    times = visits.columns[model.time]
    columns = {"time": times, "observed": score_responses(design.markers[marker_name], visits.observed.response)}
    edges = compute_bin_edges(times)
    return pd.DataFrame(
        {name: compute_binned_statistics(name, times, values, edges)["mean", name] for name, values in columns.items()}
    )


def compute_mean_trajectory(
    model: Specification, draws: ParameterDraws, cohort: Cohort, marker_name: str
) -> pd.DataFrame:
    """Tabulate a marker's mean response over time, averaged over the random effects and the measured subjects.

    Each subject keeps the covariates of its first visit.
    """
    design, draws = draws.design.markers[marker_name], draws.quarters[0]
    visits = cohort.markers[marker_name]
    rng = np.random.default_rng(0)
    first_rows = rng.permutation(np.flatnonzero(is_first_row(visits.subject_index)))[:_SAMPLED_SUBJECT_COUNT]
    rows = np.tile(first_rows, 2 * (_SAMPLED_SUBJECT_COUNT // len(first_rows)))
    sample = cohort.select_subjects(visits.subject_index[rows], include_rows=False)
    z = rng.standard_normal((1, draws.design.layout.effect_count, len(rows) // 2))
    b = draws.compute_prior_effects(np.concatenate([z, -z], axis=-1), sample)
    first_visits = select_rows(visits, rows, subject_index=np.arange(len(rows)))
    times = np.linspace(visits.columns[model.time].min(), visits.columns[model.time].max(), _TRAJECTORY_POINT_COUNT)
    means = []
    for time in times:
        moved_visits = replace(first_visits, columns={**first_visits.columns, model.time: np.full(len(rows), time)})
        location, auxiliary_params = compute_family_parameters(design, draws.values, b, moved_visits, sample.ids)
        means.append(
            compute_response_mean(design, location, auxiliary_params, first_visits.observed.trials).mean(axis=1)
        )
    summary = summarize_draws(np.array(means), keep_draws=False)
    return pd.DataFrame(summary, columns=["estimate", "lower", "upper"]).assign(time=times)


class ObservedSurvival:
    """The follow-up of `cohort` on the time scale of `Fit.standardize`: since entry, or since the origin."""

    def __init__(self, model: Specification, cohort: Cohort) -> None:
        self._model = model
        self._initial_state_index = get_initial_state_indices(model, cohort)
        entry_time, end_time = compute_follow_up_bounds(cohort.episodes, cohort.follow_up, len(cohort.ids))
        zero_time = cohort.origin if model.truncation == "marginal" else entry_time
        self._start, self._stop = entry_time - zero_time, end_time - zero_time
        self._follow_up = {}
        for name, intervals in cohort.follow_up.items():
            offset = zero_time[intervals.subject_index]
            self._follow_up[name] = replace(
                intervals,
                start=intervals.start - offset,
                stop=intervals.stop - offset,
                right_bound=intervals.right_bound - offset,
            )
        self.max_duration = float(self._stop.max())

    def estimate_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the times of the Kaplan-Meier curve's steps, thinned if there are many, and its values."""
        event_times = [intervals.midpoint_time[intervals.event > 0] for intervals in self._follow_up.values()]
        times = np.unique(np.concatenate([[0], *event_times]))
        times = np.r_[times[:: -(-len(times) // _MAX_CURVE_POINT_COUNT)], self.max_duration]
        return times, estimate_event_curves(self._model, self._follow_up, self._initial_state_index, times)[SURVIVAL]

    def count_at_risk(self, times: np.ndarray) -> np.ndarray:
        """Return the number of subjects who have entered by each of `times`, and have not left before it."""
        return np.searchsorted(np.sort(self._start), times, "right") - np.searchsorted(np.sort(self._stop), times)
