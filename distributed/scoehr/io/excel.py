"""Read and write spreadsheet workbooks. Cell types are preserved, so text never becomes a number or a formula."""

import io
import re
import traceback
from collections.abc import Callable, Collection, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from math import isfinite
from pathlib import Path
from typing import Any, BinaryIO
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile, is_zipfile

import pyarrow as pa
import pyarrow.compute as pc
import xlsxwriter
from python_calamine import CalamineError, CalamineWorkbook, PasswordError, SheetTypeEnum, SheetVisibleEnum
from xlsxwriter.exceptions import FileCreateError

from scoehr.common.errors import ScoehrError
from scoehr.common.limits import check_column_count, check_sheet_size
from scoehr.common.parsed_column import get_value_dtype, is_string_dtype
from scoehr.io import xlsx_xml
from scoehr.io.dataframes import require_unique_column_names
from scoehr.io.decimal_separators import normalize_number_separators
from scoehr.io.empty_table import EmptyTableError
from scoehr.io.file_metadata import ColumnMetadata, FileMetadata
from scoehr.io.header_detection import (
    PREVIEW_ROW_COUNT,
    drop_unused_columns,
    find_header_index,
    find_patient_rows,
    report_skipped_preamble,
    require_single_header_row,
    trim_cells,
)
from scoehr.io.pandas_types import build_integer_array
from scoehr.io.read_notes import NoteCallback
from scoehr.io.sheet_selection import Sheet, select_database_sheets, select_sheet
from scoehr.io.string_columns import has_significant_trailing_zeros, is_mixed_numeric_text, may_contain_bytes

_MAX_CELL_CHARACTERS = 32_767
_TEMPORAL_NUMBER_FORMATS = {
    date: "yyyy-mm-dd",
    datetime: "yyyy-mm-dd hh:mm:ss",
    time: "hh:mm:ss",
    timedelta: "[h]:mm:ss",
}
_NUMBER_PATTERN = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?|-?\d(\.\d+)?e[-+]\d+")
_TRAILING_ZERO_PATTERN = re.compile(r"\.\d*0$")
_TIMESTAMP_PATTERN = re.compile(r"\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d)?")
_MAX_TIME_ERROR_MILLISECONDS = 50
_LONG_INTEGER_THRESHOLD = 10**15
"""Spreadsheet programs store 15 significant digits."""
_MAX_EXACT_FLOAT_INTEGER = 2.0**53
_EPOCH_YEAR = 1900
"""Only dates after this year are written as dates, because earlier serial numbers are not portable."""
_ZIP64_THRESHOLD_BYTES = 1 << 28
_WRITE_BATCH_ROWS = 4096
_MIN_COLUMN_WIDTH = 10
_MIN_TEMPORAL_COLUMN_WIDTH = 20


def read_excel_table(file: BinaryIO, sheet_name: str | None, note_callback: NoteCallback) -> pa.Table:
    """Read the patient table from a workbook.

    Args:
        file: The workbook, in any format that calamine supports.
        sheet_name: The sheet to read, or None to select it automatically.
        note_callback: Receives a note for the selected sheet and for each kind of skipped row.

    Raises:
        ScoehrError: If the workbook is encrypted, exceeds a limit, or has no unambiguous table.
        OSError: If the file is corrupt.
    """
    try:
        workbook = CalamineWorkbook.from_filelike(file)
        xlsx_archive = _open_xlsx_archive(file)
        sheet = select_sheet(workbook, sheet_name, partial(_load_sheet, workbook, xlsx_archive), note_callback)
        if xlsx_archive:
            _restore_long_integers(sheet, xlsx_archive)
    except PasswordError:
        raise ScoehrError("it is password-protected. Save a copy without a password") from None
    except (CalamineError, BadZipFile, ParseError):
        raise OSError from None
    check_column_count(len(sheet.column_names))
    require_single_header_row(sheet.header, sheet.preview_rows, sheet.header_row_number)
    report_skipped_preamble(sheet.preamble_rows, note_callback)
    columns = list(zip(*sheet.data_rows, strict=True))
    table, mixed_columns = _build_table(sheet.header, columns)
    patient_indices = find_patient_rows(table, note_callback).tolist()
    if len(patient_indices) < len(table):  # infer the types again without the labels of skipped rows
        columns = [tuple(column[index] for index in patient_indices) for column in columns]
        table, mixed_columns = _build_table(sheet.header, columns)
    converted_columns = _parse_decimal_commas(table, columns)
    if converted_columns is not None:
        table, mixed_columns = _build_table(sheet.header, converted_columns)
    metadata_by_column = {name: ColumnMetadata(mixed=True) for name in mixed_columns}
    return FileMetadata(program="excel", variables=metadata_by_column).attach_to_table(drop_unused_columns(table))


