"""Apply rare value suppression and extreme value clipping to columns, before anything is learned from them."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from scoehr.common.frozen_model import FrozenModel
from scoehr.common.parsed_column import UNKNOWN_LABEL, Label, ParsedColumn, ParsedColumns
from scoehr.config.privacy import PrivacyConfig
from scoehr.privacy.extreme_value_clipping import compute_clip_bounds
from scoehr.privacy.frequency_table import FrequencyTable
from scoehr.privacy.rare_value_suppression import (
    RareFlagSampler,
    find_suppressed_flag_label,
    select_fallback_value,
    suppress_rare_labels,
)
from scoehr.schema.column_types import FlagType, ModeledType

_UNBOUNDED = (-math.inf, math.inf)


class ColumnBounds(FrozenModel):
    """The clip bounds of a column that is reconstructed after sampling."""

    lower_bound: float | None
    upper_bound: float | None
    has_numeric_values: bool
    """If false, too few patients have a number, and every number is replaced by `fallback_value`."""
    fallback_value: Label | float

    def clip_column(self, column: ParsedColumn) -> tuple[ParsedColumn, np.ndarray]:
        """Clip the numbers of `column`, and replace `UNKNOWN_LABEL` by the fallback value.

        Returns:
            The new column, and a mask of the rows that were clipped or unknown, shape (row_count,).
        """
        lower_bound = -math.inf if self.lower_bound is None else self.lower_bound
        upper_bound = math.inf if self.upper_bound is None else self.upper_bound
        plan = _ProtectionPlan(
            label_replacements={UNKNOWN_LABEL: self.fallback_value},
            clip_bounds=(lower_bound, upper_bound) if self.has_numeric_values else None,
            fallback_value=self.fallback_value,
        )
        numbers, labels = plan.transform_values(column.distinct_numbers, column.distinct_labels)
        is_clipped = self.has_numeric_values & (numbers[: len(column.distinct_numbers)] != column.distinct_numbers)
        is_unknown = np.array([label == UNKNOWN_LABEL for label in column.distinct_labels], bool)
        is_modified = np.concatenate([is_clipped, is_unknown])
        return ParsedColumn.from_values(numbers, labels, column.value_indices), is_modified[column.value_indices]


@dataclass(frozen=True)
class _ProtectionPlan:
    """The changes to one column. It contains the rare values, so it is never saved."""

    label_replacements: dict[Label, Label | float]
    clip_bounds: tuple[float, float] | None
    """None if too few patients have a number, in which case every number is replaced by `fallback_value`."""
    fallback_value: Label | float

    def transform_values(self, numbers: np.ndarray, labels: tuple[Label, ...]) -> tuple[np.ndarray, list[Label]]:
        """Return the new number (or NaN) and the new label of each of `numbers` followed by `labels`."""
        clipped_numbers = np.clip(numbers, *self.clip_bounds) if self.clip_bounds else np.empty(0)
        other_values = [self.fallback_value] * (len(numbers) - len(clipped_numbers))
        other_values += [self.label_replacements.get(label, label) for label in labels]
        other_numbers = [value if isinstance(value, float) else np.nan for value in other_values]
        other_labels = [None if isinstance(value, float) else value for value in other_values]
        return np.concatenate([clipped_numbers, other_numbers]), [*[None] * len(clipped_numbers), *other_labels]

    def compute_modified_fraction(self, frequencies: FrequencyTable) -> float:
        """Return the fraction of the rows counted in `frequencies` that this plan modifies."""
        numbers, labels = self.transform_values(frequencies.numbers, frequencies.labels)
        number_count = len(frequencies.numbers)
        is_relabeled = [
            old_label != new_label or new_label in self.label_replacements
            for old_label, new_label in zip(frequencies.labels, labels[number_count:], strict=True)
        ]
        is_modified = np.concatenate([numbers[:number_count] != frequencies.numbers, is_relabeled]).astype(bool)
        return float(frequencies.row_counts[is_modified].sum() / frequencies.row_counts.sum())


class DisclosureControl:
    """Suppresses rare values and clips extremes. It is fitted on a whole table, and applies to any shard of it.

    Args:
        frequency_tables: The value counts of each column.
        column_types: The type of each column to protect.
        dtypes: The Arrow type of each column, which a replacement label must fit.
        privacy_config: The threshold k, and whether to suppress and to clip.
    """

    def __init__(
        self,
        frequency_tables: dict[str, FrequencyTable],
        column_types: dict[str, ModeledType],
        dtypes: dict[str, pa.DataType],
        privacy_config: PrivacyConfig,
    ) -> None:
        self._plans: dict[str, _ProtectionPlan] = {}
        self.modified_fractions: dict[str, float] = {}
        """The fraction of each column's cells that are suppressed or clipped."""
        rare_flag_labels = {}
        prevalences = []
        for name, column_type in column_types.items():
            frequencies = frequency_tables[name]
            plan = _build_protection_plan(frequencies, column_type, dtypes[name], privacy_config)
            self._plans[name] = plan
            self.modified_fractions[name] = plan.compute_modified_fraction(frequencies)
            if not isinstance(column_type, FlagType):
                continue
            if label := find_suppressed_flag_label(frequencies, plan.label_replacements):
                rare_flag_labels[name] = label
                prevalences.append(
                    frequencies.row_counts[frequencies.labels.index(label)] / frequencies.row_counts.sum()
                )
        self.rare_flag_sampler = RareFlagSampler(
            rare_labels=rare_flag_labels, mean_prevalence=float(np.mean(prevalences)) if prevalences else 0.0
        )

    def protect_columns(self, columns: ParsedColumns) -> ParsedColumns:
        """Return `columns` with rare labels suppressed and extreme numbers clipped."""
        protected_columns = {}
        for name, column in columns.items():
            numbers, labels = self._plans[name].transform_values(column.distinct_numbers, column.distinct_labels)
            protected_columns[name] = ParsedColumn.from_values(numbers, labels, column.value_indices)
        return protected_columns

    def get_column_bounds(self, name: str) -> ColumnBounds:
        """Return the bounds of the column `name`, which contain no rare value and may be saved."""
        plan = self._plans[name]
        lower_bound, upper_bound = plan.clip_bounds or _UNBOUNDED
        return ColumnBounds(
            lower_bound=lower_bound if math.isfinite(lower_bound) else None,
            upper_bound=upper_bound if math.isfinite(upper_bound) else None,
            has_numeric_values=plan.clip_bounds is not None,
            fallback_value=plan.fallback_value,
        )


