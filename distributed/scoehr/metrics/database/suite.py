"""Combine the metrics of a database. The result has the keys of a single table's metrics, and `database`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from scoehr.common.executor import MapFunction
from scoehr.common.formatting import format_name_list
from scoehr.io.partitions import PartitionedTable
from scoehr.metrics import suite
from scoehr.metrics.data.comparability import find_incomparable_columns
from scoehr.metrics.data.context import create_named_rng
from scoehr.metrics.database import cross_table
from scoehr.metrics.database.context import DatabaseContext, TableComparison
from scoehr.metrics.database.linked_database import qualify_name
from scoehr.metrics.database.privacy import DatabaseAttacks
from scoehr.metrics.database.structure import check_structure
from scoehr.metrics.database.trajectories import compare_trajectories
from scoehr.metrics.fidelity import correlations, marginals
from scoehr.metrics.fidelity.constraint_violations import build_violation_aggregator, compute_violation_rates
from scoehr.metrics.privacy.checklist import build_checklist_aggregators, build_privacy_checklist
from scoehr.metrics.privacy.status import add_overall_status
from scoehr.metrics.suite import QualityResult
from scoehr.metrics.utility import tasks
from scoehr.metrics.utility.tasks import EvaluationSamples
from scoehr.schema.table_schema import is_withheld

MAX_DETECTION_ROW_COUNT = 5_000
"""The rows of each side from which one table's detection AUC is estimated."""
_ANALYSIS_METRIC_NAMES = ("prediction", "sra", "regression", "survival")


def compute_database_metrics(
    context: DatabaseContext,
    privacy_tests: bool,
    mapper: MapFunction,
    *,
    target: str | None = None,
    time: str | None = None,
    covariates: Sequence[str] = (),
    check_representation: bool = True,
) -> dict[str, Any]:
    """Compute every metric of a database's report, as JSON-serializable values.

    Args:
        context: The databases and the options.
        privacy_tests: Whether to run the privacy attacks.
        mapper: Runs the metric tasks.
        target: See `DatabaseContext.compare_analysis`.
        time: The column of follow-up times.
        covariates: The columns of the regression.
        check_representation: Whether a column whose format, labels or unit differ from the training table's makes the
            privacy tests inconclusive.
    """
    root = str(context.schema.root)
    analysis_table, analysis = context.compare_analysis(target, time, covariates)
    patients = analysis if analysis_table == root else context.summarize_table(root)
    attacks = DatabaseAttacks(context)
    metrics = suite.compute_all_metrics(
        PartitionedTable.from_data(patients.synthetic.table),
        patients.context,
        privacy_tests,
        mapper,
        check_representation=False,
        attack_tests=attacks.build_tests(),
    )
    if analysis is not patients and analysis.context.analysis:
        metrics["utility"] |= _compute_analysis_metrics(analysis, mapper)
        metrics["target"] = analysis.context.analysis.outcome_name
    if privacy_tests:
        untested_names = [name for name, ids in attacks.persons_with_reused_values.items() if ids is None]
        untested_names += _find_untestable_columns(context) if check_representation else []
        metrics["privacy"] = add_overall_status(metrics["privacy"] | {"untested_columns": untested_names})

    comparisons = {
        name: comparison for name, comparison in context.table_comparisons.items() if len(comparison.synthetic.table)
    }
    columns = [entry for entry in metrics["columns"] if entry["name"] in patients.statistic_names]
    columns += [entry for name, comparison in comparisons.items() for entry in _compare_columns(name, comparison)]
    rules = [entry for name, comparison in comparisons.items() for entry in _check_rules(name, comparison)]
    # One patient's extreme statistic could decide a Pearson correlation.
    metrics |= correlations.summarize_correlation_errors(*cross_table.compute_rank_moments(patients))
    metrics |= {
        "columns": sorted(columns, key=lambda entry: -entry["distance"]),
        "rules": sorted(rules, key=lambda entry: -entry["synthetic"]),
        "checklist": _build_checklist(comparisons, attacks if privacy_tests else None),
        "withheld": [
            qualify_name(name, column_name)
            for name in context.schema.patient_tables
            for column_name in context.schema.tables[name].unmodeled_columns
        ],
        "patients": metrics["patients"] | {"synthetic": context.synthetic.person_count},
        "database": {
            "root": root,
            "analysis_table": analysis_table,
            "summary_columns": len(patients.context.train.columns),
            "tables": [_describe_table(context, name, mapper) for name in context.schema.patient_tables],
            "structure": check_structure(context),
            "child_counts": cross_table.compare_child_counts(context),
            "cross_table": [
                cross_table.compare_cross_table_correlations(name, context.summarize_table(name))
                for name in cross_table.list_summarized_tables(context)
            ],
            "trajectories": compare_trajectories(context),
        },
    }
    return suite.convert_to_json_types(metrics | {"notes": _build_notes(context, metrics)})


