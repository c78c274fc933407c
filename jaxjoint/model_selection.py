"""Functions that take several fits or refit a model: cross-validation, stacking, comparison and pooling."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from jaxjoint.backend.precision import with_float64
from jaxjoint.data.identifiers import argsort_ids
from jaxjoint.data.joined_tables import JoinedTables
from jaxjoint.data.notes import warn_of_data_loss
from jaxjoint.data.validation.screening import read_screened_cohort
from jaxjoint.design.fitting import fit_design
from jaxjoint.design.ranges import OUT_OF_RANGE_ACTIONS
from jaxjoint.ensemble import Ensemble
from jaxjoint.errors import DataError, ModelError, require_choice, require_integer
from jaxjoint.evaluation import accuracy, loo, score_tables
from jaxjoint.evaluation.accuracy import EvaluationWindow, RiskPredictor, RiskRequest
from jaxjoint.evaluation.risk_sets import RiskSets
from jaxjoint.fit import Fit, OutOfRangePolicy, Times
from jaxjoint.inference.result import pool_results
from jaxjoint.model import JointModel
from jaxjoint.scoring import require_same_events
from jaxjoint.spec.model import Specification

MAX_FOLDS = 100
ENSEMBLE_NAME = "ensemble"


@with_float64
def cross_validate(
    model: JointModel | Mapping[str, JointModel],
    visits: Any,
    subjects: Any = None,
    *,
    landmark: Times | str,
    horizon: Times,
    folds: int | str = 5,
    method: Literal["sample", "optimize"] = "sample",
    events: str | Sequence[str] | None = None,
    censoring: str | None = None,
    seed: int = 0,
    out_of_range: OutOfRangePolicy = "raise",
) -> pd.DataFrame:
    """Predict each subject from a fit that excludes its fold, and score all the predictions as `evaluate` does.

    The arguments not listed here are as in `evaluate`.

    Args:
        model: a model, or names mapped to several models.
        folds: the number of random folds of subjects; or a column, such as the centre, that defines the folds.
        method: the `JointModel` method that fits each training set.
        out_of_range: as in `evaluate`. The ranges are those of the full cohort or, with `outliers='keep'`, those of
            each training set.
    """
    models = dict(model) if isinstance(model, Mapping) else {"fit": model}
    windows = _cross_validate_windows(
        models, (visits, subjects), landmark, horizon, folds, method, events, censoring, seed, out_of_range
    )
    return score_tables.tabulate_metrics(windows)


@with_float64
def stack_models(
    models: Mapping[str, JointModel] | Sequence[JointModel],
    visits: Any,
    subjects: Any = None,
    *,
    landmark: Times | str,
    horizon: Times,
    folds: int | str = 5,
    method: Literal["sample", "optimize"] = "sample",
    events: str | Sequence[str] | None = None,
    censoring: str | None = None,
    seed: int = 0,
    out_of_range: OutOfRangePolicy = "raise",
) -> Ensemble:
    """Weight several models to minimize their cross-validated Brier score, and fit each to the whole cohort.

    This is the super learner. One set of weights serves all the landmarks, horizons and events. `models` is a sequence
    or a mapping from names, and the other arguments are as in `cross_validate`.
    """
    if isinstance(models, Sequence):
        models = {f"model {number}": model for number, model in enumerate(models, start=1)}
    if not isinstance(models, Mapping) or len(models) < 2 or ENSEMBLE_NAME in models:
        raise ModelError(f"stack_models() takes two or more models, none of them named {ENSEMBLE_NAME!r}.")
    models = {str(name): model for name, model in models.items()}
    tables = visits, subjects
    windows = list(
        _cross_validate_windows(models, tables, landmark, horizon, folds, method, events, censoring, seed, out_of_range)
    )
    weights = score_tables.fit_stacking_weights(windows)

    def add_ensemble(window: EvaluationWindow) -> EvaluationWindow:
        risk = np.minimum(np.tensordot(weights, list(window.risks.values()), 1), 1)
        return replace(window, risks={**window.risks, ENSEMBLE_NAME: risk})

    return Ensemble(
        fits={name: _fit_model(model, tables, method, seed) for name, model in models.items()},
        weights=pd.Series(weights, pd.Index(list(models), name="model"), name="weight"),
        events=accuracy.parse_scored_events(next(iter(models.values())), events),
        scores=score_tables.tabulate_metrics(map(add_ensemble, windows)),
    )


def _fit_model(model: JointModel, tables: tuple[Any, ...], method: str, seed: int) -> Fit:
    return model.optimize(*tables) if method == "optimize" else model.sample(*tables, seed=seed, progress=False)


def _cross_validate_windows(
    models: Mapping[str, JointModel],
    tables: tuple[Any, Any],
    landmark: Times | str,
    horizon: Times,
    folds: int | str,
    method: str,
    events: Any,
    censoring: str | None,
    seed: int,
    out_of_range: str,
) -> Iterator[EvaluationWindow]:
    """Return windows whose risks come from fits that exclude each subject's fold. See `cross_validate`."""
    require_integer("seed", seed, 0)
    require_choice("out_of_range", out_of_range, OUT_OF_RANGE_ACTIONS)
    require_choice("method", method, ("sample", "optimize"))
    if not models or not all(isinstance(candidate, JointModel) for candidate in models.values()):
        raise ModelError("Cross-validation takes a JointModel, or a mapping of names to several. For a fit, fit.model.")
    require_same_events(models, events)
    visits, subjects = tables
    joined_tables = JoinedTables(next(iter(models.values())), visits, subjects)
    subject_folds = _assign_folds(joined_tables, folds, seed)
    risk_sets = RiskSets(joined_tables, censoring, landmark)
    warn_of_data_loss(risk_sets.notes, stacklevel=4)

    def make_out_of_fold_predictor(candidate: JointModel) -> RiskPredictor:
        """Return a predictor that fits `candidate` to each training set when it is first needed."""
        predictors_by_fold: dict[int, RiskPredictor] = {}
        cohort = read_screened_cohort(candidate, visits, subjects)
        # Reject redundant columns on the full cohort, because in a training set they may be redundant by chance.
        fit_design(candidate, cohort)
        cohort_folds = subject_folds[joined_tables.ids.get_indexer(cohort.ids)]

        def predict_risks(request: RiskRequest) -> tuple[np.ndarray, np.ndarray]:
            risks = np.zeros(request.shape)
            is_omitted = np.zeros(len(request.ids), bool)
            requested_folds = subject_folds[joined_tables.ids.get_indexer(request.ids)]
            for fold in np.unique(requested_folds).tolist():
                if fold not in predictors_by_fold:
                    training_indices = np.flatnonzero(cohort_folds != fold)
                    training_cohort = replace(cohort.select_subjects(training_indices), parent=cohort)
                    fit = _fit_model(candidate, (training_cohort,), method, seed)
                    predictors_by_fold[fold] = accuracy.make_fit_predictor(
                        candidate, fit.thinned_draws, (visits, subjects), seed, out_of_range
                    )
                is_in_fold = requested_folds == fold
                risks[is_in_fold], is_omitted[is_in_fold] = predictors_by_fold[fold](
                    request.select_subjects(is_in_fold)
                )
            return risks, is_omitted

        return predict_risks

    predictors = {name: make_out_of_fold_predictor(candidate) for name, candidate in models.items()}
    return accuracy.iterate_windows(risk_sets, predictors, horizon, events, seed)


