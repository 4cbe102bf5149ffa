"""Read delimited text files. Every cell is read as a string, which preserves formats such as leading zeros."""

import csv
import io
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import BinaryIO, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from scoehr.common.errors import ScoehrError
from scoehr.common.limits import MAX_CELL_BYTES, check_column_count
from scoehr.io.dataframes import require_unique_column_names
from scoehr.io.decimal_separators import normalize_number_separators
from scoehr.io.empty_table import EmptyTableError
from scoehr.io.file_metadata import ColumnMetadata, CsvDialect, FileMetadata
from scoehr.io.header_detection import (
    PREVIEW_ROW_COUNT,
    drop_unused_columns,
    find_header_index,
    find_patient_rows,
    get_modal_row_width,
    has_header_values_in_body,
    report_skipped_preamble,
    require_single_header_row,
    select_rows,
    trim_cells,
)
from scoehr.io.read_notes import NoteCallback
from scoehr.io.string_columns import map_distinct_values, match_regex, may_contain_bytes, replace_in_matching_values
from scoehr.io.summary_rows import MAX_FOOTER_ROWS, MAX_LEADING_ROWS

DEFAULT_DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
"""The delimiter of each file suffix, used unless another one is detected."""

_CANDIDATE_DELIMITERS = ",;\t|"
_MAX_PREVIEW_CHARACTERS = 1 << 22
_MAX_PREVIEW_LINES = 20 * PREVIEW_ROW_COUNT
_BLOCK_BYTES = 1 << 24
_UNCLOSED_QUOTE_DELIMITER_COUNT = 12
"""The delimiter count that scales the pattern with which `_require_closed_quotes` recognizes rows inside a cell."""
_COMMENT_LINE_PATTERN = re.compile(r'"?#|\s*$')
_OVERSIZED_CELL_MESSAGE = f"a cell is over the limit of {MAX_CELL_BYTES:,} bytes, or a quotation mark is not closed"
_IGNORED_LINE_PATTERN = re.compile(r"[\s\x00\x1a]*|\(\d+ rows?( affected)?\)\s*|Completion time: .*")
"""Matches a blank line or the footer that a database client prints."""
FORMULA_PATTERN = r"(=.|[@+-].*[A-Za-z]\w*[(|!])"
"""Matches the start of a spreadsheet formula. Test results such as `+`, `-1` and `-ve` do not match."""

type _ShortRows = dict[int, pyarrow.csv.InvalidRow]
"""The rows with fewer cells than the header, by their index among all rows."""


@dataclass(frozen=True)
class _CsvPreview:
    """The first lines of a file, parsed with one candidate delimiter."""

    delimiter: str
    header_and_data_rows: list[list[str]]
    data_start_line_index: int
    """The number of lines before the first data row."""
    preamble_rows: list[list[str]]
    """The rows above the header."""

    @classmethod
    def from_lines(cls, lines: list[str], delimiter: str) -> Self:
        """Parse `lines` with `delimiter` and locate the header."""
        comment_count = next((index for index, line in enumerate(lines) if not _COMMENT_LINE_PATTERN.match(line)), 0)
        # An unbalanced quotation mark in a comment must not continue into the next line.
        comment_lines = [line.replace('"', "") if line.count('"') % 2 else line for line in lines[:comment_count]]
        reader = csv.reader([*comment_lines, *lines[comment_count:]], delimiter=delimiter, skipinitialspace=True)
        rows = []
        end_line_numbers = []
        with suppress(csv.Error):  # a cell over `csv.field_size_limit()` ends the preview early
            for row in islice(reader, comment_count + PREVIEW_ROW_COUNT):
                rows.append([cell.strip() for cell in row])
                end_line_numbers.append(reader.line_num)
        header_index = find_header_index(rows)
        data_start_line_index = end_line_numbers[header_index] if rows else 0
        return cls(delimiter, rows[header_index:], data_start_line_index, rows[:header_index])

    @property
    def delimiter_score(self) -> tuple[int, int]:
        """The number of rows with the modal width, and that width. Both are 0 if the delimiter is implausible."""
        modal_width = get_modal_row_width(self.header_and_data_rows)
        nonempty_rows = [row for row in self.header_and_data_rows if any(row)]
        modal_row_count = sum(len(row) == modal_width for row in nonempty_rows)
        is_plausible = modal_width > 1 and modal_row_count >= len(nonempty_rows) / 2
        return (modal_row_count, modal_width) if is_plausible else (0, 0)

    @property
    def is_header_missing(self) -> bool:
        """Whether the first row contains data values instead of column names."""
        header, *data_rows = self.header_and_data_rows
        return all(re.search(r"\d", name) for name in header) or has_header_values_in_body(header, data_rows)


