"""Suppress the labels that fewer than k patients have, and resample suppressed flags independently of the model."""

from collections import defaultdict

import numpy as np
import pyarrow as pa
from pydantic import Field

from scoehr.common.frozen_model import FrozenModel
from scoehr.common.missing_values import is_boolean_label
from scoehr.common.parsed_column import Label, ParsedColumn, ParsedColumns
from scoehr.privacy.extreme_value_clipping import compute_rounded_median
from scoehr.privacy.frequency_table import FrequencyTable
from scoehr.schema.column_types import CategoryType, FlagType, ModeledType


class RareFlagSampler(FrozenModel):
    """Flags that are set for fewer than k patients. They are cleared before training and set at random in samples."""

    rare_labels: dict[str, str] = Field(default_factory=dict)
    """The rare label of each such flag."""
    mean_prevalence: float = 0.0
    """The fraction of rows that have the rare label, averaged over all such flags."""

    def sample_flags(self, columns: ParsedColumns, rng: np.random.Generator) -> ParsedColumns:
        """Return `columns` with each rare flag set by an independent Bernoulli sample from `rng`."""
        sampled_columns = dict(columns)
        for name, label in self.rare_labels.items():
            column = columns[name]
            is_set = rng.random(len(column)) < self.mean_prevalence
            value_indices = np.where(is_set, len(column.distinct_labels), column.value_indices)
            sampled_columns[name] = ParsedColumn.from_labels([*column.distinct_labels, label], value_indices)
        return sampled_columns


def suppress_rare_labels(
    frequencies: FrequencyTable, column_type: ModeledType, dtype: pa.DataType, k: int, fallback_value: Label | float
) -> dict[Label, Label | float]:
    """Select a replacement for each label that fewer than k patients have.

    A category's rare labels are pooled under their parent label, or else under the column's marker for rare labels.

    Args:
        frequencies: The value counts of the column.
        column_type: The column's type, which defines the parent labels and the marker.
        dtype: The Arrow type that the marker must fit.
        k: The minimum number of distinct patients per label.
        fallback_value: The replacement for a label that cannot be pooled.

    Returns:
        The replacement of each suppressed label.
    """
    labels = frequencies.labels
    number_count = len(frequencies.numbers)
    is_common = frequencies.count_patients_per_value()[number_count:] >= k
    common_labels = {labels[index] for index in np.flatnonzero(is_common)}
    rare_indices = np.flatnonzero(~is_common).tolist()
    replacements: dict[Label, Label | float] = {}
    if isinstance(column_type, CategoryType) and not isinstance(column_type, FlagType):
        marker = column_type.select_rare_label(labels, dtype)
        for group_labels in (column_type.get_parent_labels(labels), [marker] * len(labels)):
            groups = defaultdict(list)
            for index in rare_indices:
                groups[group_labels[index]].append(index)
            rare_indices = []
            for group_label, members in groups.items():
                # A group with fewer than k patients would identify its members as well as their own labels do.
                value_indices = number_count + np.array(members)
                if group_label in common_labels or frequencies.has_minimum_patients(value_indices, k):
                    replacements |= {labels[index]: group_label for index in members if labels[index] != group_label}
                else:
                    rare_indices += members
    return replacements | {labels[index]: fallback_value for index in rare_indices}


def select_fallback_value(
    frequencies: FrequencyTable, clip_bounds: tuple[float, float] | None, k: int
) -> Label | float:
    """Select the replacement for values that can be neither retained nor pooled.

    Args:
        frequencies: The value counts of the column.
        clip_bounds: The range of the column's protected numbers, or None if it retains no numbers.
        k: The minimum number of distinct patients per label.

    Returns:
        The most frequent label that k patients have or, if numbers are at least as frequent, the rounded median.
        None if there is neither.
    """
    number_count = len(frequencies.numbers)
    is_common = frequencies.count_patients_per_value()[number_count:] >= k
    label_row_counts = np.where(is_common, frequencies.row_counts[number_count:], 0)
    numeric_row_count = frequencies.row_counts[:number_count].sum()
    if number_count and clip_bounds and numeric_row_count >= label_row_counts.max(initial=0):
        return float(np.clip(compute_rounded_median(frequencies, k), *clip_bounds))
    return frequencies.labels[int(label_row_counts.argmax())] if label_row_counts.any() else None


def find_suppressed_flag_label(frequencies: FrequencyTable, replacements: dict[Label, Label | float]) -> str | None:
    """Return the boolean label in `frequencies` that `replacements` suppresses, or None.

    A suppressed label that is not boolean is a rare category, which must not be stored or resampled.
    """
    suppressed_labels = [
        label for label in frequencies.labels if label and is_boolean_label(label) and label in replacements
    ]
    return min(suppressed_labels, key=str.lower, default=None)
