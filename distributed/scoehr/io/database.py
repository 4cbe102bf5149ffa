"""Load the tables of a database from files, sheets or data frames, and write them in the same formats."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.fs import FileSelector, FileType

from scoehr.common.errors import ScoehrError
from scoehr.common.frozen_model import FrozenModel
from scoehr.common.parsed_column import factorize_column, get_value_dtype, is_string_dtype
from scoehr.common.storage import PathOrUri, get_file_type, resolve_filesystem, resolve_location
from scoehr.io import parquet
from scoehr.io.files import EXCEL_SUFFIXES, READABLE_SUFFIXES, infer_output_suffix, read_table, write_table
from scoehr.io.loading import DEFAULT_READ_OPTIONS, ArrowStream, ReadOptions, TableSource, load_table
from scoehr.io.output_limits import require_format_limits
from scoehr.io.patient_id_column import attach_dataframe_index
from scoehr.io.ray_dataset import is_ray_dataset

type DatabaseSource = PathOrUri | Sequence[PathOrUri] | Mapping[str, TableSource]

_DOCUMENT_NAME_PATTERN = r"(licen[cs]e|readme|copying|notice|changelog|changes|citation|\w*(sha\d+|md5)sums?)\b.*\.txt"
_MIN_UNIQUE_FRACTION = 0.9
_MIN_SHARED_FRACTION = 0.5
_MIN_KEY_COUNT = 10


class TableFormat(FrozenModel):
    """How to write a table so that it has the format in which it was read."""

    suffix: str = ".parquet"
    """A writable file suffix. A table that was a directory of files has the suffix of those."""
    workbook: str | None = None
    """If the table is a sheet, the workbook's file name without its suffix."""


@dataclass
class Database:
    """The tables of a database as they were read."""

    tables: dict[str, pa.Table] = field(default_factory=dict)
    formats: dict[str, TableFormat] = field(default_factory=dict)
    """The format of each table that was read from a file."""
    index_columns: dict[str, list[str]] = field(default_factory=dict)
    """The columns of each table that come from a data frame's index."""
    notes: list[str] = field(default_factory=list)
    """The files and sheets that were ignored."""


def is_database(source: object, options: ReadOptions = DEFAULT_READ_OPTIONS) -> bool:
    """Return whether `source` has several tables and needs `load_database`, rather than `load_table`.

    Args:
        source: Any input. Parquet files that share one schema are one table, and so is a workbook in which one sheet
            is evidently the patient table. So is a Parquet file beside one other file that shares no key with it.
        options: A workbook is one table if `options.sheet` is set.
    """
    if isinstance(source, Mapping):
        return bool(source) and all(map(_is_table_source, source.values()))
    if isinstance(source, list | tuple):
        is_paths = bool(source) and all(isinstance(entry, str | os.PathLike) for entry in source)
        return is_paths and (len(source) > 1 or is_database(source[0], options))
    if not isinstance(source, str | os.PathLike):
        return False
    source = os.fspath(source)
    if get_file_type(source) != FileType.Directory:
        return options.sheet is None and bool(_list_table_sheets(source))
    table_paths, _ = _list_files(source)
    parquet_paths = [path for path in table_paths if path.lower().endswith(parquet.PARQUET_SUFFIXES)]
    # Shards in one subdirectory are only one of the tables, if there are other files.
    has_top_level_shards = len({PurePosixPath(path).parts[0] for path in parquet_paths}) > 1
    if (has_top_level_shards or parquet_paths == table_paths) and _is_parquet_table(source):
        return False
    if len(parquet_paths) == 1 and len(table_paths) == 2 and not _shares_keys(source, table_paths, options):
        options.note_callback(f"Ignored the file that shares no key with {parquet_paths[0]}.")
        return False
    return len(table_paths) > 1


def load_database(source: DatabaseSource, options: ReadOptions = DEFAULT_READ_OPTIONS) -> Database:
    """Read every table of `source`.

    Args:
        source: A directory with one table per file or subdirectory, a list of paths, a workbook, or a mapping from
            table names to data frames or paths. A file's table is named after the file, and a sheet's after the sheet.
        options: The options for reading each file.

    Raises:
        ScoehrError: If a table cannot be read, or two tables have the same name.
    """
    database = Database()
    if isinstance(source, Mapping):
        for name, data in source.items():
            if isinstance(data, str | os.PathLike):
                _add_file(database, str(name), os.fspath(data), options)
                continue
            table, index_columns = attach_dataframe_index(load_table(data, options), data)
            _add_table(database, str(name), table)
            database.index_columns[str(name)] = index_columns
    elif isinstance(source, str | os.PathLike):
        _add_location(database, resolve_location(source), options)
    else:
        for location in source:
            _add_location(database, resolve_location(location), options)
    return database


