"""The fit is invariant to the block layout, the number of devices and processes, and interruptions."""

import errno
import pickle
import re
import signal
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pandas as pd
import pytest
from support.cohorts import LINEAR_MARKER, assert_same_posterior, configure_sampler, make_model, simulate_trial
from support.paths import ROOT

import jaxjoint as jj
from jaxjoint import fitting
from jaxjoint.backend.batching import BlockLayout
from jaxjoint.backend.devices import Devices
from jaxjoint.inference import checkpoint_state, gradients, initialization, memory, subsampling
from jaxjoint.inference.mcmc import adaptation, chains, sampler
from jaxjoint.io import checkpoints

OPTIONS = {"seed": 1, "draws": 150}


@pytest.fixture(scope="module")
def cohort():
    return simulate_trial(1000)


def sample_cohort(cohort, joint_model=None, **options):
    return (joint_model or make_model()).sample(*cohort[:2], progress=False, **OPTIONS | options)


pytestmark = [
    pytest.mark.integration,
    pytest.mark.filterwarnings("ignore::jaxjoint.ConvergenceWarning"),
    pytest.mark.unoptimized,
]


@pytest.fixture(scope="module")
def fit(cohort):
    return sample_cohort(cohort)


def assert_same_draws(fit, other_fit):
    np.testing.assert_array_equal(fit.result.draws, other_fit.result.draws)
    pd.testing.assert_frame_equal(fit.random_effects(), other_fit.random_effects(), check_exact=True)
    assert fit.diagnostics == other_fit.diagnostics


def start_worker(job, directory, *cluster_arguments):
    return subprocess.Popen(
        [sys.executable, ROOT / "tests/support/worker.py", job, directory, *map(str, cluster_arguments)]
    )


def start_two_workers(job, directory):
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        port = port_socket.getsockname()[1]
    return [start_worker(job, directory, rank, port) for rank in (0, 1)]


def collect_fits(processes, directory):
    try:
        assert [process.wait(300) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
    return [pickle.loads(path.read_bytes()) for path in sorted(directory.glob("fit*.pickle"))]


def kill_after_saves(processes, path, save_count):
    """Kill `processes` after `save_count` saves. Saving takes most of a worker's time, so it is often interrupted."""
    modification_times = set()
    deadline = time.monotonic() + 300
    while len(modification_times) <= save_count and processes[0].poll() is None and time.monotonic() < deadline:
        modification_times.add(path.exists() and path.stat().st_mtime_ns)
        time.sleep(0.003)
    for process in processes:
        process.kill()
    assert processes[0].wait() == -signal.SIGKILL
    assert all(process.wait() for process in processes)


def test_two_devices_match_single_device_draws(cohort, fit, monkeypatch):
    compiled = []
    compile_in_background = gradients.compile_in_background
    monkeypatch.setattr(
        gradients, "compile_in_background", lambda *args: compiled.append(compile_in_background(*args)) or compiled[0]
    )
    other_fit = sample_cohort(cohort, devices="all")
    assert (fit.device, other_fit.device) == ("CPU", "2 CPU devices")
    np.testing.assert_allclose(other_fit.result.draws, fit.result.draws, rtol=0, atol=1e-7)
    pd.testing.assert_frame_equal(other_fit.random_effects(), fit.random_effects(), atol=1e-7)
    collectives = re.findall(
        r"= (.*?) (all-\w+|collective-\w+|reduce-scatter|send)[-\w]*\(", compiled[0].result().as_text()
    )
    assert {kind for _, kind in collectives} == {"all-reduce"}
    shapes = re.findall(r"\[([\d,]+)\]", "".join(shapes for shapes, _ in collectives))
    assert max(np.prod(list(map(int, shape.split(",")))) for shape in shapes) <= len(fit.summary())


@pytest.mark.parametrize("devices", ["gpu", [], ["cpu"], 2])
def test_invalid_devices_are_rejected(cohort, devices):
    with pytest.raises(jj.ModelError, match="devices must be 'all'"):
        sample_cohort(cohort, devices=devices)


def test_accelerator_layout_matches_cpu_posterior(cohort, fit, monkeypatch):
    monkeypatch.setattr(Devices, "is_accelerator", True)
    configure_sampler(monkeypatch, target_call_seconds=1e6)
    calls = []
    run_chains = chains.run_chains
    monkeypatch.setattr(chains, "run_chains", lambda *args: calls.append(args[1][0]) or run_chains(*args))
    other_fit = sample_cohort(cohort)
    assert_same_posterior(other_fit, fit)
    assert len(calls) < other_fit.run.chains._completed_iteration_count / 10
    assert calls[-1].blocks.is_valid.shape == (1, 1008)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(calls[-1]))
    layout = BlockLayout.from_row_counts(np.ones(1_000_000), Devices())
    assert (layout.block_count, layout.shard_capacity) == (5, 5)
    assert layout.block_size * layout.shard_capacity < 1.1e6


