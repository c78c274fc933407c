"""Tables of hazard ratios, baseline hazards and time-varying effects."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import astuple
from numbers import Real
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxjoint.data.columns import evaluate_numeric
from jaxjoint.data.ties import round_times, tie_times
from jaxjoint.design.design import Design
from jaxjoint.design.terms.columns import Column
from jaxjoint.errors import DataError, ModelError, format_suggestion
from jaxjoint.formula.associations import ASSOCIATION_SPECS
from jaxjoint.formula.expression import Call, Const, Expr, Name, find_calls
from jaxjoint.formula.functions import list_columns, multiply_exprs
from jaxjoint.inference.result import InferenceResult
from jaxjoint.spec.model import ParameterLabel, Specification

_LINK_SCALE_PREFIXES = {
    "identity": "",
    "log": "the log of ",
    "logit": "the log odds of ",
    "probit": "the probit of ",
    "cloglog": "the complementary log-log of ",
}
_INSTANTANEOUS_ASSOCIATIONS = ["value", *(name for name, spec in ASSOCIATION_SPECS.items() if spec.derivative_order)]


def _is_binary(design: Design, name: str) -> bool:
    """Return whether the column `name` was always 0 or 1, or always 1 or 2, in the fit."""
    input_range = design.state.input_ranges.get(name)
    return input_range is not None and astuple(input_range) in ((0, 1, 0, 1), (1, 2, 1, 2))


def _describe_change(column: Column, change: float, model: Specification, design: Design) -> str:
    """Describe the `change` in `column` that a hazard ratio refers to.

    The direction is given as a word, because a spreadsheet would interpret a leading sign as a formula.
    """
    prefix = f"a {'rise' if change > 0 else 'fall'} of {abs(change):.4g} in"
    match column.factors:
        case (Call("==", (Name(name), Const(level))),) if change == 1 and column.levels:
            reference_level = column.levels[0][1][0]
            return f"{name}: {level} vs {reference_level}"
        case (Name(name),) if change == 1 and _is_binary(design, name):
            input_range = design.state.input_ranges[name]
            return f"{name}: yes vs no" if input_range.low == 0 else f"{name}: 2 vs 1"
        case (Call(function, (Name(name),), ()),) if name in model.markers and function in _INSTANTANEOUS_ASSOCIATIONS:
            marker = model.markers[name]
            scale = f"{_LINK_SCALE_PREFIXES[marker.link_name]}{model.format_label(marker.parsed_formula.lhs)}"
            rate_unit = f" per unit of {model.format_label(Name(model.time))}"
            return f"{prefix} {scale}{rate_unit * ASSOCIATION_SPECS[function].derivative_order}"
    units = "" if column.levels else model.format_units(column.expr)
    units_suffix = f" ({units})" if units else ""
    return f"{prefix} {column.label}{units_suffix}"


def _validate_changes(per: Mapping[ParameterLabel | str, float], labels: list[ParameterLabel]) -> None:
    """Raise `ModelError` unless `per` maps members of `labels`, or their terms, to finite non-zero numbers."""
    if not isinstance(per, Mapping):
        raise ModelError(f"per must map terms to changes, as in {{'age': 10}}, not {per!r}.")
    terms = [term for _, term in labels]
    for key, change in per.items():
        if key not in labels and key not in terms:
            hint = format_suggestion(key, terms if isinstance(key, str) else labels)
            raise ModelError(f"No hazard has the term {key!r}. {hint}")
        if not isinstance(change, Real) or not math.isfinite(change) or change == 0:
            raise ModelError(f"The change for {key!r} must be a number other than 0, not {change!r}.")


def tabulate_hazard_ratios(
    model: Specification, design: Design, summary: pd.DataFrame, per: Mapping[ParameterLabel | str, float]
) -> pd.DataFrame:
    """Convert each hazard coefficient's estimate and interval to a hazard ratio, exp(coefficient * change).

    Args:
        model: the fitted model.
        design: the design of the fit.
        summary: the result of `Fit.summary`.
        per: terms or (event, term) labels mapped to changes. A label takes precedence, and the default change is 1.

    Returns:
        A table indexed by (event, term), with the columns `estimate`, `lower`, `upper`, `per` and `unit`.
    """
    columns = {(name, column.label): column for name, hazard in design.hazards.items() for column in hazard.columns}
    labels = list(columns)
    _validate_changes(per, labels)
    changes = np.array([per.get((event, term), per.get(term, 1.0)) for event, term in labels], float)
    coefficients = summary[summary.index.isin(labels)].rename_axis(["event", "term"])
    with np.errstate(over="ignore"):
        estimate, *bounds = np.exp(coefficients[["estimate", "lower", "upper"]].to_numpy().T * changes)
    units = [
        _describe_change(column, change, model, design)
        for column, change in zip(columns.values(), changes, strict=True)
    ]
    table = {
        "estimate": estimate,
        "lower": np.minimum(*bounds),  # A negative change swaps the bounds.
        "upper": np.maximum(*bounds),
        "per": changes,
        "unit": units,
    }
    return pd.DataFrame(table, index=coefficients.index)


def _parse_nonnegative_times(times: Any) -> np.ndarray:
    """Return `times` as a rounded vector. Raise `DataError` unless it is non-empty, finite and non-negative."""
    try:
        parsed_times = round_times(np.asarray(times, float).ravel())
    except TypeError, ValueError:
        parsed_times = np.zeros(0)
    if not len(parsed_times) or not np.all(np.isfinite(parsed_times) & (parsed_times >= 0)):
        raise DataError(f"times must be one or more finite numbers, none negative; not {times!r}.")
    return parsed_times


def _summarize_baseline(coefficients: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Summarise a baseline hazard at each time.

    Args:
        coefficients: the basis coefficients at the point estimate and then at each draw, shaped (1 + draw, function).
        basis: the basis of the log hazard, shaped (function, time).

    Returns:
        The hazard at the point estimate and its 50%, 2.5% and 97.5% quantiles, shaped (4, time).
    """
    log_summaries = []
    for basis_values in basis.T:
        log_hazards = np.clip(np.sum(coefficients * basis_values, axis=1), -1e4, 1e4)
        log_summaries.append([log_hazards[0], *np.quantile(log_hazards[1:], [0.5, 0.025, 0.975])])
    return np.exp(log_summaries).T


