"""The time of a child table's steps. Times are whole numbers of ticks, stored as floats so that NaN is missing.

Each step holds the interval to the *next* step, so that a step's own time is known when its values are generated.
"""

from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.stats import entropy

from scoehr.common.frozen_model import FrozenModel
from scoehr.common.parsed_column import RARE_LABEL, ParsedColumn
from scoehr.config.privacy import PrivacyConfig
from scoehr.privacy.extreme_value_clipping import compute_clip_bounds
from scoehr.privacy.frequency_table import FrequencyTable
from scoehr.schema.column_types import DateType, ModeledType
from scoehr.schema.database_schema import TimeKind
from scoehr.schema.event_times import format_elapsed_times
from scoehr.schema.parsed_table import SECONDS_PER_DAY
from scoehr.schema.patient_groups import count_distinct_patients

INTERVAL_COLUMN = "[next interval]"
"""The ticks to the next step, or null if there is none or it has the same time. With a `period`, its phase."""
PERIOD_COUNT_COLUMN = "[next periods]"
"""The whole periods between a step and the next."""
LANDMARK_COLUMN = "[next at landmark]"
TIMING_COLUMNS = (INTERVAL_COLUMN, PERIOD_COUNT_COLUMN, LANDMARK_COLUMN)
TIME_LABEL = "(time)"
"""In a label column, the label of the rows that have a time."""

_MAX_DECIMALS = 6
_MIN_PERIOD_TICKS = 4
_MIN_HEAP_FRACTION = 0.05
_MIN_LANDMARK_RATIO = 5


