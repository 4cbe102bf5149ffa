"""Read SAS, SPSS and Stata files with pyreadstat, including variable labels, value labels and display formats."""

import codecs
import sys
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyreadstat

from scoehr.common.errors import ScoehrError
from scoehr.common.limits import check_column_count
from scoehr.common.parsed_column import is_string_dtype
from scoehr.io import special_missing, xport_bytes
from scoehr.io.file_metadata import ColumnMetadata, FileMetadata, FormatFamily
from scoehr.io.readstat_dates import decode_temporal_values, get_time_scale
from scoehr.io.string_columns import normalize_text_column

FORMAT_FAMILIES_BY_SUFFIX: dict[str, FormatFamily] = {
    ".sas7bdat": "sas",
    ".xpt": "sas",
    ".sav": "spss",
    ".zsav": "spss",
    ".dta": "stata",
}

_READERS_BY_SUFFIX: dict[str, Any] = {
    ".sas7bdat": pyreadstat.read_sas7bdat,
    ".xpt": pyreadstat.read_xport,
    ".sav": pyreadstat.read_sav,
    ".zsav": pyreadstat.read_sav,
    ".dta": pyreadstat.read_dta,
}
_ARROW_TYPES_BY_STORAGE_TYPE = {"int8": pa.int8(), "int16": pa.int16(), "int32": pa.int32(), "float": pa.float32()}
_ICONV_NAMES_BY_CODEC = {"mac-roman": "macintosh", "utf-8-sig": "utf-8"}
"""The codecs whose iconv name is not their canonical Python name with hyphens for underscores."""
READSTAT_ERRORS = (pyreadstat.ReadstatError, pyreadstat.PyreadstatError)


def read_statistical_file(file: BinaryIO, suffix: str, encoding: str | None) -> pa.Table:
    """Read a SAS, SPSS or Stata file, and attach its labels and formats as `FileMetadata`.

    Args:
        file: The open file.
        suffix: The file suffix, a key of `FORMAT_FAMILIES_BY_SUFFIX`.
        encoding: A Python codec name that overrides the encoding that the file declares, or None.

    Raises:
        ScoehrError: If ReadStat does not support the encoding.
        UnicodeError: If a string cannot be decoded.
        OSError: If the file is corrupt.
    """
    format_family = FORMAT_FAMILIES_BY_SUFFIX[suffix]
    options: dict[str, Any] = {"encoding": _get_iconv_name(encoding) if encoding else None}
    if suffix != ".xpt":
        options["user_missing"] = True  # keep codes such as "9 = refused" as levels instead of nulls
    try:
        cells_by_column, readstat_metadata = _READERS_BY_SUFFIX[suffix](
            file, output_format="dict", disable_datetime_conversion=True, **options
        )
    except READSTAT_ERRORS as error:
        if "character set" in str(error):
            raise ScoehrError(
                f"ReadStat does not support the encoding {encoding or 'that it declares'}. "
                "Specify another with --encoding (encoding= in Python), such as cp1252"
            ) from None
        if "encoding" in str(error):
            raise UnicodeError from None
        raise OSError from None
    check_column_count(len(cells_by_column))
    tags_by_column = _extract_missing_tags(cells_by_column, readstat_metadata)
    if suffix == ".xpt" and cells_by_column:
        file.seek(0)
        row_count = len(cells_by_column[readstat_metadata.column_names[0]])
        tags_by_column = xport_bytes.read_missing_tags(file.read(), readstat_metadata.variable_storage_width, row_count)
    columns = {}
    metadata_by_column = {}
    for name in readstat_metadata.column_names:
        column, missing_codes = _read_column(cells_by_column.pop(name), name, readstat_metadata, format_family)
        column_tags = None if is_string_dtype(column.type) else tags_by_column.get(name)
        metadata_by_column[name] = _build_column_metadata(name, column, readstat_metadata, column_tags, missing_codes)
        if missing_codes is not None:
            missing_labels = pa.array(map(special_missing.format_missing_code, missing_codes.to_pylist()), pa.string())
            column = special_missing.merge_missing_labels(column, missing_labels)
        columns[name] = column if column_tags is None else special_missing.merge_missing_tags(column, column_tags)
    return FileMetadata(program=format_family, variables=metadata_by_column).attach_to_table(pa.table(columns))


def _get_iconv_name(encoding: str) -> str:
    """Convert a Python codec name to an iconv name for ReadStat. iconv lacks aliases such as `latin-1`."""
    codec_name = codecs.lookup(encoding).name
    return _ICONV_NAMES_BY_CODEC.get(codec_name, codec_name.replace("_", "-"))


