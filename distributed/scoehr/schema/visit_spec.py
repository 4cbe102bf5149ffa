"""The schema's `visits` section: the order of a patient's rows and the constraints between them."""

import datetime
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Literal, Self

import numpy as np
from pydantic import field_validator, model_validator

from scoehr.common.frozen_model import FrozenModel
from scoehr.common.parsed_column import UNKNOWN_LABEL, ParsedColumn
from scoehr.common.rounding import compute_rounded_sum
from scoehr.schema.column_types import CategoryType, CodeListType, DateType, FlagType, ModeledType
from scoehr.schema.constraints.base import format_column_list, format_value_list
from scoehr.schema.parsed_table import CellValue, ParsedTable, is_elementwise_equal

_EMBEDDED_NUMBER_PATTERN = re.compile(r"(?:^-)?\d+(?:\.\d+)?")
_INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]*")
_MAX_LISTED_COLUMN_COUNT = 12


class Continuation(FrozenModel):
    """The value that a column takes from the previous visit. A column name alone stands for `{previous: name}`."""

    previous: str
    """The column of the previous visit. Where it is missing, the continuing column is unconstrained."""
    plus: int | float = 0
    """The offset that is added. For dates it is in the columns' `unit`, such as days."""

    @model_validator(mode="before")
    @classmethod
    def _expand_column_name(cls, value: object) -> object:
        return {"previous": value} if isinstance(value, str) else value

    def compute_next_values(self, table: ParsedTable, column_name: str) -> ParsedColumn:
        """Return the next visit's `column_name` for each row of `table`, or `UNKNOWN_LABEL` where it is free."""
        column = table.columns[self.previous]
        needs_labels = isinstance(table.column_types[column_name], CategoryType)
        if not needs_labels and isinstance(table.column_types[self.previous], CategoryType):
            column = convert_integer_labels(column)
        if self.plus:
            numbers = compute_rounded_sum(column.distinct_numbers, np.full(len(column.distinct_numbers), self.plus))
            column = ParsedColumn(numbers, column.distinct_labels, column.value_indices)
        if needs_labels and len(column.distinct_numbers):
            number_labels = [np.format_float_positional(number, trim="-") for number in column.distinct_numbers]
            column = ParsedColumn.from_labels([*number_labels, *column.distinct_labels], column.value_indices)
        return column.replace_rows(~table.is_present(self.previous), UNKNOWN_LABEL)

    def match_rows(
        self, table: ParsedTable, column_name: str, previous_rows: np.ndarray, next_rows: np.ndarray
    ) -> np.ndarray:
        """Return whether `column_name` in `next_rows` of `table` continues `previous_rows`, shape (pair_count,)."""
        expected_values = self.compute_next_values(table, column_name).take_rows(previous_rows)
        return is_elementwise_equal(table.columns[column_name].take_rows(next_rows), expected_values)


