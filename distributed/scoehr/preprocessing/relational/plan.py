"""A child table's plan: columns of the parent that hold the number of steps, their time span and a few aggregates.

The parent's model generates the plan together with its own columns, which ties the child to the parent's outcome and
to its siblings. The child's model then fills the plan in.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np
import pyarrow as pa

from scoehr.common.frozen_model import FrozenModel
from scoehr.preprocessing.relational.time_axis import TimeAxis

AGGREGATE_BUDGET_FACTOR = 1.5
"""A parent gets at most this many aggregate columns per square root of its person count."""
MAX_AGGREGATE_COUNT = 128
MAX_SHORT_STEP_COUNT = 16
"""The highest mean number of steps of sequences that are not `PlanSpec.is_long`."""
_MAX_UNSCALED_COUNT = 3
"""Higher counts of a series are planned as a fraction of the steps."""
_MAX_COUNT_CORRELATION = 0.97
_MAX_MEAN_CORRELATION = 0.9
_MIN_TIED_FRACTION = 0.005
_MIN_PARTITION_FRACTION = 0.99
_FRACTION_DECIMALS = 7
_INNER_POSITION = 1
_LAST_POSITION = 2


class Series(FrozenModel):
    """A feature, or one of its categories, that is followed through a parent's steps."""

    feature: str
    tokens: list[int]
    """The feature's tokens that make the series present in a step. Empty if it is always present."""
    count_column: str | None = None
    """The parent's column for the number of steps that have the series. Series of one panel share it."""
    is_fraction: bool = False
    """Whether `count_column` is a fraction of the steps."""
    mean_column: str | None = None
    """The parent's column for the mean Gaussianized value."""


@dataclass(frozen=True)
class SequencePlans:
    """The plan of each row of the parent. Times are in ticks, and an unplanned aggregate is NaN."""

    step_counts: np.ndarray
    time_counts: np.ndarray
    """The number of distinct times."""
    first_times: np.ndarray
    last_times: np.ndarray
    lower_bounds: np.ndarray
    upper_bounds: np.ndarray
    grid_origins: np.ndarray
    passes_landmark: np.ndarray
    """Whether a time between the first and the last is the axis's landmark."""
    series_counts: np.ndarray
    """Shape (parent_count, series_count)."""
    series_means: np.ndarray
    """Shape (parent_count, series_count)."""


