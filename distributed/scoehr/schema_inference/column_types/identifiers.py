"""Detect identifier columns from their names and from the format and distribution of their values."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import ndtr

from scoehr.schema.column_types import AnyColumnType, CategoryType, IdentifierType
from scoehr.schema_inference.column_types.profile import ColumnProfile, format_reason

PERSON_NOUN_PATTERN = (
    r"patient|pat|pt|subject|subj|person|member|participant|respondent|beneficiary|bene|client|enrollee|resident"
)
STAFF_NOUN_PATTERN = (
    r"provider|doctor|physician|attending|surgeon|nurse|clinician|consultant|caregiver|prescriber|staff|gp|pcp"
)

_KEY_SUFFIX_PATTERN = r"id|nbr|nr|no|num|number|key|identifier|uuid|guid"
_PATIENT_KEY_PATTERN = re.compile(
    rf"(\w+_)?({PERSON_NOUN_PATTERN})_?((durable|unique|study|mrn|hash|hashed)_?)?"
    rf"({_KEY_SUFFIX_PATTERN})(_hash|_hashed)?|({PERSON_NOUN_PATTERN})_?code"
    r"|(\w+_)?(mrn|empi|mpi)(_\w+)?|medical_record(_\w+)?|(nhs|chi|hospital)_?(no|number)"
    r"|(record|study)_?id|u?subjid|uniquepid|pid|eid|seqn"
)
EVENT_NOUN_PATTERN = (
    r"encounter|enc|visit|admission|hadm|stay|icustay|episode|case|claim|account|order|specimen|sample|accession"
)
_DEFINITE_KEY_PATTERN = (
    rf"(^|_)({EVENT_NOUN_PATTERN}|{STAFF_NOUN_PATTERN}|row|cg|user|household|family)"
    rf"(_occurrence)?_?({_KEY_SUFFIX_PATTERN})$|(^|_)(csn|npi)(_id)?$"
)
_POSSIBLE_KEY_PATTERN = rf"(^|_)({_KEY_SUFFIX_PATTERN}|row|rownames|index|seq)$|^$|^unnamed|^index_level"
_LOOKUP_KEY_PATTERN = (
    r"(^|_)(type|class|category|status|source|disposition|concept|reason|group|item|race|gender|sex|ethnicity)_"
)
CODED_COLUMN_NAME_PATTERN = (
    r"(^|_)(code|cd(?!\d)|zip|zipcode|postcode|postal|drg|cpt|hcpcs|ndc|loinc|snomed|rxnorm|rxcui|atc|itemid)\d*(_|$)"
    r"|^(condition|device|drug|measurement|observation|procedure)_source_value$"
)
AMOUNT_NAME_PATTERN = (
    r"cost|(?<!dis)charge|price|amount|income|salary|total|platelet|stamp|epoch|weight"
    r"|(^|_)(paid|(co)?pay(ment)?|count|load|plt|(date)?time|pop(ulation)?)s?\d*(_|$)"
)
GENERIC_KEY_PATTERN = r"id|(record|study)_?id|pid|eid"

_MAX_LOW_CARDINALITY = 20
"""A column with more distinct values than this has enough of them to resemble an identifier."""
_MAX_LOOKUP_CARDINALITY = 100
_MIN_UNIQUE_FRACTION = 0.99
"""Above this `distinct_fraction`, a column is considered unique."""
_REPEATED_KEY_REASON = "column name indicates an identifier, but each value occurs in many rows"


def detect_patient_key(profile: ColumnProfile) -> AnyColumnType | None:
    """Return a type if the column name in `profile` denotes a patient key. A study's ID is a category."""
    if profile.has_non_integer_values and not profile.is_text:
        return None
    name = profile.normalized_name
    identifier_type = IdentifierType(why="column name indicates a patient key")
    if _PATIENT_KEY_PATTERN.fullmatch(name):
        is_repeated_generic_key = (
            re.fullmatch(GENERIC_KEY_PATTERN, name)
            and profile.cardinality <= _MAX_LOOKUP_CARDINALITY
            and profile.distinct_fraction < 0.05
        )
        if is_repeated_generic_key and (name.startswith("study") or profile.cardinality == 1):
            return CategoryType(why=_REPEATED_KEY_REASON)
        return identifier_type
    # Without a key suffix, `member` or `subject` may be a category, and `pt` is usually the prothrombin time.
    if (
        re.fullmatch(PERSON_NOUN_PATTERN, name)
        and profile.cardinality > _MAX_LOW_CARDINALITY
        and not profile.has_non_integer_values
        and (name != "pt" or profile.distinct_fraction > 0.5)
    ):
        return identifier_type
    return None


