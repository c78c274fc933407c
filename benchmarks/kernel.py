"""Nanoseconds per subject, on one core, for the design and for one gradient, and the time of its exponentials alone."""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial

import numpy as np


def measure_min_seconds(call: Callable[[], object], repeat_count: int = 7) -> float:
    """Return the minimum duration of `call` in seconds. One extra call absorbs compilation."""

    def time_call() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return min(time_call() for _ in range(repeat_count + 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--shape", choices=["trial", "records"], default="trial")
    args = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):  # before JAX starts its threads
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    import cohorts
    import jax
    import pandas as pd
    import records
    from scale import OUTPUT_DIRECTORY, prepare_case

    from jaxjoint import fitting
    from jaxjoint.backend.devices import Devices
    from jaxjoint.inference.log_density import evaluate_log_density

    jax.config.update("jax_enable_x64", True)
    inputs = np.full(2**12, -1e-3)
    repeat_count = 1_000
    iterate_exp = jax.jit(lambda x: jax.lax.fori_loop(0, repeat_count, lambda _, x: jax.numpy.exp(-x), x))
    exp_nanoseconds = (
        measure_min_seconds(lambda: iterate_exp(inputs).block_until_ready()) / repeat_count / inputs.size * 1e9
    )
    model = records.build_model() if args.shape == "records" else cohorts.build_model(["y1"])
    print(
        "| Cohort | Subjects | Design | Gradient | Exponentials | Their floor | Bytes |\n|---|--:|--:|--:|--:|--:|--:|"
    )
    for subject_count in args.sizes:
        directory = OUTPUT_DIRECTORY / prepare_case(args.shape, subject_count)[0]
        tables = tuple(pd.read_csv(directory / f"{name}.csv") for name in ("visits", "subjects"))
        start = time.perf_counter()
        problem = fitting.prepare_task(model, tables, Devices()).build_problem(0)
        design_seconds = time.perf_counter() - start
        target = problem.target
        arguments = target, np.zeros(len(problem.design.labels)), problem.zero_latent
        gradient_fn = partial(problem.jit_function(evaluate_log_density), *arguments)
        gradient_seconds = measure_min_seconds(lambda run=gradient_fn: jax.block_until_ready(run()))
        exp_count = sum(len(hazard.grid.weight) for hazard in target.kernel.hazards)
        exp_count += sum(intervals.weight.shape[1] for intervals in target.blocks.at_risk.intervals)
        if args.shape == "records":
            exp_count += len(problem.cohort.markers["smokes"].subject_index) / subject_count
        bytes_per_subject = sum(leaf.nbytes for leaf in jax.tree.leaves(target)) / subject_count
        cells = (
            subject_count,
            design_seconds / subject_count * 1e9,
            gradient_seconds / subject_count * 1e9,
            exp_count,
            exp_count * exp_nanoseconds,
            bytes_per_subject,
        )
        print(f"| {args.shape} | {' | '.join(f'{cell:,.0f}' for cell in cells)} |", flush=True)


if __name__ == "__main__":
    main()
