"""Encode dates that lie on a grid: the first day of a month or year, or one of a few distinct dates."""

from typing import Literal

import numpy as np

from scoehr.common.parsed_column import ParsedColumns
from scoehr.config.privacy import CalendarPrecision
from scoehr.preprocessing.transforms.base import FitContext, apply_value_indicator
from scoehr.preprocessing.transforms.dates import EPOCH_YEAR, PREVIOUS_VISIT, DateAnchor, DateTransform
from scoehr.schema.column_types import ContinuousType, CountType, DateType, ModeledType
from scoehr.schema.column_types.temporal import PRECISION_DTYPES
from scoehr.schema.column_types.time_zones import floor_to_step, scale_steps, to_epoch_seconds, to_timestamps
from scoehr.schema.constraints import ParsedTable
from scoehr.schema.parsed_table import SECONDS_PER_DAY, extract_date_part
from scoehr.schema.patient_groups import count_distinct_patients

_MAX_LOW_CARDINALITY_DATES = 12
_MAX_SPARSE_DATES = 100
_MIN_SPARSE_SPACING_DAYS = 4
_MIN_LOW_CARDINALITY_COVERAGE = 0.5
_MIN_SPARSE_COVERAGE = 0.95
"""The minimum fraction of a column's dates that must lie on the grid."""


def find_grid_dates(name: str, date_type: DateType, context: FitContext) -> list[float]:
    """Find the grid of a column that has few distinct dates.

    Args:
        name: The name of the column.
        date_type: Its type.
        context: The real rows.

    Returns:
        The dates that at least k patients have, in seconds, or an empty list if the column has no such grid.
    """
    column = context.table.columns[name]
    number_count = len(column.distinct_numbers)
    row_counts = np.bincount(column.value_indices, minlength=number_count)[:number_count]
    seconds = scale_steps(column.distinct_numbers, date_type.unit_seconds)
    distinct_count = np.count_nonzero(row_counts)
    max_sparse_count = min(_MAX_SPARSE_DATES, np.ptp(seconds) / SECONDS_PER_DAY / _MIN_SPARSE_SPACING_DAYS)
    is_sparse = not date_type.precision and distinct_count <= max_sparse_count
    is_low_cardinality = distinct_count <= _MAX_LOW_CARDINALITY_DATES
    if not is_low_cardinality and not is_sparse:
        return []
    patient_counts = count_distinct_patients(column.value_indices, context.patient_ids, number_count)[:number_count]
    is_common = patient_counts >= context.min_patient_count
    min_coverage = _MIN_LOW_CARDINALITY_COVERAGE if is_low_cardinality else _MIN_SPARSE_COVERAGE
    return seconds[is_common].tolist() if row_counts[is_common].sum() >= min_coverage * row_counts.sum() else []


class DateGridTransform(DateTransform):
    """Encodes a date as its offset from an anchor in grid points or, in a row with no anchor, as the grid point."""

    step: Literal["grid_dated"] = "grid_dated"  # type: ignore[assignment]
    grid_seconds: list[float]
    """The only dates of the column, in ascending seconds. If empty, the grid is that of `precision`."""
    precision: CalendarPrecision | None

    def _get_component_types(self) -> dict[str, ModeledType]:
        component_types: dict[str, ModeledType] = {}
        if self.calendar_encoding and self.grid_seconds:
            component_types["whole"] = CountType()
        elif self.calendar_encoding:
            component_types["year"] = ContinuousType() if self.has_continuous_year else CountType()
            if self.precision == "month":
                component_types["month"] = CountType()
        return component_types | self._get_offset_types()

    def snap_numbers(self, numbers: np.ndarray) -> np.ndarray:
        """Move `numbers`, in seconds, to the nearest of `grid_seconds`, or to the start of the month or year."""
        return self._to_seconds(self._to_grid_indices(numbers))

    def _to_grid_indices(self, seconds: np.ndarray) -> np.ndarray:
        if self.grid_seconds:
            return np.rint(self._interpolate_indices(seconds))
        periods = to_timestamps(seconds).astype(PRECISION_DTYPES[self.precision or "month"])
        return np.where(np.isnan(seconds), np.nan, periods.astype(np.int64))

    def _interpolate_indices(self, seconds: np.ndarray) -> np.ndarray:
        fractional_indices = np.interp(seconds, self.grid_seconds, np.arange(len(self.grid_seconds)))
        return np.where(np.isnan(seconds), np.nan, fractional_indices)

    def _to_seconds(self, grid_indices: np.ndarray) -> np.ndarray:
        integer_indices = np.nan_to_num(grid_indices).astype(np.int64)
        if self.grid_seconds:
            seconds = np.take(self.grid_seconds, integer_indices, mode="clip")
        else:
            seconds = to_epoch_seconds(integer_indices.astype(PRECISION_DTYPES[self.precision or "month"]))
        return np.where(np.isnan(grid_indices), np.nan, seconds)

    def _get_anchor_indices(self, anchor: DateAnchor, table: ParsedTable) -> np.ndarray:
        """Return the anchor's grid indices, rounded in the direction that preserves the order of the dates."""
        seconds = anchor.get_timestamps(table, self.column, in_local_time=False)
        if not self.grid_seconds:
            return self._to_grid_indices(seconds)
        fractional_indices = self._interpolate_indices(floor_to_step(seconds, self.resolution_seconds))
        return np.ceil(fractional_indices) if anchor.offset_sign > 0 else np.floor(fractional_indices)

    def transform_columns(self, table: ParsedTable) -> ParsedColumns:
        grid_indices = self._to_grid_indices(table.get_numbers(self.column))
        anchor_indices = [self._get_anchor_indices(anchor, table) for anchor in self.anchors]
        components, is_unanchored = self._compute_anchor_offsets(grid_indices, anchor_indices)
        seconds = self._to_seconds(np.where(is_unanchored, grid_indices, np.nan))
        components["whole"] = seconds / self.resolution_seconds
        components["year"] = extract_date_part(seconds, "year")
        components["month"] = extract_date_part(seconds, "month")
        return self._build_features(table, components)

    def inverse_transform_columns(
        self, features: ParsedColumns, table: ParsedTable, rng: np.random.Generator
    ) -> ParsedColumns:
        components = self._read_date_components(features)
        grid_indices = np.full(len(features[self.column]), np.nan)
        if "whole" in components:
            grid_indices = self._to_grid_indices(components["whole"] * self.resolution_seconds)
        elif "year" in components:
            grid_indices = components["year"] - EPOCH_YEAR
            if "month" in components:
                grid_indices = 12 * grid_indices + components["month"] - 1
        for anchor in reversed(self.anchors):
            anchor_indices = self._get_anchor_indices(anchor, table)
            offsets = components[anchor.component_name]
            grid_indices = np.where(np.isnan(anchor_indices), grid_indices, anchor_indices + offsets)
            if self.grid_seconds and anchor.column == PREVIOUS_VISIT:  # clipping would repeat the last visit's date
                grid_indices[grid_indices >= len(self.grid_seconds)] = np.nan
        values = self._to_seconds(grid_indices) / self.resolution_seconds
        return {self.column: apply_value_indicator(features[self.column], values)}
