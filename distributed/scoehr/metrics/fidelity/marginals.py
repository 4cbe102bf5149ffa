"""Compare each column's marginal distribution in the training, holdout and synthetic tables.

Small cells are suppressed: no value of fewer than k training patients is named or counted separately.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from scoehr.metrics.data.blocks import RowBlock
from scoehr.metrics.data.context import EvaluationContext
from scoehr.metrics.data.encoded_table import EncodedTable, MetricColumn
from scoehr.metrics.data.matrices import list_matrix_features
from scoehr.schema.patient_groups import count_distinct_patients, count_patients

MAX_DISPLAYED_CATEGORIES = 12


def _compute_bin_counts(table: EncodedTable) -> np.ndarray:
    column_counts = [
        np.bincount(bin_indices, minlength=column.bin_count)
        for column, bin_indices in zip(table.columns, table.compute_bin_indices(), strict=True)
    ]
    return np.concatenate(column_counts)


def compute_block_bin_counts(block: RowBlock) -> np.ndarray:
    """Return the concatenated histograms of the columns of `block`, shape (total_bin_count,)."""
    return _compute_bin_counts(block.encoded_table)


@dataclass(frozen=True)
class Histogram:
    """One column's distribution in each table, over groups of bins that meet the disclosure threshold."""

    column: MetricColumn
    bin_groups: list[list[int]]
    """Runs of numeric bins, then single categories, each of at least k training patients. The last pools the rest."""
    frequencies: dict[str, np.ndarray]
    """The fraction of rows in each group, shape (group_count,), for `train`, `holdout` and `synthetic`."""

    @classmethod
    def from_bin_counts(
        cls,
        column: MetricColumn,
        train_bin_indices: np.ndarray,
        train_patient_ids: np.ndarray,
        bin_counts: dict[str, np.ndarray],
        min_patient_count: int,
    ) -> Self:
        """Merge bins until each group meets the disclosure threshold, and normalize the counts.

        Args:
            column: The column's encoding.
            train_bin_indices: The bin of each training row, shape (row_count,).
            train_patient_ids: The patient of each training row, shape (row_count,).
            bin_counts: The rows in each bin, shape (bin_count,), for `train`, `holdout` and `synthetic`.
            min_patient_count: The minimum number of training patients in a group.
        """
        patient_counts = count_distinct_patients(train_bin_indices, train_patient_ids, column.bin_count)

        def has_minimum_support(bin_group: list[int]) -> bool:
            # The sum and the maximum bound the distinct count, and usually avoid a pass over the rows.
            if patient_counts[bin_group].sum() < min_patient_count:
                return False
            if patient_counts[bin_group].max() >= min_patient_count:
                return True
            group_patient_ids = train_patient_ids[np.isin(train_bin_indices, bin_group)]
            return count_patients(len(group_patient_ids), group_patient_ids) >= min_patient_count

        bin_groups: list[list[int]] = []
        ungrouped_bins: list[int] = []
        for bin_index in range(column.numeric_bin_count):
            ungrouped_bins.append(bin_index)
            if has_minimum_support(ungrouped_bins):
                bin_groups.append(ungrouped_bins)
                ungrouped_bins = []
        if bin_groups:
            bin_groups[-1] += ungrouped_bins
            ungrouped_bins = []
        other_bin = column.bin_count - 1
        for bin_index in range(column.numeric_bin_count, other_bin):
            if patient_counts[bin_index] >= min_patient_count:
                bin_groups.append([bin_index])
            else:
                ungrouped_bins.append(bin_index)
        bin_groups.append([*ungrouped_bins, other_bin])

        group_counts = {
            table_name: np.array([counts[bin_group].sum() for bin_group in bin_groups])
            for table_name, counts in bin_counts.items()
        }
        if not has_minimum_support(bin_groups[-1]):
            # Frequencies sum to 1, so omitting a small remainder would not hide it. It is added to the largest group.
            largest_group_index = group_counts["train"].argmax()
            for real_counts in (group_counts["train"], group_counts["holdout"]):
                remainder = real_counts[-1]
                real_counts[-1] = 0
                real_counts[largest_group_index] += remainder
        frequencies = {table_name: counts / counts.sum() for table_name, counts in group_counts.items()}
        return cls(column, bin_groups, frequencies)

    def compute_total_variation(self, table_name: str) -> float:
        """Return the total variation distance between the table `table_name` and the training table."""
        return float(np.abs(self.frequencies[table_name] - self.frequencies["train"]).sum() / 2)

    def format_group_label(self, bin_group: list[int]) -> str:
        """Return the category or the numeric range of `bin_group` as text."""
        column = self.column
        scaler = column.scaler
        first_bin = bin_group[0]
        last_bin = bin_group[-1]
        if not scaler or first_bin >= column.numeric_bin_count:
            return column.get_label(first_bin - column.numeric_bin_count + bool(scaler))
        lower_bound = column.format_number(scaler.bin_edges[first_bin - 1]) if first_bin else None
        if last_bin >= len(scaler.bin_edges):
            return f"≥ {lower_bound}" if lower_bound else column.get_label(0)
        # The upper bound is inclusive for integers, and exclusive otherwise.
        upper_bound = column.format_number(scaler.bin_edges[last_bin] - scaler.is_integer)
        is_zero_only = upper_bound == "0" and scaler.is_integer and scaler.minimum == 0
        if is_zero_only or lower_bound == upper_bound:
            return upper_bound
        if scaler.is_integer:
            return f"{lower_bound} to {upper_bound}" if lower_bound else f"≤ {upper_bound}"
        return f"{lower_bound} to <{upper_bound}" if lower_bound else f"< {upper_bound}"

    def to_dict(self) -> dict[str, Any]:
        """Return the column's entry in metrics.json. Categories after `MAX_DISPLAYED_CATEGORIES` are pooled."""
        numeric_group_count = sum(bin_group[0] < self.column.numeric_bin_count for bin_group in self.bin_groups)
        displayed_count = min(len(self.bin_groups) - 1, numeric_group_count + MAX_DISPLAYED_CATEGORIES)

        def pool_undisplayed_groups(frequencies: np.ndarray) -> np.ndarray:
            return np.append(frequencies[:displayed_count], frequencies[displayed_count:].sum())

        labels = [self.format_group_label(bin_group) for bin_group in self.bin_groups[:displayed_count]]
        labels.append(self.column.get_label(self.column.other_code))
        train_frequencies = pool_undisplayed_groups(self.frequencies["train"])
        synthetic_frequencies = pool_undisplayed_groups(self.frequencies["synthetic"])
        has_remainder = train_frequencies[-1] or synthetic_frequencies[-1]
        group_count = displayed_count + 1 if has_remainder else displayed_count
        return {
            "name": self.column.name,
            "kind": self.column.type_name,
            "distance": self.compute_total_variation("synthetic"),
            "real_distance": self.compute_total_variation("holdout"),
            "unknown": max(0, self.frequencies["synthetic"][-1] - self.frequencies["train"][-1]),
            "groups": labels[:group_count],
            "train": train_frequencies[:group_count],
            "synthetic": synthetic_frequencies[:group_count],
        }