def compute_label_replacements(
    frequencies: FrequencyTable, column_type: ModeledType, dtype: pa.DataType, privacy_config: PrivacyConfig
) -> dict[Label, Label | float]:
    """Return the replacement of each label that `DisclosureControl` would suppress in one column.

    Args:
        frequencies: The value counts of the column.
        column_type: The column's type.
        dtype: The Arrow type that a replacement label must fit.
        privacy_config: The threshold k, and whether to suppress and to clip.
    """
    return _build_protection_plan(frequencies, column_type, dtype, privacy_config).label_replacements


def _build_protection_plan(
    frequencies: FrequencyTable, column_type: ModeledType, dtype: pa.DataType, privacy_config: PrivacyConfig
) -> _ProtectionPlan:
    k = privacy_config.k
    clip_bounds: tuple[float, float] | None = _UNBOUNDED
    if len(frequencies.numbers) and privacy_config.clip_extremes:
        clip_bounds = compute_clip_bounds(frequencies, k)
    fallback_value = select_fallback_value(frequencies, clip_bounds, k)
    label_replacements = {}
    if privacy_config.pool_rare:
        label_replacements = suppress_rare_labels(frequencies, column_type, dtype, k, fallback_value)
    return _ProtectionPlan(label_replacements, clip_bounds, fallback_value)
