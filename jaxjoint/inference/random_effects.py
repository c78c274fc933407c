"""Draws of each subject's random effects given its data, one for each of many draws of theta.

Each draw of theta has a short Metropolis chain in the whitened z, whose proposal distribution nearly equals its target.
The uniform variates are Sobol points with a digital shift for each subject and step, so a subject's draws depend only
on the seed and its id, and not on the other subjects.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int, UInt64

from jaxjoint.backend.batching import PredictionLayout
from jaxjoint.backend.cache import cache_trace
from jaxjoint.backend.compilation import COMPILED_SIGNATURES, compile_in_background, evict_jit_caches, jit_for_devices
from jaxjoint.backend.devices import Devices
from jaxjoint.backend.threads import map_in_threads
from jaxjoint.data.cohort import Cohort
from jaxjoint.data.identifiers import hash_ids
from jaxjoint.design.design import Design
from jaxjoint.inference.encoding import build_problem
from jaxjoint.inference.gradients import compile_gradient
from jaxjoint.inference.mcmc.metropolis import EXTRA_UNIFORM_COUNT, propose_effects
from jaxjoint.inference.problem import Problem
from jaxjoint.inference.reparameterization.quadratic_approximation import MAX_SUBJECT_ITERATIONS, fit_approximation
from jaxjoint.inference.reparameterization.whitening import compute_log_weights
from jaxjoint.inference.target import GlobalTerms, Target, compute_global_terms_from_kernel
from jaxjoint.kernel.factors import Kernel, gather_group_effects
from jaxjoint.kernel.longitudinal import slice_rows
from jaxjoint.kernel.parameters import compute_covariance_factors, unconstrain_draws
from jaxjoint.numerics.pytree import Array
from jaxjoint.numerics.quadrature import QuadratureRule
from jaxjoint.numerics.random_bits import splitmix64

DEFAULT_THINNED_DRAW_COUNT = 1024
_CPU_BATCH_ELEMENT_COUNT = 1024  # The number of draws times subjects in a vectorised batch.
_MAX_BATCH_VISIT_COUNT_PER_SUBJECT = 16  # A batch of subjects with more visits than this has fewer subjects.
_INITIAL_STEP_COUNT = 2
_MAX_STEP_COUNT = 64
_MAX_UNMIXED_FRACTION = 2e-3  # The fraction of chains that may still depend on their initial state.
_PERMUTATION_COUNT = 251


def map_draws(draw_fn: Callable[[Any], Any], inputs: Any, block_size: int) -> Any:
    """Apply `draw_fn` along the first axis of `inputs`. On a CPU, the draws are vectorised in cache-sized batches."""
    if Devices().is_accelerator:
        return jax.vmap(draw_fn)(inputs)
    batch_size = 1 << max((_CPU_BATCH_ELEMENT_COUNT // block_size).bit_length() - 1, 0)
    return lax.map(draw_fn, inputs, batch_size=batch_size if batch_size > 1 else None)


def _compute_global_terms_per_draw(kernel: Kernel, thetas: Array, reference_coordinates: Array) -> GlobalTerms:
    return jax.vmap(compute_global_terms_from_kernel, (None, 0, None))(kernel, thetas, reference_coordinates)


@dataclass(frozen=True, eq=False)
class ParameterDraws:
    """Draws of the parameters in the user's units.

    Attributes:
        design: the fitted design.
        values: the draws, shaped (draw, parameter).
        posterior_mean: a central value of the parameters, at which the quadratic approximations are fitted.
        quadrature_level: the refinement level of the quadrature that the fit needed.
    """

    design: Design
    values: np.ndarray
    posterior_mean: np.ndarray
    quadrature_level: int

    @classmethod
    def from_chains(
        cls, design: Design, draws: np.ndarray, quadrature_level: int, draw_count: int = DEFAULT_THINNED_DRAW_COUNT
    ) -> ParameterDraws:
        """Select `draw_count` evenly spaced draws from `draws`, which are shaped (chain, draw, parameter)."""
        flat_draws = draws.reshape(-1, draws.shape[-1])
        return cls(
            design=design,
            values=flat_draws[np.arange(draw_count) * len(flat_draws) // draw_count],
            posterior_mean=flat_draws.mean(axis=0),
            quadrature_level=quadrature_level,
        )

    @cached_property
    def quarters(self) -> tuple[ParameterDraws, ...]:
        """Four disjoint sets of evenly spaced draws."""
        return tuple(replace(self, values=self.values[start::4]) for start in range(4))

    def compute_prior_effects(self, z: np.ndarray, cohort: Cohort) -> np.ndarray:
        """Map standard normal variates to random effects from their population distribution under each draw.

        Args:
            z: the variates, shaped (draw or 1, effect, subject).
            cohort: the subjects, which determine the groups.

        Returns:
            An array shaped (draw, effect, subject), in which b is followed by any group effects.
        """
        design = self.design
        b = compute_covariance_factors(design.parameter_transform, self.values) @ z
        group_effects = [
            self.values[:, np.array(grouping.value_indices_by_effect)[:, group_index]]
            for grouping, group_index in zip(design.layout.groupings, design.get_group_indices(cohort), strict=True)
        ]
        return np.concatenate([b, *group_effects], axis=1) if group_effects else b

    @cached_property
    def theta_draws(self) -> np.ndarray:
        """The draws in unconstrained coordinates, shaped (draw, parameter)."""
        return unconstrain_draws(self.design.parameter_transform, self.values)

    @cached_property
    def central_theta(self) -> np.ndarray:
        """The `posterior_mean` in unconstrained coordinates."""
        return unconstrain_draws(self.design.parameter_transform, self.posterior_mean[None])[0]

    @cached_property
    def kernel(self) -> Kernel:
        """The model's structure, on the device."""
        return jax.device_put(self.design.build_kernel(QuadratureRule(self.quadrature_level)))

    @cached_property
    def global_terms(self) -> GlobalTerms:
        """The global terms of each draw on a leading axis, with displacements measured from `posterior_mean`."""
        transform = self.design.parameter_transform
        coordinates = np.linalg.solve(transform.transform_matrix, self.posterior_mean[transform.layout.values])
        coordinates[transform.is_positive] = np.log(coordinates[transform.is_positive])
        reference_coordinates = (coordinates - transform.centre) / transform.scale
        return jit_for_devices(_compute_global_terms_per_draw)(self.kernel, self.theta_draws, reference_coordinates)


