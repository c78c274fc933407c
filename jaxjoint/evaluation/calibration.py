"""Weighted logistic regressions of an outcome on the logit of its predicted risk, one per bootstrap replicate."""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from jaxjoint.evaluation.metrics import build_grouping_matrix

_MAX_RISK_GROUP_COUNT = 1_024
"""If there are more distinct risks than this, the calibration model pools adjacent ones."""
_MIN_RISK = 1e-6
"""Risks are clipped to this distance from 0 and 1, so that their logits are finite."""
_RIDGE_PENALTY = 1e-6
_MAX_NEWTON_STEP_COUNT = 40
_INTERCEPT_STEP_TOLERANCE = 1e-3


class Calibration(NamedTuple):
    """The results of the calibration regressions. The last axis of each array runs over the replicates.

    Attributes:
        intercept: the intercept with the slope fixed at 1. It is negative if the risks are too high.
        slope: the slope, which is below 1 if the risks are too extreme.
        curve: the coefficients of the spline.
    """

    intercept: np.ndarray
    slope: np.ndarray
    curve: np.ndarray


class _Precision(NamedTuple):
    step_tolerance: float
    """A fit stops after a Newton step below this size, which leaves an error of the order of its square."""
    exp_dtype: type


_ESTIMATE_PRECISION = _Precision(1e-6, np.float64)
_REPLICATE_PRECISION = _Precision(1e-2, np.float32)


def _compute_clipped_logit(risk: np.ndarray) -> np.ndarray:
    return special.logit(np.clip(risk, _MIN_RISK, 1 - _MIN_RISK))


def _compute_inverse_probability(basis: np.ndarray, coefficients: np.ndarray, exp_dtype: type) -> np.ndarray:
    """Return 1 + exp(-basis' coefficients), shaped (point, replicate), with the exponential computed in `exp_dtype`.

    Single precision is three times as fast. The probability and its complement both keep that relative precision.
    """
    result = basis.T @ -coefficients
    with np.errstate(over="ignore", under="ignore"):
        np.exp(result, out=result, dtype=exp_dtype)
    result += 1
    return result


