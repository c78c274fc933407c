"""The log-likelihood and the log prior of every draw, as groups for ArviZ."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from jaxjoint.data.cohort import Cohort
from jaxjoint.data.identifiers import argsort_ids
from jaxjoint.errors import ModelError
from jaxjoint.evaluation.pointwise_likelihood import iterate_log_likelihoods
from jaxjoint.inference.random_effects import ParameterDraws

if TYPE_CHECKING:
    import xarray

MAX_LOG_LIKELIHOOD_COUNT = 2**28
"""The limit on draws times subjects."""
_DRAW_COUNT_MULTIPLE = 256


def _pad_draws(template: ParameterDraws, chain_draws: np.ndarray) -> ParameterDraws:
    """Return `template` with all `chain_draws`, repeated up to a whole number of batches."""
    values = np.concatenate(chain_draws)
    padded_count = len(values) + -len(values) % _DRAW_COUNT_MULTIPLE
    return replace(template, values=values[np.arange(padded_count) % len(values)])


def _list_coordinates(chain_draws: np.ndarray) -> dict[str, np.ndarray]:
    return {"chain": np.arange(chain_draws.shape[0]), "draw": np.arange(chain_draws.shape[1])}


def build_likelihood_group(
    template: ParameterDraws, chain_draws: np.ndarray, cohort: Cohort, part: str
) -> "xarray.Dataset":
    """Return the variable `part`, with dimensions (chain, draw, subject), for the subjects in the order of their ids.

    Args:
        template: any draws of the same fit.
        chain_draws: the draws to evaluate, shaped (chain, draw, parameter).
        cohort: the fitted subjects.
        part: "joint" for all of a subject's data, or "events" for its events given its markers.
    """
    import xarray

    draw_count = chain_draws[..., 0].size
    subject_count = len(cohort.ids)
    if draw_count * subject_count > MAX_LOG_LIKELIHOOD_COUNT:
        raise ModelError(
            f"{draw_count:,} draws of {subject_count:,} subjects exceed the limit of {MAX_LOG_LIKELIHOOD_COUNT:,} "
            "log-likelihoods. Use fit.loo() and jj.compare(), which do not store them."
        )
    id_order = argsort_ids(cohort.ids)
    id_rank = np.argsort(id_order)
    values = np.empty((draw_count, subject_count))
    batches = iterate_log_likelihoods(_pad_draws(template, chain_draws), cohort, events_only=part == "events")
    for subject_indices, log_likelihood in batches:
        values[:, id_rank[subject_indices]] = log_likelihood[:draw_count]
    coordinates = _list_coordinates(chain_draws) | {"subject": np.asarray(cohort.ids[id_order])}
    return xarray.Dataset({part: (tuple(coordinates), values.reshape(*chain_draws.shape[:2], -1))}, coordinates)


def build_prior_group(template: ParameterDraws, chain_draws: np.ndarray) -> "xarray.Dataset":
    """Return the log priors whose scale is fixed, `independent`, and those whose scale is estimated, `hierarchical`."""
    import xarray

    parameters = replace(template, values=np.concatenate(chain_draws)).global_terms.kernel_terms.parameters
    total, hierarchical = np.reshape(
        [parameters.log_prior, parameters.log_hierarchical_prior], (2, *chain_draws.shape[:2])
    )
    coordinates = _list_coordinates(chain_draws)
    variables = {"independent": total - hierarchical, "hierarchical": hierarchical}
    return xarray.Dataset({name: (tuple(coordinates), values) for name, values in variables.items()}, coordinates)
