"""Compare each numeric series over time: its mean trajectory, and the correlation between successive values."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pandas as pd

from scoehr.metrics.database.context import DatabaseContext
from scoehr.metrics.database.linked_database import TIME_UNITS, LinkedDatabase
from scoehr.metrics.database.series import SeriesSpec
from scoehr.schema_inference.relations.key_columns import NO_ROW

TIME_BIN_COUNT = 8
MIN_PERSONS_PER_K = 4
"""A statistic needs this multiple of k people, because the k most extreme ones on each side are clipped."""
_VALUE_DIGIT_COUNT = 4
_TIME_DIGIT_COUNT = 2


@dataclass(frozen=True)
class _Timeline:
    """The time, series and person of each row of a child table."""

    times: np.ndarray
    series_ids: np.ndarray
    person_ids: np.ndarray

    @classmethod
    def from_database(cls, database: LinkedDatabase, table_name: str) -> "_Timeline":
        time_spec = database.schema.tables[table_name].time
        times = database.get_relative_times(table_name)
        series_ids = database.get_series_ids(table_name)
        if time_spec and time_spec.kind == "date" and not time_spec.start:
            times = times - pd.Series(times).groupby(series_ids).transform("min").to_numpy()
        return cls(times, series_ids, database.get_person_ids(table_name))

    def read_observations(self, series: SeriesSpec, database: LinkedDatabase) -> pd.DataFrame:
        """Return the `time`, `value`, `series` and `person` of each value of `series`, sorted by series and time."""
        rows, values = series.read_values(database)
        observations = pd.DataFrame(
            {
                "time": self.times[rows],
                "value": values,
                "series": self.series_ids[rows],
                "person": self.person_ids[rows],
            }
        )
        is_usable = observations["time"].notna() & (observations["person"] != NO_ROW) & np.isfinite(values)
        return observations[is_usable].sort_values(["series", "time"], kind="stable", ignore_index=True)


def compare_trajectories(context: DatabaseContext) -> list[dict[str, Any]]:
    """Return the trajectory and autocorrelations of each summarized series of `context` that has a time.

    A statistic of too few people is None.
    """
    k = context.min_person_count
    entries = []
    for table_name in context.child_tables:
        table_schema = context.schema.tables[table_name]
        all_series = context.feature_specs[table_name].series
        if not table_schema.time or table_schema.one_to_one or not all_series:
            continue
        timelines = {
            group: _Timeline.from_database(database, table_name) for group, database in context.databases.items()
        }
        for series in all_series:
            observations = {
                group: timelines[group].read_observations(series, database)
                for group, database in context.databases.items()
            }
            train = observations["train"]
            if train["person"].nunique() < MIN_PERSONS_PER_K * k:
                continue
            bin_edges = np.unique(np.quantile(train["time"], np.arange(1, TIME_BIN_COUNT) / TIME_BIN_COUNT))
            bin_times = _average_by_time_bin(train, "time", bin_edges, k)[0]
            is_shown = ~np.isnan(bin_times)
            sorted_values = np.sort(train["value"])
            entry: dict[str, Any] = {
                "name": series.name,
                "time_title": _describe_time_axis(context, table_name),
                "times": _round_significant(bin_times[is_shown], _TIME_DIGIT_COUNT),
            }
            for group, frame in observations.items():
                means, deviations = _average_by_time_bin(frame, "value", bin_edges, k)
                entry[group] = {
                    "means": _round_significant(means[is_shown], _VALUE_DIGIT_COUNT),
                    "deviations": _round_significant(deviations[is_shown], _VALUE_DIGIT_COUNT),
                    **_compute_autocorrelations(frame, sorted_values, k),
                }
            entries.append(entry)
    return entries


def _describe_time_axis(context: DatabaseContext, table_name: str) -> str:
    time_spec = context.schema.tables[table_name].time
    assert time_spec
    unit = TIME_UNITS[str(time_spec.kind)][0] or time_spec.column
    if time_spec.start:
        return f"{unit} since {time_spec.start}"
    return f"{unit} since the first row" if time_spec.kind == "date" else unit


def _round_significant(values: np.ndarray, digit_count: int) -> list[float]:
    return [float(f"{value:.{digit_count}g}") for value in values.tolist()]


def _average_by_time_bin(observations: pd.DataFrame, column_name: str, bin_edges: np.ndarray, k: int) -> np.ndarray:
    """Return the winsorized mean and SD of the people's means in each bin, or NaN, shape (2, bin_count)."""
    statistics = np.full((2, len(bin_edges) + 1), np.nan)
    bin_indices = np.searchsorted(bin_edges, observations["time"], "left")
    person_means = observations[column_name].groupby([bin_indices, observations["person"]]).mean()
    for bin_index, bin_means in person_means.groupby(level=0):
        means = np.sort(bin_means)
        if len(means) >= MIN_PERSONS_PER_K * k:
            means = means.clip(means[k - 1], means[-k])
            statistics[:, cast("int", bin_index)] = (means.mean(), (means - means[0]).std())
    return statistics


def _compute_autocorrelations(observations: pd.DataFrame, sorted_values: np.ndarray, k: int) -> dict[str, float | None]:
    """Return the lag-1 correlation of the ranks among `sorted_values`, and of their deviations from a series' mean."""
    rank_sums = sum(np.searchsorted(sorted_values, observations["value"], side) for side in ("left", "right"))
    ranks = pd.Series(rank_sums, dtype=float)
    series_ids = observations["series"].to_numpy()
    is_pair = series_ids[1:] == series_ids[:-1]
    has_enough_persons = observations["person"].iloc[1:][is_pair].nunique() >= MIN_PERSONS_PER_K * k
    correlations: dict[str, float | None] = {}
    for name, series in (("autocorrelation", ranks), ("within", ranks - ranks.groupby(series_ids).transform("mean"))):
        earlier = series.to_numpy()[:-1][is_pair]
        later = series.to_numpy()[1:][is_pair]
        is_defined = has_enough_persons and np.ptp(earlier) > 0 and np.ptp(later) > 0
        correlations[name] = round(float(np.corrcoef(earlier, later)[0, 1]), 3) if is_defined else None
    return correlations