def tabulate_baseline_hazard(design: Design, result: InferenceResult, times: Any) -> pd.DataFrame:
    """Tabulate the baseline hazard h0(t) and its 95% interval, with one row per event, stratum and time.

    The estimate is the value at the mode after optimization, and otherwise the median of the draws, because far from
    the data a few draws would dominate the mean. The column `extrapolated` marks `times` outside the baseline's edges.
    """
    times = _parse_nonnegative_times(times)
    estimate_and_draws = np.vstack([result.summary_columns["estimate"], *result.draws])
    is_stratified = any(hazard.strata for hazard in design.hazards.values())
    tables = []
    for hazard in design.hazards.values():
        baseline = hazard.baseline
        for stratum, parameter_indices in hazard.baseline_indices_by_stratum.items():
            coefficients = np.asarray(jax.vmap(baseline.compute_coefficients)(estimate_and_draws[:, parameter_indices]))
            with np.errstate(over="ignore", invalid="ignore"):
                mode, median, lower, upper = _summarize_baseline(coefficients, baseline.evaluate_basis(times))
            estimate = mode if result.method == "optimize" else median
            columns: dict[str, Any] = {"event": hazard.name}
            if is_stratified:
                columns["stratum"] = stratum
            columns |= {"time": times, "estimate": estimate, "lower": lower, "upper": upper}
            first_edge, last_edge = baseline.edges[0], baseline.edges[-1]
            is_extrapolated = (tie_times(times, first_edge) < first_edge) | (tie_times(times, last_edge) > last_edge)
            tables.append(pd.DataFrame({**columns, "extrapolated": is_extrapolated}))
    return pd.concat(tables, ignore_index=True)


def _group_by_base_term(
    columns: Iterable[Column], coefficient_indices: Iterable[int], time_column: str
) -> dict[tuple[Expr, ...], list[tuple[Column, int]]]:
    """Group (column, coefficient index) pairs by the factors that remain after dropping functions of time alone."""
    groups: dict[tuple[Expr, ...], list[tuple[Column, int]]] = {}
    for column, coefficient_index in zip(columns, coefficient_indices, strict=True):
        base_factors = tuple(
            factor
            for factor in column.factors
            if list_columns(factor) != [time_column] or find_calls(factor, *ASSOCIATION_SPECS)
        )
        groups.setdefault(base_factors, []).append((column, coefficient_index))
    return groups


def tabulate_time_varying_effects(design: Design, result: InferenceResult, times: np.ndarray) -> pd.DataFrame:
    """Tabulate the hazard ratio and its 95% interval at `times` for each term that multiplies a function of time.

    The estimate is the exponential of the mean log hazard ratio. If there is no such term, raise `ModelError`.
    """
    draws = result.draws.reshape(-1, result.draws.shape[-1])
    tables = []
    for event_name, hazard in design.hazards.items():
        groups = _group_by_base_term(hazard.columns, hazard.coefficient_indices, hazard.time_column)
        for base_factors, group in groups.items():
            columns = [column for column, _ in group]
            if not base_factors or all(column.factors == base_factors for column in columns):
                continue
            time_functions = [
                multiply_exprs(*(factor for factor in column.factors if factor not in base_factors))
                for column in columns
            ]
            time_basis = [evaluate_numeric(expr, {hazard.time_column: times}, len(times)) for expr in time_functions]
            log_ratios = draws[:, [index for _, index in group]] @ time_basis
            main_effect_labels = (column.label for column in columns if column.factors == base_factors)
            term = next(main_effect_labels, ":".join(map(str, base_factors)))
            with np.errstate(over="ignore"):
                log_bounds = np.quantile(log_ratios, [0.025, 0.975], axis=0)
                estimate, lower, upper = np.exp([log_ratios.mean(axis=0), *log_bounds])
            table = {
                "event": event_name,
                "term": term,
                "time": times,
                "estimate": estimate,
                "lower": lower,
                "upper": upper,
            }
            tables.append(pd.DataFrame(table))
    if not tables:
        raise ModelError("No hazard has a term that changes with time, such as value(k) + value(k):ns(time, 3).")
    return pd.concat(tables, ignore_index=True)
