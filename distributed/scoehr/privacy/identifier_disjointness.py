"""Keep generated identifiers disjoint from the real values of other columns."""

import pyarrow as pa

from scoehr.common.parsed_column import factorize_column, get_value_dtype, is_string_dtype
from scoehr.io.patient_id_column import get_data_columns
from scoehr.schema.column_types import IdentifierType
from scoehr.schema.table_schema import Schema


def exclude_real_identifiers(schema: Schema, table: pa.Table) -> Schema:
    """Return `schema` with identifiers that avoid the values of every column of `table` that is not modeled.

    `table` may have columns that `schema` does not list, such as dropped ones.
    """
    identifier_types = {
        name: column_type for name, column_type in schema.columns.items() if isinstance(column_type, IdentifierType)
    }
    if not identifier_types:
        return schema
    modeled_columns = schema.modeled_columns
    value_arrays = [
        factorize_column(table[name])[0]
        for name in get_data_columns(table)
        if name not in modeled_columns and _can_hold_identifiers(get_value_dtype(table[name].type))
    ]
    disjoint_types = {
        name: identifier_type.exclude_values(value_arrays, len(table))
        for name, identifier_type in identifier_types.items()
    }
    return schema.model_copy(update={"columns": schema.columns | disjoint_types})


def _can_hold_identifiers(dtype: pa.DataType) -> bool:
    return (
        is_string_dtype(dtype)
        or pa.types.is_integer(dtype)
        or pa.types.is_floating(dtype)
        or pa.types.is_decimal(dtype)
    )
