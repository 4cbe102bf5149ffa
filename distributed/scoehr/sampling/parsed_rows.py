"""Select and concatenate rows of parsed columns."""

from collections.abc import Sequence

import numpy as np

from scoehr.common.parsed_column import ParsedColumn, ParsedColumns
from scoehr.schema.parsed_table import ParsedTable


def find_non_missing(column: ParsedColumn) -> np.ndarray:
    """Return whether each row of `column` has a value, shape (rows,)."""
    return ParsedTable({"": column}, {}).is_present("")


def select_parsed_rows(columns: ParsedColumns, selection: np.ndarray) -> ParsedColumns:
    """Return the rows of `columns` in `selection`, which is a boolean mask or an array of row indices."""
    row_indices = np.flatnonzero(selection) if selection.dtype == bool else selection
    return {name: column.take_rows(row_indices) for name, column in columns.items()}


def concatenate_parsed_rows(batches: Sequence[ParsedColumns]) -> ParsedColumns:
    """Concatenate the rows of `batches`, keeping the columns of the first batch."""
    return {name: _concatenate_columns([batch[name] for batch in batches]) for name in batches[0]}


def _concatenate_columns(columns: list[ParsedColumn]) -> ParsedColumn:
    first = columns[0]
    has_same_dictionary = all(
        column.distinct_labels == first.distinct_labels
        and np.array_equal(column.distinct_numbers, first.distinct_numbers)
        for column in columns[1:]
    )
    if has_same_dictionary:
        value_indices = np.concatenate([column.value_indices for column in columns])
        return ParsedColumn(first.distinct_numbers, first.distinct_labels, value_indices)
    number_arrays, label_lists = zip(*(column.get_distinct_values() for column in columns), strict=True)
    offsets = np.cumsum([0, *map(len, label_lists[:-1])])
    value_indices = np.concatenate(
        [offset + column.value_indices.astype(np.int64) for offset, column in zip(offsets, columns, strict=True)]
    )
    labels = [label for label_list in label_lists for label in label_list]
    return ParsedColumn.from_values(np.concatenate(number_arrays), labels, value_indices)