def _assign_folds(joined_tables: JoinedTables, folds: int | str, seed: int) -> np.ndarray:
    """Return each subject's fold index. Random folds are assigned in id order, so that row order has no effect."""
    if not isinstance(folds, str):
        subject_count = len(joined_tables.ids)
        require_integer("folds", folds, 2, min(MAX_FOLDS, subject_count))
        folds_by_rank = np.random.default_rng(seed).permutation(subject_count) % folds
        id_ranks = np.argsort(argsort_ids(joined_tables.ids))
        return folds_by_rank[id_ranks]
    fold_indices, labels = pd.factorize(joined_tables.read_subject_column(folds, "A subject belongs to one fold."))
    if not 1 < len(labels) <= MAX_FOLDS:
        raise DataError(f"{folds!r} has {len(labels):,} distinct values, and folds needs from 2 to {MAX_FOLDS}.")
    return fold_indices


def _parse_fits(fits: Any, caller_name: str) -> dict[str, Fit]:
    """Convert a mapping or sequence of two or more fits to a dictionary. Fits in a sequence are named by position."""
    fits_by_name: dict[str, Fit] = {}
    if isinstance(fits, Mapping):
        fits_by_name = dict(fits)
    elif isinstance(fits, Sequence):
        fits_by_name = {f"fit {number}": fit for number, fit in enumerate(fits, start=1)}
    if len(fits_by_name) < 2 or not all(isinstance(fit, Fit) for fit in fits_by_name.values()):
        raise ModelError(f"{caller_name}() takes two or more fits, in a list or mapped from their names.")
    return fits_by_name


