"""Independent tasks that compute the utility and fidelity metrics of each comparison group, and their aggregation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Self

import numpy as np

from scoehr.common.executor import MapFunction
from scoehr.metrics.data.analysis import Analysis
from scoehr.metrics.data.context import EvaluationContext, create_named_rng
from scoehr.metrics.data.encoded_table import EncodedTable, UndefinedMetricError
from scoehr.metrics.data.matrices import MatrixFeature
from scoehr.metrics.data.target import BinaryTarget
from scoehr.metrics.fidelity import distances
from scoehr.metrics.fidelity.distances import Subsample
from scoehr.metrics.utility import classifiers
from scoehr.metrics.utility.attenuation import compute_table_attenuation
from scoehr.metrics.utility.regression import compare_regressions
from scoehr.metrics.utility.regression_terms import select_covariates
from scoehr.metrics.utility.survival_curves import compare_survival_curves

SUBSAMPLE_COUNT = 5
MAX_SUBSAMPLE_ROW_COUNT = 10_000
MAX_SAMPLE_ROW_COUNT = SUBSAMPLE_COUNT * MAX_SUBSAMPLE_ROW_COUNT
"""The maximum number of rows of each table that the tasks hold in memory."""
MAX_CLASSIFIER_ROW_COUNT = 20_000
COMPARISON_GROUPS = ("synthetic", "real", "shuffled")
"""The synthetic rows and two baselines: the training rows, and those rows with each column permuted independently."""
MISSING_TARGET_MESSAGE = "it needs a --target"

SUBSAMPLE_METRICS: dict[str, Callable[[Subsample, Subsample], float]] = {
    "dimension": distances.compute_dimensionwise_distance,
    "pcd": distances.compute_correlation_difference,
    "log_cluster": distances.compute_log_cluster_score,
    "rare_code_coverage": distances.compute_rare_code_coverage,
    "codes_per_row": distances.compute_mean_codes_per_row,
    "codes_per_row_distance": distances.compute_code_count_distance,
}


@dataclass(frozen=True)
class EvaluationSamples:
    """At most `MAX_SAMPLE_ROW_COUNT` rows of each table, in random order. Each group is compared with the holdout."""

    holdout: EncodedTable
    tables_by_group: dict[str, EncodedTable]
    """One table for each of `COMPARISON_GROUPS`."""
    analysis: Analysis | None
    ranked_features: list[MatrixFeature]
    """The features in descending order of absolute correlation with the target."""
    min_patient_count: int
    seed: int
    max_subsample_row_count: int = MAX_SUBSAMPLE_ROW_COUNT

    @classmethod
    def from_context(cls, context: EvaluationContext, synthetic_sample: EncodedTable) -> Self:
        """Sample the real tables of `context`, and put the rows of `synthetic_sample` in random order."""
        rng = create_named_rng(context.seed, "samples")
        holdout = context.holdout.sample_rows(MAX_SAMPLE_ROW_COUNT, rng)
        train = context.train.sample_rows(MAX_SAMPLE_ROW_COUNT, rng)
        tables_by_group = {
            "real": train,
            "shuffled": train.shuffle_within_columns(rng),
            "synthetic": synthetic_sample.sample_rows(len(synthetic_sample), rng),
        }
        analysis = context.analysis
        ranked_features = []
        if analysis and analysis.event:
            ranked_features = classifiers.rank_features_by_correlation(analysis, train)
        return cls(holdout, tables_by_group, analysis, ranked_features, context.min_patient_count, context.seed)

    @property
    def subsample_row_count(self) -> int:
        return min(self.max_subsample_row_count, len(self.holdout), *map(len, self.tables_by_group.values()))

    @property
    def classifier_row_count(self) -> int:
        """The number of rows of every group that the boosted trees use."""
        return min(MAX_CLASSIFIER_ROW_COUNT, *map(len, self.tables_by_group.values()))

    def create_subsample(self, table: EncodedTable, subsample_index: int) -> Subsample:
        """Return subsample `subsample_index` of `table`.

        The subsamples are disjoint if the table has enough rows, and are otherwise sampled independently.
        """
        row_count = self.subsample_row_count
        rng = create_named_rng(self.seed, f"set {subsample_index}")
        if len(table) >= SUBSAMPLE_COUNT * row_count:
            rows = table.take_rows(subsample_index * row_count + np.arange(row_count))
        else:
            rows = table.sample_rows(row_count, rng)
        return Subsample(rows, int(rng.integers(2**31)))

    def require_analysis(self) -> Analysis:
        """Return the analysis, or raise `UndefinedMetricError` if there is none."""
        if self.analysis is None:
            raise UndefinedMetricError(MISSING_TARGET_MESSAGE)
        return self.analysis

    def require_target(self) -> BinaryTarget:
        """Return the binary target, or raise `UndefinedMetricError` if there is none."""
        event = self.require_analysis().event
        if event is None:
            raise UndefinedMetricError("it needs a binary --target, and this one is numeric")
        return event


MetricTask = Callable[[EvaluationSamples], Any]
"""A picklable function that computes one or more metrics."""


def try_compute_metric(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` with `arguments`, and return `{"undefined": reason}` if the metric is undefined."""
    try:
        return function(*arguments)
    except UndefinedMetricError as error:
        return {"undefined": str(error)}


def run_metric_tasks(samples: EvaluationSamples, tasks: dict[Any, MetricTask], mapper: MapFunction) -> dict[Any, Any]:
    """Run `tasks` on `samples` with `mapper`, and return each result under its task's key."""
    results = mapper(partial(_run_metric_task, samples), list(tasks.values()))
    return dict(zip(tasks, results, strict=True))


