"""Calibration of token co-occurrence, for the pairs whose error exceeds sampling noise.

Training regularizes all pairwise weights, because most would fit noise, and so underestimates the few strong ones. It
also conditions on each row's posterior latent and never on a generated one. Both cause errors in generated rows, such
as a prostate diagnosis in a woman. Calibration alternates between sampling rows and updating the weights. An L1 (lasso)
penalty leaves every pair unchanged whose count is within tolerance.

In each pair, the *source* feature is sampled before the *target* feature.
"""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from scoehr.models.latent_diffusion.decoder import PAIRWISE_WEIGHT_GAIN, AutoregressiveDecoder, compute_bin_indices
from scoehr.models.latent_diffusion.shared_embeddings import compute_mid_quantile_levels
from scoehr.models.noise import NoiseSource
from scoehr.training.batch_source import BLOCK_ROW_COUNT
from scoehr.training.calibration.context import MIN_SUPPORT_ROW_COUNT, CalibrationContext
from scoehr.training.calibration.marginals import TokenSample

FALSE_POSITIVE_PAIRS_PER_ROW = 0.25
"""The expected number of pairs, per real row, that may exceed the tolerance by sampling noise alone. Fitting such pairs
reveals information about individual patients."""
LARGE_TABLE_ROW_COUNT = 25_000
"""A smaller table is allowed proportionally fewer false positives per row, as training has fitted more of its noise."""
MAX_NEWTON_STEP = 5.0
MIN_AVERAGING_RATE = 0.2
NUMERIC_BIN_COUNT = 6


class _CooccurrenceCounts(NamedTuple):
    joint_counts: Tensor
    """Shape (source features, target features)."""
    source_counts: Tensor
    """Shape (source features, 1)."""
    target_counts: Tensor
    """Shape (target features,)."""

    def compute_variance(self, joint_counts: Tensor) -> Tensor:
        """Return the approximate variance of `joint_counts`, with both marginal counts fixed."""
        cells = (joint_counts, self.source_counts - joint_counts, self.target_counts - joint_counts)
        return torch.stack([cell.clamp(min=0).add_(0.5).reciprocal_() for cell in cells]).sum(0).reciprocal_()


class _GroupedTokenFeatures(NamedTuple):
    """Tokens followed by their groups. An error too small to detect for one age or diagnosis can show in a group."""

    group_indices: Tensor
    """Each token's 1-based group, or 0 for none."""
    column_positions: Tensor
    """The position of each token's column in the sampling order."""

    def append_group_sums(self, token_values: Tensor) -> Tensor:
        """Map `token_values`, shape (tokens, n), to shape (features, n)."""
        group_sums = token_values.new_zeros(int(self.group_indices.max()) + 1, token_values.shape[1])
        group_sums.index_add_(0, self.group_indices, token_values)
        return torch.cat([token_values, group_sums[1:]])

    def distribute_to_tokens(self, feature_values: Tensor) -> Tensor:
        """Add each group's values to those of its tokens. This is the transpose of `append_group_sums`."""
        token_count = len(self.group_indices)
        group_values = F.pad(feature_values[token_count:], (0, 0, 1, 0))
        return group_values[self.group_indices].add_(feature_values[:token_count])

    def get_feature_positions(self) -> Tensor:
        """Return the position of each feature's column in the sampling order."""
        group_positions = self.column_positions.new_zeros(int(self.group_indices.max()) + 1)
        group_positions.scatter_(0, self.group_indices, self.column_positions)
        return torch.cat([self.column_positions, group_positions[1:]])


