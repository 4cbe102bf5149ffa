"""The compact representation in which real and synthetic rows are measured, whatever their file types and formats."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from scoehr.common.missing_values import is_true_label
from scoehr.common.parsed_column import Label, ParsedColumn, ParsedColumns
from scoehr.schema.patient_groups import count_distinct_patients

MAX_CARDINALITY = 30_000
"""The maximum number of categories in a column. Codes are 16-bit integers."""
TARGET_BIN_COUNT = 12
"""The approximate number of histogram bins between the 1st and 99th percentiles of a numeric column."""
QUANTILE_KNOT_COUNT = 257
MAX_SCALED_MAGNITUDE = 1e6
"""Scaled values are clipped to this magnitude, which only synthetic outliers can reach."""

_FLOAT32_TOLERANCE = 2e-7
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HASH_SHIFT = np.uint64(29)


class UndefinedMetricError(Exception):
    """A metric is undefined on these tables. The message is a clause that the report prints as the reason."""


def canonicalize_label(label: Label) -> Label:
    """Return the canonical form of `label`, so that `1`, `1.0`, `true` and `True` compare as equal."""
    if label is None:
        return None
    return {"true": "1", "false": "0"}.get(label.lower()) or re.sub(r"^(-?\d+)\.0+$", r"\1", label)


@dataclass(frozen=True)
class NumericScaler:
    """Min-max scaling, the empirical distribution function and the histogram bins of a numeric column."""

    minimum: float
    value_range: float
    scaled_median: float
    quantile_knots: np.ndarray
    """Distinct quantiles of the real values, scaled to [0, 1]."""
    quantile_ranks: np.ndarray
    """The mid-rank of each knot: the fraction of real values below it, plus half of those equal to it."""
    bin_edges: np.ndarray
    """The inner edges of the histogram, which are round numbers in the column's own unit."""
    is_integer: bool

    @classmethod
    def from_values(cls, values: np.ndarray) -> Self:
        """Fit the scaler to the real `values`, which must be non-empty and have no NaN."""
        sorted_values = np.sort(values)
        value_count = len(sorted_values)
        minimum = sorted_values[0]
        value_range = sorted_values[-1] - minimum or 1.0
        median = sorted_values[value_count // 2]
        knots = np.unique(sorted_values[np.linspace(0, value_count - 1, QUANTILE_KNOT_COUNT).astype(int)])
        rank_sums = np.searchsorted(sorted_values, knots, "left") + np.searchsorted(sorted_values, knots, "right")
        is_integer = bool(np.all(sorted_values % 1 == 0))
        return cls(
            minimum=minimum,
            value_range=value_range,
            scaled_median=float(np.float32((median - minimum) / value_range)),
            quantile_knots=(knots - minimum) / value_range,
            quantile_ranks=rank_sums / (2 * value_count),
            bin_edges=_compute_bin_edges(sorted_values, is_integer),
            is_integer=is_integer,
        )

    def scale_values(self, values: np.ndarray) -> np.ndarray:
        """Return `values` as float32, scaled so that the real minimum is 0 and the real maximum is 1."""
        scaled_values = (values - self.minimum) / self.value_range
        return np.clip(scaled_values, -MAX_SCALED_MAGNITUDE, MAX_SCALED_MAGNITUDE).astype(np.float32)


def _compute_bin_edges(sorted_values: np.ndarray, is_integer: bool) -> np.ndarray:
    """Return edges between the 1st and 99th percentiles, spaced by 1, 2 or 5 times a power of ten."""
    tail_count = len(sorted_values) // 100
    lower_bound = sorted_values[tail_count]
    upper_bound = sorted_values[-1 - tail_count]
    if lower_bound == upper_bound:
        lower_bound = sorted_values[0]
        upper_bound = sorted_values[-1]
    min_bin_width = max((upper_bound - lower_bound) / TARGET_BIN_COUNT, float(is_integer)) or 1.0
    exponent = math.floor(math.log10(min_bin_width))
    candidate_widths = (factor * 10.0**exponent for factor in (1, 2, 5, 10))
    bin_width = next(width for width in candidate_widths if width >= min_bin_width)
    multiples = np.arange(lower_bound // bin_width + 1, upper_bound // bin_width + 1)
    return np.round(bin_width * multiples, -exponent)


@dataclass(frozen=True)
class MetricColumn:
    """The integer encoding of one column.

    If the column has numbers, they all have code 0. The categories follow with one code each. The last code,
    `other_code`, pools rare and unknown labels.
    """

    name: str
    type_name: str
    categories: tuple[Label, ...]
    """The labels of at least `min_patient_count` real patients, in descending order of frequency."""
    code_frequencies: np.ndarray
    """The fraction of real rows with each code."""
    scaler: NumericScaler | None
    """None if the real column has no numbers."""
    seconds_per_unit: float | None = None
    """The length of a date column's unit. None for other columns."""

    @classmethod
    def from_parsed_columns(
        cls,
        name: str,
        type_name: str,
        parsed_columns: Sequence[ParsedColumn],
        patient_ids: np.ndarray,
        min_patient_count: int,
        seconds_per_unit: float | None,
    ) -> Self:
        """Fit the encoding of a column to all real tables.

        Args:
            name: The column's name.
            type_name: The column's `kind` in the schema.
            parsed_columns: The column of each real table.
            patient_ids: The patient of each row of the concatenated tables, shape (row_count,).
            min_patient_count: Labels of fewer patients are pooled.
            seconds_per_unit: The length of a date column's unit.
        """
        # Provisional codes are 0 for numbers, then one for each canonical label in order of appearance.
        code_and_label_by_key: dict[Label, tuple[int, Label]] = {}
        code_arrays = []
        number_arrays = []
        for parsed in parsed_columns:
            number_count = len(parsed.distinct_numbers)
            distinct_codes = [0] * number_count
            for label in parsed.distinct_labels:
                next_code = len(code_and_label_by_key) + 1
                code, _ = code_and_label_by_key.setdefault(canonicalize_label(label), (next_code, label))
                distinct_codes.append(code)
            code_arrays.append(np.array(distinct_codes, np.int64)[parsed.value_indices])
            number_arrays.append(parsed.distinct_numbers[parsed.value_indices[parsed.value_indices < number_count]])
        codes = np.concatenate(code_arrays)
        row_counts = np.bincount(codes, minlength=len(code_and_label_by_key) + 1)
        patient_counts = count_distinct_patients(codes, patient_ids, len(row_counts))
        frequent_labels = {
            code: label for code, label in code_and_label_by_key.values() if patient_counts[code] >= min_patient_count
        }
        category_codes = sorted(frequent_labels, key=lambda code: (-row_counts[code], frequent_labels[code] or ""))
        category_codes = category_codes[:MAX_CARDINALITY]
        categories = tuple(frequent_labels[code] for code in category_codes)
        scaler = NumericScaler.from_values(np.concatenate(number_arrays)) if row_counts[0] else None
        retained_counts = row_counts[[0, *category_codes] if scaler else category_codes]
        other_count = row_counts.sum() - retained_counts.sum()
        code_frequencies = np.append(retained_counts, other_count) / row_counts.sum()
        return cls(name, type_name, categories, code_frequencies, scaler, seconds_per_unit)

    @property
    def other_code(self) -> int:
        """The code of rare and unknown labels."""
        return len(self.code_frequencies) - 1

    @property
    def is_binary(self) -> bool:
        """Whether real rows use at most two codes, so that one indicator represents the code."""
        return bool(np.count_nonzero(self.code_frequencies) <= 2)

    @cached_property
    def code_by_label(self) -> dict[Label, int]:
        """The code of each category, by canonical label."""
        first_code = 1 if self.scaler else 0
        return {canonicalize_label(label): code for code, label in enumerate(self.categories, first_code)}

    @cached_property
    def positive_code(self) -> int | None:
        """The code of a flag's true value, or `other_code` if too few patients have it. None for other types."""
        if self.type_name != "flag":
            return None
        return next((code for label, code in self.code_by_label.items() if is_true_label(label)), self.other_code)

    def get_label(self, code: int) -> str:
        """Return the display label of `code`."""
        if code == self.other_code:
            return "(other)"
        if self.scaler and code == 0:
            return "(a number)"
        label = self.categories[code - bool(self.scaler)]
        return "(missing)" if label is None else label

    def format_number(self, number: float) -> str:
        """Format an unscaled `number` for display, as an ISO date in a date column."""
        if self.seconds_per_unit:
            seconds = int(int(number) * self.seconds_per_unit)
            return str(np.datetime64(seconds, "s").astype("datetime64[D]"))
        return f"{number + 0:.10g}"  # Adding 0 turns -0.0 into 0.0.

    def encode_values(self, parsed: ParsedColumn) -> np.ndarray:
        """Return the code of each row of `parsed`, shape (row_count,)."""
        number_codes = [0 if self.scaler else self.other_code] * len(parsed.distinct_numbers)
        label_codes = [
            self.code_by_label.get(canonicalize_label(label), self.other_code) for label in parsed.distinct_labels
        ]
        return np.array(number_codes + label_codes, np.uint16)[parsed.value_indices]

    @property
    def numeric_bin_count(self) -> int:
        return len(self.scaler.bin_edges) + 1 if self.scaler else 0

    @property
    def bin_count(self) -> int:
        """The number of histogram bins: the numeric bins, followed by one bin for each non-numeric code."""
        return self.numeric_bin_count + len(self.code_frequencies) - bool(self.scaler)


@dataclass(frozen=True)
class EncodedTable:
    """Encoded rows in column-major order."""

    columns: tuple[MetricColumn, ...]
    codes: np.ndarray
    """The code of each cell, shape (column_count, row_count)."""
    scaled_values: dict[int, np.ndarray]
    """The min-max scaled values of each numeric column, by column index. Labels and missing values are NaN."""
    patient_ids: np.ndarray
    """Shape (row_count,)."""

    @classmethod
    def from_parsed_columns(
        cls, columns: tuple[MetricColumn, ...], parsed_columns: ParsedColumns, patient_ids: np.ndarray
    ) -> Self:
        """Encode `parsed_columns` with the fitted `columns`. `patient_ids` has one entry per row."""
        codes = np.stack([column.encode_values(parsed_columns[column.name]) for column in columns])
        scaled_values = {}
        for column_index, column in enumerate(columns):
            if column.scaler:
                parsed = parsed_columns[column.name]
                distinct_numbers = parsed.get_distinct_values()[0]
                scaled_values[column_index] = column.scaler.scale_values(distinct_numbers)[parsed.value_indices]
        return cls(columns, codes, scaled_values, patient_ids)

    @classmethod
    def concatenate_tables(cls, tables: Sequence["EncodedTable"]) -> Self:
        """Concatenate the rows of `tables`, which must have the same columns."""
        scaled_values = {
            column_index: np.concatenate([table.scaled_values[column_index] for table in tables])
            for column_index in tables[0].scaled_values
        }
        codes = np.concatenate([table.codes for table in tables], axis=1)
        patient_ids = np.concatenate([table.patient_ids for table in tables])
        return cls(tables[0].columns, codes, scaled_values, patient_ids)

    def __len__(self) -> int:
        return self.codes.shape[1]

    def get_numbers(self, column_index: int) -> np.ndarray:
        """Return the values of numeric column `column_index` in its own unit. Labels and missing values are NaN."""
        scaler = self.columns[column_index].scaler
        assert scaler is not None
        numbers = self.scaled_values[column_index].astype(float) * scaler.value_range + scaler.minimum
        # The scaled values are float32, so an integer comes back with a rounding error.
        is_integer = scaler.is_integer & (np.abs(numbers - numbers.round()) < _FLOAT32_TOLERANCE * scaler.value_range)
        return np.where(is_integer, numbers.round(), numbers)

    def take_rows(self, row_indices: np.ndarray) -> "EncodedTable":
        """Return the rows at `row_indices`."""
        codes = self.codes.take(row_indices, axis=1)
        scaled_values = {column_index: values[row_indices] for column_index, values in self.scaled_values.items()}
        return EncodedTable(self.columns, codes, scaled_values, self.patient_ids[row_indices])

    def take_first_rows(self, max_row_count: int) -> "EncodedTable":
        """Return at most the first `max_row_count` rows."""
        return self if max_row_count >= len(self) else self.take_rows(np.arange(max_row_count))

    def sample_rows(self, max_row_count: int, rng: np.random.Generator) -> "EncodedTable":
        """Sample at most `max_row_count` rows with `rng`, without replacement and in random order."""
        return self.take_rows(rng.permutation(len(self))[:max_row_count])

    def select_columns(self, column_indices: Sequence[int] | np.ndarray) -> "EncodedTable":
        """Return the columns at `column_indices`."""
        columns = tuple(self.columns[column_index] for column_index in column_indices)
        scaled_values = {
            new_index: self.scaled_values[old_index]
            for new_index, old_index in enumerate(column_indices)
            if old_index in self.scaled_values
        }
        return EncodedTable(columns, self.codes[list(column_indices)], scaled_values, self.patient_ids)

    def shuffle_within_columns(self, rng: np.random.Generator) -> "EncodedTable":
        """Permute each column independently with `rng`, which keeps the marginals and removes all dependence."""
        codes = np.empty_like(self.codes)
        scaled_values = {}
        for column_index in range(len(self.columns)):
            permutation = rng.permutation(len(self))
            codes[column_index] = self.codes[column_index][permutation]
            if column_index in self.scaled_values:
                scaled_values[column_index] = self.scaled_values[column_index][permutation]
        return replace(self, codes=codes, scaled_values=scaled_values, patient_ids=np.arange(len(self)))

    def compute_bin_indices(self) -> np.ndarray:
        """Return the histogram bin of each cell, shape (column_count, row_count)."""
        bin_indices = self.codes.copy()
        for column_index, column in enumerate(self.columns):
            if column.scaler:
                codes = self.codes[column_index]
                scaled_edges = column.scaler.scale_values(column.scaler.bin_edges)
                numeric_bins = np.searchsorted(scaled_edges, self.scaled_values[column_index], "right")
                bin_indices[column_index] = np.where(codes, codes + column.numeric_bin_count - 1, numeric_bins)
        return bin_indices

    def compute_row_hashes(self) -> np.ndarray:
        """Return a 64-bit hash of each row, shape (row_count,). Rows that differ only in rare labels hash equally."""
        hashes = np.zeros(len(self), np.uint64)
        # Adding 0 turns -0.0 into 0.0, so that equal numbers have equal bits.
        value_bits = (np.nan_to_num(values + np.float32(0)).view(np.uint32) for values in self.scaled_values.values())
        for column_bits in (*self.codes, *value_bits):
            hashes = (hashes ^ (hashes >> _HASH_SHIFT) ^ column_bits) * _HASH_MULTIPLIER + np.uint64(1)
        return hashes
