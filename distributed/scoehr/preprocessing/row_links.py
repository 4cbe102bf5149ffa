"""Resolve the foreign keys of a database to row indices, and handle the rows whose keys are invalid."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.common.errors import ScoehrError
from scoehr.common.parsed_column import factorize_column, get_value_dtype
from scoehr.io.read_notes import format_row_count
from scoehr.schema.database_schema import DatabaseSchema
from scoehr.schema_inference.relations.key_columns import NO_ROW, KeyColumn, is_scalar_column, take_indices

MIN_OWNED_FRACTION = 0.95
"""The fraction of a table's rows that must have a valid key to a parent for that parent to own the table."""

type KeyIndices = dict[str, dict[str, np.ndarray]]
"""By table and foreign key column, each row's row in the referenced table or `NO_ROW`, shape (row_count,)."""


@dataclass(frozen=True)
class LinkedTables:
    """The result of `link_rows`."""

    tables: dict[str, pa.Table]
    """The tables of patient data. Each foreign key to another of them is valid or null."""
    schema: DatabaseSchema
    """The schema with each table's `parent_key` and `one_to_one`."""
    key_indices: KeyIndices
    root_indices: dict[str, np.ndarray]
    """Each row's row in the root table, by table."""
    notes: list[str]


def link_rows(tables: Mapping[str, pa.Table], schema: DatabaseSchema) -> LinkedTables:
    """Link each row of patient data to its parents, and select each table's owning parent.

    Args:
        tables: The real tables.
        schema: The schema with the root and all keys.

    Raises:
        ScoehrError: If a declared `parent_key` is not a foreign key, or a declared key links no row.
    """
    linker = _RowLinker(tables, schema)
    for name in schema.patient_tables:
        linker.add_table(name)
    return LinkedTables(linker.tables, linker.schema, linker.key_indices, linker.root_indices, linker.notes)


def compute_ancestor_indices(
    schema: DatabaseSchema, key_indices: KeyIndices, table_name: str, ancestor: str
) -> np.ndarray:
    """Return each row's row in an ancestor table, or `NO_ROW`, shape (row_count,).

    Args:
        schema: The schema with `parent_key` for `table_name` and its ancestors.
        key_indices: The resolved foreign keys.
        table_name: The descendant.
        ancestor: One of `schema.get_ancestors(table_name)`.
    """
    table_schema = schema.tables[table_name]
    parent = str(schema.get_parent(table_name))
    indices = key_indices[table_name][str(table_schema.parent_key)]
    if parent == ancestor:
        return indices
    indices = take_indices(compute_ancestor_indices(schema, key_indices, parent, ancestor), indices)
    for column_name, target in table_schema.foreign_keys.items():
        if target == ancestor:
            indices = np.where(indices == NO_ROW, key_indices[table_name][column_name], indices)
    return indices


def set_cells_to_null(table: pa.Table, column_name: str, row_mask: np.ndarray) -> pa.Table:
    """Return `table` with nulls in the rows `row_mask` of `column_name`. A dictionary loses its unused values."""
    if not row_mask.any():
        return table
    field = table.field(column_name).with_nullable(True)
    column = pc.if_else(row_mask, None, table[column_name].cast(get_value_dtype(field.type)))
    if pa.types.is_dictionary(field.type):
        column = column.dictionary_encode().cast(field.type)
    return table.set_column(table.column_names.index(column_name), field, column)


