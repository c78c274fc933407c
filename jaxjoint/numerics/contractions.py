"""Contractions over the short leading axes of arrays whose last axis is long.

They use matrix products because XLA fuses explicit sums of terms into loops that it cannot vectorise. They have
custom derivatives because the automatic ones transpose or pad the long arrays, which costs more than the arithmetic.
"""

from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxjoint.numerics.pytree import Array

_MAX_UNROLLED_ROW_COUNT = 6


@jax.custom_vjp
def contract_rows(weights: Float[Array, "*sum row"], rows: Float[Array, "row *rest"]) -> Float[Array, "..."]:
    """Return weighted sums of `rows`, by contracting the last axis of `weights` with the first axis of `rows`."""
    if len(rows) == 1:
        new_axes = [None] * (rows.ndim - 1)
        return weights[..., 0][(..., *new_axes)] * rows[0]
    return jnp.tensordot(weights, rows, 1)


def _compute_row_products(
    left: Float[Array, "left last"], right: Float[Array, "right last"]
) -> Float[Array, "left right"]:
    """Return `left @ right.T`, as a series of matrix-vector products if either operand has few rows."""
    if len(left) > len(right):
        return _compute_row_products(right, left).T
    if 0 < len(left) <= _MAX_UNROLLED_ROW_COUNT:
        return jnp.stack([right @ row for row in left])
    return left @ right.T


def _contract_rows_bwd(residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    weights, rows = residuals
    sum_count = int(np.prod(weights.shape[:-1]))
    row_size = int(np.prod(rows.shape[1:]))
    flat_cotangent = cotangent.reshape(sum_count, row_size)
    flat_rows = rows.reshape(len(rows), row_size)
    weights_cotangent = _compute_row_products(flat_cotangent, flat_rows)
    rows_cotangent = contract_rows(weights.reshape(sum_count, len(rows)).T, flat_cotangent)
    return weights_cotangent.reshape(weights.shape), rows_cotangent.reshape(rows.shape).astype(rows.dtype)


contract_rows.defvjp(lambda weights, rows: (contract_rows(weights, rows), (weights, rows)), _contract_rows_bwd)


def sum_rows(rows: Float[Array, "row *rest"]) -> Float[Array, "*rest"]:
    """Return the sum of `rows` over the first axis."""
    return jnp.tensordot(np.ones(len(rows), rows.dtype), rows, 1)


@jax.custom_vjp
def contract_rows_batched(
    weights: Float[Array, "row last"], rows: Float[Array, "row node last"]
) -> Float[Array, "node last"]:
    """Return weighted sums of `rows`, with `weights` that vary along the last axis."""
    return reduce(jnp.add, map(jnp.multiply, weights, rows, strict=False))


def _contract_rows_batched_bwd(residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    weights, rows = residuals
    rows_cotangent = weights[:, None] * cotangent  # XLA removes this if `rows` is constant.
    products = rows * cotangent
    if len(cotangent) <= 2 * _MAX_UNROLLED_ROW_COUNT:
        return reduce(jnp.add, products.swapaxes(0, 1)), rows_cotangent
    return products.sum(axis=1), rows_cotangent


contract_rows_batched.defvjp(
    lambda weights, rows: (contract_rows_batched(weights, rows), (weights, rows)), _contract_rows_batched_bwd
)


@jax.custom_vjp
def gather_columns(table: Float[Array, "row entry"], index: Int[Array, " last"]) -> Float[Array, "row last"]:
    """Return `table[:, index]`, without a bounds check.

    The VJP is a product with a one-hot matrix, whose summation order is deterministic, unlike a GPU's scatter-add.
    """
    return table.at[:, index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _gather_columns_bwd(residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, None]:
    table, index = residuals
    one_hot = (index == np.arange(table.shape[1], dtype=index.dtype)[:, None]).astype(table.dtype)
    return _compute_row_products(cotangent, one_hot), None


gather_columns.defvjp(lambda table, index: (gather_columns(table, index), (table, index)), _gather_columns_bwd)


@jax.custom_jvp
def masked_exp(exponent: Float[Array, "*shape"], mask: Bool[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return `exp(exponent)` where `mask` is true, and 0 elsewhere regardless of `exponent`."""
    return jnp.exp(jnp.where(mask, exponent, -jnp.inf))


@masked_exp.defjvp
def _masked_exp_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    exponential = masked_exp(*primals)
    return exponential, exponential * tangents[0]
