"""Detect the modeled column types: flags, dates, medical codes, numbers and categories."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.common.missing_values import BOOLEAN_LABEL_PAIRS
from scoehr.common.number_parsing import NUMBER_PATTERN
from scoehr.common.parsed_column import factorize_column, get_value_dtype
from scoehr.io.string_columns import has_significant_trailing_zeros
from scoehr.schema.column_types import (
    AnyColumnType,
    CategoryType,
    CodeType,
    ContinuousType,
    CountType,
    DateType,
    FlagType,
    IdentifierType,
    TextType,
)
from scoehr.schema.column_types.categorical import ICD10_CATEGORY_PATTERN, ICD10_SUFFIX_PATTERN
from scoehr.schema.column_types.date_formats import infer_date_formats
from scoehr.schema_inference.column_types.identifiers import CODED_COLUMN_NAME_PATTERN
from scoehr.schema_inference.column_types.numeric_dates import detect_numeric_date, infer_paired_serial_dates
from scoehr.schema_inference.column_types.profile import ColumnProfile, format_reason

MAX_COUNT_CARDINALITY = 32
"""An integer column with at most this many distinct values is a count."""
MIN_COUNT_MODE_FRACTION = 0.3
"""An integer column is also a count if its mode exceeds this fraction of the non-missing cells."""
_MIN_MATCH_FRACTION = 0.98
"""The fraction of cells that must match a format for the column to have that format."""
_MAX_SMALL_INTEGER = 12
"""The maximum value, and the maximum number of values, of integers that may be category codes."""
_MAX_COMPARED_ROW_COUNT = 5_000
_NON_INTEGER_REASON = "non-integer numbers"
_MULTIMODAL_INTEGERS_REASON = "small integers with a multimodal distribution, unlike a count"
_UNSUPPORTED_NUMBER_REASON = "digits in an unsupported number format, such as 120/80 or (12.50)"
_DISTINCT_TEXT_REASON = "mostly distinct values, like free text"
_DICTIONARY_ENCODED_REASON = "stored with a categorical data type"

_CENSORED_VALUE_PATTERN = r"^[<>≤≥]=?\s*-?[\d.]+$"
_NUMBER_WITH_UNIT_PATTERN = r"^([$€£]?)-?(?:\d+\.?\d*|\.\d+)((?: ?[%€]| ?[a-zµ°][a-zA-Z/]*)?)$"
_DATE_VALUE_PATTERN = (
    r"^(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{4}-\d\d$"
    r"|\d{1,2}[-/. ]*[A-Za-z]{3,9}[-/ ,]*\d{2,4}|[A-Za-z]{3,9}\.? \d{1,2},? \d{4})"
)
_TIME_OF_DAY_PATTERNS = {"%H:%M": r"^([01]?\d|2[0-3]):[0-5]\d$", "%H:%M:%S": r"^([01]?\d|2[0-3])(:[0-5]\d){2}$"}
_ICD10_CODE_PATTERN = rf"{ICD10_CATEGORY_PATTERN}\.?[\dA-Z]{{0,4}}-?{ICD10_SUFFIX_PATTERN}"
_ICD_CODE_PATTERN = rf"^({_ICD10_CODE_PATTERN}|\d{{1,3}}(\.\d{{1,2}})?|\d{{4,5}}|\d[\dA-HJ-NP-Z]{{6}})-*$"

_CODE_NAME_PATTERN = r"(^|_)(dx|diag|diagnosis|diagnoses|icd|icd9|icd10|icd9cm|icd10cm|pr|pc|proc|procedure)\d*(_|$)"
_CATEGORY_NAME_PATTERN = (
    r"(^|_)(type|class|category|cat|status|version|group|grp|arm|site|region|state|ward|source|reason|cause|sex"
    r"|gender|race|ethnicity|marital|religion|language|payer|payor|insurance|disposition|month|weekday|dow)(_|\d*$)"
)
_COUNT_NAME_PATTERN = (
    r"^(n|no|num|number)_|(^|_)(count|cnt|days|hours|minutes|years|months|age|score|total|times|seq)(_|$)"
)


def detect_flag(profile: ColumnProfile) -> AnyColumnType | None:
    """Return `FlagType` if the values in `profile` belong to one pair of boolean labels."""
    if profile.cardinality > 2:
        return None
    labels = {text.lower() for text in profile.sampled_strings.to_pylist()}
    return FlagType(why="boolean values") if any(labels.issubset(pair) for pair in BOOLEAN_LABEL_PAIRS) else None


def detect_date(profile: ColumnProfile) -> AnyColumnType | None:
    """Return a type if the values in `profile` are dates or times. Unparsable dates are `TextType`."""
    dtype = profile.distinct_values.type
    if pa.types.is_timestamp(dtype) or pa.types.is_date(dtype):
        return DateType(why="stored with a date or timestamp data type")
    if pa.types.is_temporal(dtype):
        return ContinuousType(why="stored with a time or duration data type")
    if date_type := detect_numeric_date(profile):
        return date_type
    if not profile.is_text or profile.has_numbers_only:
        return None
    for format_string, pattern in _TIME_OF_DAY_PATTERNS.items():
        if profile.cardinality > 24 and profile.compute_match_fraction(pattern) >= _MIN_MATCH_FRACTION:
            return DateType(why="values match a time-of-day format", format=format_string)
    if profile.compute_match_fraction(_DATE_VALUE_PATTERN) > 0.5:
        if formats := infer_date_formats(profile.distinct_values):
            return DateType(why="values match a date format", format=formats[0] if len(formats) == 1 else None)
        # Social security numbers also match the date pattern, and are left to the PII detector.
        if profile.distinct_fraction > 0.2 and profile.compute_match_fraction(r"^\d{3}-\d\d-\d{4}$") < 0.5:
            reason = "values resemble dates in an unknown format; set `kind: date` and `format` to model them"
            return TextType(why=format_reason(reason))
    return None


def reconcile_date_formats(table: pa.Table, column_types: dict[str, AnyColumnType]) -> dict[str, AnyColumnType]:
    """Resolve ambiguous date columns from the table's other columns.

    A column that matches both day-first and month-first formats, such as a few dates of death, gets the order of
    the other date columns. Pairs of Excel serial dates are detected too.

    Args:
        table: The real data.
        column_types: The type of each column.

    Returns:
        The updated type of each column.
    """
    date_types = {name: column_type for name, column_type in column_types.items() if isinstance(column_type, DateType)}
    order_matches = (re.match(r"%-?([dm])\W?%-?[dm]", date_type.format or "") for date_type in date_types.values())
    leading_directives = {match[1] for match in order_matches if match}
    reconciled_types = dict(infer_paired_serial_dates(table, column_types))
    if len(leading_directives) != 1:
        return reconciled_types
    for name, date_type in date_types.items():
        if date_type.format is not None or pa.types.is_temporal(get_value_dtype(table[name].type)):
            continue
        formats = infer_date_formats(factorize_column(table[name])[0].drop_null())
        consistent_formats = [format_string for format_string in formats if format_string[1] in leading_directives]
        could_start_with_year = any(format_string.startswith("%y") for format_string in formats)
        if len(formats) > 1 and consistent_formats and not could_start_with_year:
            reason = "values match a date format; the day and month order is that of the other date columns"
            reconciled_types[name] = date_type.model_copy(update={"why": reason, "format": consistent_formats[0]})
    return reconciled_types


def detect_labeled_category(profile: ColumnProfile) -> AnyColumnType | None:
    """Return `CategoryType` if the input file defines a label for every value in `profile`."""
    if profile.variable_metadata.coded:
        return CategoryType(why="every value has a value label")
    return None


def detect_medical_code(profile: ColumnProfile) -> AnyColumnType | None:
    """Return `CodeType` if the values in `profile` are ICD-9 or ICD-10 codes."""
    if not profile.is_text or profile.compute_match_fraction(_ICD_CODE_PATTERN) < 0.9:
        return None
    # A measurement such as `pr` (pulse rate) also matches short codes, so the name is insufficient for plain numbers.
    has_code_format = profile.compute_match_fraction(r"^[A-Z]|^0\d|^\d{4}") > 0 or (
        profile.compute_match_fraction(r"^\d{3}") > 0.5 and profile.matches_name("dx|diag|icd")
    )
    if (
        profile.matches_name(_CODE_NAME_PATTERN)
        and has_code_format
        and not profile.matches_name(rf"{_COUNT_NAME_PATTERN}|year|cpt|hcpcs|date|time")
    ):
        return CodeType(why="column name and value format indicate ICD codes")
    if profile.compute_match_fraction(r"^([A-Z]\d|QA)\d\.\w") > 0.3:
        return CodeType(why="values match the ICD code format")
    if (
        profile.compute_match_fraction(r"^[EV]?\d{2,3}(\.\d\d?)?$") > _MIN_MATCH_FRACTION
        and has_significant_trailing_zeros(profile.sampled_strings)
        and profile.compute_match_fraction(r"^\d{3}") > 0.5
    ):
        return CodeType(why=format_reason("values match the ICD-9 code format, with significant trailing zeros"))
    return None


def detect_numeric_type(profile: ColumnProfile) -> AnyColumnType | None:
    """Return a continuous, count or category type if the values in `profile` are mostly numeric."""
    if profile.is_text and (unit_type := _detect_number_with_unit(profile)):
        return unit_type
    is_number = ~np.isnan(profile.numeric_values)
    if profile.is_text and not _is_mostly_numeric(profile, is_number):
        return None
    if profile.is_dictionary_encoded:
        return CategoryType(why=_DICTIONARY_ENCODED_REASON)
    code_fraction = profile.compute_match_fraction(r"^0\d|^[A-Z]\d|^\d+E\d+$") if profile.is_text else 0
    if code_fraction > 0.01 or (
        code_fraction and profile.is_integer_valued and np.ptp(pc.utf8_length(profile.sampled_strings).to_numpy()) == 0
    ):
        return CategoryType(why="numeric codes with leading zeros or letters")
    # For example, SNOMED CT identifiers.
    if profile.distinct_fraction <= 0.5 and profile.compute_match_fraction(r"^-?\d{16,}$") > 0:
        return CategoryType(why="repeated integers that exceed floating-point precision")
    missing_ranges = () if profile.is_text else profile.variable_metadata.missing
    missing_codes = [low if low == high else (low, high) for low, high in missing_ranges]
    type_options: dict[str, Any] = {"missing": missing_codes or None}
    if not profile.is_integer_valued:
        return ContinuousType(why=_NON_INTEGER_REASON, **type_options)

    sort_order = np.argsort(profile.numeric_values[is_number])
    numbers = profile.numeric_values[is_number][sort_order]
    counts = profile.value_counts[is_number][sort_order]
    has_count_name = profile.matches_name(_COUNT_NAME_PATTERN)
    if not has_count_name:
        has_category_name = profile.matches_name(_CATEGORY_NAME_PATTERN) and len(numbers) <= 100
        if has_category_name or profile.matches_name(CODED_COLUMN_NAME_PATTERN):
            return CategoryType(why="integers, and the column name indicates a code or a category")
        if not missing_codes and (reason := _explain_categorical_integers(numbers, counts)):
            return CategoryType(why=reason)
    if len(numbers) <= MAX_COUNT_CARDINALITY:
        # An increase in frequency of less than three Poisson standard deviations is noise.
        if numbers[0] == 0 and np.all(np.diff(counts) < 3 * np.sqrt(counts[1:])):
            return CountType(why="integers whose frequency decreases from zero", **type_options)
        if not has_count_name and 2 < len(numbers) <= _MAX_SMALL_INTEGER and numbers[-1] <= _MAX_SMALL_INTEGER:
            return CountType(why=format_reason("a few small integers, which may be category codes"), **type_options)
        return CountType(why="integers with few distinct values", **type_options)
    if counts.max() > MIN_COUNT_MODE_FRACTION * counts.sum():
        return CountType(why="integers concentrated on one value", **type_options)
    return ContinuousType(why="integers with many distinct values", **type_options)


def reconcile_integer_categories(table: pa.Table, column_types: dict[str, AnyColumnType]) -> dict[str, AnyColumnType]:
    """Return `column_types`, with a count for each unsure category that equals a measurement where both are present.

    An example is a score beside a copy in which its missing values are imputed. Only the leading rows of `table` are
    compared.
    """
    table = table.slice(0, _MAX_COMPARED_ROW_COUNT)
    category_names = [
        name
        for name, column_type in column_types.items()
        if column_type.kind == "category" and column_type.why == format_reason(_MULTIMODAL_INTEGERS_REASON)
    ]
    if not category_names:
        return column_types
    measurements = [
        column_type.parse_column(table[name]).to_numbers()
        for name, column_type in column_types.items()
        if type(column_type) is ContinuousType and column_type.why == _NON_INTEGER_REASON
    ]
    reconciled_types = dict(column_types)
    for name in category_names:
        numbers = CountType().parse_column(table[name]).to_numbers()
        for measurement in measurements:
            is_complete = ~np.isnan(numbers + measurement)
            if len(np.unique(numbers[is_complete])) > 2 and np.array_equal(
                numbers[is_complete], measurement[is_complete]
            ):
                reconciled_types[name] = CountType(why="integers that equal a measurement where both are present")
    return reconciled_types


def _is_mostly_numeric(profile: ColumnProfile, is_number: np.ndarray) -> bool:
    """Return whether a text column is numeric, given the mask `is_number`, shape (cardinality,).

    Results such as `<0.01` or `hemolyzed` may fill most of a laboratory column, but have few distinct values.
    """
    numeric_fraction = profile.compute_match_fraction(f"{NUMBER_PATTERN}|{_CENSORED_VALUE_PATTERN}")
    if is_number.sum() < 10:
        return numeric_fraction >= _MIN_MATCH_FRACTION and profile.compute_match_fraction(NUMBER_PATTERN) >= 0.3
    if numeric_fraction >= _MIN_MATCH_FRACTION:
        return True
    digitless_fraction = profile.compute_match_fraction(r"^\D*$")
    return numeric_fraction + digitless_fraction >= _MIN_MATCH_FRACTION and (~is_number).sum() <= is_number.sum() / 2


def _detect_number_with_unit(profile: ColumnProfile) -> AnyColumnType | None:
    """Return `ContinuousType` for amounts such as `$12.50` or `71.5 kg`, if all have the same unit."""
    if (
        profile.cardinality <= 12
        or profile.compute_match_fraction(NUMBER_PATTERN) > 0
        or profile.compute_match_fraction(_NUMBER_WITH_UNIT_PATTERN) < _MIN_MATCH_FRACTION
    ):
        return None
    matches = (re.match(_NUMBER_WITH_UNIT_PATTERN, text[:100]) for text in profile.sampled_strings.to_pylist())
    units = {match.groups() for match in matches if match}
    if len(units) > 1:
        return None
    prefix, suffix = units.pop()
    return ContinuousType(why="numbers with a unit", prefix=prefix or None, suffix=suffix or None)


def _explain_categorical_integers(numbers: np.ndarray, counts: np.ndarray) -> str | None:
    """Return the reason to classify integers as category codes, or None if they are not.

    Counts and ordinal grades have a unimodal distribution, and category codes often do not.

    Args:
        numbers: The sorted distinct integers, shape (value_count,).
        counts: The number of rows with each integer, shape (value_count,).
    """
    if not 2 <= len(numbers) <= _MAX_SMALL_INTEGER or numbers[0] < 0:
        return None
    if len(numbers) == 2 and numbers[0] > 0 and numbers[1] < 10:
        return "two distinct nonzero integers"
    has_sentinel = numbers[-1] in (9, 99, 999) and numbers[-2] < 0.7 * numbers[-1] and counts[-1] >= 5
    if has_sentinel and numbers[-2] <= _MAX_SMALL_INTEGER:
        return format_reason("small integers and an all-nines value, like category codes with a code for unknown")
    if numbers[-1] > _MAX_SMALL_INTEGER:
        return None
    histogram = np.bincount((numbers - numbers[0]).astype(int), counts)
    unimodal_envelope = np.minimum(np.maximum.accumulate(histogram), np.maximum.accumulate(histogram[::-1])[::-1])
    # A local minimum is significant if it is three Poisson standard deviations below the envelope.
    if np.any(unimodal_envelope - histogram > 3 * np.sqrt(unimodal_envelope + histogram)):
        return format_reason(_MULTIMODAL_INTEGERS_REASON)
    return None


def is_unrecognized_text(column_type: AnyColumnType) -> bool:
    """Return whether `column_type` is text only because its values rarely repeat, and no detector matched them."""
    reason = column_type.why or ""
    return isinstance(column_type, TextType) and reason.endswith((_UNSUPPORTED_NUMBER_REASON, _DISTINCT_TEXT_REASON))


def infer_fallback_type(profile: ColumnProfile) -> AnyColumnType:
    """Return the type of a `profile` that no detector matched: text, an identifier or a category."""
    has_many_values = profile.cardinality > 20
    if has_many_values and profile.match_values(r"(\S+\s+){12}").mean() > 0.2:
        return TextType(why="free text with long sentences")
    if has_many_values and profile.distinct_fraction > 0.5 and not profile.matches_name(CODED_COLUMN_NAME_PATTERN):
        if profile.compute_match_fraction(r"^[\w:#-]*\d[\w:#-]*$") > 0.9:
            return IdentifierType(why="mostly distinct values that contain digits")
        if profile.compute_match_fraction(r"^[^A-Za-z]*\d[^A-Za-z]*$") > 0.9:
            return TextType(why=format_reason(_UNSUPPORTED_NUMBER_REASON))
        return TextType(why=format_reason(_DISTINCT_TEXT_REASON, is_low_confidence=profile.distinct_fraction < 0.9))
    return CategoryType(why=_DICTIONARY_ENCODED_REASON if profile.is_dictionary_encoded else "repeated text labels")
