"""Attribute inference with query access to the model: impute half of a real row's columns from the other half.

Unlike the other privacy tests, it needs the model as well as its output.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from scoehr.metrics.data.context import EvaluationContext, create_named_rng
from scoehr.metrics.data.encoded_table import UndefinedMetricError
from scoehr.metrics.privacy.hypothesis_tests import AttackResult
from scoehr.metrics.privacy.nearest_neighbors import MembershipSample, compute_non_modal_bins
from scoehr.schema.column_types import CodeListType
from scoehr.schema.constraints import get_code_list_constraints
from scoehr.schema.table_schema import Schema

IMPUTED_ROWS_PER_GROUP = 500

ImputeFunction = Callable[[pa.Table], pa.Table]
"""Takes rows with a subset of the table's columns, and returns them with all columns."""


def measure_imputation_leakage(context: EvaluationContext, impute_function: ImputeFunction) -> AttackResult:
    """Measure the fraction of a patient's non-modal hidden cells that imputation recovers.

    Args:
        context: The real tables. Holdout patients are the control group.
        impute_function: The model's imputation.
    """
    rng = create_named_rng(context.seed, "completion")
    sample = MembershipSample.from_context(context, IMPUTED_ROWS_PER_GROUP, rng)
    observed_names = _sample_observed_columns(context.schema, rng)
    if not observed_names:
        raise UndefinedMetricError("it needs two columns")
    hidden_indices = [
        index for index, column in enumerate(sample.encoded_table.columns) if column.name not in observed_names
    ]
    predicted_bins = []
    for table, row_indices in zip((context.train_table, context.holdout_table), sample.source_row_indices, strict=True):
        imputed_table = impute_function(table.select(observed_names).take(row_indices))
        predicted_bins.append(context.encoder(imputed_table, 0).select_columns(hidden_indices).compute_bin_indices())
    target_bins = compute_non_modal_bins(sample.encoded_table.select_columns(hidden_indices))
    correct_counts = (np.hstack(predicted_bins) == target_bins).sum(axis=0)
    target_counts = (target_bins >= 0).sum(axis=0)
    return sample.compare_accuracies(correct_counts, target_counts)


def _sample_observed_columns(schema: Schema, rng: np.random.Generator) -> list[str]:
    """Sample half of the columns. Code lists are always hidden, because they are the most sensitive columns."""
    code_list_names = {name for constraint in get_code_list_constraints(schema.rules) for name in constraint.columns}
    candidate_names = sorted(
        name
        for name, column_type in schema.modeled_columns.items()
        if name not in code_list_names and not isinstance(column_type, CodeListType)
    )
    observed_count = len(schema.modeled_columns) // 2
    return [candidate_names[index] for index in rng.permutation(len(candidate_names))[:observed_count]]
