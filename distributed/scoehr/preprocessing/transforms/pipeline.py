"""Select the transforms of a table from its constraints, and apply them in topological order."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from scoehr.common.errors import ScoehrError
from scoehr.common.frozen_model import FrozenModel
from scoehr.common.parsed_column import ParsedColumn, ParsedColumns
from scoehr.preprocessing.transforms.base import FitContext
from scoehr.preprocessing.transforms.code_set import CodeSetTransform
from scoehr.preprocessing.transforms.date_anchors import fit_date_transforms
from scoehr.preprocessing.transforms.date_grid import DateGridTransform
from scoehr.preprocessing.transforms.dates import DateTransform
from scoehr.preprocessing.transforms.derived import (
    EqualityIndicatorTransform,
    FormulaTransform,
    LookupTransform,
    OneHotCollapseTransform,
    has_frequent_ties,
)
from scoehr.preprocessing.transforms.expressions import (
    ConditionalExpressionTransform,
    ExpressionTransform,
    fit_expression_transform,
)
from scoehr.preprocessing.transforms.increment import IncrementTransform, fit_increment_transforms
from scoehr.preprocessing.transforms.interval_end import IntervalEndTransform
from scoehr.preprocessing.transforms.point_masses import PointMassTransform, fit_point_mass_transforms
from scoehr.schema.column_types import DateType, ModeledType
from scoehr.schema.constraints import (
    AnyConstraint,
    AnyOfConstraint,
    CodeListConstraint,
    DeterminedByConstraint,
    ElapsedTimeConstraint,
    EqualityConstraint,
    ExpressionConstraint,
    OneHotConstraint,
    OrderConstraint,
    ParsedTable,
    SumConstraint,
    SummaryConstraint,
    get_code_list_constraints,
)
from scoehr.schema.constraints.categorical import requires_code_set_transform

MAX_CODE_FLAG_COUNT = 1_000
"""The total number of flag features, which is divided among a table's code lists."""
_MIN_FLAG_COUNT_PER_LIST = 20

AnyTransform = Annotated[
    FormulaTransform
    | ExpressionTransform
    | ConditionalExpressionTransform
    | PointMassTransform
    | LookupTransform
    | EqualityIndicatorTransform
    | OneHotCollapseTransform
    | DateTransform
    | DateGridTransform
    | CodeSetTransform
    | IncrementTransform
    | IntervalEndTransform,
    Field(discriminator="step"),
]


class TransformPipeline(FrozenModel):
    """The fitted transforms of one table."""

    transforms: list[AnyTransform]
    """In topological order: each comes after the transforms of its dependency columns."""
    unenforced_constraint_indices: list[int]
    """The indices of the schema's constraints that no transform enforces."""

    @classmethod
    def from_constraints(cls, context: FitContext, constraints: Sequence[AnyConstraint]) -> Self:
        """Fit the transforms for the dates and `constraints` of the table in `context`.

        Raises:
            ScoehrError: If two constraints compute the same column, or their dependencies form a cycle.
        """
        transforms: list[AnyTransform] = [*fit_date_transforms(_omit_computed_dates(context, constraints), constraints)]
        flag_counts = _allocate_code_flags(context.table, constraints)
        unenforced_indices = []
        for index, constraint in enumerate(constraints):
            if isinstance(constraint, EqualityConstraint | SumConstraint | ElapsedTimeConstraint):
                transform: AnyTransform = FormulaTransform.from_constraint(constraint, context)
            elif isinstance(constraint, ExpressionConstraint):
                transform = fit_expression_transform(constraint, context)
            elif isinstance(constraint, DeterminedByConstraint | AnyOfConstraint | SummaryConstraint):
                transform = LookupTransform.from_constraint(constraint, context)
            elif isinstance(constraint, OneHotConstraint):
                transform = OneHotCollapseTransform.from_constraint(constraint, context)
            elif isinstance(constraint, CodeListConstraint) and constraint.columns[0] in flag_counts:
                transform = CodeSetTransform.from_constraint(constraint, context, flag_counts[constraint.columns[0]])
            else:
                unenforced_indices.append(index)
                continue
            try:
                transforms = _sort_transforms([*transforms, transform])
            except CycleError:
                raise ScoehrError(
                    f"The rule '{constraint}' computes a column that another rule also computes, or forms a circular "
                    "dependency with another rule. Remove one of them from the schema's `rules`."
                ) from None
        increment_transforms = fit_increment_transforms(context, _get_source_columns(transforms))
        if increment_transforms:
            transforms = _sort_transforms([*transforms, *increment_transforms])
        equality_transforms = _fit_equality_transforms(transforms, context.table, constraints)
        reference_columns = {name for transform in equality_transforms for name in transform.dependency_columns}
        excluded_columns = _get_source_columns([*equality_transforms, *transforms]) | reference_columns
        point_mass_transforms = fit_point_mass_transforms(context.table, constraints, excluded_columns)
        return cls(
            transforms=[*equality_transforms, *point_mass_transforms, *transforms],
            unenforced_constraint_indices=unenforced_indices,
        )

    @property
    def transform_by_column(self) -> dict[str, AnyTransform]:
        """The transform of each table column that has one."""
        return {name: transform for transform in self.transforms for name in transform.source_columns}

    def describe_features(self, column_types: dict[str, ModeledType]) -> dict[str, tuple[str, ModeledType]]:
        """Return the source column and the type of each feature, in model order, given the table's `column_types`.

        Raises:
            ScoehrError: If a table column has the name of a derived feature.
        """
        transform_by_column = self.transform_by_column
        descriptions = {}
        for name, column_type in column_types.items():
            transform = transform_by_column.get(name)
            if transform is None:
                descriptions[name] = (name, column_type)
            elif name == transform.source_columns[0]:
                for feature_name, feature_type in transform.get_feature_types(column_types).items():
                    if feature_name != name and feature_name in column_types:
                        raise ScoehrError(
                            f"Column {feature_name!r} has the same name as a feature derived from column {name!r}. "
                            f"Rename {feature_name!r}."
                        )
                    descriptions[feature_name] = (name, feature_type)
        return descriptions

    def transform_columns(self, table: ParsedTable) -> ParsedColumns:
        """Return the features of `table`. A column without a transform is its own feature."""
        transform_by_column = self.transform_by_column
        features = {name: column for name, column in table.columns.items() if name not in transform_by_column}
        for transform in self.transforms:
            features |= transform.transform_columns(table)
        return features

    def map_condition_to_key(self, name: str, values: ParsedColumn) -> tuple[str, ParsedColumn]:
        """Convert the condition that column `name` has one of `values` to a condition on its lookup key.

        A condition on a column that is not looked up is returned unchanged.
        """
        transform = self.transform_by_column.get(name)
        key_condition = transform.map_condition_to_key(values) if transform else None
        return self.map_condition_to_key(*key_condition) if key_condition else (name, values)

    def find_root_key_column(self, name: str) -> str:
        """Return the column that determines the column `name` through a chain of lookups, or else `name`."""
        transform = self.transform_by_column.get(name)
        return self.find_root_key_column(transform.key_column) if transform and transform.key_column else name


