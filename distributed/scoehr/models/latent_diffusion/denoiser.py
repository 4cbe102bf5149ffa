"""The diffusion of a row's state: its standardized latent, followed by its Gaussianized continuous values."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scoehr.config.features import FeatureSpec
from scoehr.config.model import SamplerConfig, ScoreNetworkConfig
from scoehr.models.batch import Batch, HistoryBatch, ObservedFeatures
from scoehr.models.diffusion.sde import VPSDE, perturb_data
from scoehr.models.diffusion.solvers import DEFAULT_ODE_STEP_COUNT, compute_schedule_angles, solve_reverse_process
from scoehr.models.latent_diffusion.conditioning import ObservedFeatureEmbedding, RandomFeatureMasker
from scoehr.models.latent_diffusion.gaussian_imputer import ConditionalGaussianImputer
from scoehr.models.latent_diffusion.history import HistoryEmbedding, extract_history
from scoehr.models.latent_diffusion.value_predictor import ValuePredictor, compute_values
from scoehr.models.layers.dense_unet import DenseUNet
from scoehr.models.noise import NoiseSource
from scoehr.models.parameter_groups import DENSE_MATRIX_GROUP, UNDAMPED_GROUP, ParameterGroups

LATENT_ODE_STEP_COUNT = 4
"""A state without continuous values is nearly normal, so its ODE trajectories are nearly straight."""


class DiffusionModel(nn.Module):
    """The score network of the default model, with its loss and its sampler.

    Args:
        feature_spec: The model's inputs.
        latent_size: The size of the autoencoder's latent, or 0 without an autoencoder.
        config: The U-Net's dimensions.
        conditioned_row_fraction: The fraction of training rows that are partly observed.
    """

    def __init__(
        self, feature_spec: FeatureSpec, latent_size: int, config: ScoreNetworkConfig, conditioned_row_fraction: float
    ) -> None:
        super().__init__()
        continuous_column_count = len(feature_spec.continuous_indicator_columns)
        self.sde = VPSDE()
        self.latent_size = latent_size
        self.state_size = latent_size + continuous_column_count
        self.unet = DenseUNet(self.state_size, config.width, config.depth, config.blocks, config.time_embedding)
        self.gaussian_imputer = ConditionalGaussianImputer(continuous_column_count)
        self.feature_masker = RandomFeatureMasker(feature_spec, conditioned_row_fraction)
        self.observed_feature_embedding = ObservedFeatureEmbedding(feature_spec, config.width)
        self.history_embedding = HistoryEmbedding(feature_spec, config.width) if feature_spec.has_visits else None
        self.value_predictor = None
        """In a child table, the state holds the residuals of this network's predictions. It is trained first."""
        if feature_spec.context and continuous_column_count:
            self.value_predictor = ValuePredictor(feature_spec)
        self.latent_mean = nn.Buffer(torch.zeros(latent_size))
        self.latent_std = nn.Buffer(torch.ones(latent_size))

    def get_parameter_groups(self) -> ParameterGroups:
        """Return the optimizer settings of the parameters that do not use the default."""
        groups: ParameterGroups = dict.fromkeys(
            [*self.unet.parameters(), *self.observed_feature_embedding.parameters()], UNDAMPED_GROUP
        )
        return groups | dict.fromkeys(self.unet.get_feature_weights(), DENSE_MATRIX_GROUP)

    def fit_latent_standardization(self, posterior_mean: Tensor, posterior_std: Tensor) -> None:
        """Fit the aggregate posterior's moments to `posterior_mean` and `posterior_std`, shape (rows, latent size)."""
        self.latent_mean.copy_(posterior_mean.mean(0))
        self.latent_std.copy_(((posterior_mean - self.latent_mean) ** 2 + posterior_std**2).mean(0).sqrt())

    def compute_score_matching_loss(self, batch: Batch, noise: NoiseSource, progress: float) -> Tensor:
        """Return the denoising score-matching loss, as the mean squared error of the velocity.

        Each call samples a new latent for each row, so no patient is a fixed point in latent space.

        Args:
            batch: The training rows, with their posterior under the keys "mean" and "deviation".
            noise: The source of all randomness.
            progress: Unused.
        """
        latent = batch["mean"] + batch["deviation"] * noise.sample_normal(self.latent_size)
        gaussianized_values = self.gaussian_imputer(batch["quantiles"], noise)
        x0 = torch.cat([(latent - self.latent_mean) / self.latent_std, gaussianized_values], 1)
        angle = compute_schedule_angles(noise.sample_uniform(1), self.sde)
        epsilon = noise.sample_normal(self.state_size)
        # Antithetic noise cancels most of the gradient's variance.
        x, velocity = perturb_data(x0, torch.stack([epsilon, -epsilon]), angle)
        if not self.training:
            context = self._compute_context(None, extract_history(batch), len(x0))
            return ((self.unet(x, angle, context) - velocity) ** 2).mean()
        observed_features = self.feature_masker(batch["tokens"], gaussianized_values, noise)
        is_unobserved = self._build_observed_state(observed_features, len(x0)).isnan()
        context = self._compute_context(observed_features, extract_history(batch, noise), len(x0))
        predicted_velocity = self.unet(x.where(is_unobserved, x0), angle, context)
        return (is_unobserved * (predicted_velocity - velocity) ** 2).mean()

    def sample_states(
        self,
        noise: NoiseSource,
        sampler_config: SamplerConfig,
        observed_features: ObservedFeatures | None = None,
        history: HistoryBatch | None = None,
    ) -> Tensor:
        """Return states of shape (rows, state size), with the latent on the autoencoder's unstandardized scale.

        Args:
            noise: Its first normal sample is the state at t = 1.
            sampler_config: Selects the solver.
            observed_features: Cells to condition on.
            history: Each row's earlier visits.
        """
        states = noise.sample_normal(self.state_size)
        if not self.state_size:  # Every column is constant.
            return states
        context = self._compute_context(observed_features, history, len(states))
        is_unobserved = None
        if observed_features:
            observed_states = self._build_observed_state(observed_features, len(states))
            is_unobserved = observed_states.isnan()
            states = states.where(is_unobserved, observed_states)

        def predict_velocity(x: Tensor, angle: Tensor) -> Tensor:
            return self.unet(x, angle, context)

        step_count = DEFAULT_ODE_STEP_COUNT if self.state_size > self.latent_size else LATENT_ODE_STEP_COUNT
        states = solve_reverse_process(
            predict_velocity, states, self.sde, sampler_config, noise, is_unobserved, step_count
        )
        states[:, : self.latent_size] = states[:, : self.latent_size] * self.latent_std + self.latent_mean
        if self.value_predictor:
            residuals = states[:, self.latent_size :]
            states[:, self.latent_size :] = compute_values(residuals, self.value_predictor(history))
        return states

    def _compute_context(
        self, observed_features: ObservedFeatures | None, history: HistoryBatch | None, row_count: int
    ) -> Tensor | None:
        """Return the sum of the embeddings of the inputs that are present, shape (rows, width), or None."""
        context = self.observed_feature_embedding(observed_features, row_count) if observed_features else None
        if history is None or self.history_embedding is None:
            return context
        history_context = self.history_embedding(history)
        return history_context if context is None else context + history_context

    def _build_observed_state(self, observed_features: ObservedFeatures, row_count: int) -> Tensor:
        """Return states with the observed continuous values, and NaN elsewhere. Observed values are never perturbed."""
        values = observed_features.gaussianized_values
        return F.pad(values, (self.latent_size, 0, 0, row_count - len(values)), value=torch.nan)
