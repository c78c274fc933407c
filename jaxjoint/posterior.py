"""The posterior density of a model given a cohort, for evaluation without a fit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxjoint.backend.precision import with_float64
from jaxjoint.data.identifiers import argsort_ids
from jaxjoint.data.summary import DataSummary, format_data_summary
from jaxjoint.errors import ModelError, format_section
from jaxjoint.evaluation.audit import Audit, run_audit
from jaxjoint.inference.log_density import evaluate_log_density
from jaxjoint.inference.optimization import marginal_likelihood
from jaxjoint.inference.optimization.laplace import QUADRATURE_TOLERANCE, LaplaceApproximation, find_mode
from jaxjoint.inference.optimization.refinement import compute_log_likelihoods
from jaxjoint.inference.problem import Problem
from jaxjoint.kernel import factors
from jaxjoint.kernel.parameters import constrain_parameters, flatten_constrained
from jaxjoint.numerics.jit import jit
from jaxjoint.numerics.quadrature import QuadratureRule
from jaxjoint.reporting import text
from jaxjoint.spec.model import ParameterLabel, Specification

_FINE_QUADRATURE = QuadratureRule(4)
"""The rule for arbitrary parameter values, at which no fit has shown that a coarser rule is accurate enough."""


@dataclass(frozen=True)
class Factors:
    """The logarithms of the kernel's four factors. Each array has one value per subject, in sorted id order."""

    longitudinal: np.ndarray
    survival: np.ndarray
    random_effects: np.ndarray
    prior: float


@jit
def _compute_log_factors(
    kernel: factors.Kernel, blocks: factors.Block, theta: jax.Array, b: jax.Array
) -> tuple[Any, jax.Array]:
    """Return the stacks of the longitudinal, survival and random-effects log factors, and the log prior."""
    shared_terms = factors.precompute_terms(kernel, theta)

    def compute_block_factors(block_inputs: tuple[jax.Array, factors.Block]) -> tuple[jax.Array, ...]:
        block_effects, block = block_inputs
        return (
            factors.compute_longitudinal_factor(kernel, shared_terms, block_effects, block),
            factors.compute_survival_factor(kernel, shared_terms, block_effects, block),
            factors.compute_random_effects_factor(shared_terms, block_effects),
        )

    return jax.lax.map(compute_block_factors, (b, blocks)), shared_terms.parameters.log_prior


