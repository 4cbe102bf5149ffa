"""Prepare a user's table and schema for training."""

from collections.abc import Sequence

import pyarrow as pa

from scoehr.common.errors import ScoehrError, require_columns
from scoehr.config.root import Config
from scoehr.io.loading import DEFAULT_READ_OPTIONS, ReadOptions, TableSource, load_table
from scoehr.io.patient_id_column import attach_dataframe_index
from scoehr.privacy.generalization import generalize_table
from scoehr.privacy.identifier_disjointness import exclude_real_identifiers
from scoehr.schema.table_schema import Schema, SchemaSource, load_schema
from scoehr.schema.visit_order import select_first_visits
from scoehr.schema_inference.infer import resolve_table
from scoehr.schema_inference.visits.structure import find_visit_order


def load_and_prepare_table(
    data: TableSource, schema: SchemaSource, config: Config, options: ReadOptions = DEFAULT_READ_OPTIONS
) -> tuple[pa.Table, Schema]:
    """Load a table and apply `prepare_table`.

    Args:
        data: A path, a data frame or an Arrow table.
        schema: The user's schema, which may be partial or absent.
        config: See `prepare_table`.
        options: The options for reading a file.
    """
    table, index_columns = attach_dataframe_index(load_table(data, options), data)
    return prepare_table(table, schema, config, index_columns)


def prepare_table(
    table: pa.Table, schema: SchemaSource, config: Config, index_columns: Sequence[str] = ()
) -> tuple[pa.Table, Schema]:
    """Return the table with its rows grouped into patients, and its complete schema.

    Args:
        table: The real rows.
        schema: The user's schema, which may be partial or absent.
        config: Its `drop` columns are used for the grouping and then removed. Its `one_row_per_patient`,
            `privacy.age_cap` and `privacy.date_precision` are applied.
        index_columns: The columns that come from a data frame's index. They are treated like `config.drop`.

    Raises:
        ScoehrError: If the table is empty, or lacks a column of `config.drop`.
    """
    require_columns(config.drop, table.column_names, "--drop")
    if not len(table):
        raise ScoehrError("The table has no rows.")
    complete_table = table
    table, schema = resolve_table(table, load_schema(schema), {*config.drop, *index_columns})
    schema = exclude_real_identifiers(schema, complete_table)
    if config.one_row_per_patient:
        table = select_first_visits(table, schema, find_visit_order(table, schema))
        schema = schema.model_copy(update={"visits": False})
    return generalize_table(table, schema, config.privacy)
