"""Count the rows that violate a database's structure: invalid keys, impossible times and values out of range."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from scoehr.metrics.database.context import DatabaseContext
from scoehr.metrics.database.linked_database import LinkedDatabase, qualify_name, take_numbers
from scoehr.metrics.database.series import SeriesSpec, select_series
from scoehr.schema.column_types import DateType, FlagType
from scoehr.schema.database_schema import EmbeddedKey
from scoehr.schema.parsed_table import ParsedTable
from scoehr.schema_inference.column_types.profile import normalize_column_name
from scoehr.schema_inference.relations.embedded_keys import match_embedded_key_rows
from scoehr.schema_inference.relations.key_columns import NO_ROW, KeyColumn, take_indices

MIN_EXCESS_FRACTION = 0.01
"""A check fails if the synthetic fraction exceeds both real ones by this, or if only synthetic rows violate it."""
MIN_RANGE_EXCESS_FRACTION = 0.002
"""New patients exceed the training range by chance, so that check allows this plus twice the holdout's fraction."""
MAX_RANGE_ITEM_COUNT = 500
_DEATH_COLUMN_PATTERN = r"death|(^|_)(dod|died|dead|deceased|expired?|dth[a-z]*)(_|$)"

type _Check = tuple[str, str, Callable[[LinkedDatabase], np.ndarray]]
"""The kind of a check, its description, and a function that returns the mask of the violating rows."""


def compute_row_fraction(row_mask: np.ndarray, person_ids: np.ndarray, min_person_count: int) -> float | None:
    """Return the mean of `row_mask`, or None if either side of it has rows of fewer than `min_person_count` people.

    `person_ids` has the person of each row. Each orphan counts as one.
    """
    for side_ids in (person_ids[row_mask], person_ids[~row_mask]):
        person_count = np.count_nonzero(np.bincount(side_ids[side_ids != NO_ROW])) + np.sum(side_ids == NO_ROW)
        if 0 < person_count < min_person_count and len(side_ids) < len(person_ids):
            return None
    return float(row_mask.mean()) if len(row_mask) else 0.0


def check_structure(context: DatabaseContext) -> list[dict[str, Any]]:
    """Return each check's fraction of violating rows in the databases of `context`, with the failed checks first.

    A real fraction is None if it describes fewer than k people.
    """
    entries: list[dict[str, Any]] = []
    for name in context.schema.patient_tables:
        person_ids = {group: database.get_person_ids(name) for group, database in context.databases.items()}
        checks = [
            *_list_key_checks(context, name),
            *_list_time_checks(context, name),
            *_list_range_checks(context, name),
        ]
        for kind, description, find_violations in checks:
            masks = {group: find_violations(database) for group, database in context.databases.items()}
            fractions = {group: mask.sum() / max(len(mask), 1) for group, mask in masks.items()}
            real_fraction = max(fractions["train"], fractions["holdout"])
            has_failed = fractions["synthetic"] > _get_tolerated_fraction(kind, real_fraction)
            entry = {"table": name, "kind": kind, "title": description, "failed": has_failed}
            entry["synthetic"] = fractions["synthetic"]
            for group in ("train", "holdout"):
                entry[group] = compute_row_fraction(masks[group], person_ids[group], context.min_person_count)
            entries.append(entry)
    return sorted(entries, key=lambda entry: not entry["failed"])


def _get_tolerated_fraction(kind: str, real_fraction: float) -> float:
    if kind == "item_range":
        return 2 * real_fraction + MIN_RANGE_EXCESS_FRACTION
    return real_fraction + MIN_EXCESS_FRACTION if real_fraction else 0


def _list_key_checks(context: DatabaseContext, name: str) -> Iterator[_Check]:
    schema = context.schema
    table_schema = schema.tables[name]
    if (primary_key := table_schema.primary_key) and primary_key in table_schema.columns:
        yield "duplicate_key", f"{primary_key} is null or repeats", partial(_find_duplicates, name, primary_key)
    if table_schema.one_to_one:
        parent_key = str(table_schema.parent_key)
        yield "duplicate_key", f"{parent_key} is null or repeats", partial(_find_duplicates, name, parent_key)
    for column_name, target in table_schema.foreign_keys.items():
        role = schema.get_key_role(name, column_name)
        if role == "reference":
            continue
        yield "orphan", f"{column_name} is not in {target}", partial(_find_orphans, name, column_name)
        if role != "parent":
            description = f"{column_name} disagrees with {table_schema.parent_key}"
            yield "key_conflict", description, partial(_find_key_conflicts, name, column_name)
    for embedded_key in table_schema.embedded_keys:
        description = f"{embedded_key.column} holds another row's {embedded_key.key}"
        yield "key_conflict", description, partial(_find_embedded_key_conflicts, name, embedded_key)


def _find_duplicates(name: str, column_name: str, database: LinkedDatabase) -> np.ndarray:
    codes = KeyColumn.from_column(database.tables[name][column_name]).codes
    return pd.Series(codes).duplicated().to_numpy() | (codes == NO_ROW)


def _find_orphans(name: str, column_name: str, database: LinkedDatabase) -> np.ndarray:
    """A null key is valid if another key names the row's person."""
    has_key = KeyColumn.from_column(database.tables[name][column_name]).codes != NO_ROW
    is_unmatched = database.key_indices[name][column_name] == NO_ROW
    return is_unmatched & (has_key | (database.root_indices[name] == NO_ROW))


