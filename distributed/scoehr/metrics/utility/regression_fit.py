"""Fit a linear, logistic or Cox regression with statsmodels, and mark the coefficients that cannot be estimated."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from scoehr.metrics.data.analysis import ModelFamily

MAX_STANDARD_ERROR = 5.0
"""A larger model-based standard error of a log odds ratio or log hazard ratio indicates separation."""
MAX_EVENT_TIME_COUNT = 500
"""More distinct event times are grouped by quantile, because statsmodels loops over them in Python."""
_COLLINEARITY_TOLERANCE = 1e-7
_MAX_ITERATIONS = 50
_GRADIENT_TOLERANCE = 1e-9
_MAX_NEWTON_DECREMENT = 1e-4
"""A fit has converged if a Newton step would move the coefficients by at most 0.01 standard errors."""


@dataclass(frozen=True)
class RegressionFit:
    """The estimates of one regression, without the intercept."""

    coefficients: np.ndarray
    """Shape (term_count,). NaN for a term that is constant, collinear or separated, or if the fit did not converge."""
    covariance: np.ndarray
    """Shape (term_count, term_count)."""


def fit_regression(
    family: ModelFamily,
    design_matrix: np.ndarray,
    outcomes: np.ndarray,
    patient_ids: np.ndarray,
    times: np.ndarray | None = None,
) -> RegressionFit:
    """Fit a regression by maximum likelihood.

    Args:
        family: The model. Cox regression uses Efron's method for ties.
        design_matrix: Shape (row_count, term_count), without an intercept column.
        outcomes: The numbers, the binary outcomes or the event indicators, shape (row_count,).
        patient_ids: Shape (row_count,). If any repeats, the covariance is cluster-robust.
        times: The follow-up times of a Cox regression, shape (row_count,).
    """
    term_count = design_matrix.shape[1]
    fit = RegressionFit(np.full(term_count, np.nan), np.full((term_count, term_count), np.nan))
    if len(np.unique(outcomes)) < 2:
        return fit
    if times is not None:
        # A row that is censored before the first event is in no risk set, and statsmodels gives it NaN residuals.
        is_at_risk = times >= times[outcomes == 1].min()
        design_matrix = design_matrix[is_at_risk]
        outcomes = outcomes[is_at_risk]
        patient_ids = patient_ids[is_at_risk]
        times = _group_event_times(times[is_at_risk], outcomes)
    term_indices = _find_independent_terms(design_matrix)
    distinct_ids, cluster_indices = np.unique_inverse(patient_ids)
    if not len(term_indices) or len(distinct_ids) <= len(term_indices) + 1:
        return fit
    clusters = cluster_indices if len(distinct_ids) < len(patient_ids) else None
    try:
        coefficients, covariance = _fit_model(family, design_matrix[:, term_indices], outcomes, clusters, times)
    except (np.linalg.LinAlgError, ValueError):  # statsmodels and SciPy raise these for a singular or infinite Hessian
        return fit
    fit.coefficients[term_indices] = np.where(np.diag(covariance) > 0, coefficients, np.nan)
    fit.covariance[np.ix_(term_indices, term_indices)] = covariance
    return fit


def _fit_model(
    family: ModelFamily,
    design_matrix: np.ndarray,
    outcomes: np.ndarray,
    clusters: np.ndarray | None,
    times: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    # statsmodels is slow to import, and its import adds warning filters, so it must precede `catch_warnings`.
    from statsmodels.discrete.discrete_model import Logit
    from statsmodels.duration.hazard_regression import PHReg
    from statsmodels.regression.linear_model import OLS

    term_count = design_matrix.shape[1]
    matrix_with_intercept = np.column_stack([design_matrix, np.ones(len(outcomes))])
    cluster_options = {} if clusters is None else {"cov_type": "cluster", "cov_kwds": {"groups": clusters}}
    # A trust region, because the default Newton steps diverge on skewed covariates.
    solver_options = {
        "method": "minimize",
        "min_method": "trust-exact",
        "gtol": _GRADIENT_TOLERANCE,  # statsmodels does not pass `tol` on to SciPy
        "maxiter": _MAX_ITERATIONS,
        "disp": False,
    }
    with warnings.catch_warnings(action="ignore"):  # `_mask_unreliable_coefficients` tests what they warn of.
        if family == "linear":
            result = OLS(outcomes, matrix_with_intercept).fit(**cluster_options)
        elif family == "logistic":
            result = Logit(outcomes, matrix_with_intercept).fit(**solver_options, **cluster_options)
        else:
            result = PHReg(times, design_matrix, outcomes, ties="efron").fit(clusters, **solver_options)
        coefficients = result.params if family == "linear" else _mask_unreliable_coefficients(result)
        return coefficients[:term_count], result.cov_params()[:term_count, :term_count]


def _mask_unreliable_coefficients(result: Any) -> np.ndarray:
    """Return the coefficients of a statsmodels `result`, with NaN for those that are separated or did not converge.

    The test uses the model-based covariance, because a cluster-robust one stays small under separation.
    """
    covariance = np.linalg.inv(-result.model.hessian(result.params))
    gradient = result.model.score(result.params)
    has_converged = abs(gradient @ covariance @ gradient) < _MAX_NEWTON_DECREMENT
    is_finite = np.sqrt(np.diag(covariance)) < MAX_STANDARD_ERROR
    return np.where(has_converged & is_finite, result.params, np.nan)


def _find_independent_terms(design_matrix: np.ndarray) -> np.ndarray:
    """Return the indices of the terms that are not linear combinations of the intercept and the preceding terms."""
    centered_matrix = design_matrix - design_matrix.mean(axis=0)
    residual_gram = centered_matrix.T @ centered_matrix
    thresholds = _COLLINEARITY_TOLERANCE * (design_matrix**2).sum(axis=0)
    term_indices = []
    for index, threshold in enumerate(thresholds):
        pivot = residual_gram[index, index]
        if pivot > threshold:
            term_indices.append(index)
            residual_gram = residual_gram - np.outer(residual_gram[index], residual_gram[index]) / pivot
    return np.array(term_indices, int)


def _group_event_times(times: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Replace `times` by ranks with at most `MAX_EVENT_TIME_COUNT` values. A Cox model depends only on their order."""
    event_times = np.unique(times[events == 1])
    if len(event_times) > MAX_EVENT_TIME_COUNT:
        quantiles = np.arange(MAX_EVENT_TIME_COUNT) / MAX_EVENT_TIME_COUNT
        event_times = np.unique(np.quantile(times[events == 1], quantiles, method="lower"))
    return np.searchsorted(event_times, times, "right").astype(float)
