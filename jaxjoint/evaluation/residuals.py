"""Residuals of markers and of events, computed from draws of theta and of each subject's random effects."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from jaxjoint.backend.batching import PredictionLayout
from jaxjoint.data.cohort import Cohort, is_first_row
from jaxjoint.data.identifiers import argsort_ids
from jaxjoint.design.design import Design
from jaxjoint.evaluation import predictive_checks
from jaxjoint.inference.random_effects import ParameterDraws, RandomEffectSampler, iterate_cohort_batches
from jaxjoint.simulation import trajectories
from jaxjoint.simulation.event_times import compute_cumulative_hazards
from jaxjoint.spec.model import Specification

MARKER_RESIDUAL_KINDS = ("subject", "marginal", "quantile")
EVENT_RESIDUAL_KINDS = ("martingale", "cox_snell")
RESIDUAL_DRAW_COUNT = 128
_REPLICATE_COUNT = 40
_MAX_SIMULATED_SUBJECT_COUNT = 1_000


def _draw_antithetic_normals(effect_count: int, seed: int) -> np.ndarray:
    """Return antithetic pairs of standard normal draws, shaped (`RESIDUAL_DRAW_COUNT`, effect, 1).

    If there are more pairs than effects, the draws are whitened so that their second moment is the identity matrix.
    """
    pair_count = RESIDUAL_DRAW_COUNT // 2
    z = np.random.default_rng(seed).standard_normal((pair_count, effect_count))
    if effect_count < pair_count:
        z = np.linalg.solve(np.linalg.cholesky(z.T @ z / pair_count), z.T).T
    return np.stack([z, -z], axis=1).reshape(RESIDUAL_DRAW_COUNT, effect_count, 1)


def draw_effects(
    draws: ParameterDraws, cohort: Cohort, kind: str, seed: int
) -> Iterator[tuple[np.ndarray, Cohort, np.ndarray]]:
    """Draw the random effects for residuals, one batch of subjects at a time.

    Args:
        draws: `RESIDUAL_DRAW_COUNT` draws of the parameters.
        cohort: the subjects.
        kind: the kind of residual. The effects are drawn from their population distribution for "marginal", and
            otherwise conditionally on each subject's data.
        seed: the random seed.

    Yields:
        The indices of the batch's subjects, their data, and their effects b, shaped (draw, effect, subject).
    """
    effect_count = draws.design.layout.effect_count
    conditioning_cohort = cohort
    if draws.design.is_marginal:
        follow_up = {name: intervals.extend_to_origin(cohort.origin) for name, intervals in cohort.follow_up.items()}
        conditioning_cohort = replace(cohort, follow_up=follow_up)
    block_size = PredictionLayout.select_block_size(len(cohort.ids), 16 * len(draws.values))
    for subject_indices, batch in iterate_cohort_batches(conditioning_cohort, block_size):
        if kind == "marginal":
            shape = (RESIDUAL_DRAW_COUNT, effect_count, len(subject_indices))
            z = np.broadcast_to(_draw_antithetic_normals(effect_count, seed), shape)
            yield subject_indices, batch, draws.compute_prior_effects(z, batch)
        else:
            observed_batch = cohort.select_subjects(subject_indices)
            yield subject_indices, observed_batch, RandomEffectSampler(draws, batch, block_size, seed).draw_effects()


def _compute_marker_residuals(
    name: str, kind: str, draws: ParameterDraws, batch: Cohort, b: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the subject index of each measurement of the marker `name`, and the columns of its residuals."""
    design = draws.design.markers[name]
    visits = batch.markers[name]
    observed = visits.observed
    location, auxiliary_params = trajectories.compute_family_parameters(design, draws.values, b, visits, batch.ids)
    means = trajectories.compute_response_mean(design, location, auxiliary_params, observed.trials)
    fitted = means[0] if kind == "quantile" else means.mean(axis=0)
    response = trajectories.score_responses(design, observed.response)
    if kind == "quantile":
        # Randomised quantile residuals use a single draw of b, at the posterior mean of theta. They are then standard
        # normal, regardless of `fitted`.
        family = design.layout.family
        first_draw_params = {key: values[..., 0, :] for key, values in auxiliary_params.items()}
        just_below_response = np.nextafter(observed.response, -np.inf)
        lower_cdf = family.cdf(just_below_response, location[0], first_draw_params, observed.trials)
        upper_cdf = family.cdf(observed.response, location[0], first_draw_params, observed.trials)
        lower_cdf = np.where(observed.censoring_side < 0, 0, lower_cdf)
        upper_cdf = np.where(observed.censoring_side > 0, 1, upper_cdf)
        probability = rng.uniform(np.minimum(lower_cdf, upper_cdf), upper_cdf)
        residual = special.ndtri(np.clip(probability, 1e-16, 1 - 1e-16))
    else:
        residual = np.where(observed.censoring_side == 0, response - fitted, np.nan)
    return visits.subject_index, {"observed": response, "fitted": fitted, "residual": residual}


