"""The `Fit` class: estimates, diagnostics, predictions and checks of a fitted model."""

import hashlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from jaxjoint import fitting
from jaxjoint.atomic import PathLike
from jaxjoint.backend.precision import with_float64
from jaxjoint.data.cohort import Cohort
from jaxjoint.data.cohort_builder import read_cohort
from jaxjoint.data.identifiers import argsort_ids
from jaxjoint.data.notes import warn_of_data_loss
from jaxjoint.data.summary import DataSummary, format_data_summary
from jaxjoint.design.design import Design
from jaxjoint.design.ranges import check_input_ranges, iter_cohort_inputs
from jaxjoint.errors import ConvergenceWarning, DataError, ModelError, require_choice, require_integer
from jaxjoint.evaluation import log_densities, loo, residuals
from jaxjoint.evaluation.baseline_form import check_baseline_form
from jaxjoint.evaluation.group_summaries import split_cohort
from jaxjoint.evaluation.loo import Loo
from jaxjoint.evaluation.predictive_checks import run_predictive_check
from jaxjoint.formula.expression import Name
from jaxjoint.inference.mcmc import sampler
from jaxjoint.inference.memory import check_memory
from jaxjoint.inference.random_effects import ParameterDraws
from jaxjoint.inference.recalibration import recalibrate_baselines
from jaxjoint.inference.result import InferenceResult
from jaxjoint.io import saved_fits
from jaxjoint.numerics import collectives
from jaxjoint.prediction import dynamic, treatment_effects
from jaxjoint.prediction.patients import PatientRequest
from jaxjoint.prediction.scheduling import schedule_visits
from jaxjoint.prediction.standardization import Standardizer, compute_standardized_curves
from jaxjoint.prediction.trial_forecast import TrialForecast, TrialRequest, forecast_trial
from jaxjoint.reporting import hazard_tables, html, patient_report, text
from jaxjoint.spec.model import ParameterLabel

if TYPE_CHECKING:
    import xarray

    from jaxjoint.model import JointModel

type OutOfRangePolicy = Literal["raise", "omit", "allow"]
type Times = float | Sequence[float] | np.ndarray

_DERIVED_FIT_KINDS = {
    "prior": "draws from the prior",
    "pool": "a pooled fit; call it on each one",
    "recalibrate": "a recalibrated fit",
}


