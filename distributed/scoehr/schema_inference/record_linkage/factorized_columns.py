"""Encode columns as integer codes, so that rows can be compared regardless of data type."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.common.missing_values import PLACEHOLDER_PATTERN
from scoehr.common.number_parsing import coerce_to_floats
from scoehr.common.parsed_column import factorize_column, get_value_dtype, is_string_dtype
from scoehr.schema.column_types import AnyColumnType, OrderedType
from scoehr.schema_inference.column_types.profile import normalize_column_name

MISSING_CODE = -1


@dataclass(frozen=True)
class FactorizedColumn:
    """A dictionary-encoded column."""

    name: str
    column_type: AnyColumnType
    distinct_values: pa.Array
    """The distinct non-missing values."""
    codes: np.ndarray
    """Each row's index into `distinct_values`, or `MISSING_CODE`, shape (row_count,)."""

    @classmethod
    def from_column(cls, name: str, column: pa.ChunkedArray, column_type: AnyColumnType) -> Self:
        """Encode a column. Placeholder strings, and nested values (which cannot be compared), are treated as missing.

        Args:
            name: The column name.
            column: The column's values.
            column_type: The column's declared or inferred type.
        """
        dtype = get_value_dtype(column.type)
        if isinstance(dtype, pa.BaseExtensionType):
            return cls.from_column(name, pa.chunked_array([column.combine_chunks().storage]), column_type)
        if pa.types.is_nested(dtype):
            column = pa.chunked_array([pa.nulls(len(column))])
        values, indices = factorize_column(column)
        is_present = values.is_valid().to_numpy(zero_copy_only=False)
        if is_string_dtype(values.type):
            is_placeholder = pc.match_substring_regex(values, PLACEHOLDER_PATTERN).fill_null(True)
            is_present = ~is_placeholder.to_numpy(zero_copy_only=False)
        is_present = is_present & (np.bincount(indices, minlength=len(values)) > 0)
        value_codes = np.where(is_present, np.cumsum(is_present) - 1, MISSING_CODE)
        codes = value_codes.astype(np.min_scalar_type(-len(values)))[indices]
        return cls(name, column_type, values.filter(is_present), codes)

    @cached_property
    def normalized_name(self) -> str:
        return normalize_column_name(self.name)

    @cached_property
    def value_counts(self) -> np.ndarray:
        """The number of rows with each distinct value, shape (value_count,)."""
        return np.bincount(self.codes[self.codes != MISSING_CODE], minlength=len(self.distinct_values))

    @cached_property
    def non_missing_count(self) -> int:
        return int(self.value_counts.sum())

    @cached_property
    def numeric_values(self) -> np.ndarray:
        """Each distinct value as a float, or NaN if it is not a number, shape (value_count,)."""
        dtype = self.distinct_values.type
        if pa.types.is_timestamp(dtype) or pa.types.is_date(dtype):
            return self.distinct_values.cast(pa.timestamp("ms"), safe=False).cast(pa.int64()).to_numpy().astype(float)
        if isinstance(self.column_type, OrderedType):
            return self.column_type.to_numbers(self.distinct_values)
        if is_string_dtype(dtype) or pa.types.is_integer(dtype) or pa.types.is_floating(dtype):
            return coerce_to_floats(self.distinct_values)
        return np.full(len(self.distinct_values), np.nan)

    def compute_ranks_by_row(self) -> np.ndarray:
        """Return the numeric rank of each row's value among the distinct values, shape (row_count,).

        The result is unspecified for a row with a missing value.
        """
        return np.argsort(np.argsort(self.numeric_values, kind="stable"))[self.codes]

    def get_numeric_values_by_row(self) -> np.ndarray:
        """Return each row's value as a float, or NaN if it is missing or not a number, shape (row_count,)."""
        return np.concatenate([self.numeric_values, [np.nan]])[self.codes]


def combine_codes(code_arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Return a dense code for each row's tuple of `code_arrays`, by hashing. All shapes are (row_count,).

    `MISSING_CODE` is treated as an ordinary value.
    """
    row_hashes = np.uint64(0)
    for codes in code_arrays:
        row_hashes = pd.util.hash_array(np.atleast_1d(row_hashes) ^ codes.astype(np.uint64))
    return pd.factorize(row_hashes)[0]


def count_groups(codes: np.ndarray) -> int:
    """Return the number of distinct non-missing values in `codes`, shape (row_count,)."""
    return int(np.count_nonzero(np.bincount(codes[codes != MISSING_CODE])))


def forward_fill_codes(codes: np.ndarray) -> np.ndarray:
    """Replace each missing value in `codes`, shape (row_count,), with the last preceding non-missing value."""
    return codes[get_forward_fill_indices(codes)]


def get_forward_fill_indices(codes: np.ndarray) -> np.ndarray:
    """Return, for each row of `codes`, the index of the last non-missing row at or before it, shape (row_count,)."""
    return np.maximum.accumulate(np.where(codes != MISSING_CODE, np.arange(len(codes)), 0))
