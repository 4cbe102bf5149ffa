"""Write a sampled database to a directory, one chunk in memory at a time."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import pyarrow as pa
from pyarrow.fs import FileType

from scoehr.common import storage
from scoehr.common.errors import ScoehrError
from scoehr.common.storage import PathOrUri
from scoehr.io.database import TableFormat, get_table_path, write_database
from scoehr.io.files import write_table
from scoehr.io.parquet import PARQUET_SUFFIXES
from scoehr.sampling.shard_writer import SUCCESS_MARKER_FILENAME, is_directory_path

MAX_UNSHARDED_ROW_COUNT = 5_000_000
"""A Parquet table with more rows is written as a directory with one shard per chunk."""


def write_database_chunks(
    chunks: Iterable[Mapping[str, pa.Table]], formats: Mapping[str, TableFormat], location: PathOrUri, overwrite: bool
) -> None:
    """Write each table as `<name><suffix>`, or as a sheet of its workbook.

    Args:
        chunks: The tables of each chunk, by name. A table may be absent from some chunks.
        formats: The format of each table. The default is Parquet.
        location: The output directory.
        overwrite: Whether to replace an earlier output.
    """
    if not is_directory_path(location):
        raise ScoehrError(f"A database is written to a directory, but {location} names a file. End --out with /.")
    with storage.stage_output(location, overwrite, SUCCESS_MARKER_FILENAME, _list_earlier_files(location)) as directory:
        spool_directory = directory / ".chunks"
        spool_directory.mkdir()
        spooled_paths: dict[str, list[Path]] = {}
        row_counts: dict[str, int] = {}
        for chunk_index, tables in enumerate(chunks):
            for table_index, (name, table) in enumerate(tables.items()):
                path = spool_directory / f"{chunk_index}-{table_index}"
                with pa.ipc.new_stream(path, table.schema) as writer:
                    writer.write_table(table)
                spooled_paths.setdefault(name, []).append(path)
                row_counts[name] = row_counts.get(name, 0) + len(table)
        sheets = {}
        for name, paths in spooled_paths.items():
            table_format = formats.get(name, TableFormat())
            path = get_table_path(directory, name, table_format)
            if table_format.workbook:
                sheets[name] = pa.concat_tables(_read_chunks(paths))
            elif table_format.suffix in PARQUET_SUFFIXES and row_counts[name] > MAX_UNSHARDED_ROW_COUNT:
                path.mkdir()
                for index, table in enumerate(_read_chunks(paths)):
                    write_table(table, path / f"part-{index:06}.parquet")
            else:
                write_table(_read_chunks(paths), path)
        write_database(sheets, formats, directory)
        shutil.rmtree(spool_directory)
        files = sorted(str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file())
        (directory / SUCCESS_MARKER_FILENAME).write_text(json.dumps({"rows": row_counts, "files": files}))


def concatenate_chunks(tables: list[pa.Table]) -> pa.Table:
    """Concatenate the chunks `tables` of one table. An empty chunk may lack the wider types of the identifiers."""
    return pa.concat_tables([table for table in tables if len(table)] or tables[:1], promote_options="permissive")


def _read_chunks(paths: list[Path]) -> Iterator[pa.Table]:
    """Yield the chunks that have rows, or else the last chunk."""
    has_rows = False
    for path in paths:
        with pa.OSFile(str(path)) as file:
            table = pa.ipc.open_stream(file).read_all()
        if len(table) or (path == paths[-1] and not has_rows):
            has_rows = True
            yield table


def _list_earlier_files(location: PathOrUri) -> list[str]:
    """Return the files that the marker of an earlier output at `location` lists."""
    marker_path = f"{storage.resolve_location(location)}/{SUCCESS_MARKER_FILENAME}"
    if storage.get_file_type(marker_path) != FileType.File:
        return []
    try:
        files = list(map(str, json.loads(storage.read_bytes(marker_path))["files"]))
    except (ValueError, KeyError, TypeError):  # the marker of another command
        return []
    return [name for name in files if not Path(name).is_absolute() and ".." not in Path(name).parts]
