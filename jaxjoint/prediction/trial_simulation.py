"""The simulation of the rest of a trial from an interim cut: events, dropout and further enrolment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxjoint.backend.batching import PredictionLayout
from jaxjoint.data.cohort import Cohort, select_rows
from jaxjoint.data.validation.checks import format_ids
from jaxjoint.errors import DataError
from jaxjoint.inference.random_effects import ParameterDraws, RandomEffectSampler
from jaxjoint.prediction.forecast import ANY_RISK, Forecast
from jaxjoint.prediction.landmarks import LandmarkData, extend_last_interval, join_prediction_tables, read_new_subjects
from jaxjoint.prediction.monte_carlo import map_subject_blocks
from jaxjoint.prediction.standardization import Standardizer
from jaxjoint.spec.model import Specification

_GRID_FRACTIONS = np.linspace(0, 1, 33) ** 2
"""The times, as fractions of the horizon, between which a cumulative incidence is interpolated linearly."""
_POOL_MULTIPLE = 4
_MAX_SURPLUS_POOL_SIZE = 4_000
"""Each replicate selects its planned subjects from a pool, which is `_POOL_MULTIPLE` times larger up to this size."""


class InterimData(NamedTuple):
    """The enrolled subjects at the cut. Calendar times are measured from the cut.

    Attributes:
        ids: the id of each subject.
        entry_time: its entry on the model's time scale.
        entry_date: its entry in calendar time.
        duration: its follow-up so far.
        is_event: whether that ended in a counted event.
        is_ongoing: whether it is still being followed.
        is_dropout: whether it was censored, and is no longer followed.
    """

    ids: pd.Index
    entry_time: np.ndarray
    entry_date: np.ndarray
    duration: np.ndarray
    is_event: np.ndarray
    is_ongoing: np.ndarray
    is_dropout: np.ndarray


class TrialReplicate(NamedTuple):
    """One completed trial. `source_index` is the enrolled subject whose covariates each subject has."""

    source_index: np.ndarray
    entry_date: np.ndarray
    duration: np.ndarray
    is_event: np.ndarray


def _invert_curves(curves: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """Return the fraction of the horizon at which `curves`, shaped (time, ...), reach `uniform`, or else infinity."""
    upper_index = np.clip(np.sum(curves <= uniform, axis=0), 1, len(curves) - 1)
    lower, upper = np.take_along_axis(curves, np.array([upper_index - 1, upper_index]), axis=0)
    weight = np.clip((uniform - lower) / np.maximum(upper - lower, 1e-300), 1e-12, 1)
    fractions = _GRID_FRACTIONS[upper_index - 1] + weight * np.diff(_GRID_FRACTIONS)[upper_index - 1]
    return np.where((uniform >= 0) & (uniform < curves[-1]), fractions, np.inf)


@dataclass(frozen=True, kw_only=True)
class TrialSimulator:
    """A sampler of completed trials. `Fit.forecast_trial` documents the attributes that it shares.

    Replicate r uses one draw of theta for all subjects, and for each a draw of its random effects given its history.
    """

    model: Specification
    draws: ParameterDraws
    tables: tuple[Any, Any]
    cohort: Cohort
    interim: InterimData
    events: Sequence[str]
    horizon: float
    dropout_rate: float | None
    planned_subjects: int
    enrollment_rate: float | None
    hold_time: float | None
    replicate_count: int
    seed: int
    out_of_range: str

    @property
    def pool_size(self) -> int:
        """The number of planned subjects whose events are simulated."""
        return max(self.planned_subjects, min(_POOL_MULTIPLE * self.planned_subjects, _MAX_SURPLUS_POOL_SIZE))

    def _read_ongoing_subjects(self) -> LandmarkData:
        """Return the subjects who are still followed, at their last contacts."""
        design, interim = self.draws.design, self.interim
        ongoing_ids = interim.ids[interim.is_ongoing]
        source = join_prediction_tables(self.model, design, *self.tables)
        source.is_included &= source.ids.isin(ongoing_ids)
        landmark = (interim.entry_time + interim.duration)[interim.ids.get_indexer(source.ids)]
        data = read_new_subjects(source, design, landmark, hold=True, out_of_range=self.out_of_range).landmark_data
        indices = data.cohort.ids.get_indexer(ongoing_ids)
        if indices.min() < 0:
            raise DataError(
                f"A covariate is unknown at the last contact of {format_ids(ongoing_ids[indices < 0], 'subject')}."
            )
        return data.select_subjects(indices)

    def _build_planned_subjects(self, indices: np.ndarray) -> LandmarkData:
        """Return new subjects with the initial covariates, and the measurements at entry, of the enrolled `indices`."""
        entry_time = self.interim.entry_time
        data = Standardizer(self.model, self.cohort, self.draws).build_entry_data({}, {})
        cohort = replace(
            data.cohort,
            markers={
                name: select_rows(visits, visits.columns[self.model.time] <= entry_time[visits.subject_index])
                for name, visits in self.cohort.markers.items()
            },
            follow_up={
                name: replace(intervals, stop=entry_time, right_bound=entry_time)
                for name, intervals in data.future_follow_up.items()
            },
        )
        future_follow_up = {
            name: extend_last_interval(intervals, entry_time) for name, intervals in data.future_follow_up.items()
        }
        pool = LandmarkData(cohort, entry_time, data.state_index, future_follow_up).select_subjects(indices)
        # The ids seed the random effects, so they must be distinct.
        return replace(pool, cohort=replace(pool.cohort, ids=pd.Index([f"planned {k}" for k in range(len(indices))])))

    def _draw_durations(self, landmark_data: LandmarkData, horizons: np.ndarray, stream: int) -> np.ndarray:
        """Draw the time from each landmark to the event that ends follow-up, shaped (subject, replicate).

        The time is negated for an event that is not counted, and is infinite if there is none within `horizons`.
        """
        quantities = [ANY_RISK, *(("risk", name) for name in self.events)]
        times = landmark_data.landmark[:, None] + horizons[:, None] * _GRID_FRACTIONS
        quarters = self.draws.quarters
        round_size = len(quarters[0].values)
        block_size = PredictionLayout.select_block_size(len(times), times.shape[1] * len(quantities) * round_size)

        def draw_block(indices: np.ndarray, forecast: Forecast, sampler: RandomEffectSampler, index: int) -> np.ndarray:
            block = forecast.build_block(sampler.get_subject_indices(index), block_size)
            subject_indices = indices[block.subject_indices]
            rng = np.random.default_rng([self.seed, stream, subject_indices[0]])
            fractions = []
            for round_index in range(-(-self.replicate_count // round_size)):
                quarter = quarters[round_index % len(quarters)]
                any_risk, *risks = block.compute_quantities(
                    quarter, sampler.draw_block_effects(quarter, index, round_index)
                )
                counted_risk = np.sum(risks, axis=0)
                uniform = rng.random(counted_risk.shape[1:])
                counted = _invert_curves(counted_risk, uniform)
                competing = _invert_curves(any_risk - counted_risk, uniform - counted_risk[-1])
                fractions.append(np.where(competing < counted, -competing, counted))
            return (np.hstack(fractions)[:, : self.replicate_count] * horizons[subject_indices, None])[None, None]

        def make_block_fn(indices: np.ndarray, sampler: RandomEffectSampler) -> Callable[[int], np.ndarray]:
            subjects = landmark_data.select_subjects(indices)
            forecast = Forecast(self.model, self.draws, subjects, times[indices], quantities, self.hold_time)
            return partial(draw_block, indices, forecast, sampler)

        return map_subject_blocks(quarters[0], landmark_data.cohort, block_size, self.seed, make_block_fn)[:, 0, 0]

    def build_sampler(self) -> Callable[[int], TrialReplicate]:
        """Simulate the event times, and return a function that completes the replicate with a given index."""
        interim = self.interim
        enrolled_count = len(interim.ids)
        ongoing_indices = np.flatnonzero(interim.is_ongoing)
        ongoing_durations = pool_durations = np.zeros((0, self.replicate_count))
        if len(ongoing_indices):
            ongoing = self._read_ongoing_subjects()
            last_contact = (interim.entry_date + interim.duration)[ongoing_indices]
            ongoing_durations = self._draw_durations(ongoing, self.horizon - last_contact, stream=0)
        pool_indices = np.resize(np.random.default_rng(self.seed).permutation(enrolled_count), self.pool_size)
        if self.pool_size:
            pool = self._build_planned_subjects(pool_indices)
            pool_durations = self._draw_durations(pool, np.full(self.pool_size, self.horizon), stream=1)
        active_indices = np.r_[ongoing_indices, enrolled_count + np.arange(self.planned_subjects)]

        def draw_replicate(index: int) -> TrialReplicate:
            rng = np.random.default_rng([self.seed, 2, index])
            selected = rng.permutation(self.pool_size)[: self.planned_subjects]
            signed_durations = np.r_[ongoing_durations[:, index], pool_durations[selected, index]]
            dropout_rate = self.dropout_rate
            if dropout_rate is None:  # This is the posterior under Jeffreys' prior.
                dropout_rate = rng.gamma(interim.is_dropout.sum() + 0.5) / interim.duration.sum()
            time_to_dropout = rng.standard_exponential(len(active_indices)) / max(dropout_rate, 1e-300)
            entry_gaps = rng.standard_exponential(self.planned_subjects)
            if self.planned_subjects:
                entry_gaps /= self.enrollment_rate or rng.gamma(enrolled_count) / -interim.entry_date.min()

            duration = np.r_[interim.duration, np.zeros(self.planned_subjects)]
            duration[active_indices] += np.minimum(np.abs(signed_durations), time_to_dropout)
            is_event = np.r_[interim.is_event, np.zeros(self.planned_subjects, bool)]
            is_event[active_indices] = (signed_durations > 0) & (signed_durations < time_to_dropout)
            source_index = np.r_[np.arange(enrolled_count), pool_indices[selected]]
            return TrialReplicate(source_index, np.r_[interim.entry_date, np.cumsum(entry_gaps)], duration, is_event)

        return draw_replicate
