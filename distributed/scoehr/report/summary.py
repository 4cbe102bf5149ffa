"""The privacy verdict, the terminal summary, and the titles and number formats of the metrics."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from scoehr.common.formatting import format_name_list
from scoehr.metrics.privacy.status import FLAGGED, INCONCLUSIVE, NOT_APPLICABLE
from scoehr.metrics.utility.tasks import COMPARISON_GROUPS
from scoehr.report.database_findings import describe_database, format_table_summary
from scoehr.report.effects import Finding, describe_effects
from scoehr.report.text_table import format_text_table

Metrics = dict[str, Any]

DISCLOSURE_ADVICE = (
    "In a schema file, state the `patient_key` and give each such column `kind: identifier` or `kind: text`."
    " To keep labels that many patients share, state `kind: category`."
)


_DETECTION_ADVERBS = ((0.56, "hardly"), (0.7, "sometimes"), (0.85, "often"), (math.inf, "easily"))
"""How well a classifier distinguishes synthetic from real rows, by exclusive upper bound on its AUC."""
_GROUP_HEADERS = ("synthetic", "real rows", "shuffled")
"""The terminal summary's column titles, in the order of `COMPARISON_GROUPS`."""
_SUMMARY_SEQUENCE_METRIC_COUNT = 2
_SUMMARY_COLUMN_COUNT = 3


class MetricDisplaySpec(NamedTuple):
    """How one utility metric is presented: its title, its number format, and how to read it."""

    title: str
    format_spec: str
    interpretation: str


METRIC_DISPLAY_SPECS = {
    "detection": MetricDisplaySpec(
        "Detection AUC", ".3f", "How well boosted trees distinguish the rows from real ones. 0.5 is chance level."
    ),
    "prediction": MetricDisplaySpec(
        "Prediction AUC", ".3f", "Trained on these rows, tested on real ones. Higher is better."
    ),
    "dimension": MetricDisplaySpec(
        "Dimension-wise distance", ".5f", "Difference in each column's distribution. Lower is better."
    ),
    "pcd": MetricDisplaySpec(
        "Correlation difference (PCD)", ".2f", "Difference in pairwise correlations. Lower is better."
    ),
    "log_cluster": MetricDisplaySpec(
        "Log-cluster", ".1f", "How unevenly clusters mix these rows with real ones. Lower is better."
    ),
    "sra": MetricDisplaySpec(
        "Ranking agreement (SRA)", ".2f", "Whether eight classifiers rank as on real rows. Higher is better."
    ),
    "rare_code_coverage": MetricDisplaySpec(
        "Rare codes covered", ".1%", "Categories with a frequency under 1% that also occur here. Higher is better."
    ),
    "codes_per_row": MetricDisplaySpec(
        "Codes per row", ".2f", "Mean number of flags set and codes recorded. Should match the real rows."
    ),
    "codes_per_row_distance": MetricDisplaySpec(
        "Codes per row, distance", ".3f", "Difference in the distribution of that number. Lower is better."
    ),
}


def format_estimate(result: dict[str, Any], format_spec: str) -> str:
    """Format an estimate with its standard deviation or its 95% confidence interval.

    Args:
        result: A `value` with either `deviation` or `low` and `high`, or else an `undefined` reason.
        format_spec: The format specification of each number.
    """
    if "undefined" in result:
        return "undefined"
    if "deviation" in result:
        return f"{result['value']:{format_spec}} ± {result['deviation']:{format_spec}}"
    return f"{result['value']:{format_spec}} ({result['low']:{format_spec}} to {result['high']:{format_spec}})"


def describe_disclosures(disclosures: Sequence[Mapping[str, Any]]) -> str:
    """List the column, the value count and the files of each entry of `disclosures`."""
    return "; ".join(
        f"{entry['value_count']:,} of column {entry['column']!r} in {', '.join(entry['files'])}"
        for entry in disclosures
    )


def get_subject(metrics: Metrics) -> str:
    """Return what `metrics` describes: `database` or `table`."""
    return "database" if "database" in metrics else "table"


