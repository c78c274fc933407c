"""Text and notebook representations of models, fits and convergence verdicts."""

import html
import textwrap
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np
import pandas as pd

from jaxjoint.data.summary import DataSummary, format_data_summary
from jaxjoint.design.design import Design
from jaxjoint.design.parameters.priors import DEFAULT_PRIOR_DESCRIPTIONS
from jaxjoint.errors import format_count, format_section
from jaxjoint.evaluation.baseline_form import MAX_BASELINE_FORM_SCORE, list_trending_terms
from jaxjoint.evaluation.identifiability import find_prior_dominated_labels
from jaxjoint.inference.result import InferenceResult
from jaxjoint.spec.model import RANDOM_SUBMODEL, Specification

_TABLE_FORMAT_OPTIONS = {
    "float_format": "{:.4g}".format,
    "formatters": {"ess_bulk": "{:,.0f}".format, "ess_tail": "{:,.0f}".format, "r_hat": "{:.3f}".format},
}
_FLAT_PRIOR_ROWS = {"all": "flat, so optimize() gives maximum likelihood"}


def _format_label(label: tuple[str, str] | str) -> str:
    return label if isinstance(label, str) else ": ".join(label)


def _format_submodel_sections(model: Specification) -> list[str]:
    """Return one section for the markers and one for the events, with each submodel's formula and options."""
    sections = []
    for title, submodels in {"Markers": model.markers, "Events": model.events}.items():
        rows = {name: f"{submodel.formula}  [{format_options(submodel)}]" for name, submodel in submodels.items()}
        if rows:
            sections.append(format_section(title, rows))
    return sections


def format_options(spec: Any) -> str:
    """Describe the kind of `spec`, a model, marker or event, and list its non-default keyword arguments."""
    if isinstance(spec, Specification):
        kind = f"JointModel of subjects {spec.id!r} over time {spec.time!r}"
    elif hasattr(spec, "baseline"):
        kind = f"{spec.baseline} baseline"
    else:
        kind = spec.family
    separately_shown_fields = ("family", "baseline", "id", "time", "priors")
    options = []
    for field in fields(spec):
        if field.kw_only and field.name not in separately_shown_fields:
            value = getattr(spec, field.name)
            if value != field.default:
                options.append(f"{field.name}={value!r}")
    return ", ".join([kind, *options])


def format_model(model: Specification) -> str:
    """Format an unfitted model. Default priors are described without numbers, because those depend on the data."""
    user_priors: dict[str, Any] = {}
    if isinstance(model.priors, Mapping):
        user_priors = {_format_label(key): prior for key, prior in model.priors.items()}
    prefix = "other " if user_priors else ""
    default_priors = {f"{prefix}{key}": description for key, description in DEFAULT_PRIOR_DESCRIPTIONS.items()}
    prior_section = format_section(
        "Priors", _FLAT_PRIOR_ROWS if model.priors == "flat" else user_priors | default_priors
    )
    return "\n".join([format_options(model), *_format_submodel_sections(model), prior_section])


def format_priors(design: Design) -> str:
    """Format a section that lists every prior of `design`, in the data's units."""
    rows = {_format_label(label): description for label, description in design.prior_descriptions.items()}
    return format_section("Priors", rows or _FLAT_PRIOR_ROWS)


def is_main_parameter(design: Design) -> np.ndarray:
    """Return a boolean mask over `design.labels` of the parameters to display first.

    The mask excludes spline baseline coefficients, group-level effects and local scales.
    """
    is_main = np.array([not term.startswith(("baseline[", "local(")) for _, term in design.labels])
    is_main[[index for indices in design.layout.group_effect_indices for index in indices]] = False
    return is_main


def _format_fit_sections(model: Specification, design: Design, data_summary: DataSummary) -> list[str]:
    """Return the sections on the data, markers, events and priors, in that order."""
    data_section = format_section("Data", format_data_summary(data_summary))
    return [data_section, *_format_submodel_sections(model), format_priors(design)]


def format_fit(
    model: Specification, design: Design, data_summary: DataSummary, summary: pd.DataFrame, verdict: str
) -> str:
    """Format a fit as plain text: its data, submodels and priors, the main rows of `summary`, and `verdict`."""
    sections = _format_fit_sections(model, design, data_summary)
    table = summary[is_main_parameter(design)].to_string(**_TABLE_FORMAT_OPTIONS)
    return "\n\n".join(["\n".join(sections), table, textwrap.fill(verdict, 110)])


