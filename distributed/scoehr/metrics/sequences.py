"""Longitudinal fidelity: sequence lengths, intervals between visits, persistence, and detection on visit pairs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from scoehr.io.patient_id_column import PATIENT_ID_COLUMN, attach_patient_ids
from scoehr.metrics.data.blocks import BlockAggregates, BlockAggregator, RowBlock
from scoehr.metrics.data.context import EvaluationContext, create_named_rng
from scoehr.metrics.data.encoded_table import EncodedTable, MetricColumn, UndefinedMetricError
from scoehr.metrics.utility import classifiers
from scoehr.metrics.utility.tasks import COMPARISON_GROUPS, EvaluationSamples, MetricTask, try_compute_metric
from scoehr.schema import constraints
from scoehr.schema.column_types import CodeType
from scoehr.schema.parsed_table import SECONDS_PER_DAY, is_elementwise_equal
from scoehr.schema.visit_order import VisitOrdering
from scoehr.schema.visit_spec import VisitSpec, compute_ordinal_values

TARGET_SAMPLE_ROW_COUNT = 100_000
"""A larger table is sampled by patient to approximately this many rows."""
MAX_VISIT_PAIR_COUNT = 6_000
MAX_COLUMNS_PER_METRIC = 6
"""Each per-column metric is reported for at most this many columns."""
PAIR_DETECTION_TITLE = "Detection AUC, visit pairs"
MEAN_LENGTH_TITLE = "Visits per patient"
SEQUENCE_LENGTH_RANGES = {
    "one visit": (1, 1),
    "two visits": (2, 2),
    "three or four visits": (3, 4),
    "five or more visits": (5, np.inf),
}
INTERVAL_QUANTILES = {"lower quartile": 0.25, "median": 0.5, "upper quartile": 0.75}

_NEAR_CONSTANT_FREQUENCY = 0.95
"""A categorical column whose mode is at least this frequent gets no change indicator."""
_CHANGE_INDICATOR_COLUMN = MetricColumn("changed", "flag", ("0", "1"), np.array([0.5, 0.5, 0]), None)
_MATCH_COUNT_COLUMN = MetricColumn("non-modal match count", "category", (), np.full(4, 0.25), None)


def build_sequence_aggregators(context: EvaluationContext, synthetic_row_count: int) -> dict[str, BlockAggregator]:
    """Return an aggregator that samples whole patients from `synthetic_row_count` rows, if `context` has visits."""
    if not context.schema.visits:
        return {}
    return {"patient_sample": partial(_sample_block_patients, synthetic_row_count)}


def _sample_block_patients(total_row_count: int, block: RowBlock) -> list[pa.Table]:
    return [block.table.filter(_compute_patient_sample_mask(block.encoded_table.patient_ids, total_row_count))]


def _compute_patient_sample_mask(patient_ids: np.ndarray, total_row_count: int) -> np.ndarray:
    """Sample systematically by patient ID, which selects all of a patient's rows even if they span blocks."""
    stride = max(1, round(total_row_count / TARGET_SAMPLE_ROW_COUNT))
    return patient_ids % stride == 0


