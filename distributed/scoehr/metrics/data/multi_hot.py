"""Multi-hot encoding of code lists: one flag column per frequent code, and one column with the number of codes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from scoehr.common.parsed_column import ParsedColumn, ParsedColumns
from scoehr.schema.column_types import CodeListType
from scoehr.schema.patient_groups import count_distinct_patients

MAX_CODE_COUNT = 1_000
"""The maximum number of flag columns per code list."""


@dataclass(frozen=True)
class MultiHotEncoder:
    """Expands one code-list column."""

    column_name: str
    column_type: CodeListType
    frequent_codes: tuple[str, ...]
    """The codes of at least `min_patient_count` real patients, in descending order of patient count."""
    rare_codes: frozenset[str]
    """The codes of fewer real patients."""

    @classmethod
    def from_parsed_columns(
        cls,
        column_name: str,
        column_type: CodeListType,
        parsed_columns: Sequence[ParsedColumn],
        patient_ids: np.ndarray,
        min_patient_count: int,
    ) -> Self:
        """Fit the encoder to all real tables.

        Args:
            column_name: The code list's name.
            column_type: Splits a cell into codes.
            parsed_columns: The column of each real table.
            patient_ids: The patient of each row of the concatenated tables, shape (row_count,).
            min_patient_count: Codes of fewer patients get no flag column.
        """
        labels = (label for parsed in parsed_columns for label in parsed.distinct_labels)
        vocabulary = sorted({code for label in labels for code in column_type.split_codes(label or "")})
        matrices = [_build_multi_hot_matrix(parsed, column_type, vocabulary) for parsed in parsed_columns]
        row_indices, code_indices = sparse.vstack(matrices).nonzero()
        patient_counts = count_distinct_patients(code_indices, patient_ids[row_indices], len(vocabulary))
        is_frequent = patient_counts >= min_patient_count
        frequent_count = min(MAX_CODE_COUNT, np.count_nonzero(is_frequent))
        frequent_indices = np.argsort(-patient_counts, kind="stable")[:frequent_count]
        frequent_codes = tuple(vocabulary[code_index] for code_index in frequent_indices)
        rare_codes = frozenset(vocabulary[code_index] for code_index in np.flatnonzero(~is_frequent))
        return cls(column_name, column_type, frequent_codes, rare_codes)

    @property
    def output_type_names(self) -> dict[str, str]:
        """The type of each output column, by name. The count column is first."""
        flag_types = {f"{self.column_name}: {code}": "flag" for code in self.frequent_codes}
        return {f"{self.column_name} (number of codes)": "count"} | flag_types

    def expand_column(self, parsed: ParsedColumn) -> ParsedColumns:
        """Return the count column and the flag columns of the code list `parsed`."""
        code_counts = [len(self.column_type.split_codes(label or "")) for label in parsed.distinct_labels]
        columns = [ParsedColumn.from_numbers(np.array(code_counts, float)).take_rows(parsed.value_indices)]
        matrix = _build_multi_hot_matrix(parsed, self.column_type, self.frequent_codes)
        for code_index in range(len(self.frequent_codes)):
            row_indices = matrix.indices[matrix.indptr[code_index] : matrix.indptr[code_index + 1]]
            flags = np.zeros(len(parsed), np.uint8)
            flags[row_indices] = 1
            columns.append(ParsedColumn(np.empty(0), ("0", "1"), flags))
        return dict(zip(self.output_type_names, columns, strict=True))


def _build_multi_hot_matrix(
    parsed: ParsedColumn, column_type: CodeListType, vocabulary: Sequence[str]
) -> sparse.csc_array:
    """Return a matrix of shape (row_count, len(vocabulary)). Codes outside `vocabulary` are ignored."""
    index_by_code = {code: code_index for code_index, code in enumerate(vocabulary)}
    indices_per_label = [
        [index_by_code[code] for code in column_type.split_codes(label or "") if code in index_by_code]
        for label in parsed.distinct_labels
    ]
    label_offsets = np.cumsum([0, *map(len, indices_per_label)])
    code_indices = np.array([code_index for indices in indices_per_label for code_index in indices], int)
    shape = (len(indices_per_label), len(vocabulary))
    label_matrix = sparse.csr_array((np.ones(len(code_indices)), code_indices, label_offsets), shape)
    return label_matrix[parsed.value_indices].tocsc()


def expand_code_lists(parsed_columns: ParsedColumns, encoders: Sequence[MultiHotEncoder]) -> ParsedColumns:
    """Return `parsed_columns` with the column of each of `encoders` replaced by its count and flag columns."""
    expanded_columns = dict(parsed_columns)
    for encoder in encoders:
        expanded_columns |= encoder.expand_column(expanded_columns.pop(encoder.column_name))
    return expanded_columns
