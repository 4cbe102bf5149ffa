"""Decimal rounding that is correct at any magnitude."""

import math

import numpy as np

_MAX_EXACT_EXPONENT = 22
"""The largest power of ten that float64 holds exactly."""
_MAX_EXPONENT = 308
"""The largest decimal exponent of a finite float64."""

_SUM_DECIMALS = 9
_TINY_SUM_SIGNIFICANT_DIGITS = 12
_MIN_MODERATE_MAGNITUDE = 1e-6
_MAX_MODERATE_MAGNITUDE = 1e15


def get_exponent(number: float) -> int:
    """Return the decimal exponent of `number`, or 0 for zero."""
    return math.floor(math.log10(abs(number))) if number else 0


def get_decimal_range(max_magnitude: float, typical_magnitude: float, significant_digits: int) -> range:
    """Return the decimal counts to which a column can be rounded, from coarsest to finest.

    Args:
        max_magnitude: The column's largest magnitude. The range starts one position above its first digit.
        typical_magnitude: A typical magnitude. The range ends at its last significant digit.
        significant_digits: The number of significant digits of `typical_magnitude`.
    """
    stop = min(significant_digits - get_exponent(typical_magnitude), _MAX_EXPONENT + 1)
    return range(min(-get_exponent(max_magnitude) - 1, stop - 1), stop)


def round_decimals(numbers: np.ndarray, decimals: int) -> np.ndarray:
    """Return `numbers` rounded to `decimals`. `np.round` is used only where 10**decimals is exact in float64."""
    if abs(decimals) <= _MAX_EXACT_EXPONENT:
        return np.round(numbers, decimals)
    return np.array([round(number, decimals) for number in numbers.tolist()])


def compute_rounded_sum(*terms: np.ndarray) -> np.ndarray:
    """Return the elementwise sum of `terms`, each of shape (row_count,), rounded to remove floating-point error.

    A sum is rounded to 9 decimals, or to 12 significant digits if its terms are below 1e-6. From 1e15 it is unrounded.
    """
    total = np.sum(terms, axis=0)
    magnitudes = np.abs(terms).max(axis=0)
    is_moderate = (magnitudes >= _MIN_MODERATE_MAGNITUDE) & (magnitudes < _MAX_MODERATE_MAGNITUDE)
    total[is_moderate] = total[is_moderate].round(_SUM_DECIMALS)
    for index in np.flatnonzero((magnitudes > 0) & (magnitudes < _MIN_MODERATE_MAGNITUDE)):
        decimals = _TINY_SUM_SIGNIFICANT_DIGITS - 1 - get_exponent(magnitudes[index])
        total[index] = round(float(total[index]), decimals)
    return total
