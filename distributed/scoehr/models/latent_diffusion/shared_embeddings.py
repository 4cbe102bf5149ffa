"""Hierarchical weight sharing for token embeddings, because few rows have any one diagnosis or heart rate.

Each embedding is a token-specific vector plus up to three shared components. Medical codes share components by full
code (across the columns of a code list), by two-character prefix and by one-character prefix. Numeric tokens
interpolate linearly between two adjacent knots.
"""

from collections import Counter

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scoehr.config.features import FeatureSpec
from scoehr.models.latent_diffusion.token_index import TokenIndex

MAX_KNOT_COUNT = 12
_TOKENS_PER_KNOT = 4
_COMPONENTS_PER_TOKEN = 3


class SharedEmbeddingBasis(nn.Module):
    """A sparse linear map from shared components to tokens.

    Args:
        component_indices: Each token's components, shape (tokens, 3).
        component_weights: Their weights, with the same shape. An unused entry has the weight 0.
    """

    def __init__(self, component_indices: Tensor, component_weights: Tensor) -> None:
        super().__init__()
        used_indices = component_indices[component_weights > 0]
        self.component_count = int(used_indices.max()) + 1 if len(used_indices) else 0
        self.component_indices = nn.Buffer(component_indices, persistent=False)
        self.component_weights = nn.Buffer(component_weights, persistent=False)

    def create_embedding_table(self, width: int, is_used: bool = True) -> nn.Parameter:
        """Return a zero-initialized table of shape (components, `width`).

        Unless `is_used`, it is frozen, because DistributedDataParallel would wait for its gradient.
        """
        return nn.Parameter(torch.zeros(self.component_count, width), is_used and self.component_count > 0)

    def forward(self, shared_table: Tensor, token_range: slice) -> Tensor:
        """Return the shared part of the embeddings in `token_range`, from `shared_table`, shape (components, width)."""
        return F.embedding_bag(
            self.component_indices[token_range],
            shared_table,
            mode="sum",
            per_sample_weights=self.component_weights[token_range],
        )

    def add_shared_components(self, token_table: Tensor, shared_table: Tensor, first_token_index: int = 0) -> Tensor:
        """Return the complete embeddings of consecutive tokens.

        Args:
            token_table: The token-specific vectors, shape (selected tokens, width).
            shared_table: The shared components, shape (components, width).
            first_token_index: The token index of the first row of `token_table`.
        """
        if not (self.component_count and len(token_table)):
            return token_table
        return token_table + self(shared_table, slice(first_token_index, first_token_index + len(token_table)))


def compute_mid_quantile_levels(frequencies: list[float]) -> Tensor:
    """Return the midpoint of each token's quantile interval, given the `frequencies` of tokens in ascending order."""
    masses = torch.tensor(frequencies)
    return (masses.cumsum(0) - masses / 2) / masses.sum()


def build_shared_basis(feature_spec: FeatureSpec, token_index: TokenIndex) -> SharedEmbeddingBasis:
    """Return the basis of the medical codes and numeric tokens in `feature_spec`, indexed by `token_index`."""
    component_indices = torch.zeros(token_index.token_count, _COMPONENTS_PER_TOKEN, dtype=torch.long)
    component_weights = torch.zeros(token_index.token_count, _COMPONENTS_PER_TOKEN)
    indices_by_column = token_index.get_indices_by_column()

    code_memberships = [
        (indices_by_column[column][token], depth, group)
        for column, token, code in feature_spec.code_tokens
        if indices_by_column[column][token] >= 0
        for depth, group in enumerate((code, *feature_spec.code_prefix_groups[code]))
    ]
    group_sizes = Counter((depth, group) for _, depth, group in code_memberships)
    components_by_group: dict[tuple[int, int], int] = {}
    for index, depth, group in code_memberships:
        if group_sizes[depth, group] > 1:
            component_indices[index, depth] = components_by_group.setdefault((depth, group), len(components_by_group))
            component_weights[index, depth] = 1

    component_count = len(components_by_group)
    for column, numeric_token_count in feature_spec.numeric_token_counts.items():
        levels = compute_mid_quantile_levels(feature_spec.token_frequencies[column][:numeric_token_count])
        indices = torch.tensor(indices_by_column[column][:numeric_token_count])
        z_scores = torch.special.ndtri(levels.clamp(1e-6, 1 - 1e-6))[indices >= 0]
        indices = indices[indices >= 0]
        knot_count = min(MAX_KNOT_COUNT, 2 + numeric_token_count // _TOKENS_PER_KNOT)
        positions = (z_scores - z_scores[0]) / (z_scores[-1] - z_scores[0] + 1e-3) * (knot_count - 1)
        component_indices[indices, :2] = component_count + positions.long()[:, None] + torch.arange(2)
        component_weights[indices, :2] = torch.stack([1 - positions.frac(), positions.frac()], 1)
        component_count += knot_count
    return SharedEmbeddingBasis(component_indices, component_weights)
