"""Write SAS, SPSS and Stata files with pyreadstat, including variable labels, value labels and display formats."""

import errno
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyreadstat

from scoehr.common.errors import ScoehrError
from scoehr.common.parsed_column import get_value_dtype, is_string_dtype
from scoehr.io import special_missing, xport_bytes
from scoehr.io.file_metadata import ColumnMetadata, FileMetadata, FormatFamily
from scoehr.io.readstat_dates import encode_temporal_values
from scoehr.io.readstat_reader import FORMAT_FAMILIES_BY_SUFFIX, READSTAT_ERRORS

_HEADER_TIMESTAMP_SPECS = {
    "sas": (560, rb"\d\d[A-Z]{3}\d\d:\d\d:\d\d:\d\d", b"01JAN00:00:00:00"),
    "spss": (109, rb"\d\d \w{3} \d{4}:\d\d:\d\d", b"01 Jan 0000:00:00"),
    "stata": (160, rb"[ \d]\d \w{3} \d{4} \d\d:\d\d", b"01 Jan 2000 00:00"),
}
"""The number of header bytes to search, the timestamp pattern, and a fixed replacement of the same length."""
_MAX_EXACT_FLOAT_INTEGER = 2**53
_MAX_STATA_LONG = 2_147_483_620
_MIN_SPSS_FORMAT_WIDTH = 8
_MAX_SPSS_FORMAT_WIDTH = 40
_XPORT_V5_MAX_NAME_BYTES = 8
_XPORT_V5_MAX_LABEL_BYTES = 40
_XPORT_V5_MAX_CELL_BYTES = 200


@dataclass(frozen=True)
class _OutputColumn:
    series: pd.Series
    column_metadata: ColumnMetadata
    """The display format, value labels and missing ranges, converted for the output format."""
    missing_tags: np.ndarray | None = None
    """The letter of each row's special missing value, or the empty string."""


def _encode_column(
    column: pa.ChunkedArray, metadata: ColumnMetadata, source_family: FormatFamily | None, target_family: FormatFamily
) -> _OutputColumn:
    """Convert a column that was read from `source_family` to the values and metadata that `target_family` stores."""
    column = column.cast(get_value_dtype(column.type))
    display_format = metadata.format if source_family == target_family else None
    values_and_tags = None
    if (
        metadata.mixed
        and source_family is not None
        and source_family in FORMAT_FAMILIES_BY_SUFFIX.values()
        and is_string_dtype(column.type)
    ):
        values_and_tags = special_missing.split_missing_tags(column.cast(pa.string()), source_family, target_family)
    values, tags_by_level = values_and_tags or (column, {})
    if pa.types.is_temporal(values.type):
        numbers, display_format = encode_temporal_values(values, target_family, display_format)
        series = pd.Series(numbers)
    else:
        series = _convert_to_series(values, target_family)
    metadata = metadata.model_copy(update={"format": None if is_string_dtype(values.type) else display_format})
    if not tags_by_level:
        return _OutputColumn(series, metadata)

    levels = column.to_pandas()
    if source_family == target_family == "spss":
        return _OutputColumn(series.fillna(pd.to_numeric(levels, errors="coerce")), metadata)
    if source_family == "spss":  # a user-missing code becomes a special missing value and keeps its label
        level_labels = [
            (special_missing.format_missing_code(float(code)), label) for code, label in metadata.value_labels
        ]
        metadata = metadata.model_copy(update={"value_labels": level_labels})
    if target_family == "spss":
        return _encode_as_user_missing(series, metadata, levels, list(tags_by_level))
    tagged_labels = [(tags_by_level.get(str(value), value), label) for value, label in metadata.value_labels]
    missing_tags = levels.map(tags_by_level).fillna("").to_numpy(str)
    return _OutputColumn(series, metadata.model_copy(update={"value_labels": tagged_labels}), missing_tags)


