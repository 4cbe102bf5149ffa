"""Find the columns that identify people, from the raw table alone.

This deliberately shares no logic with schema inference: a mistake there must not be repeated here.
"""

import re
from collections.abc import Collection, Mapping

import numpy as np
from scipy.stats import binom

from scoehr.common.formatting import split_tokens
from scoehr.release.column_values import DATE_PATTERN, ColumnValues

MIN_REPEATED_VALUE_COUNT = 20
"""The minimum number of values that occur in several rows, for a column to be tested as a key."""
MAX_ROW_PAIR_COUNT = 2_000
"""Row pairs are subsampled to at most this number."""
MIN_AGREEMENT = 0.9
"""The minimum fraction of row pairs in which an attribute has the same value."""
MIN_KAPPA = 0.8
"""The minimum Cohen's kappa of that agreement."""
MAX_P_VALUE = 1e-6
"""The significance level of the binomial test of that agreement."""
MAX_MEDIAN_ROW_COUNT = 30
"""Without a sex column, a column whose median row's value occurs in more rows is classified as a vocabulary."""
MAX_MEDIAN_ROW_COUNT_OF_SHORT_CODES = 12
"""The same limit for values of at most four characters."""
MAJORITY_FRACTION = 0.5
DOMINANT_FRACTION = 0.9
"""A property of more than this fraction of a column's values or rows is treated as a property of the column."""
MAX_SEX_CATEGORY_COUNT = 6
MAX_RUNS_PER_VALUE = 1.5
"""With fewer runs of consecutive rows per value, the table is grouped by the column."""
MIN_MONOTONICITY = 0.8
"""If the mean sign of the steps between runs has a larger magnitude, the table is sorted by the column."""

_SEX_HEADER_PATTERN = r"\b(sex|sexe|sexo|gender|geschlecht|male|female)\b"
_SEX_LABEL_PATTERN = r"(?i)^([mfwk]|male|female|man|woman|homme|femme|hombre|mujer|m[aä]nnlich|weiblich)$"
_MEDICAL_CODE_PATTERN = r"^([A-Z]?\d{2,3}\.\w{1,4}|[A-Z]\d\d[A-Z]{2}\d\d|\d{3,5}-\d|\d{4,5}-\d{3,4}-\d\d?)$"
"""Matches ICD, ATC, LOINC and NDC codes."""
_WORD_THEN_QUANTITY_PATTERN = r"\pL{4} [\d.]+ ?[a-z%]"
"""Matches a word followed by a quantity, such as a drug with its strength."""


def find_person_keys(
    columns: Mapping[str, ColumnValues], identifier_names: Collection[str], date_names: Collection[str]
) -> dict[str, np.ndarray]:
    """Find the columns that identify people, and assign person IDs by each of them.

    Such a column has many repeated values, and another column is constant within each value significantly more often
    than expected. A drug and its class pass that test too, so only sex counts as evidence if the table records it.
    Otherwise the candidate's values must also have the format of a key.

    Args:
        columns: Every column of the raw table.
        identifier_names: Columns known to be identifiers. A candidate that is crossed with one of them is rejected.
        date_names: Columns known to be dates. Their numbers are not evidence of an identifier.

    Returns:
        For each key column, the person ID of each row, shape (row_count,).
    """
    sex_names = {name for name, column in columns.items() if _is_sex_column(name, column)}
    person_ids_by_key = {}
    for name, column in columns.items():
        if (column.row_counts > 1).sum() < MIN_REPEATED_VALUE_COUNT:
            continue
        if column.compute_fraction(column.match_pattern(DATE_PATTERN)) > MAJORITY_FRACTION:
            continue
        row_pairs = _select_row_pairs(column)
        if sex_names:
            stable_attributes = [
                columns[sex_name]
                for sex_name in sorted(sex_names)
                if _is_constant_within_groups(columns[sex_name], row_pairs)
            ]
        elif name not in date_names and _resembles_key(column):
            identifiers = [columns[other] for other in identifier_names if other != name]
            other_columns = [columns[other] for other in columns if other != name]
            is_crossed = any(_are_crossed_factors(column, identifier) for identifier in identifiers)
            stable_attributes = (
                [] if is_crossed else [other for other in other_columns if _is_stable_attribute(other, row_pairs)]
            )
        else:
            stable_attributes = []
        if stable_attributes:
            person_ids_by_key[name] = _assign_person_ids(
                column, max(stable_attributes, key=lambda other: len(other.texts))
            )
    return {name: _fill_missing_person_ids(name, person_ids_by_key, columns) for name in person_ids_by_key}


