"""The variance-preserving SDE. Equation numbers refer to Naseer et al., "ScoEHR", MLHC 2023.

    Forward SDE, equation 1:        dx = f(x, t) dt + g(t) dw, for t from 0 to 1
    Reverse SDE, equation 2:        dx = [f(x, t) - g(t)² ∇ log p(x)] dt + g(t) dw̄
    Coefficients, equation 8:       f(x, t) = -½ β(t) x and g(t) = √β(t)
    Transition kernel, equation 10: x(t) = α(t) x(0) + σ(t) ε, with α = exp(-ξ/2), σ² = 1 - exp(-ξ) and ε ~ N(0, I)

Because α² + σ² = 1, each time corresponds to an angle φ with α = cos φ and σ = sin φ. The paper's network predicts the
score. The networks here predict the velocity v = dx/dφ = α ε - σ x(0), which `compute_score` converts to the score.
Equation 2 is solved in `solvers.solve_reverse_sde`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

VelocityFunction = Callable[[Tensor, Tensor], Tensor]
"""v(x, φ), for x of shape (rows, size) and φ of shape (rows, 1) or (1, 1)."""


@dataclass(frozen=True)
class VPSDE:
    """The linear noise schedule. The defaults are those of the paper's experiments."""

    beta_min: float = 0.1
    beta_max: float = 20.0

    def compute_beta(self, t: Tensor) -> Tensor:
        """Return β at the times `t` (equation 9)."""
        return self.beta_min + t * (self.beta_max - self.beta_min)

    def compute_beta_integral(self, t: Tensor) -> Tensor:
        """Return ξ, the integral of β from 0 to `t` (equation 11)."""
        return self.beta_min * t + 0.5 * (self.beta_max - self.beta_min) * t**2

    def compute_angle(self, t: Tensor) -> Tensor:
        """Return the angle φ of the transition kernel at the times `t` (equation 10).

        The kernel's mean is x(0) exp(-ξ/2). The "ds" in the paper's exponent is a misprint.
        """
        xi = self.compute_beta_integral(t)
        alpha = torch.exp(-0.5 * xi)
        sigma = (-torch.expm1(-xi)).sqrt()
        return torch.atan2(sigma, alpha)

    @cached_property
    def max_angle(self) -> float:
        """φ at t = 1."""
        return float(self.compute_angle(torch.ones(())))


def perturb_data(x0: Tensor, epsilon: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """Sample from the transition kernel (equation 10).

    The squared error in the velocity is the denoising score-matching loss (equation 4) with the weight λ = σ²/α².

    Args:
        x0: Clean data, shape (rows, size).
        epsilon: Standard normal noise, shape (..., rows, size).
        angle: φ, shape (rows, 1).

    Returns:
        x(t) and its velocity v, each with the shape of `epsilon`.
    """
    alpha = angle.cos()
    sigma = angle.sin()
    return alpha * x0 + sigma * epsilon, alpha * epsilon - sigma * x0


def compute_score(x: Tensor, velocity: Tensor, angle: Tensor) -> Tensor:
    """Return the score in equation 2: ∇ log p(x) = -ε/σ, where ε = σ x + α v.

    Args:
        x: Perturbed data, shape (rows, size).
        velocity: v at `x`, with the same shape.
        angle: φ, shape (rows, 1) or (1, 1).
    """
    return -x - velocity / angle.tan()
