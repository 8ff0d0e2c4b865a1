"""Columns whose future values are known: their values, and conversion between their types."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from lagkernels.data.io.cell_patterns import MISSING_TOKENS, strip_cells
from lagkernels.utils.array_types import FloatArray, IntArray

EMPTY_CATEGORY = ""
UNSEEN_CODE = -1
BOOLEAN_VALUES = {
    **dict.fromkeys(("1", "true", "t", "yes", "y", "on", "wahr", "ja", "vrai", "oui"), 1.0),
    **dict.fromkeys(("0", "false", "f", "no", "n", "off", "falsch", "nein", "faux", "non"), 0.0),
}


class Covariate(NamedTuple):
    """The values of one covariate.

    Attributes:
        values: Numbers, or indices into `categories`; NaN where missing. In a `Dataset` the shape
            is [ids, rows], and the rows are those of its table, followed by the future ones.
        categories: The texts in lower case, with "" for an empty cell. None if it holds numbers.
    """

    values: FloatArray
    categories: tuple[str, ...] | None

    def get_rows(self, id_indices: IntArray, stops: IntArray, row_count: int) -> "Covariate":
        """Return the `row_count` rows before each of `stops`, with NaN outside `values`."""
        rows = stops[:, None] + np.arange(-row_count, 0)
        clipped = rows.clip(0, self.values.shape[1] - 1)
        values = np.where(rows == clipped, self.values[id_indices[:, None], clipped], np.nan)
        return Covariate(values, self.categories)

    def convert_values(self, name: str, categories: Sequence[str] | None) -> FloatArray:
        """Return the values in the type that a model was fitted to.

        Args:
            name: The column, for the error message.
            categories: The categories to index, with `UNSEEN_CODE` for any other; None is numbers.

        Raises:
            ValueError: If numbers are expected, and a value is neither a number nor a boolean.
        """
        if self.categories is None and categories is None:
            return self.values
        observed_mask, converted = ~np.isnan(self.values), self.values.copy()
        indices, distinct = pd.factorize(self.values[observed_mask])
        texts = [self.categories[int(v)] if self.categories else f"{v:.15g}" for v in distinct]
        if categories is None:
            codes = BOOLEAN_VALUES | {EMPTY_CATEGORY: np.nan}
            if invalid_texts := [text for text in texts if text not in codes]:
                raise ValueError(
                    f"covariate {name!r} has {invalid_texts[0]!r}, but the model was fitted to "
                    "numbers or to true and false"
                )
        else:
            codes = {EMPTY_CATEGORY: np.nan} | {text: i for i, text in enumerate(categories)}
        converted[observed_mask] = np.array([codes.get(t, UNSEEN_CODE) for t in texts])[indices]
        return converted


def parse_categories(cells: pd.Series, missing_markers: Sequence[str]) -> Covariate:
    """Return `cells` [rows] as categories, whose letter case and surrounding spaces are ignored."""
    indices, texts = pd.factorize(strip_cells(cells))
    # As the kind of a promotion or an event, "none" is a value.
    empty_texts = (MISSING_TOKENS - {"none"}) | {marker.casefold() for marker in missing_markers}
    folded = [EMPTY_CATEGORY if (t := text.casefold()) in empty_texts else t for text in texts]
    categories, codes = np.unique(np.array(folded, object), return_inverse=True)
    return Covariate(codes[indices].astype(np.float64), tuple(categories))
