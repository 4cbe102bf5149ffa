"""Constrain continuous columns to intervals by projecting the initial noise of the diffusion.

Gaussianized values are nearly normal, so the flow from the initial noise to them is nearly linear. Noise that is
projected to where the linear fit gives a target value also shifts every correlated column, even far into the tail.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.special import ndtr, ndtri
from torch import Tensor
from torch.nn import functional as F

from scoehr.models.latent_diffusion.history import HistoryBatch
from scoehr.models.layers.matrix_products import multiply_matrices
from scoehr.models.noise import NoiseSource
from scoehr.sampling.conditional_model import ConditionalModel
from scoehr.sampling.conditions.predicates import Intervals

LINEARIZATION_SAMPLE_COUNT = 4096
_QUANTILE_EPSILON = 1e-7
_PROJECTION_RIDGE = 1e-3
_COVARIANCE_JITTER = 1e-4


class FixedInitialNoise(NoiseSource):
    """A noise source whose first normal sample is fixed. Later samples advance the generator of the wrapped source."""

    def __init__(self, initial_noise: Tensor, noise: NoiseSource) -> None:
        vars(self).update(vars(noise))
        self.pending_samples = [initial_noise.clone()]

    def sample_normal(self, *shape: int) -> Tensor:
        return self.pending_samples.pop() if self.pending_samples else super().sample_normal(*shape)


class LinearizedFlow(NamedTuple):
    """The least-squares fit `gaussianized_values = intercept + initial_noise @ coefficients`.

    Each field may have a leading row axis.
    """

    intercept: Tensor
    """Shape (columns,)."""
    coefficients: Tensor
    """Shape (state size, columns)."""
    residual_variance: Tensor
    """Shape (columns,)."""

    @classmethod
    def from_model(cls, model: ConditionalModel, history: HistoryBatch | None = None) -> Self:
        """Fit the flow of `model` to `LINEARIZATION_SAMPLE_COUNT` samples. `history` has one row for each."""
        noise = NoiseSource((0,), LINEARIZATION_SAMPLE_COUNT, device=model.device)
        initial_noise = noise.sample_normal(model.state_size)
        values = model.calibrate_values(model.sample_states(FixedInitialNoise(initial_noise, noise), history=history))
        design_matrix = F.pad(initial_noise, (1, 0), value=1)
        solution = torch.linalg.solve(design_matrix.T @ design_matrix, multiply_matrices(design_matrix.T, values))
        residuals = values - multiply_matrices(design_matrix, solution)
        return cls(solution[0], solution[1:], (residuals**2).mean(0))

    def select_columns(self, column_indices: Tensor | list[int]) -> "LinearizedFlow":
        """Return the fit of `column_indices`, which have shape (columns,) or (rows, columns)."""
        return LinearizedFlow(
            self.intercept[column_indices],
            self.coefficients.T[column_indices].mT,
            self.residual_variance[column_indices],
        )

    def project_noise(self, initial_noise: Tensor, target_values: Tensor) -> Tensor:
        """Return the nearest noise at which the fit gives the target values (a minimum-norm projection).

        Args:
            initial_noise: Shape (rows, state size).
            target_values: Gaussianized values, shape (rows, columns). NaN leaves a value unconstrained.
        """
        if not target_values.numel():
            return initial_noise
        coefficients = self.coefficients.to(initial_noise) * ~target_values.isnan()[:, None]
        identity = torch.eye(target_values.shape[1], device=initial_noise.device)
        gram_matrix = coefficients.mT @ coefficients + _PROJECTION_RIDGE * identity
        centered_targets = (target_values - self.intercept.to(initial_noise)).nan_to_num()
        residuals = centered_targets[:, None] - initial_noise[:, None] @ coefficients
        return initial_noise + (residuals @ gram_matrix.inverse() @ coefficients.mT)[:, 0]


@dataclass(frozen=True)
class TruncatedNormalProposal:
    """Samples constrained columns in sequence, each from a truncated conditional normal (the GHK simulator)."""

    quantile_intervals: dict[int, Intervals]
    """The allowed quantiles, by index of the Gaussianized column."""
    linearized_flow: LinearizedFlow
    """The fit of those columns, in the same order."""

    @classmethod
    def from_intervals(
        cls, quantile_intervals: dict[int, Intervals], model: ConditionalModel, history: HistoryBatch | None
    ) -> Self:
        """Linearize `model`, given `history`, for the columns of `quantile_intervals`."""
        linearized_flow = LinearizedFlow.from_model(model, history)
        return cls(quantile_intervals, linearized_flow.select_columns(list(quantile_intervals)))

    def __call__(self, initial_noise: Tensor, selection_noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Sample target values inside the intervals, and project the noise onto them.

        Args:
            initial_noise: Shape (rows, state size).
            selection_noise: Normal samples that select each value by inverse CDF, shape (rows, columns).

        Returns:
            The projected noise, the target values, and the log-probability of the intervals, shape (rows,).
        """
        intercept, coefficients, residual_variance = (tensor.double().numpy() for tensor in self.linearized_flow)
        covariance = coefficients.T @ coefficients + np.diag(residual_variance + _COVARIANCE_JITTER)
        cholesky = np.linalg.cholesky(covariance)
        innovations = np.zeros(selection_noise.shape)
        probabilities = np.ones(len(selection_noise))
        row_indices = np.arange(len(selection_noise))
        for index, intervals in enumerate(self.quantile_intervals.values()):
            bounds = ndtri(np.array(intervals).T[..., None])  # shape (2, intervals, 1)
            centered_bounds = bounds - intercept[index] - innovations @ cholesky[index]
            lower_cdf, upper_cdf = ndtr(centered_bounds / cholesky[index, index])
            cumulative_mass = np.cumsum(upper_cdf - lower_cdf, 0)
            target_mass = cumulative_mass[-1] * ndtr(selection_noise[:, index].cpu().double().numpy())
            interval_indices = (target_mass > cumulative_mass[:-1]).sum(0)
            quantiles = (upper_cdf - cumulative_mass)[interval_indices, row_indices] + target_mass
            innovations[:, index] = ndtri(quantiles.clip(_QUANTILE_EPSILON, 1 - _QUANTILE_EPSILON))
            probabilities *= cumulative_mass[-1]
        target_values = initial_noise.new_tensor(intercept + innovations @ cholesky.T)
        log_probabilities = torch.from_numpy(probabilities).log().to(initial_noise)
        return self.linearized_flow.project_noise(initial_noise, target_values), target_values, log_probabilities