def compute_database_privacy(context: DatabaseContext, mapper: MapFunction = map) -> dict[str, Any]:
    """Run only the privacy attacks on the synthetic database of `context`, with `mapper`."""
    patients = context.summarize_table(str(context.schema.root))
    source = PartitionedTable.from_data(patients.synthetic.table)
    return suite.compute_privacy_metrics(source, patients.context, mapper, DatabaseAttacks(context).build_tests())


def compute_database_quality(context: DatabaseContext, privacy_tests: bool) -> QualityResult:
    """Score the synthetic database of `context` by its summary of each patient, and run its `privacy_tests`."""
    patients = context.summarize_table(str(context.schema.root))
    source = PartitionedTable.from_data(patients.synthetic.table)
    return suite.compute_quality_scores(source, patients.context, privacy_tests, DatabaseAttacks(context).build_tests())


def _compute_analysis_metrics(analysis: TableComparison, mapper: MapFunction) -> dict[str, Any]:
    if not (len(analysis.synthetic.table) and len(analysis.context.holdout)):
        undefined = {"undefined": "the target's table has no synthetic or no held-out rows"}
        by_group = dict.fromkeys(tasks.COMPARISON_GROUPS, undefined)
        return {"prediction": by_group, "sra": by_group, "regression": undefined, "survival": undefined}
    rng = create_named_rng(analysis.context.seed, "sample")
    sample = analysis.synthetic.encoded_table.sample_rows(tasks.MAX_SAMPLE_ROW_COUNT, rng)
    metric_tasks = {key: task for key, task in tasks.build_model_tasks().items() if key[0] in _ANALYSIS_METRIC_NAMES}
    samples = EvaluationSamples.from_context(analysis.context, sample)
    results = tasks.run_metric_tasks(samples, metric_tasks | tasks.build_subsample_tasks(), mapper)
    metrics = tasks.aggregate_task_results(results)
    return {name: metrics[name] for name in _ANALYSIS_METRIC_NAMES}


def _find_untestable_columns(context: DatabaseContext) -> list[str]:
    """Return the columns in which a copy could hide: those in another representation, or possibly renamed."""
    names = []
    for name, comparison in context.table_comparisons.items():
        rng = create_named_rng(context.seed, "sample")
        sample = comparison.synthetic.encoded_table.sample_rows(tasks.MAX_SAMPLE_ROW_COUNT, rng)
        column_types = comparison.context.schema.columns
        column_names = list(find_incomparable_columns(comparison.context, sample)) if len(sample) else []
        column_names = [column_name for column_name in column_names if not is_withheld(column_types.get(column_name))]
        if _list_extra_columns(context, name):
            column_names += context.absent_columns[name]
        names += [qualify_name(name, column_name) for column_name in column_names]
    return names


def _list_extra_columns(context: DatabaseContext, name: str) -> list[str]:
    real_names = context.train.tables[name].column_names
    return [column_name for column_name in context.synthetic.tables[name].column_names if column_name not in real_names]


def _compare_columns(name: str, comparison: TableComparison) -> list[dict[str, Any]]:
    histograms = marginals.build_histograms(
        comparison.context, marginals.compute_block_bin_counts(comparison.synthetic)
    )
    return [
        histogram.to_dict() | {"name": qualify_name(name, histogram.column.name), "column": histogram.column.name}
        for histogram in histograms
    ]


def _check_rules(name: str, comparison: TableComparison) -> list[dict[str, Any]]:
    """The real rates are omitted: one person can have many rows, so a rate may describe fewer than k people."""
    violation_counts = build_violation_aggregator(comparison.context)(comparison.synthetic)
    entries = compute_violation_rates(comparison.context, violation_counts, len(comparison.synthetic.table))
    return [{"rule": f"{name}: {entry['rule']}", "synthetic": entry["synthetic"]} for entry in entries]


