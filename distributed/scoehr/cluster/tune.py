"""Run a search's trials on Ray Tune. ASHA stops those that score badly after a shortened training."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from scoehr.cluster.autoencoder_cache import AutoencoderCache, open_cache_monitor
from scoehr.cluster.executor import RayExecutor
from scoehr.cluster.runtime import get_driver_actor_options, get_resource_count
from scoehr.common.errors import ScoehrError, describe_exception
from scoehr.config.compute import ComputeConfig
from scoehr.tuning.proposals import TrialProposer
from scoehr.tuning.search_space import Hyperparameters
from scoehr.tuning.trial_log import BASELINE_TRIAL_NUMBER, TrialRecord, TrialScore

ASHA_REDUCTION_FACTOR = 3
"""A screening run has a third of the steps, and the best third of the trials continue to a full run."""
MAX_TRIAL_RESTARTS = 2
_FAILED_TRIAL_SCORE = 9.0
_TRIAL_NUMBER_KEY = "trial"
"""The key, in a Tune trial's config, of its number in `trials.csv`. All other keys are hyperparameters."""

type TrialFunction = Callable[[Hyperparameters, float], TrialScore]
"""Trains with the given settings and fraction of the steps, and returns the score."""


class RaySearchExecutor:
    """The part of a cluster that a search uses.

    Args:
        compute: The workers of all concurrent trials together. Without `workers`, all that the cluster has.
        workers_per_trial: With more than one, each trial starts a Ray Train run of its own.
    """

    def __init__(self, compute: ComputeConfig, workers_per_trial: int) -> None:
        if (compute.workers or workers_per_trial) < workers_per_trial:
            raise ScoehrError(f"--workers-per-trial {workers_per_trial} exceeds --workers {compute.workers}.")
        placement = RayExecutor(compute.model_copy(update={"workers": compute.workers or workers_per_trial})).placement
        worker_count = placement.worker_count if compute.workers else get_resource_count(placement.resource)
        self._use_gpus = placement.use_gpus
        self._max_concurrent_trials = max(worker_count // workers_per_trial, 1)
        self._has_nested_trainers = workers_per_trial > 1
        compute = compute.model_copy(update={"device": "cuda" if placement.use_gpus else "cpu"})
        self._task_executor = RayExecutor(compute.model_copy(update={"workers": self._max_concurrent_trials}))
        self.trial_compute = compute.model_copy(update={"workers": workers_per_trial})
        cache_class: Any = ray.remote(AutoencoderCache)
        self._autoencoder_cache = cache_class.options(**get_driver_actor_options()).remote()
        self.monitor_factory = partial(open_cache_monitor, self._autoencoder_cache)

    def map_trials[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yield `function(item)` for each of `items`, in order, where each call trains one model."""
        if self._has_nested_trainers:  # they need the resources that tasks would hold, so they run one by one
            return map(function, items)
        return self._task_executor.map_model_tasks(function, items)

    def run_trials(
        self,
        trial_function: TrialFunction,
        proposer: TrialProposer,
        trial_count: int,
        finished_trials: Sequence[TrialRecord],
        record_trial: Callable[[TrialRecord], None],
        experiment_directory: Path,
    ) -> None:
        """Run the trials that are missing.

        Args:
            trial_function: Runs one training.
            proposer: Supplies the new trials.
            trial_count: The total number of trials.
            finished_trials: The trials of an interrupted search. They report their recorded scores again without
                training, so that ASHA and the experiment directory include them.
            record_trial: Receives each new trial when it ends.
            experiment_directory: Receives Tune's results.
        """
        has_baseline = any(trial.number == BASELINE_TRIAL_NUMBER for trial in finished_trials)
        sample_count = max(trial_count, len(finished_trials) + (not has_baseline))
        os.environ["TUNE_DISABLE_SIGINT_HANDLER"] = "1"  # on Ctrl-C, Tune would return as if the search had ended
        os.environ["RAY_AIR_NEW_OUTPUT"] = "0"  # even when silent, the new output names the staging directory
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        # A trial with a nested trainer only waits for its workers, so it leaves every CPU to them.
        bundle: dict[str, float] = {"CPU": 1, "GPU": int(self._use_gpus)}
        if self._has_nested_trainers:
            bundle = {"memory": 2**20}
        trainable = tune.with_parameters(
            _TrialTrainable,
            trial_function=trial_function,
            finished_trials={trial.number: trial for trial in finished_trials},
        )
        tune.Tuner(
            tune.with_resources(trainable, tune.PlacementGroupFactory([bundle])),
            tune_config=tune.TuneConfig(
                search_alg=_OptunaSearcher(proposer, finished_trials, record_trial),
                scheduler=_BaselinePreservingScheduler(),
                num_samples=sample_count,
                max_concurrent_trials=self._max_concurrent_trials,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: f"trial_{trial.config[_TRIAL_NUMBER_KEY]:03}",
            ),
            run_config=tune.RunConfig(
                name=experiment_directory.name,
                storage_path=str(experiment_directory.parent),
                verbose=0,
                failure_config=tune.FailureConfig(max_failures=MAX_TRIAL_RESTARTS),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
        for path in experiment_directory.rglob("*.pkl"):  # they serve only `Tuner.restore`, which is not used
            path.unlink()

    def close(self) -> None:
        """Discard the shared autoencoders."""
        ray.kill(self._autoencoder_cache)


class _TrialTrainable(tune.Trainable):
    """Runs the screening step and then the full step of a trial.

    It reports only between trainings, so a trial that ASHA stops holds no nested trainer's resources.
    """

    def setup(  # type: ignore[override]
        self, config: dict, trial_function: TrialFunction, finished_trials: dict[int, TrialRecord]
    ) -> None:
        self._trial_function = trial_function
        self._finished_trials = finished_trials
        self.reset_config(config)

    def reset_config(self, new_config: dict) -> bool:
        hyperparameters = dict(new_config)
        number = hyperparameters.pop(_TRIAL_NUMBER_KEY)
        self._is_replay = number in self._finished_trials
        self._trial = self._finished_trials.get(number) or TrialRecord(number=number, hyperparameters=hyperparameters)
        self._is_screened = False
        return True

    def step(self) -> dict[str, Any]:
        trial = self._trial
        is_full_run = self._is_screened
        self._is_screened = True
        if not self._is_replay:
            self._run_training(is_full_run)
        score = trial.full_score if is_full_run else trial.screening_score
        return {
            "score": score.penalized_value if score else _FAILED_TRIAL_SCORE,
            "detection_auc": score.detection_auc if score else float("nan"),
            "budget": ASHA_REDUCTION_FACTOR if is_full_run else 1,
            "done": is_full_run or score is None or (self._is_replay and trial.full_score is None),
            "record": trial.model_dump_json(),
        }

    def _run_training(self, is_full_run: bool) -> None:
        trial = self._trial
        start_time = time.monotonic()
        try:
            if is_full_run:
                trial.full_score = self._trial_function(trial.hyperparameters, 1)
            else:
                trial.screening_score = self._trial_function(trial.hyperparameters, 1 / ASHA_REDUCTION_FACTOR)
        except Exception as error:  # one trial's settings may diverge, or be too large for a GPU
            trial.error_message = describe_exception(error)
        trial.elapsed_seconds += time.monotonic() - start_time


class _BaselinePreservingScheduler(ASHAScheduler):
    """ASHA, except that it never stops the starting settings, with which every finalist is compared."""

    def __init__(self) -> None:
        super().__init__(
            time_attr="budget",
            metric="score",
            mode="min",
            max_t=ASHA_REDUCTION_FACTOR,
            grace_period=1,
            reduction_factor=ASHA_REDUCTION_FACTOR,
        )

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict) -> str:
        decision = super().on_trial_result(tune_controller, trial, result)
        return self.CONTINUE if trial.config[_TRIAL_NUMBER_KEY] == BASELINE_TRIAL_NUMBER else decision


class _OptunaSearcher(Searcher):
    """Adapts a `TrialProposer` to Tune. `OptunaSearch` cannot skip invalid settings, and records stopped trials as
    complete."""

    def __init__(
        self,
        proposer: TrialProposer,
        finished_trials: Sequence[TrialRecord],
        record_trial: Callable[[TrialRecord], None],
    ) -> None:
        super().__init__(metric="score", mode="min")
        self._proposer = proposer
        self._replay_queue = list(finished_trials)
        self._record_trial = record_trial
        self._running_trials: dict[str, TrialRecord] = {}

    def suggest(self, trial_id: str) -> Any:
        if self._replay_queue:
            trial = self._replay_queue.pop(0)
        elif proposal := self._proposer.propose_trial():
            trial = proposal
            self._running_trials[trial_id] = trial
        else:
            return self.FINISHED
        return {_TRIAL_NUMBER_KEY: trial.number, **trial.hyperparameters}

    def on_trial_complete(self, trial_id: str, result: dict | None = None, error: bool = False) -> None:
        trial = self._running_trials.pop(trial_id, None)
        if trial is None:  # a replayed trial
            return
        if error or not result:
            trial.error_message = f"Its worker died {MAX_TRIAL_RESTARTS + 1} times. It may need more memory."
        else:
            trial = TrialRecord.model_validate_json(result["record"])
        self._proposer.add_result(trial)
        self._record_trial(trial)

    def __getstate__(self) -> dict:
        """Tune pickles its searcher for `Tuner.restore`. A search resumes from its JSON journal instead."""
        return {}
