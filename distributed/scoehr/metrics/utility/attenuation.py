"""Measure attenuation: the slope of synthetic on real regression coefficients, which is 1 if effects keep their size.

Real coefficients have sampling error. An ordinary slope is therefore below 1 even for a second sample of real patients
(regression dilution), and more so if the largest coefficients are selected (the winner's curse). Both estimators
here allow for that, and for the synthetic table's own sampling error.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import norm
from scipy.stats import t as student_t

from scoehr.metrics.data.encoded_table import EncodedTable, UndefinedMetricError
from scoehr.metrics.data.matrices import MatrixFeature
from scoehr.metrics.utility.classifiers import Z_95
from scoehr.metrics.utility.regression_fit import RegressionFit
from scoehr.metrics.utility.regression_terms import find_observed_rows
from scoehr.schema.patient_groups import count_patients

SHRUNKEN = "shrunken"
INFLATED = "inflated"
PRESERVED = "preserved"
INCONCLUSIVE = "inconclusive"
SLOPE_TOLERANCE = 0.1
"""A slope within this distance of 1 is neither shrunken nor inflated."""
EQUIVALENCE_MARGIN = 0.2
"""Effects are preserved only if the slope's whole confidence interval is within this distance of 1."""

MAX_FEATURE_COUNT = 120
_MIN_HOLDOUT_ROWS_PER_FEATURE = 3
_MAX_LEVELS_PER_COLUMN = 4
_MIN_MINORITY_PATIENT_COUNT = 20
_RIDGE_PENALTY = 0.05
"""Added to the variance of each standardized feature, so that derived columns do not make a regression singular."""
_MIN_HOLDOUT_Z_SCORE = 2
_MAX_WEIGHTED_CORRELATION = 0.2
"""A stronger partial correlation counts only as much as this one, so that a few derived columns cannot dominate."""
_MIN_ASSOCIATION_COUNT = 10
"""Fewer cannot show that effects are preserved: a small holdout finds only the strongest, which shrink least."""
_LARGE_HOLDOUT_SIZE = 1_000
"""With this many patients, the holdout also finds weak associations, so any number of them is representative."""
_JACKKNIFE_GROUP_COUNT = 40
_WEAK_EFFECTS_MESSAGE = "the real effects are too weak to compare with"


def classify_slope(value: float, low: float, high: float) -> str:
    """Return the status of the slope `value`, whose confidence interval is from `low` to `high`."""
    if value < 1 - SLOPE_TOLERANCE:
        return SHRUNKEN if high < 1 else INCONCLUSIVE
    if value > 1 + SLOPE_TOLERANCE:
        return INFLATED if low > 1 else INCONCLUSIVE
    return PRESERVED if low >= 1 - EQUIVALENCE_MARGIN and high <= 1 + EQUIVALENCE_MARGIN else INCONCLUSIVE


def _describe_slope(value: float, low: float, high: float) -> dict[str, Any]:
    return {"value": value, "low": low, "high": high, "status": classify_slope(value, low, high)}


def _compute_fieller_interval(
    numerator: float, denominator: float, numerator_variance: float, denominator_variance: float, critical_value: float
) -> tuple[float, float] | None:
    """Return Fieller's interval for a ratio of independent estimates, or None if it is unbounded."""
    quadratic_coefficient = denominator**2 - critical_value**2 * denominator_variance
    if denominator <= 0 or not quadratic_coefficient > 0:
        return None
    margin = critical_value * np.sqrt(numerator**2 * denominator_variance + quadratic_coefficient * numerator_variance)
    product = numerator * denominator
    return (product - margin) / quadratic_coefficient, (product + margin) / quadratic_coefficient


