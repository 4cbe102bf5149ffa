"""Infer a database's keys and schema, and describe them without training a model."""

from dataclasses import dataclass, replace

from scoehr.config.root import Config
from scoehr.io.database import DatabaseSource
from scoehr.io.loading import DEFAULT_READ_OPTIONS, ReadOptions
from scoehr.io.patient_id_column import describe_patient_count
from scoehr.preprocessing.database import prepare_database
from scoehr.preprocessing.prepared_database import PreparedDatabase
from scoehr.schema.database_schema import DatabaseSchema, DatabaseSchemaSource, TableSchema
from scoehr.workflows.inspect import TableInspection, inspect_resolved_table

_KEY_ROLE_LABELS = {
    "parent": "parent",
    "ancestor": "ancestor",
    "second_parent": "other parent",
    "reference": "reference",
}


@dataclass(frozen=True)
class DatabaseInspection:
    """The result of `inspect_database`."""

    schema: DatabaseSchema
    patient_description: str
    """The number of patients and how they were counted."""
    table_rows: list[tuple[str, str, str]]
    """Each table's name, row count and role."""
    key_rows: list[tuple[str, str, str]]
    """Each key's `TABLE.COLUMN`, role and evidence."""
    notes: list[str]
    """The files that were ignored, and the handling of invalid keys and empty tables."""
    tables: dict[str, TableInspection]
    """The columns of each table of patient data."""


def inspect_database(
    source: DatabaseSource, schema_source: DatabaseSchemaSource, read_options: ReadOptions = DEFAULT_READ_OPTIONS
) -> DatabaseInspection:
    """Infer the schema of a database, and preprocess each table with the default privacy settings.

    Args:
        source: The real tables.
        schema_source: A partial schema whose declarations take precedence, or None.
        read_options: How to read the files of `source`.
    """
    database = prepare_database(source, schema_source, Config(), read_options)
    schema = database.schema
    return DatabaseInspection(
        schema=schema,
        patient_description=describe_patient_count(database.tables[str(schema.root)]),
        table_rows=[
            (name, f"{len(table):,}", _describe_role(database, name)) for name, table in database.tables.items()
        ],
        key_rows=[row for name in database.tables for row in _describe_keys(schema, name)],
        notes=database.notes,
        tables={name: _inspect_columns(database, name) for name in schema.patient_tables},
    )


def _inspect_columns(database: PreparedDatabase, name: str) -> TableInspection:
    inspection = inspect_resolved_table(database.tables[name], database.schema.tables[name].to_single_table_schema())
    # The notes on successful preprocessing describe a table that is generated alone, which a child is not.
    is_preprocessed_child = name != database.schema.root and inspection.modified_fractions
    return replace(inspection, notes=[]) if is_preprocessed_child else inspection


def _describe_structure(table_schema: TableSchema) -> list[str]:
    """Return a phrase for the time column of `table_schema` and one for its long format, if it has them."""
    phrases = []
    if time_spec := table_schema.time:
        start = f" from the parent's {time_spec.start}" if time_spec.start else ""
        end = f" until the parent's {time_spec.end}" if time_spec.end else ""
        phrases.append(f"time in {time_spec.column}{start}{end}")
    if long_format := table_schema.long:
        phrases.append(f"long: {', '.join([*long_format.values, *long_format.attributes])} by {long_format.item}")
    return phrases


def _describe_role(database: PreparedDatabase, name: str) -> str:
    table_schema = database.schema.tables[name]
    if table_schema.reference:
        return "reference table, copied"
    parent = database.schema.get_parent(name)
    if parent is None:
        return "root"
    role = f"one-to-one with {parent}" if table_schema.one_to_one else f"child of {parent}"
    return "; ".join([role, *_describe_structure(table_schema)])


def _describe_keys(schema: DatabaseSchema, name: str) -> list[tuple[str, str, str]]:
    table_schema = schema.tables[name]
    roles = {table_schema.primary_key: "primary"} if table_schema.primary_key else {}
    for column_name, target in table_schema.foreign_keys.items():
        roles[column_name] = f"{_KEY_ROLE_LABELS[schema.get_key_role(name, column_name)]}: {target}"
    return [
        (f"{name}.{column_name}", role, table_schema.why.get(column_name, "stated in the schema"))
        for column_name, role in roles.items()
    ]
