"""The time trends of a hazard's columns: their values for the average subject at risk, in the basis of a baseline.

The baseline's default prior is placed on the log hazard of that subject, so that a trend common to all subjects cannot
bias a coefficient through the prior.
"""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial.legendre import legvander

from jaxjoint.data.cohort import index_within_groups
from jaxjoint.design.parameters.preliminary import solve_least_squares
from jaxjoint.kernel.baselines import Baseline, PSpline
from jaxjoint.kernel.priors import LogNormal
from jaxjoint.numerics import collectives
from jaxjoint.numerics.row_batches import map_rows

_MAX_ROWS_PER_PANEL = 64
_SMOOTH_TREND_DEGREE = 5
_MIN_SIGNAL_TO_NOISE_RATIO = 3.0
"""A trend is set to 0 unless its variance exceeds this multiple of the variance expected from sampling noise."""


def subsample_rows(reference_spline: PSpline, time: np.ndarray) -> np.ndarray:
    """Return the indices of at most `_MAX_ROWS_PER_PANEL` random times in each panel of `reference_spline`."""
    panel_index = map_rows(lambda time: np.searchsorted(reference_spline.edges[1:-1], time).astype(np.int16), time)
    order = np.random.default_rng(0).permutation(len(time))
    order = order[np.argsort(panel_index[order], kind="stable")]
    return order[index_within_groups(np.bincount(panel_index)) < _MAX_ROWS_PER_PANEL]


@dataclass(frozen=True)
class TrendSample:
    """The columns of one stratum, at times that cover its follow-up evenly."""

    time: np.ndarray  # Measured on the baseline's clock.
    values: np.ndarray  # Shaped (column, row).
    subject_count: int  # The total over all processes. It is needed because a subject's rows are not independent.

    def fit_trend(self, baseline: Baseline, reference_time: float, *, is_smooth: bool = False) -> np.ndarray:
        """Express each column's trend as a change in the parameters of `baseline`.

        A straight line is fitted first. If `baseline` has knots, the remaining curvature is then fitted.

        Args:
            baseline: the baseline hazard.
            reference_time: the time at which a baseline that cannot represent the line matches its value.
            is_smooth: whether to restrict the curvature to a polynomial in the parameter index.

        Returns:
            An array shaped (baseline parameter, column).
        """
        coordinates = baseline.build_coordinates(1.0, reference_time)
        is_unconstrained = [not isinstance(prior, LogNormal) for prior in coordinates.priors]
        directions = coordinates.transform_matrix[:, is_unconstrained]
        if not collectives.all_reduce_sum(len(self.time)):
            return np.zeros((len(directions), len(self.values)))
        mean = collectives.all_reduce_mean(self.values)[:, None]
        mean_time = collectives.all_reduce_mean(self.time)
        time_span = np.ptp(baseline.edges)
        scaled_time = (self.time - mean_time) / time_span
        slope = self._fit_ridge(scaled_time[None], self.values - mean).T

        if directions.shape[1] == 1:
            grid = np.array([reference_time])
        elif baseline.default_knot_count:
            grid = np.linspace(baseline.edges[:-1], baseline.edges[1:], 5)[1:-1].ravel()
        else:
            grid = reference_time + time_span * np.array([-0.25, 0.25])
        line = mean + slope * (grid - mean_time) / time_span
        trend = directions @ np.linalg.lstsq(baseline.evaluate_basis(grid).T @ directions, line.T)[0]
        if baseline.default_knot_count:
            basis = baseline.evaluate_basis(self.time)
            if is_smooth:
                degree = min(_SMOOTH_TREND_DEGREE, len(basis) - 1)
                curvature_directions = legvander(np.linspace(-1, 1, len(basis)), degree)
            else:
                curvature_directions = np.eye(len(basis))
            residual = self.values - trend.T @ basis
            trend += curvature_directions @ self._fit_ridge(curvature_directions.T @ basis, residual)
        return trend

    def _fit_ridge(self, basis: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Fit a ridge regression with an empirical Bayes penalty to each column.

        Args:
            basis: the regressors, shaped (function, row).
            values: the responses, shaped (column, row).

        Returns:
            The coefficients, shaped (function, column).
        """
        row_count = collectives.all_reduce_sum(len(self.time))
        gram = collectives.all_reduce_sum(basis @ basis.T)
        eigenvalues, eigenvectors = np.linalg.eigh(gram)
        eigenvalues = np.where(eigenvalues > 1e-9, eigenvalues, np.inf)[:, None]
        projections = eigenvectors.T @ collectives.all_reduce_sum(basis @ values.T)
        explained_variance = np.sum(projections**2 / eigenvalues, axis=0) / row_count
        noise_variance = np.maximum(collectives.all_reduce_mean(values**2) - explained_variance, 0)
        sampling_fraction = len(basis) / row_count + 1 / self.subject_count
        signal_variance = explained_variance - _MIN_SIGNAL_TO_NOISE_RATIO * noise_variance * sampling_fraction
        penalty = np.divide(
            noise_variance * np.trace(gram) / row_count,
            signal_variance,
            out=np.full(len(noise_variance), np.inf),
            where=signal_variance > 0,
        )
        return eigenvectors @ (projections / (eigenvalues + penalty))

    def estimate_residual_variance(self, baseline: Baseline) -> np.ndarray:
        """Return each column's variance about its least-squares fit in the basis of `baseline`, at positive times."""
        is_positive = self.time > 0
        basis = baseline.evaluate_basis(self.time[is_positive])
        values = self.values[:, is_positive]
        residual = values - solve_least_squares(basis, values) @ basis
        sum_of_squares = collectives.all_reduce_sum(np.sum(residual**2, axis=1))
        degrees_of_freedom = max(collectives.all_reduce_sum(is_positive.sum()) - len(basis), 1)
        return sum_of_squares / degrees_of_freedom
