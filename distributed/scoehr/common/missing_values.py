"""Missing-value labels and boolean labels. Every comparison ignores case and surrounding whitespace."""

import re
from functools import lru_cache

from scoehr.common.parsed_column import UNKNOWN_LABEL, Label

BLANK_LABELS = frozenset({"", "?", ".", "-", "--", "na", "n/a", "nan", "null"})
"""Labels that denote an empty cell."""

_UNKNOWN_LABELS = frozenset({"unknown", "missing"})
_SPREADSHEET_ERRORS = frozenset({"#n/a", "#div/0!", "#value!", "#null!", "#ref!", "#num!", "#name?"})
_SPECIAL_MISSING_PATTERN = r"\.[a-z_]"  # the special missing values of Stata and SAS
_MISSING_ALTERNATIVES = "|".join(
    [
        "-+",
        _SPECIAL_MISSING_PATTERN,
        *(re.escape(label) for label in sorted(BLANK_LABELS | _UNKNOWN_LABELS | _SPREADSHEET_ERRORS)),
    ]
)

MISSING_PATTERN = rf"(?i)^\s*({_MISSING_ALTERNATIVES})\s*$"
"""Matches a missing-value label, in `re` and in Arrow. `None` is excluded: it is a category, such as no symptom."""

PLACEHOLDER_PATTERN = rf"(?i)^\s*({_MISSING_ALTERNATIVES}|none)\s*$"
"""Matches a missing-value label or `None`: the cells that carry no evidence about the type of their column."""

BOOLEAN_LABEL_PAIRS = (
    ("0", "1"),
    ("0.0", "1.0"),
    ("false", "true"),
    ("no", "yes"),
    ("n", "y"),
    ("f", "t"),
    ("unchecked", "checked"),  # REDCap checkboxes
)
"""The (false, true) label pairs by which a column is inferred to be a flag."""

TRUE_LABELS = frozenset(true_label for _, true_label in BOOLEAN_LABEL_PAIRS)
FALSE_LABELS = frozenset(false_label for false_label, _ in BOOLEAN_LABEL_PAIRS) | {"none", "absent", "negative"}

_LABEL_CACHE_SIZE = 1 << 16


@lru_cache(_LABEL_CACHE_SIZE)
def is_blank_label(label: Label) -> bool:
    """Return whether `label` is null or denotes an empty cell. A recorded `unknown` is missing but not blank."""
    return label is None or label == UNKNOWN_LABEL or label.strip().lower() in BLANK_LABELS


@lru_cache(_LABEL_CACHE_SIZE)
def is_missing_label(label: Label) -> bool:
    """Return whether `label` is blank, a recorded `unknown` or `missing`, or a spreadsheet error."""
    return is_blank_label(label) or re.match(MISSING_PATTERN, str(label)) is not None


def is_placeholder_label(label: Label) -> bool:
    """Return whether `label` is missing or `None`, and so carries no evidence about the type of its column."""
    return is_blank_label(label) or re.match(PLACEHOLDER_PATTERN, str(label)) is not None


def is_true_label(label: Label) -> bool:
    """Return whether `label` is one of `TRUE_LABELS`."""
    return label is not None and label.strip().lower() in TRUE_LABELS


def is_false_label(label: Label) -> bool:
    """Return whether `label` is one of `FALSE_LABELS`."""
    return label is not None and label.strip().lower() in FALSE_LABELS


def is_boolean_label(label: Label) -> bool:
    """Return whether `label` is in one of `BOOLEAN_LABEL_PAIRS`."""
    return label is not None and any(label.strip().lower() in pair for pair in BOOLEAN_LABEL_PAIRS)


def is_truthy_label(label: Label) -> bool:
    """Return whether `label` is neither missing nor false, such as `yes` or a drug's `Steady`."""
    return not is_missing_label(label) and not is_false_label(label)
