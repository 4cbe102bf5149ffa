"""One trial: train with some settings, sample, and score the sample against patients that the model never saw."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pyarrow as pa

from scoehr.common.storage import PathOrUri
from scoehr.config.compute import ComputeConfig
from scoehr.config.root import Config
from scoehr.evaluation import quality, score_database
from scoehr.execution.factory import create_trial_executor
from scoehr.execution.local import LocalExecutor
from scoehr.metrics.suite import QualityResult
from scoehr.preprocessing.prepared_database import PreparedDatabase
from scoehr.preprocessing.relational.single_table import split_single_table
from scoehr.schema.database_schema import DatabaseSchema
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.relations.joined_table import split_joined_table
from scoehr.serialization.artifact import ModelArtifact
from scoehr.serialization.database_artifact import DatabaseArtifact
from scoehr.synthesizer import Synthesizer
from scoehr.training.job import TrainingJob, compute_training_fingerprint
from scoehr.training.monitor import TrainingMonitor
from scoehr.tuning.search_space import Hyperparameters, apply_hyperparameters
from scoehr.tuning.trial_log import TrialScore
from scoehr.workflows.run_database import create_database_context

SAMPLE_ROW_COUNT = 16_384
SAMPLED_PERSONS_PER_PERSON = 2
"""Limits the sample of a database, in which one person can have hundreds of rows."""

type CacheMonitorFactory = Callable[[bytes], AbstractContextManager[TrainingMonitor]]
"""Given an autoencoder's fingerprint, returns a monitor that resumes from it if any trial has trained it."""


class DataSplit(NamedTuple):
    train: pa.Table | PreparedDatabase
    validation: pa.Table | PreparedDatabase


@dataclass(frozen=True)
class TrialRunner:
    """The state that all trials share. It is sent to the workers."""

    config: Config
    """The starting settings."""
    schema: Schema | DatabaseSchema
    monitor_factory: CacheMonitorFactory
    compute: ComputeConfig
    """The workers of one trial."""
    declared_schema: Schema = field(default_factory=Schema)
    """What the user stated of a single table's schema."""

    def run_trial(
        self, split: DataSplit, hyperparameters: Hyperparameters, step_fraction: float = 1, seed_offset: int = 0
    ) -> tuple[TrialScore, ModelArtifact | DatabaseArtifact]:
        """Return the score and the model of one training.

        Args:
            split: The rows to train on, and those to score against.
            hyperparameters: The settings that differ from the starting ones.
            step_fraction: The fraction of their steps that the stages after the autoencoder get.
            seed_offset: Added to the config's seed.
        """
        seed = (self.config.seed + seed_offset) % 2**63
        synthesizer = Synthesizer(apply_hyperparameters(self.config, hyperparameters), seed=seed, quiet=True)
        synthesizer.executor = _TrialExecutor(self, step_fraction)
        result = self._fit_and_score(synthesizer, split)
        score = TrialScore(value=result.score, detection_auc=result.detection, is_memorizing=result.memorises)
        return score, synthesizer.trained_model

    def _fit_and_score(self, synthesizer: Synthesizer, split: DataSplit) -> QualityResult:
        config = synthesizer.config
        train, validation = split
        privacy_tests = self.config.privacy.tests
        if isinstance(train, PreparedDatabase):
            synthesizer.fit_prepared_database(train, None, False)
            tables = synthesizer.sample_tables(patients=_get_sample_person_count(train), seed=config.seed)
            return score_database(create_database_context(tables, train, validation.tables, config), privacy_tests)
        assert isinstance(self.schema, Schema)
        if split_table := split_single_table(train, self.schema, self.declared_schema, config):
            synthesizer.fit_split_table(split_table, None, False)
            chunks = synthesizer.sample_chunks(
                patients=_get_sample_person_count(split_table.database), seed=config.seed
            )
            tables = split_joined_table(pa.concat_tables(chunks), split_table.layout)
            validation_tables = split_joined_table(validation, split_table.layout)
            context = create_database_context(tables, split_table.database, validation_tables, config)
            return score_database(context, privacy_tests)
        synthesizer.fit_prepared_table(train, self.schema, None, False)
        return quality(
            pa.concat_tables(synthesizer.sample_chunks(SAMPLE_ROW_COUNT, seed=config.seed)),
            train=train,
            validation=validation,
            schema=self.schema,
            privacy_tests=privacy_tests,
            k=self.config.privacy.k,
            seed=config.seed,
        )

    def score_trial(self, split: DataSplit, hyperparameters: Hyperparameters, step_fraction: float) -> TrialScore:
        """Return only the score of `run_trial` for `split`, `hyperparameters` and `step_fraction`."""
        return self.run_trial(split, hyperparameters, step_fraction)[0]


def _get_sample_person_count(train: PreparedDatabase) -> int:
    return min(SAMPLE_ROW_COUNT, SAMPLED_PERSONS_PER_PERSON * train.person_count)


class _TrialExecutor(LocalExecutor):
    """Samples in the trial's process, and trains on the trial's workers from the shared autoencoder."""

    def __init__(self, runner: TrialRunner, step_fraction: float) -> None:
        # With several workers, they hold the GPUs and this process has none.
        super().__init__(runner.compute.device if runner.compute.workers == 1 else "cpu")
        self._training_executor = create_trial_executor(runner.compute)
        self._runner = runner
        self._step_fraction = step_fraction

    def run_training(self, job: TrainingJob, monitor: TrainingMonitor, scratch_directory: PathOrUri | None) -> bytes:
        # The settings of the later stages do not affect the autoencoder, so they are equalized in its fingerprint.
        starting_config = self._runner.config
        config = job.config.model_copy(update={"score": starting_config.score, "sampler": starting_config.sampler})
        fingerprint = compute_training_fingerprint(replace(job, config=config))
        with self._runner.monitor_factory(fingerprint) as cache_monitor:
            job = replace(job, step_fraction=self._step_fraction)
            return self._training_executor.run_training(job, cache_monitor, scratch_directory)
