"""Recognize a table that is the join of several levels, split it into those tables, and join them again."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd
import pyarrow as pa

from scoehr.common.frozen_model import FrozenModel
from scoehr.common.parsed_column import factorize_column
from scoehr.schema.column_types import IdentifierType
from scoehr.schema.database_schema import DatabaseSchema, TableSchema
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.column_types.identifiers import STAFF_NOUN_PATTERN
from scoehr.schema_inference.column_types.profile import normalize_column_name
from scoehr.schema_inference.relations.key_columns import NO_ROW, KeyColumn, is_scalar_column, take_indices

_MIN_ROWS_PER_KEY = 1.2


class JoinLevel(FrozenModel):
    """One of the tables of which a joined table consists."""

    name: str
    key: str | None
    """The primary key. The last level has none."""
    columns: list[str]
    """The columns of this level, including `key` but not the parent's key."""


class JoinLayout(FrozenModel):
    """The levels of a joined table, from the patients to the rows."""

    levels: list[JoinLevel]
    column_names: list[str]
    """The column order of the joined table."""

    def to_database_schema(self) -> DatabaseSchema:
        """Return the partial schema that declares the keys of the result of `split_joined_table`."""
        tables = {}
        foreign_keys: dict[str, str] = {}
        for level in self.levels:
            tables[level.name] = TableSchema(primary_key=level.key, foreign_keys=foreign_keys)
            foreign_keys = {level.key: level.name} if level.key else {}
        return DatabaseSchema(root=self.levels[0].name, tables=tables)


def detect_joined_table(table: pa.Table, schema: Schema) -> JoinLayout | None:
    """Return the levels of `table` if it repeats the rows of an entity below the patient, and otherwise None.

    Such an entity, like an admission, has an identifier that repeats, belongs to one patient, and determines columns
    that the patient does not. A table with one row per visit has none.

    Args:
        table: The real rows.
        schema: The complete schema of `table`.
    """
    if schema.patient_key is None or schema.patient_key_within:
        return None
    names = list(schema.columns)
    if not all(is_scalar_column(table[name]) for name in names):
        return None
    patient_keys = KeyColumn.from_column(table[schema.patient_key])
    keys = {
        name: KeyColumn.from_column(table[name])
        for name, column_type in schema.columns.items()
        if isinstance(column_type, IdentifierType) and not re.search(STAFF_NOUN_PATTERN, normalize_column_name(name))
    }
    keys = {name: key for name, key in keys.items() if key.row_counts.sum() >= _MIN_ROWS_PER_KEY * key.cardinality > 0}
    if len(keys.keys() - {schema.patient_key}) == 0 or (patient_keys.codes == NO_ROW).any():
        return None
    codes = {name: factorize_column(table[name])[1] for name in names}

    def find_constant_columns(key: KeyColumn, candidates: list[str]) -> list[str]:
        rows = np.flatnonzero(key.codes != NO_ROW)
        first_rows = key.first_rows[key.codes[rows]]
        return [name for name in candidates if np.array_equal(codes[name][rows], codes[name][first_rows])]

    levels = [JoinLevel(name="patients", key=schema.patient_key, columns=find_constant_columns(patient_keys, names))]
    remaining = [name for name in names if name not in levels[0].columns]
    for name, key in sorted(keys.items(), key=lambda entry: entry[1].cardinality):
        if name not in remaining or not find_constant_columns(key, [str(levels[-1].key)]):
            continue
        columns = find_constant_columns(key, remaining)
        # As in a left join, a row without this key must have no value at this level or below.
        is_left_join = _find_empty_rows(table, remaining)[key.codes == NO_ROW].all()
        if is_left_join and 1 < len(columns) < len(remaining):
            levels.append(JoinLevel(name=f"level_{len(levels) + 1}", key=name, columns=columns))
            remaining = [other for other in remaining if other not in columns]
    if len(levels) == 1 or schema.patient_key not in levels[0].columns:
        return None
    layout = JoinLayout(levels=[*levels, JoinLevel(name="rows", key=None, columns=remaining)], column_names=names)
    is_lossless = len(join_tables(split_joined_table(table, layout), layout)) == len(table)
    return layout if is_lossless else None


def split_joined_table(table: pa.Table, layout: JoinLayout) -> dict[str, pa.Table]:
    """Split `table` into one table for each level of `layout`. Each child also gets its parent's key."""
    tables = {}
    parent_keys: list[str] = []
    for level in layout.levels:
        if level.key:
            rows = np.sort(KeyColumn.from_column(table[level.key]).first_rows)
        else:
            parent_key = KeyColumn.from_column(table[parent_keys[0]])
            sibling_counts = take_indices(parent_key.row_counts, parent_key.codes)
            # A left join gives a parent without children one empty row.
            rows = np.flatnonzero((sibling_counts > 1) | ~_find_empty_rows(table, level.columns))
        tables[level.name] = table.select([*parent_keys, *level.columns]).take(rows)
        parent_keys = [level.key] if level.key else []
    return tables


def join_tables(tables: Mapping[str, pa.Table], layout: JoinLayout) -> pa.Table:
    """Left-join `tables` as in `layout`. This inverts `split_joined_table`, with each parent's rows adjacent."""
    joined = tables[layout.levels[0].name]
    for parent_level, level in zip(layout.levels, layout.levels[1:], strict=False):
        child = tables[level.name]
        parent_rows = KeyColumn.from_column(child[parent_level.key]).match_rows(
            KeyColumn.from_column(joined[parent_level.key])
        )
        pairs = pd.DataFrame({"parent": np.arange(len(joined))}).merge(
            pd.DataFrame({"parent": parent_rows, "child": pd.array(np.arange(len(child)), "Int64")}), how="left"
        )
        joined = joined.take(pairs["parent"].to_numpy())
        child_rows = pa.array(pairs["child"])
        for name in level.columns:
            joined = joined.append_column(child.field(name), child[name].take(child_rows))
    return joined.select(layout.column_names)


def _find_empty_rows(table: pa.Table, column_names: list[str]) -> np.ndarray:
    return np.all([table[name].is_null().to_numpy() for name in column_names], axis=0)
