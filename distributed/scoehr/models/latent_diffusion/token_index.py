"""A sparse representation of tokens. Most cells have their column's reference token, and those are not stored.

A *token* is a value within one column. A *token index* numbers the non-reference tokens of all columns. In tensor
shapes throughout this package, "tokens" is the number of token indices.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scoehr.config.features import FeatureSpec

_MIN_FREQUENCY = 1e-7


class SparseTokenBatch(NamedTuple):
    """The cells of a batch that have a non-reference token, in row-major order. The indices have shape (cells,)."""

    row_indices: Tensor
    column_indices: Tensor
    token_indices: Tensor
    row_offsets: Tensor
    """The index of each row's first cell, shape (rows,)."""

    def sum_embeddings(self, table: Tensor) -> Tensor:
        """Return each row's sum of embeddings, shape (rows, width), from `table`, shape (tokens, width)."""
        return F.embedding_bag(self.token_indices, table, self.row_offsets, mode="sum")


class TokenIndex(nn.Module):
    """Assigns an index to every non-reference token, in sampling order. A reference token's logit is always 0."""

    def __init__(self, feature_spec: FeatureSpec) -> None:
        super().__init__()
        reference_tokens = feature_spec.reference_tokens
        frequencies = feature_spec.token_frequencies
        offsets = [0, *accumulate(map(len, frequencies))]
        indexed_tokens = [
            (column, token)
            for block in feature_spec.column_blocks
            for column in block
            for token in range(len(frequencies[column]))
            if token != reference_tokens[column]
        ]
        columns = [column for column, _ in indexed_tokens]
        self.token_count = len(indexed_tokens)
        self.low_cardinality_token_count = sum(not feature_spec.is_high_cardinality(column) for column in columns)

        has_reference_token = [token < len(frequencies[column]) for column, token in enumerate(reference_tokens)]
        indexed_frequencies = [frequencies[column][token] for column, token in indexed_tokens]
        flat_tokens = [offsets[column] + token for column, token in indexed_tokens]
        flat_token_to_index = torch.full((offsets[-1],), -1)
        flat_token_to_index[flat_tokens] = torch.arange(self.token_count)

        self.reference_tokens = nn.Buffer(torch.tensor(reference_tokens, dtype=torch.long), persistent=False)
        self.has_reference_token = nn.Buffer(torch.tensor(has_reference_token, dtype=torch.bool), persistent=False)
        self.column_token_offsets = nn.Buffer(torch.tensor(offsets[:-1], dtype=torch.long), persistent=False)
        self.flat_token_to_index = nn.Buffer(flat_token_to_index, persistent=False)
        """Maps a column's offset plus a token to the token index, or to -1 for a reference token."""
        self.column_indices = nn.Buffer(torch.tensor(columns, dtype=torch.long), persistent=False)
        self.token_frequencies = nn.Buffer(torch.tensor(indexed_frequencies), persistent=False)

    def get_indices_by_column(self) -> list[list[int]]:
        """Return the token index of each token of each column, with -1 for a reference token."""
        indices = self.flat_token_to_index.tolist()
        return [indices[start:end] for start, end in pairwise([*self.column_token_offsets.tolist(), len(indices)])]

    def compute_log_odds(self, frequencies: Tensor) -> Tensor:
        """Return the logits under which the tokens have the given `frequencies`. Both have shape (tokens,)."""
        column_sums = frequencies.new_zeros(len(self.reference_tokens)).index_add(0, self.column_indices, frequencies)
        reference_frequencies = 1 - column_sums * self.has_reference_token
        reference_logits = reference_frequencies.clamp(min=_MIN_FREQUENCY).log()
        return frequencies.clamp(min=_MIN_FREQUENCY).log() - reference_logits[self.column_indices]

    def forward(self, tokens: Tensor) -> SparseTokenBatch:
        """Convert `tokens`, shape (rows, token columns), to sparse form. Cells with -1 are omitted."""
        # With -1 for a column without a reference token, the comparison can use the small integer type of `tokens`.
        reference_tokens = self.reference_tokens.where(self.has_reference_token, -1).to(tokens.dtype)
        row_indices, column_indices = ((tokens != reference_tokens) & (tokens >= 0)).nonzero().unbind(1)
        flat_tokens = self.column_token_offsets[column_indices] + tokens[row_indices, column_indices]
        row_offsets = torch.searchsorted(row_indices.contiguous(), torch.arange(len(tokens), device=tokens.device))
        return SparseTokenBatch(row_indices, column_indices, self.flat_token_to_index[flat_tokens], row_offsets)