def format_fit_html(
    model: Specification, design: Design, data_summary: DataSummary, summary: pd.DataFrame, verdict: str
) -> str:
    """Format the content of `format_fit` as HTML for a notebook.

    The CSS classes prevent MathJax from interpreting dollar signs in user-supplied names as mathematics.
    """
    *sections, prior_section = _format_fit_sections(model, design, data_summary)
    overview = html.escape("\n".join(sections))
    prior_rows = html.escape(prior_section.partition("\n")[2])
    table = summary[is_main_parameter(design)].to_html(border=0, **_TABLE_FORMAT_OPTIONS)
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{html.escape(verdict)}</b></p><pre>{overview}</pre>'
        f"<details><summary>Priors</summary><pre>{prior_rows}</pre></details>{table}</div>"
    )


def format_verdict(model: Specification, design: Design, result: InferenceResult) -> str:
    """Describe whether a fit converged, and which estimates depend mainly on a prior or on the baseline's form."""
    if result.method == "prior":
        return f"These are {result.draws[..., 0].size:,} independent draws from the prior alone."
    sentences = [_describe_failure(model, design, result) if result.convergence_failures else _describe_success(result)]
    prior_dominated_labels = find_prior_dominated_labels(design, result.draws)
    if prior_dominated_labels:
        label_list = "; ".join(map(_format_label, prior_dominated_labels))
        sentences.append(f"These parameters are dominated by their priors: {label_list}.")
    if not result.convergence_failures:
        for name, hazard in design.hazards.items():
            trending_terms = list_trending_terms(design, name)
            if trending_terms:
                sentences.append(
                    f"In {name!r}, {' and '.join(trending_terms)} changes with time in all subjects, so its "
                    f"coefficient is right only if the baseline really is {hazard.baseline.description}."
                )
    return " ".join(sentences)


def _describe_success(result: InferenceResult) -> str:
    """Summarise the diagnostics of a fit that converged."""
    if result.method == "recalibrate":
        return (
            "The baseline hazards are recalibrated to this cohort. The other estimates are from a fit that converged."
        )
    if result.method == "pool":
        return f"Pooled from {len(result.draws)} fits, each of which converged."
    if result.method == "optimize":
        log_likelihood = f"{result.log_likelihood:.3f}"
        return f"Converged to the mode, on {result.device}. There the marginal log-likelihood is {log_likelihood}."
    summary = result.summary_columns
    chain_count, draw_count, _ = result.draws.shape
    return (
        f"Converged: {format_count(chain_count, 'chain')} of {draw_count:,} draws on {result.device}, with "
        f"{format_count(int(result.diagnostics['divergences']), 'divergence')}. Every parameter has an "
        f"effective sample size of at least {np.min([summary['ess_bulk'], summary['ess_tail']]):,.0f} "
        f"and an R-hat of at most {summary['r_hat'].max():.3f}."
    )


def _describe_failure(model: Specification, design: Design, result: InferenceResult) -> str:
    """Explain why a fit did not converge, and suggest a remedy."""
    sentences = ["NOT CONVERGED: do not rely on these numbers.", *result.convergence_failures]
    if result.diagnostics.get("baseline_form_score", 0) > MAX_BASELINE_FORM_SCORE:
        return " ".join(sentences)  # The message of this failure already includes a remedy.
    unconverged_labels = [design.labels[index] for index in result.unconverged_indices]
    if unconverged_labels:
        is_optimized = result.method == "optimize"
        criterion = "largest standard errors or multiple modes" if is_optimized else "lowest effective sample size"
        label_list = "; ".join(map(_format_label, unconverged_labels[:5]))
        sentences.append(f"The parameters with the {criterion} are {label_list}.")
    worst_label = unconverged_labels[0] if unconverged_labels else (RANDOM_SUBMODEL, "")
    sentences.append(f"Try {_suggest_remedy(model, design, result, worst_label)}.")
    return " ".join(sentences)


def _suggest_remedy(model: Specification, design: Design, result: InferenceResult, worst_label: tuple[str, str]) -> str:
    """Return a phrase that suggests a remedy, based on `worst_label`, the parameter with the worst diagnostics."""
    submodel, term = worst_label
    is_baseline_term = term.startswith("baseline[") or term in ("Intercept", "shape")
    if submodel in model.events and is_baseline_term:
        simplification = f"a simpler model, with fewer terms, fewer knots or a Weibull baseline in {submodel!r}"
    elif submodel in model.events:
        simplification = f"a simpler model, without {term} in {submodel!r}, or a tighter prior on it"
    elif design.layout.effect_count <= 1:
        simplification = "a simpler model, with fewer terms, or a more informative prior"
    else:
        simplification = (
            "a simpler model, with fewer random effects or uncorrelated ones: "
            f"(1 | {model.id}) or ({model.time} || {model.id})"
        )
    if result.method == "optimize":
        return f"{simplification}; or sample(), which does not need a mode"
    return f"more draws (fit.extend(), or draws={2 * result.draws.shape[1]}), or {simplification}"
