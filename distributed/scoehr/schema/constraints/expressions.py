"""Constraints that are written in the formula language: a computed column, and a condition on each row."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Literal, Self

import numpy as np
import pandas as pd
from pydantic import AfterValidator, BeforeValidator, Field

from scoehr.common.parsed_column import ParsedColumn
from scoehr.common.rounding import round_decimals
from scoehr.schema.column_types import CategoryType, CodeListType, DateType, ModeledType
from scoehr.schema.constraints.arithmetic import FormulaConstraint, is_numeric_type
from scoehr.schema.constraints.base import Constraint, SupportPredicate
from scoehr.schema.constraints.formulas.evaluation import (
    FormulaEvaluator,
    find_pooled_rows,
    is_text_array,
    list_branches,
    read_column_numbers,
    read_column_texts,
)
from scoehr.schema.constraints.formulas.syntax import (
    Call,
    ColumnReference,
    FormulaError,
    Node,
    format_column_name,
    format_formula,
    iterate_nodes,
    list_referenced_columns,
    parse_formula,
)
from scoehr.schema.parsed_table import SECONDS_PER_DAY, CellValue, ParsedTable

_RELATIVE_TOLERANCE = 1e-6
"""A few times the precision of float32."""


def _validate_syntax(formula: str) -> str:
    parse_formula(formula)
    return formula


Formula = Annotated[
    str,
    BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value),
    AfterValidator(_validate_syntax),
]
Decimals = Annotated[int, Field(ge=-15, le=15)]


class ExpressionConstraint(FormulaConstraint):
    """`column` equals `formula`, in every row in which both have a value and `when` is true."""

    rule: Literal["formula"] = "formula"
    column: str
    """The column that holds the result: numbers, dates or a category."""
    formula: Formula
    """The expression that computes `column`, such as `weight / (height / 100)^2`."""
    when: Formula | None = None
    """The condition under which the formula applies, such as `died == 1`. By default it applies to every row."""
    decimals: Decimals | None = None
    """The number of decimals to which a numeric result is rounded. By default, the precision of the real column."""
    input_decimals: dict[str, Decimals] | None = None
    """The precision of each input that was rounded after the real result was computed. It is inferred by default.

    A real row may differ from the formula by that rounding error. Synthetic rows are computed from the rounded inputs.
    """

    def __str__(self) -> str:
        description = f"{format_column_name(self.column)} = {self.formula}"
        return f"{description} when {self.when}" if self.when else description

    @property
    def input_columns(self) -> list[str]:
        """The columns that `formula` reads, without those that only `when` reads."""
        return list_referenced_columns(self.formula)

    @property
    def column_names(self) -> list[str]:
        condition_columns = list_referenced_columns(self.when) if self.when else []
        return [self.column, *dict.fromkeys([*self.input_columns, *condition_columns])]

    @property
    def is_concatenation(self) -> bool:
        """Whether `column` only joins the texts of other columns, so that it discloses nothing beyond them."""
        tree = parse_formula(self.formula)
        has_branch = any(isinstance(node, Call) and node.function in ("if", "coalesce") for node in iterate_nodes(tree))
        return isinstance(tree, Call) and tree.function == "concat" and self.when is None and not has_branch

    def match_condition(self, table: ParsedTable) -> np.ndarray:
        """Return the mask of the rows of `table` in which `when` is true, shape (row_count,)."""
        if self.when is None:
            return np.ones(len(table), bool)
        return np.nan_to_num(FormulaEvaluator(table).evaluate_number(parse_formula(self.when))) != 0

    def compute_results(
        self, table: ParsedTable, substituted_numbers: Mapping[str, np.ndarray] | None = None
    ) -> np.ndarray:
        """Return the unrounded results, as `FormulaEvaluator` does. They are undefined where `when` is not true.

        Args:
            table: The rows.
            substituted_numbers: Numbers that replace those of some input columns, each of shape (row_count,).
        """
        evaluator = FormulaEvaluator(table, substituted_numbers or {})
        is_category = isinstance(table.column_types[self.column], CategoryType)
        evaluate = evaluator.evaluate_node if is_category else evaluator.evaluate_number
        results = evaluate(parse_formula(self.formula))
        return np.where(self.match_condition(table), results, np.array(None if is_text_array(results) else np.nan))

    def compute_expected_values(self, table: ParsedTable) -> np.ndarray:
        """Return the rounded results for a column of numbers or dates, in the units of its `ParsedColumn`."""
        results = self.compute_results(table)
        column_type = table.column_types[self.column]
        if isinstance(column_type, DateType):
            return np.floor(np.round(results * SECONDS_PER_DAY / column_type.unit_seconds, 3))
        return results if self.decimals is None else round_decimals(results, self.decimals) + 0.0

    def find_applicable_rows(self, table: ParsedTable) -> np.ndarray:
        """Return the mask of the rows of `table` in which both the formula and `column` have a value."""
        return ~pd.isna(self.compute_results(table)) & table.is_present(self.column)

    def find_violations(self, table: ParsedTable) -> np.ndarray:
        column_type = table.column_types[self.column]
        if isinstance(column_type, DateType):
            return np.abs(table.columns[self.column].to_numbers() - self.compute_expected_values(table)) > 0
        results = self.compute_results(table)
        if is_text_array(results):
            is_applicable = ~pd.isna(results) & table.is_present(self.column)
            is_pooled = find_pooled_rows(table, self.column_names)
            return is_applicable & ~is_pooled & (read_column_texts(table, self.column) != results)
        deviations = np.abs(read_column_numbers(table, self.column) - results)
        float_errors = _RELATIVE_TOLERANCE * np.abs(results)
        rounding_error = 0 if self.decimals is None else 0.5 * 10.0**-self.decimals
        violation_mask = deviations > rounding_error + float_errors
        if self.input_decimals and violation_mask.any():
            # The bound is exclusive, so that two integer columns that differ by 1 are not equal up to rounding.
            violation_mask &= deviations >= rounding_error + self._propagate_input_errors(table, results) - float_errors
        return violation_mask

    def _propagate_input_errors(self, table: ParsedTable, results: np.ndarray) -> np.ndarray:
        """Return the first-order bound on the change of `results` that the rounding of the inputs can cause."""
        errors = np.zeros(len(table))
        for name, decimals in (self.input_decimals or {}).items():
            numbers = read_column_numbers(table, name)
            shifted = [self.compute_results(table, {name: numbers + sign * 10.0**-decimals}) for sign in (-0.5, 0.5)]
            errors += np.nan_to_num(np.fmax(*np.abs(np.array(shifted) - results)))
        return errors

    def validate_column_types(self, column_types: dict[str, ModeledType]) -> str | None:
        column_type = column_types[self.column]
        if len(self.column_names) == 1:
            return "it requires a formula or a condition that reads another column"
        if isinstance(column_type, DateType) and column_type.zone:
            return "`column` cannot have a time zone"
        if not all(
            name in self.input_columns and is_numeric_type(column_types[name]) for name in self.input_decimals or {}
        ):
            return "each key of `input_decimals` must be a numeric column of the formula"
        return _find_type_error(self, self.compute_results, column_types)

    def drop_rare_values(self, is_common: Callable[[str, CellValue], bool]) -> Self | None:
        tree = _drop_rare_branches(
            _replace_rare_comparisons(parse_formula(self.formula), is_common),
            lambda value: _is_storable(self.column, value, is_common),
        )
        if tree is None:
            return None
        when = self.when and _rewrite_formula(self.when, _replace_rare_comparisons(parse_formula(self.when), is_common))
        return self.model_copy(update={"formula": _rewrite_formula(self.formula, tree), "when": when})

    def drop_rare_combinations(self, table: ParsedTable, has_support: SupportPredicate) -> Self | None:
        is_remaining = self.find_applicable_rows(table)
        if len(self.column_names) == 1 or not has_support(is_remaining):
            return None
        tree = parse_formula(self.formula)
        if self.why is None or not isinstance(tree, Call) or tree.function != "if":
            return self
        # A mined threshold comes from the data, so each interval needs enough patients, even if its label has them.
        branches: list[Node | None] = []
        for condition, branch in zip([*tree.arguments[:-1:2], 1.0], list_branches(tree), strict=False):
            is_selected = is_remaining & (FormulaEvaluator(table).evaluate_number(condition) == 1)
            branches.append(branch if has_support(is_selected) else None)
            is_remaining = is_remaining & ~is_selected
        pruned_tree = _replace_branches(tree, branches)
        if pruned_tree is None:
            return None
        return self.model_copy(update={"formula": _rewrite_formula(self.formula, pruned_tree)})


class CheckConstraint(Constraint):
    """`condition` is not false in any row. A row in which it is undefined, because of a missing value, satisfies it."""

    rule: Literal["check"] = "check"
    condition: Formula
    """An expression with a truth value, such as `is_date(year, month, day)`."""

    def __str__(self) -> str:
        return self.condition

    @property
    def column_names(self) -> list[str]:
        return list_referenced_columns(self.condition)

    def find_violations(self, table: ParsedTable) -> np.ndarray:
        return FormulaEvaluator(table).evaluate_number(parse_formula(self.condition)) == 0

    def validate_column_types(self, column_types: dict[str, ModeledType]) -> str | None:
        if not self.column_names:
            return "it requires a condition that reads a column"
        return _find_type_error(self, self.find_violations, column_types)

    def drop_rare_values(self, is_common: Callable[[str, CellValue], bool]) -> Self | None:
        tree = _replace_rare_comparisons(parse_formula(self.condition), is_common)
        constraint = self.model_copy(update={"condition": _rewrite_formula(self.condition, tree)})
        return constraint if constraint.column_names else None


def _find_type_error(
    constraint: Constraint, evaluate: Callable[[ParsedTable], np.ndarray], column_types: dict[str, ModeledType]
) -> str | None:
    """Call `evaluate` on one row of missing values, and return the message of its error if it raises one."""
    if any(isinstance(column_types[name], CodeListType) for name in constraint.column_names):
        return "it cannot use a column of kind code_list"
    columns = dict.fromkeys(constraint.column_names, ParsedColumn.from_constant(None, 1))
    try:
        evaluate(ParsedTable(columns, column_types))
    except FormulaError as error:
        return str(error)
    return None


def _rewrite_formula(formula: str, tree: Node) -> str:
    """Return the text of `tree`, which is `formula` itself if that has the same syntax tree."""
    return formula if tree == parse_formula(formula) else format_formula(tree)


def _is_storable(name: str, literal: str | float, is_common: Callable[[str, CellValue], bool]) -> bool:
    """Return whether `literal`, a value of column `name`, may be stored. 0 and 1 also denote a flag's labels."""
    return literal in (0, 1) or is_common(name, literal)


