"""Parse conditions from command-line expressions and from Python values."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from math import inf, isnan, nextafter
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa

from scoehr.common.errors import ScoehrError, require_columns
from scoehr.common.number_parsing import coerce_to_floats
from scoehr.common.parsed_column import Label
from scoehr.preprocessing.codec import TableCodec
from scoehr.sampling.conditions.column_domain import ColumnDomain
from scoehr.sampling.conditions.predicates import (
    CodeCondition,
    Condition,
    ConditionRejectedError,
    Intervals,
    ValueCondition,
    intersect_intervals,
    overlaps_intervals,
)
from scoehr.schema.column_types import CodeListType, DateType, OrderedType
from scoehr.schema.column_types.time_zones import convert_to_utc, count_steps, to_epoch_seconds
from scoehr.schema.constraints import get_code_list_constraints

ConditionSpec = str | Iterable[str] | Mapping[str, Any]
"""Command-line expressions, or a mapping from column name to a value, a list of values, (low, high) or None."""

_OPERATOR_PATTERN = re.compile(r"\s*(==|=|!=|>=|<=|>|<)\s*|\s+(has no|has|is not|is)\s+")
_ISO_DATE_PATTERN = re.compile(r"\d{4}(-\d\d(-\d\d([T ]\d\d(:\d\d){0,2})?)?)?")
_CONDITION_SYNTAX_HELP = (
    "COL=A, COL=A,B, COL!=A, COL>=N, COL=LOW..HIGH, 'COL is missing', 'COL is not missing' or 'COL has CODE'"
)


def parse_conditions(where: ConditionSpec, codec: TableCodec) -> list[Condition]:
    """Parse `where`, resolving its column names and values against `codec`."""
    if isinstance(where, Mapping):
        return [build_condition_from_value(str(column_name), value, codec) for column_name, value in where.items()]
    expressions = [where] if isinstance(where, str) else where
    return [_parse_condition_expression(str(expression).strip(), codec) for expression in expressions]


def get_modeled_column_domain(column_name: str, codec: TableCodec, source_description: str) -> ColumnDomain:
    """Return the domain of a column that the user named.

    Args:
        column_name: The name to look up.
        codec: The model's codec.
        source_description: The option or condition that contains the name, for error messages.

    Raises:
        ScoehrError: If the column does not exist or is not modeled.
    """
    require_columns([column_name], codec.table_schema.columns, source_description)
    if column_name in codec.table_schema.unmodeled_columns:
        raise ScoehrError(
            f"{source_description} names {column_name!r}, an identifier or free-text column, which is not modeled."
        )
    return ColumnDomain.from_codec(codec, column_name)


def build_condition_from_value(column_name: str, value: Any, codec: TableCodec) -> Condition:
    """Build a condition from a Python value.

    Args:
        column_name: The column that the condition applies to.
        value: A scalar, a collection of scalars, None for missing, or a (low, high) tuple with None for no bound.
        codec: The model's codec.
    """
    if isinstance(value, tuple):
        if len(value) != 2:
            raise ScoehrError(f"The range of {column_name!r} must be (low, high). For a set of values, use a list.")
        lower_text, upper_text = ("" if bound is None else str(bound) for bound in value)
        parser = _ConditionParser(f"{column_name}={lower_text}..{upper_text}", column_name, codec)
        return parser.parse_range_condition(lower_text, upper_text)
    values = value if isinstance(value, Collection) and not isinstance(value, str) else [value]
    items = sorted((None if pd.isna(item) else str(item) for item in values), key=str)
    expression = f"{column_name}={','.join(item or '(missing)' for item in items)}"
    return _ConditionParser(expression, column_name, codec).parse_in_condition(items, allow_ranges=False)


def _parse_condition_expression(expression: str, codec: TableCodec) -> Condition:
    operator_match = _find_operator(expression, codec.table_schema.columns)
    parser = _ConditionParser(expression, expression[: operator_match.start()], codec)
    operator = operator_match[1] or operator_match[2]
    operand = expression[operator_match.end() :]
    if not operand or (operator.startswith("is") and operand != "missing"):
        _raise_syntax_error(expression)
    items = [operand] if operand in parser.domain.labels else [item.strip() for item in operand.split(",")]
    match operator:
        case "is":
            return parser.parse_in_condition([None])
        case "is not":
            return parser.parse_not_in_condition([])
        case "has" | "has no":
            return parser.parse_code_condition(items, must_contain=operator == "has")
        case "=" | "==":
            return parser.parse_in_condition(items)
        case "!=":
            return parser.parse_not_in_condition(items)
    lower, upper = parser.parse_interval(operand)
    interval_by_operator = {
        ">=": (lower, inf),
        ">": (nextafter(upper, inf), inf),
        "<=": (-inf, upper),
        "<": (-inf, nextafter(lower, -inf)),
    }
    return parser.build_interval_condition(interval_by_operator[operator])


def _find_operator(expression: str, column_names: Collection[str]) -> re.Match[str]:
    """Return the last operator that follows a complete column name, or else the first operator.

    A column name may itself contain an operator.
    """
    matches = [match for start in range(len(expression)) if (match := _OPERATOR_PATTERN.match(expression, start))]
    if not matches:
        _raise_syntax_error(expression)
    return next((match for match in reversed(matches) if expression[: match.start()] in column_names), matches[0])


def _raise_syntax_error(expression: str) -> NoReturn:
    raise ScoehrError(f"Cannot parse the condition {expression!r}. Use {_CONDITION_SYNTAX_HELP}.")


class _ConditionParser:
    """Resolves the operands of one condition to the labels and numbers of its column."""

    def __init__(self, expression: str, column_name: str, codec: TableCodec) -> None:
        self.expression = expression
        self.column_name = column_name
        self.codec = codec
        self.domain = get_modeled_column_domain(column_name, codec, f"The condition {expression!r}")
        self.listed_labels = frozenset(self.domain.labels) if self.domain.has_unlisted_labels else None
        self.is_code_list = isinstance(self.domain.column_type, CodeListType)

    def parse_in_condition(self, items: Collection[str | None], allow_ranges: bool = True) -> Condition:
        """Require the value to match one of `items`, in which None means missing."""
        if self.is_code_list and None not in items:
            return self.parse_code_condition([str(item) for item in items], must_contain=True)
        if not items or (self.is_code_list and len(items) > 1):
            _raise_syntax_error(self.expression)
        labels, excluded_intervals = self._parse_items(items, allow_ranges)
        intervals = _complement_intervals(excluded_intervals)
        return ValueCondition(self.expression, self.column_name, labels, intervals, self.listed_labels)

    def parse_not_in_condition(self, items: list[str]) -> Condition:
        """Require the value to match none of `items`. As in SQL, a missing value does not satisfy the condition."""
        non_missing_labels = frozenset(self.domain.non_missing_labels)
        if self.is_code_list:
            if items:
                return self.parse_code_condition(items, must_contain=False)
            return CodeCondition(self.expression, [self.column_name], non_missing_labels)
        labels, remaining_intervals = self._parse_items(items, allow_ranges=True)
        return self._build_value_condition(non_missing_labels - labels, remaining_intervals)

    def parse_code_condition(self, items: list[str], must_contain: bool) -> CodeCondition:
        """Build a condition on the whole code list that includes the column."""
        code_lists = (constraint.columns for constraint in get_code_list_constraints(self.codec.table_schema.rules))
        column_names = next((names for names in code_lists if self.column_name in names), [self.column_name])
        vocabulary = [
            code for name in column_names for code in ColumnDomain.from_codec(self.codec, name).non_missing_labels
        ]
        code_domain = ColumnDomain(self.domain.column_type, vocabulary, None)
        codes: set[Label] = set()
        for item in items:
            matching_codes = _match_labels(item, code_domain)
            if not matching_codes:
                self._raise_unknown_label(item, code_domain)
            codes.update(matching_codes)
        return CodeCondition(self.expression, column_names, frozenset(codes), must_contain)

    def parse_range_condition(self, lower_text: str, upper_text: str) -> ValueCondition:
        """Parse an inclusive range. An empty string means no bound."""
        lower = self.parse_interval(lower_text)[0] if lower_text else -inf
        upper = self.parse_interval(upper_text)[1] if upper_text else inf
        if lower > upper:
            raise ConditionRejectedError(f"the lower bound in {self.expression!r} exceeds the upper bound")
        return self.build_interval_condition((lower, upper))

    def build_interval_condition(self, interval: tuple[float, float]) -> ValueCondition:
        """Require a number in `interval`. In a categorical column, select the numeric labels in it."""
        if isinstance(self.domain.column_type, OrderedType):
            return self._build_value_condition([], [interval])
        numbers = coerce_to_floats(pa.array(self.domain.labels, pa.string()))
        if np.isnan(numbers).all():
            raise ScoehrError(
                f"{self.expression!r} is a range, but {self.column_name!r} is categorical. "
                f"List the categories: {self.column_name}=A,B."
            )
        is_in_interval = overlaps_intervals([interval], numbers, numbers)
        return self._build_value_condition(np.array(self.domain.labels, object)[is_in_interval], [])

    def parse_interval(self, text: str) -> tuple[float, float]:
        """Return the interval that `text` denotes: one number, or every timestamp of an ISO year, month or day."""
        column_type = self.domain.column_type
        stripped_text = text.strip()
        if isinstance(column_type, DateType) and _ISO_DATE_PATTERN.fullmatch(stripped_text):
            with suppress(ValueError):
                return _parse_date_period(stripped_text, column_type)
        texts = pa.array([stripped_text])
        numbers = column_type.to_numbers(texts) if isinstance(column_type, OrderedType) else coerce_to_floats(texts)
        number = float(numbers[0])
        if isnan(number):
            expected = "a date, such as 2024-03-31" if isinstance(column_type, DateType) else "a number"
            raise ScoehrError(f"In the condition {self.expression!r}, {text!r} is not {expected}.")
        return number, number

    def _parse_items(self, items: Iterable[str | None], allow_ranges: bool) -> tuple[frozenset[Label], Intervals]:
        """Return the labels that match any of `items`, and the intervals that match none of them."""
        conditions = [self._parse_item(item, allow_ranges) for item in items]
        labels = frozenset(label for condition in conditions for label in condition.labels)
        intervals = [interval for condition in conditions for interval in condition.intervals]
        return labels, _complement_intervals(intervals)

    def _parse_item(self, item: str | None, allow_ranges: bool) -> ValueCondition:
        if item is None:
            return self._build_value_condition(filter(self.domain.is_missing, self.domain.labels), [])
        if labels := _match_labels(item, self.domain):
            return self._build_value_condition(labels, [])
        if allow_ranges and ".." in item:
            return self.parse_range_condition(*item.split("..", 1))
        if not self.domain.numeric_bounds:
            self._raise_unknown_label(item, self.domain)
        return self._build_value_condition([], [self.parse_interval(item)])

    def _build_value_condition(self, labels: Iterable[Label], intervals: Intervals) -> ValueCondition:
        bounds = self.domain.numeric_bounds
        clipped_intervals = intersect_intervals(intervals, [bounds] if bounds else [])
        condition = ValueCondition(
            self.expression, self.column_name, frozenset(labels), clipped_intervals, self.listed_labels
        )
        if not condition.labels and not condition.intervals:
            raise ConditionRejectedError(
                f"{self.expression!r} is outside the data, or matches only values that were suppressed as rare"
            )
        return condition

    def _raise_unknown_label(self, item: str, domain: ColumnDomain) -> NoReturn:
        close_labels = get_close_matches(item, [str(label) for label in domain.non_missing_labels], n=1)
        suggestion = f" (the nearest is {close_labels[0]!r})" if close_labels else ""
        raise ConditionRejectedError(
            f"{self.expression!r} is outside the data: {item!r} is absent, or was suppressed as rare{suggestion}"
        )


def _parse_date_period(text: str, date_type: DateType) -> tuple[float, float]:
    """Return the first and last time step of the ISO 8601 period `text`, in the unit of `date_type`."""
    period = np.datetime64(text)
    period_unit = np.datetime_data(period.dtype)[0]
    period_bounds = period + np.arange(2).astype(f"timedelta64[{period_unit}]")
    start_seconds, end_seconds = convert_to_utc(to_epoch_seconds(period_bounds), date_type.zone)
    last_seconds = end_seconds - min(1, date_type.unit_seconds)
    first_step, last_step = count_steps(np.array([start_seconds, last_seconds]), date_type.unit_seconds)
    return float(first_step), float(last_step)


def _match_labels(item: str, domain: ColumnDomain) -> list[Label]:
    """Return the labels equivalent to `item`, or else those that match it as a prefix wildcard such as `428*`."""
    labels = domain.find_matching_labels(item)
    if labels or not item.endswith("*"):
        return labels
    return [label for label in domain.non_missing_labels if str(label).startswith(item[:-1])]


def _complement_intervals(intervals: Intervals) -> Intervals:
    """Return the sorted, disjoint intervals of the floats outside `intervals`, which may overlap."""
    complement = [(-inf, inf)]
    for lower, upper in intervals:
        complement = intersect_intervals(complement, [(-inf, nextafter(lower, -inf)), (nextafter(upper, inf), inf)])
    return [(lower, upper) for lower, upper in complement if lower < inf and upper > -inf]
