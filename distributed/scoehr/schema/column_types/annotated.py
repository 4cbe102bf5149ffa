"""Settings common to all modeled column types: which labels are missing, and whether the column holds an age."""

from collections.abc import Callable
from typing import Literal, Self

import pyarrow as pa
import pyarrow.compute as pc

from scoehr.common.missing_values import MISSING_PATTERN, is_blank_label, is_missing_label
from scoehr.common.parsed_column import Label, get_value_dtype, is_string_dtype
from scoehr.schema.column_types.base import ModeledType

LabelPredicate = Callable[[Label], bool]
AgeRole = Literal["years", "months", "weeks", "days", "birth"]


class AnnotatedColumnType(ModeledType):
    """Base class of the modeled column types, with the settings that describe the meaning of their values."""

    unknown_is_missing: bool | None = None
    """Whether constraints treat `unknown`, `missing` and spreadsheet errors as missing, in addition to blank labels.

    Inferred as true if the column has such a label. The constraints of a model saved by 0.1.0 were fitted without it.
    """
    age: AgeRole | bool | None = None
    """The role of the column in `privacy.age_cap`: the unit of an age, `birth` for a date or year of birth, or false.

    True means `birth` for a date and `years` otherwise. By default the role is inferred from the column name.
    """

    def is_missing(self, label: Label) -> bool:
        """Return whether constraints treat `label` as a missing value."""
        return is_missing_label(label) if self.unknown_is_missing else is_blank_label(label)

    def detect_unknown_labels(self, column: pa.ChunkedArray) -> Self:
        """Return this type with `unknown_is_missing` set, if it is unset and `column` has such a label."""
        if self.unknown_is_missing is not None or not is_string_dtype(get_value_dtype(column.type)):
            return self
        labels = column.unique().cast(pa.string())
        missing_labels = labels.filter(pc.match_substring_regex(labels, MISSING_PATTERN)).to_pylist()
        if all(map(is_blank_label, missing_labels)):
            return self
        return self.model_copy(update={"unknown_is_missing": True})


def get_missing_predicate(column_type: ModeledType | None) -> LabelPredicate:
    """Return the predicate by which constraints recognize a missing label in a column of `column_type`."""
    return column_type.is_missing if isinstance(column_type, AnnotatedColumnType) else is_missing_label
