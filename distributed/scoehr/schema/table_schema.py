"""The schema of a table: column types, patient key, constraints and visit structure. Users edit it as YAML."""

import html
import os
from collections.abc import Collection, Mapping
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from pydantic import SerializerFunctionWrapHandler, model_serializer

from scoehr.common.errors import translate_validation_errors
from scoehr.common.frozen_model import FrozenModel
from scoehr.common.parsed_column import ParsedColumns, factorize_column
from scoehr.common.storage import PathOrUri, read_bytes
from scoehr.io.patient_id_column import PATIENT_ID_COLUMN
from scoehr.schema.column_types import AnyColumnType, ColumnType, ModeledType, PseudonymType, UnmodeledType
from scoehr.schema.constraints import AnyConstraint, ExpressionConstraint
from scoehr.schema.parsed_table import ParsedTable
from scoehr.schema.visit_spec import VisitSpec

FORMAT_VERSION = 1


class Schema(FrozenModel):
    """The description of a table: its column types, patient key, constraints and visit structure.

    A schema may be partial: omitted fields and columns are inferred from the data. `scoehr inspect` shows the inferred
    schema, which can be saved, edited and passed back with `--schema`.
    """

    version: int = FORMAT_VERSION
    """The version of the schema format. A schema with a newer version than this release supports is rejected."""
    patient_key: str | None = None
    """The column that identifies each row's patient. Inferred if omitted.

    An explicit null declares that every row is a different patient.
    """
    patient_key_within: list[str] = []  # noqa: RUF012 (pydantic copies defaults)
    """The other columns of a composite key, such as the site, if `patient_key` is unique only within their values."""
    columns: dict[str, AnyColumnType] = {}  # noqa: RUF012
    """The type of each column, by column name. Each entry's `kind` selects the type. Omitted columns are inferred."""
    rules: list[AnyConstraint] = []  # noqa: RUF012
    """The constraints that each output row must satisfy. Each entry's `rule` selects the constraint."""
    find_rules: bool | None = None
    """Whether to mine the table for constraints in addition to `rules`. By default, only if `rules` is omitted."""
    visits: VisitSpec | Literal[False] | None = None
    """The order of a patient's rows and the constraints between them. Inferred if the patient key repeats.

    False disables visit sequences, so that each row is generated independently.
    """

    @model_serializer(mode="wrap")
    def _omit_unstated_key(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Omit an unset `patient_key`, because loading `patient_key: null` would disable the grouping of rows."""
        fields = serialize(self)
        if "patient_key" not in self.model_fields_set:
            fields.pop("patient_key", None)
        return fields

    def _repr_html_(self) -> str:
        """Return the columns, the patient key, the rules and the visit structure, for display in a notebook."""
        rows = [(name, column_type.kind, column_type.why or "") for name, column_type in self.columns.items()]
        table = pd.DataFrame(rows, columns=["Column", "Kind", "Why"]).to_html(index=False, border=0, justify="left")
        lines = [f"Patient key: {', '.join(self.key_columns) or 'none'}"]
        lines += [f"Rule: {constraint}" for constraint in self.rules]
        if self.visits:
            lines += [f"Visits: {line}" for line in self.visits.format_description_lines()]
        items = "".join(f"<li>{html.escape(line)}</li>" for line in lines)
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}<ul>{items}</ul></div>'

    @property
    def should_mine_constraints(self) -> bool:
        """The value of `find_rules`, with its default resolved."""
        return "rules" not in self.model_fields_set if self.find_rules is None else self.find_rules

    @property
    def key_columns(self) -> list[str]:
        """`patient_key` followed by `patient_key_within`, or an empty list if there is no patient key."""
        return [] if self.patient_key is None else [self.patient_key, *self.patient_key_within]

    @property
    def declares_distinct_patients(self) -> bool:
        """Whether `patient_key` is explicitly null."""
        return self.patient_key is None and "patient_key" in self.model_fields_set

    @property
    def modeled_columns(self) -> dict[str, ModeledType]:
        """The types of the columns that the model learns, by column name."""
        return {name: column_type for name, column_type in self.columns.items() if isinstance(column_type, ModeledType)}

    @property
    def unmodeled_columns(self) -> dict[str, UnmodeledType]:
        """The types of the identifier and text columns, by column name."""
        return {
            name: column_type for name, column_type in self.columns.items() if isinstance(column_type, UnmodeledType)
        }

    @property
    def concatenations(self) -> dict[str, ExpressionConstraint]:
        """The formula of each category that joins other modeled columns. Its results are written even if rare."""
        return {
            constraint.column: constraint
            for constraint in self.rules
            if isinstance(constraint, ExpressionConstraint)
            and constraint.is_concatenation
            and self.columns[constraint.column].kind == "category"
        }

    def parse_table(self, table: pa.Table) -> ParsedColumns:
        """Parse the modeled columns of `table`."""
        return {name: column_type.parse_column(table[name]) for name, column_type in self.modeled_columns.items()}

    def drop_columns(self, column_names: Collection[str]) -> Self:
        """Return this schema without `column_names` and the constraints that refer to them.

        Dropping the patient key also unsets `patient_key_within` and `visits`.
        """
        if self.patient_key in column_names:
            retained_fields = self.model_fields_set - {"patient_key", "patient_key_within", "visits"}
            keyless_schema = type(self)(**{field: getattr(self, field) for field in retained_fields})
            return keyless_schema.drop_columns(column_names)
        update: dict[str, object] = {
            "columns": {name: column_type for name, column_type in self.columns.items() if name not in column_names},
            "patient_key_within": [name for name in self.patient_key_within if name not in column_names],
        }
        if self.rules:
            update["rules"] = [
                constraint
                for constraint in self.rules
                if not any(name in column_names for name in constraint.column_names)
            ]
        if self.visits:
            update["visits"] = self.visits.drop_columns(column_names)
        return self.model_copy(update=update)

    def count_violations(self, table: pa.Table, reference: pa.Table | None = None) -> list[int]:
        """Count the rows that violate each constraint.

        Args:
            table: The table to check.
            reference: The table from which the mappings of functional dependencies are read, usually the training
                table. The default is `table`.

        Returns:
            One row count for each entry of `rules`.
        """
        column_types = self.modeled_columns
        constrained_names = {name for constraint in self.rules for name in constraint.column_names}

        def parse_constrained_columns(source: pa.Table) -> ParsedColumns:
            return {name: column_types[name].parse_column(source[name]) for name in constrained_names}

        reference_table = None if reference is None else ParsedTable(parse_constrained_columns(reference), column_types)
        parsed_table = ParsedTable(parse_constrained_columns(table), column_types, reference_table)
        return [int(constraint.find_violations(parsed_table).sum()) for constraint in self.rules]

    def compute_patient_ids(self, table: pa.Table) -> np.ndarray | None:
        """Return a 64-bit patient ID for each row of `table`, or None if no column identifies patients.

        A real table stores the IDs in `PATIENT_ID_COLUMN`. For any other table they are hashes of the key columns, and
        so are equal across shards. A row with an empty key is a distinct patient, identified by its row index.
        """
        if PATIENT_ID_COLUMN in table.column_names:
            return table[PATIENT_ID_COLUMN].to_numpy()
        if self.patient_key not in table.column_names:
            return None
        hashes = np.zeros(len(table), np.uint64)
        for name in reversed(self.key_columns):
            if name in table.column_names:
                values, value_indices = factorize_column(table[name])
                keys = values.cast(pa.string()).fill_null("").to_numpy(zero_copy_only=False)
                hashes = pd.util.hash_array(hashes) ^ pd.util.hash_array(keys)[value_indices]
        has_empty_key = (keys == "")[value_indices]  # the last iteration read `patient_key`
        return np.where(has_empty_key, pd.util.hash_array(np.arange(len(table))), hashes)


type SchemaSource = Schema | Mapping[str, Any] | PathOrUri | None


def load_schema(source: SchemaSource) -> Schema:
    """Load a schema from `source`: a `Schema`, a mapping, the path or URI of a YAML file, or None for an empty one.

    Raises:
        ScoehrError: If `source` is not a valid schema.
    """
    if isinstance(source, str | os.PathLike):
        return Schema.from_yaml(read_bytes(source), str(source))
    with translate_validation_errors("schema"):
        return Schema.model_validate({} if source is None else source)


def is_withheld(column_type: ColumnType | None) -> bool:
    """Return whether no real value of a column of `column_type` may be stored or written."""
    return isinstance(column_type, UnmodeledType | PseudonymType)
