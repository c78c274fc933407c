"""The whitened log posterior and its gradients, summed over blocks of subjects.

A subject's *log weight* is the log ratio of its density in the whitened random effects z to N(z | 0, I).
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float, Int

from jaxjoint.backend.batching import map_reduce_blocks
from jaxjoint.backend.precision import convert_to_32_bits, use_precision
from jaxjoint.inference.reparameterization.whitening import compute_log_weights
from jaxjoint.inference.target import EffectStack, GlobalTerms, QuadraticApproximation, Target, compute_global_terms
from jaxjoint.kernel import factors
from jaxjoint.kernel.factors import Block, PerSubject
from jaxjoint.kernel.parameters import Theta, flatten_constrained
from jaxjoint.numerics.batched_cholesky import BatchedVector
from jaxjoint.numerics.pytree import Array


class BlockContext(NamedTuple):
    """The block that `map_reduce_target` passes to its callback.

    `target.blocks` and `target.approximation` are None, and `data` holds this block's slice of each.
    """

    target: Target
    block_index: Int[Array, ""]
    data: tuple[Block, QuadraticApproximation]

    def compute_log_weights(
        self, global_terms: GlobalTerms, z: BatchedVector, perturbation: Any = None
    ) -> tuple[PerSubject, BatchedVector]:
        """Return this block's log weights and random effects b. See `whitening.compute_log_weights`."""
        return compute_log_weights(self.target, global_terms, self.data, z, perturbation)


def allocate_subject_stack(target: Target) -> Float[Array, "block subject"]:
    """Return a stack of zeros, with one value per subject of `target`."""
    return jnp.zeros(target.blocks.is_valid.shape, target.dtype)


def map_reduce_target(
    target: Target,
    block_fn: Any,
    replicated: Any,
    stacks: Any,
    output_template: tuple[Any, Any],
    *,
    reuse_stacks: bool = False,
) -> tuple[Any, Any]:
    """Apply `block_fn` to every block of `target`, summing its first result and stacking its second.

    `block_fn` is traced in the precision of `target`, to which its inputs are converted. The sum is always float64.

    Args:
        target: the target whose blocks are processed.
        block_fn: called as `block_fn(context, replicated, block_of_stacks)`, where `context` is a `BlockContext`.
            It must not close over arrays, as in `map_reduce_blocks`.
        replicated: a pytree that is passed to every call.
        stacks: a pytree of stacks, of which each call receives one block.
        output_template: pytrees with the shapes and dtypes of the results.
        reuse_stacks: as in `map_reduce_blocks`.

    Returns:
        The sum of the first results, and the stacks of the second results.
    """

    def process_block(replicated_args: tuple[Target, Any], block_index: Array, block_args: tuple[Any, Any]) -> Any:
        replicated_target, replicated_inputs = replicated_args
        block_data, block_inputs = block_args
        with use_precision(dtype):
            return block_fn(BlockContext(replicated_target, block_index, block_data), replicated_inputs, block_inputs)

    dtype = target.dtype
    replicated_args = replace(target, blocks=None, approximation=None), replicated  # type: ignore[arg-type]
    target_stacks = target.blocks, target.approximation
    return map_reduce_blocks(
        process_block,
        convert_to_32_bits(replicated_args) if dtype == jnp.float32 else replicated_args,
        (target_stacks, stacks),
        output_template,
        target.blocks_per_shard,
        target.mesh,
        first_block=target.first_block,
        reuse_stacks=reuse_stacks,
    )


def _sum_in_float64(values: Array) -> Float[Array, ""]:
    with jax.enable_x64(True):
        return values.astype(jnp.float64).sum()


def _apply_vjp(vjp_fn: Callable[[Array], Any], outputs: Array, inputs: Any, with_gradient: Any) -> Any:
    """Return the gradient of `outputs.sum()` with respect to `inputs`, or zeros unless `with_gradient`."""

    def compute_gradient() -> Any:
        return vjp_fn(jnp.ones_like(outputs))

    def allocate_zeros() -> Any:
        return jax.tree.map(jnp.zeros_like, inputs)

    if isinstance(with_gradient, bool):
        return compute_gradient() if with_gradient else allocate_zeros()
    return jax.lax.cond(with_gradient, compute_gradient, allocate_zeros)