def compute_model_attenuation(
    real: RegressionFit, synthetic: RegressionFit, term_indices: Sequence[int]
) -> dict[str, Any]:
    """Return the generalized least-squares slope of one model's `synthetic` on its `real` coefficients.

    With real coefficients r of covariance V, and synthetic ones s, the slope is r'V⁻¹s / r'V⁻¹r. That is unbiased for
    a generator that reproduces the training sample. For one that reproduces the population, the denominator is too
    large by the number of terms, on average. The interval covers both cases.

    Args:
        real: The fit to the training rows.
        synthetic: The fit to the synthetic rows.
        term_indices: The terms to compare, which must be estimable in `real`.

    Returns:
        The slope as `value`, with `low`, `high` and `status`, or else an `undefined` reason.
    """
    indices = [index for index in term_indices if np.isfinite(synthetic.coefficients[index])]
    if not indices:
        return {"undefined": "the regression cannot be estimated from the synthetic rows"}
    submatrix = np.ix_(indices, indices)
    weights = np.linalg.pinv(real.covariance[submatrix], hermitian=True) @ real.coefficients[indices]
    numerator = weights @ synthetic.coefficients[indices]
    denominator = weights @ real.coefficients[indices]
    numerator_variance = weights @ synthetic.covariance[submatrix] @ weights
    sample_interval, population_interval = (
        _compute_fieller_interval(numerator, denominator - bias, numerator_variance, denominator, Z_95)
        for bias in (0, len(indices))
    )
    if sample_interval is None or population_interval is None:
        return {"undefined": _WEAK_EFFECTS_MESSAGE}
    bounds = [*sample_interval, *population_interval]
    result = _describe_slope(numerator / denominator, min(bounds), max(bounds))
    # The most precise coefficients dominate the slope, and must not hide a change in another, such as a treatment's.
    if result["status"] == PRESERVED and find_changed_terms(real, synthetic, term_indices).any():
        result["status"] = INCONCLUSIVE
    return result


def find_changed_terms(real: RegressionFit, synthetic: RegressionFit, term_indices: Sequence[int]) -> np.ndarray:
    """Return whether each of `term_indices` is not estimable in `synthetic`, or differs from its value in `real`.

    The difference must exceed `SLOPE_TOLERANCE` of the real coefficient, and be significant at 5% after a Bonferroni
    correction.
    """
    indices = list(term_indices)
    differences = np.abs(synthetic.coefficients - real.coefficients)[indices]
    standard_errors = np.sqrt(np.abs(np.diag(real.covariance + synthetic.covariance)))[indices]
    margins = np.maximum(
        norm.isf(0.025 / len(indices)) * standard_errors, SLOPE_TOLERANCE * np.abs(real.coefficients[indices])
    )
    return ~(differences <= margins)


