"""The initialization of JAX's distributed runtime by `--cluster`, with a mocked environment and coordinator."""

import os
import sys
from unittest.mock import Mock

import jax
import pytest
from jax._src import distributed, xla_bridge

import jaxjoint as jj
from jaxjoint.cli.commands import _join_cluster


def build_slurm_environment(task_count, node_count, local_rank):
    return {
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_NTASKS": str(task_count),
        "SLURM_STEP_NUM_NODES": str(node_count),
        "SLURM_PROCID": "1",
        "SLURM_LOCALID": str(local_rank),
    }


def build_open_mpi_environment(local_task_count, local_rank, major_version=4):
    launcher = {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1"} if major_version < 5 else {}
    return launcher | {
        "OMPI_COMM_WORLD_SIZE": "4",
        "OMPI_COMM_WORLD_RANK": "1",
        "OMPI_COMM_WORLD_LOCAL_SIZE": str(local_task_count),
        "OMPI_COMM_WORLD_LOCAL_RANK": str(local_rank),
    }


@pytest.fixture
def join_cluster(monkeypatch):
    """Return a function that runs JAX's cluster detection in an environment, and returns the visible GPUs."""
    options = {"jax_cuda_visible_devices": "all"}
    monkeypatch.setattr(jax.config, "update", options.__setitem__)
    monkeypatch.setattr(distributed.config, "update", options.__setitem__)
    monkeypatch.setattr(distributed, "_jax", Mock())  # This module opens the sockets.
    monkeypatch.setattr(distributed, "global_state", distributed.State())
    monkeypatch.setattr(xla_bridge, "backends_are_initialized", lambda: False)

    def join_in_environment(environment):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", environment)
            _join_cluster()
        return options["jax_cuda_visible_devices"]

    return join_in_environment


@pytest.mark.parametrize(
    ("environment", "expected_gpus"),
    [
        (build_slurm_environment(2, 2, 0), "all"),
        (build_slurm_environment(4, 2, 0), "0"),
        (build_slurm_environment(4, 2, 1), "1"),
        (build_slurm_environment(2, 2, 0) | {"JAX_LOCAL_DEVICE_IDS": "2,3"}, "2,3"),
        (build_open_mpi_environment(1, 0), "all"),
        (build_open_mpi_environment(2, 1), "1"),
        (build_open_mpi_environment(2, 1) | build_slurm_environment(2, 2, 0), "1"),
    ],
)
def test_task_uses_all_gpus_only_if_alone_on_its_node(join_cluster, environment, expected_gpus):
    assert join_cluster(environment) == expected_gpus


def test_open_mpi_5_without_mpi4py_raises_model_error(join_cluster, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(jj.ModelError, match="pip install mpi4py"):
        join_cluster(build_open_mpi_environment(1, 0, major_version=5))
