"""Size limits for input tables. Each is far above realistic use, and is checked before long-running work."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from rich.filesize import decimal

from scoehr.common.errors import ScoehrError

MAX_COLUMN_COUNT = 10_000
MAX_CARDINALITY = 50_000
"""The maximum number of distinct values in a categorical or code column."""
MAX_CELL_BYTES = 1_000_000
MAX_SHEET_CELLS = 100_000_000
"""The maximum area of the bounding box of a sheet's values. The workbook reader allocates every cell in it."""

_BYTES_PER_SHEET_CELL = 128
_CGROUP_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def get_memory_limit() -> int:
    """Return the smallest of the physical memory, the container's limit and the address space limit, in bytes."""
    if sys.platform == "win32":  # allocation raises MemoryError there, because memory is not overcommitted
        return sys.maxsize
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    for path in _CGROUP_LIMIT_FILES:
        with suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)


def describe_memory_limit() -> str:
    """Return a noun phrase that states the memory limit, for error messages."""
    return f"the memory limit of {decimal(get_memory_limit())}"


def get_max_table_bytes() -> int:
    """Return the largest uncompressed size of a table. Parsing holds a second copy of it."""
    return get_memory_limit() // 2


def require_table_fits_memory(byte_count: int) -> None:
    """Raise an error if a table's uncompressed `byte_count` exceeds `get_max_table_bytes()`."""
    if byte_count > get_max_table_bytes():
        raise ScoehrError(
            f"its uncompressed size is over the limit of {decimal(get_max_table_bytes())}, which is half of "
            f"{describe_memory_limit()}. Use fewer rows or columns, or a machine with more memory"
        )


def get_max_sheet_cells() -> int:
    """Return `MAX_SHEET_CELLS`, or the number of cells that fit in memory if that is smaller."""
    return min(MAX_SHEET_CELLS, get_memory_limit() // _BYTES_PER_SHEET_CELL)


def check_sheet_size(sheet_name: str, row_count: int, column_count: int) -> None:
    """Raise an error if `row_count` times `column_count` exceeds the cell limit. The message names `sheet_name`."""
    if row_count * column_count > get_max_sheet_cells():
        raise ScoehrError(
            f"sheet {sheet_name!r} spans {row_count:,} rows and {column_count:,} columns, and the limit is "
            f"{get_max_sheet_cells():,} cells. Delete any stray cell outside the table, or save the table as CSV"
        )


def check_column_count(column_count: int) -> None:
    """Raise an error if `column_count` exceeds `MAX_COLUMN_COUNT`."""
    if column_count > MAX_COLUMN_COUNT:
        raise ScoehrError(
            f"The table has {column_count:,} columns, and the limit is {MAX_COLUMN_COUNT:,}. "
            "If they are code indicators, group the codes or list them in one cell per row (`scoehr prepare codes`)."
        )


def check_cardinality(level_count: int) -> None:
    """Raise an error if a column's `level_count` exceeds `MAX_CARDINALITY`."""
    if level_count > MAX_CARDINALITY:
        raise ScoehrError(
            f"it has {level_count:,} levels, and the limit is {MAX_CARDINALITY:,}. "
            "Group the levels, or set the column's kind to `text`"
        )


def check_cell_sizes(column: pa.ChunkedArray) -> None:
    """Raise an error if a string or binary cell of `column` exceeds `MAX_CELL_BYTES`."""
    if column.type not in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return
    if column.nbytes > MAX_CELL_BYTES:
        row_index = pc.index(pc.greater(pc.binary_length(column), MAX_CELL_BYTES), True).as_py()
        if row_index >= 0:
            raise ScoehrError(f"data row {row_index + 1} is over the limit of {MAX_CELL_BYTES:,} bytes for a cell")
