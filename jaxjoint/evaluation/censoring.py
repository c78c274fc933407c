"""Censored outcomes after a landmark, and their inverse probability of censoring weights."""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from jaxjoint.data.cohort import make_sort_keys

CENSORED, CASE, COMPETING = 0, 1, 2
_COX_RIDGE_PENALTY = 1e-3


@dataclass(frozen=True)
class LandmarkOutcomes:
    """The outcomes after a landmark, sorted by time, with censored rows last among ties.

    Attributes:
        subject_index: the subject of each row. A subject with an interval-censored event can have several rows.
        fraction: the fraction of its subject's weight that each row has.
        time: the time from the landmark to the event or to censoring.
        status: `CENSORED`, `CASE` or `COMPETING`.
        censoring_covariates: the design matrix of the censoring model, shaped (row, column), or None.
    """

    subject_index: np.ndarray
    fraction: np.ndarray
    time: np.ndarray
    status: np.ndarray
    censoring_covariates: np.ndarray | None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LandmarkOutcomes) and all(
            np.array_equal(getattr(self, field.name), getattr(other, field.name)) for field in fields(self)
        )

    @cached_property
    def censoring_hazard_ratio(self) -> np.ndarray | None:
        """Each row's relative hazard of censoring, or None if there are no covariates or no censored rows.

        It comes from a ridge-penalised Cox model with Breslow's method for ties, fitted by damped Newton steps.
        """
        covariates = self.censoring_covariates
        is_censored = self.status == CENSORED
        if covariates is None or not is_censored.any():
            return None
        x = (covariates - covariates.mean(axis=0)) / np.maximum(covariates.std(axis=0), 1e-300)
        row_count, column_count = x.shape
        # A row's risk set begins at the first row with the same time and censoring indicator.
        starts_tie_group = np.diff(make_sort_keys(self.time, is_censored), prepend=-1) != 0
        risk_set_start = np.maximum.accumulate(np.arange(row_count) * starts_tie_group)
        censored_weight = self.fraction * is_censored
        coefficients = np.zeros(column_count)
        for _ in range(50):
            weighted_hazard = self.fraction * np.exp(x @ coefficients)
            risk_set_total = np.cumsum(weighted_hazard[::-1])[::-1][risk_set_start]
            risk_set_mean = (
                np.cumsum((weighted_hazard[:, None] * x)[::-1], axis=0)[::-1][risk_set_start] / risk_set_total[:, None]
            )
            baseline_increments = np.bincount(risk_set_start, censored_weight / risk_set_total, row_count)
            cumulative_hazard = weighted_hazard * np.cumsum(baseline_increments)
            information = (
                (x.T * cumulative_hazard) @ x
                - (risk_set_mean.T * censored_weight) @ risk_set_mean
                + _COX_RIDGE_PENALTY * np.eye(column_count)
            )
            gradient = censored_weight @ (x - risk_set_mean) - _COX_RIDGE_PENALTY * coefficients
            step = np.linalg.solve(information, gradient)
            coefficients += step / max(1, np.abs(step).max())
            if np.abs(step).max() < 1e-9:
                break
        return np.exp(x @ coefficients)

    def is_case(self, end_time: float | np.ndarray) -> np.ndarray:
        """Return the mask of the rows that have the event at or before `end_time`."""
        return (self.status == CASE) & (self.time <= end_time)

    def has_ended(self, end_time: float | np.ndarray) -> np.ndarray:
        """Return the mask of the rows that end by `end_time`. A row censored exactly then counts as event-free."""
        return np.where(self.status == CENSORED, self.time < end_time, self.time <= end_time)

    def count_ended_rows(self, end_time: float) -> int:
        """Return the number of rows that end by `end_time`, which precede all the others."""
        return int(np.count_nonzero(self.has_ended(end_time)))


