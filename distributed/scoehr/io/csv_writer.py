"""Write delimited text files in the dialect of the source file."""

import codecs
import io
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from scoehr.common.errors import ScoehrError
from scoehr.common.parsed_column import get_value_dtype, is_string_dtype
from scoehr.io.csv_reader import DEFAULT_DELIMITERS, FORMULA_PATTERN
from scoehr.io.decimal_separators import convert_to_decimal_commas
from scoehr.io.file_metadata import ColumnMetadata, FileMetadata
from scoehr.io.string_columns import (
    has_any_match,
    map_distinct_values,
    match_regex,
    may_contain_bytes,
    replace_in_matching_values,
)

_MAX_CELLS_PER_BATCH = 1 << 23
_GZIP_WINDOW_BITS = 16 + zlib.MAX_WBITS
_GZIP_LEVEL = 4
"""Level 9 is ten times slower."""
_PLACEHOLDER_BYTES = b"\xf8\xf9\xfa\xfb"
"""Substitutes for the quotation mark, CR, LF and the delimiter. These bytes never occur in valid UTF-8."""
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_FORMULA_BYTES = b"=(|!"
"""Every cell that matches `FORMULA_PATTERN` contains one of these bytes."""


def write_csv_table(schema: pa.Schema, tables: Iterable[pa.Table], path: Path, suffix: str) -> None:
    """Stream tables to a delimited text file.

    Args:
        schema: The schema of every table. Its `FileMetadata` specifies the dialect.
        tables: Consecutive chunks of rows.
        path: The output file.
        suffix: The file suffix. `.gz` enables compression. If the rest differs from the source file's suffix, its
            default delimiter replaces the dialect's.
    """
    file_metadata = FileMetadata.from_arrow_schema(schema)
    dialect = file_metadata.dialect
    format_suffix = suffix.removesuffix(".gz")
    delimiter = dialect.delimiter if dialect.suffix == format_suffix else DEFAULT_DELIMITERS[format_suffix]
    column_metadata = [file_metadata.get_column_metadata(name) for name in schema.names]

    def generate_utf8_blocks() -> Iterator[bytes]:
        if dialect.byte_order_mark:
            yield codecs.BOM_UTF8
        header_columns = [pa.chunked_array([[name]]) for name in schema.names]
        header_metadata = [ColumnMetadata(quoted=dialect.quoted_header)] * len(schema)
        yield _serialize_rows(header_columns, header_metadata, delimiter, dialect.newline)
        batch_size = max(1, _MAX_CELLS_PER_BATCH // len(schema))
        for table in tables:
            for start in range(0, len(table), batch_size):
                batch = table.slice(start, batch_size)
                yield _serialize_rows(batch.columns, column_metadata, delimiter, dialect.newline)

    encoder = codecs.getincrementalencoder(dialect.encoding)()
    # zlib writes no file name or timestamp in the gzip header, so the output is reproducible.
    compressor = zlib.compressobj(_GZIP_LEVEL, wbits=_GZIP_WINDOW_BITS) if suffix != format_suffix else None
    with path.open("wb") as file:
        for block in generate_utf8_blocks():
            encoded_block = block if dialect.encoding == "utf-8" else encoder.encode(block.decode())
            file.write(compressor.compress(encoded_block) if compressor else encoded_block)
        if compressor:
            file.write(compressor.flush())


def _serialize_rows(
    columns: list[pa.ChunkedArray], column_metadata: list[ColumnMetadata], delimiter: str, newline: str
) -> bytes:
    """Return `columns` as UTF-8 lines, quoting only the cells that require it or whose column was quoted in the source.

    Arrow's writer is fast, but quotes either every string or none, and many readers parse a quoted number as text.
    Therefore `_escape_column` adds the quotation marks, and replaces the special characters with `_PLACEHOLDER_BYTES`,
    because Arrow rejects them when quoting is disabled. They are restored in the serialized output.

    This relies on Arrow not validating UTF-8 when it writes, which a test pins. The supported alternative, joining the
    cells with `binary_join_element_wise`, makes writing 1.3 to 1.8 times slower.
    """
    special_bytes = f'"\r\n{delimiter}'.encode()
    quote_nulls = len(columns) == 1  # readers skip empty lines
    escaped_columns = [
        _escape_column(column, metadata, special_bytes, quote_nulls)
        for column, metadata in zip(columns, column_metadata, strict=True)
    ]
    sink = io.BytesIO()
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=delimiter, quoting_style="none")
    pyarrow.csv.write_csv(pa.table(escaped_columns, names=[""] * len(escaped_columns)), sink, options)
    lines = sink.getvalue() if newline == "\n" else sink.getvalue().replace(b"\n", newline.encode())
    return lines.translate(bytes.maketrans(_PLACEHOLDER_BYTES, special_bytes))


