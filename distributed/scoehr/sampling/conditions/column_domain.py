"""The set of values that a model can generate for a table column. Disclosure control has been applied to all."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from scoehr.common.missing_values import is_boolean_label, is_missing_label, is_truthy_label
from scoehr.common.parsed_column import Label, ParsedColumn
from scoehr.preprocessing.codec import TableCodec
from scoehr.preprocessing.transforms.base import format_feature_name
from scoehr.preprocessing.transforms.expressions import ConditionalExpressionTransform, ExpressionTransform
from scoehr.schema.column_types import CodeListType, CodeType, FlagType, ModeledType, OrderedType
from scoehr.schema.column_types.annotated import get_missing_predicate
from scoehr.schema.constraints.base import EQUALITY_LABEL, HAS_NUMBER_LABEL
from scoehr.schema.parsed_table import match_distinct_values

NUMERIC_PLACEHOLDER_LABELS = (HAS_NUMBER_LABEL, EQUALITY_LABEL)
"""Labels that an inverse transform replaces with a number."""


@dataclass(frozen=True)
class ColumnDomain:
    """The labels and the numeric range that a model can generate for one column."""

    column_type: ModeledType
    labels: list[Label]
    """For a code list column, the individual codes."""
    numeric_bounds: tuple[float, float] | None
    """The minimum and maximum, or None if the column has no numbers."""
    has_unlisted_labels: bool = False
    """Whether `RARE_LABEL` stands for every label outside `labels`, such as the rare results of a concatenation."""

    @classmethod
    def from_codec(cls, codec: TableCodec, column_name: str) -> Self:
        """Collect the domain of `column_name` from the transforms and encoders of `codec`."""
        transform = codec.transform_pipeline.transform_by_column.get(column_name)
        values = transform.get_output_values(column_name) if transform else []
        for feature_name in (column_name, format_feature_name(column_name, "own")):
            if encoder := codec.column_encoders.get(feature_name):
                values += encoder.labels
                values += np.concatenate(encoder.compute_bin_bounds()).tolist()
        numbers_by_label = transform.get_numbers_by_label() if transform else {}
        values = [value if isinstance(value, float) else numbers_by_label.get(value, value) for value in values]
        column_type = codec.table_schema.modeled_columns[column_name]
        bounds = codec.column_bounds.get(column_name)
        is_computed = HAS_NUMBER_LABEL in values or isinstance(transform, ConditionalExpressionTransform)
        if bounds and is_computed and isinstance(column_type, OrderedType):
            values.append(-np.inf if bounds.lower_bound is None else bounds.lower_bound)
            values.append(np.inf if bounds.upper_bound is None else bounds.upper_bound)

        numbers = [value for value in values if isinstance(value, float)]
        labels = [
            value
            for value in dict.fromkeys(values)
            if not isinstance(value, float) and value not in NUMERIC_PLACEHOLDER_LABELS
        ]
        numeric_bounds = (min(numbers), max(numbers)) if numbers else None
        has_unlisted_labels = isinstance(transform, ExpressionTransform) and transform.writes_all_results
        return cls(column_type, labels, numeric_bounds, has_unlisted_labels)

    @property
    def non_missing_labels(self) -> list[Label]:
        return [label for label in self.labels if not self.is_missing(label)]

    def is_missing(self, label: Label) -> bool:
        """Return whether `label` is a missing-value label, or one of the column's sentinel dates."""
        return is_missing_label(label) or get_missing_predicate(self.column_type)(label)

    @property
    def representative_values(self) -> ParsedColumn:
        """A column with one row for each finite bound and each label."""
        numbers = np.unique([bound for bound in self.numeric_bounds or () if np.isfinite(bound)])
        return ParsedColumn(numbers, tuple(self.labels), np.arange(len(numbers) + len(self.labels)))

    def find_matching_labels(self, text: str) -> list[Label]:
        """Return the label that equals `text`, or else the labels with the same numeric or boolean value."""
        if text in self.labels:
            return [text]
        if isinstance(self.column_type, CodeType | CodeListType):  # 250 and 250.00 are different codes
            return []
        if isinstance(self.column_type, FlagType) and is_boolean_label(text):
            return [label for label in self.non_missing_labels if is_truthy_label(label) == is_truthy_label(text)]
        try:
            match_mask = match_distinct_values(np.empty(0), self.labels, [float(text)])
        except ValueError:
            return []
        return [label for label, is_match in zip(self.labels, match_mask, strict=True) if is_match]
