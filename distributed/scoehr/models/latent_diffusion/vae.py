"""A variational autoencoder of a row's tokens. Its small, noisy latent represents the type of patient."""

import torch
from torch import Tensor, nn

from scoehr.config.features import FeatureSpec
from scoehr.config.model import AutoencoderConfig
from scoehr.models.batch import Batch, HistoryBatch
from scoehr.models.latent_diffusion.decoder import AutoregressiveDecoder
from scoehr.models.latent_diffusion.gaussian_imputer import ConditionalGaussianImputer
from scoehr.models.latent_diffusion.history import HistoryBias, HistoryEmbedding, extract_history
from scoehr.models.latent_diffusion.token_index import SparseTokenBatch, TokenIndex
from scoehr.models.latent_diffusion.value_predictor import compute_values
from scoehr.models.layers.categorical import gaussianize_quantiles
from scoehr.models.layers.matrix_products import multiply_matrices
from scoehr.models.noise import NoiseSource
from scoehr.models.parameter_groups import ParameterGroups

KL_WARMUP_FRACTION = 1 / 3
LOG_STD_RANGE = (-6, 2)


class VariationalAutoencoder(nn.Module):
    """A Gaussian encoder and an autoregressive decoder. Both also receive the row's continuous values."""

    def __init__(self, feature_spec: FeatureSpec, config: AutoencoderConfig) -> None:
        super().__init__()
        width = config.width
        continuous_column_count = len(feature_spec.continuous_indicator_columns)
        self.kl_weight = config.kl_weight
        self.token_index = TokenIndex(feature_spec)
        self.token_embedding = nn.Parameter(0.1 * torch.randn(self.token_index.token_count, width))
        self.continuous_embedding = nn.Parameter(0.1 * torch.randn(continuous_column_count, width))
        self.encoder = nn.Sequential(
            nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 2 * config.embedding_size)
        )
        self.gaussian_imputer = ConditionalGaussianImputer(continuous_column_count)
        self.decoder = AutoregressiveDecoder(feature_spec, self.token_index, config)
        if feature_spec.has_visits:
            self.history_embedding = HistoryEmbedding(feature_spec, config.memory)
            self.history_bias = HistoryBias(feature_spec)

    def get_parameter_groups(self) -> ParameterGroups:
        """Return the optimizer settings of the parameters that do not use the default."""
        return self.decoder.get_parameter_groups()

    def compute_posterior(self, sparse_tokens: SparseTokenBatch, quantiles: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and log standard deviation of each row's latent, each of shape (rows, latent size).

        Args:
            sparse_tokens: The rows' tokens.
            quantiles: Their quantile intervals, shape (rows, continuous columns, 2).
        """
        token_term = sparse_tokens.sum_embeddings(self.token_embedding)
        continuous_term = multiply_matrices(gaussianize_quantiles(quantiles, 0.5), self.continuous_embedding)
        mean, log_std = self.encoder(token_term + continuous_term).float().chunk(2, 1)
        return mean, log_std.clamp(*LOG_STD_RANGE)

    def encode_history(self, history: HistoryBatch | None) -> tuple[Tensor | None, Tensor | None]:
        """Return the decoder's context and logit bias for `history`, or two Nones if there is no history."""
        if not history:
            return None, None
        return self.history_embedding(history), self.history_bias(history)

    def compute_elbo_loss(self, batch: Batch, noise: NoiseSource, progress: float) -> Tensor:
        """Return the negative ELBO per row: the cross-entropy plus the weighted KL divergence from a standard normal.

        Args:
            batch: The training rows.
            noise: The noise of the latent, the continuous values and dropout.
            progress: The completed fraction of the stage, for the KL warmup.
        """
        tokens = batch["tokens"]
        quantiles = batch["quantiles"]
        sparse_tokens = self.token_index(tokens)
        mean, log_std = self.compute_posterior(sparse_tokens, quantiles)
        latent = mean + log_std.exp() * noise.sample_normal(mean.shape[1])
        gaussianized_values = self.gaussian_imputer(quantiles, noise)
        if "value_parameters" in batch:  # `quantiles` describes residuals
            gaussianized_values = compute_values(gaussianized_values, batch["value_parameters"])
        context, logit_bias = self.encode_history(extract_history(batch, noise if self.training else None))
        states = torch.cat([latent, gaussianized_values], 1)
        cross_entropy = self.decoder.compute_cross_entropy_loss(
            states, context, sparse_tokens, tokens >= 0, noise, logit_bias
        )
        kl_divergence = (0.5 * (mean**2 + (2 * log_std).exp() - 1) - log_std).sum()
        kl_weight = self.kl_weight * min(1, progress / KL_WARMUP_FRACTION)
        return (cross_entropy + kl_weight * kl_divergence) / len(tokens)
