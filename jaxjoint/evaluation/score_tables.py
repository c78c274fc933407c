"""Tables of accuracy metrics, and of ROC, calibration and decision curves, with Bayesian bootstrap intervals."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from jaxjoint.backend.threads import limit_blas_threads
from jaxjoint.errors import DataError
from jaxjoint.evaluation.accuracy import EvaluationWindow
from jaxjoint.evaluation.bootstrap import Statistic, bootstrap_statistics
from jaxjoint.evaluation.calibration import Calibration, CalibrationModel
from jaxjoint.evaluation.censoring import CensoringWeights
from jaxjoint.evaluation.metrics import (
    Concordance,
    NetBenefit,
    SquaredErrors,
    build_grouping_matrix,
    compute_log_losses,
    compute_roc,
)
from jaxjoint.evaluation.risk_sets import BRIER_STEP_COUNT

METRICS = (
    "auc",
    "brier",
    "integrated_brier",
    "calibration_slope",
    "ici",
    "calibration_intercept",
    "observed_expected",
    "log_score",
)
DEFAULT_STRATEGIES = {"treat all": 1.0, "treat none": 0.0}
"""The strategies that need no model, each with the risk that it is equivalent to."""
_HISTOGRAM_BIN_COUNT = 30
_MAX_GROUP_ROW_COUNT = 2**19
"""The limit on the total number of rows of the windows that are scored together."""


def _find_undefined_metrics(risk: np.ndarray) -> dict[str, str]:
    """Map each metric that is undefined for `risk`, shaped (row, time), to the reason."""
    horizon_risk = risk[:, -1]
    if horizon_risk.min() < 0 or horizon_risk.max() > 1:
        return dict.fromkeys(METRICS[1:], "these scores are not probabilities")
    reasons = {}
    if not np.isfinite(risk).all():
        reasons["integrated_brier"] = reasons["log_score"] = "it needs risks at each tenth of the horizon"
    if not horizon_risk.any():
        reasons["observed_expected"] = "every risk is 0"
    if np.ptp(horizon_risk) == 0:
        reasons["calibration_slope"] = "every risk is the same"
    return reasons


class _ModelScorer:
    """The `METRICS` of one model's `risk`, shaped (row, time), in a window that can be scored.

    Attributes:
        estimates: the point estimates, shaped (metric, 1), with NaN where a metric is undefined.
    """

    def __init__(self, window: EvaluationWindow, risk: np.ndarray, weights: CensoringWeights) -> None:
        is_case = window.outcomes.is_case(window.times[-1])
        undefined_metrics = _find_undefined_metrics(risk)
        self._is_undefined = np.array([metric in undefined_metrics for metric in METRICS])
        self._ended_count = window.outcomes.count_ended_rows(window.times[-1])
        horizon_weights = weights.compute_weights(self._ended_count)
        self._concordance = Concordance(is_case, risk[:, -1])
        # Invalid risks are replaced before the arithmetic. The metrics that depend on them are undefined.
        is_valid = np.isfinite(risk) & ("brier" not in undefined_metrics)
        probability = np.where(is_valid, risk, 0.5)
        self._squared_errors = SquaredErrors(window.outcomes, probability, window.times)
        self._log_losses = compute_log_losses(window.outcomes, probability, window.times, weights)
        self._is_case = is_case.astype(float)
        self._horizon_risk = probability[:, -1].copy()
        self._calibration = CalibrationModel(horizon_weights, is_case, self._horizon_risk)
        self.estimates = self._compute_metrics(weights, horizon_weights, self._calibration.estimate)

    def _compute_metrics(
        self, weights: CensoringWeights, horizon_weights: np.ndarray, calibration: Calibration
    ) -> np.ndarray:
        auc = self._concordance.compute_auc(horizon_weights)
        brier_scores = self._squared_errors.compute_brier_scores(weights)
        # This is the trapezoid rule, with a Brier score of 0 at the landmark.
        integrated_brier = (brier_scores[:-1].sum(axis=0) + brier_scores[-1] / 2) / BRIER_STEP_COUNT
        metrics = {
            "auc": auc,
            "brier": brier_scores[-1],
            "integrated_brier": integrated_brier,
            "calibration_slope": calibration.slope,
            "ici": self._calibration.compute_ici(calibration.curve, weights.multiplicity),
            "calibration_intercept": calibration.intercept,
            "observed_expected": self._is_case
            @ horizon_weights
            / np.maximum(self._horizon_risk @ weights.multiplicity, 1e-300),
            "log_score": self._log_losses @ weights.multiplicity / weights.total_multiplicity,
        }
        scores = np.array([metrics[name] for name in METRICS])
        scores[self._is_undefined] = np.nan
        return scores

    def compute_replicates(self, weights: CensoringWeights) -> np.ndarray:
        """Return the metrics for a batch of replicates, shaped (metric, replicate)."""
        horizon_weights = weights.compute_weights(self._ended_count)
        return self._compute_metrics(weights, horizon_weights, self._calibration.fit_replicates(horizon_weights))


def _group_windows(windows: Iterable[EvaluationWindow]) -> Iterator[list[EvaluationWindow]]:
    """Group consecutive windows that have equal outcomes and seeds, and therefore the same bootstrap weights."""
    group: list[EvaluationWindow] = []
    for window in windows:
        is_full = (len(group) + 1) * len(window.outcomes.time) > _MAX_GROUP_ROW_COUNT
        if group and (is_full or (window.outcomes, window.seed) != (group[0].outcomes, group[0].seed)):
            yield group
            group = []
        group.append(window)
    if group:
        yield group


def _compute_point_weights(window: EvaluationWindow) -> CensoringWeights:
    """Return the censoring weights without resampling, as a single replicate."""
    return CensoringWeights(window.outcomes, window.outcomes.fraction[:, None])


def _summarize_scores(scores: np.ndarray) -> dict[str, Any]:
    """Return the point estimate, which is the first column, and the 95% percentile interval of the other columns."""
    lower, upper = np.quantile(scores[:, 1:], [0.025, 0.975], axis=1)
    return {"estimate": scores[:, 0], "lower": lower, "upper": upper}


def _score_windows(group: list[EvaluationWindow]) -> Iterator[list[np.ndarray]]:
    """Yield each window's scores: an array per model, shaped (metric, 1 + replicate), with the estimate first."""
    weights = _compute_point_weights(group[0])
    scorers = {
        (index, name): _ModelScorer(window, risk, weights)
        for index, window in enumerate(group)
        if not window.unscorable_reason
        for name, risk in window.risks.items()
    }
    statistics = [scorer.compute_replicates for scorer in scorers.values()]
    replicates = bootstrap_statistics(group[0].outcomes, statistics, group[0].seed)
    scores = {key: np.hstack([scorers[key].estimates, values]) for key, values in zip(scorers, replicates, strict=True)}
    undefined_scores = np.full((len(METRICS), 2), np.nan)
    for index, window in enumerate(group):
        yield [scores.get((index, name), undefined_scores) for name in window.risks]


