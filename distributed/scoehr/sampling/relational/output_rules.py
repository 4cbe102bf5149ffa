"""Enforce the rules that involve a child table's times, row numbers or items. See `StepLayout.output_rules`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from scoehr.common.parsed_column import ParsedColumn, ParsedColumns
from scoehr.preprocessing.codec import TableCodec
from scoehr.preprocessing.relational.step_table import StepLayout
from scoehr.preprocessing.relational.time_axis import build_time_column, get_label_column
from scoehr.sampling.relational.planned_rollout import decode_times
from scoehr.schema.column_types import ModeledType
from scoehr.schema.constraints import FormulaConstraint
from scoehr.schema.constraints.arithmetic import is_numeric_type
from scoehr.schema.parsed_table import ParsedTable


@dataclass(frozen=True)
class OutputRuleEnforcer:
    """Recomputes the results of formulas, and finds the rows that still violate a rule.

    Args:
        layout: The layout of the steps, which has the rules.
        column_types: The modeled columns of the child table.
        codec: The codec of the steps. A recomputed number stays within its bounds.
        parent_ends: The end of each parent, in the units of `parse_times`, or NaN.
    """

    layout: StepLayout
    column_types: dict[str, ModeledType]
    codec: TableCodec
    parent_ends: np.ndarray

    @cached_property
    def _column_names(self) -> set[str]:
        return {name for rule in self.layout.output_rules for name in rule.column_names}

    def find_step_violations(
        self, steps: ParsedColumns, parents: np.ndarray, ticks: np.ndarray, step_indices: np.ndarray
    ) -> np.ndarray:
        """Return the mask of the invalid `steps`, given their `parents`, `ticks` and `step_indices` in the parent.

        Rules on a long table's item and values, or on `HH:MM` text, apply only in `repair_rows`.
        """
        if not self.layout.output_rules:
            return np.zeros(len(parents), bool)
        columns = {name: steps[name] for name in self._column_names & steps.keys() - self.layout.converted_columns}
        for name, first_value in self.layout.row_numbers.items():
            columns[name] = ParsedColumn.from_numbers(step_indices + float(first_value))
        axis = self.layout.time_axis
        if axis and axis.kind != "elapsed":
            for name, times in decode_times(axis, steps, ticks * axis.tick, self.parent_ends[parents]).items():
                labels = None
                if (label_column := steps.get(get_label_column(name))) is not None:
                    labels = np.array(label_column.get_distinct_values()[1], object)[label_column.value_indices]
                columns[name] = build_time_column(times, labels, self.column_types[name])
        return self._apply_rules(columns, len(parents))[1]

    def repair_rows(self, table: pa.Table) -> tuple[dict[str, pa.Array], np.ndarray]:
        """Return the recomputed columns of the output `table`, and the mask of the rows that remain invalid."""
        columns = {name: self.column_types[name].parse_column(table[name]) for name in self._column_names}
        repaired_columns, violation_mask = self._apply_rules(columns, len(table))
        arrays = {
            name: self.column_types[name].render_column(column, table[name].type)
            for name, column in repaired_columns.items()
        }
        return arrays, violation_mask

    def _apply_rules(self, columns: ParsedColumns, row_count: int) -> tuple[ParsedColumns, np.ndarray]:
        """Apply the rules that involve only `columns`. Return the recomputed columns and the violation mask."""
        table = ParsedTable(dict(columns), self.column_types)
        rules = [rule for rule in self.layout.output_rules if columns.keys() >= set(rule.column_names)]
        formulas = [
            rule
            for rule in rules
            if isinstance(rule, FormulaConstraint)
            and is_numeric_type(self.column_types[rule.column])
            and rule.column not in self.layout.converted_columns
        ]
        repaired_names = set()
        for _ in formulas:  # one formula may read the result of another
            for formula in formulas:
                if (is_wrong := formula.find_violations(table)).any():
                    results = ParsedColumn.from_numbers(formula.compute_expected_values(table))
                    if bounds := self.codec.column_bounds.get(formula.column):
                        results, _ = bounds.clip_column(results)
                    table.columns[formula.column] = table.columns[formula.column].replace_rows(is_wrong, results)
                    repaired_names.add(formula.column)
        violation_mask = np.zeros(row_count, bool)
        for rule in rules:
            violation_mask |= rule.find_violations(table)
        return {name: table.columns[name] for name in repaired_names}, violation_mask
