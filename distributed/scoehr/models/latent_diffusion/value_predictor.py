"""The distribution of each continuous value given the history, so that the diffusion needs to model only residuals.

A Gaussianized value z and its standard normal residual r are related by the sinh-arcsinh transform,
z = μ + σ sinh(τ (asinh r + ε)), with the location μ, scale σ, skewness ε and tail weight τ.

A value that is not flagged as a repeat differs from the last one, so its distribution excludes that value's interval.
The parameters therefore also have the masses below and above the excluded interval, which are 1/2 if there is none.
"""

import torch
from torch import Tensor, nn

from scoehr.config.features import FeatureSpec
from scoehr.models.batch import Batch, HistoryBatch
from scoehr.models.latent_diffusion.context import SeriesNetwork
from scoehr.models.latent_diffusion.history import HistoryEmbedding, extract_history
from scoehr.models.layers.categorical import gaussianize_quantiles
from scoehr.models.noise import NoiseSource

HIDDEN_SIZE = 96
PARAMETER_COUNT = 4
LOG_SCALE_RANGE = (-4.5, 1.5)
MAX_ABSOLUTE_VALUE = 5.0
_MIN_HALF_WIDTH = 0.005
"""An exact value counts as an interval of this half-width, which bounds its likelihood."""
_MAX_ABSOLUTE_RESIDUAL = 30.0
_MIN_TAIL_MASS = 1e-30
_OUTER_MASS_OFFSET = 0.01
"""Keeps the likelihood from rewarding a distribution that lies almost entirely in the excluded interval."""


def compute_values(residuals: Tensor, parameters: Tensor) -> Tensor:
    """Return the values of the standard normal `residuals`, shape (rows, columns), under `parameters`."""
    location, scale, skewness, tail_weight, lower_mass, upper_mass = parameters.unbind(-1)
    lower_levels = torch.special.ndtr(residuals) * (lower_mass + upper_mass)
    upper_levels = torch.special.ndtr(-residuals) * (lower_mass + upper_mass)
    is_lower = lower_levels < lower_mass
    tail_residuals = torch.special.ndtri(lower_levels.where(is_lower, upper_levels).clamp(_MIN_TAIL_MASS, 1 - 1e-7))
    full_residuals = tail_residuals.where(is_lower, -tail_residuals)
    values = location + scale * (tail_weight * (full_residuals.asinh() + skewness)).sinh()
    return values.clamp(-MAX_ABSOLUTE_VALUE, MAX_ABSOLUTE_VALUE)


def _compute_residual_intervals(quantiles: Tensor, parameters: Tensor, margin: float = 0) -> tuple[Tensor, Tensor]:
    """Return the residuals of both ends of `quantiles`, widened by `margin`, as if no interval were excluded."""
    location, scale, skewness, tail_weight = parameters[..., :PARAMETER_COUNT].unbind(-1)

    def compute_residuals(values: Tensor) -> Tensor:
        residuals = (((values - location) / scale).asinh() / tail_weight - skewness).sinh()
        return residuals.clamp(-_MAX_ABSOLUTE_RESIDUAL, _MAX_ABSOLUTE_RESIDUAL)

    lower_residuals = compute_residuals(gaussianize_quantiles(quantiles, 0.0) - margin)
    upper_residuals = compute_residuals(gaussianize_quantiles(quantiles, 1.0) + margin)
    return (
        lower_residuals.where(quantiles[..., 0] > 0, -_MAX_ABSOLUTE_RESIDUAL),
        upper_residuals.where(quantiles[..., 1] < 1, _MAX_ABSOLUTE_RESIDUAL),
    )