def classify_database_sheets(file: BinaryIO) -> dict[str, bool]:
    """Return whether each sheet of the workbook `file` is a table if it has several tables, and otherwise nothing.

    Raises:
        OSError: If the file is corrupt or encrypted.
    """
    try:
        workbook = CalamineWorkbook.from_filelike(file)
        worksheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        visible_names = [sheet.name for sheet in worksheets if sheet.visible == SheetVisibleEnum.Visible]
        if len(visible_names) < 2:
            return {}
        sheets = map(partial(_load_sheet, workbook, _open_xlsx_archive(file)), visible_names)
        table_names = {sheet.name for sheet in select_database_sheets(list(filter(None, sheets)))}
    except (CalamineError, BadZipFile, ParseError):
        raise OSError from None
    return {sheet.name: sheet.name in table_names for sheet in worksheets} if table_names else {}


def _open_xlsx_archive(file: BinaryIO) -> ZipFile | None:
    archive = ZipFile(file) if is_zipfile(file) else None
    return archive if archive and xlsx_xml.WORKBOOK_MEMBER in archive.namelist() else None


def _load_sheet(workbook: CalamineWorkbook, xlsx_archive: ZipFile | None, name: str) -> Sheet | None:
    """Load the sheet `name` and locate its header. Return None if the sheet is empty."""
    if xlsx_archive:
        xlsx_xml.require_loadable_sheet(xlsx_archive, name)
    worksheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
    check_sheet_size(name, worksheet.height, worksheet.width)
    if worksheet.start is None or not worksheet.height:
        return None
    first_row_index, first_column_index = worksheet.start
    rows = worksheet.to_python()
    preview_rows = [[_format_cell(cell).strip() for cell in row] for row in rows[:PREVIEW_ROW_COUNT]]
    header_index = find_header_index(preview_rows)
    # In a single column, an empty cell is a missing value.
    data_indices = [
        index
        for index in range(header_index + 1, len(rows))
        if worksheet.width == 1 or rows[index].count("") < worksheet.width
    ]
    return Sheet(
        name=name,
        preamble_rows=preview_rows[:header_index],
        header=preview_rows[header_index],
        header_row_number=first_row_index + header_index + 1,
        preview_rows=preview_rows[header_index + 1 :],
        data_rows=[rows[index] for index in data_indices],
        row_indices=[first_row_index + index for index in data_indices],
        first_column_index=first_column_index,
    )


def _restore_long_integers(sheet: Sheet, archive: ZipFile) -> None:
    """Replace each float that calamine rounded with the integer in the file."""
    if any(type(cell) is float and abs(cell) >= _LONG_INTEGER_THRESHOLD for row in sheet.data_rows for cell in row):
        rows_by_index = dict(zip(sheet.row_indices, sheet.data_rows, strict=True))
        for (row_index, column_index), value in xlsx_xml.read_long_integers(archive, sheet.name).items():
            cell_index = column_index - sheet.first_column_index
            if row_index in rows_by_index and type(rows_by_index[row_index][cell_index]) is float:
                rows_by_index[row_index][cell_index] = value


def _build_table(header: list[str], columns: Sequence[Sequence[Any]]) -> tuple[pa.Table, list[str]]:
    """Return the table, and the names of its columns that have cells of several types."""
    if not columns or not columns[0]:
        raise EmptyTableError("it has no rows", header)
    arrays, mixed_flags = zip(*map(_build_column, columns), strict=True)
    table = trim_cells(pa.table(list(arrays), names=header))
    return table, [
        name for name, has_mixed_types in zip(table.column_names, mixed_flags, strict=True) if has_mixed_types
    ]


