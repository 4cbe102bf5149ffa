"""A "Table 1": the characteristics of the training and synthetic rows, with their standardized differences."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from scoehr.metrics.data.context import EvaluationContext
from scoehr.metrics.data.encoded_table import EncodedTable
from scoehr.metrics.fidelity.marginals import Histogram

MAX_COLUMN_COUNT = 25
"""The number of columns in the table, unless the analysis has more."""
_SIGNIFICANT_DIGITS = 3

type CharacteristicRow = dict[str, Any]


def summarize_characteristics(
    context: EvaluationContext, synthetic: EncodedTable, histograms: Sequence[Histogram]
) -> list[CharacteristicRow]:
    """Return a row for each number and each level: first of the analysis, then of the columns that differ most.

    Args:
        context: The real tables and the options.
        synthetic: A sample of the synthetic rows, for the means and standard deviations.
        histograms: Each column's histogram. The proportions are taken from it, because it suppresses small cells.

    Returns:
        Rows with a `name`, a standardized `difference`, and for `train` and `synthetic` either a `proportion` or a
        `mean` and a `deviation`.
    """
    rows_by_column = {
        index: [*_summarize_numbers(context, synthetic, index), *_summarize_levels(histogram)]
        for index, histogram in enumerate(histograms)
        if histogram.column.type_name != "pseudonym" and not histogram.column.seconds_per_unit
    }
    analysis = context.analysis
    analysis_indices = [analysis.outcome_index, analysis.time_index, *analysis.covariate_indices] if analysis else []
    leading_indices = [index for index in analysis_indices if index is not None and index in rows_by_column]
    ranked_indices = sorted(
        rows_by_column, key=lambda index: -max((abs(row["difference"]) for row in rows_by_column[index]), default=0)
    )
    column_indices = list(dict.fromkeys([*leading_indices, *ranked_indices]))
    column_indices = column_indices[: max(MAX_COLUMN_COUNT, len(leading_indices))]
    return [row for index in column_indices for row in rows_by_column[index]]


def _compute_standardized_difference(means: Sequence[float], variances: Sequence[float]) -> float:
    """Return the second mean minus the first, in pooled standard deviations (Austin 2009)."""
    difference = means[1] - means[0]
    pooled_deviation = np.sqrt(np.mean(variances))
    if not pooled_deviation:
        return np.copysign(np.inf, difference) if difference else 0.0
    return difference / pooled_deviation


def _summarize_numbers(
    context: EvaluationContext, synthetic: EncodedTable, column_index: int
) -> list[CharacteristicRow]:
    """Winsorize both tables at the k-th most extreme training patients, whose values a mean could disclose."""
    train = context.train
    column = train.columns[column_index]
    if not column.scaler:
        return []
    train_values = train.get_numbers(column_index)
    synthetic_values = synthetic.get_numbers(column_index)
    values_by_patient = pd.Series(train_values).groupby(train.patient_ids)
    minima = np.sort(values_by_patient.min().dropna())
    maxima = np.sort(values_by_patient.max().dropna())
    k = context.min_patient_count
    if len(minima) < 2 * k or np.isnan(synthetic_values).all():
        return []
    samples = [values[~np.isnan(values)].clip(minima[k - 1], maxima[-k]) for values in (train_values, synthetic_values)]
    # Shifted, so that a constant column has a variance of exactly 0.
    shifted_samples = [sample - minima[k - 1] for sample in samples]
    difference = _compute_standardized_difference(
        [sample.mean() for sample in shifted_samples], [sample.var() for sample in shifted_samples]
    )
    row: CharacteristicRow = {"name": column.name, "difference": difference}
    for group, sample, shifted_sample in zip(("train", "synthetic"), samples, shifted_samples, strict=True):
        row[group] = {"mean": _round_significant(sample.mean()), "deviation": _round_significant(shifted_sample.std())}
    return [row]


def _round_significant(value: float) -> float:
    return float(f"{value:.{_SIGNIFICANT_DIGITS}g}")


def _summarize_levels(histogram: Histogram) -> list[CharacteristicRow]:
    """Return a row for each level. A flag's false value is omitted, because the other rows imply it."""
    column = histogram.column
    entry = histogram.to_dict()
    levels = list(zip(entry["groups"], entry["train"], entry["synthetic"], strict=True))
    numeric_group_count = sum(bin_group[0] < column.numeric_bin_count for bin_group in histogram.bin_groups[:-1])
    false_labels = {
        column.get_label(code)
        for label, code in column.code_by_label.items()
        if column.positive_code not in (None, code) and label is not None
    }
    return [
        {
            "name": f"{column.name} = {label}",
            "difference": _compute_standardized_difference(proportions, [value * (1 - value) for value in proportions]),
            "train": {"proportion": proportions[0]},
            "synthetic": {"proportion": proportions[1]},
        }
        for label, *proportions in levels[numeric_group_count:]
        if label not in false_labels
    ]
