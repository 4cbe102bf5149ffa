"""The forest plot and the Kaplan-Meier curves. Their labels are users' text, so none is parsed as mathtext."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter

from scoehr.report.effects import MODEL_DISPLAY_SPECS
from scoehr.report.figures import REFERENCE_LINE_COLOR, SYNTHETIC_COLOR, create_subplots

_TRAIN_COLOR = "#566171"
_STRATUM_COLORS = ("#0072b2", "#e69f00", "#009e73", "#b0457f", "#566171")
_MAX_LABEL_LENGTH = 48
_TERM_HEIGHT_INCHES = 0.4
_MAX_LINEAR_TICK_RATIO = 5
"""A log axis whose limits have a smaller ratio gets evenly spaced tick values."""


def shorten_label(text: str, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Truncate `text` to `max_length`, and replace its control characters, which are invalid in SVG."""
    printable_text = "".join(character if character.isprintable() else " " for character in text)
    return printable_text if len(text) <= max_length else f"{printable_text[: max_length - 1]}…"


def plot_forest(regression: dict[str, Any]) -> Figure:
    """Plot each term of `regression` for the training and synthetic rows, with the overlap of the two intervals."""
    terms = regression["terms"]
    height = _TERM_HEIGHT_INCHES * len(terms) + 0.95
    figure = Figure((9, height))
    axes = figure.add_axes((0.43, 0.55 / height, 0.49, 1 - 0.95 / height))
    for group, offset, color, marker, label in (
        ("train", -0.16, _TRAIN_COLOR, "s", "training rows"),
        ("synthetic", 0.16, SYNTHETIC_COLOR, "o", "synthetic"),
    ):
        positions = [index + offset for index, term in enumerate(terms) if term[group]]
        values, lows, highs = ([term[group][key] for term in terms if term[group]] for key in ("value", "low", "high"))
        axes.hlines(positions, lows, highs, color=color, linewidth=1.5)
        axes.plot(values, positions, marker, color=color, markersize=5, label=label)
    is_ratio = regression["family"] != "linear"
    axes.axvline(1 if is_ratio else 0, color=REFERENCE_LINE_COLOR, linewidth=0.7, zorder=0)
    if is_ratio:
        axes.set_xscale("log")
        lower_limit, upper_limit = axes.get_xlim()
        limit_ratio = upper_limit / lower_limit
        log_locator = LogLocator(subs=(1, 2, 5) if limit_ratio < 1000 else (1,))
        axes.xaxis.set_major_locator(MaxNLocator(6) if limit_ratio < _MAX_LINEAR_TICK_RATIO else log_locator)
        axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.6g}"))
    axes.set_yticks(range(len(terms)), [shorten_label(term["term"]) for term in terms], parse_math=False)
    axes.set_ylim(len(terms) - 0.5, -0.5)
    axes.set_xlabel(f"{MODEL_DISPLAY_SPECS[regression['family']].effect_name}, with 95% confidence interval")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(labelsize=9, left=False)
    text_options: dict[str, Any] = {"ha": "right", "fontsize": 9}
    for index, term in enumerate(terms):
        axes.text(
            1.14, index, f"{term['overlap']:.0%}", va="center", transform=axes.get_yaxis_transform(), **text_options
        )
    axes.text(1.14, -0.7, "overlap", transform=axes.get_yaxis_transform(), **text_options)
    axes.legend(frameon=False, fontsize=9, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1), borderaxespad=0)
    return figure


def plot_survival_curves(survival: dict[str, Any]) -> Figure:
    """Plot the overall curve of `survival`, and its strata in a second panel. Synthetic curves are dashed."""
    overall_curve, *stratum_curves = survival["curves"]
    curves_by_panel = [[overall_curve], stratum_curves] if stratum_curves else [[overall_curve]]
    figure, panels = create_subplots(1, len(curves_by_panel), 3.6, 3.0)
    times = [0, *survival["times"]]
    probabilities = [curve[group] for curve in survival["curves"] for group in ("train", "synthetic")]
    lower_limit = max(0, 1 - 1.5 * (1 - np.nanmin(np.array(probabilities, float))) - 0.01)
    for axes, curves in zip(panels[0], curves_by_panel, strict=True):
        colors = [_TRAIN_COLOR] if curves[0] is overall_curve else _STRATUM_COLORS
        for curve, color in zip(curves, colors, strict=False):
            for group, line_style in (("train", ".-"), ("synthetic", "--")):
                axes.plot(times, np.array([1, *curve[group]], float), line_style, color=color, linewidth=1.3)
        if curves[0] is overall_curve:
            handles = list(axes.lines)
            labels = ["training rows", "synthetic"]
        else:
            handles = [Line2D([], [], color=color) for color in colors[: len(curves)]]
            labels = [shorten_label(curve["name"]) for curve in curves]
        for text in axes.legend(handles, labels, frameon=False, fontsize=9, loc="lower left").get_texts():
            text.set_parse_math(False)
        axes.set(ylabel="without the event", xlim=(0, None), ylim=(lower_limit, 1 + 0.02 * (1 - lower_limit)))
        axes.set_xlabel(shorten_label(survival["time"]), parse_math=False)
        axes.set_title("All rows" if curves[0] is overall_curve else "By group; synthetic is dashed", fontsize=10)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.6g}"))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure
