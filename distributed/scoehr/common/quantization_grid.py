"""Detect and apply the quantization grid of a numeric column, such as doses in steps of 2.5."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Self

import numpy as np
from pydantic import PositiveFloat

from scoehr.common.frozen_model import FrozenModel

_MIN_DISTINCT_VALUE_COUNT = 8
_MAX_TESTED_VALUE_COUNT = 2_000
_MIN_ALIGNED_FRACTION = 0.95
_MAX_DIVISOR = 10
_MAX_DENOMINATOR = 1_000
_ALIGNMENT_TOLERANCE = 1e-4
"""The distance from a grid point, in steps, within which a value is aligned."""
_MIN_RELATIVE_DIFFERENCE = 1e-11
"""A smaller difference, relative to the largest value, is indistinguishable from float64 rounding error."""


class QuantizationGrid(FrozenModel):
    """The values `offset + n * step_size`, for integer n."""

    step_size: PositiveFloat
    offset: float = 0.0

    @classmethod
    def detect_grid(cls, numbers: np.ndarray) -> Self | None:
        """Find the grid whose step is the modal difference between consecutive values, or a unit fraction of it.

        Args:
            numbers: A column's sorted distinct numbers, shape (value_count,).

        Returns:
            The grid, or None if there is none or if it is equivalent to decimal rounding.
        """
        if len(numbers) < _MIN_DISTINCT_VALUE_COUNT:
            return None
        differences = np.diff(numbers[:_MAX_TESTED_VALUE_COUNT])
        mantissas, exponents = np.frexp(differences)
        rounded_differences = np.ldexp(mantissas.round(7), exponents)
        _, first_indices, counts = np.unique(rounded_differences, return_index=True, return_counts=True)
        modal_index = first_indices[counts.argmax()]
        modal_difference = float(differences[modal_index])
        tested_numbers = numbers[:: 1 + len(numbers) // _MAX_TESTED_VALUE_COUNT]
        if counts.max() == 1 or modal_difference < _MIN_RELATIVE_DIFFERENCE * np.abs(tested_numbers).max():
            return None
        for divisor in range(1, _MAX_DIVISOR + 1):
            step_size = _simplify_number(modal_difference / divisor)
            phase = round(numbers[modal_index] / step_size, 6) % 1
            grid = cls(step_size=step_size, offset=_simplify_number(phase * step_size))
            is_aligned = np.abs(grid.snap_values(tested_numbers) - tested_numbers) <= _ALIGNMENT_TOLERANCE * step_size
            if np.mean(is_aligned) >= _MIN_ALIGNED_FRACTION:
                is_decimal_rounding = not phase and math.isclose(step_size, 10.0 ** round(math.log10(step_size)))
                return None if is_decimal_rounding else grid
        return None

    def snap_values(self, numbers: np.ndarray, rounding: Callable[[np.ndarray], np.ndarray] = np.rint) -> np.ndarray:
        """Return `numbers` rounded to grid points by the function `rounding`, such as `np.floor`."""
        step_counts = rounding(((numbers - self.offset) / self.step_size).round(6))
        distinct_step_counts, value_indices = np.unique(step_counts, return_inverse=True)
        grid_points = self.offset + distinct_step_counts * self.step_size
        # 15 significant digits remove the error of the product: 3 * 0.05 is 0.15000000000000002.
        return np.array([float(f"{point:.15g}") for point in grid_points])[value_indices]


def _simplify_number(number: float) -> float:
    """Return the small fraction, such as 1/12, or else the decimal that equals `number` up to rounding error."""
    fraction = float(Fraction(number).limit_denominator(_MAX_DENOMINATOR))
    return fraction if math.isclose(fraction, number, rel_tol=1e-7) else float(f"{number:.9g}")
