"""Transforms for the columns that a `formula` rule computes."""

from collections.abc import Sequence
from typing import ClassVar, Literal, Self

import numpy as np
import pandas as pd

from scoehr.common.parsed_column import (
    RARE_LABEL,
    UNKNOWN_LABEL,
    Label,
    ParsedColumn,
    ParsedColumns,
    get_value_dtype,
    is_string_dtype,
)
from scoehr.preprocessing.transforms.base import FitContext, ValueIndicatorType, build_value_indicator
from scoehr.preprocessing.transforms.derived import DerivedColumnTransform
from scoehr.schema.column_types import CategoryType, ModeledType
from scoehr.schema.constraints import Constraint, ExpressionConstraint, ParsedTable
from scoehr.schema.constraints.arithmetic import is_numeric_type
from scoehr.schema.constraints.base import EQUALITY_LABEL, HAS_NUMBER_LABEL
from scoehr.schema.constraints.formulas.evaluation import is_text_array, read_column_numbers
from scoehr.schema.constraints.formulas.syntax import list_referenced_columns
from scoehr.schema.patient_groups import count_distinct_patients


class ExpressionTransform(DerivedColumnTransform):
    """Computes a column from a formula, or takes it from a fallback feature where the formula is undefined.

    The feature with the column's name indicates whether the column has a value, or else which missing label.
    """

    step: Literal["expression"] = "expression"
    constraint: ExpressionConstraint
    has_fallback_feature: bool
    is_always_computed: bool
    """Whether the column has a value wherever the formula has one, regardless of the indicator."""
    undefined_label: Label = UNKNOWN_LABEL
    """The missing label of the rows without a result or a fallback. If it is `UNKNOWN_LABEL`, they are resampled."""
    output_labels: list[Label] | None = None
    """For a category, the labels that enough patients have. It is None for numbers and dates."""
    pooled_label: Label = UNKNOWN_LABEL
    """The label of a result outside `output_labels`. If it is `UNKNOWN_LABEL`, the row is resampled."""
    is_step_function: bool = False
    """Whether the column is a category of the intervals of one numeric column."""
    writes_all_results: bool = False
    """Whether a result outside `output_labels` is written unchanged, because it only joins the row's other cells.
    `pooled_label` then stands for all such results in a condition."""

    @classmethod
    def from_constraint(cls, constraint: ExpressionConstraint, context: FitContext) -> Self:
        """Fit the transform that enforces `constraint` on the rows of `context`."""
        table = context.table
        is_defined = ~pd.isna(constraint.compute_results(table))
        has_value = _find_rows_with_value(table, constraint.column)
        transform = cls(
            constraint=constraint,
            has_fallback_feature=context.has_minimum_support(has_value & ~is_defined),
            is_always_computed=not context.is_common_subset(is_defined & ~has_value),
            undefined_label=_find_modal_label(context, constraint.column, ~is_defined & ~has_value),
        )
        column_type = table.column_types[constraint.column]
        if not isinstance(column_type, CategoryType):
            return transform
        column = table.columns[constraint.column]
        patient_ids = None if context.patient_ids is None else context.patient_ids[has_value]
        patient_counts = count_distinct_patients(
            column.value_indices[has_value], patient_ids, len(column.distinct_labels)
        )
        is_common = patient_counts >= context.min_patient_count
        labels = [column.distinct_labels[index] for index in np.flatnonzero(is_common)]
        dtype = context.arrow_schema.field(constraint.column).type
        if constraint.is_concatenation and column_type.kind == "category" and is_string_dtype(get_value_dtype(dtype)):
            return transform.model_copy(
                update={"output_labels": labels, "pooled_label": RARE_LABEL, "writes_all_results": True}
            )
        pooled_label: Label = UNKNOWN_LABEL
        if context.is_common_subset(has_value & ~is_common[column.value_indices]):
            pooled_label = column_type.select_rare_label(column.distinct_labels, dtype)
        input_types = [table.column_types[name] for name in transform.dependency_columns]
        is_step_function = len(input_types) == 1 and is_numeric_type(input_types[0])
        return transform.model_copy(
            update={"output_labels": labels, "pooled_label": pooled_label, "is_step_function": is_step_function}
        )

    @property
    def key_column(self) -> str | None:
        return self.dependency_columns[0] if self.is_step_function else None

    @property
    def features_apply_to_all_rows(self) -> bool:
        return self.is_step_function and self.is_always_computed and not self.has_fallback_feature

    def get_output_values(self, column_name: str) -> list[Label | float]:
        return [label for label in [*(self.output_labels or ()), self.pooled_label] if label != UNKNOWN_LABEL]

    def get_feature_types(self, column_types: dict[str, ModeledType]) -> dict[str, ModeledType]:
        name = self.constraint.column
        feature_types: dict[str, ModeledType] = {name: ValueIndicatorType()}
        if self.has_fallback_feature:
            feature_types[self._fallback_feature_name] = column_types[name]
        return feature_types

    def transform_columns(self, table: ParsedTable) -> ParsedColumns:
        name = self.constraint.column
        column = table.columns[name]
        has_value = _find_rows_with_value(table, name)
        if self.output_labels is None:
            features = {name: build_value_indicator(column)}
        else:
            label_indices = np.where(has_value, len(column.distinct_labels), column.value_indices.astype(np.int64))
            features = {name: ParsedColumn.from_labels([*column.distinct_labels, HAS_NUMBER_LABEL], label_indices)}
        if self.has_fallback_feature:
            uses_fallback = has_value & pd.isna(self.constraint.compute_results(table))
            features[self._fallback_feature_name] = column.replace_rows(~uses_fallback, UNKNOWN_LABEL)
        return features

    def compute_column(self, table: ParsedTable) -> ParsedColumn:
        """Return the formula's result in each row of `table`, or `UNKNOWN_LABEL` where it has no releasable one."""
        if self.output_labels is None:
            return ParsedColumn.from_numbers(self.constraint.compute_expected_values(table), UNKNOWN_LABEL)
        results = self.constraint.compute_results(table)
        keys: Sequence[object] = self.output_labels
        if not is_text_array(results):
            label_column = ParsedColumn.from_labels(self.output_labels, np.arange(len(self.output_labels)))
            label_table = ParsedTable({self.constraint.column: label_column}, table.column_types)
            keys = read_column_numbers(label_table, self.constraint.column).tolist()
            results = results.round(self.constraint.decimals if self.constraint.decimals is not None else 9)
        label_by_result = dict(zip(keys, self.output_labels, strict=True))
        result_indices, distinct_results = pd.factorize(results)  # an undefined result has the index -1
        labels = [
            result if self.writes_all_results else label_by_result.get(result, self.pooled_label)
            for result in distinct_results
        ]
        return ParsedColumn.from_labels([*labels, UNKNOWN_LABEL], result_indices)

    def inverse_transform_columns(
        self, features: ParsedColumns, table: ParsedTable, rng: np.random.Generator
    ) -> ParsedColumns:
        indicator = features[self.constraint.column]
        column = self.compute_column(table)
        is_undefined = column.has_label(UNKNOWN_LABEL)
        if self.has_fallback_feature:
            column = column.replace_rows(is_undefined, features[self._fallback_feature_name])
        else:
            column = column.replace_rows(is_undefined, self.undefined_label)
        is_missing = ~indicator.has_label(HAS_NUMBER_LABEL)
        if self.is_always_computed:
            is_missing &= is_undefined
        missing_values = _replace_label(indicator, HAS_NUMBER_LABEL, UNKNOWN_LABEL)
        return {self.constraint.column: column.replace_rows(is_missing, missing_values)}