@dataclass(frozen=True)
class VisitSequenceSample:
    """All visits of a sample of patients.

    Each metric method returns `{"value": value}`, or raises `UndefinedMetricError`.
    """

    context: EvaluationContext
    table: pa.Table

    @classmethod
    def from_synthetic_aggregates(cls, context: EvaluationContext, aggregates: BlockAggregates) -> Self:
        """Take the sample from `aggregates`, the results of `build_sequence_aggregators` for `context`."""
        return cls(context, pa.concat_tables(aggregates["patient_sample"], promote_options="permissive"))

    @classmethod
    def from_real_table(cls, context: EvaluationContext, table: pa.Table, patient_ids: np.ndarray) -> Self:
        """Sample a real `table` of `context`, whose rows belong to `patient_ids`."""
        return cls(context, table.filter(_compute_patient_sample_mask(patient_ids, len(table))))

    def shuffle_patient_ids(self) -> "VisitSequenceSample":
        """Permute the patient IDs among the rows, as a baseline for a generator of independent rows."""
        permutation = create_named_rng(self.context.seed, "histories").permutation(len(self.table))
        patient_ids = self.table[PATIENT_ID_COLUMN].to_numpy()[permutation]
        return VisitSequenceSample(self.context, attach_patient_ids(self.table, patient_ids, linkage_description=""))

    @property
    def visit_spec(self) -> VisitSpec:
        return self.context.schema.visits or VisitSpec()

    @cached_property
    def visit_ordering(self) -> VisitOrdering:
        return VisitOrdering.from_table(self.table, self.context.schema, self.visit_spec.order)

    @cached_property
    def parsed_table(self) -> constraints.ParsedTable:
        return constraints.ParsedTable(self.context.schema.parse_table(self.table), self.context.schema.modeled_columns)

    def encode_rows(self, row_indices: np.ndarray) -> EncodedTable:
        """Encode the rows at `row_indices`."""
        return self.context.encoder(self.table.take(row_indices), 0)

    @property
    def min_pair_count(self) -> int:
        """The minimum number of visit pairs for a metric, which leaves k pairs in each quartile."""
        return 4 * self.context.min_patient_count

    @property
    def visit_pair_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """The row indices of the earlier and of the later visit of each consecutive pair, shape (pair_count,)."""
        earlier_rows, later_rows = self.visit_ordering.consecutive_row_pairs
        if len(earlier_rows) < self.min_pair_count:
            raise UndefinedMetricError("too few patients have a second visit")
        return earlier_rows, later_rows

    def _compute_fraction(self, mask: np.ndarray) -> dict[str, float]:
        """Return the mean of `mask`, unless its minority class is a nonzero count below the disclosure threshold."""
        minority_count = min(mask.sum(), (~mask).sum())
        if not len(mask) or 0 < minority_count < self.context.min_patient_count:
            raise UndefinedMetricError(f"it is based on fewer than {self.context.min_patient_count} records")
        return {"value": float(mask.mean())}

    def compute_length_fraction(self, min_length: float, max_length: float) -> dict[str, float]:
        """Return the fraction of patients with `min_length` to `max_length` visits, inclusive."""
        visit_counts = self.visit_ordering.visit_counts
        return self._compute_fraction((min_length <= visit_counts) & (visit_counts <= max_length))

    def compute_mean_length(self) -> dict[str, float]:
        """Return the mean number of visits per patient."""
        return {"value": float(self.visit_ordering.visit_counts.mean())}

    def compute_interval_quantile(self, quantile: float) -> dict[str, float]:
        """Return a `quantile` of the days between the starts of consecutive visits.

        The value is the mean of the k order statistics around the quantile, so that it discloses no single interval.
        """
        earlier_rows, later_rows = self.visit_pair_indices
        timestamps = self.parsed_table.get_numbers(str(self.visit_spec.order))
        intervals = timestamps[later_rows] - timestamps[earlier_rows]
        sorted_intervals = np.sort(intervals[~np.isnan(intervals)])
        if len(sorted_intervals) < self.min_pair_count:
            raise UndefinedMetricError("too few visits have dates")
        window_size = self.context.min_patient_count
        window_start = int(quantile * len(sorted_intervals)) - window_size // 2
        window = sorted_intervals[window_start : window_start + window_size]
        return {"value": float(window.mean() / SECONDS_PER_DAY)}

    def compute_code_recurrence_rate(self, column_names: list[str]) -> dict[str, float]:
        """Return the fraction of codes in `column_names` that recur at the next visit, among visits that have one."""
        earlier_rows, later_rows = self.visit_pair_indices
        entries = self.parsed_table.get_code_entries(column_names)
        next_row_by_row = np.full(len(self.table), -1)
        next_row_by_row[earlier_rows] = later_rows
        next_rows = next_row_by_row[entries.row_indices]
        vocabulary_size = len(entries.vocabulary)
        row_code_keys = entries.row_indices * vocabulary_size + entries.code_indices
        next_row_code_keys = next_rows * vocabulary_size + entries.code_indices
        return self._compute_fraction(np.isin(next_row_code_keys[next_rows >= 0], row_code_keys))

    def compute_unchanged_rate(self, column_name: str) -> dict[str, float]:
        """Return the fraction of visit pairs in which the column `column_name` is equal."""
        earlier_rows, later_rows = self.visit_pair_indices
        column = self.parsed_table.columns[column_name]
        is_unchanged = is_elementwise_equal(column.take_rows(earlier_rows), column.take_rows(later_rows))
        return self._compute_fraction(is_unchanged)

    def compute_decrease_rate(self, column_name: str) -> dict[str, float]:
        """Return the fraction of visit pairs in which the column `column_name` decreases."""
        earlier_rows, later_rows = self.visit_pair_indices
        ordinal_values = compute_ordinal_values(self.parsed_table, column_name)
        return self._compute_fraction(ordinal_values[later_rows] < ordinal_values[earlier_rows])

    def compute_post_terminal_rate(self) -> dict[str, float]:
        """Return the fraction of visit pairs whose earlier visit is terminal, such as a death."""
        earlier_rows, _ = self.visit_pair_indices
        return self._compute_fraction(self.visit_spec.is_terminal_visit(self.parsed_table)[earlier_rows])

    def compute_first_value_violation_rate(self, column_name: str) -> dict[str, float]:
        """Return the fraction of first visits at which the column `column_name` differs from its `first` value."""
        first_rows = self.visit_ordering.take_first_visits(1).row_indices
        return self._compute_fraction(~self.visit_spec.match_first_value(self.parsed_table, column_name)[first_rows])

    def compute_discontinuity_rate(self, column_name: str) -> dict[str, float]:
        """Return the fraction of visit pairs in which the column `column_name` violates its `continues` entry."""
        earlier_rows, later_rows = self.visit_pair_indices
        continuation = self.visit_spec.continues[column_name]
        is_match = continuation.match_rows(self.parsed_table, column_name, earlier_rows, later_rows)
        return self._compute_fraction(~is_match[self.parsed_table.is_present(continuation.previous)[earlier_rows]])

    def encode_visit_pairs(self) -> EncodedTable:
        """Encode a sample of consecutive visit pairs, with one row per pair and the columns of both visits.

        Trees cannot compare two columns directly, so the table also has each numeric column's difference, each
        categorical column's change indicator, and the number of equal non-modal cells.
        """
        earlier_rows, later_rows = self.visit_pair_indices
        rng = create_named_rng(self.context.seed, "pairs")
        pair_indices = rng.permutation(len(earlier_rows))[:MAX_VISIT_PAIR_COUNT]
        earlier = self.encode_rows(earlier_rows[pair_indices])
        later = self.encode_rows(later_rows[pair_indices])
        columns = [*earlier.columns, *later.columns]
        codes = [*earlier.codes, *later.codes]
        scaled_values = earlier.scaled_values | {
            len(earlier.columns) + column_index: values for column_index, values in later.scaled_values.items()
        }
        for column_index, column in enumerate(earlier.columns):
            if column.scaler:
                scaled_values[len(columns)] = later.scaled_values[column_index] - earlier.scaled_values[column_index]
                columns.append(replace(column, code_frequencies=np.array([1.0, 0.0])))
                codes.append(np.zeros(len(earlier), np.uint16))
            elif column.code_frequencies[0] < _NEAR_CONSTANT_FREQUENCY:
                columns.append(_CHANGE_INDICATOR_COLUMN)
                codes.append(earlier.codes[column_index] != later.codes[column_index])
        is_non_modal = earlier.codes > 0  # Code 0 is a column's most frequent category, or any number.
        columns.append(_MATCH_COUNT_COLUMN)
        codes.append(((earlier.codes == later.codes) & is_non_modal).sum(axis=0))
        return EncodedTable(tuple(columns), np.array(codes, np.uint16), scaled_values, earlier.patient_ids)


