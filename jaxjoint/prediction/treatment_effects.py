"""The total effect of a treatment, and its decomposition into natural direct and indirect effects.

Write Q(a, m) for a standardized quantity with the treatment set to `a` in the hazards and to `m` in the markers. For
the reference level 0 and another level 1, the total effect contrasts Q(1, 1) with Q(0, 0), the direct effect Q(1, 0)
with Q(0, 0), and the indirect effect Q(1, 1) with Q(1, 0). This is the mediational g-formula (Pearl 2001).
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from jaxjoint.data.cohort import Cohort, is_first_row
from jaxjoint.data.columns import ColumnValues, normalize_label
from jaxjoint.design.design import Design
from jaxjoint.errors import ModelError, format_count, format_suggestion, require_choice
from jaxjoint.prediction.forecast import EVENT_FREE, SURVIVAL
from jaxjoint.prediction.monte_carlo import summarize_draws
from jaxjoint.prediction.standardization import Setting, Standardizer, list_covariates, list_settings

CONTRASTS = ("difference", "ratio")
_BENEFIT_SIGNS = {"survival": 1, "rmst": 1, "median": 1, "risk": -1, "count": -1}
_MEDIAN_SEARCH_MULTIPLE = 3
"""The search for a median ends at this multiple of the longest follow-up, or at the last requested time if later."""
_MEDIAN_GRID_FRACTIONS = np.geomspace(1e-3, 1, 41)
_MAX_UNREACHED_FRACTION = 0.025


def list_levels(design: Design, cohort: Cohort, covariate: str, *, observed_only: bool = False) -> list[Any]:
    """Return the levels of a factor with its reference first, or else the sorted initial values of `covariate`.

    With `observed_only`, a level is omitted unless it is the initial value of a subject of `cohort`.
    """
    initial_values = pd.Series(read_initial_values(cohort, covariate)).dropna().unique().tolist()
    column_sets = [hazard.columns for hazard in design.hazards.values()]
    column_sets += [
        predictor.trajectory_columns for marker in design.markers.values() for predictor in marker.predictors.values()
    ]
    column_levels = (dict(column.levels).get(covariate) for columns in column_sets for column in columns)
    levels = next(filter(None, column_levels), design.state.categorical_levels.get(covariate)) or sorted(initial_values)
    return [normalize_label(level) for level in levels if not observed_only or level in initial_values]


def read_initial_values(cohort: Cohort, covariate: str) -> ColumnValues:
    """Return each subject's first value of a covariate of a hazard or of a marker. It may be missing for a marker's."""
    if covariate in cohort.histories:
        history = cohort.histories[covariate]
        return history.values[is_first_row(history.subject_index)]
    tables: list[Any] = [cohort.episodes, *cohort.markers.values()]
    table = next((table for table in tables if covariate in table.columns), None)
    if table is None:
        names = [*cohort.histories, *(name for table in tables for name in table.columns)]
        raise ModelError(f"{covariate!r} is not a covariate of the model. {format_suggestion(covariate, names)}")
    first_rows = np.flatnonzero(is_first_row(table.subject_index))
    rows = np.full(len(cohort.ids), -1)
    rows[table.subject_index[first_rows]] = first_rows
    return pd.api.extensions.take(table.columns[covariate], rows, allow_fill=True)


def _find_medians(survival: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Return the time at which each column of `survival`, shaped (`grid`, draw), falls to 0.5, or else infinity.

    log(-log(S)) is interpolated linearly in log(t), which is exact for a Weibull distribution.
    """
    is_below = survival <= 0.5
    upper_index = np.maximum(is_below.argmax(axis=0), 1)
    log_hazards = np.log(-np.log(np.clip(survival, 1e-300, 1 - 1e-16)))
    lower, upper = np.take_along_axis(log_hazards, np.array([upper_index - 1, upper_index]), axis=0)
    fraction = (np.log(np.log(2)) - lower) / np.maximum(upper - lower, 1e-12)
    medians = grid[upper_index - 1] * (grid[upper_index] / grid[upper_index - 1]) ** np.minimum(fraction, 1)
    return np.where(is_below.any(axis=0), medians, np.inf)


