"""The sampler's coordinates, trajectories and random keys."""

from collections import namedtuple
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from jaxjoint.inference.mcmc.hmc import Refinement
from jaxjoint.inference.mcmc.preconditioner import Preconditioner
from jaxjoint.numerics.random_bits import wrap_prng_key

pytestmark = pytest.mark.unoptimized

IntegratorState = namedtuple("IntegratorState", "position momentum logdensity")


@given(st.integers(0, 2**32))
@settings(max_examples=25, derandomize=True, deadline=None)
def test_log_jacobian_gradient_and_inverse_are_consistent(seed):
    rng = np.random.default_rng(seed)
    center, log_warp_scale, x, theta_gradient, *shear_coefficients = rng.normal(size=(6, 3))
    covariance_factor = np.eye(3) + 0.3 * rng.normal(size=(3, 3))
    shear_projection = rng.permutation([1.3, 0, 0])
    preconditioner = Preconditioner(
        center,
        covariance_factor,
        np.exp(log_warp_scale),
        rng.uniform(0.05, 1, (3, 3)),
        shear_projection,
        np.array(shear_coefficients) * (shear_projection == 0),
    )

    def compute_finite_differences(function):
        return np.array([function(x + step) - function(x - step) for step in 1e-6 * np.eye(3)]) / 2e-6

    determinant_ratio = np.linalg.det(compute_finite_differences(preconditioner.to_theta)) / np.linalg.det(
        preconditioner.covariance_factor
    )
    assert preconditioner.compute_log_jacobian(x) == pytest.approx(np.log(determinant_ratio), abs=1e-6)
    expected = compute_finite_differences(
        lambda x: theta_gradient @ preconditioner.to_theta(x) + preconditioner.compute_log_jacobian(x)
    )
    np.testing.assert_allclose(preconditioner.transform_gradient(x, theta_gradient), expected, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(preconditioner.to_position(preconditioner.to_theta(x)), x, atol=1e-9)


def test_warp_normalizes_log_half_normal_and_preserves_other_coordinates():
    rng = np.random.default_rng(0)
    draws = np.column_stack([np.log(np.abs(rng.normal(size=(4_000, 2)))), rng.normal(0, 0.05, 4_000)])
    preconditioner = Preconditioner.from_affine(np.zeros(3), np.eye(3)).fit_to_draws(draws, np.array([0, 2]))
    warped, skewed, _ = preconditioner.to_position(draws).T
    assert stats.kstest(warped, "norm").statistic < 0.025
    assert abs(stats.skew(warped)) < 0.15 < 1.3 < abs(stats.skew(skewed))
    np.testing.assert_array_equal(preconditioner.warp_weights[:, 1:].T, [[1, 0, 0]] * 2)


def test_shear_removes_quadratic_dependence():
    slowest_parameter, noise = np.random.default_rng(0).normal(size=(2, 4_000))
    draws = np.column_stack(
        [3 + slowest_parameter - 0.5 * slowest_parameter**2 + 0.2 * noise, 1 + 2 * slowest_parameter]
    )
    preconditioner = Preconditioner.from_affine(np.zeros(2), np.eye(2)).fit_to_draws(
        draws, np.zeros(0, int), slowest_parameter_index=1
    )
    assert np.corrcoef(preconditioner.to_position(draws)[:, 0], noise)[0, 1] > 0.9
    np.testing.assert_allclose(
        preconditioner.compute_conditional_centers(1, np.array([-1.0, 1, 3])), [[1.5, -1], [3, 1], [3.5, 3]], atol=0.1
    )


def test_refined_trajectories_leave_funnel_distribution_invariant():
    """One transition must preserve the distribution of exact draws, which fails without the reversibility check."""

    def log_density(x):
        return -(x[0] ** 2 + (x[1] * jnp.exp(-1.5 * x[0])) ** 2) / 2 - 1.5 * x[0]

    def integrate_trajectory(position, momentum, step_multiplier):
        def leapfrog(_, state):
            midpoint = state[0] + 0.2 / step_multiplier * state[1]
            momentum = state[1] + 0.4 / step_multiplier * jax.grad(log_density)(midpoint)
            return midpoint + 0.2 / step_multiplier * momentum, momentum

        position, momentum = jax.lax.fori_loop(0, 4 * step_multiplier, leapfrog, (position, momentum))
        return IntegratorState(position, momentum, log_density(position))

    def propose_transition(position, momentum):
        def compute_energy(state):
            return state.momentum @ state.momentum / 2 - state.logdensity

        def run_trial(carry):
            refinement, end = carry
            origin = jax.tree.map(
                partial(jnp.where, refinement.is_backward), end._replace(momentum=-end.momentum), start
            )
            trial = integrate_trajectory(origin.position, origin.momentum, refinement.step_multiplier)
            refinement, is_selected = refinement.record_trial(compute_energy(trial) - compute_energy(origin), 2)
            return refinement, jax.tree.map(partial(jnp.where, is_selected), trial, end)

        start = IntegratorState(position, momentum, log_density(position))
        refinement, end = jax.lax.while_loop(
            lambda carry: ~carry[0].is_finished, run_trial, (Refinement(np.int64(0)), start)
        )
        log_acceptance_ratio = (
            end.logdensity - log_density(position) - (end.momentum @ end.momentum - momentum @ momentum) / 2
        )
        return end.position[0], log_acceptance_ratio, refinement.is_reversible, refinement.relative_gradient_count

    rng = np.random.default_rng(0)
    draw_count = 200_000
    scale, x, *momentum = rng.normal(size=(4, draw_count))
    with jax.enable_x64(True):
        proposals = jax.jit(jax.vmap(propose_transition))(np.c_[scale, x * np.exp(1.5 * scale)], np.transpose(momentum))
    end, log_acceptance_ratio, is_reversible, relative_gradient_count = map(np.asarray, proposals)
    accepted = np.log(rng.random(draw_count)) < log_acceptance_ratio

    def compute_tail_mass_z_score(is_moved):
        change = np.where(is_moved, (end < -1.0).astype(int) - (scale < -1.0), 0)
        return abs(change.mean()) / change.std() * np.sqrt(draw_count)

    assert compute_tail_mass_z_score(accepted & is_reversible) < 3.5 < compute_tail_mass_z_score(accepted)
    assert set(relative_gradient_count) == {1, 1 + 4 + 1, 1 + 4 + 16 + 4, 1 + 4 + 16 + 4 + 1}
    assert np.mean((accepted & is_reversible)[scale < -1.5]) > 0.4  # where no unrefined trajectory is stable


def test_prng_keys_generate_independent_normals_and_uniforms():
    def draw_normals(key):
        normal_key, uniform_key = jax.random.split(wrap_prng_key(key))
        return jax.numpy.append(
            jax.random.normal(normal_key, 3), jax.scipy.special.ndtri(jax.random.uniform(uniform_key))
        )

    with jax.enable_x64(True):
        draws = np.asarray(jax.jit(jax.vmap(draw_normals))(np.arange(20_000, dtype=np.uint64)))
    assert stats.kstest(draws, "norm").pvalue.min() > 0.001
    assert np.abs(np.corrcoef(np.hstack([draws[1:], draws[:-1]]).T) - np.eye(8)).max() < 4 / np.sqrt(len(draws))
