"""Find the times of other tables that a child's rows never follow, such as a date of death, and read them.

Unlike the `end` of the schema's `time`, a limit may be missing for most parents, and a table may have several.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from scoehr.preprocessing.prepared_database import PreparedDatabase
from scoehr.preprocessing.relational.time_axis import TimeAxis, TimeLimit, find_resolution
from scoehr.schema.column_types import DateType
from scoehr.schema.database_schema import DatabaseSchema, TimeKind
from scoehr.schema.event_times import parse_times
from scoehr.schema.parsed_table import SECONDS_PER_DAY
from scoehr.schema_inference.relations.time_columns import (
    MAX_OUTSIDE_FRACTION,
    MIN_BOUND_PRESENT_FRACTION,
    is_bound_candidate,
    is_bound_significant,
)
from scoehr.schema_inference.visits.structure import has_death_name

_MIN_PERSONS_PER_K = 4
"""A column that is not named like a death needs this many times k persons as evidence."""
_MAX_DEATH_CHANCE_RATIO = 0.1
"""A date of death tolerates this fraction of the rows that would follow it by chance, as errors in the data."""


@dataclass(frozen=True)
class LinkedRows:
    """The real or generated rows from which the time span of each parent is read."""

    schema: DatabaseSchema
    tables: Mapping[str, pa.Table]
    get_ancestor_indices: Callable[[str, str], np.ndarray]
    """Maps a table and one of its ancestors to each row's row in that ancestor, or -1."""

    @classmethod
    def from_database(cls, database: PreparedDatabase) -> Self:
        """Return the rows of the real `database`."""
        return cls(database.schema, database.tables, database.get_ancestor_indices)

    def read_parent_span(self, parent: str, axis: TimeAxis) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and the end on `axis` of each row of `parent`, or NaN, in the units of `parse_times`."""
        starts = self.read_times(parent, axis.start_column, axis.kind)
        ends = self.read_times(parent, axis.end_column, axis.kind)
        for limit in axis.limits:
            ends = np.fmin(ends, self.read_limit_times(parent, limit, axis.kind))
        return starts, ends

    def read_times(self, table_name: str, column_name: str | None, kind: TimeKind) -> np.ndarray:
        """Return `column_name` of `table_name` as times of `kind`. None gives NaN."""
        table = self.tables[table_name]
        if column_name is None:
            return np.full(len(table), np.nan)
        return parse_times(table[column_name], self.schema.tables[table_name].columns[column_name], kind)

    def read_limit_times(self, parent: str, limit: TimeLimit, kind: TimeKind) -> np.ndarray:
        """Return, for each row of `parent`, the earliest `limit` of `kind` under the nearest common ancestor."""
        if limit.table not in self.tables:
            return np.full(len(self.tables[parent]), np.nan)
        source_lineage = [limit.table, *self.schema.get_ancestors(limit.table)]
        ancestor = next(name for name in [parent, *self.schema.get_ancestors(parent)] if name in source_lineage)
        times = self.read_times(limit.table, limit.column, kind)
        if limit.last_second_of_day is not None:
            times = times - times % SECONDS_PER_DAY + limit.last_second_of_day
        earliest_times = np.full(len(self.tables[ancestor]) + 1, np.nan)
        np.fmin.at(earliest_times, self._get_group_indices(limit.table, ancestor), times)
        earliest_times[-1] = np.nan  # the entry of the rows without that ancestor
        return earliest_times[self._get_group_indices(parent, ancestor)]

    def _get_group_indices(self, table_name: str, ancestor: str) -> np.ndarray:
        if table_name == ancestor:
            return np.arange(len(self.tables[table_name]))
        return self.get_ancestor_indices(table_name, ancestor)


def find_time_limits(database: PreparedDatabase, k: int) -> dict[str, list[TimeLimit]]:
    """Return the limits of each table of `database` that has a time, given the `k` of disclosure control.

    A limit's table is generated first, so a table does not limit one on which it depends.
    """
    schema = database.schema
    limits: dict[str, list[TimeLimit]] = {name: [] for name in schema.patient_tables[1:] if schema.tables[name].time}

    def depends_on(name: str, other_name: str) -> bool:
        dependencies = [*schema.tables[name].foreign_keys.values(), *(limit.table for limit in limits.get(name, ()))]
        return name == other_name or any(depends_on(dependency, other_name) for dependency in dependencies)

    # A table of deaths takes precedence over the deaths that a table of stays records.
    for source in sorted(schema.patient_tables, key=lambda name: not schema.tables[name].one_to_one):
        for name, table_limits in limits.items():
            if not depends_on(source, name):
                table_limits += _fit_limits(database, name, source, k)
    return limits


def _fit_limits(database: PreparedDatabase, name: str, source: str, k: int) -> Iterator[TimeLimit]:
    """Yield the columns of the table `source` that limit the table `name`."""
    column_names = _list_candidate_columns(database, name, source)
    if not column_names:
        return
    time_spec = database.schema.tables[name].time
    assert time_spec and time_spec.kind
    linked_rows = LinkedRows.from_database(database)
    parent = str(database.schema.get_parent(name))
    times = linked_rows.read_times(name, time_spec.column, time_spec.kind)
    is_usable = np.isfinite(times) & (database.get_parent_indices(name) >= 0)
    times = times[is_usable]
    parents = database.get_parent_indices(name)[is_usable]
    persons = database.get_person_indices(name)[is_usable]
    tick = find_resolution(times)
    for column_name in column_names:
        is_death_date = time_spec.kind == "date" and has_death_name(column_name)
        column_type = database.schema.tables[source].columns[column_name]
        last_seconds: list[float | None] = [None]
        if isinstance(column_type, DateType):
            day_end = max(SECONDS_PER_DAY - tick, 0)
            last_seconds = [day_end] if column_type.unit == "day" else [None, day_end]
        for last_second in last_seconds:
            limit = TimeLimit(table=source, column=column_name, last_second_of_day=last_second)
            limit_times = linked_rows.read_limit_times(parent, limit, time_spec.kind)[parents]
            has_limit = np.isfinite(limit_times)
            if len(np.unique(persons[has_limit])) < (1 if is_death_date else _MIN_PERSONS_PER_K * k):
                break
            if has_limit.mean() >= MIN_BOUND_PRESENT_FRACTION and not has_death_name(column_name):
                break  # The schema's `end` is the tightest of such columns.
            if _is_limit(times[has_limit], limit_times[has_limit], is_death_date):
                yield limit
                break


def _list_candidate_columns(database: PreparedDatabase, name: str, source: str) -> list[str]:
    """Return the times of the parent, the dates of the other ancestors, and the dates of death of any other table."""
    schema = database.schema
    time_spec = schema.tables[name].time
    assert time_spec and time_spec.kind
    is_parent = source == schema.get_parent(name)
    if time_spec.kind != "date" and not is_parent:  # an offset's origin is known only within its parent
        return []
    return [
        column_name
        for column_name in schema.tables[source].modeled_columns
        if (source in schema.get_ancestors(name) or has_death_name(column_name))
        and not (is_parent and column_name in (time_spec.start, time_spec.end))
        and is_bound_candidate(database.tables[source], schema.tables[source], column_name, time_spec.kind)
    ]


def _is_limit(times: np.ndarray, limit_times: np.ndarray, is_death_date: bool) -> bool:
    outside_fraction = float(np.mean(times > limit_times))
    chance_fraction = float(np.mean(times > np.random.default_rng(0).permutation(limit_times)))
    if is_death_date:
        return outside_fraction <= max(MAX_OUTSIDE_FRACTION, _MAX_DEATH_CHANCE_RATIO * chance_fraction)
    return is_bound_significant(outside_fraction, chance_fraction)
