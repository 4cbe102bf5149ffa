"""Prepare a user's database and schema for training."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa

from scoehr.common.errors import ScoehrError, require_columns
from scoehr.common.formatting import format_name_list
from scoehr.config.privacy import PrivacyConfig
from scoehr.config.root import Config
from scoehr.io.database import Database, DatabaseSource, load_database
from scoehr.io.file_metadata import FileMetadata
from scoehr.io.loading import DEFAULT_READ_OPTIONS, ReadOptions
from scoehr.io.patient_id_column import PATIENT_ID_COLUMN, attach_patient_ids, get_linkage_description
from scoehr.io.read_notes import format_row_count
from scoehr.preprocessing.child_rules import find_unenforceable_rules
from scoehr.preprocessing.prepared_database import PreparedDatabase
from scoehr.preprocessing.row_links import LinkedTables, compute_ancestor_indices, link_rows, set_cells_to_null
from scoehr.privacy.age_capping import find_age_roles
from scoehr.privacy.generalization import generalize_table
from scoehr.privacy.identifier_disjointness import exclude_real_identifiers
from scoehr.schema.column_types import AnyColumnType, CategoryType, CodeType, DateType, IdentifierType, UnmodeledType
from scoehr.schema.database_schema import (
    DatabaseSchema,
    DatabaseSchemaSource,
    EmbeddedKey,
    TableSchema,
    load_database_schema,
)
from scoehr.schema.parsed_table import ParsedTable
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.column_types import infer_column_type
from scoehr.schema_inference.infer import resolve_table
from scoehr.schema_inference.record_linkage.links import compute_connected_components
from scoehr.schema_inference.relations.embedded_keys import find_embedded_keys, match_embedded_key_rows
from scoehr.schema_inference.relations.key_columns import KeyColumn, take_indices
from scoehr.schema_inference.relations.keys import infer_keys
from scoehr.schema_inference.relations.long_format import infer_long_format
from scoehr.schema_inference.relations.time_columns import complete_time_spec, find_time_column


def prepare_database(
    source: DatabaseSource | Database,
    schema: DatabaseSchemaSource,
    config: Config,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
) -> PreparedDatabase:
    """Load a database, infer its complete schema, handle invalid keys and assign each row to a person.

    Args:
        source: The real tables. See `load_database`.
        schema: The user's schema, which may be partial or absent.
        config: Its `drop` columns, each `COLUMN` or `TABLE.COLUMN`, are used for linking and then removed. Its
            `privacy.age_cap` and `privacy.date_precision` are applied.
        read_options: The options for reading files.

    Raises:
        ScoehrError: If the keys are ambiguous or cyclic, or if `schema` or `config` does not fit the tables.
    """
    if config.one_row_per_patient:
        raise ScoehrError("one_row_per_patient applies to a single table, not to a database.")
    database = source if isinstance(source, Database) else load_database(source, read_options)
    dropped_columns = _resolve_dropped_columns(config.drop, database.tables)
    empty_tables = {
        name: table.drop_columns(list(dropped_columns[name]))
        for name, table in database.tables.items()
        if not len(table)
    }
    source_tables = {name: table for name, table in database.tables.items() if len(table)}
    if len(source_tables) < 2:
        cause = f"there are no rows in {', '.join(map(repr, empty_tables))}" if empty_tables else "this one has fewer"
        raise ScoehrError(f"A database needs two tables with rows, but {cause}. Pass a single table on its own.")
    keys = infer_keys(source_tables, _restrict_schema(load_database_schema(schema), source_tables, empty_tables))
    linked = link_rows(source_tables, keys.schema)
    resolver = _TableResolver(source_tables, linked, config.privacy)
    for name in linked.schema.topological_order:
        table_schema = linked.schema.tables[name]
        key_columns = {table_schema.primary_key, *table_schema.foreign_keys}
        index_columns = set(database.index_columns.get(name, ())) - key_columns
        resolver.add_table(name, keys.identifier_columns[name], dropped_columns[name] | index_columns)
    _generalize_tables(resolver.tables, resolver.schemas, config.privacy)
    empty_notes = [f"Table {name!r} has no rows, so nothing is learned from it." for name in empty_tables]
    return PreparedDatabase(
        tables=resolver.tables,
        schema=DatabaseSchema(root=linked.schema.root, tables=resolver.schemas),
        key_indices=linked.key_indices,
        empty_tables=empty_tables,
        formats=database.formats,
        notes=[*database.notes, *empty_notes, *keys.notes, *linked.notes, *resolver.notes],
    )


def _resolve_dropped_columns(entries: Sequence[str], tables: Mapping[str, pa.Table]) -> dict[str, set[str]]:
    dropped_columns: dict[str, set[str]] = {name: set() for name in tables}
    for entry in entries:
        matches = [
            (name, column_name)
            for name, table in tables.items()
            for column_name in table.column_names
            if entry in (column_name, f"{name}.{column_name}")
        ]
        if not matches:
            raise ScoehrError(f"--drop names {entry!r}, which is no COLUMN or TABLE.COLUMN of the database.")
        for name, column_name in matches:
            dropped_columns[name].add(column_name)
    return dropped_columns


def _restrict_schema(schema: DatabaseSchema, names: Collection[str], empty_names: Collection[str]) -> DatabaseSchema:
    """Return `schema` without the empty tables, after checking that it names only tables of the database."""
    targets = [target for table in schema.tables.values() for target in table.foreign_keys.values()]
    for name in [*schema.tables, *targets, *filter(None, [schema.root])]:
        if name not in names and name not in empty_names:
            raise ScoehrError(f"The schema names the table {name!r}, but the tables are {', '.join(map(repr, names))}.")
    tables = {name: table for name, table in schema.tables.items() if name in names}
    parents = [target for table in tables.values() for target in table.foreign_keys.values()]
    for name in [*filter(None, [schema.root]), *parents]:
        if name in empty_names:
            raise ScoehrError(f"Table {name!r} has no rows, but the schema makes it the root or a parent.")
    return schema.model_copy(update={"tables": tables})


class _TableResolver:
    """Completes the schema of each table, in topological order."""

    def __init__(self, source_tables: Mapping[str, pa.Table], linked: LinkedTables, privacy: PrivacyConfig) -> None:
        self.source_tables = source_tables
        self.linked = linked
        self.privacy = privacy
        self.root = str(linked.schema.root)
        self.tables: dict[str, pa.Table] = {}
        self.schemas: dict[str, TableSchema] = {}
        self.notes: list[str] = []

    def add_table(self, name: str, identifier_columns: set[str], dropped_columns: set[str]) -> None:
        """Resolve the table `name`, given its columns that hold keys and those to drop."""
        declared = self._drop_keys(name, dropped_columns)
        if declared.reference:
            self.tables[name] = self.source_tables[name].drop_columns(list(dropped_columns))
            self.schemas[name] = declared
            return
        table = self.linked.tables[name]
        identifier_columns = identifier_columns | set(filter(None, [self.linked.schema.tables[name].primary_key]))
        try:
            single_schema = self._declare_key_types(table, declared, identifier_columns)
            person_indices = self._assign_persons(name, table)
            table, embedded_keys = self._remove_embedded_keys(name, table, identifier_columns, person_indices)
            if name == self.root:
                table, schema = self._resolve_root(table, single_schema, dropped_columns)
            else:
                table = attach_patient_ids(table, person_indices, get_linkage_description(self.tables[self.root]))
                table, schema = resolve_table(table, single_schema, dropped_columns)
            schema = self._exclude_real_keys(name, schema)
            update = {field: getattr(schema, field) for field in schema.model_fields_set}
            update["embedded_keys"] = [key for key in embedded_keys if {key.column, *key.when} <= schema.columns.keys()]
            self.tables[name] = table
            self.schemas[name] = declared.model_copy(update=update | self._infer_structure(name, table, schema))
            self._remove_unenforceable_rules(name)
        except ScoehrError as error:
            raise ScoehrError(f"Table {name!r}: {error}") from None

    def _remove_unenforceable_rules(self, name: str) -> None:
        """Keep in the schema of the table `name` only the rules that its output satisfies."""
        schema = self.schemas[name]
        if name == self.root or not schema.rules:
            return
        rules = find_unenforceable_rules(self.tables[name], schema, not self.linked.schema.get_children(name))
        self.schemas[name] = schema.model_copy(update={"rules": [rule for rule in schema.rules if rule not in rules]})
        self.notes += [
            f"Table {name!r}: the {rule.rule!r} rule on {format_name_list(rule.column_names)} is not enforced, "
            "because these columns are generated separately."
            for rule in rules
            if rule.why is None
        ]

    def _drop_keys(self, name: str, dropped_columns: set[str]) -> TableSchema:
        """Return the schema of the table `name` without its dropped keys, which must link no patient data."""
        schemas = self.linked.schema.tables
        table_schema = schemas[name]
        is_referenced = any(name in other.foreign_keys.values() for other in schemas.values())
        required_keys = {*self.linked.key_indices.get(name, ()), table_schema.primary_key if is_referenced else None}
        if dropped_keys := dropped_columns & required_keys:
            raise ScoehrError(
                f"--drop cannot remove {name}.{min(dropped_keys)}, which links tables. "
                "Keys of patient data are replaced in the output."
            )
        return table_schema.model_copy(
            update={
                "primary_key": None if table_schema.primary_key in dropped_columns else table_schema.primary_key,
                "foreign_keys": {
                    column: target
                    for column, target in table_schema.foreign_keys.items()
                    if column not in dropped_columns
                },
            }
        )

    def _declare_key_types(self, table: pa.Table, declared: TableSchema, identifier_columns: set[str]) -> Schema:
        """Return the single-table schema in which keys are identifiers, and keys of reference tables are categories."""
        column_types: dict[str, AnyColumnType] = dict(declared.columns)
        for name in identifier_columns:
            if not isinstance(column_types.get(name), UnmodeledType):
                column_types[name] = IdentifierType(why="a key of the database")
        file_metadata = FileMetadata.from_arrow_schema(table.schema)
        for name, target in declared.foreign_keys.items():
            if name not in column_types:
                column_type = infer_column_type(name, table[name], file_metadata.get_column_metadata(name))
                category_type = CategoryType(why=f"a key of the reference table {target!r}")
                column_types[name] = column_type if isinstance(column_type, CodeType) else category_type
        return declared.to_single_table_schema().model_copy(update={"columns": column_types})

    def _assign_persons(self, name: str, table: pa.Table) -> np.ndarray:
        """Return each row's person. The root is not grouped yet, so each of its rows counts as one."""
        if name == self.root:
            return np.arange(len(table))
        return self.tables[self.root][PATIENT_ID_COLUMN].to_numpy()[self.linked.root_indices[name]]

    def _resolve_root(self, table: pa.Table, declared: Schema, dropped_columns: set[str]) -> tuple[pa.Table, Schema]:
        """Group the root's rows by record linkage. Rows that repeat a primary key are one person too."""
        primary_key = self.linked.schema.tables[self.root].primary_key
        resolved_table, schema = resolve_table(table, declared, dropped_columns)
        groupings = [resolved_table[PATIENT_ID_COLUMN].to_numpy()]
        if primary_key:
            groupings.append(KeyColumn.from_column(table[primary_key]).codes)
        person_indices = compute_connected_components(groupings, len(table)).astype(np.int64)
        description = get_linkage_description(resolved_table) or (repr(primary_key) if primary_key else "")
        resolved_table = attach_patient_ids(resolved_table, person_indices, description)
        if schema.patient_key is None and primary_key in schema.columns:
            schema = schema.model_copy(update={"patient_key": primary_key})
        return resolved_table, schema

    def _remove_embedded_keys(
        self, name: str, table: pa.Table, identifier_columns: set[str], person_indices: np.ndarray
    ) -> tuple[pa.Table, list[EmbeddedKey]]:
        schema = self.linked.schema
        keys = {}
        for ancestor in schema.get_ancestors(name):
            rows = compute_ancestor_indices(schema, self.linked.key_indices, name, ancestor)
            for key_name in filter(None, [self.schemas[ancestor].primary_key, self.schemas[ancestor].patient_key]):
                key = KeyColumn.from_column(self.tables[ancestor][key_name])
                keys[ancestor, key_name] = KeyColumn(key.labels, take_indices(key.codes, rows))
        if primary_key := schema.tables[name].primary_key:
            keys[name, primary_key] = KeyColumn.from_column(table[primary_key])
        embedded_keys = list(schema.tables[name].embedded_keys)
        searched_exclusions = {*identifier_columns, *schema.tables[name].key_columns}
        detected_keys = find_embedded_keys(table, keys, searched_exclusions, person_indices, self.privacy.k)
        for detected in detected_keys:
            if not any((known.column, known.when) == (detected.column, detected.when) for known in embedded_keys):
                embedded_keys.append(detected)
        for embedded in embedded_keys:
            require_columns([embedded.column, *embedded.when], table.column_names, "The schema's `embedded_keys`")
            row_mask = match_embedded_key_rows(table, embedded)
            table = set_cells_to_null(table, embedded.column, row_mask)
            self.notes.append(
                f"Table {name!r} has {format_row_count(int(row_mask.sum()))} whose {embedded.column!r} repeats the key "
                f"{embedded.table}.{embedded.key}: these cells are not learned."
            )
        return table, embedded_keys

    def _exclude_real_keys(self, name: str, schema: Schema) -> Schema:
        """Keep fresh identifiers disjoint from the input's, including those of removed rows and orphan keys."""
        schema = exclude_real_identifiers(schema, self.source_tables[name])
        primary_key = str(self.linked.schema.tables[name].primary_key)
        key_type = schema.columns.get(primary_key)
        if not isinstance(key_type, IdentifierType):
            return schema
        referencing_values = [
            KeyColumn.from_column(self.source_tables[child][column_name]).labels
            for child, child_schema in self.linked.schema.tables.items()
            for column_name, target in child_schema.foreign_keys.items()
            if target == name
        ]
        key_type = key_type.exclude_values(referencing_values, len(self.source_tables[name]))
        return schema.model_copy(update={"columns": schema.columns | {primary_key: key_type}})

    def _infer_structure(self, name: str, table: pa.Table, schema: Schema) -> dict[str, object]:
        """Return the `time` and `long` fields of the table `name`."""
        declared = self.linked.schema.tables[name]
        parent = self.linked.schema.get_parent(name)
        if parent is None:
            return {}
        parent_indices = self.linked.key_indices[name][str(declared.parent_key)]
        time_spec = find_time_column(table, schema) if declared.time is None else declared.time
        if time_spec:
            time_spec = complete_time_spec(
                time_spec, table, schema, self.tables[parent], self.schemas[parent], parent_indices
            )
        long_format = declared.long
        if long_format is None:
            long_format = infer_long_format(table, schema, parent_indices, time_spec.column if time_spec else None)
        elif long_format:
            column_names = [long_format.item, *long_format.values, *long_format.attributes]
            require_columns(column_names, schema.columns, "The schema's `long`")
        return {"time": time_spec or False, "long": long_format or False}