def build_histograms(context: EvaluationContext, synthetic_bin_counts: np.ndarray) -> list[Histogram]:
    """Return a histogram per column of `context`. `synthetic_bin_counts` is the sum of `compute_block_bin_counts`."""
    train = context.train
    counts_by_table = {
        "train": _compute_bin_counts(train),
        "holdout": _compute_bin_counts(context.holdout),
        "synthetic": synthetic_bin_counts,
    }
    histograms = []
    start = 0
    for column, bin_indices in zip(train.columns, train.compute_bin_indices(), strict=True):
        end = start + column.bin_count
        bin_counts = {table_name: counts[start:end] for table_name, counts in counts_by_table.items()}
        histograms.append(
            Histogram.from_bin_counts(column, bin_indices, train.patient_ids, bin_counts, context.min_patient_count)
        )
        start = end
    return histograms


def compute_marginal_probabilities(histograms: list[Histogram]) -> dict[str, list[float]]:
    """Return each table's dimension-wise probabilities (the paper's figure 3), from the `histograms` of all columns."""
    group_index_by_first_bin = [
        {bin_group[0]: group_index for group_index, bin_group in enumerate(histogram.bin_groups[:-1])}
        for histogram in histograms
    ]
    probabilities: dict[str, list[float]] = {"train": [], "holdout": [], "synthetic": []}
    for feature in list_matrix_features([histogram.column for histogram in histograms]):
        if feature.code is None:
            continue
        histogram = histograms[feature.column_index]
        bin_index = feature.code + max(histogram.column.numeric_bin_count - 1, 0)
        group_index = group_index_by_first_bin[feature.column_index].get(bin_index)
        if group_index is not None:
            for table_name, table_probabilities in probabilities.items():
                table_probabilities.append(histogram.frequencies[table_name][group_index])
    return probabilities
