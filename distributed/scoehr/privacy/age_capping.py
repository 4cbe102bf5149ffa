"""Find the columns that hold an age or a birth, and top-code them."""

import re
from datetime import date
from itertools import compress

import numpy as np
import pandas as pd

from scoehr.common.errors import ScoehrError
from scoehr.common.number_parsing import NUMBER_PATTERN
from scoehr.common.parsed_column import Label, ParsedColumn
from scoehr.schema.column_types import CategoryType, ContinuousType, DateType
from scoehr.schema.column_types.annotated import AgeRole, AnnotatedColumnType
from scoehr.schema.column_types.temporal import shift_years, truncate_seconds
from scoehr.schema.column_types.time_zones import convert_to_utc, count_steps, to_epoch_seconds
from scoehr.schema.constraints import ElapsedTimeConstraint, ParsedTable
from scoehr.schema.constraints.age_limit import read_numbers
from scoehr.schema.parsed_table import SECONDS_PER_DAY, extract_date_part
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.column_types.profile import normalize_column_name

_UNITS_PER_YEAR: dict[AgeRole, float] = {"years": 1, "months": 12, "weeks": 365.25 / 7, "days": 365.25}
_UNIT_PATTERNS: dict[AgeRole, str] = {
    "years": r"years?|yrs?",
    "months": r"months?|mos?|mths?",
    "weeks": r"weeks?|wks?",
    "days": r"days?",
}
_AGE_NAME_PATTERN = (
    r"(^|_)((pat|patient|pt|adm|admit|dx|index)?ages?(at\w+|in\w+|y|yrs?|years?|months?|days?|grp|group|cat|dx)?"
    r"|âge|alter|edad|idade|eta|età|leeftijd|wiek|ålder|alder)\d*(_|$)"
)
_NON_AGE_NAME_PATTERN = r"gest|menstrual|(^|_)(ga|score|points|adjusted|adj|id)(_|$)"
_BIRTH_NAME_PATTERN = r"birth|brth|born|(^|_)(dob|yob|bdate|bday|gebdat)|geburt|geboorte|naissance|nacimiento|nasci"
_NON_BIRTH_YEAR_NAME_PATTERN = r"weight|wt|mass|(^|_)(id|code)$"
_MAX_MEDIAN_AGE_YEARS = 130
_MIN_BIRTH_YEAR = 1800
_MAX_BIRTH_YEAR = 2200
"""A numeric column is a year of birth only if its median is strictly between these years."""
_CATEGORY_MISSING_CODES = ("999", "9999")
_LOWER_BOUND_PATTERN = re.compile(
    r"(?i)\W*?(?:aged? )?(?P<above>>(?!=)|over|above|older than)?[\s>=≥]*(?P<age>\d+(\.\d+)?)"
)
"""Matches the lower bound of an age band, such as `[90-100)`, `> 89` or `aged 95`."""


def find_age_roles(table: ParsedTable, schema: Schema) -> dict[str, AgeRole]:
    """Return the unit of each age column of `table`, and `birth` for each date or year of birth.

    A column's `age` setting in `schema` takes precedence. Without one, the role is inferred from the column's name, or
    from an `elapsed` constraint that counts time from a birth.

    Raises:
        ScoehrError: If a date column is declared as an age, or an inferred age is too large to be in years.
    """
    roles: dict[str, AgeRole] = {}
    undeclared_columns = []
    for name, column_type in schema.modeled_columns.items():
        declared_role = column_type.age if isinstance(column_type, AnnotatedColumnType) else False
        is_date = isinstance(column_type, DateType)
        if declared_role is None:
            undeclared_columns.append(name)
        elif declared_role is True:
            roles[name] = "birth" if is_date else "years"
        elif declared_role:
            if is_date and declared_role != "birth":
                raise ScoehrError(
                    f"Column {name!r} is a date, so its `age` must be `birth` or false, not {declared_role!r}."
                )
            roles[name] = declared_role
    roles |= {name: role for name in undeclared_columns if (role := _infer_age_role(name, table))}
    elapsed_constraints = [
        constraint
        for constraint in schema.rules
        if isinstance(constraint, ElapsedTimeConstraint) and constraint.unit in _UNITS_PER_YEAR
    ]
    for constraint in elapsed_constraints:
        if constraint.start in undeclared_columns and constraint.column in roles:
            roles[constraint.start] = "birth"
    for constraint in elapsed_constraints:
        if constraint.column in undeclared_columns and roles.get(constraint.start) == "birth":
            roles[constraint.column] = constraint.unit  # type: ignore[assignment]
    for name in roles.keys() & undeclared_columns:
        if roles[name] == "years" and _compute_column_median(table, name) > _MAX_MEDIAN_AGE_YEARS:
            raise ScoehrError(
                f"privacy.age_cap: column {name!r} is named like an age, but is not in years: its median exceeds "
                f"{_MAX_MEDIAN_AGE_YEARS}. In the schema, set its `age` to months, weeks, days or false."
            )
    return roles


def _infer_age_role(name: str, table: ParsedTable) -> AgeRole | None:
    column_type = table.column_types[name]
    normalized_name = normalize_column_name(name)
    has_birth_name = re.search(_BIRTH_NAME_PATTERN, normalized_name) is not None
    if isinstance(column_type, DateType):
        return "birth" if has_birth_name else None
    if not (isinstance(column_type, ContinuousType) or type(column_type) is CategoryType):
        return None
    if re.search(_AGE_NAME_PATTERN, normalized_name) and not re.search(_NON_AGE_NAME_PATTERN, normalized_name):
        return _find_age_unit(normalized_name)
    if not has_birth_name or re.search(_NON_BIRTH_YEAR_NAME_PATTERN, normalized_name):
        return None
    return "birth" if _MIN_BIRTH_YEAR < _compute_column_median(table, name) < _MAX_BIRTH_YEAR else None


