"""Cross-entropy and sampling for token columns, and Gaussianization for continuous columns."""

from typing import Any

import torch
from torch import Tensor

MAX_ABSOLUTE_LOGIT = 30.0
_QUANTILE_EPSILON = 1e-5
_UNIFORM_SCALE = 1 - 1e-6
"""Prevents rounding from selecting a reference token whose odds are 0."""

SparseTargets = tuple[Tensor, Tensor]
"""The token index and the row index of each cell that does not have its column's reference token."""


class _SparseCrossEntropy(torch.autograd.Function):
    """A fused, in-place cross-entropy. Its cost is dominated by memory passes over the logits, not by arithmetic.

    `forward` overwrites the logits, and `backward` overwrites the tensors that it keeps on `ctx`. They bypass
    `save_for_backward`, so autograd does not check them. See `compute_categorical_loss` for the resulting limits.
    """

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        column_indices: Tensor,
        has_reference_token: Tensor,
        targets: SparseTargets,
        cell_weights: Tensor,
    ) -> Tensor:
        token_indices, row_indices = targets
        target_weights = cell_weights[column_indices[token_indices], row_indices]
        logits = logits.detach().clamp_(-MAX_ABSOLUTE_LOGIT, MAX_ABSOLUTE_LOGIT)
        loss = -(logits[targets] * target_weights).sum()
        odds = logits.exp_()
        normalizers = torch.zeros_like(cell_weights).add_(has_reference_token[:, None])
        if len(normalizers) == 1:
            normalizers.add_(odds.sum(0))
        else:
            normalizers.index_add_(0, column_indices, odds)
        ctx.intermediates = odds, cell_weights / normalizers, column_indices, targets, target_weights
        return loss + normalizers.log_().mul_(cell_weights).sum()

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        odds, factors, column_indices, targets, target_weights = ctx.intermediates
        factors *= output_gradient
        odds *= factors if len(factors) in (1, len(odds)) else factors.index_select(0, column_indices)
        odds[targets] -= output_gradient * target_weights
        return odds, None, None, None, None


def compute_categorical_loss(
    logits: Tensor, column_indices: Tensor, has_reference_token: Tensor, targets: SparseTargets, cell_weights: Tensor
) -> Tensor:
    """Return the summed cross-entropy of several token columns.

    A reference token's logit is fixed at 0, so one exponential and one sum serve both flags and categories.

    The result supports exactly one backward pass, which works in place. It supports no `retain_graph`, no
    higher-order or forward-mode derivative, and no `torch.func` transform such as `vmap` or `grad`. Logits are clamped
    to ±`MAX_ABSOLUTE_LOGIT`, and the gradient passes through the clamp unchanged.

    Args:
        logits: Shape (tokens, rows), without reference tokens. Overwritten.
        column_indices: Each token's column, ascending from 0, shape (tokens,).
        has_reference_token: Shape (columns,).
        targets: The true non-reference tokens.
        cell_weights: Shape (columns, rows), with 0 for cells to exclude.
    """
    return _SparseCrossEntropy.apply(logits.float(), column_indices, has_reference_token, targets, cell_weights)


def sample_categorical(odds: Tensor, reference_odds: Tensor | float, uniform: Tensor) -> Tensor:
    """Sample one column by inverting its cumulative distribution function.

    Args:
        odds: The unnormalized probabilities of the non-reference tokens, shape (tokens, rows).
        reference_odds: That of the reference token, a number or shape (rows,).
        uniform: Uniform values in [0, 1), shape (rows,).

    Returns:
        Each row's index into `odds`, or `len(odds)` for the reference token.
    """
    uniform = uniform * _UNIFORM_SCALE
    if len(odds) == 1:
        return (uniform * (odds[0] + reference_odds) >= odds[0]).long()
    cumulative_odds = odds.T.cumsum(1)
    thresholds = uniform * (cumulative_odds[:, -1] + reference_odds)
    return torch.searchsorted(cumulative_odds, thresholds[:, None], right=True)[:, 0]


def gaussianize_quantiles(quantiles: Tensor, relative_position: Tensor | float) -> Tensor:
    """Apply the standard normal quantile function to one point of each cell's quantile interval.

    Args:
        quantiles: The intervals, shape (rows, columns, 2).
        relative_position: The point, from 0 to 1: a number or shape (rows, columns). Uniform values break ties.
    """
    levels = quantiles[..., 0].lerp(quantiles[..., 1], relative_position)
    return torch.special.ndtri(levels.clamp(_QUANTILE_EPSILON, 1 - _QUANTILE_EPSILON))