def _encode_as_user_missing(
    series: pd.Series, metadata: ColumnMetadata, levels: pd.Series, missing_levels: list[str]
) -> _OutputColumn:
    """Encode `missing_levels` as a range of SPSS user-missing codes below every value of `series`."""
    digit_count = len(f"{series.abs().fillna(0).max():.0f}")
    first_code = -(10**digit_count) - 1
    codes_by_level = {level: float(first_code - index) for index, level in enumerate(missing_levels)}
    labels_by_value = {level: level for level in codes_by_level} | dict(metadata.value_labels)
    value_labels = [(codes_by_level.get(str(value), value), label) for value, label in labels_by_value.items()]
    missing_range = (min(codes_by_level.values()), max(codes_by_level.values()))
    metadata = metadata.model_copy(update={"value_labels": value_labels, "missing": [missing_range]})
    return _OutputColumn(series.fillna(levels.map(codes_by_level)), metadata)


def write_statistical_file(table: pa.Table, path: Path, suffix: str) -> None:
    """Write `table` to `path` in the format of `suffix`, with the labels and formats in its `FileMetadata`.

    Raises:
        ScoehrError: If the format cannot store the table.
        OSError: With `errno.ENOSPC`, if the file was not written completely.
    """
    format_family = FORMAT_FAMILIES_BY_SUFFIX[suffix]
    file_metadata = FileMetadata.from_arrow_schema(table.schema)
    columns = {
        name: _encode_column(table[name], file_metadata.get_column_metadata(name), file_metadata.program, format_family)
        for name in table.column_names
    }
    metadata_by_column = {name: column.column_metadata for name, column in columns.items()}
    tags_by_column = {name: column.missing_tags for name, column in columns.items() if column.missing_tags is not None}
    frame = pd.DataFrame({name: column.series for name, column in columns.items()})
    options: dict[str, Any] = {
        "column_labels": {name: metadata.label for name, metadata in metadata_by_column.items() if metadata.label},
        "variable_format": {name: metadata.format for name, metadata in metadata_by_column.items() if metadata.format},
    }
    value_labels: dict[str, Any] = {
        name: dict(metadata.value_labels) for name, metadata in metadata_by_column.items() if metadata.value_labels
    }
    try:
        if format_family == "sas":
            version: Literal[5, 8] = 5 if _is_xport_v5_compatible(table, options["column_labels"]) else 8
            pyreadstat.write_xport(frame, path, file_format_version=version, **options)
            xport_bytes.finalize_xport_file(path, len(frame), tags_by_column)
        elif format_family == "stata":
            for name, missing_tags in tags_by_column.items():
                frame[name] = frame[name].astype(object).mask(missing_tags != "", missing_tags.astype(object))
            options["missing_user_values"] = {
                name: sorted(set(missing_tags.tolist()) - {""}) for name, missing_tags in tags_by_column.items()
            }
            value_labels = _select_stata_labels(value_labels, options["missing_user_values"])
            pyreadstat.write_dta(frame, path, variable_value_labels=value_labels, **options)
        else:
            options["variable_format"] = _build_integer_formats(frame) | options["variable_format"]
            options["variable_measure"] = {
                name: metadata.measure for name, metadata in metadata_by_column.items() if metadata.measure
            }
            options["missing_ranges"] = {
                name: [low if low == high else {"lo": low, "hi": high} for low, high in metadata.missing]
                for name, metadata in metadata_by_column.items()
                if metadata.missing
            }
            pyreadstat.write_sav(frame, path, compress=suffix == ".zsav", variable_value_labels=value_labels, **options)
    except READSTAT_ERRORS as error:  # writer errors name columns and formats, but contain no cell value
        if "Unable to write data" in str(error):  # ReadStat reports a short write without an error number
            raise OSError(errno.ENOSPC, str(error)) from None
        raise ScoehrError(f"A {suffix} file cannot store this table: {error}. Write CSV or Parquet.") from None
    _reset_header_timestamp(path, format_family)


