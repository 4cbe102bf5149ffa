"""Read and write table files, dispatching on the file suffix to the module for that format."""

import codecs
import errno
import os
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import pyarrow as pa
from pyarrow.fs import FileSystem, FileType

from scoehr.common.errors import ScoehrError
from scoehr.common.limits import describe_memory_limit, get_max_table_bytes, require_table_fits_memory
from scoehr.common.storage import PathOrUri, get_file_type, resolve_filesystem
from scoehr.io import csv_reader, csv_writer, parquet
from scoehr.io.dataframes import require_unique_column_names
from scoehr.io.empty_table import EmptyTableError
from scoehr.io.file_metadata import FileMetadata
from scoehr.io.output_limits import require_format_limits
from scoehr.io.read_notes import NoteCallback, print_note
from scoehr.io.string_columns import cast_numeric_text_columns

_TEXT_SUFFIXES = tuple(
    suffix + compression_suffix for suffix in csv_reader.DEFAULT_DELIMITERS for compression_suffix in ("", ".gz")
)
EXCEL_SUFFIXES = (".xlsx", ".xls", ".xlsm", ".xlsb", ".ods")
READABLE_SUFFIXES = (
    *_TEXT_SUFFIXES,
    *parquet.PARQUET_SUFFIXES,
    *EXCEL_SUFFIXES,
    ".sas7bdat",
    ".xpt",
    ".dta",
    ".sav",
    ".zsav",
)
_FALLBACK_OUTPUT_SUFFIXES = dict.fromkeys(EXCEL_SUFFIXES[1:], ".xlsx") | {".sas7bdat": ".xpt"}
"""Maps each format that no open-source library writes reliably to the closest writable format."""
WRITABLE_SUFFIXES = tuple(suffix for suffix in READABLE_SUFFIXES if suffix not in _FALLBACK_OUTPUT_SUFFIXES)
_DEFAULT_ENCODING = "utf-8"
_GZIP_BLOCK_BYTES = 1 << 23
_MAX_GZIP_RATIO = 1032
"""The maximum compression ratio of DEFLATE."""


def _get_table_suffix(location: PathOrUri) -> str:
    for suffix in READABLE_SUFFIXES:
        if str(location).lower().endswith(suffix):
            return suffix
    raise ScoehrError(f"{location} has no supported table file suffix: use {', '.join(READABLE_SUFFIXES)}.")


def get_writable_suffix(location: PathOrUri) -> str:
    """Return the suffix of `location`, or raise an error if it is not writable. Call it before long-running work."""
    suffix = _get_table_suffix(location)
    if suffix in _FALLBACK_OUTPUT_SUFFIXES:
        raise ScoehrError(f"{suffix} files can be read but not written: use {_FALLBACK_OUTPUT_SUFFIXES[suffix]}.")
    return suffix


def infer_output_suffix(location: PathOrUri) -> str:
    """Return the suffix of the output format for a table that was read from `location`."""
    if get_file_type(location) == FileType.Directory:
        return ".parquet"
    suffix = _get_table_suffix(location)
    return _FALLBACK_OUTPUT_SUFFIXES.get(suffix, suffix)


def require_writable_table(location: PathOrUri, column_names: Sequence[str], row_count: int = 0) -> None:
    """Raise an error if the format of `location` cannot store `column_names` or `row_count` rows.

    Call it before training or sampling.
    """
    require_format_limits(get_writable_suffix(location), column_names, row_count)


def read_table(
    location: PathOrUri,
    encoding: str | None = None,
    sheet: str | None = None,
    note_callback: NoteCallback = print_note,
    *,
    allow_empty: bool = False,
) -> pa.Table:
    """Read a table file or a directory of Parquet files, with its `FileMetadata` in the schema metadata.

    Args:
        location: A local path or a URI.
        encoding: The text encoding. None means UTF-8 for a delimited file, and the declared encoding for SAS, SPSS and
            Stata.
        sheet: The workbook sheet to read, or None to select it automatically.
        note_callback: Receives a note for the selected sheet and for each kind of skipped row.
        allow_empty: Whether to return a table without rows instead of raising an error.

    Raises:
        ScoehrError: If the table cannot be read. The message contains no cell value.
    """
    filesystem, path = resolve_filesystem(location)
    if get_file_type(location) == FileType.NotFound:
        raise ScoehrError(f"There is no file at {location}.")
    file_info = filesystem.get_file_info(path)
    suffix = None if file_info.type == FileType.Directory else _get_table_suffix(location)
    text_encoding = encoding or _DEFAULT_ENCODING
    try:
        "".encode(text_encoding)
    except LookupError:
        raise ScoehrError(
            f"--encoding {encoding} is not a known text encoding. Try cp1252, latin-1 or utf-16."
        ) from None
    notes: list[str] = []
    try:
        if suffix and not file_info.size:
            raise EmptyTableError("it is empty")
        if suffix:
            table = _read_table_file(filesystem, path, suffix, encoding, sheet, notes.append)
        else:
            table = parquet.read_parquet_directory(filesystem, path)
        require_unique_column_names(table.column_names)
        if not len(table) and not allow_empty:
            raise ScoehrError("it has no rows")
    except (ScoehrError, pa.ArrowException, OSError, UnicodeError, MemoryError) as error:
        if allow_empty and isinstance(error, EmptyTableError):
            return error.to_table()
        raise ScoehrError(f"Cannot read {location}: {_describe_read_error(error, text_encoding)}") from None
    for note in notes:
        note_callback(f"In {location}, {note}.")
    return table