type _SequenceMetric = tuple[str, Callable[[VisitSequenceSample], dict[str, float]]]
"""A metric's format specification, and the function that computes it."""


def _build_sequence_metrics(context: EvaluationContext) -> dict[str, _SequenceMetric]:
    """Return the metrics that apply to the schema, by title."""
    schema = context.schema
    visit_spec = schema.visits or VisitSpec()
    column_types = schema.modeled_columns
    metrics: dict[str, _SequenceMetric] = {}

    def add_metric(title: str, format_spec: str, method: Callable[..., dict[str, float]], **arguments: Any) -> None:
        metrics[title] = (format_spec, partial(method, **arguments))

    add_metric(MEAN_LENGTH_TITLE, ".2f", VisitSequenceSample.compute_mean_length)
    for label, (min_length, max_length) in SEQUENCE_LENGTH_RANGES.items():
        title = f"Patients with {label}"
        add_metric(
            title, ".1%", VisitSequenceSample.compute_length_fraction, min_length=min_length, max_length=max_length
        )
    if visit_spec.order in column_types and column_types[visit_spec.order].kind == "date":
        for label, quantile in INTERVAL_QUANTILES.items():
            title = f"Days between visits, {label}"
            add_metric(title, ",.1f", VisitSequenceSample.compute_interval_quantile, quantile=quantile)
    code_column_groups = [constraint.columns for constraint in constraints.get_code_list_constraints(schema.rules)]
    grouped_names = {name for column_names in code_column_groups for name in column_names}
    code_column_groups += [
        [name]
        for name, column_type in column_types.items()
        if isinstance(column_type, CodeType) and name not in grouped_names
    ]
    for column_names in code_column_groups[:MAX_COLUMNS_PER_METRIC]:
        title = f"Codes that recur at the next visit: {column_names[0]}"
        add_metric(title, ".1%", VisitSequenceSample.compute_code_recurrence_rate, column_names=column_names)
    static_names = [name for name in visit_spec.fixed if name in column_types]
    for name in static_names[:MAX_COLUMNS_PER_METRIC]:
        title = f"Unchanged at the next visit: {name}"
        add_metric(title, ".2%", VisitSequenceSample.compute_unchanged_rate, column_name=name)
    for name in visit_spec.rising[:MAX_COLUMNS_PER_METRIC]:
        title = f"Falls at the next visit: {name}"
        add_metric(title, ".2%", VisitSequenceSample.compute_decrease_rate, column_name=name)
    if visit_spec.last:
        title = "Later visits that follow a death or another end"
        add_metric(title, ".2%", VisitSequenceSample.compute_post_terminal_rate)
    for name in list(visit_spec.first)[:MAX_COLUMNS_PER_METRIC]:
        title = f"First visits without the starting value: {name}"
        add_metric(title, ".2%", VisitSequenceSample.compute_first_value_violation_rate, column_name=name)
    for name, continuation in list(visit_spec.continues.items())[:MAX_COLUMNS_PER_METRIC]:
        title = f"Does not continue the previous {continuation.previous}: {name}"
        add_metric(title, ".2%", VisitSequenceSample.compute_discontinuity_rate, column_name=name)
    return metrics


