"""Locate the header and the patient rows in a grid of cells that may also contain titles, empty rows and totals."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.common.errors import ScoehrError
from scoehr.common.missing_values import PLACEHOLDER_PATTERN
from scoehr.common.parsed_column import is_string_dtype
from scoehr.io.read_notes import NoteCallback, format_row_count
from scoehr.io.string_columns import normalize_text_column
from scoehr.io.subtotal_rows import find_caption_rows, find_subtotal_rows
from scoehr.io.summary_rows import count_footer_rows, count_leading_rows, has_leading_total

PREVIEW_ROW_COUNT = 60
"""The number of rows that header detection examines."""

TextRow = Sequence[str]

_NUMBER_OR_DATE_PATTERN = re.compile(r"[-+]?\d[\d.,:/ T-]*")
_UNINFORMATIVE_CELL_PATTERN = re.compile(rf"{PLACEHOLDER_PATTERN}|\W+")
"""Matches a missing-value label or punctuation."""
_MIN_ROWS_FOR_SECOND_HEADER = 4
"""The minimum number of rows below the header for testing whether the first of them continues the header."""


def _is_informative(cell: str) -> bool:
    return not _UNINFORMATIVE_CELL_PATTERN.fullmatch(cell)


def _is_comment(row: TextRow) -> bool:
    return bool(row) and row[0].startswith("#")


def _count_comment_rows(rows: Sequence[TextRow]) -> int:
    """Return the number of leading `#` rows and empty rows, excluding a header that starts with `#`, as in `#CHROM`."""
    leading_count = next((index for index, row in enumerate(rows) if any(row) and not _is_comment(row)), 0)
    last_comment_index = max((index for index in range(leading_count) if _is_comment(rows[index])), default=None)
    if last_comment_index is None:
        return 0
    last_comment = rows[last_comment_index]
    next_row = rows[leading_count]
    is_full_width = sum(map(bool, last_comment)) > len(next_row) / 2 and len(last_comment) == len(next_row)
    is_comment_header = is_full_width and not _is_header(next_row, rows[leading_count + 1 :])
    return last_comment_index if is_comment_header else leading_count


def _is_header(row: TextRow, data_rows: Sequence[TextRow]) -> bool:
    """Return whether `row` differs from `data_rows` in a numeric or categorical column, and matches them in none."""
    is_different = False
    for column_index, name in enumerate(row):
        cells = [
            data_row[column_index]
            for data_row in data_rows
            if len(data_row) == len(row) and _is_informative(data_row[column_index])
        ]
        is_numeric = bool(cells) and all(map(_NUMBER_OR_DATE_PATTERN.fullmatch, cells))
        if name in cells or (is_numeric and _matches_numeric_column(name, cells)):
            return False
        is_categorical = 2 * len(set(cells)) <= len(cells)
        is_different |= _is_informative(name) and (is_numeric or is_categorical)
    return is_different


def get_modal_row_width(rows: Sequence[TextRow]) -> int:
    """Return the most frequent cell count of the nonempty `rows`. Ties resolve to the larger count."""
    counts = Counter(len(row) for row in rows if any(row))
    return max(counts, key=lambda width: (counts[width], width), default=0)


def find_header_index(rows: Sequence[TextRow]) -> int:
    """Return the index of the first of `rows` that is not empty, a `#` comment, a title or an export note."""
    comment_count = _count_comment_rows(rows)
    rows = rows[comment_count:]
    modal_width = get_modal_row_width(rows)
    used_columns = {
        column_index for row in rows if len(row) == modal_width for column_index, cell in enumerate(row) if cell
    }
    for row_index, row in enumerate(rows):
        nonempty_count = sum(map(bool, row))
        if len(row) < modal_width:  # a header is one cell short if the data rows end in a delimiter
            is_title = nonempty_count <= 1 or (nonempty_count <= max(2, modal_width / 2) and len(row) < modal_width - 1)
        else:  # a title may be padded, and a header from pandas or R may have an unnamed first column
            is_title = nonempty_count <= 2 and any(
                not row[column_index] for column_index in used_columns if column_index > min(used_columns)
            )
        if nonempty_count and not is_title:
            return comment_count + row_index
    return comment_count


def report_skipped_preamble(preamble_rows: Sequence[TextRow], note_callback: NoteCallback) -> None:
    """Report the number of nonempty `preamble_rows`, if there are any, to `note_callback`."""
    row_count = sum(map(any, preamble_rows))
    if row_count:
        note_callback(f"skipped {format_row_count(row_count)} of titles or comments above the header")


def require_single_header_row(names: TextRow, data_rows: Sequence[TextRow], row_number: int) -> None:
    """Raise an error if the header is missing or spans two rows.

    Without a header, the first patient's values would be published as column names.

    Args:
        names: The cells of the detected header row.
        data_rows: The first rows below it.
        row_number: The header's 1-based row number, for the error message.
    """
    data_rows = [row for row in data_rows if len(row) == len(names) and any(row) and row != names]
    columns = [list(filter(_is_informative, column)) for column in zip(*data_rows[1:], strict=True)]
    numeric_columns = {
        index: cells
        for index, cells in enumerate(columns)
        if cells and all(map(_NUMBER_OR_DATE_PATTERN.fullmatch, cells))
    }
    named_columns = {index: cells for index, cells in numeric_columns.items() if _is_informative(names[index])}
    has_numeric_names = bool(named_columns) and all(
        _matches_numeric_column(names[index], cells) for index, cells in named_columns.items()
    )
    is_data_row = has_numeric_names or has_header_values_in_body(names, data_rows)
    if is_data_row and not _has_consecutive_integer_names(names):
        raise ScoehrError(f"row {row_number} contains data values instead of column names. Add a header")
    if len(data_rows) < _MIN_ROWS_FOR_SECOND_HEADER or any(map(_NUMBER_OR_DATE_PATTERN.fullmatch, data_rows[0])):
        return
    first_row = data_rows[0]
    text_indices = [
        index for index in numeric_columns if _is_informative(first_row[index]) and first_row[index][0] not in "<>"
    ]
    # If the names are complete and unique, this row contains units, and `find_patient_rows` skips it.
    if any(not names[index] or names.count(names[index]) > 1 for index in text_indices):
        raise ScoehrError(f"the header in row {row_number} continues in the next row. Keep one row of column names")


def has_header_values_in_body(names: TextRow, data_rows: Sequence[TextRow]) -> bool:
    """Return whether most of `names` also occur in `data_rows`, which indicates a patient row instead of a header."""
    data_values = {cell for row in data_rows if row != names for cell in row if cell}
    return sum(name in data_values for name in names) > len(names) / 2


def _matches_numeric_column(name: str, cells: list[str]) -> bool:
    """Return whether `name` is a plausible value among the numeric `cells`. `250` above a 0/1 column is not."""
    return bool(_NUMBER_OR_DATE_PATTERN.fullmatch(name)) and len(name) <= max(map(len, cells)) + 1


def _has_consecutive_integer_names(names: TextRow) -> bool:
    """Return whether the integers among `names` are consecutive, such as 0, 1, 2 or 2019, 2020, 2021."""
    numbers = [int(name) for name in names if name.isdecimal()]
    return len(numbers) >= 2 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))


def trim_cells(table: pa.Table) -> pa.Table:
    """Return `table` without stray whitespace in its names and text cells."""
    columns = [normalize_text_column(column) if column.type == pa.string() else column for column in table.columns]
    return pa.table(
        columns,
        names=normalize_text_column(pa.chunked_array([table.column_names], pa.string())).fill_null("").to_pylist(),
    )


def drop_unused_columns(table: pa.Table) -> pa.Table:
    """Return `table` without the columns that have neither a name nor a value."""
    names = table.column_names
    return table.select(
        [index for index, column in enumerate(table.columns) if names[index] or column.null_count < len(column)]
    )


def select_rows(table: pa.Table, indices: np.ndarray) -> pa.Table:
    """Return the rows of `table` at the ascending `indices`, without a copy if they are consecutive."""
    if len(indices) and indices[-1] - indices[0] + 1 == len(indices):
        return table.slice(indices[0], len(indices))
    return table.take(indices)


def find_patient_rows(table: pa.Table, note_callback: NoteCallback) -> np.ndarray:
    """Return the ascending indices of the patient rows of `table`, shape (patient_row_count,).

    Empty rows and repeated headers are skipped silently. Units, subtotals, captions and footers are reported to
    `note_callback`.
    """
    table = drop_unused_columns(table)
    row_indices = np.arange(len(table))
    if table.num_columns < 2:  # in a single column, an empty cell is a missing value
        return row_indices
    is_data = np.ones(len(table), bool)
    if all(column.null_count for column in table.columns):
        is_data &= reduce(pc.or_, (column.is_valid() for column in table.columns)).to_numpy()
    names = table.column_names
    # Concatenated exports repeat the header.
    if is_string_dtype(table.column(0).type) and pc.any(pc.equal(table.column(0), names[0])).as_py():
        name_matches = (
            pc.equal(table.column(column_index).cast(pa.string()), name) for column_index, name in enumerate(names)
        )
        is_data &= ~reduce(pc.and_, name_matches).fill_null(False).to_numpy()
    row_indices = row_indices[is_data]
    table = select_rows(table, row_indices)
    is_subtotal = find_subtotal_rows(table)
    if is_subtotal.any():
        note_callback(f"skipped {format_row_count(int(is_subtotal.sum()))} of subtotals and totals")
        row_indices = row_indices[~is_subtotal]
        table = table.filter(~is_subtotal)
    leading_count = count_leading_rows(table)
    footer_count = count_footer_rows(table.slice(leading_count))
    if leading_count:
        note_callback(f"skipped {format_row_count(leading_count)} of units or separators below the header")
    if footer_count:
        note_callback(f"skipped {format_row_count(footer_count)} of totals or footnotes at the end")
    row_indices = row_indices[leading_count : len(row_indices) - footer_count]
    table = table.slice(leading_count, len(row_indices))
    is_skipped = find_caption_rows(table)
    if is_skipped.any():
        note_callback(f"skipped {format_row_count(int(is_skipped.sum()))} of headings or page footers between patients")
    if has_leading_total(table):
        note_callback("skipped 1 row of totals below the header")
        is_skipped[0] = True
    return row_indices[~is_skipped]