def compute_table_attenuation(
    train: EncodedTable, synthetic: EncodedTable, holdout: EncodedTable, rng: np.random.Generator
) -> dict[str, Any]:
    """Return the slope of synthetic on real coefficients, over the linear regressions of each column on all others.

    The slope is an instrumental-variable estimate, Σ w·s / Σ w·r. The holdout alone determines the weights w: which
    coefficients count, and with which sign. Its errors are independent of those of the synthetic coefficients s and the
    real ones r, so the estimate has neither regression dilution nor a winner's curse.

    Args:
        train: The training rows.
        synthetic: The synthetic rows.
        holdout: Other real patients.
        rng: Selects the features of a wide table, and the groups of the jackknife over patients.

    Returns:
        The slope as `value`, with `low`, `high` and `status`, and the number of `associations` that it is based on.
    """
    if min(count_patients(len(table), table.patient_ids) for table in (train, synthetic)) < _JACKKNIFE_GROUP_COUNT:
        raise UndefinedMetricError(f"it needs at least {_JACKKNIFE_GROUP_COUNT} patients in each table")
    features = _select_features(train, min(MAX_FEATURE_COUNT, len(holdout) // _MIN_HOLDOUT_ROWS_PER_FEATURE), rng)
    column_indices = np.array([feature.column_index for feature in features])
    if len(set(column_indices)) < 2:
        raise UndefinedMetricError("fewer than two columns vary among enough patients")
    is_same_column = np.equal.outer(column_indices, column_indices)
    train_matrix = _build_centered_matrix(train, features)
    scales = train_matrix.std(axis=0)
    holdout_patient_count = count_patients(len(holdout), holdout.patient_ids)
    weights = _compute_weights(_build_centered_matrix(holdout, features) / scales, holdout_patient_count)
    weights[is_same_column] = 0

    denominator, denominator_variance = _jackknife_weighted_sum(
        train_matrix / scales, train.patient_ids, weights, is_same_column, rng
    )
    numerator, numerator_variance = _jackknife_weighted_sum(
        _build_centered_matrix(synthetic, features) / scales, synthetic.patient_ids, weights, is_same_column, rng
    )
    critical_value = student_t.ppf(0.975, _JACKKNIFE_GROUP_COUNT - 1)
    interval = _compute_fieller_interval(
        numerator, denominator, numerator_variance, denominator_variance, critical_value
    )
    if interval is None:
        raise UndefinedMetricError(_WEAK_EFFECTS_MESSAGE)
    association_count = np.count_nonzero(weights) // 2
    result = _describe_slope(numerator / denominator, *interval)
    is_representative = association_count >= _MIN_ASSOCIATION_COUNT or holdout_patient_count >= _LARGE_HOLDOUT_SIZE
    if result["status"] == PRESERVED and not is_representative:
        result["status"] = INCONCLUSIVE
    return result | {"associations": association_count}


def _select_features(train: EncodedTable, max_feature_count: int, rng: np.random.Generator) -> list[MatrixFeature]:
    """Return the numbers and frequent levels of the columns, in random order. The most frequent level is omitted."""
    features: list[MatrixFeature] = []
    for column_index in rng.permutation(len(train.columns)).tolist():
        column = train.columns[column_index]
        if len(features) >= max_feature_count:
            break
        if column.type_name == "pseudonym":  # Its synthetic labels differ from the real ones by design.
            continue
        level_codes = [code for label, code in column.code_by_label.items() if label is not None]
        codes: Sequence[int | None] = [None] if column.scaler else level_codes[1 : 1 + _MAX_LEVELS_PER_COLUMN]
        is_observed = find_observed_rows(train, column_index)
        if not is_observed.any():
            continue
        for code in codes:
            feature = MatrixFeature(column_index, code)
            values = _compute_feature_values(train, feature)[is_observed]
            minority_ids = train.patient_ids[is_observed][values != np.median(values)]
            if np.ptp(values) and count_patients(len(minority_ids), minority_ids) >= _MIN_MINORITY_PATIENT_COUNT:
                features.append(feature)
    return features


def _compute_feature_values(table: EncodedTable, feature: MatrixFeature) -> np.ndarray:
    """Return a level's indicator, or a number's quantile rank among the real values, which limits outliers."""
    scaler = table.columns[feature.column_index].scaler
    if scaler:
        return np.interp(table.scaled_values[feature.column_index], scaler.quantile_knots, scaler.quantile_ranks)
    return (table.codes[feature.column_index] == feature.code).astype(float)


def _build_centered_matrix(table: EncodedTable, features: Sequence[MatrixFeature]) -> np.ndarray:
    """Return the centered features, shape (row_count, feature_count). A missing value is imputed with the mean."""
    matrix = np.zeros((len(table), len(features)), order="F")
    for index, feature in enumerate(features):
        is_observed = find_observed_rows(table, feature.column_index)
        if is_observed.any():
            values = _compute_feature_values(table, feature)[is_observed]
            matrix[is_observed, index] = values - values.mean()
    return matrix


def _compute_precision(gram_matrix: np.ndarray, column_sums: np.ndarray, row_count: int) -> np.ndarray:
    means = column_sums / row_count
    covariance = gram_matrix / row_count - np.outer(means, means)
    return np.linalg.inv(covariance + _RIDGE_PENALTY * np.eye(len(means)))


def _compute_weights(matrix: np.ndarray, patient_count: int) -> np.ndarray:
    """Return a signed weight for each pair of features whose partial correlation in `matrix` is significant."""
    precision = _compute_precision(matrix.T @ matrix, matrix.sum(axis=0), len(matrix))
    correlations = -precision / np.sqrt(np.outer(np.diag(precision), np.diag(precision)))
    z_scores = np.abs(correlations) * np.sqrt(max(patient_count - len(precision), patient_count / 2))
    weights = np.sign(correlations) / np.maximum(np.abs(correlations), _MAX_WEIGHTED_CORRELATION)
    return np.where(z_scores > _MIN_HOLDOUT_Z_SCORE, weights, 0)


def _jackknife_weighted_sum(
    matrix: np.ndarray,
    patient_ids: np.ndarray,
    weights: np.ndarray,
    is_same_column: np.ndarray,
    rng: np.random.Generator,
) -> tuple[float, float]:
    """Return the weighted sum of all coefficients, and its variance from a delete-a-group jackknife over patients."""
    gram_matrix = matrix.T @ matrix
    column_sums = matrix.sum(axis=0)

    def compute_sum_without(deleted_rows: np.ndarray) -> float:
        precision = _compute_precision(
            gram_matrix - deleted_rows.T @ deleted_rows,
            column_sums - deleted_rows.sum(axis=0),
            len(matrix) - len(deleted_rows),
        )
        # With precision P, the regression of a column's features B on the others has coefficients -P[B, B]⁻¹ P[B, :].
        coefficients = -np.linalg.solve(precision * is_same_column, precision)
        return float((weights * coefficients).sum())

    distinct_ids, patient_indices = np.unique_inverse(patient_ids)
    groups = rng.permutation(len(distinct_ids))[patient_indices] % _JACKKNIFE_GROUP_COUNT
    replicates = [compute_sum_without(matrix[groups == group]) for group in range(_JACKKNIFE_GROUP_COUNT)]
    return compute_sum_without(matrix[:0]), float((_JACKKNIFE_GROUP_COUNT - 1) * np.var(replicates))
