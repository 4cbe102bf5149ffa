"""Detect sentinel dates, such as 9999-12-31, which encode a missing value."""

from datetime import date

import numpy as np

from scoehr.schema.column_types.missing_codes import MIN_SENTINEL_ROW_COUNT

DateRange = tuple[date, date]

_EPOCH_DATES = ("1899-12-30", "1899-12-31", "1900-01-01", "1901-01-01", "1904-01-01", "1960-01-01", "1970-01-01")
"""The dates that common software writes for the value 0. They can lie among real dates, such as dates of birth."""
_DAYS_PER_YEAR = 365
_MIN_DISTINCT_DAY_COUNT = 3
_SPIKE_FREQUENCY_RATIO = 3
"""A date is a frequency spike if it has this many times the rows of an ordinary date."""
_MIN_SEPARATION_DAYS = 5 * _DAYS_PER_YEAR
_MIN_SEPARATION_IQR_RATIO = 0.2
_IMPLAUSIBLE_DISTANCE_DAYS = 50 * _DAYS_PER_YEAR
_IMPLAUSIBLE_DISTANCE_IQR_RATIO = 2
_MAX_SENTINEL_COUNT = 5
"""More distinct dates than this are a cluster of real dates, such as births shifted by de-identification."""
_MIN_SENTINEL_ROW_FRACTION = 0.8


def find_sentinel_dates(days: np.ndarray, row_counts: np.ndarray) -> list[date | DateRange]:
    """Return the sentinel dates of a column, and the ranges that contain them.

    A distant date may be one patient's own, so only a range that starts in a round year is returned for it.

    Args:
        days: The column's sorted distinct dates, in days since 1970, shape (day_count,).
        row_counts: The number of rows that have each date, shape (day_count,).
    """
    if len(days) < _MIN_DISTINCT_DAY_COUNT:
        return []
    sentinels: list[date | DateRange] = []
    is_ordinary = np.ones(len(days), bool)
    is_spike = row_counts >= _SPIKE_FREQUENCY_RATIO * np.median(row_counts)
    early_count = _count_distant_days(-days[::-1], row_counts[::-1], is_spike[::-1])
    if early_count:
        boundary_year = _find_round_year(days[early_count - 1], days[early_count])
        sentinels.append((date.min, date(boundary_year - 1, 12, 31)))
        is_ordinary[:early_count] = False
    late_count = _count_distant_days(days, row_counts, is_spike)
    if late_count:
        boundary_year = _find_round_year(days[-late_count - 1], days[-late_count])
        sentinels.append((date(boundary_year, 1, 1), date.max))
        is_ordinary[-late_count:] = False
    is_epoch = is_ordinary & np.isin(days, np.array(_EPOCH_DATES, "datetime64[D]").astype(np.int64))
    max_ordinary_row_count = row_counts[is_ordinary & ~is_epoch].max(initial=0)
    threshold = max(MIN_SENTINEL_ROW_COUNT, _SPIKE_FREQUENCY_RATIO * max_ordinary_row_count)
    return [*sentinels, *days[is_epoch & (row_counts >= threshold)].astype("datetime64[D]").tolist()]


def _count_distant_days(days: np.ndarray, row_counts: np.ndarray, is_spike: np.ndarray) -> int:
    """Return the length of the suffix of the ascending `days` that is years from the others and mostly repeated."""
    interquartile_range = np.quantile(days, 0.75, method="lower") - np.quantile(days, 0.25, method="higher")
    min_separation = max(_MIN_SEPARATION_DAYS, _MIN_SEPARATION_IQR_RATIO * interquartile_range)
    implausible_distance = max(_IMPLAUSIBLE_DISTANCE_DAYS, _IMPLAUSIBLE_DISTANCE_IQR_RATIO * interquartile_range)
    break_indices = np.flatnonzero(np.diff(days) > min_separation)
    median_index = (len(days) - 1) // 2
    for start in break_indices[break_indices >= median_index] + 1:
        is_implausible = days[start:] - days[start - 1] > implausible_distance
        is_sentinel = (row_counts[start:] >= MIN_SENTINEL_ROW_COUNT) & (is_spike[start:] | is_implausible)
        is_dominant = row_counts[start:][is_sentinel].sum() >= _MIN_SENTINEL_ROW_FRACTION * row_counts[start:].sum()
        if is_dominant and np.count_nonzero(is_sentinel) <= _MAX_SENTINEL_COUNT:
            return int(len(days) - start)
    return 0


def _find_round_year(earlier_day: int, later_day: int) -> int:
    """Return the year with the most trailing zeros that starts between two days. Ties go to the most central year."""
    bounds = np.array([earlier_day, later_day]).astype("datetime64[D]")
    first_year, last_year = bounds.astype("datetime64[Y]").astype(int) + 1970

    def compute_sort_key(year: int) -> tuple[int, int]:
        trailing_zero_count = len(str(year)) - len(str(year).rstrip("0"))
        return -trailing_zero_count, abs(2 * year - first_year - last_year)

    return min(range(first_year + 1, min(last_year, date.max.year) + 1), key=compute_sort_key)