def write_database(tables: Mapping[str, pa.Table], formats: Mapping[str, TableFormat], directory: Path) -> list[Path]:
    """Write each table to `<name><suffix>`, or to a sheet of its workbook, and return the paths of the files.

    Args:
        tables: The tables by name.
        formats: The format of each table. The default is Parquet.
        directory: An existing directory.
    """
    paths = []
    sheets_by_workbook: dict[str, dict[str, pa.Table]] = defaultdict(dict)
    for name, table in tables.items():
        table_format = formats.get(name, TableFormat())
        path = get_table_path(directory, name, table_format)
        if table_format.workbook:
            require_format_limits(table_format.suffix, table.column_names, len(table))
            sheets_by_workbook[path.name][name] = table
        else:
            write_table(table, path)
            paths.append(path)
    for filename, sheets in sheets_by_workbook.items():
        from scoehr.io import excel

        excel.write_excel_sheets(sheets.items(), directory / filename)
        paths.append(directory / filename)
    return paths


def get_table_path(directory: Path, name: str, table_format: TableFormat) -> Path:
    """Return the file in `directory` that holds the table `name`, which has `table_format`."""
    path = directory / f"{table_format.workbook or name}{table_format.suffix}"
    if path.parent != directory:
        raise ScoehrError(f"Table {name!r} cannot be written, because {path.name!r} is not its whole file name.")
    return path


def _shares_keys(directory: PathOrUri, paths: list[str], options: ReadOptions) -> bool:
    """Return whether a nearly unique column of one of the two `paths` contains most values of a column of the other."""
    value_sets = []
    for relative_path in paths:
        try:
            table = read_table(f"{resolve_location(directory)}/{relative_path}", options.encoding, None, lambda _: None)
        except ScoehrError:  # `load_database` reports the fault
            return True
        columns = [factorize_column(column)[0].drop_null() for column in table.columns if _is_key_type(column.type)]
        labels = [pc.utf8_ltrim(values.cast(pa.string()), "0").cast(pa.string()) for values in columns]
        value_sets.append([(values, len(values) >= _MIN_UNIQUE_FRACTION * len(table)) for values in labels])
    return any(
        is_unique and len(values) >= _MIN_KEY_COUNT and pc.mean(pc.is_in(values, keys)).as_py() >= _MIN_SHARED_FRACTION
        for parent, child in (value_sets, value_sets[::-1])
        for keys, is_unique in parent
        for values, _ in child
    )


def _is_key_type(dtype: pa.DataType) -> bool:
    dtype = get_value_dtype(dtype)
    return is_string_dtype(dtype) or pa.types.is_integer(dtype) or pa.types.is_floating(dtype)


def _is_table_source(data: object) -> bool:
    is_single_column = getattr(data, "ndim", 2) == 1 or isinstance(data, pa.ChunkedArray)
    return not is_single_column and (isinstance(data, str | os.PathLike | ArrowStream) or is_ray_dataset(data))


def _add_location(database: Database, location: str, options: ReadOptions) -> None:
    name = _get_table_name(location)
    if get_file_type(location) == FileType.Directory and not _has_only_parquet_shards(location):
        _add_directory(database, location, options)
    elif options.sheet is None and (sheet_names := _list_table_sheets(location)):
        for sheet_name, is_table in sheet_names.items():
            if is_table:
                _add_file(database, sheet_name, location, replace(options, sheet=sheet_name), workbook=name)
            else:
                database.notes.append(f"Ignored sheet {sheet_name!r}, which is hidden, empty or a data dictionary.")
    else:
        _add_file(database, name, location, options)


