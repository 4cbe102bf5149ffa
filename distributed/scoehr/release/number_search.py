"""A Poisson test of whether real numbers occur among candidate numbers more often than by chance."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.stats import poisson

MIN_MAGNITUDE = 10_000
"""In grid steps. A number of fewer than five digits is as likely to be an age or a count."""
WINDOW_RADIUS_STEPS = 500
"""The radius, in grid steps, of the window in which the local density of real numbers is estimated."""
MAX_P_VALUE = 1e-4
MIN_OBSERVED_TO_EXPECTED_RATIO = 3
MIN_MATCHED_FRACTION = 0.05
"""Applies to a column that may be a measurement, whose values are less uniform than the null hypothesis assumes."""
MIN_MEASUREMENT_MATCH_COUNT = 5
"""The minimum number of matches for such a column."""

_MAX_DECIMAL_COUNT = 12
_MIN_GRID_POINT_COUNT = 20
"""The minimum number of values from which a grid's spacing or density is estimated."""
_MIN_CONSECUTIVE_DENSITY = 0.9
"""Integers with a higher density are treated as consecutive identifiers."""
_MAX_BASELINE_DENSITY = 1e-2
"""The cap on the global density, where it serves as a lower bound on the local density."""
_MODELED_ROUND_STEPS = 5
_UNMODELED_ROUND_STEPS = 1_000


@dataclass(frozen=True)
class NumberSet:
    """The distinctive numbers of one real column."""

    numbers: np.ndarray
    """Sorted and distinct, shape (number_count,)."""
    grid_spacing: float
    """The spacing of the grid on which the numbers lie."""
    is_modeled: bool
    """Whether the model learns the column, so that generated numbers can equal real ones."""

    @classmethod
    def from_numbers(cls, numbers: np.ndarray, is_modeled: bool) -> Self | None:
        """Build the set, or return None if no number has enough digits to be distinctive.

        Args:
            numbers: The column's numbers without NaN, shape (value_count,).
            is_modeled: Whether the model learns the column.
        """
        if not len(numbers):
            return None
        decimal_count = next(
            (digits for digits in range(_MAX_DECIMAL_COUNT) if np.all(np.round(numbers, digits) == numbers)),
            _MAX_DECIMAL_COUNT,
        )
        grid_spacing = 10.0**-decimal_count
        if not decimal_count and len(numbers) >= _MIN_GRID_POINT_COUNT:
            grid_spacing = float(np.gcd.reduce(numbers.astype(np.int64))) or 1.0
        numbers = np.unique(numbers[np.abs(numbers) >= MIN_MAGNITUDE * grid_spacing])
        return cls(numbers, grid_spacing, is_modeled) if len(numbers) else None

    @property
    def density(self) -> float:
        """The fraction of the grid points between the smallest and the largest number that are in the set."""
        return len(self.numbers) / max(np.ptp(self.numbers) / self.grid_spacing + 1, _MIN_GRID_POINT_COUNT)

    def find_matches(self, candidates: np.ndarray, is_same_column: bool) -> np.ndarray:
        """Return the candidates that are in the set, or an empty array if their count is not significant.

        Args:
            candidates: Distinct numbers from one synthetic column or one document, shape (candidate_count,).
            is_same_column: Whether the candidates can have been generated from this set's own column.
        """
        # Round numbers are ignored: they occur as settings and bounds, and in measurements through digit preference.
        round_steps = _MODELED_ROUND_STEPS if self.is_modeled else _UNMODELED_ROUND_STEPS
        steps = candidates / self.grid_spacing
        is_on_grid = np.isclose(steps, np.round(steps), rtol=1e-14, atol=1e-6)
        candidates = candidates[is_on_grid & (np.round(steps) % round_steps != 0)]
        is_match = np.isin(candidates, self.numbers)
        matches = candidates[is_match]

        min_match_count = 1.0
        if self.is_modeled or self.grid_spacing < 1:  # the column may be a measurement
            min_match_count = max(MIN_MEASUREMENT_MATCH_COUNT, MIN_MATCHED_FRACTION * len(self.numbers))
        if len(matches) < min_match_count:
            return matches[:0]
        if self.is_modeled and is_same_column and self.grid_spacing == 1 and self.density > _MIN_CONSECUTIVE_DENSITY:
            return matches  # consecutive identifiers: every generated number is a real one

        expected_count = self._compute_expected_match_count(candidates, is_match)
        is_significant = poisson.sf(len(matches) - 1, expected_count) < MAX_P_VALUE
        if is_significant and len(matches) >= MIN_OBSERVED_TO_EXPECTED_RATIO * expected_count:
            return matches
        return matches[:0]

    def _compute_expected_match_count(self, candidates: np.ndarray, is_match: np.ndarray) -> float:
        """Return the expected match count under the null hypothesis, from leave-one-out local densities."""
        radius = WINDOW_RADIUS_STEPS * self.grid_spacing
        starts, ends = np.searchsorted(self.numbers, [candidates - radius, candidates + radius])
        local_densities = (ends - starts - is_match) / (2 * WINDOW_RADIUS_STEPS)
        is_in_range = (self.numbers[0] <= candidates) & (candidates <= self.numbers[-1])
        return float(np.maximum(local_densities, is_in_range * min(self.density, _MAX_BASELINE_DENSITY)).sum())
