"""Infer a table's schema and preview the effect of disclosure control, without training a model."""

from dataclasses import dataclass, replace

import pyarrow as pa

from scoehr.common.errors import ScoehrError
from scoehr.config.privacy import PrivacyConfig
from scoehr.io.loading import ReadOptions, TableSource, load_table
from scoehr.io.patient_id_column import describe_patient_count, get_linkage_description
from scoehr.preprocessing.dataset import TrainingSet
from scoehr.schema.table_schema import Schema, SchemaSource, load_schema
from scoehr.schema_inference.column_types import LOW_CONFIDENCE_PREFIX
from scoehr.schema_inference.infer import resolve_table
from scoehr.schema_inference.relations.joined_table import detect_joined_table
from scoehr.schema_inference.relations.long_format import detect_long_table


@dataclass(frozen=True)
class TableInspection:
    """The result of `inspect_table`."""

    schema: Schema
    row_count: int
    patient_description: str
    """The number of patients and how they were counted."""
    modified_fractions: dict[str, float]
    """The fraction of each modeled column's cells that disclosure control changes. Empty if preprocessing failed."""
    notes: list[str]

    @property
    def low_confidence_columns(self) -> list[str]:
        """The columns whose inferred type the user should check."""
        return [
            name
            for name, column_type in self.schema.columns.items()
            if (column_type.why or "").startswith(LOW_CONFIDENCE_PREFIX)
        ]


def inspect_table(data: TableSource, schema_source: SchemaSource, read_options: ReadOptions) -> TableInspection:
    """Infer the schema of a table, and preprocess the table with the default privacy settings.

    A preprocessing error becomes a note, because the inferred column types may be its cause.

    Args:
        data: The real table.
        schema_source: A partial schema whose declarations take precedence, or None.
        read_options: How to read `data` if it is a file.
    """
    declared_schema = load_schema(schema_source)
    table, schema = resolve_table(load_table(data, read_options), declared_schema)
    inspection = inspect_resolved_table(table, schema)
    return replace(inspection, notes=[*_describe_layout(table, schema), *inspection.notes])


def inspect_resolved_table(table: pa.Table, schema: Schema) -> TableInspection:
    """Preprocess `table`, a result of `resolve_table` with its `schema`, with the default privacy settings."""
    try:
        training_set = TrainingSet.from_table(table, schema, PrivacyConfig(), seed=0)
        modified_fractions = training_set.modified_fractions
        notes = training_set.notes
    except ScoehrError as error:
        modified_fractions = {}
        notes = [f"This table cannot be learned as it is. {error}"]
    return TableInspection(schema, len(table), _describe_patients(table, schema), modified_fractions, notes)


def _describe_layout(table: pa.Table, schema: Schema) -> list[str]:
    notes = []
    if join_layout := detect_joined_table(table, schema):
        keys = " and ".join(repr(level.key) for level in join_layout.levels if level.key)
        notes.append(f"This is a joined table: it repeats the columns of each {keys}.")
    if long_format := detect_long_table(table, schema):
        notes.append(f"This is a long table: {long_format.values[0]!r} depends on the item in {long_format.item!r}.")
    return notes


def _describe_patients(table: pa.Table, schema: Schema) -> str:
    if schema.patient_key is not None and not get_linkage_description(table):  # the key is unique and links no rows
        return f"{len(table):,} patients by {schema.patient_key!r}"
    return describe_patient_count(table)