def compute_sequence_metrics(
    context: EvaluationContext, aggregates: BlockAggregates
) -> tuple[list[dict[str, Any]], dict[Any, MetricTask]]:
    """Compute the sequence metrics of each comparison group, and prepare the detection of its visit pairs.

    Args:
        context: The real tables.
        aggregates: The results of `build_sequence_aggregators`.

    Returns:
        One entry per metric, and one task per group that distinguishes its visit pairs from the holdout's. Both are
        empty if the schema has no visits.
    """
    if not context.schema.visits:
        return [], {}
    train_sample = VisitSequenceSample.from_real_table(context, context.train_table, context.train.patient_ids)
    holdout_sample = VisitSequenceSample.from_real_table(context, context.holdout_table, context.holdout.patient_ids)
    samples_by_group = {
        "synthetic": VisitSequenceSample.from_synthetic_aggregates(context, aggregates),
        "real": train_sample,
        "shuffled": train_sample.shuffle_patient_ids(),
    }
    entries = [
        {"title": title, "spec": format_spec}
        | {group: try_compute_metric(metric, sample) for group, sample in samples_by_group.items()}
        for title, (format_spec, metric) in _build_sequence_metrics(context).items()
    ]
    holdout_pairs = try_compute_metric(holdout_sample.encode_visit_pairs)
    detection_tasks: dict[Any, MetricTask] = {}
    for group, sample in samples_by_group.items():
        group_pairs = try_compute_metric(sample.encode_visit_pairs)
        detection_tasks["pair_detection", group] = partial(_compute_pair_detection_auc, holdout_pairs, group_pairs)
    return entries, detection_tasks


def add_pair_detection_results(
    entries: list[dict[str, Any]], task_results: dict[Any, Any]
) -> list[dict[str, Any]] | None:
    """Remove the visit-pair detection results from `task_results`, and return them followed by `entries`.

    Return None if `entries` is empty, which means that the schema has no visits.
    """
    if not entries:
        return None
    aucs_by_group = {group: task_results.pop(("pair_detection", group)) for group in COMPARISON_GROUPS}
    return [{"title": PAIR_DETECTION_TITLE, "spec": ".3f"} | aucs_by_group, *entries]


def _compute_pair_detection_auc(
    holdout_pairs: EncodedTable | dict[str, str], group_pairs: EncodedTable | dict[str, str], samples: EvaluationSamples
) -> dict[str, Any]:
    """Run a classifier two-sample test on visit pairs. An undefined result in either argument is passed on."""
    if isinstance(holdout_pairs, dict):
        return holdout_pairs
    if isinstance(group_pairs, dict):
        return group_pairs
    return classifiers.compute_detection_auc(holdout_pairs, group_pairs, samples.seed)
