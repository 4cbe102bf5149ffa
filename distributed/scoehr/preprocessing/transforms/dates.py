"""Encode a date as its offset from another date in the row, or else as calendar components."""

from typing import ClassVar, Literal

import numpy as np

from scoehr.common.frozen_model import FrozenModel
from scoehr.common.parsed_column import UNKNOWN_LABEL, ParsedColumn, ParsedColumns
from scoehr.preprocessing.transforms.base import (
    ColumnTransform,
    ValueIndicatorType,
    apply_value_indicator,
    build_value_indicator,
    format_feature_name,
)
from scoehr.schema.column_types import ContinuousType, CountType, ModeledType
from scoehr.schema.column_types.time_zones import convert_to_local, convert_to_utc, count_steps
from scoehr.schema.constraints import ParsedTable
from scoehr.schema.parsed_table import SECONDS_PER_DAY, extract_date_part

WEEK_BIN_COUNT = 20
"""The number of values of the week feature. A weekday occurs 4 or 5 times in a month, and both divide 20."""
PREVIOUS_VISIT = "the previous visit"
"""The anchor name that stands for the same column at the patient's previous visit."""
EPOCH_YEAR = 1970
_EPOCH_WEEKDAY = 3
"""1970-01-01 was a Thursday, and Monday is 0."""
_SECONDS_PER_HOUR = 3600


class DateAnchor(FrozenModel):
    """A reference date, from which another date's offset is measured."""

    column: str
    offset_sign: Literal[-1, 0, 1]
    """1 if a constraint puts the other date on or after this one, -1 if on or before, and otherwise 0."""
    has_discrete_offsets: bool
    """Whether a few values account for most offsets."""

    @property
    def component_name(self) -> str:
        """The name of the date component that holds the offset from this anchor."""
        return f"from {self.column}"

    def get_timestamps(self, table: ParsedTable, anchored_column: str, in_local_time: bool) -> np.ndarray:
        """Return the anchor's timestamps in seconds, shape (row_count,).

        Args:
            table: The rows.
            anchored_column: The date column that is measured from this anchor.
            in_local_time: Whether to use the local time of `anchored_column` instead of the scale of its numbers.
        """
        zone = table.get_zone(anchored_column)
        if self.column == PREVIOUS_VISIT:
            seconds = table.get_previous_visit_bound(anchored_column)
        elif zone and table.get_zone(self.column):
            seconds = table.get_numbers(self.column)
        else:
            local_seconds = table.get_local_numbers(self.column)
            return local_seconds if in_local_time else convert_to_utc(local_seconds, zone)
        return convert_to_local(seconds, zone) if in_local_time else seconds


