"""The `JointModel` class, with its methods for fitting and simulation, and `load`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import pandas as pd

from jaxjoint import fitting
from jaxjoint.atomic import PathLike
from jaxjoint.backend.devices import Devices
from jaxjoint.backend.precision import with_float64
from jaxjoint.data.cohort_builder import read_cohort
from jaxjoint.data.frames import to_dataframe
from jaxjoint.data.summary import DataSummary
from jaxjoint.design.fitting import fit_design
from jaxjoint.ensemble import Ensemble
from jaxjoint.errors import DataError, ModelError, require_integer
from jaxjoint.fit import Fit
from jaxjoint.inference import prior_sampling
from jaxjoint.inference.initialization import FitTask
from jaxjoint.inference.mcmc import sampler
from jaxjoint.inference.mcmc.config import SamplerConfig
from jaxjoint.inference.optimization import optimizer
from jaxjoint.inference.result import InferenceResult
from jaxjoint.io import saved_ensembles
from jaxjoint.kernel.priors import Horseshoe
from jaxjoint.numerics import collectives
from jaxjoint.posterior import Posterior
from jaxjoint.reporting import text
from jaxjoint.spec.model import ParameterLabel, Specification

MAX_CHAINS = 256
MIN_DRAWS = 8
MAX_TARGET_ESS = 100_000


class JointModel(Specification):
    """A joint model of longitudinal markers and events that share each subject's random effects.

    Args:
        markers: names mapped to a `Marker`, or to the formula of a Gaussian marker. With `{}`, the model is a
            survival model, whose `visits` may be None or may be the only table.
        events: names mapped to an `Event`, or to the formula of an event with a P-spline baseline. With `{}`, the
            model is a mixed model.
        id: the column that identifies subjects, in both tables.
        time: the column of visit times. In a hazard formula it denotes the time at which the hazard is evaluated.
        time_unit: the unit of `time`, such as `"years"`. It affects no result, but tells users of the fit which unit
            their times must have.
        priors: labels or blocks mapped to priors in the data's units; or `"flat"`, for maximum likelihood.
        late_visits: whether to `"raise"` an error for, `"drop"` or `"keep"` visits after the end of follow-up.
        missing: whether to `"raise"` an error for or `"drop"` rows with a missing covariate, time or status.
        check_times: whether to reject tables that appear to mix time units or to contain a second copy of time.
        covariance: the covariance structure of the random effects: `"full"`, `"independent"` between markers, or
            `"diagonal"`.
        state: in a multi-state model, the column with the state occupied during each row of follow-up.
        origin: the time at which `average()` and similar functional forms start, as a number or a column.
            The default is 0.
        truncation: with delayed entry, whether the random-effects distribution describes the subjects who entered
            (`"conditional"`) or the population at the origin (`"marginal"`).
        outliers: whether to `"raise"` an error for or `"keep"` an isolated value that would dominate the fit,
            such as 999.
        units: columns mapped to their units, such as `{"bili": "mg/dL"}`, for outputs and messages.
    """

    _sampler_config: ClassVar[SamplerConfig] = SamplerConfig(seed=0)
    """The settings of `sample` other than its arguments. A subclass may replace them."""

    def __repr__(self) -> str:
        return text.format_model(self)

    @with_float64
    def sample(
        self,
        visits: Any,
        subjects: Any = None,
        *,
        seed: int,
        chains: int = 4,
        draws: int | None = None,
        target_ess: int | None = None,
        progress: bool = True,
        prior_only: bool = False,
        checkpoint: PathLike | None = None,
        devices: str | Sequence[Any] | None = None,
    ) -> Fit:
        """Sample from the exact posterior by Markov chain Monte Carlo.

        Args:
            visits: a table with one row per visit.
            subjects: a table with one row per subject. Omit it if `visits` repeats its columns.
            seed: the random seed. The same seed and data give the same draws.
            chains: the number of chains. They run in parallel on the available cores, or vectorised on a GPU.
            draws: the number of draws to keep per chain. By default, sampling continues until every parameter has
                bulk and tail ESS of `target_ess` and R-hat of at most 1.01.
            target_ess: that effective sample size, from 400 to 100,000. The default is 1,000. A run stops after
                100,000 draws or 3 million gradients, or proportionally more for a larger target.
            progress: whether to show a progress bar on standard error.
            prior_only: whether to sample from the prior alone, with 1,000 draws per chain by default. The tables
                then determine only the scales, factor levels and knots.
            checkpoint: a file to which the run is saved periodically. Repeating the call resumes from it.
            devices: `"all"`, or a list from `jax.devices()`, across which to partition the subjects. If the devices
                belong to several processes, each process must make this call. The default is JAX's first device.
        """
        require_integer("seed", seed, 0)
        require_integer("chains", chains, 1, MAX_CHAINS)
        if draws is not None:
            require_integer("draws", draws, MIN_DRAWS)
        if target_ess is not None:
            require_integer("target_ess", target_ess, self._sampler_config.min_ess, MAX_TARGET_ESS)
            if draws is not None or prior_only:
                other_option = "prior_only" if prior_only else "draws"
                raise ModelError(f"target_ess has no effect with {other_option}=, which fixes the number of draws.")
        if self.priors == "flat":
            raise ModelError("With priors='flat' the posterior may be improper. Use optimize(), or proper priors.")
        if prior_only and checkpoint is not None:
            raise ModelError("Draws from the prior are immediate, and take no checkpoint.")
        draw_count = None if draws is None else int(draws)
        config = replace(self._sampler_config, seed=int(seed), chain_count=int(chains), draw_count=draw_count)
        if target_ess is not None:
            config = config.with_target_ess(int(target_ess))
        selected_devices = Devices.from_argument(devices)
        options = {
            "seed": config.seed,
            "chains": config.chain_count,
            "draws": config.draw_count,
            "target_ess": config.target_ess,
        }
        with collectives.use_process_group(selected_devices.process_group):
            fitting.require_same_arguments(self, options | {"checkpoint": checkpoint is None, "prior_only": prior_only})
            task = fitting.prepare_task(
                self,
                (visits, subjects),
                selected_devices,
                chain_count=chains,
                draw_count=-(-4 * config.target_ess // chains) if target_ess else draws,
                require_events=not prior_only,
            )
            if prior_only:
                return self._build_fit(task, prior_sampling.sample_prior(task, config))
            run_context = fitting.open_run(self, task, options, checkpoint, show_progress=progress)
            with run_context as (checkpoint_state, report_progress):
                run = sampler.sample_posterior(task, config, checkpoint_state, report_progress)
            return self._build_fit(task, run.result, run)

    @with_float64
    def optimize(self, visits: Any, subjects: Any = None, *, devices: str | Sequence[Any] | None = None) -> Fit:
        """Find the posterior mode, with the random effects integrated out, and its standard errors.

        The arguments are as in `sample`.
        """
        if isinstance(self.priors, Mapping) and any(isinstance(prior, Horseshoe) for prior in self.priors.values()):
            raise ModelError("A Horseshoe prior has no useful mode. Use sample(), or a Ridge prior.")
        selected_devices = Devices.from_argument(devices)
        with collectives.use_process_group(selected_devices.process_group):
            fitting.require_same_arguments(self, {})
            task = fitting.prepare_task(self, (visits, subjects), selected_devices)
            return self._build_fit(task, optimizer.optimize_posterior(task))

    @with_float64
    def posterior(self, visits: Any, subjects: Any = None) -> Posterior:
        """Condition the model on the data without fitting it. The tables are as in `sample`."""
        task = fitting.prepare_task(self, (visits, subjects), Devices(), require_events=False)
        return Posterior(self, task.build_problem(0))

    @with_float64
    def simulate(
        self, params: Mapping[ParameterLabel, float] | Fit, visits: Any, subjects: Any = None, *, seed: int
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Simulate a cohort, and return its visits and subjects tables.

        Args:
            params: a value for each summary label; or a fit of this model, whose estimates and knots are used.
            visits: the planned visits, with their times and covariates. Visits after the end of follow-up are
                dropped. If a response column is present, only its missing values are used: they remain missing.
            subjects: the covariates, and each subject's censoring time in the time column of `Surv()`. A model with
                no events does not need it, and one with no markers takes None for `visits`.
            seed: the random seed. The same seed and inputs give the same cohort.
        """
        from jaxjoint.simulation.cohorts import simulate_from_plan

        require_integer("seed", seed, 0)
        if subjects is None and not self.events:
            planned_visits = to_dataframe(visits, "visits")
            subjects = planned_visits.filter([self.id]).drop_duplicates()
        if subjects is None:
            raise DataError("simulate() needs subjects, with each subject's covariates and censoring time.")
        if not isinstance(params, Fit):
            cohort = read_cohort(self, visits, subjects, include_outcomes=False)
            return simulate_from_plan(self, fit_design(self, cohort), cohort, params, visits, subjects, int(seed))
        if (params.model.markers, params.model.events) != (self.markers, self.events):
            raise ModelError("That fit is of another model. Use fit.model.simulate(fit, ...).")
        design = params.design
        cohort = read_cohort(design.with_ordinal_levels(self), visits, subjects, include_outcomes=False)
        design.check_covariates(cohort)
        return simulate_from_plan(self, design, cohort, params.summary()["estimate"], visits, subjects, int(seed))

    def without_association(self) -> JointModel:
        """Return a copy with no marker in any hazard, which is equivalent to fitting markers and events separately."""
        events = {name: event.drop_associations() for name, event in self.events.items()}
        if not isinstance(self.priors, Mapping):
            return replace(self, events=events)
        priors = {key: prior for key, prior in self.priors.items() if not self.is_association_prior(key, events)}
        return replace(self, events=events, priors=priors)

    def _build_fit(self, task: FitTask, result: InferenceResult, run: sampler.SamplerRun | None = None) -> Fit:
        """Wrap `result` in a `Fit`, check its baseline hazards, and warn if it has not converged."""
        fit = Fit(
            model=self,
            design=task.design,
            data_summary=DataSummary.from_cohort(task.cohort),
            result=result,
            cohort=task.cohort,
            run=run,
        )
        return fit.check_baselines().warn_if_unconverged(stacklevel=5)


def load(path: PathLike) -> Fit | Ensemble:
    """Load the fit or the ensemble that its `save` method wrote to `path`. Nothing in the file is executed."""
    saved = saved_ensembles.load_file(path, JointModel)
    if not isinstance(saved, saved_ensembles.SavedEnsemble):
        return Fit(**vars(saved))
    fits = {name: Fit(**vars(fit)) for name, fit in saved.fits.items()}
    return Ensemble(fits, saved.weights, saved.events, saved.scores)
