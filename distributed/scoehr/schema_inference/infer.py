"""Infer a table's schema and patient grouping, keeping everything that the user's schema declares."""

from collections.abc import Collection

import pyarrow as pa

from scoehr.common.errors import ScoehrError, require_columns
from scoehr.common.limits import check_cell_sizes, check_column_count
from scoehr.io.file_metadata import FileMetadata
from scoehr.io.patient_id_column import PATIENT_ID_COLUMN, attach_patient_ids, get_data_columns
from scoehr.schema.column_types import AnyColumnType, IdentifierType, PseudonymType, TextType
from scoehr.schema.table_schema import FORMAT_VERSION, Schema
from scoehr.schema_inference.column_types import infer_column_type
from scoehr.schema_inference.column_types.pii import reconcile_pseudonym_types
from scoehr.schema_inference.column_types.value_types import reconcile_date_formats, reconcile_integer_categories
from scoehr.schema_inference.constraints.pipeline import infer_constraints
from scoehr.schema_inference.record_linkage.factorized_columns import get_forward_fill_indices
from scoehr.schema_inference.record_linkage.grouping import PatientGrouping
from scoehr.schema_inference.visits.structure import infer_visit_spec


def infer_schema(table: pa.Table, declared_schema: Schema | None = None) -> Schema:
    """Return the complete schema of `table`, keeping everything that `declared_schema` specifies."""
    _, schema = resolve_table(table, declared_schema or Schema())
    return schema


def resolve_table(
    table: pa.Table, declared_schema: Schema, dropped_columns: Collection[str] = ()
) -> tuple[pa.Table, Schema]:
    """Group a table's rows by patient, drop columns and infer the complete schema.

    Rows are grouped before columns are dropped, because a dropped column may be the only one that links them.

    Args:
        table: The real data. If it already has `PATIENT_ID_COLUMN`, that grouping is kept.
        declared_schema: The user's possibly partial schema.
        dropped_columns: Columns to remove from the table and the schema.

    Returns:
        The table with `PATIENT_ID_COLUMN` and without `dropped_columns`, and its schema.
    """
    column_types = infer_column_types(table, declared_schema)
    if PATIENT_ID_COLUMN in table.column_names:
        schema = declared_schema.model_copy(update={"columns": column_types}).drop_columns(dropped_columns)
    else:
        grouping = PatientGrouping.from_table(table, column_types, declared_schema, dropped_columns)
        schema = apply_grouping(grouping, declared_schema, dropped_columns)
        table = _attach_grouping(table, grouping)
    table = table.drop_columns(list(dropped_columns))
    completed_types = {
        name: complete_column_type(name, column_type, table[name]) for name, column_type in schema.columns.items()
    }
    # An explicit `patient_key=None` declares that every row is a distinct patient, so otherwise the field stays unset.
    if schema.patient_key is None and not declared_schema.declares_distinct_patients:
        schema = Schema(columns=completed_types)
    else:
        schema = Schema(
            patient_key=schema.patient_key, patient_key_within=schema.patient_key_within, columns=completed_types
        )
    declared_schema = declared_schema.drop_columns(dropped_columns)
    schema = infer_constraints(table, schema, declared_schema)
    return table, infer_visit_spec(table, schema, declared_schema)


def infer_column_types(table: pa.Table, declared_schema: Schema) -> dict[str, AnyColumnType]:
    """Return the type of each column of `table`: the one in `declared_schema`, or else an inferred one.

    Raises:
        ScoehrError: If `declared_schema` has a newer format version or names an absent column, or if `table` has too
            many columns.
    """
    if declared_schema.version > FORMAT_VERSION:
        raise ScoehrError(
            f"The schema has format version {declared_schema.version}, from a newer ScoEHR. "
            f"This release supports versions up to {FORMAT_VERSION}. Upgrade ScoEHR to use the schema."
        )
    column_names = get_data_columns(table)
    require_columns([*declared_schema.columns, *declared_schema.key_columns], column_names, "The schema")
    check_column_count(len(column_names))
    file_metadata = FileMetadata.from_arrow_schema(table.schema)
    column_types = {
        name: declared_schema.columns.get(name)
        or infer_column_type(name, table[name], file_metadata.get_column_metadata(name))
        for name in column_names
    }
    patient_key = declared_schema.patient_key
    if patient_key is not None and not isinstance(column_types[patient_key], IdentifierType | TextType):
        column_types[patient_key] = IdentifierType(why="the patient key")
    column_types = reconcile_pseudonym_types(table, column_types, declared_schema.columns)
    return reconcile_date_formats(table, reconcile_integer_categories(table, column_types))


def apply_grouping(grouping: PatientGrouping, declared_schema: Schema, dropped_columns: Collection[str]) -> Schema:
    """Return `declared_schema` with the patient key and column types that `grouping` implies.

    Args:
        grouping: The result of record linkage.
        declared_schema: The user's schema. Its column types take precedence.
        dropped_columns: Columns to remove from the result.
    """
    column_types = {name: column.column_type for name, column in grouping.columns.items()}
    column_types |= grouping.infer_identifying_column_types()
    column_types |= {name: grouping.columns[name].column_type for name in declared_schema.columns}
    schema = declared_schema.model_copy(update={"columns": column_types}).drop_columns(dropped_columns)
    if declared_schema.declares_distinct_patients:
        return schema
    key_link = grouping.select_patient_key(schema.columns) if schema.patient_key is None else grouping.linkage.links[0]
    if key_link is None:
        return schema
    scope_columns = [name for name in key_link.scope_columns if name in schema.columns]
    return schema.model_copy(update={"patient_key": key_link.column, "patient_key_within": scope_columns})


def _attach_grouping(table: pa.Table, grouping: PatientGrouping) -> pa.Table:
    """Add `PATIENT_ID_COLUMN`, and forward-fill keys that are present only in each patient's first row."""
    for link in grouping.linkage.links:
        if link.is_forward_filled:
            source_indices = get_forward_fill_indices(grouping.columns[link.column].codes)
            filled_column = table[link.column].take(source_indices)
            table = table.set_column(table.column_names.index(link.column), table.field(link.column), filled_column)
    return attach_patient_ids(table, grouping.patient_ids, grouping.linkage.describe_links())


def complete_column_type(name: str, column_type: AnyColumnType, column: pa.ChunkedArray) -> AnyColumnType:
    """Infer the unset parameters of a column type, such as its date format or pseudonyms.

    Args:
        name: The column name.
        column_type: The declared or inferred type.
        column: The column's values.

    Raises:
        ScoehrError: If a cell exceeds the size limit, or the values are incompatible with `column_type`.
    """
    try:
        check_cell_sizes(column)
        if isinstance(column_type, PseudonymType):
            column_type = column_type.assign_pseudonyms(name, column)
        return column_type.infer_parameters(column)
    except ScoehrError as error:
        raise ScoehrError(f"Column {name!r}: {error}.") from None
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise ScoehrError(f"Column {name!r} has type {column.type}, which cannot be a {column_type.kind}.") from None
