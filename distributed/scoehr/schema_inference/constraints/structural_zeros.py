"""The test for structural zeros: cells of a contingency table whose count is too low to be explained by sampling."""

import numpy as np


def find_structural_zeros(
    observed_counts: np.ndarray,
    expected_counts: np.ndarray,
    min_expected_count: float,
    max_observed_count: float | np.ndarray = 0,
) -> np.ndarray:
    """Return a mask of the cells that are (almost) empty although a large count is expected.

    Under a Poisson model, a cell is empty by chance with probability `exp(-expected_count)`.

    Args:
        observed_counts: The count of each cell, of any shape. A boolean mask of the nonempty cells is sufficient if
            `max_observed_count` is 0.
        expected_counts: The counts under independence, broadcastable to the shape of `observed_counts`.
        min_expected_count: The significance threshold, including any correction for multiple testing.
        max_observed_count: The count that is tolerated as data entry errors, for all cells or for each cell.
    """
    return (observed_counts <= max_observed_count) & (expected_counts >= min_expected_count)
