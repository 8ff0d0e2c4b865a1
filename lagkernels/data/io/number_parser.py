"""Parsing of text columns as numbers, with a decimal point or a decimal comma."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from lagkernels.data.io.cell_patterns import (
    MISSING_TOKENS,
    is_date,
    normalize_cells,
    raise_for_invalid_cells,
    strip_cells,
)
from lagkernels.data.io.options import ReadOptions
from lagkernels.data.io.raw_table import Dialect
from lagkernels.utils.array_types import FloatArray

_SPACES = " \xa0\u202f'’"
_GROUP_MARKS = {".": ",", ",": "."}  # By decimal mark.
_NUMBER_PATTERNS = {
    mark: rf"[-+]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group}{_SPACES}][0-9]{{2,3}})*"
    rf"[{group}{_SPACES}][0-9]{{3}})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    for mark, group in _GROUP_MARKS.items()
}
_UNIT = "[ \xa0\u202f]?[$€£¥₹%][ \xa0\u202f]?"
_SUFFIX_EXPONENTS = {"[kK]": 3, "万": 4, "M": 6, "[亿億]": 8, "B": 9}
_MAX_MARKER_COUNT = 3


def infer_decimal_mark(cells: Sequence[str]) -> str:
    """Return the mark of plain decimal `cells`; "" for other cells, or if it is ambiguous."""
    for mark, group_mark in _GROUP_MARKS.items():
        is_unformatted = all(
            re.fullmatch(rf"-?\d+([{mark}]\d+)?([eE][-+]?\d+)?", cell) for cell in cells
        )
        if is_unformatted and not all(
            re.fullmatch(_NUMBER_PATTERNS[group_mark], cell) or is_date(cell) for cell in cells
        ):
            return mark
    return ""


def parse_numbers(
    columns: list[pd.Series], dialect: Dialect, options: ReadOptions
) -> list[FloatArray]:
    """Parse columns as float64. For 1,234, `options.decimal` or the other columns give the mark.

    Args:
        columns: Text or numeric columns, indexed by line or row.
        dialect: The dialect of the file that they came from.
        options: The read options.

    Returns:
        The values [rows] of each column, with NaN for missing values.

    Raises:
        ValueError: If a cell is not a finite number, or its decimal mark is ambiguous or conflicts
            with its column or with `options.decimal`.
    """
    markers = options.missing_markers
    missing_tokens = MISSING_TOKENS | {marker.lower() for marker in markers}
    candidates = [
        _parse_with_each_decimal_mark(cells, missing_tokens, options.required_decimal)
        for cells in columns
    ]
    known_marks = {mark for by_mark in candidates if len(by_mark) == 1 for mark in by_mark}
    known_marks = {options.decimal} if options.decimal else (known_marks | {dialect.decimal}) - {""}
    marker_texts = pd.Series(markers, dtype=str).str.replace(",", ".")
    marker_values = pd.to_numeric(marker_texts, errors="coerce")
    arrays = []
    for cells, values_by_mark in zip(columns, candidates, strict=True):
        if len(values_by_mark) == 1:
            (values,) = values_by_mark.values()
        elif len(known_marks) == 1:
            values = values_by_mark[next(iter(known_marks))]
        else:
            # A fixed format of three decimals would write 987.000. In a column with 987, or in the
            # semicolon format of a decimal-comma locale, the point of 1.250 may group thousands.
            values, comma_values = values_by_mark["."], values_by_mark[","]
            has_integers = not options.legacy_defaults and (values == comma_values).any()
            if (
                has_integers
                or dialect.separator == ";"
                or strip_cells(cells).str.contains(",").any()
            ):
                raise_for_invalid_cells(
                    cells,
                    abs(values - comma_values) > 0,
                    "is ambiguous, as its mark may be decimal or group thousands; give the decimal "
                    "mark with --decimal . or --decimal ,",
                )
        if markers:
            # Compare in the column's precision: -999.9 differs between float32 and float64.
            is_float32 = cells.dtype == np.float32
            rounded_markers = marker_values.astype(np.float32) if is_float32 else marker_values
            values = np.where(np.isin(values, rounded_markers), np.nan, values)
        raise_for_invalid_cells(
            cells,
            np.isinf(values),
            "is not finite; if it stands for a missing value, name it with --missing",
        )
        arrays.append(values)
    return arrays


def _parse_with_each_decimal_mark(
    cells: pd.Series, missing_tokens: frozenset[str], required_mark: str | None
) -> dict[str, FloatArray]:
    """Return the values for each mark that fits all `cells`; for "" if the mark is irrelevant."""
    if cells.dtype.kind in "fiub":
        return {"": cells.to_numpy(np.float64, na_value=np.nan)}
    texts = strip_cells(cells)
    texts = texts.mask(texts.str.lower().isin(missing_tokens))
    if not texts.str.contains("[.,]").any():
        with suppress(ValueError):  # Integers need no regular expression.
            return {"": _convert_to_floats(texts)}
    if texts.str.contains("[^0-9.,eE-]|-$").any():  # \d may match fullwidth digits too.
        texts = _strip_unit(normalize_cells(texts)).str.replace("−", "-")
        texts = texts.mask(texts.isin(missing_tokens))
        negative_mask = texts.str.fullmatch(r"\(.+\)|[^-]+-").fillna(False)  # Accounting formats.
        texts = texts.mask(negative_mask, "-" + texts.str.strip("()-"))
        texts = _expand_suffixes(texts)
    mismatches = {
        mark: ~texts.str.fullmatch(pattern).fillna(True)
        for mark, pattern in _NUMBER_PATTERNS.items()
    }
    values_by_mark = {
        mark: _convert_to_floats(
            texts.str.replace(f"[{group_mark}{_SPACES}]", "", regex=True).str.replace(mark, ".")
        )
        for mark, group_mark in _GROUP_MARKS.items()
        if not mismatches[mark].any()
    }
    if (is_invalid := mismatches["."] & mismatches[","]).any():
        advice = _select_advice(texts, is_invalid)
        raise_for_invalid_cells(cells, is_invalid, f"is not a plain number; {advice}")
    if required_mark:
        problem = f"does not match --decimal {required_mark}"
        raise_for_invalid_cells(cells, mismatches[required_mark], problem)
    if not values_by_mark:
        problem = "has a different decimal mark from the rest of the column"
        raise_for_invalid_cells(cells, min(mismatches.values(), key=np.sum), problem)
    if len(values_by_mark) == 2 and np.array_equal(
        values_by_mark["."], values_by_mark[","], equal_nan=True
    ):
        return {"": values_by_mark["."]}
    return values_by_mark


def _select_advice(texts: "pd.Series[str]", is_invalid: "pd.Series[bool]") -> str:
    """Suggest --missing only for a few distinct words among numbers: digits would be a value."""
    invalid_texts = texts[is_invalid]
    if re.search(r"\d", invalid_texts.iloc[0]):
        return "write it without a unit or other text, or select the other columns with --value"
    if len(invalid_texts) == texts.count() or invalid_texts.nunique() > _MAX_MARKER_COUNT:
        return "select columns of numbers with --value"
    return "if it stands for a missing value, name it with --missing"


def _expand_suffixes(texts: "pd.Series[str]") -> "pd.Series[str]":
    """Rewrite 9.57K as 9.57e3, which avoids the second rounding of a multiplication."""
    if not texts.str.contains(f"(?:{'|'.join(_SUFFIX_EXPONENTS)})$").any():
        return texts
    for suffix, exponent in _SUFFIX_EXPONENTS.items():
        if suffix != "B" or texts.str.contains(r"[.,]\d+B$").any():  # 512B counts bytes.
            texts = texts.str.replace(f"{suffix}$", f"e{exponent}", regex=True)
    return texts


def _strip_unit(texts: "pd.Series[str]") -> "pd.Series[str]":
    """Remove the column's currency sign, or a percent sign on every cell. Mixed units remain."""
    units = texts.str.replace("[^$€£¥₹%]", "", regex=True).dropna().unique()
    is_uniform = len(units) == 1 or (len(units) == 2 and "" in units and "%" not in units)
    return texts.str.replace(_UNIT, "", regex=True) if is_uniform else texts


def _convert_to_floats(texts: "pd.Series[str]") -> FloatArray:
    return np.asarray(texts.astype("float64[pyarrow]").to_numpy(np.float64, na_value=np.nan))
