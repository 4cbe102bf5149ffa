"""Group rows that no key links by rare combinations of stable attributes, such as birth date, sex and history."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from scoehr.schema.column_types import OrderedType
from scoehr.schema_inference.record_linkage.factorized_columns import MISSING_CODE, FactorizedColumn, combine_codes

MAX_EXPECTED_MATCHES = 0.5
"""A combination is rare if at most this many other patients are expected to have it by chance."""
PARTIAL_MATCH_ROUNDS = 40
PARTIAL_MATCH_COLUMN_FRACTION = 0.7
"""Each round of partial matching compares a random subset of this fraction of the columns."""
MAX_EXPECTED_PARTIAL_MATCHES = 0.001
MIN_PARTIAL_MATCH_COLUMNS = 10
MAX_TOKENS_PER_ROW = 24
MAX_DEPENDENT_CARDINALITY = 200
"""In a column with more values, a token is predicted only by the patient, so its surprisal is not conditioned."""
MIN_CONDITIONING_ROWS = 100
_MAX_COMBINATION_TOKEN_FREQUENCY = 0.75
_MIN_DENSITY_VALUE_COUNT = 50
"""An ordered column needs more distinct values than this for the spacing of its values to be estimated."""
_DENSITY_WINDOW_SIZE = 10


@dataclass(frozen=True)
class TokenIncidence:
    """A sparse one-hot encoding of a table. A token is one value of one column."""

    matrix: sparse.csr_array
    """1 where the row has the token, shape (row_count, token_count)."""
    surprisals: np.ndarray
    """The negative log probability that an unrelated patient has the token, shape (token_count,)."""
    column_indices: np.ndarray
    """The column of each token, shape (token_count,)."""

    @classmethod
    def from_columns(cls, columns: Sequence[FactorizedColumn], max_frequency: float) -> Self:
        """Encode `columns`, omitting from the matrix the tokens whose relative frequency exceeds `max_frequency`."""
        row_count = len(columns[0].codes)
        cardinalities = [len(column.distinct_values) for column in columns]
        offsets = np.cumsum([0, *cardinalities])
        row_indices = []
        token_indices = []
        for column, offset in zip(columns, offsets[:-1], strict=True):
            # The appended entry is selected by `MISSING_CODE`.
            is_included = np.concatenate([column.value_counts <= max_frequency * row_count, [False]])
            included_rows = np.flatnonzero(is_included[column.codes])
            row_indices.append(included_rows)
            token_indices.append(offset + column.codes[included_rows])
        coordinates = (np.concatenate(row_indices), np.concatenate(token_indices))
        entries = np.ones(len(coordinates[0]), np.float32)
        matrix = sparse.csr_array((entries, coordinates), shape=(row_count, offsets[-1]))
        surprisals = np.concatenate([_compute_surprisals(column) for column in columns])
        return cls(matrix, surprisals, np.repeat(np.arange(len(columns)), cardinalities))


def _compute_surprisals(column: FactorizedColumn) -> np.ndarray:
    """Return the negative log probability of each distinct value, shape (value_count,).

    For numbers and dates, a value's frequency is spread over the unobserved values near it. For example, a birth date
    is less probable than its empirical frequency suggests.
    """
    probabilities = column.value_counts / len(column.codes)
    if isinstance(column.column_type, OrderedType) and len(column.distinct_values) > _MIN_DENSITY_VALUE_COUNT:
        sort_order = np.argsort(column.numeric_values)[: np.count_nonzero(~np.isnan(column.numeric_values))]
        spacings = np.diff(column.numeric_values[sort_order])
        if len(spacings) > _MIN_DENSITY_VALUE_COUNT and spacings.max() > 0:
            relative_spacings = np.maximum(spacings / spacings[spacings > 0].min(), 1)
            window = np.ones(_DENSITY_WINDOW_SIZE) / _DENSITY_WINDOW_SIZE
            probabilities[sort_order[1:]] /= np.maximum(np.convolve(relative_spacings, window, "same"), 1)
    return -np.log(probabilities)


@dataclass(frozen=True)
class AttributeCombinations:
    """The distinct combinations of several columns' values, with the surprisal of each."""

    combination_indices: np.ndarray
    """The index of each row's combination, shape (row_count,)."""
    surprisals: sparse.csr_array
    """Shape (combination_count, token_count). Attributes are dependent, so each token is conditioned on one other."""
    tokens: TokenIncidence
    """The tokens, with one matrix row per combination."""

    @classmethod
    def from_columns(cls, columns: Sequence[FactorizedColumn]) -> Self:
        """Find the distinct combinations of `columns` and estimate their surprisals."""
        combination_indices = combine_codes(column.codes for column in columns)
        tokens = TokenIncidence.from_columns(columns, _MAX_COMBINATION_TOKEN_FREQUENCY)
        _, first_rows = np.unique(combination_indices, return_index=True)
        matrix = tokens.matrix[first_rows]
        tokens = TokenIncidence(matrix, tokens.surprisals, tokens.column_indices)
        is_dependent = np.bincount(tokens.column_indices)[tokens.column_indices] <= MAX_DEPENDENT_CARDINALITY
        surprisals = matrix * np.where(is_dependent, 0, tokens.surprisals)
        surprisals += _compute_conditional_surprisals(tokens, np.flatnonzero(is_dependent))
        return cls(combination_indices, surprisals.tocsr(), tokens)

    def estimate_matches(self, is_compared: np.ndarray | None = None) -> np.ndarray:
        """Return the expected number of other patients with each combination, shape (combination_count,).

        Args:
            is_compared: A mask of the tokens to compare, shape (token_count,). None selects all tokens.
        """
        total_surprisals = self.surprisals.sum(axis=1) if is_compared is None else self.surprisals @ is_compared
        return len(total_surprisals) * np.exp(-total_surprisals)

    def iterate_groupings(self) -> Iterator[np.ndarray]:
        """Yield group IDs, shape (row_count,), with `MISSING_CODE` for rows whose combination is not rare.

        The first grouping compares all columns. A patient's history gains entries over time, so the other groupings
        compare random subsets of the columns.
        """
        is_rare = self.estimate_matches() <= MAX_EXPECTED_MATCHES
        yield np.where(is_rare[self.combination_indices], self.combination_indices, MISSING_CODE)
        column_count = self.tokens.column_indices.max() + 1
        if column_count < MIN_PARTIAL_MATCH_COLUMNS:
            return
        rng = np.random.default_rng(0)
        for _ in range(PARTIAL_MATCH_ROUNDS):
            is_compared = (rng.random(column_count) < PARTIAL_MATCH_COLUMN_FRACTION)[self.tokens.column_indices]
            token_hashes = is_compared * rng.integers(2**44, size=len(is_compared)).astype(float)
            combination_hashes = self.tokens.matrix @ token_hashes
            is_rare = self.estimate_matches(is_compared) <= MAX_EXPECTED_PARTIAL_MATCHES
            yield np.where(is_rare, pd.factorize(combination_hashes)[0], MISSING_CODE)[self.combination_indices]


