"""Conditioning of a child table's step on its parent, its plan and the state of each series."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scoehr.config.features import RECENT_ITEM_CLASS_COUNT, SERIES_FEATURE_COUNT, ContextSpec, FeatureSpec
from scoehr.models.batch import HistoryBatch
from scoehr.models.latent_diffusion.token_index import TokenIndex

CONTEXT_EMBEDDING_SIZE = 96
SERIES_HIDDEN_SIZE = 32
DIRECT_PATH_RANK = 32
BIAS_GAIN = 4.0
"""A plan makes some tokens certain, which needs logits that unscaled optimizer steps would not reach."""


class ContextEmbedding(nn.Module):
    """Embeds the context and all series of each row, through a linear and a nonlinear path."""

    def __init__(self, spec: ContextSpec, width: int) -> None:
        super().__init__()
        self.context_projection = nn.Linear(spec.size, CONTEXT_EMBEDDING_SIZE)
        self.series_projection = nn.Parameter(
            torch.zeros(CONTEXT_EMBEDDING_SIZE, spec.series_count * SERIES_FEATURE_COUNT)
        )
        self.output_projection = nn.Linear(2 * CONTEXT_EMBEDDING_SIZE, width, bias=False)

    def forward(self, history: HistoryBatch) -> Tensor:
        """Return the embedding of `history`, shape (rows, width)."""
        hidden = self.context_projection(history["context"].float())
        hidden = hidden + F.linear(history["series"].float().flatten(1), self.series_projection)
        return self.output_projection(torch.cat([hidden, F.relu(hidden)], 1)).float()


class SeriesNetwork(nn.Module):
    """A perceptron that is applied to each series. Its weights are shared, so rare series learn from frequent ones.

    Args:
        series_count: The number of series.
        row_feature_count: The size of the input that all series of a row share.
        output_size: The number of outputs per series. They are initially zero.
    """

    def __init__(self, series_count: int, row_feature_count: int, output_size: int) -> None:
        super().__init__()
        self.input_layer = nn.Linear(SERIES_FEATURE_COUNT, SERIES_HIDDEN_SIZE)
        self.row_projection = nn.Linear(row_feature_count, SERIES_HIDDEN_SIZE, bias=False)
        self.series_embedding = nn.Parameter(torch.zeros(series_count, SERIES_HIDDEN_SIZE))
        self.hidden_layer = nn.Linear(SERIES_HIDDEN_SIZE, SERIES_HIDDEN_SIZE)
        feature_count = SERIES_HIDDEN_SIZE + SERIES_FEATURE_COUNT
        self.shared_output_weight = nn.Parameter(torch.zeros(feature_count, output_size))
        self.series_output_weight = nn.Parameter(torch.zeros(series_count, feature_count * output_size))

    def forward(self, series: Tensor, row_features: Tensor) -> Tensor:
        """Map `series`, (rows, series, features), and `row_features`, (rows, size), to (rows, series, outputs)."""
        hidden = self.input_layer(series) + self.series_embedding + self.row_projection(row_features)[:, None]
        features = torch.cat([self.hidden_layer(hidden.relu()).relu(), series], 2)
        weights = self.series_output_weight.view(-1, *self.shared_output_weight.shape) + self.shared_output_weight
        return torch.einsum("rsf,sfo->rso", features, weights).float()


class ContextBias(nn.Module):
    """Logit biases from the context, from the state of each series, and toward or against recent items."""

    def __init__(self, feature_spec: FeatureSpec, token_index: TokenIndex) -> None:
        super().__init__()
        spec = feature_spec.context
        assert spec
        indices_by_column = token_index.get_indices_by_column()
        self.context_projection = nn.Linear(spec.size, DIRECT_PATH_RANK)
        self.token_projection = nn.Parameter(torch.zeros(token_index.token_count, DIRECT_PATH_RANK))
        self.series_network = SeriesNetwork(spec.series_count, DIRECT_PATH_RANK, 2)
        # A series that is due also affects other tokens: the rest of its panel, and the time of the next step.
        self.series_projection = nn.Linear(2 * spec.series_count, DIRECT_PATH_RANK, bias=False)

        series_to_tokens = torch.zeros(spec.series_count, 2, token_index.token_count)
        for series, output, column, token in spec.series_tokens:
            indices = indices_by_column[column]
            if indices[token] >= 0:
                series_to_tokens[series, output, indices[token]] += 1
            else:  # The logit of a reference token is fixed, so the other tokens move in the opposite direction.
                series_to_tokens[series, output, [index for index in indices if index >= 0]] -= 1
        self.series_to_tokens = nn.Buffer(series_to_tokens.flatten(0, 1), persistent=False)

        # The last entry is for the padding token, -1.
        item_indices = [] if spec.item_column is None else indices_by_column[spec.item_column]
        self.item_token_indices = nn.Buffer(torch.tensor([*item_indices, -1]), persistent=False)
        self.class_bias = nn.Parameter(torch.zeros(RECENT_ITEM_CLASS_COUNT))
        self.item_class_bias = nn.Parameter(torch.zeros(len(item_indices) + 1, RECENT_ITEM_CLASS_COUNT))

    def forward(self, history: HistoryBatch) -> Tensor:
        """Return the logit biases for `history`, shape (rows, tokens)."""
        row_features = self.context_projection(history["context"].float())
        series_biases = self.series_network(history["series"].float(), row_features)
        series_biases = series_biases.flatten(1)
        row_features = row_features + self.series_projection(series_biases.sigmoid() - 0.5)
        biases = F.linear(row_features, self.token_projection) + series_biases @ self.series_to_tokens
        items = history["recent_items"].long() % len(self.item_token_indices)
        target_indices = self.item_token_indices[items]
        table = (self.item_class_bias + BIAS_GAIN * self.class_bias).view(-1, 1)
        item_biases = F.embedding(items * RECENT_ITEM_CLASS_COUNT + history["recent_classes"].long(), table)[..., 0]
        return biases.float().scatter_add(1, target_indices.clamp(min=0), item_biases * (target_indices >= 0))
