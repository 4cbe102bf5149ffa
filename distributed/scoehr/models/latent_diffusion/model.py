"""The default model: a variational autoencoder, and a diffusion over its latent and the continuous columns."""

import torch
from torch import Tensor
from torch.nn import functional as F

from scoehr.config.features import FeatureSpec
from scoehr.config.model import ModelConfig
from scoehr.models.base import GenerativeModel, TokenWeightCallback
from scoehr.models.batch import Batch, HistoryBatch, ObservedFeatures
from scoehr.models.determinism import use_deterministic_kernels
from scoehr.models.latent_diffusion.association_correction import AssociationCorrection, RowCorrector
from scoehr.models.latent_diffusion.decoder import RowFilterCallback
from scoehr.models.latent_diffusion.denoiser import DiffusionModel
from scoehr.models.latent_diffusion.quantile_mapping import QuantileCalibration
from scoehr.models.latent_diffusion.vae import VariationalAutoencoder
from scoehr.models.noise import NoiseSource


class LatentDiffusion(GenerativeModel):
    """Samples a state by diffusion and decodes its tokens. Without token columns, `autoencoder` is None."""

    def __init__(self, feature_spec: FeatureSpec, config: ModelConfig) -> None:
        super().__init__(feature_spec, config)
        has_token_columns = bool(feature_spec.token_frequencies)
        self.latent_size = config.autoencoder.embedding_size if has_token_columns else 0
        self.autoencoder = VariationalAutoencoder(feature_spec, config.autoencoder) if has_token_columns else None
        self.diffusion = DiffusionModel(feature_spec, self.latent_size, config.score, config.partial_rows)
        self.association_correction = AssociationCorrection(self.latent_size)
        self.quantile_calibration = QuantileCalibration(len(feature_spec.continuous_indicator_columns))

    def compute_posterior_features(self, batch: Batch) -> Batch:
        """Return the posterior of `batch` under the keys "mean" and "deviation", each of shape (rows, latent size)."""
        quantiles = batch["quantiles"]
        if not self.autoencoder:
            return dict.fromkeys(("mean", "deviation"), quantiles.new_zeros(len(quantiles), 0))
        mean, log_std = self.autoencoder.compute_posterior(self.autoencoder.token_index(batch["tokens"]), quantiles)
        return {"mean": mean, "deviation": log_std.exp()}

    def sample_rows(
        self,
        noise: NoiseSource,
        observed_features: ObservedFeatures | None = None,
        token_weight_callback: TokenWeightCallback | None = None,
        history: HistoryBatch | None = None,
    ) -> tuple[Tensor, Tensor]:
        states = self.sample_states(noise, observed_features, history)
        tokens = self.decode_states(states, noise, token_weight_callback, history)
        observed_values = observed_features.gaussianized_values if observed_features else None
        return tokens, self.quantile_calibration(states[:, self.latent_size :], observed_values)

    def sample_states(
        self, noise: NoiseSource, observed_features: ObservedFeatures | None, history: HistoryBatch | None
    ) -> Tensor:
        """Return the result of `DiffusionModel.sample_states`, with the associations of its values corrected.

        Args:
            noise: Its first normal sample is the initial state.
            observed_features: Cells to condition on, for every row.
            history: Each row's earlier visits.
        """
        states = self.diffusion.sample_states(noise, self.config.sampler, observed_features, history)
        is_unobserved = None
        if observed_features:
            is_unobserved = F.pad(observed_features.gaussianized_values.isnan(), (self.latent_size, 0), value=True)
        with use_deterministic_kernels(states.device):
            corrector = RowCorrector(self.association_correction, len(states), states.device)
            corrector.shift_states(states, is_unobserved)
        return states

    def decode_states(
        self,
        states: Tensor,
        noise: NoiseSource,
        token_weight_callback: TokenWeightCallback | None,
        history: HistoryBatch | None,
        token_probabilities: Tensor | None = None,
        log_allowed_mass: Tensor | None = None,
        row_filter_callback: RowFilterCallback | None = None,
        corrector: RowCorrector | None = None,
    ) -> Tensor:
        """Sample tokens, shape (rows, token columns), with `AutoregressiveDecoder.sample_tokens`.

        Args:
            states: Shape (rows, state size).
            noise: The source of the decoder's randomness.
            token_weight_callback: Reweights each column's tokens.
            history: Each row's earlier visits.
            token_probabilities: An output, shape (tokens, rows): each token's conditional probability.
            log_allowed_mass: An output, shape (rows,): accumulates the log-mass that `token_weight_callback` leaves.
            row_filter_callback: Discards rows between blocks.
            corrector: A corrector that has recorded the values of `states`. By default the model creates one.
        """
        if not self.autoencoder:
            return states.new_zeros(len(states), 0, dtype=torch.int32)
        with use_deterministic_kernels(states.device):
            if corrector is None:
                corrector = RowCorrector(self.association_correction, len(states), states.device)
                corrector.record_states(states)
            context, logit_bias = self.autoencoder.encode_history(history)
            return self.autoencoder.decoder.sample_tokens(
                states,
                context,
                noise,
                token_weight_callback,
                token_probabilities,
                log_allowed_mass,
                logit_bias,
                row_filter_callback,
                corrector,
            )
