"""Direct access to the rows of a SAS transport file, in which pyreadstat cannot read or write special missing values.

A missing number is stored as `.`, a letter or `_`, followed by zero bytes.
"""

import errno
import re
import string
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyreadstat

_DATA_HEADER_PATTERN = re.compile(rb"HEADER RECORD\*{7}OBS(V8|  )   HEADER RECORD!{7}.{32}", re.DOTALL)
_MISSING_TAG_BYTES = np.frombuffer(f"{string.ascii_uppercase}_".encode(), np.uint8)


def _get_column_views(content: np.ndarray, column_widths: Mapping[str, int], row_count: int) -> dict[str, np.ndarray]:
    """Return a view of each column's bytes, with shape (row_count, width). Raise OSError if rows are missing."""
    header = _DATA_HEADER_PATTERN.search(content.data)
    row_bytes = sum(column_widths.values())
    if header is None or len(content) < header.end() + row_count * row_bytes:
        raise OSError(errno.ENOSPC, "the transport file is incomplete")
    rows = content[header.end() :][: row_count * row_bytes].reshape(row_count, row_bytes)
    return dict(zip(column_widths, np.split(rows, np.cumsum(list(column_widths.values()))[:-1], axis=1), strict=True))


def read_missing_tags(content: bytes, column_widths: Mapping[str, int], row_count: int) -> dict[str, np.ndarray]:
    """Read the special missing values of a transport file.

    Args:
        content: The bytes of the file.
        column_widths: The storage width of each column in bytes, in file order.
        row_count: The number of rows.

    Returns:
        For each column that has special missing values, the tag letter or the empty string, shape (row_count,).
    """
    tags_by_column = {}
    for name, cells in _get_column_views(np.frombuffer(content, np.uint8), column_widths, row_count).items():
        is_tagged = np.isin(cells[:, :1], _MISSING_TAG_BYTES).any(axis=1) & ~cells[:, 1:].any(axis=1)
        if is_tagged.any():
            tags_by_column[name] = np.where(is_tagged, cells[:, 0], 0).astype(np.uint8).view("S1").astype(str)
    return tags_by_column


def finalize_xport_file(path: Path, row_count: int, tags_by_column: Mapping[str, np.ndarray]) -> None:
    """Verify that pyreadstat wrote every row, which it does not check, and write the special missing values.

    Args:
        path: The transport file, which is modified.
        row_count: The expected number of rows.
        tags_by_column: For each column with special missing values, the tag letter or the empty string, shape
            (row_count,).

    Raises:
        OSError: With `errno.ENOSPC`, if the file is truncated.
    """
    try:
        column_widths = pyreadstat.read_xport(path, metadataonly=True)[1].variable_storage_width
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError):
        raise OSError(errno.ENOSPC, "the transport file's header is incomplete") from None
    content = np.memmap(path, np.uint8, "r+")
    columns = _get_column_views(content, column_widths, row_count)
    for name, missing_tags in tags_by_column.items():
        is_tagged = missing_tags != ""
        columns[name][is_tagged, 0] = missing_tags[is_tagged].astype("S1").view(np.uint8)
    content.flush()
