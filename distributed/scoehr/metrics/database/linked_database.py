"""A real or synthetic database whose keys are resolved to row indices. Unlike training, this repairs nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.common.errors import ScoehrError
from scoehr.common.parsed_column import ParsedColumn, get_value_dtype
from scoehr.io.patient_id_column import PATIENT_ID_COLUMN, get_data_columns
from scoehr.schema.database_schema import DatabaseSchema, EmbeddedKey, TimeKind
from scoehr.schema.event_times import parse_times
from scoehr.schema.parsed_table import SECONDS_PER_DAY
from scoehr.schema_inference.relations.embedded_keys import match_embedded_key_rows
from scoehr.schema_inference.relations.key_columns import NO_ROW, KeyColumn, take_indices

TIME_UNITS = {"date": ("days", SECONDS_PER_DAY), "elapsed": ("hours", 3600), "offset": (None, 1)}
"""By kind of time, the name of the unit in which it is measured, and that unit in those of `parse_times`."""


def qualify_name(table_name: str, column_name: str) -> str:
    """Return the name by which the metrics refer to the column `column_name` of the table `table_name`."""
    return f"{table_name}.{column_name}"


def take_numbers(numbers: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `numbers[rows]`, with NaN where `rows` is `NO_ROW`."""
    return np.append(numbers, np.nan)[rows]


def remove_embedded_keys(table: pa.Table, embedded_keys: list[EmbeddedKey]) -> pa.Table:
    """Return `table` with nulls in the cells that `embedded_keys` describe."""
    for embedded_key in embedded_keys:
        column = table[embedded_key.column]
        column = column.cast(get_value_dtype(column.type))
        column = pc.if_else(match_embedded_key_rows(table, embedded_key), pa.scalar(None, column.type), column)
        table = table.set_column(table.column_names.index(embedded_key.column), embedded_key.column, column)
    return table


