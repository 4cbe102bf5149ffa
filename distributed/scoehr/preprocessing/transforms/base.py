"""The interface of a column transform, the data that transforms are fitted on, and shared helpers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import pyarrow as pa

from scoehr.common.frozen_model import FrozenModel
from scoehr.common.parsed_column import UNKNOWN_LABEL, Label, ParsedColumn, ParsedColumns
from scoehr.config.privacy import PrivacyConfig
from scoehr.schema.column_types import CategoryType, ModeledType
from scoehr.schema.constraints import Constraint, ParsedTable
from scoehr.schema.constraints.base import HAS_NUMBER_LABEL
from scoehr.schema.parsed_table import CellValue
from scoehr.schema.patient_groups import count_patients

_INTERVAL_GRID_SIZE = 4001
"""Enough points for every day of ten years. A longer range includes every month, week and weekday anyway."""


@dataclass(frozen=True)
class FitContext:
    """The real rows that transforms are fitted on: a whole table, or a sample, which only makes k stricter."""

    table: ParsedTable
    patient_ids: np.ndarray | None
    """The patient of each row, or None if every row is a different patient."""
    arrow_schema: pa.Schema
    privacy_config: PrivacyConfig

    @property
    def min_patient_count(self) -> int:
        """The number of distinct patients that a value needs in order to be stored."""
        return self.privacy_config.k if self.privacy_config.pool_rare else 1

    def _count_patients(self, row_mask: np.ndarray) -> int:
        patient_ids = None if self.patient_ids is None else self.patient_ids[row_mask]
        return count_patients(int(row_mask.sum()), patient_ids)

    def is_common_value(self, name: str, value: CellValue) -> bool:
        """Return whether at least `min_patient_count` distinct patients have `value` in the column `name`."""
        return self.is_common_subset(self.table.match_values(name, [value]))

    def is_common_subset(self, row_mask: np.ndarray) -> bool:
        """Return whether `row_mask` selects at least `min_patient_count` distinct patients."""
        return self._count_patients(row_mask) >= self.min_patient_count

    def has_minimum_support(self, row_mask: np.ndarray, multiplier: int = 3) -> bool:
        """Return whether `row_mask` selects more than `multiplier` * (k - 1) distinct patients.

        Clipping alters the k - 1 most extreme patients in each tail, so a smaller subset has too few unaltered values
        for a feature of its own.
        """
        return self._count_patients(row_mask) > multiplier * (self.privacy_config.k - 1)


class ColumnTransform(FrozenModel):
    """Replaces its `source_columns` with model features, and reconstructs them from sampled features."""

    step: str
    """The tag that identifies the subclass in a saved model."""

    requires_clip_bounds: ClassVar[bool] = True
    """Whether the reconstructed columns must be clipped, and may contain `UNKNOWN_LABEL`."""
    precedes_order_repair: ClassVar[bool] = False
    """Whether the transform is inverted before order violations are repaired. Such transforms come first."""
    supports_value_copy: ClassVar[bool] = False
    """Whether a reconstructed value may be overwritten by the value from another visit of the same patient."""
    encodes_code_set: ClassVar[bool] = False
    """Whether each feature represents codes, any of which may be written to any source column."""
    requires_token: ClassVar[bool] = False
    """Whether the model needs the source column's token, to ignore its Gaussianized value in the rows with a label."""
    supports_quantile_conditions: ClassVar[bool] = True
    """Whether a range condition on a source column also bounds the quantile of a Gaussianized feature of that name."""

    @property
    def source_columns(self) -> list[str]:
        """The table columns that this transform replaces."""
        raise NotImplementedError

    @property
    def dependency_columns(self) -> list[str]:
        """Other table columns, which must be reconstructed before `inverse_transform_columns` is called."""
        return []

    @property
    def key_column(self) -> str | None:
        """The column whose value determines the source column through a lookup table, if there is one."""
        return None

    @property
    def features_apply_to_all_rows(self) -> bool:
        """Whether every row is reconstructed from the same features, or from `key_column`.

        Only then does a condition on a source column constrain the features. A feature that only some rows use, such
        as a fallback feature, must stay unconstrained.
        """
        return False

    def get_output_values(self, column_name: str) -> list[Label | float]:
        """Return the values of the source column `column_name` that are stored in the transform, not in an encoder."""
        return []

    def get_numbers_by_label(self) -> dict[Label, float]:
        """Return the number that each of some labels stands for, in the feature that has the source column's name."""
        return {}

    def get_feature_constraints(self) -> Sequence[Constraint]:
        """Return constraints on the features, which are applied as token masks."""
        return []

    def enumerate_numbers(self, intervals: Sequence[tuple[float, float]]) -> np.ndarray | None:
        """Return sorted numbers that represent the source column's values in the closed `intervals`.

        Returns:
            The numbers, or None if no finite set represents the intervals.
        """
        if not np.isfinite(intervals).all():
            return None
        return np.unique(np.rint([np.linspace(lower, upper, _INTERVAL_GRID_SIZE) for lower, upper in intervals]))

    def find_code_labels(self, codes: frozenset[Label]) -> dict[str, frozenset[Label]]:
        """Return the labels of each feature that encode one of `codes`. Required if `encodes_code_set` is true."""
        raise NotImplementedError

    def fill_implied_values(self, columns: ParsedColumns) -> ParsedColumns:
        """Return the source columns in which an observed value of `columns` implies an unobserved one, filled in."""
        return {}

    def get_linear_inputs(self) -> list[tuple[str, float]]:
        """Return the columns that the transform sums, each with the change that increases the result by 1."""
        return []

    def snap_numbers(self, numbers: np.ndarray) -> np.ndarray:
        """Return `numbers`, in seconds for a date, moved to values that the source column can have."""
        return numbers

    def find_violations(self, table: ParsedTable) -> np.ndarray:
        """Return whether each row of `table` contradicts a mapping that the transform stores, shape (row_count,)."""
        return np.zeros(len(table), bool)

    def get_resolution_seconds(self) -> float | None:
        """Return the number of seconds per unit of the source column, or None if it is not encoded as a date."""
        return None

    def get_modified_fractions(self) -> dict[str, float]:
        """Return the fraction of values suppressed by the transform itself, for the source columns that it protects."""
        return {}

    def map_condition_to_key(self, values: ParsedColumn) -> tuple[str, ParsedColumn] | None:
        """Return `key_column` and its values for which the source column is among `values`, or None if unknown."""
        return None

    def get_feature_types(self, column_types: dict[str, ModeledType]) -> dict[str, ModeledType]:
        """Return the name and type of each feature, given the table's `column_types`."""
        raise NotImplementedError

    def transform_columns(self, table: ParsedTable) -> ParsedColumns:
        """Return the features of `table`, with `UNKNOWN_LABEL` where a row does not use or determine a feature."""
        raise NotImplementedError

    def inverse_transform_columns(
        self, features: ParsedColumns, table: ParsedTable, rng: np.random.Generator
    ) -> ParsedColumns:
        """Reconstruct the source columns.

        Args:
            features: The sampled features of all transforms.
            table: The columns that are already reconstructed, which include `dependency_columns`.
            rng: The generator for details that the features do not determine.

        Returns:
            The source columns, with `UNKNOWN_LABEL` where the features are inconsistent. Such a row is resampled.
        """
        raise NotImplementedError


