"""Inequalities and formulas over numeric and date columns."""

from collections.abc import Sequence
from datetime import date
from typing import Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat

from scoehr.common.rounding import compute_rounded_sum
from scoehr.schema.column_types import DateType, FlagType, ModeledType, OrderedType
from scoehr.schema.column_types.time_zones import count_steps
from scoehr.schema.constraints.base import Constraint, format_column_list
from scoehr.schema.parsed_table import SECONDS_PER_DAY, ParsedTable, extract_date_part

SECONDS_PER_UNIT = {"minutes": 60, "hours": 3600, "days": SECONDS_PER_DAY, "weeks": 7 * SECONDS_PER_DAY}

_DAYS_PER_JULIAN_YEAR = 365.25
_MAX_ABSOLUTE_TOLERANCE = 1e-9
_ABSOLUTE_TOLERANCE_FRACTION = 1e-3
"""In a column of tiny values, the absolute tolerance is this fraction of the largest magnitude."""
_RELATIVE_TOLERANCE = 2e-7
"""The precision of float32."""


def is_numeric_type(column_type: ModeledType) -> bool:
    """Return whether `column_type` is continuous or a count."""
    return isinstance(column_type, OrderedType) and not isinstance(column_type, DateType)


class OrderConstraint(Constraint):
    """The first column is less than or equal to the second, in every row in which both have a number or a date.

    Dates are compared at the coarser of the two resolutions, so a date without a time of day equals any time on that
    day.
    """

    rule: Literal["order"] = "order"
    columns: list[str] = Field(min_length=2, max_length=2)
    """The lower and the upper column. Both are numeric, or both are dates."""

    def __str__(self) -> str:
        return " <= ".join(self.columns)

    @property
    def column_names(self) -> list[str]:
        return self.columns

    def find_violations(self, table: ParsedTable) -> np.ndarray:
        lower, upper = table.get_comparable_numbers(*self.columns)
        column_types = [table.column_types[name] for name in self.columns]
        resolutions = [column_type.unit_seconds for column_type in column_types if isinstance(column_type, DateType)]
        if resolutions:
            lower = count_steps(lower, max(resolutions))
            upper = count_steps(upper, max(resolutions))
        return lower > upper

    def validate_column_types(self, column_types: dict[str, ModeledType]) -> str | None:
        are_numeric = all(is_numeric_type(column_types[name]) for name in self.columns)
        are_dates = all(isinstance(column_types[name], DateType) for name in self.columns)
        return None if are_numeric or are_dates else "it requires two columns of numbers or two of dates"

    def to_pairwise_constraints(self) -> Sequence[Constraint]:
        return [self]


class FormulaConstraint(Constraint):
    """Base class of the constraints in which `column` equals a formula, up to float32 precision.

    A row in which `column` or an input of the formula is missing satisfies the constraint.
    """

    column: str
    """The numeric column that holds the result."""

    def compute_expected_values(self, table: ParsedTable) -> np.ndarray:
        """Evaluate the formula on `table`, with NaN where an input is missing, shape (row_count,)."""
        raise NotImplementedError

    def find_violations(self, table: ParsedTable) -> np.ndarray:
        expected_values = self.compute_expected_values(table)
        max_magnitude = np.abs(table.columns[self.column].distinct_numbers).max(initial=0)
        absolute_tolerance = min(_MAX_ABSOLUTE_TOLERANCE, _ABSOLUTE_TOLERANCE_FRACTION * max_magnitude or 1)
        tolerance = absolute_tolerance + _RELATIVE_TOLERANCE * np.abs(expected_values)
        return np.abs(table.get_numbers(self.column) - expected_values) > tolerance

    def validate_column_types(self, column_types: dict[str, ModeledType]) -> str | None:
        are_inputs_valid = all(
            is_numeric_type(column_types[name]) or isinstance(column_types[name], FlagType)
            for name in self.column_names
        )
        is_valid = is_numeric_type(column_types[self.column]) and are_inputs_valid
        return None if is_valid else "it requires columns of numbers"


class EqualityConstraint(FormulaConstraint):
    """`column` equals the column `to`, in every row in which both have a number."""

    rule: Literal["equal"] = "equal"
    to: str
    """The numeric or flag column that `column` equals. A flag counts as 0 or 1."""

    def __str__(self) -> str:
        return f"{self.column} = {self.to} where both are filled"

    @property
    def column_names(self) -> list[str]:
        return [self.column, self.to]

    def compute_expected_values(self, table: ParsedTable) -> np.ndarray:
        return table.get_numbers(self.to)


