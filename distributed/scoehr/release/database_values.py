"""Search a database's output for the protected values of all its tables, whose columns are named `TABLE.COLUMN`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from scoehr.common.formatting import split_tokens
from scoehr.config.privacy import PrivacyConfig
from scoehr.io.database import TableFormat, get_table_path
from scoehr.io.file_metadata import FileMetadata
from scoehr.metrics.database.linked_database import LinkedDatabase, qualify_name
from scoehr.release.column_values import ColumnValues
from scoehr.release.documents import Document, decode_table
from scoehr.release.protected_values import ProtectedColumn, ProtectedValues, collect_protected_values, is_number_label
from scoehr.schema.column_types import AnyColumnType
from scoehr.schema.database_schema import DatabaseSchema, DatabaseSchemaSource, load_database_schema
from scoehr.schema.table_schema import Schema, is_withheld
from scoehr.schema_inference.relations.embedded_keys import match_embedded_key_rows
from scoehr.schema_inference.relations.key_columns import NO_ROW


def collect_database_values(
    raw_tables: Mapping[str, pa.Table],
    schema: DatabaseSchema,
    privacy: PrivacyConfig,
    stated_schema: DatabaseSchemaSource = None,
) -> ProtectedValues:
    """Return the protected values of every table of patient data. A label that is public in one table is so in all.

    Args:
        raw_tables: The tables as loaded, before any row or column is removed.
        schema: The complete schema with which the model was trained.
        privacy: The privacy settings with which the model was trained.
        stated_schema: The schema that the user passed, if any.
    """
    stated_tables = load_database_schema(stated_schema).tables
    database = LinkedDatabase.from_tables(raw_tables, schema)
    public_phrases = {" ".join(split_tokens(name)) for name in raw_tables}
    columns: dict[str, ProtectedColumn] = {}
    column_types: dict[str, AnyColumnType] = {}
    parts_by_concatenation = {}
    for name in schema.patient_tables:
        table_schema = schema.tables[name]
        table = database.tables[name]
        if table_schema.time:  # Generated times equal real ones by chance, whatever their notation.
            table = table.drop_columns(table_schema.time.column)
            public_phrases.add(" ".join(split_tokens(table_schema.time.column)))
        person_ids = database.get_person_ids(name)
        orphan_ids = database.person_count + np.arange(len(table))
        values = collect_protected_values(
            table,
            table_schema.drop_columns(set(table_schema.columns) - set(table.column_names)),
            privacy,
            stated_tables[name].columns if name in stated_tables else (),
            None if name == schema.root else np.where(person_ids == NO_ROW, orphan_ids, person_ids),
        )
        public_phrases |= values.public_phrases
        for column_name, parts in values.parts_by_concatenation.items():
            parts_by_concatenation[qualify_name(name, column_name)] = [qualify_name(name, part) for part in parts]
        for column_name, column in values.columns.items():
            is_item_value = table_schema.long and column_name in table_schema.long.values
            if is_item_value and not is_withheld(table_schema.columns.get(column_name)):
                # A column of mixed items is a category, but a numeric item's values are measurements.
                labels = frozenset(label for label in column.cell_values if not is_number_label(label))
                column = replace(column, cell_values=labels)
            columns[qualify_name(name, column_name)] = column
        column_types |= {
            qualify_name(name, column_name): _get_output_type(schema, name, column_name)
            for column_name in table_schema.columns
        }
    for name, column in columns.items():
        cell_values = column.cell_values if is_withheld(column_types.get(name)) else column.cell_values - public_phrases
        columns[name] = replace(column, phrases=column.phrases - public_phrases, cell_values=cell_values)
    return ProtectedValues(columns, frozenset(public_phrases), Schema(columns=column_types), parts_by_concatenation)


def _get_output_type(schema: DatabaseSchema, table_name: str, column_name: str) -> AnyColumnType:
    """Return the type that generates a column: for a foreign key to patient data, that of the referenced key."""
    target = schema.tables[table_name].foreign_keys.get(column_name)
    if target is None or schema.tables[target].reference:
        return schema.tables[table_name].columns[column_name]
    return _get_output_type(schema, target, str(schema.tables[target].primary_key))


def iterate_qualified_tables(tables: Mapping[str, pa.Table], schema: DatabaseSchema) -> Iterator[pa.Table]:
    """Yield the patient data of `tables` with qualified column names, and each embedded key of `schema` as its key."""
    for name in schema.patient_tables:
        table = tables[name]
        yield table.rename_columns([qualify_name(name, column_name) for column_name in table.column_names])
        yield from _iterate_embedded_keys(table, schema, name)


def _iterate_embedded_keys(table: pa.Table, schema: DatabaseSchema, name: str) -> Iterator[pa.Table]:
    """Dense keys match measurements by chance, but in these cells every match is a disclosure."""
    for key in schema.tables[name].embedded_keys:
        cells = table[key.column].filter(match_embedded_key_rows(table, key))
        yield pa.table({qualify_name(key.table, key.key): cells})


def decode_database(
    directory: Path, tables: Mapping[str, pa.Table], formats: Mapping[str, TableFormat], schema: DatabaseSchema
) -> Iterator[Document]:
    """Yield the documents of the files that `write_database` wrote, one table at a time.

    Args:
        directory: The directory of the files.
        tables: The tables that were written.
        formats: Their formats.
        schema: The complete schema.
    """
    for name, table in tables.items():
        if not len(table):
            continue
        table_format = formats.get(name, TableFormat())
        path = get_table_path(directory, name, table_format)
        encoding = FileMetadata.from_arrow_schema(table.schema).dialect.encoding
        document = decode_table(path, encoding, name if table_format.workbook else None)
        document.columns = {qualify_name(name, column_name): column for column_name, column in document.columns.items()}
        document.is_reference_table = name in schema.reference_tables
        yield document
        if name in schema.patient_tables:
            for cells in _iterate_embedded_keys(table, schema, name):
                yield Document(path.name, {cells.column_names[0]: ColumnValues.from_column(cells.column(0))})
