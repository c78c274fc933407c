"""Posteriors by brute-force integration, for models that are small enough."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
from scipy import special, stats

import jaxjoint as jj
from support import oracle

# About 200 comparisons are made, and errors estimated from batches have heavier tails than a normal.
MAX_Z_SCORE = 4.5
LKJ_ETA = 2.0
CORRELATION_LABEL = ("random", "cor(a:Intercept, b:Intercept)")
# Few and noisy measurements, so that the events are informative about the random effects.
SUBJECTS = pd.DataFrame(
    {
        "id": range(8),
        "stop": [0.4, 3.0, 1.1, 3.0, 0.7, 2.2, 2.6, 1.6],
        "status": ["dead", "alive", "dead", "alive", "dead", "dead", "alive", "dead"],
    }
)
VISITS = pd.DataFrame(
    [
        (0, 0.0, 1.3, 0.9),
        (1, 0.0, -0.9, 0.7),
        (1, 1.0, -0.2, np.nan),
        (1, 2.5, -0.6, 1.1),
        (2, 0.0, 0.2, 0.1),
        (2, 0.9, 1.1, 1.0),
        (3, 0.0, 0.4, -0.8),
        (3, 2.0, -0.3, -0.2),
        (4, 0.3, -0.4, -1.0),
        (5, 0.0, -0.1, 0.5),
        (5, 1.0, 0.8, -0.3),
        (5, 2.0, 0.5, 0.2),
        (6, 0.5, -1.2, 0.3),
        (6, 1.5, np.nan, -0.4),
    ],  # subject 7 has no visit
    columns=["id", "t", "a", "b"],
)
COHORT = oracle.make_cohort(VISITS, SUBJECTS)


@dataclass(frozen=True)
class ModelCase:
    markers: dict  # name -> formula
    term: str  # the hazard's only term
    association_fn: Callable  # the same term, as a function of the markers' values
    priors: dict  # label -> (name, *arguments), on everything but the correlation
    nodes: int  # Gauss-Hermite nodes per effect

    @property
    def labels(self):
        return [*self.priors, CORRELATION_LABEL] if len(self.markers) == 2 else list(self.priors)


SHARED_PRIORS = {
    ("a", "Intercept"): ("Normal", 0, 0.5),
    ("a", "sigma"): ("LogNormal", -0.5, 0.3),
    ("random", "sd(a:Intercept)"): ("Gamma", 9, 14),
    ("death", "Intercept"): ("Normal", -1.2, 0.7),
}
CASES = {
    "value": ModelCase(
        {"a": "a ~ t + (1 | id)"},
        "value(a)",
        lambda a: a,
        SHARED_PRIORS
        | {
            ("a", "t"): ("StudentT", 8, 0, 0.2),
            ("random", "sd(a:Intercept)"): ("Normal", 0.4, 0.4),  # with mass near 0
            ("death", "value(a)"): ("Normal", 1, 0.6),
        },
        nodes=24,
    ),
    # In the next two, the log survival factor is not concave in b.
    "exp": ModelCase(
        {"a": "a ~ 1 + (1 | id)"},
        "exp(value(a))",
        np.exp,
        SHARED_PRIORS | {("death", "exp(value(a))"): ("Normal", 0.2, 0.3)},
        nodes=64,
    ),
    "product": ModelCase(
        {"a": "a ~ 1 + (1 | id)", "b": "b ~ 1 + (1 | id)"},
        "value(a):value(b)",
        np.multiply,
        SHARED_PRIORS
        | {
            ("b", "Intercept"): ("Normal", 0.2, 0.4),
            ("b", "sigma"): ("Gamma", 12, 20),
            ("random", "sd(b:Intercept)"): ("LogNormal", -0.5, 0.25),
            ("death", "value(a):value(b)"): ("Normal", 0.8, 0.4),
        },
        nodes=12,
    ),
}


def make_joint_model(name):
    case = CASES[name]
    priors = {label: getattr(jj, kind)(*arguments) for label, (kind, *arguments) in case.priors.items()}
    if CORRELATION_LABEL in case.labels:
        priors["random", "cor"] = jj.LKJ(LKJ_ETA)
    event = jj.Event(f"Surv(stop, status == 'dead') ~ {case.term}", baseline="exponential")
    return jj.JointModel(case.markers, {"death": event}, id="id", time="t", priors=priors, check_times=False)


def make_correlation_matrices(case, p):
    effect_count = len(case.markers)
    return np.eye(effect_count) + np.reshape(p.get(CORRELATION_LABEL, 0.0), (-1, 1, 1)) * (1 - np.eye(effect_count))


def condition_on_markers(case, p, subject):
    """The markers' log marginal density, and the mean and covariance of b given them, a visit at a time."""
    sd = np.transpose([p["random", f"sd({marker}:Intercept)"] for marker in case.markers])
    covariance = sd[:, :, None] * sd[:, None, :] * make_correlation_matrices(case, p)
    mean, log_density = np.zeros_like(sd), 0.0
    for k, marker in enumerate(case.markers):
        for t, y in zip(subject.visits["t"], subject.visits[marker], strict=True):
            if np.isnan(y):
                continue
            residual = y - p[marker, "Intercept"] - p.get((marker, "t"), 0) * t - mean[:, k]
            variance = covariance[:, k, k] + p[marker, "sigma"] ** 2
            log_density -= (residual**2 / variance + np.log(2 * np.pi * variance)) / 2
            gain = covariance[:, k] / variance[:, None]
            mean = mean + gain * residual[:, None]
            covariance = covariance - gain[:, :, None] * covariance[:, None, k]
    return log_density, mean, covariance


