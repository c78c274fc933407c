"""Scores of risks against censored outcomes, vectorised over bootstrap replicates.

Each class does the work that is common to all replicates once. The rest takes time linear in the number of rows.
"""

import numpy as np
from scipy import sparse

from jaxjoint.evaluation.censoring import COMPETING, CensoringWeights, LandmarkOutcomes

_MIN_PROBABILITY = 1e-12


def build_grouping_matrix(group_index: np.ndarray, row_factor: np.ndarray, group_count: int) -> sparse.csc_array:
    """Return the sparse matrix that multiplies rows by `row_factor` and sums them by group, shaped (group, row).

    `group_index` is shaped (row,), or (row, k) to add each row to k groups.
    """
    row_count = len(group_index)
    entries_per_row = group_index.size // row_count
    entries = np.repeat(row_factor.astype(float), entries_per_row)
    column_starts = np.arange(row_count + 1) * entries_per_row
    return sparse.csc_array((entries, group_index.ravel(), column_starts), shape=(group_count, row_count))


def compute_roc(
    weights: np.ndarray, is_case: np.ndarray, risk: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute the increments of the weighted ROC curve.

    Args:
        weights: each row's censoring weight.
        is_case: whether each row is a case.
        risk: each row's predicted risk.

    Returns:
        The distinct risks in decreasing order, the fraction of cases with each risk, and the fraction of controls
        with each risk.
    """
    negated_risks, group_index = np.unique(-risk, return_inverse=True)
    case_weight = np.bincount(group_index, weights * is_case)
    control_weight = np.bincount(group_index, weights * ~is_case)
    return -negated_risks, case_weight / case_weight.sum(), control_weight / control_weight.sum()


class Concordance:
    """The AUC: the probability that a case has a higher risk than a control, where a tie counts as one half.

    Args:
        is_case: whether each row is a case.
        risk: each row's predicted risk.
    """

    def __init__(self, is_case: np.ndarray, risk: np.ndarray) -> None:
        case_rows = np.flatnonzero(is_case)
        self._case_rows = case_rows[np.argsort(risk[case_rows])]
        # Half of a control counts from the first case whose risk is at least its own, and half from the first above.
        case_risk = risk[self._case_rows]
        ranks = np.stack([np.searchsorted(case_risk, risk, "left"), np.searchsorted(case_risk, risk, "right")], axis=1)
        self._control_grouping = build_grouping_matrix(ranks, ~is_case / 2, len(case_rows) + 1)

    def compute_auc(self, weights: np.ndarray) -> np.ndarray:
        """Return the AUC of each replicate, for censoring weights shaped (row, replicate)."""
        case_weight = weights.take(self._case_rows, axis=0)
        lower_control_weight = np.cumsum(self._control_grouping @ weights, axis=0)
        concordant_weight = np.einsum("ir,ir->r", case_weight, lower_control_weight[:-1])
        return concordant_weight / (case_weight.sum(axis=0) * lower_control_weight[-1])


class SquaredErrors:
    """The squared errors of risks at several times.

    Args:
        outcomes: the outcomes.
        risk: the finite predicted risks, shaped (row, time).
        times: the increasing evaluation times.
    """

    def __init__(self, outcomes: LandmarkOutcomes, risk: np.ndarray, times: np.ndarray) -> None:
        has_ended = outcomes.has_ended(times[:, None])
        self._ended_counts = has_ended.sum(axis=1)
        squared_error = (outcomes.is_case(times[:, None]) - risk.T) ** 2
        self._ended_errors = (squared_error * has_ended)[:, : self._ended_counts[-1]]
        self._event_free_errors = squared_error * ~has_ended

    def compute_brier_scores(self, weights: CensoringWeights) -> np.ndarray:
        """Return the weighted mean squared errors, shaped (time, replicate)."""
        ended_sum = self._ended_errors @ weights.event_weights[: self._ended_counts[-1]]
        event_free_sum = weights.sum_event_free_values(self._event_free_errors, self._ended_counts)
        return (ended_sum + event_free_sum) / weights.total_multiplicity


def compute_log_losses(
    outcomes: LandmarkOutcomes, risk: np.ndarray, times: np.ndarray, weights: CensoringWeights
) -> np.ndarray:
    """Return minus each row's log predictive likelihood, with its follow-up truncated at the last of `times`.

    The hazard is constant between `times`. With competing events it is the subdistribution hazard, so a row with such
    an event stays at risk for as long as it would have been uncensored (Fine and Gray 1999).

    Args:
        outcomes: the outcomes.
        risk: the finite predicted risks, shaped (row, time).
        times: the increasing evaluation times.
        weights: the censoring weights of the point estimate.
    """
    widths = np.diff(times, prepend=0)
    cumulative_hazards = -np.log1p(-np.minimum(risk, 1 - _MIN_PROBABILITY))
    increments = np.maximum(np.diff(cumulative_hazards, prepend=0), _MIN_PROBABILITY)
    exposure = np.clip((outcomes.time[:, None] - times) / widths + 1, 0, 1)
    is_competing = outcomes.status == COMPETING
    if is_competing.any():
        ended_counts = outcomes.has_ended((times - widths / 2)[:, None]).sum(axis=1)
        exposure += (1 - exposure) * is_competing[:, None] * weights.compute_conditional_survival(ended_counts)
    step_index = np.minimum(np.searchsorted(times, outcomes.time), len(times) - 1)
    log_hazard = np.log(increments[np.arange(len(risk)), step_index] / widths[step_index])
    return np.sum(increments * exposure, axis=1) - outcomes.is_case(times[-1]) * log_hazard


class NetBenefit:
    """The net benefit of treating the rows whose risk is at least each threshold (Vickers and Elkin 2006).

    Args:
        is_case: whether each row is a case.
        risk: each row's predicted risk.
        thresholds: increasing probabilities.
    """

    def __init__(self, is_case: np.ndarray, risk: np.ndarray, thresholds: np.ndarray) -> None:
        reached_count = np.searchsorted(thresholds, risk, "right")
        self._groupings = [
            build_grouping_matrix(reached_count, mask, len(thresholds) + 1) for mask in (is_case, ~is_case)
        ]
        self._odds = (thresholds / (1 - thresholds))[:, None]

    def compute_curves(self, weights: CensoringWeights, ended_count: int) -> np.ndarray:
        """Return the net benefit, shaped (threshold, replicate), when the first `ended_count` rows have ended."""
        row_weights = weights.compute_weights(ended_count)
        cases, controls = (np.cumsum((grouping @ row_weights)[:0:-1], axis=0)[::-1] for grouping in self._groupings)
        return (cases - self._odds * controls) / weights.total_multiplicity