def _add_directory(database: Database, directory: str, options: ReadOptions) -> None:
    table_paths, ignored_paths = _list_files(directory)
    if ignored_paths:
        database.notes.append(f"Ignored files that are not tables: {', '.join(ignored_paths)}.")
    for entry in dict.fromkeys(PurePosixPath(path).parts[0] for path in table_paths):
        location = f"{directory}/{entry}"
        if get_file_type(location) != FileType.Directory or _has_only_parquet_shards(location):
            _add_location(database, location, options)
            continue
        parts = Database()
        _add_directory(parts, location, options)
        if len({frozenset(table.column_names) for table in parts.tables.values()}) == 1:
            _add_table(database, _get_table_name(location), _concatenate_parts(location, list(parts.tables.values())))
            database.formats[_get_table_name(location)] = TableFormat(suffix=next(iter(parts.formats.values())).suffix)
            continue
        for name, table in parts.tables.items():  # a group of tables, such as MIMIC-IV's `hosp`
            _add_table(database, name, table)
        database.formats |= parts.formats


def _concatenate_parts(location: str, parts: list[pa.Table]) -> pa.Table:
    """Concatenate the files of one table. A column that is text in any of them becomes text."""
    parts = [part for part in parts if len(part)] or parts[:1]
    for name in parts[0].column_names:
        if any(pa.types.is_string(part[name].type) for part in parts):
            parts = [
                part.set_column(part.column_names.index(name), name, part[name].cast(pa.string())) for part in parts
            ]
    try:
        return pa.concat_tables(parts, promote_options="permissive")
    except pa.ArrowException:
        raise ScoehrError(f"Cannot read {location}: its files have columns of incompatible types.") from None


def _add_file(
    database: Database, name: str, location: PathOrUri, options: ReadOptions, workbook: str | None = None
) -> None:
    table = read_table(location, options.encoding, options.sheet, options.note_callback, allow_empty=True)
    _add_table(database, name, table)
    database.formats[name] = TableFormat(suffix=infer_output_suffix(location), workbook=workbook)


def _add_table(database: Database, name: str, table: pa.Table) -> None:
    if name.casefold() in map(str.casefold, database.tables):
        raise ScoehrError(f"Two tables are named {name!r}. Rename or remove one of them.")
    database.tables[name] = table


def _get_table_name(location: str) -> str:
    filename = PurePosixPath(location).name
    suffix = next((suffix for suffix in READABLE_SUFFIXES if filename.lower().endswith(suffix)), "")
    return filename[: len(filename) - len(suffix)]


def _list_files(directory: PathOrUri) -> tuple[list[str], list[str]]:
    """Return the relative paths of the table files below `directory`, and of the other files that are not hidden."""
    filesystem, base_path = resolve_filesystem(directory)
    table_paths: list[str] = []
    ignored_paths: list[str] = []
    for entry in filesystem.get_file_info(FileSelector(base_path, recursive=True)):
        path = PurePosixPath(entry.path).relative_to(base_path)
        if not entry.is_file or path.name.startswith("~$") or any(map(parquet.is_hidden_component, path.parts)):
            continue
        filename = path.name.lower()
        is_table = filename.endswith(READABLE_SUFFIXES) and not re.fullmatch(_DOCUMENT_NAME_PATTERN, filename)
        (table_paths if is_table else ignored_paths).append(str(path))
    return sorted(table_paths), sorted(ignored_paths)


def _has_only_parquet_shards(directory: str) -> bool:
    table_paths, _ = _list_files(directory)
    return all(path.lower().endswith(parquet.PARQUET_SUFFIXES) for path in table_paths) and _is_parquet_table(directory)


def _is_parquet_table(directory: PathOrUri) -> bool:
    """Return false only if the Parquet files under `directory` differ in columns. `read_table` reports other faults."""
    try:
        parquet.open_parquet_dataset(*resolve_filesystem(directory))
    except (ScoehrError, pa.ArrowException, OSError) as error:
        return not isinstance(error, parquet.ColumnMismatchError)
    return True


def _list_table_sheets(location: PathOrUri) -> dict[str, bool]:
    """Return whether each sheet is a table if `location` is a workbook of several tables, and otherwise nothing."""
    if not str(location).lower().endswith(EXCEL_SUFFIXES) or get_file_type(location) != FileType.File:
        return {}
    from scoehr.io import excel

    filesystem, path = resolve_filesystem(location)
    try:
        with filesystem.open_input_file(path) as file:
            return excel.classify_database_sheets(file)
    except (ScoehrError, OSError):  # `read_table` reports the cause
        return {}
