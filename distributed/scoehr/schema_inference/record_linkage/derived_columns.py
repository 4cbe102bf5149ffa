"""Recognize columns that are computed from others. Rows that agree on both are no evidence of a returning patient."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from scoehr.common.parsed_column import is_string_dtype
from scoehr.schema.column_types import CategoryType, ContinuousType, CountType, DateType, OrderedType
from scoehr.schema_inference.column_types.value_types import is_unrecognized_text
from scoehr.schema_inference.record_linkage.agreement import MIN_PAIRS, AgreementTest
from scoehr.schema_inference.record_linkage.factorized_columns import (
    MISSING_CODE,
    FactorizedColumn,
    combine_codes,
    count_groups,
)
from scoehr.schema_inference.record_linkage.key_candidates import MIN_KEY_CARDINALITY

_MAX_COMPARED_VALUE_COUNT = 100
_MIN_MATCH_FRACTION = 0.9
_MIN_DEPENDENT_VARIANCE_FRACTION = 0.2
"""A column that explains this fraction of the variance of a concatenation's part depends on that part."""
_MAX_RESIDUAL_VARIANCE_FRACTION = 0.02
_MAX_REGRESSION_ROW_COUNT = 5_000


def find_concatenated_parts(column: FactorizedColumn, agreement_test: AgreementTest) -> list[FactorizedColumn]:
    """Return the modeled columns whose texts `column` joins, as `Cardiology-B7` joins a unit, a wing and a bay.

    The result is empty if a part is a date, a sex or an age, because a patient key is often built from those.

    Args:
        column: The key candidate.
        agreement_test: Provides the table's columns.
    """
    is_plain_text = type(column.column_type) is CategoryType or is_unrecognized_text(column.column_type)
    if not is_plain_text or not is_string_dtype(column.distinct_values.type):
        return []
    rows = _get_first_rows(column)[:_MAX_COMPARED_VALUE_COUNT]
    labels = _read_lowercase_texts(column, rows)
    parts = [
        other
        for other in agreement_test.columns.values()
        if other is not column
        and len(other.distinct_values) > 1
        and type(other.column_type) in (CategoryType, ContinuousType, CountType, DateType)
        and _is_substring_of_labels(_read_lowercase_texts(other, rows), labels)
    ]
    demographic_names = {*agreement_test.slowly_varying_attributes, *(sex.name for sex in agreement_test.sex_columns)}
    if len(parts) < 2 or any(
        isinstance(part.column_type, DateType) or part.name in demographic_names for part in parts
    ):
        return []
    is_present = column.codes != MISSING_CODE
    combination_count = count_groups(combine_codes(other.codes[is_present] for other in [column, *parts]))
    part_combination_count = count_groups(combine_codes(part.codes[is_present] for part in parts))
    has_several_parts = max(len(part.distinct_values) for part in parts) < _MIN_MATCH_FRACTION * combination_count
    return parts if has_several_parts and part_combination_count >= _MIN_MATCH_FRACTION * combination_count else []


def depends_on_parts(attribute: FactorizedColumn, column: FactorizedColumn, parts: Sequence[FactorizedColumn]) -> bool:
    """Return whether `attribute` is associated with a numeric part, as a mean pressure is with a systolic one.

    The measure is the adjusted correlation ratio, over one row per value of the concatenation.

    Args:
        attribute: A column that is constant within the values of `column`.
        column: The concatenation.
        parts: The result of `find_concatenated_parts`.
    """
    rows = _get_first_rows(column)
    for part in parts:
        numbers = pd.Series(part.get_numeric_values_by_row()[rows], index=attribute.codes[rows]).dropna()
        groups = numbers.groupby(level=0)
        degrees_of_freedom = len(numbers) - groups.ngroups
        if degrees_of_freedom >= MIN_PAIRS:
            within_variance = ((numbers - groups.transform("mean")) ** 2).sum() / degrees_of_freedom
            if within_variance < (1 - _MIN_DEPENDENT_VARIANCE_FRACTION) * numbers.var():
                return True
    return False


def drop_derived_numbers(columns: Sequence[FactorizedColumn], row_indices: np.ndarray) -> list[FactorizedColumn]:
    """Return `columns` without each number that mostly equals an earlier one, or is a linear function of them.

    Args:
        columns: Only the numbers and dates with at least `MIN_KEY_CARDINALITY` values are tested.
        row_indices: The rows in which they are compared.
    """
    row_indices = row_indices[:_MAX_REGRESSION_ROW_COUNT]
    retained_columns = []
    earlier_numbers = np.empty((len(row_indices), 0))
    for column in columns:
        if isinstance(column.column_type, OrderedType) and len(column.distinct_values) >= MIN_KEY_CARDINALITY:
            numbers = column.get_numeric_values_by_row()[row_indices]
            is_copy = ((earlier_numbers == numbers[:, None]).mean(0) > 0.5).any()
            if is_copy or _is_linear_function(numbers, earlier_numbers):
                continue
            earlier_numbers = np.column_stack([earlier_numbers, numbers])
        retained_columns.append(column)
    return retained_columns


def _is_linear_function(numbers: np.ndarray, inputs: np.ndarray) -> bool:
    """Return whether `numbers`, shape (row_count,), are nearly linear in `inputs`, shape (row_count, input_count)."""
    values = np.column_stack([inputs, numbers])
    values = values[np.isfinite(values).all(1)]
    if not inputs.shape[1] or len(np.unique(values, axis=0)) < MIN_PAIRS * values.shape[1]:
        return False
    values -= values.mean(0)
    residuals = values[:, -1] - values[:, :-1] @ np.linalg.lstsq(values[:, :-1], values[:, -1])[0]
    return bool(residuals.var() < _MAX_RESIDUAL_VARIANCE_FRACTION * values[:, -1].var())


def _get_first_rows(column: FactorizedColumn) -> np.ndarray:
    codes, first_rows = np.unique(column.codes, return_index=True)
    return first_rows[codes != MISSING_CODE]


def _read_lowercase_texts(column: FactorizedColumn, row_indices: np.ndarray) -> list[str]:
    codes = column.codes[row_indices]
    values = column.distinct_values.take(pa.array(codes, mask=codes == MISSING_CODE))
    return [(text or "").lower() for text in values.cast(pa.string()).to_pylist()]


def _is_substring_of_labels(texts: list[str], labels: list[str]) -> bool:
    match_count = sum(bool(text) and text in label for text, label in zip(texts, labels, strict=True))
    return match_count >= _MIN_MATCH_FRACTION * len(labels)
