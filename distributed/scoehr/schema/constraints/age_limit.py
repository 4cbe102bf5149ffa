"""The constraint that prevents a date of birth from implying an age above a cap."""

from typing import Literal

import numpy as np
import pyarrow as pa
from pydantic import Field, PositiveInt

from scoehr.common.number_parsing import coerce_to_floats
from scoehr.common.parsed_column import ParsedColumn
from scoehr.schema.column_types import CategoryType, DateType, ModeledType
from scoehr.schema.constraints.arithmetic import ElapsedTimeConstraint
from scoehr.schema.constraints.base import Constraint, format_column_list
from scoehr.schema.parsed_table import ParsedTable, extract_date_part


def read_numbers(column: ParsedColumn, column_type: ModeledType) -> np.ndarray:
    """Return `column` as numbers or NaN, shape (row_count,). If `column_type` is a category, its labels are parsed."""
    if isinstance(column_type, CategoryType):
        return coerce_to_floats(pa.array(column.distinct_labels, pa.string()))[column.value_indices]
    return column.to_numbers()


class MaxAgeConstraint(Constraint):
    """The age at each of `dates` is at most `years`. Missing values satisfy it. `privacy.age_cap` adds it."""

    rule: Literal["max_age"] = "max_age"
    birth: str
    """The column with the date or year of birth."""
    dates: list[str] = Field(min_length=1)
    """The date columns at which the age is computed."""
    years: PositiveInt
    """The maximum age: in completed years for a date of birth, or as a difference of years for a year of birth."""

    def __str__(self) -> str:
        return f"{self.birth} is at most {self.years} years before {format_column_list(self.dates)}"

    @property
    def column_names(self) -> list[str]:
        return [self.birth, *self.dates]

    def find_violations(self, table: ParsedTable) -> np.ndarray:
        latest_seconds = np.fmax.reduce([table.get_local_numbers(name) for name in self.dates])
        birth_type = table.column_types[self.birth]
        if isinstance(birth_type, DateType):
            age_formula = ElapsedTimeConstraint(column="age", start=self.birth, unit="years")
            ages = age_formula.compute_elapsed_time(table.get_local_numbers(self.birth), latest_seconds)
        else:
            ages = extract_date_part(latest_seconds, "year") - read_numbers(table.columns[self.birth], birth_type)
        return ages > self.years

    def validate_column_types(self, column_types: dict[str, ModeledType]) -> str | None:
        is_valid = all(isinstance(column_types[name], DateType) for name in self.dates)
        return None if is_valid else "`dates` requires columns of dates"