@dataclass(frozen=True)
class LinkedDatabase:
    """The tables of patient data. Every array has one entry per row of its table."""

    schema: DatabaseSchema
    tables: dict[str, pa.Table]
    """The tables, with nulls in the cells of embedded keys."""
    source_tables: Mapping[str, pa.Table]
    """The tables as they were given."""
    key_indices: dict[str, dict[str, np.ndarray]]
    """By table and foreign key, the first row of the referenced table that has the key, or `NO_ROW`."""
    root_indices: dict[str, np.ndarray]
    """By table, the row of the root table, or `NO_ROW` for an orphan."""
    root_person_ids: np.ndarray
    """The non-negative person ID of each row of the root table."""
    _parsed_columns: dict[tuple[str, str], ParsedColumn] = field(default_factory=dict)

    @classmethod
    def from_tables(cls, tables: Mapping[str, pa.Table], schema: DatabaseSchema) -> Self:
        """Resolve the keys of `tables`, which must have all tables and columns of patient data in `schema`.

        People are identified by the root's `PATIENT_ID_COLUMN` if it has one, and otherwise by its patient key.
        """
        root = str(schema.root)
        key_indices: dict[str, dict[str, np.ndarray]] = {}
        root_indices = {root: np.arange(len(tables[root]))}
        for name in schema.patient_tables:
            table_schema = schema.tables[name]
            key_indices[name] = {}
            root_indices.setdefault(name, np.full(len(tables[name]), NO_ROW))
            for column_name, target in table_schema.foreign_keys.items():
                if schema.tables[target].reference:
                    continue
                target_key = KeyColumn.from_column(tables[target][schema.tables[target].primary_key])
                indices = KeyColumn.from_column(tables[name][column_name]).match_rows(target_key)
                key_indices[name][column_name] = indices
                implied_roots = take_indices(root_indices[target], indices)
                is_decisive = (implied_roots != NO_ROW) & ((root_indices[name] == NO_ROW) | (target == root))
                root_indices[name] = np.where(is_decisive, implied_roots, root_indices[name])
        person_keys = schema.tables[root].compute_patient_ids(tables[root])
        return cls(
            schema=schema,
            tables={
                name: remove_embedded_keys(tables[name], schema.tables[name].embedded_keys)
                for name in schema.patient_tables
            },
            source_tables=tables,
            key_indices=key_indices,
            root_indices=root_indices,
            root_person_ids=root_indices[root] if person_keys is None else pd.factorize(person_keys)[0],
        )

    @property
    def person_count(self) -> int:
        return len(np.unique(self.root_person_ids))

    def get_person_ids(self, table_name: str) -> np.ndarray:
        """Return the person of each row of `table_name`, or `NO_ROW` for an orphan."""
        return take_indices(self.root_person_ids, self.root_indices[table_name])

    def get_ancestor_indices(self, table_name: str, ancestor: str) -> np.ndarray:
        """Return the row in `ancestor` of each row of `table_name`, or `NO_ROW`. A table is its own ancestor."""
        if ancestor == self.schema.root:
            return self.root_indices[table_name]
        if ancestor == table_name:
            return np.arange(len(self.tables[table_name]))
        parent_indices = self.key_indices[table_name][str(self.schema.tables[table_name].parent_key)]
        parent = str(self.schema.get_parent(table_name))
        return take_indices(self.get_ancestor_indices(parent, ancestor), parent_indices)

    def get_series_ids(self, table_name: str) -> np.ndarray:
        """Return an ID that the rows of the child `table_name` share if they have the same parent key.

        Orphans that share a key are one series too. Rows with a null key are grouped by their root row.
        """
        key = KeyColumn.from_column(self.tables[table_name][self.schema.tables[table_name].parent_key])
        return np.where(key.codes == NO_ROW, key.cardinality + 1 + self.root_indices[table_name], key.codes)

    def parse_column(self, table_name: str, column_name: str) -> ParsedColumn:
        """Return the modeled column `column_name` of `table_name`, which is parsed only once."""
        if (table_name, column_name) not in self._parsed_columns:
            column_type = self.schema.tables[table_name].modeled_columns[column_name]
            try:
                parsed = column_type.parse_column(self.tables[table_name][column_name])
            except pa.ArrowException:
                raise ScoehrError(
                    f"Column {qualify_name(table_name, column_name)!r} has type"
                    f" {self.tables[table_name][column_name].type}, which cannot be compared with the training table's"
                    f" {column_type.kind} column. Convert it to the training table's type."
                ) from None
            self._parsed_columns[table_name, column_name] = parsed
        return self._parsed_columns[table_name, column_name]

    def get_times(self, table_name: str) -> np.ndarray:
        """Return each row's time in the unit of `TIME_UNITS`, or NaN. `table_name` must have a time column."""
        time_spec = self.schema.tables[table_name].time
        assert time_spec and time_spec.kind
        return self.parse_times(table_name, time_spec.column, time_spec.kind)

    def get_parent_times(self, table_name: str, column_name: str) -> np.ndarray:
        """Return the parent's time in `column_name` for each row of `table_name`, in the unit of `get_times`."""
        time_spec = self.schema.tables[table_name].time
        assert time_spec and time_spec.kind
        parent = str(self.schema.get_parent(table_name))
        parent_times = self.parse_times(parent, column_name, time_spec.kind)
        return take_numbers(parent_times, self.get_ancestor_indices(table_name, parent))

    def get_relative_times(self, table_name: str) -> np.ndarray:
        """Return the result of `get_times` for `table_name`, less the parent's start time if there is one."""
        time_spec = self.schema.tables[table_name].time
        times = self.get_times(table_name)
        return times - self.get_parent_times(table_name, time_spec.start) if time_spec and time_spec.start else times

    def parse_times(self, table_name: str, column_name: str, kind: TimeKind) -> np.ndarray:
        """Return the column `column_name` of `table_name` as times of `kind`, in the unit of `TIME_UNITS`."""
        column_type = self.schema.tables[table_name].columns[column_name]
        times = parse_times(self.tables[table_name][column_name], column_type, kind)
        return times / TIME_UNITS[kind][1]


def assign_holdout_person_ids(train: LinkedDatabase, holdout: LinkedDatabase) -> np.ndarray:
    """Return a person ID for each root row of `holdout`. It is new, unless the patient key is also in `train`."""
    root = str(train.schema.root)
    root_schema = train.schema.tables[root]
    person_ids = holdout.root_person_ids + train.root_person_ids.max() + 1
    if root_schema.patient_key is None or PATIENT_ID_COLUMN in holdout.tables[root].column_names:
        return person_ids
    train_keys, holdout_keys = (
        root_schema.compute_patient_ids(table.select(get_data_columns(table)))
        for table in (train.tables[root], holdout.tables[root])
    )
    distinct_keys, first_rows = np.unique(np.asarray(train_keys), return_index=True)
    train_rows = take_indices(first_rows, pd.Index(distinct_keys).get_indexer(pd.Index(holdout_keys)))
    has_key = KeyColumn.from_column(holdout.tables[root][root_schema.patient_key]).codes != NO_ROW
    return np.where(has_key & (train_rows != NO_ROW), train.root_person_ids[train_rows], person_ids)
