"""Sample the unobserved features of partially observed rows by importance resampling.

Several particles are sampled for each row with its observed tokens enforced. One is selected in proportion to the
decoder's likelihood of those tokens, so a column that is decoded later can inform an earlier one.

For a sparsely observed row, the particles come from the unconditional model, with the noise projected onto the observed
continuous values. For a densely observed row few such particles would fit, so the score network is conditioned on the
observed features. Its continuous values then already depend on the observed tokens, and resampling them would count
that evidence twice. They are therefore sampled once. The selected row is then encoded into a better-fitting latent for
a second resampling step: one Gibbs sweep.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from scoehr.models.latent_diffusion.conditioning import ObservedFeatures
from scoehr.models.layers.categorical import gaussianize_quantiles
from scoehr.models.noise import NoiseSource
from scoehr.sampling.conditional_model import ConditionalModel
from scoehr.sampling.conditions.noise_projection import FixedInitialNoise, LinearizedFlow
from scoehr.sampling.imputation.observed_features import ObservedTokenMasks

MAX_PROJECTED_VALUE_COUNT = 8
"""A sparsely observed row has at most this many observed continuous values."""
MAX_SURPRISAL_NATS = 8.0
"""The observed tokens of a sparsely observed row have at most this surprisal under the marginal frequencies."""
PROJECTED_PARTICLE_COUNT = 24
INITIAL_PARTICLE_COUNT = 2
GIBBS_PARTICLE_COUNT = 6


class AntitheticNoise(NoiseSource):
    """The negated normal samples of the same key. The errors of an antithetic pair mostly cancel in its mean."""

    def sample_normal(self, *shape: int) -> Tensor:
        return -super().sample_normal(*shape)


def sample_unobserved_features(
    model: ConditionalModel, linearized_flow: LinearizedFlow, observed_masks: ObservedTokenMasks, noise: NoiseSource
) -> tuple[np.ndarray, np.ndarray]:
    """Sample one completion of each row.

    Args:
        model: The trained model.
        linearized_flow: The fit of all Gaussianized columns of `model`.
        observed_masks: The observed features.
        noise: The noise, with one row for each row of `observed_masks`.

    Returns:
        Tokens, shape (rows, token columns), and Gaussianized values, shape (rows, Gaussianized columns).
    """
    quantile_intervals = torch.from_numpy(observed_masks.quantile_intervals).to(noise.device)
    is_observed = quantile_intervals.diff()[..., 0] < 1
    dequantized_values = gaussianize_quantiles(quantile_intervals, noise.sample_uniform(quantile_intervals.shape[1]))
    observed_values = dequantized_values.where(is_observed, torch.nan)
    observed_value_counts = (~observed_values.isnan()).sum(1).cpu().numpy()
    surprisals = -sum(
        np.log(np.dot(frequencies, mask) + 1e-9)
        for frequencies, mask in zip(model.feature_spec.token_frequencies, observed_masks.token_masks, strict=True)
    )
    is_sparse = (surprisals <= MAX_SURPRISAL_NATS) & (observed_value_counts <= MAX_PROJECTED_VALUE_COUNT)

    tokens = np.zeros((noise.row_count, len(observed_masks.token_masks)), np.int32)
    values = np.zeros(observed_values.shape, np.float32)
    for use_projection in np.unique(is_sparse):
        row_indices = np.flatnonzero(is_sparse == use_projection)
        group_key = tuple(noise.rng.integers(2**32, size=2).tolist())
        group_noise = type(noise)(group_key, len(row_indices), device=noise.device)
        group_values = observed_values[torch.from_numpy(row_indices)]
        resampler = _ImportanceResampler(model, observed_masks.take_rows(row_indices), group_values, group_noise)
        if use_projection:
            states, group_tokens = resampler.sample_with_projection(linearized_flow)
        else:
            states, group_tokens = resampler.sample_with_conditioning()
        tokens[row_indices] = group_tokens.cpu().numpy()
        values[row_indices] = model.calibrate_values(states, group_values).cpu().numpy()
    return tokens, values


class _ImportanceResampler:
    """Selects one particle for each row. The methods return its diffusion state and its tokens."""

    def __init__(
        self, model: ConditionalModel, observed_masks: ObservedTokenMasks, observed_values: Tensor, noise: NoiseSource
    ) -> None:
        """`observed_values` has shape (rows, Gaussianized columns), with NaN where a value is unobserved."""
        self.model = model
        self.observed_masks = observed_masks
        self.observed_values = observed_values
        self.noise = noise
        self.token_masks = [
            None if mask.all() else torch.from_numpy(mask).to(noise.device) for mask in observed_masks.token_masks
        ]

    def sample_with_projection(self, linearized_flow: LinearizedFlow) -> tuple[Tensor, Tensor]:
        model = self.model
        is_unobserved = self.observed_values.isnan()
        max_observed_count = int((~is_unobserved).sum(1).max())
        # Each row lists its observed columns first, and is padded with unobserved ones.
        column_indices = is_unobserved.to(torch.uint8).argsort(dim=1, stable=True)[:, :max_observed_count]
        row_flows = linearized_flow.select_columns(column_indices)
        target_values = self.observed_values.gather(1, column_indices)

        def sample_particle_states() -> Tensor:
            initial_noise = row_flows.project_noise(self.noise.sample_normal(model.state_size), target_values)
            states = model.sample_states(FixedInitialNoise(initial_noise, self.noise))
            states[:, model.latent_size :] = states[:, model.latent_size :].where(is_unobserved, self.observed_values)
            return states

        return self._resample_particles(sample_particle_states() for _ in range(PROJECTED_PARTICLE_COUNT))

    def sample_with_conditioning(self) -> tuple[Tensor, Tensor]:
        model = self.model
        observed_tokens = torch.from_numpy(self.observed_masks.observed_tokens).to(self.noise.device)
        observed_features = ObservedFeatures(observed_tokens, self.observed_values)
        states = model.sample_states(self.noise, observed_features)
        if not model.logit_count or (observed_tokens >= 0).all():
            return self._resample_particles([states])
        _, tokens = self._resample_particles([states] * INITIAL_PARTICLE_COUNT)
        states = model.resample_latents(states, tokens, self.noise)
        return self._resample_particles([states] * GIBBS_PARTICLE_COUNT)

    def _resample_particles(self, particle_states: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
        """Decode each particle, and select one for each row in proportion to its weight by the Gumbel-max trick."""
        best_particle: list[Tensor] = []
        for states in particle_states:
            perturbed_log_weights = -(-self.noise.sample_uniform().clamp(min=1e-20).log()).log()  # Gumbel noise
            tokens = self.model.decode_states(states, self.noise, self._get_token_mask, perturbed_log_weights)
            particle = [perturbed_log_weights[:, None], states, tokens]
            best_particle = best_particle or particle
            is_better = particle[0] > best_particle[0]
            best_particle = [new.where(is_better, old) for old, new in zip(best_particle, particle, strict=True)]
        _, best_states, best_tokens = best_particle
        return best_states, best_tokens

    def _get_token_mask(self, column_index: int, _tokens: Tensor) -> Tensor | None:
        return self.token_masks[column_index]