class PlanSpec(FrozenModel):
    """The plan's columns. Each is null for a parent to which it does not apply, so a count is never 0."""

    table_name: str
    max_step_count: int
    series: list[Series]
    is_long: bool = False
    """Whether the sequences are so long that fractions and means are only rates and levels, and not totals to reach.

    The errors of a long rollout accumulate, and making up for them would distort its end.
    """
    covers_steps: bool = False
    """Whether every step has one of the series that have a `count_column`."""
    is_partition: bool = False
    """Whether every step has exactly one of them, so that their counts determine the number of steps."""
    is_tied_fraction: bool = False
    """Whether the steps that have the previous step's time are planned as a fraction instead of a count."""

    @property
    def counted_series(self) -> list[int]:
        """The indices of the series that have a `count_column`."""
        return [index for index, series in enumerate(self.series) if series.count_column]

    def get_column_name(self, component: str) -> str:
        """Return the name of the parent's column for `component`."""
        return f"[{self.table_name}: {component}]"

    def decode_plans(
        self, parent_table: pa.Table, axis: TimeAxis | None, bounds: tuple[np.ndarray, np.ndarray]
    ) -> SequencePlans:
        """Read the plans from `parent_table`, and resolve any contradictions between their columns.

        Args:
            parent_table: Real or generated rows of the parent, with the plan's columns.
            axis: The child's time axis, if it has one.
            bounds: The first and last tick that each parent allows.
        """

        def get_numbers(name: str | None) -> np.ndarray:
            if name not in parent_table.column_names:
                return np.full(len(parent_table), np.nan)
            return parent_table[name].to_numpy()

        def get_component(component: str) -> np.ndarray:
            return get_numbers(self.get_column_name(component))

        step_counts = np.nan_to_num(np.rint(get_component("steps")))
        series_counts = np.full((len(parent_table), len(self.series)), np.nan)
        series_means = series_counts.copy()
        for index, series in enumerate(self.series):
            series_means[:, index] = get_numbers(series.mean_column)
            if series.count_column:
                counts = get_numbers(series.count_column) * (step_counts if series.is_fraction else 1)
                series_counts[:, index] = np.nan_to_num(np.rint(counts).clip(min=1))
            elif not series.tokens:
                series_counts[:, index] = step_counts
        if self.is_partition:
            totals = series_counts[:, self.counted_series].sum(1)
            step_counts = np.where((step_counts > 0) & (totals > 0), totals, step_counts)
        step_counts = step_counts.clip(max=self.max_step_count).astype(np.int64)

        lower_bounds, upper_bounds = bounds
        first_times = np.zeros(len(parent_table))
        last_times = np.zeros(len(parent_table))
        grid_origins = np.zeros(len(parent_table))
        time_counts = np.ones(len(parent_table))
        passes_landmark = np.zeros(len(parent_table), bool)
        if axis:
            offsets, scales = _get_first_time_scale(axis, bounds)
            first_times = np.rint(offsets + scales * get_component("first time"))
            first_times = np.where(
                np.isnan(first_times), offsets if axis.landmark is None else axis.landmark, first_times
            )
            first_times = np.minimum(first_times, 2 * upper_bounds - first_times).clip(lower_bounds, upper_bounds)
            grid_origins = first_times - np.nan_to_num(np.rint(get_component("first phase")))
            last_times = np.rint(upper_bounds - np.nan_to_num(get_component("end gap")) * (upper_bounds - first_times))
            tied_counts = get_component("tied steps") * (step_counts - 1 if self.is_tied_fraction else 1)
            time_counts = (step_counts - np.nan_to_num(np.rint(tied_counts))).clip(min=1)
            if not self.is_partition and self.max_step_count > 1:
                # Whether a span exists is a token, which is more exact than a low continuous step count.
                has_span = np.isfinite(get_component("end gap")) | np.isfinite(get_component("landmark"))
                is_adjustable = (step_counts > 0) & (time_counts <= _MAX_UNSCALED_COUNT)
                new_counts = np.where(has_span, time_counts.clip(min=2), 1)
                changes = (is_adjustable * (new_counts - time_counts)).astype(np.int64)
                step_counts = (step_counts + changes).clip(max=self.max_step_count)
                time_counts += changes
            time_counts = np.minimum(time_counts, np.minimum(step_counts, 1 + upper_bounds - first_times))
            if axis.landmark is not None:
                is_reachable = (first_times < axis.landmark) & (axis.landmark <= upper_bounds)
                positions = np.where(is_reachable, get_component("landmark"), np.nan)
                passes_landmark = (positions == _INNER_POSITION) & (time_counts > 2) & (last_times > axis.landmark)
                ends_at_landmark = np.isfinite(positions) & ~passes_landmark
                last_times = np.where(ends_at_landmark, axis.landmark, last_times)
            last_times = np.where(time_counts > 1, np.maximum(last_times, first_times + time_counts - 1), first_times)
        return SequencePlans(
            step_counts=step_counts,
            time_counts=time_counts,
            first_times=first_times,
            last_times=last_times,
            lower_bounds=lower_bounds,
            upper_bounds=upper_bounds,
            grid_origins=grid_origins,
            passes_landmark=passes_landmark,
            series_counts=np.minimum(series_counts, step_counts[:, None]),
            series_means=series_means,
        )


