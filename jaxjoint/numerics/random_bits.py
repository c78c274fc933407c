"""The SplitMix64 random number generator, which runs in a tenth of Threefry's time and compiles much faster."""

import math
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl  # A lazy import would invalidate JAX's compiled functions.
from jaxtyping import Float, UInt64

from jaxjoint.numerics.pytree import Array


def splitmix64(key: UInt64[Array, "..."], counter: UInt64[Array, "..."]) -> UInt64[Array, "..."]:
    """Return the 64-bit outputs at the indices `counter` of the SplitMix64 stream that is seeded with `key`."""
    x = key + counter * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


def generate_uniforms(
    key: UInt64[Array, ""], stream_index: Any, shape: tuple[int, ...], dtype: Any, xp: Any = jnp
) -> Float[Array, "..."]:
    """Return uniform variates in the open interval (0, 1), shaped (*stream_index.shape, *shape).

    Each `stream_index` selects a separate range of counters, and `xp` is the array namespace.
    """
    count = math.prod(shape)
    first_counter = stream_index.astype(np.uint64)[..., None] * np.uint64(count)
    bits = splitmix64(key, first_counter + xp.arange(count, dtype=np.uint64))
    float_info = np.finfo(dtype)
    integers = (bits >> (64 - float_info.nmant)).astype(f"int{float_info.bits}")
    return ((integers.astype(dtype) + 0.5) * 2.0**-float_info.nmant).reshape(*stream_index.shape, *shape)


def _to_key_data(key: UInt64[Array, "..."]) -> Array:
    """Split 64-bit keys into their high and low 32-bit words, on a new last axis."""
    return jnp.stack([key >> 32, key], axis=-1).astype(jnp.uint32)


def _generate_bits(key_data: Array, shape: tuple[int, ...]) -> Array:
    key = key_data[0].astype(jnp.uint64) << 32 | key_data[1]
    return splitmix64(key, jnp.arange(1, math.prod(shape) + 1, dtype=jnp.uint64)).reshape(shape)


@cache
def _get_prng_implementation() -> Any:
    return define_prng_impl(
        key_shape=(2,),
        seed=lambda seed: _to_key_data(jnp.uint64(seed)),
        split=lambda key_data, shape: _to_key_data(_generate_bits(key_data, shape)),
        random_bits=lambda key_data, bit_width, shape: _generate_bits(key_data, shape).astype(f"uint{bit_width}"),
        fold_in=lambda key_data, data: _to_key_data(splitmix64(_generate_bits(key_data, ()), jnp.uint64(data))),
        name="splitmix",
        tag="splitmix",
    )


def wrap_prng_key(key: UInt64[Array, ""]) -> Array:
    """Convert a 64-bit integer to a `jax.random` key that uses SplitMix64."""
    return jax.random.wrap_key_data(_to_key_data(key), impl=_get_prng_implementation())
