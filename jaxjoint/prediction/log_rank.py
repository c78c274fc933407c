"""The log-rank test and the Cox hazard ratio of two arms, which a simulated final analysis applies."""

from typing import NamedTuple

import numpy as np

_MAX_STEP_COUNT = 25


class ArmComparison(NamedTuple):
    """The log-rank z statistic, which is negative if the treated arm has fewer events, and the hazard ratio."""

    z: float
    hazard_ratio: float


def _tabulate_risk_sets(time: np.ndarray, is_event: np.ndarray, is_treated: np.ndarray) -> np.ndarray:
    """Return the numbers at risk, treated and at risk, of events, and of treated events, shaped (4, event time)."""
    event_times, time_index = np.unique(time[is_event], return_inverse=True)
    at_risk_counts = [len(times) - np.searchsorted(np.sort(times), event_times) for times in (time, time[is_treated])]
    return np.array([*at_risk_counts, np.bincount(time_index), np.bincount(time_index, is_treated[is_event])], float)


def compare_arms(time: np.ndarray, is_event: np.ndarray, is_treated: np.ndarray, stratum: np.ndarray) -> ArmComparison:
    """Compute the stratified log-rank statistic, and the maximum of the partial likelihood with Breslow's ties.

    Each argument has one value per subject. If no risk set has both arms, the result is z = 0 and a ratio of 1.
    """
    masks = (stratum == label for label in np.unique(stratum))
    tables = [_tabulate_risk_sets(time[mask], is_event[mask], is_treated[mask]) for mask in masks]
    at_risk, treated_at_risk, events, treated_events = np.hstack([np.zeros((4, 0)), *tables])
    fraction = treated_at_risk / at_risk
    variance = np.sum(events * fraction * (1 - fraction) * (at_risk - events) / np.maximum(at_risk - 1, 1))
    if not variance:
        return ArmComparison(0.0, 1.0)
    log_ratio = 0.0
    for _ in range(_MAX_STEP_COUNT):
        probability = fraction / (fraction + (1 - fraction) * np.exp(-log_ratio))
        step = (treated_events.sum() - events @ probability) / (events @ (probability * (1 - probability)))
        log_ratio += min(max(step, -1), 1)
        if abs(step) < 1e-8:
            break
    return ArmComparison((treated_events.sum() - events @ fraction) / np.sqrt(variance), np.exp(log_ratio))
