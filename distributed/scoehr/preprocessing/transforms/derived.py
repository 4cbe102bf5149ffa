"""Transforms for columns that other columns determine. They are removed from the model and computed after sampling."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from scoehr.common.missing_values import is_false_label, is_missing_label, is_truthy_label
from scoehr.common.parsed_column import UNKNOWN_LABEL, Label, ParsedColumn, ParsedColumns
from scoehr.preprocessing.column_encoder import ColumnEncoder
from scoehr.preprocessing.transforms.base import (
    ColumnTransform,
    FitContext,
    ValueIndicatorType,
    apply_value_indicator,
    build_value_indicator,
    format_feature_name,
)
from scoehr.schema.column_types import CategoryType, ModeledType
from scoehr.schema.constraints import (
    AnyOfConstraint,
    DeterminedByConstraint,
    ElapsedTimeConstraint,
    EqualityConstraint,
    FormulaConstraint,
    FunctionalDependencyConstraint,
    LookupTable,
    OneHotConstraint,
    ParsedTable,
    SumConstraint,
    SummaryConstraint,
)
from scoehr.schema.constraints.arithmetic import SECONDS_PER_UNIT
from scoehr.schema.constraints.base import EQUALITY_LABEL
from scoehr.schema.parsed_table import SECONDS_PER_DAY, is_elementwise_equal
from scoehr.schema.patient_groups import count_distinct_patients

_MIN_TIE_COUNT = 20
_MIN_TIE_FRACTION = 0.1
_MIN_TIE_LIFT = 3
"""The minimum ratio of observed ties to the ties between unrelated rows."""
_MEAN_SECONDS_PER_YEAR = 365.25 * SECONDS_PER_DAY


class DerivedColumnTransform(ColumnTransform):
    """Reconstructs the column of a constraint from the constraint's other columns."""

    constraint: FormulaConstraint | FunctionalDependencyConstraint

    @property
    def source_columns(self) -> list[str]:
        return [self.constraint.column]

    @property
    def dependency_columns(self) -> list[str]:
        return self.constraint.column_names[1:]

    @property
    def _fallback_feature_name(self) -> str:
        return format_feature_name(self.constraint.column, "own")


class FormulaTransform(DerivedColumnTransform):
    """Computes a column from a formula, or takes it from a fallback feature where the formula's inputs are missing."""

    step: Literal["calculated"] = "calculated"
    constraint: Annotated[EqualityConstraint | SumConstraint | ElapsedTimeConstraint, Field(discriminator="rule")]
    has_fallback_feature: bool

    @classmethod
    def from_constraint(
        cls, constraint: EqualityConstraint | SumConstraint | ElapsedTimeConstraint, context: FitContext
    ) -> Self:
        """Fit the transform that enforces `constraint` on the rows of `context`."""
        lacks_inputs = np.isnan(constraint.compute_expected_values(context.table))
        has_number = ~np.isnan(context.table.get_numbers(constraint.column))
        return cls(constraint=constraint, has_fallback_feature=context.has_minimum_support(lacks_inputs & has_number))

    def get_linear_inputs(self) -> list[tuple[str, float]]:
        constraint = self.constraint
        if not isinstance(constraint, ElapsedTimeConstraint):
            return [(name, 1) for name in self.dependency_columns]
        unit_seconds = SECONDS_PER_UNIT.get(constraint.unit, _MEAN_SECONDS_PER_YEAR)
        end_inputs = [(constraint.end, unit_seconds)] if constraint.end else []
        return [*end_inputs, (constraint.start, -unit_seconds)]

    def get_feature_types(self, column_types: dict[str, ModeledType]) -> dict[str, ModeledType]:
        name = self.constraint.column
        feature_types: dict[str, ModeledType] = {name: ValueIndicatorType()}
        if self.has_fallback_feature:
            feature_types[self._fallback_feature_name] = column_types[name]
        return feature_types

    def transform_columns(self, table: ParsedTable) -> ParsedColumns:
        name = self.constraint.column
        features = {name: build_value_indicator(table.columns[name])}
        if self.has_fallback_feature:
            lacks_inputs = np.isnan(self.constraint.compute_expected_values(table))
            fallback_values = np.where(lacks_inputs, table.get_numbers(name), np.nan)
            features[self._fallback_feature_name] = ParsedColumn.from_numbers(fallback_values, UNKNOWN_LABEL)
        return features

    def inverse_transform_columns(
        self, features: ParsedColumns, table: ParsedTable, rng: np.random.Generator
    ) -> ParsedColumns:
        name = self.constraint.column
        values = self.constraint.compute_expected_values(table)
        if self.has_fallback_feature:
            values = np.where(np.isnan(values), features[self._fallback_feature_name].to_numbers(), values)
        return {name: apply_value_indicator(features[name], values)}


