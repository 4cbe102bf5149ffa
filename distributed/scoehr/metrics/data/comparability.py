"""Find synthetic columns whose representation differs from the real one, so that equal values compare as unequal."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
from scipy.stats import ks_2samp

from scoehr.common.errors import ScoehrError
from scoehr.io.partitions import PartitionedTable
from scoehr.metrics.data.context import EvaluationContext
from scoehr.metrics.data.encoded_table import EncodedTable

MAX_UNMATCHED_FRACTION = 0.2
"""A column cannot be compared if a larger fraction of its synthetic cells has no real counterpart."""
MAX_P_VALUE = 1e-6
"""The significance level at which the Kolmogorov-Smirnov test counts a numeric column as shifted."""


def require_readable_columns(source: PartitionedTable, context: EvaluationContext) -> None:
    """Raise `ScoehrError` for the first column of `source` that cannot be parsed as its type in `context`."""
    first_block = next(source.partitions[0].iterate_tables())
    for name, column_type in context.schema.modeled_columns.items():
        try:
            column_type.parse_column(first_block[name])
        except pa.ArrowException:
            raise ScoehrError(
                f"The synthetic column {name!r} has type {first_block[name].type}, which cannot be compared with the"
                f" training table's {column_type.kind} column. Convert it to the training table's type."
            ) from None


def find_incomparable_columns(context: EvaluationContext, sample: EncodedTable) -> dict[str, float]:
    """Return the fraction of unmatched cells for each column in which it exceeds `MAX_UNMATCHED_FRACTION`.

    A cell is unmatched if its label or format is unknown, or if its number is shifted, as by a change of unit. A code
    list is unmatched if it has fewer than half as many known codes per row as the real column.

    Args:
        context: The real tables.
        sample: A random sample of the synthetic rows.
    """
    unmatched_fractions = {
        column.name: _compute_unmatched_fraction(context.train, sample, column_index)
        for column_index, column in enumerate(sample.columns)
    }
    index_by_name = {column.name: column_index for column_index, column in enumerate(sample.columns)}
    for encoder in context.encoder.multi_hot_encoders:
        count_name, *flag_names = encoder.output_type_names
        del unmatched_fractions[count_name]
        flag_indices = [index_by_name[name] for name in flag_names]
        real_mean = _compute_mean_flag_count(context.train, flag_indices)
        synthetic_mean = _compute_mean_flag_count(sample, flag_indices)
        is_unmatched = synthetic_mean < real_mean / 2
        unmatched_fractions[encoder.column_name] = 1 - synthetic_mean / real_mean if is_unmatched else 0
    return {
        name: float(fraction) for name, fraction in unmatched_fractions.items() if fraction > MAX_UNMATCHED_FRACTION
    }


def exclude_columns(context: EvaluationContext, column_names: list[str]) -> EvaluationContext | None:
    """Return `context` without `column_names` in its encoded tables, or None if no column would remain."""
    excluded_names = set(column_names)
    for multi_hot_encoder in context.encoder.multi_hot_encoders:
        if multi_hot_encoder.column_name in column_names:
            excluded_names.update(multi_hot_encoder.output_type_names)
    column_indices = [index for index, column in enumerate(context.train.columns) if column.name not in excluded_names]
    if not column_indices:
        return None
    train = context.train.select_columns(column_indices)
    holdout = context.holdout.select_columns(column_indices)
    encoder = replace(context.encoder, columns=train.columns)
    return replace(context, encoder=encoder, train=train, holdout=holdout)


def _compute_mean_flag_count(table: EncodedTable, flag_indices: list[int]) -> float:
    return float(sum(np.mean(table.codes[index] == table.columns[index].positive_code) for index in flag_indices))


def _compute_unmatched_fraction(real: EncodedTable, synthetic: EncodedTable, column_index: int) -> float:
    """Return the larger of the excess of unknown labels and the two-sample Kolmogorov-Smirnov distance."""
    column = real.columns[column_index]
    synthetic_other_fraction = np.mean(synthetic.codes[column_index] == column.other_code)
    real_other_fraction = np.mean(real.codes[column_index] == column.other_code)
    unknown_fraction = float(synthetic_other_fraction - real_other_fraction)
    if not column.scaler:
        return unknown_fraction
    real_values = _drop_nan(real.scaled_values[column_index])
    synthetic_values = _drop_nan(synthetic.scaled_values[column_index])
    if min(len(real_values), len(synthetic_values)) < 2:
        return unknown_fraction
    ks_result = ks_2samp(real_values, synthetic_values, method="asymp")
    ks_distance = ks_result.statistic if ks_result.pvalue < MAX_P_VALUE else 0
    return max(unknown_fraction, ks_distance * len(synthetic_values) / len(synthetic))


def _drop_nan(values: np.ndarray) -> np.ndarray:
    return values[~np.isnan(values)]
