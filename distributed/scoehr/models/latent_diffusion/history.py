"""Conditioning on a patient's earlier visits: a context vector, and logit biases toward earlier tokens."""

from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scoehr.config.features import FeatureSpec
from scoehr.models.batch import Batch, HistoryBatch, get_history_keys
from scoehr.models.latent_diffusion.context import ContextBias, ContextEmbedding
from scoehr.models.latent_diffusion.token_index import TokenIndex
from scoehr.models.noise import NoiseSource

MAX_EMBEDDED_VISIT_NUMBER = 20
HISTORY_EMBEDDING_SIZE = 48
MAX_EQUIVALENT_TOKEN_COUNT = 3
COLUMN_BIAS_GAIN = 4.0
"""A column that rarely changes between visits needs a logit near 10, which unscaled optimizer steps would not reach."""
HISTORY_DROPOUT_RATE = 0.08
TOKEN_HISTORY_KEYS = ("previous", "earlier")
_UNKNOWN_HISTORY_VALUES = {"visit": 0, "previous": -1, "earlier": -1, "measured": 0}


def extract_history(batch: Batch, dropout_noise: NoiseSource | None = None) -> HistoryBatch | None:
    """Return the history tensors of `batch`, or None if it has none.

    With `dropout_noise`, the history of the leading `HISTORY_DROPOUT_RATE` of the rows is marked as unknown. Those
    rows are also partly observed, which is the combination that imputation uses. A child table is never imputed.
    """
    if "visit" not in batch:
        return None
    history = {key: batch[key] for key in get_history_keys(batch)}
    if dropout_noise and "context" not in batch:
        dropped_count = dropout_noise.spawn_for_first_rows(HISTORY_DROPOUT_RATE).row_count
        for key, unknown_value in _UNKNOWN_HISTORY_VALUES.items():
            dropped_rows = torch.full_like(history[key][:dropped_count], unknown_value)
            history[key] = torch.cat([dropped_rows, history[key][dropped_count:]])
    return history


class VisitNumberBucketizer(nn.Module):
    """Maps a visit number to its 1-based group in `FeatureSpec.visit_group_boundaries`. An unknown visit maps to 0."""

    def __init__(self, feature_spec: FeatureSpec) -> None:
        super().__init__()
        boundaries = torch.tensor(feature_spec.visit_group_boundaries, dtype=torch.long)
        self.group_boundaries = nn.Buffer(boundaries, persistent=False)

    def forward(self, visit_numbers: Tensor) -> Tensor:
        """Return the groups of `visit_numbers`. Both have shape (rows,)."""
        return torch.bucketize(visit_numbers.long(), self.group_boundaries, right=True)


class HistoryEmbedding(nn.Module):
    """Embeds each row's history. The embedding of an unknown history is zero."""

    def __init__(self, feature_spec: FeatureSpec, width: int) -> None:
        super().__init__()
        self.token_index = TokenIndex(feature_spec)
        self.previous_visit_embedding = nn.Parameter(torch.zeros(self.token_index.token_count, HISTORY_EMBEDDING_SIZE))
        self.earlier_visits_embedding = nn.Parameter(torch.zeros(self.token_index.token_count, HISTORY_EMBEDDING_SIZE))
        self.visit_number_embedding = nn.Embedding(MAX_EMBEDDED_VISIT_NUMBER + 1, HISTORY_EMBEDDING_SIZE, padding_idx=0)
        self.visit_number_embedding.weight.data *= 0.1
        measurement_size = 2 * len(feature_spec.continuous_indicator_columns) + 1
        self.measurement_projection = nn.Linear(measurement_size, HISTORY_EMBEDDING_SIZE, bias=False)
        self.output_projection = nn.Linear(2 * HISTORY_EMBEDDING_SIZE + measurement_size, width, bias=False)
        self.visit_bucketizer = VisitNumberBucketizer(feature_spec)
        # Distinguishes the visits after `MAX_EMBEDDED_VISIT_NUMBER`, which `visit_number_embedding` does not.
        self.group_embedding = None
        if feature_spec.visit_group_boundaries:
            group_count = len(feature_spec.visit_group_boundaries) + 1
            self.group_embedding = nn.Parameter(torch.zeros(group_count, HISTORY_EMBEDDING_SIZE))
        self.context_embedding = ContextEmbedding(feature_spec.context, width) if feature_spec.context else None

    def forward(self, history: HistoryBatch) -> Tensor:
        """Return the embedding of `history`, shape (rows, width)."""
        capped_visit_numbers = history["visit"].long().clamp(max=MAX_EMBEDDED_VISIT_NUMBER)
        hidden = self.visit_number_embedding(capped_visit_numbers) + self.measurement_projection(history["measured"])
        if self.group_embedding is not None:
            hidden = hidden + F.embedding(self.visit_bucketizer(history["visit"]), self.group_embedding, padding_idx=0)
        hidden = hidden + self.token_index(history["previous"]).sum_embeddings(self.previous_visit_embedding)
        hidden = hidden + self.token_index(history["earlier"]).sum_embeddings(self.earlier_visits_embedding)
        embedding = self.output_projection(torch.cat([hidden, F.relu(hidden), history["measured"]], 1)).float()
        return embedding + self.context_embedding(history) if self.context_embedding else embedding


