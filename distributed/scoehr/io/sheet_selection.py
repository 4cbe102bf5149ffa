"""Select the workbook sheet that contains the patient table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from scoehr.common.errors import ScoehrError
from scoehr.io.read_notes import NoteCallback

_MIN_TABLE_ROWS = 20
"""A sheet with fewer rows is classified as notes, unless it resembles the largest sheet in its header or size."""


@dataclass(frozen=True)
class Sheet:
    """The cells of one worksheet, split at its header."""

    name: str
    preamble_rows: list[list[str]]
    """The rows above the header, as text."""
    header: list[str]
    header_row_number: int
    """The header's row number in the sheet."""
    preview_rows: list[list[str]]
    """The first rows below the header, as text."""
    data_rows: list[list[Any]]
    """The rows below the header that are not empty."""
    row_indices: list[int]
    """The index in the sheet of each of `data_rows`."""
    first_column_index: int
    """The index in the sheet of the first nonempty column."""

    @property
    def column_names(self) -> set[str]:
        return {name.casefold() for name in self.header if name}

    @property
    def cell_count(self) -> int:
        return (len(self.data_rows) + 1) * len(self.column_names)


def select_sheet(
    workbook: CalamineWorkbook,
    sheet_name: str | None,
    load_sheet: Callable[[str], Sheet | None],
    note_callback: NoteCallback,
) -> Sheet:
    """Return the requested sheet, or else the only visible sheet that can be the patient table.

    Args:
        workbook: The open workbook.
        sheet_name: The sheet to return, or None to select it automatically.
        load_sheet: Loads a sheet by name, and returns None if it is empty.
        note_callback: Receives a note that names the sheet, if it was selected automatically among several.

    Raises:
        ScoehrError: If the sheet does not exist or is empty, or if several sheets can be the patient table.
    """
    worksheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    all_names = [sheet.name for sheet in worksheets]
    if sheet_name is not None and sheet_name not in all_names:
        raise ScoehrError(f"it has no sheet {sheet_name!r}. Its sheets are {_format_names(all_names)}")
    visible_names = [sheet.name for sheet in worksheets if sheet.visible == SheetVisibleEnum.Visible]
    sheets = [sheet for sheet in map(load_sheet, visible_names if sheet_name is None else [sheet_name]) if sheet]
    if not sheets:
        raise ScoehrError("it is empty" if sheet_name is None else f"sheet {sheet_name!r} is empty")
    candidates = _exclude_data_dictionaries(sheets)
    largest_sheet = max(candidates, key=lambda sheet: sheet.cell_count)
    for other_sheet in candidates:
        if other_sheet is not largest_sheet and _is_alternative_table(other_sheet, largest_sheet):
            raise ScoehrError(
                f"sheets {largest_sheet.name!r} and {other_sheet.name!r} both contain a table. "
                "Select one with --sheet (sheet= in Python), or combine them in one sheet"
            )
    if sheet_name is None and len(all_names) > 1:
        other_names = _format_names([name for name in all_names if name != largest_sheet.name])
        note_callback(
            f"read sheet {largest_sheet.name!r} and not {other_names}. Select another with --sheet (sheet= in Python)"
        )
    return largest_sheet


def select_database_sheets(sheets: Sequence[Sheet]) -> list[Sheet]:
    """Return the tables among the nonempty `sheets` if they form a database, and otherwise an empty list.

    They do if `select_sheet` cannot select one, and they are not parts of one table with the same columns.
    """
    candidates = _exclude_data_dictionaries(sheets)
    if len({frozenset(sheet.column_names) for sheet in candidates}) < 2:
        return []
    largest_sheet = max(candidates, key=lambda sheet: sheet.cell_count)
    is_ambiguous = any(
        _is_alternative_table(sheet, largest_sheet) for sheet in candidates if sheet is not largest_sheet
    )
    return candidates if is_ambiguous else []


def _exclude_data_dictionaries(sheets: Sequence[Sheet]) -> list[Sheet]:
    tables = [sheet for sheet in sheets if not any(_is_data_dictionary(sheet, other_sheet) for other_sheet in sheets)]
    return tables or list(sheets)


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))


def _is_data_dictionary(sheet: Sheet, described_sheet: Sheet) -> bool:
    """Return whether the first three columns of `sheet` list most of the column names of `described_sheet`."""
    cells = {cell.strip().casefold() for row in sheet.data_rows for cell in row[:3] if isinstance(cell, str)}
    is_table = len(described_sheet.column_names) > 1 and len(described_sheet.data_rows) >= _MIN_TABLE_ROWS
    lists_names = 2 * len(cells & described_sheet.column_names) > len(described_sheet.column_names)
    return is_table and not _has_same_header(sheet, described_sheet) and lists_names


def _has_same_header(first_sheet: Sheet, second_sheet: Sheet) -> bool:
    shared_count = len(first_sheet.column_names & second_sheet.column_names)
    return 2 * shared_count > max(len(first_sheet.column_names), len(second_sheet.column_names))


def _is_alternative_table(sheet: Sheet, largest_sheet: Sheet) -> bool:
    """Return whether `sheet` could be the patient table, or a part of it, although `largest_sheet` is larger."""
    if _has_same_header(sheet, largest_sheet) or 2 * sheet.cell_count > largest_sheet.cell_count:
        return True
    column_count = len(sheet.column_names)
    has_unique_keys = len({str(row[0]) for row in sheet.data_rows}) == len(sheet.data_rows)
    is_code_list = column_count == 2 < len(largest_sheet.column_names) and has_unique_keys
    return len(sheet.data_rows) >= _MIN_TABLE_ROWS and column_count >= 2 and not is_code_list