def _iterate_metric_rows(window: EvaluationWindow, model_scores: list[np.ndarray]) -> Iterator[dict[str, Any]]:
    """Yield a table row for each metric, of each model and of the difference of each pair."""
    reason = window.unscorable_reason
    model_results = [
        (name, scores, dict.fromkeys(METRICS, reason) if reason else _find_undefined_metrics(risk))
        for (name, risk), scores in zip(window.risks.items(), model_scores, strict=True)
    ]
    differences = [
        (f"{name_b} - {name_a}", scores_b - scores_a, reasons_a | reasons_b)
        for (name_a, scores_a, reasons_a), (name_b, scores_b, reasons_b) in combinations(model_results, 2)
    ]
    counts = {
        "at_risk": window.outcomes.fraction.sum(),
        "cases": window.outcomes.fraction @ window.outcomes.is_case(window.times[-1]),
    }
    for name, scores, reasons in model_results + differences:
        summary = _summarize_scores(scores)
        for index, metric in enumerate(METRICS):
            values = {column: summary[column][index] for column in summary}
            note = window.format_note(reasons.get(metric, ""))
            yield {"model": name, **window.key_columns, "metric": metric, **values, **counts, "note": note}


def tabulate_metrics(windows: Iterable[EvaluationWindow]) -> pd.DataFrame:
    """Tabulate every metric with its bootstrap interval, for each model and for the difference of each pair."""
    rows: list[dict[str, Any]] = []
    for group in _group_windows(windows):
        with limit_blas_threads():
            for window, model_scores in zip(group, _score_windows(group), strict=True):
                rows += _iterate_metric_rows(window, model_scores)
    return pd.DataFrame(rows)