def read_csv_table(
    open_stream: Callable[[], BinaryIO], suffix: str, encoding: str, note_callback: NoteCallback
) -> pa.Table:
    """Read a delimited text file as string columns, and attach its dialect as `FileMetadata`.

    Args:
        open_stream: Opens the decompressed file. It is called twice: for the preview and for the full parse.
        suffix: The file suffix without `.gz`, a key of `DEFAULT_DELIMITERS`.
        encoding: The canonical Python codec name.
        note_callback: Receives a note for each kind of skipped row.

    Raises:
        ScoehrError: If the file is empty, malformed or ambiguous.
        UnicodeError: If the file is not valid in `encoding`.
    """
    lines = _read_preview_lines(open_stream(), encoding)
    if not "".join(lines).strip("\ufeff \t\r\n"):
        raise EmptyTableError("it is empty")
    if "\x00" in lines[0].rstrip("\x00"):  # UTF-16 without a byte order mark can be valid UTF-8
        raise UnicodeError
    has_byte_order_mark = lines[0].startswith("\ufeff")
    lines[0] = lines[0].removeprefix("\ufeff")
    preview = _select_best_preview(lines, suffix)
    column_names = _validate_header(preview)
    preamble_rows = [row for row in preview.preamble_rows if not "".join(row).startswith("sep=")]
    report_skipped_preamble(preamble_rows, note_callback)

    delimiter = preview.delimiter
    header_line = lines[preview.data_start_line_index - 1]
    has_space_before_quote = any(f'{delimiter} "' in line for line in lines) and f"{delimiter} " in header_line
    with open_stream() as stream:
        source = _strip_initial_spaces(stream, delimiter, encoding) if has_space_before_quote else stream
        source_encoding = "utf-8" if has_space_before_quote else encoding
        table, short_rows = _parse_csv_stream(source, preview, column_names, source_encoding)
    table = _select_patient_rows(table, short_rows, delimiter, note_callback)
    require_unique_column_names(table.column_names)
    _require_closed_quotes(table, delimiter)
    table = _unescape_table_formulas(table)
    table, decimal_comma_columns = normalize_number_separators(table, delimiter)

    data_lines = lines[preview.data_start_line_index :][:PREVIEW_ROW_COUNT]
    quoted_columns = _find_quoted_columns(data_lines, column_names, delimiter)
    dialect = CsvDialect(
        suffix=suffix,
        delimiter=delimiter,
        newline=header_line[len(header_line.rstrip("\r\n")) :] or "\n",
        encoding=encoding,
        byte_order_mark=has_byte_order_mark,
        quoted_header=all(cell.startswith('"') for cell in header_line.split(delimiter)[-2:]),
    )
    metadata_by_column = {
        name: ColumnMetadata(quoted=name in quoted_columns, decimal_comma=name in decimal_comma_columns)
        for name in table.column_names
        if name in quoted_columns or name in decimal_comma_columns
    }
    return FileMetadata(program="text", dialect=dialect, variables=metadata_by_column).attach_to_table(table)


def _validate_header(preview: _CsvPreview) -> list[str]:
    """Check the header and return the column names, with an empty last name if data rows end in a delimiter."""
    if not preview.header_and_data_rows:
        raise ScoehrError("a quotation mark in its first row is never closed")
    column_names = preview.header_and_data_rows[0]
    data_rows = [row for row in preview.header_and_data_rows[1:] if any(row)]
    if data_rows and all(len(row) == len(column_names) + 1 and not row[-1] for row in data_rows):
        column_names = [*column_names, ""]
    check_column_count(len(column_names))
    require_single_header_row(column_names, data_rows, preview.data_start_line_index)
    return column_names