def _parse_decimal_commas(table: pa.Table, columns: Sequence[Sequence[Any]]) -> list[Sequence[Any]] | None:
    """Return `columns` with text cells such as `71,5` and `1,234.5` as numbers, or None if there are none."""
    column_indices = [
        column_index
        for column_index, column in enumerate(table.columns)
        if column.type == pa.string() and may_contain_bytes(column, b",")
    ]
    if not column_indices:
        return None
    text_columns = [
        pc.if_else([isinstance(cell, str) for cell in columns[column_index]], table.column(column_index), None)
        for column_index in column_indices
    ]
    names = [table.column_names[column_index] for column_index in column_indices]
    require_unique_column_names(drop_unused_columns(table).column_names)
    normalized_table, _ = normalize_number_separators(pa.table(text_columns, names=names), delimiter=None)
    converted_columns = list(columns)
    is_converted = False
    for column_index, text_column, normalized_column in zip(
        column_indices, text_columns, normalized_table.columns, strict=True
    ):
        if not normalized_column.equals(text_column):
            is_converted = True
            converted_columns[column_index] = [
                cell if text is None else _parse_number(text)
                for cell, text in zip(columns[column_index], normalized_column.to_pylist(), strict=True)
            ]
    return converted_columns if is_converted else None


def _parse_number(text: str) -> float | str:
    """Return `text` as a float if it is a plain number, and otherwise unchanged."""
    return float(text) if _NUMBER_PATTERN.fullmatch(text) else text


def _format_cell(cell: Any) -> str:
    if isinstance(cell, float):
        return f"{cell:.15g}"
    return cell.isoformat(" ", "seconds") if isinstance(cell, datetime) else str(cell)


def _build_column(cells: Sequence[Any]) -> tuple[pa.Array, bool]:
    """Return `cells` as an array of their common type, or else of strings, and whether their types were mixed."""
    cells = [None if isinstance(cell, str) and not cell.strip() else cell for cell in cells]
    cell_types = set(map(type, cells)) - {type(None)}
    if cell_types >= {date, datetime}:  # calamine returns a midnight timestamp as a date
        cells = [datetime.combine(cell, time()) if type(cell) is date else cell for cell in cells]
        cell_types.remove(date)
    if cell_types and cell_types <= {int, float}:
        if int in cell_types and all(cell is None or cell % 1 == 0 for cell in cells):
            return build_integer_array([None if cell is None else int(cell) for cell in cells]), False
        numbers = pa.array([cell and float(cell) for cell in cells] if int in cell_types else cells, pa.float64())
        is_exact = pc.less(pc.abs(numbers), _MAX_EXACT_FLOAT_INTEGER)
        is_integral = pc.all(pc.and_(pc.equal(numbers, pc.floor(numbers)), is_exact)).as_py()
        return numbers.cast(pa.int64()) if is_integral else numbers, False
    if cell_types == {datetime}:
        return _round_timestamps(pa.array(cells)), False
    if len(cell_types) == 1:
        return pa.array(cells), False
    return pa.array([cell if cell is None else _format_cell(cell) for cell in cells], pa.string()), bool(cell_types)


def _round_timestamps(timestamps: pa.Array) -> pa.Array:
    """Return `timestamps` to the second, or to the millisecond if their fractions are more than rounding errors.

    A spreadsheet stores a time as a fraction of a day, which an export may have cut to a few decimals.
    """
    rounded_timestamps = pc.round_temporal(timestamps, unit="second")
    max_error_milliseconds = pc.max(pc.abs(pc.milliseconds_between(rounded_timestamps, timestamps))).as_py()
    if max_error_milliseconds <= _MAX_TIME_ERROR_MILLISECONDS or not pc.max(pc.second(rounded_timestamps)).as_py():
        return rounded_timestamps.cast(pa.timestamp("s"))
    return pc.round_temporal(timestamps, unit="millisecond").cast(pa.timestamp("ms"))


def write_excel_table(table: pa.Table, path: Path) -> None:
    """Write `table` to `path` as an .xlsx workbook with one sheet."""
    write_excel_sheets([(None, table)], path)


def write_excel_sheets(sheets: Collection[tuple[str | None, pa.Table]], path: Path) -> None:
    """Write `sheets`, pairs of a sheet name (None for the default) and a table, to `path` as an .xlsx workbook."""
    # XlsxWriter leaves its archive open if a write to it fails, so the archive is built in memory.
    archive = io.BytesIO()
    try:
        _write_workbook(sheets, archive, path.parent)
    except FileCreateError as error:  # it wraps the OSError of a temporary file
        traceback.clear_frames(error.args[0].__traceback__)  # closes the ZipFile before its buffer is collected
        raise error.args[0] from None
    path.write_bytes(archive.getbuffer())


