"""Regression standardization: curves averaged over the fitted cohort, with covariates set to common values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from jaxjoint.backend.threads import map_in_threads
from jaxjoint.data.cohort import Cohort, FollowUp, is_first_row, select_rows
from jaxjoint.data.cohort_builder import compute_follow_up_bounds
from jaxjoint.data.columns import ColumnValues
from jaxjoint.data.ties import round_times, tie_times
from jaxjoint.design.design import Design
from jaxjoint.design.ranges import check_input_ranges, iter_range_checked_inputs
from jaxjoint.errors import DataError, ModelError, format_suggestion, format_values, require_integer
from jaxjoint.formula.expression import Name
from jaxjoint.formula.functions import list_columns
from jaxjoint.inference.random_effects import ParameterDraws
from jaxjoint.prediction.dynamic import parse_finite_numbers
from jaxjoint.prediction.episodes import get_state_indices
from jaxjoint.prediction.forecast import (
    RMST,
    SURVIVAL,
    Forecast,
    Quantity,
    build_state_graph,
    describe_undefined_fraction,
    list_live_state_indices,
    list_quantities,
)
from jaxjoint.prediction.landmarks import LandmarkData, extend_last_interval
from jaxjoint.prediction.monte_carlo import summarize_draws
from jaxjoint.spec.model import Specification

_SUBSAMPLE_SUBJECT_COUNT = 128
"""The number of subjects from which the variation of the curves with theta is estimated."""
_SUBSAMPLE_DRAW_COUNT = 512
"""The number of values of theta at which those subjects are evaluated."""
_MIN_EFFECT_DRAW_COUNT = 8_192
"""The minimum number of random-effect draws, over all subjects, for the curves at the posterior mean of theta."""
_SUBJECT_DRAWS_PER_BLOCK = 16_384
"""The number of (subject, draw) pairs in a block."""
_MAX_SETTING_COUNT = 100


Setting = Mapping[str, Any]
"""Covariates mapped to the value that every subject is given."""


def list_covariates(cohort: Cohort) -> tuple[list[str], list[str]]:
    """Return the covariates of the hazards, and those of the markers in a hazard."""
    return [name for follow_up in cohort.follow_up.values() for name in follow_up.columns], list(cohort.histories)


def parse_hold_time(model: Specification, cohort: Cohort, hold_markers: bool | float) -> float | None:
    """Return the time after which relative hazards are constant, or None. True is the last measurement in `cohort`."""
    if hold_markers is False:
        return None
    model.require_markers("hold_markers=")
    if hold_markers is True:
        return max(visits.columns[model.time].max(initial=-np.inf) for visits in cohort.markers.values())
    if not (isinstance(hold_markers, Real) and np.isfinite(hold_markers)):
        raise ModelError(f"hold_markers must be True, False or a time, not {hold_markers!r}.")
    return float(hold_markers)


@dataclass(frozen=True)
class Standardizer:
    """Averages a fit's curves over its cohort. `Fit.standardize` documents the attributes that it shares.

    Every subject is evaluated at the posterior mean of theta. A subsample of the subjects, with the same standard
    normal variates z for every draw of theta, gives each draw's deviation from those curves. The cost is therefore
    not proportional to the number of subjects times the number of draws. All settings share those random numbers.
    """

    model: Specification
    cohort: Cohort
    draws: ParameterDraws
    from_time: float | None = None
    hold_markers: bool | float = False
    seed: int = 0
    out_of_range: str = "raise"

    def __post_init__(self) -> None:
        require_integer("seed", self.seed, 0)
        if self.from_time is None:
            return
        if not (isinstance(self.from_time, Real) and np.isfinite(self.from_time)):
            raise ModelError(f"from_time must be a time on the model's scale, not {self.from_time!r}.")
        first_time, last_time = self._initial_time.min(), self.draws.design.state.max_follow_up_time
        if not first_time <= self.from_time < last_time:
            raise ModelError(
                f"from_time={self.from_time:g} is outside the fit's follow-up, {first_time:g} to {last_time:g}."
            )

    @cached_property
    def _follow_up_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return compute_follow_up_bounds(self.cohort.episodes, self.cohort.follow_up, len(self.cohort.ids))

    @property
    def _initial_time(self) -> np.ndarray:
        """The time at which each subject's random effects have their population distribution in the fit."""
        return self.cohort.origin if self.model.truncation == "marginal" else self._follow_up_bounds[0]

    @property
    def _enters_at_from_time(self) -> bool:
        """Whether the subjects are treated as entering at `from_time`, and not as having survived until it."""
        has_common_entry = self.draws.design.state.common_entry_time is not None
        return self.from_time is not None and self.model.truncation == "conditional" and not has_common_entry

    @property
    def max_duration(self) -> float:
        """The longest follow-up of any subject."""
        return float(np.max(self._follow_up_bounds[1] - self._initial_time))

    @cached_property
    def quantities(self) -> list[Quantity]:
        """The default quantities of a prediction, after survival and its restricted mean if follow-up can end."""
        quantities, _ = list_quantities(self.model)
        has_absorbing_event = any(map(self.model.is_absorbing_event, self.model.events.values()))
        return [SURVIVAL, RMST, *quantities] if has_absorbing_event else quantities

    @property
    def time_label(self) -> str:
        """The name of the scale of the reported times, with any unit."""
        if self.from_time is not None:
            return self.model.format_label(Name(self.model.time))
        unit = self.model.get_unit(self.model.time) or self.model.time
        return f"Time since {'the origin' if self.model.truncation == 'marginal' else 'entry'} ({unit})"

    def parse_durations(self, times: Any, default_fractions: np.ndarray) -> np.ndarray:
        """Convert `times` to durations since entry or `from_time`. None gives `default_fractions` of the follow-up."""
        if times is None:
            remaining_time = self.draws.design.state.max_follow_up_time - (self.from_time or 0)
            return default_fractions * (self.max_duration if self.from_time is None else remaining_time)
        durations = parse_finite_numbers("times", times) - (self.from_time or 0)
        if (durations >= 0).all():
            return durations
        if self.from_time is None:
            raise ModelError(f"times count from entry, and cannot be negative as in {times!r}.")
        raise ModelError(
            f"With from_time={self.from_time:g}, times are on the model's scale and cannot precede it: {times!r}."
        )

    def to_times(self, durations: np.ndarray) -> np.ndarray:
        """Invert `parse_durations`."""
        return durations if self.from_time is None else round_times(self.from_time + durations)

    def is_extrapolated(self, durations: np.ndarray) -> np.ndarray:
        """Return whether each of `durations` exceeds all follow-up, or takes a subject past the fit's last time."""
        max_time = self.draws.design.state.max_follow_up_time
        last_start = self._initial_time.max() if self.from_time is None else self.from_time
        exceeds_duration = tie_times(durations, self.max_duration) > self.max_duration
        return exceeds_duration | (tie_times(last_start + durations, max_time) > max_time)

    def compute_curves(
        self, quantities: Sequence[Quantity], durations: np.ndarray, hazard_setting: Setting, marker_setting: Setting
    ) -> tuple[np.ndarray, str]:
        """Average `quantities` over the cohort, with one setting in the hazards' formulas and one in the markers'.

        Returns:
            The curves, shaped (quantity, duration, draw), and a note. They are NaN if a setting is omitted.
        """
        mean_draws, cohort_z, subsample_draws, subsample_z, subsample_indices = self._effect_draws
        entry_data = self.build_entry_data(hazard_setting, marker_setting)
        reason = self._check_setting_ranges(entry_data.cohort, {**hazard_setting, **marker_setting})
        if reason:
            return np.full((len(quantities), len(durations), len(subsample_draws.values) - 1), np.nan), reason

        times = entry_data.landmark[:, None] + durations
        if self.from_time is not None:
            times = np.tile(self.from_time + np.r_[0, durations], (len(times), 1))
        cohort_curves, undefined_fraction = self._average_curves(mean_draws, entry_data, times, quantities, cohort_z)
        subsample = entry_data.select_subjects(subsample_indices)
        deviations, _ = self._average_curves(
            subsample_draws, subsample, times[subsample_indices], quantities, subsample_z
        )
        curves = cohort_curves.mean(axis=-1, keepdims=True) + deviations[..., 1:] - deviations[..., :1]
        if self.from_time is not None:
            curves = self._condition_on_survival(curves, quantities)
        upper_bounds = np.array([_compute_upper_bound(kind, durations) for kind, _ in quantities])
        return np.clip(curves, 0, upper_bounds[..., None]), describe_undefined_fraction(undefined_fraction)

    @cached_property
    def _effect_draws(self) -> tuple[ParameterDraws, np.ndarray, ParameterDraws, np.ndarray, np.ndarray]:
        """The parameter draws and z of the cohort; then those of the subsample, and its subject indices."""
        from scipy.stats import qmc

        draws = self.draws
        subject_count = len(self.cohort.ids)
        # The number of random-effect draws per subject is a power of 2, and at least 2.
        min_replicate_count = -(-_MIN_EFFECT_DRAW_COUNT // subject_count)
        replicate_count = 1 << max(min_replicate_count - 1, 1).bit_length()
        mean_draws = replace(draws, values=np.tile(draws.posterior_mean, (replicate_count, 1)))
        # The posterior mean replaces the first thinned draw, as the reference for the deviations.
        thinned_values = draws.values[:: len(draws.values) // _SUBSAMPLE_DRAW_COUNT]
        subsample_draws = replace(draws, values=np.vstack([draws.posterior_mean, thinned_values[1:]]))

        sobol = qmc.Sobol(draws.design.layout.effect_count, rng=np.random.default_rng(self.seed))
        log2_point_count = max(subject_count * replicate_count - 1, _SUBSAMPLE_SUBJECT_COUNT).bit_length()
        z = special.ndtri(sobol.random_base2(log2_point_count) + 2.0**-31)
        cohort_z = z[: subject_count * replicate_count].reshape(subject_count, replicate_count, -1).transpose(1, 2, 0)
        permutation = np.random.default_rng(self.seed).permutation(max(subject_count, _SUBSAMPLE_SUBJECT_COUNT))
        subsample_indices = np.sort(permutation[:_SUBSAMPLE_SUBJECT_COUNT] % subject_count)
        return mean_draws, cohort_z, subsample_draws, z[:_SUBSAMPLE_SUBJECT_COUNT].T[None], subsample_indices

    def build_entry_data(self, hazard_setting: Setting, marker_setting: Setting) -> LandmarkData:
        """Return every subject at its initial time, with its covariates fixed at their values then or as set."""
        model, cohort, design = self.model, self.cohort, self.draws.design
        first_episodes = select_rows(cohort.episodes, is_first_row(cohort.episodes.subject_index))
        subject_count = len(cohort.ids)
        start_time = self._initial_time if self.from_time is None else np.minimum(self._initial_time, self.from_time)
        entry_setting = {}
        if self._enters_at_from_time:
            start_time = np.full(subject_count, self.from_time, float)
            entry_expr = model.episode_outcome and model.episode_outcome.start
            if isinstance(entry_expr, Name):
                entry_setting[entry_expr.id] = self.from_time
        origin = cohort.origin + (start_time - self._initial_time) * isinstance(model.origin, str)

        def apply_setting(setting: Setting, name: str, values: ColumnValues) -> ColumnValues:
            setting = {**entry_setting, **setting}
            if name not in setting:
                return values
            if name in design.state.categorical_levels:
                return pd.Categorical([setting[name]] * subject_count)
            return np.full(subject_count, float(setting[name]))

        histories = {}
        for name, history in cohort.histories.items():
            steps = select_rows(history, history.find_step_indices(np.arange(subject_count), self._initial_time))
            values = apply_setting(marker_setting, name, steps.values)
            histories[name] = replace(steps, time=np.full(subject_count, -np.inf), values=values)
        future_follow_up = {}
        for name, event in model.events.items():
            columns = {
                column: apply_setting(hazard_setting, column, first_episodes.columns[column])
                for column in cohort.follow_up[name].columns
            }
            follow_up = FollowUp(
                subject_index=np.arange(subject_count),
                start=start_time,
                stop=start_time,
                right_bound=start_time,
                event=0 * start_time,
                clock_origin=start_time * (1 if event.clock == "reset" else 0),
                columns=columns,
            )
            future_follow_up[name] = extend_last_interval(follow_up, start_time)
        entry_cohort = replace(cohort, origin=origin, histories=histories, follow_up=future_follow_up)
        design.check_covariates(entry_cohort)
        return LandmarkData(
            cohort=entry_cohort,
            landmark=start_time,
            state_index=get_state_indices(model, first_episodes),
            future_follow_up=future_follow_up,
        )

    def _check_setting_ranges(self, entry_cohort: Cohort, setting: Setting) -> str:
        """Apply `out_of_range` to the inputs that depend on `setting`, and return why it is omitted, or ""."""
        cohort_without_visits = replace(entry_cohort, markers=entry_cohort.select_subjects(np.arange(0)).markers)
        inputs = (
            numeric_input
            for numeric_input in iter_range_checked_inputs(self.model, cohort_without_visits)
            if set(list_columns(numeric_input.expr)) & set(setting)
        )
        ranges = self.draws.design.state.input_ranges
        return max(check_input_ranges(self.model, ranges, inputs, entry_cohort.ids, self.out_of_range))

    def _average_curves(
        self,
        draws: ParameterDraws,
        landmark_data: LandmarkData,
        times: np.ndarray,
        quantities: Sequence[Quantity],
        z: np.ndarray,
    ) -> tuple[np.ndarray, float]:
        """Average `quantities` over the subjects, at `times` shaped (subject, time).

        `z` holds the standard normal variates that generate the random effects, shaped (draw or 1, effect, subject).

        Returns:
            The mean curves, shaped (quantity, time, draw), and the mean of `ForecastBlock.undefined_fraction`.
        """
        subject_count = len(landmark_data.landmark)
        block_size = _SUBJECT_DRAWS_PER_BLOCK // len(draws.values)
        hold_time = parse_hold_time(self.model, self.cohort, self.hold_markers)

        def sum_block(first_index: int) -> tuple[np.ndarray, float]:
            subject_indices = np.arange(first_index, min(first_index + block_size, subject_count))
            block_data = landmark_data.select_subjects(subject_indices)
            b = draws.compute_prior_effects(z[..., subject_indices], block_data.cohort)
            forecast = Forecast(self.model, draws, block_data, times[subject_indices], quantities, hold_time)
            block = forecast.build_block(np.arange(len(subject_indices)), block_size)
            padded_b = np.pad(b, [(0, 0), (0, 0), (0, block_size - len(subject_indices))])
            return block.compute_quantities(draws, padded_b).sum(axis=2), block.undefined_fraction.sum()

        block_sums = [sum_block(0), *map_in_threads(sum_block, range(block_size, subject_count, block_size))]
        curve_sums, undefined_sums = zip(*block_sums, strict=True)
        return np.sum(curve_sums, axis=0) / subject_count, float(np.sum(undefined_sums) / subject_count)

    def _condition_on_survival(self, curves: np.ndarray, quantities: Sequence[Quantity]) -> np.ndarray:
        """Condition `curves`, shaped (quantity, time, draw), on survival to their first time, which is then dropped."""
        states, _ = build_state_graph(self.model)
        live_occupancies = [("occupancy", states[index]) for index in list_live_state_indices(self.model)]
        is_cumulative = np.array([quantity not in (SURVIVAL, *live_occupancies) for quantity in quantities])
        survival = curves[quantities.index(SURVIVAL), 0] if SURVIVAL in quantities else 1
        return (curves[:, 1:] - is_cumulative[:, None, None] * curves[:, :1]) / np.maximum(survival, 1e-300)


def list_settings(design: Design, cohort: Cohort, covariate_values: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Validate `covariate_values`, and return every *setting*: a combination of one value for each covariate."""
    hazard_covariates, marker_covariates = list_covariates(cohort)
    covariates = [*marker_covariates, *hazard_covariates]
    choices = {}
    for name, values in covariate_values.items():
        if name not in covariates:
            raise ModelError(
                f"{name!r} is not a covariate of a hazard, or of a marker in one. {format_suggestion(name, covariates)}"
            )
        choices[name] = np.array(values, object).ravel().tolist()
        if name not in design.state.categorical_levels:
            parse_finite_numbers(name, values)
            continue
        levels = design.state.categorical_levels[name]
        unknown_levels = [value for value in choices[name] if value not in levels]
        if unknown_levels:
            raise DataError(
                f"No subject has {name} = {format_values(unknown_levels)}; its values are {format_values(levels)}."
            )
    setting_count = np.prod([len(values) for values in choices.values()])
    if not 0 < setting_count <= _MAX_SETTING_COUNT:
        raise ModelError(f"Give from 1 to {_MAX_SETTING_COUNT} combinations of the covariates' values.")
    return [dict(zip(choices, combination, strict=True)) for combination in product(*choices.values())]


def _compute_upper_bound(kind: str, horizons: np.ndarray) -> np.ndarray:
    """Return the largest possible value of a quantity of that `kind` at each of `horizons`."""
    if kind == "rmst":
        return horizons
    return np.full_like(horizons, np.inf if kind == "count" else 1)


def _tabulate_curves(
    curves: Mapping[str, np.ndarray], notes: Mapping[str, str], quantities: Sequence[Quantity], horizons: np.ndarray
) -> tuple[pd.DataFrame, dict[str, str]]:
    """Summarize each setting's `curves`, shaped (quantity, time, draw), and their contrasts with the first setting.

    Returns:
        A table with a row for each setting or contrast, quantity and time, and the note for each setting or contrast.
    """
    reference, *other_labels = curves
    all_curves = {**curves, **{f"{label} - {reference}": curves[label] - curves[reference] for label in other_labels}}
    all_notes = {**notes, **{f"{label} - {reference}": notes[label] or notes[reference] for label in other_labels}}
    rows = [
        (label, label not in curves, kind, event, time)
        for label in all_curves
        for kind, event in quantities
        for time in horizons
    ]
    table = pd.DataFrame(rows, columns=["setting", "contrast", "quantity", "event", "time"])
    estimate, lower, upper = summarize_draws(np.array(list(all_curves.values())), keep_draws=False).reshape(-1, 3).T
    return table.assign(estimate=estimate, lower=lower, upper=upper), all_notes


def compute_standardized_curves(
    standardizer: Standardizer, covariate_values: Mapping[str, Any], times: Any
) -> pd.DataFrame:
    """Implement `Fit.standardize`, which documents the arguments and the result."""
    settings = list_settings(standardizer.draws.design, standardizer.cohort, covariate_values)
    durations = standardizer.parse_durations(times, np.linspace(0, 1, 21))
    curves, notes = {}, {}
    for setting in settings:
        label = ", ".join(f"{name}={value}" for name, value in setting.items()) or "as observed"
        curves[label], notes[label] = standardizer.compute_curves(standardizer.quantities, durations, setting, setting)
    table, all_notes = _tabulate_curves(curves, notes, standardizer.quantities, durations)
    table["extrapolated"] = standardizer.is_extrapolated(table["time"].to_numpy())
    table["time"] = standardizer.to_times(table["time"].to_numpy())
    table["note"] = table["setting"].map(all_notes)
    table.attrs["time_label"] = standardizer.time_label
    return table