def count_distinct_people(value_indices: np.ndarray, person_ids: np.ndarray, value_count: int) -> np.ndarray:
    """Count the distinct people with each value.

    Args:
        value_indices: Each row's value, shape (row_count,). Rows with -1 are ignored.
        person_ids: Each row's non-negative person ID, shape (row_count,).
        value_count: The number of distinct values.

    Returns:
        The counts, shape (value_count,).
    """
    is_present = value_indices >= 0
    pairs = np.unique(person_ids[is_present].astype(np.int64) * value_count + value_indices[is_present])
    return np.bincount(pairs % value_count, minlength=value_count)


def _fill_missing_person_ids(
    name: str, person_ids_by_key: Mapping[str, np.ndarray], columns: Mapping[str, ColumnValues]
) -> np.ndarray:
    """Return the person IDs by the key `name`. Rows where it is missing use their first non-missing other key."""
    person_ids = person_ids_by_key[name].astype(np.int64)
    is_missing = columns[name].value_indices < 0
    for other in person_ids_by_key:
        is_filled = is_missing & (columns[other].value_indices >= 0)
        if is_filled.any():
            person_ids[is_filled] = person_ids.max() + 1 + person_ids_by_key[other][is_filled]
            is_missing &= ~is_filled
    return person_ids


def _is_sex_column(name: str, column: ColumnValues) -> bool:
    """Return whether the column records sex, and varies enough to distinguish people."""
    counts = column.row_counts
    if not 2 <= np.count_nonzero(counts) <= MAX_SEX_CATEGORY_COUNT or counts.max() > DOMINANT_FRACTION * counts.sum():
        return False
    has_sex_labels = counts[column.match_pattern(_SEX_LABEL_PATTERN)].sum() > DOMINANT_FRACTION * counts.sum()
    return bool(has_sex_labels or re.search(_SEX_HEADER_PATTERN, " ".join(split_tokens(name))))


