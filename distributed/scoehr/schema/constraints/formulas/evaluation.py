"""Evaluate the syntax tree of a formula on a table.

A result is an array of shape (row_count,): floats with NaN, or texts (dtype object) with None where it is undefined.
A truth value is 1 or 0, and a date is a number of days since 1970 in local time.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import pandas as pd

from scoehr.common.missing_values import is_blank_label
from scoehr.common.parsed_column import RARE_LABEL, UNKNOWN_LABEL
from scoehr.schema.column_types import CategoryType, DateType, FlagType
from scoehr.schema.constraints.formulas.syntax import Call, ColumnReference, FormulaError, Node, format_literal
from scoehr.schema.parsed_table import SECONDS_PER_DAY, ParsedTable, extract_date_part

_MAX_PAD_WIDTH = 50
_MAX_DECIMALS = 15
_MAX_YEAR = 9999


def is_text_array(values: np.ndarray) -> bool:
    """Return whether the result `values` holds texts instead of numbers."""
    return bool(values.dtype == object)


def parse_numeric_texts(texts: np.ndarray) -> np.ndarray:
    """Return the number that each of `texts` denotes, or NaN."""
    return np.asarray(pd.to_numeric(texts, errors="coerce"), float)


def read_column_numbers(table: ParsedTable, name: str) -> np.ndarray:
    """Return the column `name` of `table` as a formula's numbers. A category's labels are parsed."""
    column_type = table.column_types[name]
    if isinstance(column_type, DateType):
        return table.get_local_numbers(name) / SECONDS_PER_DAY
    if isinstance(column_type, CategoryType) and not isinstance(column_type, FlagType):
        column = table.columns[name]
        return parse_numeric_texts(np.array(column.distinct_labels, object))[column.value_indices]
    return table.get_numbers(name)


def read_column_texts(table: ParsedTable, name: str) -> np.ndarray:
    """Return the column `name` of `table` as a formula's texts. A date has the format YYYY-MM-DD."""
    if isinstance(table.column_types[name], DateType):
        days = read_column_numbers(table, name)
        dates = np.floor(np.nan_to_num(days)).astype(np.int64).astype("datetime64[D]")
        return np.where(np.isnan(days), np.array(None), dates.astype(str).astype(object))
    column = table.columns[name]
    label_texts = [None if is_blank_label(label) else label for label in column.distinct_labels]
    texts = np.array([*map(format_literal, column.distinct_numbers.tolist()), *label_texts], object)
    return texts[column.value_indices]


def _format_numbers(numbers: np.ndarray) -> np.ndarray:
    distinct_numbers, value_indices = np.unique(numbers, return_inverse=True)
    texts = [format_literal(float(f"{number:.12g}")) if math.isfinite(number) else None for number in distinct_numbers]
    return np.array(texts, object)[value_indices]


def _map_texts(function: Callable[..., str], *arguments: np.ndarray) -> np.ndarray:
    """Apply `function` to each row of `arguments` in which none is undefined."""
    is_defined = ~np.logical_or.reduce([pd.isna(argument) for argument in arguments])
    results = np.full(len(is_defined), None, object)
    results[is_defined] = np.frompyfunc(function, len(arguments), 1)(*(values[is_defined] for values in arguments))
    return results


