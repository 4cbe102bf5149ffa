"""Calibration of token frequencies at first and later visits, and of recurrence between visits.

The visits are generated conditional on real histories.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from scoehr.models.batch import Batch
from scoehr.models.latent_diffusion.history import COLUMN_BIAS_GAIN, TOKEN_HISTORY_KEYS
from scoehr.training.calibration.context import CalibrationContext
from scoehr.training.calibration.marginals import compute_logit_correction, count_tokens

FIRST_VISIT_BATCH_COUNTS = (1, 1, 4)
LATER_VISIT_BATCH_COUNTS = (2, 2, 2, 2, 2, 2, 4)
"""The number of micro-batches in each iteration."""
RECURRENCE_MATCHING_ITERATIONS = 5
"""Recurrence biases change the token frequencies, so the remaining iterations correct only the frequencies."""
SMOOTHING_ROW_COUNT = 2
"""Real token counts get this many rows at the generated frequencies, so that rare tokens do not fit single patients."""
PSEUDOCOUNT = 20
"""Added to the counts of recurrences and changes, so that a column with few of them keeps its trained bias."""


class VisitSample(NamedTuple):
    """One iteration's generated visits."""

    rows: Batch
    """The real histories, with the generated tokens under the key "tokens"."""
    token_frequencies: Tensor
    """Each token's mean probability, adjusted for forced terminations, shape (tokens,)."""
    is_later_visit: bool
    iteration: int


def generate_first_visit_samples(context: CalibrationContext) -> Iterator[VisitSample]:
    """Yield one sample of first visits per iteration, if the table of `context` has visits and token columns."""
    if context.model.feature_spec.has_visits and context.model.autoencoder:
        for iteration, batch_count in enumerate(FIRST_VISIT_BATCH_COUNTS):
            rows, frequencies = _generate_visits(context, context.first_visit_rows, batch_count)
            yield VisitSample(rows, frequencies, is_later_visit=False, iteration=iteration)


def generate_later_visit_samples(context: CalibrationContext) -> Iterator[VisitSample]:
    """Yield one sample of later visits per iteration, if the real rows of `context` include later visits."""
    if context.model.feature_spec.has_visits and context.model.autoencoder and len(context.later_visit_rows["visit"]):
        for iteration, batch_count in enumerate(LATER_VISIT_BATCH_COUNTS):
            rows, frequencies = _generate_visits(context, context.later_visit_rows, batch_count)
            yield VisitSample(rows, frequencies, is_later_visit=True, iteration=iteration)


class VisitFrequencyCalibrator:
    """Matches the token frequencies of first or later visits through `HistoryBias.visit_bias`."""

    def __init__(self, context: CalibrationContext) -> None:
        self.context = context
        self.history_bias = context.autoencoder.history_bias

    def update_model(self, sample: VisitSample) -> None:
        """Move the biases from the frequencies in `sample` to those of the corresponding real visits."""
        token_index = self.history_bias.token_index
        real_rows = self.context.later_visit_rows if sample.is_later_visit else self.context.first_visit_rows
        real_tokens = real_rows["tokens"]
        smoothed_counts = count_tokens(token_index, real_tokens) + SMOOTHING_ROW_COUNT * sample.token_frequencies
        target_frequencies = smoothed_counts / (len(real_tokens) + SMOOTHING_ROW_COUNT)
        correction = compute_logit_correction(token_index, target_frequencies, sample.token_frequencies)
        self.history_bias.visit_bias.token_bias.view(-1, 2)[:, int(sample.is_later_visit)] += correction