def tabulate_roc_points(windows: Iterable[EvaluationWindow]) -> pd.DataFrame:
    """Tabulate each model's sensitivity and specificity, where a risk at or above the threshold is positive."""
    tables = []
    for window in windows:
        end_time = window.times[-1]
        for name, risk in window.risks.items():
            points: dict[str, Any] = dict.fromkeys(("threshold", "sensitivity", "specificity"), (np.nan,))
            if not window.unscorable_reason:
                weights = _compute_point_weights(window).compute_weights(window.outcomes.count_ended_rows(end_time))
                is_case = window.outcomes.is_case(end_time)
                thresholds, case_fractions, control_fractions = compute_roc(weights[:, 0], is_case, risk[:, -1])
                points["threshold"] = np.r_[np.inf, thresholds]
                points["sensitivity"] = np.r_[0, case_fractions.cumsum()]
                points["specificity"] = np.r_[1, 1 - control_fractions.cumsum()].clip(0)
            note = window.format_note(window.unscorable_reason)
            tables.append(pd.DataFrame({"model": name, **window.key_columns, **points, "note": note}))
    return pd.concat(tables, ignore_index=True)


def _bootstrap_calibration_curve(window: EvaluationWindow, risk: np.ndarray, risk_grid: np.ndarray) -> np.ndarray:
    """Return the calibration curve of `risk`, shaped (`risk_grid`, 1 + replicate), with the estimate first."""
    ended_count = window.outcomes.count_ended_rows(window.times[-1])
    is_case = window.outcomes.is_case(window.times[-1])
    calibration = CalibrationModel(_compute_point_weights(window).compute_weights(ended_count), is_case, risk)

    def fit_curves(weights: CensoringWeights) -> np.ndarray:
        return calibration.fit_replicates(weights.compute_weights(ended_count)).curve

    (replicates,) = bootstrap_statistics(window.outcomes, [fit_curves], window.seed)
    return calibration.evaluate_curve(np.hstack([calibration.estimate.curve, replicates]), risk_grid)


def _bootstrap_with_estimate(window: EvaluationWindow, statistic: Statistic) -> np.ndarray:
    """Return the point estimate of `statistic`, followed on the last axis by its replicates."""
    with limit_blas_threads():
        (replicates,) = bootstrap_statistics(window.outcomes, [statistic], window.seed)
    return np.concatenate([statistic(_compute_point_weights(window)), replicates], axis=-1)


def _list_calibration_groups(window: EvaluationWindow, risk: np.ndarray, group_count: int) -> list[dict[str, Any]]:
    """Return the columns of two tables: the observed risk in quantile groups of `risk`, and a histogram of `risk`."""
    outcomes = window.outcomes
    edges = np.quantile(risk, np.arange(1, group_count) / group_count)
    _, group_index = np.unique(np.searchsorted(edges, risk), return_inverse=True)
    counts = np.bincount(group_index, outcomes.fraction)
    all_rows, case_rows = (
        build_grouping_matrix(group_index, mask, len(counts))
        for mask in (np.ones(len(risk)), outcomes.is_case(window.times[-1]))
    )

    def compute_observed_risks(weights: CensoringWeights) -> np.ndarray:
        row_weights = weights.compute_weights(outcomes.count_ended_rows(window.times[-1]))
        with np.errstate(invalid="ignore"):
            return (case_rows @ row_weights) / (all_rows @ row_weights)

    mean_risks = np.bincount(group_index, outcomes.fraction * risk) / counts
    observed = _summarize_scores(_bootstrap_with_estimate(window, compute_observed_risks))
    bin_counts, bin_edges = np.histogram(risk, _HISTOGRAM_BIN_COUNT, (0, risk.max() or 1), weights=outcomes.fraction)
    return [
        {"kind": "group", "predicted": mean_risks, **observed, "count": counts},
        {"kind": "histogram", "predicted": (bin_edges[:-1] + bin_edges[1:]) / 2, "count": bin_counts},
    ]


