"""Propose the settings of each trial with Optuna's TPE sampler."""

from collections.abc import Sequence
from itertools import count

import optuna

from scoehr.common.errors import ScoehrError
from scoehr.config.root import Config
from scoehr.tuning.search_space import Hyperparameters, SearchSpace, apply_hyperparameters
from scoehr.tuning.trial_log import BASELINE_TRIAL_NUMBER, TrialRecord

STARTUP_TRIAL_COUNT = 8
"""The number of random trials before TPE starts."""
MAX_PROPOSAL_ATTEMPTS = 200


class TrialProposer:
    """Proposes the starting settings first, and then only valid settings that no trial has had.

    Args:
        config: The starting settings.
        space: The settings to vary.
        finished_trials: The trials of an interrupted search.
    """

    def __init__(self, config: Config, space: SearchSpace, finished_trials: Sequence[TrialRecord]) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        seed = (config.seed + len(finished_trials)) % 2**32
        sampler = optuna.samplers.TPESampler(n_startup_trials=STARTUP_TRIAL_COUNT, seed=seed)
        self._study = optuna.create_study(sampler=sampler)
        self._config = config
        self._space = space
        self._hyperparameters_by_number = {trial.number: trial.hyperparameters for trial in finished_trials}
        for trial in finished_trials:
            self.add_result(trial)

    def propose_trial(self) -> TrialRecord | None:
        """Return a new trial, or None if the space has no untried valid settings left."""
        number = next(number for number in count() if number not in self._hyperparameters_by_number)
        if number == BASELINE_TRIAL_NUMBER:
            hyperparameters: Hyperparameters | None = self._space.get_hyperparameters(self._config)
        else:
            hyperparameters = self._sample_hyperparameters()
        if hyperparameters is None:
            return None
        self._hyperparameters_by_number[number] = hyperparameters
        return TrialRecord(number=number, hyperparameters=hyperparameters)

    def add_result(self, trial: TrialRecord) -> None:
        """Let the finished `trial` inform later proposals."""
        self._study.add_trial(trial.to_optuna_trial(self._space))

    def _sample_hyperparameters(self) -> Hyperparameters | None:
        for _ in range(MAX_PROPOSAL_ATTEMPTS):
            proposal = self._study.ask(self._space.distributions)
            # TPE ignores failed trials. `add_result` adds the outcome as a trial of its own, as it does on resuming.
            self._study.tell(proposal, state=optuna.trial.TrialState.FAIL)
            if proposal.params not in self._hyperparameters_by_number.values() and self._is_valid(proposal.params):
                return proposal.params
        return None

    def _is_valid(self, hyperparameters: Hyperparameters) -> bool:
        try:
            apply_hyperparameters(self._config, hyperparameters)
        except ScoehrError:
            return False
        return True
