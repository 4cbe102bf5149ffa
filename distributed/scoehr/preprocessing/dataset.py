"""Build the training set: cap the rows per patient, fit the codec, encode the table and split it by patient."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from scoehr.common.errors import ScoehrError
from scoehr.common.formatting import format_name_list
from scoehr.config.privacy import PrivacyConfig
from scoehr.io.patient_id_column import get_linkage_description
from scoehr.preprocessing.codec import TableCodec
from scoehr.preprocessing.fit import fit_codec
from scoehr.preprocessing.presence_schema import add_presence_columns
from scoehr.preprocessing.sequences.fit import fit_sequence_codec
from scoehr.preprocessing.sequences.history_features import select_array_rows
from scoehr.preprocessing.sequences.lengths import compute_max_history_length, truncate_histories
from scoehr.preprocessing.transforms import FitContext
from scoehr.schema.column_types import DateType, IdentifierType, TextType
from scoehr.schema.column_types.unmodeled import DEFAULT_IDENTIFIER_PREFIX
from scoehr.schema.constraints import ParsedTable
from scoehr.schema.patient_groups import (
    cap_rows_per_patient,
    count_patients,
    split_rows_by_patient,
    split_rows_stratified,
)
from scoehr.schema.table_schema import Schema
from scoehr.schema.visit_order import VisitOrdering

VALIDATION_FRACTION = 0.1
MAX_VALIDATION_ROWS = 2_500
_RANDOM_STREAM = 1
_MIN_PATIENT_COUNT = 10
_MIN_PATIENTS_PER_K = 4
_MIN_RETURNING_PATIENTS_PER_K = 3
_MIN_REPORTED_FRACTION = 0.01
_MAX_REPORTED_COLUMN_COUNT = 12
_MAX_REPORTED_FLAG_COUNT = 5
_INDEPENDENT_ROWS_EFFECT = "each synthetic row is a different patient, with no history of visits."
_TREATMENT_BY_KIND = {
    "identifier": "Identifiers, newly generated",
    "text": "Withheld, not learned",
    "pseudonym": "Learned under neutral labels",
}


@dataclass(frozen=True)
class TrainingSet:
    """A fitted codec, and the encoded rows that a model trains on."""

    codec: TableCodec
    train_arrays: dict[str, np.ndarray]
    validation_arrays: dict[str, np.ndarray]
    """The rows of the patients who are held out for early stopping."""
    modified_fractions: dict[str, float]
    """The fraction of each column's cells that disclosure control modified."""
    notes: list[str]
    """Messages for the user about how the table was treated."""

    @classmethod
    def from_table(
        cls,
        table: pa.Table,
        schema: Schema,
        privacy_config: PrivacyConfig,
        seed: int,
        supports_histories: bool = True,
    ) -> Self:
        """Fit a codec on a table and encode it.

        Args:
            table: The real rows.
            schema: The complete schema of `table`.
            privacy_config: The settings of disclosure control.
            seed: The seed for row selection, the validation split and the imputation of unknown tokens.
            supports_histories: Whether the model can learn visit sequences. If not, rows are independent.

        Raises:
            ScoehrError: If there are too few patients, or no modeled column.
        """
        rng = np.random.default_rng([seed, _RANDOM_STREAM])
        original_row_count = len(table)
        patient_ids = schema.compute_patient_ids(table)
        patient_count = count_patients(original_row_count, patient_ids)
        validate_patient_count(patient_count, privacy_config.k)
        if not schema.modeled_columns:
            raise ScoehrError("Every column is an identifier or free text, so there is nothing to learn.")
        notes = describe_withheld_columns(schema)
        ordering = None
        if patient_count == original_row_count:
            patient_ids = None
        if patient_ids is not None:
            ordering, sequence_note = _select_visit_sequences(table, schema, privacy_config, supports_histories)
            linkage_description = get_linkage_description(table)
            if linkage_description not in ("", repr(schema.patient_key)):
                notes.append(f"Rows are grouped into patients by {linkage_description}.")
            notes.append(sequence_note)
            if ordering:
                row_indices = ordering.row_indices
                schema = _convert_key_to_identifier(table, schema)
            else:
                row_indices = _select_independent_rows(table, schema, patient_ids, privacy_config, rng)
            table = table.take(row_indices)
            patient_ids = patient_ids[row_indices]
            if len(table) < original_row_count:
                notes.append(_describe_dropped_rows(len(table), original_row_count))

        if not ordering:
            schema = schema.model_copy(update={"visits": None})
        schema = add_presence_columns(table, schema, patient_ids)
        context = FitContext(
            ParsedTable(schema.parse_table(table), schema.modeled_columns),
            patient_ids,
            table.select(list(schema.columns)).schema,
            privacy_config,
        )
        validation_fraction = _compute_validation_fraction(len(table), patient_ids)
        if ordering:
            codec, arrays, modified_fractions = fit_sequence_codec(schema, context, ordering, rng)
            assert schema.visits
            # The model is calibrated to the training split, so that split must have the table's outcomes and lengths.
            has_terminal_visit = schema.visits.is_terminal_visit(context.table)[~ordering.has_next_visit]
            strata = [ordering.visit_counts, has_terminal_visit]
            splits = split_rows_stratified(ordering.patient_indices, strata, validation_fraction, rng)
            train_arrays, validation_arrays = (select_array_rows(arrays, split) for split in splits)
        else:
            codec, features, modified_fractions = fit_codec(schema, context)
            splits = split_rows_by_patient(len(table), patient_ids, validation_fraction, rng)
            train_arrays, validation_arrays = (codec.encode_features(features, split, rng) for split in splits)
        notes += describe_disclosure_control(modified_fractions, codec, privacy_config.k)
        return cls(codec, train_arrays, validation_arrays, modified_fractions, notes)


