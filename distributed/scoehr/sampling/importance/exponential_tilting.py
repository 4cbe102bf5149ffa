"""Fit an exponential tilting of a proposal to a pilot run, so that the importance weights become nearly equal.

Raising a token's logit by δ lowers a candidate's log-weight by δ times the gradient of the log-proposal: the token's
indicator minus its probability. Each gradient is uncorrelated with everything sampled before it, so every logit can
take an independent Newton step. The same holds for the mean of the diffusion's initial noise.

Few candidates have any one age or diagnosis, so the logits first take a joint step, in which tokens with similar
decoder embeddings get similar slopes.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from scoehr.sampling.conditional_model import ConditionalModel
from scoehr.sampling.importance.proposal import Proposal

SLOPE_PRIOR_STD = 0.2
"""The standard deviation of the prior on each slope."""
Z_SCORE_THRESHOLD = 2.5
"""The prior is weakened for a slope whose z-score exceeds this threshold."""
JOINT_SLOPE_PRIOR_STD = 0.3
"""The standard deviation of the prior on a typical token's slope in the joint step."""
_MIN_RELATIVE_ESS = 0.1
"""Weights are tempered until the nonzero ones have this relative effective sample size."""
_TEMPERING_EXPONENT = 0.8


def compute_relative_ess(weights: np.ndarray) -> float:
    """Return the effective sample size of `weights` divided by their count. It is 1 for equal weights."""
    return float(weights.mean() ** 2 / (weights**2).mean())


class ExponentialTilting:
    """Updates a proposal after each pilot round.

    Attributes:
        embedding_basis: The regressors of the joint step, shape (logits, embedding size).
        slope_precision: The precision of each slope, accumulated over rounds so that later rounds take smaller steps.
    """

    def __init__(self, model: ConditionalModel) -> None:
        self.model = model
        self.embedding_basis = _compute_embedding_basis(model)
        self.slope_precision = torch.zeros(())

    def __call__(self, proposal: Proposal, weights: np.ndarray, log_proposal_gradients: list[Tensor]) -> Proposal:
        """Return the tilted proposal.

        Args:
            proposal: The proposal that generated the candidates.
            weights: The candidates' importance weights, shape (candidates,).
            log_proposal_gradients: Their gradients, in equal micro-batches of shape (parameters, rows).
        """
        slopes = self._estimate_slopes(weights / weights.max(), log_proposal_gradients)
        noise_size = len(proposal.noise_mean)
        odds_multipliers = dict(proposal.odds_multipliers)
        if self.model.logit_count:
            odds_ratios = self.model.compute_odds_ratios(slopes[noise_size:])
            for block in self.model.feature_spec.column_blocks[: proposal.guided_block_count]:
                for index in block:
                    odds_multipliers[index] = odds_multipliers.get(index, 1) * odds_ratios[index].numpy()
        noise_mean = proposal.noise_mean + slopes[:noise_size].numpy()
        return replace(proposal, odds_multipliers=odds_multipliers, noise_mean=noise_mean)

    def _estimate_slopes(self, weights: np.ndarray, gradient_batches: list[Tensor]) -> Tensor:
        """Return the regularized Newton step of each parameter, shape (parameters,)."""
        # Without tempering, a few heavy candidates would determine the fit.
        min_relative_ess = _MIN_RELATIVE_ESS * np.count_nonzero(weights) / len(weights)
        while compute_relative_ess(weights) < min_relative_ess:
            weights = weights**_TEMPERING_EXPONENT
        centered_weights = torch.from_numpy(weights / weights.mean() - 1).float()
        weight_variance = centered_weights.var() + 1e-6

        sums = torch.zeros(4, len(gradient_batches[0]))
        weight_batches = centered_weights.chunk(len(gradient_batches))
        for gradients, batch_weights in zip(map(Tensor.float, gradient_batches), weight_batches, strict=True):
            sums[0] += gradients @ batch_weights
            # The lower bound gives curvature to a token that had some probability but was never sampled.
            squared_gradients = gradients.square().maximum(gradients.abs() / 2)
            row_factors = [1 + batch_weights / 2, batch_weights**2, weight_variance.expand_as(batch_weights)]
            sums[1:] += torch.stack(row_factors) @ squared_gradients.T
        gradient_sum, curvature, empirical_variance, permutation_variance = sums

        joint_slopes = self._estimate_joint_slopes(
            gradient_sum / weight_variance, curvature / weight_variance + self.slope_precision
        )
        residual = gradient_sum - curvature * joint_slopes
        residual_variance = empirical_variance.maximum(permutation_variance)
        shrinkage = (Z_SCORE_THRESHOLD**2 * residual_variance / (residual**2 + 1e-12)).clamp(max=1)
        # A condition that requires many micro-batches is rare, and so requires steep slopes.
        prior_precision = SLOPE_PRIOR_STD**-2 / len(gradient_batches)
        ridge = shrinkage * weight_variance * (prior_precision + self.slope_precision)
        individual_slopes = residual / (curvature + ridge + 1e-6)
        self.slope_precision = self.slope_precision + curvature / weight_variance
        return joint_slopes + individual_slopes

    def _estimate_joint_slopes(self, gradient: Tensor, precision: Tensor) -> Tensor:
        """Fit the slopes by ridge regression on the token embeddings. The leading noise parameters get 0."""
        noise_size = len(gradient) - len(self.embedding_basis)
        basis = F.pad(self.embedding_basis, (0, 0, noise_size, 0))
        hessian = basis.T @ (basis * precision[:, None]) + torch.eye(basis.shape[1])
        return basis @ torch.linalg.solve(hessian, gradient @ basis)


def _compute_embedding_basis(model: ConditionalModel) -> Tensor:
    """Return the centered token embeddings, scaled to a root mean square norm of `JOINT_SLOPE_PRIOR_STD`."""
    if not model.logit_count:
        return torch.zeros(0, 0)
    centered_embeddings, frequencies = model.compute_centered_embeddings()
    rms_norm = (frequencies @ centered_embeddings.square().sum(1) / frequencies.sum()).sqrt()
    return centered_embeddings * JOINT_SLOPE_PRIOR_STD / rms_norm.clamp(min=1e-6)
