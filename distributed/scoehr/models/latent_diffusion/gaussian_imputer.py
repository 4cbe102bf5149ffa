"""Gaussianized training values, with an imputed value in each cell that has no number."""

import torch
from torch import Tensor, nn

from scoehr.models.layers.categorical import gaussianize_quantiles
from scoehr.models.noise import NoiseSource

_MIN_EIGENVALUE = 0.02
_CONJUGATE_GRADIENT_ITERATIONS = 6
_SHRINKAGE_ROW_COUNT = 10
"""Correlations are estimated as if this many additional rows were uncorrelated."""


class ConditionalGaussianImputer(nn.Module):
    """Samples missing values from a fitted multivariate Gaussian, conditional on the row's observed values.

    Decoding discards the value of a cell whose token marks it as missing, so any imputation gives a valid model.
    Independent noise, however, would produce a mixture of correlated and uncorrelated values, which is hard to learn.
    """

    def __init__(self, column_count: int) -> None:
        super().__init__()
        self.correlation_sqrt = nn.Buffer(torch.eye(column_count), persistent=False)
        self.correlation_matrix = nn.Buffer(torch.eye(column_count), persistent=False)
        self.has_missing_values = False

    def fit_correlation(self, quantiles: Tensor) -> None:
        """Estimate the correlation matrix from the pairwise complete cells of `quantiles`, shape (rows, columns, 2)."""
        is_observed = _is_observed(quantiles).float()
        self.has_missing_values = not is_observed.all()
        if not self.has_missing_values:
            return
        values = gaussianize_quantiles(quantiles, 0.5) * is_observed
        sums_of_squares = (values**2).T @ is_observed + _SHRINKAGE_ROW_COUNT
        correlation = values.T @ values / (sums_of_squares * sums_of_squares.T).sqrt()
        eigenvalues, eigenvectors = torch.linalg.eigh(correlation.fill_diagonal_(1))
        # Unlike the eigenvectors, the symmetric square root is stable under rounding.
        symmetric_sqrt = (eigenvectors * eigenvalues.clamp(min=_MIN_EIGENVALUE).sqrt()) @ eigenvectors.T
        self.correlation_sqrt.copy_(symmetric_sqrt / symmetric_sqrt.norm(dim=0))
        self.correlation_matrix.copy_(self.correlation_sqrt.T @ self.correlation_sqrt)

    def forward(self, quantiles: Tensor, noise: NoiseSource) -> Tensor:
        """Sample values, shape (rows, columns), within `quantiles`, shape (rows, columns, 2), using `noise`."""
        values = gaussianize_quantiles(quantiles, noise.sample_uniform(quantiles.shape[1]))
        if not self.has_missing_values:
            return values
        # Matheron's rule: sample z from the prior and add Σ Σ_observed⁻¹ (values - z), solved by conjugate gradients.
        is_observed = _is_observed(quantiles)
        with torch.autocast(values.device.type, enabled=False):
            imputed = noise.sample_normal(values.shape[1]) @ self.correlation_sqrt
            residual = (values - imputed) * is_observed
            direction = residual
            squared_norm = (residual**2).sum(1, keepdim=True)
            for _ in range(_CONJUGATE_GRADIENT_ITERATIONS):
                product = direction @ self.correlation_matrix
                step = product * (squared_norm / ((direction * product).sum(1, keepdim=True) + 1e-9))
                imputed = imputed + step
                residual = residual - step * is_observed
                previous_squared_norm = squared_norm
                squared_norm = (residual**2).sum(1, keepdim=True)
                direction = residual + direction * (squared_norm / (previous_squared_norm + 1e-9))
        return values.where(is_observed, imputed)


def _is_observed(quantiles: Tensor) -> Tensor:
    return quantiles[..., 1] - quantiles[..., 0] < 1
