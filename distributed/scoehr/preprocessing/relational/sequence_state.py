"""The state of a child table's sequences, and its features. Training and sampling advance it with the same code."""

import numpy as np
from scipy.special import ndtri

from scoehr.preprocessing.codec import TableCodec
from scoehr.preprocessing.relational.plan import PlanSpec, SequencePlans
from scoehr.preprocessing.relational.series import SeriesReader
from scoehr.preprocessing.relational.time_axis import INTERVAL_COLUMN, TimeAxis
from scoehr.preprocessing.sequences.history_features import ArrayDict
from scoehr.schema.parsed_table import SECONDS_PER_DAY

RECENT_ITEM_COUNT = 32
_MIN_SMOOTHING_RATE = 0.2
_MAX_FEATURE_MAGNITUDE = 4
_QUANTILE_EPSILON = 1e-4


class SequenceState:
    """What each sequence has had so far, and what its plan has left. Every array has one entry per parent.

    Args:
        codec: The codec of the steps.
        spec: The child's plan and series.
        axis: The child's time axis, if it has one.
        item_feature: The feature whose recent tokens are kept, if any.
        plans: The plan of each parent.
        parent_features: The features of each parent and its ancestors, shape (parent_count, size).

    Attributes:
        interval_series: The series of the interval, if it is continuous and leads to the planned last time.
    """

    def __init__(
        self,
        codec: TableCodec,
        spec: PlanSpec,
        axis: TimeAxis | None,
        item_feature: str | None,
        plans: SequencePlans,
        parent_features: np.ndarray,
    ) -> None:
        self.plans = plans
        self.parent_features = parent_features
        self.axis = axis
        self.reader = SeriesReader(codec, spec.series)
        self.item_column = codec.token_columns.index(item_feature) if item_feature else None
        self._covering_series = np.array(spec.counted_series if spec.covers_steps else [], int)
        self._is_rate = np.array(
            [spec.is_long and (series.is_fraction or not series.tokens) for series in spec.series], bool
        )
        self.interval_series = None
        if axis and not axis.period and not axis.after_column and INTERVAL_COLUMN in codec.gaussianized_columns:
            self.interval_series = codec.gaussianized_columns.index(INTERVAL_COLUMN)
            self._interval_distribution = codec.column_encoders[INTERVAL_COLUMN].quantile_function
        parent_count = len(plans.step_counts)
        self.step_indices = np.zeros(parent_count, np.int64)
        self.times = plans.first_times.copy()
        """The time of the step that is generated next."""
        self.time_indices = np.zeros(parent_count, np.int64)
        """The number of distinct times before `times`."""
        self.tied_step_counts = np.zeros(parent_count)
        """The number of earlier steps at `times`."""
        self.previous_tied_step_counts = np.zeros(parent_count)
        self.last_intervals = np.zeros(parent_count)

        shape = (parent_count, len(spec.series))
        self.counts = np.zeros(shape, np.float32)
        self.sums = np.zeros(shape, np.float32)
        self.last_values = np.zeros(shape, np.float32)
        self.smoothed_values = np.zeros(shape, np.float32)
        self.smoothed_changes = np.zeros(shape, np.float32)
        self.smoothed_repeats = np.zeros(shape, np.float32)
        self.last_steps = np.full(shape, -2, np.int32)
        self.last_clocks = np.zeros(shape)
        self.series_intervals = np.zeros(shape, np.float32)
        self.excluded_quantiles = np.zeros((parent_count, self.reader.continuous_count, 2), np.float32)
        """The interval of the last value of each series that has a repeat flag."""
        self.recent_items = np.full((parent_count, 0 if self.item_column is None else RECENT_ITEM_COUNT), -1, np.int32)
        self.recent_time_indices = np.zeros(self.recent_items.shape, np.int64)

    def count_remaining_steps(self, parents: np.ndarray) -> np.ndarray:
        """Return the number of steps that `parents` have left, including the current one."""
        return self.plans.step_counts[parents] - self.step_indices[parents]

    def count_remaining_times(self, parents: np.ndarray) -> np.ndarray:
        """Return the number of distinct times that `parents` have left after the current one."""
        return (self.plans.time_counts[parents] - 1 - self.time_indices[parents]).clip(min=0)

    def compute_features(self, parents: np.ndarray) -> ArrayDict:
        """Return the model's `CONTEXT_KEYS` for the current step of `parents`."""
        position_features = np.column_stack(self._compute_position_features(parents))
        position_features = position_features.clip(-_MAX_FEATURE_MAGNITUDE, _MAX_FEATURE_MAGNITUDE)
        ages = self.time_indices[parents, None] - self.recent_time_indices[parents]
        # The latest item has a class of its own, both at the same time and at an earlier one.
        classes = 2 + ages.clip(max=3)
        classes[:, :1] = ages[:, :1].clip(max=1)
        return {
            "context": np.hstack([self.parent_features[parents], position_features.astype(np.float16)]),
            "series": self._compute_series_features(parents),
            "excluded_quantiles": self.excluded_quantiles[parents],
            "recent_items": self.recent_items[parents],
            "recent_classes": classes.astype(np.int8),
        }

    def record_steps(self, parents: np.ndarray, encoded_steps: ArrayDict, next_times: np.ndarray) -> None:
        """Advance the distinct `parents` past their `encoded_steps`, to steps at `next_times`."""
        rows, series = self.reader.read_presence(encoded_steps["tokens"]).nonzero()
        values = self.reader.read_values(encoded_steps)[rows, series]
        cells = (parents[rows], series)
        counts = self.counts[cells]
        changes = np.abs(values - self.last_values[cells])
        pair_rates = (counts > 0) * np.maximum(1 / np.maximum(counts, 1), _MIN_SMOOTHING_RATE)
        self.smoothed_changes[cells] += pair_rates * (changes - self.smoothed_changes[cells])
        self.smoothed_repeats[cells] += pair_rates * ((changes < 1e-6) - self.smoothed_repeats[cells])
        value_rates = np.maximum(1 / (counts + 1), _MIN_SMOOTHING_RATE)
        self.smoothed_values[cells] += value_rates * (values - self.smoothed_values[cells])
        clocks = self._get_clocks(parents)[rows]
        self.series_intervals[cells] = (counts > 0) * (clocks - self.last_clocks[cells])
        self.last_clocks[cells] = clocks
        self.last_steps[cells] = self.step_indices[parents][rows]
        self.last_values[cells] = values
        self.sums[cells] += values
        self.counts[cells] += 1
        has_flag = np.isin(series, list(self.reader.repeat_tokens))
        flagged_quantiles = encoded_steps["quantiles"][rows[has_flag], series[has_flag]]
        self.excluded_quantiles[parents[rows[has_flag]], series[has_flag]] = flagged_quantiles
        if self.item_column is not None:
            self._record_items(parents, encoded_steps["tokens"][:, self.item_column])

        self.step_indices[parents] += 1
        self.tied_step_counts[parents] += 1
        advances = next_times > self.times[parents]
        advancing_parents = parents[advances]
        self.last_intervals[advancing_parents] = next_times[advances] - self.times[advancing_parents]
        self.times[advancing_parents] = next_times[advances]
        self.time_indices[advancing_parents] += 1
        self.previous_tied_step_counts[advancing_parents] = self.tied_step_counts[advancing_parents]
        self.tied_step_counts[advancing_parents] = 0

    def _record_items(self, parents: np.ndarray, items: np.ndarray) -> None:
        """Move each of `items` to the front of its parent's recent items."""
        is_match = self.recent_items[parents] == items[:, None]
        is_match[:, -1] = True
        positions = np.arange(RECENT_ITEM_COUNT)
        sources = (positions - (positions <= is_match.argmax(1)[:, None])).clip(min=0)
        for array, new_values in ((self.recent_items, items), (self.recent_time_indices, self.time_indices[parents])):
            array[parents] = np.take_along_axis(array[parents], sources, 1)
            array[parents, 0] = new_values

    def _get_clocks(self, parents: np.ndarray) -> np.ndarray:
        return self.times[parents] if self.axis else self.step_indices[parents]

    def _compress_durations(self, durations: np.ndarray) -> np.ndarray:
        return np.arcsinh(durations / (self.axis.interval_scale if self.axis else 1)) / 2

    def _count_surplus(self, parents: np.ndarray) -> np.ndarray:
        """Return by how much the remaining counts of the series that cover all steps exceed the remaining steps."""
        remaining_counts = (self.plans.series_counts[parents] - self.counts[parents])[:, self._covering_series]
        return remaining_counts.clip(min=0).sum(1) - self.count_remaining_steps(parents)

    def _gaussianize_intervals(self, intervals: np.ndarray) -> np.ndarray:
        assert self._interval_distribution
        levels = np.mean(self._interval_distribution.compute_cdf_intervals(intervals), axis=0)
        return ndtri(levels.clip(_QUANTILE_EPSILON, 1 - _QUANTILE_EPSILON))

    def _compute_position_features(self, parents: np.ndarray) -> list[np.ndarray]:
        plans = self.plans
        remaining_steps = self.count_remaining_steps(parents)
        step_indices = self.step_indices[parents]
        features = [
            np.log1p(step_indices) / 2,
            np.log(remaining_steps) / 2,
            1 / remaining_steps,
            remaining_steps == 1,
            2 * step_indices / plans.step_counts[parents] - 1,
        ]
        if len(self._covering_series):
            surplus = self._count_surplus(parents).clip(min=0)
            features += [surplus == 0, np.log1p(surplus) / 2, np.log1p(surplus / remaining_steps)]
        axis = self.axis
        if not axis:
            return features
        times = self.times[parents]
        remaining_times = self.count_remaining_times(parents)
        remaining_duration = (plans.last_times[parents] - times).clip(min=0)
        log_pace = np.log((remaining_duration + 1) / np.maximum(remaining_times, 1) / axis.interval_scale)
        origins = plans.lower_bounds[parents] if axis.start_column or axis.kind == "date" else 0
        features += [
            np.log1p(remaining_times) / 2,
            remaining_times == 0,
            remaining_times == 1,
            remaining_times >= remaining_steps - 1,
            np.log(remaining_steps / (remaining_times + 1)),
            np.log1p(self.tied_step_counts[parents]),
            self.tied_step_counts[parents] == 0,
            np.tanh((self.tied_step_counts[parents] + 1.5 - self.previous_tied_step_counts[parents]) / 2),
            (remaining_times > 0) * log_pace,
            self._compress_durations(remaining_duration),
            self._compress_durations(self.last_intervals[parents]),
            self._compress_durations(times - plans.first_times[parents]),
            self._compress_durations(plans.upper_bounds[parents] - times),
            self._compress_durations(times - origins),
            np.tanh((times - origins) / axis.interval_scale),
            2 * (times - axis.bounds[0]) / max(axis.bounds[1] - axis.bounds[0], 1) - 1,
        ]
        if axis.landmark is not None:
            is_ahead = plans.passes_landmark[parents] & (times < axis.landmark)
            fraction = (axis.landmark - times) / np.maximum(remaining_duration, 1)
            features += [
                times == axis.landmark,
                plans.last_times[parents] == axis.landmark,
                is_ahead,
                is_ahead * fraction,
            ]
        if axis.period:
            phases = (times - plans.grid_origins[parents]) % axis.period / axis.period
            features += [phases == 0, phases == 0.5, phases % 0.25 == 0, phases]
        if axis.kind == "date" and axis.tick < SECONDS_PER_DAY:
            angles = 2 * np.pi * times * axis.tick / SECONDS_PER_DAY
            features += [np.sin(angles), np.cos(angles)]
        return features

    def _compute_series_features(self, parents: np.ndarray) -> np.ndarray:
        """Return shape (parent_count, series_count, `SERIES_FEATURE_COUNT`)."""
        counts = self.counts[parents]
        sums = self.sums[parents]
        has_value = counts > 0
        elapsed = has_value * (self._get_clocks(parents)[:, None] - self.last_clocks[parents]).astype(np.float32)
        intervals = self.series_intervals[parents]
        planned_counts = self.plans.series_counts[parents].astype(np.float32)
        planned_means = self.plans.series_means[parents].astype(np.float32)
        remaining_counts = (planned_counts - counts).clip(min=0)
        remaining_means = (planned_counts * planned_means - sums) / np.maximum(remaining_counts, 1)
        remaining_steps = self.count_remaining_steps(parents)[:, None]
        expected_counts = planned_counts * (remaining_steps / self.plans.step_counts[parents, None])
        remaining_counts[:, self._is_rate] = expected_counts[:, self._is_rate]
        remaining_means[:, self._is_rate] = planned_means[:, self._is_rate]
        if len(self._covering_series):  # every step needs an item, so the most frequent one fills any deficit
            largest = self._covering_series[planned_counts[:, self._covering_series].argmax(1)]
            remaining_counts[np.arange(len(parents)), largest] += (-self._count_surplus(parents)).clip(min=0)
        if self.interval_series is not None:
            remaining_times = self.count_remaining_times(parents)
            durations = self.plans.last_times[parents] - self.times[parents]
            remaining_counts[:, self.interval_series] = remaining_times
            planned_means[:, self.interval_series] = self._gaussianize_intervals(durations)
            paces = durations / remaining_times.clip(min=1)
            remaining_means[:, self.interval_series] = self._gaussianize_intervals(paces)
        step_indices = self.step_indices[parents, None]
        remaining_durations = (self.plans.last_times - self.times)[parents, None] if self.axis else remaining_steps
        # This is about 1 when a series with evenly spaced steps is due.
        due_ratios = elapsed * (remaining_counts + 0.5) / (elapsed + remaining_durations.clip(min=0) + 1)
        unit = (self.axis.period or self.axis.interval_scale) if self.axis else 1
        features = [
            has_value,
            self.last_values[parents],
            self.smoothed_values[parents],
            sums / np.maximum(counts, 1),
            2 * self.smoothed_changes[parents],
            self.smoothed_repeats[parents],
            self._compress_durations(elapsed),
            has_value & (elapsed == 0),
            (intervals > 0) & (elapsed == intervals),
            (counts > 1) * np.tanh(np.log((elapsed + 1) / (intervals + 1))),
            self.last_steps[parents] == step_indices - 1,
            np.log1p(counts) / 2,
            counts / np.maximum(step_indices, 1),
            planned_means,
            (remaining_counts > 0) * remaining_means.clip(-3, 3),
            remaining_counts == 0,
            (remaining_counts / remaining_steps).clip(max=1),
            1 / np.sqrt(remaining_counts.clip(min=1)),
            2 * np.tanh(due_ratios),
            *(elapsed == multiple * unit for multiple in (1, 2, 4)),
        ]
        stacked_features = np.stack(features, 2, dtype=np.float32)
        return np.nan_to_num(stacked_features, copy=False).astype(np.float16)
