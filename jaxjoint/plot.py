"""Plotting functions. Each returns a matplotlib `Figure` and requires `pip install '.[plot]'`."""

from jaxjoint.reporting.plots.accuracy import calibration, decision_curve, roc
from jaxjoint.reporting.plots.arms import mean_trajectories, standardized, survival, trial_forecast
from jaxjoint.reporting.plots.checks import predictive_check, residuals
from jaxjoint.reporting.plots.estimates import baseline_hazard, forest, time_varying_effects, traces
from jaxjoint.reporting.plots.subjects import prediction, trajectories

__all__ = [
    "baseline_hazard",
    "calibration",
    "decision_curve",
    "forest",
    "mean_trajectories",
    "prediction",
    "predictive_check",
    "residuals",
    "roc",
    "standardized",
    "survival",
    "time_varying_effects",
    "traces",
    "trajectories",
    "trial_forecast",
]