class _CooccurrenceCounter:
    """Counts pairs of features. The source features also include the bins of the continuous columns."""

    def __init__(self, decoder: AutoregressiveDecoder) -> None:
        self.token_index = decoder.token_index
        self.is_pairwise_source = decoder.is_pairwise_source
        bin_count = len(decoder.continuous_bin_weights)
        group_indices = _assign_token_groups(decoder)
        self.target_features = _GroupedTokenFeatures(group_indices, decoder.token_column_positions)
        self.source_features = _GroupedTokenFeatures(
            F.pad(group_indices[self.is_pairwise_source], (0, bin_count)),
            F.pad(decoder.token_column_positions[self.is_pairwise_source], (0, bin_count), value=-1),
        )

    def count_cooccurrences(
        self, tokens: Tensor, gaussianized_values: Tensor, token_probabilities: Tensor | None = None
    ) -> _CooccurrenceCounts:
        """Count the pairs in a batch.

        Args:
            tokens: Shape (rows, token columns).
            gaussianized_values: Shape (rows, continuous columns).
            token_probabilities: Shape (tokens, rows). If present, they replace the sampled target tokens, which
                removes most of the variance (Rao-Blackwellization).
        """
        sparse_tokens = self.token_index(tokens)
        if token_probabilities is None:
            token_probabilities = gaussianized_values.new_zeros(self.token_index.token_count, len(tokens))
            token_probabilities[sparse_tokens.token_indices, sparse_tokens.row_indices] = 1
        # The appended column of ones yields the source counts.
        targets = F.pad(self.target_features.append_group_sums(token_probabilities).T, (0, 1), value=1).contiguous()

        is_source = self.is_pairwise_source[sparse_tokens.token_indices]
        token_sources = (self.is_pairwise_source.cumsum(0) - 1)[sparse_tokens.token_indices[is_source]]
        bin_sources = int(self.is_pairwise_source.sum()) + compute_bin_indices(gaussianized_values).ravel()
        bin_row_indices = torch.arange(len(tokens), device=tokens.device).repeat_interleave(
            gaussianized_values.shape[1]
        )
        source_indices = torch.cat([token_sources, bin_sources])
        row_indices = torch.cat([sparse_tokens.row_indices[is_source], bin_row_indices])

        source_counts = source_indices.bincount(minlength=len(self.source_features.group_indices))
        offsets = source_counts.cumsum(0) - source_counts
        sums = F.embedding_bag(row_indices[source_indices.argsort(stable=True)], targets, offsets, mode="sum")
        sums = self.source_features.append_group_sums(sums)
        return _CooccurrenceCounts(sums[:, :-1], sums[:, -1:], targets.sum(0)[:-1])


class PairwiseCalibrator:
    """Matches co-occurrence counts by regularized dual averaging of diagonal Newton steps."""

    def __init__(self, context: CalibrationContext) -> None:
        self.decoder = context.autoencoder.decoder
        self.counter = _CooccurrenceCounter(self.decoder)
        self.real_row_count = len(context.first_visit_rows["tokens"])
        self.real_counts = self._count_real_pairs(context)
        joint_counts, source_counts, target_counts = self.real_counts

        source_positions = self.counter.source_features.get_feature_positions()
        self.is_adjustable = source_positions[:, None] < self.counter.target_features.get_feature_positions()
        self.is_adjustable &= (source_counts >= MIN_SUPPORT_ROW_COUNT) & (target_counts >= MIN_SUPPORT_ROW_COUNT)
        self.has_low_support = joint_counts < MIN_SUPPORT_ROW_COUNT
        self.min_variance = self.real_counts.compute_variance(joint_counts)
        self.tolerance = _compute_tolerance(self.real_row_count, (self.is_adjustable & ~self.has_low_support).sum())

        self.average_generated_counts = joint_counts.clone()
        self.accumulated_steps = torch.zeros_like(self.average_generated_counts)
        self.accumulated_penalties = torch.zeros_like(self.average_generated_counts)
        self.applied_weights = torch.zeros_like(self.average_generated_counts)

    def update_model(self, sample: TokenSample) -> None:
        """Move the pairwise weights from the co-occurrence counts in `sample` toward the real ones."""
        real = self.real_counts
        generated = self.counter.count_cooccurrences(*sample.batch)
        # The residual is how many more real rows' worth of each pair is needed, after adjusting for both marginals.
        row_count_ratio = self.real_row_count / len(sample.batch.tokens)
        residuals = real.joint_counts * (generated.source_counts / real.source_counts.clamp(min=1) * row_count_ratio)
        residuals -= generated.joint_counts * (real.target_counts / (generated.target_counts + 1e-9))
        averaging_rate = max(MIN_AVERAGING_RATE, 1 / (sample.iteration + 1))
        self.average_generated_counts.lerp_(real.joint_counts - residuals, averaging_rate)
        variance = real.compute_variance(self.average_generated_counts).clamp_(min=self.min_variance)

        # Dual averaging: the iterations' noise cancels in the accumulated steps before they are soft-thresholded.
        newton_steps = residuals.div_(variance).clamp_(-MAX_NEWTON_STEP, MAX_NEWTON_STEP).mul_(self.is_adjustable)
        self.accumulated_steps.add_(newton_steps, alpha=sample.step_size)
        self.accumulated_penalties.add_(variance.rsqrt_(), alpha=sample.step_size * self.tolerance)
        upper_thresholds = self.accumulated_penalties.masked_fill(self.has_low_support, torch.inf)
        weights = self.accumulated_steps - self.accumulated_steps.clamp(-self.accumulated_penalties, upper_thresholds)
        feature_changes = weights - self.applied_weights
        self.applied_weights = weights

        # The biases compensate for the change's effect on the marginal frequencies.
        source_features = self.counter.source_features
        target_features = self.counter.target_features
        marginal_drift = (feature_changes * real.joint_counts).sum(0) / real.target_counts.clamp(min=1)
        self.decoder.output_bias.sub_(target_features.distribute_to_tokens(marginal_drift[:, None])[:, 0])
        token_changes = target_features.distribute_to_tokens(source_features.distribute_to_tokens(feature_changes).T).T
        _update_pairwise_weights(self.decoder, token_changes)

    def _count_real_pairs(self, context: CalibrationContext) -> _CooccurrenceCounts:
        real_rows = context.first_visit_rows
        noise = NoiseSource((context.seed,), self.real_row_count, device=context.device)
        gaussianized_values = context.model.diffusion.gaussian_imputer(real_rows["quantiles"], noise)
        block_counts = map(
            self.counter.count_cooccurrences,
            real_rows["tokens"].split(BLOCK_ROW_COUNT),
            gaussianized_values.split(BLOCK_ROW_COUNT),
        )
        total_counts = next(block_counts)
        for counts in block_counts:
            total_counts = _CooccurrenceCounts(*map(torch.add, total_counts, counts))
        return total_counts


