"""Find and remove real keys in the values of other columns, such as a long table's `RecordID` item."""

from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.schema.database_schema import EmbeddedKey
from scoehr.schema_inference.relations.key_columns import NO_ROW, KeyColumn, is_scalar_column

_MIN_MATCH_FRACTION = 0.8
_MIN_COVERED_FRACTION = 0.25
"""If labels select fewer of the matches, they do so by chance."""


def find_embedded_keys(
    table: pa.Table,
    keys: Mapping[tuple[str, str], KeyColumn],
    key_columns: Collection[str],
    person_indices: np.ndarray,
    min_person_count: int,
) -> list[EmbeddedKey]:
    """Return the columns that equal a row's key, in all rows or in the rows that have one label.

    Args:
        table: The real rows.
        keys: The key of each row of `table` or of its ancestor, by the table and column that define the key.
        key_columns: The columns of `table` that are known to be keys, and are not searched.
        person_indices: Each row's person, shape (row_count,).
        min_person_count: The minimum number of people whose key must recur. No rarer label is returned.
    """
    columns = {
        name: KeyColumn.from_column(table[name])
        for name in table.column_names
        if name not in key_columns and is_scalar_column(table[name])
    }
    embedded_keys = []
    for name, column in columns.items():
        other_columns = {other_name: other for other_name, other in columns.items() if other_name != name}
        for (key_table, key_name), key in keys.items():
            is_match = (column.match_codes(key) == key.codes) & (key.codes != NO_ROW)
            if len(np.unique(person_indices[is_match])) < min_person_count:
                continue
            is_present = column.codes != NO_ROW
            conditions = _find_conditions(is_match, is_present, other_columns, person_indices, min_person_count)
            embedded_keys += [EmbeddedKey(column=name, table=key_table, key=key_name, when=when) for when in conditions]
    return embedded_keys


def _find_conditions(
    is_match: np.ndarray,
    is_present: np.ndarray,
    columns: Mapping[str, KeyColumn],
    person_indices: np.ndarray,
    min_person_count: int,
) -> list[dict[str, str]]:
    """Return the labels that select most rows of `is_match`, or an empty condition if nearly all values match."""
    if is_match.sum() >= _MIN_MATCH_FRACTION * is_present.sum():
        return [{}]
    conditions = []
    is_covered = np.zeros(len(is_match), bool)
    for name, column in sorted(columns.items(), key=lambda entry: entry[1].cardinality):
        has_label = column.codes != NO_ROW
        match_counts = np.bincount(column.codes[has_label & is_match & ~is_covered], minlength=column.cardinality)
        value_counts = np.bincount(column.codes[has_label & is_present], minlength=column.cardinality)
        is_selector = (match_counts >= min_person_count) & (match_counts >= _MIN_MATCH_FRACTION * value_counts)
        for code in np.flatnonzero(is_selector):
            is_selected = column.codes == code
            if len(np.unique(person_indices[is_selected & is_match])) >= min_person_count:
                is_covered |= is_selected
                conditions.append({name: column.labels[code].as_py()})
    return conditions if is_covered[is_match].mean() >= _MIN_COVERED_FRACTION else []


def match_embedded_key_rows(table: pa.Table, embedded_key: EmbeddedKey) -> np.ndarray:
    """Return the mask of the rows of `table` in which `embedded_key` applies, shape (row_count,)."""
    is_selected = np.ones(len(table), bool)
    for name, label in embedded_key.when.items():
        column = KeyColumn.from_column(table[name])
        is_selected &= (column.codes == pc.index(column.labels, label).as_py()) & (column.codes != NO_ROW)
    return is_selected
