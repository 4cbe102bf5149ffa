"""Render a model comparison as a Markdown table, corresponding to the paper's Tables 2 to 4."""

import re
from typing import Any

from scoehr.report.summary import format_estimate

METRIC_COLUMNS = {
    "log_cluster": ("Log-cluster", ".1f"),
    "sra": ("SRA", ".2f"),
    "pcd": ("PCD", ".1f"),
    "dimension": ("Dimension-wise distance", ".4f"),
    "detection": ("Detection AUC", ".3f"),
}
"""The column title and the format specification of each metric."""
REFERENCE_ROW_LABELS = {"real": "*Real against real*", "shuffled": "*Shuffled columns*"}


def render_comparison_markdown(comparison: dict[str, Any]) -> str:
    """Return the table and its notes for `comparison`, the result of `compare_models`."""
    metric_titles = [title for title, _ in METRIC_COLUMNS.values()]
    header = ["Model", *metric_titles, "Training, s (CPU)", "Sampling, s (CPU)"]
    rows = [header, ["---"] * len(header)]
    for name, model in comparison["models"].items():
        seconds = model["seconds"]
        durations = [f"{seconds[stage]:,.0f} ({seconds[f'{stage}_cpu']:,.0f})" for stage in ("train", "sample")]
        rows.append([_escape_markdown(name), *_format_metric_cells(model["utility"], "synthetic"), *durations])
    for group, label in REFERENCE_ROW_LABELS.items():
        rows.append([label, *_format_metric_cells(comparison["references"], group), "", ""])
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join([table, *_build_notes(comparison)]) + "\n"


def _build_notes(comparison: dict[str, Any]) -> list[str]:
    """Describe the protocol, the resumed models, the undefined metrics and the failed models."""
    protocol = comparison["protocol"]
    models = comparison["models"]
    notes = [
        f"Mean ± standard deviation over {protocol['sets']} sets of {protocol['set_rows']:,} rows, each compared with"
        " held-out real rows. Detection AUC has its 95% confidence interval. Higher is better for SRA, 0.5 is best for"
        " detection, and lower is better for the rest."
    ]
    for name, model in models.items():
        if model["resumed"]:
            notes.append(f"{_escape_markdown(name)} was resumed, so its training time excludes the earlier run.")
    utility_results = [comparison["references"], *(model["utility"] for model in models.values())]
    undefined_notes = [
        f"Where {title} is undefined, {result['undefined']}."
        for utility in utility_results
        for metric_name, (title, _) in METRIC_COLUMNS.items()
        for result in utility[metric_name].values()
        if "undefined" in result
    ]
    notes.extend(dict.fromkeys(undefined_notes))
    for name, reason in comparison["failed"].items():
        notes.append(f"{_escape_markdown(name)} failed: {_escape_markdown(reason)}")
    return notes


def _format_metric_cells(utility: dict[str, Any], group: str) -> list[str]:
    return [format_estimate(utility[name][group], format_spec) for name, (_, format_spec) in METRIC_COLUMNS.items()]


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\|*<\[`])", r"\\\1", text)