class EffectChainState(NamedTuple):
    """The state of one block's chains. On the effect axis, the subject's effects are followed by its group's."""

    z: Float[Array, "effect draw subject"]
    log_weight: Float[Array, "draw subject"]
    b: Float[Array, "draw effect subject"]
    acceptance_rate: Float[Array, " subject"]  # The mean over the draws in the last step.


@cache
def _generate_sobol_points(point_count: int, dimension_count: int, group_size: int) -> tuple[jax.Array, jax.Array]:
    """Generate Sobol points as 32-bit integers, and permutations of them that decorrelate successive steps.

    A permutation moves each group of `group_size` points as a whole, and shuffles the points within it.

    Returns:
        The points, shaped (point, dimension), and the permutations, shaped (`_PERMUTATION_COUNT`, point).
    """
    from scipy.stats import qmc

    rng = np.random.default_rng(0)
    points = (qmc.Sobol(dimension_count, bits=32, rng=rng).random(point_count) * 2**32).astype(np.uint32)
    indices = np.tile(np.arange(point_count, dtype=np.int32), (_PERMUTATION_COUNT, 1))
    groups = rng.permuted(indices.reshape(_PERMUTATION_COUNT, -1, group_size), axis=2)
    permutations = np.array([rng.permutation(rows).ravel() for rows in groups])
    return jax.device_put((points, permutations))


