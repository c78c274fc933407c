"""The subcommands for treatment effects, trial forecasts and the clinic. Each one's docstring is its --help text."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

import jaxjoint as jj
from jaxjoint.cli.app import enable_cache, register_subcommand
from jaxjoint.cli.console import print_error
from jaxjoint.cli.options import (
    ExtrapolationOption,
    OutOfRangeOption,
    OutputOption,
    SavedFitArgument,
    SeedOption,
    check_output_paths,
    load_fit,
    parse_key_value,
    parse_label,
    parse_landmarks,
    parse_number,
    parse_numbers,
    require_suffix,
    write_output,
)
from jaxjoint.errors import ModelError

LevelsOption = Annotated[
    list[str] | None, Option("--level", metavar="VALUE", help="The reference. Repeat it for each value to compare.")
]
HoldOption = Annotated[
    str | None, Option(metavar="T", help="Keep the markers constant after this time, or after the 'last' measurement.")
]
LandmarkOption = Annotated[
    str, Option(metavar="T", help="A time; a column; 'last', for the last visit; or, with --since, a date.")
]
MaxRiskOption = Annotated[float, Option(metavar="P", help="The largest acceptable risk before the next visit.")]
ScheduledEventOption = Annotated[
    str | None, Option(metavar="NAME", help="Its event.  [default: any that ends follow-up]")
]
MaxIntervalOption = Annotated[float | None, Option(metavar="H", help="The longest time until the next visit.")]


def _parse_hold_markers(text: str | None) -> bool | float:
    return text == "last" or (text is not None and parse_number(text, "--hold-markers"))


def _parse_values(fit: "jj.Fit", column: str | None, texts: list[str] | None) -> list[Any] | None:
    labels = fit.design.state.categorical_levels.get(column or "", ())
    return [parse_label(text, labels) for text in texts] if texts else None


def _attach_time_unit(fit: "jj.Fit", files: Any) -> "jj.Fit":
    """Return `fit` with the --unit of its times, if it does not record one."""
    from dataclasses import replace

    return replace(fit, model=files.with_time_unit(fit.model))


@register_subcommand
def effect(
    saved: SavedFitArgument,
    treatment: Annotated[str, Option(metavar="COLUMN", help="The treatment.")],
    files: Any,
    times: Annotated[list[str] | None, Option(metavar="T", help="A time since entry. Repeat it for more.")] = None,
    contrast: Annotated[Literal["difference", "ratio"], Option(help="How to compare the arms.")] = "difference",
    levels: LevelsOption = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="COLUMN=VALUE", help="Give every subject this value of a covariate.")
    ] = None,
    from_time: Annotated[
        float | None, Option(metavar="T", help="Start from this time, such as an age. --times are then on its scale.")
    ] = None,
    hold_markers: HoldOption = None,
    out_of_range: OutOfRangeOption = "raise",
    seed: SeedOption = 0,
    out: OutputOption = None,
) -> None:
    """Estimate a treatment's total, direct and indirect effects. It needs the fit's data."""
    check_output_paths([out], [saved, *files.paths], is_tabular=True)
    fit = load_fit(saved)
    if files.paths:
        fit = fit.with_data(*files.read_tables(fit.model))
    factor_levels = fit.design.state.categorical_levels
    pairs = [parse_key_value(text, "--set") for text in settings or ()]
    enable_cache()
    table = fit.estimate_treatment_effect(
        treatment,
        times=parse_numbers(times, "--times"),
        contrast=contrast,
        levels=_parse_values(fit, treatment, levels),
        covariates={name: parse_label(text, factor_levels.get(name, ())) for name, text in pairs},
        from_time=from_time,
        hold_markers=_parse_hold_markers(hold_markers),
        seed=seed,
        out_of_range=out_of_range,
    )
    write_output(table, out)


@register_subcommand
def forecast(
    saved: SavedFitArgument,
    cut: Annotated[str, Option(metavar="DATE", help="The date of the interim cut.")],
    files: Any,
    entry: Annotated[
        str | None, Option(metavar="COLUMN", help="The dates of entry. With --since, the model gives them.")
    ] = None,
    dates: Annotated[
        list[str] | None, Option("--date", metavar="DATE", help="Count the events by it. Repeat it for more.")
    ] = None,
    target_events: Annotated[list[int] | None, Option(metavar="N", help="Forecast the date of the Nth event.")] = None,
    final_date: Annotated[list[str] | None, Option(metavar="DATE", help="The date of a final analysis.")] = None,
    treatment: Annotated[
        str | None, Option(metavar="COLUMN", help="The arms that the final analysis compares.")
    ] = None,
    levels: LevelsOption = None,
    strata: Annotated[str | None, Option(metavar="COLUMN", help="Stratify the final analysis by it.")] = None,
    alpha: Annotated[float, Option(metavar="P", help="The one-sided level of the log-rank test.")] = 0.025,
    max_hazard_ratio: Annotated[float | None, Option(metavar="HR", help="The largest that is a success.")] = None,
    event: Annotated[list[str] | None, Option(metavar="NAME", help="The events to count.")] = None,
    ongoing: Annotated[
        str | None,
        Option(metavar="COLUMN", help="Who is still followed, of those censored before the cut; or 'all' or 'none'."),
    ] = None,
    dropout_rate: Annotated[
        float | None, Option(metavar="RATE", help="Per unit of time.  [default: estimated]")
    ] = None,
    planned_subjects: Annotated[int, Option(metavar="N", help="The number who have yet to enter.")] = 0,
    enrollment_rate: Annotated[
        float | None, Option(metavar="RATE", help="Per unit of time.  [default: estimated]")
    ] = None,
    horizon: Annotated[float | None, Option(metavar="H", help="Simulate for this long after the cut.")] = None,
    hold_markers: HoldOption = None,
    interval: Annotated[float, Option(metavar="P", help="The probability of the intervals.")] = 0.95,
    replicates: Annotated[int, Option(metavar="N", help="The number of simulated trials.")] = 1_024,
    table: Annotated[
        Literal["events", "milestones", "success"] | None, Option(help="Give this table alone. --out needs it.")
    ] = None,
    out_of_range: ExtrapolationOption = "raise",
    seed: SeedOption = 0,
    out: OutputOption = None,
) -> None:
    """Forecast a trial's events, the date of its Nth event, and its final analysis."""
    from jaxjoint.cli.inputs import ENTRY_DATE_COLUMN

    check_output_paths([out], [saved, *files.paths], is_tabular=True)
    if out and not table:
        raise ModelError("--out writes one table. Choose it with --table.")
    if not (entry or files.since):
        raise ModelError("Give the column of entry dates as --entry, or as --since if the times are dates too.")

    def parse_dates(texts: list[str] | None) -> Any:
        return [text if files.date_format else parse_label(text, ()) for text in texts] if texts else None

    fit = load_fit(saved)
    start = fit.model.episode_outcome and fit.model.episode_outcome.start
    columns = [name for name in (entry, strata, ongoing) if name and name not in ("all", "none")]
    tables = files.read_tables(fit.model, extra_columns=columns)
    enable_cache()
    result = _attach_time_unit(fit, files).forecast_trial(
        *tables,
        entry=ENTRY_DATE_COLUMN if files.since and entry in (None, files.since, str(start)) else str(entry),
        cut=parse_dates([cut]),
        dates=parse_dates(dates),
        target_events=target_events or None,
        final_date=parse_dates(final_date),
        treatment=treatment,
        levels=_parse_values(fit, treatment, levels),
        strata=strata,
        alpha=alpha,
        max_hazard_ratio=max_hazard_ratio,
        events=event or None,
        ongoing={"all": True, "none": False}.get(ongoing or "", ongoing),
        dropout_rate=dropout_rate,
        planned_subjects=planned_subjects,
        enrollment_rate=enrollment_rate,
        horizon=horizon,
        hold_markers=_parse_hold_markers(hold_markers),
        level=interval,
        replicates=replicates,
        date_format=files.date_format,
        seed=seed,
        out_of_range=out_of_range,
    )
    if table:
        write_output(getattr(result, table), out)
    else:
        print(result)


