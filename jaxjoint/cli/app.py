"""The Typer application, its global options, and the table options that subcommands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand

import jaxjoint as jj
from jaxjoint.cli.console import print_error, report_errors
from jaxjoint.errors import DataError

app = typer.Typer(
    help="Bayesian joint models of repeated biomarker values and event times.",
    epilog="Exit codes: 0 done, 1 failed, 2 bad input, 3 the fit did not converge, 130 interrupted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

_GLOBAL_OPTIONS = {"cache": True}


def _declare_table_options(
    visits: Annotated[
        str | None, Option(metavar="FILE", help="One row per visit. In a file of several tables, FILE#NAME.")
    ] = None,
    subjects: Annotated[str | None, Option(metavar="FILE", help="One row per subject.")] = None,
    keep: Annotated[
        list[str] | None, Option(metavar="COLUMN=A,B", help="Use only the rows with this value in this column.")
    ] = None,
    since: Annotated[
        str | None, Option(metavar="COLUMN", help="The times are dates: measure them from this origin.")
    ] = None,
    unit: Annotated[
        str | None,
        Option("--unit", metavar="UNIT", help="With --since: years, months, weeks, days or hours. Stored in the fit."),
    ] = None,
    date_format: Annotated[
        str | None, Option(metavar="FORMAT", help="With --since, if it is ambiguous: such as %d/%m/%Y.")
    ] = None,
    decimal: Annotated[str | None, Option(metavar="MARK", help="The decimal mark, if it is ambiguous: . or ,")] = None,
    separator: Annotated[
        str | None, Option(metavar="MARK", help="The column separator, if it is not , ; | or a tab.")
    ] = None,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="The encoding, if it is not UTF-8, such as cp1252.")
    ] = None,
) -> None:
    """Declare the options of every subcommand that reads tables. Only the signature is used."""


class _Subcommand(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Show a required argument without Typer's braces."""
        return [piece.replace("{", "").replace("}", "") for piece in super().collect_usage_pieces(ctx)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """List the parameters, without the Python type that Typer puts after an argument's name."""
        for kind, title in {"argument": "Arguments", "option": "Options"}.items():
            parameters = [parameter for parameter in self.get_params(ctx) if parameter.param_type_name == kind]
            records = filter(None, (parameter.get_help_record(ctx) for parameter in parameters))
            rows = [(name.split()[0] if kind == "argument" else name, text) for name, text in records]
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


def register_subcommand(handler: Callable[..., None]) -> Callable[..., None]:
    """Register `handler` as a subcommand that runs inside `report_errors`.

    A parameter named `files` is replaced on the command line by the options of `_declare_table_options`, and receives
    their values as one `TableOptions`.
    """
    handler_parameters = inspect.signature(handler).parameters
    table_parameters = inspect.signature(_declare_table_options).parameters

    @wraps(handler)
    def run_subcommand(**arguments: Any) -> None:
        with report_errors():
            if "files" in handler_parameters:
                from jaxjoint.cli.inputs import TableOptions

                arguments["files"] = TableOptions(**{name: arguments.pop(name) for name in table_parameters})
            handler(**arguments)

    parameters: list[inspect.Parameter] = []
    for name, parameter in handler_parameters.items():
        if name == "files":
            parameters.extend(table_parameters.values())
        else:
            parameters.append(parameter)
    parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    run_subcommand.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_subcommand.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return app.command(cls=_Subcommand)(run_subcommand)


@app.callback(invoke_without_command=True)
def _apply_global_options(
    context: typer.Context,
    version: Annotated[bool, Option("--version", help="Show the version.")] = False,
    cache: Annotated[bool, Option(help="Cache compiled programs in a private directory, or in JAXJOINT_CACHE.")] = True,
) -> None:
    _GLOBAL_OPTIONS["cache"] = cache
    if version:
        print(f"jaxjoint {jj.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        context.fail("Missing command.")


def enable_cache() -> None:
    """Enable the compilation cache unless --no-cache is set. Print a warning if it cannot be used safely."""
    try:
        if _GLOBAL_OPTIONS["cache"]:
            jj.use_cache()
    except DataError as error:
        print_error(f"Warning: {error} Continuing without a cache.")
