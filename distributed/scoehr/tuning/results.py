"""The output of a search: a table of trials, an Optuna study, parameter importances, two plots and a summary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from scoehr.tuning.search_space import SearchSpace
from scoehr.tuning.selection import compute_paired_gain
from scoehr.tuning.trial_log import BASELINE_TRIAL_NUMBER, TrialRecord, TrialScore

TRIALS_FILENAME = "trials.csv"
STUDY_NAME = "scoehr"
MIN_TRIALS_FOR_IMPORTANCE = 4
_SUMMARY_PARAMETER_COUNT = 4


def format_trial_result(trial: TrialRecord) -> str:
    """Return the log line of a finished `trial`."""
    score = trial.full_score or trial.screening_score
    outcome = trial.error_message or f"{trial.state}, score {score and score.value:.4f}"
    label = " (the starting settings)" if trial.number == BASELINE_TRIAL_NUMBER else ""
    return f"Trial {trial.number}{label}: {outcome}"


@dataclass(frozen=True)
class SearchResults:
    trials: Sequence[TrialRecord]
    space: SearchSpace
    winner: TrialRecord
    holdout_scores: Mapping[int, TrialScore]
    """By trial number: the baseline's score, and that of a finalist that beat it."""

    @cached_property
    def parameter_importances(self) -> dict[str, float]:
        """Optuna's importance of each setting, in descending order. It is empty if there are too few trials.

        It uses the screening scores, because every trial has one; full scores exist only for good trials.
        """
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        study = optuna.create_study()
        distributions = self.space.distributions
        for trial in self.trials:
            params = self.space.filter_supported_values(trial.hyperparameters)
            if trial.screening_score and len(params) == len(distributions):
                value = trial.screening_score.value
                study.add_trial(optuna.trial.create_trial(value=value, params=params, distributions=distributions))
        if len(study.trials) < MIN_TRIALS_FOR_IMPORTANCE:
            return {}
        return optuna.importance.get_param_importances(study)

    def format_summary(self) -> str:
        """Return the finalists' scores, the winner's holdout score and the most important settings."""
        lines = [
            "Score: detection AUC plus dimension-wise distance. Lower is better.",
            "Finalists, with other seeds and validation patients:",
            *(self._format_finalist(trial) for trial in self.trials if len(trial.repeat_scores) > 1),
        ]
        winner_score = self.holdout_scores[self.winner.number].value
        holdout_text = f"On the holdout, whose score selects nothing, the winner scores {winner_score:.4f}"
        if self.winner.number != BASELINE_TRIAL_NUMBER and BASELINE_TRIAL_NUMBER in self.holdout_scores:
            holdout_text += f", and the starting settings {self.holdout_scores[BASELINE_TRIAL_NUMBER].value:.4f}"
        lines.append(f"{holdout_text}.")
        if self.winner.number == BASELINE_TRIAL_NUMBER and len(self.holdout_scores) > 1:
            lines.append("The starting settings are kept, because the best finalist's privacy tests were not clear.")
        elif self.winner.number == BASELINE_TRIAL_NUMBER:
            lines.append("No trial beat the starting settings by more than a standard error with clear privacy tests.")
        importances = list(self.parameter_importances.items())[:_SUMMARY_PARAMETER_COUNT]
        if importances:
            text = ", ".join(f"{path} ({importance:.0%})" for path, importance in importances)
            lines.append(f"The settings that mattered most: {text}.")
        return "\n".join(lines)

    def write_files(self, directory: Path) -> None:
        """Write `trials.csv`, `importance.csv`, `study.db` and the two plots to `directory`."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        storage = optuna.storages.RDBStorage(f"sqlite:///{directory / 'study.db'}")
        study = optuna.create_study(storage=storage, study_name=STUDY_NAME)
        study.add_trials(trial.to_optuna_trial(self.space) for trial in self.trials)
        storage.engine.dispose()
        table = pd.DataFrame(map(self._build_trial_row, self.trials))
        _plot_optimization_history(table).savefig(directory / "progress.png", dpi=150)
        _plot_parameter_importances(self.parameter_importances).savefig(directory / "importance.png", dpi=150)
        importances = pd.DataFrame(self.parameter_importances.items(), columns=["setting", "importance"])
        importances.to_csv(directory / "importance.csv", index=False, float_format="%.4f")
        table.to_csv(directory / TRIALS_FILENAME, index=False, float_format="%.6g")

    def _format_finalist(self, trial: TrialRecord) -> str:
        mean, std = trial.repeat_mean_and_std
        baseline = self.trials[BASELINE_TRIAL_NUMBER]
        labels = []
        if trial is baseline:
            labels.append("starting settings")
        elif len(baseline.repeat_scores) > 1:
            labels.append("gain {:.4f}, standard error {:.4f}".format(*compute_paired_gain(trial, baseline)))
        if trial is self.winner:
            labels.append("winner")
        if trial.state != "complete":
            labels.append(trial.state)
        return f"  trial {trial.number:<3} {mean:.4f} ± {std:.4f} over {len(trial.repeat_scores)}  {', '.join(labels)}"

    def _build_trial_row(self, trial: TrialRecord) -> dict[str, Any]:
        mean, std = trial.repeat_mean_and_std if len(trial.repeat_scores) > 1 else (np.nan, np.nan)
        holdout_score = self.holdout_scores.get(trial.number)
        return {
            "trial": trial.number,
            "state": "winner" if trial is self.winner else trial.state,
            **trial.hyperparameters,
            "screening_score": trial.screening_score.value if trial.screening_score else np.nan,
            "score": trial.full_score.value if trial.full_score else np.nan,
            "detection": trial.full_score.detection_auc if trial.full_score else np.nan,
            "repeats_mean": mean,
            "repeats_deviation": std,
            "holdout_score": holdout_score.value if holdout_score else np.nan,
            "seconds": round(trial.elapsed_seconds, 1),
            "failure": trial.error_message,
        }


def _plot_optimization_history(table: pd.DataFrame) -> Figure:
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    numbers = table["trial"]
    best_scores = table["score"].where(table["state"].isin(["complete", "winner"])).cummin().ffill()
    axes.plot(numbers, table["screening_score"], "o", color="0.6", fillstyle="none", label="short training")
    axes.plot(numbers, table["score"], "o", color="C0", label="full training")
    axes.step(numbers, best_scores, where="post", color="C0", label="best so far")
    axes.errorbar(numbers + 0.15, table["repeats_mean"], table["repeats_deviation"], fmt="sC1", label="repeats")
    axes.set(xlabel="Trial (0 has the starting settings)", ylabel="Validation score (lower is better)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def _plot_parameter_importances(importances: Mapping[str, float]) -> Figure:
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    if not importances:
        axes.set_axis_off()
        axes.set_title(f"Importance needs {MIN_TRIALS_FOR_IMPORTANCE} trials or more besides the starting settings")
        return figure
    axes.barh(list(importances)[::-1], list(importances.values())[::-1])
    axes.set(xlabel="Importance for the score after a short training")
    return figure
