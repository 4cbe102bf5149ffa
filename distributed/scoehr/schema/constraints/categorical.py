"""Constraints on the combinations of labels and missing values in a row."""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Literal, Self

import numpy as np
from pydantic import Field

from scoehr.common.frozen_model import FrozenModel
from scoehr.common.parsed_column import RARE_LABEL
from scoehr.schema.column_types import CategoryType, CodeListType, DateType, FlagType, ModeledType
from scoehr.schema.constraints.base import (
    EQUALITY_LABEL,
    HAS_NUMBER_LABEL,
    Constraint,
    SupportPredicate,
    format_column_list,
    format_value_list,
)
from scoehr.schema.parsed_table import CellValue, ParsedTable, compute_within_group_indices

_MAX_POSITIONAL_CODE_COLUMN_COUNT = 3
_MAX_POSITIONAL_CODE_LABEL_COUNT = 4_000
"""Within these two limits, code columns are modeled better as separate categorical columns than as one set."""
_MAX_DESCRIBED_CASE_COUNT = 3
_ALWAYS_ALLOWED_VALUES = (None, RARE_LABEL, HAS_NUMBER_LABEL, EQUALITY_LABEL)
"""A missing value, and the labels that stand for a value without stating it."""


class ForbiddenCombinationConstraint(Constraint):
    """No row has one of the listed values in all of the listed columns, such as male and pregnant."""

    rule: Literal["never"] = "never"
    values: dict[str, list[CellValue]] = Field(min_length=2)
    """The values of the forbidden combination, for each of at least two columns. Null matches any missing value."""

    def __str__(self) -> str:
        clauses = (f"{name} = {format_value_list(values)}" for name, values in self.values.items())
        return f"never {' with '.join(clauses)}"

    @property
    def column_names(self) -> list[str]:
        return list(self.values)

    def find_violations(self, table: ParsedTable) -> np.ndarray:
        return np.logical_and.reduce([table.match_values(name, values) for name, values in self.values.items()])

    def to_pairwise_constraints(self) -> Sequence[Constraint]:
        return [self] if len(self.values) == 2 else []

    def drop_rare_values(self, is_common: Callable[[str, CellValue], bool]) -> Self | None:
        common_values = {
            name: [value for value in values if is_common(name, value)] for name, values in self.values.items()
        }
        return self.model_copy(update={"values": common_values}) if all(common_values.values()) else None


class AllowedCase(FrozenModel):
    """An entry of the `cases` of an `allowed` rule."""

    when: list[CellValue] = Field(min_length=1)
    """Values of the column `by`. Null matches any missing value."""
    values: list[CellValue] = Field(min_length=1)
    """The only values that `column` may have in those rows."""


class AllowedValuesConstraint(Constraint):
    """The value of `by` restricts `column` to a list of values, such as a department's treatments or a placebo's dose.

    A missing value of `column` is always allowed, and a value of `by` that no case lists allows every value.
    """

    rule: Literal["allowed"] = "allowed"
    column: str
    """The restricted column: a category or numbers."""
    by: str
    """The column that selects the case."""
    cases: list[AllowedCase] = Field(min_length=1)
    """The allowed values for some values of `by`."""

    def __str__(self) -> str:
        if len(self.cases) > _MAX_DESCRIBED_CASE_COUNT:
            combination_count = sum(len(case.when) * len(case.values) for case in self.cases)
            return f"{self.column} occurs with {self.by} in only {combination_count} combinations"
        clauses = [
            f"{format_value_list(case.values)} when {self.by} is {format_value_list(case.when)}" for case in self.cases
        ]
        return f"{self.column} is {', and '.join(clauses)}"

    @property
    def column_names(self) -> list[str]:
        return [self.column, self.by]

    def find_violations(self, table: ParsedTable) -> np.ndarray:
        is_restricted = np.zeros(len(table), bool)
        is_allowed = table.match_values(self.column, _ALWAYS_ALLOWED_VALUES)
        for case in self.cases:
            is_selected = table.match_values(self.by, case.when)
            is_restricted |= is_selected
            is_allowed = is_allowed | (is_selected & table.match_values(self.column, case.values))
        return is_restricted & ~is_allowed

    def validate_column_types(self, column_types: dict[str, ModeledType]) -> str | None:
        is_invalid = any(isinstance(column_types[name], DateType | CodeListType) for name in self.column_names)
        return "it requires categories or numbers" if is_invalid else None

    def to_pairwise_constraints(self) -> Sequence[Constraint]:
        return [self]

    def drop_rare_values(self, is_common: Callable[[str, CellValue], bool]) -> Self | None:
        cases = []
        for case in self.cases:
            levels = [level for level in case.when if is_common(self.by, level)]
            values = [value for value in case.values if is_common(self.column, value)]
            if levels and values:
                cases.append(AllowedCase(when=levels, values=values))
        return self.model_copy(update={"cases": cases}) if cases else None

    def drop_rare_combinations(self, table: ParsedTable, has_support: SupportPredicate) -> Self | None:
        if self.why is None:  # A declared combination does not state that any patient has it.
            return self
        cases = []
        for case in self.cases:
            is_selected = table.match_values(self.by, case.when)
            values = [
                value for value in case.values if has_support(is_selected & table.match_values(self.column, [value]))
            ]
            if values:
                cases.append(AllowedCase(when=case.when, values=values))
        return self.model_copy(update={"cases": cases}) if cases else None


