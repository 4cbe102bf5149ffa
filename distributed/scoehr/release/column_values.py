"""A column's distinct values as text and as numbers, parsed independently of the inferred column type."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.common.formatting import split_tokens
from scoehr.common.missing_values import PLACEHOLDER_PATTERN
from scoehr.common.number_parsing import coerce_to_floats
from scoehr.common.parsed_column import factorize_column, get_value_dtype

MAX_EXACT_NUMBER = 1e15
"""A float64 cannot represent every larger integer, so larger values are compared as text."""

_MONTH_PATTERN = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_YEAR_FIRST_PATTERN = r"\d{4}[-/.]\d\d?([-/.]\d\d?)?"
_YEAR_LAST_PATTERN = r"\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?"
_NAMED_MONTH_PATTERN = rf"(\d\d?\W?)?{_MONTH_PATTERN}\W?(\d\d?,? )?\d\d(\d\d)?"
_DAY_PATTERN = f"{_YEAR_FIRST_PATTERN}|{_YEAR_LAST_PATTERN}|{_NAMED_MONTH_PATTERN}"
_TIME_PATTERN = r"\d\d?:\d\d[\d:. +-]*([ap]m|z|utc)?"
DATE_PATTERN = rf"(?i)^(({_DAY_PATTERN})([ t:,]+{_TIME_PATTERN})?|{_TIME_PATTERN})$"
"""Matches a date or a time of day. Synthetic dates equal real ones by chance, so dates are not searched for."""


@dataclass(frozen=True)
class ColumnValues:
    """The distinct values of one column."""

    texts: pa.Array
    """Each value as trimmed text, or null for a missing-value label. Shape (value_count,)."""
    numbers: np.ndarray
    """Each value as a number, or NaN. Shape (value_count,)."""
    value_indices: np.ndarray
    """Each row's index into `texts`, or -1 where the cell is missing. Shape (row_count,)."""

    @classmethod
    def from_column(cls, column: pa.ChunkedArray) -> Self:
        """Dictionary-encode `column`, which may have any Arrow type."""
        values, value_indices = factorize_column(_convert_to_sortable(column))
        texts = pc.utf8_trim_whitespace(values.cast(pa.large_string()))
        numbers = coerce_to_floats(texts)
        numbers[np.abs(numbers) >= MAX_EXACT_NUMBER] = np.nan
        is_missing = pc.match_substring_regex(texts, PLACEHOLDER_PATTERN).fill_null(True).to_numpy(False)
        return cls(pc.if_else(is_missing, None, texts), numbers, np.where(is_missing[value_indices], -1, value_indices))

    @cached_property
    def row_counts(self) -> np.ndarray:
        """The number of rows with each value."""
        return np.bincount(self.value_indices[self.value_indices >= 0], minlength=len(self.texts))

    @cached_property
    def is_present(self) -> np.ndarray:
        """Whether each value is not a missing-value label."""
        return self.texts.is_valid().to_numpy(False)

    @cached_property
    def is_text(self) -> np.ndarray:
        """Whether each value is present and is neither a number nor a date."""
        is_text = self.is_present & np.isnan(self.numbers)
        return is_text & ~self.match_pattern(DATE_PATTERN) if is_text.any() else is_text

    def match_pattern(self, pattern: str) -> np.ndarray:
        """Return whether each value matches the regular expression `pattern`."""
        return pc.match_substring_regex(self.texts, pattern).fill_null(False).to_numpy(False)

    def compute_fraction(self, value_mask: np.ndarray) -> float:
        """Return the fraction of the non-missing values that `value_mask`, shape (value_count,), selects."""
        return float((value_mask & self.is_present).sum() / max(self.is_present.sum(), 1))

    def get_texts(self, value_mask: np.ndarray) -> list[str]:
        """Return the non-missing values that `value_mask`, shape (value_count,), selects."""
        return self.texts.filter(value_mask & self.is_present).to_pylist()

    def normalize_values(self, value_mask: np.ndarray) -> list[str]:
        """Return the canonical form of each non-missing value that `value_mask` selects.

        For example, `017` and `17.0` have the same form, and so do `A-1` and `a 1`.
        """
        numbers = self.numbers[value_mask & self.is_present].tolist()
        return [
            " ".join(split_tokens(text)) if np.isnan(number) else f"{number:.15g}"
            for text, number in zip(self.get_texts(value_mask), numbers, strict=True)
        ]


def _convert_to_sortable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `column` with binary, nested and extension values converted to text."""
    dtype = get_value_dtype(column.type)
    if not (pa.types.is_nested(dtype) or "binary" in str(dtype) or isinstance(dtype, pa.BaseExtensionType)):
        return column
    return pa.chunked_array([[_convert_to_text(value) for value in column.to_pylist()]], pa.large_string())


def _convert_to_text(value: object) -> str | None:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return None if value is None else json.dumps(value, default=str, ensure_ascii=False).strip('"')