def integrate_subject(case, p, subject):
    """The log marginal likelihood (point), and the first two moments of b (moment, effect, point)."""
    log_markers, mean, covariance = condition_on_markers(case, p, subject)
    x, w = special.roots_hermitenorm(case.nodes)
    index = np.array(list(product(range(case.nodes), repeat=len(case.markers)))).T
    b = (mean[:, :, None] + np.linalg.cholesky(covariance) @ x[index]).transpose(1, 2, 0)  # effect, node, point

    # A marker has a trend only where the log hazard is linear in it, so the log hazard is linear in time.
    alpha = p["death", case.term]
    association_at_zero = case.association_fn(*(p[marker, "Intercept"] + b[k] for k, marker in enumerate(case.markers)))
    log_start = np.clip(p["death", "Intercept"] + alpha * association_at_zero, -300, 300)
    log_hazard_change = np.clip(alpha * p.get(("a", "t"), 0) * subject.stop, -300, 300)
    log_survival = (subject.status == "dead") * (log_start + log_hazard_change)
    log_survival -= np.exp(log_start) * (subject.stop * special.exprel(log_hazard_change))

    max_log_survival = log_survival.max(axis=0)
    weights = (w / w.sum())[index].prod(axis=0)[:, None] * np.exp(log_survival - max_log_survival)
    total = weights.sum(axis=0)
    moments = np.array([(weights * b).sum(axis=1), (weights * b * b).sum(axis=1)]) / total
    return log_markers + max_log_survival + np.log(total), moments


def draw_importance_sample(case, centre, scale, point_count, rng):
    """Points of theta, unconstrained and constrained; their normalised weights; and the moments of b at each."""
    unconstrained, log_proposal = oracle.draw_student_points(centre, scale, point_count, rng, df=8)
    p, log_weight = {}, -log_proposal
    for label, x in zip(case.labels, unconstrained, strict=True):
        if label == CORRELATION_LABEL:
            p[label] = np.tanh(np.clip(x, -12, 12))
            log_weight += oracle.compute_log_lkj(make_correlation_matrices(case, p), LKJ_ETA) + np.log1p(
                -(p[label] ** 2)
            )
        elif label[1].startswith(("sigma", "sd(")):
            # The logarithm of an SD that could be 0 has a long tail, whose rare weights would hide their own error.
            p[label] = (1 + x / 2) ** 2
            log_jacobian = np.log(np.maximum(1 + x / 2, 1e-300))
            log_weight += oracle.compute_log_prior(case.priors[label], label, p[label]) + log_jacobian
        else:
            p[label] = x
            log_weight += oracle.compute_log_prior(case.priors[label], label, x)
    with np.errstate(over="ignore"):
        log_likelihoods, moments = zip(*(integrate_subject(case, p, s) for s in COHORT), strict=True)
    weights = special.softmax(log_weight + sum(log_likelihoods))
    return unconstrained, np.array(list(p.values())), weights, np.array(moments)


STATISTICS = ["mean", "variance", "lower tail", "upper tail"]


def compute_statistics(x, centre, scale):
    """The functions of a parameter whose expectations are compared. Any fixed centre and scale are valid."""
    z = (x - centre) / scale
    return np.array([z, z**2, z < -1.25, z > 1.25])


