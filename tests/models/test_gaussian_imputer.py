import pytest
import torch

from scoehr.models.latent_diffusion.gaussian_imputer import ConditionalGaussianImputer
from scoehr.models.noise import NoiseSource


def test_imputed_values_preserve_correlations():
    torch.manual_seed(0)
    correlation = torch.tensor([[1, 0.9, 0.5], [0.9, 1, 0.3], [0.5, 0.3, 1]])
    true_values = torch.randn(20_000, 3) @ torch.linalg.cholesky(correlation).T
    is_missing = torch.rand(true_values.shape) < 0.4
    quantiles = torch.special.ndtr(true_values)[..., None].where(~is_missing[..., None], torch.tensor([0.0, 1.0]))
    imputer = ConditionalGaussianImputer(3)
    imputer.fit_correlation(quantiles)
    imputed = imputer(quantiles, NoiseSource((0,), len(true_values)))
    assert imputed.T.cov().numpy() == pytest.approx(correlation.numpy(), abs=0.04)
    assert (imputed - true_values)[~is_missing & (true_values.abs() < 3)].abs().max() < 1e-3
