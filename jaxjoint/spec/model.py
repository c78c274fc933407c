"""The complete specification of a joint model, with all validation that needs no data."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from jaxjoint.errors import ModelError, format_suggestion, require_choice
from jaxjoint.formula.associations import Association, has_marker_association
from jaxjoint.formula.expression import Call, Expr, Name, find_calls
from jaxjoint.formula.functions import FACTOR_FUNCTIONS, list_columns
from jaxjoint.formula.hints import get_hint
from jaxjoint.formula.terms import Formula
from jaxjoint.kernel.baselines import BASELINES
from jaxjoint.kernel.events import EventLikelihood, ProportionalHazards
from jaxjoint.kernel.priors import Prior
from jaxjoint.spec.outcomes import Outcome
from jaxjoint.spec.submodels import Event, Marker, parse_numeric_option

ParameterLabel = tuple[str, str]
"""The (submodel, term) pair that identifies a row of the summary."""

RANDOM_SUBMODEL = "random"
MAX_GROUPING_COUNT = 1
"""The limit on grouping factors above the subject. Inference has not been validated for more."""
DAYS_PER_UNIT = {"hours": 1 / 24, "days": 1.0, "weeks": 7.0, "months": 365.25 / 12, "years": 365.25}
"""The number of days in each time unit."""


class FrozenDict(dict[Any, Any]):
    """An immutable, hashable dictionary."""

    def _reject_mutation(self, *args: object, **kwargs: object) -> Any:
        raise TypeError("A model is frozen. Make a new one, for instance with dataclasses.replace.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _reject_mutation

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


@dataclass(frozen=True)
class Specification:
    """The arguments of `JointModel`. Formula strings in `markers` and `events` become `Marker` and `Event` objects."""

    markers: Mapping[str, Any]
    events: Mapping[str, Any]
    _: KW_ONLY
    id: str
    time: str
    time_unit: str | None = None
    priors: Mapping[ParameterLabel | str, Prior] | Literal["flat"] | None = None
    late_visits: Literal["raise", "drop", "keep"] = "raise"
    missing: Literal["raise", "drop"] = "raise"
    check_times: bool = True
    covariance: Literal["full", "independent", "diagonal"] = "full"
    state: str | None = None
    origin: float | str | None = None
    truncation: Literal["conditional", "marginal"] = "conditional"
    outliers: Literal["raise", "keep"] = "raise"
    units: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "markers", _build_submodels(self.markers, Marker))
        object.__setattr__(self, "events", _build_submodels(self.events, Event))
        if not (self.markers or self.events):
            raise ModelError("markers and events are both empty. A model needs at least one marker or one event.")
        require_choice("late_visits", self.late_visits, ("raise", "drop", "keep"))
        require_choice("check_times", self.check_times, (True, False))
        require_choice("time_unit", self.time_unit, (None, *DAYS_PER_UNIT))
        require_choice("missing", self.missing, ("raise", "drop"))
        require_choice("covariance", self.covariance, ("full", "independent", "diagonal"))
        require_choice("truncation", self.truncation, ("conditional", "marginal"))
        require_choice("outliers", self.outliers, ("raise", "keep"))
        if not (isinstance(self.id, str) and isinstance(self.time, str)) or self.id == self.time:
            raise ModelError(f"id and time must name two columns, not {self.id!r} and {self.time!r}.")
        if not isinstance(self.state, str | None):
            raise ModelError(f"state must name a column, not {self.state!r}.")
        parse_numeric_option("origin", 0 if self.origin is None else self.origin)
        self._check_names()
        self._check_markers()
        self._check_random_terms()
        self._check_associations()
        self._check_events()
        self._check_priors()
        self._check_units()

    def _check_names(self) -> None:
        """Check that the submodel names are unique and are valid variable names in `fit.draws`."""
        predictor_names = [name for marker_name in self.markers for name in self.list_predictor_names(marker_name)]
        names = [*predictor_names, *self.events, RANDOM_SUBMODEL, *self.group_columns]
        reserved_names = ("", "chain", "draw", *(f"{name}_term" for name in names))
        for name in names:
            if names.count(name) > 1:
                raise ModelError(f"The name {name!r} is taken: each submodel of the summary needs its own.")
            if "/" in name or name in reserved_names:
                raise ModelError(f"{name!r} cannot name a variable of `fit.draws`. Choose another name, with no /.")

    def _check_markers(self) -> None:
        """Check that each marker has a distinct response and a subject-level random term."""
        marker_by_response: dict[object, str] = {}
        for name, marker in self.markers.items():
            response = marker.parsed_formula.lhs
            first_name = marker_by_response.setdefault(response, name)
            if first_name != name:
                raise ModelError(f"{first_name!r} and {name!r} would count {response} twice.")
            formulas = (marker.parsed_formula, *marker.auxiliary_formulas.values())
            groups = [term.group for formula in formulas for term in formula.random_terms]
            if self.id not in groups:
                raise ModelError(
                    f"Marker {name!r} groups by {groups[0]!r}, but the model's id is {self.id!r}. "
                    f"It needs a random term for subjects too, such as (1 | {self.id})."
                )

    def _check_random_terms(self) -> None:
        """Check that at most one grouping is above the subjects, and that its effects are uncorrelated."""
        random_terms = [term for formula in self.formulas.values() for term in formula.random_terms]
        for term in random_terms:
            if term.parent_group and (term.parent_group not in self.group_columns or term.group != self.id):
                raise ModelError(
                    f"A random term nests {term.group!r} in {term.parent_group!r}. Only the subjects, {self.id!r}, can "
                    f"be nested, in one grouping that has effects of its own: write (1 | site/{self.id})."
                )
            if term.group != self.id and term.is_correlated and len(term.terms) > 1:
                raise ModelError(
                    f"The effects of {term.group!r} are uncorrelated: write || in place of |, as in "
                    f"({self.time} || {term.group}) + ({self.time} | {self.id})."
                )
        if len(self.group_columns) > MAX_GROUPING_COUNT:
            grouping_names = " and ".join(map(repr, self.group_columns))
            raise ModelError(f"A model has one grouping above its subjects, not {grouping_names}.")

    def _check_associations(self) -> None:
        """Check that each association names a submodel that supports its functional form."""
        calls = [call for event in self.events.values() for call in event.association_calls]
        for call in calls:
            association = Association.from_call(call)
            name = str(call.args[0])
            is_frailty = association.kind == "frailty"
            # frailty() names an event; every other form names a marker or one of its auxiliary parameters.
            valid_names = [submodel for submodel in self.formulas if (submodel in self.events) == is_frailty]
            if name not in valid_names:
                kind = "event" if is_frailty else "marker"
                suggestion = format_suggestion(name, valid_names)
                raise ModelError(f"Unknown {kind} {name!r} in {call}. {suggestion} {get_hint(call)}".strip())
            if association.submodel not in valid_names:
                raise ModelError(f"{call} needs a formula for that marker's SD: sigma='~ 1 + (1 | {self.id})'.")
            if association.kind == "expected" and (name not in self.markers or self.markers[name].is_ordinal):
                raise ModelError(f"{call} has no meaning for an ordinal marker or a parameter. Use value({name}).")

    def _check_events(self) -> None:
        """Check each event against the model's options, and then the events against each other."""
        for name, event in self.events.items():
            self._check_outcome_not_in_terms(name, event)
            if self.priors == "flat" and BASELINES[event.baseline].smoothing_prior:
                raise ModelError(
                    f"priors='flat' needs an unpenalised baseline, and {name!r} has a P-spline. "
                    "Use Event(formula, baseline='weibull'), or 'piecewise' or 'exponential'."
                )
            if not (event.is_terminal or self.has_episode_times(event)):
                raise ModelError(f"Transitions and recurrent events share one start and stop, and {name!r} does not.")
            if any(Association.from_call(call).submodel == name for call in event.association_calls):
                raise ModelError(f"{name!r} has its frailty already, from (1 | {self.id}). Leave frailty({name}) out.")
        events = self.events.values()
        transitions = [event.transition for event in events if event.transition]
        if len(set(transitions)) < len(transitions):
            duplicate = max(transitions, key=transitions.count)
            raise ModelError(f"Two events are the transition {duplicate}. Give each its own state.")
        if len({event.outcome.right_bound is None for event in events}) > 1:
            raise ModelError("Interval() cannot be mixed with Surv(). Give an exact time as left == right.")
        if bool(transitions) != isinstance(self.state, str):
            raise ModelError("Event(transition=) and JointModel(state=), the column of states, need each other.")
        if self.truncation == "marginal" and not events:
            raise ModelError("truncation='marginal' applies to delayed entry, and the model has no events.")
        if self.truncation == "marginal" and not all(event.is_terminal and event.outcome.start for event in events):
            raise ModelError(
                "truncation='marginal' needs every event to be Surv(start, stop, event), and none to be a "
                "transition or recurrent."
            )

    def _check_outcome_not_in_terms(self, name: str, event: Event) -> None:
        """Check that no factor of `event`, bare or inside `factor()`, is its own end time or status."""
        factors = event.parsed_formula.factors
        unwrapped_factors = [
            factor.args[0] if find_calls(factor, *FACTOR_FUNCTIONS) else factor
            for factor in factors
            if isinstance(factor, Call)
        ]
        outcome = event.outcome
        status_columns = map(Name, list_columns(outcome.status))
        for expr in (outcome.stop, outcome.status, outcome.right_bound, *status_columns):
            if expr in (*factors, *unwrapped_factors) and str(expr) != self.time:
                raise ModelError(f"{name!r} has its own outcome, {expr}, among its terms.")

    def _check_priors(self) -> None:
        """Validate `priors`, and freeze it if it is a mapping."""
        if self.priors is None or self.priors == "flat":
            return
        if not isinstance(self.priors, Mapping):
            raise ModelError(f"priors must be None, 'flat' or a mapping to priors, not {self.priors!r}.")
        submodel_names = [*self.formulas, RANDOM_SUBMODEL, *self.group_columns]
        for key, prior in self.priors.items():
            label = key if isinstance(key, tuple) else (key, "coefficients")
            if len(label) != 2 or not all(isinstance(component, str) for component in label):
                raise ModelError(f"A key of priors is (submodel, term), such as ('death', 'age'), not {key!r}.")
            require_choice("submodel in priors", label[0], submodel_names)
            if not isinstance(prior, Prior):
                raise ModelError(f"The prior of {key!r} must be such as jj.Normal(0, 1), not {prior!r}.")
        object.__setattr__(self, "priors", FrozenDict(self.priors))

    def _check_units(self) -> None:
        """Validate and freeze `units`."""
        if self.units is None:
            return
        if not isinstance(self.units, Mapping) or not all(isinstance(unit, str) for unit in self.units.values()):
            raise ModelError(f"units must map columns to text, as in {{'bili': 'mg/dL'}}, not {self.units!r}.")
        for name in self.units:
            require_choice("column in units", name, dict.fromkeys([*self.columns, *self.markers]))
        object.__setattr__(self, "units", FrozenDict(self.units))

    def require_markers(self, caller_name: str) -> None:
        """Raise `ModelError`, naming `caller_name`, if the model has no markers."""
        if not self.markers:
            raise ModelError(f"{caller_name} needs a model with a marker, and this model has markers={{}}.")

    def require_events(self, caller_name: str) -> None:
        """Raise `ModelError`, naming `caller_name`, if the model has no events."""
        if not self.events:
            raise ModelError(f"{caller_name} needs a model with an event, and this model has events={{}}.")

    def list_predictor_names(self, marker_name: str) -> list[str]:
        """Return the submodel name of each linear predictor of a marker, starting with those of its trajectory."""
        auxiliary_names = self.markers[marker_name].auxiliary_formulas
        return [marker_name, *(f"{marker_name}.{parameter}" for parameter in auxiliary_names)]

    def get_unit(self, column: str) -> str:
        """Return the unit of `column`, or "" if it has none.

        A marker's name in `units` applies to its response, if that reads a single column. Time columns default to
        `time_unit`.
        """
        marker_names = [
            name for name, marker in self.markers.items() if list_columns(marker.parsed_formula.lhs) == [column]
        ]
        units = self.units or {}
        for name in (column, *marker_names):
            if units.get(name):
                return units[name]
        is_time = column == self.time or any(Name(column) in event.outcome.times for event in self.events.values())
        return self.time_unit if is_time and self.time_unit else ""

    def format_value(self, column: str, value: float) -> str:
        """Format a value of `column` with its unit, as in '3.6 g/dL'."""
        return f"{value:.10g} {self.get_unit(column)}".strip()

    def format_units(self, expr: Expr) -> str:
        """Format the unit of a column, as in 'mg/dL', or of each column in a compound `expr`, as in 'bili in mg/dL'."""
        if isinstance(expr, Name):
            return self.get_unit(expr.id)
        return ", ".join(f"{name} in {self.get_unit(name)}" for name in list_columns(expr) if self.get_unit(name))

    def format_label(self, expr: Expr) -> str:
        """Format `expr` with any units, as in 'albumin (g/dL)' or 'log(bili) (bili in mg/dL)'."""
        units = self.format_units(expr)
        return f"{expr} ({units})" if units else str(expr)

    def format_submodel_label(self, name: str) -> str:
        """Return the label of a marker's response, with any units, or the name of an event."""
        return self.format_label(self.markers[name].parsed_formula.lhs) if name in self.markers else name

    def check_predictors(self, formula_name: str, formula: Formula) -> None:
        """Raise ModelError if the right-hand side of `formula` reads an endpoint column of any event.

        The model's time column is exempt. `formula_name` identifies the formula in the error message.
        """
        event_by_column = {
            column: name for name, event in self.events.items() for column in event.outcome.endpoint_columns
        }
        group_names = [Name(term.group) for term in formula.random_terms]
        for expr in (*formula.factors, *group_names):
            for column in list_columns(expr):
                if column in event_by_column and column != self.time:
                    raise ModelError(
                        f"In {formula_name}, {expr} reads {column!r}, a part of the outcome of "
                        f"{event_by_column[column]!r}, which is not known until follow-up ends. Leave it out. "
                        f"For an effect that changes with time, use the running time, {self.time!r}."
                    )

    def is_association_prior(self, key: ParameterLabel | str, reduced_events: Mapping[str, Event]) -> bool:
        """Return whether a prior applies to no parameter once the marker associations are dropped.

        Args:
            key: a key of `priors`.
            reduced_events: the result of `Event.drop_associations` for each event, by name.
        """
        name, term = key if isinstance(key, tuple) else (key, None)
        if name not in reduced_events:
            return False
        if term is None:
            return len(reduced_events[name].parsed_formula.terms) == 1  # Only the intercept remains.
        marker_calls = filter(has_marker_association, self.events[name].association_calls)
        return term == "associations" or any(str(call) in term for call in marker_calls)

    @property
    def formulas(self) -> dict[str, Formula]:
        """The formula of each marker, auxiliary parameter and event, by its submodel name in the summary."""
        formulas: dict[str, Formula] = {}
        for name, marker in self.markers.items():
            formulas[name] = marker.parsed_formula
            for parameter, formula in marker.auxiliary_formulas.items():
                formulas[f"{name}.{parameter}"] = formula
        for name, event in self.events.items():
            formulas[name] = event.parsed_formula
        return formulas

    @property
    def columns(self) -> list[str]:
        """The distinct columns that the model reads."""
        exprs = [self.origin_expr]
        for marker in self.markers.values():
            exprs += [marker.parsed_formula.lhs, *marker.numeric_options.values()]
        for event in self.events.values():
            exprs += [*event.outcome.times, event.outcome.status]
        names = [self.id, self.time]
        names += [name for name in (self.state, *self.group_columns) if name]
        names += [name for expr in exprs for name in list_columns(expr)]
        names += [name for formula in self.formulas.values() for name in formula.covariates]
        return list(dict.fromkeys(names))

    @property
    def group_columns(self) -> list[str]:
        """The column of each grouping factor above the subject, such as the centre."""
        groups = (term.group for formula in self.formulas.values() for term in formula.random_terms)
        return list(dict.fromkeys(group for group in groups if group != self.id))

    @property
    def event_likelihood(self) -> EventLikelihood:
        """The distribution of the event times given the hazards."""
        return ProportionalHazards()

    @property
    def locf_covariates(self) -> list[str]:
        """The marker covariates that a hazard needs between visits, where the last observation is carried forward."""
        calls = (call for event in self.events.values() for call in event.association_calls)
        associations = map(Association.from_call, calls)
        formulas = (self.formulas[association.submodel] for association in associations if association.term is None)
        names = (name for formula in formulas for name in formula.trajectory_covariates if name != self.time)
        return list(dict.fromkeys(names))

    @property
    def states(self) -> list[Any]:
        """The distinct states that the transitions name, in order of first appearance."""
        transitions = [event.transition for event in self.events.values() if event.transition]
        return list(dict.fromkeys(state for transition in transitions for state in transition))

    @property
    def transient_states(self) -> list[Any]:
        """The states in which follow-up continues: those that a transition leaves, or all if any event is terminal."""
        events = self.events.values()
        source_states = {event.transition[0] for event in events if event.transition}
        has_terminal_event = any(event.is_terminal for event in events)
        return [state for state in self.states if state in source_states or has_terminal_event]

    def is_absorbing_event(self, event: Event) -> bool:
        """Return whether `event` ends follow-up, because it is terminal or is a transition into an absorbing state."""
        if event.transition:
            return event.transition[1] not in self.transient_states
        return event.is_terminal

    @property
    def origin_expr(self) -> Expr:
        """The time at which a subject's history begins, as a constant (0 by default) or a column."""
        return parse_numeric_option("origin", self.origin or 0)

    @property
    def episode_outcome(self) -> Outcome | None:
        """The outcome whose start and stop times divide follow-up into episodes, or None if no outcome has a start.

        Transitions and recurrent events take precedence over terminal events.
        """
        events = sorted(self.events.values(), key=lambda event: event.is_terminal)
        return next((event.outcome for event in events if event.outcome.start), None)

    def has_episode_times(self, event: Event) -> bool:
        """Return whether `event` reads every follow-up row. Otherwise its columns repeat on all of a subject's rows."""
        return self.episode_outcome is None or event.outcome.times == self.episode_outcome.times


def _build_submodels[Submodel: (Marker, Event)](submodels: object, submodel_class: type[Submodel]) -> FrozenDict:
    """Validate the `markers` or `events` argument, and convert its formula strings to `submodel_class`."""
    argument_name = f"{submodel_class.__name__.lower()}s"
    if not isinstance(submodels, Mapping) or not all(isinstance(name, str) for name in submodels):
        raise ModelError(f"{argument_name} must map names to formulas, as in {{'name': '... ~ ...'}}.")
    return FrozenDict(
        {
            name: submodel if isinstance(submodel, submodel_class) else submodel_class(submodel)
            for name, submodel in submodels.items()
        }
    )