class LookupTransform(DerivedColumnTransform):
    """Takes a column from a lookup table, or from a fallback feature for keys that are too rare to store."""

    step: Literal["looked_up"] = "looked_up"
    constraint: Annotated[DeterminedByConstraint | AnyOfConstraint | SummaryConstraint, Field(discriminator="rule")]
    lookup_table: LookupTable
    has_fallback_feature: bool

    @classmethod
    def from_constraint(
        cls, constraint: DeterminedByConstraint | AnyOfConstraint | SummaryConstraint, context: FitContext
    ) -> Self:
        """Fit the transform that enforces `constraint` on the rows of `context`."""
        keys = constraint.compute_key(context.table)
        lookup_table = LookupTable.fit_mapping(
            keys, context.table.columns[constraint.column], context.patient_ids, context.min_patient_count
        )
        is_unmapped = lookup_table.map_keys(keys).has_label(UNKNOWN_LABEL)
        return cls(
            constraint=constraint,
            lookup_table=lookup_table,
            has_fallback_feature=context.has_minimum_support(is_unmapped),
        )

    @property
    def key_column(self) -> str | None:
        return self.constraint.by if isinstance(self.constraint, DeterminedByConstraint) else None

    @property
    def features_apply_to_all_rows(self) -> bool:
        return not self.has_fallback_feature

    def get_output_values(self, column_name: str) -> list[Label | float]:
        return list(self.lookup_table.output_values)

    def enumerate_numbers(self, intervals: Sequence[tuple[float, float]]) -> np.ndarray:
        numbers = [value for value in self.lookup_table.output_values if isinstance(value, float)]
        return np.unique([number for lower, upper in intervals for number in numbers if lower <= number <= upper])

    def find_violations(self, table: ParsedTable) -> np.ndarray:
        expected = self.lookup_table.map_keys(self.constraint.compute_key(table))
        actual = table.columns[self.constraint.column]
        return ~expected.has_label(UNKNOWN_LABEL) & ~is_elementwise_equal(expected, actual)

    def map_condition_to_key(self, values: ParsedColumn) -> tuple[str, ParsedColumn] | None:
        if not isinstance(self.constraint, DeterminedByConstraint) or self.constraint.part:
            return None
        keys = self.lookup_table.find_keys_for_values(values)
        return (self.constraint.by, keys) if len(keys) else None

    def get_feature_types(self, column_types: dict[str, ModeledType]) -> dict[str, ModeledType]:
        if not self.has_fallback_feature:
            return {}
        return {self._fallback_feature_name: column_types[self.constraint.column]}

    def transform_columns(self, table: ParsedTable) -> ParsedColumns:
        if not self.has_fallback_feature:
            return {}
        is_mapped = ~self.lookup_table.map_keys(self.constraint.compute_key(table)).has_label(UNKNOWN_LABEL)
        column = table.columns[self.constraint.column]
        return {self._fallback_feature_name: column.replace_rows(is_mapped, UNKNOWN_LABEL)}

    def inverse_transform_columns(
        self, features: ParsedColumns, table: ParsedTable, rng: np.random.Generator
    ) -> ParsedColumns:
        column = self.lookup_table.map_keys(self.constraint.compute_key(table))
        if self.has_fallback_feature:
            column = column.replace_rows(column.has_label(UNKNOWN_LABEL), features[self._fallback_feature_name])
        return {self.constraint.column: column}


class EqualityIndicatorTransform(ColumnTransform):
    """Adds a token for exact equality with another measurement, which two continuous outputs would never produce."""

    step: Literal["tied"] = "tied"
    column: str
    reference_column: str

    precedes_order_repair: ClassVar[bool] = True
    supports_value_copy: ClassVar[bool] = True
    supports_quantile_conditions: ClassVar[bool] = False

    @property
    def source_columns(self) -> list[str]:
        return [self.column]

    @property
    def dependency_columns(self) -> list[str]:
        return [self.reference_column]

    def get_feature_types(self, column_types: dict[str, ModeledType]) -> dict[str, ModeledType]:
        return {self.column: column_types[self.column]}

    def transform_columns(self, table: ParsedTable) -> ParsedColumns:
        is_equal = table.get_numbers(self.column) == table.get_numbers(self.reference_column)
        return {self.column: table.columns[self.column].replace_rows(is_equal, EQUALITY_LABEL)}

    def inverse_transform_columns(
        self, features: ParsedColumns, table: ParsedTable, rng: np.random.Generator
    ) -> ParsedColumns:
        feature = features[self.column]
        labels = tuple(UNKNOWN_LABEL if label == EQUALITY_LABEL else label for label in feature.distinct_labels)
        column = ParsedColumn(feature.distinct_numbers, labels, feature.value_indices)
        reference_values = ParsedColumn.from_numbers(table.get_numbers(self.reference_column), UNKNOWN_LABEL)
        return {self.column: column.replace_rows(feature.has_label(EQUALITY_LABEL), reference_values)}


