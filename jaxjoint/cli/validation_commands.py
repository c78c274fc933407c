"""The subcommands that score, combine and recalibrate fits. Each one's docstring is its --help text."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import jaxjoint as jj
from jaxjoint.cli.app import enable_cache, register_subcommand
from jaxjoint.cli.console import print_error
from jaxjoint.cli.options import (
    CensoringOption,
    EventsOption,
    ExtrapolationOption,
    HorizonsOption,
    LandmarksOption,
    OutOfRangeOption,
    OutputOption,
    SavedFitArgument,
    SeedOption,
    check_output_paths,
    list_fits,
    load_fit,
    load_saved,
    name_paths,
    parse_landmarks,
    parse_numbers,
    require_suffix,
    write_output,
)

_CURVE_FUNCTION_NAMES = {"roc": "roc", "calibration": "calibration", "decision": "compute_decision_curve"}
_CALIBRATION_GROUP_COUNT = 10

FitOutputOption = Annotated[Path, Option(metavar="FIT.nc", help="Where to save the result.")]


@register_subcommand
def evaluate(
    saved: Annotated[list[Path], Argument(metavar="FIT", help="Saved fits or ensembles. Several are also compared.")],
    landmark: LandmarksOption,
    horizon: HorizonsOption,
    files: Any,
    event: EventsOption = None,
    censoring: CensoringOption = None,
    curve: Annotated[
        Literal["roc", "calibration", "decision"] | None, Option(help="Give this curve, in place of the scores.")
    ] = None,
    out_of_range: OutOfRangeOption = "raise",
    seed: SeedOption = 0,
    out: OutputOption = None,
) -> None:
    """Score predictions on a cohort: discrimination, calibration and net benefit."""
    check_output_paths([out], [*saved, *files.paths], is_tabular=True)
    options: dict[str, Any] = {
        "landmark": parse_landmarks(landmark, has_dates=bool(files.since)),
        "horizon": parse_numbers(horizon, "--horizon"),
    }
    if curve == "calibration":
        options["groups"] = _CALIBRATION_GROUP_COUNT
    sources = {name: load_saved(path) for name, path in name_paths(saved).items()}
    models = [fit.model for source in sources.values() for fit in list_fits(source)]
    tables = files.read_cohort_tables(models, options["landmark"], censoring)
    enable_cache()
    score = getattr(jj, _CURVE_FUNCTION_NAMES[curve]) if curve else jj.evaluate
    write_output(
        score(
            sources, *tables, **options, events=event or None, censoring=censoring, seed=seed, out_of_range=out_of_range
        ),
        out,
    )


@register_subcommand
def stack(
    model_paths: Annotated[list[Path], Argument(metavar="MODEL", help="Two or more TOML files.")],
    landmark: LandmarksOption,
    horizon: HorizonsOption,
    out: FitOutputOption,
    files: Any,
    folds: Annotated[str, Option(metavar="N", help="The number of folds, or a column that defines them.")] = "5",
    at_mode: Annotated[bool, Option("--map", help="Find each posterior mode, in place of sampling.")] = False,
    event: EventsOption = None,
    censoring: CensoringOption = None,
    out_of_range: OutOfRangeOption = "raise",
    seed: SeedOption = 0,
) -> None:
    """Weight several models by cross-validation, save the ensemble, and print the scores."""
    from jaxjoint.cli.inputs import read_model

    check_output_paths([out], [*model_paths, *files.paths])
    require_suffix(out, ".nc", ".nc4", ".netcdf", ".h5")
    parsed_landmark: Any = parse_landmarks(landmark, has_dates=bool(files.since))
    models = {name: files.with_time_unit(read_model(path)) for name, path in name_paths(model_paths).items()}
    tables = files.read_cohort_tables(list(models.values()), parsed_landmark, censoring)
    enable_cache()
    ensemble = jj.stack_models(
        models,
        *tables,
        landmark=parsed_landmark,
        horizon=parse_numbers(horizon, "--horizon"),
        folds=int(folds) if folds.isdecimal() else folds,
        method="optimize" if at_mode else "sample",
        events=event or None,
        censoring=censoring,
        seed=seed,
        out_of_range=out_of_range,
    )
    ensemble.save(out)
    print_error(ensemble)
    write_output(ensemble.scores, None)


@register_subcommand
def recalibrate(
    saved: SavedFitArgument,
    out: FitOutputOption,
    files: Any,
    out_of_range: ExtrapolationOption = "raise",
    seed: SeedOption = 0,
) -> None:
    """Give a fit the baseline hazards of another cohort, save it, and print its summary."""
    check_output_paths([out], [saved, *files.paths])
    require_suffix(out, ".nc", ".nc4", ".netcdf", ".h5")
    fit = load_fit(saved)
    tables = files.read_tables(fit.model)
    enable_cache()
    recalibrated_fit = fit.recalibrate(*tables, seed=seed, out_of_range=out_of_range)
    recalibrated_fit.save(out)
    print(recalibrated_fit)