@dataclass(frozen=True)
class ExactPosterior:
    labels: list
    centre: np.ndarray  # (label)
    sd: np.ndarray
    expected: np.ndarray  # (statistic, label)
    error: np.ndarray
    effects: pd.DataFrame  # by (id, marker): estimate, sd, and the larger of their errors


def integrate_posterior(case, point_count=2**12, replicate_count=12, seed=0):
    rng = np.random.default_rng(seed)
    centre, scale = np.full(len(case.labels), -0.2), 0.6 * np.eye(len(case.labels))
    for _ in range(4):  # fit the proposal, on points that are then discarded
        unconstrained, values, weights, _ = draw_importance_sample(case, centre, scale, 2**11, rng)
        centre = unconstrained @ weights
        scale = np.linalg.cholesky(np.cov(unconstrained, aweights=weights) + 0.005 * np.eye(len(centre)))
    mean = values @ weights
    sd = np.sqrt((values - mean[:, None]) ** 2 @ weights)

    expected, effects = [], []
    for _ in range(replicate_count):
        _, values, weights, moments = draw_importance_sample(case, centre, scale, point_count, rng)
        assert 1 / (weights @ weights) > point_count / 10, "the proposal is too poor to trust"
        expected.append(compute_statistics(values, mean[:, None], sd[:, None]) @ weights)
        first_moment, second_moment = (moments @ weights).transpose(1, 0, 2).reshape(2, -1)
        effects.append([first_moment, np.sqrt(second_moment - first_moment**2)])
    table = pd.DataFrame(
        np.column_stack([*np.mean(effects, axis=0), stats.sem(effects).max(axis=0)]),
        index=pd.MultiIndex.from_product([SUBJECTS["id"], list(case.markers)], names=["id", "marker"]),
        columns=["estimate", "sd", "error"],
    )
    return ExactPosterior(case.labels, mean, sd, np.mean(expected, axis=0), stats.sem(expected), table)


@cache
def get_exact_posterior(name):
    return integrate_posterior(CASES[name])


def compute_mcse(values, batch_count=20):
    """The Monte Carlo standard error of the mean over the last two axes (chain, draw), by batch means."""
    batch_length = values.shape[-1] // batch_count
    means = values[..., : batch_count * batch_length].reshape(*values.shape[:-2], -1, batch_length).mean(axis=-1)
    return stats.sem(means, axis=-1)


def assert_matches_exact_posterior(fit, exact, *, min_ess=1000):
    """Assert that a fit agrees with the exact posterior within Monte Carlo error.

    A chain that hardly moves has errors so wide that it would agree with anything, so each parameter must
    also have `min_ess` effective draws. Lower it, or draw more, for a sampler that is deliberately mistuned.
    """
    assert sorted(fit.summary().index) == sorted(exact.labels)
    z_scores, ess_by_label = {}, {}
    for k, (submodel, term) in enumerate(exact.labels):
        draws = fit.draws["posterior"][submodel].sel({f"{submodel}_term": term})
        values = compute_statistics(draws.transpose("chain", "draw").to_numpy(), exact.centre[k], exact.sd[k])
        errors = compute_mcse(values)
        ess_by_label[submodel, term] = values[0].var() / errors[0] ** 2
        scores = (values.mean(axis=(1, 2)) - exact.expected[:, k]) / np.hypot(errors, exact.error[:, k])
        z_scores |= {(submodel, term, name): z for name, z in zip(STATISTICS, scores, strict=True)}
    assert all(ess >= min_ess for ess in ess_by_label.values()), f"too few effective draws: {ess_by_label}"

    # A fit keeps no draws of b, so its errors are bounded: each effect is taken to mix at least half as well
    # as the slowest parameter. The same bound serves an SD while the kurtosis is below 5.
    effects = fit.random_effects().set_index(["id", "marker"])
    assert sorted(effects.index) == sorted(exact.effects.index)
    error = np.hypot(exact.effects["sd"] / np.sqrt(min(ess_by_label.values()) / 2), exact.effects["error"])
    for column in ["estimate", "sd"]:
        scores = (effects[column].reindex(exact.effects.index) - exact.effects[column]) / error
        z_scores |= {(*key, column): z for key, z in scores.items()}

    failures = {key: round(float(z), 1) for key, z in z_scores.items() if not abs(z) < MAX_Z_SCORE}
    assert not failures, f"standard errors away from the exact posterior: {failures}"
