"""Remove rare value labels from the file metadata that a model stores."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa

from scoehr.common.parsed_column import RARE_LABEL
from scoehr.io.file_metadata import (
    SPECIAL_MISSING_PATTERN,
    ColumnMetadata,
    FileMetadata,
)
from scoehr.privacy.frequency_table import FrequencyTable

_UNMODELED_COLUMN_FIELDS = ("label", "quoted", "mixed", "pandas_label", "pandas_type")
"""The metadata retained for a column that is not modeled. Even the width of its format could describe one patient."""


def redact_schema_metadata(
    arrow_schema: pa.Schema, frequency_tables: Mapping[str, FrequencyTable], k: int
) -> pa.Schema:
    """Return an Arrow schema whose file metadata is safe to store in a model.

    Args:
        arrow_schema: The schema of the real table.
        frequency_tables: The value counts of the modeled columns, after disclosure control.
        k: The number of distinct patients that a value needs for its label or missing-value range to be retained.
    """
    file_metadata = FileMetadata.from_arrow_schema(arrow_schema)
    if not file_metadata.variables:
        return arrow_schema
    variables = {
        name: _redact_column_metadata(file_metadata.variables[name], frequency_tables.get(name), k)
        for name in arrow_schema.names
        if name in file_metadata.variables
    }
    redacted_metadata = file_metadata.model_copy(update={"variables": variables})
    return arrow_schema.with_metadata(redacted_metadata.build_schema_metadata(arrow_schema))


def _redact_column_metadata(metadata: ColumnMetadata, frequencies: FrequencyTable | None, k: int) -> ColumnMetadata:
    if frequencies is None:
        return ColumnMetadata(**{field: getattr(metadata, field) for field in _UNMODELED_COLUMN_FIELDS})
    if not metadata.value_labels and not metadata.missing:
        return metadata
    convert_value = _select_value_converter(metadata)
    values = [*frequencies.numbers.tolist(), *frequencies.labels]
    common_values = [
        convert_value(value)
        for value, patient_count in zip(values, frequencies.count_patients_per_value(), strict=True)
        if value is not None and patient_count >= k
    ]
    label_by_value = dict(metadata.value_labels)
    if metadata.coded:  # the only value that can be new to such a column is the marker for rare labels
        default_labels = {value: RARE_LABEL for value in common_values if not _is_special_missing(value)}
        label_by_value = default_labels | label_by_value
    comparable_values = [value for value in common_values if not (metadata.mixed and isinstance(value, str))]
    missing_ranges = [
        bounds for bounds in metadata.missing if any(bounds[0] <= value <= bounds[1] for value in comparable_values)
    ]
    value_labels = [(value, label_by_value[value]) for value in common_values if value in label_by_value]
    return metadata.model_copy(update={"value_labels": value_labels, "missing": missing_ranges})


def _select_value_converter(metadata: ColumnMetadata) -> Callable[[Any], Any]:
    """Return the function that converts a column's value to the type of the keys in its `metadata`."""
    if metadata.mixed:
        return _parse_number_or_text
    has_text_keys = any(isinstance(value, str) for value, *_ in metadata.value_labels + metadata.missing)
    return str if has_text_keys else float


def _is_special_missing(value: float | str) -> bool:
    return isinstance(value, str) and re.match(SPECIAL_MISSING_PATTERN, value) is not None


def _parse_number_or_text(value: float | str) -> float | str:
    try:
        return float(value)
    except ValueError:
        return value
