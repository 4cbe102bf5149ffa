"""Mine the codes that never occur with a category, such as a delivery code with male sex, as feature constraints."""

from collections.abc import Sequence

import numpy as np

from scoehr.common.missing_values import is_blank_label
from scoehr.common.parsed_column import Label, ParsedColumn, ParsedColumns
from scoehr.preprocessing.transforms.base import FitContext
from scoehr.schema.column_types import CategoryType
from scoehr.schema.constraints import ForbiddenCombinationConstraint
from scoehr.schema.parsed_table import CellValue
from scoehr.schema_inference.constraints.structural_zeros import find_structural_zeros

MAX_CATEGORY_CARDINALITY = 6
MAX_CATEGORY_COLUMN_COUNT = 12
MIN_EXPECTED_PATIENT_COUNT = 20
"""The expected co-occurrence count under independence. Observing none then has a probability of 1 in 500 million."""


def find_code_exclusions(
    features: ParsedColumns, code_column_groups: Sequence[Sequence[str]], context: FitContext
) -> list[ForbiddenCombinationConstraint]:
    """Find the pairs of a code and a category label that never co-occur, although independence predicts many.

    Only the first `MAX_CATEGORY_COLUMN_COUNT` low-cardinality categories are tested.

    Args:
        features: The model's features, after disclosure control.
        code_column_groups: Groups of feature names. The features of a group have a common set of codes.
        context: The real rows. Expected counts use each patient's first row.
    """
    row_count = len(context.table)
    if context.patient_ids is None:
        first_rows = np.arange(row_count)
    else:
        first_rows = np.unique(context.patient_ids, return_index=True)[1]
    is_first_row = np.bincount(first_rows, minlength=row_count) > 0
    category_names = [
        name
        for name, column_type in context.table.column_types.items()
        if isinstance(column_type, CategoryType)
        and name in features
        and 1 < len(features[name].distinct_labels) <= MAX_CATEGORY_CARDINALITY + 1
    ]
    frequencies_by_category = {}
    for name in category_names[:MAX_CATEGORY_COLUMN_COUNT]:
        category = features[name]
        label_counts = np.bincount(category.value_indices[first_rows], minlength=len(category.distinct_labels))
        frequencies_by_category[name] = label_counts / len(first_rows)

    constraints = []
    for code_columns in code_column_groups:
        codes = list(dict.fromkeys(label for name in code_columns for label in features[name].distinct_labels))
        occurrences = [_find_code_occurrences(features[name], codes) for name in code_columns]
        row_indices, code_indices = np.concatenate(occurrences, axis=1)
        patient_counts = np.bincount(code_indices[is_first_row[row_indices]], minlength=len(codes))
        for category_name, label_frequencies in frequencies_by_category.items():
            if category_name in code_columns:
                continue
            category = features[category_name]
            is_observed = np.zeros((len(codes), len(label_frequencies)), bool)
            is_observed[code_indices, category.value_indices[row_indices]] = True
            expected_counts = np.outer(patient_counts, label_frequencies)
            is_excluded = find_structural_zeros(is_observed, expected_counts, MIN_EXPECTED_PATIENT_COUNT)
            for label_index in np.flatnonzero(is_excluded.any(0)).tolist():
                label = category.distinct_labels[label_index]
                if is_blank_label(label):
                    continue
                excluded_indices = np.flatnonzero(is_excluded[:, label_index]).tolist()
                excluded_codes: list[CellValue] = [codes[index] for index in excluded_indices]
                constraints += [
                    ForbiddenCombinationConstraint(values={name: excluded_codes, category_name: [label]})
                    for name in code_columns
                ]
    return constraints


def _find_code_occurrences(column: ParsedColumn, codes: list[Label]) -> np.ndarray:
    """Return the row index and the index in `codes` of each occurrence of a code, shape (2, occurrence_count)."""
    index_by_code = {code: index for index, code in enumerate(codes)}
    code_indices = np.array([index_by_code[label] for label in column.distinct_labels])
    row_indices = np.flatnonzero(~(column.has_label("no") | column.has_label(None)))
    return np.stack([row_indices, code_indices[column.value_indices[row_indices]]])