def _find_age_unit(text: str, default_unit: AgeRole = "years") -> AgeRole:
    for unit, pattern in _UNIT_PATTERNS.items():
        if re.search(rf"(?i)(age|[\W\d_])({pattern})(\b|_)", text):
            return unit
    return default_unit


def _compute_column_median(table: ParsedTable, name: str) -> float:
    numbers = read_numbers(table.columns[name], table.column_types[name])
    return float(pd.Series(numbers).median())


def _is_numeric_label(label: Label) -> bool:
    return label is not None and re.match(NUMBER_PATTERN, label) is not None


def cap_ages(
    column: ParsedColumn, column_type: AnnotatedColumnType, unit: AgeRole, age_cap: int
) -> tuple[ParsedColumn, float]:
    """Top-code the ages of a column, including the age bands that start at or above the cap.

    Args:
        column: The ages, as numbers or as labels such as `[90-100)`.
        column_type: The column's type.
        unit: The unit of the ages. A label that names its own unit overrides it.
        age_cap: The cap in years.

    Returns:
        The capped column, and the cap in `unit`.
    """
    max_age = float(np.ceil(age_cap * _UNITS_PER_YEAR[unit]))
    is_continuous = isinstance(column_type, ContinuousType)
    numbers, labels = column.get_distinct_values()
    numbers = np.minimum(numbers, max_age)
    numeric_label_count = sum(map(_is_numeric_label, column.distinct_labels))
    has_bands = 2 * numeric_label_count < sum(label is not None for label in column.distinct_labels)
    capped_label = f"{max_age:.0f}+" if has_bands else f"{max_age:.0f}"
    for index, label in enumerate(labels):
        # In a continuous column, every numeric label is a missing-value code.
        is_missing_code = _is_numeric_label(label) and (is_continuous or label in _CATEGORY_MISSING_CODES)
        if label is None or is_missing_code:
            continue
        match = _LOWER_BOUND_PATTERN.match(label)
        if not match or label[0] in "<≤-":
            continue
        lower_bound = float(match["age"]) + bool(match["above"])
        if lower_bound / _UNITS_PER_YEAR[_find_age_unit(label, unit)] >= age_cap:
            numbers[index] = max_age if is_continuous else np.nan
            labels[index] = capped_label
    return ParsedColumn.from_values(numbers, labels, column.value_indices), max_age


def find_reference_times(
    table: ParsedTable, schema: Schema, date_columns: list[str], patient_ids: np.ndarray | None
) -> np.ndarray:
    """Find the time at which the age of each row's patient is evaluated.

    Args:
        table: The real rows.
        schema: Its `elapsed` constraints may give fixed dates, which count as dates of every row.
        date_columns: The columns that hold dates other than births.
        patient_ids: The patient of each row, or None if every row is a different patient.

    Returns:
        Seconds since the epoch, shape (row_count,): the patient's latest date, or else the table's latest date, or
        else the start of the current year.
    """
    row_count = len(table)
    timestamps = [table.get_local_numbers(name) for name in date_columns]
    for constraint in schema.rules:
        if isinstance(constraint, ElapsedTimeConstraint) and constraint.until:
            timestamps.append(to_epoch_seconds(np.full(row_count, constraint.until, "datetime64[s]")))
    if not timestamps or np.isnan(np.stack(timestamps)).all():
        return to_epoch_seconds(np.full(row_count, str(date.today().year), "datetime64[s]"))
    latest_timestamps = pd.Series(np.fmax.reduce(timestamps))
    if patient_ids is not None:
        latest_timestamps = latest_timestamps.groupby(patient_ids).transform("max")
    return latest_timestamps.fillna(latest_timestamps.max()).to_numpy()


def cap_birth_dates(
    column: ParsedColumn, column_type: AnnotatedColumnType, reference_seconds: np.ndarray, age_cap: int
) -> ParsedColumn:
    """Move each birth forward, so that the age at the reference time does not exceed the cap.

    Args:
        column: Dates or years of birth.
        column_type: The column's type.
        reference_seconds: The result of `find_reference_times`, shape (row_count,).
        age_cap: The cap in years.
    """
    if isinstance(column_type, DateType):
        earliest_seconds = shift_years(reference_seconds, -age_cap) // SECONDS_PER_DAY * SECONDS_PER_DAY
        earliest_seconds = truncate_seconds(earliest_seconds, column_type.precision)
        earliest_births = count_steps(convert_to_utc(earliest_seconds, column_type.zone), column_type.unit_seconds)
    else:
        earliest_births = extract_date_part(reference_seconds, "year") - age_cap
    replacements = ParsedColumn.from_numbers(earliest_births)
    if isinstance(column_type, CategoryType):
        year_labels = [f"{year:.0f}" for year in replacements.distinct_numbers]
        replacements = ParsedColumn.from_labels(year_labels, replacements.value_indices)
    capped = column.replace_rows(read_numbers(column, column_type) < earliest_births, replacements)
    # Unused values are dropped, because an Arrow dictionary type would otherwise retain the replaced births.
    numbers, labels = capped.get_distinct_values()
    is_used = np.bincount(capped.value_indices, minlength=len(labels)) > 0
    value_indices = (np.cumsum(is_used) - 1)[capped.value_indices]
    return ParsedColumn.from_values(numbers[is_used], list(compress(labels, is_used)), value_indices)
