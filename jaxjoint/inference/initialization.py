"""The search for the posterior mode of a cohort. For a large cohort, it starts from the mode of a pilot subsample."""

from bisect import bisect
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from jaxjoint.backend.batching import BlockLayout
from jaxjoint.backend.devices import Devices
from jaxjoint.data.cohort import Cohort
from jaxjoint.design.design import Design
from jaxjoint.inference.encoding import build_problem
from jaxjoint.inference.gradients import GRADIENT_PROGRAM, compile_gradient
from jaxjoint.inference.optimization.laplace import LaplaceApproximation, find_mode, iterate_finer_problems
from jaxjoint.inference.problem import GradientProgram, Problem
from jaxjoint.inference.subsampling import build_subsample
from jaxjoint.numerics import collectives

_MIN_EVENT_COUNT_BY_QUADRATURE_LEVEL = (0, 10_000, 130_000)
"""The number of events from which each level is tried first. A change of level needs a recompilation."""


@dataclass(frozen=True)
class FitTask:
    """A design, the cohort to fit it to, the devices to compute on, and the program for its gradients."""

    design: Design
    cohort: Cohort
    devices: Devices
    gradient_program: GradientProgram = GRADIENT_PROGRAM

    def build_problem(self, quadrature_level: int) -> Problem:
        """Encode the task's cohort on its devices, with the quadrature rule of `quadrature_level`."""
        layout = BlockLayout.from_row_counts(self.design.estimate_row_counts(self.cohort), self.devices)
        problem = build_problem(self.design, self.cohort, layout, quadrature_level)
        return replace(problem, gradient_program=self.gradient_program)

    def find_mode(self, compile_next: Callable[[Problem], Future[Any] | None]) -> LaplaceApproximation:
        """Find the posterior mode and the Laplace approximation at it.

        A pilot fit to a subsample supplies only a starting point, so it adds no approximation error.

        Args:
            compile_next: starts compiling, in another thread, any function that the caller runs next. That
                compilation overlaps the search, and is complete when this method returns.
        """
        self.design.check_continuity()
        event_count = collectives.all_reduce_sum(sum(table.event.sum() for table in self.cohort.follow_up.values()))
        problem = self.build_problem(bisect(_MIN_EVENT_COUNT_BY_QUADRATURE_LEVEL, event_count) - 1)
        subsample = build_subsample(problem)
        gradient_compilation = compile_gradient(subsample or problem)
        has_separate_pilot = subsample is not None and subsample.zero_latent.shape != problem.zero_latent.shape
        full_compilation = compile_gradient(problem) if has_separate_pilot else gradient_compilation
        next_compilation = compile_next(problem)
        check_compilation = gradient_compilation
        if problem.finer_quadrature_rules[0].level != problem.quadrature_rule.level:
            check_compilation = compile_gradient(next(iterate_finer_problems(subsample or problem)))
        gradient_compilation.result()
        pilot = None if subsample is None else find_mode(subsample)
        full_compilation.result()
        laplace = find_mode(problem, pilot)
        check_compilation.result()
        laplace, _ = laplace.refine_quadrature()
        if next_compilation is not None:
            next_compilation.result()
        return laplace