class DateTransform(ColumnTransform):
    """Encodes a date as its offset from the first non-missing anchor, or else as year, month, week and weekday."""

    step: Literal["dated"] = "dated"
    column: str
    resolution_seconds: int | float
    """The column's smallest time step."""
    anchors: list[DateAnchor]
    calendar_encoding: Literal["week", "day", "whole"] | None
    """The encoding in rows with no anchor: by week or by day of the month, or as a single number if there are too few
    patients to show a pattern. None if almost every row has an anchor."""
    has_continuous_year: bool
    has_time_of_day_feature: bool
    """If true, offsets are whole days and the time of day is a separate feature. Otherwise they are exact durations."""
    has_weekday_feature: bool
    """If true, the weekday is a separate feature, and a long offset is shifted by up to three days to match it."""

    supports_value_copy: ClassVar[bool] = True

    @property
    def source_columns(self) -> list[str]:
        return [self.column]

    @property
    def dependency_columns(self) -> list[str]:
        return [anchor.column for anchor in self.anchors]

    @property
    def _offset_unit_seconds(self) -> float:
        return SECONDS_PER_DAY if self.has_time_of_day_feature else self.resolution_seconds

    @property
    def features_apply_to_all_rows(self) -> bool:
        return set(self.dependency_columns) <= {PREVIOUS_VISIT}

    def get_linear_inputs(self) -> list[tuple[str, float]]:
        return [(name, 1) for name in self.dependency_columns if name != PREVIOUS_VISIT]

    def get_resolution_seconds(self) -> float:
        return self.resolution_seconds

    def _get_component_types(self) -> dict[str, ModeledType]:
        component_types: dict[str, ModeledType] = {}
        if self.calendar_encoding == "whole":
            component_types["whole"] = ContinuousType()
        elif self.calendar_encoding:
            component_types["year"] = ContinuousType() if self.has_continuous_year else CountType()
            component_types["month"] = CountType()
            component_types[self.calendar_encoding] = CountType()
        if self.calendar_encoding == "week" or self.has_weekday_feature:
            component_types["weekday"] = CountType()
        encodes_whole_days = "month" in component_types or (self.has_time_of_day_feature and self.anchors)
        if self.resolution_seconds < SECONDS_PER_DAY and encodes_whole_days:
            component_types |= {"hour": CountType(), "past the hour": ContinuousType()}
        return component_types | self._get_offset_types()

    def _get_offset_types(self) -> dict[str, ModeledType]:
        return {
            anchor.component_name: CountType() if anchor.has_discrete_offsets else ContinuousType()
            for anchor in self.anchors
        }

    def _get_anchor_ticks(self, anchor: DateAnchor, table: ParsedTable) -> np.ndarray:
        """Return the anchor's times in offset units. Whole days are counted in local time, exact durations in UTC."""
        seconds = anchor.get_timestamps(table, self.column, in_local_time=self.has_time_of_day_feature)
        return count_steps(seconds, self._offset_unit_seconds)

    def _compute_anchor_offsets(
        self, ticks: np.ndarray, ticks_by_anchor: list[np.ndarray]
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Return the offset of `ticks` from each row's first non-missing anchor, and a mask of the rows with none."""
        components = {}
        is_unanchored = np.ones(len(ticks), bool)
        for anchor, anchor_ticks in zip(self.anchors, ticks_by_anchor, strict=True):
            offsets = np.where(is_unanchored, ticks - anchor_ticks, np.nan)
            # Offsets that violate an order constraint are not learned.
            components[anchor.component_name] = np.where(offsets * anchor.offset_sign < 0, np.nan, offsets)
            is_unanchored &= np.isnan(offsets)
        return components, is_unanchored

    def _build_features(self, table: ParsedTable, components: dict[str, np.ndarray]) -> ParsedColumns:
        """Return the value indicator, and a feature for each of the `components` that this transform uses."""
        features = {self.column: build_value_indicator(table.columns[self.column])}
        for component in self._get_component_types():
            feature_name = format_feature_name(self.column, component)
            features[feature_name] = ParsedColumn.from_numbers(components[component], UNKNOWN_LABEL)
        return features

    def _read_date_components(self, features: ParsedColumns) -> dict[str, np.ndarray]:
        return {
            component: np.rint(features[format_feature_name(self.column, component)].to_numbers())
            for component in self._get_component_types()
        }

    def get_feature_types(self, column_types: dict[str, ModeledType]) -> dict[str, ModeledType]:
        return {self.column: ValueIndicatorType()} | {
            format_feature_name(self.column, component): component_type
            for component, component_type in self._get_component_types().items()
        }

    def transform_columns(self, table: ParsedTable) -> ParsedColumns:
        seconds = table.get_numbers(self.column)
        local_seconds = table.get_local_numbers(self.column)
        ticks = count_steps(local_seconds if self.has_time_of_day_feature else seconds, self._offset_unit_seconds)
        ticks_by_anchor = [self._get_anchor_ticks(anchor, table) for anchor in self.anchors]
        components, is_unanchored = self._compute_anchor_offsets(ticks, ticks_by_anchor)

        unanchored_seconds = np.where(is_unanchored, local_seconds, np.nan)
        components |= {part: extract_date_part(unanchored_seconds, part) for part in ("year", "month", "day")}
        components["whole"] = count_steps(np.where(is_unanchored, seconds, np.nan), self.resolution_seconds)
        weekday_seconds = local_seconds if self.has_weekday_feature else unanchored_seconds
        components["weekday"] = extract_date_part(weekday_seconds, "weekday")
        # Several bins decode to the same week. Assigning them round-robin fills them evenly.
        _, week_counts = _find_weekday_occurrences(components["year"], components["month"], components["weekday"])
        bins_per_week = WEEK_BIN_COUNT / week_counts
        components["week"] = (components["day"] - 1) // 7 * bins_per_week + np.arange(len(seconds)) % bins_per_week
        time_of_day = (local_seconds if self.has_time_of_day_feature else unanchored_seconds) % SECONDS_PER_DAY
        components["hour"] = time_of_day // _SECONDS_PER_HOUR
        components["past the hour"] = count_steps(time_of_day % _SECONDS_PER_HOUR, self.resolution_seconds)
        return self._build_features(table, components)

    def inverse_transform_columns(
        self, features: ParsedColumns, table: ParsedTable, rng: np.random.Generator
    ) -> ParsedColumns:
        components = self._read_date_components(features)
        zone = table.get_zone(self.column)
        row_count = len(features[self.column])
        time_of_day: np.ndarray | int = 0
        if "hour" in components:
            time_of_day = components["hour"] * _SECONDS_PER_HOUR + components["past the hour"] * self.resolution_seconds
        if self.calendar_encoding == "whole":
            seconds = components["whole"] * self.resolution_seconds
        else:
            days = self._decode_calendar_days(components, row_count)
            seconds = convert_to_utc(days * SECONDS_PER_DAY + time_of_day, zone)
        for anchor in reversed(self.anchors):  # the first anchor is applied last, so it takes precedence
            anchor_ticks = self._get_anchor_ticks(anchor, table)
            offsets = components[anchor.component_name]
            if self.has_weekday_feature:
                weekday_differences = components["weekday"] - (anchor_ticks + offsets + _EPOCH_WEEKDAY)
                offsets = offsets + (weekday_differences + 3) % 7 - 3
                offsets = np.where(offsets * anchor.offset_sign < 0, offsets + 7 * anchor.offset_sign, offsets)
            anchored_seconds = (anchor_ticks + offsets) * self._offset_unit_seconds
            if self.has_time_of_day_feature:
                anchored_seconds = convert_to_utc(anchored_seconds + time_of_day, zone)
            seconds = np.where(np.isnan(anchor_ticks), seconds, anchored_seconds)
        return {self.column: apply_value_indicator(features[self.column], seconds / self.resolution_seconds)}

    def _decode_calendar_days(self, components: dict[str, np.ndarray], row_count: int) -> np.ndarray:
        """Return the local days since the epoch that the calendar components encode, or NaN if there are none."""
        if self.calendar_encoding == "week":
            first_days, week_counts = _find_weekday_occurrences(
                components["year"], components["month"], components["weekday"]
            )
            return first_days + components["week"] * week_counts // WEEK_BIN_COUNT * 7
        if self.calendar_encoding == "day":
            month_starts, next_month_starts = _compute_month_bounds(components["year"], components["month"])
            return np.minimum(month_starts + components["day"], next_month_starts) - 1
        return np.full(row_count, np.nan)


def _compute_month_bounds(years: np.ndarray, months: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first day of each month and of the next month, in days since the epoch."""
    epoch_months = (years - EPOCH_YEAR) * 12 + months - 1
    integer_months = np.nan_to_num(epoch_months).astype(np.int64)
    starts, next_starts = (
        (integer_months + offset).astype("datetime64[M]").astype("datetime64[D]").astype(np.int64) for offset in (0, 1)
    )
    is_missing = np.isnan(epoch_months)
    return np.where(is_missing, np.nan, starts), np.where(is_missing, np.nan, next_starts)


def _find_weekday_occurrences(
    years: np.ndarray, months: np.ndarray, weekdays: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each weekday's first occurrence in its month, in days since the epoch, and its number of occurrences."""
    month_starts, next_month_starts = _compute_month_bounds(years, months)
    first_days = month_starts + (weekdays - month_starts - _EPOCH_WEEKDAY) % 7
    return first_days, np.ceil((next_month_starts - first_days) / 7)