@cache_trace
def _advance_effect_chains(
    target: Target,
    global_terms_per_draw: GlobalTerms,
    sobol_arrays: tuple[Array, Array],
    block_index: Int[Array, ""],
    subject_keys: UInt64[Array, " subject"],
    first_step_index: Int[Array, ""],
    step_counts: Int[Array, " subject"],
    local_proposal_probability: Float[Array, " subject"],
    state: EffectChainState,
) -> EffectChainState:
    """Advance the chains of each subject in one block by its entry of `step_counts` Metropolis steps.

    The steps are numbered from `first_step_index`, and the number of a step determines its uniform variates.
    """
    block, approximation = jax.tree.map(lambda stack: stack[block_index], (target.blocks, target.approximation))
    transform = target.kernel.transform
    points, permutations = sobol_arrays
    dimension_count = points.shape[1]

    def log_weight_fn(global_terms: GlobalTerms, z: Array) -> tuple[Array, Array]:
        """Return the log weights, and b followed by the group effects.

        The last rows of `z` are for groups that were not in the fitted data, whose effects must also be sampled.
        """
        values = global_terms.kernel_terms.parameters.values
        new_group_effects = tuple(
            slice_rows(values, grouping.sd_indices)[:, None] * slice_rows(z, grouping.effect_indices)
            for grouping in transform.layout.groupings
        )
        block_with_groups = replace(block, new_group_effects=new_group_effects)
        log_weight, b = compute_log_weights(
            target, global_terms, (block_with_groups, approximation), z[: transform.layout.effect_count]
        )
        return log_weight, jnp.concatenate([b, gather_group_effects(transform, values, block_with_groups)])

    def run_step(k: Array, state: EffectChainState) -> EffectChainState:
        counters = ((first_step_index + k) * dimension_count + jnp.arange(dimension_count)).astype(jnp.uint64)
        digital_shifts = (splitmix64(subject_keys, counters[:, None]) >> 32).astype(jnp.uint32)

        permuted_points = points[permutations[(first_step_index + k) % _PERMUTATION_COUNT]]
        uniform = ((permuted_points.T[..., None] ^ digital_shifts[:, None]).astype(float) + 0.5) / 2**32
        proposed_z, threshold = propose_effects(uniform, local_proposal_probability, state.z)
        inputs = global_terms_per_draw, proposed_z.swapaxes(0, 1)
        log_weight, b = map_draws(lambda args: log_weight_fn(*args), inputs, len(step_counts))
        is_accepted = log_weight - state.log_weight > threshold
        is_active = k < step_counts
        is_moved = is_active & is_accepted
        return EffectChainState(
            z=jnp.where(is_moved, proposed_z, state.z),
            log_weight=jnp.where(is_moved, log_weight, state.log_weight),
            b=jnp.where(is_moved[:, None], b, state.b),
            acceptance_rate=jnp.where(is_active, is_accepted.mean(axis=0), state.acceptance_rate),
        )

    return lax.fori_loop(0, step_counts.max(), run_step, state)


class RandomEffectSampler:
    """A sampler of the random effects of a batch of subjects given their data, which runs one block at a time.

    Args:
        draws: the parameter draws. Each has one chain per subject.
        cohort: a batch from `iterate_cohort_batches`.
        block_size: the block size of that batch.
        seed: the random seed, which is hashed with each subject's id.
        group_count: the number of consecutive groups of draws that each get a complete set of Sobol points, so that
            their means give a Monte Carlo error.
    """

    def __init__(self, draws: ParameterDraws, cohort: Cohort, block_size: int, seed: int, group_count: int = 1) -> None:
        self.draws = draws
        self.layout = PredictionLayout(len(cohort.ids), block_size)
        self._advance_chains = jit_for_devices(_advance_effect_chains)
        design = replace(draws.design, is_marginal=False)  # The marginal probability of entry does not depend on b.
        # The cross Hessian adds little accuracy if the hazards are the only non-conjugate terms.
        has_cross_hessian = not all(marker.layout.is_conjugate for marker in design.markers.values())
        problem = build_problem(
            design, cohort, self.layout, draws.quadrature_level, has_cross_hessian=has_cross_hessian
        )
        self._subject_keys = self.layout.scatter(hash_ids(cohort.ids, seed))
        self._effect_count = design.layout.effect_count + len(design.group_effects)
        self._sobol_arrays = _generate_sobol_points(
            len(draws.values), self._effect_count + EXTRA_UNIFORM_COUNT, len(draws.values) // group_count
        )
        self.target = problem.target
        self._compile_functions(problem)
        self.target = fit_approximation(
            problem,
            draws.central_theta,
            tolerance=0.1,
            update_cross_hessian=has_cross_hessian,
            max_iterations=MAX_SUBJECT_ITERATIONS,
        ).target

    def _compile_functions(self, problem: Problem) -> None:
        """Compile the gradient and the Metropolis steps concurrently, unless they are compiled for these shapes."""
        leaves, treedef = jax.tree.flatten((problem.target, self._sobol_arrays))
        signature = (treedef, *map(np.shape, leaves))
        if signature in COMPILED_SIGNATURES:
            return
        evict_jit_caches()
        gradient_compilation = compile_gradient(problem)
        example_args = self._build_arguments(
            self.draws,
            block_index=0,
            first_step_index=0,
            step_counts=np.zeros(self.layout.block_size, int),
            local_proposal_probability=np.zeros(self.layout.block_size),
        )
        chain_compilation = compile_in_background(self._advance_chains, *example_args, self._initial_state)
        for compilation in (gradient_compilation, chain_compilation):
            if compilation.result():
                COMPILED_SIGNATURES.add(signature)

    @cached_property
    def _initial_state(self) -> EffectChainState:
        """A state with a log weight of -inf, so that the first proposal with a finite log weight is accepted."""
        zeros = np.zeros((len(self.draws.values), self._effect_count, self.layout.block_size))
        log_weight = np.full((len(self.draws.values), self.layout.block_size), -np.inf)
        state = EffectChainState(
            zeros.swapaxes(0, 1), log_weight, b=zeros, acceptance_rate=np.zeros(self.layout.block_size)
        )
        return self.layout.devices.replicate_arrays(state)

    def _build_arguments(
        self,
        draws: ParameterDraws,
        block_index: int,
        first_step_index: int,
        step_counts: np.ndarray,
        local_proposal_probability: np.ndarray,
    ) -> tuple[Any, ...]:
        """Return all the arguments of `_advance_effect_chains` except `state`."""
        return (
            self.target,
            draws.global_terms,
            self._sobol_arrays,
            block_index,
            self._subject_keys[block_index],
            first_step_index,
            step_counts,
            local_proposal_probability,
        )

    def get_subject_indices(self, block_index: int) -> np.ndarray:
        """Return the cohort indices of the subjects in a block. They precede any padding on its subject axis."""
        return np.arange(block_index, self.layout.subject_count, self.layout.block_count)

    def draw_effects(self) -> np.ndarray:
        """Draw every subject's effects once per parameter draw, shaped (draw, effect, subject)."""
        draw_block = partial(self.draw_block_effects, self.draws)
        return self.layout.gather(np.array(map_in_threads(draw_block, range(self.layout.block_count))))

    def draw_block_effects(self, draws: ParameterDraws, block_index: int, round_index: int = 0) -> jax.Array:
        """Draw one block's effects, shaped (draw, effect, subject in block).

        Each subject's acceptance rate after `_INITIAL_STEP_COUNT` steps determines its probability of a local proposal
        and its number of steps, up to `_MAX_STEP_COUNT`.

        Args:
            draws: the sampler's parameter draws, or equally many others from the same posterior.
            block_index: the block.
            round_index: selects the random numbers. The results of different rounds are independent.
        """
        block_size = self.layout.block_size
        first_step_index = 2 * round_index * _MAX_STEP_COUNT
        step_counts = np.full(block_size, _INITIAL_STEP_COUNT)
        args = self._build_arguments(draws, block_index, first_step_index, step_counts, np.zeros(block_size))
        state = self._advance_chains(*args, self._initial_state)

        rejection_rate = np.clip(1.005 - np.asarray(state.acceptance_rate), 0.01, 0.95)
        local_proposal_probability = np.clip(1.5 * rejection_rate - 0.3, 0, 0.7)
        burn_in_counts = np.ceil(np.log(_MAX_UNMIXED_FRACTION) / np.log(rejection_rate)).astype(int)
        is_valid = np.arange(block_size) < len(self.get_subject_indices(block_index))
        step_counts = np.where(is_valid, np.minimum(burn_in_counts, _MAX_STEP_COUNT) - _INITIAL_STEP_COUNT, 0)
        if step_counts.max() > 0:
            first_step_index += _MAX_STEP_COUNT
            args = self._build_arguments(draws, block_index, first_step_index, step_counts, local_proposal_probability)
            state = self._advance_chains(*args, state)
        return state.b


