"""The arrays in the compiled code have the dtypes and shapes that their annotations state."""

import jax
import numpy as np
import pytest
from jaxtyping import Array, Float
from scenarios import SCENARIOS
from support.shape_checking import list_shape_errors, record_shape_errors

from jaxjoint.backend.devices import Devices
from jaxjoint.fitting import prepare_task
from jaxjoint.inference.log_density import evaluate_log_density
from jaxjoint.numerics.jit import clear_jit_caches

pytestmark = pytest.mark.unoptimized


@pytest.mark.parametrize(
    "name", ["centres", "location_scale", "ordinal", "kink", "strata", "marginal_entry", "interval_competing"]
)
def test_gradient_matches_shape_annotations(name):
    scenario = SCENARIOS[name]
    tables = scenario.cohort(60)
    with jax.enable_x64(True):
        problem = prepare_task(scenario.model, tables, Devices()).build_problem(0)
        theta = np.zeros(len(problem.design.labels))
        clear_jit_caches()  # A cached trace would skip the calls.
        with record_shape_errors("jaxjoint.kernel", "jaxjoint.numerics", "jaxjoint.inference") as (errors, names):
            jax.eval_shape(evaluate_log_density, problem.target, theta, problem.zero_latent)
    assert not errors, "\n".join(sorted(errors))
    assert {"jaxjoint.kernel.survival.compute_log_density", "jaxjoint.numerics.batched_cholesky.unwhiten"} <= names


def test_inconsistent_axis_is_reported():
    annotations = {"x": Float[Array, "node subject"], "y": Float[Array, " subject"]}
    assert not list_shape_errors("f", annotations, {"x": np.zeros((2, 3)), "y": np.zeros(3)})
    assert len(list_shape_errors("f", annotations, {"x": np.zeros((2, 3)), "y": np.zeros(2)})) == 1