def _run_metric_task(samples: EvaluationSamples, task: MetricTask) -> Any:
    return try_compute_metric(task, samples)


def _compute_subsample_metrics(
    subsample_index: int, groups: Sequence[str], samples: EvaluationSamples
) -> dict[str, dict[str, Any]]:
    """Return {group: {metric name: value}} for one subsample of each group, against one of the holdout."""
    holdout_subsample = samples.create_subsample(samples.holdout, subsample_index)
    features = samples.ranked_features[: classifiers.RANKING_FEATURE_COUNT]

    def compute_aucs(subsample: Subsample) -> np.ndarray:
        return classifiers.compute_classifier_aucs(
            samples.require_target(), features, subsample.encoded_table, holdout_subsample.seed
        )

    get_holdout_aucs = cache(lambda: compute_aucs(holdout_subsample))

    def compute_ranking_agreement(_: Subsample, subsample: Subsample) -> float:
        return classifiers.compute_ranking_agreement(get_holdout_aucs(), compute_aucs(subsample))

    metrics = SUBSAMPLE_METRICS | {"sra": compute_ranking_agreement}
    results = {}
    for group in groups:
        subsample = samples.create_subsample(samples.tables_by_group[group], subsample_index)
        results[group] = {
            name: try_compute_metric(metric, holdout_subsample, subsample) for name, metric in metrics.items()
        }
    return results


def _run_detection_task(group: str, samples: EvaluationSamples) -> dict[str, float]:
    holdout = samples.holdout.take_first_rows(samples.classifier_row_count)
    return classifiers.compute_detection_auc(holdout, samples.tables_by_group[group], samples.seed)


def _run_prediction_task(group: str, samples: EvaluationSamples) -> dict[str, float]:
    train_table = samples.tables_by_group[group].take_first_rows(samples.classifier_row_count)
    test_table = samples.holdout.take_first_rows(MAX_CLASSIFIER_ROW_COUNT)
    return classifiers.compute_prediction_auc(samples.require_target(), test_table, train_table, samples.seed)


def _select_covariates(samples: EvaluationSamples) -> list[int]:
    train = samples.tables_by_group["real"]
    return select_covariates(samples.require_analysis(), train, samples.holdout, samples.min_patient_count)


def _run_regression_task(samples: EvaluationSamples) -> dict[str, Any]:
    """Compare the estimates with those of the training rows, which the synthetic rows replace in an analysis.

    The `real` group is therefore the holdout here.
    """
    tables_by_group = samples.tables_by_group | {"train": samples.tables_by_group["real"], "real": samples.holdout}
    return compare_regressions(
        samples.require_analysis(), _select_covariates(samples), tables_by_group, samples.min_patient_count
    )


def _run_survival_task(samples: EvaluationSamples) -> dict[str, Any]:
    analysis = samples.require_analysis()
    if analysis.time_index is None:
        raise UndefinedMetricError("it needs --time")
    tables = samples.tables_by_group
    return compare_survival_curves(
        analysis, _select_covariates(samples), tables["real"], tables["synthetic"], samples.min_patient_count
    )


def _run_attenuation_task(samples: EvaluationSamples) -> dict[str, Any]:
    tables = samples.tables_by_group
    rng = create_named_rng(samples.seed, "attenuation")
    return compute_table_attenuation(tables["real"], tables["synthetic"], samples.holdout, rng)


def build_subsample_tasks(groups: Sequence[str] = COMPARISON_GROUPS) -> dict[Any, MetricTask]:
    """Return one task per subsample, which computes `SUBSAMPLE_METRICS` and the ranking agreement for `groups`."""
    return {
        ("subsample", index): partial(_compute_subsample_metrics, index, groups) for index in range(SUBSAMPLE_COUNT)
    }


def build_detection_tasks(groups: Sequence[str]) -> dict[Any, MetricTask]:
    """Return one detection task for each of `groups`."""
    return {("detection", group): partial(_run_detection_task, group) for group in groups}


def build_model_tasks() -> dict[Any, MetricTask]:
    """Return the detection, prediction and regression tasks of all comparison groups."""
    tasks = build_detection_tasks(COMPARISON_GROUPS)
    for group in COMPARISON_GROUPS:
        tasks["prediction", group] = partial(_run_prediction_task, group)
    tasks["regression", None] = _run_regression_task
    tasks["survival", None] = _run_survival_task
    tasks["attenuation", None] = _run_attenuation_task
    return tasks


def aggregate_task_results(results: dict[Any, Any]) -> dict[str, Any]:
    """Arrange the `results` of the subsample and model tasks as {metric name: {group: result}}."""
    subsample_results = [results["subsample", index] for index in range(SUBSAMPLE_COUNT)]
    groups = list(subsample_results[0])
    metrics: dict[str, Any] = {}
    for name in [*SUBSAMPLE_METRICS, "sra"]:
        metrics[name] = {
            group: _compute_mean_and_std([result[group][name] for result in subsample_results]) for group in groups
        }
    for (name, group), result in results.items():
        if name == "subsample":
            continue
        if group is None:
            metrics[name] = result
        else:
            metrics.setdefault(name, {})[group] = result
    return metrics


def _compute_mean_and_std(values: list[Any]) -> dict[str, Any]:
    """Return the mean and standard deviation over the subsamples. A metric that is undefined on one is undefined."""
    undefined_result = next((value for value in values if isinstance(value, dict)), None)
    return undefined_result or {"value": float(np.mean(values)), "deviation": float(np.std(values, ddof=1))}
