"""Encode a number that never decreases between visits, such as an age, as its increment since the previous visit."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from scoehr.common.parsed_column import UNKNOWN_LABEL, ParsedColumn, ParsedColumns
from scoehr.common.rounding import compute_rounded_sum
from scoehr.preprocessing.column_encoder import MAX_DISCRETE_CARDINALITY
from scoehr.preprocessing.transforms.base import ColumnTransform, FitContext, format_feature_name
from scoehr.preprocessing.transforms.interval_end import IntervalEndTransform
from scoehr.schema.column_types import ContinuousType, CountType, ModeledType
from scoehr.schema.constraints import ParsedTable
from scoehr.schema.visit_spec import VisitSpec, get_value_domain

_MAX_MISSING_START_FRACTION = 0.01
_MAX_NEW_END_FRACTION = 0.02


@dataclass(frozen=True)
class VisitFitContext(FitContext):
    """The real rows of a table of ordered visits."""

    visit_spec: VisitSpec


class IncrementTransform(ColumnTransform):
    """Differences a monotonic column. The column's own value is used at the first visit that has a number."""

    step: Literal["risen"] = "risen"
    column: str
    first_value: float | None = None
    """If set, it replaces the column's own value at the first visit."""
    has_increment_feature: bool = True
    """False for a column that continues another, because the rollout sets its later values."""

    @property
    def source_columns(self) -> list[str]:
        return [self.column]

    @property
    def _increment_feature_name(self) -> str:
        return format_feature_name(self.column, "rise")

    def get_feature_types(self, column_types: dict[str, ModeledType]) -> dict[str, ModeledType]:
        increment_types = {self._increment_feature_name: CountType()} if self.has_increment_feature else {}
        return {self.column: column_types[self.column], **increment_types}

    def transform_columns(self, table: ParsedTable) -> ParsedColumns:
        if not self.has_increment_feature:
            return {self.column: table.columns[self.column]}
        increments = compute_rounded_sum(table.get_numbers(self.column), -table.get_previous_visit_bound(self.column))
        increments = np.where(increments < 0, np.nan, increments)
        return {
            self.column: table.columns[self.column],
            self._increment_feature_name: ParsedColumn.from_numbers(increments, UNKNOWN_LABEL),
        }

    def inverse_transform_columns(
        self, features: ParsedColumns, table: ParsedTable, rng: np.random.Generator
    ) -> ParsedColumns:
        column = features[self.column]
        if self.first_value is not None:
            first_values = ParsedColumn.from_numbers(np.full(len(column), self.first_value))
            column = column.replace_rows(np.isnan(table.get_previous_visit_bound(self.column)), first_values)
        if not self.has_increment_feature:
            return {self.column: column}
        increments = features[self._increment_feature_name].to_numbers()
        incremented_values = compute_rounded_sum(table.get_previous_visit_bound(self.column), increments)
        uses_increment = ~np.isnan(column.to_numbers() + incremented_values)
        return {self.column: column.replace_rows(uses_increment, ParsedColumn.from_numbers(incremented_values))}


def fit_increment_transforms(
    context: FitContext, transformed_columns: set[str]
) -> list[IncrementTransform | IntervalEndTransform]:
    """Return a transform for each interval end and each monotonic number of `context` not in `transformed_columns`.

    A column in which every number is a token needs no transform, because a token mask keeps it from decreasing.
    """
    table = context.table
    visit_spec = context.visit_spec if isinstance(context, VisitFitContext) else VisitSpec()
    interval_transforms = _fit_interval_transforms(context, visit_spec, transformed_columns)
    transforms: list[IncrementTransform | IntervalEndTransform] = [*interval_transforms.values()]
    for name in table.previous_visit_bounds:
        if name in transformed_columns or name in interval_transforms or not _has_many_numbers(table, name):
            continue
        first_value = visit_spec.first.get(name)
        if context.has_minimum_support(table.get_numbers(name) >= table.get_previous_visit_bound(name)):
            transform = IncrementTransform(
                column=name,
                first_value=first_value if isinstance(first_value, int | float) else None,
                has_increment_feature=name not in visit_spec.continues,
            )
            transforms.append(transform)
    return transforms


def _has_many_numbers(table: ParsedTable, name: str) -> bool:
    column_type = table.column_types[name]
    return isinstance(column_type, ContinuousType) and (
        column_type.output_head == "score" or len(table.columns[name].distinct_numbers) > MAX_DISCRETE_CARDINALITY
    )


def _has_fixed_schedule(ends: np.ndarray, lengths: np.ndarray) -> bool:
    """Return whether shuffled `lengths` give values between the observed `ends`, such as 18 for 6, 12 and 24."""
    starts = compute_rounded_sum(ends, -lengths)
    permutation = np.random.default_rng(0).permutation(len(ends))
    shuffled_ends = compute_rounded_sum(starts, lengths[permutation])
    has_new_end = ~np.isin(shuffled_ends, ends) & (shuffled_ends < ends.max())
    return bool(has_new_end.mean() > _MAX_NEW_END_FRACTION)


def _fit_interval_transforms(
    context: FitContext, visit_spec: VisitSpec, transformed_columns: set[str]
) -> dict[str, IntervalEndTransform]:
    """Return a transform for each continued number that is monotonic, or varies more than its change within a row."""
    table = context.table
    transforms = {}
    for start_name, continuation in visit_spec.continues.items():
        name = continuation.previous
        if name in visit_spec.continues or transformed_columns & {name, start_name}:
            continue
        if any(get_value_domain(table.column_types[column]) != "number" for column in (name, start_name)):
            continue
        ends = table.get_numbers(name)
        lengths = (ends - table.get_numbers(start_name))[~np.isnan(ends)]
        if not context.has_minimum_support(~np.isnan(ends)) or np.isnan(lengths).mean() > _MAX_MISSING_START_FRACTION:
            continue
        if not _has_many_numbers(table, name) and _has_fixed_schedule(ends[~np.isnan(ends)], lengths):
            continue
        if name in visit_spec.rising or np.nanstd(lengths) < np.nanstd(ends):
            limits = [value for value in visit_spec.last.get(name, []) if isinstance(value, int | float)]
            transforms[name] = IntervalEndTransform(
                column=name, start_column=start_name, limit=max(limits, default=None)
            )
    return transforms
