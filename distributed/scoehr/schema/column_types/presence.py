"""The column type that models only the missingness of an identifier or text column."""

from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from scoehr.common.missing_values import PLACEHOLDER_PATTERN
from scoehr.common.number_parsing import coerce_to_floats
from scoehr.common.parsed_column import Label, ParsedColumn, factorize_column, get_value_dtype, is_string_dtype
from scoehr.schema.column_types.categorical import CategoryType
from scoehr.schema.column_types.unmodeled import IdentifierType, TextType

PRESENT_LABEL = "(present)"


class PresenceType(CategoryType):
    """The missingness indicator of an identifier or text column that has missing values.

    Each cell is parsed to `(present)` or keeps its missing-value label, so the model never reads a real value. This
    type is internal: it occurs only in a codec's schema, where it replaces the type in `withheld`.
    """

    kind: Literal["presence"] = "presence"  # type: ignore[assignment]
    withheld: Annotated[IdentifierType | TextType, Field(discriminator="kind")]
    """The original type of the column, which generates the cells that are present."""
    per_patient: bool = False
    """Whether all the cells that are present in one patient's rows have the same value."""
    sentinels: list[int] = []  # noqa: RUF012 (pydantic copies defaults)
    """Numbers, such as 0 or -1, that encode a missing identifier."""

    def parse_column(self, column: pa.ChunkedArray) -> ParsedColumn:
        values, value_indices = factorize_column(column)
        is_missing = values.is_null()
        missing_labels = pa.nulls(len(values), pa.string())
        if is_string_dtype(values.type):
            is_missing = pc.match_substring_regex(values, PLACEHOLDER_PATTERN).fill_null(True)
            missing_labels = values.cast(pa.string())
        if self.sentinels:
            is_sentinel = np.isin(coerce_to_floats(values), self.sentinels)
            is_missing = pc.or_(is_missing, pa.array(is_sentinel))
            missing_labels = values.cast(pa.string())
        presence_labels = pc.if_else(is_missing, missing_labels, PRESENT_LABEL)
        # Sort the labels, because the order of `values` would disclose where the identifiers sort among them.
        labels, label_indices = factorize_column(pa.chunked_array([presence_labels]))
        return ParsedColumn.from_labels(labels.to_pylist(), label_indices[value_indices])

    def select_rare_label(self, labels: object, dtype: pa.DataType) -> Label:
        return None

    def mask_values(self, values: pa.Array, presence: ParsedColumn) -> pa.Array:
        """Return `values` where `presence` is `PRESENT_LABEL`, and its missing-value label in the other rows."""
        dtype = get_value_dtype(values.type)
        missing_values = pa.nulls(len(presence), dtype)
        if is_string_dtype(dtype) or self.sentinels:
            labels = pa.array(
                [None if label == PRESENT_LABEL else label for label in presence.distinct_labels], pa.string()
            )
            missing_values = labels.cast(dtype).take(presence.value_indices.astype(np.int64))
        return pc.if_else(presence.has_label(PRESENT_LABEL), values.cast(dtype), missing_values).cast(values.type)
