"""The Gauss-Newton method for the weights of one column's terms."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

MAX_EVALUATION_COUNT = 12
MAX_WEIGHT_CHANGE = 2.0
TOLERANCE = 0.1
"""The method stops when the remaining error is this many standard errors of the real moments."""
MAX_EXACT_JACOBIAN_TERM_COUNT = 64
"""A column with more terms keeps its first Jacobian, whose cost is quadratic in their number (the chord method)."""

Evaluation = tuple[Tensor, Callable[[], Tensor]]
"""The expected regressors of each row, shape (regressors, rows), and a function for the Jacobian of the terms."""


@dataclass
class MomentEquations:
    """The equations E[regressor × source] = real moment, for the terms of one column.

    They are solved by ridge-regularized least squares. Exact solutions can need huge weights, if the column is nearly
    determined by others or if sources differ mostly in which cells are missing.

    The tensors have the shape of the column's weights, (regressors, sources).
    """

    term_mask: Tensor
    """The weights that are terms or intercepts. The others stay 0."""
    slopes: Tensor
    """The real moments, divided by the source's mean square. Unlike a moment, a slope does not depend on how many rows
    of a pool happen to have a rare source."""
    deviations: Tensor
    """The standard deviation of each product under independence, which standardizes its error and its weight."""
    damping: Tensor
    """The square root of the ridge penalty. An error is half corrected if its response to the weights is this small."""
    real_row_count: int
    _jacobian: Tensor | None = None
    _hessian_factor: Tensor | None = None

    def solve_weights(self, weights: Tensor, sources: Tensor, evaluate_weights: Callable[[Tensor], Evaluation]) -> None:
        """Solve the equations on a pool of rows. A step is halved until it reduces the loss.

        Args:
            weights: The initial weights. Updated in place.
            sources: The pool's sources, shape (sources, rows).
            evaluate_weights: Computes the column's regressors in the pool.
        """
        target_moments = self.slopes * sources.square().mean(1)
        deviations = self.deviations[self.term_mask].double()
        penalties = self.damping[self.term_mask].double() ** 2
        step = torch.zeros_like(weights)
        best_loss = math.inf
        for _ in range(MAX_EVALUATION_COUNT):
            candidate_weights = weights + step
            means, compute_jacobian = evaluate_weights(candidate_weights)
            errors = (target_moments - means @ sources.T / sources.shape[1])[self.term_mask] / deviations
            standardized_weights = candidate_weights[self.term_mask] * deviations
            loss = float(errors @ errors + penalties @ standardized_weights**2)
            if not loss < best_loss:
                step /= 2
                continue
            best_loss = loss
            weights.copy_(candidate_weights)
            if self._jacobian is None or self._hessian_factor is None or len(errors) <= MAX_EXACT_JACOBIAN_TERM_COUNT:
                self._jacobian = compute_jacobian() / deviations / deviations[:, None]
                self._hessian_factor = torch.linalg.cholesky(self._jacobian.T @ self._jacobian + penalties.diag())
            gradient = errors @ self._jacobian - penalties * standardized_weights
            full_step = gradient[:, None].cholesky_solve(self._hessian_factor)[:, 0]
            if self.real_row_count * (gradient @ full_step) < TOLERANCE**2 * len(errors):
                return
            full_step /= deviations
            step[self.term_mask] = (full_step * (MAX_WEIGHT_CHANGE / full_step.abs().max()).clamp(max=1)).float()
