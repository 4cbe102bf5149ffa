"""Dictionary-encoded columns whose cells are numbers, labels or nulls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Label = str | None
"""The exact text of a non-numeric cell, or None for a null."""

RARE_LABEL = "(rare)"
"""Replaces the labels that too few patients have."""

UNKNOWN_LABEL = "\0unknown"
"""Marks a cell whose value is undetermined, as opposed to null. It is never counted, stored or written."""


@dataclass(frozen=True)
class ParsedColumn:
    """A dictionary-encoded column.

    The dictionary is `distinct_numbers` followed by `distinct_labels`. It may contain values that no row has.
    """

    distinct_numbers: np.ndarray
    """The numbers of the dictionary in ascending order, shape (number_count,)."""
    distinct_labels: tuple[Label, ...]
    """The labels of the dictionary."""
    value_indices: np.ndarray
    """Each row's index into the dictionary, shape (row_count,)."""

    @classmethod
    def from_values(cls, numbers: np.ndarray, labels: Sequence[Label], value_indices: np.ndarray) -> Self:
        """Build a column from a dictionary that may contain duplicates.

        Args:
            numbers: Each entry's number, or NaN if the entry is a label, shape (entry_count,).
            labels: Each entry's label. It is read only where `numbers` is NaN.
            value_indices: Each row's entry, shape (row_count,).
        """
        is_number = ~np.isnan(numbers)
        new_indices = np.empty(len(numbers), np.int64)
        distinct_numbers, new_indices[is_number] = np.unique(numbers[is_number], return_inverse=True)
        index_by_label: dict[Label, int] = {}
        for entry_index in np.flatnonzero(~is_number).tolist():
            label_index = index_by_label.setdefault(labels[entry_index], len(index_by_label))
            new_indices[entry_index] = len(distinct_numbers) + label_index
        index_dtype = np.min_scalar_type(len(distinct_numbers) + len(index_by_label))
        return cls(distinct_numbers, tuple(index_by_label), new_indices.astype(index_dtype)[value_indices])

    @classmethod
    def from_numbers(cls, numbers: np.ndarray, missing_label: Label = None) -> Self:
        """Build a column from `numbers`, shape (row_count,). NaN becomes `missing_label`."""
        distinct_numbers, value_indices = np.unique(numbers, return_inverse=True)  # collapses NaNs into a last entry
        return cls.from_values(distinct_numbers, [missing_label] * len(distinct_numbers), value_indices)

    @classmethod
    def from_constant(cls, label: Label, row_count: int) -> Self:
        """Build a column that repeats `label` in `row_count` rows."""
        return cls(np.empty(0), (label,), np.zeros(row_count, np.uint8))

    @classmethod
    def from_labels(cls, labels: Sequence[Label], value_indices: np.ndarray) -> Self:
        """Build a column from `labels`, which may repeat, and `value_indices` into them, shape (row_count,)."""
        return cls.from_values(np.full(len(labels), np.nan), labels, value_indices)

    def __len__(self) -> int:
        return len(self.value_indices)

    def get_distinct_values(self) -> tuple[np.ndarray, list[Label]]:
        """Return the dictionary as the `numbers` and `labels` arguments of `from_values`."""
        numbers = np.concatenate([self.distinct_numbers, np.full(len(self.distinct_labels), np.nan)])
        return numbers, [*[None] * len(self.distinct_numbers), *self.distinct_labels]

    def to_numbers(self) -> np.ndarray:
        """Return each row's number, with NaN for labels and nulls, shape (row_count,)."""
        numbers, _ = self.get_distinct_values()
        return numbers[self.value_indices]

    def take_rows(self, row_indices: np.ndarray) -> "ParsedColumn":
        """Return the rows selected by `row_indices`, an index array or a boolean mask, with the same dictionary."""
        return ParsedColumn(self.distinct_numbers, self.distinct_labels, self.value_indices[row_indices])

    def has_label(self, label: Label) -> np.ndarray:
        """Return the mask of the rows that have `label`, shape (row_count,)."""
        if label not in self.distinct_labels:
            return np.zeros(len(self), bool)
        return self.value_indices == len(self.distinct_numbers) + self.distinct_labels.index(label)

    def replace_rows(self, row_mask: np.ndarray, replacement: "ParsedColumn | Label") -> "ParsedColumn":
        """Return this column with some rows replaced.

        Args:
            row_mask: The rows to replace, shape (row_count,).
            replacement: A column of the same length, or one label for all replaced rows.
        """
        if not row_mask.any():
            return self
        if not isinstance(replacement, ParsedColumn):
            replacement = ParsedColumn.from_constant(replacement, len(self))
        numbers, labels = self.get_distinct_values()
        new_numbers, new_labels = replacement.get_distinct_values()
        value_indices = np.where(row_mask, replacement.value_indices.astype(np.int64) + len(labels), self.value_indices)
        return ParsedColumn.from_values(np.concatenate([numbers, new_numbers]), labels + new_labels, value_indices)


ParsedColumns = dict[str, ParsedColumn]
"""The modeled columns of a table, by name."""


def is_string_dtype(dtype: pa.DataType) -> bool:
    """Return whether `dtype` is one of Arrow's string types."""
    return bool(pa.types.is_string(dtype) or pa.types.is_large_string(dtype) or pa.types.is_string_view(dtype))


def get_value_dtype(dtype: pa.DataType) -> pa.DataType:
    """Return the value type of `dtype` if it is a dictionary type, and otherwise `dtype` itself."""
    return dtype.value_type if pa.types.is_dictionary(dtype) else dtype


def factorize_column(column: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    """Dictionary-encode `column`. NaN is treated as null.

    A dictionary-typed column keeps its value order. Other values are sorted, because the order of first appearance
    would disclose the first row.

    Returns:
        The distinct values followed by one null, and each row's index into them, shape (row_count,).
    """
    if pa.types.is_null(column.type):
        return pa.nulls(1, pa.string()), np.zeros(len(column), np.int32)
    if not len(column):
        return pa.nulls(1, get_value_dtype(column.type)), np.empty(0, np.int32)
    if pa.types.is_dictionary(column.type):
        encoded = column.unify_dictionaries().combine_chunks()
        sort_order = np.arange(len(encoded.dictionary))
    else:
        encoded = column.dictionary_encode().combine_chunks()
        sort_order = pc.sort_indices(encoded.dictionary).to_numpy()
    values = pa.concat_arrays([encoded.dictionary.take(sort_order), pa.nulls(1, encoded.dictionary.type)])
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
    null_index = len(sort_order)
    sorted_indices = np.append(np.argsort(sort_order), null_index).astype(np.int32)
    return values, sorted_indices[encoded.indices.cast(pa.int32()).fill_null(null_index).to_numpy()]
