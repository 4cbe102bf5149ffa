"""Inferential utility: fit the user's regression to each table, and compare its estimates with the training table's."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from scoehr.metrics.data.analysis import Analysis
from scoehr.metrics.data.encoded_table import EncodedTable, UndefinedMetricError
from scoehr.metrics.utility.attenuation import compute_model_attenuation, find_changed_terms
from scoehr.metrics.utility.classifiers import Z_95
from scoehr.metrics.utility.regression_fit import RegressionFit, fit_regression
from scoehr.metrics.utility.regression_terms import (
    RegressionTerm,
    build_terms,
    extract_complete_cases,
    get_outcome_classes,
)
from scoehr.schema.patient_groups import count_patients

MAX_COX_ROW_COUNT = 20_000
_AGREEMENT_NAMES = ("overlap", "same_direction", "same_conclusion")
_MAX_LOG_RATIO = 50


def compare_regressions(
    analysis: Analysis,
    covariate_indices: Sequence[int],
    tables_by_group: Mapping[str, EncodedTable],
    min_patient_count: int,
) -> dict[str, Any]:
    """Return each table's estimates with 95% Wald intervals, and their agreement with those of the training table.

    The intervals of a larger synthetic table are widened to the training table's row count, because more rows add no
    information. Those of a smaller one are not narrowed, which would make its sampling error look significant.

    Args:
        analysis: The outcome.
        covariate_indices: The columns of the regression. Rows in which one is missing are omitted.
        tables_by_group: The rows of `train`, which determine the terms, of `synthetic`, and of any baselines, each in
            random order. The group `real` holds other real patients.
        min_patient_count: A term is reported for a real table only if this many patients support it.
    """
    if analysis.family == "cox":
        tables_by_group = {group: table.take_first_rows(MAX_COX_ROW_COUNT) for group, table in tables_by_group.items()}
    train = tables_by_group["train"]
    train_cases, train_outcomes = extract_complete_cases(analysis, covariate_indices, train)
    train_classes = get_outcome_classes(analysis, train_outcomes)
    terms = [
        term
        for column_index in covariate_indices
        for term in build_terms(train_cases, train_classes, column_index, min_patient_count)
    ]
    if not any(term.name for term in terms):
        raise UndefinedMetricError("no covariate has enough patients with a known outcome and no missing value")
    fits = {
        group: _fit_table(analysis, covariate_indices, terms, table, min_patient_count if group == "real" else 0)
        for group, table in tables_by_group.items()
    }
    term_indices = [
        index for index, term in enumerate(terms) if term.name and np.isfinite(fits["train"].coefficients[index])
    ]
    if not term_indices:
        raise UndefinedMetricError(
            "the regression cannot be estimated from the training rows: the covariates separate the outcome, or the"
            " fit did not converge"
        )

    variance_scales = {"synthetic": max(1, len(tables_by_group["synthetic"]) / len(train))}
    intervals = {group: _compute_intervals(fit, variance_scales.get(group, 1)) for group, fit in fits.items()}
    agreements = {
        group: [_compute_agreement(intervals["train"][index], intervals[group][index]) for index in term_indices]
        for group in fits
        if group != "train"
    }
    changed_mask = find_changed_terms(fits["train"], fits["synthetic"], term_indices)
    named_columns = {term.column_index for term in terms if term.name}
    omitted_names = [term.name for index, term in enumerate(terms) if term.name and index not in term_indices]
    omitted_names += [train.columns[index].name for index in covariate_indices if index not in named_columns]
    result = {
        "family": analysis.family,
        "time": None if analysis.time_index is None else train.columns[analysis.time_index].name,
        "covariates": [train.columns[column_index].name for column_index in covariate_indices],
        "default_covariates": not analysis.covariate_indices,
        # Rounded, because the exact number would disclose a small count of incomplete rows.
        "rows": 2 * min_patient_count * round(len(train_cases) / (2 * min_patient_count)),
        "clustered": count_patients(len(train_cases), train_cases.patient_ids) < len(train_cases),
        "omitted": omitted_names,
        "terms": [
            {"term": terms[index].name}
            | {group: _convert_to_effect(analysis, intervals[group][index]) for group in fits}
            | dict(zip(_AGREEMENT_NAMES, agreement, strict=True))
            | {"changed": is_changed}
            for index, agreement, is_changed in zip(term_indices, agreements["synthetic"], changed_mask, strict=True)
        ],
        "attenuation": compute_model_attenuation(fits["train"], fits["synthetic"], term_indices),
    }
    for group, group_agreements in agreements.items():
        result[group] = dict(zip(_AGREEMENT_NAMES, np.mean(group_agreements, axis=0), strict=True))
    return result


def _fit_table(
    analysis: Analysis,
    covariate_indices: Sequence[int],
    terms: Sequence[RegressionTerm],
    table: EncodedTable,
    min_patient_count: int,
) -> RegressionFit:
    """Fit `terms` to the complete cases of `table`, and withhold those that lack `min_patient_count` patients."""
    cases, outcomes = extract_complete_cases(analysis, covariate_indices, table)
    design_matrix = np.column_stack([term.compute_values(cases) for term in terms]).astype(float)
    times = None if analysis.time_index is None else cases.get_numbers(analysis.time_index)
    fit = fit_regression(analysis.family, design_matrix, outcomes, cases.patient_ids, times)
    if min_patient_count:
        classes = get_outcome_classes(analysis, outcomes)
        fit.coefficients[[not term.has_support(cases, classes, min_patient_count) for term in terms]] = np.nan
    return fit


def _compute_intervals(fit: RegressionFit, variance_scale: float) -> np.ndarray:
    """Return each term's estimate, lower bound and upper bound, shape (term_count, 3)."""
    standard_errors = np.sqrt(np.abs(np.diag(fit.covariance)) * variance_scale)
    return fit.coefficients[:, None] + np.outer(standard_errors, [0, -Z_95, Z_95])


def _convert_to_effect(analysis: Analysis, interval: np.ndarray) -> dict[str, float] | None:
    """Return `interval` as an odds ratio, a hazard ratio or a difference in means, or None if it is not estimable."""
    if np.isnan(interval).any():
        return None
    effects = interval if analysis.family == "linear" else np.exp(interval.clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO))
    return dict(zip(("value", "low", "high"), effects, strict=True))


def compute_interval_overlap(first: Sequence[float], second: Sequence[float]) -> float:
    """Return the confidence interval overlap (Karr et al. 2006) of `first` and `second`, each (lower, upper).

    It is the length of their intersection as a fraction of each interval's length, averaged over the two.
    """
    overlap_length = min(first[1], second[1]) - max(first[0], second[0])
    if overlap_length <= 0:
        return 0.0
    return (overlap_length / (first[1] - first[0]) + overlap_length / (second[1] - second[0])) / 2


def _compute_agreement(reference: np.ndarray, interval: np.ndarray) -> tuple[float, bool, bool]:
    """Return the interval overlap, and whether the signs and the conclusions agree.

    A conclusion is significantly positive, significantly negative, or not significant. A term that cannot be estimated
    counts as disagreement on all three measures.
    """
    if np.isnan(interval).any():
        return 0.0, False, False
    overlap = compute_interval_overlap(reference[1:].tolist(), interval[1:].tolist())
    has_same_sign = bool(reference[0] * interval[0] > 0)
    has_same_conclusion = np.array_equal(np.sign(reference[1:]), np.sign(interval[1:]))
    return overlap, has_same_sign, has_same_conclusion