def detect_key_by_name(profile: ColumnProfile) -> AnyColumnType | None:
    """Return a type if the column name in `profile` denotes a key. A lookup table's key is a category."""
    if profile.has_non_integer_values or pa.types.is_temporal(profile.distinct_values.type):
        return None
    distinct_fraction = profile.distinct_fraction
    has_many_values = profile.cardinality > _MAX_LOW_CARDINALITY
    # A `visit_no` with small, repeated values is a counter of the patient's visits.
    is_counter = profile.is_integer_valued and np.nanmax(profile.numeric_values) < 1000 and distinct_fraction <= 0.2
    if profile.matches_name(_DEFINITE_KEY_PATTERN) and (not is_counter or profile.matches_name(STAFF_NOUN_PATTERN)):
        return IdentifierType(why="column name indicates the identifier of an event or a person")
    # Words such as `lipid` also end in `id`, so a suffix without a separator requires unique values.
    has_id_suffix = profile.matches_name(r"id$") and distinct_fraction > _MIN_UNIQUE_FRACTION and has_many_values
    if not (has_id_suffix or profile.matches_name(_POSSIBLE_KEY_PATTERN)) or profile.variable_metadata.coded:
        return None
    has_lookup_values = (
        distinct_fraction < 0.02 or profile.cardinality <= _MAX_LOOKUP_CARDINALITY or profile.matches_name("concept")
    )
    if profile.matches_name(_LOOKUP_KEY_PATTERN) and has_lookup_values and distinct_fraction < 0.9:
        return CategoryType(why="column name indicates a lookup table key, and the values repeat")
    if distinct_fraction > 0.9:
        return IdentifierType(why="column name indicates an identifier, and the values are almost unique")
    has_long_values = profile.compute_match_fraction(r"\d{5}|^[\da-fA-F-]{16,}$") > 0.5
    has_counter_name = profile.matches_name(r"_(num|number|no|index)$")
    if has_many_values and (has_long_values or (distinct_fraction > 0.2 and not has_counter_name)):
        return IdentifierType(why="column name indicates an identifier, and there are many distinct values")
    if profile.matches_name(r"^(id|key)$") or (
        has_many_values and distinct_fraction > 0.05 and profile.matches_name(r"_(id|key|nbr)$")
    ):
        return IdentifierType(why=format_reason("column name indicates an identifier, although values often repeat"))
    if profile.matches_name(r"_(id|key)$"):
        return CategoryType(why=format_reason(_REPEATED_KEY_REASON, is_low_confidence=has_many_values))
    return None


