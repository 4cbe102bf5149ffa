"""Mine functional dependencies: columns that are determined by one other column or by a component of a date."""

from itertools import product
from typing import Any

import numpy as np

from scoehr.common.parsed_column import UNKNOWN_LABEL
from scoehr.schema.constraints import DeterminedByConstraint, FunctionalDependencyConstraint, LookupTable
from scoehr.schema.constraints.functional_dependencies import MIN_ROWS_PER_KEY
from scoehr.schema_inference.constraints.miner import ConstraintMiner

_PREFILTER_ROW_COUNT = 5_000
_PREFILTER_PAIR_COUNT = 24
_DATE_PARTS: tuple[Any, ...] = ("year", "month", "weekday", "hour")


def mine_functional_dependencies(miner: ConstraintMiner) -> None:
    """Add to `miner` a constraint for each column that one other column determines."""
    cardinality_by_column = {name: np.count_nonzero(counts) for name, counts in miner.value_counts.items()}
    date_columns = miner.date_columns
    column_names = [
        name
        for name in miner.column_types
        if cardinality_by_column[name] > 1 and name not in miner.code_set_columns and name not in date_columns
    ]
    if not column_names:
        return
    column_count = len(column_names)
    column_indices = np.arange(column_count)
    index_dtype = np.min_scalar_type(max(map(len, miner.value_counts.values())))
    codes = np.array([miner.sampled_table.columns[name].value_indices for name in column_names], index_dtype).T.copy()
    prefilter_codes = codes[:_PREFILTER_ROW_COUNT]
    can_determine = np.array([_screen_determinant_columns(codes, index) for index in range(column_count)]).T
    cardinalities = np.array([cardinality_by_column[name] for name in column_names])
    # Determinants are tried in order of cardinality, so that each column gets the simplest explanation.
    for key_index in np.argsort(cardinalities, kind="stable"):
        target_indices = np.flatnonzero(
            can_determine[key_index] & (cardinalities <= cardinalities[key_index]) & (column_indices != key_index)
        )
        for target_index in _screen_dependent_columns(prefilter_codes[:, key_index], prefilter_codes, target_indices):
            constraint = DeterminedByConstraint(column=column_names[target_index], by=column_names[key_index])
            evaluate_dependency_candidate(miner, constraint, column_count**2)
    for date_column, part in product(date_columns, _DATE_PARTS):
        key = DeterminedByConstraint(column=date_column, by=date_column, part=part).compute_key(miner.sampled_table)
        key_codes = key.value_indices[:_PREFILTER_ROW_COUNT]
        for target_index in _screen_dependent_columns(key_codes, prefilter_codes, column_indices):
            constraint = DeterminedByConstraint(column=column_names[target_index], by=date_column, part=part)
            evaluate_dependency_candidate(miner, constraint, column_count * len(date_columns))


def _screen_determinant_columns(codes: np.ndarray, target_index: int) -> np.ndarray:
    """Return a mask, shape (column_count,), of the columns that could determine column `target_index`.

    Two rows that differ in the target also differ in its determinant, so a few such row pairs of `codes`, shape
    (row_count, column_count), reject most columns.
    """
    target_codes = codes[:, target_index]
    row_indices = np.flatnonzero(target_codes[1:] != target_codes[:-1])[: 2 * _PREFILTER_PAIR_COUNT : 2]
    difference_counts = (codes[row_indices] != codes[row_indices + 1]).sum(0)
    return difference_counts >= max(0.85 * len(row_indices), 4)


def _screen_dependent_columns(key_codes: np.ndarray, codes: np.ndarray, target_indices: np.ndarray) -> np.ndarray:
    """Return the targets that differ far less often between rows with equal keys than between random rows.

    Args:
        key_codes: Value indices of the determinant, shape (row_count,).
        codes: Value indices of all columns, shape (row_count, column_count).
        target_indices: The columns of `codes` to screen, shape (target_count,).
    """
    if not len(target_indices):
        return target_indices
    sort_order = np.argsort(key_codes, kind="stable")
    pair_indices = np.flatnonzero(key_codes[sort_order[1:]] == key_codes[sort_order[:-1]])
    pair_count = len(pair_indices)
    target_codes = codes[:, target_indices]
    observed_counts = (target_codes[sort_order[pair_indices]] != target_codes[sort_order[pair_indices + 1]]).sum(0)
    expected_counts = (target_codes[1 : pair_count + 1] != target_codes[:pair_count]).sum(0)
    return target_indices[(observed_counts <= 0.1 * expected_counts) & (expected_counts >= 5)]


def evaluate_dependency_candidate(
    miner: ConstraintMiner, constraint: FunctionalDependencyConstraint, candidate_count: int
) -> bool:
    """Apply the checks specific to functional dependencies, and then the miner's significance test.

    Args:
        miner: Provides the sample, and receives the constraint if it is accepted.
        constraint: The candidate.
        candidate_count: The number of candidates considered, for the Bonferroni correction.

    Returns:
        Whether the constraint was accepted.
    """
    if constraint.column in miner.derived_columns:
        return False
    sample = miner.sampled_table
    key = constraint.compute_key(sample)
    column = sample.columns[constraint.column]
    if isinstance(constraint, DeterminedByConstraint):
        is_key_present = sample.is_present(constraint.by)
        if not is_key_present.all():
            value_counts = np.bincount(column.value_indices[is_key_present], minlength=1)
            if value_counts.max() >= 0.98 * value_counts.sum():
                return False  # Only the key's missingness is informative, which a presence constraint expresses.
    # Apart from the modal key, at least half of the rows must have a key that is frequent enough to test.
    key_counts = np.bincount(key.value_indices)
    lookup_table = LookupTable.fit_mapping(key, column, None, MIN_ROWS_PER_KEY)
    has_frequent_key = ~lookup_table.map_keys(key).has_label(UNKNOWN_LABEL)
    if has_frequent_key[key.value_indices != key_counts.argmax()].sum() < 0.5 * (len(key) - key_counts.max()):
        return False
    # Violations must be sporadic, and not systematic for any one key.
    violation_counts = np.bincount(key.value_indices, constraint.find_violations(sample))
    if any(violation_counts > 5 + 0.15 * key_counts):
        return False
    return miner.evaluate_candidate(constraint, candidate_count)  # type: ignore[arg-type]
