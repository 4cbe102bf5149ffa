"""Summary statistics of one column, which are the input of the type detectors."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.common.missing_values import PLACEHOLDER_PATTERN
from scoehr.common.number_parsing import coerce_to_floats
from scoehr.common.parsed_column import get_value_dtype, is_string_dtype
from scoehr.io.file_metadata import ColumnMetadata

LOW_CONFIDENCE_PREFIX = "unsure: "
"""The prefix of the `why` of an inferred type that the user should verify."""

_MAX_PYTHON_REGEX_VALUE_COUNT = 200
_MAX_PYTHON_REGEX_BYTES = 2_000
_MAX_SAMPLED_VALUE_COUNT = 20_000
_MAX_NAME_LENGTH = 200


def format_reason(reason: str, is_low_confidence: bool = True) -> str:
    """Return `reason`, with `LOW_CONFIDENCE_PREFIX` if `is_low_confidence` is true."""
    return LOW_CONFIDENCE_PREFIX + reason if is_low_confidence else reason


def normalize_column_name(name: str) -> str:
    """Convert `name` to snake case: `PatientID` and `Patient ID` both become `patient_id`."""
    separated_name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name[:_MAX_NAME_LENGTH])
    return "_".join(re.findall(r"[^\W_]+", separated_name.lower()))


@dataclass
class ColumnProfile:
    """A column's distinct non-missing values and their counts."""

    normalized_name: str
    distinct_values: pa.Array
    value_counts: np.ndarray
    """The number of rows with each distinct value, shape (cardinality,)."""
    is_dictionary_encoded: bool
    variable_metadata: ColumnMetadata

    @classmethod
    def from_column(cls, name: str, column: pa.ChunkedArray, metadata: ColumnMetadata) -> Self:
        """Profile `column`, given its `name` and file `metadata`. Nulls, NaNs and placeholder strings are excluded."""
        dtype = get_value_dtype(column.type)
        if pa.types.is_null(dtype):
            dtype = pa.string()
        values, counts = column.cast(dtype).value_counts().flatten()
        if is_string_dtype(dtype):
            is_missing = pc.match_substring_regex(values, PLACEHOLDER_PATTERN)
        else:
            is_missing = values.is_null(nan_is_null=True)
        is_present = pc.invert(is_missing.fill_null(True))
        return cls(
            normalized_name=normalize_column_name(name),
            distinct_values=values.filter(is_present),
            value_counts=counts.filter(is_present).to_numpy(),
            is_dictionary_encoded=pa.types.is_dictionary(column.type),
            variable_metadata=metadata,
        )

    @property
    def is_text(self) -> bool:
        return is_string_dtype(self.distinct_values.type)

    @property
    def cardinality(self) -> int:
        return len(self.value_counts)

    @property
    def distinct_fraction(self) -> float:
        """The number of distinct values divided by the number of non-missing cells."""
        return float(self.cardinality / self.value_counts.sum())

    @cached_property
    def _sampled_indices(self) -> np.ndarray:
        """The values that patterns are matched against: all, or the most frequent and an evenly spaced sample."""
        if self.cardinality <= _MAX_SAMPLED_VALUE_COUNT:
            return np.arange(self.cardinality)
        half_count = _MAX_SAMPLED_VALUE_COUNT // 2
        spaced_indices = np.linspace(0, self.cardinality - 1, half_count).astype(int)
        frequent_indices = np.argpartition(-self.value_counts, half_count)[:half_count]
        return np.union1d(spaced_indices, frequent_indices)

    @cached_property
    def sampled_strings(self) -> pa.Array:
        """The sampled distinct values as strings, without surrounding whitespace."""
        strings = self.distinct_values.take(self._sampled_indices).cast(pa.string())
        return pc.utf8_trim_whitespace(strings)

    @cached_property
    def _sampled_string_list(self) -> list[str]:
        return self.sampled_strings.to_pylist()

    @cached_property
    def numeric_values(self) -> np.ndarray:
        """Each distinct value as a float, or NaN if it is not a number, shape (cardinality,)."""
        if pa.types.is_temporal(self.distinct_values.type):
            return np.full(self.cardinality, np.nan)
        return coerce_to_floats(self.distinct_values)

    @cached_property
    def is_integer_valued(self) -> bool:
        """Whether the column has numeric values, and all of them are integers."""
        numbers = self.numeric_values[~np.isnan(self.numeric_values)]
        return bool(len(numbers) and np.all(numbers % 1 == 0))

    @property
    def has_numbers_only(self) -> bool:
        return not np.isnan(self.numeric_values).any()

    @property
    def has_non_integer_values(self) -> bool:
        """Whether all values are numeric, and at least one has a fractional part."""
        return self.has_numbers_only and not self.is_integer_valued

    def matches_name(self, pattern: str) -> bool:
        """Return whether the regular expression `pattern` occurs in the normalized column name."""
        return bool(re.search(pattern, self.normalized_name))

    def match_values(self, pattern: str) -> np.ndarray:
        """Return a mask, shape (sample_size,), of the `sampled_strings` in which `pattern` occurs.

        Arrow recompiles the pattern on every call, which is slow over a wide table. Python caches it, but can take
        quadratic time on a long cell, so it is used only for small inputs.
        """
        if self.cardinality <= _MAX_PYTHON_REGEX_VALUE_COUNT and self.sampled_strings.nbytes <= _MAX_PYTHON_REGEX_BYTES:
            return np.array([bool(re.search(pattern, text, re.ASCII)) for text in self._sampled_string_list])
        return pc.match_substring_regex(self.sampled_strings, pattern).to_numpy(zero_copy_only=False)

    def compute_match_fraction(self, pattern: str) -> float:
        """Return the fraction of non-missing cells in which `pattern` occurs."""
        counts = self.value_counts[self._sampled_indices]
        return float(counts[self.match_values(pattern)].sum() / counts.sum())