class ConditionalPresenceConstraint(Constraint):
    """The value of `when` determines whether `column` is missing, such as a result that exists only if tested.

    At least one of `filled_at` and `empty_at` is required. Other values of `when` leave `column` unconstrained.
    """

    rule: Literal["present"] = "present"
    column: str
    """The column whose missingness is constrained."""
    when: str
    """The column that determines it."""
    filled_at: list[CellValue] = []  # noqa: RUF012 (pydantic copies defaults)
    """The values of `when` at which `column` is not missing."""
    empty_at: list[CellValue] = []  # noqa: RUF012
    """The values of `when` at which `column` is missing."""

    def __str__(self) -> str:
        clauses = [
            f"{state} when {self.when} is {format_value_list(values)}"
            for state, values in (("filled", self.filled_at), ("empty", self.empty_at))
            if values
        ]
        return f"{self.column} is {', and '.join(clauses)}"

    @property
    def column_names(self) -> list[str]:
        return [self.column, self.when]

    def find_violations(self, table: ParsedTable) -> np.ndarray:
        must_be_missing = table.match_values(self.when, self.empty_at)
        must_be_present = table.match_values(self.when, self.filled_at)
        return np.where(table.is_present(self.column), must_be_missing, must_be_present)

    def validate_column_types(self, column_types: dict[str, ModeledType]) -> str | None:
        return None if self.filled_at or self.empty_at else "it requires `filled_at` or `empty_at`"

    def to_pairwise_constraints(self) -> Sequence[Constraint]:
        return [self]

    def drop_rare_values(self, is_common: Callable[[str, CellValue], bool]) -> Self | None:
        filled_at = [value for value in self.filled_at if is_common(self.when, value)]
        empty_at = [value for value in self.empty_at if is_common(self.when, value)]
        if not filled_at and not empty_at:
            return None
        return self.model_copy(update={"filled_at": filled_at, "empty_at": empty_at})


class _ColumnGroupConstraint(Constraint):
    """Base class of the constraints on one list of columns."""

    columns: list[str] = Field(min_length=2)
    """The columns of the group."""

    @property
    def column_names(self) -> list[str]:
        return self.columns


class JointPresenceConstraint(_ColumnGroupConstraint):
    """In each row, either all or none of `columns` are missing, such as the results of one laboratory panel."""

    rule: Literal["together"] = "together"

    def __str__(self) -> str:
        return f"{format_column_list(self.columns)} are filled or empty together"

    def find_violations(self, table: ParsedTable) -> np.ndarray:
        is_first_present = table.is_present(self.columns[0])
        return np.logical_or.reduce([table.is_present(name) != is_first_present for name in self.columns[1:]])

    def to_pairwise_constraints(self) -> Sequence[Constraint]:
        return [JointPresenceConstraint(columns=[name, self.columns[0]]) for name in self.columns[1:]]


