"""The interface through which `--where`, `--balance`, `--given` and `impute` use a model.

A model supports all four by implementing `ConditionalModel`, directly or through an adapter in this module.
"""

from typing import Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.nn import functional as F

from scoehr.common.errors import ScoehrError
from scoehr.config.features import FeatureSpec
from scoehr.config.model import ModelConfig
from scoehr.models.base import GenerativeModel, TokenWeightCallback
from scoehr.models.latent_diffusion.conditioning import ObservedFeatures
from scoehr.models.latent_diffusion.decoder import RowFilterCallback
from scoehr.models.latent_diffusion.history import HistoryBatch
from scoehr.models.latent_diffusion.model import LatentDiffusion
from scoehr.models.latent_diffusion.vae import VariationalAutoencoder
from scoehr.models.noise import NoiseSource


@runtime_checkable
class ConditionalModel(Protocol):
    """A model that maps normal noise to a state, and decodes tokens from the state autoregressively.

    A state is a latent vector followed by the uncalibrated Gaussianized values. The decoder has one logit for each
    token, except for a column's reference token, whose logit is fixed at 0.
    """

    feature_spec: FeatureSpec
    device: torch.device
    state_size: int
    latent_size: int
    logit_count: int
    """The number of decoder logits. It is 0 without token columns, and the token-specific methods are then unused."""

    def sample_states(
        self, noise: NoiseSource, observed_features: ObservedFeatures | None = None, history: HistoryBatch | None = None
    ) -> Tensor:
        """Return states of shape (rows, state size).

        Args:
            noise: Its first normal sample, shape (rows, state size), must be the initial noise.
            observed_features: The features to condition on.
            history: The earlier visits of each row, for a model of visit sequences.
        """
        ...

    def decode_states(
        self,
        states: Tensor,
        noise: NoiseSource,
        token_weight_callback: TokenWeightCallback,
        log_weights: Tensor,
        history: HistoryBatch | None = None,
        token_probabilities: Tensor | None = None,
        row_filter: RowFilterCallback | None = None,
    ) -> Tensor:
        """Return sampled tokens of shape (retained rows, token columns).

        Args:
            states: Shape (rows, state size).
            noise: The noise for sampling tokens.
            token_weight_callback: Supplies each column's mask or odds multipliers.
            log_weights: Shape (rows,). The log of each column's expected multiplier is added in place.
            history: The earlier visits of each row, for a model of visit sequences.
            token_probabilities: An output of shape (logits, rows), for the probability of each token.
            row_filter: Selects the rows to retain before each block of columns.
        """
        ...

    def calibrate_values(self, states: Tensor, fixed_values: Tensor | None = None) -> Tensor:
        """Return the calibrated Gaussianized values of `states`, or `fixed_values` where those are not NaN."""
        ...

    def resample_latents(self, states: Tensor, tokens: Tensor, noise: NoiseSource) -> Tensor:
        """Return `states` with latents sampled with `noise` from the posterior given their values and `tokens`."""
        ...

    def locate_token_logits(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logit index and the row index of each non-reference token in `tokens`, shape (rows, columns)."""
        ...

    def compute_odds_ratios(self, logit_shifts: Tensor) -> tuple[Tensor, ...]:
        """Convert `logit_shifts`, shape (logits,), to each column's odds multipliers, shape (tokens,)."""
        ...

    def compute_centered_embeddings(self) -> tuple[Tensor, Tensor]:
        """Return each logit's token embedding, shape (logits, embedding size), and token frequency, shape (logits,).

        The embeddings are centered in each column where shifting every logit would have no effect.
        """
        ...


class LatentDiffusionAdapter(ConditionalModel):
    """Implements `ConditionalModel` for `LatentDiffusion`."""

    def __init__(self, model: LatentDiffusion) -> None:
        self._model = model
        self.feature_spec = model.feature_spec
        self.device = model.quantile_calibration.source_quantiles.device
        self.state_size = model.diffusion.state_size
        self.latent_size = model.latent_size
        self.logit_count = model.autoencoder.token_index.token_count if model.autoencoder else 0

    @property
    def _autoencoder(self) -> VariationalAutoencoder:
        assert self._model.autoencoder, "the model has no token columns"
        return self._model.autoencoder

    def sample_states(
        self, noise: NoiseSource, observed_features: ObservedFeatures | None = None, history: HistoryBatch | None = None
    ) -> Tensor:
        return self._model.sample_states(noise, observed_features, history)

    def decode_states(
        self,
        states: Tensor,
        noise: NoiseSource,
        token_weight_callback: TokenWeightCallback,
        log_weights: Tensor,
        history: HistoryBatch | None = None,
        token_probabilities: Tensor | None = None,
        row_filter: RowFilterCallback | None = None,
    ) -> Tensor:
        return self._model.decode_states(
            states, noise, token_weight_callback, history, token_probabilities, log_weights, row_filter
        )

    def calibrate_values(self, states: Tensor, fixed_values: Tensor | None = None) -> Tensor:
        return self._model.quantile_calibration(states[:, self.latent_size :], fixed_values)

    def resample_latents(self, states: Tensor, tokens: Tensor, noise: NoiseSource) -> Tensor:
        values = states[:, self.latent_size :]
        quantile_intervals = torch.special.ndtr(values)[..., None].expand(-1, -1, 2)
        mean, log_std = self._autoencoder.compute_posterior(self._autoencoder.token_index(tokens), quantile_intervals)
        return torch.cat([mean + log_std.exp() * noise.sample_normal(self.latent_size), values], 1)

    def locate_token_logits(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        sparse_tokens = self._autoencoder.token_index(tokens)
        return sparse_tokens.token_indices, sparse_tokens.row_indices

    def compute_odds_ratios(self, logit_shifts: Tensor) -> tuple[Tensor, ...]:
        token_index = self._autoencoder.token_index
        # A reference token has the index -1, which selects the padded shift of 0.
        odds_ratios = F.pad(logit_shifts, (0, 1)).exp()[token_index.flat_token_to_index]
        return tuple(odds_ratios.tensor_split(token_index.column_token_offsets[1:]))

    def compute_centered_embeddings(self) -> tuple[Tensor, Tensor]:
        token_index = self._autoencoder.token_index
        frequencies = token_index.token_frequencies
        embeddings = self._autoencoder.decoder.compute_token_embeddings().detach()
        column_means = embeddings.new_zeros(len(token_index.reference_tokens), embeddings.shape[1])
        column_means.index_add_(0, token_index.column_indices, embeddings * frequencies[:, None])
        column_means[token_index.has_reference_token] = 0
        return embeddings - column_means[token_index.column_indices], frequencies


def require_conditioning_support(config: ModelConfig) -> None:
    """Raise `ScoehrError` unless the preset of `config` supports conditions and imputation."""
    if not config.preset_spec.supports_conditioning:
        raise ScoehrError(
            f"The {config.preset!r} preset does not support conditions or imputation. Fit the default preset."
        )


def get_conditional_model(model: GenerativeModel) -> ConditionalModel:
    """Return the conditional interface of `model`, whose preset has passed `require_conditioning_support`."""
    if isinstance(model, LatentDiffusion):
        return LatentDiffusionAdapter(model)
    assert isinstance(model, ConditionalModel)
    return model
