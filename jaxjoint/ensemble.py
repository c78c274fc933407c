"""The `Ensemble` class: a weighted mean of the risks that several fits predict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxjoint.atomic import PathLike
from jaxjoint.errors import DataError, format_section, require_choice
from jaxjoint.fit import Fit
from jaxjoint.io import saved_ensembles


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Fits and their weights, returned by `stack_models`. Every function that scores a fit also scores an ensemble.

    Attributes:
        fits: the fit of each model to the whole cohort, by name.
        weights: the weight of each model. They are non-negative and sum to 1.
        events: the events whose risks the ensemble predicts.
        scores: the cross-validated scores of the models, and of the `"ensemble"`.
    """

    fits: Mapping[str, Fit]
    weights: pd.Series
    events: Sequence[str]
    scores: pd.DataFrame

    def __repr__(self) -> str:
        rows = {
            name: f"{self.weights[name]:.3f}{'' if fit.converged else '  NOT CONVERGED'}"
            for name, fit in self.fits.items()
        }
        return format_section(f"Weights of the models for the risk of {', '.join(self.events)}", rows)

    @property
    def members(self) -> list[tuple[float, Fit]]:
        """The weight and the fit of each model whose weight is not 0."""
        return [(self.weights[name], fit) for name, fit in self.fits.items() if self.weights[name] > 0]

    @property
    def converged(self) -> bool:
        """Whether every fit that has a weight converged."""
        return all(fit.converged for _, fit in self.members)

    def predict_risk(
        self, visits: Any, subjects: Any = None, *, quantity: str = "risk", **options: Any
    ) -> pd.DataFrame:
        """Predict the risks of `events`. The arguments and the columns are those of `Fit.predict_risk`.

        The limits of an interval are the weighted means of the fits' limits, and `draws` is the weighted mean of their
        sorted draws. Both treat the fits' errors as perfectly correlated.
        """
        for kind in np.ravel(quantity).tolist():
            require_choice("quantity for an ensemble", kind, ["risk"])
        weights, fits = zip(*self.members, strict=True)
        tables = [self._select_events(fit.predict_risk(visits, subjects, quantity="risk", **options)) for fit in fits]
        result = tables[0].copy()
        key_columns = [result.columns[0], "landmark", "time", "event"]
        if not all(table[key_columns].equals(result[key_columns]) for table in tables):
            raise DataError(
                "The models predict for different subjects or landmarks. Fill in any missing covariates, and give "
                "landmark= as a time or a column."
            )
        for column in ("estimate", "lower", "upper"):
            result[column] = np.minimum(np.dot(weights, [table[column] for table in tables]), 1)
        if "draws" in result:
            result["draws"] = list(np.tensordot(weights, [np.sort(table["draws"].tolist()) for table in tables], 1))
        result["extrapolated"] = np.any([table["extrapolated"] for table in tables], axis=0)
        for table in tables[1:]:
            result["note"] = result["note"].mask(result["note"] == "", table["note"])
        return result

    def _select_events(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the rows of `events` in a table of risks, in that order for each subject and landmark."""
        rows = table[table["event"].isin(self.events)]
        group_index = rows.groupby([rows.columns[0], "landmark"], sort=False).ngroup()
        return rows.take(np.lexsort([pd.Index(self.events).get_indexer(rows["event"]), group_index])).reset_index(
            drop=True
        )

    def save(self, path: PathLike, *, include_data: bool = False) -> None:
        """Write the ensemble to one netCDF file, which `jj.load` reads. The arguments are as in `Fit.save`."""
        fits = {name: fit.to_saved_fit(include_data=include_data) for name, fit in self.fits.items()}
        saved_ensembles.save_ensemble(saved_ensembles.SavedEnsemble(fits, self.weights, self.events, self.scores), path)
