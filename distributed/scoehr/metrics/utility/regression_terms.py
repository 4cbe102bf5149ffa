"""Select the covariates of the user's regression, and code them as the terms of a design matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from scoehr.metrics.data.analysis import Analysis
from scoehr.metrics.data.encoded_table import EncodedTable, MetricColumn
from scoehr.metrics.utility.classifiers import rank_features_by_correlation
from scoehr.schema.patient_groups import count_distinct_patients, count_patients

DEFAULT_COVARIATE_COUNT = 6
MAX_DEFAULT_MISSING_FRACTION = 0.1
"""A column with more missing values is not a default covariate, because it would remove too many rows."""
MAX_COVARIATE_LEVELS = 12
_SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class NumericTerm:
    """A number, centered and divided by `increment`, so that its coefficient is the effect of one increment."""

    name: str | None
    """None for a term that is adjusted for but not reported."""
    column_index: int
    center: float
    increment: float

    def compute_values(self, table: EncodedTable) -> np.ndarray:
        """Return the term's value in each row of `table`."""
        return (table.get_numbers(self.column_index) - self.center) / self.increment

    def has_support(self, table: EncodedTable, classes: np.ndarray, min_patient_count: int) -> bool:
        """Return whether `min_patient_count` patients of `table` differ from the median.

        A number with two values must have that many patients with each value in each of the outcome's `classes`.
        """
        values = table.scaled_values[self.column_index]
        distinct_values = np.unique(values)
        if len(distinct_values) <= 2:
            return len(distinct_values) == 2 and all(
                _has_class_support(values == value, table, classes, min_patient_count) for value in distinct_values
            )
        patient_ids = table.patient_ids[values != np.median(values)]
        return count_patients(len(patient_ids), patient_ids) >= min_patient_count


@dataclass(frozen=True)
class IndicatorTerm:
    """The indicator of `codes`, whose coefficient is the contrast with `reference_code`."""

    name: str | None
    """None for a term that is adjusted for but not reported."""
    column_index: int
    codes: Sequence[int]
    reference_code: int

    def compute_values(self, table: EncodedTable) -> np.ndarray:
        """Return the term's value in each row of `table`."""
        return np.isin(table.codes[self.column_index], self.codes)

    def has_support(self, table: EncodedTable, classes: np.ndarray, min_patient_count: int) -> bool:
        """Return whether both levels have `min_patient_count` patients of `table` in each of the `classes`."""
        level_masks = (self.compute_values(table), table.codes[self.column_index] == self.reference_code)
        return all(_has_class_support(mask, table, classes, min_patient_count) for mask in level_masks)


type RegressionTerm = NumericTerm | IndicatorTerm


def _has_class_support(row_mask: np.ndarray, table: EncodedTable, classes: np.ndarray, min_patient_count: int) -> bool:
    patient_counts = count_distinct_patients(classes[row_mask], table.patient_ids[row_mask], classes.max(initial=0) + 1)
    return bool(patient_counts.min() >= min_patient_count)


def get_outcome_classes(analysis: Analysis, outcomes: np.ndarray) -> np.ndarray:
    """Return the class of each of the `outcomes`. The numeric outcome of a linear `analysis` has one class."""
    return np.zeros(len(outcomes), int) if analysis.event is None else outcomes.astype(int)


def find_observed_rows(table: EncodedTable, column_index: int) -> np.ndarray:
    """Return whether each row of `table` has a value in column `column_index`. In a numeric column, only numbers do."""
    column = table.columns[column_index]
    codes = table.codes[column_index]
    if column.scaler:
        return codes == 0
    return codes != column.code_by_label.get(None, len(column.code_frequencies))


def extract_complete_cases(
    analysis: Analysis, covariate_indices: Sequence[int], table: EncodedTable
) -> tuple[EncodedTable, np.ndarray]:
    """Return the rows of `table` that have the outcome of `analysis` and all `covariate_indices`, and the outcomes."""
    table, outcomes = analysis.extract_outcomes(table)
    is_complete = np.ones(len(table), bool)
    for column_index in covariate_indices:
        is_complete &= find_observed_rows(table, column_index)
    return table.take_rows(np.flatnonzero(is_complete)), outcomes[is_complete]


