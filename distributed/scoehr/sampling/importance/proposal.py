"""The proposal distribution q for importance sampling from the model's conditional distribution p.

Masking a token affects only the columns that the decoder samples after it. The importance weight p(row) / q(row)
accounts for its effect on the earlier columns and on the diffusion state. The pilot run tilts q toward p, so that the
weights are nearly equal.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from scoehr.config.features import FeatureSpec
from scoehr.models.latent_diffusion.history import HistoryBatch
from scoehr.models.noise import CPU_DEVICE, NoiseSource
from scoehr.preprocessing.codec import TableCodec
from scoehr.preprocessing.sequences.history_features import ArrayDict, create_empty_history
from scoehr.sampling.conditional_model import ConditionalModel
from scoehr.sampling.conditions.noise_projection import (
    LINEARIZATION_SAMPLE_COUNT,
    FixedInitialNoise,
    TruncatedNormalProposal,
)
from scoehr.sampling.conditions.token_constraints import TokenConstraints
from scoehr.sampling.sequences.rollout import SequenceRollout

MAX_TRUNCATION_MASS = 0.6
"""Intervals with at least this probability are left to rejection instead of truncation."""

AnyOfMaskGroup = dict[int, tuple[np.ndarray, float]]
"""For each token column: its mask, and the probability that a column sampled later satisfies its own mask."""


class CandidateBatch(NamedTuple):
    """Rows sampled from a proposal."""

    tokens: np.ndarray
    """Shape (rows, token columns)."""
    gaussianized_values: np.ndarray
    """Shape (rows, Gaussianized columns)."""
    importance_weights: np.ndarray
    """Shape (rows,). Their mean over all candidates estimates the model's probability of the constraints."""

    @classmethod
    def concatenate_batches(cls, batches: "list[CandidateBatch]") -> Self:
        """Concatenate the rows of `batches`."""
        return cls(*map(np.concatenate, zip(*batches, strict=True)))


