"""Render the metrics as a self-contained HTML report.

The report is released with the data, so no proportion in it may represent fewer than k records.
"""

import base64
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from scoehr.metrics.database.trajectories import MIN_PERSONS_PER_K
from scoehr.metrics.privacy import attacks
from scoehr.metrics.utility.tasks import COMPARISON_GROUPS
from scoehr.report import database_figures, effect_figures, effects, figures, summary

MAX_CHARTED_COLUMNS = 24
"""The number of histograms that are shown before the collapsed section."""
_COUNT_TOLERANCE = 0.01
"""Absorbs the rounding error of a count that is recovered from a stored proportion."""
_MIN_DISPLAYED_FRACTION = 0.00005
"""A smaller fraction would be rounded to 0.00%."""


def render_html_report(metrics: dict[str, Any]) -> str:
    """Return the HTML page for `metrics`, the content of metrics.json."""
    min_patient_count = metrics["k"]

    def is_below_threshold(count: float) -> bool:
        return 0 < count < min_patient_count - _COUNT_TOLERANCE

    def format_row_fraction(value: float, row_count: int) -> str:
        return f"under {min_patient_count} rows" if is_below_threshold(value * row_count) else format_percentage(value)

    environment = Environment(
        loader=PackageLoader("scoehr.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_percentage": format_percentage,
        "format_row_fraction": format_row_fraction,
        "format_estimate": summary.format_estimate,
        "format_effect": effects.format_effect,
        "format_number": effects.format_number,
        "format_count": "{:,}".format,
        "format_column_name": lambda name: name or "(no name)",
        "get_correlation_color": get_correlation_color,
    }
    environment.tests["below_threshold"] = is_below_threshold
    settings = metrics["provenance"].get("settings")
    return environment.get_template("report.html").render(
        metrics=metrics,
        plots={name: _encode_svg_data_uri(figure) for name, figure in _plot_figures(metrics).items()},
        metric_specs=summary.METRIC_DISPLAY_SPECS,
        comparison_groups=COMPARISON_GROUPS,
        model_specs=effects.MODEL_DISPLAY_SPECS,
        findings=summary.describe_utility(metrics),
        modified_fractions=metrics["provenance"].get("changed"),
        settings_yaml=settings and yaml.safe_dump(settings, sort_keys=False, allow_unicode=True),
        max_charted_columns=MAX_CHARTED_COLUMNS,
        subject=summary.get_subject(metrics),
        min_trajectory_patients=MIN_PERSONS_PER_K * min_patient_count,
        min_patients_per_group=attacks.MIN_PATIENTS_PER_GROUP,
        familywise_error_rate=attacks.FAMILYWISE_ERROR_RATE,
    )


def _plot_figures(metrics: dict[str, Any]) -> dict[str, Figure]:
    """Return the figures for which `metrics` has data, by their name in the templates."""
    privacy = metrics["privacy"] or {}
    figures_by_name = {}
    if metrics["probabilities"]["train"]:
        figures_by_name["probabilities"] = figures.plot_dimension_wise_probabilities(
            {"Dimension-wise probabilities": metrics["probabilities"]}
        )
    if "terms" in metrics["utility"]["regression"]:
        figures_by_name["forest"] = effect_figures.plot_forest(metrics["utility"]["regression"])
    if "curves" in metrics["utility"]["survival"]:
        figures_by_name["survival"] = effect_figures.plot_survival_curves(metrics["utility"]["survival"])
    if trajectories := database_figures.select_plotted_series(metrics.get("database", {}).get("trajectories", [])):
        figures_by_name["trajectories"] = database_figures.plot_trajectories(trajectories)
    if "roc" in privacy:
        figures_by_name["roc"] = figures.plot_membership_roc(privacy["roc"])
    if "thresholds" in privacy.get("cosine", {}):
        figures_by_name["cosine"] = figures.plot_membership_precision_recall(privacy["cosine"])
    return figures_by_name


def format_percentage(fraction: float, sign: str = "") -> str:
    """Format a fraction as a percentage, with more decimals below 1%.

    Args:
        fraction: The value, where 1 is 100%.
        sign: The sign option of the format specification: `+` or the empty string.
    """
    if not fraction:
        return "0%"
    if abs(fraction) < _MIN_DISPLAYED_FRACTION:
        return f"{fraction:+.3%}" if sign else "<0.01%"
    decimal_count = 2 if abs(fraction) < 0.01 else 1
    return f"{fraction:{sign}.{decimal_count}%}"


def get_correlation_color(correlation: float | None) -> str:
    """Return the CSS color of `correlation`, whose magnitude sets the opacity. None is gray.

    Positive values are blue and negative values orange, which most color-blind readers can distinguish.
    """
    if correlation is None:
        return "#ddd"
    color = "#1565c0" if correlation > 0 else "#d55e00"
    opacity = round(255 * min(abs(correlation), 1))
    return f"{color}{opacity:02x}"


def _encode_svg_data_uri(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(figures.render_svg(figure)).decode()