def test_two_processes_match_single_process_posterior(cohort, fit, tmp_path, monkeypatch):
    (tmp_path / "job.pickle").write_bytes(pickle.dumps((make_model(), *cohort[:2], OPTIONS)))
    first, second = collect_fits(start_two_workers("sample", tmp_path), tmp_path)
    assert sorted(path.name for path in tmp_path.glob("run*")) == ["run.0-of-2", "run.1-of-2"]
    with pytest.raises(jj.ModelError, match="another number of processes"):
        sample_cohort(cohort, checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(first.result.draws, second.result.draws)
    assert (first.device, first.data_summary.hash) == ("2 CPU devices in 2 processes", fit.data_summary.hash)
    assert "1,000 subjects" in repr(second)
    assert first.design.has_same_parameterization(fit.design)
    # The centering of the baseline's prior is a Monte Carlo estimate, whose sample depends on the partition.
    monkeypatch.setattr(fitting, "fit_design", lambda *_: first.design)
    assert_same_posterior(first, sample_cohort(cohort))
    differences = (first.summary()["estimate"] - fit.summary()["estimate"]) / fit.summary()["sd"]
    assert differences.filter(regex=r"^(?!.*baseline)").abs().max() < 0.25
    effects, expected = pd.concat([second.random_effects(), first.random_effects()]), fit.random_effects()
    assert effects["id"].tolist() == expected["id"].tolist()
    assert np.abs((effects["estimate"].to_numpy() - expected["estimate"]) / expected["sd"]).max() < 0.3
    with pytest.raises(jj.DataError, match=r"needs all 1,000 subjects, and this process holds 700"):
        first.standardize(trt=[0, 1])
    assert first.with_data(*cohort[:2]).get_full_cohort("").ids.size == 1000


@pytest.mark.slow
def test_two_processes_resume_with_identical_draws(cohort, tmp_path):
    (tmp_path / "job.pickle").write_bytes(pickle.dumps((make_model(), *cohort[:2], OPTIONS)))
    uninterrupted = collect_fits(start_two_workers("sample", tmp_path), tmp_path)
    for path in tmp_path.glob("run*"):
        path.unlink()
    for save_count in (2, 5, 9):
        kill_after_saves(start_two_workers("save often", tmp_path), tmp_path / "run.1-of-2", save_count)
    for resumed, expected in zip(
        collect_fits(start_two_workers("sample", tmp_path), tmp_path), uninterrupted, strict=True
    ):
        assert_same_draws(resumed, expected)


def test_two_processes_match_single_process_mode(cohort, tmp_path):
    visits, subjects = cohort[0].assign(w=cohort[0]["y"].round() % 2), cohort[1].assign(site=cohort[1]["id"] // 200)
    markers = {"y": f"{LINEAR_MARKER} + (1 | site)", "w": jj.Marker("w ~ ns(t, 2) + (1 | id)", family="bernoulli")}
    joint_model = make_model(markers, baseline="weibull", priors="flat")
    (tmp_path / "job.pickle").write_bytes(pickle.dumps((joint_model, visits, subjects, {})))
    actual = collect_fits(start_two_workers("optimize", tmp_path), tmp_path)[0]
    expected = joint_model.optimize(visits, subjects)
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, abs=0.02)
    assert ((actual.summary() - expected.summary())["estimate"] / expected.summary()["sd"]).abs().max() < 0.05


def test_run_resumes_with_identical_draws_after_sigkill(cohort, fit, tmp_path):
    (tmp_path / "job.pickle").write_bytes(pickle.dumps((make_model(), *cohort[:2], OPTIONS)))
    for save_count in (4, 9):
        kill_after_saves([start_worker("save often", tmp_path)], tmp_path / "run", save_count)
    assert_same_draws(sample_cohort(cohort, checkpoint=tmp_path / "run"), fit)
    assert not list(tmp_path.glob("run.*"))
    assert (tmp_path / "run").stat().st_mode & 0o077 == 0


class SimulatedKill(BaseException):
    """An exception that no cleanup handler catches, like SIGKILL."""


@pytest.fixture
def fault_injector(monkeypatch):
    """Make a run raise `error` at chunk call number `calls` from now, and count the iterations that are run."""
    configure_sampler(monkeypatch, target_call_seconds=1e6)
    advance_chunk = chains.Chains._advance_chunk
    state = {"iterations": 0}

    def advance_or_raise(self, *args):
        state["calls"] = state.get("calls", 0) - 1
        if not state["calls"]:
            raise state["error"]
        record = advance_chunk(self, *args)
        state["iterations"] += record.divergent.shape[1]
        return record

    monkeypatch.setattr(chains.Chains, "_advance_chunk", advance_or_raise)
    return state


@pytest.mark.parametrize(
    ("subject_count", "is_mixing_slowly"),
    [(1000, False), pytest.param(1000, True, marks=pytest.mark.slow), pytest.param(60, False, marks=pytest.mark.slow)],
    ids=["brief warm-up", "warming up again", "a small cohort"],
)
@pytest.mark.slow_cases("brief warm-up")
def test_repeatedly_killed_run_repeats_no_iterations(
    subject_count, is_mixing_slowly, fault_injector, tmp_path, monkeypatch
):
    if is_mixing_slowly:
        monkeypatch.setitem(OPTIONS, "draws", None)
        monkeypatch.setattr(
            sampler, "_is_mixing_slowly", lambda config, record, mixing, thresholds: len(thresholds) >= 2
        )
        configure_sampler(monkeypatch, interpolation_relative_ess=np.inf)
        monkeypatch.setattr(
            adaptation,
            "_find_slowest_parameter_index",
            lambda run, _: run.problem.design.labels.index(("death", "value(y)")),
        )
    cohort = simulate_trial(subject_count)
    uninterrupted = sample_cohort(cohort)
    iteration_count = fault_injector["iterations"]
    monkeypatch.setattr(checkpoints, "MIN_SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "SAVE_INTERVAL_FACTOR", 0)
    call_counts = [1, 2, 3, 2, 5]
    if subject_count < 100:
        call_counts += [7, 4]
    if is_mixing_slowly:
        call_counts += [20, 12, 4, 4, 4]
    for call_count in call_counts:
        fault_injector.update(calls=call_count, error=SimulatedKill)
        with pytest.raises(SimulatedKill):
            sample_cohort(cohort, checkpoint=tmp_path / "run")
        monkeypatch.setattr(initialization.FitTask, "find_mode", lambda *_: pytest.fail("find_mode ran again"))
    for _ in range(2):  # the second call resumes a completed run
        assert_same_draws(sample_cohort(cohort, checkpoint=tmp_path / "run"), uninterrupted)
    assert fault_injector["iterations"] == 2 * iteration_count


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_keyboard_interrupt_keeps_completed_iterations(cohort, fit, fault_injector, tmp_path, has_checkpoint):
    options = {"checkpoint": tmp_path / "run"} if has_checkpoint else {}
    fault_injector.update(calls=9, error=KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt, match="will resume the run"):
        sample_cohort(cohort, **options)
    resumed = sample_cohort(cohort, **options)
    assert_same_draws(resumed, fit)
    assert fault_injector["iterations"] == resumed.run.chains._completed_iteration_count


@pytest.fixture(scope="module")
def finished_checkpoint(cohort, fit, tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint") / "run"
    sample_cohort(cohort, checkpoint=path)
    return path


def test_mismatched_checkpoint_is_rejected_and_unchanged(cohort, finished_checkpoint):
    before = finished_checkpoint.read_bytes()
    visits, subjects, _ = cohort
    perturbed_visits = visits.assign(y=visits["y"] + 1e-9 * (visits.index == visits.index[5]))
    for key, tables, options in [
        ("data", (perturbed_visits, subjects), {}),
        ("model", cohort, {"joint_model": make_model(priors={("death", "age"): jj.Normal(0, 1)})}),
        (r"seed \(1, not 2\)", cohort, {"seed": 2}),
        ("draws", cohort, {"draws": 300}),
        ("devices", cohort, {"devices": "all"}),
    ]:
        with pytest.raises(ValueError, match=f"another run: it differs in its {key}"):
            sample_cohort(tables, checkpoint=finished_checkpoint, **options)
    assert finished_checkpoint.read_bytes() == before


def test_checkpoint_with_different_reference_level_is_rejected(cohort, fault_injector, tmp_path):
    """The values, the model and the shapes are the same, and every draw of the effect would have the wrong sign."""

    def sample_with_levels(*levels):
        arms = pd.Categorical(np.where(cohort[1]["trt"], "drug", "placebo"), levels)
        return sample_cohort((cohort[0], cohort[1].assign(trt=arms)), checkpoint=tmp_path / "run")

    fault_injector.update(calls=2, error=KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        sample_with_levels("placebo", "drug")
    with pytest.raises(jj.ModelError, match="differs in its factor levels"):
        sample_with_levels("drug", "placebo")


def test_invalid_checkpoint_file_is_not_overwritten(cohort, finished_checkpoint, tmp_path):
    for content in (b"id,y\n1,2\n", finished_checkpoint.read_bytes()[:-100]):
        (tmp_path / "run").write_bytes(content)
        with pytest.raises(jj.DataError, match="is not a checkpoint, or is damaged"):
            sample_cohort(cohort, checkpoint=tmp_path / "run")
        assert (tmp_path / "run").read_bytes() == content
    with pytest.raises(jj.DataError, match="does not exist"):
        sample_cohort(cohort, checkpoint=tmp_path / "absent" / "run")


def test_full_disk_preserves_checkpoint_and_draws(cohort, fit, fault_injector, tmp_path, monkeypatch):
    fault_injector.update(calls=6, error=KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        sample_cohort(cohort, checkpoint=tmp_path / "run")
    before = (tmp_path / "run").read_bytes()

    def raise_disk_full(file, **_):
        file.write(b"PK half a file")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez", raise_disk_full)
    with pytest.warns(jj.CheckpointWarning, match="No space left.*earlier one is intact"):
        assert_same_draws(sample_cohort(cohort, checkpoint=tmp_path / "run"), fit)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_extend_matches_draws_of_longer_run(cohort, fit, fault_injector, tmp_path):
    short = sample_cohort(cohort, draws=63)
    fault_injector.update(calls=3, error=KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        short.extend(87, progress=False, checkpoint=tmp_path / "more")
    longer = short.extend(87, progress=False, checkpoint=tmp_path / "more")
    np.testing.assert_array_equal(longer.result.draws, fit.result.draws)
    pd.testing.assert_frame_equal(longer.random_effects(), fit.random_effects())
    assert (short.result.draws.shape[1], short.extend(progress=False).result.draws.shape[1]) == (63, 126)
    with pytest.raises(jj.ModelError, match="needs the chains"):
        pickle.loads(pickle.dumps(fit)).extend()


def test_checkpoint_omits_random_effect_draws(finished_checkpoint, fit):
    with np.load(finished_checkpoint) as arrays:
        state_size = sum(array.size for name, array in arrays.items() if not name.startswith("record"))
    assert state_size < 100 * fit.run.chains.local_proposal_probability.size
    assert not checkpoint_state.CheckpointState().to_arrays()


def test_pilot_fit_does_not_change_posterior(cohort, fit, monkeypatch):
    monkeypatch.setattr(subsampling, "MIN_SUBSAMPLE_SUBJECT_COUNT", 100)
    monkeypatch.setattr(subsampling, "MIN_SUBSAMPLE_EVENT_COUNT", 40)
    subject_counts = []
    find_mode = initialization.find_mode
    monkeypatch.setattr(
        initialization,
        "find_mode",
        lambda problem, *args, **kwargs: (
            subject_counts.append(problem.total_subject_count) or find_mode(problem, *args, **kwargs)
        ),
    )
    assert_same_posterior(sample_cohort(cohort), fit)
    assert subject_counts[0] < subject_counts[1] / 5 <= 200


def build_health_records_task(subject_count, max_visit_count):
    """Return a task in which every 1,000th subject has `max_visit_count` visits, and the others two."""
    subjects = pd.DataFrame(
        {
            "id": np.arange(subject_count),
            "stop": np.linspace(5, 10, subject_count),
            "dead": np.arange(subject_count) % 2,
        }
    )
    subject_index = np.repeat(subjects["id"].to_numpy(), np.where(subjects["id"] % 1000, 2, max_visit_count))
    rng = np.random.default_rng(0)
    visits = pd.DataFrame(
        {"id": subject_index, "t": rng.uniform(0, 5, len(subject_index)), "y": rng.integers(0, 2, len(subject_index))}
    )
    joint_model = make_model(jj.Marker("y ~ t + (t | id)", family="bernoulli"), "Surv(stop, dead) ~ value(y)")
    return fitting.prepare_task(joint_model, (visits, subjects), Devices())


@pytest.mark.parametrize("max_visit_count", [2, 2_000, 30_000])
def test_memory_is_linear_in_observations_and_below_estimate(max_visit_count):
    with jax.enable_x64(True):
        task = build_health_records_task(20_000, max_visit_count)
        target = task.build_problem(1).target
    assert target.blocks.chunks[0].is_observed.size < 5 * len(task.cohort.markers["y"].subject_index)
    allocated_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(target))
    assert (
        allocated_bytes
        < memory.estimate_required_bytes(task, 0)[0] - memory._RUNTIME_OVERHEAD_BYTES
        < 8 * allocated_bytes
    )


def test_fit_over_memory_limit_is_rejected_with_estimate(cohort, monkeypatch):
    monkeypatch.setattr(initialization.FitTask, "build_problem", None)
    monkeypatch.setattr(memory, "get_host_memory_limit", lambda: 5e8)
    with pytest.raises(jj.DataError, match=r"1,000 subjects would need about \d\.\d GB of memory, and .* has 0\.5 GB"):
        sample_cohort(cohort)