@dataclass(frozen=True)
class _Scenario:
    """The quantities under one pair of settings, with one row per quantity and time.

    Attributes:
        draws: the values, shaped (row, draw).
        is_extrapolated: whether each row is beyond the fit's follow-up.
        notes: the note of each row, or "".
    """

    draws: np.ndarray
    is_extrapolated: np.ndarray
    notes: list[str]


def _compute_scenario(
    standardizer: Standardizer, durations: np.ndarray, hazard_setting: Setting, marker_setting: Setting
) -> _Scenario:
    """Compute each of the standardizer's quantities at `durations`, and then median survival if follow-up can end."""
    quantities = standardizer.quantities
    curves, note = standardizer.compute_curves(quantities, durations, hazard_setting, marker_setting)
    draws = np.concatenate(curves)
    is_extrapolated = np.tile(standardizer.is_extrapolated(durations), len(quantities))
    notes = [note] * len(draws)
    if SURVIVAL not in quantities:
        return _Scenario(draws, is_extrapolated, notes)

    grid = _MEDIAN_GRID_FRACTIONS * max(_MEDIAN_SEARCH_MULTIPLE * standardizer.max_duration, durations.max())
    (survival,), note = standardizer.compute_curves([SURVIVAL], grid, hazard_setting, marker_setting)
    medians = _find_medians(survival, grid)
    unreached_fraction = np.isinf(medians).mean()
    medians = np.minimum(medians, grid[-1])
    is_median_extrapolated = standardizer.is_extrapolated(np.quantile(medians, [0.5]))
    if unreached_fraction and not np.isnan(survival).any():
        limit = standardizer.to_times(grid)[-1]
        note = f"in {100 * unreached_fraction:.1f}% of the draws survival exceeds 0.5 until {limit:.3g}"
    if unreached_fraction > _MAX_UNREACHED_FRACTION:
        medians[:] = np.nan
    return _Scenario(np.vstack([draws, medians]), np.r_[is_extrapolated, is_median_extrapolated], [*notes, note])


def _iterate_effects(
    reference: _Scenario, crossed: _Scenario, treated: _Scenario, contrast: str
) -> Iterator[tuple[str, np.ndarray, np.ndarray, list[_Scenario]]]:
    """Yield each effect's name, its draws, its estimates and the scenarios on which it depends.

    A difference is estimated by its mean and a ratio by its geometric mean, so that the estimates decompose as the
    draws do. The proportion mediated has no mean, and is estimated by its median.
    """
    pairs = {"total": [treated, reference], "direct": [crossed, reference], "indirect": [treated, crossed]}
    for effect, (first, second) in pairs.items():
        if contrast == "difference":
            yield effect, first.draws - second.draws, (first.draws - second.draws).mean(axis=1), [first, second]
        else:
            ratios = np.where((first.draws > 0) & (second.draws > 0), first.draws / second.draws, np.nan)
            yield effect, ratios, np.exp(np.log(ratios).mean(axis=1)), [first, second]
    total = treated.draws - reference.draws
    proportions = np.where(total == 0, np.nan, (treated.draws - crossed.draws) / total) + 0.0
    yield "proportion_mediated", proportions, np.median(proportions, axis=1), [treated, crossed, reference]