def _reset_header_timestamp(path: Path, format_family: FormatFamily) -> None:
    """Overwrite the creation time in the file header with a constant, so that the output is reproducible."""
    header_size, timestamp_pattern, fixed_timestamp = _HEADER_TIMESTAMP_SPECS[format_family]
    with path.open("r+b") as file:
        header = re.sub(timestamp_pattern, fixed_timestamp, file.read(header_size))
        file.seek(0)
        file.write(header)


def _convert_to_series(column: pa.ChunkedArray, format_family: FormatFamily) -> pd.Series:
    dtype = column.type
    if is_string_dtype(dtype):
        return column.fill_null("").to_pandas().astype(object)
    if column.null_count == len(column):
        return pd.Series(float("nan"), index=range(len(column)))
    if pa.types.is_nested(dtype):
        raise ScoehrError(f"A SAS, SPSS or Stata file cannot store a column of type {dtype}. Write Parquet.")
    if pa.types.is_integer(dtype) or (pa.types.is_decimal(dtype) and not dtype.scale):
        max_magnitude = pc.max(pc.abs(column.cast(pa.float64(), safe=False))).as_py()
        if max_magnitude >= _MAX_EXACT_FLOAT_INTEGER:  # float64 is the widest numeric type in these formats
            return _convert_to_series(column.cast(pa.string()), format_family)
        if format_family == "stata" and max_magnitude < _MAX_STATA_LONG:
            return column.cast(pa.int32()).to_pandas(types_mapper={pa.int32(): pd.Int32Dtype()}.get)
    if pa.types.is_float32(dtype):  # widen through the shortest decimal form, so that 0.7 stays 0.7
        column = column.cast(pa.string())
    return column.cast(pa.float64(), safe=False).to_pandas()


def _build_integer_formats(frame: pd.DataFrame) -> dict[str, str]:
    """Return SPSS formats for the integer-valued columns. The default, F8.2, displays long identifiers incorrectly."""
    display_formats = {}
    for name, column in frame.select_dtypes("float").items():
        numbers = column.dropna()
        if (numbers % 1 == 0).all():
            signed_width = len(f"{numbers.abs().max():.0f}") + 1
            width = min(_MAX_SPSS_FORMAT_WIDTH, max(_MIN_SPSS_FORMAT_WIDTH, signed_width))
            display_formats[str(name)] = f"F{width}.0"
    return display_formats


def _select_stata_labels(
    value_labels: dict[str, dict[Any, str]], tags_by_column: dict[str, list[str]]
) -> dict[str, dict[Any, str]]:
    """Return the `value_labels` that Stata supports: those of integers and of the tags in `tags_by_column`."""
    supported_labels: dict[str, dict[Any, str]] = {}
    for name, column_labels in value_labels.items():
        for value, label in column_labels.items():
            if isinstance(value, str):
                if value in tags_by_column.get(name, ()):
                    supported_labels.setdefault(name, {})[value] = label
            elif value % 1 == 0:
                supported_labels.setdefault(name, {})[int(value)] = label
    return supported_labels


def _is_xport_v5_compatible(table: pa.Table, column_labels: dict[str, str]) -> bool:
    """Return whether `table` fits XPORT version 5, which every reader supports but which truncates long strings."""
    string_columns = [
        column.cast(pa.string()) for column in table.columns if is_string_dtype(get_value_dtype(column.type))
    ]
    display_formats = [
        metadata.format or "" for metadata in FileMetadata.from_arrow_schema(table.schema).variables.values()
    ]
    return (
        all(len(name.rstrip("0123456789.")) <= _XPORT_V5_MAX_NAME_BYTES for name in display_formats)
        and all(len(name.encode()) <= _XPORT_V5_MAX_NAME_BYTES for name in table.column_names)
        and all(len(label.encode()) <= _XPORT_V5_MAX_LABEL_BYTES for label in column_labels.values())
        and all(
            (pc.max(pc.binary_length(column)).as_py() or 0) <= _XPORT_V5_MAX_CELL_BYTES for column in string_columns
        )
    )