class CensoringWeights:
    """Inverse probability of censoring weights, from the Kaplan-Meier estimator or a Cox model.

    Args:
        outcomes: the outcomes. The Cox model is used if they have a `censoring_hazard_ratio`.
        multiplicity: each row's weight before the adjustment for censoring, shaped (row, replicate).

    Attributes:
        total_multiplicity: the sum of `multiplicity` over rows.
        event_weights: each row's weight once it has ended, which is 0 if it is censored, shaped (row, replicate).
    """

    def __init__(self, outcomes: LandmarkOutcomes, multiplicity: np.ndarray) -> None:
        self.multiplicity = multiplicity
        self.total_multiplicity = np.einsum("ir->r", multiplicity)
        self._hazard_ratio = hazard_ratio = outcomes.censoring_hazard_ratio
        is_censored = outcomes.status == CENSORED
        self._censored_count = np.r_[0, np.cumsum(is_censored)]  # Element k counts the censored rows before row k.
        weighted_hazard = multiplicity if hazard_ratio is None else multiplicity * hazard_ratio[:, None]
        risk_set_total = np.cumsum(weighted_hazard[::-1], axis=0)[::-1]
        # Row k is the increment of the baseline cumulative hazard at the k-th censored row, counting from 1.
        increments = np.zeros((self._censored_count[-1] + 1, multiplicity.shape[1]))
        np.divide(multiplicity[is_censored], risk_set_total[is_censored], out=increments[1:])
        if hazard_ratio is None:
            self._inverse_survival = np.cumprod(1 / np.maximum(1 - increments, 1e-15), axis=0)
            self.event_weights = self._inverse_survival.take(self._censored_count[:-1], axis=0)
        else:
            self._cumulative_hazard = np.cumsum(increments, axis=0)
            self.event_weights = np.exp(self._cumulative_hazard[self._censored_count[:-1]] * hazard_ratio[:, None])
        self.event_weights *= multiplicity
        self.event_weights[is_censored] = 0

    def _compute_event_free_weights(self, ended_count: int) -> np.ndarray:
        """Return the weights of the rows after the first `ended_count`, at a time when only those have ended."""
        index = self._censored_count[ended_count]
        if self._hazard_ratio is None:
            return self.multiplicity[ended_count:] * self._inverse_survival[index]
        cumulative_hazard = self._hazard_ratio[ended_count:, None] * self._cumulative_hazard[index]
        return self.multiplicity[ended_count:] * np.exp(cumulative_hazard)

    def compute_weights(self, ended_count: int) -> np.ndarray:
        """Return the weights, shaped (row, replicate), at a time when the first `ended_count` rows have ended."""
        return np.concatenate([self.event_weights[:ended_count], self._compute_event_free_weights(ended_count)])

    def compute_conditional_survival(self, ended_counts: np.ndarray) -> np.ndarray:
        """Return each row's probability of remaining uncensored, given that it was so when it ended.

        The result is for the first replicate, and is shaped (row, time). `ended_counts` has one count per time.
        """
        row_index, time_index = self._censored_count[:-1, None], self._censored_count[ended_counts]
        if self._hazard_ratio is None:
            return np.minimum(self._inverse_survival[row_index, 0] / self._inverse_survival[time_index, 0], 1)
        later_hazard = np.maximum(self._cumulative_hazard[time_index, 0] - self._cumulative_hazard[row_index, 0], 0)
        return np.exp(-self._hazard_ratio[:, None] * later_hazard)

    def sum_event_free_values(self, values: np.ndarray, ended_counts: np.ndarray) -> np.ndarray:
        """Return the weighted sums of `values` over the rows that are event-free, shaped (time, replicate).

        Args:
            values: an array shaped (time, row), which must be 0 for the rows that have ended at each time.
            ended_counts: the number of rows that have ended at each time.
        """
        if self._hazard_ratio is None:  # The Kaplan-Meier estimate is a common factor of these rows' weights.
            return values @ self.multiplicity * self._inverse_survival[self._censored_count[ended_counts]]
        return np.array(
            [
                row_values[ended_count:] @ self._compute_event_free_weights(ended_count)
                for row_values, ended_count in zip(values, ended_counts, strict=True)
            ]
        )