class HistoryBias(nn.Module):
    """Logit biases that depend on the history. A context vector is too small to copy a thousand codes.

    - `visit_bias` has separate values for first and later visits.
    - `recurrence_bias` applies to each token in the history, and to the same medical code in other columns.
    - `termination_bias` applies, by visit group, to the tokens that determine whether a history ends.
    """

    def __init__(self, feature_spec: FeatureSpec) -> None:
        super().__init__()
        self.token_index = TokenIndex(feature_spec)
        equivalent_indices = _find_equivalent_tokens(feature_spec, self.token_index)
        self.equivalent_token_indices = nn.Buffer(equivalent_indices, persistent=False)
        self.visit_bias = _HierarchicalBias(self.token_index, 2)
        self.recurrence_bias = _HierarchicalBias(
            self.token_index, len(TOKEN_HISTORY_KEYS) * equivalent_indices.shape[1]
        )
        self.visit_bucketizer = VisitNumberBucketizer(feature_spec)

        self.termination_tokens = _find_termination_tokens(feature_spec)
        """The column and token of each non-reference token that determines whether a history ends."""
        indices_by_column = self.token_index.get_indices_by_column()
        indices = [indices_by_column[column][token] for column, token in self.termination_tokens]
        group_count = len(feature_spec.visit_group_boundaries) + 1
        self.termination_token_indices = nn.Buffer(torch.tensor(indices, dtype=torch.long), persistent=False)
        self.termination_bias = nn.Buffer(torch.zeros(group_count, len(indices)), persistent=bool(indices))
        self.context_bias = ContextBias(feature_spec, self.token_index) if feature_spec.context else None

    def forward(self, history: HistoryBatch) -> Tensor:
        """Return the logit biases for `history`, shape (rows, tokens)."""
        visit_numbers = history["visit"]
        token_count, equivalent_count = self.equivalent_token_indices.shape
        # The three rows are for an unknown, a first and a later visit.
        biases = F.pad(self.visit_bias().T, (0, 0, 1, 0)).index_select(0, visit_numbers.long().clamp(max=2))
        if self.termination_tokens:
            termination_biases = self.termination_bias[self.visit_bucketizer(visit_numbers)]
            biases = biases.index_add(1, self.termination_token_indices, termination_biases.to(biases.dtype))
        recurrence_tables = self.recurrence_bias().split(equivalent_count, 1)
        for key, recurrence_table in zip(TOKEN_HISTORY_KEYS, recurrence_tables, strict=True):
            past_tokens = self.token_index(history[key])
            target_indices = self.equivalent_token_indices[past_tokens.token_indices]
            flat_indices = past_tokens.row_indices[:, None] * token_count + target_indices.clamp(min=0)
            recurrence_biases = F.embedding(past_tokens.token_indices, recurrence_table) * (target_indices >= 0)
            biases = biases.view(-1).index_add(0, flat_indices.ravel(), recurrence_biases.ravel())
        biases = biases.view(len(visit_numbers), token_count)
        return biases + self.context_bias(history) if self.context_bias else biases


class _HierarchicalBias(nn.Module):
    """Sums of a token, a column and a global bias, shape (tokens, terms). Rare tokens rely on the shared biases.

    The parameters are one-dimensional, which exempts them from weight decay.
    """

    def __init__(self, token_index: TokenIndex, term_count: int) -> None:
        super().__init__()
        self.token_index = token_index
        self.term_count = term_count
        self.token_bias = nn.Parameter(torch.zeros(token_index.token_count * term_count))
        self.column_bias = nn.Parameter(torch.zeros(len(token_index.reference_tokens) * term_count))
        self.global_bias = nn.Parameter(torch.zeros(term_count))

    def forward(self) -> Tensor:
        column_biases = F.embedding(self.token_index.column_indices, self.column_bias.view(-1, self.term_count))
        return self.token_bias.view(-1, self.term_count) + COLUMN_BIAS_GAIN * column_biases + self.global_bias


def _find_termination_tokens(feature_spec: FeatureSpec) -> list[tuple[int, int]]:
    if not feature_spec.visit_group_boundaries:
        return []
    has_next_visit_column = len(feature_spec.token_frequencies) - 1
    candidates = [*feature_spec.terminal_tokens, (has_next_visit_column, 0), (has_next_visit_column, 1)]
    return [(column, token) for column, token in candidates if token != feature_spec.reference_tokens[column]]


def _find_equivalent_tokens(feature_spec: FeatureSpec, token_index: TokenIndex) -> Tensor:
    """Return, for each token, its own index and those of other tokens with the same medical code, padded with -1."""
    indices_by_column = token_index.get_indices_by_column()
    indices_by_code = defaultdict(list)
    for column, token, code in feature_spec.code_tokens:
        if (index := indices_by_column[column][token]) >= 0:
            indices_by_code[code].append(index)
    largest_group_size = max(map(len, indices_by_code.values()), default=1)
    other_count = min(largest_group_size - 1, MAX_EQUIVALENT_TOKEN_COUNT)
    table = [[index] + [-1] * other_count for index in range(token_index.token_count)]
    for indices in indices_by_code.values():
        for index in indices:
            other_indices = [other_index for other_index in indices if other_index != index][:other_count]
            table[index][1 : 1 + len(other_indices)] = other_indices
    return torch.tensor(table, dtype=torch.long)