def _map_reduce_with_flag(
    target: Target, block_fn: Any, with_gradient: Any, replicated: Any, *args: Any, **options: Any
) -> tuple[Any, Any]:
    """Call `map_reduce_target` for a `block_fn` whose first argument is the Python or traced `with_gradient`."""
    if isinstance(with_gradient, bool):
        return map_reduce_target(target, partial(block_fn, with_gradient), replicated, *args, **options)

    def process_block(context: BlockContext, flag_and_replicated: tuple[Array, Any], inputs: Any) -> Any:
        flag, replicated = flag_and_replicated
        return block_fn(flag, context, replicated, inputs)

    return map_reduce_target(target, process_block, (with_gradient, replicated), *args, **options)


def compute_entry_terms(
    target: Target, global_terms: GlobalTerms, *, with_gradient: Any, should_skip: Any = False
) -> tuple[GlobalTerms, Array]:
    """Evaluate the terms that do not depend on z: the log prior and each subject's `compute_entry_factor`.

    Args:
        target: the target to evaluate.
        global_terms: the terms of theta that all subjects share.
        with_gradient: whether to differentiate the entry factors. If false, their gradient is returned as 0.
        should_skip: whether to return the entry factors and their gradient as 0. They can cost far more than all
            other terms, and a computation on b alone does not need them.

    Returns:
        The gradient of these terms with respect to `global_terms`, and the log entry factors, shaped (block, subject).
    """

    def process_block(
        with_gradient: Any, context: BlockContext, global_terms: GlobalTerms, _: None
    ) -> tuple[GlobalTerms, Array]:
        def compute_log_factors(global_terms: GlobalTerms) -> PerSubject:
            return factors.compute_entry_factor(context.target.kernel, global_terms.kernel_terms, context.data[0])

        log_factors, vjp_fn = jax.vjp(compute_log_factors, global_terms)
        return _apply_vjp(vjp_fn, log_factors, (global_terms,), with_gradient)[0], log_factors

    zero_outputs = jax.tree.map(jnp.zeros_like, global_terms), allocate_subject_stack(target)
    gradient, entry_log_factors = zero_outputs
    if target.kernel.population_quadrature is not None:
        target = replace(target, blocks_per_shard=jnp.where(should_skip, 0, target.blocks_per_shard))
        gradient, entry_log_factors = _map_reduce_with_flag(
            target, process_block, with_gradient, global_terms, None, zero_outputs
        )
    return gradient._replace(log_prior=jnp.ones(())), entry_log_factors


class SubjectTerms(NamedTuple):
    """The stacks that result from one evaluation of the log density. A gradient is None if it is not compiled."""

    log_weight: Float[Array, "block subject"]
    b: EffectStack
    z_gradient: EffectStack | None = None
    effect_gradient: EffectStack | None = None  # The gradient with respect to `EffectPerturbation.offset`.


class DensityEvaluation(NamedTuple):
    """The log density at one (theta, z), its terms and its gradients.

    Attributes:
        log_density: the log posterior minus log N(z | 0, I).
        shared_log_density: the part of `log_density` that does not depend on z: the prior and the entry factors.
        theta_gradient: the gradient of `log_density`. It is valid only if it was requested.
        standardized: the standardized parameters.
        values: the constrained parameters that are reported.
        subject_terms: the stacks.
    """

    log_density: Float[Array, ""]
    shared_log_density: Float[Array, ""]
    theta_gradient: Theta
    standardized: Float[Array, " value"]
    values: Theta
    subject_terms: SubjectTerms


class EffectPerturbation(NamedTuple):
    """The non-conjugate terms are evaluated at the random effects `b * mask + offset`, where `mask` is 0 or 1."""

    mask: Float[Array, ""]
    offset: EffectStack


