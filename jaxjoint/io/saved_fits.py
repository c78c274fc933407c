"""Save and load a fit as one netCDF-4 file. docs/files.md describes the format."""

import hashlib
import io
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxjoint.atomic import PathLike, atomic_write, parse_path
from jaxjoint.data.cohort import Cohort
from jaxjoint.data.cohort_builder import read_cohort
from jaxjoint.data.columns import to_label
from jaxjoint.data.identifiers import argsort_ids
from jaxjoint.data.summary import DataSummary
from jaxjoint.design.assembly import assemble_design
from jaxjoint.design.design import Design
from jaxjoint.errors import DataError
from jaxjoint.inference.result import InferenceResult
from jaxjoint.io import codec, migration
from jaxjoint.spec.model import ParameterLabel, Specification
from jaxjoint.spec.serialization import parse_model_arguments, serialize_model
from jaxjoint.version import VERSION

if TYPE_CHECKING:
    import xarray

FORMAT_VERSION = 2
_JSON_ATTRIBUTES = ("model", "learned", "fit")
ENSEMBLE_ATTRIBUTE = "ensemble"
_TABLE_NAMES = ("visits", "subjects")
_SIGNATURE = b"\x89HDF\r\n\x1a\n"


@dataclass(frozen=True)
class SavedFit:
    """The parts of a fit that a file holds."""

    model: Any
    design: Design
    data_summary: DataSummary
    result: InferenceResult
    cohort: Cohort | None


def build_draws_tree(labels: tuple[ParameterLabel, ...], result: InferenceResult) -> "xarray.DataTree":
    """Return the draws of `result` for ArviZ: one variable for each submodel of `labels`, over (chain, draw, term)."""
    import xarray

    values = result.draws
    coords = {"chain": np.arange(values.shape[0]), "draw": np.arange(values.shape[1])}
    posterior = xarray.Dataset(coords=coords)
    for submodel in dict.fromkeys(name for name, _ in labels):
        indices = [index for index, label in enumerate(labels) if label[0] == submodel]
        terms = {f"{submodel}_term": [labels[index][1] for index in indices]}
        posterior[submodel] = xarray.DataArray(values[..., indices], coords | terms)
    groups = {"posterior": posterior}
    if result.divergent is not None:
        groups["sample_stats"] = xarray.Dataset({"diverging": (tuple(coords), result.divergent.copy())}, coords)
    return xarray.DataTree.from_dict(groups)


def _compute_checksum(tree: "xarray.DataTree") -> str:
    digest = hashlib.sha256()
    for node in sorted(tree.subtree, key=lambda node: node.path):
        digest.update("".join(node.attrs.get(key, "") for key in (*_JSON_ATTRIBUTES, ENSEMBLE_ATTRIBUTE)).encode())
        for name in sorted(map(str, node.variables)):
            values = node[name].to_numpy()
            is_text = values.dtype.kind in "OUT"
            digest.update(json.dumps(values.tolist()).encode() if is_text else values.astype("<f8").tobytes())
    return digest.hexdigest()