class RecurrenceCalibrator:
    """Matches how often each column's earlier tokens recur, through `HistoryBias.recurrence_bias`.

    Training underestimates these biases: the posterior latent partly reveals a recurrence to the decoder, and the score
    network reproduces that information less accurately.
    """

    def __init__(self, context: CalibrationContext) -> None:
        self.history_bias = context.autoencoder.history_bias
        self.real_recurrences, self.real_trials = self._count_recurrences(context.later_visit_rows)

    def update_model(self, sample: VisitSample) -> None:
        """Move each column's biases from the recurrence rates in `sample` to the real rates."""
        if sample.iteration >= RECURRENCE_MATCHING_ITERATIONS:
            return
        generated_recurrences, generated_trials = self._count_recurrences(sample.rows)
        sample_sizes = torch.minimum(self.real_trials, generated_trials)

        def compute_smoothed_log_odds(recurrences: Tensor, trials: Tensor) -> Tensor:
            rates = recurrences / trials.clamp(min=1)
            return ((rates * sample_sizes + PSEUDOCOUNT) / ((1 - rates) * sample_sizes + PSEUDOCOUNT)).log()

        real_log_odds = compute_smoothed_log_odds(self.real_recurrences, self.real_trials)
        generated_log_odds = compute_smoothed_log_odds(generated_recurrences, generated_trials)
        correction = (real_log_odds - generated_log_odds).clamp(-1, 1)
        self.history_bias.recurrence_bias.column_bias.add_(correction.ravel() / COLUMN_BIAS_GAIN)

    def _count_recurrences(self, rows: Batch) -> tuple[Tensor, Tensor]:
        """Return how often a biased token occurs, and how often the bias applies. Each has shape (columns, terms)."""
        token_index = self.history_bias.token_index
        current_tokens = token_index(rows["tokens"])
        current_flat_indices = current_tokens.row_indices * token_index.token_count + current_tokens.token_indices
        counts = []
        for key in TOKEN_HISTORY_KEYS:
            past_tokens = token_index(rows[key])
            target_indices = self.history_bias.equivalent_token_indices[past_tokens.token_indices]
            target_flat_indices = past_tokens.row_indices[:, None] * token_index.token_count + target_indices
            is_trial = target_indices >= 0
            is_recurrence = is_trial & torch.isin(target_flat_indices, current_flat_indices)
            indicators = torch.stack([is_recurrence, is_trial], 1).float()
            column_counts = indicators.new_zeros(len(token_index.reference_tokens), *indicators.shape[1:])
            counts.append(column_counts.index_add_(0, past_tokens.column_indices, indicators))
        recurrences, trials = torch.cat(counts, 2).unbind(1)
        return recurrences, trials


def _generate_visits(context: CalibrationContext, real_rows: Batch, batch_count: int) -> tuple[Batch, Tensor]:
    """Return visits generated after random histories of `real_rows`, and each token's frequency in them."""
    batches = []
    batch_frequencies = []
    for _ in range(batch_count):
        noise = context.create_noise()
        history = context.sample_histories(real_rows, noise)
        assert history
        generated = context.generate_batch(noise, history)
        batches.append(history | {"tokens": generated.tokens})
        batch_frequencies.append(generated.token_probabilities.mean(1))
    rows = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
    return rows, _adjust_for_forced_terminations(context, torch.stack(batch_frequencies).mean(0), rows)


def _adjust_for_forced_terminations(context: CalibrationContext, frequencies: Tensor, rows: Batch) -> Tensor:
    """Update `frequencies` for the sampler's rule that no visit follows a terminal token or the longest history."""
    if context.model.feature_spec.context:
        return frequencies
    tokens = rows["tokens"]
    must_end = rows["visit"] >= int(context.real_rows["visit"].max())
    for column, token in context.model.feature_spec.terminal_tokens:
        must_end |= tokens[:, column] == token
    forced_rate = (must_end & (tokens[:, -1] == 1)).float().mean()
    no_index, yes_index = context.autoencoder.token_index.flat_token_to_index[-2:].tolist()
    for index, change in ((no_index, forced_rate), (yes_index, -forced_rate)):
        if index >= 0:
            frequencies[index] = (frequencies[index] + change).clamp(1e-4, 1 - 1e-4)
    return frequencies