class OneHotConstraint(_ColumnGroupConstraint):
    """Exactly one of the flags in `columns` is set, unless all of them are missing."""

    rule: Literal["one_hot"] = "one_hot"
    or_none: bool = False
    """Whether a row may also have no flag set."""

    def __str__(self) -> str:
        return f"{'at most' if self.or_none else 'exactly'} one of {format_column_list(self.columns)} is set"

    def find_violations(self, table: ParsedTable) -> np.ndarray:
        set_counts = np.sum([table.is_truthy(name) for name in self.columns], axis=0)
        if self.or_none:
            return set_counts > 1
        is_any_present = np.any([table.is_present(name) for name in self.columns], axis=0)
        return (set_counts != 1) & is_any_present

    def validate_column_types(self, column_types: dict[str, ModeledType]) -> str | None:
        is_valid = all(isinstance(column_types[name], FlagType) for name in self.columns)
        return None if is_valid else "it requires flags"


class CodeListConstraint(_ColumnGroupConstraint):
    """`columns` hold one list of codes per row, with the principal code first."""

    rule: Literal["codes"] = "codes"
    columns: list[str] = Field(min_length=1)
    """Several categorical columns with one code each, in list order, or one column of kind `code_list`."""
    repeats: bool = False
    """Whether a row may contain the same code more than once."""
    holes: bool = False
    """Whether a code may follow an empty column."""

    def __str__(self) -> str:
        if len(self.columns) == 1:
            return f"{self.columns[0]} is a list of codes{'' if self.repeats else ' without repeats'}"
        disallowed = [field for field in ("repeats", "holes") if not getattr(self, field)]
        suffix = f" without {' or '.join(disallowed)}" if disallowed else ""
        return f"{format_column_list(self.columns)} are one list of codes{suffix}"

    @property
    def repair_column(self) -> str:
        return self.columns[-1]

    def find_violations(self, table: ParsedTable) -> np.ndarray:
        violation_mask = np.zeros(len(table), bool)
        if self.repeats and self.holes:
            return violation_mask
        entries = table.get_code_entries(self.columns)
        if not self.holes:
            follows_hole = entries.list_indices != compute_within_group_indices(entries.row_indices)
            violation_mask[entries.row_indices[follows_hole]] = True
        if not self.repeats:
            code_count = max(len(entries.vocabulary), 1)
            row_code_keys = np.sort(entries.row_indices * code_count + entries.code_indices)
            duplicate_keys = row_code_keys[1:][row_code_keys[1:] == row_code_keys[:-1]]
            violation_mask[duplicate_keys // code_count] = True
        return violation_mask

    def validate_column_types(self, column_types: dict[str, ModeledType]) -> str | None:
        is_single_column = len(self.columns) == 1
        for name in self.columns:
            column_type = column_types[name]
            if not isinstance(column_type, CategoryType) or isinstance(column_type, CodeListType) != is_single_column:
                return "it requires several columns of codes or categories, or one of kind code_list"
        return None

    def to_pairwise_constraints(self) -> Sequence[Constraint]:
        if self.repeats and self.holes:
            return []
        return [self.model_copy(update={"columns": list(pair)}) for pair in combinations(self.columns, 2)]


def get_code_list_constraints(constraints: Sequence[Constraint]) -> list[CodeListConstraint]:
    """Return those of `constraints` that declare a code list."""
    return [constraint for constraint in constraints if isinstance(constraint, CodeListConstraint)]


def requires_code_set_transform(constraint: CodeListConstraint, table: ParsedTable) -> bool:
    """Return whether the codes of `constraint` in `table` are modeled as one set instead of column by column."""
    if isinstance(table.column_types[constraint.columns[0]], CodeListType):
        return True
    if len(constraint.columns) > _MAX_POSITIONAL_CODE_COLUMN_COUNT:
        return True
    label_count = sum(len(table.columns[name].distinct_labels) for name in constraint.columns)
    return label_count > _MAX_POSITIONAL_CODE_LABEL_COUNT
