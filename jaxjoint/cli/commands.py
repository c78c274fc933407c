"""The subcommands that fit, summarize and predict. Each validates its options and calls the Python API.

A subcommand's docstring is its --help text.
"""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

import jaxjoint as jj
from jaxjoint.cli.app import enable_cache, register_subcommand
from jaxjoint.cli.console import EXIT_NOT_CONVERGED, print_error
from jaxjoint.cli.options import (
    ModelArgument,
    OutOfRangeOption,
    OutputOption,
    PerOption,
    SavedFitArgument,
    SeedOption,
    check_output_paths,
    list_fits,
    load_fit,
    load_saved,
    name_paths,
    parse_landmarks,
    parse_numbers,
    parse_per_option,
    require_suffix,
    write_output,
)
from jaxjoint.errors import ModelError


@register_subcommand
def demo(
    output_directory: Annotated[
        Path | None, Option("--files", metavar="DIRECTORY", help="Write its model and tables to this directory.")
    ] = None,
) -> None:
    """Fit bilirubin and death in the Mayo Clinic's PBC trial."""
    from jaxjoint.cli import demo

    if output_directory is None:
        enable_cache()
        demo.run_demo()
    else:
        print_error(demo.write_demo_files(output_directory))


@register_subcommand
def check(model: ModelArgument, files: Any) -> None:
    """Check the data and the model, without fitting."""
    from jaxjoint.cli.inputs import read_model

    joint_model = files.with_time_unit(read_model(model))
    posterior = joint_model.posterior(*files.read_tables(joint_model))
    enable_cache()
    audit = posterior.audit()
    print(joint_model, audit, sep="\n\n")
    if not audit.passed:
        raise typer.Exit(EXIT_NOT_CONVERGED)


@register_subcommand
def fit(
    model: ModelArgument,
    out: Annotated[Path, Option(metavar="FIT.nc", help="Where to save the fit.")],
    files: Any,
    at_mode: Annotated[bool, Option("--map", help="Find the posterior mode, in place of sampling.")] = False,
    seed: Annotated[int | None, Option(min=0, metavar="N", help="The random seed.  [default: 1]")] = None,
    chains: Annotated[int | None, Option(metavar="N", help="[default: 4]")] = None,
    draws: Annotated[
        int | None, Option(metavar="N", help="Draws per chain.  [default: until --target-ess is reached]")
    ] = None,
    target_ess: Annotated[
        int | None, Option(metavar="N", help="The effective sample size to reach.  [default: 1000]")
    ] = None,
    checkpoint: Annotated[
        Path | None, Option(metavar="FILE", help="Save checkpoints to this file, and resume from it.")
    ] = None,
    include_data: Annotated[bool, Option("--include-data", help="Save the patients' rows and effects too.")] = False,
    all_devices: Annotated[
        bool, Option("--all-devices", help="Divide the subjects among all of JAX's devices.")
    ] = False,
    cluster: Annotated[
        bool, Option("--cluster", help="Divide the subjects among all the tasks of a Slurm or MPI job.")
    ] = False,
    quiet: Annotated[bool, Option("--quiet", help="Show no progress.")] = False,
) -> None:
    """Fit a model, save it, and print its summary."""
    import jax

    from jaxjoint.cli.inputs import read_model

    sampling_options = {
        "seed": seed,
        "chains": chains,
        "draws": draws,
        "target_ess": target_ess,
        "checkpoint": checkpoint,
    }
    sampling_options = {name: value for name, value in sampling_options.items() if value is not None}
    sampling_only_names = [name for name in sampling_options if name != "seed"]
    if at_mode and sampling_only_names:
        raise ModelError(
            f"--{sampling_only_names[0].replace('_', '-')} is for sampling, and has no meaning with --map."
        )
    if at_mode and seed is not None:
        print_error("The mode does not depend on --seed.")
    if cluster and include_data:
        raise ModelError("--include-data needs one process to hold every subject, which with --cluster none does.")
    check_output_paths([out, checkpoint], [model, *files.paths])
    require_suffix(out, ".nc", ".nc4", ".netcdf", ".h5")
    joint_model = files.with_time_unit(read_model(model))
    devices = "all" if all_devices or cluster else None
    tables = files.read_tables(joint_model)
    if cluster:
        _join_cluster()
    enable_cache()
    if at_mode:
        model_fit = joint_model.optimize(*tables, devices=devices)
    else:
        model_fit = joint_model.sample(*tables, progress=not quiet, devices=devices, **{"seed": 1} | sampling_options)
    if jax.process_index() == 0:
        try:
            model_fit.save(out, include_data=include_data)
        finally:
            print(model_fit)


def _is_only_task_on_node() -> bool:
    """Return whether Open MPI started one task on this node, or else whether Slurm started one on every node."""
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in os.environ:  # Under mpirun, Slurm's variables count Open MPI's daemons.
        return os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"] == "1"
    return "SLURM_NTASKS" in os.environ and os.environ["SLURM_NTASKS"] == os.environ.get("SLURM_STEP_NUM_NODES")


