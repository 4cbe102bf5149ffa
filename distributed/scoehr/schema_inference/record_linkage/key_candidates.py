"""Features of a column's name and values that indicate whether it could be a patient key."""

import re
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.common.parsed_column import is_string_dtype
from scoehr.schema.column_types import CategoryType, CodeType, ContinuousType, FlagType, IdentifierType, TextType
from scoehr.schema_inference.column_types.identifiers import (
    AMOUNT_NAME_PATTERN,
    CODED_COLUMN_NAME_PATTERN,
    EVENT_NOUN_PATTERN,
    GENERIC_KEY_PATTERN,
    STAFF_NOUN_PATTERN,
    is_patient_key_name,
)
from scoehr.schema_inference.record_linkage.factorized_columns import MISSING_CODE, FactorizedColumn

MIN_KEY_CARDINALITY = 20

_GROUP_NAME_PATTERN = re.compile(
    rf"(^|_)({STAFF_NOUN_PATTERN}|site|cent(er|re)|hospital|facility|clinic|ward|unit|practice|family|household"
    r"|cluster|batch|match(ed)?|pair|set|strat(um|a))(_|id$|$)"
)
_CASE_NAME_PATTERN = re.compile(r"(^|_)(case|study)(_|id$|$)")


def is_event_name(normalized_name: str) -> bool:
    """Return whether `normalized_name` denotes an event, such as `encounter_id`."""
    return bool(re.search(rf"(^|_)({EVENT_NOUN_PATTERN})(_|id$|$)", normalized_name))


def is_group_name(normalized_name: str) -> bool:
    """Return whether `normalized_name` denotes a group of patients, such as `site_id` or `surgeon`."""
    return bool(_GROUP_NAME_PATTERN.search(normalized_name))


class KeyFormat(Enum):
    """The format of a key candidate's values, in decreasing order of prior probability of being a key."""

    IDENTIFIER = "identifier"
    """An inferred or declared identifier, or unmodeled text with digits, such as a phone number."""
    OPAQUE = "opaque"
    """A modeled column formatted like record numbers: serial numbers, or codes with digits or of uniform length."""
    NATURAL_LANGUAGE = "words"
    """Words, such as surnames."""


@dataclass(frozen=True)
class KeyCandidate:
    """A column that may identify patients. Its name is the prior, and agreement in other columns is the evidence."""

    column: FactorizedColumn
    key_format: KeyFormat

    @classmethod
    def from_column(cls, column: FactorizedColumn) -> Self | None:
        """Return a candidate for `column`, or None if it cannot identify patients, like a flag, date or measurement."""
        has_key_name = isinstance(column.column_type, IdentifierType) and is_patient_key_name(column.normalized_name)
        if len(column.distinct_values) < (2 if has_key_name else MIN_KEY_CARDINALITY):
            return None
        key_format = _classify_key_format(column)
        return key_format and cls(column, key_format)

    @property
    def name(self) -> str:
        return self.column.name

    @property
    def has_patient_name(self) -> bool:
        """Whether the name denotes a patient key, such as `patient_id` or `mrn`."""
        return (
            self.key_format is KeyFormat.IDENTIFIER
            and is_patient_key_name(self.column.normalized_name)
            and not self.has_generic_name
        )

    @property
    def has_generic_name(self) -> bool:
        """Whether the name, such as `id` or `record_id`, may denote a patient, a row or a study."""
        return self.key_format is KeyFormat.IDENTIFIER and bool(
            re.fullmatch(GENERIC_KEY_PATTERN, self.column.normalized_name)
        )

    @property
    def has_event_name(self) -> bool:
        """Whether the name denotes an event, such as `encounter_id`."""
        return is_event_name(self.column.normalized_name)

    @property
    def has_group_name(self) -> bool:
        """Whether the name denotes a group of patients, such as `site_id` or `surgeon`."""
        return not self.has_patient_name and is_group_name(self.column.normalized_name)

    @property
    def has_case_name(self) -> bool:
        """Whether the name, such as `case_id`, denotes a matched set when another column is the patient key."""
        return not self.has_patient_name and bool(_CASE_NAME_PATTERN.search(self.column.normalized_name))

    @property
    def is_unique(self) -> bool:
        return len(self.column.distinct_values) == self.column.non_missing_count

    @property
    def rows_per_value(self) -> float:
        return self.column.non_missing_count / len(self.column.distinct_values)

    @property
    def simpson_evenness(self) -> float:
        """The inverse Simpson index divided by the value count: 1 if uniform, and about 0.1 under Zipf's law."""
        frequencies = self.column.value_counts / self.column.non_missing_count
        return float(1 / np.sum(frequencies**2) / len(frequencies))

    @cached_property
    def is_contiguous(self) -> bool:
        """Whether each value's rows are adjacent, as in an export that lists a patient's rows together."""
        codes = self.column.codes[self.column.codes != MISSING_CODE]
        run_count = 1 + np.count_nonzero(np.diff(codes))
        value_count = len(self.column.distinct_values)
        return bool(run_count - value_count < 0.1 * (len(codes) - value_count))

    @property
    def resembles_vocabulary(self) -> bool:
        """Whether the values may be a vocabulary, such as drugs or procedures, which also determines other columns."""
        if self.key_format is KeyFormat.IDENTIFIER:
            return False
        min_evenness = 0.1 if self.is_contiguous else 0.3
        if isinstance(self.column.column_type, CodeType) or self.simpson_evenness < min_evenness:
            return True
        if self.key_format is KeyFormat.NATURAL_LANGUAGE:
            return (
                self.column.column_type.kind == "category"
                and len(self.column.distinct_values) < 100
                and not self.is_contiguous
            )
        is_postal_code = re.search("zip|post", self.column.normalized_name)
        return bool(re.search(CODED_COLUMN_NAME_PATTERN, self.column.normalized_name)) and not is_postal_code

    @property
    def resembles_measurement(self) -> bool:
        """Whether the values are numbers that are neither sequential nor long enough to be record numbers."""
        if not isinstance(self.column.column_type, ContinuousType):
            return False
        low, high = np.nanquantile(self.column.numeric_values, [0.1, 0.9])
        return bool(low < 10_000 and high - low > len(self.column.distinct_values))

    @property
    def resembles_record_numbers(self) -> bool:
        """Whether the values are long categorical codes of uniform length, in no known code system."""
        if (
            self.column.column_type.kind != "category"
            or not is_string_dtype(self.column.distinct_values.type)
            or self.resembles_vocabulary
        ):
            return False
        if self.rows_per_value > 25 and not self.is_contiguous:
            return False
        is_long_code = pc.and_(
            pc.match_substring_regex(self.column.distinct_values, r"(\d\D*){4}"),
            pc.match_substring_regex(self.column.distinct_values, ".{7}"),
        )
        return bool(is_long_code.to_numpy(zero_copy_only=False).mean() > 0.9) and self.has_uniform_length

    @property
    def has_uniform_length(self) -> bool:
        """Whether the values are numbers, or strings of almost uniform length."""
        if not is_string_dtype(self.column.distinct_values.type) or not np.isnan(self.column.numeric_values).any():
            return True
        lengths = pc.utf8_length(self.column.distinct_values).to_numpy()
        return bool(np.ptp(np.quantile(lengths, [0.05, 0.95])) <= 1)