def _find_key_conflicts(name: str, column_name: str, database: LinkedDatabase) -> np.ndarray:
    schema = database.schema
    target = schema.tables[name].foreign_keys[column_name]
    parent = str(schema.get_parent(name))
    parent_indices = database.key_indices[name][str(schema.tables[name].parent_key)]
    indices = database.key_indices[name][column_name]
    if schema.get_key_role(name, column_name) == "ancestor":
        expected_indices = take_indices(database.get_ancestor_indices(parent, target), parent_indices)
    else:
        expected_indices = take_indices(database.get_person_ids(parent), parent_indices)
        indices = take_indices(database.get_person_ids(target), indices)
    return (indices != expected_indices) & (indices != NO_ROW) & (expected_indices != NO_ROW)


def _find_embedded_key_conflicts(name: str, embedded_key: EmbeddedKey, database: LinkedDatabase) -> np.ndarray:
    table = database.source_tables[name]
    key = KeyColumn.from_column(database.tables[embedded_key.table][embedded_key.key])
    expected_codes = take_indices(key.codes, database.get_ancestor_indices(name, embedded_key.table))
    cells = KeyColumn.from_column(table[embedded_key.column])
    is_filled = match_embedded_key_rows(table, embedded_key) & (cells.codes != NO_ROW)
    return is_filled & (cells.match_codes(key) != expected_codes)


def _list_time_checks(context: DatabaseContext, name: str) -> Iterator[_Check]:
    schema = context.schema
    time_spec = schema.tables[name].time
    if not time_spec:
        return
    parent = str(schema.get_parent(name))
    if start := time_spec.start:
        description = f"{time_spec.column} is before {qualify_name(parent, start)}"
        yield "outside_parent", description, partial(_find_times_beyond, name, start, -1)
    if end := time_spec.end:
        description = f"{time_spec.column} is after {qualify_name(parent, end)}"
        yield "outside_parent", description, partial(_find_times_beyond, name, end, 1)
    for table_name in schema.patient_tables:
        for column_name, column_type in schema.tables[table_name].columns.items():
            if not re.search(_DEATH_COLUMN_PATTERN, normalize_column_name(column_name)):
                continue
            death_name = qualify_name(table_name, column_name)
            if isinstance(column_type, DateType) and time_spec.kind == "date":
                description = f"{time_spec.column} is on a day after {death_name}"
                yield "after_death", description, partial(_find_rows_after_date, name, table_name, column_name)
            elif isinstance(column_type, FlagType) and table_name == name and not schema.tables[name].one_to_one:
                description = f"the row follows one in which {column_name} is true"
                yield "after_death", description, partial(_find_rows_after_flag, name, column_name)


def _find_times_beyond(name: str, bound_name: str, direction: int, database: LinkedDatabase) -> np.ndarray:
    return direction * (database.get_times(name) - database.get_parent_times(name, bound_name)) > 0


def _get_earliest_times(times: np.ndarray, group_ids: np.ndarray, query_group_ids: np.ndarray) -> np.ndarray:
    """Return the minimum of `times` in the group of each entry of `query_group_ids`, or NaN."""
    minima = np.full(max(group_ids.max(initial=0), query_group_ids.max(initial=0)) + 1, np.nan)
    np.fmin.at(minima, group_ids[group_ids != NO_ROW], times[group_ids != NO_ROW])
    return take_numbers(minima, query_group_ids)


def _find_rows_after_date(name: str, death_table: str, death_column: str, database: LinkedDatabase) -> np.ndarray:
    """Days are compared, because a date of death often has no time."""
    death_days = np.floor(database.parse_times(death_table, death_column, "date"))
    person_ids = database.get_person_ids(death_table)
    return np.floor(database.get_times(name)) > _get_earliest_times(
        death_days, person_ids, database.get_person_ids(name)
    )


def _find_rows_after_flag(name: str, column_name: str, database: LinkedDatabase) -> np.ndarray:
    table_schema = database.schema.tables[name]
    parsed_table = ParsedTable({column_name: database.parse_column(name, column_name)}, table_schema.modeled_columns)
    times = database.get_times(name)
    # Only dates are comparable across a person's parent rows.
    is_dated = table_schema.time and table_schema.time.kind == "date"
    group_ids = database.get_person_ids(name) if is_dated else database.get_series_ids(name)
    return times > _get_earliest_times(
        np.where(parsed_table.is_truthy(column_name), times, np.nan), group_ids, group_ids
    )


def _list_range_checks(context: DatabaseContext, name: str) -> Iterator[_Check]:
    if not context.schema.tables[name].long:
        return
    ranges = {}
    for series in select_series(context.train, context.holdout, name, context.min_person_count)[:MAX_RANGE_ITEM_COUNT]:
        _, values = series.read_values(context.train)
        if series.item is not None and len(values):
            ranges[series] = (values.min(), values.max())
    if ranges:
        description = f"{next(iter(ranges)).column_name} is outside its item's range in the training rows"
        yield "item_range", description, partial(_find_values_out_of_range, name, ranges)


def _find_values_out_of_range(
    name: str, ranges: dict[SeriesSpec, tuple[float, float]], database: LinkedDatabase
) -> np.ndarray:
    is_outside = np.zeros(len(database.tables[name]), bool)
    for series, (minimum, maximum) in ranges.items():
        rows, values = series.read_values(database)
        is_outside[rows] = (values < minimum) | (values > maximum)
    return is_outside