@dataclass(frozen=True, eq=False)
class Fit:
    """A fitted model, returned by `JointModel.sample` and `JointModel.optimize`. All values are in the data's units."""

    model: "JointModel"
    design: Design
    data_summary: DataSummary
    result: InferenceResult
    cohort: Cohort | None = None  # This process's subjects. A saved fit may omit them.
    run: sampler.SamplerRun | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the fit without `run` and the cached properties, which may hold device arrays."""
        return Fit, (self.model, self.design, self.data_summary, self.result, self.cohort)

    def warn_if_unconverged(self, stacklevel: int) -> Fit:
        """Issue a `ConvergenceWarning` at `stacklevel` if the fit has not converged, and return the fit."""
        if not self.converged:
            warnings.warn(self.verdict, ConvergenceWarning, stacklevel=stacklevel)
        return self

    def check_baselines(self) -> Fit:
        """Return the fit, marked as not converged if a misspecified baseline hazard has biased an association."""
        result = check_baseline_form(self.result, self.residual_draws, self.get_local_cohort("check_baselines"))
        return self if result is self.result else replace(self, result=result)

    def get_local_cohort(self, caller_name: str) -> Cohort:
        """Return this process's subjects. If the fit has none, raise a `DataError` that names `caller_name`."""
        if self.cohort is None:
            raise DataError(
                f"{caller_name}() needs the subjects' data, which a saved fit leaves out by default. Save it with "
                "include_data=True, or give it the tables again: fit.with_data(visits, subjects)."
            )
        return self.cohort

    @property
    def has_all_subjects(self) -> bool:
        """Whether this process holds the data of every fitted subject."""
        return self.cohort is not None and len(self.cohort.ids) == self.data_summary.subject_count

    def get_full_cohort(self, caller_name: str) -> Cohort:
        """Return all subjects. If this process lacks any, raise a `DataError` that names `caller_name`."""
        cohort = self.get_local_cohort(caller_name)
        if not self.has_all_subjects:
            raise DataError(
                f"{caller_name}() needs all {self.data_summary.subject_count:,} subjects, and this process holds "
                f"{len(cohort.ids):,}. Give it the whole tables: fit.with_data(visits, subjects)."
            )
        return cohort

    def with_data(self, visits: Any, subjects: Any = None) -> Fit:
        """Return the fit with its tables attached, for the methods that need them.

        Tables whose values differ from the fitted data raise `DataError`.
        """
        model = self.design.with_ordinal_levels(self.model)
        cohort = read_cohort(model, visits, subjects, is_format_1=self.design.state.is_format_1)
        data_summary = DataSummary.from_cohort(cohort)
        if data_summary.hash != self.data_summary.hash:
            raise DataError(
                f"These tables ({format_data_summary(data_summary)[0]}) do not hold the values that were fitted "
                f"({format_data_summary(self.data_summary)[0]})."
            )
        if self.cohort is not None and self.cohort.ids.equals(cohort.ids):
            return self
        return replace(self, cohort=cohort, result=replace(self.result, effect_moments=None), run=None)

    @with_float64
    def extend(self, draws: int | None = None, *, progress: bool = True, checkpoint: PathLike | None = None) -> Fit:
        """Continue the chains, and return a new fit.

        Args:
            draws: the number of additional draws per chain. By default, the number of draws is doubled.
            progress: whether to show a progress bar on standard error.
            checkpoint: a file to which the run is saved periodically, as in `JointModel.sample`.
        """
        if self.run is None:
            raise ModelError(
                "extend() needs the chains, which only a fit from sample() has, in the process that made it. "
                "Repeating a call that had a checkpoint= restores them."
            )
        task = self.run.task
        chain_count, previous_draw_count = self.result.draws.shape[:2]
        if draws is None:
            draws = previous_draw_count
        require_integer("draws", draws, 1)
        check_memory(task, chain_count, previous_draw_count + int(draws))
        previous_draws_hash = hashlib.sha256(self.result.draws.tobytes()).hexdigest()[:16]
        options = {"draws": int(draws), "earlier draws": previous_draws_hash}
        with collectives.use_process_group(task.devices.process_group):
            fitting.require_same_arguments(self.model, options | {"checkpoint": checkpoint is None})
            run_context = fitting.open_run(self.model, task, options, checkpoint, show_progress=progress)
            with run_context as (checkpoint_state, report_progress):
                run = sampler.extend_run(self.run, checkpoint_state, draws=int(draws), progress=report_progress)
            fit = replace(self, result=run.result, run=run).check_baselines()
        return fit.warn_if_unconverged(stacklevel=4)

    def __repr__(self) -> str:
        return text.format_fit(self.model, self.design, self.data_summary, self.summary(), self.verdict)

    def _repr_html_(self) -> str:
        return text.format_fit_html(self.model, self.design, self.data_summary, self.summary(), self.verdict)

    def summary(self) -> pd.DataFrame:
        """Tabulate each parameter's posterior mean (or mode), SD, 95% interval and any mixing diagnostics."""
        index = pd.MultiIndex.from_tuples(self.design.labels, names=["submodel", "term"])
        return pd.DataFrame(self.result.summary_columns, index=index, copy=True)

    @property
    def converged(self) -> bool:
        """Whether the fit passed all convergence checks. `verdict` gives the reasons."""
        return not self.result.convergence_failures

    @property
    def verdict(self) -> str:
        """A plain-text description of the outcome of the convergence checks."""
        return text.format_verdict(self.model, self.design, self.result)

    @property
    def diagnostics(self) -> dict[str, float]:
        """The statistics on which `verdict` is based, such as the number of divergences."""
        return dict(self.result.diagnostics)

    @property
    def device(self) -> str:
        """A description of the devices that computed the fit."""
        return self.result.device

    @property
    def notes(self) -> tuple[str, ...]:
        """Messages that count the data that were dropped from the tables."""
        return self.data_summary.notes

    @property
    def log_likelihood(self) -> float:
        """The marginal log-likelihood at the mode, including all normalising constants."""
        if self.result.log_likelihood is None:
            raise ModelError(
                "log_likelihood belongs to a fit from optimize(). For any other parameter values, use "
                "model.posterior(visits, subjects).marginal_log_likelihood(params)."
            )
        return self.result.log_likelihood

    @cached_property
    def draws(self) -> "xarray.DataTree":
        """The draws in ArviZ format: one variable per submodel, with dimensions (chain, draw, `<submodel>_term`)."""
        return saved_fits.build_draws_tree(self.design.labels, self.result)

    @with_float64
    def build_draws(
        self, *, log_likelihood: bool = True, log_prior: bool = True, part: Literal["joint", "events"] = "joint"
    ) -> "xarray.DataTree":
        """Return `draws` with the groups that ArviZ's `loo`, `compare` and `psense` need.

        Args:
            log_likelihood: whether to add each subject's log-likelihood, with its random effects integrated out.
            log_prior: whether to add the log prior, as the sum of an `independent` and a `hierarchical` part.
            part: as in `loo`.
        """
        require_choice("part", part, loo.LIKELIHOOD_PARTS)
        self._require_posterior("build_draws")
        if part == "events":
            self.model.require_events("build_draws(part='events')")
        tree = saved_fits.build_draws_tree(self.design.labels, self.result)
        if log_likelihood:
            cohort = self.get_full_cohort("build_draws")
            tree["log_likelihood"] = log_densities.build_likelihood_group(
                self.thinned_draws, self.result.draws, cohort, part
            )
        if log_prior:
            tree["log_prior"] = log_densities.build_prior_group(self.thinned_draws, self.result.draws)
        return tree

    def save(self, path: PathLike, *, include_data: bool = False) -> None:
        """Write the fit to one netCDF file, which `jj.load` reads.

        By default, the file contains no subject's data rows, id or random effects.

        Args:
            path: the file to write.
            include_data: whether to include the subject-level data, for the methods that need them. Only the file's
                owner can then read it.
        """
        tree = saved_fits.encode_fit(self.to_saved_fit(include_data=include_data))
        saved_fits.save_tree(tree, path, is_private=include_data)

    def to_saved_fit(self, *, include_data: bool) -> saved_fits.SavedFit:
        """Return the parts of the fit that `save` writes."""
        return saved_fits.SavedFit(
            model=self.model,
            design=self.design,
            data_summary=self.data_summary,
            result=self.result,
            cohort=self.get_full_cohort("save") if include_data else None,
        )

    def report(
        self,
        path: PathLike,
        *,
        title: str | None = None,
        per: Mapping[ParameterLabel | str, float] | None = None,
        treatment: str | None = None,
        times: Times | None = None,
        validation: pd.DataFrame | Mapping[str, pd.DataFrame] | None = None,
    ) -> None:
        """Write a self-contained HTML report that contains no subject's id or data rows.

        Args:
            path: the file to write.
            title: the page title. By default, it names the markers and events.
            per: as in `hazard_ratios`.
            treatment: a covariate whose overall effect to report, with figures by arm. The fit must hold its data.
            times: as in `estimate_treatment_effect`.
            validation: a result of `evaluate`, `cross_validate`, `calibration`, `roc` or `compute_decision_curve`; or
                headings mapped to several.
        """
        html.write_report(self, path, title, per, treatment, times, validation)

    def random_effects(self) -> pd.DataFrame:
        """Tabulate each subject's random effects and their posterior SDs.

        After `optimize`, both are conditional on the parameters at the mode.
        """
        if self.result.effect_moments is None:
            raise DataError(
                "random_effects() needs what a saved fit leaves out by default. Save it with include_data=True."
            )
        ids = self.get_local_cohort("random_effects").ids
        id_order = argsort_ids(ids)
        markers = [submodel for submodel, _ in self.design.effect_labels]
        terms = [term for _, term in self.design.effect_labels]
        estimate, sd = (moment[:, id_order].T.ravel() for moment in self.result.effect_moments)
        table = pd.DataFrame({"marker": markers * len(ids), "term": terms * len(ids), "estimate": estimate, "sd": sd})
        table.insert(0, self.model.id, ids[id_order].repeat(len(terms)), allow_duplicates=True)
        return table

    def hazard_ratios(self, *, per: Mapping[ParameterLabel | str, float] | None = None) -> pd.DataFrame:
        """Tabulate each hazard term's hazard ratio, its 95% interval, and the change in the term that it refers to.

        Args:
            per: terms, or (event, term) labels, mapped to the change to use instead of 1. `{"age": 10}` gives the
                ratio per ten years, and `{"value(bili)": math.log(2)}` per doubling of a log-transformed marker.
        """
        self.model.require_events("hazard_ratios()")
        return hazard_tables.tabulate_hazard_ratios(self.model, self.design, self.summary(), {} if per is None else per)

    @cached_property
    def thinned_draws(self) -> ParameterDraws:
        """The evenly spaced subset of the draws that predictions use."""
        quadrature_level = int(self.diagnostics.get("quadrature_level", 0))
        if quadrature_level == 1 and self.data_summary.subject_count >= 10_000:
            # Level 1 corrects errors that matter only when summed over this many subjects, so predictions use level 0.
            quadrature_level = 0
        return ParameterDraws.from_chains(self.design, self.result.draws, quadrature_level)

    @with_float64
    def predict_risk(
        self,
        visits: Any,
        subjects: Any = None,
        *,
        landmark: Times | str | None,
        times: Times | None = None,
        horizon: Times | None = None,
        quantity: str | Sequence[str] | None = None,
        future: Literal["rows", "hold"] | None = None,
        draws: bool = False,
        seed: int = 0,
        out_of_range: OutOfRangePolicy = "raise",
    ) -> pd.DataFrame:
        """Predict events after a landmark time for subjects who are still in follow-up, given their histories.

        Args:
            visits: the subjects' measurements, or None. Measurements after the landmark are ignored.
            subjects: their covariates. Outcomes are needed only for past recurrences and transitions. A subject
                whose outcome shows a terminal event by the landmark gets NaN.
            landmark: a time or a list of times; a column with one time per subject; or None for each one's last visit.
            times: the prediction times, on the model's time scale. Pass either `times` or `horizon`.
            horizon: the prediction times, as durations after each landmark.
            quantity: `"risk"`, `"occupancy"` or `"count"`, or several of these. The default depends on the model.
            future: whether start-stop covariates follow any `"rows"` that start after the landmark, or `"hold"`
                their values at the landmark. The default is `"hold"` if the tables have a status column.
            draws: whether to add a column with each row's 1,024 draws. The intervals then use all of them.
            seed: the random seed, which is combined with each subject's id to generate its random numbers.
            out_of_range: the action for a value far outside the range of the fitted data: `"raise"` an error,
                `"omit"` its subject, which gets NaN and a `note`, or `"allow"` it.
        """
        request = dynamic.PredictionRequest(
            model=self.model,
            draws=self.thinned_draws,
            tables=(visits, subjects),
            landmark=landmark,
            times=times,
            horizon=horizon,
            keep_draws=draws,
            seed=seed,
            out_of_range=out_of_range,
        )
        return request.map_landmarks(partial(dynamic.predict_risk, quantity=quantity, future=future))

    @with_float64
    def predict_marker(
        self,
        visits: Any,
        subjects: Any = None,
        *,
        landmark: Times | str | None,
        times: Times | None = None,
        horizon: Times | None = None,
        markers: str | Sequence[str] | None = None,
        quantity: str | Sequence[str] = "mean",
        population: bool = False,
        scale: Literal["model", "original"] = "model",
        draws: bool = False,
        seed: int = 0,
        out_of_range: OutOfRangePolicy = "raise",
    ) -> pd.DataFrame:
        """Predict subjects' markers at any times, given their measurements and survival up to a landmark.

        The arguments not listed here are as in `predict_risk`.

        Args:
            markers: one or more marker names. The default is all markers.
            quantity: the response's `"mean"`, the latent `"value"` or `"slope"`, or a new `"observation"`.
            population: whether to set every random effect to 0, which gives the trajectory of a typical subject with
                the same covariates.
            scale: `"model"` for the scale of the modelled response, such as `log(bili)`, or `"original"` for the
                scale of the data column.
        """
        request = dynamic.PredictionRequest(
            model=self.model,
            draws=self.thinned_draws,
            tables=(visits, subjects),
            landmark=landmark,
            times=times,
            horizon=horizon,
            keep_draws=draws,
            seed=seed,
            out_of_range=out_of_range,
        )
        predict = partial(
            dynamic.predict_marker, markers=markers, quantity=quantity, population=population, scale=scale
        )
        return request.map_landmarks(predict)

    @with_float64
    def baseline_hazard(self, times: Times) -> pd.DataFrame:
        """Tabulate each event's hazard and 95% interval at `times`, with every covariate and association set to 0."""
        self.model.require_events("baseline_hazard()")
        return hazard_tables.tabulate_baseline_hazard(self.design, self.result, times)

    def time_varying_effects(self, times: Times) -> pd.DataFrame:
        """Tabulate the hazard ratio per unit increase at `times` of each term that interacts with a time function."""
        self.model.require_events("time_varying_effects()")
        parsed_times = dynamic.parse_finite_numbers("times", times)
        return hazard_tables.tabulate_time_varying_effects(self.design, self.result, parsed_times)

    @with_float64
    def standardize(
        self,
        covariates: Mapping[str, Any] | None = None,
        /,
        *,
        times: Times | None = None,
        from_time: float | None = None,
        hold_markers: bool | float = False,
        seed: int = 0,
        out_of_range: OutOfRangePolicy = "raise",
        **more: Any,
    ) -> pd.DataFrame:
        """Estimate the cohort's survival, restricted mean survival and risks with a covariate set to each given value.

        This is regression standardization. `fit.standardize(trt=[0, 1])` gives both curves and their difference.
        The difference is the total effect: the direct effect together with the effect mediated by the markers.

        Args:
            covariates: covariate names mapped to values, for names that cannot be passed as keyword arguments.
            times: times since entry. The default is 21 equally spaced times from 0 to the longest follow-up.
            from_time: a time on the model's scale, such as an age, from which the curves run for the subjects then in
                follow-up. `times` are then on that scale too.
            hold_markers: a time after which each subject's relative hazard, and so its markers, stay constant; or True
                for the time of the last measurement in the fit.
            seed: the random seed.
            out_of_range: as in `predict_risk`, applied to the values that are set.
            **more: covariates and their values, as keyword arguments.
        """
        self.model.require_events("standardize()")
        cohort = self.get_full_cohort("standardize")
        standardizer = Standardizer(self.model, cohort, self.thinned_draws, from_time, hold_markers, seed, out_of_range)
        return compute_standardized_curves(standardizer, {**(covariates or {}), **more}, times)

    @with_float64
    def estimate_treatment_effect(
        self,
        treatment: str,
        *,
        times: Times | None = None,
        contrast: Literal["difference", "ratio"] = "difference",
        levels: Sequence[Any] | None = None,
        covariates: Mapping[str, Any] | None = None,
        from_time: float | None = None,
        hold_markers: bool | float = False,
        draws: bool = False,
        seed: int = 0,
        out_of_range: OutOfRangePolicy = "raise",
    ) -> pd.DataFrame:
        """Estimate a treatment's total effect, its direct effect, and its indirect effect through the markers.

        The effects are on standardized survival, restricted mean survival, median survival and each event's risk. The
        arguments not listed here are as in `standardize`.

        Args:
            treatment: a covariate of a hazard, or of a marker in one.
            times: times since entry. The default is the four quarters of the longest follow-up.
            contrast: whether an effect is a `"difference"` from the reference level, or a `"ratio"` to it.
            levels: the reference, followed by the values to compare with it. The default is the levels of a factor,
                or the two values of a numeric column.
            covariates: other covariates mapped to a value that every subject is given, as in `{"age": 70}`.
            draws: whether to add a column with each row's posterior draws.
        """
        self.model.require_events("estimate_treatment_effect()")
        cohort = self.get_full_cohort("estimate_treatment_effect")
        standardizer = Standardizer(self.model, cohort, self.thinned_draws, from_time, hold_markers, seed, out_of_range)
        return treatment_effects.estimate_treatment_effect(
            standardizer,
            treatment,
            times=times,
            levels=levels,
            contrast=contrast,
            covariates=covariates or {},
            keep_draws=draws,
        )

    @with_float64
    def forecast_trial(
        self,
        visits: Any,
        subjects: Any = None,
        *,
        entry: str,
        cut: Any,
        dates: Any = None,
        target_events: int | Sequence[int] | None = None,
        final_date: Any = None,
        treatment: str | None = None,
        levels: Sequence[Any] | None = None,
        strata: str | None = None,
        alpha: float = 0.025,
        max_hazard_ratio: float | None = None,
        events: str | Sequence[str] | None = None,
        ongoing: bool | str | None = None,
        dropout_rate: float | None = None,
        planned_subjects: int = 0,
        enrollment_rate: float | None = None,
        horizon: float | None = None,
        hold_markers: bool | float = False,
        level: float = 0.95,
        replicates: int = 1_024,
        date_format: str | None = None,
        draws: bool = False,
        seed: int = 0,
        out_of_range: Literal["raise", "allow"] = "raise",
    ) -> TrialForecast:
        """Forecast a trial's event counts, the date of its Nth event, and the success of its final analysis.

        Dates may instead all be numbers, in the model's time unit. Rates are per unit of that time.

        Args:
            visits: the measurements up to the interim cut.
            subjects: the covariates and outcomes at the cut.
            entry: the column with each subject's date of entry.
            cut: the date of the cut.
            dates: the dates by which to count the events. The default spans the longest follow-up, from the cut.
            target_events: one or more numbers of events whose dates to forecast. Each also has a final analysis.
            final_date: one or more dates of a final analysis.
            treatment: the covariate whose arms the final analysis compares.
            levels: its reference and treated values, if it has more than two or they are in another order.
            strata: a column by which the final analysis is stratified.
            alpha: the one-sided significance level of the log-rank test.
            max_hazard_ratio: the largest Cox estimate of the hazard ratio that counts as a success.
            events: the events to count, which must end follow-up. It is needed if several do.
            ongoing: whether the subjects who are censored before the cut are still followed, or a column that says so.
            dropout_rate: the constant hazard of dropout. By default it is estimated, with its uncertainty.
            planned_subjects: the number of subjects who have yet to enter.
            enrollment_rate: their mean number per unit of time. By default it is estimated, with its uncertainty.
            horizon: the time after the cut at which the simulation ends. The default is three times the longest
                follow-up, or the last of the dates if that is later.
            hold_markers: as in `standardize`.
            level: the probability of the intervals.
            replicates: the number of simulated trials.
            date_format: as in `time_since`.
            draws: whether to add a column with each row's replicates.
            seed: the random seed.
            out_of_range: as in `predict_risk`.
        """
        arguments = locals()
        self.model.require_events("forecast_trial()")
        request = TrialRequest(**{field.name: arguments[field.name] for field in fields(TrialRequest)})
        return forecast_trial(self.model, self.thinned_draws, (visits, subjects), request)

    @with_float64
    def schedule_visit(
        self,
        visits: Any,
        subjects: Any = None,
        *,
        max_risk: float = 0.05,
        landmark: float | str | None = None,
        event: str | None = None,
        max_interval: float | None = None,
        seed: int = 0,
        out_of_range: OutOfRangePolicy = "raise",
    ) -> pd.DataFrame:
        """Find, for each subject, the latest time by which its risk since the landmark stays below `max_risk`.

        The arguments not listed here are as in `predict_risk`.

        Args:
            max_risk: the largest acceptable probability of the event before the next visit.
            landmark: a time; a column with one time per subject; or None for each one's last visit or recorded event.
            event: the event. The default is any that ends follow-up.
            max_interval: the longest interval to allow. By default, no visit is later than the fit's follow-up.
        """
        self.model.require_events("schedule_visit()")
        return schedule_visits(
            self.model,
            self.thinned_draws,
            (visits, subjects),
            max_risk=max_risk,
            landmark=landmark,
            event=event,
            max_interval=max_interval,
            seed=seed,
            out_of_range=out_of_range,
        )

    @with_float64
    def write_patient_report(
        self,
        path: PathLike,
        visits: Any,
        subjects: Any = None,
        *,
        subject: Any = None,
        landmark: Any = None,
        horizon: float | None = None,
        since: Any = None,
        date_format: str | None = None,
        max_risk: float = 0.05,
        event: str | None = None,
        max_interval: float | None = None,
        title: str | None = None,
        out_of_range: Literal["raise", "allow"] = "raise",
    ) -> None:
        """Write one subject's measurements, risks and next visit as a self-contained HTML page, for its owner only.

        `max_risk`, `event` and `max_interval` are as in `schedule_visit`, and `out_of_range` as in `predict_risk`.

        Args:
            path: the file to write.
            visits: the measurements.
            subjects: the covariates, and any past events.
            subject: the subject's id, if the tables have several.
            landmark: a time, a column, or None for the last visit or recorded event. With `since`, it may be a date.
            horizon: the duration of the risks. The default is a round number near a quarter of the fit's follow-up.
            since: the date at which the subject's time is 0, or a column with it. The page then shows dates.
            date_format: as in `time_since`.
            title: the page title.
        """
        self.model.require_events("write_patient_report()")
        request = PatientRequest(
            subject, landmark, horizon, since, date_format, max_risk, event, max_interval, out_of_range
        )
        patient_report.write_patient_report(self, path, (visits, subjects), request, title)

    @with_float64
    def recalibrate(
        self, visits: Any, subjects: Any = None, *, seed: int = 0, out_of_range: Literal["raise", "allow"] = "raise"
    ) -> Fit:
        """Return a fit of another cohort, with its own baseline hazards and with every other parameter unchanged.

        Args:
            visits: the measurements of that cohort.
            subjects: its covariates and outcomes.
            seed: the random seed.
            out_of_range: as in `predict_risk`.
        """
        self.model.require_events("recalibrate()")
        require_integer("seed", seed, 0)
        require_choice("out_of_range", out_of_range, ("raise", "allow"))
        if self.result.method == "prior":
            self._require_posterior("recalibrate")
        state = self.design.state
        model = self.design.with_ordinal_levels(self.model)
        cohort = read_cohort(model, visits, subjects, is_format_1=state.is_format_1)
        warn_of_data_loss(cohort.notes, stacklevel=3)
        check_input_ranges(model, state.input_ranges, iter_cohort_inputs(model, cohort), cohort.ids, out_of_range)
        result = recalibrate_baselines(self.result, self.thinned_draws, cohort, seed)
        return Fit(self.model, self.design, DataSummary.from_cohort(cohort), result, cohort)

    def _require_posterior(self, caller_name: str) -> None:
        """Raise `ModelError` unless the fit holds the posterior of its own cohort."""
        fit_kind = _DERIVED_FIT_KINDS.get(self.result.method)
        if fit_kind:
            raise ModelError(f"{caller_name}() needs the posterior of one cohort, and has no meaning for {fit_kind}.")

    @cached_property
    def _loo_cache(self) -> dict[str, Loo]:
        """The results of `loo` so far, keyed by `part`."""
        return {}

    @with_float64
    def loo(self, *, part: Literal["joint", "events"] = "joint") -> "Loo":
        """Estimate leave-one-subject-out predictive accuracy, with the subject's random effects integrated out.

        Args:
            part: whether to score all of a subject's data (`"joint"`), or its `"events"` given its markers.
        """
        require_choice("part", part, loo.LIKELIHOOD_PARTS)
        self._require_posterior("loo")
        if part == "events":
            self.model.require_events("loo(part='events')")
        if part not in self._loo_cache:
            self._loo_cache[part] = loo.compute_loo(self.thinned_draws, self.get_full_cohort("loo"), part)
        cached_loo = self._loo_cache[part]
        return replace(cached_loo, pointwise=cached_loo.pointwise.copy())

    @with_float64
    def prior_sensitivity(self) -> pd.DataFrame:
        """Measure how much each marginal posterior changes when the prior or likelihood is raised to a power near 1."""
        self._require_posterior("prior_sensitivity")
        return loo.compute_prior_sensitivity(self.thinned_draws, self.get_full_cohort("prior_sensitivity"))

    @with_float64
    def residuals(self, kind: str = "quantile", *, seed: int = 0) -> pd.DataFrame:
        """Tabulate the residuals of the markers or of the events.

        Args:
            kind: `"quantile"`, `"subject"` or `"marginal"` for one row per measurement; `"martingale"` or
                `"cox_snell"` for one row per subject and event.
            seed: the random seed.
        """
        require_choice("kind of residual", kind, (*residuals.MARKER_RESIDUAL_KINDS, *residuals.EVENT_RESIDUAL_KINDS))
        require_integer("seed", seed, 0)
        self._require_posterior("residuals")
        if kind in residuals.MARKER_RESIDUAL_KINDS:
            self.model.require_markers(f"residuals({kind!r}), unlike 'martingale' and 'cox_snell',")
        else:
            self.model.require_events(f"residuals({kind!r})")
        return residuals.compute_residuals(
            self.model, self.residual_draws, self.get_local_cohort("residuals"), kind, seed
        )

    @cached_property
    def residual_draws(self) -> ParameterDraws:
        """The subset of the draws that residuals use, with the first draw replaced by the posterior mean."""
        subset = ParameterDraws.from_chains(
            self.design, self.result.draws, self.thinned_draws.quadrature_level, residuals.RESIDUAL_DRAW_COUNT
        )
        return replace(subset, values=np.vstack([subset.posterior_mean, subset.values[1:]]))

    @with_float64
    def predictive_check(
        self, *, replicates: int = 100, subjects: int | None = 2_000, by: str | None = None, seed: int = 0
    ) -> pd.DataFrame:
        """Compare the markers' means and SDs over time, and the event curves, with those of replicated studies.

        Args:
            replicates: the number of studies to simulate, each with new parameters, random effects and dropout.
            subjects: the maximum number of subjects. A larger cohort is randomly subsampled, unless this is None.
            by: a covariate, such as the arm. Each of its initial values is checked separately, and labelled in `group`.
            seed: the random seed.
        """
        require_integer("replicates", replicates, 2, 10_000)
        if subjects is not None:
            require_integer("subjects", subjects, 2)
        require_integer("seed", seed, 0)
        groups = split_cohort(self.design, self.get_full_cohort("predictive_check"), by)
        tables = {
            label: run_predictive_check(self.model, self.thinned_draws, cohort, replicates, subjects, seed)
            for label, cohort in groups.items()
        }
        table = pd.concat(tables, names=["group"]).reset_index("group", drop=by is None).reset_index(drop=True)
        table.attrs["labels"] = {name: self.model.format_submodel_label(name) for name in self.model.markers}
        table.attrs["time_label"] = self.model.format_label(Name(self.model.time))
        return table
