"""Forecasts of a trial's event counts, milestone dates and final analysis, from replicates of the rest of the trial."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from jaxjoint.data.calendar import Calendar, read_raw_column
from jaxjoint.data.cohort import Cohort
from jaxjoint.data.cohort_builder import compute_follow_up_bounds, find_absorbed_subjects, read_cohort
from jaxjoint.data.columns import normalize_label
from jaxjoint.data.notes import warn_of_data_loss
from jaxjoint.data.validation.checks import format_ids
from jaxjoint.design.design import Design
from jaxjoint.errors import DataError, ModelError, format_section, format_values, require_choice, require_integer
from jaxjoint.inference.random_effects import ParameterDraws
from jaxjoint.prediction.dynamic import MAX_TIME_COUNT, parse_choices
from jaxjoint.prediction.log_rank import compare_arms
from jaxjoint.prediction.standardization import list_settings, parse_hold_time
from jaxjoint.prediction.treatment_effects import list_levels, read_initial_values
from jaxjoint.prediction.trial_simulation import InterimData, TrialReplicate, TrialSimulator
from jaxjoint.spec.model import DAYS_PER_UNIT, Specification

MAX_SIMULATED_TIME_COUNT = 2**28
"""The limit on simulated subjects times replicates."""
_HORIZON_MULTIPLE = 3
"""The default horizon is this multiple of the longest follow-up at the cut."""
_CUT_TOLERANCE_DAYS = 1.5
"""Follow-up that ends this near the cut ends at it. This allows for durations that count both their end days."""
_FLAG_VALUES = dict.fromkeys(["1", "true", "y", "yes"], True) | dict.fromkeys(["0", "false", "n", "no"], False)


@dataclass(frozen=True, eq=False)
class TrialForecast:
    """The result of `Fit.forecast_trial`. A `date` is a number if the entry dates are.

    Attributes:
        observed_count: the number of events at the cut.
        events: the cumulative number of events by each `date`: its mean, `estimate`, and its interval.
        milestones: the date on which each number of `events` is reached: its median, its interval, and the
            `probability_reached` within the horizon. A date beyond the horizon is missing.
        success: for each final `analysis`, the `probability_log_rank` of a significant test in favour of the first
            arm in `comparison`; any `probability_hazard_ratio` of meeting the threshold; and the median and interval
            of the hazard ratio.
    """

    observed_count: int
    events: pd.DataFrame
    milestones: pd.DataFrame
    success: pd.DataFrame

    def __repr__(self) -> str:
        tables = {"Events by date": self.events, "Milestones": self.milestones, "Final analyses": self.success}
        sections = [f"{self.observed_count:,} events at the cut."]
        for title, table in tables.items():
            text = table.drop(columns="draws", errors="ignore").to_string(index=False, float_format="{:.6g}".format)
            sections += [format_section(title, text.splitlines())] if len(table) else []
        return "\n".join(sections)


@dataclass(frozen=True, kw_only=True)
class TrialRequest:
    """The keyword arguments of `Fit.forecast_trial`."""

    entry: str
    cut: Any
    dates: Any
    target_events: Any
    final_date: Any
    treatment: str | None
    levels: Sequence[Any] | None
    strata: str | None
    alpha: float
    max_hazard_ratio: float | None
    events: Any
    ongoing: bool | str | None
    dropout_rate: float | None
    planned_subjects: int
    enrollment_rate: float | None
    horizon: float | None
    hold_markers: bool | float
    level: float
    replicates: int
    date_format: str | None
    draws: bool
    seed: int
    out_of_range: str

    def __post_init__(self) -> None:
        require_integer("seed", self.seed, 0)
        require_integer("replicates", self.replicates, 100, 2**16)
        require_integer("planned_subjects", self.planned_subjects, 0)
        require_choice("out_of_range", self.out_of_range, ("raise", "allow"))
        for target in self.targets:
            require_integer("target_events", target, 1)
        limits = {"alpha": 0.5, "level": 1} | dict.fromkeys(["max_hazard_ratio", "enrollment_rate", "horizon"], np.inf)
        for name, limit in (limits | {"dropout_rate": np.inf}).items():
            value = getattr(self, name)
            is_absent = (value is None and limit == np.inf) or (name, value) == ("dropout_rate", 0)
            if not (is_absent or (isinstance(value, Real) and 0 < float(value) < limit)):
                raise ModelError(f"{name} must be a number above 0 and below {limit:g}, not {value!r}.")
        if self.enrollment_rate and not self.planned_subjects:
            raise ModelError("enrollment_rate needs planned_subjects, the number of subjects who have yet to enter.")
        if self.treatment is None:
            for name in ("final_date", "levels", "strata", "max_hazard_ratio"):
                if getattr(self, name) is not None:
                    raise ModelError(f"{name} is for a final analysis, which needs treatment=, the column of arms.")
        elif not self.targets and self.final_date is None:
            raise ModelError("treatment is for a final analysis. Give its time as target_events= or final_date=.")

    @property
    def targets(self) -> list[int]:
        """The entries of `target_events`."""
        values = [] if self.target_events is None else np.ravel(np.array(self.target_events, object)).tolist()
        return list(map(normalize_label, values))


def _list_counted_events(model: Specification, events: Any) -> list[str]:
    """Validate `events`, which must end follow-up at known times."""
    absorbing_events = [name for name, event in model.events.items() if model.is_absorbing_event(event)]
    if not absorbing_events:
        raise ModelError("forecast_trial() counts events that end follow-up, and this model has none.")
    if any(event.outcome.right_bound for event in model.events.values()):
        raise ModelError("forecast_trial() needs the dates of events, which an Interval() outcome does not have.")
    if events is None and len(absorbing_events) > 1:
        raise ModelError(f"Give the events to count as events=: one or more of {format_values(absorbing_events, 25)}.")
    return absorbing_events if events is None else parse_choices("event that ends follow-up", events, absorbing_events)


def _find_ongoing(
    model: Specification,
    tables: tuple[Any, Any],
    ids: pd.Index,
    ongoing: Any,
    is_censored: np.ndarray,
    is_at_cut: np.ndarray,
) -> np.ndarray:
    """Return the mask of the censored subjects who are still being followed."""
    if isinstance(ongoing, str):
        values = read_raw_column(model, tables, ongoing, ids, is_required=is_censored)
        flags = values.astype(object).map(lambda value: _FLAG_VALUES.get(str(normalize_label(value)).strip().lower()))
        invalid_values = values[flags.isna() & is_censored]
        if len(invalid_values):
            raise DataError(f"Column {ongoing!r} must be true or false, not {format_values(invalid_values)}.")
        return is_censored & flags.eq(True).to_numpy()
    require_choice("ongoing", ongoing, (None, True, False))
    is_ambiguous = is_censored & ~is_at_cut
    if ongoing is None and is_ambiguous.any():
        raise DataError(
            f"The follow-up of {format_ids(ids[is_ambiguous], 'subject')} is censored before the cut. Pass "
            "ongoing=False if all of them dropped out, ongoing=True if none did, or a column that is true for those "
            "who are still followed."
        )
    return is_censored & (is_at_cut | bool(ongoing))


def _read_interim_data(
    model: Specification, tables: tuple[Any, Any], cohort: Cohort, events: Sequence[str], request: TrialRequest
) -> tuple[InterimData, Calendar, dict[str, np.ndarray]]:
    """Return the subjects at the cut, the calendar, and the times since the cut of any `dates` and `final_date`."""
    ids = cohort.ids
    columns = {"cut": request.cut, "entry": read_raw_column(model, tables, request.entry, ids)}
    columns |= {name: getattr(request, name) for name in ("dates", "final_date") if getattr(request, name) is not None}
    calendar, times = Calendar.parse_columns(model, columns, request.date_format)
    if len(times["cut"]) != 1:
        raise ModelError(f"cut must be one date, not {request.cut!r}.")
    (cut,) = times.pop("cut")
    calendar = Calendar(calendar.origin, calendar.unit, offset=cut)
    times = {name: values - cut for name, values in times.items()}
    entry_date = times.pop("entry")
    if any(len(values) > MAX_TIME_COUNT for values in times.values()):
        raise ModelError(f"A forecast takes at most {MAX_TIME_COUNT:,} dates.")

    entry_time, end_time = compute_follow_up_bounds(cohort.episodes, cohort.follow_up, len(ids))
    duration = end_time - entry_time
    tolerance = _CUT_TOLERANCE_DAYS / DAYS_PER_UNIT[calendar.unit] if calendar.unit else 1e-6 * duration.max()
    is_late = entry_date + duration > tolerance
    if is_late.any():
        raise DataError(
            f"The follow-up of {format_ids(ids[is_late], 'subject')} ends after the cut. Check the cut, the column "
            f"{request.entry!r}, and that it has the unit of the model's times."
        )
    is_censored = ~find_absorbed_subjects(model, cohort.follow_up, len(ids))
    is_ongoing = _find_ongoing(model, tables, ids, request.ongoing, is_censored, entry_date + duration >= -tolerance)
    is_event = find_absorbed_subjects(model, {name: cohort.follow_up[name] for name in events}, len(ids))
    entry_date = np.minimum(entry_date, -duration)  # No follow-up then ends after the cut.
    interim = InterimData(ids, entry_time, entry_date, duration, is_event, is_ongoing, is_censored & ~is_ongoing)
    return interim, calendar, times


def _build_analysis(
    model: Specification, design: Design, tables: tuple[Any, Any], cohort: Cohort, request: TrialRequest
) -> tuple[str, Callable[[TrialReplicate, float], tuple[float, float]]]:
    """Return the label of the two arms, and a function that compares them in a replicate that is censored at a date."""
    treatment = str(request.treatment)
    levels = list_levels(design, cohort, treatment) if request.levels is None else request.levels
    settings = list_settings(design, cohort, {treatment: levels})
    if len(settings) != 2:
        raise ModelError(f"Give the two values of {treatment!r} to compare as levels=[reference, treated].")
    arms = np.asarray(read_initial_values(cohort, treatment), object)
    is_reference, is_treated = (arms == setting[treatment] for setting in settings)
    if not (is_reference.any() and is_treated.any()):
        raise DataError(f"The final analysis needs subjects with each of {treatment} = {format_values(levels)}.")
    strata = np.zeros(len(arms), int)
    if request.strata is not None:
        strata, _ = pd.factorize(read_raw_column(model, tables, request.strata, cohort.ids))

    def analyze_replicate(replicate: TrialReplicate, date: float) -> tuple[float, float]:
        if not np.isfinite(date):
            return np.nan, np.nan
        has_ended = replicate.entry_date + replicate.duration <= date
        time = np.where(has_ended, replicate.duration, date - replicate.entry_date)
        rows = (is_reference | is_treated)[replicate.source_index] & (time > 0)
        source_index = replicate.source_index[rows]
        return compare_arms(
            time[rows], (replicate.is_event & has_ended)[rows], is_treated[source_index], strata[source_index]
        )

    return f"{settings[1][treatment]} vs {settings[0][treatment]}", analyze_replicate


def _compute_quantiles(values: np.ndarray, level: float) -> dict[str, np.ndarray]:
    """Return the median and the central interval of each row of `values`. All are values that occur."""
    quantiles = np.quantile(values, [0.5, (1 - level) / 2, (1 + level) / 2], axis=1, method="inverted_cdf")
    return dict(zip(("estimate", "lower", "upper"), quantiles, strict=True))


def _tabulate_success(labels: Sequence[str], arms: str, comparisons: np.ndarray, request: TrialRequest) -> pd.DataFrame:
    """Summarize `comparisons`, shaped (analysis, z or hazard ratio, replicate). NaN means no analysis, and fails."""
    z, hazard_ratios = comparisons.swapaxes(0, 1)
    columns = {
        "analysis": labels,
        "comparison": arms,
        "probability_log_rank": np.mean(z < special.ndtri(request.alpha), axis=1),
    }
    if request.max_hazard_ratio is not None:
        columns["probability_hazard_ratio"] = np.mean(hazard_ratios <= request.max_hazard_ratio, axis=1)
    columns["probability_reached"] = np.mean(~np.isnan(z), axis=1)
    probabilities = {"hazard_ratio": 0.5, "lower": (1 - request.level) / 2, "upper": (1 + request.level) / 2}
    quantiles = {name: pd.DataFrame(hazard_ratios.T).quantile(value) for name, value in probabilities.items()}
    return pd.DataFrame(columns | quantiles).assign(draws=list(hazard_ratios))


def forecast_trial(
    model: Specification, draws: ParameterDraws, tables: tuple[Any, Any], request: TrialRequest
) -> TrialForecast:
    """Implement `Fit.forecast_trial`, which documents the arguments."""
    events = _list_counted_events(model, request.events)
    cohort = read_cohort(draws.design.with_ordinal_levels(model), *tables)
    warn_of_data_loss(cohort.notes, stacklevel=4)
    interim, calendar, requested_times = _read_interim_data(model, tables, cohort, events, request)
    last_date = max((times.max() for times in requested_times.values()), default=0)
    horizon = request.horizon or max(_HORIZON_MULTIPLE * interim.duration.max(), last_date)
    if last_date > horizon:
        raise ModelError(f"The date {calendar.format_time(last_date)} is more than horizon={horizon:g} after the cut.")
    final_dates = requested_times.get("final_date", np.zeros(0))
    if (final_dates < 0).any():
        raise ModelError(f"final_date={calendar.format_time(final_dates.min())} is before the cut.")
    comparison, analyze_replicate = "", None
    if request.treatment is not None:
        comparison, analyze_replicate = _build_analysis(model, draws.design, tables, cohort, request)
    simulator = TrialSimulator(
        model=model,
        draws=draws,
        tables=tables,
        cohort=cohort,
        interim=interim,
        events=events,
        horizon=horizon,
        dropout_rate=request.dropout_rate,
        planned_subjects=request.planned_subjects,
        enrollment_rate=request.enrollment_rate,
        hold_time=parse_hold_time(model, cohort, request.hold_markers),
        replicate_count=request.replicates,
        seed=request.seed,
        out_of_range=request.out_of_range,
    )
    simulated_count = int(interim.is_ongoing.sum()) + simulator.pool_size
    if simulated_count * request.replicates > MAX_SIMULATED_TIME_COUNT:
        raise ModelError(
            f"{request.replicates:,} replicates of {simulated_count:,} subjects exceed the limit of "
            f"{MAX_SIMULATED_TIME_COUNT:,} event times. Lower replicates=."
        )

    draw_replicate = simulator.build_sampler()
    dates = requested_times.get("dates", np.linspace(0, min(interim.duration.max(), horizon), 13))
    targets = np.array(request.targets, int)
    labels = [f"{target:,} events" for target in targets] + list(map(calendar.format_time, final_dates))
    labels = labels if analyze_replicate else []
    counts = np.zeros((len(dates), request.replicates), int)
    milestones = np.zeros((len(targets), request.replicates))
    comparisons = np.zeros((len(labels), 2, request.replicates))
    for index in range(request.replicates):
        replicate = draw_replicate(index)
        event_dates = np.sort((replicate.entry_date + replicate.duration)[replicate.is_event])
        event_dates = np.r_[event_dates[event_dates <= horizon], np.inf]
        counts[:, index] = np.searchsorted(event_dates, dates + 1e-9 * horizon)
        milestones[:, index] = event_dates[np.minimum(targets, len(event_dates)) - 1]
        if analyze_replicate:
            comparisons[..., index] = [
                analyze_replicate(replicate, date) for date in (*milestones[:, index], *final_dates)
            ]

    count_statistics = _compute_quantiles(counts, request.level) | {"estimate": counts.mean(axis=1)}
    date_statistics = {
        name: calendar.to_dates(times) for name, times in _compute_quantiles(milestones, request.level).items()
    }
    result_tables = [
        pd.DataFrame({"date": calendar.to_dates(dates), **count_statistics, "draws": list(counts)}),
        pd.DataFrame({"events": targets, **date_statistics}).assign(
            probability_reached=np.isfinite(milestones).mean(axis=1), draws=list(calendar.to_dates(milestones))
        ),
        _tabulate_success(labels, comparison, comparisons, request),
    ]
    dropped_columns = [] if request.draws else ["draws"]
    return TrialForecast(int(interim.is_event.sum()), *(table.drop(columns=dropped_columns) for table in result_tables))
