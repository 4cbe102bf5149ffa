"""Summarize the rows below each row of a table as the columns of one wide table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from scoehr.io.patient_id_column import attach_patient_ids
from scoehr.metrics.database.linked_database import LinkedDatabase, qualify_name
from scoehr.metrics.database.series import (
    SeriesSpec,
    encode_levels,
    list_structural_columns,
    select_frequent_levels,
    select_series,
)
from scoehr.schema.column_types import AnyColumnType, CategoryType, ContinuousType, DateType
from scoehr.schema.database_schema import DatabaseSchema
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.relations.key_columns import NO_ROW, take_indices

SERIES_BUDGET = 90
"""The number of numeric series that are summarized, which the child tables share equally."""
LEVEL_BUDGET = 180
"""The same for the levels whose rows are counted."""
MIN_SERIES_PER_TABLE = 6
MIN_LEVELS_PER_TABLE = 12
MAX_SERIES_PER_TABLE = 45
MAX_LEVELS_PER_TABLE = 60

type _Features = Iterator[tuple[str, np.ndarray]]
"""The name and the values of each feature, shape (summarized_row_count,)."""


def get_count_feature_name(table_name: str) -> str:
    """Return the name of the summary's column that counts the rows of `table_name`."""
    return f"{table_name}: rows"


