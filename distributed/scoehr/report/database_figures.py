"""The trajectories of a database's series. Their titles are users' text, so none is parsed as mathtext."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from scoehr.report.effect_figures import shorten_label
from scoehr.report.figures import REAL_COLOR, REFERENCE_LINE_COLOR, SYNTHETIC_COLOR, create_subplots

MAX_PLOTTED_SERIES_COUNT = 12
_PANEL_COLUMN_COUNT = 3
_MAX_TITLE_LENGTH = 36


def select_plotted_series(trajectories: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the `trajectories` with at least two times whose synthetic means differ most, in real SDs."""

    def compute_error(series: dict[str, Any]) -> float:
        errors = np.abs(np.array(series["synthetic"]["means"], float) - series["train"]["means"])
        return float(np.mean(np.nan_to_num(errors / (np.mean(series["train"]["deviations"]) or 1), nan=1)))

    plottable = [series for series in trajectories if len(series["times"]) > 1]
    return sorted(plottable, key=compute_error, reverse=True)[:MAX_PLOTTED_SERIES_COUNT]


def plot_trajectories(trajectories: list[dict[str, Any]]) -> Figure:
    """Plot the mean of each of `trajectories` over time, with one SD for the training and the synthetic patients."""
    column_count = min(_PANEL_COLUMN_COUNT, len(trajectories))
    figure, panels = create_subplots(math.ceil(len(trajectories) / column_count), column_count, 2.4, 1.5)
    for axes in panels.flat[len(trajectories) :]:
        axes.remove()
    for axes, series in zip(panels.flat, trajectories, strict=False):
        times = series["times"]
        for group, color in (("train", REAL_COLOR), ("synthetic", SYNTHETIC_COLOR)):
            means = np.array(series[group]["means"], float)
            deviations = np.array(series[group]["deviations"], float)
            axes.fill_between(times, means - deviations, means + deviations, color=color, alpha=0.18, linewidth=0)
            axes.plot(times, means, color=color, linewidth=1.6)
        holdout_means = np.array(series["holdout"]["means"], float)
        axes.plot(times, holdout_means, "o", color=REFERENCE_LINE_COLOR, markersize=3, fillstyle="none")
        axes.set_title(shorten_label(series["name"], _MAX_TITLE_LENGTH), fontsize=9, parse_math=False)
        axes.set_xlabel(shorten_label(series["time_title"], _MAX_TITLE_LENGTH), fontsize=8, parse_math=False)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.ticklabel_format(useOffset=False)
    return figure
