"""The quantile function of a numeric feature, built only from statistics of at least k patients."""

import math
from functools import cached_property
from typing import Self

import numpy as np

from scoehr.common.frozen_model import FrozenModel
from scoehr.common.quantization_grid import QuantizationGrid
from scoehr.common.rounding import get_decimal_range, round_decimals
from scoehr.privacy.frequency_table import FrequencyTable

MAX_KNOT_COUNT = 256
_SIGNIFICANT_DIGITS = 13
_RELATIVE_TOLERANCE = 1e-13
_MIN_EXACT_FRACTION = 0.8


class QuantileFunction(FrozenModel):
    """A mixture of point masses, at the values that k patients have, and a piecewise-linear CDF for all other values.

    Point masses capture zero inflation, heaping and the common grid. The other values are microaggregated into knots,
    and a value between knots is rounded to the precision of the nearest knot's group.
    """

    point_masses: list[float]
    point_mass_probabilities: list[float]
    knots: list[float]
    """The means of consecutive groups of the other values. Each group has at least k patients."""
    knot_probabilities: list[float]
    knot_decimals: list[int]
    """The number of decimals to which each group's values were recorded, negative for tens and above."""
    quantization_grid: QuantizationGrid | None = None
    """The column's fixed increment, to which values between knots are snapped."""

    @classmethod
    def from_frequency_table(cls, frequencies: FrequencyTable, k: int) -> Self:
        """Fit the numbers in `frequencies`, with a point mass at each one that at least `k` patients have."""
        numbers = frequencies.numbers
        row_counts = frequencies.row_counts[: len(numbers)].astype(float)
        patient_counts = frequencies.count_patients_per_value()[: len(numbers)]
        is_common = patient_counts >= k
        rare_indices = np.flatnonzero(~is_common)
        groups = frequencies.partition_values(rare_indices, k, row_counts[rare_indices].sum() / MAX_KNOT_COUNT)
        if not groups and not is_common.any():  # possible only without clipping, which would have left no numbers
            groups = [rare_indices]
        total_row_count = row_counts[is_common].sum() + sum(row_counts[group].sum() for group in groups)
        # Values are weighted by patients, so that one patient's many rows cannot dominate the mean of a group.
        weights = np.minimum(row_counts, patient_counts)
        quantile_function = cls(
            point_masses=numbers[is_common].tolist(),
            point_mass_probabilities=(row_counts[is_common] / total_row_count).tolist(),
            knots=[float(np.average(numbers[group], weights=weights[group])) for group in groups],
            knot_probabilities=[row_counts[group].sum() / total_row_count for group in groups],
            knot_decimals=[_infer_decimal_precision(numbers[group], row_counts[group]) for group in groups],
            quantization_grid=QuantizationGrid.detect_grid(numbers) if groups else None,
        )
        return quantile_function._truncate_tails()

    def _truncate_tails(self) -> Self:
        """Return a copy with no mass between an outermost knot and a distant point mass, such as a missing code.

        Half of a knot's probability is spread toward the next point. An adjacent zero-probability knot prevents that.
        """
        if not self.knots:
            return self
        points = np.union1d(self.point_masses, self.knots)
        entries = list(zip(self.knots, self.knot_probabilities, self.knot_decimals, strict=True))
        for direction, (knot, _, decimals) in ((-1, entries[0]), (1, entries[-1])):
            distances = direction * (points - knot)
            if np.any(distances > 0) and distances[distances > 0].min() > -distances.min():
                entries.append((math.nextafter(knot, direction * math.inf), 0.0, decimals))
        knots, probabilities, knot_decimals = map(list, zip(*sorted(entries), strict=True))
        return self.model_copy(
            update={"knots": knots, "knot_probabilities": probabilities, "knot_decimals": knot_decimals}
        )

    @cached_property
    def _cdf_breakpoints(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The sorted points x, the left limits P(X < x), and the right limits P(X <= x) of the CDF."""
        points = np.union1d(self.point_masses, self.knots)
        jumps = np.zeros(len(points))
        jumps[np.searchsorted(points, self.point_masses)] = self.point_mass_probabilities
        continuous_cdf = np.zeros(len(points))
        if self.knots:
            probabilities = np.array(self.knot_probabilities)
            continuous_cdf = np.interp(points, self.knots, np.cumsum(probabilities) - probabilities / 2)
            continuous_cdf[points < self.knots[0]] = 0
            continuous_cdf[points > self.knots[-1]] = probabilities.sum()
        left_cdf = continuous_cdf + np.cumsum(jumps) - jumps
        return points, left_cdf, left_cdf + jumps

    def compute_interpolation_points(self) -> tuple[np.ndarray, np.ndarray]:
        """Return ascending quantiles and their numbers, which define an invertible piecewise-linear approximation.

        Its inverse maps a number to a quantile of the nearest point mass.
        """
        points, left_cdf, right_cdf = self._cdf_breakpoints
        quantiles, numbers = np.empty((2, 2 * len(points) - 1))
        quantiles[::2] = (left_cdf + right_cdf) / 2
        quantiles[1::2] = (right_cdf[:-1] + left_cdf[1:]) / 2
        numbers[::2] = points
        numbers[1::2] = (points[:-1] + points[1:]) / 2
        return quantiles, numbers

    def compute_cdf_intervals(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return P(X < x) and P(X <= x) for each x in `numbers`. They differ only at a point mass."""
        points, left_cdf, right_cdf = self._cdf_breakpoints
        numbers = numbers.clip(points[0], points[-1])
        upper_indices = np.searchsorted(points, numbers)
        lower_indices = (upper_indices - 1).clip(min=0)
        widths = points[upper_indices] - points[lower_indices]
        fractions = ((numbers - points[lower_indices]) / np.where(widths > 0, widths, 1)).clip(0, 1)
        interpolated_cdf = right_cdf[lower_indices] + fractions * (left_cdf[upper_indices] - right_cdf[lower_indices])
        is_breakpoint = (points[upper_indices] == numbers) | (upper_indices == 0)
        return (
            np.where(is_breakpoint, left_cdf[upper_indices], interpolated_cdf),
            np.where(is_breakpoint, right_cdf[upper_indices], interpolated_cdf),
        )

    def compute_inverse_cdf(self, quantiles: np.ndarray) -> np.ndarray:
        """Return the number at each of `quantiles`, rounded to the precision and grid of the real values."""
        points, left_cdf, right_cdf = self._cdf_breakpoints
        numbers = np.interp(quantiles, np.column_stack([left_cdf, right_cdf]).ravel(), np.repeat(points, 2))
        point_masses = np.array(self.point_masses)
        interpolated_indices = np.flatnonzero(~np.isin(numbers, point_masses))
        if not self.knots:  # only rounding error can put a number between two point masses
            next_indices = np.searchsorted(point_masses, numbers[interpolated_indices])
            numbers[interpolated_indices] = point_masses[next_indices.clip(max=len(point_masses) - 1)]
            return numbers
        knots = np.array(self.knots)
        nearest_knot_indices = np.searchsorted((knots[1:] + knots[:-1]) / 2, numbers[interpolated_indices])
        precisions = np.array(self.knot_decimals)[nearest_knot_indices]
        for decimals in np.unique(precisions):
            indices = interpolated_indices[precisions == decimals]
            numbers[indices] = round_decimals(numbers[indices], int(decimals))
        if self.quantization_grid:
            numbers[interpolated_indices] = self.quantization_grid.snap_values(numbers[interpolated_indices])
        # Clipping leaves a point mass at each bound, which rounding must not cross.
        lower_bound = points[0] if len(point_masses) and point_masses[0] == points[0] else None
        upper_bound = points[-1] if len(point_masses) and point_masses[-1] == points[-1] else None
        return numbers.clip(lower_bound, upper_bound)

    def snap_to_support(self, numbers: np.ndarray) -> np.ndarray:
        """Move each of `numbers` to a nearby value that this distribution can generate.

        That is the nearest point mass if its probability exceeds that of the interval around the number.
        """
        points, left_cdf, right_cdf = self._cdf_breakpoints
        numbers = numbers.clip(points[0], points[-1])
        upper_indices = np.searchsorted(points, numbers)
        lower_indices = (upper_indices - 1).clip(min=0)
        is_lower_nearer = numbers - points[lower_indices] < points[upper_indices] - numbers
        nearest_indices = np.where(is_lower_nearer, lower_indices, upper_indices)
        uses_point_mass = (right_cdf - left_cdf)[nearest_indices] > left_cdf[upper_indices] - right_cdf[lower_indices]
        rounded_numbers = self.compute_inverse_cdf(np.mean(self.compute_cdf_intervals(numbers), axis=0))
        return np.where(uses_point_mass, points[nearest_indices], rounded_numbers)

    def compute_bin_edges(self) -> list[float]:
        """Return the quantiles that separate one bin per point mass. A bin includes the rare values below its mass."""
        points, _, right_cdf = self._cdf_breakpoints
        return right_cdf[np.isin(points, self.point_masses)][:-1].tolist()


def _infer_decimal_precision(numbers: np.ndarray, row_counts: np.ndarray) -> int:
    """Return the smallest number of decimals at which `_MIN_EXACT_FRACTION` of the rows are exact."""
    magnitudes = np.sort(np.abs(numbers))
    candidates = get_decimal_range(magnitudes[-1], magnitudes[len(magnitudes) // 2], _SIGNIFICANT_DIGITS)
    with np.errstate(over="ignore", invalid="ignore"):  # a group may span hundreds of orders of magnitude
        scaled_numbers = numbers * 10.0 ** np.array(candidates)[:, None]
        is_exact = np.abs(scaled_numbers - np.rint(scaled_numbers)) <= _RELATIVE_TOLERANCE * np.abs(scaled_numbers)
        is_sufficient = is_exact @ row_counts >= _MIN_EXACT_FRACTION * row_counts.sum()
    return candidates[is_sufficient.argmax() if is_sufficient.any() else -1]