def format_feature_name(column_name: str, component: str) -> str:
    """Return the name of the feature that holds one `component` of the column `column_name`."""
    return f"{column_name} [{component}]"


class ValueIndicatorType(CategoryType):
    """The type of a feature that indicates whether a reconstructed column holds a number, or else which label.

    The feature has the column's own name, so that constraints on missing values still apply to it.
    """

    kind: Literal["state"] = "state"  # type: ignore[assignment]

    def select_rare_label(self, labels: object, dtype: pa.DataType) -> Label:
        return HAS_NUMBER_LABEL


def build_value_indicator(column: ParsedColumn) -> ParsedColumn:
    """Return `column` with every number replaced by `HAS_NUMBER_LABEL`."""
    label_indices = (column.value_indices.astype(np.int64) - len(column.distinct_numbers) + 1).clip(0)
    return ParsedColumn.from_labels([HAS_NUMBER_LABEL, *column.distinct_labels], label_indices)


def apply_value_indicator(indicator: ParsedColumn, numbers: np.ndarray) -> ParsedColumn:
    """Return `numbers` in the rows where `indicator` is `HAS_NUMBER_LABEL`, and the indicator's label elsewhere."""
    has_number = indicator.has_label(HAS_NUMBER_LABEL)
    labels = tuple(UNKNOWN_LABEL if label == HAS_NUMBER_LABEL else label for label in indicator.distinct_labels)
    label_column = ParsedColumn(indicator.distinct_numbers, labels, indicator.value_indices)
    return ParsedColumn.from_numbers(numbers, UNKNOWN_LABEL).replace_rows(~has_number, label_column)