class SumConstraint(FormulaConstraint):
    """`column` is the sum of the columns `of`, in every row in which all have a number."""

    rule: Literal["sum"] = "sum"
    of: list[str] = Field(min_length=2)
    """The numeric or flag columns to add. A flag counts as 0 or 1."""

    def __str__(self) -> str:
        return f"{self.column} is the sum of {format_column_list(self.of)}"

    @property
    def column_names(self) -> list[str]:
        return [self.column, *self.of]

    def compute_expected_values(self, table: ParsedTable) -> np.ndarray:
        return compute_rounded_sum(*(table.get_numbers(name) for name in self.of))


class ElapsedTimeConstraint(FormulaConstraint):
    """`column` is the time from `start` to `end` or `until`, such as a length of stay or an age.

    Calendar counts, years and the time to `until` use local time. Other durations use UTC if both columns have a time
    zone, and so are exact across a daylight-saving change.
    """

    rule: Literal["elapsed"] = "elapsed"
    start: str
    """The date column at which the interval starts."""
    end: str | None = None
    """The date column at which the interval ends. Exactly one of `end` and `until` is required."""
    until: date | None = None
    """The fixed date at which the interval ends in every row."""
    unit: Literal["minutes", "hours", "days", "weeks", "years"] = "days"
    """The unit of `column`."""
    count: Literal["completed", "calendar", "rounded"] = "completed"
    """How the interval is converted to units.

    `completed` is the number of whole units that have elapsed. `calendar` is the number of unit boundaries crossed,
    such as midnights or new years. `rounded` is the exact duration rounded to `decimals`.
    """
    decimals: NonNegativeInt | None = None
    """The number of decimals if `count` is `rounded`. The default is 0."""
    days_in_year: PositiveFloat | None = None
    """A fixed year length, if `unit` is `years`.

    By default, `completed` counts anniversaries, `calendar` counts new years and `rounded` uses 365.25 days.
    """
    plus: int | None = None
    """A constant that is added to the result, such as 1 if both the first and the last day count."""

    def __str__(self) -> str:
        return f"{self.column} is the {self.unit} from {self.start} to {self.end or self.until}"

    @property
    def column_names(self) -> list[str]:
        return [self.column, self.start] + ([] if self.end is None else [self.end])

    def compute_expected_values(self, table: ParsedTable) -> np.ndarray:
        if self.end is not None and self.count != "calendar" and self.unit != "years":
            return self.compute_elapsed_time(*table.get_comparable_numbers(self.start, self.end))
        start_seconds = table.get_local_numbers(self.start)
        if self.end is None:
            end_seconds = np.full(len(start_seconds), np.datetime64(self.until, "s").astype(np.int64), float)
        else:
            end_seconds = table.get_local_numbers(self.end)
        return self.compute_elapsed_time(start_seconds, end_seconds)

    def compute_elapsed_time(self, start_seconds: np.ndarray, end_seconds: np.ndarray) -> np.ndarray:
        """Return the time in `unit` from `start_seconds` to `end_seconds`, both since 1970, shape (row_count,)."""
        year_seconds = (self.days_in_year or _DAYS_PER_JULIAN_YEAR) * SECONDS_PER_DAY
        unit_seconds = SECONDS_PER_UNIT.get(self.unit, year_seconds)
        if self.count == "rounded":
            elapsed = np.round((end_seconds - start_seconds) / unit_seconds, self.decimals or 0)
        elif self.unit == "years" and self.days_in_year is None:
            elapsed = extract_date_part(end_seconds, "year") - extract_date_part(start_seconds, "year")
            if self.count == "completed":
                is_before_anniversary = _encode_month_and_day(end_seconds) < _encode_month_and_day(start_seconds)
                elapsed -= is_before_anniversary
        elif self.count == "calendar":
            elapsed = np.floor(end_seconds / unit_seconds) - np.floor(start_seconds / unit_seconds)
        else:
            elapsed = np.floor((end_seconds - start_seconds) / unit_seconds)
        return elapsed + (self.plus or 0)

    def validate_column_types(self, column_types: dict[str, ModeledType]) -> str | None:
        if (self.end is None) == (self.until is None):
            return "it requires either `end` or `until`"
        are_inputs_dates = all(isinstance(column_types[name], DateType) for name in self.column_names[1:])
        is_valid = is_numeric_type(column_types[self.column]) and are_inputs_dates
        return None if is_valid else "it requires a column of numbers and columns of dates"


def _encode_month_and_day(seconds: np.ndarray) -> np.ndarray:
    """Return the month and day of each time as the number MMDD, which orders the days of any year."""
    return 100 * extract_date_part(seconds, "month") + extract_date_part(seconds, "day")