def _select_row_pairs(column: ColumnValues) -> np.ndarray:
    """Return the first and last row of repeated values, shape (2, pair_count), in ascending order of value."""
    row_indices = np.flatnonzero(column.value_indices >= 0)
    row_indices = row_indices[np.argsort(column.value_indices[row_indices], kind="stable")]
    repeated_indices = np.flatnonzero(column.row_counts > 1)
    repeated_indices = repeated_indices[np.argsort(column.numbers[repeated_indices], kind="stable")]
    repeated_indices = repeated_indices[:: 1 + len(repeated_indices) // MAX_ROW_PAIR_COUNT]
    group_ends = np.cumsum(column.row_counts)[repeated_indices]
    return np.array([row_indices[group_ends - column.row_counts[repeated_indices]], row_indices[group_ends - 1]])


def _is_constant_within_groups(
    attribute: ColumnValues, row_pairs: np.ndarray, min_expected_agreement: float = 0
) -> bool:
    """Return whether the rows of a pair agree on `attribute` significantly more often than random rows do."""
    value_indices = attribute.value_indices[row_pairs]
    first_values, last_values = value_indices[:, (value_indices >= 0).all(axis=0)]
    if len(first_values) < MIN_REPEATED_VALUE_COUNT or np.mean(first_values == last_values) < MIN_AGREEMENT:
        return False
    expected_agreement = max(
        min_expected_agreement, float(np.square(np.bincount(first_values) / len(first_values)).sum())
    )
    has_high_kappa = np.mean(first_values != last_values) <= (1 - MIN_KAPPA) * (1 - expected_agreement)
    agreement_count = (first_values == last_values).sum()
    return bool(has_high_kappa and binom.sf(agreement_count - 1, len(first_values), expected_agreement) < MAX_P_VALUE)


def _is_stable_attribute(attribute: ColumnValues, row_pairs: np.ndarray) -> bool:
    """Return whether `attribute` is constant within the candidate's values, and is not a range or alias of them."""
    first_values = attribute.value_indices[row_pairs[0]]
    # An age group or an ICD chapter is also equal for adjacent values, which a person's attribute is not.
    adjacent_agreement = float(np.mean(first_values[1:] == first_values[:-1]))
    if not _is_constant_within_groups(attribute, row_pairs, adjacent_agreement):
        return False
    is_alias = len(np.unique(first_values)) > DOMINANT_FRACTION * len(first_values)
    return not is_alias or _has_opaque_values(attribute)


def _has_opaque_values(column: ColumnValues) -> bool:
    """Return whether the values are integers, or text with digits, other than medical codes and drug names."""
    has_digits = np.where(np.isnan(column.numbers), column.match_pattern(r"\d"), column.numbers % 1 == 0)
    is_vocabulary = column.match_pattern(_MEDICAL_CODE_PATTERN) | column.match_pattern(_WORD_THEN_QUANTITY_PATTERN)
    return column.compute_fraction(has_digits & ~is_vocabulary) > DOMINANT_FRACTION


def _resembles_key(column: ColumnValues) -> bool:
    """Return whether the values are opaque and have few rows each, or each occur in one run of consecutive rows."""
    value_indices = column.value_indices[column.value_indices >= 0]
    run_values = value_indices[np.append(True, value_indices[1:] != value_indices[:-1])]
    is_sorted = abs(np.mean(np.sign(np.diff(run_values)))) > MIN_MONOTONICITY
    is_grouped = bool(len(run_values) < MAX_RUNS_PER_VALUE * np.count_nonzero(column.row_counts))
    is_short = column.compute_fraction(column.match_pattern("^.{0,4}$")) > DOMINANT_FRACTION
    max_row_count = MAX_MEDIAN_ROW_COUNT_OF_SHORT_CODES if is_short else MAX_MEDIAN_ROW_COUNT
    if np.median(column.row_counts[value_indices]) > max_row_count and not is_grouped:
        return False
    return _has_opaque_values(column) or (is_grouped and not is_sorted)


def _are_crossed_factors(first: ColumnValues, second: ColumnValues) -> bool:
    """Return whether each column varies within most repeated values of the other, as drugs and patients do."""

    def varies_within_groups(attribute: ColumnValues, group: ColumnValues) -> bool:
        value_indices = attribute.value_indices[_select_row_pairs(group)]
        is_different = (value_indices[0] != value_indices[1]) & (value_indices >= 0).all(axis=0)
        return len(is_different) >= MIN_REPEATED_VALUE_COUNT and bool(is_different.mean() > MAJORITY_FRACTION)

    return varies_within_groups(first, second) and varies_within_groups(second, first)


def _assign_person_ids(key: ColumnValues, attribute: ColumnValues) -> np.ndarray:
    """Return each row's person ID. A row gets its own ID if its key is missing or has several `attribute` values."""
    value_count = len(key.texts)
    key_indices = np.where(attribute.value_indices >= 0, key.value_indices, -1)
    attribute_value_counts = count_distinct_people(key_indices, attribute.value_indices, value_count)
    is_unlinked = (key.value_indices < 0) | (attribute_value_counts[key.value_indices] > 1)
    unique_ids = value_count + np.arange(len(key.value_indices))
    return np.where(is_unlinked, unique_ids, key.value_indices)
