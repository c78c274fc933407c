"""The settings of a sampler run."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class SamplerConfig:
    """The settings of a run. A *relative ESS* is the smallest ESS of any parameter, divided by the number of draws.

    Attributes:
        seed: the seed of the chains' random numbers.
        chain_count: the number of chains.
        draw_count: the number of draws per chain, or None for a run of automatic length.
        target_ess: the bulk and tail ESS at which a run of automatic length stops, and counts as converged.
        min_ess: the bulk and tail ESS that a run of fixed length needs to count as converged.
        max_r_hat: the largest R-hat that counts as converged.
        max_divergent_fraction: the largest fraction of divergent trajectories that counts as converged.
        min_subject_acceptance: the lowest Metropolis acceptance rate of any subject that counts as converged.
        max_total_draw_count: the budget of draws, over all chains, of a run of automatic length.
        max_gradient_count: the budget of gradient evaluations, over all chains, of a run of automatic length.
        early_stop_budget_fraction: a run continues past this fraction of either budget only if the full budget is
            projected to reach `target_ess`.
        min_relative_ess: the relative ESS below which warm-up is repeated, for each repetition that is allowed.
        interpolation_relative_ess: the relative ESS below which a repeated warm-up may interpolate the quadratic
            approximations along the slowest parameter.
        longest_trajectory_relative_ess: the relative ESS below which long trajectories are made longer still.
        target_rejection_rate: the fraction of rejected trajectories to which the step size is tuned.
        max_surrogate_rejection_rate: the fraction of rejected trajectories above which kicks use the exact gradient,
            instead of a surrogate of the likelihood.
        min_float32_subject_count: the number of subjects from which float32 saves more time than its compilation takes.
            Warm-up then also starts with longer steps.
        min_step_size: the lower limit of the integrator's step size.
        max_step_count: the limit on the integrator steps of a trajectory, before any refinement.
        max_refinement_count: the maximum number of times that a trajectory is integrated again with smaller steps.
        target_call_seconds: the intended duration of one compiled call, which bounds the delay of an interrupt. It
            has no effect on the draws.
    """

    seed: int
    chain_count: int = 4
    draw_count: int | None = None
    target_ess: int = 1_000
    min_ess: int = 400
    max_r_hat: float = 1.01
    max_divergent_fraction: float = 0.005
    min_subject_acceptance: float = 0.02
    max_total_draw_count: int = 100_000
    max_gradient_count: int = 3_000_000
    early_stop_budget_fraction: float = 0.3
    min_relative_ess: tuple[float, ...] = (0.12, 0.08, 0.04)
    interpolation_relative_ess: float = 0.06
    longest_trajectory_relative_ess: float = 0.04
    target_rejection_rate: float = 0.15
    max_surrogate_rejection_rate: float = 0.2
    min_float32_subject_count: int = 20_000
    min_step_size: float = 0.02
    max_step_count: int = 256
    max_refinement_count: int = 2
    target_call_seconds: float = 1.5

    def with_target_ess(self, target_ess: int) -> SamplerConfig:
        """Return a copy with that `target_ess`. If it is larger, the budgets grow in proportion."""
        ratio = max(target_ess / self.target_ess, 1)
        return replace(
            self,
            target_ess=target_ess,
            max_total_draw_count=int(ratio * self.max_total_draw_count),
            max_gradient_count=int(ratio * self.max_gradient_count),
        )

    @property
    def initial_total_draw_count(self) -> int:
        """The number of draws, over all chains, after which the diagnostics are first computed."""
        return 3 * self.target_ess // 2