def _write_workbook(
    sheets: Collection[tuple[str | None, pa.Table]], archive: BinaryIO, temporary_directory: Path
) -> None:
    options = {"constant_memory": True, "remove_timezone": True, "tmpdir": temporary_directory}
    with xlsxwriter.Workbook(archive, options) as workbook:
        workbook.set_properties({"created": datetime(2000, 1, 1)})  # a fixed timestamp makes the output reproducible
        if max(table.nbytes for _, table in sheets) > _ZIP64_THRESHOLD_BYTES:
            workbook.use_zip64()
        cell_formats: dict[type, Any] = {
            temporal_type: workbook.add_format({"num_format": format_string})
            for temporal_type, format_string in _TEMPORAL_NUMBER_FORMATS.items()
        }
        for sheet_name, table in sheets:
            _write_sheet(workbook.add_worksheet(sheet_name), table, cell_formats)


def _write_sheet(sheet: Any, table: pa.Table, cell_formats: dict[type, Any]) -> None:
    file_metadata = FileMetadata.from_arrow_schema(table.schema)
    cell_parsers = [_get_cell_parser(table[name], file_metadata, name) for name in table.column_names]
    sheet.freeze_panes(1, 0)
    for column_index, field in enumerate(table.schema):
        min_width = _MIN_TEMPORAL_COLUMN_WIDTH if pa.types.is_temporal(field.type) else _MIN_COLUMN_WIDTH
        sheet.set_column(column_index, column_index, max(len(field.name) + 2, min_width))
        sheet.write_string(0, column_index, field.name)
    row_index = 0
    for batch in table.to_batches(_WRITE_BATCH_ROWS):
        for cells in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            row_index += 1
            for column_index, cell in enumerate(cells):
                if cell is not None:
                    parse_cell = cell_parsers[column_index]
                    value = parse_cell(cell) if parse_cell else cell
                    _write_cell(sheet, row_index, column_index, value, cell_formats)


def _get_cell_parser(column: pa.ChunkedArray, file_metadata: FileMetadata, name: str) -> Callable[[str], Any] | None:
    """Return the function that restores the numbers and dates in a text column, or None if it is plain text."""
    if not is_string_dtype(get_value_dtype(column.type)):
        return None
    values = column.cast(pa.string()).unique().drop_null()
    if file_metadata.get_column_metadata(name).mixed or (
        file_metadata.program == "text" and is_mixed_numeric_text(values)
    ):
        return partial(_parse_cell, keep_trailing_zeros=has_significant_trailing_zeros(values))
    return None


def _parse_cell(cell: str, keep_trailing_zeros: bool) -> Any:
    if _NUMBER_PATTERN.fullmatch(cell) and not (keep_trailing_zeros and _TRAILING_ZERO_PATTERN.search(cell)):
        return float(cell)
    if timestamp_match := _TIMESTAMP_PATTERN.fullmatch(cell):
        has_time = bool(timestamp_match[1])
        return datetime.fromisoformat(cell) if has_time else date.fromisoformat(cell)
    return cell


def _write_cell(sheet: Any, row_index: int, column_index: int, cell: Any, cell_formats: dict[type, Any]) -> None:
    """Write one cell. A value that a spreadsheet would alter, such as a 16-digit integer, is written as text."""
    if isinstance(cell, bool):
        sheet.write_boolean(row_index, column_index, cell)
    elif isinstance(cell, float) or (
        isinstance(cell, int | Decimal) and -_LONG_INTEGER_THRESHOLD < cell < _LONG_INTEGER_THRESHOLD
    ):
        if isfinite(cell):
            sheet.write_number(row_index, column_index, cell)
    elif isinstance(cell, date | time | timedelta) and (not isinstance(cell, date) or cell.year > _EPOCH_YEAR):
        temporal_type = next(base for base in (datetime, date, time, timedelta) if isinstance(cell, base))
        sheet.write_datetime(row_index, column_index, cell, cell_formats[temporal_type])
    elif len(text := _format_cell(cell)) <= _MAX_CELL_CHARACTERS:
        sheet.write_string(row_index, column_index, text)
    else:
        raise ScoehrError(
            f"The cell in data row {row_index}, column {column_index + 1} exceeds the spreadsheet limit of "
            f"{_MAX_CELL_CHARACTERS:,} characters. Write CSV or Parquet."
        )
