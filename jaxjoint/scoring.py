"""Scores of the predicted risks of fits, ensembles and tables on a cohort."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from jaxjoint.backend.precision import with_float64
from jaxjoint.data.notes import warn_of_data_loss
from jaxjoint.design.ranges import OUT_OF_RANGE_ACTIONS
from jaxjoint.ensemble import Ensemble
from jaxjoint.errors import ModelError, require_choice, require_integer
from jaxjoint.evaluation import accuracy, score_tables
from jaxjoint.evaluation.accuracy import EvaluationWindow, RiskPredictor
from jaxjoint.evaluation.risk_sets import RiskSets
from jaxjoint.fit import Fit, OutOfRangePolicy, Times
from jaxjoint.prediction.dynamic import parse_choices, parse_finite_numbers
from jaxjoint.prediction.landmarks import join_prediction_tables
from jaxjoint.spec.model import Specification

_DEFAULT_THRESHOLDS = np.arange(1, 100) / 100
_MAX_GROUP_COUNT = 100


def require_same_events(models: Mapping[str, Specification], events: Any) -> None:
    """Raise `ModelError` unless all `models` share the first model's id column and definitions of `events`.

    `events` is a name, a sequence of names, or None for all events of the first model.
    """
    for model in models.values():
        model.require_events("Scoring predicted risks")
    (reference_name, reference_model), *other_models = models.items()
    if events is None:
        events = reference_model.events
    elif isinstance(events, str):
        events = [events]
    for model_name, model in other_models:
        for event_name in events:
            if event_name not in reference_model.events:
                continue
            reference_event = reference_model.events[event_name]
            event = model.events.get(event_name)
            if (
                model.id != reference_model.id
                or event is None
                or reference_event.outcome.status != event.outcome.status
                or reference_event.transition != event.transition
            ):
                raise ModelError(
                    f"{model_name!r} lacks the event {event_name!r} as {reference_name!r} defines it, or has another "
                    "id column. Choose the events that they share with events=."
                )


def _list_members(source: Fit | Ensemble) -> list[tuple[float, Fit]]:
    return source.members if isinstance(source, Ensemble) else [(1.0, source)]


@with_float64
def _score_predictions(
    tabulate_windows: Callable[[Iterable[EvaluationWindow]], pd.DataFrame],
    fits: Any,
    tables: tuple[Any, Any],
    landmark: Times | str,
    horizon: Times,
    events: Any = None,
    censoring: str | None = None,
    seed: int = 0,
    out_of_range: OutOfRangePolicy = "raise",
) -> pd.DataFrame:
    """Apply `tabulate_windows` to the evaluation windows. See `evaluate`."""
    require_integer("seed", seed, 0)
    require_choice("out_of_range", out_of_range, OUT_OF_RANGE_ACTIONS)
    risk_sources = dict(fits) if isinstance(fits, Mapping) else {"fit": fits}
    members = {
        name: _list_members(source) for name, source in risk_sources.items() if isinstance(source, Fit | Ensemble)
    }
    if not members:
        raise ModelError("Give a Fit, or a mapping of names to at least one Fit and any tables of risks.")
    if events is None:
        events = next((source.events for source in risk_sources.values() if isinstance(source, Ensemble)), None)
    require_same_events({name: weighted_fits[0][1].model for name, weighted_fits in members.items()}, events)
    _, reference_fit = next(iter(members.values()))[0]
    predictors: dict[str, RiskPredictor] = {}
    for name, source in risk_sources.items():
        if name not in members:
            predictors[name] = accuracy.make_table_predictor(name, source, reference_fit.model)
            continue
        if isinstance(source, Ensemble):
            parse_choices(f"event of the ensemble {name!r}", events, source.events)
        weights, member_fits = zip(*members[name], strict=True)
        member_predictors = [
            accuracy.make_fit_predictor(fit.model, fit.thinned_draws, tables, seed, out_of_range) for fit in member_fits
        ]
        predictors[name] = accuracy.combine_predictors(member_predictors, weights)
    risk_sets = RiskSets(
        join_prediction_tables(reference_fit.model, reference_fit.design, *tables), censoring, landmark
    )
    warn_of_data_loss(risk_sets.notes, stacklevel=4)
    windows = accuracy.iterate_windows(risk_sets, predictors, horizon, events, seed)
    return tabulate_windows(windows)


def evaluate(
    fit: Fit | Ensemble | Mapping[str, Any],
    visits: Any,
    subjects: Any = None,
    *,
    landmark: Times | str,
    horizon: Times,
    events: str | Sequence[str] | None = None,
    censoring: str | None = None,
    seed: int = 0,
    out_of_range: OutOfRangePolicy = "raise",
) -> pd.DataFrame:
    """Score dynamic risk predictions by their discrimination, calibration and overall accuracy.

    Args:
        fit: a fit or an ensemble; or names mapped to those and to tables of risks, whose differences are also scored.
        visits: the measurements of the evaluation cohort.
        subjects: the covariates and outcomes of the evaluation cohort.
        landmark: one or more times, or a column with one time per subject. No prediction uses any later data.
        horizon: one or more durations after each landmark.
        events: the events to score. The default is every event that has a risk.
        censoring: covariates for a Cox model of censoring, such as `"age + sex"`. The default is Kaplan-Meier.
        seed: the random seed of the predictions and the bootstrap.
        out_of_range: as in `Fit.predict_risk`. A subject that one fit omits is excluded for all, and counted in `note`.
    """
    return _score_predictions(
        score_tables.tabulate_metrics, fit, (visits, subjects), landmark, horizon, events, censoring, seed, out_of_range
    )


def roc(
    fit: Fit | Ensemble | Mapping[str, Any],
    visits: Any,
    subjects: Any = None,
    *,
    landmark: Times | str,
    horizon: Times,
    **options: Any,
) -> pd.DataFrame:
    """Tabulate the points of each time-dependent ROC curve. The arguments are as in `evaluate`."""
    return _score_predictions(score_tables.tabulate_roc_points, fit, (visits, subjects), landmark, horizon, **options)


def calibration(
    fit: Fit | Ensemble | Mapping[str, Any],
    visits: Any,
    subjects: Any = None,
    *,
    landmark: Times | str,
    horizon: Times,
    groups: int | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Tabulate the smoothed observed risk against the predicted risk. The other arguments are as in `evaluate`.

    Args:
        groups: a number of quantile groups of the predicted risk. If given, rows for the observed risk in each group
            and for a histogram of the risks follow each curve, and the column `kind` distinguishes them.
    """
    if groups is not None:
        require_integer("groups", groups, 2, _MAX_GROUP_COUNT)
    tabulate_windows = partial(score_tables.tabulate_calibration_curves, group_count=groups)
    return _score_predictions(tabulate_windows, fit, (visits, subjects), landmark, horizon, **options)


def compute_decision_curve(
    fit: Fit | Ensemble | Mapping[str, Any],
    visits: Any,
    subjects: Any = None,
    *,
    landmark: Times | str,
    horizon: Times,
    thresholds: Times | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Tabulate the net benefit of treating by predicted risk, beside that of "treat all" and of "treat none".

    The other arguments are as in `evaluate`.

    Args:
        thresholds: the risks from which a subject is treated. The default is 0.01, 0.02, ..., 0.99.
    """
    values = np.unique(parse_finite_numbers("thresholds", _DEFAULT_THRESHOLDS if thresholds is None else thresholds))
    if values[0] <= 0 or values[-1] >= 1:
        raise ModelError(f"thresholds are probabilities, above 0 and below 1; not {thresholds!r}.")
    if isinstance(fit, Mapping) and fit.keys() & score_tables.DEFAULT_STRATEGIES.keys():
        raise ModelError("A decision curve has the rows 'treat all' and 'treat none'. Give each model another name.")
    tabulate_windows = partial(score_tables.tabulate_net_benefit, thresholds=values)
    return _score_predictions(tabulate_windows, fit, (visits, subjects), landmark, horizon, **options)