@dataclass(frozen=True)
class Proposal:
    """The modifications of the model's sampling procedure that define q."""

    odds_multipliers: dict[int, np.ndarray]
    """By token column index, the multiplier of each token's odds, shape (tokens,). It is 0 for a forbidden token."""
    any_of_mask_groups: list[AnyOfMaskGroup]
    """A row must satisfy at least one mask of each group."""
    truncated_normal: TruncatedNormalProposal | None
    noise_mean: np.ndarray
    """The mean of the diffusion's initial noise, followed by the mean of the selection noise of `truncated_normal`."""
    first_visit_history: ArrayDict | None
    """For a model of visit sequences, the one-row history of a first visit."""
    guided_block_count: int
    """The number of leading decoder blocks that are guided. Candidates are rejected before the rest are sampled."""

    @classmethod
    def from_constraints(cls, constraints: TokenConstraints, codec: TableCodec, model: ConditionalModel) -> Self:
        """Build the untilted proposal that enforces `constraints` on the features of `codec` in `model`."""
        index_by_name = {name: index for index, name in enumerate(codec.token_columns)}
        odds_multipliers = {
            index_by_name[name]: mask.astype(np.float32) for name, mask in constraints.token_masks.items()
        }
        guided_columns = {index_by_name[name] for name in constraints.conditioned_columns}

        first_visit_history = None
        if codec.sequence_statistics:
            first_visit_history = create_empty_history(codec, 1)
            for column_index, mask in SequenceRollout(codec).get_token_masks(first_visit_history).items():
                odds_multipliers[column_index] = odds_multipliers.get(column_index, 1) * mask[0].astype(np.float32)
                guided_columns.add(column_index)

        any_of_mask_groups = []
        for mask_by_name in constraints.any_of_mask_groups:
            masks = {index_by_name[name]: mask for name, mask in mask_by_name.items()}
            any_of_mask_groups.append(_compute_lookahead_probabilities(masks, model.feature_spec))
            guided_columns.update(masks)

        quantile_intervals = {
            codec.gaussianized_columns.index(name): intervals
            for name, intervals in constraints.quantile_intervals.items()
            if np.diff(intervals).sum() < MAX_TRUNCATION_MASS
        }
        truncated_normal = None
        if quantile_intervals:
            history = _repeat_history(first_visit_history, LINEARIZATION_SAMPLE_COUNT, CPU_DEVICE)
            truncated_normal = TruncatedNormalProposal.from_intervals(quantile_intervals, model, history)

        noise_mean = np.zeros(model.state_size + len(quantile_intervals), np.float32)
        blocks = model.feature_spec.column_blocks
        guided_block_count = max(
            (block_number for block_number, block in enumerate(blocks, 1) if guided_columns.intersection(block)),
            default=0,
        )
        return cls(
            odds_multipliers, any_of_mask_groups, truncated_normal, noise_mean, first_visit_history, guided_block_count
        )

    def sample_accepted_candidates(
        self, model: ConditionalModel, noise: NoiseSource, max_weight: float
    ) -> CandidateBatch:
        """Sample a candidate from `model` for each row of `noise`; accept with probability weight / `max_weight`."""
        return self._sample_candidates(model, noise, max_weight * noise.sample_uniform(), None)[0]

    def sample_pilot_candidates(self, model: ConditionalModel, noise: NoiseSource) -> tuple[CandidateBatch, Tensor]:
        """Sample a candidate from `model` for each row of `noise`, without rejection.

        Returns:
            The candidates, and the gradient of each one's log q with respect to `noise_mean` and then the decoder's
            logits, shape (parameters, rows).
        """
        token_probabilities = torch.zeros(model.logit_count, noise.row_count)
        accept_all_thresholds = torch.full((noise.row_count,), -1)
        candidates, shifted_noise = self._sample_candidates(model, noise, accept_all_thresholds, token_probabilities)
        if model.logit_count:
            logit_indices, row_indices = model.locate_token_logits(torch.from_numpy(candidates.tokens))
            token_probabilities[logit_indices, row_indices] -= 1
        logit_gradients = token_probabilities.neg_()  # indicator minus probability
        noise_gradients = (shifted_noise - torch.from_numpy(self.noise_mean)).T
        return candidates, torch.cat([noise_gradients, logit_gradients])

    def _sample_candidates(
        self,
        model: ConditionalModel,
        noise: NoiseSource,
        acceptance_thresholds: Tensor,
        token_probabilities: Tensor | None,
    ) -> tuple[CandidateBatch, Tensor]:
        """Return the candidates whose weights exceed `acceptance_thresholds`, and the shifted noise of all."""
        noise_mean = torch.from_numpy(self.noise_mean).to(noise.device)
        shifted_noise = noise.sample_normal(len(noise_mean)) + noise_mean
        log_weights = noise_mean @ noise_mean / 2 - shifted_noise @ noise_mean
        history = _repeat_history(self.first_visit_history, noise.row_count, noise.device)

        state_size = model.state_size
        initial_noise = shifted_noise[:, :state_size]
        fixed_values = shifted_noise.new_full((noise.row_count, state_size - model.latent_size), torch.nan)
        if self.truncated_normal:
            selection_noise = shifted_noise[:, state_size:]
            initial_noise, target_values, log_probabilities = self.truncated_normal(initial_noise, selection_noise)
            fixed_values[:, list(self.truncated_normal.quantile_intervals)] = target_values
            log_weights += log_probabilities
        states = model.sample_states(FixedInitialNoise(initial_noise, noise), history=history)
        states[:, model.latent_size :] = states[:, model.latent_size :].where(fixed_values.isnan(), fixed_values)

        guidance = _DecoderGuidance(self, log_weights, acceptance_thresholds)
        tokens = model.decode_states(
            states, noise, guidance, log_weights, history, token_probabilities, guidance.filter_rows
        )
        if guidance.accepted_indices is None:
            tokens = tokens[guidance.select_accepted_rows(tokens.T)]
        values = model.calibrate_values(states, fixed_values)
        candidates = CandidateBatch(
            tokens.cpu().numpy(),
            values[guidance.accepted_indices].cpu().numpy(),
            guidance.importance_weights[guidance.accepted_indices].cpu().numpy(),
        )
        return candidates, shifted_noise


