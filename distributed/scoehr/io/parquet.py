"""Read and write Parquet files, and read partitioned Parquet directories such as those that Spark writes."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.fs import FileSelector, FileSystem

from scoehr.common.errors import ScoehrError
from scoehr.common.limits import check_column_count, require_table_fits_memory
from scoehr.io.dataframes import decode_extension_columns, sanitize_table

PARQUET_SUFFIXES = (".parquet", ".pq")


class ColumnMismatchError(ScoehrError):
    """The Parquet files of a directory have different columns."""


def read_parquet_file(filesystem: FileSystem, path: str) -> pa.Table:
    """Read the Parquet file at `path` on `filesystem`, after checking its column count and uncompressed size."""
    with filesystem.open_input_file(path) as file:
        parquet_file = pq.ParquetFile(file)
        check_column_count(len(parquet_file.schema_arrow))
        require_table_fits_memory(_get_uncompressed_size(parquet_file.metadata))
        return sanitize_table(parquet_file.read())


def read_parquet_directory(filesystem: FileSystem, directory: str) -> pa.Table:
    """Read all Parquet files under `directory` on `filesystem` as one table, after checking their uncompressed size."""
    dataset = open_parquet_dataset(filesystem, directory)
    require_table_fits_memory(sum(_get_uncompressed_size(fragment.metadata) for fragment in dataset.get_fragments()))
    return sanitize_table(dataset.to_table())


def _get_uncompressed_size(metadata: pq.FileMetaData) -> int:
    return sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))


def open_parquet_dataset(filesystem: FileSystem, directory: str) -> "pa.dataset.Dataset":
    """Open the Parquet files under `directory` on `filesystem` as one dataset, sorted by path.

    Each Hive partition level (`name=value`) becomes a column.

    Raises:
        ScoehrError: If the directory is a Delta table, has no Parquet files, or has files with different columns.
    """
    import pyarrow.dataset as ds

    entries = filesystem.get_file_info(FileSelector(directory, recursive=True))
    file_paths = sorted(entry.path for entry in entries if entry.is_file)
    components_by_path = {path: PurePosixPath(path).relative_to(directory).parts for path in file_paths}
    if any(components[0] == "_delta_log" for components in components_by_path.values()):
        raise ScoehrError("it is a Delta table, whose files may contain deleted rows. Export it as plain Parquet")
    parquet_paths = [
        path
        for path, components in components_by_path.items()
        if path.lower().endswith(PARQUET_SUFFIXES) and not any(map(is_hidden_component, components))
    ]
    if not parquet_paths:
        raise ScoehrError("it is a directory with no .parquet files")
    options = {"format": "parquet", "filesystem": filesystem, "partitioning": "hive", "partition_base_dir": directory}
    dataset = ds.dataset(parquet_paths, **options)
    # Arrow would use the columns of the first file and silently drop all others.
    schemas = [fragment.physical_schema for fragment in dataset.get_fragments()]
    for path, schema in zip(parquet_paths, schemas, strict=True):
        if set(schema.names) != set(schemas[0].names):
            raise ColumnMismatchError(
                f"its files {PurePosixPath(parquet_paths[0]).name} and {PurePosixPath(path).name} have different "
                "columns, so they are not one table"
            )
    check_column_count(len(dataset.schema))
    unified_schema = pa.unify_schemas([dataset.schema, *schemas], promote_options="permissive")
    return ds.dataset(parquet_paths, schema=unified_schema, **options)


def is_hidden_component(component: str) -> bool:
    """Return whether a path component, such as `_temporary`, is hidden. A partition such as `_site=a` is not."""
    return component[0] in "._" and "=" not in component


def write_parquet_file(schema: pa.Schema, tables: Iterable[pa.Table], path: Path) -> None:
    """Stream `tables`, which all have `schema`, to the Parquet file `path`."""
    with pq.ParquetWriter(path, decode_extension_columns(schema.empty_table()).schema) as writer:
        for table in tables:
            writer.write_table(decode_extension_columns(table))