def _build_checklist(comparisons: dict[str, TableComparison], attacks: DatabaseAttacks | None) -> list[dict[str, Any]]:
    """Merge the checklists of the tables, by topic and treatment."""
    entries_by_topic: dict[str, dict[str, Any]] = {}
    for name, comparison in comparisons.items():
        is_reused_by_column = None
        if attacks:
            is_reused_by_column = {
                column_name: bool(np.isin(ids, attacks.member_ids).any())
                for column_name in comparison.context.schema.unmodeled_columns
                if (ids := attacks.persons_with_reused_values[qualify_name(name, column_name)]) is not None
            }
        aggregators = build_checklist_aggregators(comparison.context)
        aggregates = {key: aggregate(comparison.synthetic) for key, aggregate in aggregators.items()}
        for entry in build_privacy_checklist(comparison.context, aggregates, is_reused_by_column):
            findings = entries_by_topic.setdefault(entry["topic"], entry | {"findings": []})["findings"]
            for finding in entry["findings"]:
                column_names = [qualify_name(name, column_name) for column_name in finding["columns"]]
                merged = next((other for other in findings if other["treatment"] == finding["treatment"]), None)
                if merged:
                    merged["columns"] += column_names
                else:
                    findings.append(finding | {"columns": column_names})
    return list(entries_by_topic.values())


def _describe_table(context: DatabaseContext, name: str, mapper: MapFunction) -> dict[str, Any]:
    """Return a table's row counts, and the detection AUC of its rows on their own."""
    row_counts: dict[str, int | None] = {}
    for group, database in context.databases.items():
        is_rare = group != "synthetic" and 0 < len(np.unique(database.get_person_ids(name))) < context.min_person_count
        row_counts[group] = None if is_rare else len(database.tables[name])
    groups = ("synthetic", "real")
    detection = {group: {"undefined": "it has no rows or no modeled column"} for group in groups}
    comparison = context.table_comparisons.get(name)
    if comparison and len(comparison.synthetic.table) and len(comparison.context.holdout):
        rng = create_named_rng(context.seed, "sample")
        sample = comparison.synthetic.encoded_table.sample_rows(MAX_DETECTION_ROW_COUNT, rng)
        samples = EvaluationSamples.from_context(comparison.context, sample)
        results = tasks.run_metric_tasks(samples, tasks.build_detection_tasks(groups), mapper)
        detection = {group: results["detection", group] for group in groups}
    return {"name": name, "parent": context.schema.get_parent(name), "rows": row_counts, "detection": detection}


def _build_notes(context: DatabaseContext, metrics: dict[str, Any]) -> list[str]:
    notes = []
    row_count = len(context.synthetic.root_person_ids)
    real_row_count = len(context.train.root_person_ids) + len(context.holdout.root_person_ids)
    if row_count > real_row_count:
        notes.append(
            f"The synthetic table {context.schema.root!r} has more rows ({row_count:,}) than the real one"
            f" ({real_row_count:,}). They add no information: confidence intervals from them will be too narrow."
        )
    if np.isin(context.holdout.root_person_ids, context.train.root_person_ids).any():
        notes.append(
            "Some patients are in both the training database and the holdout. The privacy tests count them as training"
            " patients. Split by patient to avoid this."
        )
    names = context.schema.patient_tables
    empty_names = [
        name for name in names if len(context.train.tables[name]) and not len(context.synthetic.tables[name])
    ]
    absent_names = [qualify_name(name, column) for name in names for column in context.absent_columns[name]]
    extra_names = [qualify_name(name, column) for name in names for column in _list_extra_columns(context, name)]
    extra_names += [
        name
        for name, table in context.synthetic.source_tables.items()
        if name not in context.schema.tables and len(table)
    ]
    unmatched_names = [
        column["name"] for column in metrics["columns"] if "column" in column and column["unknown"] > 0.2
    ]
    for description, listed_names in (
        ("Synthetic tables without rows", empty_names),
        ("Not in the synthetic database, so not measured", absent_names),
        ("Only in the synthetic database, so neither measured nor tested", extra_names),
        ("Columns in which many synthetic cells match no real level or format", unmatched_names),
    ):
        if listed_names:
            notes.append(f"{description}: {format_name_list(listed_names)}.")
    return notes
