"""Compare key values across columns of different types, so that 1, 1.0 and "1" are one key."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.common.parsed_column import factorize_column, get_value_dtype, is_string_dtype

NO_ROW = -1
"""The index of a null or unmatched key."""
_MAX_INTEGER_KEY = 2.0**63
_DATE_OR_FRACTION_PATTERN = r"^\d{4}-\d\d-\d\d($|[ T])|^\d\d?[/.]\d\d?[/.]\d{4}|^\d+:\d\d|^-?\d*\.\d+$"


@dataclass(frozen=True)
class KeyColumn:
    """A dictionary-encoded column whose values are normalized text."""

    labels: pa.Array
    """The distinct values, without nulls and empty strings."""
    codes: np.ndarray
    """Each row's index into `labels`, or `NO_ROW`, shape (row_count,)."""

    @classmethod
    def from_column(cls, column: pa.ChunkedArray) -> Self:
        """Encode `column`, whose type must satisfy `is_scalar_column`."""
        values, value_indices = factorize_column(column)
        is_used = np.bincount(value_indices, minlength=len(values)) > 0
        texts = _format_keys(values)
        is_key = pc.and_(pa.array(is_used), pc.not_equal(texts, ""))
        encoded = pc.if_else(is_key, texts, None).dictionary_encode()
        return cls(encoded.dictionary, encoded.indices.fill_null(NO_ROW).to_numpy()[value_indices])

    @property
    def cardinality(self) -> int:
        return len(self.labels)

    @cached_property
    def row_counts(self) -> np.ndarray:
        """The number of rows with each label, shape (cardinality,)."""
        return np.bincount(self.codes[self.codes != NO_ROW], minlength=self.cardinality)

    @property
    def distinct_fraction(self) -> float:
        """The number of distinct values per row, which is 1 for a unique column without nulls."""
        return self.cardinality / max(len(self.codes), 1)

    @cached_property
    def integers(self) -> np.ndarray:
        """The labels that are integers."""
        is_integer = pc.match_substring_regex(self.labels, r"^-?\d{1,18}$")
        return self.labels.filter(is_integer).cast(pa.int64()).to_numpy()

    @cached_property
    def can_be_key(self) -> bool:
        """Whether there are values, and they are neither dates nor fractions."""
        non_key_count = pc.sum(pc.match_substring_regex(self.labels, _DATE_OR_FRACTION_PATTERN)).as_py()
        return self.cardinality > 0 and non_key_count < self.cardinality / 2

    @cached_property
    def first_rows(self) -> np.ndarray:
        """The first row with each label, shape (cardinality,)."""
        codes, first_rows = np.unique(self.codes, return_index=True)
        return first_rows[codes != NO_ROW]

    @cached_property
    def unpadded_labels(self) -> pa.Array:
        """`labels` without the leading zeros of integers, which spreadsheets remove."""
        return pc.replace_substring_regex(self.labels, r"^0+(\d+)$", r"\1")

    def match_labels(self, target: "KeyColumn") -> np.ndarray:
        """Return each label's index in `target.labels`, or `NO_ROW`, shape (cardinality,). Exact matches come first."""
        indices = pc.index_in(self.labels, target.labels)
        if indices.null_count:
            indices = pc.coalesce(indices, pc.index_in(self.unpadded_labels, target.unpadded_labels))
        return indices.fill_null(NO_ROW).to_numpy()

    def match_codes(self, target: "KeyColumn") -> np.ndarray:
        """Return each row's index in `target.labels`, or `NO_ROW`, shape (row_count,)."""
        return take_indices(self.match_labels(target), self.codes)

    def match_rows(self, target: "KeyColumn") -> np.ndarray:
        """Return the first row of `target` with each row's key, or `NO_ROW`, shape (row_count,)."""
        return take_indices(target.first_rows, self.match_codes(target))


def take_indices(indices: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `indices[rows]`, with `NO_ROW` where `rows` is `NO_ROW`."""
    return np.concatenate([indices, [NO_ROW]])[rows]


def is_scalar_column(column: pa.ChunkedArray) -> bool:
    """Return whether `column` holds text, numbers, booleans, dates or only nulls."""
    dtype = get_value_dtype(column.type)
    return bool(is_string_dtype(dtype) or pa.types.is_primitive(dtype) or pa.types.is_decimal(dtype))


def _format_keys(values: pa.Array) -> pa.Array:
    texts = values.cast(pa.string())
    if pa.types.is_floating(values.type):  # Arrow formats large floats with an exponent
        is_integer = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), _MAX_INTEGER_KEY))
        integers = pc.if_else(is_integer, values, None).cast(pa.int64(), safe=False)
        return pc.coalesce(integers.cast(pa.string()), texts)
    if pa.types.is_integer(values.type):
        return texts
    return pc.replace_substring_regex(pc.utf8_trim_whitespace(texts), r"^(-?\d+)\.0+$", r"\1")