def _generalize_tables(tables: dict[str, pa.Table], schemas: dict[str, TableSchema], privacy: PrivacyConfig) -> None:
    """Apply the age cap and date precision of `privacy` to `tables` and `schemas` in place. Rows keep their order."""
    patient_schemas = {name: schema for name, schema in schemas.items() if not schema.reference}
    capped_tables = _find_tables_with_ages(tables, patient_schemas) if privacy.age_cap else []
    for name, schema in patient_schemas.items():
        table_privacy = privacy if name in capped_tables else privacy.model_copy(update={"age_cap": None})
        unordered_schema = schema.to_single_table_schema().model_copy(update={"visits": False})
        tables[name], generalized = generalize_table(tables[name], unordered_schema, table_privacy)
        schemas[name] = schema.model_copy(update={"columns": generalized.columns, "rules": generalized.rules})


def _find_tables_with_ages(tables: Mapping[str, pa.Table], schemas: Mapping[str, TableSchema]) -> list[str]:
    dated_tables = {
        name
        for name, schema in schemas.items()
        if any(isinstance(column_type, DateType) for column_type in schema.columns.values())
    }
    names = []
    for name, schema in schemas.items():
        roles = find_age_roles(ParsedTable(schema.parse_table(tables[name]), schema.modeled_columns), schema)
        birth_columns = [column_name for column_name, role in roles.items() if role == "birth"]
        if birth_columns and dated_tables - {name}:
            raise ScoehrError(
                f"privacy.age_cap cannot limit the ages that {name}.{birth_columns[0]} implies together with the dates "
                "of other tables. Replace the column with an age, or remove it with --drop."
            )
        if roles:
            names.append(name)
    if not names:
        raise ScoehrError("privacy.age_cap is set, but no column is named like an age. Mark one with `age: true`.")
    return names
