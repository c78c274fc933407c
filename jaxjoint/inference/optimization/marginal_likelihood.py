"""The marginal likelihood, computed as each subject's importance weight averaged over z ~ N(0, I).

The weight is constant in the conjugate directions of z, on which no non-Gaussian term depends, so those are
integrated exactly. Up to four non-conjugate directions use a Gauss-Hermite product rule. More use antithetic Sobol
points with an independent digital shift for each subject, so that the errors cancel over the cohort. Sobol points are
also used if a hazard has a kink, because Gauss-Hermite rules then converge very slowly. Where a transformation of an
association is undefined, the weight is 0, as it is in the sampler.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int, UInt32

from jaxjoint.backend.devices import to_host
from jaxjoint.backend.threads import map_in_threads
from jaxjoint.design.associations.breakpoints import has_restricted_domain
from jaxjoint.inference.gradients import compute_gradient
from jaxjoint.inference.log_density import BlockContext, allocate_subject_stack, compute_entry_terms, map_reduce_target
from jaxjoint.inference.optimization.laplace import LaplaceApproximation
from jaxjoint.inference.optimization.objective import Objective
from jaxjoint.inference.problem import Problem
from jaxjoint.inference.target import EffectStack, GlobalTerms, Target, compute_global_terms
from jaxjoint.kernel.parameters import Theta
from jaxjoint.numerics import collectives
from jaxjoint.numerics.pytree import Array
from jaxjoint.numerics.quadrature import compute_gauss_hermite
from jaxjoint.numerics.special import normal_quantile

MAX_INTEGRATION_NODE_COUNT = 2**13
_MAX_PRODUCT_RULE_DIMENSION = 4
_MAX_EVALUATION_COUNT = 5e7
"""The number of subjects times nodes above which `integrate_to_tolerance` tries no rule after the first two."""
MIN_LARGE_COHORT_SIZE = 15_000
"""The number of subjects from which a cheaper approximation, with its check, saves time."""
_MIN_BLOCKS_PER_THREAD = 16
_MAX_RANGE_COUNT = 8


class IntegrationRule(NamedTuple):
    """A rule for integrating over the non-conjugate directions of z.

    The arrays are padded to `MAX_INTEGRATION_NODE_COUNT` nodes, so that a finer rule needs no recompilation.

    Attributes:
        node_count: the number of nodes, excluding padding.
        points: values of z, or Sobol points as 32-bit integers, shaped (node, dimension).
        log_weight: the logarithm of each node's weight.
        digital_shifts: the bits that are XORed with the Sobol points for each subject, or None for Gauss-Hermite.
    """

    node_count: Int[Array, ""]
    points: Array
    log_weight: Float[Array, " node"]
    digital_shifts: UInt32[Array, "block dimension subject"] | None


class MarginalIntegral(NamedTuple):
    """The result of integrating out the random effects at one theta.

    Attributes:
        log_density: the unnormalized log marginal posterior of theta.
        gradient: the gradient of `log_density`. It is valid only if it was requested.
        log_likelihood: each subject's marginal log-likelihood.
        effect_mean: the mean of b given theta.
        effect_variance: the variance of b given theta, excluding that from the conjugate directions of z.
    """

    log_density: Float[Array, ""]
    gradient: Theta
    log_likelihood: Float[Array, "block subject"]
    effect_mean: EffectStack
    effect_variance: EffectStack


def iterate_integration_rules(problem: Problem, *, allows_axis_rule: bool = True) -> Iterator[IntegrationRule]:
    """Yield successively finer integration rules for `problem`, on its devices.

    If `allows_axis_rule`, a large cohort's first rule has only two points on each axis, and is exact for cubics.
    """
    dimension = len(problem.target.nonconjugate_effect_indices)
    if dimension > _MAX_PRODUCT_RULE_DIMENSION or (dimension and problem.is_nonsmooth):
        yield from _iterate_sobol_rules(problem, dimension)
        return
    # The difference from the next rule estimates a rule's error well only if the next has about twice the nodes in all.
    node_counts = [3, 7, 15, 31, 63, 105] if dimension == 1 else [3, 5, 7, 9, 13, 19, 29, 45, 69, 105]
    if allows_axis_rule and dimension > 1 and problem.total_subject_count >= MIN_LARGE_COHORT_SIZE:
        axis_points = np.sqrt(dimension) * np.vstack([np.eye(dimension), -np.eye(dimension)])
        yield _build_padded_rule(problem, axis_points, np.full(2 * dimension, -np.log(2 * dimension)))
        if dimension == 3:  # On each axis it is then the 3-point rule, which therefore cannot reveal its error.
            node_counts.remove(3)
    for nodes_per_dimension in node_counts:
        if nodes_per_dimension**dimension <= MAX_INTEGRATION_NODE_COUNT:
            yield _build_padded_rule(problem, *compute_gauss_hermite(nodes_per_dimension, dimension))


def _iterate_sobol_rules(problem: Problem, dimension: int) -> Iterator[IntegrationRule]:
    """Yield antithetic Sobol rules with 32, 64, 128, ... nodes, which all have the same digital shifts."""
    from scipy.stats import qmc

    rng = np.random.default_rng(0)
    sobol = qmc.Sobol(dimension, bits=32, rng=rng)
    points = (sobol.random(MAX_INTEGRATION_NODE_COUNT // 2) * 2**32).astype(np.uint32)
    points = np.stack([points, ~points], axis=1).reshape(MAX_INTEGRATION_NODE_COUNT, dimension)
    local_rng = collectives.get_local_rng(rng)
    digital_shifts = problem.layout.scatter_to_devices(
        local_rng.integers(2**32, size=(dimension, problem.layout.subject_count), dtype=np.uint32)
    )
    for node_count in 2 ** np.arange(5, MAX_INTEGRATION_NODE_COUNT.bit_length()):
        yield _build_padded_rule(problem, points[:node_count], np.full(node_count, -np.log(node_count)), digital_shifts)


def _build_padded_rule(
    problem: Problem, points: np.ndarray, log_weight: np.ndarray, digital_shifts: Array | None = None
) -> IntegrationRule:
    """Pad a rule and replicate it on the devices. `digital_shifts` must already be sharded."""
    padding = MAX_INTEGRATION_NODE_COUNT - len(points)
    rule = IntegrationRule(
        node_count=np.int64(len(points)),
        points=np.pad(points, [(0, padding), (0, 0)]),
        log_weight=np.pad(log_weight, (0, padding)),
        digital_shifts=None,
    )
    return problem.layout.devices.replicate_arrays(rule)._replace(digital_shifts=digital_shifts)


def integrate_random_effects(
    target: Target, rule: IntegrationRule, theta: Theta, with_gradient: Array
) -> MarginalIntegral:
    """Integrate out every subject's random effects at `theta`.

    Args:
        target: the whitened posterior.
        rule: the rule for the non-conjugate directions of z.
        theta: the unconstrained parameters.
        with_gradient: a boolean scalar, which may be traced. If true, a second pass over the nodes computes the
            gradient.
    """
    global_terms, global_terms_vjp = jax.vjp(partial(compute_global_terms, target), theta)
    effect_count, block_size = target.approximation.linear_term.shape[1:]
    conjugate_count = effect_count - len(target.nonconjugate_effect_indices)
    is_domain_restricted = any(
        has_restricted_domain(transformation)
        for hazard in target.kernel.hazards
        for transformation in hazard.transformations
    )

    def integrate_block(
        block: BlockContext, replicated: tuple[GlobalTerms, IntegrationRule, Array], digital_shifts: Array | None
    ) -> tuple[GlobalTerms, Any]:
        global_terms, rule, with_gradient = replicated

        def evaluate_node(node_index: Array, global_terms: GlobalTerms) -> tuple[Array, Array]:
            """Return the logarithm of one node's contribution to each subject's integral, and b at that node."""
            z = rule.points[node_index][:, None]
            if digital_shifts is not None:
                z = normal_quantile(((z ^ digital_shifts).astype(float) + 0.5) / 2**32)
            z = jnp.pad(jnp.broadcast_to(z, (len(z), block_size)), [(conjugate_count, 0), (0, 0)])
            is_outside_domain: Any = False
            if is_domain_restricted:
                is_outside_domain = ~jnp.isfinite(block.compute_log_weights(lax.stop_gradient(global_terms), z)[0])
            # The input z is masked too, because masking only the result would leave NaN gradients.
            log_weight, b = block.compute_log_weights(global_terms, jnp.where(is_outside_domain, 0, z))
            return jnp.where(is_outside_domain, -jnp.inf, log_weight + rule.log_weight[node_index]), b

        def accumulate_moments(node_index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            """Add one node to a streaming log-sum-exp and to the weighted Welford moments of b."""
            max_log_weight, total_weight, mean, sum_squared_deviations = carry
            log_weight, b = evaluate_node(node_index, global_terms)
            new_max_log_weight = jnp.maximum(max_log_weight, log_weight)
            rescaling = jnp.exp(max_log_weight - new_max_log_weight)
            weight = jnp.exp(log_weight - new_max_log_weight)
            total_weight = total_weight * rescaling + weight
            deviation = b - mean
            fraction = weight / jnp.maximum(total_weight, 1e-300)
            mean = mean + deviation * fraction
            sum_squared_deviations = sum_squared_deviations * rescaling
            sum_squared_deviations += deviation * deviation * weight * (1 - fraction)
            return new_max_log_weight, total_weight, mean, sum_squared_deviations

        zeros = jnp.zeros((effect_count, block_size))
        initial_carry = jnp.full(block_size, -1e300), jnp.zeros(block_size), zeros, zeros
        max_log_weight, total_weight, mean, sum_squared_deviations = lax.fori_loop(
            np.int64(0), rule.node_count, accumulate_moments, initial_carry
        )
        log_likelihood = jnp.where(block.data[0].is_valid, max_log_weight + jnp.log(total_weight), 0)

        def accumulate_gradient(node_index: Array, gradient: GlobalTerms) -> GlobalTerms:
            log_weight, node_vjp, _ = jax.vjp(partial(evaluate_node, node_index), global_terms, has_aux=True)
            (node_gradient,) = node_vjp(jnp.exp(log_weight - log_likelihood))
            return jax.tree.map(jnp.add, gradient, node_gradient)

        gradient_node_count = rule.node_count * with_gradient  # The loop is empty unless `with_gradient` is true.
        block_gradient = lax.fori_loop(
            np.int64(0), gradient_node_count, accumulate_gradient, jax.tree.map(jnp.zeros_like, global_terms)
        )
        return block_gradient, (log_likelihood, mean, sum_squared_deviations / total_weight)

    entry_gradient, entry_log_factor = compute_entry_terms(target, global_terms, with_gradient=True)
    replicated = global_terms, rule._replace(digital_shifts=None), with_gradient
    effect_template = target.approximation.linear_term
    output_template = global_terms, (allocate_subject_stack(target), effect_template, effect_template)
    integral_gradient, (log_integral, effect_mean, effect_variance) = map_reduce_target(
        target, integrate_block, replicated, rule.digital_shifts, output_template
    )
    log_likelihood = log_integral + entry_log_factor
    (gradient,) = global_terms_vjp(jax.tree.map(jnp.add, entry_gradient, integral_gradient))
    return MarginalIntegral(
        log_density=global_terms.log_prior + log_likelihood.sum(),
        gradient=gradient,
        log_likelihood=log_likelihood,
        effect_mean=effect_mean,
        effect_variance=effect_variance,
    )


def _sum_over_block_ranges[Result](problem: Problem, function: Callable[[Target], Result]) -> Result:
    """Return `function(problem.target)`, a pytree of host arrays that are a constant plus a sum over the blocks.

    For a large cohort on one CPU device, threads each evaluate a range of blocks. The ranges do not depend on the
    number of cores, so neither do the rounding errors.
    """
    layout = problem.layout
    range_count = min(layout.block_count // _MIN_BLOCKS_PER_THREAD, _MAX_RANGE_COUNT) // 2 * 2
    if not range_count or layout.devices.device_count > 1 or layout.devices.is_accelerator:
        return function(problem.target)
    boundaries = np.linspace(0, layout.block_count, range_count + 1).astype(np.int64)
    constant = function(problem.replace_target(blocks_per_shard=np.int64(0)).target)
    targets = [
        problem.replace_target(first_block=start, blocks_per_shard=stop).target for start, stop in pairwise(boundaries)
    ]
    with np.errstate(invalid="ignore", over="ignore"):
        return jax.tree.map(
            lambda base, *terms: sum(terms) - (range_count - 1) * base, constant, *map_in_threads(function, targets)
        )


def build_marginal_objective(problem: Problem, rule: IntegrationRule) -> Objective:
    """Return the function that computes the log marginal posterior of theta and its gradient under `rule`."""

    def differentiate_range(theta: np.ndarray, target: Target) -> tuple[float, np.ndarray]:
        integral = problem.jit_function(integrate_random_effects)(target, rule, theta, np.True_)
        return float(integral.log_density), np.asarray(integral.gradient)

    @lru_cache(maxsize=4)  # The search often repeats a point.
    def compute_value_and_gradient(theta_bytes: bytes) -> tuple[float, np.ndarray]:
        return _sum_over_block_ranges(problem, partial(differentiate_range, np.frombuffer(theta_bytes)))

    return lambda theta: compute_value_and_gradient(np.asarray(theta, float).tobytes())


class RuleEvaluation(NamedTuple):
    """An integration rule, evaluated at the mean of a Laplace approximation.

    Attributes:
        integration_rule: the rule.
        objective: the log marginal posterior under the rule.
        gradient: its gradient.
        integration_error: the largest change in any estimate, in posterior SDs, that the next finer rule would cause.
    """

    integration_rule: IntegrationRule
    objective: Objective
    gradient: np.ndarray
    integration_error: float


def evaluate_integration_rules(laplace: LaplaceApproximation) -> Iterator[RuleEvaluation]:
    """Lazily evaluate successively finer rules at `laplace.theta`. The finest has the error of its predecessor."""

    def evaluate_rule(rule: IntegrationRule) -> RuleEvaluation:
        objective = build_marginal_objective(laplace.problem, rule)
        return RuleEvaluation(rule, objective, objective(laplace.theta)[1], integration_error=np.inf)

    correlation_factor = laplace.compute_constrained_covariance_factor()
    correlation_factor /= np.maximum(np.linalg.norm(correlation_factor, axis=1, keepdims=True), 1e-300)
    for evaluation, finer in pairwise(map(evaluate_rule, iterate_integration_rules(laplace.problem))):
        whitened_step = (finer.gradient - evaluation.gradient) @ laplace.covariance_factor
        integration_error = float(np.max(np.abs(correlation_factor @ whitened_step)))
        yield evaluation._replace(integration_error=integration_error)
    yield finer._replace(integration_error=integration_error)


def select_integration_rule(evaluations: Iterable[RuleEvaluation], tolerance: float) -> RuleEvaluation:
    """Return the first of `evaluations` whose error is at most `tolerance` posterior SDs, or else the last."""
    for evaluation in evaluations:
        if evaluation.integration_error <= tolerance:
            break
    return evaluation


def integrate_to_tolerance(
    problem: Problem, theta: np.ndarray, tolerance: float = 1e-3
) -> tuple[MarginalIntegral, float, np.ndarray]:
    """Integrate with finer rules until the subjects' log-likelihoods converge, or the next rule is too expensive.

    Args:
        problem: the whitened problem.
        theta: the unconstrained parameters.
        tolerance: the bound on the change in the total log-likelihood between successive rules. The bound for each
            subject is `tolerance / 100 * sqrt(problem.total_subject_count)`.

    Returns:
        The integral under the last rule, on the host and without a valid gradient; the last absolute change in the
        total log-likelihood; and that in each subject's log-likelihood, shaped (subject,).
    """

    def integrate_range(rule: IntegrationRule, target: Target) -> MarginalIntegral:
        return jax.tree.map(to_host, problem.jit_function(integrate_random_effects)(target, rule, theta, np.False_))

    previous_integral = None
    total_error = np.inf
    subject_errors = np.full(problem.layout.subject_count, np.inf)
    for rule_index, rule in enumerate(iterate_integration_rules(problem, allows_axis_rule=False)):
        if rule_index > 1 and int(rule.node_count) * problem.total_subject_count > _MAX_EVALUATION_COUNT:
            break
        integral = _sum_over_block_ranges(problem, partial(integrate_range, rule))
        if previous_integral is not None:
            with np.errstate(invalid="ignore"):
                changes = problem.layout.gather(integral.log_likelihood - previous_integral.log_likelihood)
                total_error = float(np.abs(collectives.all_reduce_sum(changes.sum())))
                subject_errors = np.abs(changes)
        previous_integral = integral
        if total_error < tolerance:
            max_subject_error = collectives.all_reduce_max(subject_errors.max())
            if max_subject_error < tolerance / 100 * np.sqrt(problem.total_subject_count):
                break
    assert previous_integral is not None
    return previous_integral, total_error, subject_errors


def compute_effect_moments(
    problem: Problem, theta: np.ndarray, integral: MarginalIntegral
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and SD of b given `theta`, both shaped (effect, subject).

    The variance in `integral` covers only the non-conjugate directions of z. Each conjugate direction adds the square
    of the change in b for a unit step in that direction.
    """
    effect_count = problem.design.layout.effect_count
    conjugate_count = effect_count - len(problem.target.nonconjugate_effect_indices)
    zero_and_unit_vectors = np.eye(effect_count + 1, effect_count, -1)[: 1 + conjugate_count]
    central_b, *displaced_bs = (
        to_host(compute_gradient(problem, theta, problem.broadcast_latent(z)).subject_terms.b)
        for z in zero_and_unit_vectors
    )
    variance = reduce(np.add, ((b - central_b) ** 2 for b in displaced_bs), np.asarray(integral.effect_variance))
    return problem.layout.gather(integral.effect_mean), np.sqrt(problem.layout.gather(variance))
