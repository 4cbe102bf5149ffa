"""Detect numbers that encode a missing value, such as 999 or -1."""

import numpy as np

MIN_SENTINEL_ROW_COUNT = 5
_MAX_DISCRETE_CARDINALITY = 12
"""A column with at most this many values is modeled without interpolation, and -7 in it may be a real study day."""

_POSITIVE_CODES = [
    *(10**width - offset for width in range(2, 10) for offset in (1, 2, 3, 4)),  # 99, 998, 9997
    *(int(digit * width) for digit in "678" for width in range(2, 10)),  # 77, 888
    *(float(f"{'9' * width}.{'9' * decimals}") for width in range(1, 6) for decimals in (1, 2, 3)),  # 99.9
]
MISSING_CODES = frozenset([*_POSITIVE_CODES, *(-code for code in _POSITIVE_CODES), *range(-9, 0)])
"""The conventional codes. Only these are ever inferred, so the schema holds no patient's own value."""


def find_missing_codes(numbers: np.ndarray, row_counts: np.ndarray) -> list[float]:
    """Return those of `MISSING_CODES` that repeat and lie far outside the other `numbers`.

    Args:
        numbers: A column's distinct numbers, shape (value_count,).
        row_counts: The number of rows that have each number, shape (value_count,).
    """
    is_candidate = np.isin(numbers, list(MISSING_CODES))
    ordinary_numbers = numbers[~is_candidate]
    if len(ordinary_numbers) <= _MAX_DISCRETE_CARDINALITY:
        return []
    # Quantiles, because an outlier must not mask a code.
    low = np.quantile(ordinary_numbers, 0.01, method="lower")
    high = np.quantile(ordinary_numbers, 0.99, method="higher")
    margin = max((high - low) / 2, 1)
    is_far_above = _is_beyond_margin(numbers, is_candidate, high, margin)
    is_far_below = _is_beyond_margin(-numbers, is_candidate, -low, margin)
    is_far = is_far_above | is_far_below
    negatives = numbers[numbers < 0]
    if len(negatives) and ordinary_numbers.min() >= 0:
        # An integer scale that runs through zero, such as -5 to 4, has no codes.
        is_integer_scale = not np.any(ordinary_numbers % 1) and ordinary_numbers.min() - negatives.max() <= 1
        is_far |= (numbers < 0) & (not is_integer_scale)
    return sorted(numbers[is_candidate & is_far & (row_counts >= MIN_SENTINEL_ROW_COUNT)].tolist())


def _is_beyond_margin(numbers: np.ndarray, is_candidate: np.ndarray, upper_bound: float, margin: float) -> np.ndarray:
    """Return the mask of the `numbers` that lie above `upper_bound`, beyond an empty interval wider than `margin`.

    The interval is measured between consecutive candidates, because values such as 96 to 99 may continue a scale.
    """
    ascending = np.append(upper_bound, np.sort(numbers[is_candidate & (numbers > upper_bound)]))
    return numbers >= ascending[1:][np.diff(ascending) > margin].min(initial=np.inf)
