"""Detect cyclical features, such as weekdays and months, for models that encode them as a sine and a cosine."""

import re
from collections.abc import Sequence

import numpy as np

from scoehr.preprocessing.column_encoder import ColumnEncoder

_CYCLIC_LABEL_SEQUENCES = (
    "monday tuesday wednesday thursday friday saturday sunday",
    "january february march april may june july august september october november december",
)
_PERIOD_BY_NAME_PATTERN = {r"week_?day|day_?of_?week|\bdow\b": 7, r"month(?!s)": 12, r"(?<!past the )hour(?!s)": 24}
_MIN_CYCLIC_VALUE_COUNT = 3
_MAX_NON_CYCLIC_LABEL_COUNT = 2
_MIN_ABBREVIATION_LENGTH = 3


def compute_cyclic_angles(name: str, encoder: ColumnEncoder) -> np.ndarray | None:
    """Return the angle in radians of each token of `encoder`, or None if the feature `name` is not cyclical.

    The shape is (token_count,). A token outside the cycle, such as a missing value, has the angle NaN.
    """
    lower_bounds, upper_bounds = encoder.compute_bin_bounds()
    labels = [(label or "").strip().lower() for label in encoder.labels]
    min_match_count = max(_MIN_CYCLIC_VALUE_COUNT, len(labels) - _MAX_NON_CYCLIC_LABEL_COUNT)
    for cycle in map(str.split, _CYCLIC_LABEL_SEQUENCES):
        cycle_indices = np.array([_find_cycle_index(label, cycle) for label in labels])
        if not len(lower_bounds) and np.sum(~np.isnan(cycle_indices)) >= min_match_count:
            return 2 * np.pi * cycle_indices / len(cycle)
    label_numbers = [float(label) if label.isdecimal() else np.nan for label in labels]
    token_values = np.concatenate([(lower_bounds + upper_bounds) / 2, label_numbers])
    numbers = token_values[~np.isnan(token_values)]
    if len(numbers) < _MIN_CYCLIC_VALUE_COUNT:
        return None
    for pattern, period in _PERIOD_BY_NAME_PATTERN.items():
        is_within_period = numbers.min() >= 0 and numbers.max() <= period and np.ptp(numbers) < period
        if is_within_period and re.search(pattern, name.lower()):
            return 2 * np.pi * token_values / period
    return None


def _find_cycle_index(label: str, cycle: Sequence[str]) -> float:
    """Return the index of the word in `cycle` that `label` equals or abbreviates, or NaN."""
    if len(label) < _MIN_ABBREVIATION_LENGTH:
        return np.nan
    return next((index for index, word in enumerate(cycle) if word.startswith(label)), np.nan)