def _read_preview_lines(stream: BinaryIO, encoding: str) -> list[str]:
    """Return the first lines of `stream`, reading at most `_MAX_PREVIEW_CHARACTERS` characters."""
    with io.TextIOWrapper(stream, encoding, newline="") as text_stream:
        preview_text = text_stream.read(_MAX_PREVIEW_CHARACTERS)
    lines = list(islice(io.StringIO(preview_text, newline=""), _MAX_PREVIEW_LINES))
    if len(preview_text) == _MAX_PREVIEW_CHARACTERS:
        del lines[-1]  # the last line may be truncated
        if not lines:
            raise ScoehrError(_OVERSIZED_CELL_MESSAGE)
    return lines


def _select_best_preview(lines: list[str], suffix: str) -> _CsvPreview:
    """Detect the delimiter. The default for `suffix` wins ties, and is used if no delimiter is plausible."""
    delimiters = dict.fromkeys([DEFAULT_DELIMITERS[suffix], *_CANDIDATE_DELIMITERS])
    previews = [_CsvPreview.from_lines(lines, delimiter) for delimiter in delimiters]
    plausible_previews = [preview for preview in previews if preview.delimiter_score[0]]
    # One name above code lists, such as `I10;E11.9`, is a single column and not a title above several columns.
    candidates = [preview for preview in plausible_previews if not preview.is_header_missing]
    if not candidates:
        candidates = [preview for preview in plausible_previews if preview.data_start_line_index == 1]
    return max(candidates, key=lambda preview: preview.delimiter_score, default=previews[0])


def _strip_initial_spaces(stream: BinaryIO, delimiter: str, encoding: str) -> BinaryIO:
    """Rewrite `stream` as UTF-8 without the spaces that follow delimiters.

    Arrow does not recognize a quotation mark after a space, as in `1, "Hartford, CT"`, and has no equivalent of the
    `skipinitialspace` option.
    """
    buffer = io.StringIO()
    rows = csv.reader(io.TextIOWrapper(stream, encoding, newline=""), delimiter=delimiter, skipinitialspace=True)
    csv.writer(buffer, delimiter=delimiter).writerows(rows)
    return io.BytesIO(buffer.getvalue().encode())


def _describe_row_width(row: pyarrow.csv.InvalidRow) -> str:
    return f"row {row.number} has {row.actual_columns} cells, but the header has {row.expected_columns}"


def _select_patient_rows(
    table: pa.Table, short_rows: _ShortRows, delimiter: str, note_callback: NoteCallback
) -> pa.Table:
    """Return the patient rows. Raise an error if one of `short_rows` is not a row of units or a footer."""
    for row_index, row in short_rows.items():
        cells = next(csv.reader([row.text], delimiter=delimiter))
        cells += [""] * table.num_columns
        padded_row = pa.table([[cell or None] for cell in cells[: table.num_columns]], schema=table.schema)
        table = pa.concat_tables([table.slice(0, row_index), padded_row, table.slice(row_index)])
    table = trim_cells(table)
    patient_indices = find_patient_rows(table, note_callback)
    for row_index, row in short_rows.items():
        if row_index in patient_indices:
            raise ScoehrError(_describe_row_width(row))
    return drop_unused_columns(select_rows(table, patient_indices))