def describe_privacy_verdict(metrics: Metrics) -> str:
    """Return one sentence that states the outcome of the privacy tests and the value search in `metrics`."""
    if metrics.get("disclosures"):
        disclosures = describe_disclosures(metrics["disclosures"])
        return f"Do not release: the output contains protected real values ({disclosures})."
    privacy = metrics["privacy"]
    if privacy is None:
        return "Privacy was not assessed, because the privacy tests were turned off."
    subject = get_subject(metrics)
    tests = [test for test in privacy["tests"].values() if test["status"] != NOT_APPLICABLE]
    if privacy["flagged"]:
        flagged_titles = [test["title"] for test in tests if test["status"] == FLAGGED]
        return (
            f"Do not release: the synthetic {subject} reveals information about its training patients in"
            f" {len(flagged_titles)} of {len(tests)} privacy tests ({'; '.join(flagged_titles)})."
        )
    if privacy["too_few"]:
        return (
            f"Too few {privacy['too_few']} to tell whether the synthetic {subject} reveals information about its"
            " training patients: the privacy tests are inconclusive."
        )
    if privacy["status"] == INCONCLUSIVE:
        reasons = [_explain_inconclusive_test(test) for test in tests if test["status"] == INCONCLUSIVE]
        if privacy["untested_columns"]:
            untested_names = format_name_list(privacy["untested_columns"])
            reasons.append(f"{untested_names} could not be compared with the real values")
        return f"Inconclusive: the privacy tests neither show nor rule out a leak ({'; '.join(filter(None, reasons))})."
    return f"No leak found: the synthetic {subject} passed all {len(tests)} privacy tests."


def _explain_inconclusive_test(test: dict[str, Any]) -> str | None:
    if "undefined" in test:
        return f"{test['title']} could not run, because {test['undefined']}"
    if test["effect"] >= test["least_effect"]:
        return f"{test['title']} reached its threshold but is not statistically significant"
    return None


def describe_utility(metrics: Metrics) -> list[Finding]:
    """Return the findings of `metrics` on effects, and then on detection and prediction, which can hide attenuation."""
    utility = metrics["utility"]
    unit = "patients" if "database" in metrics else "rows"
    sentences = []
    detection_auc = utility["detection"]["synthetic"].get("value")
    if detection_auc is not None:
        adverb = next(adverb for upper_bound, adverb in _DETECTION_ADVERBS if detection_auc < upper_bound)
        sentences.append(
            f"A classifier can {adverb} distinguish synthetic {unit} from real ones"
            f" (AUC {detection_auc:.2f}; 0.5 is chance level)."
        )
    synthetic_auc = utility["prediction"]["synthetic"].get("value")
    real_auc = utility["prediction"]["real"].get("value")
    if synthetic_auc is not None and real_auc is not None:
        sentences.append(
            f"A model of “{metrics['target']}” reaches an AUC of {synthetic_auc:.3f} on real patients when trained on"
            f" synthetic {unit}, and {real_auc:.3f} when trained on real ones."
        )
    return [*describe_effects(metrics), *describe_database(metrics), *map(Finding, sentences)]


def format_metrics_summary(metrics: Metrics) -> str:
    """Return the terminal summary of `metrics`: a table of scores, the notes, the effects, and last the verdict."""
    rows = []
    titles_by_reason: dict[str, list[str]] = {}
    for name, display_spec in METRIC_DISPLAY_SPECS.items():
        results = metrics["utility"][name]
        if reason := results["synthetic"].get("undefined"):
            titles_by_reason.setdefault(reason, []).append(display_spec.title)
        else:
            rows.append([display_spec.title, *_format_group_values(results, display_spec.format_spec)])
    for results in (metrics.get("histories") or [])[:_SUMMARY_SEQUENCE_METRIC_COUNT]:
        rows.append([results["title"], *_format_group_values(results, results["spec"])])
    lines = [format_text_table(["", *_GROUP_HEADERS], rows, _GROUP_HEADERS)]
    if "database" in metrics:
        lines = [format_table_summary(metrics["database"]), "", "Patients, each summarized across all tables:", *lines]
    lines += [f"{', '.join(titles)}: undefined, because {reason}." for reason, titles in titles_by_reason.items()]
    least_similar_names = [column["name"] for column in metrics["columns"][:_SUMMARY_COLUMN_COUNT]]
    lines.append(f"Least similar columns: {format_name_list(least_similar_names)}.")
    violated_count = sum(constraint["synthetic"] > 0 for constraint in metrics["rules"])
    if violated_count:
        lines.append(f"Synthetic rows violate {violated_count} of {len(metrics['rules'])} rules.")
    effect_lines = [finding.text for finding in [*describe_database(metrics), *describe_effects(metrics)]]
    return "\n".join([*lines, *metrics["notes"], *effect_lines, metrics["verdict"]])


def _format_group_values(results: dict[str, Any], format_spec: str) -> list[str]:
    """Format one metric's value for each comparison group, with a dash where it is undefined."""
    values = [results[group].get("value") for group in COMPARISON_GROUPS]
    return ["-" if value is None else format(value, format_spec) for value in values]
