"""The column type for categories whose labels could identify people, such as the names of surgeons."""

import re
from typing import Literal, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from pydantic import PrivateAttr

from scoehr.common.errors import ScoehrError
from scoehr.common.formatting import split_tokens
from scoehr.common.missing_values import is_placeholder_label
from scoehr.common.parsed_column import (
    RARE_LABEL,
    Label,
    ParsedColumn,
    factorize_column,
    get_value_dtype,
    is_string_dtype,
)
from scoehr.schema.column_types.categorical import CategoryType

_MAX_RANK_DIGIT_COUNT = 4


def is_pseudonym_label(label: str, column_name: str) -> bool:
    """Return whether `label` is a pseudonym: the tokens of `column_name`, followed by a number."""
    tokens = split_tokens(label)
    if len(tokens) < 2:
        return False
    rank = tokens[-1]
    return rank.isdigit() and len(rank) <= _MAX_RANK_DIGIT_COUNT and tokens[:-1] == split_tokens(column_name)


class PseudonymType(CategoryType):
    """A string category whose labels are replaced by pseudonyms before the model learns its distribution.

    A pseudonym is the column name followed by the label's frequency rank, such as `surgeon 03`. Missing-value labels
    are kept. The mapping from real labels is never saved.
    """

    kind: Literal["pseudonym"] = "pseudonym"  # type: ignore[assignment]

    # The real labels exist only in memory. A type loaded from a file has no mapping, and parses labels unchanged.
    _column_name: str = PrivateAttr("")
    _pseudonyms: dict[str, str] | None = PrivateAttr(None)

    def assign_pseudonyms(self, column_name: str, column: pa.ChunkedArray) -> Self:
        """Return a copy that maps each label of `column` to a pseudonym based on `column_name`.

        Pseudonyms from earlier calls are kept.

        Raises:
            ScoehrError: If `column` does not have a string type.
        """
        if not is_string_dtype(get_value_dtype(column.type)) and not pa.types.is_null(column.type):
            raise ScoehrError(f"only a text column can be a pseudonym, and its type is {column.type}")
        values, value_indices = factorize_column(column)
        labels = np.array(values.fill_null("").to_pylist(), object)
        row_counts = np.bincount(value_indices, minlength=len(labels))
        # Break ties by hash, because alphabetical order would leak information about the names.
        frequency_order = np.lexsort([pd.util.hash_array(labels), -row_counts])
        column_type = self.model_copy()
        column_type._column_name = column_name
        pseudonyms = dict(self._pseudonyms or {})
        for label in labels[frequency_order]:
            if not column_type._is_non_identifying(label):
                pseudonyms.setdefault(label, f"{column_name} {len(pseudonyms) + 1:02}")
        column_type._pseudonyms = pseudonyms
        return column_type

    def parse_column(self, column: pa.ChunkedArray) -> ParsedColumn:
        parsed_column = super().parse_column(column)
        if self._pseudonyms is None:
            return parsed_column
        labels = [
            label if self._is_non_identifying(label) else self._pseudonyms.get(str(label), RARE_LABEL)
            for label in parsed_column.distinct_labels
        ]
        return ParsedColumn.from_labels(labels, parsed_column.value_indices)

    def _is_non_identifying(self, label: Label) -> bool:
        """Return whether `label` is the rare label, a placeholder or already a pseudonym."""
        if label == RARE_LABEL or is_placeholder_label(label):
            return True
        return re.fullmatch(rf"{re.escape(self._column_name)} \d\d+", str(label)) is not None
