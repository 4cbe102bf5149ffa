"""Convert between the user schema and the codec schema, which models the presence of withheld values."""

from typing import Any

import numpy as np
import pyarrow as pa

from scoehr.common.parsed_column import factorize_column, get_value_dtype, is_string_dtype
from scoehr.schema.column_types import IdentifierType, PresenceType, TextType
from scoehr.schema.column_types.presence import PRESENT_LABEL
from scoehr.schema.constraints import AnyConstraint, ParsedTable
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.constraints.exclusions import mine_co_missingness_constraints, mine_exclusion_constraints
from scoehr.schema_inference.constraints.miner import ConstraintMiner
from scoehr.schema_inference.record_linkage.factorized_columns import FactorizedColumn
from scoehr.schema_inference.record_linkage.links import find_placeholder_codes
from scoehr.schema_inference.visits.event_missingness import add_event_presence_constraints
from scoehr.schema_inference.visits.patient_level_columns import is_constant_per_patient


def add_presence_columns(table: pa.Table, schema: Schema, patient_ids: np.ndarray | None) -> Schema:
    """Return the schema with a `PresenceType`, and its constraints, for each withheld column that has missing values.

    Args:
        table: The real rows.
        schema: The complete schema of `table`.
        patient_ids: The patient of each row, shape (row_count,), or None if no patient has two rows.
    """
    visits = schema.visits or None
    fixed_columns = list(visits.fixed) if visits else []
    presence_types = {}
    for name, column_type in schema.columns.items():
        if not isinstance(column_type, IdentifierType | TextType):
            continue
        # Withheld text in a non-string column is generated as nulls, and a repeating key must link every row.
        generates_values = isinstance(column_type, IdentifierType) or is_string_dtype(get_value_dtype(table[name].type))
        is_repeating_key = patient_ids is not None and name == schema.patient_key
        if not generates_values or is_repeating_key:
            continue
        presence_type = PresenceType(withheld=column_type, sentinels=_find_sentinels(name, table[name], column_type))
        presence = presence_type.parse_column(table[name])
        is_present = presence.has_label(PRESENT_LABEL)
        if is_present.all():
            continue
        if visits and patient_ids is not None:
            _, value_indices = factorize_column(table[name])
            is_per_patient = name in fixed_columns or is_constant_per_patient(
                value_indices[is_present], patient_ids[is_present]
            )
            presence_type = presence_type.model_copy(update={"per_patient": is_per_patient})
            if name not in fixed_columns and is_constant_per_patient(presence.value_indices, patient_ids):
                fixed_columns.append(name)
        presence_types[name] = presence_type
    if not presence_types:
        return schema
    schema = schema.model_copy(update={"columns": schema.columns | presence_types})
    presence_constraints = _find_presence_constraints(table, schema, list(presence_types))
    update: dict[str, object] = {"rules": [*schema.rules, *presence_constraints]}
    if visits:
        update["visits"] = visits.model_copy(update={"fixed": fixed_columns})
    return schema.model_copy(update=update)


def _find_sentinels(name: str, column: pa.ChunkedArray, column_type: IdentifierType | TextType) -> list[int]:
    """Return the non-positive placeholder numbers that stand for a missing identifier."""
    factorized = FactorizedColumn.from_column(name, column, column_type)
    placeholder_codes = find_placeholder_codes(factorized)
    if not placeholder_codes:
        return []
    return [int(number) for number in factorized.numeric_values[placeholder_codes] if number <= 0]


def remove_presence_columns(schema: Schema) -> Schema:
    """Return the user's schema, given the `schema` that `add_presence_columns` returned."""
    presence_types = {
        name: column_type for name, column_type in schema.columns.items() if isinstance(column_type, PresenceType)
    }
    if not presence_types:
        return schema
    update: dict[str, object] = {
        "columns": schema.columns | {name: presence_type.withheld for name, presence_type in presence_types.items()},
        "rules": schema.drop_columns(presence_types).rules,
    }
    if schema.visits:
        fixed_columns = [
            name for name in schema.visits.fixed if name not in presence_types or presence_types[name].per_patient
        ]
        update["visits"] = schema.visits.model_copy(update={"fixed": fixed_columns})
    return schema.model_copy(update=update)


class _PresenceConstraintMiner(ConstraintMiner):
    """Accepts only constraints that involve a presence column. The schema already has the others."""

    def evaluate_candidate(self, constraint: AnyConstraint, *args: Any, **kwargs: Any) -> bool:
        has_presence_column = any(isinstance(self.column_types[name], PresenceType) for name in constraint.column_names)
        return has_presence_column and super().evaluate_candidate(constraint, *args, **kwargs)


def _find_presence_constraints(table: pa.Table, schema: Schema, presence_names: list[str]) -> list[AnyConstraint]:
    miner = _PresenceConstraintMiner(table, schema)
    mine_co_missingness_constraints(miner)
    mine_exclusion_constraints(miner)
    constraints = miner.constraints[len(schema.rules) :]
    if not schema.visits:
        return constraints
    column_types = {name: miner.column_types[name] for name in (*schema.visits.event, *presence_names)}
    columns = {name: column_type.parse_column(table[name]) for name, column_type in column_types.items()}
    return add_event_presence_constraints(constraints, ParsedTable(columns, column_types), schema.visits.event)
