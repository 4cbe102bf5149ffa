"""The results of a search so far. They are also its checkpoint: JSON, with no rows and no weights."""

from statistics import mean, stdev
from typing import Literal

import optuna
from optuna.trial import FrozenTrial, TrialState
from pydantic import BaseModel

from scoehr.tuning.search_space import Hyperparameters, SearchSpace

MEMORIZATION_PENALTY = 2
"""Added to the score of a model that the privacy tests flag, which ranks it behind every other model."""
BASELINE_TRIAL_NUMBER = 0
"""The number of the trial that has the starting settings."""


class TrialScore(BaseModel):
    value: float
    """The detection AUC plus the dimension-wise distance. Lower is better."""
    detection_auc: float
    is_memorizing: bool | None
    """Whether the privacy tests flagged the sample. None if they did not run or were inconclusive."""

    @property
    def penalized_value(self) -> float:
        return self.value + MEMORIZATION_PENALTY * bool(self.is_memorizing)


class TrialRecord(BaseModel):
    number: int
    hyperparameters: Hyperparameters
    screening_score: TrialScore | None = None
    """The score after a shortened training."""
    full_score: TrialScore | None = None
    repeat_scores: list[TrialScore] = []
    """A finalist's scores with other seeds and validation folds. All finalists' repeats are paired by index."""
    error_message: str | None = None
    elapsed_seconds: float = 0

    @property
    def state(self) -> Literal["failed", "memorises", "stopped", "complete"]:
        if self.error_message:
            return "failed"
        scores = (self.full_score or self.screening_score, *self.repeat_scores)
        if any(score and score.is_memorizing for score in scores):
            return "memorises"
        return "complete" if self.full_score else "stopped"

    @property
    def repeat_mean_and_std(self) -> tuple[float, float]:
        """The statistics of the repeats. The first score selected the finalist, so it is biased and is left out."""
        values = [score.value for score in self.repeat_scores]
        return mean(values), stdev(values)

    def to_optuna_trial(self, space: SearchSpace) -> FrozenTrial:
        """Return the finished Optuna trial, with those of its values that lie in `space`."""
        params = space.filter_supported_values(self.hyperparameters)
        value = None
        if self.error_message:
            state = TrialState.FAIL
        elif self.full_score:
            state = TrialState.COMPLETE
            value = self.full_score.value + MEMORIZATION_PENALTY * (self.state == "memorises")
        else:
            state = TrialState.PRUNED
        scores = enumerate((self.screening_score, self.full_score), 1)
        return optuna.trial.create_trial(
            state=state,
            value=value,
            params=params,
            distributions={path: space.distributions[path] for path in params},
            intermediate_values={step: score.penalized_value for step, score in scores if score},
            user_attrs={"outcome": self.error_message or self.state},
        )


class SearchJournal(BaseModel):
    trials: list[TrialRecord] = []
    """The finished trials, by number."""