def _draw_hazard_within_censoring_intervals(
    name: str,
    design: Design,
    batch: Cohort,
    rows: np.ndarray,
    parameter_values: np.ndarray,
    b: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Draw the cumulative hazard of the event `name` from the start of a censoring interval to the unobserved event.

    `rows` are the rows of follow-up that end in a censoring interval. The result is shaped (draw, row).
    """
    cause_hazards = {}
    for cause, follow_up in batch.follow_up.items():
        intervals = follow_up.select_intervals(rows)
        intervals = replace(intervals, start=intervals.stop, stop=intervals.right_bound)
        cause_hazards[cause] = compute_cumulative_hazards(design, cause, batch, intervals, parameter_values, b)
    total_hazard = np.maximum(np.sum(list(cause_hazards.values()), axis=0), 1e-300)
    # The all-cause cumulative hazard up to the event is a standard exponential truncated at `total_hazard`.
    hazard_to_event = -np.log1p(rng.random(total_hazard.shape) * np.expm1(-total_hazard))
    return cause_hazards[name] * hazard_to_event / total_hazard


def compute_event_residuals(
    name: str, kind: str, draws: ParameterDraws, batch: Cohort, b: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Compute the residuals of one event for a batch of subjects.

    Args:
        name: the name of the event.
        kind: "martingale" averages over the draws, and gives one residual per subject. "cox_snell" uses the first
            draw, and starts a new residual after each occurrence of the event.
        draws: the draws of the parameters.
        batch: the subjects.
        b: their random effects, shaped (draw, effect, subject).
        rng: the generator that imputes the cumulative hazard at interval-censored events.

    Returns:
        The subject index of each residual, and the columns `time`, `observed`, `fitted` and `residual`.
    """
    follow_up = batch.follow_up[name]
    parameter_values = draws.values
    if kind != "martingale":
        parameter_values = parameter_values[:1]
        b = b[:1]
    cumulative_hazard = compute_cumulative_hazards(
        draws.design, name, batch, replace(follow_up, right_bound=follow_up.stop), parameter_values, b
    )
    interval_censored_rows = np.flatnonzero(follow_up.right_bound > follow_up.stop)
    if len(interval_censored_rows):
        cumulative_hazard[:, interval_censored_rows] += _draw_hazard_within_censoring_intervals(
            name, draws.design, batch, interval_censored_rows, parameter_values, b, rng
        )
    cumulative_hazard = cumulative_hazard.mean(axis=0)

    starts_residual = is_first_row(follow_up.subject_index)
    if kind == "cox_snell":
        starts_residual = starts_residual | (np.roll(follow_up.event, 1) > 0)
    start_rows = np.flatnonzero(starts_residual)
    if not len(start_rows):
        return start_rows, dict.fromkeys(("time", "observed", "fitted", "residual"), np.zeros(0))
    observed, fitted = np.add.reduceat([follow_up.event, cumulative_hazard], start_rows, axis=1)
    columns = {
        "time": np.maximum.reduceat(follow_up.midpoint_time, start_rows),
        "observed": observed,
        "fitted": fitted,
        "residual": observed - fitted if kind == "martingale" else fitted,
    }
    return follow_up.subject_index[start_rows], columns


def compute_residuals(
    model: Specification, draws: ParameterDraws, cohort: Cohort, kind: str, seed: int
) -> pd.DataFrame:
    """Compute the table for `Fit.residuals`, sorted by submodel, id and time.

    Args:
        model: the specification of the fitted model.
        draws: `RESIDUAL_DRAW_COUNT` draws of the parameters, the first of which is the posterior mean.
        cohort: the subjects.
        kind: one of `MARKER_RESIDUAL_KINDS` or `EVENT_RESIDUAL_KINDS`.
        seed: the random seed.
    """
    is_marker_kind = kind in MARKER_RESIDUAL_KINDS
    rng = np.random.default_rng(seed)
    submodel_names = list(model.markers if is_marker_kind else model.events)
    batch_tables = []
    for subject_indices, batch, b in draw_effects(draws, cohort, kind, seed):
        for k, name in enumerate(submodel_names):
            if is_marker_kind:
                index_in_batch, columns = _compute_marker_residuals(name, kind, draws, batch, b, rng)
                columns = {"time": batch.markers[name].columns[model.time], **columns}
            else:
                index_in_batch, columns = compute_event_residuals(name, kind, draws, batch, b, rng)
            batch_tables.append(
                {"subject": subject_indices[index_in_batch], "submodel": np.full(len(index_in_batch), k), **columns}
            )

    columns = {key: np.concatenate([table[key] for table in batch_tables]) for key in batch_tables[0]}
    subject_index = columns.pop("subject")
    submodel_index = columns.pop("submodel")
    id_rank = np.argsort(argsort_ids(cohort.ids))
    order = np.lexsort([columns["time"], id_rank[subject_index], submodel_index])
    result = pd.DataFrame({key: values[order] for key, values in columns.items()})
    result.insert(0, "marker" if is_marker_kind else "event", pd.Index(submodel_names).take(submodel_index[order]))
    result.insert(0, model.id, cohort.ids[subject_index[order]], allow_duplicates=True)
    return result


def simulate_marginal_residuals(model: Specification, draws: ParameterDraws, cohort: Cohort, seed: int) -> pd.DataFrame:
    """Compute the marginal residuals of replicated studies, as a reference for the observed residuals.

    Dropout gives marginal residuals a trend even under a true model. The arguments are as in `compute_residuals`.

    Returns:
        A table with the columns `observed`, `fitted`, `residual`, `replicate`, `marker` and `time`.
    """
    rng = np.random.default_rng(seed)
    if len(cohort.ids) > _MAX_SIMULATED_SUBJECT_COUNT:
        sampled_indices = rng.choice(len(cohort.ids), _MAX_SIMULATED_SUBJECT_COUNT, replace=False)
        cohort = cohort.select_subjects(np.sort(sampled_indices))
    tables = []
    for replicate_index in range(_REPLICATE_COUNT):
        parameter_values = draws.values[replicate_index]
        plan, _, markers = predictive_checks.simulate_study(model, draws.design, cohort, parameter_values, rng)
        for _, batch, b in draw_effects(draws, replace(plan, markers=markers), "marginal", seed):
            for name in model.markers:
                _, columns = _compute_marker_residuals(name, "marginal", draws, batch, b, rng)
                times = batch.markers[name].columns[model.time]
                tables.append(pd.DataFrame(columns).assign(replicate=replicate_index, marker=name, time=times))
    return pd.concat(tables, ignore_index=True)