class Posterior:
    """The posterior of a model given its data, as returned by `JointModel.posterior`.

    A *position* is `{"theta": [parameter], "z": [subject, effect]}`, which holds the unconstrained parameters and the
    whitened random effects. The random effects in the data's units are called b. The methods that take a position are
    pure JAX functions, and require float64 to be enabled.
    """

    def __init__(self, model: Specification, problem: Problem) -> None:
        self._model = model
        self._problem = problem
        self._id_order = argsort_ids(problem.cohort.ids)

    def __repr__(self) -> str:
        data_summary = DataSummary.from_cohort(self._problem.cohort)
        data_section = format_section("Posterior given", format_data_summary(data_summary))
        return f"{data_section}\n{text.format_priors(self._problem.design)}"

    @property
    def labels(self) -> list[ParameterLabel]:
        """The (submodel, term) labels of the parameters."""
        return list(self._problem.design.labels)

    @property
    def effects(self) -> list[ParameterLabel]:
        """The (submodel, term) labels of the columns of b."""
        return self._problem.design.effect_labels

    @property
    def ids(self) -> list[Any]:
        """The subject ids of the rows of b, in sorted order."""
        return self._problem.cohort.ids[self._id_order].tolist()

    @cached_property
    def _fine_quadrature_problem(self) -> Problem:
        return self._problem.with_quadrature(_FINE_QUADRATURE)

    @cached_property
    def _laplace_approximation(self) -> LaplaceApproximation:
        self._problem.design.check_continuity()
        # The first access may occur while the user's `jit` is tracing, so force eager evaluation.
        with jax.enable_x64(True), jax.core.eval_context():
            return find_mode(self._problem).refine_quadrature()[0]

    @cached_property
    def _integration_rule(self) -> marginal_likelihood.IntegrationRule:
        """The rule that integrates over the random effects in `marginal_log_density`."""
        with jax.core.eval_context():
            evaluations = marginal_likelihood.evaluate_integration_rules(self._laplace_approximation)
            return marginal_likelihood.select_integration_rule(evaluations, QUADRATURE_TOLERANCE / 50).integration_rule

    def _scatter_effects(self, effects: Any, xp: Any) -> Any:
        """Convert `effects`, shaped (subject, effect) in sorted id order, to a stack in the array namespace `xp`."""
        expected_shape = (len(self._id_order), len(self.effects))
        if effects.shape != expected_shape:
            raise ModelError(
                f"The random effects must have shape {expected_shape}, (subject, effect), not {effects.shape}."
            )
        return self._problem.layout.scatter(effects[np.argsort(self._id_order)].T, xp)

    def _gather_subjects(self, stack: Any, xp: Any = np) -> Any:
        """Convert a stack to an array with one row per subject, in sorted id order."""
        return self._problem.layout.gather(stack, xp).T[self._id_order]

    @with_float64
    def factors(self, params: Mapping[ParameterLabel, float], b: Any) -> Factors:
        """Evaluate the logarithms of the kernel's four factors, including all normalising constants.

        Args:
            params: a value for each of `labels`, in the data's units.
            b: the random effects, shaped (subject, effect).
        """
        theta = self._problem.design.unconstrain_params(params)
        target = self._fine_quadrature_problem.target
        effect_stack = self._scatter_effects(np.asarray(b, float), np)
        factor_stacks, log_prior = _compute_log_factors(target.kernel, target.blocks, theta, effect_stack)
        longitudinal, survival, random_effects = map(self._gather_subjects, factor_stacks)
        return Factors(longitudinal, survival, random_effects, float(log_prior))

    @with_float64
    def marginal_log_likelihood(self, params: Mapping[ParameterLabel, float]) -> np.ndarray:
        """Return each subject's log-likelihood at `params`, with b integrated out of its three factors' product."""
        theta = self._problem.design.unconstrain_params(params)
        return compute_log_likelihoods(self._fine_quadrature_problem, theta)[self._id_order]

    @property
    def initial_position(self) -> dict[str, np.ndarray]:
        """A position in the bulk of the posterior."""
        theta = self._laplace_approximation.theta.copy()
        return {"theta": theta, "z": np.zeros((len(self._id_order), len(self.effects)))}

    def log_density(self, position: Mapping[str, Any]) -> jax.Array:
        """Return the log posterior density at `position`, up to an additive constant, the log evidence."""
        _require_float64()
        target = self._laplace_approximation.problem.target

        def compute_value_and_gradients(theta: jax.Array, z: jax.Array) -> tuple[jax.Array, Any]:
            result = _evaluate_log_density(target, theta, self._scatter_effects(z, jnp))
            z_gradient = self._gather_subjects(result.subject_terms.z_gradient, jnp)
            return result.log_density, (result.theta_gradient, z_gradient)

        theta = jnp.asarray(position["theta"], float)
        z = jnp.asarray(position["z"], float)
        # The target's density is relative to the standard normal density of z.
        relative_log_density = _make_custom_jvp(compute_value_and_gradients)(theta, z)
        return relative_log_density + factors.standard_normal_log_prob(z.T).sum()

    def marginal_log_density(self, position: Any) -> jax.Array:
        """Return the log posterior density of theta, with b integrated out. Pass a position or theta alone."""
        _require_float64()
        target = self._laplace_approximation.problem.target
        integration_rule = self._integration_rule

        def compute_value_and_gradients(theta: jax.Array) -> tuple[jax.Array, Any]:
            integral = _integrate_random_effects(target, integration_rule, theta, np.True_)
            return integral.log_density, (integral.gradient,)

        return _make_custom_jvp(compute_value_and_gradients)(_get_theta(position))

    def constrain(self, position: Any) -> dict[ParameterLabel, jax.Array]:
        """Convert theta to labelled parameter values in the data's units. Pass a position or theta alone."""
        _require_float64()
        transform = self._problem.parameter_transform
        if transform.hierarchy is not None:
            transform = self._laplace_approximation.problem.parameter_transform
        values = flatten_constrained(transform, constrain_parameters(transform, _get_theta(position)))
        return dict(zip(self.labels, values, strict=True))

    def random_effects(self, position: Mapping[str, Any]) -> jax.Array:
        """Return the random effects b at `position`, shaped (subject, effect)."""
        _require_float64()
        z = self._scatter_effects(jnp.asarray(position["z"], float), jnp)
        evaluation = _evaluate_log_density(self._laplace_approximation.problem.target, _get_theta(position), z)
        return self._gather_subjects(evaluation.subject_terms.b, jnp)

    @with_float64
    def audit(self) -> Audit:
        """Check how the data were encoded for the kernel. Print the result to read the report."""
        return run_audit(self._model, self._laplace_approximation)


_evaluate_log_density = jit(evaluate_log_density)
_integrate_random_effects = jit(marginal_likelihood.integrate_random_effects)


def _get_theta(position: Any) -> jax.Array:
    """Return theta as a float array, given a position or theta itself."""
    return jnp.asarray(position["theta"] if isinstance(position, Mapping) else position, float)


def _require_float64() -> None:
    if jnp.result_type(float) != jnp.float64:
        raise RuntimeError(
            "This needs float64, which JAX would silently truncate. Call it, and any jit around it, inside "
            "`with jax.enable_x64(True):`, or first run jax.config.update('jax_enable_x64', True)."
        )


def _make_custom_jvp(value_and_gradients_fn: Callable[..., tuple[jax.Array, Any]]) -> Callable[..., jax.Array]:
    """Return a differentiable scalar function, given one that returns the value and a gradient for each argument."""
    function = jax.custom_jvp(lambda *args: value_and_gradients_fn(*args)[0])

    @function.defjvp
    def compute_jvp(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        value, gradients = value_and_gradients_fn(*primals)
        output_tangent = sum(jnp.sum(gradient * tangent) for gradient, tangent in zip(gradients, tangents, strict=True))
        return value, output_tangent  # type: ignore[return-value]

    return function
