"""The protocol through which plots and reports read a fit, so that this layer does not import `Fit`."""

from collections.abc import Callable
from typing import Protocol

import pandas as pd

from jaxjoint.data.cohort import Cohort
from jaxjoint.data.summary import DataSummary
from jaxjoint.design.design import Design
from jaxjoint.inference.random_effects import ParameterDraws
from jaxjoint.inference.result import InferenceResult
from jaxjoint.spec.model import Specification

TableMethod = Callable[..., pd.DataFrame]


class FitResults(Protocol):
    """The read-only members of `Fit` that reporting uses. See `Fit` for their documentation."""

    @property
    def model(self) -> Specification: ...

    @property
    def design(self) -> Design: ...

    @property
    def data_summary(self) -> DataSummary: ...

    @property
    def result(self) -> InferenceResult: ...

    @property
    def residual_draws(self) -> ParameterDraws: ...

    @property
    def thinned_draws(self) -> ParameterDraws: ...

    @property
    def converged(self) -> bool: ...

    @property
    def get_full_cohort(self) -> Callable[[str], Cohort]: ...

    @property
    def standardize(self) -> TableMethod: ...

    @property
    def estimate_treatment_effect(self) -> TableMethod: ...

    @property
    def has_all_subjects(self) -> bool: ...

    @property
    def get_local_cohort(self) -> Callable[[str], Cohort]: ...

    @property
    def summary(self) -> TableMethod: ...

    @property
    def hazard_ratios(self) -> TableMethod: ...

    @property
    def baseline_hazard(self) -> TableMethod: ...

    @property
    def time_varying_effects(self) -> TableMethod: ...

    @property
    def predict_marker(self) -> TableMethod: ...

    @property
    def predict_risk(self) -> TableMethod: ...

    @property
    def residuals(self) -> TableMethod: ...

    @property
    def predictive_check(self) -> TableMethod: ...
