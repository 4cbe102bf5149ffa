"""Scan an .xlsx sheet's XML for what calamine cannot report: its extent before loading, and integers over 2**53."""

import re
from collections.abc import Iterator
from math import prod
from pathlib import PurePosixPath
from xml.etree import ElementTree
from zipfile import ZipFile

from xlsxwriter.utility import xl_cell_to_rowcol

from scoehr.common.limits import check_sheet_size, get_max_sheet_cells, require_table_fits_memory

WORKBOOK_MEMBER = "xl/workbook.xml"

_BLOCK_BYTES = 1 << 22
_OVERLAP_BYTES = 1 << 10
_DIMENSION_PATTERN = re.compile(rb'dimension ref="[A-Z]+\d+:([A-Z]+\d+)"')
_CELL_START_PATTERN = rb'[<:]c [^>]*?\br="([A-Z]{1,3})(\d+)"[^>]*(?<!/)>'
_NONEMPTY_CELL_PATTERN = re.compile(_CELL_START_PATTERN + rb"(?!</)")
_LONG_INTEGER_PATTERN = re.compile(_CELL_START_PATTERN + rb"<(?:\w+:)?v>(-?\d{16,38})</")


def _find_sheet_member(archive: ZipFile, sheet_name: str) -> str:
    sheets = ElementTree.fromstring(archive.read(WORKBOOK_MEMBER)).iterfind("{*}sheets/{*}sheet")
    attributes = next(sheet.attrib for sheet in sheets if sheet.get("name") == sheet_name)
    relationship_id = next(value for key, value in attributes.items() if key.endswith("}id"))
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = next(
        relationship.attrib["Target"] for relationship in relationships if relationship.get("Id") == relationship_id
    )
    return str(PurePosixPath("/xl") / target).removeprefix("/")


def _read_blocks(archive: ZipFile, sheet_name: str) -> Iterator[bytes]:
    """Yield the sheet's XML in blocks that overlap, so that every tag is whole in at least one."""
    with archive.open(_find_sheet_member(archive, sheet_name)) as stream:
        overlap = b""
        while block := stream.read(_BLOCK_BYTES):
            yield overlap + block
            overlap = block[-_OVERLAP_BYTES:]


def require_loadable_sheet(archive: ZipFile, sheet_name: str) -> None:
    """Raise an error if the sheet `sheet_name` of `archive` is too large to load.

    This must precede loading, because calamine aborts the process if an allocation fails.
    """
    shared_string_bytes = sum(member.file_size for member in archive.infolist() if "sharedStrings" in member.filename)
    require_table_fits_memory(shared_string_bytes + archive.getinfo(_find_sheet_member(archive, sheet_name)).file_size)
    # The declared dimension includes empty cells that have a style, so it can only show that the sheet is small.
    dimension = _DIMENSION_PATTERN.search(next(_read_blocks(archive, sheet_name), b""))
    if dimension and prod(index + 1 for index in xl_cell_to_rowcol(dimension[1].decode())) <= get_max_sheet_cells():
        return
    row_count = 0
    column_count = 0
    for block in _read_blocks(archive, sheet_name):
        cells = _NONEMPTY_CELL_PATTERN.findall(block)
        for column_letters in {column_letters for column_letters, _ in cells}:
            column_count = max(column_count, xl_cell_to_rowcol(f"{column_letters.decode()}1")[1] + 1)
        row_count = max([row_count, *(int(row_number) for _, row_number in cells[-1:])])
        check_sheet_size(sheet_name, row_count, column_count)


def read_long_integers(archive: ZipFile, sheet_name: str) -> dict[tuple[int, int], int]:
    """Return the integers of 16 or more digits in the sheet `sheet_name` of `archive`, by (row, column) index."""
    return {
        xl_cell_to_rowcol((column_letters + row_number).decode()): int(digits)
        for block in _read_blocks(archive, sheet_name)
        for column_letters, row_number, digits in _LONG_INTEGER_PATTERN.findall(block)
    }
