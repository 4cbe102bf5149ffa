"""Compute the bounds to which extreme numbers are clipped (top and bottom coding), without disclosing a rare value."""

import math

import numpy as np

from scoehr.common.quantization_grid import QuantizationGrid
from scoehr.common.rounding import get_decimal_range
from scoehr.privacy.frequency_table import FrequencyTable

_MAX_SIGNIFICANT_DIGITS = 16


def compute_clip_bounds(frequencies: FrequencyTable, k: int) -> tuple[float, float] | None:
    """Return bounds for the numbers in `frequencies` that at least `k` patients reach in each tail.

    Returns None if too few patients have a number for such a range to exist.
    """
    ascending_indices = np.arange(len(frequencies.numbers))
    if not frequencies.has_minimum_patients(ascending_indices, k):
        return None
    lower_bound = _compute_tail_bound(frequencies, ascending_indices, k, 1)
    upper_bound = -_compute_tail_bound(frequencies, ascending_indices[::-1], k, -1)
    if lower_bound > upper_bound:  # with fewer than about 2k patients, the two tails overlap
        common_numbers = frequencies.numbers[frequencies.count_patients_per_value()[ascending_indices] >= k]
        return (float(common_numbers[0]), float(common_numbers[-1])) if len(common_numbers) else None
    return lower_bound, upper_bound


def compute_rounded_median(frequencies: FrequencyTable, k: int) -> float:
    """Return a number near the median of `frequencies`, rounded like a clip bound for the threshold `k`.

    The exact median is one patient's value.
    """
    number_count = len(frequencies.numbers)
    row_counts = frequencies.row_counts[:number_count]
    median_index = np.searchsorted(np.cumsum(row_counts), row_counts.sum() / 2)
    return _compute_tail_bound(frequencies, np.arange(median_index, number_count), k, 1)


def _compute_tail_bound(frequencies: FrequencyTable, value_indices: np.ndarray, k: int, sign: int) -> float:
    """Return the bound of one tail, multiplied by `sign`.

    The bound is the k-th most extreme patient's value if k patients have that value. Otherwise it is the number with
    the minimum precision between that value and the 2k-th patient's.

    Args:
        frequencies: The value counts of the column.
        value_indices: Indices of numbers, from the most extreme inward.
        k: The minimum number of distinct patients.
        sign: 1 for the lower tail and -1 for the upper tail.
    """
    last_index = len(value_indices) - 1

    def find_prefix_end(patient_count: int) -> int:
        """Return the last index of the shortest prefix of `value_indices` that has `patient_count` patients."""
        for index in range(len(value_indices)):
            if frequencies.has_minimum_patients(value_indices[: index + 1], patient_count):
                return index
        return last_index

    values = sign * frequencies.numbers[value_indices]
    is_common = frequencies.count_patients_per_value()[value_indices] >= k
    outer_index = find_prefix_end(k)
    if is_common[outer_index]:
        return float(values[outer_index])
    inner_index = min(max(find_prefix_end(2 * k), outer_index + 1), last_index)
    if is_common[outer_index:inner_index].any():
        inner_index = outer_index + int(is_common[outer_index:inner_index].argmax())
    outer_value = float(values[outer_index])
    inner_value = float(values[inner_index])
    max_magnitude = max(abs(outer_value), abs(inner_value))
    for decimals in get_decimal_range(max_magnitude, outer_value or inner_value, _MAX_SIGNIFICANT_DIGITS):
        bound = round(math.floor(outer_value * 10.0**decimals + 1 + 1e-9) / 10.0**decimals, decimals)
        if outer_value < bound <= inner_value:
            if grid := QuantizationGrid.detect_grid(frequencies.numbers):
                round_inward = np.ceil if sign > 0 else np.floor
                bound = sign * float(grid.snap_values(np.array([sign * bound]), round_inward)[0])
            return min(bound, inner_value)
    return inner_value