class OneHotCollapseTransform(ColumnTransform):
    """Collapses a one-hot group of flags to one categorical feature."""

    step: Literal["chosen"] = "chosen"
    columns: list[str]
    flag_labels: list[tuple[Label, Label, Label]]
    """Each flag's labels for true, false and missing."""

    requires_clip_bounds: ClassVar[bool] = False

    @classmethod
    def from_constraint(cls, constraint: OneHotConstraint, context: FitContext) -> Self:
        """Fit the transform that enforces `constraint` on the rows of `context`."""
        flag_labels = []
        for name in constraint.columns:
            column = context.table.columns[name]
            labels = column.distinct_labels
            patient_counts = count_distinct_patients(column.value_indices, context.patient_ids, len(labels))
            descending_indices = np.argsort(-patient_counts, kind="stable")
            observed_labels = [labels[index] for index in descending_indices if patient_counts[index]]
            common_labels = observed_labels[: np.count_nonzero(patient_counts >= context.min_patient_count)]
            missing_label = next(filter(is_missing_label, common_labels), None)
            false_label = next(filter(is_false_label, observed_labels), missing_label)
            true_label = next(filter(is_truthy_label, observed_labels), false_label)
            flag_labels.append((true_label, false_label, missing_label))
        return cls(columns=constraint.columns, flag_labels=flag_labels)

    @property
    def source_columns(self) -> list[str]:
        return self.columns

    @property
    def _feature_name(self) -> str:
        return format_feature_name(self.columns[0], "one-hot group")

    @property
    def _category_labels(self) -> list[Label]:
        """One label per flag, followed by those for no flag set, all flags missing, and unknown."""
        return [*(f"set {name}" for name in self.columns), "none set", None, UNKNOWN_LABEL]

    @property
    def features_apply_to_all_rows(self) -> bool:
        return True

    def get_output_values(self, column_name: str) -> list[Label | float]:
        return list(self.flag_labels[self.columns.index(column_name)])

    def get_feature_types(self, column_types: dict[str, ModeledType]) -> dict[str, ModeledType]:
        return {self._feature_name: CategoryType()}

    def decode_token_values(self, encoders: dict[str, ColumnEncoder]) -> dict[str, tuple[str, ParsedColumn]]:
        """Return, for each flag, the group's feature and the flag's value for each token of its entry in `encoders`."""
        labels = encoders[self._feature_name].labels
        features = {self._feature_name: ParsedColumn.from_labels(labels, np.arange(len(labels)))}
        flags = self.inverse_transform_columns(features, ParsedTable(features, {}), np.random.default_rng(0))
        return {name: (self._feature_name, flag) for name, flag in flags.items()}

    def transform_columns(self, table: ParsedTable) -> ParsedColumns:
        is_set = np.array([table.is_truthy(name) for name in self.columns])
        has_unknown = np.any([table.columns[name].has_label(UNKNOWN_LABEL) for name in self.columns], axis=0)
        has_value = np.any([table.is_present(name) for name in self.columns], axis=0)
        set_counts = is_set.sum(0)
        none_set_index, missing_index, unknown_index = range(len(self.columns), len(self.columns) + 3)
        category_indices = np.select(
            [set_counts == 1, has_unknown | (set_counts > 1), has_value],
            [is_set.argmax(0), unknown_index, none_set_index],
            missing_index,
        )
        return {self._feature_name: ParsedColumn.from_labels(self._category_labels, category_indices)}

    def inverse_transform_columns(
        self, features: ParsedColumns, table: ParsedTable, rng: np.random.Generator
    ) -> ParsedColumns:
        feature = features[self._feature_name]
        category_labels = self._category_labels
        none_set_index = len(self.columns)
        index_by_label = {label: index for index, label in enumerate(category_labels)}
        label_indices = np.array([index_by_label.get(label, -1) for label in feature.distinct_labels])
        category_indices = label_indices[feature.value_indices]
        # Suppression has pooled the flags that too few patients have. The pooled label decodes to any one of them.
        rare_flag_indices = [
            index
            for index, (true_label, false_label, _) in enumerate(self.flag_labels)
            if true_label != false_label and category_labels[index] not in feature.distinct_labels
        ]
        is_pooled = category_indices < 0
        category_indices[is_pooled] = rng.choice(rare_flag_indices or [none_set_index], is_pooled.sum())
        false_or_missing = np.where(category_indices > none_set_index, 2, 1)
        return {
            name: ParsedColumn.from_labels(labels, np.where(category_indices == index, 0, false_or_missing))
            for index, (name, labels) in enumerate(zip(self.columns, self.flag_labels, strict=True))
        }


def has_frequent_ties(table: ParsedTable, first_name: str, second_name: str) -> bool:
    """Return whether the columns `first_name` and `second_name` of `table` are often exactly equal.

    They must be equal in a tenth of the rows that have both numbers, and far more often than in unrelated rows.
    """
    row_indices = np.flatnonzero(~np.isnan(table.get_numbers(first_name) + table.get_numbers(second_name)))
    shifted_indices = np.roll(row_indices, len(row_indices) // 2)
    first_values = table.columns[first_name].take_rows(row_indices)
    second_column = table.columns[second_name]
    tie_count = is_elementwise_equal(first_values, second_column.take_rows(row_indices)).sum()
    baseline_count = is_elementwise_equal(first_values, second_column.take_rows(shifted_indices)).sum()
    return bool(tie_count >= max(_MIN_TIE_FRACTION * len(row_indices), _MIN_TIE_LIFT * baseline_count, _MIN_TIE_COUNT))
