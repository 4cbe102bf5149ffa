"""The autoregressive decoder, which samples each token column given the diffusion state and the earlier tokens.

Earlier tokens affect a column in two ways. A masked linear term represents exact pairwise constraints. The hidden
state, a running sum of their embeddings, is read through a ReLU once per block of columns and represents interactions.

Calibration adds four terms that only sampling applies, so the training loss does not include them:
`continuous_bin_weights`, `count_bias`, `high_cardinality_head.low_cardinality_pair_weights` and a `RowCorrector`.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scoehr.config.features import FeatureSpec
from scoehr.config.model import AutoencoderConfig
from scoehr.models.base import TokenWeightCallback
from scoehr.models.latent_diffusion.association_correction import RowCorrector
from scoehr.models.latent_diffusion.count_bias import CountBias
from scoehr.models.latent_diffusion.low_rank_head import HighCardinalityHead
from scoehr.models.latent_diffusion.shared_embeddings import build_shared_basis
from scoehr.models.latent_diffusion.token_index import SparseTokenBatch, TokenIndex
from scoehr.models.layers.categorical import MAX_ABSOLUTE_LOGIT, compute_categorical_loss, sample_categorical
from scoehr.models.layers.initialization import create_scaled_linear
from scoehr.models.layers.matrix_products import accumulate_product
from scoehr.models.noise import NoiseSource
from scoehr.models.parameter_groups import (
    DENSE_MATRIX_GROUP,
    EMBEDDING_TABLE_GROUP,
    PAIRWISE_TABLE_GROUP,
    ParameterGroups,
)

PAIRWISE_WEIGHT_GAIN = 3.0
"""Raises the effective learning rate of the pairwise weights, because an exact constraint needs a large weight."""
CONTINUOUS_BIN_COUNT = 6
_DROPOUT_OFFSET = -1e4
"""A hidden unit with this offset stays below the ReLU in every block, so one dropout mask serves all blocks."""

RowFilterCallback = Callable[[int, Tensor], Tensor | None]
"""Maps the number of sampled blocks and the tokens so far, (columns, rows), to the rows to keep, or None for all."""


class AutoregressiveDecoder(nn.Module):
    """The distribution of a row's tokens given its diffusion state."""

    def __init__(self, feature_spec: FeatureSpec, token_index: TokenIndex, config: AutoencoderConfig) -> None:
        super().__init__()
        self.feature_spec = feature_spec
        self.token_index = token_index
        self.dropout_rate = 0.0
        """Set by the training plan."""
        self.column_logit_counts = [
            len(frequencies) - (reference < len(frequencies))
            for frequencies, reference in zip(
                feature_spec.token_frequencies, feature_spec.reference_tokens, strict=True
            )
        ]
        self.block_logit_counts = [
            sum(self.column_logit_counts[column] for column in block) for block in feature_spec.column_blocks
        ]
        hidden_size = config.memory
        continuous_column_count = len(feature_spec.continuous_indicator_columns)
        low_cardinality_count = token_index.low_cardinality_token_count
        # Unused parameters are frozen, because DistributedDataParallel would wait for their gradients.
        is_used = low_cardinality_count > 0

        self.initial_state_network = nn.Sequential(
            create_scaled_linear(config.embedding_size + continuous_column_count, config.width, gain=2),
            nn.ReLU(),
            create_scaled_linear(config.width, config.width, gain=2),
            nn.ReLU(),
            nn.Linear(config.width, hidden_size),
        )
        self.token_embedding = nn.Parameter(0.1 * torch.randn(token_index.token_count, hidden_size))
        self.output_weight = nn.Parameter(torch.zeros(low_cardinality_count, hidden_size), is_used)
        self.shared_basis = build_shared_basis(feature_spec, token_index)
        self.shared_token_embedding = self.shared_basis.create_embedding_table(hidden_size)
        self.shared_output_weight = self.shared_basis.create_embedding_table(hidden_size, is_used)
        head_logit_counts = self.block_logit_counts[len(feature_spec.low_cardinality_blocks) :]
        self.high_cardinality_head = HighCardinalityHead(token_index, self.shared_basis, head_logit_counts, hidden_size)
        self.pairwise_weights = nn.Parameter(
            torch.zeros(low_cardinality_count + 1, max(low_cardinality_count, 1)), is_used
        )
        """Shape (source tokens + 1, target tokens). All high-cardinality tokens map to the last, masked row."""
        self.output_bias = nn.Parameter(token_index.compute_log_odds(token_index.token_frequencies))
        self.count_bias = CountBias(feature_spec)
        self.continuous_bin_weights = nn.Buffer(
            torch.zeros(CONTINUOUS_BIN_COUNT * continuous_column_count, token_index.token_count)
        )
        """The logit bias of each token for each bin of each continuous column. Only calibration sets it."""

        blocks = feature_spec.column_blocks
        column_order = torch.tensor([column for block in blocks for column in block], dtype=torch.long)
        block_indices = torch.tensor([index for index, block in enumerate(blocks) for _ in block], dtype=torch.long)
        column_positions = column_order.argsort()
        token_positions = column_positions[token_index.column_indices]
        self.column_order = nn.Buffer(column_order, persistent=False)
        self.column_block_indices = nn.Buffer(block_indices[column_positions], persistent=False)
        self.token_column_positions = nn.Buffer(token_positions, persistent=False)

        positions = token_positions[:low_cardinality_count]
        causal_mask = torch.zeros_like(self.pairwise_weights)
        causal_mask[:low_cardinality_count, :low_cardinality_count] = positions[:, None] < positions
        self.scaled_causal_mask = nn.Buffer(causal_mask * PAIRWISE_WEIGHT_GAIN, persistent=False)

        choice_tokens: list[int] = []
        for logit_count, reference in zip(self.column_logit_counts, feature_spec.reference_tokens, strict=True):
            choice_tokens += [*range(reference), *range(reference + 1, logit_count + 1), reference]
        self.choice_to_token = nn.Buffer(torch.tensor(choice_tokens, dtype=torch.int32), persistent=False)
        """Maps the result of `sample_categorical` to a token: each column's other tokens, then its reference token."""

        is_source = self.high_cardinality_head.pairwise_row_indices > 0
        is_source[:low_cardinality_count] = True
        self.is_pairwise_source = nn.Buffer(is_source, persistent=False)
        """Whether each token has pairwise weights toward later columns."""

    def get_parameter_groups(self) -> ParameterGroups:
        """Return the optimizer settings of the parameters that do not use the default."""
        matrices = [
            *(layer.weight for layer in self.initial_state_network if isinstance(layer, nn.Linear)),
            self.high_cardinality_head.down_projection,
        ]
        tables = [
            self.token_embedding,
            self.shared_token_embedding,
            self.output_weight,
            self.shared_output_weight,
            self.high_cardinality_head.up_projection,
            self.high_cardinality_head.shared_up_projection,
        ]
        return {
            **dict.fromkeys(matrices, DENSE_MATRIX_GROUP),
            **dict.fromkeys(tables, EMBEDDING_TABLE_GROUP),
            self.pairwise_weights: PAIRWISE_TABLE_GROUP,
        }

    def compute_token_embeddings(self) -> Tensor:
        """Return the vector that each token adds to the hidden state, shape (tokens, hidden size)."""
        return self.shared_basis.add_shared_components(self.token_embedding, self.shared_token_embedding)

    def compute_cross_entropy_loss(
        self,
        states: Tensor,
        context: Tensor | None,
        sparse_tokens: SparseTokenBatch,
        is_observed: Tensor,
        noise: NoiseSource,
        logit_bias: Tensor | None = None,
    ) -> Tensor:
        """Return the summed cross-entropy of a batch, with teacher forcing.

        Args:
            states: Latents followed by Gaussianized values, shape (rows, state size).
            context: Added to the initial hidden state, shape (rows, hidden size).
            sparse_tokens: The true tokens.
            is_observed: The cells that count toward the loss, shape (rows, token columns).
            noise: The source of the dropout mask.
            logit_bias: Added to the logits, shape (rows, tokens).
        """
        head = self.high_cardinality_head
        hidden_state = self._compute_initial_state(states, context)
        if self.training and self.dropout_rate:
            is_dropped = noise.sample_uniform(hidden_state.shape[1]) < self.dropout_rate
            hidden_state = hidden_state + _DROPOUT_OFFSET * is_dropped

        cell_blocks, cell_order = self.column_block_indices[sparse_tokens.column_indices].sort(stable=True)
        block_cell_counts = cell_blocks.bincount(minlength=len(self.block_logit_counts)).tolist()
        block_row_indices = sparse_tokens.row_indices[cell_order].split(block_cell_counts)
        token_indices = sparse_tokens.token_indices[cell_order]
        block_embeddings = F.embedding(token_indices, self.compute_token_embeddings()).split(block_cell_counts)
        output_weights = self._compute_output_weights()
        bias = self.output_bias if logit_bias is None else self.output_bias + logit_bias
        block_logits = []
        for block_index, block_bias in enumerate(bias.split(self.block_logit_counts, -1)):
            block_logits.append(_compute_block_logits(output_weights[block_index], hidden_state, block_bias))
            hidden_state.index_add_(0, block_row_indices[block_index], block_embeddings[block_index])

        cell_weights = is_observed.T[self.column_order].float()
        has_reference_token = self.token_index.has_reference_token[self.column_order]
        first_head_block = len(self.feature_spec.low_cardinality_blocks)
        pairwise_tables = head.compute_pairwise_tables()
        loss = self._compute_low_cardinality_loss(
            block_logits[:first_head_block], sparse_tokens, has_reference_token, cell_weights
        )

        block_token_indices = token_indices.split(block_cell_counts)
        first_token_index = head.first_token_index
        source_rows: list[Tensor] = []
        for block_index in range(first_head_block, len(block_logits)):
            target_indices = block_token_indices[block_index]
            row_indices = block_row_indices[block_index]
            logits = _add_high_cardinality_pair_logits(block_logits[block_index], source_rows, pairwise_tables).T
            table_rows = head.pairwise_row_indices[target_indices]
            source_rows.append(table_rows.new_zeros(len(states)).index_put_((row_indices,), table_rows))
            position = block_index - len(block_logits)  # Counted from the end, where each block is one column.
            loss = loss + compute_categorical_loss(
                logits,
                target_indices.new_zeros(len(logits)),
                has_reference_token[None, position],
                (target_indices - first_token_index, row_indices),
                cell_weights[None, position],
            )
            first_token_index += len(logits)
        return loss

    def _compute_low_cardinality_loss(
        self,
        block_logits: list[Tensor],
        sparse_tokens: SparseTokenBatch,
        has_reference_token: Tensor,
        cell_weights: Tensor,
    ) -> Tensor:
        """Return the loss of all low-cardinality columns. The last two arguments have all columns in sampling order."""
        token_count = self.token_index.low_cardinality_token_count
        if not token_count:
            return cell_weights.new_zeros(())
        source_tokens = sparse_tokens._replace(token_indices=sparse_tokens.token_indices.clamp(max=token_count))
        pair_logits = source_tokens.sum_embeddings(self.pairwise_weights * self.scaled_causal_mask)
        logits = torch.cat(block_logits, 1).add_(pair_logits).T.contiguous()
        is_target = sparse_tokens.token_indices < token_count
        targets = sparse_tokens.token_indices[is_target], sparse_tokens.row_indices[is_target]
        columns = slice(len(cell_weights) - len(self.feature_spec.high_cardinality_columns))
        return compute_categorical_loss(
            logits,
            self.token_column_positions[:token_count],
            has_reference_token[columns],
            targets,
            cell_weights[columns],
        )

    def sample_tokens(
        self,
        states: Tensor,
        context: Tensor | None,
        noise: NoiseSource,
        token_weight_callback: TokenWeightCallback | None = None,
        token_probabilities: Tensor | None = None,
        log_allowed_mass: Tensor | None = None,
        logit_bias: Tensor | None = None,
        row_filter_callback: RowFilterCallback | None = None,
        corrector: RowCorrector | None = None,
    ) -> Tensor:
        """Sample tokens by ancestral sampling. Return shape (rows that pass the filter, token columns).

        Args:
            states: Latents followed by Gaussianized values, shape (rows, state size).
            context: Added to the initial hidden state, shape (rows, hidden size).
            noise: The source of one uniform value per cell.
            token_weight_callback: Reweights each column's tokens before it is sampled.
            token_probabilities: An output, shape (tokens, rows): each token's probability given the earlier tokens.
            log_allowed_mass: An output, shape (rows,). For each column, the log of the probability mass that
                `token_weight_callback` leaves is added to it.
            logit_bias: Added to the logits, shape (rows, tokens).
            row_filter_callback: Called before each block to discard rows.
            corrector: Tilts each column's logits, and records its tokens.
        """
        head = self.high_cardinality_head
        row_count = len(states)
        column_count = len(self.column_logit_counts)
        low_cardinality_count = self.token_index.low_cardinality_token_count
        hidden_state = self._compute_initial_state(states, context)
        bias = self._compute_sampling_bias(states, logit_bias)
        output_weights = self._compute_output_weights()
        token_embeddings = self.compute_token_embeddings()
        pairwise_tables = head.compute_pairwise_tables()
        choice_range = torch.arange(max(self.column_logit_counts), device=states.device)[:, None]
        choice_to_token = self.choice_to_token.split([count + 1 for count in self.column_logit_counts])

        uniform = noise.sample_uniform(column_count).T.contiguous()
        tokens = torch.full((column_count, row_count), -1, dtype=torch.int32, device=states.device)
        one_hot = states.new_zeros(low_cardinality_count, row_count)
        flag_counts = self.count_bias.initialize_counts(row_count)
        low_cardinality_tokens: SparseTokenBatch | None = None
        source_rows: list[Tensor] = []
        end = 0  # Each column has the token indices from `start` to `end`.
        for block_index, block in enumerate(self.feature_spec.column_blocks):
            accepted_indices = row_filter_callback(block_index, tokens) if row_filter_callback else None
            if accepted_indices is not None:
                hidden_state = hidden_state[accepted_indices]
                bias = bias if bias.ndim == 1 else bias[accepted_indices]
                uniform = uniform.index_select(1, accepted_indices)
                tokens = tokens.index_select(1, accepted_indices)
                one_hot = one_hot.index_select(1, accepted_indices)
                flag_counts = flag_counts.index_select(1, accepted_indices)
                source_rows = [table_rows[accepted_indices] for table_rows in source_rows]
                low_cardinality_tokens = None
                if corrector:
                    corrector.select_rows(accepted_indices)

            block_start = end
            block_end = block_start + self.block_logit_counts[block_index]
            is_low_cardinality = block_start < low_cardinality_count
            logits = _compute_block_logits(
                output_weights[block_index], hidden_state, bias[..., block_start:block_end]
            ).T
            if is_low_cardinality:
                logits = logits.contiguous()
                self._add_pair_logits(logits, one_hot, slice(0, block_start))
            else:
                low_cardinality_tokens = low_cardinality_tokens or self._index_low_cardinality_tokens(tokens)
                head_range = slice(block_start - low_cardinality_count, block_end - low_cardinality_count)
                logits += low_cardinality_tokens.sum_embeddings(head.low_cardinality_pair_weights[:, head_range]).T
                _add_high_cardinality_pair_logits(logits.T, source_rows, pairwise_tables)

            for column in block:
                start = end
                end = start + self.column_logit_counts[column]
                column_logits = logits[start - block_start : end - block_start]
                self._add_pair_logits(column_logits, one_hot, slice(block_start, start))
                self.count_bias.apply_bias(column, flag_counts, column_logits)
                if corrector:
                    corrector.tilt_logits(column, column_logits)
                token_weights = token_weight_callback(column, tokens) if token_weight_callback else None
                odds, reference_odds = self._convert_to_odds(column, column_logits, token_weights, log_allowed_mass)
                if token_probabilities is not None:
                    torch.div(odds, reference_odds + odds.sum(0), out=token_probabilities[start:end])
                choices = sample_categorical(odds, reference_odds, uniform[column])
                torch.index_select(choice_to_token[column], 0, choices, out=tokens[column])
                if corrector:
                    corrector.record_tokens(column, tokens[column])
                if is_low_cardinality:
                    torch.eq(choice_range[: end - start], choices, out=one_hot[start:end])
                    self.count_bias.update_counts(column, flag_counts, choices < end - start)
                else:
                    source_rows.append(F.pad(head.pairwise_row_indices[start:end], (0, 1))[choices])

            if is_low_cardinality:
                token_offsets, row_indices = one_hot[block_start:block_end].bool().nonzero().unbind(1)
            else:
                row_indices = (choices < block_end - block_start).nonzero()[:, 0]
                token_offsets = choices[row_indices]
            hidden_state.index_add_(
                0, row_indices, token_embeddings[block_start:block_end].index_select(0, token_offsets)
            )
        return tokens.T

    def _compute_initial_state(self, states: Tensor, context: Tensor | None) -> Tensor:
        hidden_state = self.initial_state_network(states).float()
        return hidden_state if context is None else hidden_state + context

    def _compute_output_weights(self) -> list[list[Tensor]]:
        """Return, for each block, the sequence of matrices that map the hidden state to its logits."""
        block_weights: list[list[Tensor]] = []
        logit_counts = self.block_logit_counts[: len(self.feature_spec.low_cardinality_blocks)]
        if logit_counts:
            weights = self.shared_basis.add_shared_components(self.output_weight, self.shared_output_weight)
            block_weights += [[matrix] for matrix in weights.split(logit_counts)]
        block_weights += self.high_cardinality_head.compute_output_weights()
        if self.training:  # The rescaling of inverted dropout.
            for matrices in block_weights:
                matrices[0] = matrices[0] / (1 - self.dropout_rate)
        return block_weights

    def _compute_sampling_bias(self, states: Tensor, logit_bias: Tensor | None) -> Tensor:
        """Return the logit terms that do not depend on sampled tokens, shape (tokens,) or (rows, tokens)."""
        bias = self.output_bias if logit_bias is None else self.output_bias + logit_bias
        continuous_column_count = len(self.feature_spec.continuous_indicator_columns)
        if not continuous_column_count:
            return bias
        bin_indices = compute_bin_indices(states[:, -continuous_column_count:])
        return F.embedding_bag(bin_indices, self.continuous_bin_weights, mode="sum").add_(bias)

    def _index_low_cardinality_tokens(self, tokens: Tensor) -> SparseTokenBatch:
        """Return the low-cardinality cells of `tokens`, shape (columns, rows), in sparse form."""
        high_cardinality_columns = self.column_order[-len(self.feature_spec.high_cardinality_columns) :]
        return self.token_index(tokens.index_fill(0, high_cardinality_columns, -1).T)

    def _convert_to_odds(
        self, column: int, logits: Tensor, token_weights: Tensor | None, log_allowed_mass: Tensor | None
    ) -> tuple[Tensor, Tensor | float]:
        """Return the weighted odds of the non-reference tokens, in place of `logits`, and of the reference token."""
        reference = self.feature_spec.reference_tokens[column]
        odds = logits.clamp_(-MAX_ABSOLUTE_LOGIT, MAX_ABSOLUTE_LOGIT).exp_()
        reference_odds = float(reference < len(self.feature_spec.token_frequencies[column]))
        if token_weights is None:
            return odds, reference_odds
        unweighted_total = reference_odds + odds.sum(0)
        odds *= torch.cat([token_weights[:reference], token_weights[reference + 1 :]])
        weighted_reference_odds = token_weights[reference : reference + 1].sum(0)
        if log_allowed_mass is not None:
            log_allowed_mass += ((weighted_reference_odds + odds.sum(0)) / unweighted_total).log()
        return odds, weighted_reference_odds

    def _add_pair_logits(self, logits: Tensor, one_hot: Tensor, sources: slice) -> None:
        """Add the pairwise term of the `sources` tokens to the logits of the tokens that directly follow them.

        Args:
            logits: Shape (target tokens, rows). Updated in place.
            one_hot: Indicators of the tokens sampled so far, shape (low-cardinality tokens, rows).
            sources: A range of token indices, which may be empty.
        """
        weights = self.pairwise_weights[sources, sources.stop : sources.stop + len(logits)]
        accumulate_product(logits, weights.T, one_hot[sources], PAIRWISE_WEIGHT_GAIN)


