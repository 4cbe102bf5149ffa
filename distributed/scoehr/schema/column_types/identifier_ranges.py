"""Integer ranges that contain no real identifier.

Every bound has one significant digit, so a stored range discloses no real value.
"""

import itertools

import numpy as np
import pyarrow as pa

from scoehr.common.parsed_column import get_value_dtype

EXACT_INTEGER_LIMIT = 10**15
"""Integers below this are exact in a double and in a spreadsheet cell, which keeps 15 digits."""

_ROUND_NUMBERS = np.array(
    [*(digit * 10**exponent for exponent in range(15) for digit in range(1, 10)), EXACT_INTEGER_LIMIT]
)
"""The positive integers with one significant digit, up to `EXACT_INTEGER_LIMIT`."""


def get_exact_integer_limit(dtype: pa.DataType) -> int:
    """Return the exclusive upper bound of the integers that both `dtype` and a spreadsheet hold exactly."""
    dtype = get_value_dtype(dtype)
    limit = EXACT_INTEGER_LIMIT
    if pa.types.is_integer(dtype):
        limit = int(np.iinfo(dtype.to_pandas_dtype()).max) + 1
    elif pa.types.is_floating(dtype):
        limit = 2 ** (np.finfo(dtype.to_pandas_dtype()).nmant + 1)
    elif pa.types.is_decimal(dtype):
        limit = 10 ** (dtype.precision - dtype.scale)
    return min(limit, EXACT_INTEGER_LIMIT)


def compute_round_bound(numbers: np.ndarray) -> int:
    """Return the smallest positive number with one significant digit that exceeds all `numbers`."""
    largest = int(np.nanmax(numbers, initial=0) * (1 + 1e-12))  # floats round large integers down
    step = 10 ** (len(str(largest)) - 1)
    return (largest // step + 1) * step


def find_unused_range(numbers: np.ndarray, candidates: range) -> range:
    """Return the longest subrange of `candidates` that has round bounds and contains none of `numbers`.

    The result is empty if there is no such subrange.
    """
    bounds = _ROUND_NUMBERS[(candidates.start <= _ROUND_NUMBERS) & (candidates.stop >= _ROUND_NUMBERS)]
    is_interval_used = np.diff(np.searchsorted(np.sort(numbers), bounds)) > 0
    longest_range = range(0)
    for is_used, run in itertools.groupby(range(len(is_interval_used)), is_interval_used.__getitem__):
        interval_indices = list(run)
        if not is_used:
            unused_range = range(bounds[interval_indices[0]], bounds[interval_indices[-1] + 1])
            longest_range = max(longest_range, unused_range, key=len)
    return longest_range
