"""Event likelihoods: the distribution of an event's time, given the hazard that its formula defines."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxjoint.kernel import survival
from jaxjoint.kernel.survival import (
    CensoringIntervals,
    HazardCoefficients,
    HazardStructure,
    IntervalEffects,
    NodeDesign,
    PerNode,
    RiskIntervals,
)
from jaxjoint.numerics.contractions import sum_rows
from jaxjoint.numerics.pytree import Array


@dataclass(frozen=True)
class EventLikelihood(ABC):
    """The density, survival probability and sampler of a model's events.

    Inference, prediction, simulation and residuals reach the hazards only through these methods. An instance is a
    static argument of compiled functions, so it must hold nothing that was estimated from data.

    In every method, `hazard` is the structure of one event's hazard, `coefficients` are its precomputed functions of
    the parameters, and `b` holds the random effects of each interval's subject and groups.
    """

    @abstractmethod
    def compute_log_density(
        self,
        hazard: HazardStructure,
        coefficients: HazardCoefficients,
        b: IntervalEffects,
        intervals: RiskIntervals,
    ) -> Float[Array, " interval"]:
        """Return the log likelihood of each interval's outcome, given that the subject is at risk at its start.

        For an interval with no event, this must be the log probability of surviving it. It must be 0 for padding.
        """

    @abstractmethod
    def compute_censoring_log_prob(
        self,
        hazards: Sequence[HazardStructure],
        hazard_coefficients: Sequence[HazardCoefficients],
        integration_matrix: Float[Array, "node node"],
        b: IntervalEffects,
        intervals: CensoringIntervals,
    ) -> Float[Array, " interval"]:
        """Return the log probability of each interval-censored event. See `survival.compute_censoring_log_prob`."""

    @abstractmethod
    def compute_log_survival(
        self,
        hazard: HazardStructure,
        coefficients: HazardCoefficients,
        b: IntervalEffects,
        nodes: NodeDesign,
        weight: PerNode,
    ) -> Float[Array, " interval"]:
        """Return the log probability of surviving each interval of a forecast, given survival to its start.

        `nodes` and `weight` are the design at each interval's quadrature nodes, and their weights. For an event whose
        clock resets, a forecast passes a unit baseline and multiplies by the baseline afterwards, which is valid only
        under proportional hazards.
        """

    def sample_event_times(
        self,
        cumulative_hazard_fn: Callable[[np.ndarray, np.ndarray], np.ndarray],
        start: np.ndarray,
        stop: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Draw each subject's next event time by inverse transform sampling, on the host.

        The time solves H(t) = E for a standard exponential variate E, where H is minus the log survival probability.

        Args:
            cumulative_hazard_fn: maps (subject indices, times) to H at those times, as `compute_log_density` gives it.
            start: the time from which each subject is at risk.
            stop: the end of each subject's follow-up.
            rng: the random number generator.

        Returns:
            The event times, shaped (subject,). A time is infinite if there is no event by `stop`.
        """
        from scipy.optimize import elementwise

        duration = stop - start
        target_hazard = rng.exponential(size=len(start))

        def compute_log_ratio(log_fraction: np.ndarray, subject_indices: np.ndarray) -> np.ndarray:
            """Return log(H(t) / E) at t = start + duration * exp(log_fraction)."""
            time = start[subject_indices] + duration[subject_indices] * np.exp(log_fraction)
            cumulative_hazard = cumulative_hazard_fn(subject_indices, time)
            return np.log(np.clip(cumulative_hazard, 1e-300, 1e300) / target_hazard[subject_indices])

        event_times = np.full(len(start), np.inf)
        event_indices = np.flatnonzero(compute_log_ratio(np.zeros(len(start)), np.arange(len(start))) > 0)
        if not len(event_indices):
            return event_times
        relative_start = start[event_indices] / duration[event_indices]
        min_log_fraction = np.maximum(np.log(relative_start + 1e-40) - 25, -100).clip(max=-1)
        solution = elementwise.find_root(
            compute_log_ratio, (min_log_fraction, 0.0), args=(event_indices,), tolerances={"xatol": 1e-9, "fatol": 1e-9}
        )
        fraction = np.exp(np.where(solution.success, solution.x, min_log_fraction))
        event_times[event_indices] = start[event_indices] + duration[event_indices] * fraction
        return event_times


class ProportionalHazards(EventLikelihood):
    """The relative risk model h(t) = h0(t) exp(eta(t)), with the survival function exp(-H(t))."""

    compute_log_density = staticmethod(survival.compute_log_density)
    compute_censoring_log_prob = staticmethod(survival.compute_censoring_log_prob)

    def compute_log_survival(
        self,
        hazard: HazardStructure,
        coefficients: HazardCoefficients,
        b: IntervalEffects,
        nodes: NodeDesign,
        weight: PerNode,
    ) -> Float[Array, " interval"]:
        return -sum_rows(survival.compute_weighted_hazard(hazard, coefficients, nodes, b, weight))
