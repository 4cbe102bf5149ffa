"""The decoder's output head for high-cardinality columns, such as diagnoses."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scoehr.models.latent_diffusion.shared_embeddings import SharedEmbeddingBasis
from scoehr.models.latent_diffusion.token_index import TokenIndex

PROJECTION_RANK = 48
MIN_PAIRWISE_TOKEN_FREQUENCY = 0.001


class HighCardinalityHead(nn.Module):
    """A low-rank projection of the hidden state, plus pairwise weights from frequent tokens to later columns.

    Args:
        token_index: The index of all non-reference tokens.
        shared_basis: Their shared components.
        column_logit_counts: The number of logits of each high-cardinality column, in sampling order.
        hidden_size: The width of the decoder's hidden state.
    """

    def __init__(
        self,
        token_index: TokenIndex,
        shared_basis: SharedEmbeddingBasis,
        column_logit_counts: list[int],
        hidden_size: int,
    ) -> None:
        super().__init__()
        self.shared_basis = shared_basis
        self.column_logit_counts = column_logit_counts
        self.first_token_index = token_index.low_cardinality_token_count
        logit_count = sum(column_logit_counts)
        is_used = bool(column_logit_counts)

        is_source = token_index.token_frequencies >= MIN_PAIRWISE_TOKEN_FREQUENCY
        is_source[: self.first_token_index] = False
        self.pairwise_row_indices = nn.Buffer(torch.where(is_source, is_source.cumsum(0), 0), persistent=False)
        """Each frequent high-cardinality token's row in the pairwise tables, from 1. Other tokens have row 0."""
        self.low_cardinality_pair_weights = nn.Buffer(torch.zeros(self.first_token_index, logit_count))
        """Pairwise weights from low-cardinality tokens. Calibration sets them, because training would overfit them."""
        source_components = F.pad(shared_basis.component_indices[is_source], (0, 0, 1, 0))
        source_weights = F.pad(shared_basis.component_weights[is_source], (0, 0, 1, 0))
        renumbered_components = source_components.unique(return_inverse=True)[1]
        self.pairwise_shared_basis = SharedEmbeddingBasis(renumbered_components, source_weights)

        self.down_projection = nn.Parameter(
            torch.randn(len(column_logit_counts) * PROJECTION_RANK, hidden_size) / hidden_size**0.5, is_used
        )
        self.up_projection = nn.Parameter(torch.zeros(logit_count, PROJECTION_RANK), is_used)
        column_boundaries = list(accumulate(column_logit_counts, initial=self.first_token_index))
        self.pairwise_weights = nn.ParameterList(
            torch.zeros(1 + int(is_source[:start].sum()), end - start) for start, end in pairwise(column_boundaries[1:])
        )
        self.shared_up_projection = shared_basis.create_embedding_table(PROJECTION_RANK, is_used)
        self.shared_pairwise_weights = self.pairwise_shared_basis.create_embedding_table(
            shared_basis.component_count, bool(self.pairwise_weights)
        )

    def compute_output_weights(self) -> list[list[Tensor]]:
        """Return each column's down projection, shape (rank, hidden size), and up projection, shape (logits, rank)."""
        if not self.column_logit_counts:
            return []
        up_projections = self.shared_basis.add_shared_components(
            self.up_projection, self.shared_up_projection, self.first_token_index
        )
        down_projections = self.down_projection.split(PROJECTION_RANK)
        factors = zip(down_projections, up_projections.split(self.column_logit_counts), strict=True)
        return [list(column_factors) for column_factors in factors]

    def compute_pairwise_tables(self) -> list[Tensor]:
        """Return the pairwise weights of each column but the first, shape (1 + earlier frequent tokens, logits)."""
        if not (self.pairwise_shared_basis.component_count and self.pairwise_weights):
            return list(self.pairwise_weights)
        source_range = slice(len(self.pairwise_weights[-1]))
        target_range = slice(self.first_token_index + self.column_logit_counts[0], None)
        source_to_component = self.pairwise_shared_basis(self.shared_pairwise_weights, source_range)
        target_by_source = self.shared_basis(source_to_component.T.contiguous(), target_range)
        shared_tables = target_by_source.split(self.column_logit_counts[1:])
        return [
            table + shared_table[:, : len(table)].T
            for table, shared_table in zip(self.pairwise_weights, shared_tables, strict=True)
        ]
