"""A GPU gives the CPU's density, gradient and posterior. `make test-gpu` runs these."""

import jax
import numpy as np
import pytest
from scenarios import SCENARIOS
from support.cohorts import assert_same_posterior

from jaxjoint import fitting
from jaxjoint.backend.devices import Devices
from jaxjoint.inference.gradients import compute_gradient

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def skip_without_gpu():
    if jax.default_backend() == "cpu":
        pytest.skip("JAX sees no GPU here, so nothing was compared.")


def evaluate_density_and_gradient(scenario, tables, devices):
    with jax.enable_x64(True):
        problem = fitting.prepare_task(scenario.model, tables, Devices.from_argument(devices)).build_problem(0)
        rng = np.random.default_rng(0)
        theta = 0.1 * rng.standard_normal(len(problem.design.labels))
        z = rng.standard_normal((problem.design.layout.effect_count, problem.layout.subject_count))
        result = compute_gradient(problem, theta, problem.layout.scatter_to_devices(z))
        effect_gradient = problem.layout.gather(result.subject_terms.effect_gradient)
        return float(result.log_density), np.asarray(result.theta_gradient), effect_gradient


@pytest.mark.parametrize("name", ["gaussian", "bernoulli", "ordinal", "interval", "multi_state", "centres"])
def test_density_and_gradient_match_cpu(name):
    tables = SCENARIOS[name].cohort(3_000)
    gpu_results, cpu_results = (
        evaluate_density_and_gradient(SCENARIOS[name], tables, devices) for devices in (None, jax.devices("cpu")[:1])
    )
    for actual, expected in zip(gpu_results, cpu_results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9 * np.abs(expected).max())


def test_posterior_and_mode_match_cpu():
    model = SCENARIOS["gaussian"].model
    tables = SCENARIOS["gaussian"].cohort(5_000)
    cpu_devices = jax.devices("cpu")[:1]
    fit, expected = (model.sample(*tables, seed=1, progress=False, devices=devices) for devices in (None, cpu_devices))
    assert (fit.device, expected.device) == (jax.devices()[0].device_kind.replace("cpu", "CPU"), "CPU")
    assert_same_posterior(fit, expected)
    mode, expected = (model.optimize(*tables, devices=devices).summary() for devices in (None, cpu_devices))
    assert ((mode - expected)["estimate"] / expected["sd"]).abs().max() < 0.02