def _tabulate_effects(
    rows: pd.DataFrame, scenarios: Sequence[_Scenario], contrast: str, comparison: str
) -> Iterator[pd.DataFrame]:
    """Yield a table for each effect. `rows` has the `quantity`, `event` and `time` of the rows of `scenarios`."""
    reference, crossed, treated = scenarios
    _, total_lower, total_upper = summarize_draws(treated.draws - reference.draws, keep_draws=False).T
    for effect, draws, estimate, sources in _iterate_effects(reference, crossed, treated, contrast):
        is_proportion = effect == "proportion_mediated"
        centered_draws = draws - (contrast == "ratio" and not is_proportion)
        benefit_sign = rows["quantity"].map({} if is_proportion else _BENEFIT_SIGNS).to_numpy(float)
        _, lower, upper = summarize_draws(draws, keep_draws=False).T
        statistics = {
            "estimate": estimate,
            "lower": lower,
            "upper": upper,
            "probability_positive": np.mean(centered_draws > 0, axis=1),
            "probability_benefit": np.mean(np.heaviside(centered_draws * benefit_sign[:, None], 0), axis=1),
        }
        is_undefined = np.isnan(draws).any(axis=1)
        notes = np.array([max(notes) for notes in zip(*(source.notes for source in sources), strict=True)], object)
        notes[(notes == "") & is_undefined] = "its denominator is 0"
        is_unstable = is_proportion & (total_lower < 0) & (total_upper > 0)
        notes[(notes == "") & is_unstable] = "the total effect may be 0, so this proportion is unstable"
        table = rows.assign(
            **{name: np.where(is_undefined, np.nan, values) for name, values in statistics.items()},
            comparison=comparison,
            extrapolated=np.any([source.is_extrapolated for source in sources], axis=0),
            note=notes.tolist(),
            draws=list(draws),
        )
        table.insert(0, "effect", effect)
        yield table


def estimate_treatment_effect(
    standardizer: Standardizer,
    treatment: str,
    *,
    times: Any,
    levels: Any,
    contrast: str,
    covariates: Mapping[str, Any],
    keep_draws: bool,
) -> pd.DataFrame:
    """Implement `Fit.estimate_treatment_effect`, which documents the arguments and the result."""
    require_choice("contrast", contrast, CONTRASTS)
    if not isinstance(treatment, str):
        raise ModelError(f"treatment must name a column, not {treatment!r}.")
    design, cohort = standardizer.draws.design, standardizer.cohort
    if levels is None:
        levels = list_levels(design, cohort, treatment)
        is_factor = treatment in design.state.categorical_levels
        if len(levels) > 2 and not is_factor:
            raise ModelError(
                f"{treatment!r} has {format_count(len(levels), 'numeric value')}. "
                f"Give the reference and the values to compare with it, as in levels=[{levels[0]}, {levels[-1]}]."
            )
    settings = list_settings(design, cohort, {treatment: levels})
    if len(settings) < 2:
        raise ModelError(f"levels must hold the reference and at least one other value, not {levels!r}.")
    shared_setting, *other_settings = list_settings(design, cohort, covariates)
    if other_settings or treatment in covariates:
        raise ModelError(f"covariates must give one value to each of some columns other than {treatment!r}.")

    durations = standardizer.parse_durations(times, np.arange(1, 5) / 4)
    labels = [
        (kind, event, time) for kind, event in standardizer.quantities for time in standardizer.to_times(durations)
    ]
    if SURVIVAL in standardizer.quantities:
        labels.append(("median", EVENT_FREE, np.nan))
    rows = pd.DataFrame(labels, columns=["quantity", "event", "time"])
    is_in_hazards, is_in_markers = (treatment in names for names in list_covariates(cohort))

    @cache
    def compute_scenario(hazard_index: int, marker_index: int) -> _Scenario:
        hazard_setting, marker_setting = (shared_setting | settings[index] for index in (hazard_index, marker_index))
        return _compute_scenario(standardizer, durations, hazard_setting, marker_setting)

    tables: list[pd.DataFrame] = []
    for index, setting in enumerate(settings[1:], start=1):
        index_pairs = (0, 0), (index * is_in_hazards, 0), (index * is_in_hazards, index * is_in_markers)
        scenarios = [compute_scenario(*pair) for pair in index_pairs]
        with np.errstate(divide="ignore", invalid="ignore"):
            tables += _tabulate_effects(rows, scenarios, contrast, f"{setting[treatment]} vs {settings[0][treatment]}")
    table = pd.concat(tables, ignore_index=True)
    return table if keep_draws else table.drop(columns="draws")
