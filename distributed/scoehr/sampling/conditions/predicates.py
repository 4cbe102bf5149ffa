"""Conditions on table columns, and their evaluation on rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from scoehr.common.errors import ScoehrError
from scoehr.common.formatting import format_name_list
from scoehr.common.missing_values import is_missing_label
from scoehr.common.parsed_column import RARE_LABEL, UNKNOWN_LABEL, Label
from scoehr.schema.constraints import ParsedTable

Intervals = list[tuple[float, float]]
"""Disjoint closed intervals, each as (lower bound, upper bound)."""


def intersect_intervals(first: Intervals, second: Intervals) -> Intervals:
    """Return the intersection of `first` and `second`."""
    intersections = (
        (max(first_lower, second_lower), min(first_upper, second_upper))
        for first_lower, first_upper in first
        for second_lower, second_upper in second
    )
    return [(lower, upper) for lower, upper in intersections if lower <= upper]


def overlaps_intervals(intervals: Intervals, lower_bounds: np.ndarray, upper_bounds: np.ndarray) -> np.ndarray:
    """Return whether each closed range from `lower_bounds` to `upper_bounds`, shape (n,), overlaps `intervals`."""
    endpoints = np.array(intervals).reshape(-1, 2, 1)
    return np.logical_or.reduce((endpoints[:, 0] <= upper_bounds) & (lower_bounds <= endpoints[:, 1]))


@dataclass(frozen=True)
class ValueCondition:
    """Requires a column's value to be one of `labels`, or a number in `intervals`."""

    expression: str
    """The condition as text, for messages."""
    column_name: str
    labels: frozenset[Label]
    intervals: Intervals
    listed_labels: frozenset[Label] | None = None
    """If set, any other label that is not missing counts as `RARE_LABEL`."""

    def match_rows(self, table: ParsedTable) -> np.ndarray:
        """Return whether each row of `table` satisfies the condition, shape (rows,)."""
        column = table.columns[self.column_name]
        number_matches = overlaps_intervals(self.intervals, column.distinct_numbers, column.distinct_numbers)
        label_matches = np.array([self._pool_label(label) in self.labels for label in column.distinct_labels], bool)
        return np.concatenate([number_matches, label_matches])[column.value_indices]

    def _pool_label(self, label: Label) -> Label:
        is_listed = self.listed_labels is None or label in self.listed_labels
        return label if is_listed or label == UNKNOWN_LABEL or is_missing_label(label) else RARE_LABEL


@dataclass(frozen=True)
class CodeCondition:
    """Requires a code list to contain one of `codes` at any position or, if `must_contain` is false, none of them."""

    expression: str
    """The condition as text, for messages."""
    column_names: list[str]
    codes: frozenset[Label]
    must_contain: bool = True

    def match_rows(self, table: ParsedTable) -> np.ndarray:
        """Return whether each row of `table` satisfies the condition, shape (rows,)."""
        entries = table.get_code_entries(self.column_names)
        is_matching_entry = np.array([code in self.codes for code in entries.vocabulary], bool)[entries.code_indices]
        match_counts = np.bincount(entries.row_indices[is_matching_entry], minlength=len(table))
        return (match_counts > 0) == self.must_contain


Condition = ValueCondition | CodeCondition


def merge_conditions(conditions: Sequence[Condition]) -> list[Condition]:
    """Return `conditions` with the value conditions of each column intersected into one.

    Raises:
        ConditionRejectedError: If an intersection is empty.
    """
    condition_by_column: dict[str, ValueCondition] = {}
    code_conditions = []
    for condition in conditions:
        if isinstance(condition, CodeCondition):
            code_conditions.append(condition)
            continue
        previous = condition_by_column.get(condition.column_name)
        condition_by_column[condition.column_name] = (
            _intersect_conditions(previous, condition) if previous else condition
        )
    return [*condition_by_column.values(), *code_conditions]


def _intersect_conditions(first: ValueCondition, second: ValueCondition) -> ValueCondition:
    labels = first.labels & second.labels
    intervals = intersect_intervals(first.intervals, second.intervals)
    if not labels and not intervals:
        raise ConditionRejectedError(f"{first.expression!r} and {second.expression!r} contradict each other")
    return replace(first, expression=f"{first.expression} and {second.expression}", labels=labels, intervals=intervals)


def describe_condition(condition: Condition) -> dict[str, Any]:
    """Return a JSON-serializable description of `condition` that is the same in every process.

    It omits the expression, which is ambiguous: `site=A,B` can mean one label or two.
    """
    if isinstance(condition, CodeCondition):
        return {
            "columns": list(condition.column_names),
            "codes": sorted(condition.codes, key=repr),
            "must_contain": condition.must_contain,
        }
    return {
        "column": condition.column_name,
        "labels": sorted(condition.labels, key=repr),
        # The bounds are strings because JSON has no infinity.
        "intervals": [[repr(float(bound)) for bound in interval] for interval in condition.intervals],
    }


def format_conditions(conditions: Sequence[Condition]) -> str:
    """Return the quoted expressions of `conditions` as a truncated list."""
    return format_name_list([condition.expression for condition in conditions])


class ConditionRejectedError(ScoehrError):
    """The conditions are well formed, but are unsatisfiable or select too few patients."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"Condition rejected: {reason}.")