def iterate_cohort_batches(
    cohort: Cohort, block_size: int, costs: np.ndarray | None = None
) -> Iterator[tuple[np.ndarray, Cohort]]:
    """Split `cohort` into batches for `RandomEffectSampler`, grouping subjects with similar numbers of visits.

    Args:
        cohort: the subjects.
        block_size: the result of `PredictionLayout.select_block_size`.
        costs: a number for each subject. If given, subjects are grouped by it first, and so are those in a block.

    Yields:
        The indices in `cohort` of a batch's subjects, and the cohort of those subjects.
    """
    subject_count = len(cohort.ids)
    visit_counts = np.zeros(subject_count, int)
    for visits in cohort.markers.values():
        visit_counts += np.bincount(visits.subject_index, minlength=subject_count)
    order = np.lexsort([visit_counts] if costs is None else [visit_counts, costs])
    sizes = np.maximum(visit_counts[order], _MAX_BATCH_VISIT_COUNT_PER_SUBJECT)
    batch_capacity = PredictionLayout.BLOCK_COUNT * block_size * _MAX_BATCH_VISIT_COUNT_PER_SUBJECT
    batch_numbers = (np.cumsum(sizes) - sizes) // batch_capacity
    for subject_indices in np.split(order, np.flatnonzero(np.diff(batch_numbers)) + 1):
        if costs is not None:  # Blocks take subjects in turn, so transpose the order to give each block a range of it.
            block_indices = np.arange(len(subject_indices)) % -(-len(subject_indices) // block_size)
            subject_indices = subject_indices[np.argsort(np.argsort(block_indices, kind="stable"))]
        yield subject_indices, cohort.select_subjects(subject_indices)
