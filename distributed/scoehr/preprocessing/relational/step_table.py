"""Convert a child table to its step table: one row per step, sorted by parent and time, with no absolute time."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa

from scoehr.common.errors import ScoehrError
from scoehr.common.frozen_model import FrozenModel
from scoehr.config.privacy import PrivacyConfig
from scoehr.io.patient_id_column import attach_patient_ids
from scoehr.io.read_notes import format_row_count
from scoehr.preprocessing.child_rules import select_output_rules
from scoehr.preprocessing.fit import sanitize_rules
from scoehr.preprocessing.prepared_database import PreparedDatabase
from scoehr.preprocessing.relational.pivot import Pivot, PivotedTable
from scoehr.preprocessing.relational.time_axis import (
    TIME_LABEL,
    SecondaryTime,
    TimeAxis,
    TimeLimit,
    compute_protected_range,
    find_resolution,
    get_label_column,
)
from scoehr.preprocessing.relational.time_limits import LinkedRows
from scoehr.preprocessing.transforms import FitContext
from scoehr.schema.column_types import AnyColumnType, CategoryType, ContinuousType, DateType, FlagType
from scoehr.schema.constraints import (
    AnyConstraint,
    ConditionalPresenceConstraint,
    JointPresenceConstraint,
    OrderConstraint,
)
from scoehr.schema.database_schema import TableSchema, TimeSpec
from scoehr.schema.event_times import parse_times
from scoehr.schema.parsed_table import ParsedTable, compute_within_group_indices
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.constraints.pipeline import infer_constraints
from scoehr.schema_inference.relations.time_columns import MAX_OUTSIDE_FRACTION, find_secondary_time_columns

_MIN_END_FRACTION = 0.05
_MIN_ROW_NUMBER_FRACTION = 0.98


class StepLayout(FrozenModel):
    """How a child table's rows map to steps."""

    time_axis: TimeAxis | None = None
    pivot: Pivot | None = None
    row_numbers: dict[str, int] = {}  # noqa: RUF012 (pydantic copies defaults)
    """The first value of each column that numbers a parent's rows. These columns are not modeled."""
    output_rules: list[AnyConstraint] = []  # noqa: RUF012
    """The table's rules that depend on `converted_columns`, without rare values. They apply to the output rows."""

    @property
    def converted_columns(self) -> set[str]:
        """The child table's columns that the step table lacks, or holds as distances."""
        names = set(self.row_numbers)
        if self.time_axis:
            names |= {self.time_axis.column, *(time.column for time in self.time_axis.secondary_times)}
        if self.pivot:
            names |= {self.pivot.item_column, *self.pivot.value_columns}
        return names


@dataclass
class StepTable:
    """The real steps of a child table. Each array has shape (step_count,)."""

    layout: StepLayout
    table: pa.Table
    schema: Schema
    source_rows: np.ndarray
    """A row of the child table for each step."""
    parent_indices: np.ndarray
    person_indices: np.ndarray
    times: np.ndarray
    """In ticks. Without a time axis they are 0."""
    end_times: np.ndarray
    """The time from which the interval to the next step is measured."""
    notes: list[str] = field(default_factory=list)


def build_step_table(
    database: PreparedDatabase, name: str, limits: list[TimeLimit], privacy: PrivacyConfig, rng: np.random.Generator
) -> StepTable | None:
    """Return the steps of the child table `name`, or None if too few persons have rows in it.

    Args:
        database: The real tables.
        name: A table that has a parent.
        limits: The limits of its times.
        privacy: The settings of disclosure control.
        rng: The generator that breaks ties.
    """
    has_parent = database.get_parent_indices(name) >= 0
    if len(np.unique(database.get_person_indices(name)[has_parent])) < max(2 * privacy.k, 2):
        return None
    return _StepTableBuilder(database, name, limits, privacy).build_steps(rng)