def _replace_rare_comparisons(node: Node, is_common: Callable[[str, CellValue], bool]) -> Node:
    """Return `node` with each equality of a column and a rare value replaced by false, as no output has that value."""
    if not isinstance(node, Call):
        return node
    if node.function in ("==", "!="):
        for column, literal in (node.arguments, node.arguments[::-1]):
            if (
                isinstance(column, ColumnReference)
                and isinstance(literal, str | float)
                and not _is_storable(column.name, literal, is_common)
            ):
                return float(node.function == "!=")
    return Call(node.function, tuple(_replace_rare_comparisons(argument, is_common) for argument in node.arguments))


def _drop_rare_branches(node: Node, is_common_result: Callable[[str | float], bool]) -> Node | None:
    """Return `node` without the `if` branches whose result is a rare literal, or None if no result remains."""
    if isinstance(node, str | float):
        return node if is_common_result(node) else None
    if not isinstance(node, Call) or node.function != "if":
        return node
    return _replace_branches(node, [_drop_rare_branches(branch, is_common_result) for branch in list_branches(node)])


def _replace_branches(call: Call, branches: Sequence[Node | None]) -> Call | None:
    """Return the `if` `call` with new `branches`, or None if no condition remains.

    A branch that is None is dropped. Its rows join the next branch, or the previous one if it was the default.
    """
    conditions = call.arguments[:-1:2]
    arguments = [
        argument
        for condition, branch in zip(conditions, branches, strict=False)
        if branch is not None
        for argument in (condition, branch)
    ]
    if len(branches) > len(conditions):
        if branches[-1] is not None:
            arguments.append(branches[-1])
        elif arguments:
            del arguments[-2]
    return Call("if", tuple(arguments)) if len(arguments) > 1 else None