def evaluate_log_density(
    target: Target,
    theta: Theta,
    z: EffectStack,
    perturbation: EffectPerturbation | None = None,
    skip_entry: Any = False,
    *,
    with_gradient: Any = True,
    buffers: SubjectTerms | None = None,
    has_separate_value_loop: bool = False,
) -> DensityEvaluation:
    """Evaluate the log density and its gradients one block at a time, so that no residuals are kept between blocks.

    Args:
        target: the target to evaluate.
        theta: the unconstrained parameters.
        z: the whitened random effects.
        perturbation: if given, the gradient of the non-conjugate terms in the random effects is computed.
            Otherwise the gradient in `z` is.
        skip_entry: passed to `compute_entry_terms` as `should_skip`.
        with_gradient: a Python or traced boolean. If it is false, the gradients are not valid.
        buffers: stacks to overwrite with the results. If given, they determine which gradients are computed.
        has_separate_value_loop: whether to compile the kernel again for values alone. It needs `buffers`.
    """
    effect_mask, effect_offset = perturbation or (None, None)
    subject_terms = buffers or SubjectTerms(
        allocate_subject_stack(target), b=z, z_gradient=None if perturbation else z, effect_gradient=effect_offset
    )
    has_z_gradient = subject_terms.z_gradient is not None

    def process_block(
        with_gradient: Any, context: BlockContext, replicated: Any, inputs: Any
    ) -> tuple[Any, SubjectTerms]:
        global_terms, effect_mask = replicated
        z, effect_offset = inputs

        def log_weight_fn(
            global_terms: GlobalTerms, variable_z: BatchedVector | None, effect_offset: BatchedVector | None
        ) -> tuple[PerSubject, BatchedVector]:
            block_perturbation = None if effect_offset is None else (effect_mask, effect_offset)
            return context.compute_log_weights(
                global_terms, z if variable_z is None else variable_z, block_perturbation
            )

        variables = global_terms, z if has_z_gradient else None, effect_offset
        log_weight, vjp_fn, b = jax.vjp(log_weight_fn, *variables, has_aux=True)
        global_gradient, z_gradient, effect_gradient = _apply_vjp(vjp_fn, log_weight, variables, with_gradient)
        return (_sum_in_float64(log_weight), global_gradient), SubjectTerms(log_weight, b, z_gradient, effect_gradient)

    global_terms, global_vjp_fn = jax.vjp(partial(compute_global_terms, target), theta)
    entry_gradient, entry_log_factors = compute_entry_terms(
        target, global_terms, with_gradient=with_gradient, should_skip=skip_entry
    )
    # A loop that can skip its backward pass must still store its residuals, which makes a value a third slower.
    loops = [(target, with_gradient)]
    if has_separate_value_loop:
        loops = [
            (replace(target, blocks_per_shard=jnp.where(with_gradient == flag, target.blocks_per_shard, 0)), flag)
            for flag in (True, False)
        ]
    totals = jnp.zeros(()), entry_gradient
    for loop_target, flag in loops:
        loop_totals, subject_terms = _map_reduce_with_flag(
            loop_target,
            process_block,
            flag,
            (global_terms, effect_mask),
            (z, effect_offset),
            (totals, subject_terms),
            reuse_stacks=buffers is not None,
        )
        totals = jax.tree.map(jnp.add, totals, loop_totals)
    total_log_weight, global_gradient = totals
    (theta_gradient,) = global_vjp_fn(global_gradient)
    shared_log_density = global_terms.log_prior + _sum_in_float64(entry_log_factors)
    parameters = global_terms.kernel_terms.parameters
    return DensityEvaluation(
        log_density=shared_log_density + total_log_weight,
        shared_log_density=shared_log_density,
        theta_gradient=theta_gradient,
        standardized=parameters.standardized,
        values=flatten_constrained(target.kernel.transform, parameters),
        subject_terms=subject_terms,
    )


def differentiate_nonconjugate_terms(
    target: Target, theta: Theta, z: EffectStack, perturbation: EffectPerturbation, skip_entry: Any
) -> DensityEvaluation:
    """Compute the part of `evaluate_log_density` that `fit_approximation` needs, which compiles in half the time."""
    evaluation = evaluate_log_density(target, theta, z, perturbation, skip_entry)
    return evaluation._replace(theta_gradient=None, values=None)  # type: ignore[arg-type]
