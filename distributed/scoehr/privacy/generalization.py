"""Apply `privacy.age_cap` and `privacy.date_precision` to a table, before anything is learned from it."""

import numpy as np
import pyarrow as pa

from scoehr.common.errors import ScoehrError
from scoehr.common.parsed_column import ParsedColumn
from scoehr.config.privacy import CalendarPrecision, PrivacyConfig
from scoehr.privacy.age_capping import cap_ages, cap_birth_dates, find_age_roles, find_reference_times
from scoehr.schema.column_types import ContinuousType, DateType
from scoehr.schema.column_types.annotated import AnnotatedColumnType
from scoehr.schema.column_types.temporal import truncate_seconds
from scoehr.schema.constraints import AnyConstraint, MaxAgeConstraint, ParsedTable
from scoehr.schema.parsed_table import SECONDS_PER_DAY, extract_date_part
from scoehr.schema.table_schema import Schema
from scoehr.schema.visit_order import VisitOrdering
from scoehr.schema_inference.constraints.miner import MAX_VIOLATION_RATIO

_PLAUSIBLE_YEARS = range(1900, 2099)
"""A sentinel date outside these years, such as 9999-12-31, is no patient's date and is not truncated."""


def generalize_table(table: pa.Table, schema: Schema, privacy_config: PrivacyConfig) -> tuple[pa.Table, Schema]:
    """Return the table with ages capped and dates truncated, and a schema that holds samples to the same limits.

    Args:
        table: The real rows. Columns that `schema` does not list pass through.
        schema: The complete schema of `table`.
        privacy_config: Its `age_cap` and `date_precision` apply. With neither, the arguments are returned.

    Returns:
        A table with the same columns and types, and its schema without the constraints that no longer hold. With
        `date_precision`, each patient's rows are put in visit order, which truncated dates no longer determine.

    Raises:
        ScoehrError: If `age_cap` is set and no column holds an age or a birth.
    """
    age_cap = privacy_config.age_cap
    date_precision = privacy_config.date_precision
    if age_cap is None and date_precision is None:
        return table, schema
    if date_precision and schema.visits and schema.visits.order:
        table = _sort_visits(table, schema, schema.visits.order)
    original = ParsedTable(schema.parse_table(table), schema.modeled_columns)
    generalized = ParsedTable(dict(original.columns), dict(original.column_types))
    if date_precision:
        for name in _get_calendar_columns(original):
            _truncate_date_column(generalized, name, table[name], date_precision)
    age_constraints = _cap_age_columns(generalized, schema, table, age_cap) if age_cap else []
    modified_columns = {name for name, column in generalized.columns.items() if column is not original.columns[name]}
    for name in modified_columns:
        column_index = table.column_names.index(name)
        array = generalized.column_types[name].render_column(generalized.columns[name], table[name].type)
        table = table.set_column(column_index, table.field(column_index), array)
    constraints = [
        constraint
        for constraint in schema.rules
        if modified_columns.isdisjoint(constraint.column_names)
        or _is_constraint_preserved(constraint, original, generalized)
    ]
    constraints += [constraint for constraint in age_constraints if str(constraint) not in map(str, constraints)]
    return table, schema.model_copy(update={"columns": schema.columns | generalized.column_types, "rules": constraints})


def _sort_visits(table: pa.Table, schema: Schema, order_column: str) -> pa.Table:
    """Return the table with each patient's rows in visit order, at the row indices that the patient had."""
    ordering = VisitOrdering.from_table(table, schema, order_column)
    target_indices = ordering.row_indices[np.lexsort((ordering.row_indices, ordering.patient_indices))]
    source_indices = np.empty(len(table), np.int64)
    source_indices[target_indices] = ordering.row_indices
    return table.take(source_indices)


def _get_calendar_columns(table: ParsedTable) -> list[str]:
    """Return the date columns, other than those that hold only a time of day."""
    return [
        name
        for name, column_type in table.column_types.items()
        if isinstance(column_type, DateType) and not column_type.is_time_of_day
    ]


def _truncate_date_column(
    table: ParsedTable, name: str, raw_column: pa.ChunkedArray, precision: CalendarPrecision
) -> None:
    """Truncate the values and type of the column `name` in place to `precision`, unless they are already coarser."""
    date_type = table.column_types[name]
    assert isinstance(date_type, DateType)
    precision = "year" if date_type.precision == "year" else precision
    # A sentinel among real dates, such as 1970-01-01, is indistinguishable from the truncated dates of its month.
    sentinel_ranges = [sentinel for sentinel in date_type.missing or () if isinstance(sentinel, tuple)]
    truncated_type = date_type.model_copy(
        update={"unit": "day", "zone": None, "precision": precision, "missing": sentinel_ranges or None}
    )
    days = truncated_type.model_copy(update={"missing": None}).parse_column(raw_column)
    day_numbers, labels = days.get_distinct_values()
    seconds = day_numbers * SECONDS_PER_DAY
    truncated_days = truncate_seconds(seconds, precision) / SECONDS_PER_DAY
    truncated_column = ParsedColumn.from_values(truncated_days, labels, days.value_indices)
    is_plausible = np.isin(extract_date_part(seconds, "year"), _PLAUSIBLE_YEARS)[days.value_indices]
    is_unchanged = np.isnan(table.get_numbers(name)) & ~is_plausible
    table.columns[name] = truncated_column.replace_rows(is_unchanged, table.columns[name])
    table.column_types[name] = truncated_type


def _cap_age_columns(table: ParsedTable, schema: Schema, raw_table: pa.Table, age_cap: int) -> list[MaxAgeConstraint]:
    """Cap the age and birth columns of `table` in place, and return the constraints that enforce the cap in samples."""
    roles = find_age_roles(table, schema)
    if not roles:
        raise ScoehrError(
            f"privacy.age_cap is {age_cap}, but no column is named like an age or a birth. "
            "In the schema, mark one with `age: true`, as in `x: {kind: continuous, age: true}`."
        )
    date_columns = [name for name in _get_calendar_columns(table) if name not in roles]
    reference_seconds = find_reference_times(table, schema, date_columns, schema.compute_patient_ids(raw_table))
    constraints = []
    for name, role in roles.items():
        column_type = table.column_types[name]
        assert isinstance(column_type, AnnotatedColumnType)
        update: dict[str, object] = {"age": role}
        if role == "birth":
            table.columns[name] = cap_birth_dates(table.columns[name], column_type, reference_seconds, age_cap)
            if date_columns:
                constraints.append(
                    MaxAgeConstraint(birth=name, dates=date_columns, years=age_cap, why="privacy.age_cap")
                )
        else:
            table.columns[name], max_age = cap_ages(table.columns[name], column_type, role, age_cap)
            if isinstance(column_type, ContinuousType):
                update["maximum"] = max_age
        table.column_types[name] = column_type.model_copy(update=update)
    return constraints


def _is_constraint_preserved(constraint: AnyConstraint, original: ParsedTable, generalized: ParsedTable) -> bool:
    """Return whether generalization adds no more violations of `constraint` than constraint mining tolerates."""
    original_violation_rate = constraint.find_violations(original).mean()
    return bool(constraint.find_violations(generalized).mean() <= original_violation_rate + MAX_VIOLATION_RATIO)