def _compute_conditional_surprisals(tokens: TokenIncidence, token_indices: np.ndarray) -> sparse.coo_array:
    """Return the surprisals of `token_indices` in each row, in the shape of `tokens.matrix`.

    Each surprisal is reduced by the token's largest log lift from a more frequent token in the same row.
    """
    sorted_tokens = token_indices[np.argsort(-tokens.surprisals[token_indices], kind="stable")]
    matrix = tokens.matrix[:, sorted_tokens].sorted_indices()
    row_count, token_count = matrix.shape
    token_counts = matrix.sum(axis=0)
    conditioning_tokens = np.flatnonzero(token_counts >= MIN_CONDITIONING_ROWS)
    joint_counts = (matrix.T @ matrix[:, conditioning_tokens]).toarray()
    lifts = joint_counts * row_count / np.maximum(token_counts[:, None] * token_counts[conditioning_tokens], 1)
    lifts[np.arange(token_count)[:, None] >= conditioning_tokens] = 1

    # Pad or truncate each row to its `MAX_TOKENS_PER_ROW` rarest tokens. The last index is the padding token.
    log_lifts = np.pad(np.log(np.maximum(lifts, 1)), (0, 1)).astype(np.float32)
    conditioning_indices = np.full(token_count + 1, len(conditioning_tokens))
    conditioning_indices[conditioning_tokens] = np.arange(len(conditioning_tokens))
    row_lengths = np.diff(matrix.indptr)
    ranks = np.arange(matrix.nnz) - np.repeat(matrix.indptr[:-1], row_lengths)
    is_included = ranks < MAX_TOKENS_PER_ROW
    entry_rows = np.repeat(np.arange(row_count), row_lengths)[is_included]
    entry_ranks = ranks[is_included]
    padded_tokens = np.full((row_count, min(ranks.max(initial=0) + 1, MAX_TOKENS_PER_ROW)), token_count)
    padded_tokens[entry_rows, entry_ranks] = matrix.indices[is_included]
    max_log_lifts = np.zeros(padded_tokens.shape, np.float32)
    for conditions in conditioning_indices[padded_tokens].T:
        np.maximum(max_log_lifts, log_lifts[padded_tokens, conditions[:, None]], out=max_log_lifts)
    entry_tokens = sorted_tokens[matrix.indices[is_included]]
    surprisals = tokens.surprisals[entry_tokens] - max_log_lifts[entry_rows, entry_ranks]
    return sparse.coo_array((surprisals.clip(0), (entry_rows, entry_tokens)), shape=tokens.matrix.shape)
