"""The state that all calibration steps share: the model, the real rows and the sequence of noise keys."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from scoehr.config.regressors import Regressor
from scoehr.models.batch import Batch, HistoryBatch, get_history_keys
from scoehr.models.latent_diffusion.model import LatentDiffusion
from scoehr.models.latent_diffusion.vae import VariationalAutoencoder
from scoehr.models.noise import NoiseSource
from scoehr.training.batch_source import BatchSource

MAX_CALIBRATION_ROW_COUNT = 100_000
MAX_MATCHED_ROW_COUNT = 1_000_000
"""The number of training rows from which the matched regression coefficients are computed."""
MICRO_BATCH_SIZE = 2048
MIN_SUPPORT_ROW_COUNT = 10
"""A pair of tokens or a flag count that fewer real rows have is never made more frequent."""


class GeneratedBatch(NamedTuple):
    """Rows generated with the model's current weights."""

    tokens: Tensor
    """Shape (rows, token columns)."""
    gaussianized_values: Tensor
    """Shape (rows, continuous columns), before quantile calibration."""
    token_probabilities: Tensor
    """Each token's probability given the row's earlier tokens, shape (tokens, rows)."""


class CalibrationContext:
    """The model under calibration, and a random sample of at most `MAX_CALIBRATION_ROW_COUNT` training rows.

    Args:
        model: A trained model in evaluation mode.
        train_source: The training rows.
        seed: The seed of the real rows' subsample and of all generated rows.
        regressors: The functions of columns whose associations are matched.
        validation_rows: The rows that were held out for early stopping. They count toward those associations.
    """

    def __init__(
        self,
        model: LatentDiffusion,
        train_source: BatchSource,
        seed: int,
        regressors: Sequence[Regressor] = (),
        validation_rows: Batch | None = None,
    ) -> None:
        self.model = model
        self.regressors = regressors
        self.seed = seed
        self.train_row_count = len(train_source)
        row_count = min(self.train_row_count, MAX_CALIBRATION_ROW_COUNT)
        self.real_rows = train_source.get_batch((seed,), 0, row_count, slice(None))
        self.device = self.real_rows["tokens"].device
        self._train_source = train_source
        self._validation_rows = validation_rows or {key: tensor[:0] for key, tensor in self.real_rows.items()}
        self._noise_indices = itertools.count()

    @property
    def autoencoder(self) -> VariationalAutoencoder:
        """The autoencoder, for steps that need token columns."""
        assert self.model.autoencoder
        return self.model.autoencoder

    @cached_property
    def first_visit_rows(self) -> Batch:
        """One row per patient, so that no patient counts several times. Without visits, these are all real rows."""
        if not self.model.feature_spec.has_visits:
            return self.real_rows
        return self._select_real_rows(self.real_rows["visit"] <= 1)

    @cached_property
    def later_visit_rows(self) -> Batch:
        """The real rows after each patient's first visit."""
        return self._select_real_rows(self.real_rows["visit"] > 1)

    @property
    def matched_row_count(self) -> int:
        """The number of rows that `iterate_matched_rows` yields."""
        return min(self.train_row_count, MAX_MATCHED_ROW_COUNT) + len(self._validation_rows["tokens"])

    def iterate_matched_rows(self) -> Iterator[Batch]:
        """Yield the validation rows, and at most `MAX_MATCHED_ROW_COUNT` training rows, in batches."""
        yield self._validation_rows
        row_count = min(self.train_row_count, MAX_MATCHED_ROW_COUNT)
        for step, start in enumerate(range(0, row_count, MAX_CALIBRATION_ROW_COUNT)):
            yield self._train_source.get_batch((self.seed,), step, MAX_CALIBRATION_ROW_COUNT, slice(row_count - start))

    def get_patient_rows(self) -> Batch:
        """Return the tokens and quantiles of `first_visit_rows`, and of each validation patient's first row."""
        rows = self._validation_rows
        is_first_visit = rows["visit"] <= 1 if "visit" in rows else slice(None)
        return {
            key: torch.cat([self.first_visit_rows[key], rows[key][is_first_visit]]) for key in ("tokens", "quantiles")
        }

    def create_noise(self, row_count: int = MICRO_BATCH_SIZE) -> NoiseSource:
        """Return a noise source for `row_count` rows, with a key that no earlier call used."""
        return NoiseSource((self.seed, next(self._noise_indices)), row_count, device=self.device)

    def sample_histories(self, real_rows: Batch, noise: NoiseSource) -> HistoryBatch | None:
        """Sample a history of `real_rows` for each row of `noise`, with replacement. Return None without visits."""
        if not self.model.feature_spec.has_visits:
            return None
        row_indices = noise.rng.integers(len(real_rows["visit"]), size=noise.row_count)
        index_tensor = torch.from_numpy(row_indices).to(self.device)
        return {key: real_rows[key][index_tensor] for key in get_history_keys(real_rows)}

    def generate_batch(self, noise: NoiseSource, history: HistoryBatch | None) -> GeneratedBatch:
        """Generate one row for each row of `noise`, conditional on `history`."""
        model = self.model
        states = model.sample_states(noise, None, history)
        token_count = model.autoencoder.token_index.token_count if model.autoencoder else 0
        token_probabilities = states.new_zeros(token_count, noise.row_count)
        tokens = model.decode_states(states, noise, None, history, token_probabilities)
        return GeneratedBatch(tokens, states[:, model.latent_size :], token_probabilities)

    def _select_real_rows(self, row_mask: Tensor) -> Batch:
        return {key: tensor[row_mask] for key, tensor in self.real_rows.items()}
