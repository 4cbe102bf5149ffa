"""Find sets of numeric columns whose values, or whose logarithms, are linearly dependent up to rounding."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

MAX_TERM_COUNT = 6
MAX_TOTAL_PART_COUNT = 20
_SEARCH_ROW_COUNT = 300
_MIN_ROW_COUNT = 20
_MIN_INPUT_COMPLETENESS = 0.6
_WINSORIZED_FRACTION = 0.02
_MIN_EXPLAINED_VARIANCE = 0.75
"""Data entry errors and winsorization leave up to a quarter of the variance of an exact relation unexplained."""
_RETAINED_QUANTILE = 0.9
_TRIMMING_ITERATION_COUNT = 3
_MIN_T_STATISTIC = 6
_MAX_RELATIVE_ROUNDING_ERROR = 0.3
"""The limit on the rounding error of a relation, in standard deviations of its target."""
_FLOAT_ERROR = 1e-6


@dataclass(frozen=True)
class LinearRelation:
    """The statement that `weights @ values[column_indices]` is constant over the rows."""

    column_indices: list[int]
    """In ascending order."""
    weights: np.ndarray
    """Shape (term_count,)."""


def find_linear_relations(
    values: np.ndarray, errors: np.ndarray, target_indices: list[int]
) -> Iterator[LinearRelation]:
    """Yield at most one relation for each target, by forward selection and trimmed least squares.

    Args:
        values: The numbers, with NaN where missing, shape (row_count, column_count).
        errors: The bound on the rounding error of each number, with the same shape.
        target_indices: The columns to explain by the others.
    """
    is_present = ~np.isnan(values)
    standardized = np.zeros(values.shape, np.float32)
    search_rows = {}
    for index in np.flatnonzero(is_present.sum(0) >= _MIN_ROW_COUNT).tolist():
        rows = np.flatnonzero(is_present[:, index])
        numbers = values[rows, index]
        sorted_numbers = np.sort(numbers)
        tail_count = math.ceil(_WINSORIZED_FRACTION * len(rows))
        winsorized = numbers.clip(sorted_numbers[tail_count], sorted_numbers[-1 - tail_count])
        standardized[rows, index] = (winsorized - winsorized.mean()) / (winsorized.std() or 1)
        # The rows at a dominant value, such as 0, satisfy almost any relation.
        search_rows[index] = rows[numbers != sorted_numbers[len(rows) // 2]][:_SEARCH_ROW_COUNT]
    for target_index in target_indices:
        rows = search_rows.get(target_index, np.empty(0, int))
        if len(rows) < _MIN_ROW_COUNT:
            continue
        is_candidate = np.count_nonzero(is_present[rows], axis=0) >= _MIN_INPUT_COMPLETENESS * len(rows)
        is_candidate[target_index] = False
        candidate_indices = np.flatnonzero(is_candidate)
        block = standardized[rows]
        selected = _select_terms(block[:, candidate_indices], block[:, target_index])
        if not selected:
            continue
        indices = [target_index, *candidate_indices[selected].tolist()]
        cells = np.ix_(rows[is_present[np.ix_(rows, indices)].all(1)], indices)
        weights = _fit_exact_weights(values[cells], errors[cells], standardized[cells])
        if weights is not None:
            order = [position for position in np.argsort(indices).tolist() if weights[position]]
            yield LinearRelation([indices[position] for position in order], weights[order])


def _select_terms(inputs: np.ndarray, target: np.ndarray) -> list[int]:
    """Return the columns of `inputs` that forward selection chooses, or none if they explain too little of `target`."""
    row_count, candidate_count = inputs.shape
    inputs = inputs - inputs.mean(0)
    residuals = target - target.mean()
    total_variance = residuals @ residuals
    norms = np.einsum("ij,ij->j", inputs, inputs)
    min_norms = 1e-3 * norms + 1e-6
    min_gain = (2 * math.log(candidate_count + 1) + 2) / row_count
    basis = np.empty((0, row_count), np.float32)
    selected: list[int] = []
    while len(selected) < min(MAX_TERM_COUNT, candidate_count) and residuals @ residuals > 1e-4 * total_variance:
        gains = np.where(norms > min_norms, (residuals @ inputs) ** 2 / np.maximum(norms, min_norms), 0)
        best_index = int(gains.argmax())
        if gains[best_index] <= min_gain * (residuals @ residuals):
            break
        direction = inputs[:, best_index] - (basis @ inputs[:, best_index]) @ basis
        direction /= np.linalg.norm(direction)
        basis = np.vstack([basis, direction])
        residuals = residuals - (residuals @ direction) * direction
        norms = norms - (direction @ inputs) ** 2
        selected.append(best_index)
    return selected if residuals @ residuals < (1 - _MIN_EXPLAINED_VARIANCE) * total_variance else []


def _fit_exact_weights(values: np.ndarray, errors: np.ndarray, standardized: np.ndarray) -> np.ndarray | None:
    """Regress the first column of `values` on the others, ignoring outliers and dropping insignificant terms.

    Args:
        values: Complete rows, shape (row_count, term_count).
        errors: Their rounding errors, with the same shape.
        standardized: Their winsorized values, with the same shape, from which the first outliers are found.

    Returns:
        The weights, with -1 for the first column and 0 for a dropped one, or None if rounding cannot explain the
        residuals.
    """
    row_count = len(values)
    if row_count < _MIN_ROW_COUNT:
        return None
    scales = np.maximum(np.abs(values - np.median(values, axis=0)).mean(0), np.finfo(float).tiny)
    scaled = (values - np.median(values, axis=0)) / scales
    design = np.column_stack([np.ones(row_count), scaled[:, 1:]])
    winsorized_design = np.column_stack([np.ones(row_count), standardized[:, 1:]])
    residuals = np.abs(
        standardized[:, 0] - winsorized_design @ np.linalg.lstsq(winsorized_design, standardized[:, 0])[0]
    )
    leverages = np.abs(scaled).max(1)
    retained_count = math.ceil(_RETAINED_QUANTILE * row_count)
    inliers = np.intersect1d(np.argsort(residuals)[:retained_count], np.argsort(leverages)[:retained_count])
    for _ in range(_TRIMMING_ITERATION_COUNT):
        coefficients = np.linalg.lstsq(design[inliers], scaled[inliers, 0])[0]
        residuals = np.abs(scaled[:, 0] - design @ coefficients)
        inliers = np.argsort(residuals)[:retained_count]
    error_bounds = (errors / scales) @ np.abs([1, *coefficients[1:]]) + _FLOAT_ERROR
    target_deviation = scaled[inliers, 0].std()
    is_exact = residuals <= error_bounds
    if is_exact.sum() < retained_count or np.median(error_bounds) > _MAX_RELATIVE_ROUNDING_ERROR * target_deviation:
        return None
    terms = list(range(design.shape[1]))
    while len(terms) > 1:
        exact_design = design[np.ix_(is_exact, terms)]
        coefficients, _, rank, _ = np.linalg.lstsq(exact_design, scaled[is_exact, 0], rcond=_FLOAT_ERROR)
        if rank < len(terms):  # winsorization hid that the inputs are themselves dependent
            terms.pop()
            continue
        residual_variance = np.var(scaled[is_exact, 0] - exact_design @ coefficients) + _FLOAT_ERROR**2
        variances = residual_variance * np.diag(np.linalg.pinv(exact_design.T @ exact_design))
        t_statistics = (np.abs(coefficients) / np.sqrt(np.maximum(variances, np.finfo(float).tiny)))[1:]
        if t_statistics.min() >= _MIN_T_STATISTIC:
            weights = np.zeros(len(scales))
            weights[terms] = [-1, *coefficients[1:]]
            return weights * scales[0] / scales
        del terms[1 + int(t_statistics.argmin())]
    return None


def find_constant_totals(values: np.ndarray, errors: np.ndarray) -> list[LinearRelation]:
    """Return the ranges of adjacent columns with a constant sum, the most exact first.

    Forward selection misses them if there are many parts, because each explains little of another.

    Args:
        values: The numbers, with NaN where missing, shape (row_count, column_count).
        errors: The bound on the rounding error of each column, shape (column_count,).
    """
    differences = np.diff(values[:_SEARCH_ROW_COUNT], axis=0)
    sums = differences
    magnitudes = np.abs(differences)
    tolerances = 2 * errors + _FLOAT_ERROR * np.nan_to_num(magnitudes).mean(0)
    range_tolerances = tolerances
    scored_ranges = []
    for length in range(2, min(MAX_TOTAL_PART_COUNT, values.shape[1]) + 1):
        sums = sums[:, :-1] + differences[:, length - 1 :]
        magnitudes = magnitudes[:, :-1] + np.abs(differences[:, length - 1 :])
        range_tolerances = range_tolerances[:-1] + tolerances[length - 1 :]
        is_informative = magnitudes > 2 * range_tolerances
        match_counts = (is_informative & (np.abs(sums) <= range_tolerances)).sum(0)
        for start in np.flatnonzero(match_counts >= np.maximum(0.85 * is_informative.sum(0), _MIN_ROW_COUNT)).tolist():
            scored_ranges.append((np.nanquantile(np.abs(sums[:, start]), 0.8).round(9), length, start))
    return [
        LinearRelation(list(range(start, start + length)), np.ones(length))
        for _, length, start in sorted(scored_ranges)
    ]