class VisitSpec(FrozenModel):
    """The order of a patient's rows and the constraints between consecutive visits.

    Omitted fields are inferred from the data. The output satisfies every field without exception.
    """

    order: str | None = None
    """The column that orders a patient's visits: a date, a visit number or name, or an increasing key.

    An explicit null selects the row order of the file.
    """
    after: list[str] = []  # noqa: RUF012 (pydantic copies defaults)
    """If `order` is a date: the other date columns, such as the discharge, that the next visit never precedes."""
    event: list[str] = []  # noqa: RUF012
    """The columns that name or number a visit, such as a REDCap event.

    A first event, a transition between events or a last event is generated only if at least k patients have it.
    """
    fixed: list[str] = []  # noqa: RUF012
    """The columns that are constant across a patient's visits. An identifier here is generated once per patient."""
    rising: list[str] = []  # noqa: RUF012
    """The columns that are non-decreasing across a patient's visits. A label such as `[70-80)` counts as 70."""
    last: dict[str, list[CellValue] | Literal["filled"]] = {}  # noqa: RUF012
    """For each column, the values that end a patient's sequence, such as a death. `filled` is any non-missing value."""
    first: dict[str, CellValue] = {}  # noqa: RUF012
    """For each column, its value at every patient's first visit, such as day 0. A date is in ISO 8601 format."""
    continues: dict[str, Continuation] = {}  # noqa: RUF012
    """For each column, the column of the previous visit whose value it takes, as `tstart` takes that of `tstop`."""

    @field_validator("first", mode="before")
    @classmethod
    def _format_dates(cls, values: object) -> object:
        """YAML parses an unquoted date as a date object."""
        if not isinstance(values, dict):
            return values
        return {
            name: value.isoformat() if isinstance(value, datetime.date) else value for name, value in values.items()
        }

    @property
    def column_names(self) -> list[str]:
        """The columns that any field refers to. A column may occur more than once."""
        order_columns = [self.order] if self.order else []
        determined_columns = [*self.first, *self.continues, *(entry.previous for entry in self.continues.values())]
        return [*order_columns, *self.event, *self.after, *self.fixed, *self.rising, *self.last, *determined_columns]

    def drop_columns(self, column_names: Collection[str]) -> Self:
        """Return this specification without `column_names`. A dropped `order` is unset, so it is inferred again."""
        fields: dict[str, object] = {}
        for field, value in self.model_dump(exclude_unset=True).items():
            if field == "continues":
                fields[field] = {
                    name: entry
                    for name, entry in self.continues.items()
                    if name not in column_names and entry.previous not in column_names
                }
            elif isinstance(value, list):
                fields[field] = [name for name in value if name not in column_names]
            elif isinstance(value, dict):
                fields[field] = {name: value[name] for name in value if name not in column_names}
            elif value not in column_names:
                fields[field] = value
        return self.model_validate(fields)

    def is_terminal_visit(self, table: ParsedTable) -> np.ndarray:
        """Return the mask of the rows of `table` that match an entry of `last`, shape (row_count,)."""
        is_terminal = np.zeros(len(table), bool)
        for name, values in self.last.items():
            is_terminal |= table.is_present(name) if values == "filled" else table.match_values(name, values)
        return is_terminal

    def match_first_value(self, table: ParsedTable, column_name: str) -> np.ndarray:
        """Return the mask of the rows of `table` in which `column_name` has its value in `first`."""
        value = self.first[column_name]
        if isinstance(table.column_types[column_name], DateType) and isinstance(value, str):
            with suppress(ValueError):  # a label, such as `unknown`, is matched as text
                seconds = (datetime.datetime.fromisoformat(value).replace(tzinfo=datetime.UTC)).timestamp()
                return table.get_local_numbers(column_name) == seconds
        return table.match_values(column_name, [value])

    def get_date_column(self, table: ParsedTable) -> str | None:
        """Return `order` if it is a date column of `table`, and otherwise None."""
        return self.order if self.order and isinstance(table.column_types.get(self.order), DateType) else None

    def compute_next_visit_bounds(self, table: ParsedTable) -> dict[str, np.ndarray]:
        """Return the lower bounds that each row of `table` imposes on the patient's next visit.

        Returns:
            An array of shape (row_count,) for each `rising` column, and for `order` if it is a date.
        """
        lower_bounds = {name: compute_ordinal_values(table, name) for name in self.rising}
        if date_column := self.get_date_column(table):
            lower_bounds[date_column] = np.fmax.reduce([table.get_numbers(name) for name in (date_column, *self.after)])
        return lower_bounds

    def format_description_lines(self) -> list[str]:
        """Return a description for the user, with one line for each non-empty field or entry of a mapping."""
        lines = [f"in the order of {self.order or 'the file'}"]
        if self.after:
            lines.append(f"never before the previous visit's {format_column_list(self.after)}")
        if self.event:
            lines.append(f"named by {format_column_list(self.event)}")
        if self.fixed:
            lines.append(f"the same at every visit: {format_column_list(self.fixed, _MAX_LISTED_COLUMN_COUNT)}")
        if self.rising:
            lines.append(f"never falling: {format_column_list(self.rising, _MAX_LISTED_COLUMN_COUNT)}")
        for name, values in self.last.items():
            description = values if values == "filled" else format_value_list(values)
            lines.append(f"no visit follows one where {name} is {description}")
        for name, value in self.first.items():
            lines.append(f"at the first visit, {name} is {format_value_list([value])}")
        for name, continuation in self.continues.items():
            offset = f" {continuation.plus:+g}" if continuation.plus else ""
            lines.append(f"{name} is the previous visit's {continuation.previous}{offset}")
        return lines


def convert_integer_labels(column: ParsedColumn) -> ParsedColumn:
    """Return the categorical `column` with each integer label as a number, and `UNKNOWN_LABEL` for other labels."""
    numbers = [
        float(label) if label and _INTEGER_PATTERN.fullmatch(label) else np.nan for label in column.distinct_labels
    ]
    return ParsedColumn.from_values(np.array(numbers), [UNKNOWN_LABEL] * len(numbers), column.value_indices)


def get_value_domain(column_type: ModeledType) -> str | None:
    """Return a key that is equal for column types with interchangeable values, or None if values cannot be copied."""
    if isinstance(column_type, CodeListType) or column_type.kind in ("pseudonym", "presence"):
        return None
    if isinstance(column_type, DateType):
        return f"date {column_type.unit_seconds} {bool(column_type.zone)}"
    return "label" if isinstance(column_type, CategoryType) else "number"


def compute_ordinal_values(table: ParsedTable, column_name: str) -> np.ndarray:
    """Return the column `column_name` of `table` as numbers or NaN, shape (row_count,).

    A category label, such as `[70-80)`, is converted to the first number that it contains.
    """
    column = table.columns[column_name]
    column_type = table.column_types[column_name]
    if not isinstance(column_type, CategoryType) or isinstance(column_type, FlagType):
        return table.get_numbers(column_name)
    matches = (_EMBEDDED_NUMBER_PATTERN.search(label or "") for label in column.distinct_labels)
    return np.array([float(match[0]) if match else np.nan for match in matches])[column.value_indices]