@dataclass(frozen=True)
class ChildFeatureSpec:
    """What is summarized of one child table."""

    series: list[SeriesSpec]
    levels: dict[str, list[str]]
    """By categorical column, the levels whose rows are counted."""

    @classmethod
    def from_databases(
        cls, train: LinkedDatabase, holdout: LinkedDatabase, table_name: str, min_person_count: int
    ) -> Self:
        """Select the most frequent series and levels of `table_name`.

        Args:
            train: The training database.
            holdout: The held-out database.
            table_name: A child table.
            min_person_count: The number of training people who must have an item or a level.
        """
        table_schema = train.schema.tables[table_name]
        child_count = len(train.schema.patient_tables) - 1
        series_count = np.clip(SERIES_BUDGET // child_count, MIN_SERIES_PER_TABLE, MAX_SERIES_PER_TABLE)
        level_count = np.clip(LEVEL_BUDGET // child_count, MIN_LEVELS_PER_TABLE, MAX_LEVELS_PER_TABLE)
        series = select_series(train, holdout, table_name, min_person_count)[:series_count]
        excluded_names = set(list_structural_columns(table_schema))
        if table_schema.long and not any(spec.item is not None for spec in series):
            excluded_names.remove(table_schema.long.item)
        candidates = []
        for name, column_type in table_schema.modeled_columns.items():
            if isinstance(column_type, CategoryType) and name not in excluded_names:
                counts = select_frequent_levels(train, holdout, table_name, name, min_person_count)
                # One level of a constant or binary column follows from the row count.
                counts = counts.iloc[1:] if len(counts) <= 2 else counts
                candidates += [(count, name, str(level)) for level, count in counts.items()]
        levels: dict[str, list[str]] = {}
        for _, name, level in sorted(candidates, key=lambda candidate: -candidate[0])[:level_count]:
            levels.setdefault(name, []).append(level)
        return cls(series, levels)


@dataclass
class SummaryTable:
    """One row for each row of a table: its own columns, those of its ancestors, and statistics of its descendants."""

    columns: dict[str, pa.ChunkedArray | pa.Array] = field(default_factory=dict)
    column_types: dict[str, AnyColumnType] = field(default_factory=dict)
    source_tables: dict[str, str] = field(default_factory=dict)
    """The table that each column describes."""
    statistic_names: list[str] = field(default_factory=list)
    """The columns that are statistics, and not copies of a table's column."""

    @classmethod
    def from_database(
        cls, database: LinkedDatabase, table_name: str, feature_specs: Mapping[str, ChildFeatureSpec]
    ) -> Self:
        """Summarize each row of `table_name` in `database`, with the `feature_specs` of each child table."""
        schema = database.schema
        summary = cls()
        row_count = len(database.tables[table_name])
        lineage = [table_name, *schema.get_ancestors(table_name)]
        for name in schema.patient_tables:
            owner = get_row_owner(schema, name)
            if owner in lineage:
                anchor = next(ancestor for ancestor in [name, *schema.get_ancestors(name)] if ancestor in lineage)
                rows_by_anchor = _invert_indices(
                    database.get_ancestor_indices(name, anchor), len(database.tables[anchor])
                )
                rows = take_indices(rows_by_anchor, database.get_ancestor_indices(table_name, anchor))
                summary._copy_columns(database, name, rows)
                if name not in lineage:
                    summary._add_statistic(name, get_count_feature_name(name), (rows != NO_ROW).astype(float))
            elif table_name in schema.get_ancestors(name):
                groups = _RowGroups(database.get_ancestor_indices(name, table_name), row_count)
                for feature_name, values in _summarize_child(database, name, groups, feature_specs[name]):
                    summary._add_statistic(name, feature_name, values)
        if table_name == schema.root:
            person_ids = database.root_person_ids
            sibling_counts = np.bincount(person_ids)[person_ids].astype(float)
            summary._add_statistic(table_name, f"{table_name}: rows of the patient", sibling_counts)
        return summary

    def to_table(self, column_names: Sequence[str], person_ids: np.ndarray) -> pa.Table:
        """Return the columns `column_names` and the `person_ids`, without the rows of no person."""
        table = attach_patient_ids(pa.table({name: self.columns[name] for name in column_names}), person_ids, "")
        return table.filter(person_ids != NO_ROW)

    def to_schema(self, column_names: Sequence[str]) -> Schema:
        """Return the schema of the columns `column_names`."""
        return Schema(columns={name: self.column_types[name] for name in column_names}, rules=[], visits=False)

    def _copy_columns(self, database: LinkedDatabase, table_name: str, rows: np.ndarray) -> None:
        row_indices = pa.array(rows, mask=rows == NO_ROW)
        table_schema = database.schema.tables[table_name]
        for column_name in table_schema.modeled_columns:
            name = qualify_name(table_name, column_name)
            self.columns[name] = database.tables[table_name][column_name].take(row_indices)
            self.column_types[name] = table_schema.columns[column_name]
            self.source_tables[name] = table_name

    def _add_statistic(self, table_name: str, name: str, values: np.ndarray) -> None:
        self.columns[name] = pa.array(values, pa.float64(), mask=~np.isfinite(values))
        self.column_types[name] = ContinuousType()
        self.source_tables[name] = table_name
        self.statistic_names.append(name)


def get_row_owner(schema: DatabaseSchema, table_name: str) -> str:
    """Return the table of `schema` whose rows those of `table_name` extend through one-to-one keys, or `table_name`."""
    parent = schema.get_parent(table_name)
    return get_row_owner(schema, parent) if parent and schema.tables[table_name].one_to_one else table_name


def select_informative_columns(train: SummaryTable, holdout: SummaryTable) -> list[str]:
    """Return the columns of `train`, except statistics that are constant or repeat another in it and in `holdout`."""
    statistic_names = set(train.statistic_names)
    count_names = {get_count_feature_name(name) for name in train.source_tables.values()}
    seen_values = set()
    names = []
    for name in train.columns:
        if name in statistic_names and name not in count_names:
            values = np.concatenate([np.asarray(summary.columns[name], float) for summary in (train, holdout)])
            fingerprint = hash(values.tobytes())
            if fingerprint in seen_values or len(np.unique(values[~np.isnan(values)])) < 2:
                continue
            seen_values.add(fingerprint)
        names.append(name)
    return names


def _invert_indices(indices: np.ndarray, target_row_count: int) -> np.ndarray:
    """Return the first row that refers to each target row, or `NO_ROW`."""
    targets, first_rows = np.unique(indices, return_index=True)
    rows = np.full(target_row_count, NO_ROW)
    rows[targets[targets != NO_ROW]] = first_rows[targets != NO_ROW]
    return rows


@dataclass(frozen=True)
class _RowGroups:
    """The summarized row to which each row of a child table belongs."""

    group_indices: np.ndarray
    group_count: int

    def count_rows(self, rows: np.ndarray | slice) -> np.ndarray:
        return np.bincount(self.group_indices[rows] + 1, minlength=self.group_count + 1)[1:].astype(float)

    def aggregate_values(self, rows: np.ndarray, values: np.ndarray, functions: list[str]) -> pd.DataFrame:
        """Return one column for each of pandas' aggregation `functions`. NaN in `values` is skipped."""
        statistics = pd.Series(values).groupby(self.group_indices[rows]).agg(functions)
        return statistics.reindex(np.arange(self.group_count))


def _summarize_child(
    database: LinkedDatabase, table_name: str, groups: _RowGroups, feature_spec: ChildFeatureSpec
) -> _Features:
    table_schema = database.schema.tables[table_name]
    yield get_count_feature_name(table_name), groups.count_rows(slice(None))
    times = database.get_times(table_name) if table_schema.time else None
    if times is not None:
        yield from _summarize_times(database, table_name, groups, times)
    for series in feature_spec.series:
        rows, values = series.read_values(database)
        functions = {"mean": "mean", "std": "SD"}
        if times is not None:
            order = np.argsort(times[rows], kind="stable")
            rows = rows[order]
            values = values[order]
            functions["last"] = "last"
        yield f"{series.name}: count", groups.count_rows(rows)
        statistics = groups.aggregate_values(rows, values, list(functions))
        for function, title in functions.items():
            yield f"{series.name}: {title}", statistics[function].to_numpy()
    for column_name, levels in feature_spec.levels.items():
        level_indices = encode_levels(database.parse_column(table_name, column_name), levels)
        for index, level in enumerate(levels):
            yield f"{qualify_name(table_name, column_name)}[{level}]: rows", groups.count_rows(level_indices == index)


def _summarize_times(database: LinkedDatabase, table_name: str, groups: _RowGroups, times: np.ndarray) -> _Features:
    table_schema = database.schema.tables[table_name]
    time_spec = table_schema.time
    assert time_spec
    name = qualify_name(table_name, time_spec.column)
    rows = np.arange(len(times))
    extremes = groups.aggregate_values(rows, database.get_relative_times(table_name), ["min", "max"])
    yield f"{name}: first", extremes["min"].to_numpy()
    yield f"{name}: last", extremes["max"].to_numpy()
    yield f"{name}: span", (extremes["max"] - extremes["min"]).to_numpy()
    series_ids = database.get_series_ids(table_name)
    order = np.lexsort([times, series_ids])
    gaps = np.diff(times[order])
    is_gap = (np.diff(series_ids[order]) == 0) & (gaps > 0)
    yield f"{name}: gaps", groups.count_rows(order[1:][is_gap])
    median_gaps = groups.aggregate_values(order[1:][is_gap], gaps[is_gap], ["median"])
    yield f"{name}: median gap", median_gaps["median"].to_numpy()
    if time_spec.end:
        remaining_times = database.get_parent_times(table_name, time_spec.end) - times
        yield f"{name}: last to the end", groups.aggregate_values(rows, remaining_times, ["min"])["min"].to_numpy()
    for column_name, column_type in table_schema.modeled_columns.items():
        if time_spec.kind == "date" and isinstance(column_type, DateType) and column_name != time_spec.column:
            delays = database.parse_times(table_name, column_name, "date") - times
            mean_delays = groups.aggregate_values(rows, delays, ["mean"])["mean"].to_numpy()
            yield f"{qualify_name(table_name, column_name)}: mean days after {time_spec.column}", mean_delays