def compare(fits: Mapping[str, Fit] | Sequence[Fit], *, part: Literal["joint", "events"] = "joint") -> pd.DataFrame:
    """Rank fits of the same data by `Fit.loo`, with each fit's difference from the best and its stacking weight.

    Args:
        fits: two or more fits, in a sequence or keyed by name.
        part: as in `Fit.loo`. With `"events"`, the fits may have different markers.
    """
    require_choice("part", part, loo.LIKELIHOOD_PARTS)
    fits_by_name = _parse_fits(fits, "compare")
    (reference_name, reference_fit), *other_fits = fits_by_name.items()
    reference_fingerprints = loo.compute_data_fingerprints(reference_fit.get_full_cohort("compare"))
    # The fingerprints cover the subjects, the follow-up and the marker values, in that order.
    compared_keys = list(reference_fingerprints)[: 3 if part == "joint" else 2]
    for name, fit in other_fits:
        fingerprints = loo.compute_data_fingerprints(fit.get_full_cohort("compare"))
        if part == "joint" and _list_responses(fit.model) != _list_responses(reference_fit.model):
            raise ModelError(
                f"{reference_name!r} and {name!r} model different responses, or transform them differently, or one has "
                "densities where the other has probabilities. Compare their events alone, with part='events'."
            )
        for key in compared_keys:
            if fingerprints[key] != reference_fingerprints[key]:
                raise DataError(f"{reference_name!r} and {name!r} are fits of different data: their {key} differ.")
    return loo.compare_loo_results({name: fit.loo(part=part) for name, fit in fits_by_name.items()})


def _list_responses(model: Specification) -> list[tuple[str, str]]:
    """Return each marker's response expression and the base measure of its likelihood, in sorted order."""
    return sorted(
        (str(marker.parsed_formula.lhs), marker.distribution.base_measure) for marker in model.markers.values()
    )


def pool(fits: Sequence[Fit] | Mapping[str, Fit]) -> Fit:
    """Pool fits of one model to several imputations of a cohort, as an equally weighted mixture of their posteriors."""
    fits_by_name = _parse_fits(fits, "pool")
    (reference_name, reference_fit), *other_fits = fits_by_name.items()
    cohorts = {name: fit.get_full_cohort("pool") for name, fit in fits_by_name.items()}
    for name, fit in other_fits:
        if (fit.model, fit.result.method) != (reference_fit.model, reference_fit.result.method):
            raise ModelError(f"{reference_name!r} and {name!r} are not fits of one model by one method.")
        subject_ids = loo.compute_data_fingerprints(cohorts[name])["subjects"]
        reference_ids = loo.compute_data_fingerprints(cohorts[reference_name])["subjects"]
        if subject_ids != reference_ids:
            raise DataError(
                f"{reference_name!r} and {name!r} are fits of different subjects, so they are not imputations of one "
                "cohort."
            )
        if not fit.design.has_same_parameterization(reference_fit.design):
            raise ModelError(
                f"The parameters of {reference_name!r} and {name!r} mean different things: their levels, knots or "
                "scales were estimated from imputed values. Write those into the formulas, "
                "and give the baseline's knots."
            )
    # Put the subjects of every result in the order of the reference fit.
    reference_id_ranks = np.argsort(argsort_ids(cohorts[reference_name].ids))
    results = [
        fit.result.reorder_subjects(argsort_ids(cohorts[name].ids)[reference_id_ranks])
        for name, fit in fits_by_name.items()
    ]
    return replace(reference_fit, result=pool_results(results), run=None)