class SecondaryTime(FrozenModel):
    """Another time of a row, such as its end. The step table holds its distance from the row's own time."""

    column: str
    unit: float
    """The unit of the distance, in the units of `parse_times`."""
    bounds: tuple[float, float]
    """The protected range of the column."""
    is_within_parent: bool
    """Whether it never exceeds the parent's end."""

    @property
    def end_flag_column(self) -> str:
        """The step table has this flag if the time often equals the parent's end."""
        return f"{self.column} [at end]"

    def compute_distances(self, secondary_times: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the whole units from `times` to `secondary_times`, both in the units of `parse_times`."""
        return np.rint(secondary_times / self.unit) - _floor_to_unit(times, self.unit)

    def compute_times(self, distances: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Invert `compute_distances` for `distances` and `times`."""
        return (distances + _floor_to_unit(times, self.unit)) * self.unit


class TimeLimit(FrozenModel):
    """A column of another table that ends the span of a child's parent where it is present."""

    table: str
    column: str
    last_second_of_day: float | None
    """If the limit is the end of the column's day: the seconds from midnight to the last allowed time."""


class TimeAxis(FrozenModel):
    """The resolution, range and regularities of a child table's times."""

    column: str
    kind: TimeKind
    tick: float
    """The resolution, in the units of `parse_times`."""
    bounds: tuple[float, float]
    """The protected range, in ticks."""
    start_column: str | None
    end_column: str | None
    """The columns of the parent that bound the times."""
    limits: list[TimeLimit] = []  # noqa: RUF012 (pydantic copies defaults)
    secondary_times: list[SecondaryTime] = []  # noqa: RUF012 (pydantic copies defaults)
    after_column: str | None = None
    """The secondary time from which the interval is measured, because the next step never precedes it."""
    interval_scale: float = 1
    """The power of two that is nearest to the median interval."""
    period: int | None = None
    """The period of a grid to which a sequence returns after irregular steps, such as hourly charting."""
    grid_end_fraction: float = 0
    """With `period`: the fraction of the sequences whose last time is on their grid."""
    landmark: float | None = None
    """A time that many sequences share, such as day 0."""

    @property
    def has_end(self) -> bool:
        """Whether a column may end the span of a parent."""
        return bool(self.end_column or self.limits)

    def get_parent_bounds(self, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each parent's first and last allowed tick, given its `starts` and `ends`, with NaN where unknown."""
        lower_bounds = -_floor_to_unit(-starts, self.tick)
        if self.kind == "date" and self.tick >= SECONDS_PER_DAY:  # a date is within a stay that starts on that day
            lower_bounds = _floor_to_unit(starts, self.tick)
        upper_bounds = _floor_to_unit(ends, self.tick)
        lower_bounds = np.where(np.isnan(lower_bounds), np.fmin(self.bounds[0], upper_bounds), lower_bounds)
        upper_bounds = np.where(np.isnan(upper_bounds), self.bounds[1], upper_bounds)
        return lower_bounds, np.maximum(lower_bounds, upper_bounds)

    def fit_regularities(
        self, times: np.ndarray, sequence_indices: np.ndarray, person_indices: np.ndarray, k: int
    ) -> Self:
        """Return a copy with `interval_scale`, `period`, `grid_end_fraction` and `landmark`.

        Args:
            times: The time of each step, sorted within each sequence.
            sequence_indices: The ascending sequence of each step.
            person_indices: The person of each step.
            k: The number of persons who must share a stored time or interval.
        """
        intervals = np.diff(times)
        is_advance = (np.diff(sequence_indices) == 0) & (intervals > 0)
        persons = person_indices[1:][is_advance]
        if len(np.unique(persons)) < k:
            return self
        update: dict[str, object] = {"interval_scale": 2.0 ** np.rint(np.log2(np.median(intervals[is_advance])))}
        period, fraction = _find_common_mode(intervals[is_advance], persons, k)
        if period >= _MIN_PERIOD_TICKS and fraction >= _MIN_HEAP_FRACTION and not self.after_column:
            origins = compute_grid_origins(times, sequence_indices, int(period))[sequence_indices]
            phases = (times - origins)[1:][is_advance] % period
            grid_entropy = _compute_entropy(phases) + _compute_entropy((intervals[is_advance] - 1) // period)
            if grid_entropy < _compute_entropy(intervals[is_advance]):
                update["period"] = int(period)
                is_last = np.append(np.diff(sequence_indices) != 0, True)
                update["grid_end_fraction"] = round(float(np.mean((times - origins)[is_last] % period == 0)), 1)
        later_times = times[1:][is_advance]
        landmark, _ = _find_common_mode(later_times, persons, k)
        landmark_count = np.sum(later_times == landmark)
        neighbor_count = np.sum(np.abs(later_times - landmark) == 1) / 2
        min_count = max(_MIN_HEAP_FRACTION * len(np.unique(sequence_indices)), _MIN_LANDMARK_RATIO * neighbor_count)
        if self.kind != "date" and landmark_count >= min_count:
            update["landmark"] = landmark
        return self.model_copy(update=update)

    def encode_next_times(
        self, times: np.ndarray, next_times: np.ndarray, origins: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return the step table's `TIMING_COLUMNS`.

        Args:
            times: The time from which each step's interval is measured.
            next_times: The time of the next step, or NaN if there is none.
            origins: A point of each step's grid. It is read only with a `period`.
        """
        intervals = np.where(next_times > times, next_times - times, np.nan)
        columns = {INTERVAL_COLUMN: intervals}
        if self.period:
            columns[INTERVAL_COLUMN] = (times + intervals - origins) % self.period
            columns[PERIOD_COUNT_COLUMN] = np.nan_to_num((intervals - 1) // self.period)
        if self.landmark is not None:
            columns[LANDMARK_COLUMN] = (times + intervals == self.landmark).astype(float)
        return columns

    def decode_intervals(self, columns: dict[str, np.ndarray], times: np.ndarray, origins: np.ndarray) -> np.ndarray:
        """Invert `encode_next_times` for `columns`, `times` and `origins`. Return the intervals, with NaN for none."""
        intervals = np.rint(columns[INTERVAL_COLUMN])
        if self.period:
            period_counts = np.nan_to_num(np.rint(columns[PERIOD_COUNT_COLUMN]))
            intervals = (intervals + origins - times - 1) % self.period + 1 + period_counts * self.period
        if self.landmark is not None:
            is_landmark = (columns[LANDMARK_COLUMN] == 1) & (times < self.landmark)
            intervals = np.where(is_landmark, self.landmark - times, intervals)
        return intervals

    def render_times(
        self, times: np.ndarray, labels: pa.ChunkedArray | None, column_type: ModeledType, dtype: pa.DataType
    ) -> pa.Array:
        """Invert `parse_times`.

        Args:
            times: The times, in the units of `parse_times`.
            labels: `TIME_LABEL`, or the label that a row has instead of its time. None if every row has a time.
            column_type: The type of the time column.
            dtype: Its Arrow type.
        """
        row_labels = None if labels is None else labels.to_numpy()
        if self.kind == "elapsed":
            times = times if row_labels is None else np.where(row_labels == TIME_LABEL, times, np.nan)
            return format_elapsed_times(times, has_seconds=self.tick % 60 != 0).cast(dtype)
        return column_type.render_column(build_time_column(times, row_labels, column_type), dtype)


def build_time_column(times: np.ndarray, labels: np.ndarray | None, column_type: ModeledType) -> ParsedColumn:
    """Return the `times` of a date or offset `column_type` as a column. See `TimeAxis.render_times` for `labels`."""
    if isinstance(column_type, DateType):
        times = np.rint(times / column_type.unit_seconds)
    times = times.round(_MAX_DECIMALS)
    if labels is None:
        return ParsedColumn.from_numbers(times)
    column = ParsedColumn.from_numbers(np.where(labels == TIME_LABEL, times, np.nan))
    for label in sorted(set(labels) - {TIME_LABEL, RARE_LABEL, None}):
        column = column.replace_rows(labels == label, label)
    return column


def get_label_column(time_column: str) -> str:
    """Return the name of the step table's column for the labels of `time_column`, such as "no end date"."""
    return f"{time_column} [label]"


def find_resolution(times: np.ndarray) -> float:
    """Return the greatest number of which all of `times`, apart from NaN, are multiples."""
    values = np.unique(times[np.isfinite(times)])
    for decimals in range(_MAX_DECIMALS + 1):
        scaled_values = values * 10**decimals
        if np.allclose(scaled_values, np.rint(scaled_values), rtol=1e-14, atol=1e-4):
            break
    return float(np.gcd.reduce(np.rint(scaled_values).astype(np.int64), initial=0) or 1) / 10**decimals


def compute_protected_range(
    numbers: np.ndarray, person_indices: np.ndarray, privacy: PrivacyConfig
) -> tuple[float, float] | None:
    """Return the clip bounds of `numbers` by `person_indices` under `privacy`, or None if too few persons have one."""
    if np.isnan(numbers).all():
        return None
    if not privacy.clip_extremes:
        return float(np.nanmin(numbers)), float(np.nanmax(numbers))
    frequencies = FrequencyTable.from_column(ParsedColumn.from_numbers(numbers), person_indices, privacy.k)
    return compute_clip_bounds(frequencies, privacy.k)


def compute_grid_origins(times: np.ndarray, sequence_indices: np.ndarray, period: int) -> np.ndarray:
    """Return the modal phase of `times` modulo `period` for each sequence, given their `sequence_indices`."""
    phases = pd.DataFrame({"sequence": sequence_indices, "phase": times % period})
    counts = phases.groupby(["sequence", "phase"], sort=False).size().reset_index(name="count")
    modes = counts.loc[counts.groupby("sequence")["count"].idxmax()]
    origins = np.zeros(sequence_indices.max() + 1)
    origins[modes["sequence"]] = modes["phase"]
    return origins


def _floor_to_unit(times: np.ndarray, unit: float) -> np.ndarray:
    return np.floor(times / unit + 1e-6)


def _find_common_mode(numbers: np.ndarray, person_indices: np.ndarray, k: int) -> tuple[float, float]:
    """Return the most frequent of the `numbers` that `k` persons have, and its fraction. Without one, NaN and 0."""
    values, value_indices, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    counts[count_distinct_patients(value_indices, person_indices, len(values)) < k] = 0
    return (float(values[counts.argmax()]), counts.max() / len(numbers)) if counts.any() else (np.nan, 0.0)


def _compute_entropy(numbers: np.ndarray) -> float:
    return float(entropy(np.unique(numbers, return_counts=True)[1]))
