"""Give a token of its own to each number of a measurement that a constraint names, so that masks can enforce it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np

from scoehr.common.parsed_column import Label, ParsedColumn, ParsedColumns
from scoehr.preprocessing.column_encoder import LOW_PERPLEXITY_THRESHOLD
from scoehr.preprocessing.transforms.base import ColumnTransform
from scoehr.schema.column_types import ModeledType
from scoehr.schema.constraints import AllowedValuesConstraint, Constraint, ForbiddenCombinationConstraint, ParsedTable
from scoehr.schema.constraints.arithmetic import is_numeric_type
from scoehr.schema.parsed_table import CellValue, match_distinct_values


class PointMassTransform(ColumnTransform):
    """Replaces some numbers of a column, such as a dose of 0 or a detection limit, with labels."""

    step: Literal["point_masses"] = "point_masses"
    column: str
    numbers: list[float]

    requires_token: ClassVar[bool] = True
    supports_value_copy: ClassVar[bool] = True

    @property
    def source_columns(self) -> list[str]:
        return [self.column]

    def get_numbers_by_label(self) -> dict[Label, float]:
        # A constraint's number matches any label that denotes it, so the constraint applies to the feature unchanged.
        return {f"{number:.17e}": number for number in self.numbers}

    def get_feature_types(self, column_types: dict[str, ModeledType]) -> dict[str, ModeledType]:
        return {self.column: column_types[self.column]}

    def transform_columns(self, table: ParsedTable) -> ParsedColumns:
        column = table.columns[self.column]
        numbers, labels = column.get_distinct_values()
        for label, number in self.get_numbers_by_label().items():
            for index in np.flatnonzero(numbers == number):
                numbers[index] = np.nan
                labels[index] = label
        return {self.column: ParsedColumn.from_values(numbers, labels, column.value_indices)}

    def inverse_transform_columns(
        self, features: ParsedColumns, table: ParsedTable, rng: np.random.Generator
    ) -> ParsedColumns:
        feature = table.columns[self.column]  # unlike `features`, this includes the repair of order violations
        numbers, labels = feature.get_distinct_values()
        for label, number in self.get_numbers_by_label().items():
            if label in labels:
                numbers[labels.index(label)] = number
        return {self.column: ParsedColumn.from_values(numbers, labels, feature.value_indices)}


def fit_point_mass_transforms(
    table: ParsedTable, constraints: Sequence[Constraint], excluded_columns: set[str]
) -> list[PointMassTransform]:
    """Return a transform for each column whose numbers are not all tokens, and of which a constraint names some.

    Args:
        table: The real rows.
        constraints: The constraints, from which rare values have been dropped.
        excluded_columns: Columns that other transforms replace or must read as numbers.
    """
    values_by_column: dict[str, list[CellValue]] = defaultdict(list)
    for constraint in constraints:
        if isinstance(constraint, AllowedValuesConstraint):
            values_by_column[constraint.column] += [value for case in constraint.cases for value in case.values]
        elif isinstance(constraint, ForbiddenCombinationConstraint) and len(constraint.values) == 2:
            for name, values in constraint.values.items():
                if table.column_types[name].output_head == "score":
                    values_by_column[name] += values
    transforms = []
    for name, values in values_by_column.items():
        numbers = table.columns[name].distinct_numbers
        is_measurement = is_numeric_type(table.column_types[name]) and len(numbers) > LOW_PERPLEXITY_THRESHOLD
        if name in excluded_columns or not is_measurement:
            continue
        if named_numbers := numbers[match_distinct_values(numbers, [], values)].tolist():
            transforms.append(PointMassTransform(column=name, numbers=named_numbers))
    return transforms