class ValuePredictor(nn.Module):
    """Predicts the parameters of the transform. The leading series of the context are the continuous columns."""

    def __init__(self, feature_spec: FeatureSpec) -> None:
        super().__init__()
        self.column_count = len(feature_spec.continuous_indicator_columns)
        self.history_embedding = HistoryEmbedding(feature_spec, HIDDEN_SIZE)
        self.hidden_layer = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
        self.output_weight = nn.Parameter(torch.zeros(self.column_count * PARAMETER_COUNT, 2 * HIDDEN_SIZE))
        self.series_network = SeriesNetwork(self.column_count, 2 * HIDDEN_SIZE, PARAMETER_COUNT)

    def forward(self, history: HistoryBatch) -> Tensor:
        """Return μ, σ, ε, τ and the two masses given `history`, shape (rows, columns, 6)."""
        embedding = self.history_embedding(history)
        row_features = torch.cat([embedding, self.hidden_layer(embedding).relu()], 1)
        outputs = self.series_network(history["series"][:, : self.column_count].float(), row_features)
        outputs = outputs + 0.25 * (row_features @ self.output_weight.T).view_as(outputs)
        location, log_scale, skewness, log_tail_weight = outputs.float().unbind(-1)
        scale = log_scale.clamp(*LOG_SCALE_RANGE).exp()
        parameters = torch.stack([location, scale, skewness.tanh(), (0.8 * log_tail_weight.tanh()).exp()], -1)
        excluded_quantiles = history["excluded_quantiles"]
        lower_residuals, upper_residuals = _compute_residual_intervals(excluded_quantiles, parameters)
        masses = torch.special.ndtr(torch.stack([lower_residuals, -upper_residuals], -1)) + _MIN_TAIL_MASS
        has_exclusion = excluded_quantiles[..., 1:] > excluded_quantiles[..., :1]
        return torch.cat([parameters, masses.where(has_exclusion, 0.5)], -1)

    def compute_likelihood_loss(self, batch: Batch, noise: NoiseSource, progress: float) -> Tensor:
        """Return the negative log-likelihood per row of the quantile intervals in `batch`.

        `noise` and `progress` are unused.
        """
        history = extract_history(batch)
        assert history
        parameters = self(history)
        quantiles = batch["quantiles"]
        log_masses = _compute_log_normal_mass(*_compute_residual_intervals(quantiles, parameters, _MIN_HALF_WIDTH))
        log_likelihoods = log_masses - (parameters[..., PARAMETER_COUNT:].sum(-1) + _OUTER_MASS_OFFSET).log()
        is_observed = quantiles[..., 1] - quantiles[..., 0] < 1
        return -(log_likelihoods * is_observed).sum() / len(quantiles)

    def compute_residual_features(self, batch: Batch) -> Batch:
        """Return the residuals' intervals under the key "quantiles", and the parameters under "value_parameters"."""
        history = extract_history(batch)
        assert history
        parameters = self(history)
        quantiles = batch["quantiles"]
        residuals = torch.stack(_compute_residual_intervals(quantiles, parameters), -1)
        lower_mass, upper_mass = parameters[..., PARAMETER_COUNT:].split(1, -1)
        lower_part = torch.special.ndtr(residuals).minimum(lower_mass)
        upper_part = (upper_mass - torch.special.ndtr(-residuals)).clamp(min=0)
        residual_quantiles = ((lower_part + upper_part) / (lower_mass + upper_mass)).clamp(0, 1)
        is_bounded = torch.stack([quantiles[..., 0] > 0, quantiles[..., 1] < 1], -1)
        return {"quantiles": residual_quantiles.where(is_bounded, quantiles), "value_parameters": parameters}


def _compute_log_normal_mass(lower: Tensor, upper: Tensor) -> Tensor:
    """Return log(Φ(`upper`) - Φ(`lower`)). It is evaluated in the lower tail, where Φ is accurate."""
    is_reflected = lower + upper > 0
    log_lower = torch.special.log_ndtr(torch.where(is_reflected, -upper, lower))
    log_upper = torch.special.log_ndtr(torch.where(is_reflected, -lower, upper))
    return log_upper + (-(log_lower - log_upper).clamp(max=-1e-5).expm1()).log()
