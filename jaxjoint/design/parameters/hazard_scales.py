"""The statistics of a hazard's columns at sampled follow-up times, which centre and scale its default priors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxjoint.data.cohort import Cohort, FollowUp
from jaxjoint.data.columns import ColumnValues, evaluate_numeric, simplify_index, take_rows
from jaxjoint.data.validation import checks
from jaxjoint.data.validation.numeric_inputs import evaluate_numeric_inputs, find_inlier_rows
from jaxjoint.design.associations.expansion import ORIGIN_COLUMN, AssociationExpander, rewrite_nonlinear_associations
from jaxjoint.design.associations.integrals import evaluate_with_integrals
from jaxjoint.design.parameters.preliminary import MIN_SAMPLE_ROW_COUNT, PreliminaryFit
from jaxjoint.design.parameters.trends import TrendSample, subsample_rows
from jaxjoint.design.terms.columns import Column, ColumnStatistics, compute_column_statistics
from jaxjoint.errors import DataError
from jaxjoint.formula.associations import ASSOCIATION_SPECS
from jaxjoint.formula.expression import Call, Expr, find_calls
from jaxjoint.formula.functions import list_columns, multiply_exprs
from jaxjoint.kernel.baselines import Baseline, PSpline
from jaxjoint.numerics import collectives

_JITTER_FRACTION = 0.1
"""Noise of this fraction of an association's SD keeps the prior scales of nearly collinear associations bounded."""
_MIN_DEFINED_FRACTION = 0.75
"""A column that contains an association must be finite in at least this fraction of the sample."""
_MIN_RESIDUAL_FRACTION = 0.03
"""A covariate counts as a function of time alone if detrending leaves less than this fraction of its SD."""


