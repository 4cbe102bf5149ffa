"""Calibration of how many flags of each group a row has, through the decoder's `CountBias`."""

import torch
from torch import Tensor

from scoehr.models.latent_diffusion.count_bias import COUNT_BIN_COUNT, CountBias
from scoehr.models.latent_diffusion.token_index import TokenIndex
from scoehr.training.batch_source import BLOCK_ROW_COUNT
from scoehr.training.calibration.context import MIN_SUPPORT_ROW_COUNT, CalibrationContext
from scoehr.training.calibration.marginals import BIAS_STEP_MULTIPLIER, TokenSample

POSITION_BIN_COUNT = 12
"""A group's flags share biases within this many bins of consecutive flags. The last bins are small, because a row
without a flag may still need one."""


class FlagCountCalibrator:
    """Matches the flag counts of every flag group."""

    def __init__(self, context: CalibrationContext) -> None:
        decoder = context.autoencoder.decoder
        real_tokens = context.first_visit_rows["tokens"]
        self.group_matchers = [
            FlagGroupMatcher(decoder.count_bias, columns, decoder.token_index, real_tokens)
            for columns in decoder.count_bias.flag_groups
        ]

    def update_model(self, sample: TokenSample) -> None:
        """Move each group's biases part of the way from the rates in `sample` to the real ones."""
        batch = sample.batch
        for matcher in self.group_matchers:
            matcher.update_biases(batch.tokens, batch.token_probabilities, BIAS_STEP_MULTIPLIER * sample.step_size)


class FlagGroupMatcher:
    """Matches the rate at which one group's flags are set, by position bin and by the number of flags already set.

    Args:
        count_bias: The module whose biases are updated.
        columns: The group's columns, in sampling order.
        token_index: The decoder's token index.
        real_tokens: Shape (rows, token columns).
    """

    def __init__(self, count_bias: CountBias, columns: list[int], token_index: TokenIndex, real_tokens: Tensor) -> None:
        _, first_bias_row = count_bias.group_and_row_by_column[columns[0]]
        self.logit_biases = count_bias.logit_biases.narrow(0, first_bias_row, len(columns))
        self.token_index = token_index
        self.column_indices = token_index.column_indices.new_tensor(columns)
        self.flag_frequencies = self._sum_by_flag(token_index.token_frequencies)
        remaining_mass = self.flag_frequencies.flip(0).cumsum(0).flip(0) / self.flag_frequencies.sum()
        self.position_bins = (remaining_mass.sqrt() * POSITION_BIN_COUNT).long().clamp(max=POSITION_BIN_COUNT - 1)
        block_counts = [self._count_observed_and_expected(block) for block in real_tokens.split(BLOCK_ROW_COUNT)]
        self.observed_counts, self.expected_counts = torch.stack(block_counts).sum(0)
        self.has_low_support = (self.observed_counts < MIN_SUPPORT_ROW_COUNT)[self.position_bins]

    def update_biases(self, tokens: Tensor, token_probabilities: Tensor, step_size: float) -> None:
        """Move the biases from the rates of generated rows toward the real rates.

        Args:
            tokens: The generated rows, shape (rows, token columns).
            token_probabilities: The probabilities that they were sampled with, shape (tokens, rows).
            step_size: The fraction of the clipped log rate ratio to apply.
        """
        generated_counts, generated_exposure = self._count_observed_and_expected(tokens, token_probabilities)
        common_exposure = torch.maximum(self.expected_counts, generated_exposure)
        scaled_real = self.observed_counts * common_exposure / self.expected_counts.clamp(min=1e-9)
        scaled_generated = generated_counts * common_exposure / generated_exposure.clamp(min=1e-9)
        log_ratios = ((scaled_real + 1) / (scaled_generated + 1)).log().clamp(-1, 1) * (generated_exposure > 0)
        self.logit_biases.add_(log_ratios[self.position_bins], alpha=step_size)
        self.logit_biases.masked_fill_(self.has_low_support & (self.logit_biases > 0), 0)

    def _sum_by_flag(self, token_values: Tensor) -> Tensor:
        """Sum `token_values`, shape (tokens, ...), over each flag's non-reference tokens."""
        sums = token_values.new_zeros(len(self.token_index.reference_tokens), *token_values.shape[1:])
        return sums.index_add_(0, self.token_index.column_indices, token_values)[self.column_indices]

    def _count_observed_and_expected(self, tokens: Tensor, token_probabilities: Tensor | None = None) -> Tensor:
        """Count the flags that are set, and those expected under independence. Shape (2, position bins, count bins)."""
        is_set = (tokens[:, self.column_indices] != self.token_index.reference_tokens[self.column_indices]).T
        earlier_counts = is_set.cumsum(0).sub_(is_set.long()).clamp_(max=COUNT_BIN_COUNT - 1)
        flat_bins = earlier_counts.add_(COUNT_BIN_COUNT * self.position_bins[:, None]).ravel()
        observed = is_set.float() if token_probabilities is None else self._sum_by_flag(token_probabilities)
        expected = self.flag_frequencies[:, None].expand_as(observed)
        sums = self.flag_frequencies.new_zeros(2, POSITION_BIN_COUNT * COUNT_BIN_COUNT, dtype=torch.double)
        sums[0].index_add_(0, flat_bins, observed.double().ravel())
        sums[1].index_add_(0, flat_bins, expected.double().ravel())
        return sums.view(2, POSITION_BIN_COUNT, COUNT_BIN_COUNT).float()