@register_subcommand
def schedule(
    saved: SavedFitArgument,
    files: Any,
    landmark: LandmarkOption = "last",
    max_risk: MaxRiskOption = 0.05,
    event: ScheduledEventOption = None,
    max_interval: MaxIntervalOption = None,
    out_of_range: OutOfRangeOption = "raise",
    seed: SeedOption = 0,
    out: OutputOption = None,
) -> None:
    """Find the latest time for each subject's next visit."""
    check_output_paths([out], [saved, *files.paths], is_tabular=True)
    parsed_landmark: Any = parse_landmarks([landmark], has_dates=bool(files.since))
    fit = load_fit(saved)
    tables = files.read_tables(fit.model, parsed_landmark)
    enable_cache()
    table = fit.schedule_visit(
        *tables,
        max_risk=max_risk,
        landmark=parsed_landmark,
        event=event,
        max_interval=max_interval,
        seed=seed,
        out_of_range=out_of_range,
    )
    write_output(table, out)


@register_subcommand
def patient(
    saved: SavedFitArgument,
    out: Annotated[Path, Option(metavar="PAGE.html", help="Where to write it.")],
    files: Any,
    subject: Annotated[
        str | None, Option("--id", metavar="ID", help="The subject, if the tables have several.")
    ] = None,
    landmark: LandmarkOption = "last",
    horizon: Annotated[float | None, Option(metavar="H", help="The length of time of the risks.")] = None,
    max_risk: MaxRiskOption = 0.05,
    event: ScheduledEventOption = None,
    max_interval: MaxIntervalOption = None,
    title: Annotated[str | None, Option(metavar="TEXT", help="Its heading.")] = None,
    out_of_range: ExtrapolationOption = "raise",
) -> None:
    """Write one subject's measurements, risks and next visit as an HTML page."""
    from jaxjoint.cli.inputs import ORIGIN_DATE_COLUMN

    check_output_paths([out], [saved, *files.paths])
    require_suffix(out, ".html", ".htm")
    parsed_landmark = parse_landmarks([landmark], has_dates=bool(files.since))
    fit = load_fit(saved)
    tables = files.read_tables(fit.model, parsed_landmark)
    enable_cache()
    _attach_time_unit(fit, files).write_patient_report(
        out,
        *tables,
        subject=subject,
        landmark=parsed_landmark,
        horizon=horizon,
        since=ORIGIN_DATE_COLUMN if files.since else None,
        max_risk=max_risk,
        event=event,
        max_interval=max_interval,
        title=title,
        out_of_range=out_of_range,
    )
    print_error(f"Wrote {out}.")
