"""Leave-one-subject-out cross-validation by Pareto-smoothed importance sampling (PSIS), and prior sensitivity."""

import hashlib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from jaxjoint.backend.threads import map_in_threads
from jaxjoint.data.cohort import Cohort
from jaxjoint.data.columns import normalize_label
from jaxjoint.data.identifiers import argsort_ids
from jaxjoint.errors import ConvergenceWarning, ModelError, format_count, format_values
from jaxjoint.evaluation.pointwise_likelihood import iterate_log_likelihoods
from jaxjoint.evaluation.psis import compute_pointwise_loo
from jaxjoint.inference.random_effects import ParameterDraws

LIKELIHOOD_PARTS = ("joint", "events")
MAX_PARETO_K = 0.7
_CHUNK_SIZE = 56
"""The number of subjects that one thread smooths at a time."""
# From this cohort size, a subject is evaluated under only a quarter of the draws, unless it then exceeds a limit.
_MIN_THINNED_SUBJECT_COUNT = 10_000
_MAX_THINNED_P_LOO = 0.025  # The Monte Carlo error of a subject's elpd is then at most 0.01.
_MAX_THINNED_PARETO_K = 0.58  # This is 1 - 1 / log10(256), the limit for reliable estimates from 256 draws.
_SENSITIVITY_THRESHOLD = 0.05
_SCALING_POWERS = (0.99, 1.01)


@dataclass(frozen=True, eq=False)
class Loo:
    """A leave-one-subject-out estimate of how well a fit predicts a new subject.

    Attributes:
        part: the data that are scored: `"joint"` for all of them, or `"events"` for the events given the markers.
        pointwise: each subject's `elpd`, `p_loo` and `pareto_k`, indexed by id.
    """

    part: str
    pointwise: pd.DataFrame

    @property
    def elpd(self) -> float:
        """The expected log predictive density, summed over subjects. Higher is better."""
        return float(self.pointwise["elpd"].sum())

    @property
    def se(self) -> float:
        """The standard error of `elpd`."""
        return _compute_standard_error_of_sum(self.pointwise["elpd"].to_numpy())

    @property
    def p_loo(self) -> float:
        """The effective number of parameters."""
        return float(self.pointwise["p_loo"].sum())

    @property
    def unreliable(self) -> list:
        """The ids of the subjects whose Pareto k is above 0.7."""
        return self.pointwise.index[self.pointwise["pareto_k"] > MAX_PARETO_K].tolist()

    def __repr__(self) -> str:
        scored_data = "all data" if self.part == "joint" else "events given markers"
        return (
            f"Leaving out each of {format_count(len(self.pointwise), 'subject')} ({scored_data}): elpd {self.elpd:.1f} "
            f"(SE {self.se:.1f}), p_loo {self.p_loo:.1f}, largest Pareto k {self.pointwise['pareto_k'].max():.2f}"
        )


def _compute_standard_error_of_sum(values: np.ndarray) -> float:
    return float(np.sqrt(len(values) * values.var()))


def _estimate_pointwise(draws: ParameterDraws, cohort: Cohort, part: str) -> np.ndarray:
    """Return each subject's elpd, p_loo and Pareto k, shaped (3, subject)."""
    estimates = np.zeros((3, len(cohort.ids)))
    for subject_indices, log_likelihood in iterate_log_likelihoods(draws, cohort, events_only=part == "events"):
        chunks = np.split(log_likelihood, range(_CHUNK_SIZE, len(subject_indices), _CHUNK_SIZE), axis=1)
        estimates[:, subject_indices] = np.hstack(map_in_threads(compute_pointwise_loo, chunks))
    return estimates


def compute_loo(draws: ParameterDraws, cohort: Cohort, part: str) -> Loo:
    """Compute the PSIS estimates for `Fit.loo`, and warn if any Pareto k exceeds `MAX_PARETO_K`.

    Args:
        draws: the posterior draws of the parameters.
        cohort: the subjects that the model was fitted to.
        part: one of `LIKELIHOOD_PARTS`.
    """
    is_large = len(cohort.ids) >= _MIN_THINNED_SUBJECT_COUNT
    estimates = _estimate_pointwise(draws.quarters[0] if is_large else draws, cohort, part)
    _, p_loo, pareto_k = estimates
    influential_indices = np.flatnonzero(~((p_loo <= _MAX_THINNED_P_LOO) & (pareto_k <= _MAX_THINNED_PARETO_K)))
    if is_large and len(influential_indices):
        estimates[:, influential_indices] = _estimate_pointwise(
            draws, cohort.select_subjects(influential_indices), part
        )

    pointwise = pd.DataFrame(estimates.T, index=cohort.ids, columns=["elpd", "p_loo", "pareto_k"])
    result = Loo(part, pointwise.iloc[argsort_ids(cohort.ids)])
    unreliable_ids = result.unreliable
    if unreliable_ids:
        warnings.warn(
            f"Pareto k is above {MAX_PARETO_K} for {format_count(len(unreliable_ids), 'subject')} "
            f"(ids {format_values(unreliable_ids)}), whose elpd is unreliable. "
            "Use cross_validate(), or refit without them.",
            ConvergenceWarning,
            stacklevel=4,
        )
    return result