def _get_source_columns(transforms: list[AnyTransform]) -> set[str]:
    return {name for transform in transforms for name in transform.source_columns}


def _omit_computed_dates(context: FitContext, constraints: Sequence[AnyConstraint]) -> FitContext:
    """Return `context` without the date columns that a formula computes, which need no date transform."""
    computed_columns = {constraint.column for constraint in constraints if isinstance(constraint, ExpressionConstraint)}
    column_types = {
        name: column_type
        for name, column_type in context.table.column_types.items()
        if name not in computed_columns or not isinstance(column_type, DateType)
    }
    return replace(context, table=replace(context.table, column_types=column_types))


def _sort_transforms(transforms: list[AnyTransform]) -> list[AnyTransform]:
    """Sort topologically. Raise `CycleError` for a cycle, or if two transforms have the same source column."""
    index_by_column = {name: index for index, transform in enumerate(transforms) for name in transform.source_columns}
    if len(index_by_column) < sum(len(transform.source_columns) for transform in transforms):
        raise CycleError
    dependencies = {
        index: [index_by_column[name] for name in transform.dependency_columns if name in index_by_column]
        for index, transform in enumerate(transforms)
    }
    return [transforms[index] for index in TopologicalSorter(dependencies).static_order()]


def _fit_equality_transforms(
    transforms: list[AnyTransform], table: ParsedTable, constraints: Sequence[AnyConstraint]
) -> list[AnyTransform]:
    """Return an equality transform for each order constraint with frequent ties.

    Equality transforms depend on none of `transforms`. They come first, so that order violations can be repaired
    before any derived column is computed.
    """
    transformed_columns = _get_source_columns(transforms)
    equality_transforms: list[AnyTransform] = []
    for constraint in constraints:
        if (
            isinstance(constraint, OrderConstraint)
            and transformed_columns.isdisjoint(constraint.columns)
            and has_frequent_ties(table, *constraint.columns)
        ):
            for reference_column, column in (constraint.columns, constraint.columns[::-1]):
                if table.column_types[column].output_head != "score":
                    continue
                transform = EqualityIndicatorTransform(column=column, reference_column=reference_column)
                with suppress(CycleError):
                    equality_transforms = _sort_transforms([*equality_transforms, transform])
                    break
    return equality_transforms


def _allocate_code_flags(table: ParsedTable, constraints: Sequence[AnyConstraint]) -> dict[str, int]:
    """Return the maximum flag count of each code list that is encoded as a set, keyed by the list's first column."""
    code_lists = [
        constraint.columns
        for constraint in get_code_list_constraints(constraints)
        if requires_code_set_transform(constraint, table)
    ]
    weights = np.sqrt([1 + len(table.get_code_entries(columns).row_indices) for columns in code_lists])
    return {
        columns[0]: max(_MIN_FLAG_COUNT_PER_LIST, int(MAX_CODE_FLAG_COUNT * weight / weights.sum()))
        for columns, weight in zip(code_lists, weights, strict=True)
    }
