"""Composite Gauss-Legendre rules on panels, and tensor-product Gauss-Hermite rules."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

DEFAULT_NODE_COUNT = 16
"""The minimum number of nodes that the default rule has over the longest follow-up."""


@dataclass(frozen=True)
class QuadratureRule:
    """The resolution of the quadrature over time.

    Attributes:
        level: the refinement level. Increasing it by 2 doubles the number of nodes.
        half_index: 0 or 1 to select the even or odd nodes of the rule with twice the nodes, with doubled weights.
            The two halves average to that finer rule, and both have the array shapes of this one, so the
            quadrature error can be estimated without recompiling.
    """

    level: int = 0
    half_index: int | None = None

    @property
    def node_multiplier(self) -> float:
        """The number of nodes relative to that at level 0."""
        return 2 ** (self.level / 2)


_get_standard_legendre_rule = cache(np.polynomial.legendre.leggauss)


def compute_gauss_legendre(
    left: np.ndarray, right: np.ndarray, node_count: int, power: np.ndarray, half_index: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Compute a Gauss-Legendre rule on each interval, after the substitution t = u ** power.

    Args:
        left: the start of each interval.
        right: the end of each interval.
        node_count: the number of nodes in the rule.
        power: the exponent of the substitution for each interval.
        half_index: 0 or 1 to keep only the even or odd nodes, with doubled weights.

    Returns:
        The nodes in t and their weights, both shaped (node, interval).
    """
    standard_nodes, standard_weights = _get_standard_legendre_rule(node_count)
    if half_index is not None:
        standard_nodes = standard_nodes[half_index::2]
        standard_weights = 2 * standard_weights[half_index::2]
    u_left = left ** (1 / power)
    u_right = right ** (1 / power)
    u = u_left + np.outer((standard_nodes + 1) / 2, u_right - u_left)
    weights = np.outer(standard_weights / 2, (u_right - u_left) * power)
    if np.all(power == 1):
        return u, weights
    jacobian_factor = u ** (power - 1)
    return u * jacobian_factor, weights * jacobian_factor


@dataclass(frozen=True)
class Panels:
    """A partition of time at `edges` into panels, within which a hazard is smooth."""

    edges: np.ndarray
    min_node_count: int

    def count_nodes(self, rule: QuadratureRule) -> int:
        """Return the number of nodes per panel under `rule`."""
        panel_count = len(self.edges) - 1
        base_node_count = max(self.min_node_count, math.ceil(DEFAULT_NODE_COUNT / panel_count))
        return math.ceil(base_node_count * rule.node_multiplier)

    def compute_nodes(self, left: np.ndarray, right: np.ndarray, rule: QuadratureRule) -> tuple[np.ndarray, np.ndarray]:
        """Return nodes and weights, shaped (node, interval), for intervals [left, right] that lie within one panel.

        In the first panel a rule of 8 or more nodes uses a power substitution, which weakens the singularity that
        a hazard such as the Weibull can have at time 0.
        """
        node_count = self.count_nodes(rule) * (1 if rule.half_index is None else 2)
        first_panel_power = min(math.isqrt(node_count), 8) if node_count >= 8 else 1
        power = np.where(right <= self.edges[1], first_panel_power, 1)
        return compute_gauss_legendre(left, right, node_count, power, rule.half_index)

    def find_full_panel_bounds(self, start: np.ndarray, stop: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the times at which the complete panels inside each interval [start, stop] begin and end.

        The panel that contains `stop` never counts as complete. The two times are equal if no panel is complete.
        """
        stop_panel_index = np.maximum(np.searchsorted(self.edges[:-1], stop) - 1, 0)
        upper_bound = np.clip(self.edges[stop_panel_index], start, stop)
        first_edge = self.edges[np.searchsorted(self.edges[:-1], start)]
        lower_bound = np.minimum(np.maximum(first_edge, start), upper_bound)
        return lower_bound, upper_bound


def build_integration_matrix(node_count: int) -> np.ndarray:
    """Build the matrix that maps an integrand's weighted values at Gauss-Legendre nodes to its integral up to each."""
    legendre = np.polynomial.legendre
    nodes, weights = legendre.leggauss(node_count)
    lagrange_coefficients = np.linalg.inv(legendre.legvander(nodes, node_count - 1))
    return legendre.legval(nodes, legendre.legint(lagrange_coefficients, lbnd=-1)).T / weights


def compute_gauss_hermite(node_count: int, dimension_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Compute the tensor-product Gauss-Hermite rule for N(0, I), with `node_count` nodes per dimension.

    Returns:
        The points, shaped (point, dimension), and their normalized log weights.
    """
    nodes, weights = np.polynomial.hermite_e.hermegauss(node_count)
    grid_shape = (node_count,) * dimension_count
    node_indices = np.indices(grid_shape).reshape(dimension_count, node_count**dimension_count).T
    return nodes[node_indices], np.log(weights / weights.sum())[node_indices].sum(axis=1)