class _ConditionTokenConstraint(Constraint):
    """The feature of a conditional formula has `EQUALITY_LABEL` only where the condition holds, and no number there."""

    rule: str = "condition_token"
    expression: ExpressionConstraint

    @property
    def column_names(self) -> list[str]:
        return [self.expression.column, *list_referenced_columns(self.expression.when or "1")]

    def find_violations(self, table: ParsedTable) -> np.ndarray:
        feature = table.columns[self.expression.column]
        has_number = ~np.isnan(feature.to_numbers())
        return np.where(self.expression.match_condition(table), has_number, feature.has_label(EQUALITY_LABEL))

    def to_pairwise_constraints(self) -> Sequence[Constraint]:
        return [self]


class ConditionalExpressionTransform(DerivedColumnTransform):
    """Keeps a numeric column as a feature, with a token in the rows in which a conditional formula computes it."""

    step: Literal["conditional_expression"] = "conditional_expression"
    constraint: ExpressionConstraint
    has_token_mask: bool
    """Whether the condition reads one column, whose token then determines where the feature has `EQUALITY_LABEL`."""

    requires_token: ClassVar[bool] = True
    supports_quantile_conditions: ClassVar[bool] = False

    def get_feature_constraints(self) -> Sequence[Constraint]:
        return [_ConditionTokenConstraint(expression=self.constraint)] if self.has_token_mask else []

    def get_feature_types(self, column_types: dict[str, ModeledType]) -> dict[str, ModeledType]:
        return {self.constraint.column: column_types[self.constraint.column]}

    def transform_columns(self, table: ParsedTable) -> ParsedColumns:
        name = self.constraint.column
        has_number = _find_rows_with_value(table, name)
        is_computed = has_number & ~np.isnan(self.constraint.compute_results(table))
        # In a partially observed row, the part that is observed implies the token.
        for other in self.dependency_columns:
            is_partial = has_number & table.columns[other].has_label(UNKNOWN_LABEL)
            if is_partial.any():
                results = self.constraint.model_copy(update={"when": None}).compute_expected_values(table)
                is_computed |= is_partial & (
                    self.constraint.match_condition(table) | (results == table.get_numbers(name))
                )
        return {name: table.columns[name].replace_rows(is_computed, EQUALITY_LABEL)}

    def inverse_transform_columns(
        self, features: ParsedColumns, table: ParsedTable, rng: np.random.Generator
    ) -> ParsedColumns:
        name = self.constraint.column
        feature = table.columns[name]  # unlike `features`, this includes the repair of order violations
        results = self.constraint.compute_expected_values(table)
        has_value = feature.has_label(EQUALITY_LABEL) | ~np.isnan(feature.to_numbers())
        column = _replace_label(feature, EQUALITY_LABEL, UNKNOWN_LABEL)
        return {name: column.replace_rows(has_value & ~np.isnan(results), ParsedColumn.from_numbers(results))}


