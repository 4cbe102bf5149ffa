"""In a table without a patient key, find the attributes that are constant across a patient's rows."""

from collections.abc import Collection

import numpy as np

from scoehr.schema.column_types import CategoryType
from scoehr.schema_inference.record_linkage.agreement import (
    CONTRADICTION_KAPPA,
    AgreementTest,
    compute_kappa,
    sample_pairs,
)
from scoehr.schema_inference.record_linkage.attribute_combinations import (
    MAX_EXPECTED_MATCHES,
    AttributeCombinations,
    TokenIncidence,
)
from scoehr.schema_inference.record_linkage.derived_columns import drop_derived_numbers
from scoehr.schema_inference.record_linkage.factorized_columns import MISSING_CODE, FactorizedColumn, count_groups
from scoehr.schema_inference.record_linkage.key_candidates import MIN_KEY_CARDINALITY

QUERY_ROW_COUNT = 400
MIN_QUERY_ROW_COUNT = 100
MAX_QUERY_CELLS = 30_000_000
SEARCH_ROUNDS = 3
NEAR_TIE_SCORE_RATIO = 0.8
MAX_QUERY_TOKEN_FREQUENCY = 0.3
"""More frequent values, such as sex, are excluded from the nearest-neighbor search, so they can validate its result."""
STABLE_KAPPA = 0.8
MIN_REPEATED_COMBINATIONS = 10


def find_stable_columns(agreement_test: AgreementTest, excluded_columns: Collection[str]) -> list[str]:
    """Return the columns that identify returning patients, or an empty list if no patient has several rows.

    Each round finds the nearest neighbors of a sample of query rows, and reweights each column by its agreement in
    the closest pairs. If patients return, the weights converge on the columns that are constant across their rows.

    Args:
        agreement_test: Provides the table's columns.
        excluded_columns: The columns to ignore.
    """
    columns = [
        column
        for column in agreement_test.columns.values()
        if 2 <= len(column.distinct_values) < column.non_missing_count and column.name not in excluded_columns
    ]
    if len(columns) < 2:
        return []
    tokens = TokenIncidence.from_columns(columns, MAX_QUERY_TOKEN_FREQUENCY)
    row_count = len(columns[0].codes)
    query_count = min(QUERY_ROW_COUNT, max(MAX_QUERY_CELLS // row_count, MIN_QUERY_ROW_COUNT))
    query_rows = np.random.default_rng(0).permutation(row_count)[:query_count]
    column_weights = np.ones(len(columns))
    for _ in range(SEARCH_ROUNDS):
        pairs = _find_closest_pairs(tokens, query_rows, column_weights)
        kappas = [compute_kappa(column.codes, pairs)[0] for column in columns]
        sex_kappas = [compute_kappa(column.codes, pairs)[0] for column in agreement_test.sex_columns]
        if sex_kappas and max(sex_kappas) < CONTRADICTION_KAPPA / 2:
            return []
        column_weights = np.nan_to_num(kappas, nan=0.5).clip(0) ** 2
    stable_columns = _select_stable_columns(columns, pairs)
    has_stable_sex = any(kappa >= STABLE_KAPPA for kappa in sex_kappas)
    if not has_stable_sex:
        stable_columns = drop_derived_numbers(stable_columns, pairs[0])
    if len(stable_columns) < 2 or (sex_kappas and not has_stable_sex):
        return []
    combinations = AttributeCombinations.from_columns(stable_columns)
    group_ids = next(combinations.iterate_groupings())
    if not _has_repeated_patients(agreement_test, stable_columns, combinations, group_ids, has_stable_sex):
        return []
    # The groups yield far more pairs than the search does, which is enough to test the rarer attributes too.
    group_pairs = sample_pairs(group_ids, np.random.default_rng(0))
    return [column.name for column in _select_stable_columns(columns, group_pairs)]


def _select_stable_columns(
    columns: list[FactorizedColumn], pairs: tuple[np.ndarray, np.ndarray]
) -> list[FactorizedColumn]:
    """Return the `columns` with high and significant agreement over the row `pairs`."""
    stable_columns = []
    for column in columns:
        kappa, log_likelihood_ratio = compute_kappa(column.codes, pairs)
        if kappa >= STABLE_KAPPA and log_likelihood_ratio >= np.log(len(columns)):
            stable_columns.append(column)
    return stable_columns


def _find_closest_pairs(
    tokens: TokenIncidence, query_rows: np.ndarray, column_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find each query's nearest neighbor. Similarity is the weighted surprisal of the tokens that both rows have.

    Args:
        tokens: The tokens of all rows.
        query_rows: Row indices, shape (query_count,).
        column_weights: Shape (column_count,).

    Returns:
        The row indices of the most similar third of the queries and of their neighbors, each (query_count // 3,).
    """
    query_matrix = tokens.matrix[query_rows]
    query_tokens = np.unique(query_matrix.indices)
    token_weights = (tokens.surprisals * column_weights[tokens.column_indices])[query_tokens].astype(np.float32)
    scores = tokens.matrix[:, query_tokens] @ (query_matrix[:, query_tokens].toarray() * token_weights).T
    scores[query_rows, np.arange(len(query_rows))] = -1
    closest_indices = np.argsort(-scores.max(axis=0), kind="stable")[: len(query_rows) // 3]
    # The top match is biased toward the patient's row that also agrees by chance, so near ties are broken at random.
    scores = scores[:, closest_indices]
    is_near_best = scores >= NEAR_TIE_SCORE_RATIO * scores.max(axis=0)
    scores[~is_near_best] = -np.inf
    scores[is_near_best] += np.random.default_rng(0).gumbel(size=is_near_best.sum())
    return query_rows[closest_indices], scores.argmax(axis=0)


def _has_repeated_patients(
    agreement_test: AgreementTest,
    stable_columns: list[FactorizedColumn],
    combinations: AttributeCombinations,
    group_ids: np.ndarray,
    has_stable_sex: bool,
) -> bool:
    """Return whether rare combinations repeat far more than expected, and are not just a code and its attributes."""
    combination_indices = combinations.combination_indices
    combination_sizes = np.bincount(combination_indices)
    expected_matches = combinations.estimate_matches()
    is_rare = expected_matches <= MAX_EXPECTED_MATCHES
    repeated_count = np.count_nonzero(is_rare & (combination_sizes > 1))
    if repeated_count < max(MIN_REPEATED_COMBINATIONS, 2 * expected_matches[is_rare].sum()):
        return False
    if agreement_test.measure_grouping(group_ids, {column.name for column in stable_columns}).is_contradicted:
        return False
    if has_stable_sex:
        return True
    # Syndromes and test panels also repeat, but they cover few rows or add little information to one code column.
    vocabulary_sizes = [
        len(column.distinct_values) for column in stable_columns if isinstance(column.column_type, CategoryType)
    ]
    return bool(
        np.mean(group_ids != MISSING_CODE) > 0.7
        and combination_sizes.max() < max(50, 0.02 * len(combination_indices))
        and max(len(column.distinct_values) for column in stable_columns) >= MIN_KEY_CARDINALITY
        and count_groups(combination_indices) >= 2 * max(vocabulary_sizes, default=0)
    )
