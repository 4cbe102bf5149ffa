"""Detect subtotal and caption rows between groups of patient rows.

Detection is language-independent. Subtotal rows differ in cell class from all other rows in one of the first columns,
and in another column each of them contains the sum or the mean of the rows since the previous subtotal.
"""

from collections import Counter
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.io.decimal_separators import parse_column_numbers
from scoehr.io.summary_rows import MAX_FOOTER_ROWS, MIN_SUM_TERMS, compute_rounding_tolerance, count_decimals

_MAX_MARKER_COLUMNS = 5
_MAX_TESTED_COLUMNS = 100
_SAMPLE_ROW_COUNT = 200
_CELL_CLASS_PATTERNS = (r"^$", r"^\PL+$", r"^\S*\d\S*$", r"^\S+$")
"""Empty, numeric, a code, and one word. The first match is used, and any other cell has several words."""
_IDENTIFIER_CELL_CLASSES = (1, 2)
_MULTIWORD_CELL_CLASS = -1
_SCREENING_GROUP_COUNT = 3
_MAX_RELATIVE_MEAN_TOLERANCE = 0.005
"""A match with the group means counts only if the rounding tolerance is below this many standard deviations."""


def find_subtotal_rows(table: pa.Table) -> np.ndarray:
    """Return a mask, shape (row_count,), of the subtotals in `table` and any totals and headings right below one."""
    for column in table.columns[:_MAX_MARKER_COLUMNS]:
        if len(column) < MIN_SUM_TERMS:
            break
        modal_class = _get_modal_cell_class(column)
        last_cells = column.slice(max(0, len(column) - MAX_FOOTER_ROWS))
        if np.all(_classify_cells(last_cells) == modal_class):  # the last group has no subtotal
            continue
        is_marked = _classify_cells(column) != modal_class
        if any(
            _has_group_statistics(tested_column, is_marked) for tested_column in table.columns[:_MAX_TESTED_COLUMNS]
        ):
            return is_marked
    return np.zeros(len(table), bool)


def find_caption_rows(table: pa.Table) -> np.ndarray:
    """Return a mask, shape (row_count,), of the captions in `table`, such as page footers.

    A caption has several words in a first column of numbers or codes, and no other value.
    """
    first_column, *other_columns = table.columns
    may_have_captions = len(other_columns) >= 2 and all(column.null_count for column in other_columns)
    if not may_have_captions or _get_modal_cell_class(first_column) not in _IDENTIFIER_CELL_CLASSES:
        return np.zeros(len(table), bool)
    is_otherwise_empty = reduce(pc.and_, (column.is_null() for column in other_columns)).to_numpy()
    return is_otherwise_empty & (_classify_cells(first_column) == _MULTIWORD_CELL_CLASS)


def _get_modal_cell_class(column: pa.ChunkedArray) -> int:
    return int(Counter(_classify_cells(column.slice(0, _SAMPLE_ROW_COUNT)).tolist()).most_common(1)[0][0])


def _classify_cells(column: pa.ChunkedArray) -> np.ndarray:
    """Return the index of each cell's pattern in `_CELL_CLASS_PATTERNS`, or `_MULTIWORD_CELL_CLASS`."""
    dictionary_array = column.cast(pa.string()).fill_null("").combine_chunks().dictionary_encode()
    matches = [
        pc.match_substring_regex(dictionary_array.dictionary, pattern).to_numpy(False)
        for pattern in _CELL_CLASS_PATTERNS
    ]
    return np.select(matches, range(len(matches)), _MULTIWORD_CELL_CLASS)[dictionary_array.indices.to_numpy()]


def _has_group_statistics(column: pa.ChunkedArray, is_marked: np.ndarray) -> bool:
    """Return whether the marked rows that follow runs of unmarked rows all contain the run's sum, or all its mean."""
    subtotal_indices = np.flatnonzero(is_marked[1:] & ~is_marked[:-1]) + 1
    if len(subtotal_indices) < 2:
        return False
    # Testing the first groups rejects nearly every column without parsing its other rows.
    stops = dict.fromkeys([subtotal_indices[:_SCREENING_GROUP_COUNT][-1] + 1, subtotal_indices[-1] + 1])
    for stop in stops:
        cells = column.slice(0, stop).cast(pa.string())
        numbers = parse_column_numbers(cells)
        checked_indices = subtotal_indices[subtotal_indices < stop]
        is_term = ~is_marked[:stop] & ~np.isnan(numbers)
        if not is_term.any():
            return False
        terms = np.where(is_term, numbers, 0)
        sums = np.diff(np.cumsum(terms)[checked_indices], prepend=0)
        means = sums / np.maximum(1, np.diff(np.cumsum(is_term)[checked_indices], prepend=0))
        decimal_count = max(map(count_decimals, cells.take(checked_indices).fill_null("").to_pylist()))
        tolerance = compute_rounding_tolerance(decimal_count)
        are_sums = np.allclose(numbers[checked_indices], sums, rtol=1e-6, atol=tolerance)
        are_means = np.allclose(numbers[checked_indices], means, rtol=1e-9, atol=tolerance)
        # In a column that varies little, a patient's value could equal the mean.
        if not are_sums and not (are_means and tolerance < _MAX_RELATIVE_MEAN_TOLERANCE * numbers[is_term].std()):
            return False
    return bool(np.count_nonzero(terms) >= len(subtotal_indices) + MIN_SUM_TERMS)
