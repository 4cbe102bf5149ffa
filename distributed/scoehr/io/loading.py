"""Load a table from a path or an in-memory object. Every command and Python entry point uses this loader."""

import os
import sys
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import pandas as pd
import pyarrow as pa

from scoehr.common.errors import ScoehrError
from scoehr.common.storage import PathOrUri
from scoehr.io.dataframes import convert_frame_to_arrow, require_unique_column_names, sanitize_table
from scoehr.io.file_metadata import FileMetadata
from scoehr.io.files import read_table
from scoehr.io.ray_dataset import collect_ray_dataset, is_ray_dataset
from scoehr.io.read_notes import NoteCallback, print_note


@runtime_checkable
class ArrowStream(Protocol):
    """A table that exports the Arrow C stream interface, such as a polars DataFrame."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


type TableSource = pd.DataFrame | pa.Table | ArrowStream | PathOrUri


@dataclass(frozen=True)
class ReadOptions:
    """Options for reading a file. They do not apply to a table in memory."""

    encoding: str | None = None
    """The text encoding. None means UTF-8 for a delimited file, and the declared encoding for SAS, SPSS and Stata."""
    sheet: str | None = None
    """The name of the workbook sheet to read."""
    note_callback: NoteCallback = print_note
    """Receives each note on how a file was read: the sheet that was chosen, and the rows that were skipped."""


DEFAULT_READ_OPTIONS = ReadOptions()


def load_table(data: TableSource, options: ReadOptions = DEFAULT_READ_OPTIONS) -> pa.Table:
    """Return `data` as an Arrow table, reading a path with `options`."""
    if isinstance(data, pd.DataFrame):
        return convert_frame_to_arrow(data)
    if isinstance(data, str | os.PathLike):
        return read_table(os.fspath(data), options.encoding, options.sheet, options.note_callback)
    if is_ray_dataset(data):
        data = collect_ray_dataset(data)
    unsupported_type_error = ScoehrError(
        f"The table must be a pandas or polars DataFrame, an Arrow table or a path, not a {type(data).__name__}."
    )
    if not isinstance(data, ArrowStream):
        raise unsupported_type_error
    # Arrow has no 128-bit integers.
    polars = sys.modules.get("polars")  # not a dependency, so it is loaded only if the caller uses it
    if polars and isinstance(data, polars.DataFrame):
        data = data.cast({polars.selectors.by_dtype(polars.Int128, polars.UInt128): polars.Decimal(scale=0)})
    try:
        source_table = data if isinstance(data, pa.Table) else pa.RecordBatchReader.from_stream(data).read_all()
    except pa.ArrowException:  # a stream of one column, such as a Series
        raise unsupported_type_error from None
    require_unique_column_names(source_table.column_names)
    file_metadata = FileMetadata.from_arrow_schema(source_table.schema)
    table = sanitize_table(source_table)
    if file_metadata == FileMetadata():
        return table
    metadata_by_column = file_metadata.variables | FileMetadata.from_arrow_schema(table.schema).variables
    return file_metadata.model_copy(update={"variables": metadata_by_column}).attach_to_table(table)
