"""Select the levels and the numeric series of a child table that enough people have, and read them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from scoehr.common.missing_values import is_missing_label
from scoehr.common.parsed_column import ParsedColumn
from scoehr.metrics.data.encoded_table import canonicalize_label
from scoehr.metrics.database.linked_database import LinkedDatabase, qualify_name
from scoehr.schema.column_types import DateType, OrderedType
from scoehr.schema.database_schema import TableSchema
from scoehr.schema.patient_groups import count_distinct_patients
from scoehr.schema_inference.relations.key_columns import NO_ROW


def _get_dictionary_labels(column: ParsedColumn) -> list[str | None]:
    """Return the canonical text of each dictionary entry of `column`, or None for a missing value."""
    numbers = [f"{number:.15g}" for number in column.distinct_numbers.tolist()]
    labels = [None if is_missing_label(label) else canonicalize_label(label) for label in column.distinct_labels]
    return [*numbers, *labels]


def encode_levels(column: ParsedColumn, levels: Sequence[str]) -> np.ndarray:
    """Return the index in `levels` of each row of `column`, or `NO_ROW`, shape (row_count,)."""
    index_by_level: dict[str | None, int] = {level: index for index, level in enumerate(levels)}
    level_indices = [index_by_level.get(label, NO_ROW) for label in _get_dictionary_labels(column)]
    return np.array(level_indices, np.int32)[column.value_indices]


def count_persons_by_level(database: LinkedDatabase, table_name: str, column_name: str) -> pd.Series:
    """Return the number of people in `database` who have each level of `column_name` in `table_name`."""
    column = database.parse_column(table_name, column_name)
    entry_codes, levels = pd.factorize(np.array(_get_dictionary_labels(column), object))
    codes = entry_codes[column.value_indices]
    person_ids = database.get_person_ids(table_name)
    is_counted = (codes != NO_ROW) & (person_ids != NO_ROW)
    return pd.Series(count_distinct_patients(codes[is_counted], person_ids[is_counted], len(levels)), levels)


def select_frequent_levels(
    train: LinkedDatabase, holdout: LinkedDatabase, table_name: str, column_name: str, min_person_count: int
) -> pd.Series:
    """Return the person count of each level that `min_person_count` people of `train` have, in descending order.

    The counts include `holdout`, so that the most frequent levels favor neither side of a privacy test. `table_name`
    and `column_name` select the column.
    """
    train_counts = count_persons_by_level(train, table_name, column_name)
    train_counts = train_counts[train_counts >= min_person_count]
    holdout_counts = count_persons_by_level(holdout, table_name, column_name).reindex(train_counts.index, fill_value=0)
    return (train_counts + holdout_counts).sort_index().sort_values(ascending=False, kind="stable")


def list_numeric_columns(table_schema: TableSchema) -> list[str]:
    """Return the numeric columns of `table_schema`, except dates, its time and the columns of its long format."""
    excluded_names = set(list_structural_columns(table_schema))
    return [
        name
        for name, column_type in table_schema.modeled_columns.items()
        if isinstance(column_type, OrderedType) and not isinstance(column_type, DateType) and name not in excluded_names
    ]


def list_structural_columns(table_schema: TableSchema) -> list[str]:
    """Return the time column of `table_schema`, and the item, first value and attributes of its long format."""
    names = [table_schema.time.column] if table_schema.time else []
    if long_format := table_schema.long:
        names += [long_format.item, *long_format.values[:1], *long_format.attributes]
    return names


@dataclass(frozen=True)
class SeriesSpec:
    """The numbers of one column of a child table, or those of one item of a long table."""

    table_name: str
    column_name: str
    item: str | None = None

    @property
    def name(self) -> str:
        name = qualify_name(self.table_name, self.column_name)
        return name if self.item is None else f"{name}[{self.item}]"

    def read_values(self, database: LinkedDatabase) -> tuple[np.ndarray, np.ndarray]:
        """Return the ascending indices of the rows of `database` that have a number of this series, and the numbers."""
        column = database.parse_column(self.table_name, self.column_name)
        long_format = database.schema.tables[self.table_name].long
        rows = np.arange(len(column))
        if long_format and self.item is not None:
            items = database.parse_column(self.table_name, long_format.item)
            rows = np.flatnonzero(encode_levels(items, [self.item]) == 0)
        rows = rows[column.value_indices[rows] < len(column.distinct_numbers)]
        return rows, column.distinct_numbers[column.value_indices[rows]]


def select_series(
    train: LinkedDatabase, holdout: LinkedDatabase, table_name: str, min_person_count: int
) -> list[SeriesSpec]:
    """Return the items of `table_name` that `min_person_count` people of `train` have, then its numeric columns.

    The items are in the order of `select_frequent_levels`, which also counts `holdout`.
    """
    table_schema = train.schema.tables[table_name]
    series = []
    if long_format := table_schema.long:
        items = select_frequent_levels(train, holdout, table_name, long_format.item, min_person_count)
        if isinstance(table_schema.columns[long_format.values[0]], OrderedType):
            series = [SeriesSpec(table_name, long_format.values[0], item) for item in items.index]
    return [*series, *(SeriesSpec(table_name, name) for name in list_numeric_columns(table_schema))]