def compute_data_fingerprints(cohort: Cohort) -> dict[str, object]:
    """Return fingerprints of the subjects, follow-up and marker values, to test whether fits have the same data.

    The fingerprints depend neither on the names of the submodels nor on the order of the subjects.
    """
    id_order = argsort_ids(cohort.ids)
    id_rank = np.argsort(id_order)
    subject_count = len(id_rank)

    def hash_rows(subject_index: np.ndarray, *columns: np.ndarray) -> bytes:
        table = np.array([id_rank[subject_index], *columns], float) + 0.0  # The addition converts -0.0 to 0.0.
        return hashlib.sha256(table[:, np.lexsort(table)].tobytes()).digest()

    follow_up_hashes = []
    for follow_up in cohort.follow_up.values():
        subject_index = follow_up.subject_index
        is_event = follow_up.event > 0
        entry_time = np.full(subject_count, np.inf)
        np.minimum.at(entry_time, subject_index, follow_up.start)
        exposure = np.bincount(subject_index, follow_up.right_bound - follow_up.start, subject_count).astype(np.float32)
        event_hash = hash_rows(subject_index[is_event], follow_up.stop[is_event], follow_up.right_bound[is_event])
        exposure_hash = hash_rows(np.arange(subject_count), entry_time, exposure)
        follow_up_hashes.append(event_hash + exposure_hash)
    marker_hashes = [
        hash_rows(visits.subject_index, visits.observed.response, visits.observed.censoring_side)
        for visits in cohort.markers.values()
    ]
    ids = [str(normalize_label(subject_id)) for subject_id in cohort.ids[id_order].tolist()]
    return {"subjects": ids, "events or follow-up": sorted(follow_up_hashes), "marker values": sorted(marker_hashes)}


def _compute_stacking_weights(elpd: np.ndarray) -> np.ndarray:
    """Return the mixture weights that maximize the log predictive density, given `elpd` shaped (model, subject)."""
    import xarray
    from arviz_stats import compare
    from arviz_stats.utils import ELPDDataLOO

    # Stacking reads only the pointwise values. The other fields are required, but do not affect the weights.
    unused_fields = {"se": 1.0, "p": 1.0, "n_samples": 1, "warning": False, "good_k": MAX_PARETO_K}
    results = {
        str(index): ELPDDataLOO(
            elpd=values.sum(),
            elpd_i=xarray.DataArray(values),
            pareto_k=xarray.DataArray(np.zeros(len(values))),
            n_data_points=len(values),
            scale="log",
            **unused_fields,
        )
        for index, values in enumerate(elpd)
    }
    with warnings.catch_warnings(action="ignore"):  # The warnings are about columns that are not used here.
        return compare(results, method="stacking", round_to="none").loc[list(results), "weight"].to_numpy()


def compare_loo_results(results: Mapping[str, Loo]) -> pd.DataFrame:
    """Rank fits of the same data by elpd, and compute their stacking weights.

    Args:
        results: the leave-one-out estimates of each fit, by name.

    Returns:
        A table with one row per fit, best first. `elpd_diff` and `se_diff` are relative to the best fit.
    """
    names = sorted(results, key=lambda name: -results[name].elpd)
    elpd = np.array([results[name].pointwise["elpd"] for name in names])
    stacking_weights = _compute_stacking_weights(elpd)
    elpd_differences = elpd - elpd[0]
    columns = {
        "elpd": elpd.sum(axis=1),
        "se": [results[name].se for name in names],
        "elpd_diff": elpd_differences.sum(axis=1),
        "se_diff": [_compute_standard_error_of_sum(differences) for differences in elpd_differences],
        "p_loo": [results[name].p_loo for name in names],
        "weight": stacking_weights,
        "pareto_k": [results[name].pointwise["pareto_k"].max() for name in names],
    }
    return pd.DataFrame(columns, index=pd.Index(names, name="model"))


def compute_prior_sensitivity(draws: ParameterDraws, cohort: Cohort) -> pd.DataFrame:
    """Compute the power-scaling sensitivities for `Fit.prior_sensitivity`.

    By convention, hierarchical priors, whose scale is estimated, are not power-scaled.

    Args:
        draws: the posterior draws of the parameters.
        cohort: the subjects that the model was fitted to.

    Returns:
        A table with one row per parameter, and the columns `prior`, `likelihood` and `diagnosis`.
    """
    from arviz_stats.base import array_stats

    if not draws.design.parameter_transform.prior_weight:
        raise ModelError("prior_sensitivity() has no prior to scale: the fit has priors='flat'.")
    parameters = draws.global_terms.kernel_terms.parameters
    batches = iterate_log_likelihoods(draws, cohort, events_only=False)
    log_densities = {
        "prior": np.asarray(parameters.log_prior) - np.asarray(parameters.log_hierarchical_prior),
        "likelihood": np.sum([log_likelihood.sum(axis=1) for _, log_likelihood in batches], axis=0),
    }
    table = pd.DataFrame(index=pd.MultiIndex.from_tuples(draws.design.labels, names=["submodel", "term"]))
    for component, log_density in log_densities.items():
        weights = [
            special.softmax(array_stats.power_scale_lw(log_density[None], alpha=power, axis=(0, 1), prob=0.05)[0])
            for power in _SCALING_POWERS
        ]
        table[component] = [
            array_stats.power_scale_sense(parameter_draws[None], *weights, *_SCALING_POWERS).item()
            for parameter_draws in draws.values.T
        ]
    is_prior_sensitive = table["prior"] >= _SENSITIVITY_THRESHOLD
    is_likelihood_sensitive = table["likelihood"] >= _SENSITIVITY_THRESHOLD
    diagnosis = np.select(
        [is_prior_sensitive & is_likelihood_sensitive, is_prior_sensitive],
        ["prior and data conflict", "the prior dominates"],
        "",
    )
    return table.assign(diagnosis=diagnosis)