def _parse_csv_stream(
    stream: BinaryIO, preview: _CsvPreview, column_names: list[str], encoding: str
) -> tuple[pa.Table, _ShortRows]:
    """Return the rows with one cell per column, and the short rows, which may be units or footers."""
    invalid_rows: list[pyarrow.csv.InvalidRow] = []
    short_rows: _ShortRows = {}
    ignored_count = 0

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        nonlocal ignored_count
        if _IGNORED_LINE_PATTERN.fullmatch(row.text.replace(preview.delimiter, "")):
            ignored_count += 1
            return "skip"
        invalid_rows.append(row)
        is_short = row.actual_columns < row.expected_columns and len(row.text) < csv.field_size_limit()
        if not is_short or len(short_rows) == MAX_LEADING_ROWS + MAX_FOOTER_ROWS:
            return "error"
        short_rows[row.number - preview.data_start_line_index - ignored_count - 1] = row
        return "skip"

    try:
        table = pyarrow.csv.read_csv(
            stream,
            # With threads, `InvalidRow.number` is not available.
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=_BLOCK_BYTES,
                skip_rows=preview.data_start_line_index,
                column_names=column_names,
                encoding=encoding,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=preview.delimiter, newlines_in_values=True, invalid_row_handler=handle_invalid_row
            ),
            pyarrow.csv.ConvertOptions(default_column_type=pa.string(), null_values=[""], strings_can_be_null=True),
        )
    except pa.ArrowInvalid as error:  # Arrow's message contains cell values and must not be shown
        if invalid_rows:
            raise ScoehrError(_describe_row_width(invalid_rows[0])) from None
        if "UTF8" in str(error):
            raise UnicodeError from None
        if "straddl" in str(error):
            raise ScoehrError(_OVERSIZED_CELL_MESSAGE) from None
        if len(preview.header_and_data_rows) == 1:
            raise EmptyTableError("it has no rows", preview.header_and_data_rows[0]) from None
        raise
    return table, short_rows


def _require_closed_quotes(table: pa.Table, delimiter: str) -> None:
    """Raise an error if a cell contains several complete rows.

    After an unbalanced quotation mark, the parser reads the following rows into one cell and reports no error.
    """
    delimiter_count = table.num_columns - 1
    if not delimiter_count:
        return
    escaped_delimiter = re.escape(delimiter).replace("\\\t", r"\t")
    cell_pattern = rf"[^{escaped_delimiter}\r\n]*"
    row_pattern = rf"[\r\n]+{cell_pattern}"
    row_pattern += (escaped_delimiter + cell_pattern) * min(delimiter_count, _UNCLOSED_QUOTE_DELIMITER_COUNT)
    if delimiter_count > _UNCLOSED_QUOTE_DELIMITER_COUNT:
        row_pattern += r"[^\r\n]*"
    embedded_rows_pattern = row_pattern * max(2, _UNCLOSED_QUOTE_DELIMITER_COUNT // delimiter_count)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if not may_contain_bytes(column, b"\r\n"):
            continue
        row_index = pc.index(match_regex(column, embedded_rows_pattern), True).as_py()
        if row_index >= 0:
            raise ScoehrError(f"a quotation mark in column {name!r}, data row {row_index + 1}, is never closed")


def _find_quoted_columns(lines: list[str], column_names: list[str], delimiter: str) -> set[str]:
    """Return the names of the columns whose cells are all quoted, even where quoting is not required."""
    split_lines = [line.rstrip("\r\n").split(delimiter) for line in lines]
    rows = [cells for cells in split_lines if len(cells) == len(column_names)]
    quoted_columns = set()
    for name, cells in zip(column_names, zip(*rows, strict=True), strict=False):
        non_missing_cells = [cell for cell in cells if cell not in ("", "NA")]
        if non_missing_cells and all(cell[0] == '"' and '"' not in cell[1:-1] for cell in non_missing_cells):
            quoted_columns.add(name)
    return quoted_columns


def _unescape_table_formulas(table: pa.Table) -> pa.Table:
    """Remove the apostrophe that the CSV writer puts before a formula, in cells and in column names."""
    columns = [
        map_distinct_values(column, _unescape_formulas) if may_contain_bytes(column, b"'") else column
        for column in table.columns
    ]
    return pa.table(columns, names=_unescape_formulas(pa.array(table.column_names, pa.string())).to_pylist())


def _unescape_formulas(values: pa.Array) -> pa.Array:
    return replace_in_matching_values(values, f"^'{FORMULA_PATTERN}", "^'", "")