class _RowLinker:
    def __init__(self, tables: Mapping[str, pa.Table], schema: DatabaseSchema) -> None:
        self.source_tables = tables
        self.schema = schema
        self.tables: dict[str, pa.Table] = {}
        self.key_indices: KeyIndices = {}
        self.root_indices: dict[str, np.ndarray] = {}
        self.depths: dict[str, int] = {}
        self.notes: list[str] = []

    def add_table(self, name: str) -> None:
        """Link the table `name`, whose parents have been added."""
        table = self._handle_repeated_keys(name, self.source_tables[name])
        foreign_keys = {}
        for column_name, target in self.schema.tables[name].foreign_keys.items():
            if self.schema.tables[target].reference:
                self._report_unknown_codes(name, table, column_name, target)
            else:
                foreign_keys[column_name] = target
        self.depths[name] = 1 + max((self.depths[target] for target in foreign_keys.values()), default=0)
        if not foreign_keys:
            self.tables[name] = table
            self.key_indices[name] = {}
            self.root_indices[name] = np.arange(len(table))
            return
        # The key that is nearest to the root decides whose row it is.
        root_indices = np.full(len(table), NO_ROW)
        key_indices = {}
        problems = {}
        for column_name in sorted(foreign_keys, key=lambda column_name: self.depths[foreign_keys[column_name]]):
            target = foreign_keys[column_name]
            key = KeyColumn.from_column(table[column_name])
            indices = self._match_rows(key, target, root_indices)
            implied_roots = take_indices(self.root_indices[target], indices)
            root_indices = np.where(root_indices == NO_ROW, implied_roots, root_indices)
            is_conflict = (indices != NO_ROW) & (implied_roots != root_indices)
            problems[column_name] = {
                "null": key.codes == NO_ROW,
                f"not in {target!r}": (key.codes != NO_ROW) & (indices == NO_ROW),
                f"the key of another patient's row of {target!r}": is_conflict,
            }
            key_indices[column_name] = np.where(is_conflict, NO_ROW, indices)
        is_linked = root_indices != NO_ROW
        if not is_linked.any():
            raise ScoehrError(f"No row of table {name!r} matches a parent by {', '.join(map(repr, foreign_keys))}.")
        self.tables[name] = table if is_linked.all() else table.filter(is_linked)
        self.root_indices[name] = root_indices[is_linked]
        self.key_indices[name] = {column_name: indices[is_linked] for column_name, indices in key_indices.items()}
        self._select_parent(name, foreign_keys)
        for column_name, masks in problems.items():
            self._report_invalid_keys(name, column_name, masks, is_linked)
            if self.schema.get_key_role(name, column_name) == "ancestor":
                self._align_ancestor_key(name, column_name)
            is_unlinked = self.key_indices[name][column_name] == NO_ROW
            self.tables[name] = set_cells_to_null(self.tables[name], column_name, is_unlinked)

    def _match_rows(self, key: KeyColumn, target: str, root_indices: np.ndarray) -> np.ndarray:
        """Return each row's row in `target`. Of several with the key, the first of the same patient is preferred."""
        target_key = KeyColumn.from_column(self.tables[target][self.schema.tables[target].primary_key])
        codes = key.match_codes(target_key)
        indices = take_indices(target_key.first_rows, codes)
        if target_key.cardinality == len(target_key.codes):
            return indices
        stride = target_key.cardinality + 1
        pairs, first_rows = np.unique(self.root_indices[target] * stride + target_key.codes + 1, return_index=True)
        own_indices = take_indices(first_rows, pd.Index(pairs).get_indexer(pd.Index(root_indices * stride + codes + 1)))
        return np.where((own_indices == NO_ROW) | (codes == NO_ROW), indices, own_indices)

    def _handle_repeated_keys(self, name: str, table: pa.Table) -> pa.Table:
        primary_key = self.schema.tables[name].primary_key
        if primary_key is None:
            return table
        key = KeyColumn.from_column(table[primary_key])
        has_key = key.codes != NO_ROW
        self._add_note(name, (~has_key).sum(), f"with a null primary key {primary_key!r}: kept")
        repeat_count = has_key.sum() - key.cardinality
        description = f"with a repeated primary key {primary_key!r}"
        is_referenced = any(name in other.foreign_keys.values() for other in self.schema.tables.values())
        if not repeat_count or not is_referenced:
            self._add_note(name, repeat_count, f"{description}: kept as separate rows")
            return table
        codes = [factorize_column(column)[1] for column in table.columns if is_scalar_column(column)]
        is_duplicate = pd.DataFrame(dict(enumerate(codes))).duplicated().to_numpy() & has_key
        self._add_note(name, is_duplicate.sum(), f"{description} and identical values: removed")
        treatment = "kept, and children are linked to the patient's first row with the key"
        self._add_note(name, repeat_count - is_duplicate.sum(), f"{description} and different values: {treatment}")
        return table.filter(~is_duplicate)

    def _select_parent(self, name: str, foreign_keys: Mapping[str, str]) -> None:
        table_schema = self.schema.tables[name]
        key_indices = self.key_indices[name]

        def compute_rank(column_name: str) -> tuple[float, int, float, int]:
            linked_fraction = float(np.mean(key_indices[column_name] != NO_ROW))
            target = foreign_keys[column_name]
            coverage = min(linked_fraction, MIN_OWNED_FRACTION)
            return coverage, self.depths[target], linked_fraction, len(self.tables[target])

        parent_key = table_schema.parent_key or max(foreign_keys, key=compute_rank)
        if parent_key not in foreign_keys:
            raise ScoehrError(
                f"The `parent_key` of table {name!r} must be one of {', '.join(map(repr, foreign_keys))}."
            )
        parent_indices = key_indices[parent_key]
        is_one_to_one = bool(np.bincount(parent_indices[parent_indices != NO_ROW], minlength=1).max() <= 1)
        if table_schema.one_to_one and not is_one_to_one:
            raise ScoehrError(f"Table {name!r} has `one_to_one: true`, but its key {parent_key!r} repeats.")
        if "one_to_one" in table_schema.model_fields_set:
            is_one_to_one = table_schema.one_to_one
        table_schema = table_schema.model_copy(update={"parent_key": parent_key, "one_to_one": is_one_to_one})
        self.schema = self.schema.model_copy(update={"tables": self.schema.tables | {name: table_schema}})

    def _align_ancestor_key(self, name: str, column_name: str) -> None:
        """Make the denormalized key `column_name` agree with the owning parent's."""
        target = self.schema.tables[name].foreign_keys[column_name]
        indices = compute_ancestor_indices(self.schema, self.key_indices, name, target)
        previous_indices = self.key_indices[name][column_name]
        is_changed = indices != previous_indices
        if not is_changed.any():
            return
        conflict_count = (is_changed & (previous_indices != NO_ROW)).sum()
        self._add_note(name, conflict_count, f"whose {column_name!r} differs from the parent's: set to the parent's")
        table = self.tables[name]
        dtype = get_value_dtype(table[column_name].type)
        target_keys = self.tables[target][self.schema.tables[target].primary_key]
        parent_values = target_keys.take(pa.array(indices, mask=~is_changed)).cast(dtype)
        column = pc.if_else(is_changed, parent_values, table[column_name].cast(dtype))
        field = table.field(column_name).with_type(dtype)
        self.tables[name] = table.set_column(table.column_names.index(column_name), field, column)
        self.key_indices[name][column_name] = indices

    def _report_invalid_keys(
        self, name: str, column_name: str, masks: Mapping[str, np.ndarray], is_linked: np.ndarray
    ) -> None:
        is_ancestor_key = self.schema.get_key_role(name, column_name) == "ancestor"
        treatment = "kept, with the parent's key" if is_ancestor_key else "kept under their patient, with a null key"
        for cause, mask in masks.items():
            description = f"whose {column_name!r} is {cause}"
            self._add_note(name, (mask & is_linked).sum(), f"{description}: {treatment}")
            if column_name == self.schema.tables[name].parent_key:
                self._add_note(name, (mask & ~is_linked).sum(), f"{description}: removed, as no key names a patient")

    def _report_unknown_codes(self, name: str, table: pa.Table, column_name: str, target: str) -> None:
        key = KeyColumn.from_column(table[column_name])
        target_key = KeyColumn.from_column(self.source_tables[target][self.schema.tables[target].primary_key])
        unknown_count = key.row_counts[key.match_labels(target_key) == NO_ROW].sum()
        self._add_note(name, unknown_count, f"whose {column_name!r} is not in {target!r}: kept unchanged")

    def _add_note(self, table_name: str, row_count: int | np.integer, description: str) -> None:
        if row_count:
            self.notes.append(f"Table {table_name!r} has {format_row_count(int(row_count))} {description}.")