def validate_patient_count(patient_count: int, k: int) -> None:
    """Raise `ScoehrError` if `patient_count` is too small for the threshold `k`.

    Below a few times k, the k most extreme patients in each tail of a column are most of the table.
    """
    min_patient_count = max(_MIN_PATIENT_COUNT, _MIN_PATIENTS_PER_K * k)
    if patient_count < min_patient_count:
        raise ScoehrError(
            f"Too few patients to protect: {patient_count} in the training data, "
            f"but privacy.k = {k} requires at least {min_patient_count}."
        )


def _compute_validation_fraction(row_count: int, patient_ids: np.ndarray | None) -> float:
    """Return the fraction of patients to hold out, which amounts to at least one patient."""
    fraction = min(VALIDATION_FRACTION, MAX_VALIDATION_ROWS / row_count)
    return max(fraction, 1 / count_patients(row_count, patient_ids))


def _select_visit_sequences(
    table: pa.Table, schema: Schema, privacy_config: PrivacyConfig, supports_histories: bool
) -> tuple[VisitOrdering | None, str]:
    """Return the ordered visits to train on, or None if rows are to be independent, and a note that explains it."""
    if schema.patient_key is None:
        return None, (
            "Some patients have several rows, but the output has no patient key, so rows are generated independently: "
            + _INDEPENDENT_ROWS_EFFECT
        )
    note_prefix = f"The patient key {schema.patient_key!r} repeats"
    if not supports_histories:
        reason = "histories need the default preset and a table in memory"
    elif not schema.visits:
        reason = "the schema says `visits: false`"
    else:
        ordering = VisitOrdering.from_table(table, schema, schema.visits.order)
        max_length = compute_max_history_length(ordering, privacy_config)
        returning_patient_count = np.sum(ordering.visit_indices == 1)
        if max_length > 1 and returning_patient_count >= _MIN_RETURNING_PATIENTS_PER_K * privacy_config.k:
            order = repr(schema.visits.order) if schema.visits.order else "the file"
            note = (
                f"{note_prefix}, so whole patients are generated, "
                f"with up to {max_length} visits in the order of {order}."
            )
            return truncate_histories(ordering, max_length), note
        reason = (
            "`max_rows_per_patient` is 1"
            if privacy_config.max_rows_per_patient == 1
            else "too few patients have several visits"
        )
    return None, f"{note_prefix}, but rows are generated independently, because {reason}: {_INDEPENDENT_ROWS_EFFECT}"


def _select_independent_rows(
    table: pa.Table, schema: Schema, patient_ids: np.ndarray, privacy_config: PrivacyConfig, rng: np.random.Generator
) -> np.ndarray:
    """Return the indices of the rows to train on."""
    max_row_count = privacy_config.max_rows_per_patient
    if max_row_count is None:
        return np.arange(len(table))
    chronological_indices = _get_chronological_indices(table, schema)
    return cap_rows_per_patient(patient_ids, privacy_config.k, max_row_count, rng, chronological_indices)


def _get_chronological_indices(table: pa.Table, schema: Schema) -> np.ndarray | None:
    """Return row indices in the order of `visits`, or else of the date with the most distinct values, or else None."""
    if schema.visits:
        return VisitOrdering.from_table(table, schema, schema.visits.order).row_indices
    date_columns = [
        column_type.parse_column(table[name])
        for name, column_type in schema.modeled_columns.items()
        if isinstance(column_type, DateType)
    ]
    if not date_columns:
        return None
    timestamps = max(date_columns, key=lambda column: len(column.distinct_numbers)).to_numbers()
    return np.argsort(np.nan_to_num(timestamps, nan=-np.inf), kind="stable")


def _convert_key_to_identifier(table: pa.Table, schema: Schema) -> Schema:
    """Return `schema` with a withheld text key as an identifier, because generated keys must be distinct."""
    key = schema.patient_key
    if key is None or not isinstance(schema.columns[key], TextType):
        return schema
    key_type = IdentifierType(why="the patient key", prefix=DEFAULT_IDENTIFIER_PREFIX).infer_parameters(table[key])
    return schema.model_copy(update={"columns": schema.columns | {key: key_type}})


def _describe_dropped_rows(row_count: int, original_row_count: int) -> str:
    percentage = "under 0.1%" if row_count > 0.999 * original_row_count else f"{1 - row_count / original_row_count:.1%}"
    return f"Dropped {percentage} of rows, so that no patient dominates training or is identifiable by a long history."


def describe_withheld_columns(schema: Schema) -> list[str]:
    notes = []
    for kind, treatment in _TREATMENT_BY_KIND.items():
        names = [name for name, column_type in schema.columns.items() if column_type.kind == kind]
        if names:
            notes.append(f"{treatment}: {format_name_list(names, len(names))}.")
    return notes


def describe_disclosure_control(modified_fractions: dict[str, float], codec: TableCodec, k: int) -> list[str]:
    notes = []
    descending_items = sorted(modified_fractions.items(), key=lambda item: -item[1])
    names = [name for name, fraction in descending_items if fraction >= _MIN_REPORTED_FRACTION]
    if names:
        column_list = format_name_list(
            names, _MAX_REPORTED_COLUMN_COUNT, format_name=lambda name: f"{name!r} ({modified_fractions[name]:.0%})"
        )
        notes.append(f"Cells changed because fewer than {k} patients hold such a value: {column_list}.")
    flag_names = list(codec.rare_flag_sampler.rare_labels)
    if flag_names:
        flag_list = format_name_list(flag_names, _MAX_REPORTED_FLAG_COUNT)
        notes.append(f"Flags set for fewer than {k} patients, sampled at random: {flag_list}.")
    return notes
