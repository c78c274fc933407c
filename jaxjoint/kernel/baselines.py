"""Baseline hazards, each of the form log h0(t) = basis(t) @ coefficients(parameters)."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxjoint.kernel.priors import Gamma, LogNormal, Normal
from jaxjoint.numerics.pytree import Array
from jaxjoint.numerics.row_batches import map_rows

BASELINE_PRIOR_SD = 5.0


@dataclass(frozen=True)
class BaselineCoordinates:
    """The coordinates on which a baseline's default priors are defined.

    Attributes:
        names: the name of each coordinate.
        priors: the prior of each coordinate. `LogNormal` makes it positive, and None selects the smoothing prior.
        transform_matrix: the matrix in `parameters = transform_matrix @ coordinates`.
        level_direction: the change in the parameters that increases log h0 by 1.
    """

    names: tuple[str, ...]
    priors: tuple[Normal | LogNormal | None, ...]
    transform_matrix: np.ndarray
    level_direction: np.ndarray


@dataclass(frozen=True)
class Baseline(ABC):
    """A baseline hazard, defined on the panels between `edges`.

    Attributes:
        edges: the first time at risk, the interior knots, and the last time at risk.
    """

    edges: tuple[float, ...]

    description: ClassVar[str]
    """The phrase that follows "its baseline is" in a report."""
    is_time_varying: ClassVar[bool] = True
    """Whether the baseline varies with time, so that the hazard needs no term that depends only on time."""
    default_knot_count: ClassVar[int] = 0
    """The default for `knots=`. A value of 0 means that the baseline does not accept that option."""
    min_node_count: ClassVar[int] = 2
    """The minimum number of Gauss-Legendre nodes per panel."""
    nonzero_basis_count: ClassVar[int | None] = None
    """For a local basis, the number of consecutive functions that are nonzero on panel k, starting at function k."""
    smoothing_prior: ClassVar[Gamma | None] = None
    """The prior of the precision of the penalised coordinates. The first coordinate must then be the level."""

    @property
    @abstractmethod
    def parameter_labels(self) -> tuple[str, ...]:
        """The labels of the reported parameters."""

    @abstractmethod
    def evaluate_basis(self, time: np.ndarray) -> np.ndarray:
        """Evaluate the basis functions at `time`, and return an array shaped (coefficient, time)."""

    def evaluate_local_basis(self, time: np.ndarray, panel_index: np.ndarray) -> np.ndarray:
        """Evaluate only the functions that are nonzero on `panel_index`, the panel of each of `time`.

        Returns:
            An array shaped (`nonzero_basis_count`, time), or the whole basis if it is not local.
        """
        basis = self.evaluate_basis(time)
        if self.nonzero_basis_count is None:
            return basis
        return np.take_along_axis(basis, panel_index + np.arange(self.nonzero_basis_count)[:, None], 0)

    @staticmethod
    def compute_coefficients(parameters: Float[Array, " parameter"]) -> Float[Array, " coefficient"]:
        """Convert the reported parameters to basis coefficients."""
        return parameters

    def build_coordinates(self, mean_exposure: float, reference_time: float) -> BaselineCoordinates:
        """Return the coordinates and their default priors.

        By default each parameter is a log hazard, with a prior centred on one event per `mean_exposure`.

        Args:
            mean_exposure: the mean time at risk per subject.
            reference_time: the time at which a parametric baseline's level is defined.
        """
        parameter_count = len(self.parameter_labels)
        return BaselineCoordinates(
            names=self.parameter_labels,
            priors=(Normal(-np.log(mean_exposure), BASELINE_PRIOR_SD),) * parameter_count,
            transform_matrix=np.eye(parameter_count),
            level_direction=np.ones(parameter_count),
        )


def _make_numbered_labels(count: int) -> tuple[str, ...]:
    return tuple(f"baseline[{k + 1}]" for k in range(count))


class Exponential(Baseline):
    """h0(t) = exp(Intercept)."""

    description = "constant"
    is_time_varying = False
    parameter_labels = ("Intercept",)

    def evaluate_basis(self, time: np.ndarray) -> np.ndarray:
        return np.ones((1, len(time)))


class Weibull(Baseline):
    """h0(t) = shape * t^(shape - 1) * exp(Intercept)."""

    description = "a power of time (Weibull)"
    parameter_labels = ("Intercept", "shape")
    min_node_count = 9

    def evaluate_basis(self, time: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.stack([np.ones(len(time)), np.log(time)])

    @staticmethod
    def compute_coefficients(parameters: Array) -> Array:
        intercept, shape = parameters
        return jnp.stack([intercept + jnp.log(shape), shape - 1])

    def build_coordinates(self, mean_exposure: float, reference_time: float) -> BaselineCoordinates:
        names = (f"log cumulative hazard at {reference_time:.3g}", "shape")
        return BaselineCoordinates(
            names=names,
            priors=(Normal(np.log(reference_time / mean_exposure), BASELINE_PRIOR_SD), LogNormal(0, 1)),
            transform_matrix=np.array([[1, -np.log(reference_time)], [0, 1]]),
            level_direction=np.array([1.0, 0.0]),
        )


class Gompertz(Baseline):
    """h0(t) = exp(Intercept + rate * t)."""

    description = "exponential in time (Gompertz)"
    parameter_labels = ("Intercept", "rate")

    def evaluate_basis(self, time: np.ndarray) -> np.ndarray:
        return np.stack([np.ones(len(time)), time])

    def build_coordinates(self, mean_exposure: float, reference_time: float) -> BaselineCoordinates:
        names = (f"log baseline at {reference_time:.3g}", "rate")
        priors = (
            Normal(-np.log(mean_exposure), BASELINE_PRIOR_SD),
            Normal(0, BASELINE_PRIOR_SD / (self.edges[-1] - self.edges[0])),
        )
        return BaselineCoordinates(
            names=names,
            priors=priors,
            transform_matrix=np.array([[1, -reference_time], [0, 1]]),
            level_direction=np.array([1.0, 0.0]),
        )


class PiecewiseConstant(Baseline):
    """log h0(t) = baseline[k] for t in the k-th panel, which includes its right end."""

    description = "constant between knots"
    default_knot_count = 5
    nonzero_basis_count = 1

    @property
    def parameter_labels(self) -> tuple[str, ...]:
        return _make_numbered_labels(len(self.edges) - 1)

    def evaluate_basis(self, time: np.ndarray) -> np.ndarray:
        panel_index = np.searchsorted(self.edges[1:-1], time)
        return np.equal.outer(np.arange(len(self.parameter_labels)), panel_index).astype(float)


class PSpline(Baseline):
    """A quadratic B-spline for log h0, whose second differences are shrunk towards zero."""

    description = "a smooth function of time"
    default_knot_count = 8
    nonzero_basis_count = 3
    smoothing_prior = Gamma(5, 0.5)

    @property
    def parameter_labels(self) -> tuple[str, ...]:
        return _make_numbered_labels(len(self.edges) + 1)

    def evaluate_basis(self, time: np.ndarray) -> np.ndarray:
        panel_index = np.searchsorted(self.edges[1:-1], time)
        basis = np.zeros((len(self.parameter_labels), len(time)))
        np.put_along_axis(basis, panel_index + np.arange(3)[:, None], self.evaluate_local_basis(time, panel_index), 0)
        return basis

    def evaluate_local_basis(self, time: np.ndarray, panel_index: np.ndarray) -> np.ndarray:
        """Evaluate the Cox-de Boor recursion in closed form. The knots continue at the outer panels' widths."""
        edges = np.array(self.edges)
        widths = np.diff(edges)
        padded_widths = np.r_[widths[0], widths, widths[-1]]
        pair_widths = padded_widths[:-1] + padded_widths[1:]
        time = np.clip(time, edges[0], edges[-1])
        first = (edges[1:].take(panel_index) - time) ** 2 / (widths * pair_widths[:-1]).take(panel_index)
        last = (time - edges.take(panel_index)) ** 2 / (widths * pair_widths[1:]).take(panel_index)
        return np.array([first, 1 - first - last, last])

    def evaluate_splines(self, coefficients: np.ndarray, time: np.ndarray) -> np.ndarray:
        """Evaluate several splines, each held constant outside `edges`.

        Args:
            coefficients: the B-spline coefficients, shaped (coefficient, spline).
            time: the evaluation times.

        Returns:
            An array shaped (spline, time).
        """
        return map_rows(lambda batch_time: self.evaluate_basis(batch_time).T @ coefficients, time).T

    def build_coordinates(self, mean_exposure: float, reference_time: float) -> BaselineCoordinates:
        """Use the mean, the linear trend and the second differences of the coefficients as coordinates."""
        parameter_count = len(self.parameter_labels)
        penalized_count = parameter_count - 2
        ramp = np.linspace(-0.5, 0.5, parameter_count)
        level_contrast = np.full(parameter_count, 1 / parameter_count)
        trend_contrast = ramp / (ramp @ ramp)
        second_differences = np.diff(np.eye(parameter_count), 2, axis=0)
        contrasts = np.vstack([level_contrast, trend_contrast, second_differences])
        level_prior = Normal(-np.log(mean_exposure), BASELINE_PRIOR_SD)
        return BaselineCoordinates(
            names=("baseline level", "baseline trend", *("smoothing",) * penalized_count),
            priors=(level_prior, Normal(0, BASELINE_PRIOR_SD), *(None,) * penalized_count),
            transform_matrix=np.linalg.inv(contrasts),
            level_direction=np.ones(parameter_count),
        )


BASELINES: dict[str, type[Baseline]] = {
    "pspline": PSpline,
    "weibull": Weibull,
    "exponential": Exponential,
    "gompertz": Gompertz,
    "piecewise": PiecewiseConstant,
}
