"""The report's plots. They use no global pyplot state, and contain no column names or values."""

import io
import warnings
from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, NullLocator

REAL_COLOR = "#8a94a0"
SYNTHETIC_COLOR = "#1565c0"
_THRESHOLD_COLORS = ("#e69f00", "#009e73", "#0072b2", "#b0457f")
REFERENCE_LINE_COLOR = "#444"
_PANEL_SPACING_INCHES = 0.85
_MAX_VECTOR_POINT_COUNT = 3000
"""A larger scatter plot is rasterized, to limit the size of the SVG."""


def render_svg(figure: Figure) -> bytes:
    """Serialize `figure` as deterministic SVG, with its text as text elements instead of paths."""
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "scoehr", "svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Glyph .* missing from font|Matplotlib currently does not support"
        )  # The browser renders the text.
        figure.savefig(buffer, format="svg", dpi=150, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return buffer.getvalue()


def create_subplots(
    row_count: int, column_count: int, panel_width: float, panel_height: float
) -> tuple[Figure, np.ndarray]:
    """Create a grid of axes, shape (`row_count`, `column_count`), each `panel_width` by `panel_height` inches.

    The margins are fixed, because a layout engine would take longer than the rendering.
    """
    figure = Figure(
        (column_count * (panel_width + _PANEL_SPACING_INCHES) + 0.1, row_count * (panel_height + _PANEL_SPACING_INCHES))
    )
    figure_width, figure_height = figure.get_size_inches()
    margins = {
        "left": 0.75 / figure_width,
        "right": 1 - 0.2 / figure_width,
        "bottom": 0.52 / figure_height,
        "top": 1 - 0.33 / figure_height,
    }
    spacing = {"wspace": _PANEL_SPACING_INCHES / panel_width, "hspace": _PANEL_SPACING_INCHES / panel_height}
    panels = figure.subplots(row_count, column_count, squeeze=False, gridspec_kw=margins | spacing)
    for axes in panels.flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=9)
    return figure, panels


def _configure_parity_axes(axes: Axes, log_minimum: float | None) -> None:
    """Show percentages on both axes and the identity line. If `log_minimum` is set, use log scales from it."""
    if log_minimum:
        axes.set(xscale="log", yscale="log")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda proportion, _: f"{100 * proportion:g}%"))
        axis.set_minor_locator(NullLocator())
    limits = (log_minimum * 0.8, 1.2) if log_minimum else (-0.02, 1.02)
    axes.plot(limits, limits, color=REFERENCE_LINE_COLOR, linewidth=0.7, zorder=0)
    axes.set(xlim=limits, ylim=limits)


def plot_dimension_wise_probabilities(probabilities_by_model: Mapping[str, dict[str, list[float]]]) -> Figure:
    """Plot dimension-wise probabilities on linear and on log axes, as in the paper's Figure 3.

    Args:
        probabilities_by_model: For each panel title, the proportion of each category in the `train`, `holdout` and
            `synthetic` rows.
    """
    row_count, column_count = (1, 2) if len(probabilities_by_model) == 1 else (2, len(probabilities_by_model))
    figure, panels = create_subplots(row_count, column_count, 3.6, 3.2)
    for (title, probabilities), axes_pair in zip(probabilities_by_model.items(), panels.reshape(2, -1).T, strict=True):
        log_minimum = min(probabilities["train"], default=0.02) / 2
        for axes, axis_minimum in zip(axes_pair, (None, log_minimum), strict=True):
            _configure_parity_axes(axes, axis_minimum)
            for group, color, label in (
                ("holdout", REAL_COLOR, "held-out real rows"),
                ("synthetic", SYNTHETIC_COLOR, "synthetic"),
            ):
                proportions = np.maximum(probabilities[group], axis_minimum or 0)
                axes.scatter(
                    probabilities["train"],
                    proportions,
                    s=11,
                    c=color,
                    alpha=0.6,
                    linewidths=0,
                    label=label,
                    rasterized=len(proportions) > _MAX_VECTOR_POINT_COUNT,
                )
            axes.set(xlabel="proportion of training rows", ylabel="proportion of compared rows")
            axes.set_title(f"{title}, log axes" if axis_minimum else title, fontsize=10, parse_math=False)
    panels[0, 0].legend(frameon=False, fontsize=9, loc="upper left")
    return figure


def plot_membership_roc(roc: dict[str, list[float]]) -> Figure:
    """Plot `roc`, the `false_positives` and `true_positives` rates of the membership test, on log axes."""
    figure, panels = create_subplots(1, 1, 3.4, 2.9)
    axes = panels[0, 0]
    log_minimum = roc["false_positives"][0]
    _configure_parity_axes(axes, log_minimum)
    axes.plot(roc["false_positives"], np.maximum(roc["true_positives"], log_minimum), color=SYNTHETIC_COLOR)
    axes.set(xlabel="false positive rate (held-out patients)", ylabel="true positive rate (training patients)")
    axes.set_title("Calibrated membership test", fontsize=10)
    return figure


def plot_membership_precision_recall(cosine: dict[str, Any]) -> Figure:
    """Plot the precision and recall of the paper's membership test, as in its Figure 2.

    Args:
        cosine: The `cosine` entry of the privacy metrics. The bands show one standard deviation over its repeats.
    """
    figure, panels = create_subplots(2, 2, 3.6, 1.7)
    experiments = (
        ("by_known", "patients known to the attacker", f"{cosine['synthetic_rows']:,} synthetic rows"),
        ("by_synthetic", "synthetic rows", f"{cosine['known_patients']:,} known patients"),
    )
    for (key, label, fixed_parameter), axes_pair in zip(experiments, panels, strict=True):
        sample_sizes = cosine[key]["x"]
        for name, axes in zip(("precision", "recall"), axes_pair, strict=True):
            values, deviations = (np.array(cosine[key][name][statistic], float) for statistic in ("value", "deviation"))
            curves = zip(cosine["thresholds"], values, deviations, _THRESHOLD_COLORS, strict=True)
            for threshold, value, deviation, color in curves:
                axes.plot(sample_sizes, value, color=color, linewidth=1.3, label=f"≥ {threshold}")
                axes.fill_between(
                    sample_sizes, value - deviation, value + deviation, color=color, alpha=0.18, linewidth=0
                )
            axes.set(xlabel=label, ylabel=name, ylim=(-0.03, 1.03), yticks=[0, 0.5, 1])
            axes.set_title(f"{name.capitalize()}, {fixed_parameter}", fontsize=10)
            axes.xaxis.set(major_locator=MaxNLocator(5, integer=True), major_formatter=EngFormatter(sep=""))
        axes_pair[0].axhline(0.5, color=REFERENCE_LINE_COLOR, linewidth=0.7, zorder=0)
    panels[0, 0].legend(frameon=False, fontsize=8, ncols=4, loc="lower center", columnspacing=1, handlelength=1.2)
    return figure