def _escape_column(
    column: pa.ChunkedArray, metadata: ColumnMetadata, special_bytes: bytes, quote_nulls: bool
) -> pa.ChunkedArray:
    """Return `column` as formatted and quoted strings, with `special_bytes` replaced by `_PLACEHOLDER_BYTES`."""
    dtype = get_value_dtype(column.type)
    is_string = is_string_dtype(dtype)
    has_custom_format = metadata.quoted or metadata.decimal_comma

    def escape_values(values: pa.Array) -> pa.Array:
        values = _format_values(values)
        if metadata.decimal_comma:
            values = convert_to_decimal_commas(values)
        if is_string:  # the apostrophe prevents CSV injection in spreadsheet programs
            values = replace_in_matching_values(values, f"^{FORMULA_PATTERN}", "^", "'")
        elif not has_custom_format:
            return values
        quoted_values = pc.binary_join_element_wise('"', pc.replace_substring(values, '"', '""'), '"', "")
        if metadata.quoted:
            return _substitute_placeholders(quoted_values, special_bytes)
        requires_quotes = match_regex(values, f"[{special_bytes.decode()}]")
        return _substitute_placeholders(pc.if_else(requires_quotes, quoted_values, values), special_bytes)

    if column.null_count == len(column):
        column = pa.chunked_array([pa.nulls(len(column), pa.string())])
    elif pa.types.is_nested(dtype):
        raise ScoehrError(f"A delimited text file cannot store a column of nested type {dtype}. Write Parquet.")
    else:
        column = column.cast(pa.string() if is_string else dtype)
        if not is_string or has_custom_format or may_contain_bytes(column, special_bytes + _FORMULA_BYTES):
            column = map_distinct_values(column, escape_values)
    if quote_nulls:
        return column.fill_null(_substitute_placeholders(pa.array(['""']), special_bytes)[0])
    return column


def _substitute_placeholders(values: pa.Array, special_bytes: bytes) -> pa.Array:
    """Replace `special_bytes` with `_PLACEHOLDER_BYTES` in the data buffer of a string array."""
    validity_buffer, offset_buffer, data_buffer = values.buffers()
    substituted_bytes = data_buffer.to_pybytes().translate(bytes.maketrans(special_bytes, _PLACEHOLDER_BYTES))
    buffers = [validity_buffer, offset_buffer, pa.py_buffer(substituted_bytes)]
    return pa.Array.from_buffers(pa.string(), len(values), buffers, offset=values.offset)


def _format_values(values: pa.Array) -> pa.Array:
    """Return `values` as strings. NaN becomes null, and fractional seconds are omitted if all of them are zero."""
    if pa.types.is_duration(values.type):  # written as seconds, because the file cannot declare a unit
        seconds = values.cast(pa.int64()).to_numpy(zero_copy_only=False) / _TICKS_PER_SECOND[values.type.unit]
        formatted_seconds = [np.format_float_positional(number, trim="-") for number in seconds]
        return pc.if_else(values.is_valid(), pa.array(formatted_seconds, pa.string()), None)
    strings = values.cast(pa.string())
    if pa.types.is_timestamp(values.type) or pa.types.is_time(values.type):
        if has_any_match(strings, r"\.0*[1-9]"):  # readers expect one format throughout a column
            return strings
        return pc.replace_substring_regex(strings, r"\.0+($|[Z+-])", r"\1")
    return pc.if_else(pc.is_nan(values), None, strings) if pa.types.is_floating(values.type) else strings
