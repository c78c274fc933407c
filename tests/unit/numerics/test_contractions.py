"""The kernel's custom numerical primitives, against NumPy, SciPy and finite differences."""

from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from jaxjoint.design.associations.breakpoints import has_restricted_domain, is_nonsmooth
from jaxjoint.formula.expression import Name
from jaxjoint.formula.functions import evaluate_expr
from jaxjoint.formula.parser import parse_expr
from jaxjoint.numerics import contractions
from jaxjoint.numerics.finite_differences import compute_finite_difference, list_difference_steps
from jaxjoint.numerics.random_bits import splitmix64
from jaxjoint.numerics.special import log, log_gamma, normal_quantile, softplus

pytestmark = pytest.mark.unoptimized

RNG = np.random.default_rng(0)
INDEX = RNG.integers(0, 9, 40)
MASK = RNG.random((3, 40)) < 0.5
CASES = {
    "one row": (contractions.contract_rows, lambda w, x: np.einsum("ak,kvs->avs", w, x), [(5, 1), (1, 3, 40)]),
    "one sum": (contractions.contract_rows, lambda w, x: np.einsum("k,kvs->vs", w, x), [(4,), (4, 3, 40)]),
    "many of each": (contractions.contract_rows, lambda w, x: np.einsum("abk,ks->abs", w, x), [(2, 4, 9), (9, 40)]),
    "no rows": (contractions.contract_rows, lambda w, x: np.zeros(40), [(0,), (0, 40)]),
    "total": (contractions.sum_rows, lambda x: x.sum(axis=0), [(7, 40)]),
    "batched": (contractions.contract_rows_batched, partial(np.einsum, "ks,kns->ns"), [(2, 40), (2, 3, 40)]),
    "long batched": (contractions.contract_rows_batched, partial(np.einsum, "ks,kns->ns"), [(2, 8), (2, 15, 8)]),
    "pick": (lambda table: contractions.gather_columns(table, INDEX), lambda table: table[:, INDEX], [(3, 9)]),
    "masked": (lambda x: contractions.masked_exp(x + 1e4 * ~MASK, MASK), lambda x: np.exp(x) * MASK, [(3, 40)]),
}


@pytest.fixture(autouse=True)
def enable_x64():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize(("actual_fn", "reference_fn", "shapes"), CASES.values(), ids=CASES)
def test_contraction_values_and_gradients_match_numpy(actual_fn, reference_fn, shapes):
    point, direction = ([RNG.normal(size=shape) for shape in shapes] for _ in range(2))
    value, vjp_fn = jax.vjp(jax.jit(actual_fn), *point)
    np.testing.assert_allclose(value, reference_fn(*point), rtol=1e-12, atol=1e-14)
    cotangent = RNG.normal(size=value.shape)
    perturbed_values = [
        reference_fn(*(x + step * dx for x, dx in zip(point, direction, strict=True))) for step in (-1e-6, 1e-6)
    ]
    directional_derivative = sum(map(np.vdot, vjp_fn(cotangent), direction, strict=False))
    assert directional_derivative == pytest.approx(
        np.vdot(cotangent, perturbed_values[1] - perturbed_values[0]) / 2e-6, rel=1e-6
    )


def test_log_matches_numpy():
    x = np.r_[np.exp(RNG.uniform(-700, 700, 10**5)), 1 + RNG.normal(size=10**5) * 1e-9, RNG.uniform(0.5, 2, 10**5), 1]
    np.testing.assert_allclose(jax.jit(log)(x), np.log(x), rtol=1e-15)
    np.testing.assert_array_equal(jax.jit(log)(np.array([0, np.inf, -1, np.nan])), [-np.inf, np.inf, np.nan, np.nan])
    assert jax.grad(log)(4.0) == 0.25


def test_normal_quantile_matches_scipy():
    tail = 2.0 ** -np.linspace(1, 53, 5_000)
    p = np.r_[RNG.random(10**5), tail, 1 - tail]
    np.testing.assert_allclose(jax.jit(normal_quantile)(p), special.ndtri(p), rtol=1e-14)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 2**64 - 1))
def test_random_bits_are_uniform_and_unrelated(key):
    uniform = splitmix64(np.uint64(key), np.arange(6 * 4_480, dtype=np.uint64)).reshape(6, -1) / 2.0**64
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 1e-5
    assert np.abs(np.corrcoef(uniform) - np.eye(6)).max() < 5 / np.sqrt(uniform.shape[1])


def test_splitmix64_matches_reference_values():
    assert splitmix64(np.uint64(0), np.array([1, 2], np.uint64)).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_softplus_and_log_gamma_values_and_derivatives_match_scipy():
    x = np.r_[-800, -40, np.linspace(-12, 12, 97), 40, 800]
    positive = np.geomspace(1e-12, 1e12, 97)
    with jax.enable_x64(True):
        softplus_result = jax.vmap(jax.value_and_grad(softplus))(x)
        log_gamma_result = jax.vmap(jax.value_and_grad(log_gamma))(positive)
    np.testing.assert_allclose(softplus_result, [np.logaddexp(0, x), special.expit(x)], rtol=1e-14)
    np.testing.assert_allclose(
        log_gamma_result, [special.gammaln(positive), special.digamma(positive)], rtol=1e-13, atol=1e-13
    )


@pytest.mark.parametrize(
    "formula",
    [
        "abs(x)",
        "exp(pmax(x, 0.25))",
        "pmin(x, -x^2)",
        "I(x > 0.5)",
        "x * I(x <= 1)",
        "x^2",
        "expit(2 * x)",
        "log(x + 9)",
    ],
)
def test_is_nonsmooth_agrees_with_second_differences(formula):
    x = np.linspace(-2, 2, 40_002)
    expr = parse_expr(formula)
    values = evaluate_expr(expr, {Name("x"): x}, np) * 1.0
    max_curvature = np.abs(np.diff(values, 2)).max() / (x[1] - x[0]) ** 2
    assert is_nonsmooth(expr) == (max_curvature > 100)


@pytest.mark.parametrize(
    "formula",
    ["log(m)", "sqrt(m + 1)", "logit(m)", "m^0.5", "m^-1", "x / m", "m^x", "m^3", "m / x", "x^m", "m * log(x)"],
)
def test_has_restricted_domain_detects_terms_that_can_be_undefined(formula):
    expr = parse_expr(formula.replace("m", "value(y)"))
    variables = {parse_expr("value(y)"): np.arange(-4, 5) / 2, Name("x"): 1.5}
    with np.errstate(all="ignore"):
        assert (
            has_restricted_domain(expr) == is_nonsmooth(expr) != np.isfinite(evaluate_expr(expr, variables, np)).all()
        )


@pytest.mark.parametrize("kink", [-5e-7, 5e-7, 1.0])
def test_finite_difference_at_discontinuity_returns_one_sided_slope(kink):
    def gradient(x):
        return np.array([[np.exp(2 * x) + (x > kink), 3 * x], [np.sin(x), -x]])

    displaced_gradients = list(map(gradient, list_difference_steps(1e-6, is_nonsmooth=True)))
    actual = compute_finite_difference(gradient(0), displaced_gradients, 1e-6, axis=1)
    np.testing.assert_allclose(actual, [[2, 3], [1, -1]], rtol=1e-5)
