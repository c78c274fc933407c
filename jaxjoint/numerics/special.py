"""Special functions, in forms that are cheap to evaluate and to differentiate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxjoint.numerics.pytree import Array

LOG_SQRT_TWO_PI = math.log(2 * math.pi) / 2
_STIRLING_COEFFICIENTS = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)
# The numerator and denominator for the centre, the tail and the far tail, each in order of decreasing power.
_WICHURA_COEFFICIENTS = (
    (2509.0809287301227, 33430.57558358813, 67265.7709270087, 45921.95393154987,
     13731.69376550946, 1971.5909503065513, 133.14166789178438, 3.3871328727963665),
    (5226.495278852854, 28729.085735721943, 39307.89580009271, 21213.794301586597,
     5394.196021424751, 687.1870074920579, 42.31333070160091, 1.0),
    (0.0007745450142783414, 0.022723844989269184, 0.2417807251774506, 1.2704582524523684,
     3.6478483247632045, 5.769497221460691, 4.630337846156546, 1.4234371107496835),
    (1.0507500716444169e-09, 0.0005475938084995345, 0.015198666563616457, 0.14810397642748008,
     0.6897673349851, 1.6763848301838038, 2.053191626637759, 1.0),
    (2.0103343992922881e-07, 2.7115555687434876e-05, 0.0012426609473880784, 0.026532189526576124,
     0.29656057182850487, 1.7848265399172913, 5.463784911164114, 6.657904643501103),
    (2.0442631033899397e-15, 1.421511758316446e-07, 1.8463183175100548e-05, 0.0007868691311456133,
     0.014875361290850615, 0.1369298809227358, 0.599832206555888, 1.0),
)  # fmt: skip


def _compute_rising_factorial(x: Array) -> tuple[Array, Array]:
    """Return x (x + 1) ... (x + 7) and its derivative."""
    quadratic = x * (x + 7)
    product = quadratic * (quadratic + 6) * (quadratic + 10) * (quadratic + 12)
    derivative = (2 * x + 7) * _evaluate_polynomial((4, 84, 504, 720), quadratic)
    return product, derivative


@jax.custom_jvp
def log_gamma(x: Array) -> Array:
    """Return log Gamma(x) for x > 0, from Stirling's series at x + 8. XLA's version has extra cost for negative x."""
    shifted = x + 8
    series = _evaluate_polynomial(_STIRLING_COEFFICIENTS[::-1], shifted**-2) / shifted
    return (shifted - 0.5) * log(shifted) - shifted + LOG_SQRT_TWO_PI + series - log(_compute_rising_factorial(x)[0])


def _compute_digamma(x: Array) -> Array:
    shifted = x + 8
    rising_factorial, rising_derivative = _compute_rising_factorial(x)
    coefficients = [(2 * k + 1) * coefficient for k, coefficient in enumerate(_STIRLING_COEFFICIENTS)]
    series = _evaluate_polynomial(coefficients[::-1], shifted**-2)
    return log(shifted) - (0.5 * shifted + series) * shifted**-2 - rising_derivative / rising_factorial


log_gamma.defjvps(lambda tangent, _, x: tangent * _compute_digamma(x))


@jax.custom_jvp
def softplus(x: Array) -> Array:
    """Return log(1 + exp(x)), from the Taylor series of artanh, which is vectorised, unlike XLA's log1p."""
    ratio = 1 / (1 + 2 * jnp.exp(jnp.abs(x)))
    return jnp.maximum(x, 0) + ratio * _evaluate_polynomial([2 / power for power in range(31, 0, -2)], ratio * ratio)


softplus.defjvps(lambda tangent, _, x: tangent / (1 + jnp.exp(-x)))


def log_ndtr(x: Array) -> Array:
    """Return the log of the standard normal CDF, with one logarithm. Below -35, extrapolate with the Mills ratio."""

    def approximate_mills_ratio(x: Any) -> Any:
        inverse = 1 / x
        return inverse * (1 - inverse**2 * (1 - 3 * inverse**2))

    central_x = jnp.where(x < -35, -35, x)
    tail_x = jnp.where(x < -35, x, -35)
    twice_cdf = jax.lax.erfc(central_x * -math.sqrt(0.5))
    scaled_cdf = twice_cdf * (approximate_mills_ratio(tail_x) * (0.5 / approximate_mills_ratio(-35.0)))
    return log(scaled_cdf) - (tail_x * tail_x - 35**2) / 2