def _read_table_file(
    filesystem: FileSystem, path: str, suffix: str, encoding: str | None, sheet: str | None, note_callback: NoteCallback
) -> pa.Table:
    if suffix in parquet.PARQUET_SUFFIXES:
        return parquet.read_parquet_file(filesystem, path)
    file_size = filesystem.get_file_info(path).size
    require_table_fits_memory(file_size)
    if suffix in _TEXT_SUFFIXES:
        compression = "gzip" if suffix.endswith(".gz") else None
        if compression and file_size * _MAX_GZIP_RATIO > get_max_table_bytes():
            require_table_fits_memory(_estimate_uncompressed_size(filesystem, path))
        open_stream = partial(filesystem.open_input_stream, path, compression)
        codec_name = codecs.lookup(encoding or _DEFAULT_ENCODING).name
        return csv_reader.read_csv_table(open_stream, suffix.removesuffix(".gz"), codec_name, note_callback)
    with filesystem.open_input_file(path) as file:
        if suffix in EXCEL_SUFFIXES:
            from scoehr.io import excel

            return excel.read_excel_table(file, sheet, note_callback)
        from scoehr.io import readstat_reader

        return readstat_reader.read_statistical_file(file, suffix, encoding)


def _estimate_uncompressed_size(filesystem: FileSystem, path: str) -> int:
    """Extrapolate a gzip file's size from its first blocks, continuing only while the estimate is near the limit."""
    max_bytes = get_max_table_bytes()
    byte_count = 0
    with filesystem.open_input_file(path) as file, pa.CompressedInputStream(file, "gzip") as stream:
        while byte_count <= max_bytes and (block := stream.read(_GZIP_BLOCK_BYTES)):
            byte_count += len(block)
            estimated_bytes = byte_count * file.size() // file.tell()
            if not max_bytes // 2 < estimated_bytes < max_bytes * 3 // 2:
                return estimated_bytes
    return byte_count


def _describe_read_error(error: Exception, encoding: str) -> str:
    """Return the cause of `error`. Library messages can contain cell values, so only `ScoehrError` text is used."""
    if isinstance(error, ScoehrError):
        cause = str(error).removesuffix(".")
        return cause[0].lower() + cause[1:] + ("" if cause.endswith("?") else ".")
    if isinstance(error, MemoryError):
        return f"it does not fit in {describe_memory_limit()}."
    if isinstance(error, UnicodeError):
        return (
            f"it is not {encoding} text. Specify its encoding with --encoding (encoding= in Python), "
            "such as cp1252 or utf-16."
        )
    if isinstance(error, PermissionError):
        return "permission denied."
    return "it is damaged, or its format does not match its suffix."


def write_table(chunks: pa.Table | Iterable[pa.Table], path: Path) -> None:
    """Write a table to a file. Delimited text and Parquet are streamed; other formats are assembled in memory.

    Args:
        chunks: A table, or at least one chunk of rows. All chunks have the same schema.
        path: The output file. Its suffix selects the format.

    Raises:
        ScoehrError: If the format cannot store the table, or if a disk space, quota or file size limit is reached.
    """
    suffix = get_writable_suffix(path)
    remaining_chunks = iter([chunks] if isinstance(chunks, pa.Table) else chunks)
    first_chunk = next(remaining_chunks)
    require_writable_table(path, first_chunk.column_names)
    try:
        _write_table_file(first_chunk, remaining_chunks, path, suffix)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise ScoehrError(f"Cannot write {path.name}: {os.strerror(error.errno)}.") from None


def _write_table_file(first_chunk: pa.Table, remaining_chunks: Iterable[pa.Table], path: Path, suffix: str) -> None:
    tables = chain([first_chunk], remaining_chunks)
    if suffix in parquet.PARQUET_SUFFIXES:
        return parquet.write_parquet_file(first_chunk.schema, tables, path)
    if suffix in _TEXT_SUFFIXES:
        return csv_writer.write_csv_table(first_chunk.schema, tables, path, suffix)
    table = pa.concat_tables(tables)
    require_writable_table(path, table.column_names, len(table))
    if FileMetadata.from_arrow_schema(first_chunk.schema).program == "text":
        table = cast_numeric_text_columns(table)
    if suffix in EXCEL_SUFFIXES:
        from scoehr.io import excel

        return excel.write_excel_table(table, path)
    from scoehr.io import readstat_writer

    return readstat_writer.write_statistical_file(table, path, suffix)
