"""Entry points that combine the metrics: the full evaluation, the paper's metrics, privacy only, and a tuning score."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from scoehr.common.errors import ScoehrError
from scoehr.common.executor import MapFunction
from scoehr.io.partitions import PartitionedTable
from scoehr.metrics.data.blocks import BlockAggregates, BlockAggregator, aggregate_blocks, select_block_rows
from scoehr.metrics.data.comparability import exclude_columns, find_incomparable_columns, require_readable_columns
from scoehr.metrics.data.context import EvaluationContext, create_named_rng
from scoehr.metrics.data.encoded_table import EncodedTable
from scoehr.metrics.fidelity import correlations, distances, marginals
from scoehr.metrics.fidelity.characteristics import summarize_characteristics
from scoehr.metrics.fidelity.constraint_violations import build_violation_aggregator, compute_violation_rates
from scoehr.metrics.privacy.attacks import PrivacyAttackSuite, PrivacyTest
from scoehr.metrics.privacy.checklist import build_checklist_aggregators, build_privacy_checklist
from scoehr.metrics.privacy.cosine_membership import run_cosine_membership_attack
from scoehr.metrics.privacy.imputation_attack import ImputeFunction
from scoehr.metrics.privacy.status import add_overall_status, merge_privacy_results
from scoehr.metrics.sequences import add_pair_detection_results, build_sequence_aggregators, compute_sequence_metrics
from scoehr.metrics.utility import classifiers, tasks
from scoehr.metrics.utility.tasks import (
    COMPARISON_GROUPS,
    MAX_SAMPLE_ROW_COUNT,
    MAX_SUBSAMPLE_ROW_COUNT,
    SUBSAMPLE_COUNT,
    EvaluationSamples,
)
from scoehr.schema.patient_groups import count_patients
from scoehr.schema.table_schema import is_withheld

PAPER_METRIC_NAMES = ("log_cluster", "sra", "pcd", "dimension", "detection")
MAX_TESTABLE_UNMATCHED_FRACTION = 0.5
"""A table with a larger fraction of unmatched cells in a column is rejected, unless its other columns show a leak."""


def _aggregate_and_sample_rows(
    source: PartitionedTable, context: EvaluationContext, aggregators: dict[str, BlockAggregator], mapper: MapFunction
) -> BlockAggregates:
    """Run `aggregators` over `source`, and add a random `sample` of its rows for the in-memory metrics."""
    rng = create_named_rng(context.seed, "sample")
    row_indices = rng.choice(source.row_count, min(source.row_count, MAX_SAMPLE_ROW_COUNT), replace=False)
    aggregators = aggregators | {"sample": partial(select_block_rows, np.sort(row_indices))}
    aggregates = aggregate_blocks(source, context.encoder, aggregators, mapper)
    return aggregates | {"sample": EncodedTable.concatenate_tables(aggregates["sample"])}


def compute_all_metrics(
    source: PartitionedTable,
    context: EvaluationContext,
    privacy_tests: bool,
    mapper: MapFunction,
    *,
    impute_function: ImputeFunction | None = None,
    check_representation: bool = True,
    attack_tests: Mapping[str, PrivacyTest] | None = None,
) -> dict[str, Any]:
    """Compute every metric of the report, as JSON-serializable values.

    Args:
        source: The synthetic table.
        context: The real tables and the options.
        privacy_tests: Whether to run the privacy attacks.
        mapper: Runs the block aggregation and the metric tasks.
        impute_function: The model's imputation, for the imputation attack.
        check_representation: Whether to repeat the privacy attacks without the columns whose format, labels or unit
            differ from the training table's.
        attack_tests: The privacy tests, if they are not `PRIVACY_TESTS`.

    Raises:
        ScoehrError: If a synthetic column cannot be compared with the training table.
    """
    require_readable_columns(source, context)
    attacks = PrivacyAttackSuite(context, source, impute_function, attack_tests) if privacy_tests else None
    aggregators: dict[str, BlockAggregator] = {
        "bin_counts": marginals.compute_block_bin_counts,
        "moments": correlations.compute_block_moments,
        "violation_counts": build_violation_aggregator(context),
        **build_checklist_aggregators(context),
        **build_sequence_aggregators(context, source.row_count),
    }
    if attacks:
        aggregators |= attacks.aggregators
    aggregates = _aggregate_and_sample_rows(source, context, aggregators, mapper)

    sequence_entries, pair_detection_tasks = compute_sequence_metrics(context, aggregates)
    samples = EvaluationSamples.from_context(context, aggregates["sample"])
    metric_tasks = tasks.build_model_tasks() | tasks.build_subsample_tasks()
    if attacks:
        metric_tasks["cosine"] = run_cosine_membership_attack
    task_results = tasks.run_metric_tasks(samples, metric_tasks | pair_detection_tasks, mapper)
    sequence_metrics = add_pair_detection_results(sequence_entries, task_results)

    privacy_results = None
    is_reused_by_column = None
    if attacks:
        privacy_results = attacks.evaluate_attacks(aggregates) | {"cosine": task_results.pop("cosine")}
        if check_representation:
            privacy_results = _retest_comparable_columns(source, context, aggregates["sample"], privacy_results, mapper)
        is_reused_by_column = attacks.detect_reuse_by_column(aggregates)

    histograms = marginals.build_histograms(context, aggregates["bin_counts"])
    column_entries = [histogram.to_dict() for histogram in histograms]
    metrics = {
        "rows": {"synthetic": source.row_count, "train": len(context.train), "holdout": len(context.holdout)},
        "patients": {
            "train": count_patients(len(context.train), context.train.patient_ids),
            "holdout": count_patients(len(context.holdout), context.holdout.patient_ids),
        },
        "target": context.analysis.outcome_name if context.analysis else None,
        "k": context.min_patient_count,
        "seed": context.seed,
        "protocol": _describe_protocol(samples),
        "utility": tasks.aggregate_task_results(task_results),
        "histories": sequence_metrics,
        "privacy": privacy_results,
        "rules": compute_violation_rates(context, aggregates["violation_counts"], source.row_count),
        "checklist": build_privacy_checklist(context, aggregates, is_reused_by_column),
        "withheld": [name for name in context.schema.unmodeled_columns if name not in context.absent_column_names],
        "columns": sorted(column_entries, key=lambda entry: -entry["distance"]),
        "characteristics": summarize_characteristics(context, aggregates["sample"], histograms),
        "probabilities": marginals.compute_marginal_probabilities(histograms),
        **correlations.summarize_correlation_errors(context, aggregates["moments"]),
    }
    return convert_to_json_types(metrics)


def _describe_protocol(samples: EvaluationSamples) -> dict[str, int]:
    return {"sets": SUBSAMPLE_COUNT, "set_rows": samples.subsample_row_count}


def _retest_comparable_columns(
    source: PartitionedTable,
    context: EvaluationContext,
    sample: EncodedTable,
    privacy_results: dict[str, Any],
    mapper: MapFunction,
) -> dict[str, Any]:
    """Repeat the privacy tests without the columns that cannot be compared, which would hide a copied row."""
    unmatched_fractions = find_incomparable_columns(context, sample)
    comparable_context = exclude_columns(context, list(unmatched_fractions)) if unmatched_fractions else None
    if comparable_context:
        retest_results = compute_privacy_metrics(source, comparable_context, mapper)
        privacy_results = merge_privacy_results(
            privacy_results, retest_results, "without the columns that cannot be compared"
        )
    # Pseudonyms differ from the real names by design.
    untested_names = [name for name in unmatched_fractions if not is_withheld(context.schema.columns.get(name))]
    unreadable_names = [name for name in untested_names if unmatched_fractions[name] > MAX_TESTABLE_UNMATCHED_FRACTION]
    if unreadable_names and not privacy_results["flagged"]:
        raise ScoehrError(
            f"The privacy tests cannot compare the synthetic columns {', '.join(map(repr, unreadable_names))} with the"
            " training table: most of their cells have a different format, label or unit. Convert them to the training"
            " table's representation, or pass --no-privacy-tests to measure utility only."
        )
    # An extra synthetic column may be an absent real column under another name.
    has_extra_columns = any(name not in context.train_table.column_names for name in source.column_names)
    if has_extra_columns:
        untested_names += context.absent_column_names
    untested_columns = [*privacy_results["untested_columns"], *untested_names]
    return add_overall_status(privacy_results | {"untested_columns": untested_columns})


def compute_paper_metrics(
    source: PartitionedTable,
    context: EvaluationContext,
    mapper: MapFunction,
    groups: Sequence[str] = COMPARISON_GROUPS,
    max_subsample_row_count: int = MAX_SUBSAMPLE_ROW_COUNT,
) -> dict[str, Any]:
    """Compute only `PAPER_METRIC_NAMES` and the dimension-wise probabilities, as JSON-serializable values.

    Args:
        source: The synthetic table.
        context: The real tables and the options.
        mapper: Runs the block aggregation and the metric tasks.
        groups: The comparison groups to score.
        max_subsample_row_count: The maximum number of rows in each subsample.
    """
    aggregates = _aggregate_and_sample_rows(source, context, {"bin_counts": marginals.compute_block_bin_counts}, mapper)
    samples = EvaluationSamples.from_context(context, aggregates["sample"])
    samples = replace(samples, max_subsample_row_count=max_subsample_row_count)
    metric_tasks = tasks.build_subsample_tasks(groups) | tasks.build_detection_tasks(groups)
    utility_metrics = tasks.aggregate_task_results(tasks.run_metric_tasks(samples, metric_tasks, mapper))
    histograms = marginals.build_histograms(context, aggregates["bin_counts"])
    metrics = {
        "protocol": _describe_protocol(samples),
        "utility": {name: utility_metrics[name] for name in PAPER_METRIC_NAMES},
        "probabilities": marginals.compute_marginal_probabilities(histograms),
    }
    return convert_to_json_types(metrics)


def compute_privacy_metrics(
    source: PartitionedTable,
    context: EvaluationContext,
    mapper: MapFunction = map,
    attack_tests: Mapping[str, PrivacyTest] | None = None,
) -> dict[str, Any]:
    """Run only the privacy attacks, except the imputation attack and the paper's cosine attack.

    Args:
        source: The synthetic table.
        context: The real tables and the options.
        mapper: Runs the block aggregation.
        attack_tests: The privacy tests, if they are not `PRIVACY_TESTS`.
    """
    attacks = PrivacyAttackSuite(context, source, tests=attack_tests)
    aggregates = _aggregate_and_sample_rows(source, context, attacks.aggregators, mapper)
    return convert_to_json_types(attacks.evaluate_attacks(aggregates))


@dataclass(frozen=True)
class QualityResult:
    """The metrics by which models are ranked during tuning."""

    detection: float
    """The detection AUC."""
    dimension: float
    """The dimension-wise distance."""
    pcd: float
    """The pairwise correlation difference."""
    memorises: bool | None
    """Whether a privacy test flags the rows. None if the tests were inconclusive or were not run."""

    @property
    def score(self) -> float:
        """Lower is better. The detection AUC saturates at 1, so the dimension-wise distance ranks poor models."""
        return self.detection + self.dimension


def compute_quality_scores(
    source: PartitionedTable,
    context: EvaluationContext,
    privacy_tests: bool,
    attack_tests: Mapping[str, PrivacyTest] | None = None,
) -> QualityResult:
    """Score a synthetic table quickly, on one subsample and in this process.

    Args:
        source: The synthetic table.
        context: The real tables and the options.
        privacy_tests: Whether to run the privacy attacks.
        attack_tests: The privacy tests, if they are not `PRIVACY_TESTS`.
    """
    attacks = PrivacyAttackSuite(context, source, tests=attack_tests) if privacy_tests else None
    aggregates = _aggregate_and_sample_rows(source, context, attacks.aggregators if attacks else {}, map)
    row_count = min(MAX_SUBSAMPLE_ROW_COUNT, len(context.holdout), source.row_count)
    rng = create_named_rng(context.seed, "quality")
    real = distances.Subsample(context.holdout.sample_rows(row_count, rng))
    synthetic = distances.Subsample(aggregates["sample"].sample_rows(row_count, rng))
    return QualityResult(
        detection=classifiers.compute_validation_detection_auc(
            context.train, context.holdout, aggregates["sample"], context.seed
        ),
        dimension=distances.compute_dimensionwise_distance(real, synthetic),
        pcd=distances.compute_correlation_difference(real, synthetic),
        memorises=attacks.evaluate_attacks(aggregates)["flagged"] if attacks else None,
    )


def convert_to_json_types(value: Any) -> Any:
    """Convert `value` recursively to JSON types.

    Non-finite floats become None. Other floats are rounded to six significant digits, so that the result does not
    depend on the order of summation.
    """
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: convert_to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_to_json_types(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.6g}") if np.isfinite(value) else None
    return value