def compute_bin_indices(gaussianized_values: Tensor) -> Tensor:
    """Map `gaussianized_values`, shape (rows, columns), to rows of `continuous_bin_weights`, by equiprobable bins."""
    levels = torch.special.ndtr(gaussianized_values.float())
    bins = (levels * CONTINUOUS_BIN_COUNT).long().clamp_(0, CONTINUOUS_BIN_COUNT - 1)
    return bins + CONTINUOUS_BIN_COUNT * torch.arange(bins.shape[1], device=bins.device)


def _compute_block_logits(matrices: list[Tensor], hidden_state: Tensor, bias: Tensor) -> Tensor:
    """Return a block's logits without the pairwise term, shape (rows, block's tokens)."""
    activations = hidden_state.relu()
    for matrix in matrices[:-1]:
        activations = F.linear(activations, matrix)
    return F.linear(activations, matrices[-1], bias)


def _add_high_cardinality_pair_logits(logits: Tensor, source_rows: list[Tensor], tables: list[Tensor]) -> Tensor:
    """Add the pairwise term of the earlier high-cardinality columns to a column's `logits`, in place.

    `source_rows` has, for each earlier column, the row of `tables` that each batch row's token selects.
    """
    if not source_rows:
        return logits
    pair_logits = F.embedding_bag(torch.stack(source_rows, 1), tables[len(source_rows) - 1], mode="sum")
    return logits.add_(pair_logits, alpha=PAIRWISE_WEIGHT_GAIN)