def _join_cluster() -> None:
    """Initialize JAX's distributed runtime from the environment of a Slurm or Open MPI job.

    A node's only task uses all of its GPUs. Otherwise each task uses the GPU whose index is its local rank.
    `JAX_LOCAL_DEVICE_IDS` overrides both rules.
    """
    import jax

    # The preemption service would catch SIGTERM and keep the process running.
    jax.config.update("jax_enable_preemption_service", False)
    use_all_gpus = _is_only_task_on_node() and not os.environ.get("JAX_LOCAL_DEVICE_IDS")
    try:
        # JAX replaces None by the local rank, and treats an empty list as no restriction.
        jax.distributed.initialize(local_device_ids=[] if use_all_gpus else None)
    except ValueError as error:
        raise ModelError(f"--cluster found no job to join: {error} Start the command with srun or mpirun.") from error
    except RuntimeError as error:
        if "mpi4py" not in str(error):
            raise
        raise ModelError(
            "--cluster needs mpi4py under Open MPI 5 or later. "
            "Run 'pip install mpi4py' on every node, or start the command with srun."
        ) from error


@register_subcommand
def summary(
    saved: SavedFitArgument,
    ratios: Annotated[bool, Option("--ratios", help="Give the hazard ratios, as a table.")] = False,
    per: PerOption = None,
    out: OutputOption = None,
) -> None:
    """Print a saved fit, or write its estimates as a table."""
    check_output_paths([out], [saved], is_tabular=True)
    model_fit = load_fit(saved) if ratios or per else load_saved(saved)
    if isinstance(model_fit, jj.Ensemble):
        print(model_fit) if out is None else write_output(model_fit.weights.to_frame(), out)
    elif ratios or per:
        write_output(model_fit.hazard_ratios(per=parse_per_option(per)), out)
    elif out is None:
        print(model_fit)
    else:
        write_output(model_fit.summary(), out)


@register_subcommand
def predict(
    saved: SavedFitArgument,
    landmark: Annotated[
        list[str],
        Option(
            metavar="T",
            help="A time, repeated for more; a column; 'last', for the last visit; or, with --since, a date.",
        ),
    ],
    files: Any,
    times: Annotated[
        list[str] | None, Option(metavar="T", help="On the model's time scale. Repeat it for more.")
    ] = None,
    horizon: Annotated[list[str] | None, Option(metavar="H", help="Or lengths of time after the landmark.")] = None,
    markers: Annotated[bool, Option("--markers", help="Predict the markers, in place of the events.")] = False,
    quantity: Annotated[
        list[str] | None, Option(metavar="NAME", help="risk, occupancy, count; or mean, value, slope, observation.")
    ] = None,
    scale: Annotated[
        Literal["model", "original"] | None, Option(help="With --markers: the formula's, or the raw column's.")
    ] = None,
    future: Annotated[
        str | None, Option(metavar="rows|hold", help="Whether start-stop covariates follow later 'rows', or 'hold'.")
    ] = None,
    out_of_range: OutOfRangeOption = "raise",
    seed: SeedOption = 0,
    out: OutputOption = None,
) -> None:
    """Predict subjects' risks or markers from a landmark."""
    check_output_paths([out], [saved, *files.paths], is_tabular=True)
    if markers and future:
        raise ModelError("--future is for risks, and has no meaning with --markers.")
    if scale and not markers:
        raise ModelError("--scale is for markers, and needs --markers.")
    parsed_landmark = parse_landmarks(landmark, has_dates=bool(files.since))
    options: dict[str, Any] = {
        "landmark": parsed_landmark,
        "times": parse_numbers(times, "--times"),
        "horizon": parse_numbers(horizon, "--horizon"),
    }
    optional = {"quantity": quantity, "future": future, "scale": scale, "out_of_range": out_of_range, "seed": seed}
    options |= {name: value for name, value in optional.items() if value}
    predictor: Any = load_fit(saved) if markers else load_saved(saved)
    models = [model_fit.model for model_fit in list_fits(predictor)]
    if not markers:
        models[0].require_events("predict without --markers")
    tables = files.read_cohort_tables(models, parsed_landmark)
    enable_cache()
    predict_fn = predictor.predict_marker if markers else predictor.predict_risk
    write_output(predict_fn(*tables, **options), out)


@register_subcommand
def report(
    saved: SavedFitArgument,
    out: Annotated[Path, Option(metavar="PAGE.html", help="Where to write it.")],
    files: Any,
    title: Annotated[str | None, Option(metavar="TEXT", help="Its heading.")] = None,
    per: PerOption = None,
    treatment: Annotated[
        str | None, Option(metavar="COLUMN", help="Report its overall effect. This needs the data.")
    ] = None,
    times: Annotated[list[str] | None, Option(metavar="T", help="The times of that effect, since entry.")] = None,
    validation: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="A table from evaluate, under its file's name. Repeat it for more."),
    ] = None,
) -> None:
    """Write a fit as one HTML page. Given the fit's tables, it also compares the model with them."""
    check_output_paths([out], [saved, *files.paths, *(validation or ())])
    require_suffix(out, ".html", ".htm")
    model_fit = load_fit(saved)
    enable_cache()
    if files.paths:
        model_fit = model_fit.with_data(*files.read_tables(model_fit.model))
    model_fit.report(
        out,
        title=title,
        per=parse_per_option(per),
        treatment=treatment,
        times=parse_numbers(times, "--times"),
        validation={name: jj.read_table(path) for name, path in name_paths(validation or []).items()},
    )
    print_error(f"Wrote {out}.")
