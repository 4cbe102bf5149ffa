"""Detect personally identifiable information (PII): person names and contact details.

Without these detectors, a name that occurs in many rows, such as a surgeon's, would be inferred to be a category.
"""

import re
from collections.abc import Collection

import pyarrow as pa

from scoehr.common.parsed_column import factorize_column, get_value_dtype, is_string_dtype
from scoehr.schema.column_types import AnyColumnType, CategoryType, PseudonymType, TextType
from scoehr.schema_inference.column_types.identifiers import PERSON_NOUN_PATTERN, STAFF_NOUN_PATTERN
from scoehr.schema_inference.column_types.person_names import PersonNameStatistics
from scoehr.schema_inference.column_types.profile import ColumnProfile, format_reason, normalize_column_name

_RELATED_PERSON_PATTERN = (
    r"kin|nok|mother|father|parent|guardian|spouse|contact|guarantor|subscriber|insured|user|author"
)
_NAME_PART_PATTERN = r"first|last|middle|given|family|full|maiden|preferred|nick|sur|fore|vor|nach|f|l"
_PERSON_NAME_COLUMN_PATTERN = (
    rf"^(name|names|nom|nombre|initials)$"
    rf"|(^|_)({_NAME_PART_PATTERN}|{PERSON_NOUN_PATTERN}|{STAFF_NOUN_PATTERN}|{_RELATED_PERSON_PATTERN})"
    r"s?_?(name|nm|initials)_?\d?$"
    rf"|(^|_)name_({_NAME_PART_PATTERN})$|(^|_)(prenom|prénom|apellidos?)$"
)
_CONTACT_COLUMN_PATTERN = (
    r"(^|_)(e_?mail|phone|telephone|tel|mobile|cellphone|fax|address|addr|street|ssn|social_security|passport|iban"
    r"|licen[cs]e|ip_address|url)_?(no|nr|num|number|address|line_?\d|\d)?$"
)
_STAFF_ROLE_PATTERN = (
    rf"(^|_)({STAFF_NOUN_PATTERN}|\w+(ologist|etist|iatrist|therapist|ician)|md|dr)s?(_?(name|nm|initials|md))?_?\d*$"
)
_OTHER_ROLE_PATTERN = rf"(^|_)({_RELATED_PERSON_PATTERN})$|_by$"
_VOCABULARY_COLUMN_PATTERN = (
    r"(^|_)(diagnos[ie]s|dx|condition|disease|drug|medication|procedure|operation|specialty|speciality|department"
    r"|type|role|race|ethnicity|religion|language|lang|country|state|region|city|town|county|site|hospital|ward|month)"
    r"(_name)?_?\d*$"
)

_CONTACT_VALUE_PATTERNS = {
    "email addresses": r"[^@\s]+@[^@\s]+\.[a-zA-Z]{2,}",
    "URLs or IP addresses": r"(?i)https?://|^www\.|^(\d{1,3}\.){3}\d{1,3}$",
    "phone numbers": r"^\+\d[\d ().-]{7,}$|(^|[^\d.-])(1[ .-])?(\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4}($|[^\d.-])"
    r"|^\(?0\d{1,4}\)?[ /]\d{3,}[\d ]{3,}$|^0\d( \d\d){4}$",
    "social security numbers": r"^\d{3}-\d\d-\d{4}$",
    "street addresses": r"^\d+[A-Za-z]?,? .*\b((?i:street|rd|road|ave|avenue|ln|lane|drive|blvd)\b|"
    r"(St|Way|Court|Place)\b|(st|ST|WAY|COURT|PLACE)\.?(,|$))|(?i:(stra(ss|ß)e|str\.|weg) \d+|^p\.?o\.? box \d)",
}
# These use explicit ranges, because each Unicode class takes milliseconds to compile, once per column.
_UPPERCASE_LETTER_PATTERN = "[A-ZÀ-ÞĀ-žΑ-ΩЀ-Я]"
_LETTER_RANGES = "A-Za-zÀ-ӿ"
_CAPITALIZED_WORD_PATTERN = rf"{_UPPERCASE_LETTER_PATTERN}[{_LETTER_RANGES}'’-]+"
_FULL_NAME_PATTERN = (
    rf"^{_CAPITALIZED_WORD_PATTERN},? ({_UPPERCASE_LETTER_PATTERN}\.? )?"
    rf"{_CAPITALIZED_WORD_PATTERN}( {_UPPERCASE_LETTER_PATTERN}\.?)?$"
)
_TITLED_NAME_PATTERN = (
    rf"^(Dr|DR|Mr|Mrs|Ms|Miss|Prof)\.? {_CAPITALIZED_WORD_PATTERN}|^[A-Z]\. ?[A-Z][a-z]+$|, ?(MD|M\.D\.|DO|RN|NP|PA-C)$"
)
_EMBEDDED_TITLE_PATTERN = rf"\b(Dr|Mr|Mrs|Miss|Prof)\.? (med\. )?{_CAPITALIZED_WORD_PATTERN}"
MIN_TITLED_ROWS = 3
MAX_TESTED_VALUE_COUNT = 2_000
_MIN_CONTACT_VALUE_FRACTION = 0.01


def detect_pii_by_name(profile: ColumnProfile) -> AnyColumnType | None:
    """Return `TextType` if the column name in `profile` denotes a person's name or a contact detail."""
    if profile.variable_metadata.coded and not profile.matches_name(
        f"{_PERSON_NAME_COLUMN_PATTERN}|(^|_)({STAFF_NOUN_PATTERN})$"
    ):
        return None
    if (
        profile.matches_name(_PERSON_NAME_COLUMN_PATTERN)
        and not profile.matches_name(_STAFF_ROLE_PATTERN)
        and not profile.matches_name("(^|_)(drug|gene|test|product)_")
    ):
        return TextType(why="column name indicates person names")
    # The values must support the name, because `mobile` can also describe a patient's mobility.
    if profile.matches_name(_CONTACT_COLUMN_PATTERN) and (
        profile.cardinality > 12 or profile.compute_match_fraction(r"[\d@./]") > 0
    ):
        return TextType(why="column name indicates contact details")
    return None


