"""Infer the fields of a `VisitSpec` that the user's schema does not declare."""

import math
import re
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa

from scoehr.common.errors import ScoehrError, require_columns
from scoehr.common.missing_values import is_missing_label, is_truthy_label
from scoehr.common.parsed_column import factorize_column
from scoehr.schema.column_types import (
    CategoryType,
    CodeListType,
    CodeType,
    DateType,
    FlagType,
    IdentifierType,
    ModeledType,
)
from scoehr.schema.column_types.time_zones import floor_to_step
from scoehr.schema.parsed_table import CellValue, ParsedTable
from scoehr.schema.patient_groups import count_patients
from scoehr.schema.table_schema import Schema
from scoehr.schema.visit_order import VisitOrdering
from scoehr.schema.visit_spec import Continuation, VisitSpec, compute_ordinal_values, get_value_domain
from scoehr.schema_inference.column_types.profile import normalize_column_name
from scoehr.schema_inference.constraints.structural_zeros import find_structural_zeros
from scoehr.schema_inference.visits.determined_values import find_continuations, find_first_values, find_follow_up_limit
from scoehr.schema_inference.visits.event_missingness import MIN_EXPECTED_COUNT, add_event_presence_constraints
from scoehr.schema_inference.visits.outcome_dates import add_terminal_event_constraints
from scoehr.schema_inference.visits.patient_level_columns import MAX_CHANGE_RATIO, compute_expected_change_rate

MAX_SAMPLE_ROW_COUNT = 200_000
_MIN_PRESENT_FRACTION = 0.9
"""The minimum fraction of non-missing values in a column that orders or identifies visits."""
_MAX_VIOLATION_RATIO = 0.02
"""The maximum ratio of violating to supporting visit pairs for the `after` and `rising` fields."""
_MAX_TIME_DECREASE_FRACTION = 0.75
"""A time decreases in half of the row pairs of a shuffled file. A countdown, such as days to death, does in all."""
_EVENT_NAME_PATTERN = re.compile(
    r"event(_name)?|a?visit(n|num)?|time_?point|wave|cycle|round|session|follow_?up|(study_)?(week|month|day)"
    r"|(visit|encounter|admission|event|episode|stay)_(name|label|code|no|nr|num|number|seq|index|order|id)|viscode"
)
_REDCAP_EVENT_COLUMNS = ("redcap_event_name", "redcap_repeat_instrument", "redcap_repeat_instance")
_AGE_NAME_PATTERN = re.compile(r"(^|_)age(_|$)")
_DEATH_PATTERN = re.compile(r"(?<![a-z])(death|died|dead|deceased|expire|mortality)|dead$|(^|_)dod(_|$)|^dth")


def infer_visit_spec(table: pa.Table, schema: Schema, declared_schema: Schema) -> Schema:
    """Return `schema` with its `visits` field and visit-level constraints, if any patient has several rows.

    Args:
        table: The real data.
        schema: The schema with complete column types, the patient key and the mined constraints.
        declared_schema: The user's schema. The fields that its `visits` sets are kept.

    Raises:
        ScoehrError: If `declared_schema.visits` names an unusable column, or the table has no patient key.
    """
    declared_spec = declared_schema.visits or VisitSpec()
    require_columns(declared_spec.column_names, schema.columns, "The schema's `visits`")
    if declared_schema.visits and schema.patient_key is None:
        raise ScoehrError(
            "The schema has `visits` but the table has no patient key. Set `patient_key` to the patient ID column."
        )
    _validate_visit_column_types(declared_spec, schema)
    is_fully_declared = declared_spec.model_fields_set == set(VisitSpec.model_fields)
    if schema.patient_key is None or declared_schema.visits is False or is_fully_declared:
        return schema.model_copy(update={"visits": declared_schema.visits})
    patient_ids = schema.compute_patient_ids(table)
    assert patient_ids is not None
    if count_patients(len(table), patient_ids) == len(table):
        return schema
    if len(table) > MAX_SAMPLE_ROW_COUNT:
        patient_stride = math.ceil(len(table) / MAX_SAMPLE_ROW_COUNT)
        table = table.filter(patient_ids % patient_stride == 0)
    search = _VisitSpecSearch(table, schema, declared_spec)
    previous_rows, _ = search.visit_ordering.consecutive_row_pairs
    if not len(previous_rows):
        return schema
    visit_spec = search.build_visit_spec()
    constraints = schema.rules
    if declared_schema.should_mine_constraints:
        constraints = add_event_presence_constraints(constraints, search.parsed_table, visit_spec.event)
        constraints = add_terminal_event_constraints(constraints, search.parsed_table, visit_spec)
    return schema.model_copy(update={"visits": visit_spec, "rules": constraints})