@dataclass(frozen=True)
class HazardSample:
    """A sample of follow-up times, with the covariates and associations at each time."""

    row_indices: np.ndarray  # The follow-up interval of each time. Every interval has at least one time.
    variables: Mapping[Any, ColumnValues]  # The time, the covariates and the associations.
    population_associations: Mapping[Expr, np.ndarray]  # The associations with the random effects set to 0.

    @classmethod
    def from_follow_up(
        cls,
        cohort: Cohort,
        follow_up: FollowUp,
        expander: AssociationExpander,
        preliminary_fit: PreliminaryFit,
        associations: Sequence[Call],
    ) -> HazardSample:
        """Sample times in the intervals of `follow_up`, and evaluate `associations` with `preliminary_fit`.

        A quarter of the times are at the end of their interval, and the others are uniform within it. Intervals are
        repeated to give at least `MIN_SAMPLE_ROW_COUNT` times. Each association must be linear in a trajectory.
        """
        rng = np.random.default_rng(0)
        interval_count = len(follow_up.subject_index)
        replicate_count = -(-MIN_SAMPLE_ROW_COUNT // collectives.all_reduce_sum(interval_count))
        replicate_index, rows = np.divmod(np.arange(interval_count * replicate_count), max(interval_count, 1))
        fraction = np.where((replicate_index + rows) % 4 == 3, 1, rng.random(len(rows)))
        duration = follow_up.right_bound - follow_up.start
        duration = np.where(duration > 0, duration, collectives.all_reduce_mean(duration))
        time = follow_up.start[rows] + duration[rows] * fraction

        subject_index = follow_up.subject_index[rows]
        expansions = {association: expander.expand_association(association) for association in associations}
        variables: dict[Any, ColumnValues] = take_rows(follow_up.columns, rows) | {expander.model.time: time}
        variables[ORIGIN_COLUMN] = cohort.origin[subject_index]
        variables |= cohort.get_locf_covariates(expander.lagged_covariates, subject_index, time)
        distinct_factors = dict.fromkeys(term.factors for terms in expansions.values() for term in terms)
        products = {
            factors: evaluate_with_integrals(multiply_exprs(*factors), variables, {}, subject_index)
            for factors in distinct_factors
        }

        effect_draws = preliminary_fit.effect_draws
        population_associations: dict[Expr, np.ndarray] = {}
        for association, terms in expansions.items():
            fixed_part, random_part = np.zeros((2, len(rows)))
            for term in terms:
                if term.effect_index is None:
                    fixed_part += preliminary_fit.coefficients[term.parameter_index] * products[term.factors]
                else:
                    random_part += (
                        effect_draws[term.effect_index, replicate_index % effect_draws.shape[1], subject_index]
                        * products[term.factors]
                    )
            sd = _compute_sd(random_part) or _compute_sd(fixed_part)
            variables[association] = fixed_part + random_part + _JITTER_FRACTION * sd * rng.standard_normal(len(rows))
            population_associations[association] = fixed_part
        return cls(row_indices=rows, variables=variables, population_associations=population_associations)

    def evaluate_columns(self, exprs: Sequence[Expr], *, zero_effects: bool = False) -> np.ndarray:
        """Return the values of `exprs`, shaped (column, time). `zero_effects` sets the random effects to 0."""
        variables = {**self.variables, **self.population_associations} if zero_effects else self.variables
        row_count = len(self.row_indices)
        values = [evaluate_numeric(expr, variables, row_count) for expr in exprs]
        return np.array(values).reshape(len(exprs), row_count)


def _compute_sd(values: np.ndarray) -> float:
    """Return the SD of `values` over all processes, treating non-finite values as 0."""
    return collectives.all_reduce_sd(np.nan_to_num(values, posinf=0, neginf=0))


@dataclass(frozen=True)
class HazardScales:
    """The statistics of a hazard's columns that its default priors depend on."""

    column_statistics: ColumnStatistics  # `coefficient_scale` and `sd` are between subjects at a given time.
    mean_offset: float
    fill_values: Mapping[str, float]
    trend_samples: Sequence[TrendSample]  # For each stratum, the columns with the random effects set to 0.
    # For each stratum, the contribution of the random effects, whose mean changes as subjects leave the risk set.
    selection_samples: Sequence[TrendSample]
    reference_spline: PSpline

    def compute_centering(self, baseline: Baseline, reference_time: float) -> np.ndarray:
        """Express each column's mean over the risk set, as a function of time, in the parameters of `baseline`.

        The contribution of the random effects is fitted separately, so that its noise does not shrink the population
        trend. It is fitted as a smooth curve, so that its noise does not roughen the baseline.

        Args:
            baseline: the baseline hazard of each stratum.
            reference_time: the time at which a baseline that cannot represent a trend matches its value.

        Returns:
            An array shaped (stratum * baseline parameter, column).
        """
        trends = [
            population.fit_trend(baseline, reference_time)
            + selection.fit_trend(baseline, reference_time, is_smooth=True)
            for population, selection in zip(self.trend_samples, self.selection_samples, strict=True)
        ]
        return np.vstack(trends)

    def compute_trend_ratios(self, baseline: Baseline) -> np.ndarray:
        """Return, for each column, the variance of the trend that `baseline` misses, over the between-subject one."""
        row_counts = [collectives.all_reduce_sum(len(sample.time)) for sample in self.trend_samples]
        reference_size = len(self.reference_spline.parameter_labels)
        excess_variances = []
        for sample, row_count in zip(self.trend_samples, row_counts, strict=True):
            noise_factor = 1 + 3 * np.sqrt(2 * reference_size) / max(row_count, 1)
            noise_variance = noise_factor * sample.estimate_residual_variance(self.reference_spline)
            is_estimable = row_count > 4 * reference_size
            excess_variances.append((sample.estimate_residual_variance(baseline) - noise_variance) * is_estimable)
        mean_excess_variance = np.average(excess_variances, axis=0, weights=row_counts)
        return np.maximum(mean_excess_variance, 0) / self.column_statistics.sd**2


def compute_hazard_scales(
    name: str,
    cohort: Cohort,
    expander: AssociationExpander,
    preliminary_fit: PreliminaryFit,
    *,
    columns: Sequence[Column],
    offsets: Sequence[Column],
    strata: Sequence[Column],
    transformation_inputs: Sequence[Expr],
    reference_spline: PSpline,
) -> HazardScales:
    """Compute the statistics and time trends of a hazard's columns on a sample of follow-up times.

    Args:
        name: the name of the event.
        cohort: the data to sample from.
        expander: the expander of the model's associations.
        preliminary_fit: the estimates with which the associations are evaluated.
        columns: the design columns, starting with the intercept, which the result omits.
        offsets: the offset columns.
        strata: the indicator of each stratum.
        transformation_inputs: the expressions inside the hazard's nonlinear transformations.
        reference_spline: a spline with enough knots to represent any trend.

    Raises:
        DataError: if a column is undefined, or if it is redundant and `cohort` requires full rank.
    """
    model = expander.model
    follow_up = cohort.follow_up[name]
    intercept, *columns = columns
    exprs = [rewrite_nonlinear_associations(column.expr, model) for column in (*columns, *offsets)]
    associations = list(dict.fromkeys(call for expr in exprs for call in find_calls(expr, *ASSOCIATION_SPECS)))
    sample = HazardSample.from_follow_up(cohort, follow_up, expander, preliminary_fit, associations)
    values = sample.evaluate_columns(exprs)
    _check_finite_columns(values, (*columns, *offsets), cohort, follow_up)

    defined_rows = simplify_index(np.isfinite(values).all(axis=0))
    inputs = evaluate_numeric_inputs(model.events[name].parsed_formula.factors, follow_up.columns, model.time)
    is_inlier = find_inlier_rows(inputs.values(), len(follow_up.subject_index))[sample.row_indices][defined_rows]
    population_values = sample.evaluate_columns(exprs[: len(columns)], zero_effects=True)[:, defined_rows]
    values, offset_values = np.split(values[:, defined_rows], [len(columns)])
    population_values = np.where(np.isfinite(population_values), population_values, values)

    # The intercept and the treatment-coded strata span the levels of the baselines.
    stratum_columns = [intercept, *(replace(stratum, label=f"the stratum {stratum.label}") for stratum in strata[1:])]
    stratum_count = len(stratum_columns)
    indicators = sample.evaluate_columns([column.expr for column in stratum_columns])[:, defined_rows]

    def compute_statistics(matrix: np.ndarray, *, require_full_rank: bool) -> ColumnStatistics:
        statistics = compute_column_statistics(
            np.vstack([indicators, matrix]),
            (*stratum_columns, *columns),
            f"event {name!r}",
            require_full_rank=require_full_rank,
            is_inlier=is_inlier,
        )
        return ColumnStatistics(
            mean=statistics.mean[stratum_count:],
            coefficient_scale=statistics.coefficient_scale[stratum_count:],
            sd=statistics.sd[stratum_count:],
        )

    overall_statistics = compute_statistics(values, require_full_rank=cohort.requires_full_rank)

    time = (sample.variables[model.time] - follow_up.clock_origin[sample.row_indices])[defined_rows]
    subject_index = follow_up.subject_index[sample.row_indices][defined_rows]
    row_strata = np.arange(stratum_count) @ indicators
    detrended = values.copy()
    trend_samples, selection_samples = [], []
    for stratum_index in range(stratum_count):
        is_member = row_strata == stratum_index
        member_rows = simplify_index(is_member)
        used_rows = simplify_index(is_member & is_inlier)
        subject_count = collectives.all_reduce_sum(np.count_nonzero(np.bincount(subject_index[used_rows])))
        rows = np.arange(len(time))[used_rows][subsample_rows(reference_spline, time[used_rows])]
        trend_sample, selection_sample = (
            TrendSample(time[rows], component, subject_count)
            for component in (population_values[:, rows], values[:, rows] - population_values[:, rows])
        )
        trend = trend_sample.fit_trend(reference_spline, reference_spline.edges[-1])
        detrended[:, member_rows] -= reference_spline.evaluate_splines(trend, time[member_rows])
        trend_samples.append(trend_sample)
        selection_samples.append(selection_sample)

    # A covariate that is a function of time alone has no between-subject variation, so it is not detrended.
    for index, column in enumerate(columns):
        residual_sd = collectives.all_reduce_sd(detrended[index])
        is_explained_by_time = residual_sd < _MIN_RESIDUAL_FRACTION * overall_statistics.sd[index]
        is_covariate = not find_calls(column.expr, *ASSOCIATION_SPECS)
        if is_covariate and (is_explained_by_time or list_columns(column.expr) == [model.time]):
            detrended[index] = values[index]

    median_rank = np.array([collectives.all_reduce_sum(len(time)) // 2])
    input_values = sample.evaluate_columns(transformation_inputs)[:, defined_rows]
    detrended_statistics = compute_statistics(detrended, require_full_rank=False)
    return HazardScales(
        column_statistics=replace(detrended_statistics, mean=overall_statistics.mean),
        mean_offset=float(collectives.all_reduce_mean(offset_values[:, is_inlier].sum(axis=0))),
        fill_values={
            str(expr): collectives.compute_order_statistics(expr_values, median_rank).item()
            for expr, expr_values in zip(transformation_inputs, input_values, strict=True)
        },
        trend_samples=trend_samples,
        selection_samples=selection_samples,
        reference_spline=reference_spline,
    )


def _check_finite_columns(values: np.ndarray, columns: Sequence[Column], cohort: Cohort, follow_up: FollowUp) -> None:
    """Raise `DataError` if a covariate is not finite, or if a column with an association is too often not finite."""
    interval_count = len(follow_up.subject_index)
    for column_values, column in zip(values, columns, strict=True):
        if not find_calls(column.expr, *ASSOCIATION_SPECS):
            checks.require_finite(
                column_values[:interval_count], column.label, cohort.ids, follow_up.subject_index, "subject"
            )
        elif collectives.all_reduce_mean(np.isfinite(column_values)) < _MIN_DEFINED_FRACTION:
            raise DataError(f"{column.label} is infinite or undefined over much of the marker's range.")
