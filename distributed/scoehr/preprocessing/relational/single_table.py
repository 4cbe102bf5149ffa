"""Convert a single long or joined table to a database, whose tables are joined again after sampling."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from scoehr.common.formatting import format_name_list
from scoehr.common.parsed_column import factorize_column
from scoehr.config.root import Config
from scoehr.io.database import Database
from scoehr.io.patient_id_column import PATIENT_ID_COLUMN, attach_patient_ids, get_linkage_description
from scoehr.preprocessing.database import prepare_database
from scoehr.preprocessing.prepared_database import PreparedDatabase
from scoehr.schema.column_types import IdentifierType
from scoehr.schema.database_schema import LongFormat
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.relations.joined_table import (
    JoinLayout,
    JoinLevel,
    detect_joined_table,
    split_joined_table,
)
from scoehr.schema_inference.relations.key_columns import NO_ROW, KeyColumn, is_scalar_column
from scoehr.schema_inference.relations.long_format import detect_long_table


@dataclass(frozen=True)
class SplitTable:
    """A single table as a database."""

    database: PreparedDatabase
    layout: JoinLayout
    table: pa.Table
    schema: Schema


def split_single_table(table: pa.Table, schema: Schema, declared_schema: Schema, config: Config) -> SplitTable | None:
    """Split a long or joined table into its levels. Return None for any other table.

    Args:
        table: The result of `prepare_table`.
        schema: Its complete schema.
        declared_schema: The user's schema. If it has `visits`, the table is not split.
        config: The table is not split with `one_row_per_patient`, or for a preset without histories.
    """
    if declared_schema.visits is not None or config.one_row_per_patient or not config.preset_spec.supports_histories:
        return None
    if schema.patient_key_within or not isinstance(schema.columns.get(schema.patient_key or ""), IdentifierType):
        return None
    if not all(is_scalar_column(table[name]) for name in schema.columns):
        return None
    patient_keys = KeyColumn.from_column(table[schema.patient_key])
    if (patient_keys.codes == NO_ROW).any() or patient_keys.cardinality == len(table):
        return None
    long_format = None
    layout = detect_joined_table(table, schema)
    if layout is None:
        long_format = detect_long_table(table, schema)
        if long_format is None:
            return None
        layout = _create_long_layout(table, schema, patient_keys, long_format)

    tables = split_joined_table(table, layout)
    database_schema = layout.to_database_schema()
    for name, level_table in tables.items():
        names = set(level_table.column_names)
        update: dict[str, object] = {
            "columns": {column: schema.columns[column] for column in level_table.column_names},
            "rules": [rule for rule in declared_schema.rules if names >= set(rule.column_names)],
            "find_rules": declared_schema.should_mine_constraints,
        }
        if name == database_schema.root:
            update["patient_key"] = schema.patient_key
        elif long_format:
            update["long"] = long_format
        database_schema.tables[name] = database_schema.tables[name].model_copy(update=update)
    # `prepare_table` has applied these settings.
    privacy = config.privacy.model_copy(update={"age_cap": None, "date_precision": None})
    database = prepare_database(
        Database(tables), database_schema, config.model_copy(update={"drop": [], "privacy": privacy})
    )
    notes = [
        f"The {rule.rule!r} rule on {format_name_list(rule.column_names)} is not enforced, because it spans levels "
        "of the table. Add `visits: {}` to the schema to learn the table as one."
        for rule in declared_schema.rules
        if not any(set(level_table.column_names) >= set(rule.column_names) for level_table in tables.values())
    ]
    database = replace(database, notes=[*database.notes, *notes])
    return SplitTable(_restore_persons(database, table, patient_keys), layout, table, schema)


def _create_long_layout(
    table: pa.Table, schema: Schema, patient_keys: KeyColumn, long_format: LongFormat
) -> JoinLayout:
    item_columns = {long_format.item, *long_format.values, *long_format.attributes}
    first_rows = patient_keys.first_rows[patient_keys.codes]
    patient_columns = []
    for name in schema.columns:
        _, codes = factorize_column(table[name])
        if name not in item_columns and np.array_equal(codes, codes[first_rows]):
            patient_columns.append(name)
    levels = [
        JoinLevel(name="patients", key=schema.patient_key, columns=patient_columns),
        JoinLevel(name="rows", key=None, columns=[name for name in schema.columns if name not in patient_columns]),
    ]
    return JoinLayout(levels=levels, column_names=list(schema.columns))


def _restore_persons(database: PreparedDatabase, table: pa.Table, patient_keys: KeyColumn) -> PreparedDatabase:
    """Assign the persons of the single `table`, which dropped columns may have linked, to the tables of `database`."""
    root = str(database.schema.root)
    _, persons = np.unique(table[PATIENT_ID_COLUMN].to_numpy()[np.sort(patient_keys.first_rows)], return_inverse=True)
    tables = {
        name: attach_patient_ids(
            level_table,
            persons if name == root else persons[database.get_ancestor_indices(name, root)],
            get_linkage_description(table),
        )
        for name, level_table in database.tables.items()
    }
    return replace(database, tables=tables)
