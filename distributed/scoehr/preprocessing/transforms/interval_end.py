"""Encode the end of a numeric interval, such as `tstop`, as its distance from the start in the same row."""

from typing import Literal

import numpy as np

from scoehr.common.parsed_column import UNKNOWN_LABEL, ParsedColumn, ParsedColumns
from scoehr.common.rounding import compute_rounded_sum
from scoehr.preprocessing.transforms.base import (
    ColumnTransform,
    ValueIndicatorType,
    apply_value_indicator,
    build_value_indicator,
    format_feature_name,
)
from scoehr.schema.column_types import ContinuousType, ModeledType
from scoehr.schema.constraints import ParsedTable

_LIMIT_LABEL = "(limit)"


class IntervalEndTransform(ColumnTransform):
    """Models an interval's length, which therefore keeps its distribution when the previous visit sets the start."""

    step: Literal["interval_end"] = "interval_end"
    column: str
    start_column: str
    limit: float | None = None
    """The end of a fixed follow-up period. It is encoded as a label, because a sampled length would not match it."""

    @property
    def source_columns(self) -> list[str]:
        return [self.column]

    @property
    def dependency_columns(self) -> list[str]:
        return [self.start_column]

    @property
    def _length_feature_name(self) -> str:
        return format_feature_name(self.column, f"from {self.start_column}")

    def get_linear_inputs(self) -> list[tuple[str, float]]:
        return [(self.start_column, 1)]

    def get_feature_types(self, column_types: dict[str, ModeledType]) -> dict[str, ModeledType]:
        return {self.column: ValueIndicatorType(), self._length_feature_name: ContinuousType()}

    def transform_columns(self, table: ParsedTable) -> ParsedColumns:
        ends = table.get_numbers(self.column)
        lengths = compute_rounded_sum(ends, -table.get_numbers(self.start_column))
        length_feature = ParsedColumn.from_numbers(lengths, UNKNOWN_LABEL)
        if self.limit is not None:
            length_feature = length_feature.replace_rows(ends == self.limit, _LIMIT_LABEL)
        return {
            self.column: build_value_indicator(table.columns[self.column]),
            self._length_feature_name: length_feature,
        }

    def inverse_transform_columns(
        self, features: ParsedColumns, table: ParsedTable, rng: np.random.Generator
    ) -> ParsedColumns:
        length_feature = features[self._length_feature_name]
        starts = table.get_numbers(self.start_column)
        ends = compute_rounded_sum(starts, length_feature.to_numbers())
        if self.limit is not None:
            ends[length_feature.has_label(_LIMIT_LABEL) & (starts < self.limit)] = self.limit
        return {self.column: apply_value_indicator(features[self.column], ends)}