def _extract_missing_tags(cells_by_column: dict[str, Any], readstat_metadata: Any) -> dict[str, np.ndarray]:
    """Replace the special missing values in `cells_by_column` with None, and return each column's tag letters."""
    tags_by_column = {}
    for name in readstat_metadata.missing_user_values:
        tags_by_column[name] = np.array([cell if isinstance(cell, str) else "" for cell in cells_by_column[name]])
        cells_by_column[name] = [None if isinstance(cell, str) else cell for cell in cells_by_column[name]]
    return tags_by_column


def _read_column(
    cells: Any, name: str, readstat_metadata: Any, format_family: FormatFamily
) -> tuple[pa.ChunkedArray, pa.Array | None]:
    """Return the column and, for dates or times that have any, each row's user-missing code or null."""
    storage_type = readstat_metadata.readstat_variable_types[name]
    if storage_type == "string":
        column = normalize_text_column(pa.chunked_array([pa.array(cells, pa.string(), from_pandas=True)]))
        return pc.if_else(pc.equal(column, ""), None, column), None
    column = pa.chunked_array([pa.array(cells, from_pandas=True)]).cast(
        _ARROW_TYPES_BY_STORAGE_TYPE.get(storage_type, pa.float64())
    )
    time_scale = get_time_scale(format_family, readstat_metadata.original_variable_types.get(name))
    if time_scale is None:
        return column, None
    numbers = column.cast(pa.float64()).to_numpy()
    is_missing_code = np.zeros(len(numbers), bool)
    for bounds in readstat_metadata.missing_ranges.get(name, []):  # a code such as -99 is not a date in 1582
        is_missing_code |= (bounds["lo"] <= numbers) & (numbers <= bounds["hi"])
    temporal_values = decode_temporal_values(np.where(is_missing_code, np.nan, numbers), format_family, time_scale)
    # A duration has no text form that differs from a code's, so it stays a number of seconds.
    if temporal_values is None or (is_missing_code.any() and pa.types.is_duration(temporal_values.type)):
        return column, None
    missing_codes = pa.array(numbers, mask=~is_missing_code) if is_missing_code.any() else None
    return pa.chunked_array([temporal_values]), missing_codes


def _build_column_metadata(
    name: str,
    column: pa.ChunkedArray,
    readstat_metadata: Any,
    missing_tags: np.ndarray | None,
    missing_codes: pa.Array | None,
) -> ColumnMetadata:
    """Return the metadata of the column `name`, with value labels only for the values and tags that occur in it."""
    if missing_codes is not None:
        column = pa.chunked_array([missing_codes])
    range_bounds = [] if pa.types.is_temporal(column.type) else readstat_metadata.missing_ranges.get(name, [])
    missing_ranges = [(_clip_to_finite(bounds["lo"]), _clip_to_finite(bounds["hi"])) for bounds in range_bounds]
    value_labels = readstat_metadata.variable_value_labels.get(name, {})
    observed_values = column.unique().drop_null().to_pylist() if value_labels else []
    observed_tags = [] if missing_tags is None else np.unique(missing_tags).tolist()
    non_missing_values = [
        value for value in observed_values if not any(low <= value <= high for low, high in missing_ranges)
    ]
    measure = (readstat_metadata.variable_measure or {}).get(name)
    display_format = readstat_metadata.original_variable_types.get(name)
    # The width of a string format would disclose the length of one patient's value.
    if is_string_dtype(column.type) or display_format == "NULL":
        display_format = None
    return ColumnMetadata(
        label=readstat_metadata.column_names_to_labels.get(name) or None,
        format=display_format or None,
        measure=None if measure == "unknown" else measure,
        value_labels=[
            *((value, value_labels[value]) for value in sorted(observed_values) if value in value_labels),
            *((f".{tag}", value_labels[tag]) for tag in observed_tags if tag in value_labels),
        ],
        coded=bool(non_missing_values) and all(value in value_labels for value in non_missing_values),
        missing=missing_ranges,
        mixed=missing_tags is not None or missing_codes is not None,
    )


def _clip_to_finite(bound: Any) -> Any:
    """Replace an infinite `bound` (SPSS's LOWEST or HIGHEST) with a finite float, which JSON can represent."""
    return bound if isinstance(bound, str) else max(-sys.float_info.max, min(bound, sys.float_info.max))