def _compute_tolerance(row_count: int, pair_count: Tensor) -> float:
    """Return the tolerance in standard errors: at least 1, and enough to limit the expected false positives."""
    false_positive_count = FALSE_POSITIVE_PAIRS_PER_ROW * row_count * min(1, row_count / LARGE_TABLE_ROW_COUNT)
    false_positive_rate = (false_positive_count / pair_count).clamp(max=1)
    return float(-torch.special.ndtri(false_positive_rate / 2).clamp(max=-1))


def _update_pairwise_weights(decoder: AutoregressiveDecoder, logit_changes: Tensor) -> None:
    """Add `logit_changes`, shape (source tokens + continuous bins, tokens), to the decoder's pairwise terms."""
    head = decoder.high_cardinality_head
    low_cardinality = slice(head.first_token_index)
    high_cardinality = slice(head.first_token_index, None)
    decoder.pairwise_weights[low_cardinality, low_cardinality] += (
        logit_changes[low_cardinality, low_cardinality] / PAIRWISE_WEIGHT_GAIN
    )
    head.low_cardinality_pair_weights.add_(logit_changes[low_cardinality, high_cardinality])
    # The first high-cardinality column has no earlier one, and hence no table.
    column_changes = logit_changes[high_cardinality].split([head.first_token_index, *head.column_logit_counts], 1)[2:]
    for table, changes in zip(head.pairwise_weights, column_changes, strict=True):
        table[1:] += changes[: len(table) - 1] / PAIRWISE_WEIGHT_GAIN
    source_token_count = len(logit_changes) - len(decoder.continuous_bin_weights)
    decoder.continuous_bin_weights.add_(logit_changes[source_token_count:])


def _assign_token_groups(decoder: AutoregressiveDecoder) -> Tensor:
    """Return each token's 1-based group, or 0. A group is a quantile bin or a code prefix within one column."""
    feature_spec = decoder.feature_spec
    group_keys = {
        (column, token): feature_spec.code_prefix_groups[code][1] for column, token, code in feature_spec.code_tokens
    }
    for column, numeric_token_count in feature_spec.numeric_token_counts.items():
        if numeric_token_count >= 2 * NUMERIC_BIN_COUNT:
            levels = compute_mid_quantile_levels(feature_spec.token_frequencies[column][:numeric_token_count])
            bins = (levels * NUMERIC_BIN_COUNT).long().tolist()
            group_keys |= {(column, token): bin_index for token, bin_index in enumerate(bins)}

    indices_by_column = decoder.token_index.get_indices_by_column()
    indices_by_group = defaultdict(list)
    for (column, token), group_key in group_keys.items():
        if (index := indices_by_column[column][token]) >= 0:
            indices_by_group[column, group_key].append(index)
    groups = [indices for indices in indices_by_group.values() if len(indices) > 1]
    group_indices = torch.zeros_like(decoder.token_index.column_indices)
    for group_index, indices in enumerate(groups, 1):
        group_indices[indices] = group_index
    return group_indices
