"""Conditioning on partly observed rows. An unobserved cell differs from a cell that is observed to be missing."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scoehr.config.features import FeatureSpec
from scoehr.models.batch import ObservedFeatures
from scoehr.models.layers.matrix_products import multiply_matrices
from scoehr.models.noise import NoiseSource

TOKEN_EMBEDDING_SIZE = 64
SPARSE_OBSERVATION_PROBABILITY = 0.3
"""The probability that a conditioned row has only a few observed features, on average 1 to 5."""
INDICATOR_OBSERVATION_PROBABILITY = 0.5
"""The probability that any other conditioned row reveals which of its unobserved continuous cells are numeric."""


class RandomFeatureMasker(nn.Module):
    """Masks features of training rows: all but a few, as in a condition, or a random fraction, as in imputation.

    A feature is a token column together with its continuous column, if any, or a continuous column without one.

    Args:
        feature_spec: The model's inputs.
        conditioned_row_fraction: The fraction of each batch that is partly observed. The rest is unobserved.
    """

    def __init__(self, feature_spec: FeatureSpec, conditioned_row_fraction: float) -> None:
        super().__init__()
        self.conditioned_row_fraction = conditioned_row_fraction
        self.token_column_count = len(feature_spec.token_frequencies)
        indicator_columns = feature_spec.continuous_indicator_columns
        extra_indices = itertools.count(self.token_column_count)
        feature_indices = [column if column >= 0 else next(extra_indices) for column in indicator_columns]
        # Users condition on informative columns, and seldom on the absence of one rare code among a thousand.
        weights = torch.ones(self.token_column_count + indicator_columns.count(-1))
        weights[: self.token_column_count] = torch.from_numpy(feature_spec.column_entropies).clamp(0.01, 1)
        weights[feature_indices] = 1
        self.continuous_feature_indices = nn.Buffer(torch.tensor(feature_indices, dtype=torch.long), persistent=False)
        self.selection_probabilities = nn.Buffer(weights / weights.sum(), persistent=False)

    def forward(self, tokens: Tensor, gaussianized_values: Tensor, noise: NoiseSource) -> ObservedFeatures:
        """Mask the leading rows of `tokens` and `gaussianized_values`, each of shape (rows, columns), using `noise`."""
        noise = noise.spawn_for_first_rows(self.conditioned_row_fraction)
        tokens = tokens[: noise.row_count]
        gaussianized_values = gaussianized_values[: noise.row_count]
        feature_count = len(self.selection_probabilities)
        continuous_indices = self.continuous_feature_indices

        is_sparse = noise.sample_uniform(1) < SPARSE_OBSERVATION_PROBABILITY
        density = noise.sample_uniform(1)
        probabilities = torch.where(is_sparse, (1 + 4 * density) * self.selection_probabilities, density.sqrt())
        is_observed = noise.sample_uniform(feature_count) < probabilities
        is_numeric = F.pad(tokens, (0, feature_count - self.token_column_count))[:, continuous_indices] == 0
        observed_values = gaussianized_values.where(is_observed[:, continuous_indices] & is_numeric, torch.nan)
        # Imputation knows that a missing cell will become numeric, but not its value.
        reveals_indicators = noise.sample_uniform(1) < INDICATOR_OBSERVATION_PROBABILITY
        is_observed[:, continuous_indices] |= is_numeric & ~is_sparse & reveals_indicators
        return ObservedFeatures(tokens.where(is_observed[:, : self.token_column_count], -1), observed_values)


class ObservedFeatureEmbedding(nn.Module):
    """Embeds the observed cells of each row. The embedding of an entirely unobserved row is zero."""

    def __init__(self, feature_spec: FeatureSpec, width: int) -> None:
        super().__init__()
        cardinalities = torch.tensor(list(map(len, feature_spec.token_frequencies)), dtype=torch.long)
        frequencies = torch.tensor(list(itertools.chain(*feature_spec.token_frequencies)))
        self.column_token_offsets = nn.Buffer(cardinalities.cumsum(0) - cardinalities, persistent=False)
        self.token_rarity_weights = nn.Buffer((1 - frequencies).clamp(min=0), persistent=False)
        self.token_embedding = nn.Parameter(torch.zeros(len(frequencies), TOKEN_EMBEDDING_SIZE))
        self.continuous_embedding = nn.Parameter(torch.zeros(2 * len(feature_spec.continuous_indicator_columns), width))
        self.token_projection = nn.Linear(TOKEN_EMBEDDING_SIZE, width, bias=False)

    def forward(self, observed_features: ObservedFeatures, row_count: int) -> Tensor:
        """Return the embeddings of `observed_features`, zero-padded to shape (`row_count`, width)."""
        tokens = observed_features.tokens
        values = observed_features.gaussianized_values
        is_observed = tokens >= 0
        row_indices, column_indices = is_observed.nonzero().unbind(1)
        flat_tokens = self.column_token_offsets[column_indices] + tokens[row_indices, column_indices]
        observed_counts = is_observed.sum(1)
        # Weighting by rarity prevents a thousand absent codes from dominating the one that is present.
        token_sums = F.embedding_bag(
            flat_tokens,
            self.token_embedding,
            observed_counts.cumsum(0) - observed_counts,
            mode="sum",
            per_sample_weights=self.token_rarity_weights[flat_tokens],
        )
        continuous_features = torch.cat([values.nan_to_num(), ~values.isnan()], 1)
        token_term = multiply_matrices(token_sums, self.token_projection.weight.T)
        continuous_term = multiply_matrices(continuous_features, self.continuous_embedding)
        return F.pad(token_term + continuous_term, (0, 0, 0, row_count - len(tokens)))
