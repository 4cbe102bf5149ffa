"""Calibration of marginal token frequencies, and the samples that it shares with pairwise and count calibration."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from scoehr.models.latent_diffusion.token_index import TokenIndex
from scoehr.models.noise import NoiseSource
from scoehr.training.calibration.context import MICRO_BATCH_SIZE, CalibrationContext, GeneratedBatch
from scoehr.training.plans import compute_autoencoder_step_count

MIN_ITERATION_COUNT = 3
MAX_ITERATION_COUNT = 36
TRAINING_STEPS_PER_ITERATION = 8
MIN_SAMPLE_SIZE = 256
REAL_ROWS_PER_GENERATED_ROW = 16
STEP_SIZE = 0.15
BIAS_STEP_MULTIPLIER = 3
"""Biases take larger steps than pairwise weights: a token that the latent nearly determines responds weakly to them."""
_RANDOM_STREAM_ID = 2**32 + 9


class TokenSample(NamedTuple):
    """One iteration's generated rows. In a table with visits, they are first visits."""

    batch: GeneratedBatch
    iteration: int
    step_size: float
    """`STEP_SIZE` for the first half of the iterations, and then a linear decay."""


def generate_token_samples(context: CalibrationContext) -> Iterator[TokenSample]:
    """Yield one sample per iteration, unless the model of `context` has no token columns.

    A child table has none either: its first steps are too few and too unlike the others to calibrate shared weights.
    """
    if not context.model.autoencoder or context.model.feature_spec.context:
        return
    real_rows = context.first_visit_rows
    step_count = compute_autoencoder_step_count(context.model.config.autoencoder, context.train_row_count)
    iteration_count = min(MAX_ITERATION_COUNT, MIN_ITERATION_COUNT + step_count // TRAINING_STEPS_PER_ITERATION)
    sample_size = min(MICRO_BATCH_SIZE, max(MIN_SAMPLE_SIZE, len(real_rows["tokens"]) // REAL_ROWS_PER_GENERATED_ROW))
    for iteration in range(iteration_count):
        noise = NoiseSource((_RANDOM_STREAM_ID, context.seed, iteration), sample_size, device=context.device)
        batch = context.generate_batch(noise, context.sample_histories(real_rows, noise))
        yield TokenSample(batch, iteration, STEP_SIZE * min(1, 2 * (1 - iteration / iteration_count)))


def count_tokens(token_index: TokenIndex, tokens: Tensor) -> Tensor:
    """Count the rows of `tokens`, shape (rows, columns), that have each token of `token_index`. Shape (tokens,)."""
    return token_index(tokens).token_indices.bincount(minlength=token_index.token_count)


def compute_logit_correction(token_index: TokenIndex, target: Tensor, generated: Tensor) -> Tensor:
    """Return the change in the logits of `token_index`, clipped to ±1, from frequencies `generated` to `target`."""
    return (token_index.compute_log_odds(target) - token_index.compute_log_odds(generated)).clamp(-1, 1)


class TokenFrequencyCalibrator:
    """Matches each token's marginal frequency through the decoder's output bias."""

    def __init__(self, context: CalibrationContext) -> None:
        self.decoder = context.autoencoder.decoder
        self.target_frequencies: Tensor = self.decoder.token_index.token_frequencies
        if context.model.feature_spec.has_visits:
            # Those frequencies are over all visits. They only smooth the counts of first visits, as one extra row.
            tokens = context.first_visit_rows["tokens"]
            counts = count_tokens(self.decoder.token_index, tokens)
            self.target_frequencies = (counts + self.target_frequencies) / (len(tokens) + 1)

    def update_model(self, sample: TokenSample) -> None:
        """Move the biases part of the way from the frequencies in `sample` to the real ones."""
        generated_frequencies = sample.batch.token_probabilities.mean(1)
        correction = compute_logit_correction(self.decoder.token_index, self.target_frequencies, generated_frequencies)
        step_size = max(BIAS_STEP_MULTIPLIER * sample.step_size, 1 / (sample.iteration + 1))
        self.decoder.output_bias.add_(correction, alpha=step_size)