def _classify_key_format(column: FactorizedColumn) -> KeyFormat | None:
    """Return the key format of `column`, or None if its type or values rule out a key."""
    column_type = column.column_type
    if isinstance(column_type, IdentifierType):
        return KeyFormat.IDENTIFIER
    if isinstance(column_type, FlagType) or pa.types.is_temporal(column.distinct_values.type):
        return None
    if isinstance(column_type, ContinuousType):
        has_amount_name = re.search(AMOUNT_NAME_PATTERN, column.normalized_name)
        return KeyFormat.OPAQUE if not has_amount_name and _has_record_numbers(column.numeric_values) else None
    if not isinstance(column_type, CategoryType | TextType):
        return None
    is_opaque = not is_string_dtype(column.distinct_values.type) or _has_opaque_text(column.distinct_values)
    if isinstance(column_type, TextType):
        return KeyFormat.IDENTIFIER if is_opaque else KeyFormat.NATURAL_LANGUAGE
    return KeyFormat.OPAQUE if is_opaque else KeyFormat.NATURAL_LANGUAGE


def _has_record_numbers(numbers: np.ndarray) -> bool:
    """Return whether `numbers` are integers that are dense in their range, or have 4+ digits and similar lengths."""
    if np.isnan(numbers).mean() > 0.05:
        return False
    numbers = numbers[~np.isnan(numbers)]
    if np.any(numbers % 1) or np.quantile(numbers, 0.05) < 0:
        return False
    low, high = np.quantile(numbers, [0.1, 0.9])
    return bool(high - low < 3 * len(numbers) or (low >= 1000 and high < 10 * low))


def _has_opaque_text(values: pa.Array) -> bool:
    """Return whether `values` have a digit or `@` and no space-separated word, or are single tokens of one length."""
    values = values.slice(0, 5_000).cast(pa.string())
    lengths = pc.utf8_length(values).to_numpy()
    is_opaque = pc.match_substring_regex(values, r"[\d@]").to_numpy(zero_copy_only=False)
    is_opaque &= ~pc.match_substring_regex(values, r"\pL{4}\S* | \pL{4}").to_numpy(zero_copy_only=False)
    has_space = pc.match_substring(values, " ").to_numpy(zero_copy_only=False)
    return bool(is_opaque.mean() > 0.9 or (np.ptp(lengths) == 0 and not has_space.any()))