def _evaluate_polynomial(coefficients: Sequence[Any], x: Array) -> Array:
    """Evaluate a polynomial by Horner's method. `coefficients` are in order of decreasing power."""
    return reduce(lambda total, coefficient: total * x + coefficient, coefficients)


@jax.custom_jvp
def log(x: Array) -> Array:
    """Return the natural logarithm, computed in float64 with arithmetic and bit operations only.

    XLA's float64 logarithm calls the C library, which prevents vectorisation of the enclosing loop. For positive x
    below 2e-308 the result is about -709, unless the device flushes subnormal numbers to 0.
    """
    if jnp.result_type(x) == jnp.float32:
        return jnp.log(x)
    sqrt_half_bits = 0x3FE6A09E667F3BCD
    bits = jax.lax.bitcast_convert_type(jnp.asarray(x, float), jnp.int64) - sqrt_half_bits
    mantissa = jax.lax.bitcast_convert_type((bits & (2**52 - 1)) + sqrt_half_bits, jnp.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    # This is the series of 2 artanh(ratio) / ratio, and 2 artanh(ratio) = log(mantissa).
    series = _evaluate_polynomial([2 / power for power in range(21, 0, -2)], ratio * ratio)
    logarithm = (bits >> 52).astype(jnp.int32) * math.log(2) + ratio * series
    return jnp.where(x > 0, jnp.where(x < jnp.inf, logarithm, x), jnp.where(x == 0, -jnp.inf, jnp.nan))


log.defjvps(lambda tangent, _, x: tangent / x)


def normal_quantile(p: Array) -> Array:
    """Return the standard normal quantile for 0 < p < 1, by Wichura's algorithm AS 241, which is accurate to 1e-16.

    Unlike XLA's version, it is vectorised.
    """

    def evaluate_numerator_and_denominator(region: int, x: Array) -> tuple[Array, ...]:
        return tuple(_evaluate_polynomial(row, x) for row in _WICHURA_COEFFICIENTS[2 * region : 2 * region + 2])

    offset = p - 0.5
    tail_variable = jnp.sqrt(-log(jnp.minimum(p, 1 - p)))
    is_central = jnp.abs(offset) <= 0.425
    central_terms = evaluate_numerator_and_denominator(0, 0.180625 - offset * offset)
    tail_terms = evaluate_numerator_and_denominator(1, tail_variable - 1.6)
    far_tail_terms = evaluate_numerator_and_denominator(2, tail_variable - 5)
    numerator, denominator = (
        jnp.where(is_central, central, jnp.where(tail_variable <= 5, tail, far_tail))
        for central, tail, far_tail in zip(central_terms, tail_terms, far_tail_terms, strict=True)
    )
    return jnp.where(is_central, offset, jnp.sign(offset)) * numerator / denominator


def log_one_minus_exp(x: Array) -> Array:
    """Return log(1 - exp(x)) for x < 0."""
    return log(-jnp.expm1(x))


@dataclass(frozen=True)
class BinaryLink:
    """A link function for a probability p. `name` is "logit", "probit" or "cloglog"."""

    name: str

    def compute_log_probs(self, predictor: Array) -> tuple[Array, Array]:
        """Return log p and log(1 - p) at the linear `predictor`."""
        if self.name == "probit":
            log_smaller = log_ndtr(jnp.where(predictor < 0, predictor, -predictor))
            log_larger = jnp.log1p(-jnp.exp(log_smaller))
            return jnp.where(predictor < 0, log_smaller, log_larger), jnp.where(predictor < 0, log_larger, log_smaller)
        if self.name == "cloglog":
            log_complement = -jnp.exp(predictor)
            return log_one_minus_exp(log_complement), log_complement
        log_complement = -softplus(predictor)
        return predictor + log_complement, log_complement

    def to_probability(self, predictor: np.ndarray) -> np.ndarray:
        """Apply the inverse link function."""
        if self.name == "cloglog":
            return -np.expm1(-np.exp(predictor))
        if self.name == "probit":
            return special.ndtr(predictor)
        return special.expit(predictor)

    def to_predictor(self, probability: np.ndarray) -> np.ndarray:
        """Apply the link function."""
        if self.name == "cloglog":
            return np.log(-np.log1p(-probability))
        if self.name == "probit":
            return special.ndtri(probability)
        return special.logit(probability)

    @property
    def latent_sd(self) -> float:
        """The SD of the latent distribution whose CDF is the inverse link function."""
        return {"logit": math.pi / math.sqrt(3), "probit": 1.0, "cloglog": math.pi / math.sqrt(6)}[self.name]