def find_visit_order(table: pa.Table, schema: Schema) -> str | None:
    """Return the column of `table` that orders each patient's rows, or None for file order.

    The column is inferred if `schema` has no `visits`, such as when the patient key was dropped.
    """
    if schema.visits:
        return schema.visits.order
    return _VisitSpecSearch(table, schema, VisitSpec()).order_column


def has_death_name(name: str) -> bool:
    """Return whether the column or item `name` denotes a death."""
    return bool(_DEATH_PATTERN.search(normalize_column_name(name)))


def is_terminal_death(name: str, is_present: np.ndarray, has_next_visit: np.ndarray) -> bool:
    """Return whether the column or item `name` denotes a death, and almost no visit follows a row that has it.

    Args:
        name: The name of the column or item.
        is_present: Whether each row has it, shape (row_count,).
        has_next_visit: Whether the row's patient has a later visit, shape (row_count,).
    """
    return has_death_name(name) and bool(
        _find_terminal_values(is_present.astype(int), [False, True], has_next_visit)[1]
    )


def _validate_visit_column_types(visit_spec: VisitSpec, schema: Schema) -> None:
    column_types = schema.modeled_columns
    copied_columns = [
        *visit_spec.first,
        *visit_spec.continues,
        *(entry.previous for entry in visit_spec.continues.values()),
    ]
    for name in (*visit_spec.after, *visit_spec.rising, *visit_spec.last, *visit_spec.event, *copied_columns):
        if (
            name not in column_types
            or isinstance(column_types[name], CodeListType)
            or (name in copied_columns and not get_value_domain(column_types[name]))
        ):
            raise ScoehrError(
                f"The schema's `visits` cannot use {name!r}, whose kind is {schema.columns[name].kind!r}."
            )
    for name, continuation in visit_spec.continues.items():
        domains = {get_value_domain(column_types[column]) for column in (name, continuation.previous)}
        if len(domains) > 1 and domains != {"number", "label"}:
            raise ScoehrError(
                f"The schema's `visits.continues` needs {name!r} and {continuation.previous!r} to be "
                "dates with the same resolution, or neither to be a date."
            )
        if domains == {"label"} and continuation.plus:
            raise ScoehrError(
                f"The schema's `visits.continues` cannot use `plus` for {name!r}, which continues a category."
            )
    for name in visit_spec.after:
        if not isinstance(column_types[name], DateType):
            raise ScoehrError(
                f"The schema's `visits.after` takes dates, but the kind of {name!r} is {column_types[name].kind!r}."
            )


def _is_calendar_date(column_type: ModeledType) -> bool:
    """Return whether `column_type` has a date. A time of day alone does not order visits on different days."""
    return isinstance(column_type, DateType) and not column_type.is_time_of_day


def _is_age_column(name: str) -> bool:
    return bool(_AGE_NAME_PATTERN.search(normalize_column_name(name)))


