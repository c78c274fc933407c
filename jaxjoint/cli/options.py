"""Shared option types, parsing of option values, and validation and writing of output files."""

import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

import jaxjoint as jj
from jaxjoint.errors import ModelError

if TYPE_CHECKING:
    import pandas as pd

_DATE_PATTERN = re.compile(r"\d+([-.])\d+\1\d+")
_TIME_COLUMNS = ("landmark", "time", "horizon", "date")
_STATISTIC_PATTERN = re.compile(
    "estimate|sd|lower|upper|risk|interval|hazard_ratio|r_hat|ess_.*|probability_.*|predicted"
)

ModelArgument = Annotated[Path, Argument(metavar="MODEL", help="A TOML file with the arguments of JointModel.")]
SavedFitArgument = Annotated[Path, Argument(metavar="FIT", help="A saved fit.")]
OutputOption = Annotated[
    Path | None, Option(metavar="FILE", help="A .csv, .tsv, .xlsx or .parquet file, in place of standard output.")
]
SeedOption = Annotated[int, Option(min=0, metavar="N", help="The random seed.")]
OutOfRangeOption = Annotated[
    Literal["raise", "omit", "allow"],
    Option(help="What to do with a subject that has a value far outside the fit's range."),
]
ExtrapolationOption = Annotated[
    Literal["raise", "allow"], Option(help="What to do if a value is far outside the fit's range.")
]
LandmarksOption = Annotated[
    list[str],
    Option(
        metavar="T", help="A time, repeated for more; a column with one for each subject; or, with --since, a date."
    ),
]
HorizonsOption = Annotated[list[str], Option(metavar="H", help="A length of time after each landmark.")]
EventsOption = Annotated[list[str] | None, Option(metavar="NAME", help="Those to score.  [default: all]")]
CensoringOption = Annotated[str | None, Option(metavar="TERMS", help="Covariates of censoring, such as 'age + sex'.")]
PerOption = Annotated[
    list[str] | None, Option(metavar="TERM=CHANGE", help="What a hazard ratio is for, such as age=10.")
]


def parse_key_value(text: str, option: str) -> tuple[str, str]:
    """Split NAME=VALUE at its last equals sign. `option` names the option in the error message."""
    name, _, value = (part.strip() for part in text.rpartition("="))
    if not name:
        raise ModelError(f"{option} takes NAME=VALUE, not {text!r}.")
    return name, value


def parse_numbers(values: list[str] | None, option: str) -> Any:
    """Parse the `values` of a repeatable option, each of space-separated numbers, into floats, or None if empty."""
    tokens = " ".join(values or []).split()
    try:
        return list(map(float, tokens)) or None
    except ValueError:
        example = f"{option} 1 {option} 2.5, or {option} '1 2.5'"
        raise ModelError(f"{option} takes numbers with a decimal point, as in {example}; not {tokens}.") from None


def parse_number(text: str, option: str) -> float:
    """Parse `text` as one float. `option` names the option in the error message."""
    try:
        return float(text)
    except ValueError:
        raise ModelError(f"Here {option} takes one number, with a decimal point; not {text!r}.") from None


def parse_landmarks(values: list[str], *, has_dates: bool) -> float | list[float] | str | None:
    """Parse the values of --landmark into times, a column name or a date, or None for each subject's last visit."""
    if values == ["last"]:
        return None
    if len(values) == 1 and not re.fullmatch(r"[-+.,\d\seE]*\d", values[0]):
        return values[0]
    if len(values) == 1 and _DATE_PATTERN.fullmatch(values[0]):
        if not has_dates:
            raise ModelError(f"--landmark {values[0]} is a date, which needs --since and a table of dates.")
        return values[0]
    times = parse_numbers(values, "--landmark")
    return times[0] if len(times) == 1 else times


def parse_label(text: str, labels: Iterable[Any]) -> Any:
    """Return the one of a factor's `labels` that `text` spells, or else `text` as a number if it is one."""
    for label in labels:
        if str(label) == text:
            return label
    try:
        return float(text)
    except ValueError:
        return text


def name_paths(paths: Sequence[Path]) -> dict[str, Path]:
    """Key `paths` by their stems, or by the whole paths if two have the same stem."""
    has_unique_stems = len({path.stem for path in paths}) == len(paths)
    return {path.stem if has_unique_stems else str(path): path for path in paths}


def load_saved(path: Path) -> "jj.Fit | jj.Ensemble":
    """Load a fit or an ensemble, and warn of each fit in use that did not converge."""
    saved = jj.load(path)
    for fit in list_fits(saved):
        fit.warn_if_unconverged(stacklevel=1)
    return saved


def load_fit(path: Path) -> "jj.Fit":
    """Call `load_saved`, and raise `ModelError` if the file holds an ensemble."""
    saved = load_saved(path)
    if isinstance(saved, jj.Ensemble):
        raise ModelError(f"{path} holds an ensemble, which only summary, predict and evaluate take.")
    return saved


def list_fits(saved: "jj.Fit | jj.Ensemble") -> list["jj.Fit"]:
    """Return the fit, or each fit that has a weight in the ensemble."""
    return [fit for _, fit in saved.members] if isinstance(saved, jj.Ensemble) else [saved]


def parse_per_option(per: list[str] | None) -> Any:
    """Parse each TERM=CHANGE of --per into a dictionary from term to number."""
    changes = {}
    for text in per or ():
        term, change = parse_key_value(text, "--per")
        changes[term] = parse_number(change, "--per")
    return changes


def require_suffix(path: Path, *suffixes: str) -> None:
    """Raise ModelError if the --out `path` has a suffix that is not in `suffixes` and would misstate its format."""
    if path.suffix.lower() not in ("", *suffixes):
        raise ModelError(f"--out {path} would not be a {path.suffix} file. End its name with {suffixes[0]}.")


def check_output_paths(outputs: Iterable[Path | None], inputs: Iterable[Path], *, is_tabular: bool = False) -> None:
    """Check, before any computation, that each output is writable and would overwrite no input or other output.

    Args:
        outputs: the paths to write. None entries are skipped.
        inputs: the paths that the subcommand reads.
        is_tabular: whether each output must also have the suffix of a supported table format.
    """
    from jaxjoint.atomic import require_writable_path
    from jaxjoint.io.tables.writer import get_table_suffix

    used_paths = [path.resolve() for path in inputs]
    for output in filter(None, outputs):
        if is_tabular:
            get_table_suffix(output)  # This raises for an unsupported suffix.
        path = require_writable_path(output)
        if any(_is_same_file(path, used_path) for used_path in used_paths):
            raise ModelError(f"{output} would be overwritten, and is another input or output of this command.")
        used_paths.append(path)


def _is_same_file(first: Path, second: Path) -> bool:
    return first == second or (first.exists() and second.exists() and first.samefile(second))


def _round_for_display(table: "pd.DataFrame") -> "pd.DataFrame":
    """Round the statistics in `table` to 6 significant digits, and its times to 12, which removes only round-off."""
    rounded = table.copy()
    for name, column in table.select_dtypes(float).items():
        if name in _TIME_COLUMNS or _STATISTIC_PATTERN.fullmatch(name):
            rounded[name] = column.map(("{:.12g}" if name in _TIME_COLUMNS else "{:.6g}").format).astype(float)
    return rounded


def write_output(table: "pd.DataFrame", output_path: Path | None) -> None:
    """Write `table` to `output_path`, or rounded to standard output if that is None."""
    from jaxjoint.io.tables.writer import format_delimited

    if output_path is None:
        sys.stdout.write(format_delimited(_round_for_display(table)))
    else:
        jj.write_table(table, output_path)