def fit_expression_transform(
    constraint: ExpressionConstraint, context: FitContext
) -> ExpressionTransform | ConditionalExpressionTransform:
    """Fit the transform that enforces `constraint` on the rows of `context`."""
    table = context.table
    if constraint.when is None or not is_numeric_type(table.column_types[constraint.column]):
        return ExpressionTransform.from_constraint(constraint, context)
    condition_columns = list_referenced_columns(constraint.when)
    is_undefined = constraint.match_condition(table) & np.isnan(constraint.compute_results(table))
    has_token_mask = (
        len(condition_columns) == 1
        and isinstance(table.column_types[condition_columns[0]], CategoryType)
        and not context.is_common_subset(is_undefined & _find_rows_with_value(table, constraint.column))
    )
    return ConditionalExpressionTransform(constraint=constraint, has_token_mask=has_token_mask)


def _find_rows_with_value(table: ParsedTable, name: str) -> np.ndarray:
    """Return the mask of the rows in which column `name` has a number or, for a category, a non-missing label."""
    if isinstance(table.column_types[name], CategoryType):
        return table.is_present(name)
    return table.columns[name].value_indices < len(table.columns[name].distinct_numbers)


def _find_modal_label(context: FitContext, name: str, row_mask: np.ndarray) -> Label:
    """Return the most frequent label of column `name` in `row_mask`, or `UNKNOWN_LABEL` if too few patients have it."""
    column = context.table.columns[name]
    value_index = int(np.bincount(column.value_indices[row_mask], minlength=1).argmax())
    if not row_mask.any() or not context.is_common_subset(row_mask & (column.value_indices == value_index)):
        return UNKNOWN_LABEL
    return column.distinct_labels[value_index - len(column.distinct_numbers)]


def _replace_label(column: ParsedColumn, old_label: Label, new_label: Label) -> ParsedColumn:
    numbers, labels = column.get_distinct_values()
    new_labels = [new_label if label == old_label else label for label in labels]
    return ParsedColumn.from_values(numbers, new_labels, column.value_indices)
