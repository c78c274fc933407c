"""The selection of the default device, and the check of a device's memory."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.cohorts import build_pbc_model

import jaxjoint as jj
from jaxjoint import fitting
from jaxjoint.backend.devices import Devices
from jaxjoint.backend.threads import map_in_threads
from jaxjoint.inference import memory


def test_default_device_context_applies_in_worker_threads():
    first_device, second_device = jax.devices()
    with jax.default_device(second_device):
        devices = Devices.from_argument(None)
        assert Devices.from_argument([first_device]).local_devices == [first_device]
        assert map_in_threads(lambda size: jnp.zeros(size).device, [1, 2]) == [second_device] * 2
    assert devices.replicate_arrays(np.zeros(1)).device == second_device
    assert Devices().local_devices == [first_device]


@pytest.mark.parametrize("is_platform", [False, True])
def test_default_device_option_accepts_device_or_platform(is_platform):
    expected_device = jax.devices("cpu")[0 if is_platform else 1]
    jax.config.update("jax_default_device", "cpu" if is_platform else expected_device)
    try:
        assert Devices().local_devices == [expected_device]
    finally:
        jax.config.update("jax_default_device", None)


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore::jaxjoint.ConvergenceWarning")
def test_fit_uses_default_device_and_works_outside_its_context():
    tables = jj.datasets.pbc()
    second_device = jax.devices()[1]
    with jax.default_device(second_device):
        fit = build_pbc_model().sample(*tables, seed=1, chains=2, draws=50, progress=False)
        residuals = fit.residuals()
    assert {leaf.device for leaf in jax.tree.leaves(fit.run.chains.problem.target)} == {second_device}
    assert fit.residuals().equals(residuals)
    assert pickle.loads(pickle.dumps(fit)).summary().equals(fit.summary())
    fit.extend(50, progress=False)


def test_device_memory_error_names_preallocation_variable(monkeypatch):
    task = fitting.prepare_task(build_pbc_model(), jj.datasets.pbc(), Devices())
    monkeypatch.setattr(Devices, "is_accelerator", True)
    monkeypatch.setattr(Devices, "memory_limit_bytes", 1)
    with pytest.raises(jj.DataError, match=r"preallocates 75%.* XLA_CLIENT_MEM_FRACTION="):
        memory.check_memory(task, 4)
    monkeypatch.setattr(memory, "get_host_memory_limit", lambda: 1)
    with pytest.raises(jj.DataError, match=r"this machine or job .*devices='all'\.$"):
        memory.check_memory(task, 4)