def detect_key_by_values(profile: ColumnProfile) -> AnyColumnType | None:
    """Return `IdentifierType` if the values in `profile` are sequential numbers or resemble record numbers.

    Record numbers are recognized by their length, whether or not they repeat.
    """
    if profile.has_non_integer_values or pa.types.is_temporal(profile.distinct_values.type):
        return None
    is_unique = profile.distinct_fraction > _MIN_UNIQUE_FRACTION and profile.cardinality >= _MAX_LOW_CARDINALITY
    if is_unique and profile.is_integer_valued:
        value_range = np.nanmax(profile.numeric_values) - np.nanmin(profile.numeric_values)
        if value_range < 2 * profile.cardinality:
            return IdentifierType(why="unique, almost consecutive integers")
    has_code_name = profile.matches_name(CODED_COLUMN_NAME_PATTERN)
    has_rounded_values = profile.compute_match_fraction(r"00(\.0)?$") > 0.5
    if has_rounded_values or (has_code_name and not is_unique):
        return None
    lengths = pc.utf8_length(profile.sampled_strings).to_numpy()
    # No amount in a hospital's records has eight digits in every row, but a timestamp in seconds does.
    is_too_long_for_amount = np.ptp(lengths) == 0 and lengths[0] >= 8 and not profile.matches_name("time|stamp|epoch")
    if profile.matches_name(AMOUNT_NAME_PATTERN) and not is_too_long_for_amount:
        return None
    if profile.has_numbers_only and _is_normal_or_lognormal(profile.numeric_values):
        return None
    has_many_values = profile.cardinality > _MAX_LOW_CARDINALITY
    has_five_digits = (
        profile.has_numbers_only and has_many_values and profile.compute_match_fraction(r"^\d{5}(\.0)?$") > 0.98
    )
    if (
        has_five_digits
        and profile.distinct_fraction > 0.5
        and not has_code_name
        and _is_uniform(profile.numeric_values)
    ):
        return IdentifierType(why=format_reason("uniformly distributed five-digit numbers, like chart numbers"))
    if np.ptp(lengths) > 1:
        return None
    if (
        is_unique
        and profile.compute_match_fraction(r"^(0\d+|\d{6,})(\.0)?$") > 0.05
        and profile.compute_match_fraction(r"^\d+(\.0)?$") > 0.9
    ):
        return IdentifierType(why="long, unique integers")
    min_digit_count = 6 if has_many_values else 9
    record_number_pattern = rf"^[A-Za-z]*[-_/]?\d{{{min_digit_count},}}[A-Za-z]?(\.0)?$|^[\da-fA-F-]{{16,}}$"
    if profile.compute_match_fraction(record_number_pattern) > 0.9:
        reason = "long numbers of uniform length, like record or phone numbers"
        return IdentifierType(why=format_reason(reason, is_low_confidence=not is_unique))
    return None


def is_patient_key_name(normalized_name: str) -> bool:
    """Return whether `normalized_name`, a result of `normalize_column_name`, denotes a patient key."""
    return bool(
        _PATIENT_KEY_PATTERN.fullmatch(normalized_name)
        or re.fullmatch(f"{PERSON_NOUN_PATTERN}|{GENERIC_KEY_PATTERN}", normalized_name)
    )


def _is_normal_or_lognormal(numbers: np.ndarray) -> bool:
    """Return whether `numbers` are normal or log-normal and not uniform, as measurements are.

    The test statistic is the Kolmogorov-Smirnov distance from the fitted distribution.
    """
    if len(numbers) < 100 or not 0 < numbers.min() < numbers.max() < 1e15 or _is_uniform(numbers):
        return False
    empirical_cdf = np.linspace(0, 1, len(numbers))
    sorted_numbers = np.sort(numbers)
    distance = min(
        np.abs(ndtr((sample - sample.mean()) / sample.std()) - empirical_cdf).max()
        for sample in (sorted_numbers, np.log(sorted_numbers))
    )
    return bool(distance < 0.015 + 0.9 / np.sqrt(len(numbers)))


def _is_uniform(numbers: np.ndarray) -> bool:
    """Return whether `numbers` are uniform over their range, as assigned numbers are and measurements are not.

    The test statistic is the Kolmogorov-Smirnov distance.
    """
    uniform_cdf = np.sort(numbers - numbers.min()) / np.ptp(numbers)
    distance = np.abs(uniform_cdf - np.linspace(0, 1, len(numbers))).max()
    return bool(distance < 0.05 + 1.6 / np.sqrt(len(numbers)))
