"""The host-side container of an encoded cohort, on which the inference algorithms operate."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from jaxjoint.backend.batching import BlockLayout
from jaxjoint.backend.compilation import jit_for_devices
from jaxjoint.backend.precision import convert_to_32_bits
from jaxjoint.backend.stacks import map_stacks
from jaxjoint.data.cohort import Cohort
from jaxjoint.design.associations.breakpoints import is_nonsmooth
from jaxjoint.design.design import Design
from jaxjoint.inference.log_density import DensityEvaluation
from jaxjoint.inference.target import Target
from jaxjoint.kernel.parameters import Hierarchy, ParameterTransform
from jaxjoint.numerics import collectives
from jaxjoint.numerics.quadrature import QuadratureRule
from jaxjoint.numerics.random_bits import generate_uniforms
from jaxjoint.numerics.special import normal_quantile

_SHARDED_TARGET_FIELDS = ("blocks", "approximation")


class GradientProgram(NamedTuple):
    """A jitted function that computes `evaluate_log_density`.

    Attributes:
        function: the function, before it is jitted.
        build_arguments: maps a problem, and the arguments of `evaluate_log_density` after the target, to its arguments.
        get_evaluation: extracts the evaluation from its result.
    """

    function: Callable[..., Any]
    build_arguments: Callable[..., tuple[Any, ...]] = lambda problem, *args: (problem.target, *args)
    get_evaluation: Callable[[Any], DensityEvaluation] = lambda result: result


def _generate_latent(xp: Any, settings: tuple[Any, ...], stacks: tuple[Any, Any]) -> tuple[None, Any]:
    """Return `mean + scale * noise` for every subject, where the standard normal noise depends on `key`."""
    key, mean, scale = settings
    block_numbers, is_valid = stacks
    uniform = generate_uniforms(key, block_numbers, (len(mean), is_valid.shape[1]), np.float64, xp)
    noise = special.ndtri(uniform) if xp is np else normal_quantile(uniform)
    return None, mean[:, None] + scale * noise * is_valid[:, None]


def _convert_stacks(xp: Any, _: None, stacks: Any) -> tuple[None, Any]:
    return None, convert_to_32_bits(stacks)


@dataclass(frozen=True)
class Problem:
    """A design and its cohort, encoded on the devices as `target` under one quadrature rule and one whitening.

    Attributes:
        gradient_program: the compiled function that all computation before sampling uses.
        block_numbers: a stack with one number per block, which is the same for any number of local devices.
        zero_latent: the stack in which z = 0 for every subject.
        zero_stack: a stack with one zero per subject.
    """

    design: Design
    cohort: Cohort
    layout: BlockLayout
    quadrature_rule: QuadratureRule
    target: Target
    gradient_program: GradientProgram
    block_numbers: jax.Array
    zero_latent: jax.Array
    zero_stack: jax.Array

    def with_quadrature(self, rule: QuadratureRule) -> Problem:
        """Return a copy whose hazards are encoded under `rule`, with the same whitening."""
        kernel, at_risk = self.design.encode_hazards(self.cohort, rule)
        blocks = replace(self.target.blocks, at_risk=self.layout.partition_follow_up(at_risk))
        collectives.all_gather(None)  # This barrier has the same purpose as the one in `build_problem`.
        return replace(self, quadrature_rule=rule).replace_target(
            kernel=replace(kernel, transform=self.parameter_transform), blocks=blocks
        )

    @property
    def finer_quadrature_rules(self) -> list[QuadratureRule]:
        """The rules whose results average to the result with twice the nodes.

        If the log density is a sum over the nodes, these are the two halves of that finer rule, which need no
        recompilation. Otherwise the list holds only the finer rule itself.
        """
        kernel = self.target.kernel
        level = self.quadrature_rule.level
        is_sum_over_nodes = kernel.integration_matrix is None and kernel.population_quadrature is None
        if is_sum_over_nodes:
            return [QuadratureRule(level, half_index=0), QuadratureRule(level, half_index=1)]
        return [QuadratureRule(level + 2)]

    def replace_target(self, **changes: Any) -> Problem:
        """Return a copy in which `changes` replace fields of the target, after they are transferred to the devices."""
        devices = self.layout.devices
        device_values = {
            name: devices.shard_arrays(value) if name in _SHARDED_TARGET_FIELDS else devices.replicate_arrays(value)
            for name, value in changes.items()
        }
        return replace(self, target=replace(self.target, **device_values))

    def with_hierarchy(self, hierarchy: Hierarchy | None) -> Problem:
        """Return a copy whose group effects and shrunk coefficients are whitened by `hierarchy`."""
        transform = replace(self.parameter_transform, hierarchy=hierarchy)
        return self.replace_target(kernel=replace(self.target.kernel, transform=transform))

    @cached_property
    def total_subject_count(self) -> int:
        """The number of subjects in all processes."""
        return int(collectives.all_reduce_sum(self.layout.subject_count))

    @property
    def parameter_transform(self) -> ParameterTransform:
        """The map from theta to the parameters. Unlike the design's, it has the fitted whitening of any hierarchy."""
        return self.target.kernel.transform

    @cached_property
    def is_nonsmooth(self) -> bool:
        """Whether the gradient can be discontinuous, because a transformation of an association has a kink."""
        return any(
            is_nonsmooth(transformation)
            for hazard in self.target.kernel.hazards
            for transformation in hazard.transformations
        )

    def broadcast_latent(self, z: np.ndarray) -> jax.Array:
        """Return a device stack, shaped (block, effect, subject), in which every subject has the vector `z`."""
        return self._fill_latent(np.uint64(0), z, scale=0.0)

    def draw_latent(self, key: np.uint64, scale: float = 1.0) -> jax.Array:
        """Return a device stack of `scale` times standard normal variates, which `key` determines."""
        return self._fill_latent(key, np.zeros(self.design.layout.effect_count), scale)

    def _fill_latent(self, key: np.uint64, mean: np.ndarray, scale: float) -> jax.Array:
        stacks = self.block_numbers, self.target.blocks.is_valid
        return map_stacks(self.layout, _generate_latent, (key, mean, np.float64(scale)), stacks)[1]

    def to_float32(self) -> Problem:
        """Return a copy whose stacks are float32. It is for sampling, and is too imprecise for finite differences."""
        stacks = self.target.blocks, self.target.approximation, self.zero_latent, self.zero_stack
        _, (blocks, approximation, zero_latent, zero_stack) = map_stacks(self.layout, _convert_stacks, None, stacks)
        target = replace(self.target, blocks=blocks, approximation=approximation)
        return replace(self, target=target, zero_latent=zero_latent, zero_stack=zero_stack)

    def jit_function(self, function: Callable[..., Any]) -> Any:
        """Apply `jit_for_devices` to a `function` of the target, for this problem's devices."""
        return jit_for_devices(function, self.layout.devices)