def tabulate_calibration_curves(windows: Iterable[EvaluationWindow], group_count: int | None = None) -> pd.DataFrame:
    """Tabulate the smoothed proportion of cases, with its bootstrap interval, at percentiles of each model's risks.

    With a `group_count`, the rows of `_list_calibration_groups` follow each curve.
    """
    tables = []
    for window in windows:
        for name, risk in window.risks.items():
            reason = window.unscorable_reason or _find_undefined_metrics(risk).get("ici", "")
            if reason:
                risk_grid = np.full(1, np.nan)
                curves = np.full((1, 2), np.nan)
            else:
                risk_grid = np.unique(np.quantile(risk[:, -1], np.linspace(0.01, 0.99, 50)))
                with limit_blas_threads():
                    curves = _bootstrap_calibration_curve(window, risk[:, -1], risk_grid)
            parts = [{"predicted": risk_grid, **_summarize_scores(curves)}]
            if group_count:
                parts[0] = {"kind": "curve", **parts[0], "count": np.nan}
                parts += [] if reason else _list_calibration_groups(window, risk[:, -1], group_count)
            note = window.format_note(reason)
            tables += [pd.DataFrame({"model": name, **window.key_columns, **part, "note": note}) for part in parts]
    return pd.concat(tables, ignore_index=True)


def tabulate_net_benefit(windows: Iterable[EvaluationWindow], thresholds: np.ndarray) -> pd.DataFrame:
    """Tabulate the net benefit of each model and of `DEFAULT_STRATEGIES` at the increasing `thresholds`."""
    tables = []
    for window in windows:
        outcomes, horizon = window.outcomes, window.times[-1]
        default_risks = {name: np.full((len(outcomes.time), 1), risk) for name, risk in DEFAULT_STRATEGIES.items()}
        for name, risk in {**window.risks, **default_risks}.items():
            reason = window.unscorable_reason or _find_undefined_metrics(risk).get("brier", "")
            curves = np.full((len(thresholds), 2), np.nan)
            if not reason:
                net_benefit = NetBenefit(outcomes.is_case(horizon), risk[:, -1], thresholds)
                statistic = partial(net_benefit.compute_curves, ended_count=outcomes.count_ended_rows(horizon))
                curves = _bootstrap_with_estimate(window, statistic)
            columns = {"threshold": thresholds, **_summarize_scores(curves), "note": window.format_note(reason)}
            tables.append(pd.DataFrame({"model": name, **window.key_columns, **columns}))
    return pd.concat(tables, ignore_index=True)


def fit_stacking_weights(windows: Iterable[EvaluationWindow]) -> np.ndarray:
    """Return the convex weights of the models' risks that minimize the sum of the windows' Brier scores."""
    from scipy.optimize import nnls

    error_blocks = []
    for window in (window for window in windows if not window.unscorable_reason):
        weights = _compute_point_weights(window)
        row_weights = weights.compute_weights(window.outcomes.count_ended_rows(window.times[-1]))
        risks = np.column_stack([risk[:, -1] for risk in window.risks.values()])
        errors = risks - window.outcomes.is_case(window.times[-1])[:, None]
        error_blocks.append(errors * np.sqrt(row_weights / weights.total_multiplicity))
    if not error_blocks:
        raise DataError("No landmark and horizon has both cases and controls, so the models cannot be weighted.")
    # With a row of ones as the target, the solution is proportional to the convex combination of the smallest norm.
    matrix = np.vstack([np.ones(error_blocks[0].shape[1]), *error_blocks])
    solution, _ = nnls(matrix, np.eye(len(matrix), 1)[:, 0])
    return solution / solution.sum()
