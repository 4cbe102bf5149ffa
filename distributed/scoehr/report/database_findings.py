"""State in words whether a synthetic database keeps the structure of the real one, and the links between its tables."""

from typing import Any

from scoehr.common.formatting import format_name_list
from scoehr.report.effects import Finding
from scoehr.report.text_table import format_text_table

MAX_SLOPE_ERROR = 0.2
MAX_AUTOCORRELATION_ERROR = 0.1
"""Larger errors are shown as warnings."""
_MAX_LISTED_CHECK_COUNT = 3


def describe_database(metrics: dict[str, Any]) -> list[Finding]:
    """Return the findings of `metrics` on structure, cross-table correlations and time, or none for a single table."""
    database = metrics.get("database")
    if not database:
        return []
    findings = [_describe_structure(database["structure"])]
    for entry in database["cross_table"]:
        if entry["slope"] is not None:
            text = (
                f"Correlations between tables, per row of {entry['table']}, are {entry['slope']:z.2f} times the real"
                f" ones, over {entry['associations']:,} associated pairs."
            )
            findings.append(Finding(text, abs(entry["slope"] - 1) > MAX_SLOPE_ERROR))
    correlations = [
        [series[group]["autocorrelation"] for group in ("synthetic", "train", "holdout")]
        for series in database["trajectories"]
    ]
    correlations = [values for values in correlations if None not in values]
    if correlations:
        synthetic_error = sum(abs(synthetic - train) for synthetic, train, _ in correlations) / len(correlations)
        holdout_error = sum(abs(holdout - train) for _, train, holdout in correlations) / len(correlations)
        text = (
            f"The autocorrelation of {len(correlations):,} series differs from the training patients' by"
            f" {synthetic_error:.2f} on average; that of held-out patients by {holdout_error:.2f}."
        )
        findings.append(Finding(text, synthetic_error > holdout_error + MAX_AUTOCORRELATION_ERROR))
    return findings


def _describe_structure(checks: list[dict[str, Any]]) -> Finding:
    failed_titles = [f"{check['table']}: {check['title']}" for check in checks if check["failed"]]
    if not failed_titles:
        return Finding(f"The synthetic database passes all {len(checks):,} structure checks.")
    titles = format_name_list(failed_titles, _MAX_LISTED_CHECK_COUNT, format_name="“{}”".format)
    return Finding(
        f"The synthetic database fails {len(failed_titles):,} of {len(checks):,} structure checks: {titles}.", True
    )


def format_table_summary(database: dict[str, Any]) -> str:
    """Return a text table of each table's size, rows per parent and detection AUC, from the `database` metrics."""
    counts_by_table = {entry["table"]: entry for entry in database["child_counts"]}
    rows = []
    for table in database["tables"]:
        counts = counts_by_table.get(table["name"])
        means = [counts[group]["mean"] if counts else None for group in ("synthetic", "holdout")]
        aucs = [table["detection"][group].get("value") for group in ("synthetic", "real")]
        rows.append(
            [
                table["name"],
                f"{table['rows']['synthetic']:,}",
                *("-" if mean is None else f"{mean:,.2f}" for mean in means),
                *("-" if auc is None else f"{auc:.3f}" for auc in aucs),
            ]
        )
    headers = ("rows", "per parent", "held out", "detection AUC", "real rows")
    return format_text_table(["", *headers], rows, headers)