class _StepTableBuilder:
    def __init__(self, database: PreparedDatabase, name: str, limits: list[TimeLimit], privacy: PrivacyConfig) -> None:
        self.database = database
        self.name = name
        self.limits = limits
        self.privacy = privacy
        self.schema: TableSchema = database.schema.tables[name]
        self.table = database.tables[name].select(list(self.schema.columns))
        self.parent = str(database.schema.get_parent(name))
        self.linked_rows = LinkedRows.from_database(database)
        self.parents = database.get_parent_indices(name)
        self.persons = database.get_person_indices(name)
        self.rows = np.flatnonzero(self.parents >= 0)
        self.columns: dict[str, pa.Array | pa.ChunkedArray] = dict(
            zip(self.table.column_names, self.table.columns, strict=True)
        )
        self.column_types: dict[str, AnyColumnType] = dict(self.schema.columns)
        self.notes = []
        if len(self.rows) < len(self.table):
            row_count = format_row_count(len(self.table) - len(self.rows))
            self.notes.append(f"Not learned: {row_count} without a {self.schema.parent_key!r}.")

    def build_steps(self, rng: np.random.Generator) -> StepTable:
        axis = self._fit_time_axis(self.schema.time) if self.schema.time else None
        times = self._convert_times(axis) if axis else np.zeros(len(self.table))
        self.rows = self.rows[np.lexsort([times[self.rows], self.parents[self.rows]])]
        pivoted = self._pivot_rows(times, rng)
        row_numbers = {} if pivoted else self._find_row_numbers(times)
        if pivoted:
            self.rows = self.rows[pivoted.first_rows]
            self._remove_columns([pivoted.pivot.item_column, *pivoted.pivot.value_columns])
        self._remove_columns(list(row_numbers))
        end_times = times
        if axis:
            axis, end_times = self._convert_secondary_times(axis, times)
            axis = axis.fit_regularities(
                times[self.rows], self.parents[self.rows], self.persons[self.rows], self.privacy.k
            )
        columns = {name: column.take(self.rows) for name, column in self.columns.items()}
        if pivoted:
            columns |= pivoted.columns
            self.column_types |= pivoted.column_types
        table = pa.table(columns, metadata=self.table.schema.metadata)
        schema = Schema(
            patient_key=self.schema.parent_key,
            columns=self.column_types,
            rules=self._select_rules(axis),
            find_rules=self.schema.find_rules,
        )
        if axis and axis.secondary_times and not pivoted and self.schema.find_rules is not False:
            # The distances have rules of their own: an end date agrees with an end time, or with the days supplied.
            table_with_persons = attach_patient_ids(table, self.persons[self.rows], "")
            schema = infer_constraints(table_with_persons, schema, Schema(rules=schema.rules, find_rules=True))
        layout = StepLayout(time_axis=axis, pivot=pivoted and pivoted.pivot, row_numbers=row_numbers)
        return StepTable(
            layout=layout.model_copy(update={"output_rules": self._build_output_rules(layout)}),
            table=table,
            schema=schema,
            source_rows=self.rows,
            parent_indices=self.parents[self.rows],
            person_indices=self.persons[self.rows],
            times=times[self.rows],
            end_times=end_times[self.rows],
            notes=self.notes,
        )

    def _remove_columns(self, names: list[str]) -> None:
        for name in names:
            del self.columns[name], self.column_types[name]

    def _add_column(self, name: str, values: np.ndarray, column_type: AnyColumnType) -> None:
        self.columns[name] = pa.array(values, from_pandas=True)
        self.column_types[name] = column_type

    def _parse_times(self, name: str, axis: TimeAxis | TimeSpec) -> np.ndarray:
        assert axis.kind
        return parse_times(self.table[name], self.schema.columns[name], axis.kind)

    def _fit_time_axis(self, spec: TimeSpec) -> TimeAxis | None:
        assert spec.kind
        if spec.column not in self.schema.modeled_columns:
            raise ScoehrError(f"The time column {spec.column!r} is withheld. Set `time: false` in the schema.")
        times = self._parse_times(spec.column, spec)[self.rows]
        tick = find_resolution(times)
        bounds = compute_protected_range(np.rint(times / tick), self.persons[self.rows], self.privacy)
        if bounds is None:
            return None
        return TimeAxis(
            column=spec.column,
            kind=spec.kind,
            tick=tick,
            bounds=(np.ceil(bounds[0]), np.floor(bounds[1])),
            start_column=spec.start or None,
            end_column=spec.end or None,
            limits=self.limits,
        )

    def _convert_times(self, axis: TimeAxis) -> np.ndarray:
        """Replace the time column by its labels, and return each row's tick, clipped to the parent's bounds."""
        times = np.rint(self._parse_times(axis.column, axis) / axis.tick)
        parent_bounds = axis.get_parent_bounds(*self.linked_rows.read_parent_span(self.parent, axis))
        lower_bounds, upper_bounds = (bounds[self.parents] for bounds in parent_bounds)
        self._add_label_column(axis.column, times, is_null_a_label=True)
        self._remove_columns([axis.column])
        shifts = np.zeros(len(times))
        if axis.kind == "date":  # Moving a whole history into the protected range keeps its intervals.
            times_by_parent = pd.Series(times).groupby(self.parents)
            if not axis.end_column:
                shifts = (upper_bounds - times_by_parent.transform("max").to_numpy()).clip(max=0)
            if not axis.start_column:
                shifts = np.maximum(shifts, lower_bounds - times_by_parent.transform("min").to_numpy())
        clipped_times = (times + shifts).clip(lower_bounds, upper_bounds)
        if clipped_count := int(np.sum((np.isfinite(times) & (clipped_times != times))[self.rows])):
            self.notes.append(
                f"Moved {axis.column!r} into the parent's span and the protected range in "
                f"{format_row_count(clipped_count)}."
            )
        # A row without a time joins the parent's last step.
        last_times = pd.Series(clipped_times).groupby(self.parents).transform("max").to_numpy()
        return np.where(np.isnan(times), np.where(np.isnan(last_times), lower_bounds, last_times), clipped_times)

    def _add_label_column(self, name: str, times: np.ndarray, is_null_a_label: bool) -> None:
        """Add a column for the cells of the time column `name` that are no time, such as "not recorded"."""
        column = self.schema.modeled_columns[name].parse_column(self.table[name])
        labels = np.array(column.get_distinct_values()[1], object)[column.value_indices]
        has_time = np.isfinite(times) | (pd.isna(labels) & (not is_null_a_label))
        if not has_time.all():
            label_column = pa.array(np.where(has_time, TIME_LABEL, labels), pa.string())
            self.columns[get_label_column(name)] = label_column
            self.column_types[get_label_column(name)] = CategoryType()

    def _convert_secondary_times(self, axis: TimeAxis, ticks: np.ndarray) -> tuple[TimeAxis, np.ndarray]:
        """Replace the other time columns by distances. Return the completed `axis` and each row's end, in ticks."""
        assert self.schema.time
        own_times = self._parse_times(axis.column, axis)
        own_times = np.where(np.isnan(own_times), ticks * axis.tick, own_times)
        parent_ends = self.linked_rows.read_parent_span(self.parent, axis)[1][self.parents]
        secondary_times = []
        after_column = None
        end_ticks = ticks
        for name in find_secondary_time_columns(self.table, self.schema, self.schema.time):
            times = self._parse_times(name, axis)
            bounds = compute_protected_range(times[self.rows], self.persons[self.rows], self.privacy)
            if name not in self.columns or bounds is None:
                continue
            is_present = np.isfinite(times)
            # Few rows may have this time, which narrows its range. That of the axis is protected too.
            bounds = (min(bounds[0], axis.bounds[0] * axis.tick), max(bounds[1], axis.bounds[1] * axis.tick))
            column_type = self.schema.columns[name]
            unit = find_resolution(times)
            if isinstance(column_type, DateType):
                unit = max(unit, column_type.unit_seconds)
            is_beyond_end = (times > parent_ends)[is_present]
            secondary = SecondaryTime(
                column=name,
                unit=unit,
                bounds=bounds,
                is_within_parent=bool(axis.has_end and is_beyond_end.mean() <= MAX_OUTSIDE_FRACTION),
            )
            secondary_times.append(secondary)
            self._add_column(name, secondary.compute_distances(times, own_times), ContinuousType(missing=[]))
            self._add_label_column(name, times, is_null_a_label=False)
            if np.mean((times == parent_ends)[is_present]) >= _MIN_END_FRACTION:
                self._add_column(secondary.end_flag_column, times == parent_ends, FlagType())
            candidate_ticks = ticks + np.fmax(0, np.ceil((times - own_times) / axis.tick - 1e-6))
            if self._precedes_next_step(candidate_ticks, ticks) and candidate_ticks.sum() > end_ticks.sum():
                after_column = name
                end_ticks = candidate_ticks
        return axis.model_copy(update={"secondary_times": secondary_times, "after_column": after_column}), end_ticks

    def _precedes_next_step(self, end_ticks: np.ndarray, ticks: np.ndarray) -> bool:
        """Return whether steps have a duration, and almost none starts before the previous one's `end_ticks`."""
        is_pair = np.diff(self.parents[self.rows]) == 0
        earlier_rows = self.rows[:-1][is_pair]
        later_rows = self.rows[1:][is_pair]
        if not len(later_rows) or np.mean(end_ticks[earlier_rows] > ticks[earlier_rows]) < 0.5:
            return False
        return bool(np.mean(ticks[later_rows] < end_ticks[earlier_rows]) <= MAX_OUTSIDE_FRACTION)

    def _pivot_rows(self, times: np.ndarray, rng: np.random.Generator) -> PivotedTable | None:
        # A row that other tables refer to must remain one step.
        if not self.schema.long or self.database.schema.get_children(self.name):
            return None
        starts_panel = np.append(True, (np.diff(self.parents[self.rows]) != 0) | (np.diff(times[self.rows]) != 0))
        pivoted = PivotedTable.from_table(
            self.table.take(self.rows),
            self.schema,
            self.schema.long,
            starts_panel.cumsum(),
            self.persons[self.rows],
            self.privacy,
            rng,
        )
        if pivoted and pivoted.suppressed_row_count:
            self.notes.append(
                f"Not learned: {format_row_count(pivoted.suppressed_row_count)} with a "
                f"{self.schema.long.item!r} that fewer than {self.privacy.k} patients have."
            )
        return pivoted

    def _find_row_numbers(self, times: np.ndarray) -> dict[str, int]:
        """Return the first value of each column that numbers a parent's rows, and sort the rows by such a column."""
        positions = compute_within_group_indices(self.parents[self.rows])
        row_numbers: dict[str, int] = {}
        for name, column_type in self.column_types.items():
            if not isinstance(column_type, ContinuousType) or name not in self.schema.columns or not positions.any():
                continue
            numbers = column_type.parse_column(self.table[name]).to_numbers()
            rows = self.rows
            if not row_numbers:
                rows = rows[np.lexsort([numbers[rows], times[rows], self.parents[rows]])]
            for first_value in (0, 1):
                is_match = numbers[rows] == positions + first_value
                if min(is_match.mean(), is_match[positions > 0].mean()) >= _MIN_ROW_NUMBER_FRACTION:
                    row_numbers[name] = first_value
                    self.rows = rows
        return row_numbers

    def _build_output_rules(self, layout: StepLayout) -> list[AnyConstraint]:
        rules = select_output_rules(self.schema, layout.converted_columns)
        column_types = self.schema.modeled_columns
        names = {name for rule in rules for name in rule.column_names}
        table = ParsedTable({name: column_types[name].parse_column(self.table[name]) for name in names}, column_types)
        return sanitize_rules(
            Schema(rules=rules), FitContext(table, self.persons, self.table.schema, self.privacy)
        ).rules

    def _select_rules(self, axis: TimeAxis | None) -> list[AnyConstraint]:
        """Return the rules that still hold for the step table's columns."""
        units: Mapping[str, float] = {time.column: time.unit for time in axis.secondary_times} if axis else {}
        rules = []
        for rule in self.schema.rules:
            rule_units = {units.get(name) for name in rule.column_names}
            is_unaffected = rule_units == {None} or isinstance(rule, JointPresenceConstraint)
            is_unaffected |= isinstance(rule, OrderConstraint) and len(rule_units) == 1
            is_unaffected |= isinstance(rule, ConditionalPresenceConstraint) and rule.when not in units
            if is_unaffected and self.column_types.keys() >= set(rule.column_names):
                rules.append(rule)
        return rules
