"""Sample real and synthetic records, and format them as text that does not reveal their source."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from scoehr.common.errors import ScoehrError, require_columns
from scoehr.common.parsed_column import ParsedColumn
from scoehr.io.file_metadata import FileMetadata
from scoehr.metrics.data.context import encode_real_tables
from scoehr.metrics.data.encoded_table import EncodedTable, canonicalize_label
from scoehr.metrics.data.target import BinaryTarget
from scoehr.schema.table_schema import Schema, is_withheld
from scoehr.schema_inference.infer import infer_schema

_ABSENCE_LABELS = {"no", "none", "?"}
_MIN_OMITTED_FREQUENCY = 0.8
"""A zero or an absence label is omitted from the text if a larger fraction of the real rows have it."""
_SIGNIFICANT_DIGIT_COUNT = 3
"""Rounding hides floating-point noise (0.69995117) and extra decimals that only one of the tables may have."""


@dataclass(frozen=True)
class ReviewRecord:
    """One record, as text for the reviewers."""

    is_real: bool
    details_text: str
    """The `column: value` pairs of all columns other than flags."""
    positive_findings: str
    """The flags that are set and the listed codes."""


def sample_review_records(
    synthetic: pa.Table,
    train: pa.Table,
    schema: Schema | None,
    record_count: int,
    complaints: Sequence[str],
    rng: np.random.Generator,
    min_patient_count: int = 5,
) -> list[ReviewRecord]:
    """Sample equally many real and synthetic records, each of a different patient.

    Identifiers, pseudonyms and free text are omitted, and rare labels become `(other)` in both tables. A generator
    replaces those values, so they would reveal which records are real.

    Args:
        synthetic: The synthetic table.
        train: The real training table.
        schema: A partial schema of `train`, or None to infer all of it.
        record_count: The number of records from each table.
        complaints: `COL[=VALUE]` expressions. If there are any, only rows that match at least one are sampled.
        rng: The source of randomness.
        min_patient_count: A label is rare if fewer real patients have it.

    Returns:
        The real records, followed by the synthetic ones.

    Raises:
        ScoehrError: If there is no column to review, or a table has fewer than `record_count` eligible patients.
    """
    schema = infer_schema(train, schema)
    pseudonym_names = [name for name, column_type in schema.modeled_columns.items() if is_withheld(column_type)]
    schema = schema.drop_columns(pseudonym_names)
    require_columns(schema.modeled_columns, synthetic.column_names, "The training table")
    if not schema.modeled_columns:
        raise ScoehrError("The table has only identifiers and free text, so there is nothing to review.")
    encoder, (encoded_train,) = encode_real_tables(schema, [train], min_patient_count)
    filters = [
        BinaryTarget.parse_expression(complaint, encoded_train, train.column_names, "--complaint")
        for complaint in complaints
    ]
    file_metadata = FileMetadata.from_arrow_schema(train.schema)
    column_indices = {column.name: index for index, column in enumerate(encoder.columns)}
    records = []
    for source, table, encoded in (("real", train, encoded_train), ("synthetic", synthetic, encoder(synthetic, 0))):
        row_indices = _sample_one_row_per_patient(encoded, filters, rng)[:record_count]
        if len(row_indices) < record_count:
            qualifier = " with that complaint" if filters else ""
            raise ScoehrError(
                f"The {source} table has fewer than {record_count} patients{qualifier}. Reduce --records."
            )
        selected_rows = encoded.take_rows(row_indices)
        formatted_columns = [
            _format_column_values(column_indices[name], parsed_column, selected_rows, encoded_train, file_metadata)
            for name, parsed_column in encoder.parse_table(table.take(row_indices)).items()
        ]
        for cells in zip(*formatted_columns, strict=True):
            details = "; ".join(detail for detail, _ in cells if detail)
            findings = "; ".join(finding for _, finding in cells if finding)
            records.append(ReviewRecord(source == "real", details, findings))
    return records


def _sample_one_row_per_patient(
    table: EncodedTable, filters: Sequence[BinaryTarget], rng: np.random.Generator
) -> np.ndarray:
    """Return the index of one random row per patient, in random order, among the rows that match any filter."""
    is_eligible = np.ones(len(table), bool)
    if filters:
        is_eligible = np.any([row_filter.match_rows(table) for row_filter in filters], axis=0)
    row_indices = rng.permutation(np.flatnonzero(is_eligible))
    _, first_occurrences = np.unique(table.patient_ids[row_indices], return_index=True)
    return row_indices[np.sort(first_occurrences)]


def _format_column_values(
    column_index: int,
    parsed_column: ParsedColumn,
    selected_rows: EncodedTable,
    encoded_train: EncodedTable,
    file_metadata: FileMetadata,
) -> list[tuple[str, str]]:
    """Return one column's contribution to each selected row's details and positive findings.

    Missing values, and zeros or absence labels that most real rows have, contribute empty strings.
    """
    column = selected_rows.columns[column_index]
    codes = selected_rows.codes[column_index]
    if column.type_name == "flag":
        return [("", column.name if code == column.positive_code else "") for code in codes]
    scaler = column.scaler
    is_mostly_zero = False
    if scaler:
        is_zero = encoded_train.scaled_values[column_index] == scaler.scale_values(np.zeros(1))
        is_mostly_zero = bool(np.mean(is_zero) > _MIN_OMITTED_FREQUENCY)
    value_labels = {
        canonicalize_label(str(value)): label
        for value, label in file_metadata.get_column_metadata(column.name).value_labels
    }
    cells = []
    for code, number in zip(codes, parsed_column.to_numbers(), strict=True):
        if scaler and code == 0:  # code 0 marks a number
            is_whole = scaler.is_integer or abs(number) >= 10 ** (_SIGNIFICANT_DIGIT_COUNT - 1)
            rounded = round(number) if is_whole else float(f"{number:.{_SIGNIFICANT_DIGIT_COUNT}g}")
            text = "" if is_mostly_zero and not rounded else column.format_number(rounded)
        else:
            text = column.get_label(code)
            is_missing = code == column.code_by_label.get(None)
            if is_missing or (
                text.lower() in _ABSENCE_LABELS and column.code_frequencies[code] > _MIN_OMITTED_FREQUENCY
            ):
                text = ""
        detail = f"{column.name}: {value_labels.get(canonicalize_label(text), text)}" if text else ""
        cells.append((detail, ""))
    return cells