class _DecoderGuidance:
    """The decoder's token weight callback and row filter.

    It records the odds multipliers that it applied, because the importance weights must divide by them.
    """

    importance_weights: Tensor

    def __init__(self, proposal: Proposal, log_weights: Tensor, acceptance_thresholds: Tensor) -> None:
        """The decoder adds each column's log normalizer to `log_weights`, shape (rows,), in place."""
        self.proposal = proposal
        self.log_weights = log_weights
        self.acceptance_thresholds = acceptance_thresholds
        self.device = acceptance_thresholds.device
        self.accepted_indices: Tensor | None = None
        self.applied_multipliers: dict[int, Tensor] = {}
        self.satisfied_group_masks = [
            torch.zeros(1, dtype=torch.bool, device=self.device) for _ in proposal.any_of_mask_groups
        ]
        self.pending_checks: list[tuple[int, int, Tensor]] = []

    def __call__(self, column_index: int, tokens: Tensor) -> Tensor | None:
        """Return the odds multipliers of `column_index`, given the `tokens` so far, shape (columns, rows)."""
        if self.accepted_indices is not None:
            return None
        while self.pending_checks:
            group_index, previous_column, mask = self.pending_checks.pop()
            is_satisfied = mask[tokens[previous_column].long()]
            self.satisfied_group_masks[group_index] = self.satisfied_group_masks[group_index] | is_satisfied
        if column_index in self.proposal.odds_multipliers:
            multipliers = torch.from_numpy(self.proposal.odds_multipliers[column_index]).to(self.device)
            self.applied_multipliers[column_index] = multipliers[:, None]
        for group_index, group in enumerate(self.proposal.any_of_mask_groups):
            if column_index not in group:
                continue
            mask_array, lookahead_probability = group[column_index]
            mask = torch.from_numpy(mask_array).to(self.device)
            multipliers = torch.where(mask[:, None] | self.satisfied_group_masks[group_index], 1, lookahead_probability)
            self.applied_multipliers[column_index] = self.applied_multipliers.get(column_index, 1) * multipliers
            self.pending_checks.append((group_index, column_index, mask))
        return self.applied_multipliers.get(column_index)

    def filter_rows(self, sampled_block_count: int, tokens: Tensor) -> Tensor | None:
        """Return the accepted row indices after the last guided block, and None at every other block."""
        return self.select_accepted_rows(tokens) if sampled_block_count == self.proposal.guided_block_count else None

    def select_accepted_rows(self, tokens: Tensor) -> Tensor:
        """Finalize the importance weights from `tokens`, shape (columns, rows), and return the accepted indices."""
        row_count = len(self.acceptance_thresholds)
        for column_index, multipliers in self.applied_multipliers.items():
            sampled_multipliers = multipliers.expand(-1, row_count).gather(0, tokens[None, column_index].long())[0]
            self.log_weights -= sampled_multipliers.log()
        self.importance_weights = self.log_weights.double().exp().nan_to_num(posinf=0)
        self.accepted_indices = (self.importance_weights > self.acceptance_thresholds).nonzero()[:, 0]
        return self.accepted_indices


def _repeat_history(history: ArrayDict | None, row_count: int, device: torch.device) -> HistoryBatch | None:
    if not history:
        return None
    return {name: torch.from_numpy(array.repeat(row_count, 0)).to(device) for name, array in history.items()}


def _compute_lookahead_probabilities(masks: dict[int, np.ndarray], feature_spec: FeatureSpec) -> AnyOfMaskGroup:
    """Pair each mask with the probability that a later column satisfies its own, assuming independent columns."""
    sampling_order = [index for block in feature_spec.column_blocks for index in block if index in masks]
    group = {}
    lookahead_probability = 0.0
    for column_index in reversed(sampling_order):
        group[column_index] = (masks[column_index], lookahead_probability)
        mask_probability = float(np.dot(feature_spec.token_frequencies[column_index], masks[column_index]))
        lookahead_probability += (1 - lookahead_probability) * mask_probability
    return group
