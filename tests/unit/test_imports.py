"""Importing the package has no side effects."""

import gc
import subprocess
import sys

import pandas as pd
import pytest

import jaxjoint as jj

DEVICE_COUNT_SCRIPT = """
import jax, jaxjoint as jj
for name in jj.__all__:
    getattr(jj, name)
jax.config.update("jax_num_cpu_devices", 3)
print(len(jax.devices("cpu")))
"""


def test_device_count_is_configurable_after_importing_public_api():
    result = subprocess.run([sys.executable, "-c", DEVICE_COUNT_SCRIPT], capture_output=True, text=True)
    assert result.stdout.strip() == "3", result.stderr


COMPILATION_LOG_SCRIPT = """
import jax, jaxjoint as jj
compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, fun_name="": "backend_compile" in event and compiled.append(fun_name)
)
markers, events = {"y": "albumin ~ 1 + (1 | id)"}, {"death": "Surv(years, status == 'dead') ~ value(y)"}
jj.JointModel(markers, events, id="id", time="year").sample(*jj.datasets.pbc(), seed=1, draws=20, progress=False)
print(*compiled)
"""


@pytest.mark.integration
def test_first_fit_compiles_the_kernel_once():
    """A module imported during a fit can add JAX configuration options, which invalidates the compilation cache."""
    result = subprocess.run([sys.executable, "-c", COMPILATION_LOG_SCRIPT], capture_output=True, text=True)
    compile_counts = [result.stdout.count(f"jit({name})") for name in ("evaluate_log_density", "advance_chain")]
    assert compile_counts == [0, 1], result


def test_failed_call_restores_gc_threshold():
    original_threshold = gc.get_threshold()
    model = jj.JointModel({"y": "y ~ t + (1 | id)"}, {"death": "Surv(stop, event) ~ value(y)"}, id="id", time="t")
    with pytest.raises(jj.DataError):
        model.optimize(pd.DataFrame(), pd.DataFrame())
    assert gc.get_threshold() == original_threshold
