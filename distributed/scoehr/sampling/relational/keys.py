"""Write fresh identifiers, foreign keys and embedded keys into a generated table."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.common.parsed_column import get_value_dtype
from scoehr.common.seeding import SampleSeed
from scoehr.preprocessing.codec import TableCodec
from scoehr.sampling.relational.child_table import GeneratedTable
from scoehr.schema.column_types import IdentifierType, PresenceType
from scoehr.schema.column_types.presence import PRESENT_LABEL
from scoehr.schema.database_schema import DatabaseSchema
from scoehr.schema_inference.relations.embedded_keys import match_embedded_key_rows


def assign_keys(
    name: str,
    tables: Mapping[str, GeneratedTable],
    schema: DatabaseSchema,
    codec: TableCodec,
    identifier_range: range,
    total_row_count: int,
    seed: SampleSeed,
    rng: np.random.Generator,
) -> None:
    """Replace the placeholders in the identifier columns of the child table `name`, in place.

    Args:
        name: The table.
        tables: The chunk's tables so far, including `name`.
        schema: The schema of the database.
        codec: The codec of the table's steps.
        identifier_range: The indices of the table's rows among all chunks.
        total_row_count: An upper bound on those indices.
        seed: The seed of the identifiers.
        rng: The generator that selects among second parents.
    """
    table = tables[name]
    table_schema = schema.tables[name]
    visit_spec = codec.table_schema.visits
    for column_name, column_type in codec.unmodeled_column_types.items():
        if not isinstance(column_type, IdentifierType):
            continue
        placeholders = table.columns[column_name]
        dtype = codec.output_arrow_schema.field(column_name).type
        target = table_schema.foreign_keys.get(column_name)
        if target in schema.patient_tables:
            rows = table.ancestor_rows.get(target)
            if rows is None:
                rows = _select_second_parents(table, tables.get(target), rng)
            if target in tables:
                keys = (
                    tables[target].columns[str(schema.tables[target].primary_key)].take(pa.array(rows, mask=rows < 0))
                )
            else:
                keys = pa.nulls(len(table))
            values = _cast_keys(keys, dtype)
        else:
            values = column_type.generate_values(
                identifier_range, total_row_count, dtype, seed, f"{name}.{column_name}"
            )
            if visit_spec and column_name in visit_spec.fixed:
                parents = next(iter(table.ancestor_rows.values()))
                values = values.take(np.searchsorted(parents, parents))
        presence_type = codec.table_schema.columns[column_name]
        if isinstance(presence_type, PresenceType) and column_name != table_schema.parent_key:
            is_present = presence_type.parse_column(pa.chunked_array(placeholders)).has_label(PRESENT_LABEL)
            values = pc.if_else(is_present, values, placeholders.cast(values.type, safe=False))
        table.columns[column_name] = values


def fill_embedded_keys(name: str, tables: Mapping[str, GeneratedTable], schema: DatabaseSchema) -> None:
    """Write the fresh keys into the cells of `tables[name]` that `schema` marks as embedded keys, in place."""
    table = tables[name]
    for embedded in schema.tables[name].embedded_keys:
        keys = tables[embedded.table].columns[embedded.key]
        if embedded.table != name:
            keys = keys.take(table.ancestor_rows[embedded.table])
        values = table.columns[embedded.column]
        dtype = get_value_dtype(values.type)
        keys = _cast_keys(keys, dtype)
        row_mask = match_embedded_key_rows(pa.table(table.columns), embedded)
        table.columns[embedded.column] = pc.if_else(row_mask, keys, values.cast(dtype))


def _cast_keys(keys: pa.Array | pa.ChunkedArray, dtype: pa.DataType) -> pa.Array | pa.ChunkedArray:
    """Return `keys` as `dtype`, or unchanged if it cannot hold them: a wider type is preferable to an orphan."""
    try:
        return keys.cast(get_value_dtype(dtype))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return keys


def _select_second_parents(
    table: GeneratedTable, target: GeneratedTable | None, rng: np.random.Generator
) -> np.ndarray:
    """Return a row of `target` with the same nearest ancestor for each row of `table`, or -1 if there is none.

    It is the latest row that does not start after the row of `table`, or else a random one.
    """
    if target is None:
        return np.full(len(table), -1)
    ancestor = next(name for name in table.ancestor_rows if name in target.ancestor_rows)
    groups = table.ancestor_rows[ancestor]
    target_groups = target.ancestor_rows[ancestor]
    starts = np.searchsorted(target_groups, groups)
    counts = np.searchsorted(target_groups, groups, side="right") - starts
    rows = np.where(counts > 0, starts + rng.integers(counts.clip(min=1)), -1)
    if table.times is not None and target.times is not None:
        matches = pd.merge_asof(
            pd.DataFrame({"group": groups, "time": table.times}).reset_index(names="row").sort_values("time"),
            pd.DataFrame({"group": target_groups, "time": target.times}).reset_index(names="match").sort_values("time"),
            on="time",
            by="group",
        ).dropna()
        rows[matches["row"]] = matches["match"]
    return rows