def _encode_table(frame: pd.DataFrame) -> tuple["xarray.Dataset", list[dict[str, Any]]]:
    """Return `frame` as a dataset, with non-numeric columns as codes, and each column's name and labels."""
    import xarray

    variables, metadata = {}, []
    for index, (name, column) in enumerate(frame.items()):
        metadata.append({"name": name})
        if not (isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf"):
            is_factor = isinstance(column.dtype, pd.CategoricalDtype)
            codes, labels = (column.cat.codes, column.cat.categories) if is_factor else pd.factorize(column)
            metadata[-1] |= {"labels": list(map(to_label, labels.tolist())), "factor": is_factor}
            metadata[-1]["ordered"] = is_factor and bool(column.cat.ordered)
            column = codes
        variables[f"column_{index + 1}"] = "row", np.asarray(column), {"long_name": name}
    return xarray.Dataset(variables), metadata


def _decode_table(group: "xarray.DataTree", metadata: list[dict[str, Any]]) -> pd.DataFrame:
    columns: dict[str, Any] = {}
    for index, column_metadata in enumerate(metadata):
        values = group[f"column_{index + 1}"].to_numpy()
        if column_metadata.get("factor"):
            values = pd.Categorical.from_codes(values, column_metadata["labels"], column_metadata["ordered"])
        elif "labels" in column_metadata:
            values = pd.Series(np.array([*column_metadata["labels"], None], object)[values]).infer_objects()
        columns[column_metadata["name"]] = values
    return pd.DataFrame(columns)


def encode_fit(fit: SavedFit) -> "xarray.DataTree":
    """Return the contents of a file for `fit`, with its subjects' tables and random effects if it has a cohort."""
    import xarray

    design, result, cohort = fit.design, fit.result, fit.cohort
    tree = build_draws_tree(design.labels, result)
    submodels, terms = map(list, zip(*design.labels, strict=True))
    names = {"submodel": ("parameter", submodels), "term": ("parameter", terms)}
    tree["summary"] = xarray.Dataset(
        {key: ("parameter", value) for key, value in result.summary_columns.items()} | names
    )
    metadata: dict[str, Any] = {
        "method": result.method,
        "diagnostics": result.diagnostics,
        "device": result.device,
        "seed": result.seed,
        "log_likelihood": result.log_likelihood,
        "versions": result.versions,
        "faults": result.convergence_failures,
        "summary": list(result.summary_columns),
        "weak": [design.labels[index] for index in result.unconverged_indices],
        "priors": [[*key, text] for key, text in design.prior_descriptions.items()],
        "census": codec.encode_value(fit.data_summary if cohort else fit.data_summary.anonymize_notes()),
    }
    for name, frame in zip(_TABLE_NAMES, (cohort and cohort.tables) or (), strict=False):
        if frame is not None:
            tree[name], metadata[name] = _encode_table(frame)
    if cohort and result.effect_moments:
        estimate, sd = ((("effect", "subject"), value[:, argsort_ids(cohort.ids)]) for value in result.effect_moments)
        tree["random_effects"] = xarray.Dataset({"estimate": estimate, "sd": sd})
    texts = serialize_model(fit.model), codec.encode_value(design.state), metadata
    tree.attrs = {
        key: json.dumps(value, default=codec.encode_value) for key, value in zip(_JSON_ATTRIBUTES, texts, strict=True)
    }
    return tree


def save_tree(tree: "xarray.DataTree", path: PathLike, *, is_private: bool) -> None:
    """Add the format version and a checksum to `tree`, and write it to `path` atomically."""
    tree.attrs |= {"jaxjoint_format": FORMAT_VERSION, "jaxjoint_version": VERSION, "checksum": _compute_checksum(tree)}
    with atomic_write(path, is_private=is_private) as file, io.BytesIO() as buffer:
        tree.to_netcdf(buffer, engine="h5netcdf")  # in memory, since HDF5 does not fail cleanly on a full disk
        file.write(buffer.getvalue())


def load_tree(path: PathLike) -> "xarray.DataTree":
    """Load the file at `path`, and check its format version and checksum."""
    import xarray

    try:
        with parse_path(path).open("rb") as file:
            is_netcdf = file.read(len(_SIGNATURE)) == _SIGNATURE
    except OSError as error:
        raise DataError(f"Cannot open {path}: {error.strerror}.") from error
    damaged_error = DataError(f"{path} is truncated or damaged. Copy it again from where it was saved.")
    foreign_error = DataError(f"{path} is not a saved fit of jaxjoint, which fit.save() or `jaxjoint fit` writes.")
    if not is_netcdf:
        raise foreign_error
    try:
        options = {"decode_times": False, "decode_timedelta": False, "mask_and_scale": False, "phony_dims": "sort"}
        # Given a path, xarray would share the handle of any earlier file of that name, and read that instead.
        with parse_path(path).open("rb") as file, xarray.open_datatree(file, engine="h5netcdf", **options) as tree:  # type: ignore[arg-type]
            version = tree.attrs.get("jaxjoint_format")
            is_supported = version in range(1, FORMAT_VERSION + 1)
            is_intact = is_supported and tree.attrs["checksum"] == _compute_checksum(tree.load())
    except Exception as error:  # HDF5 has many errors for a damaged file
        raise damaged_error from error
    if not isinstance(version, int | np.integer):
        raise foreign_error
    if version > FORMAT_VERSION:
        raise DataError(
            f"{path} has format {version}, from jaxjoint {tree.attrs.get('jaxjoint_version')}. "
            f"This is {VERSION}, which reads formats up to {FORMAT_VERSION}: upgrade it."
        )
    if not is_intact:
        raise damaged_error
    return tree


def decode_fit(tree: "xarray.DataTree", make_model: Callable[..., Specification]) -> SavedFit:
    """Invert `encode_fit` for any format, building the model with `make_model`."""
    stored_model, stored_state, metadata = (json.loads(tree.attrs[key]) for key in _JSON_ATTRIBUTES)
    is_format_1 = tree.root.attrs["jaxjoint_format"] == 1
    if is_format_1:
        stored_model = migration.migrate_model(stored_model)
    model = make_model(**parse_model_arguments(stored_model))
    state = codec.decode_value(stored_state)
    if is_format_1:
        state = migration.migrate_design_state(model, state)
    design = assemble_design(model, state)
    design = replace(design, prior_descriptions={(submodel, term): text for submodel, term, text in metadata["priors"]})
    summary, posterior = tree["summary"], tree["posterior"]
    if list(zip(summary["submodel"].to_numpy(), summary["term"].to_numpy(), strict=True)) != list(design.labels):
        raise ValueError("its parameters are not those of its model.")
    draws_by_label = {
        (name, term): values
        for name in map(str, posterior.data_vars)
        for term, values in zip(
            posterior[f"{name}_term"].to_numpy(), np.moveaxis(posterior[name].to_numpy(), -1, 0), strict=True
        )
    }
    cohort, effects = None, None
    if "visits" in metadata:
        tables = (_decode_table(tree[name], metadata[name]) if name in metadata else None for name in _TABLE_NAMES)  # type: ignore[arg-type]
        cohort = read_cohort(design.with_ordinal_levels(model), *tables, is_format_1=state.is_format_1)
        if "random_effects" in tree:
            rank = np.argsort(argsort_ids(cohort.ids))
            effects = tuple(tree["random_effects"][key].to_numpy()[:, rank] for key in ("estimate", "sd"))
    result = InferenceResult(
        draws=np.stack([draws_by_label[label] for label in design.labels], axis=-1),
        summary_columns={key: summary[key].to_numpy() for key in metadata["summary"]},
        effect_moments=effects,
        unconverged_indices=np.array([design.labels.index(tuple(label)) for label in metadata["weak"]], int),
        divergent=tree["sample_stats"]["diverging"].to_numpy() > 0 if "sample_stats" in tree else None,
        convergence_failures=tuple(metadata["faults"]),
        method=metadata["method"],
        diagnostics=metadata["diagnostics"],
        device=metadata["device"],
        seed=metadata["seed"],
        log_likelihood=metadata["log_likelihood"],
        versions=metadata["versions"],
    )
    data_summary = codec.decode_value(metadata["census"])
    # A file without the tables holds no ids in its notes.
    anonymous_notes = DataSummary.from_cohort(cohort).anonymous_notes if cohort else data_summary.notes
    return SavedFit(model, design, replace(data_summary, anonymous_notes=anonymous_notes), result, cohort)