def detect_pii_by_values(profile: ColumnProfile) -> AnyColumnType | None:
    """Return `TextType` or `PseudonymType` if the values in `profile` are contact details or person names.

    Distinct values are not weighted by frequency, because five rows with one real name are enough to disclose it.
    """
    metadata = profile.variable_metadata
    tested_profile = profile
    if metadata.coded:
        # The model also stores value labels, so they are tested instead of the codes.
        labels = pa.array([label for _, label in metadata.value_labels])
        tested_profile = ColumnProfile(
            normalized_name=profile.normalized_name,
            distinct_values=labels,
            value_counts=profile.value_counts[:1].repeat(len(labels)),
            is_dictionary_encoded=False,
            variable_metadata=metadata,
        )
    if not tested_profile.is_text:
        return None
    if tested_profile.has_numbers_only and not tested_profile.compute_match_fraction(r"^\+"):
        return None
    for description, pattern in _CONTACT_VALUE_PATTERNS.items():
        if tested_profile.match_values(pattern).mean() > _MIN_CONTACT_VALUE_FRACTION:
            return TextType(why=f"contains {description}")
    reason = _explain_person_name_detection(tested_profile)
    if reason is None:
        return None
    # A value label cannot be replaced with a pseudonym, and mostly unique values have no distribution to preserve.
    if metadata.coded or profile.distinct_fraction > 0.5:
        return TextType(why=reason)
    return PseudonymType(why=reason)


def _explain_person_name_detection(profile: ColumnProfile) -> str | None:
    """Return the reason to classify the values as person names, or None if they are not."""
    if (
        profile.match_values(_TITLED_NAME_PATTERN).mean() > 0.1
        or profile.compute_match_fraction(_EMBEDDED_TITLE_PATTERN) * profile.value_counts.sum() >= MIN_TITLED_ROWS
    ):
        return "contains person names with titles or initials"
    has_vocabulary_name = profile.matches_name(_VOCABULARY_COLUMN_PATTERN)
    has_staff_name = profile.matches_name(_STAFF_ROLE_PATTERN) and not has_vocabulary_name
    if profile.match_values(r"[A-Za-z]{2}|[^\x00-\x7f]").mean() < 0.5 and not has_staff_name:
        return None
    stride = 1 + len(profile.sampled_strings) // MAX_TESTED_VALUE_COUNT
    statistics = PersonNameStatistics.from_values(profile.sampled_strings.to_pylist()[::stride])
    if has_vocabulary_name and statistics.full_name_count < 0.5 * statistics.value_count:
        return None
    if statistics.has_person_names:
        return format_reason("contains given names or surnames", is_low_confidence=statistics.name_fraction < 0.5)
    if statistics.vocabulary_fraction >= 0.4:
        return None
    if has_staff_name or (profile.matches_name(_OTHER_ROLE_PATTERN) and statistics.name_fraction >= 0.25):
        return format_reason("column name indicates a role, so the values may be person names")
    # Diagnoses and locations vary in word count. Only person names are consistently two capitalized words.
    has_enough_values = profile.cardinality > 12 or (profile.cardinality > 2 and statistics.name_fraction >= 0.5)
    if has_enough_values and profile.match_values(_FULL_NAME_PATTERN).mean() > 0.9:
        return format_reason("values are two capitalized words, like person names")
    return None


def reconcile_pseudonym_types(
    table: pa.Table, column_types: dict[str, AnyColumnType], declared_columns: Collection[str]
) -> dict[str, AnyColumnType]:
    """Assign the same type to a pseudonym column and a category column that have mostly the same labels.

    Otherwise the category's labels would disclose the pseudonymized values.

    Args:
        table: The real data.
        column_types: The type of each column.
        declared_columns: The columns whose types the user declared. They are neither compared nor changed.

    Returns:
        The updated type of each column.
    """
    inferred_types = {name: column_type for name, column_type in column_types.items() if name not in declared_columns}
    pseudonym_columns = [name for name, column_type in inferred_types.items() if isinstance(column_type, PseudonymType)]
    if not pseudonym_columns:
        return column_types
    labels_by_column = {
        name: set(factorize_column(table[name])[0].drop_null().to_pylist())
        for name, column_type in inferred_types.items()
        if column_type.kind in ("category", "pseudonym") and is_string_dtype(get_value_dtype(table[name].type))
    }
    reconciled_types = dict(column_types)
    for name in pseudonym_columns:
        for other_name, other_labels in labels_by_column.items():
            labels = labels_by_column[name]
            is_mostly_overlapping = 2 * len(labels & other_labels) > max(len(labels), len(other_labels), 4)
            if column_types[other_name].kind != "category" or not is_mostly_overlapping:
                continue
            is_vocabulary = re.search(_VOCABULARY_COLUMN_PATTERN, normalize_column_name(other_name))
            if is_vocabulary and not re.search(_STAFF_ROLE_PATTERN, normalize_column_name(name)):
                reconciled_types[name] = CategoryType(why=f"has mostly the same labels as {other_name!r}")
            else:
                reconciled_types[other_name] = PseudonymType(
                    why=format_reason(f"has mostly the same labels as {name!r}")
                )
    return reconciled_types
