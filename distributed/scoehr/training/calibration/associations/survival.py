"""Correct the strength of a declared survival analysis.

Matching each predictor's covariances with the event and the cumulative hazard solves a Cox model's score equations
only to first order. With strong predictors, that leaves the log hazard ratios about 10% too small. The remaining factor
is measured on a pool, and multiplies those covariances.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

MAX_LOG_FACTOR = 0.2
MAX_FIT_ROW_COUNT = 8192
_MIN_EVENTS_PER_TERM = 5
_LOG_SLOPE_TOLERANCE = 0.01


class SurvivalDesign(NamedTuple):
    """A Cox model, in rows of the regressor matrix."""

    time: int
    event: int
    terms: list[tuple[int, ...]]
    """The factors of each predictor."""

    def renumber_regressors(self, new_indices: dict[int, int]) -> "SurvivalDesign | None":
        """Return the design in the rows `new_indices`, without predictors that have none, or None if it is empty."""
        terms = [tuple(map(new_indices.__getitem__, term)) for term in self.terms if set(term) <= new_indices.keys()]
        if not terms or not {self.time, self.event} <= new_indices.keys():
            return None
        return SurvivalDesign(new_indices[self.time], new_indices[self.event], terms)

    def evaluate_rows(self, regressors: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the times, the event indicators and the design matrix of a regressor matrix's leading rows."""
        regressors = regressors[:, :MAX_FIT_ROW_COUNT]
        design_matrix = np.column_stack([regressors[list(term)].prod(0).double().cpu() for term in self.terms])
        times, events = regressors[[self.time, self.event]].double().cpu().numpy()
        return times - times.min() + 1, events > 0, design_matrix


@dataclass(frozen=True)
class RiskScore:
    """The linear predictor of the real rows' Cox model."""

    design: SurvivalDesign
    coefficients: np.ndarray

    @classmethod
    def from_real_rows(cls, design: SurvivalDesign, regressors: Tensor) -> Self | None:
        """Fit `design` to the real `regressors`. Return None if they do not determine the coefficients."""
        times, events, design_matrix = design.evaluate_rows(regressors)
        if events.sum() < _MIN_EVENTS_PER_TERM * len(design.terms):
            return None
        # The principal components remove collinearity, such as that of the indicators of all of a column's categories.
        _, singular_values, components = np.linalg.svd(design_matrix - design_matrix.mean(0), full_matrices=False)
        components = components[singular_values > 1e-4 * singular_values[0]]
        coefficients = _fit_cox_model(times, events, design_matrix @ components.T) @ components
        return cls(design, coefficients) if np.isfinite(coefficients).all() else None

    def calibrate_strength(
        self, generate_regressors: Callable[[], Tensor], scale_moments: Callable[[float], None]
    ) -> None:
        """Find the factor at which the risk score has a Cox coefficient of 1, by one secant step on the logarithms.

        The coefficient grows faster than the factor, at a rate that depends on the predictors' strength.

        Args:
            generate_regressors: Returns the regressor matrix of a pool that matches the current moments.
            scale_moments: Multiplies the moments by a factor.
        """
        initial_error = self._measure_log_slope(generate_regressors())
        if abs(initial_error) < _LOG_SLOPE_TOLERANCE:
            return
        trial_change = float(np.clip(-initial_error, -MAX_LOG_FACTOR, MAX_LOG_FACTOR))
        scale_moments(math.exp(trial_change))
        elasticity = max(1, (self._measure_log_slope(generate_regressors()) - initial_error) / trial_change)
        change = np.clip(-initial_error / elasticity, -MAX_LOG_FACTOR, MAX_LOG_FACTOR)
        scale_moments(math.exp(change - trial_change))

    def _measure_log_slope(self, regressors: Tensor) -> float:
        """Return the logarithm of the risk score's Cox coefficient in `regressors`, or 0 if it is not positive."""
        times, events, design_matrix = self.design.evaluate_rows(regressors)
        [slope] = _fit_cox_model(times, events, (design_matrix @ self.coefficients)[:, None])
        return math.log(slope) if slope > 0 else 0


def _fit_cox_model(times: np.ndarray, events: np.ndarray, design_matrix: np.ndarray) -> np.ndarray:
    """Return the coefficients, or NaNs if the fit fails."""
    from statsmodels.duration.hazard_regression import PHReg  # deferred, because the import is slow

    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        try:
            return PHReg(times, design_matrix, status=events).fit().params
        except (np.linalg.LinAlgError, RuntimeWarning, ValueError):
            return np.full(design_matrix.shape[1], np.nan)
