"""Categorical column types: categories, flags and medical codes."""

import re
from collections.abc import Sequence
from typing import Literal, Self

import pyarrow as pa

from scoehr.common.limits import MAX_CARDINALITY, check_cardinality
from scoehr.common.parsed_column import RARE_LABEL, Label, ParsedColumn, factorize_column, get_value_dtype
from scoehr.schema.column_types.annotated import AnnotatedColumnType
from scoehr.schema.column_types.base import expand_distinct_values

ICD10_CATEGORY_PATTERN = r"(?:[A-Z]\d[\dA-Z]|QA\d)"
"""The first three characters of an ICD-10 code. ICD-10-CM has categories with two letters, from `QA0`."""
ICD10_SUFFIX_PATTERN = r"[+*†!]?"
"""The suffix of dual coding: a dagger or `+` for the cause, `*` for the manifestation, `!` for a supplementary code."""
_INTEGER_PATTERN = re.compile(r"-?\d+(\.0+)?")
_NUMERIC_RARE_CODES = (-1, -9, -99)
"""The candidates for the pooled rare label of a numeric column, in order of preference."""


class CategoryType(AnnotatedColumnType):
    """Unordered labels. The output reproduces the exact text of each label."""

    kind: Literal["category"] = "category"

    def infer_parameters(self, column: pa.ChunkedArray) -> Self:
        if len(column) > MAX_CARDINALITY and not pa.types.is_null(column.type):
            check_cardinality(len(column.unique().drop_null()))
        return self.detect_unknown_labels(column)

    def parse_column(self, column: pa.ChunkedArray) -> ParsedColumn:
        values, value_indices = factorize_column(column)
        return ParsedColumn.from_labels(values.cast(pa.string()).to_pylist(), value_indices)

    def render_column(self, parsed_column: ParsedColumn, dtype: pa.DataType) -> pa.Array:
        return expand_distinct_values(pa.array(parsed_column.distinct_labels, pa.string()), parsed_column, dtype)

    def get_parent_labels(self, labels: Sequence[Label]) -> list[Label]:
        """Return the label to which each of `labels` is generalized if it is rare. By default, the label itself."""
        return list(labels)

    def select_rare_label(self, labels: Sequence[Label], dtype: pa.DataType) -> Label:
        """Return the label into which rare labels are pooled: valid in `dtype` and not among `labels`, or else None."""
        dtype = get_value_dtype(dtype)
        if pa.types.is_temporal(dtype) or pa.types.is_boolean(dtype) or pa.types.is_unsigned_integer(dtype):
            return None
        non_null_labels = [label for label in labels if label is not None]
        is_numeric = pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_decimal(dtype)
        if is_numeric or all(_INTEGER_PATTERN.fullmatch(label) for label in non_null_labels):
            used_numbers = {float(label) for label in non_null_labels}
            return next((str(code) for code in _NUMERIC_RARE_CODES if code not in used_numbers), None)
        return RARE_LABEL


class FlagType(CategoryType):
    """A boolean column, such as `0`/`1` or `yes`/`no`.

    Its two labels identify nobody, so the output can contain a flag that fewer than k patients have set.
    """

    kind: Literal["flag"] = "flag"  # type: ignore[assignment]


class CodeType(CategoryType):
    """One ICD-9 or ICD-10 code per cell, with or without the dot. A rare code is generalized to its ICD category."""

    kind: Literal["code"] = "code"  # type: ignore[assignment]

    def get_parent_labels(self, labels: Sequence[Label]) -> list[Label]:
        # ICD-9 uses only the letters E and V, and its E categories have four characters; those of ICD-10 have three.
        # If a column has both versions, an E code that could be ICD-9 keeps four characters, which is valid in both.
        codes = [label for label in labels if label]
        has_icd10 = any(re.match(r"[A-DF-UW-Z]\d|QA\d", code) for code in codes)
        has_icd9 = not has_icd10 or any(re.fullmatch(r"\d{3,5}", code) for code in codes)
        # Some files pad codes to a fixed width, as in `496-`.
        padded_width = min((len(code) for code in codes if code.endswith("-")), default=0)
        return [label and get_icd_category(label, has_icd9).ljust(padded_width, "-") for label in labels]


def get_icd_category(code: str, is_icd9: bool) -> str:
    """Return the category of `code`: three characters, or four for an external cause if `is_icd9` is true."""
    if "." in code:
        return code.partition(".")[0]
    is_external_cause = is_icd9 and re.match(r"E[089]\d\d", code)
    return code[:4] if is_external_cause else code[:3]