def _get_first_time_scale(axis: TimeAxis, bounds: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset and scale of the planned first time: absolute, from the start, or a fraction of the span."""
    lower_bounds, upper_bounds = bounds
    ones = np.ones(len(lower_bounds))
    if axis.has_end and (axis.start_column or axis.kind == "date"):
        return lower_bounds, np.maximum(upper_bounds - lower_bounds, 1)
    return lower_bounds if axis.start_column else 0 * ones, ones


@dataclass
class PlanBuilder:
    """Collects the plan's columns from the real sequences.

    Args:
        spec: The plan so far. `add_aggregates` completes its series.
        real_plans: The real values, with every series' count and mean.
        candidates: The indices of the series that may get aggregates, in order of priority.
    """

    spec: PlanSpec
    real_plans: SequencePlans
    candidates: list[int]
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    null_groups: dict[str, list[str]] = field(default_factory=dict)
    """The columns that are null exactly where the key column is."""

    def add_structure(self, axis: TimeAxis | None) -> None:
        """Add the number of steps, and their span on `axis` if there is one."""
        plans = self.real_plans
        steps_column = self._add_column("steps", np.where(plans.step_counts > 0, plans.step_counts, np.nan))
        if not axis:
            return
        offsets, scales = _get_first_time_scale(axis, (plans.lower_bounds, plans.upper_bounds))
        first_times = (plans.first_times - offsets) / scales
        if axis.landmark is None:
            self._add_column("first time", first_times, steps_column)
        else:  # A token marks the landmark more exactly than a point mass does.
            is_elsewhere = (plans.step_counts > 0) & (plans.first_times != axis.landmark)
            self._add_column("first time", np.where(is_elsewhere, first_times, np.nan))
        if axis.period:
            self._add_column("first phase", (plans.first_times - plans.grid_origins) % axis.period, steps_column)
        if self.spec.max_step_count == 1:
            return
        has_span = plans.time_counts > 1
        gaps = (plans.upper_bounds - plans.last_times) / np.maximum(plans.upper_bounds - plans.first_times, 1)
        if axis.landmark is not None:
            ends_at_landmark = has_span & (plans.last_times == axis.landmark)
            positions = np.select([ends_at_landmark, plans.passes_landmark], [_LAST_POSITION, _INNER_POSITION], np.nan)
            self._add_column("landmark", positions)
            has_span &= ~ends_at_landmark
        self._add_column("end gap", np.where(has_span, gaps, np.nan))
        tied_counts = plans.step_counts - plans.time_counts
        if tied_counts.sum() >= _MIN_TIED_FRACTION * plans.step_counts.sum():
            is_fraction = bool(np.quantile(tied_counts[tied_counts > 0], 0.9) > _MAX_UNSCALED_COUNT)
            self.spec = self.spec.model_copy(update={"is_tied_fraction": is_fraction})
            values = tied_counts / np.maximum(plans.step_counts - 1, 1) if is_fraction else tied_counts
            self._add_column("tied steps", np.where(tied_counts > 0, values, np.nan))

    def add_aggregates(self) -> Iterator[int]:
        """Add the aggregates of one candidate per iteration, and yield the number of new columns."""
        plans = self.real_plans
        counted_indices: list[int] = []
        mean_indices: list[int] = []
        for index in self.candidates:
            column_count = len(self.columns)
            series = self.spec.series[index]
            name = series.feature if len(series.tokens) != 1 else f"{series.feature} {series.tokens[0]}"
            update: dict[str, object] = {}
            null_column = self.spec.get_column_name("steps")
            if series.tokens:
                counts = plans.series_counts[:, index]
                fractions = plans.series_counts / np.maximum(plans.step_counts, 1)[:, None]
                twin = _find_correlated(
                    fractions[plans.step_counts > 0], index, counted_indices, _MAX_COUNT_CORRELATION
                )
                if twin is None:
                    is_fraction = bool(np.quantile(counts[counts > 0], 0.99) > _MAX_UNSCALED_COUNT)
                    values = np.where(counts > 0, fractions[:, index].round(4) if is_fraction else counts, np.nan)
                    null_column = self._add_column(f"{name} count", values)
                    counted_indices.append(index)
                else:
                    is_fraction = self.spec.series[twin].is_fraction
                    null_column = str(self.spec.series[twin].count_column)
                update |= {"count_column": null_column, "is_fraction": is_fraction}
            means = plans.series_means
            has_means = np.isfinite(means[:, index]).any()
            if has_means and _find_correlated(means, index, mean_indices, _MAX_MEAN_CORRELATION) is None:
                update["mean_column"] = self._add_column(f"{name} mean", means[:, index].round(3), null_column)
                mean_indices.append(index)
            all_series = [*self.spec.series[:index], series.model_copy(update=update), *self.spec.series[index + 1 :]]
            self.spec = self.spec.model_copy(update={"series": all_series})
            yield len(self.columns) - column_count

    def detect_coverage(self) -> None:
        """Set `PlanSpec.covers_steps` and `PlanSpec.is_partition` from the sum of the planned counts."""
        counted = self.spec.counted_series
        has_steps = self.real_plans.step_counts > 0
        surplus = (self.real_plans.series_counts[:, counted].sum(1) - self.real_plans.step_counts)[has_steps]
        has_fractions = any(self.spec.series[index].is_fraction for index in counted)
        update = {
            "covers_steps": bool(np.mean(surplus >= 0) >= _MIN_PARTITION_FRACTION) and not self.spec.is_long,
            "is_partition": bool(np.mean(surplus == 0) >= _MIN_PARTITION_FRACTION) and not has_fractions,
        }
        self.spec = self.spec.model_copy(update=update)

    def _add_column(self, component: str, values: np.ndarray, null_column: str | None = None) -> str:
        name = self.spec.get_column_name(component)
        if null_column:
            values = np.where(np.isnan(self.columns[null_column]), np.nan, np.nan_to_num(values))
            self.null_groups.setdefault(null_column, []).append(name)
        self.columns[name] = values.round(_FRACTION_DECIMALS)
        return name


def allocate_aggregates(builders: Sequence[PlanBuilder], person_count: int) -> None:
    """Add aggregates to the `builders` of one parent in turn, within the budget for its `person_count` persons."""
    budget = min(MAX_AGGREGATE_COUNT, AGGREGATE_BUDGET_FACTOR * math.sqrt(person_count))
    for column_counts in zip_longest(*(builder.add_aggregates() for builder in builders), fillvalue=0):
        budget -= sum(column_counts)
        if budget <= 0:
            break
    for builder in builders:
        builder.detect_coverage()


def _find_correlated(matrix: np.ndarray, column: int, other_columns: list[int], threshold: float) -> int | None:
    """Return the first of `other_columns` whose correlation with `column` of `matrix` exceeds `threshold`."""
    for other_column in other_columns:
        pairs = matrix[:, [column, other_column]]
        pairs = pairs[np.isfinite(pairs).all(1)]
        if len(pairs) > 2 and np.array_equal(pairs[:, 0], pairs[:, 1]):
            return other_column
        if len(pairs) > 2 and pairs.std(0).all() and np.corrcoef(pairs.T)[0, 1] > threshold:
            return other_column
    return None