def _compare_values(operator: np.ufunc, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.where(pd.isna(left) | pd.isna(right), np.nan, operator(left, right))


def _compute_disjunction(*operands: np.ndarray) -> np.ndarray:
    """Return 1 if any operand is true, even if another is undefined, as in SQL."""
    is_any_true = np.any([np.nan_to_num(operand) != 0 for operand in operands], axis=0)
    return np.where(is_any_true, 1, np.sum(operands, axis=0))


def _negate_truth(operand: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(operand), np.nan, operand == 0)


def _round_half_away_from_zero(numbers: np.ndarray, decimals: np.ndarray | float = 0) -> np.ndarray:
    scale = 10.0 ** np.clip(np.rint(decimals), -_MAX_DECIMALS, _MAX_DECIMALS)
    return np.sign(numbers) * np.floor(np.round(np.abs(numbers) * scale, 9) + 0.5) / scale


def _build_dates(years: np.ndarray, months: np.ndarray, days: np.ndarray) -> np.ndarray:
    """Return days since 1970, or NaN for a date that does not exist."""
    is_in_range = (years >= 1) & (years <= _MAX_YEAR) & np.isin(months, range(1, 13)) & (years % 1 == 0)
    month_starts = np.where(is_in_range, 12 * (years - 1970) + months - 1, 0).astype(np.int64).astype("datetime64[M]")
    first_days = month_starts.astype("datetime64[D]").astype(np.int64)
    month_lengths = (month_starts + np.timedelta64(1, "M")).astype("datetime64[D]").astype(np.int64) - first_days
    exists = is_in_range & (days >= 1) & (days <= month_lengths) & (days % 1 == 0)
    return np.where(exists, first_days + days - 1, np.nan)


def _check_dates(years: np.ndarray, months: np.ndarray, days: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(years + months + days), np.nan, ~np.isnan(_build_dates(years, months, days)))


def _extract_part(part: str, days: np.ndarray) -> np.ndarray:
    is_in_range = np.abs(days) < 366 * _MAX_YEAR
    return extract_date_part(np.where(is_in_range, np.rint(days * SECONDS_PER_DAY), np.nan), part)


def _format_fixed(numbers: np.ndarray, decimals: np.ndarray) -> np.ndarray:
    return _map_texts(lambda number, count: f"{number:.{int(count)}f}", numbers, decimals.clip(0, _MAX_DECIMALS))


def _pad_texts(texts: np.ndarray, widths: np.ndarray) -> np.ndarray:
    return _map_texts(lambda text, width: text.zfill(int(width)), texts, widths.clip(0, _MAX_PAD_WIDTH))


class _Function(NamedTuple):
    """An operator or a function whose arguments are all evaluated first."""

    implementation: Callable[..., np.ndarray]
    min_argument_count: int = 1
    max_argument_count: float = 1
    text_argument_count: float = 0
    """This many leading arguments are texts. The others are numbers."""


_OPERATORS = {
    "+": _Function(np.add, 2, 2),
    "-": _Function(np.subtract, 2, 2),
    "*": _Function(np.multiply, 2, 2),
    "/": _Function(np.divide, 2, 2),
    "%": _Function(np.mod, 2, 2),
    "^": _Function(lambda base, exponent: np.where(np.isnan(base + exponent), np.nan, base**exponent), 2, 2),
    "<": _Function(partial(_compare_values, np.less), 2, 2),
    "<=": _Function(partial(_compare_values, np.less_equal), 2, 2),
    ">": _Function(partial(_compare_values, np.greater), 2, 2),
    ">=": _Function(partial(_compare_values, np.greater_equal), 2, 2),
    "or": _Function(_compute_disjunction, 1, math.inf),
    "and": _Function(lambda *operands: 1 - _compute_disjunction(*map(_negate_truth, operands)), 1, math.inf),
    "not": _Function(_negate_truth),
}
_FUNCTIONS = {
    "abs": _Function(np.abs),
    "sqrt": _Function(np.sqrt),
    "exp": _Function(np.exp),
    "log": _Function(np.log),
    "log2": _Function(np.log2),
    "log10": _Function(np.log10),
    # Rounding first removes the floating-point error of a result that is an integer in decimal arithmetic.
    "floor": _Function(lambda numbers: np.floor(np.round(numbers, 9))),
    "ceil": _Function(lambda numbers: np.ceil(np.round(numbers, 9))),
    "round": _Function(_round_half_away_from_zero, 1, 2),
    "min": _Function(lambda *operands: reduce(np.minimum, operands), 2, math.inf),
    "max": _Function(lambda *operands: reduce(np.maximum, operands), 2, math.inf),
    "date": _Function(_build_dates, 3, 3),
    "is_date": _Function(_check_dates, 3, 3),
    **{part: _Function(partial(_extract_part, part)) for part in ("year", "month", "day", "weekday", "hour")},
    "quarter": _Function(lambda days: np.ceil(_extract_part("month", days) / 3)),
    "concat": _Function(lambda *texts: reduce(partial(_map_texts, str.__add__), texts), 1, math.inf, math.inf),
    "upper": _Function(partial(_map_texts, str.upper), 1, 1, 1),
    "lower": _Function(partial(_map_texts, str.lower), 1, 1, 1),
    "pad": _Function(_pad_texts, 2, 2, 1),
    "fixed": _Function(_format_fixed, 2, 2),
}
_SPECIAL_FUNCTION_NAMES = ("if", "coalesce", "is_missing")


@dataclass(frozen=True)
class FormulaEvaluator:
    """Evaluates syntax trees on one table. Each method raises `FormulaError` for an invalid call or operand type."""

    table: ParsedTable
    substituted_numbers: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Numbers that replace those of some columns, each of shape (row_count,)."""

    def evaluate_node(self, node: Node) -> np.ndarray:
        """Return the result of `node`, which is text for a category and for a text function."""
        if isinstance(node, str):
            return np.full(len(self.table), node, object)
        if isinstance(node, ColumnReference):
            is_category = isinstance(self.table.column_types[node.name], CategoryType)
            return self.evaluate_text(node) if is_category else self.evaluate_number(node)
        if not isinstance(node, Call):
            return np.full(len(self.table), node)
        with np.errstate(all="ignore"):
            values = self._evaluate_call(node)
        return values if is_text_array(values) else np.where(np.isfinite(values), values, np.nan)

    def evaluate_number(self, node: Node) -> np.ndarray:
        """Return the result of `node` as numbers."""
        if isinstance(node, ColumnReference):
            if node.name in self.substituted_numbers:
                return self.substituted_numbers[node.name]
            return read_column_numbers(self.table, node.name)
        if isinstance(node, Call) and node.function in ("if", "coalesce"):
            return self._select_branches(node, self.evaluate_number)
        return self._convert_to_numbers(node, self.evaluate_node(node))

    def evaluate_text(self, node: Node) -> np.ndarray:
        """Return the result of `node` as texts."""
        if isinstance(node, ColumnReference):
            return read_column_texts(self.table, node.name)
        return self._convert_to_texts(node, self.evaluate_node(node))

    def _convert_to_numbers(self, node: Node, values: np.ndarray) -> np.ndarray:
        """Convert the result `values` of `node`. Evaluating it again would take exponential time in nested calls."""
        if isinstance(node, ColumnReference):
            return self.evaluate_number(node)
        if is_text_array(values):
            raise FormulaError("the formula has a text where a number is required. Use `concat` to join texts")
        return values

    def _convert_to_texts(self, node: Node, values: np.ndarray) -> np.ndarray:
        if isinstance(node, ColumnReference):
            return self.evaluate_text(node)
        return values if is_text_array(values) else _format_numbers(values)

    def _evaluate_call(self, call: Call) -> np.ndarray:
        if call.function in ("==", "!="):
            return self._evaluate_equality(call)
        if call.function in ("if", "coalesce"):
            return self._select_branches(call, self.evaluate_node)
        if call.function == "is_missing":
            return self._evaluate_missingness(call)
        function = _OPERATORS.get(call.function) or _FUNCTIONS.get(call.function)
        if function is None:
            function_names = ", ".join(sorted([*_FUNCTIONS, *_SPECIAL_FUNCTION_NAMES]))
            raise FormulaError(f"the function {call.function!r} is unknown. The functions are {function_names}")
        _validate_argument_count(call, function.min_argument_count, function.max_argument_count)
        arguments = [
            self.evaluate_text(argument) if index < function.text_argument_count else self.evaluate_number(argument)
            for index, argument in enumerate(call.arguments)
        ]
        return function.implementation(*arguments)

    def _evaluate_equality(self, call: Call) -> np.ndarray:
        """Compare as texts if an operand is a text or both are categories, and otherwise as numbers."""
        operands = [self.evaluate_node(argument) for argument in call.arguments]
        has_text = any(
            is_text_array(values) and not isinstance(argument, ColumnReference)
            for argument, values in zip(call.arguments, operands, strict=True)
        )
        operator = np.equal if call.function == "==" else np.not_equal
        if has_text or all(map(is_text_array, operands)):
            return _compare_values(operator, *map(self._convert_to_texts, call.arguments, operands))
        left, right = map(self._convert_to_numbers, call.arguments, operands)
        return _compare_values(operator, left, np.where(np.isclose(left, right, rtol=1e-13, atol=0), left, right))

    def _evaluate_missingness(self, call: Call) -> np.ndarray:
        _validate_argument_count(call, 1, 1)
        argument = call.arguments[0]
        if not isinstance(argument, ColumnReference):
            return np.asarray(pd.isna(self.evaluate_node(argument)), float)
        is_unobserved = self.table.columns[argument.name].has_label(UNKNOWN_LABEL)
        return np.where(is_unobserved, np.nan, ~self.table.is_present(argument.name))

    def _select_branches(self, call: Call, evaluate_branch: Callable[[Node], np.ndarray]) -> np.ndarray:
        """Evaluate `if(condition, value, ..., default)` or `coalesce(value, ...)`."""
        _validate_argument_count(call, 2, math.inf)
        branch_nodes = list_branches(call)
        branches = [evaluate_branch(node) for node in branch_nodes]
        if any(map(is_text_array, branches)):
            branches = list(map(self._convert_to_texts, branch_nodes, branches))
        undefined = np.array(None if is_text_array(branches[0]) else np.nan)
        if call.function == "coalesce":
            return np.select([~pd.isna(values) for values in branches], branches, undefined)
        conditions = [self.evaluate_number(node) for node in call.arguments[:-1:2]]
        results = branches[-1] if len(branches) > len(conditions) else undefined
        for condition, values in reversed(list(zip(conditions, branches, strict=False))):
            results = np.where(np.isnan(condition), undefined, np.where(condition != 0, values, results))
        return results


def list_branches(call: Call) -> list[Node]:
    """Return the arguments that `call`, an `if` or a `coalesce`, can return."""
    if call.function == "coalesce":
        return list(call.arguments)
    default = call.arguments[-1:] if len(call.arguments) % 2 else ()
    return [*call.arguments[1::2], *default]


def find_pooled_rows(table: ParsedTable, names: list[str]) -> np.ndarray:
    """Return the mask of the rows of `table` in which one of the columns `names` has the label of the rare pool."""
    return np.logical_or.reduce([table.columns[name].has_label(RARE_LABEL) for name in names])


def _validate_argument_count(call: Call, min_count: int, max_count: float) -> None:
    if min_count <= len(call.arguments) <= max_count:
        return
    if max_count == math.inf:
        expected = f"at least {min_count}"
    else:
        expected = str(min_count) if min_count == max_count else f"{min_count} or {max_count}"
    raise FormulaError(f"the argument count of `{call.function}` is {len(call.arguments)}, and must be {expected}")
