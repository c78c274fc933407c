"""Save and load an ensemble as one netCDF-4 file, with a group for each fit. docs/files.md describes the format."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from jaxjoint.atomic import PathLike
from jaxjoint.errors import DataError
from jaxjoint.io.saved_fits import ENSEMBLE_ATTRIBUTE, SavedFit, decode_fit, encode_fit, load_tree, save_tree
from jaxjoint.spec.model import Specification

if TYPE_CHECKING:
    import xarray


@dataclass(frozen=True)
class SavedEnsemble:
    """The attributes of an `Ensemble`, as a file holds them."""

    fits: Mapping[str, SavedFit]
    weights: pd.Series
    events: Sequence[str]
    scores: pd.DataFrame


def save_ensemble(ensemble: SavedEnsemble, path: PathLike) -> None:
    """Write `ensemble` to `path` atomically."""
    import xarray

    metadata = {
        "weights": ensemble.weights.to_dict(),
        "events": list(ensemble.events),
        "scores": ensemble.scores.to_dict("list"),
    }
    tree = xarray.DataTree(children={f"fit_{k + 1}": encode_fit(fit) for k, fit in enumerate(ensemble.fits.values())})
    tree.attrs = {ENSEMBLE_ATTRIBUTE: json.dumps(metadata)}
    save_tree(tree, path, is_private=any(fit.cohort for fit in ensemble.fits.values()))


def _decode_ensemble(tree: "xarray.DataTree", make_model: Callable[..., Specification]) -> SavedEnsemble:
    metadata = json.loads(tree.attrs[ENSEMBLE_ATTRIBUTE])
    return SavedEnsemble(
        fits={
            name: decode_fit(tree.children[f"fit_{k + 1}"], make_model) for k, name in enumerate(metadata["weights"])
        },
        weights=pd.Series(metadata["weights"], name="weight").rename_axis("model"),
        events=metadata["events"],
        scores=pd.DataFrame(metadata["scores"]),
    )


def load_file(path: PathLike, make_model: Callable[..., Specification]) -> SavedFit | SavedEnsemble:
    """Read the fit or ensemble at `path`, building its models with `make_model`. Nothing in the file is executed."""
    tree = load_tree(path)
    try:
        return _decode_ensemble(tree, make_model) if ENSEMBLE_ATTRIBUTE in tree.attrs else decode_fit(tree, make_model)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise DataError(f"{path} does not hold a valid fit: {error}") from error
