"""An optimizer that whitens each weight matrix's gradient on both sides, and needs about half of Adam's steps.

It is Shampoo (Gupta et al. 2018), with each side's covariance estimated after whitening the other side, as in
KL-Shampoo (Lin et al. 2025).
"""

from typing import Any

import torch
from torch import Tensor

from scoehr.models.parameter_groups import WhiteningMode

MAX_PRECONDITIONER_DIMENSION = 512
"""A longer axis gets a diagonal preconditioner."""
COVARIANCE_INTERVAL_STEPS = 4
PRECONDITIONER_INTERVAL_STEPS = 20
WARMUP_STEP_COUNT = 8
MOMENTUM = 0.9
COVARIANCE_DECAY = 0.95
RELATIVE_UPDATE_RMS = 0.25
"""An update's root mean square divided by the learning rate. It approximates that of Adam."""
MATRIX_DAMPING = 1e-3
DIAGONAL_DAMPING = 1.0
"""Both are fractions of the mean variance. Diagonal damping shrinks the updates of tokens that few patients have."""


class Shampoo(torch.optim.AdamW):
    """Each parameter group has a `WhiteningMode` under the key "whitening". Groups with "none" use AdamW."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if group["whitening"] != "none" and weight.grad is not None:
                    update = _compute_update_direction(self.state[weight], weight.grad, group["whitening"])
                    update *= RELATIVE_UPDATE_RMS * weight.numel() ** 0.5 / (update.norm() + 1e-20)
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])
                    weight.grad = None  # AdamW then skips this parameter.
        super().step()


def _compute_update_direction(state: dict[str, Any], gradient: Tensor, whitening: WhiteningMode) -> Tensor:
    """Update a parameter's optimizer `state` with `gradient`, and return its preconditioned momentum."""
    if not state:
        _initialize_state(state, gradient, whitening)
    step = int(state["step"])
    state["step"] += 1
    state["momentum"].lerp_(gradient, 1 - MOMENTUM)
    if step % COVARIANCE_INTERVAL_STEPS == 0 or step < WARMUP_STEP_COUNT:
        _update_covariance(state["row_covariance"], _apply_preconditioner(gradient, state["column_preconditioner"]))
        _update_covariance(state["column_covariance"], _apply_preconditioner(gradient.T, state["row_preconditioner"]))
    if step % PRECONDITIONER_INTERVAL_STEPS == 0 or (step < WARMUP_STEP_COUNT and step % 2):
        state["row_preconditioner"] = _compute_inverse_sqrt(state["row_covariance"])
        state["column_preconditioner"] = _compute_inverse_sqrt(state["column_covariance"])
    column_whitened = _apply_preconditioner(state["momentum"], state["column_preconditioner"])
    return _apply_preconditioner(column_whitened.T, state["row_preconditioner"]).T


def _initialize_state(state: dict[str, Any], gradient: Tensor, whitening: WhiteningMode) -> None:
    """Create the state. A diagonal covariance or preconditioner is stored as a vector."""
    state.update(step=torch.zeros(()), momentum=torch.zeros_like(gradient))
    for axis, size in zip(("row", "column"), gradient.shape, strict=True):
        is_full_matrix = size <= MAX_PRECONDITIONER_DIMENSION and (axis == "column" or whitening == "both sides")
        ones = gradient.new_ones(size)
        state[f"{axis}_preconditioner"] = ones.diag() if is_full_matrix else ones
        state[f"{axis}_covariance"] = torch.zeros_like(state[f"{axis}_preconditioner"])


def _update_covariance(covariance: Tensor, gradient: Tensor) -> None:
    """Update the moving average of the second moments of the rows of `gradient`, in place."""
    second_moments = gradient @ gradient.T if covariance.ndim == 2 else (gradient * gradient).sum(1)
    covariance.lerp_(second_moments, 1 - COVARIANCE_DECAY)


def _compute_inverse_sqrt(covariance: Tensor) -> Tensor:
    if covariance.ndim == 1:
        return (covariance / (covariance.mean() + 1e-30) + DIAGONAL_DAMPING).rsqrt()
    # Non-finite values would fail in `eigh`. The trainer reports the divergence instead.
    normalized = (covariance / (covariance.diagonal().mean() + 1e-30)).nan_to_num(0, 0, 0)
    normalized.diagonal().add_(MATRIX_DAMPING)
    eigenvalues, eigenvectors = torch.linalg.eigh(normalized)
    return (eigenvectors * eigenvalues.clamp(min=MATRIX_DAMPING).rsqrt()) @ eigenvectors.T


def _apply_preconditioner(matrix: Tensor, preconditioner: Tensor) -> Tensor:
    return matrix @ preconditioner if preconditioner.ndim == 2 else matrix * preconditioner