class _VisitSpecSearch:
    """Has a lazily computed property for each field of `VisitSpec`. A declared field is not inferred."""

    def __init__(self, table: pa.Table, schema: Schema, declared_spec: VisitSpec) -> None:
        self.declared_spec = declared_spec
        self.table = table
        self.schema = schema
        self.column_types = schema.modeled_columns
        self.parsed_table = ParsedTable(schema.parse_table(table), self.column_types)
        self.file_ordering = VisitOrdering.from_table(table, schema, None)

    def build_visit_spec(self) -> VisitSpec:
        """Return a `VisitSpec` with every field set."""
        return VisitSpec(
            order=self.order_column,
            after=self.end_date_columns,
            event=self.event_columns,
            fixed=self.static_columns,
            rising=self.nondecreasing_columns,
            last=self.terminal_values,
            first=self.first_values,
            continues=self.continuations,
        )

    @cached_property
    def visit_ordering(self) -> VisitOrdering:
        return VisitOrdering.from_table(self.table, self.schema, self.order_column)

    def _get_value_indices(self, name: str) -> np.ndarray:
        if name in self.column_types:
            return self.parsed_table.columns[name].value_indices
        return factorize_column(self.table[name])[1]

    def _distinguishes_visits(self, name: str, min_distinct_fraction: float) -> bool:
        """Return whether a column is mostly present, and distinguishes the visits of each patient.

        Args:
            name: The column name.
            min_distinct_fraction: The minimum fraction of return visits with a value that is new for their patient.
        """
        if name in self.column_types:
            is_present = self.parsed_table.is_present(name)
        else:
            is_present = self.table[name].is_valid().to_numpy()
        ordering = self.file_ordering
        value_indices = self._get_value_indices(name)
        has_several_visits = ordering.visit_counts[ordering.patient_indices] > 1
        pair_codes = ordering.patient_indices * (int(value_indices.max()) + 1) + value_indices[ordering.row_indices]
        pair_codes = pair_codes[has_several_visits]
        return_visit_count = np.count_nonzero(ordering.visit_indices)
        first_visit_count = len(pair_codes) - return_visit_count
        new_value_count = len(np.unique(pair_codes)) - first_visit_count
        is_mostly_present = is_present.mean() >= _MIN_PRESENT_FRACTION
        return bool(is_mostly_present and new_value_count >= min_distinct_fraction * return_visit_count)

    @cached_property
    def event_columns(self) -> list[str]:
        """REDCap's event columns, or else the first column with an event name that distinguishes visits."""
        if "event" in self.declared_spec.model_fields_set:
            return self.declared_spec.event
        normalized_names = {
            name: normalize_column_name(name)
            for name, column_type in self.column_types.items()
            if not isinstance(column_type, DateType | CodeListType)
        }
        redcap_columns = [name for name, normalized in normalized_names.items() if normalized in _REDCAP_EVENT_COLUMNS]
        event_columns = [
            name
            for name, normalized in normalized_names.items()
            if _EVENT_NAME_PATTERN.fullmatch(normalized) and self._distinguishes_visits(name, 0.98)
        ]
        return redcap_columns or event_columns[:1]

    @cached_property
    def order_column(self) -> str | None:
        """The column that orders visits: a date, the event column, a numeric time, an identifier or None."""
        if "order" in self.declared_spec.model_fields_set:
            return self.declared_spec.order
        timestamps = {
            name: self.parsed_table.get_numbers(name)
            for name, column_type in self.column_types.items()
            if _is_calendar_date(column_type) and self._distinguishes_visits(name, 0.5)
        }
        if timestamps:
            # Select the earliest date, such as the admission and not the discharge.
            return min(
                timestamps, key=lambda name: sum(np.sum(timestamps[name] > other) for other in timestamps.values())
            )
        if self.event_columns:
            # With several event columns (REDCap's repeating forms), only the file defines the order of the rows.
            return self.event_columns[0] if len(self.event_columns) == 1 else None
        if time_column := self._find_numeric_time_column():
            return time_column
        identifier_columns = [
            name
            for name, column_type in self.schema.columns.items()
            if isinstance(column_type, IdentifierType) and self._distinguishes_visits(name, 1)
        ]
        # Identifiers may be assigned at random, in which case ages decrease in their order.
        return min([*identifier_columns, None], key=self._count_age_decreases)

    def _find_numeric_time_column(self) -> str | None:
        """Return a number whose order makes it start at a constant, or continue another column's previous value."""
        max_decrease_count = _MAX_TIME_DECREASE_FRACTION * np.count_nonzero(self.file_ordering.visit_indices)
        candidates = []
        for name, column_type in self.column_types.items():
            if get_value_domain(column_type) != "number" or not self._distinguishes_visits(name, 0.95):
                continue
            if self._count_file_order_decreases(name) > max_decrease_count:
                continue
            ordering = VisitOrdering.from_table(self.table, self.schema, name)
            if any(find(self.parsed_table, ordering, [name]) for find in (find_first_values, find_continuations)):
                candidates.append(name)
        return min(candidates, key=self._count_file_order_decreases, default=None)

    def _count_file_order_decreases(self, name: str) -> int:
        previous_rows, next_rows = self.file_ordering.consecutive_row_pairs
        numbers = self.parsed_table.get_numbers(name)
        return int(np.sum(numbers[next_rows] < numbers[previous_rows]))

    def _count_age_decreases(self, order_column: str | None) -> int:
        previous_rows, next_rows = VisitOrdering.from_table(self.table, self.schema, order_column).consecutive_row_pairs
        decrease_count = 0
        for name in filter(_is_age_column, self.column_types):
            ages = compute_ordinal_values(self.parsed_table, name)
            decrease_count += int(np.sum(ages[next_rows] < ages[previous_rows]))
        return decrease_count

    @cached_property
    def end_date_columns(self) -> list[str]:
        """The dates, such as the discharge, that the start of the next visit almost never precedes."""
        if "after" in self.declared_spec.model_fields_set:
            return self.declared_spec.after
        if self.order_column is None:
            return []
        order_type = self.column_types.get(self.order_column)
        if not isinstance(order_type, DateType):
            return []
        previous_rows, next_rows = self.visit_ordering.consecutive_row_pairs
        start_times = self.parsed_table.get_numbers(self.order_column)
        end_columns = []
        for name, column_type in self.column_types.items():
            if _is_calendar_date(column_type) and name not in (self.order_column, *self.static_columns):
                end_times = floor_to_step(self.parsed_table.get_numbers(name)[previous_rows], order_type.unit_seconds)
                support_count = np.sum(end_times > start_times[previous_rows])
                overlap_count = np.sum(end_times > start_times[next_rows])
                if support_count >= MIN_EXPECTED_COUNT and overlap_count <= _MAX_VIOLATION_RATIO * support_count:
                    end_columns.append(name)
        return end_columns

    @cached_property
    def nondecreasing_columns(self) -> list[str]:
        """The columns that almost never decrease between consecutive visits. An age needs less evidence."""
        if "rising" in self.declared_spec.model_fields_set:
            return self.declared_spec.rising
        previous_rows, next_rows = self.visit_ordering.consecutive_row_pairs
        monotonic_columns = []
        for name, column_type in self.column_types.items():
            if isinstance(column_type, DateType | CodeType | CodeListType) or name in self.declared_spec.fixed:
                continue
            ordinals = compute_ordinal_values(self.parsed_table, name)
            increase_count = np.sum(ordinals[next_rows] > ordinals[previous_rows])
            decrease_count = np.sum(ordinals[next_rows] < ordinals[previous_rows])
            if _is_age_column(name):
                is_monotonic = bool(increase_count > 4 * decrease_count)
            else:
                is_event_label = name in self.event_columns and (
                    isinstance(column_type, CategoryType) or len(self.event_columns) > 1
                )
                is_monotonic = bool(
                    increase_count >= 2 * MIN_EXPECTED_COUNT
                    and decrease_count <= _MAX_VIOLATION_RATIO * increase_count
                    and not is_event_label
                )
            if is_monotonic:
                monotonic_columns.append(name)
        return monotonic_columns

    @cached_property
    def static_columns(self) -> list[str]:
        """The columns that almost never change between consecutive visits."""
        if "fixed" in self.declared_spec.model_fields_set:
            return self.declared_spec.fixed
        previous_rows, next_rows = self.visit_ordering.consecutive_row_pairs
        returning_patient_count = np.count_nonzero(self.visit_ordering.visit_indices == 1)
        static_columns = []
        for name, column_type in self.schema.columns.items():
            if column_type.kind == "text" or name in (self.schema.patient_key, *self.nondecreasing_columns):
                continue
            value_indices = self._get_value_indices(name)
            expected_change_rate = compute_expected_change_rate(value_indices[next_rows])
            change_rate = np.mean(value_indices[previous_rows] != value_indices[next_rows])
            is_testable = expected_change_rate * returning_patient_count >= MIN_EXPECTED_COUNT
            if is_testable and change_rate <= MAX_CHANGE_RATIO * expected_change_rate:
                static_columns.append(name)
        return static_columns

    @cached_property
    def terminal_values(self) -> dict[str, list[CellValue] | Literal["filled"]]:
        """The values that are almost never followed by another visit."""
        if "last" in self.declared_spec.model_fields_set:
            return self.declared_spec.last
        has_next_visit = np.zeros(len(self.table), bool)
        has_next_visit[self.visit_ordering.consecutive_row_pairs[0]] = True
        terminal_values: dict[str, list[CellValue] | Literal["filled"]] = {}
        for name, column_type in self.column_types.items():
            if name in (*self.static_columns, *self.event_columns):
                continue
            if isinstance(column_type, DateType):
                if is_terminal_death(name, self.parsed_table.is_present(name), has_next_visit):
                    terminal_values[name] = "filled"
            elif isinstance(column_type, CategoryType) and not isinstance(column_type, CodeType):
                column = self.parsed_table.columns[name]
                if isinstance(column_type, FlagType):
                    is_death = [has_death_name(name) and is_truthy_label(label) for label in column.distinct_labels]
                else:
                    is_death = [bool(_DEATH_PATTERN.search((label or "").lower())) for label in column.distinct_labels]
                is_terminal = _find_terminal_values(column.value_indices, is_death, has_next_visit)
                labels = [column.distinct_labels[index] for index in np.flatnonzero(is_terminal)]
                values: list[CellValue] = [label for label in labels if not is_missing_label(label)]
                if values:
                    terminal_values[name] = values
        for name in (continuation.previous for continuation in self.continuations.values()):
            if name in self.nondecreasing_columns and get_value_domain(self.column_types[name]) == "number":
                limit = find_follow_up_limit(self.parsed_table, self.visit_ordering, name)
                if limit is not None:
                    terminal_values[name] = [limit]
        return terminal_values

    @cached_property
    def first_values(self) -> dict[str, CellValue]:
        """The values that almost every first visit has."""
        if "first" in self.declared_spec.model_fields_set:
            return self.declared_spec.first
        return find_first_values(self.parsed_table, self.visit_ordering, self._varying_columns)

    @cached_property
    def continuations(self) -> dict[str, Continuation]:
        """The columns that almost always take their value from another column of the previous visit."""
        if "continues" in self.declared_spec.model_fields_set:
            return self.declared_spec.continues
        return find_continuations(self.parsed_table, self.visit_ordering, self._varying_columns)

    @property
    def _varying_columns(self) -> list[str]:
        return [name for name in self.column_types if name not in self.static_columns]


def _find_terminal_values(value_indices: np.ndarray, is_death: list[bool], has_next_visit: np.ndarray) -> np.ndarray:
    """Return a mask, shape (value_count,), of the values that are almost never followed by another visit.

    Args:
        value_indices: Each row's index into the distinct values, shape (row_count,).
        is_death: Whether each distinct value denotes death. Such a value needs no minimum count.
        has_next_visit: Whether the row's patient has a later visit, shape (row_count,).
    """
    row_counts = np.bincount(value_indices, minlength=len(is_death))
    violation_counts = np.bincount(value_indices, has_next_visit, minlength=len(is_death))
    expected_counts = row_counts * has_next_visit.mean()
    violation_limits = np.minimum(0.05 * expected_counts, 0.005 * has_next_visit.sum())
    is_significant = find_structural_zeros(violation_counts, expected_counts, 2 * MIN_EXPECTED_COUNT, violation_limits)
    return (row_counts > 0) & np.where(is_death, violation_counts <= 0.25 * expected_counts, is_significant)
