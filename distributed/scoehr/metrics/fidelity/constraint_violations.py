"""The rate at which each table violates each of the schema's constraints."""

from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from scoehr.metrics.data.blocks import BlockAggregator, RowBlock
from scoehr.metrics.data.context import EvaluationContext, create_named_rng
from scoehr.metrics.data.target import BinaryTarget
from scoehr.schema.parsed_table import CellValue
from scoehr.schema.patient_groups import count_patients
from scoehr.schema.table_schema import Schema


def _select_reference_columns(context: EvaluationContext) -> pa.Table:
    column_names = {name for constraint in context.schema.rules for name in constraint.column_names}
    return context.train_table.select(sorted(column_names))


def _count_block_violations(schema: Schema, reference: pa.Table, block: RowBlock) -> np.ndarray:
    return np.array(schema.count_violations(block.table, reference), int)


def build_violation_aggregator(context: EvaluationContext) -> BlockAggregator:
    """Return an aggregator that counts the violations of each constraint in the schema of `context`."""
    return partial(_count_block_violations, context.schema, _select_reference_columns(context))


def compute_violation_rates(
    context: EvaluationContext, violation_counts: np.ndarray, synthetic_row_count: int
) -> list[dict[str, Any]]:
    """Return each constraint's violation rate in the synthetic, holdout (`real`) and column-shuffled tables.

    The list is in descending order of the synthetic rate. A constraint that mentions a value below the disclosure
    threshold is described by its column names only.

    Args:
        context: The real tables and their schema.
        violation_counts: The violations in the synthetic table, shape (constraint_count,).
        synthetic_row_count: The number of synthetic rows.
    """
    schema = context.schema
    reference = _select_reference_columns(context)
    rng = create_named_rng(context.seed, "rules")
    shuffled_table = pa.table(
        {name: reference[name].take(rng.permutation(len(reference))) for name in reference.column_names}
    )
    rates_by_group = {"synthetic": violation_counts / synthetic_row_count}
    for group, table in (("real", context.holdout_table), ("shuffled", shuffled_table)):
        rates_by_group[group] = np.array(schema.count_violations(table, reference)) / max(len(table), 1)
    train = context.train
    index_by_name = {column.name: column_index for column_index, column in enumerate(train.columns)}

    @cache
    def is_frequent_value(column_name: str, value: CellValue) -> bool:
        if column_name not in index_by_name:  # A code list is encoded under other names.
            encoders = context.encoder.multi_hot_encoders
            return any(value in encoder.frequent_codes for encoder in encoders if encoder.column_name == column_name)
        if value is None:
            return True
        has_value = BinaryTarget.from_column_value(train, index_by_name[column_name], str(value)).match_rows(train)
        patient_ids = train.patient_ids[has_value]
        return count_patients(len(patient_ids), patient_ids) >= context.min_patient_count

    entries: list[dict[str, Any]] = []
    for constraint_index, constraint in enumerate(schema.rules):
        is_disclosable = constraint.drop_rare_values(is_frequent_value) == constraint
        description = str(constraint) if is_disclosable else f"a rule on {', '.join(constraint.column_names)}"
        constraint_rates = {group: rates[constraint_index] for group, rates in rates_by_group.items()}
        entries.append({"rule": description} | constraint_rates)
    return sorted(entries, key=lambda entry: -entry["synthetic"])