def select_covariates(
    analysis: Analysis, train: EncodedTable, holdout: EncodedTable, min_patient_count: int
) -> list[int]:
    """Return the user's covariates, or else the columns that are most correlated with the outcome in `holdout`.

    A selection on the training rows would pick the coefficients that are too large by chance there, and so make any
    other table look attenuated. The holdout is independent of both tables.

    Args:
        analysis: The outcome and the user's covariates.
        train: The training rows, in which a selected column must have a reportable term.
        holdout: The rows that rank the columns.
        min_patient_count: The disclosure threshold k.
    """
    if analysis.covariate_indices:
        return list(analysis.covariate_indices)
    ranked_features = rank_features_by_correlation(analysis, holdout)
    covariate_indices: list[int] = []
    for column_index in dict.fromkeys(feature.column_index for feature in ranked_features):
        missing_fraction = 1 - find_observed_rows(train, column_index).mean()
        if train.columns[column_index].type_name == "pseudonym" or missing_fraction > MAX_DEFAULT_MISSING_FRACTION:
            continue
        cases, outcomes = extract_complete_cases(analysis, [column_index], train)
        terms = build_terms(cases, get_outcome_classes(analysis, outcomes), column_index, min_patient_count)
        if any(term.name for term in terms):
            covariate_indices.append(column_index)
        if len(covariate_indices) == DEFAULT_COVARIATE_COUNT:
            break
    return covariate_indices


def build_terms(
    train: EncodedTable, classes: np.ndarray, column_index: int, min_patient_count: int
) -> list[RegressionTerm]:
    """Return the terms of one covariate.

    The reference level is a flag's false value, or else the most frequent level.

    Args:
        train: The complete cases of the training table.
        classes: The result of `get_outcome_classes`.
        column_index: The covariate.
        min_patient_count: Levels with fewer patients in a class share one term, which is not reported.
    """
    column = train.columns[column_index]
    if not len(train):
        return []
    if column.scaler:
        values = train.get_numbers(column_index)
        increment, unit = _select_increment(column, float(values.std()))
        term = NumericTerm(f"{column.name}, per {unit}", column_index, float(values.mean()), increment)
        is_reported = term.has_support(train, classes, min_patient_count)
        return [term if is_reported else NumericTerm(None, column_index, term.center, increment)]
    class_count = classes.max() + 1
    code_count = len(column.code_frequencies)
    joint_codes = class_count * train.codes[column_index].astype(int) + classes
    patient_counts = count_distinct_patients(joint_codes, train.patient_ids, class_count * code_count)
    has_support = patient_counts.reshape(code_count, class_count)[: column.other_code].min(axis=1) >= min_patient_count
    supported_codes = np.flatnonzero(has_support).tolist()[:MAX_COVARIATE_LEVELS]
    if not supported_codes:
        return []
    reference_code, *contrast_codes = sorted(supported_codes, key=lambda code: code == column.positive_code)
    reference_label = column.get_label(reference_code)
    terms: list[RegressionTerm] = []
    for code in contrast_codes:
        name = f"{column.name} = {column.get_label(code)}, against {reference_label}"
        terms.append(IndicatorTerm(name, column_index, [code], reference_code))
    pooled_codes = sorted(set(range(code_count)) - set(supported_codes))
    return [*terms, IndicatorTerm(None, column_index, pooled_codes, reference_code)]


def _select_increment(column: MetricColumn, standard_deviation: float) -> tuple[float, str]:
    """Return the largest power of ten within `standard_deviation`, in the column's unit, and its description."""
    units_per_day = _SECONDS_PER_DAY / column.seconds_per_unit if column.seconds_per_unit else 1
    size = 10.0 ** math.floor(math.log10(standard_deviation / units_per_day or 1))
    if column.scaler and column.scaler.is_integer:
        size = max(size, 1)
    unit = "day" if column.seconds_per_unit else "unit"
    return size * units_per_day, f"{size:,.10g} {unit}{'' if size == 1 else 's'}"
