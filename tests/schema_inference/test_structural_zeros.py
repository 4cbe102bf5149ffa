"""Tests of the comparison of observed and expected counts."""

import numpy as np

from scoehr.schema_inference.constraints.structural_zeros import find_structural_zeros


def test_empty_cell_requires_minimum_expected_count():
    is_zero = find_structural_zeros(np.array([0, 0, 1]), np.array([9.9, 10, 500]), min_expected_count=10)
    assert is_zero.tolist() == [False, True, False]


def test_tolerance_applies_per_cell():
    is_zero = find_structural_zeros(np.array([2, 2]), np.array([100, 100]), 10, max_observed_count=np.array([1, 2]))
    assert is_zero.tolist() == [False, True]