def _solve_positive_definite(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Solve small systems, shaped (n, n, system) and (n, system), by Gauss-Jordan elimination without pivoting."""
    augmented = np.concatenate([matrices, vectors[:, None]], axis=1)
    for k in range(len(vectors)):
        pivot_row = augmented[k] / augmented[k, k]
        augmented -= augmented[:, k, None] * pivot_row
        augmented[k] = pivot_row
    return augmented[:, -1]


class _LogisticRegression:
    """A logistic regression, fitted by damped Newton steps.

    A weak ridge penalty towards perfect calibration keeps the coefficients finite under separation.

    Args:
        basis: the regressors, shaped (function, group). The first two are 1 and the logit of the risk.
        case_sums: the weighted sums of the regressors over the cases, shaped (function, 1).
        total_weight: the weight of the cases and controls, shaped (group, 1).

    Attributes:
        estimate: the coefficients, shaped (function, 1).
    """

    def __init__(self, basis: np.ndarray, case_sums: np.ndarray, total_weight: np.ndarray) -> None:
        self._basis = basis
        self._outer_products = (basis[:, None] * basis).reshape(-1, basis.shape[1])
        self._origin = np.zeros((len(basis), 1))
        self.estimate, unconverged = self._maximize_likelihood(
            case_sums, total_weight, self._origin, _ESTIMATE_PRECISION
        )
        # Under separation the step limit determines the estimate, so the replicates need the same start.
        self._start = self._origin if len(unconverged) else self.estimate

    def fit_replicates(self, case_sums: np.ndarray, total_weight: np.ndarray) -> np.ndarray:
        """Return coefficients shaped (function, replicate), for arguments with one column per replicate."""
        coefficients, unconverged = self._maximize_likelihood(
            case_sums, total_weight, self._start, _REPLICATE_PRECISION
        )
        if len(unconverged) and self._start is not self._origin:  # Newton's method can cycle from a steep start.
            coefficients[:, unconverged], _ = self._maximize_likelihood(
                case_sums[:, unconverged], total_weight[:, unconverged], self._origin, _REPLICATE_PRECISION
            )
        return coefficients

    def _maximize_likelihood(
        self, case_sums: np.ndarray, total_weight: np.ndarray, start: np.ndarray, precision: _Precision
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each replicate's coefficients, and the indices of the replicates that did not converge."""
        basis_size = len(self._basis)
        penalty = _RIDGE_PENALTY * np.eye(basis_size)[..., None]
        gradient_offset = case_sums + penalty[1]
        result = np.empty(case_sums.shape)
        active_indices = np.arange(result.shape[1])
        coefficients = start
        for _ in range(_MAX_NEWTON_STEP_COUNT):
            first_moments, second_moments = self._compute_moments(coefficients, total_weight, precision.exp_dtype)
            # Since x[0] = 1, the first moments begin with sum(w p x).
            gradient = gradient_offset - first_moments[:basis_size] - _RIDGE_PENALTY * coefficients
            information = (first_moments - second_moments).reshape(basis_size, basis_size, -1) + penalty
            step = _solve_positive_definite(information, gradient)
            step_size = np.abs(step).max(axis=0)
            coefficients = coefficients + step / np.maximum(step_size / 2, 1)
            result[:, active_indices] = coefficients
            is_active = step_size >= precision.step_tolerance
            active_count = np.count_nonzero(is_active)
            if not active_count:
                return result, active_indices[is_active]
            if active_count < len(is_active):
                active_indices, coefficients, gradient_offset, total_weight = (
                    array.compress(is_active, axis=-1)
                    for array in (active_indices, coefficients, gradient_offset, total_weight)
                )
        return result, active_indices

    def _compute_moments(
        self, coefficients: np.ndarray, total_weight: np.ndarray, exp_dtype: type
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return sum(w p x x') and sum(w p^2 x x') over groups, each shaped (function * function, replicate)."""
        inverse_probability = _compute_inverse_probability(self._basis, coefficients, exp_dtype)
        weight = total_weight / inverse_probability
        first_moments = self._outer_products @ weight
        weight /= inverse_probability
        return first_moments, self._outer_products @ weight


def _fit_intercept(logit: np.ndarray, case_weight: np.ndarray, total_weight: np.ndarray, start: Any) -> np.ndarray:
    """Return the intercept of a logistic regression with the offset `logit`, for each column of `total_weight`."""
    inverse_odds = np.exp(-logit)[:, None]
    intercept = np.full(len(case_weight), start, float)
    for _ in range(_MAX_NEWTON_STEP_COUNT):
        probability = 1 / (1 + inverse_odds * np.exp(-intercept))
        expected_weight = np.einsum("gr,gr->r", total_weight, probability)
        information = expected_weight - np.einsum("gr,gr,gr->r", total_weight, probability, probability)
        step = (case_weight - expected_weight) / np.maximum(information, 1e-300)
        intercept += np.clip(step, -1, 1)
        if np.abs(step).max() < _INTERCEPT_STEP_TOLERANCE:
            break
    return intercept


class CalibrationModel:
    """The calibration line and curve of one model's risks.

    Args:
        weights: the censoring weights of the point estimate, shaped (row, 1).
        is_case: whether each row is a case.
        risk: each row's predicted risk.

    Attributes:
        estimate: the point estimates.
    """

    def __init__(self, weights: np.ndarray, is_case: np.ndarray, risk: np.ndarray) -> None:
        distinct_risks, risk_rank = np.unique(risk, return_inverse=True)
        group_index = risk_rank // -(-len(distinct_risks) // _MAX_RISK_GROUP_COUNT)
        logit = _compute_clipped_logit(risk)
        group_logit = np.bincount(group_index, logit) / np.bincount(group_index)
        self._group_risk = special.expit(group_logit)
        self._knots = np.quantile(logit, [0.1, 0.5, 0.9])
        self._basis = self._build_spline_basis(group_logit)
        self._grouping = build_grouping_matrix(group_index, np.ones(len(risk)), len(group_logit))
        # The regressions skip the groups in which every row is censored, and therefore has weight 0.
        self._observed_groups = np.flatnonzero(self._grouping @ weights)
        self._case_basis = self._basis[:, group_index] * is_case
        basis = self._basis[:, self._observed_groups]
        case_sums, total_weight = self._sum_weights(weights)
        self._line_regression = _LogisticRegression(basis[:2], case_sums[:2], total_weight)
        self._curve_regression = _LogisticRegression(basis, case_sums, total_weight)
        intercept = _fit_intercept(basis[1], case_sums[0], total_weight, 0)
        self.estimate = Calibration(intercept, self._line_regression.estimate[1], self._curve_regression.estimate)

    def _build_spline_basis(self, logit: np.ndarray) -> np.ndarray:
        """Return a natural cubic spline basis, shaped (function, point), or a linear one if the knots are tied."""
        low, middle, high = self._knots
        if not low < middle < high:
            return np.array([np.ones(len(logit)), logit])
        cubes = np.maximum(logit - self._knots[:, None], 0) ** 3
        nonlinear_term = (cubes[0] - cubes[2]) / (high - low) - (cubes[1] - cubes[2]) / (high - middle)
        return np.array([np.ones(len(logit)), logit, nonlinear_term / (high - low)])

    def _sum_weights(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the `case_sums` and `total_weight` of the regressions."""
        return self._case_basis @ weights, (self._grouping @ weights).take(self._observed_groups, axis=0)

    def fit_replicates(self, weights: np.ndarray) -> Calibration:
        """Fit every replicate, given censoring weights shaped (row, replicate)."""
        case_sums, total_weight = self._sum_weights(weights)
        logit = self._basis[1, self._observed_groups]
        return Calibration(
            intercept=_fit_intercept(logit, case_sums[0], total_weight, self.estimate.intercept),
            slope=self._line_regression.fit_replicates(case_sums[:2], total_weight)[1],
            curve=self._curve_regression.fit_replicates(case_sums, total_weight),
        )

    def evaluate_curve(self, curve: np.ndarray, risk: np.ndarray) -> np.ndarray:
        """Return the smoothed proportion of cases at each value of `risk`, shaped (risk, replicate)."""
        return 1 / _compute_inverse_probability(
            self._build_spline_basis(_compute_clipped_logit(risk)), curve, np.float64
        )

    def compute_ici(self, curve: np.ndarray, multiplicity: np.ndarray) -> np.ndarray:
        """Return each replicate's integrated calibration index: the mean absolute difference of curve and risk.

        `multiplicity` has the weights before the adjustment for censoring, shaped (row, replicate).
        """
        difference = _compute_inverse_probability(self._basis, curve, np.float32)
        np.divide(1, difference, out=difference)
        difference -= self._group_risk[:, None]
        group_weight = self._grouping @ multiplicity
        return np.einsum("gr,gr->r", group_weight, np.abs(difference, out=difference)) / group_weight.sum(axis=0)
