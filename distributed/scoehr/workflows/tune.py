"""`scoehr tune`: run the trials, cross-validate the finalists, and train the winner on all training patients."""

import json
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from scoehr.common.checkpoint_store import CheckpointStore, compute_fingerprint, get_checkpoint_path
from scoehr.common.errors import ScoehrError
from scoehr.common.progress import ProgressReporter
from scoehr.common.storage import PathOrUri, compute_checksum, remove_path, resolve_location, stage_output
from scoehr.config.root import Config
from scoehr.evaluation import quality, score_database
from scoehr.execution.model_fitter import require_database_support
from scoehr.io.database import is_database
from scoehr.io.loading import DEFAULT_READ_OPTIONS, ReadOptions
from scoehr.preprocessing.database import prepare_database
from scoehr.preprocessing.prepare import load_and_prepare_table
from scoehr.preprocessing.prepared_database import PreparedDatabase
from scoehr.schema.database_schema import DatabaseSchema
from scoehr.schema.table_schema import Schema, SchemaSource, load_schema
from scoehr.serialization.artifact import ModelArtifact, PrivacyVerdict
from scoehr.serialization.database_artifact import DatabaseArtifact
from scoehr.tuning.proposals import TrialProposer
from scoehr.tuning.results import TRIALS_FILENAME, SearchResults, format_trial_result
from scoehr.tuning.search_space import Hyperparameters, SearchSpace, apply_hyperparameters
from scoehr.tuning.selection import has_no_privacy_regression, select_best_trial, select_finalists
from scoehr.tuning.trial_log import BASELINE_TRIAL_NUMBER, SearchJournal, TrialRecord, TrialScore
from scoehr.workflows.holdout import split_database_holdout, split_train_holdout
from scoehr.workflows.release_files import MODEL_DIRECTORY
from scoehr.workflows.run_database import create_database_context
from scoehr.workflows.trial_runner import DataSplit, TrialRunner

FOLD_COUNT = 5
"""The trials validate on the first fold, and the finalists' repeats on the others."""
EXPERIMENT_DIRECTORY = "tune"
_VERDICT_MESSAGES = {
    None: "The privacy tests were inconclusive for this model.",
    True: "The privacy tests flagged this model's samples: do not release them.",
    False: "The privacy tests flagged nothing in a sample of this model. Evaluate each table before releasing it.",
}

type RepeatFunction = Callable[[list[tuple[Hyperparameters, int]]], Iterable[TrialScore | str]]
"""Returns a score or an error message for each pair of settings and repeat index."""


@dataclass(frozen=True)
class SearchPlan:
    search_space: SearchSpace
    trial_count: int
    finalist_count: int
    """The number of trials, besides the starting settings, that are repeated."""
    repeat_count: int
    workers_per_trial: int


@dataclass(frozen=True)
class PatientFolds:
    """A partition of the patients of a table or a database into `FOLD_COUNT` folds."""

    data: pa.Table | PreparedDatabase
    fold_indices: np.ndarray
    """The fold of each row of a table, or of each person of a database."""

    @classmethod
    def from_table(cls, table: pa.Table, schema: Schema, seed: int) -> "PatientFolds":
        """Assign the patients of `table`, as `schema` identifies them, to folds at random with `seed`."""
        patient_ids = schema.compute_patient_ids(table)
        patient_indices = np.arange(len(table)) if patient_ids is None else np.unique_inverse(patient_ids)[1]
        return cls(table, _assign_folds(int(patient_indices.max()) + 1, seed)[patient_indices])

    @classmethod
    def from_database(cls, database: PreparedDatabase, seed: int) -> "PatientFolds":
        """Assign the people of `database` to folds at random with `seed`."""
        return cls(database, _assign_folds(database.person_count, seed))

    def get_split(self, fold_index: int) -> DataSplit:
        """Return the split that validates on fold `fold_index`."""
        is_validation = self.fold_indices == fold_index
        select_rows = self.data.select_persons if isinstance(self.data, PreparedDatabase) else self.data.filter
        return DataSplit(select_rows(~is_validation), select_rows(is_validation))


def _assign_folds(patient_count: int, seed: int) -> np.ndarray:
    return np.random.default_rng([seed, *b"folds"]).permutation(patient_count) % FOLD_COUNT


def tune_hyperparameters(
    config: Config,
    plan: SearchPlan,
    data: PathOrUri | list[str],
    output_directory: PathOrUri,
    *,
    schema: SchemaSource = None,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
    resume: bool = False,
    overwrite: bool = False,
) -> tuple[str, PrivacyVerdict]:
    """Write the best model, its config and the record of the search. Return a summary and the privacy verdict.

    Args:
        config: The starting settings.
        plan: The space and the size of the search.
        data: The real table or database.
        output_directory: The destination.
        schema: What the user stated of the schema.
        read_options: How to read `data`.
        resume: Whether to keep the finished trials of an interrupted search.
        overwrite: Whether to replace an earlier output.
    """
    from scoehr.cluster.tune import RaySearchExecutor

    reporter = ProgressReporter()
    checkpoint_path = get_checkpoint_path(output_directory)
    with stage_output(output_directory, overwrite, TRIALS_FILENAME) as staging_directory, closing(reporter):
        is_relational = is_database(data, read_options)
        prepare_folds = _prepare_database_folds if is_relational else _prepare_table_folds
        folds, holdout, complete_schema = prepare_folds(data, schema, config, read_options)
        declared_schema = Schema() if is_relational else load_schema(schema)
        search_split = folds.get_split(0)

        settings = json.dumps(config.dump_portable_fields())
        checksums = map(compute_checksum, data if isinstance(data, list) else [data])
        inputs = [*checksums, complete_schema.model_dump_json(), settings, str(plan.search_space)]
        checkpoint_store = CheckpointStore(compute_fingerprint(inputs), checkpoint_path, resume, reporter)
        journal = SearchJournal.model_validate_json(checkpoint_store.load_checkpoint() or "{}")

        def save_journal() -> None:
            checkpoint_store.save_checkpoint(journal.model_dump_json().encode())

        def record_trial(trial: TrialRecord) -> None:
            journal.trials = sorted([*journal.trials, trial], key=lambda record: record.number)
            save_journal()
            reporter.log_message(format_trial_result(trial))
            reporter.update_progress("Searching", len(journal.trials), plan.trial_count)

        with closing(RaySearchExecutor(config.compute, plan.workers_per_trial)) as executor:
            runner = TrialRunner(
                config, complete_schema, executor.monitor_factory, executor.trial_compute, declared_schema
            )
            reporter.update_progress("Searching", len(journal.trials), plan.trial_count)
            executor.run_trials(
                partial(runner.score_trial, search_split),
                TrialProposer(config, plan.search_space, journal.trials),
                plan.trial_count,
                journal.trials,
                record_trial,
                staging_directory / EXPERIMENT_DIRECTORY,
            )
            run_repeats: RepeatFunction = partial(executor.map_trials, partial(_run_repeat, runner, folds))
            winner = select_best_trial(_repeat_finalists(journal.trials, plan, run_repeats, save_journal, reporter))

            reporter.log_message("Training the winner and the starting settings on all the training patients...")
            baseline = journal.trials[BASELINE_TRIAL_NUMBER]
            refits = {trial.number: trial.hyperparameters for trial in (winner, baseline) if not trial.error_message}
            run_refit = partial(runner.run_trial, DataSplit(folds.data, holdout))
            outcomes = dict(zip(refits, executor.map_trials(run_refit, refits.values()), strict=True))

        holdout_scores = {number: score for number, (score, _) in outcomes.items()}
        if baseline.state == "complete" and not has_no_privacy_regression(
            [holdout_scores[winner.number]], [holdout_scores[baseline.number]]
        ):
            winner = baseline
        best_config = apply_hyperparameters(config, winner.hyperparameters)
        verdict = _write_best_model(staging_directory, best_config, *outcomes[winner.number])
        results = SearchResults(journal.trials, plan.search_space, winner, holdout_scores)
        results.write_files(staging_directory)
        if overwrite:  # Tune's directory belongs to the search as a whole, and the earlier one may have more trials
            remove_path(f"{resolve_location(output_directory)}/{EXPERIMENT_DIRECTORY}")
    remove_path(checkpoint_path)
    return results.format_summary(), verdict


def _prepare_table_folds(
    data: Any, schema: Any, config: Config, read_options: ReadOptions
) -> tuple[PatientFolds, pa.Table, Schema]:
    """Return the folds of the training patients, the holdout and the schema. Raise if a fold is too small to score.

    The holdout is that of `run`, so that `run --config best.yaml` is also evaluated on patients that selected nothing.
    """
    table, schema = load_and_prepare_table(data, schema, config, read_options)
    train, holdout = split_train_holdout(table, schema, config.holdout, config.seed, config.privacy.k)
    folds = PatientFolds.from_table(train, schema, config.seed)
    fold_train, validation = folds.get_split(0)
    quality(fold_train, train=fold_train, validation=validation, schema=schema, privacy_tests=False, k=config.privacy.k)
    return folds, holdout, schema


def _prepare_database_folds(
    data: Any, schema: Any, config: Config, read_options: ReadOptions
) -> tuple[PatientFolds, PreparedDatabase, DatabaseSchema]:
    """Like `_prepare_table_folds`, for a database."""
    require_database_support(config)
    database = prepare_database(data, schema, config, read_options)
    train, holdout = split_database_holdout(database, config.holdout, config.seed, config.privacy.k)
    folds = PatientFolds.from_database(train, config.seed)
    fold_train, validation = folds.get_split(0)
    context = create_database_context(fold_train.tables, fold_train, validation.tables, config)
    score_database(context, privacy_tests=False)
    return folds, holdout, database.schema


def _repeat_finalists(
    trials: list[TrialRecord],
    plan: SearchPlan,
    run_repeats: RepeatFunction,
    save_journal: Callable[[], None],
    reporter: ProgressReporter,
) -> list[TrialRecord]:
    """Return the finalists, each with all its repeats. One that is flagged or fails is replaced by the next best."""
    task_name = "Repeating the finalists"
    while True:
        finalists = select_finalists(trials, plan.finalist_count)
        pending = [
            (trial, index) for trial in finalists for index in range(len(trial.repeat_scores), plan.repeat_count)
        ]
        if not pending:
            return finalists
        reporter.update_progress(task_name, 0, len(pending))
        outcomes = run_repeats([(trial.hyperparameters, index) for trial, index in pending])
        for completed_count, ((trial, _), outcome) in enumerate(zip(pending, outcomes, strict=True), 1):
            if isinstance(outcome, str):
                trial.error_message = outcome
            else:
                trial.repeat_scores = [*trial.repeat_scores, outcome]
            save_journal()
            reporter.update_progress(task_name, completed_count, len(pending))


def _run_repeat(runner: TrialRunner, folds: PatientFolds, repeat: tuple[Hyperparameters, int]) -> TrialScore | str:
    hyperparameters, repeat_index = repeat
    split = folds.get_split(1 + repeat_index % (FOLD_COUNT - 1))
    try:
        return runner.run_trial(split, hyperparameters, seed_offset=1 + repeat_index)[0]
    except ScoehrError as error:
        return str(error)


def _write_best_model(
    directory: Path, config: Config, score: TrialScore, artifact: ModelArtifact | DatabaseArtifact
) -> PrivacyVerdict:
    verdict = PrivacyVerdict()
    if config.privacy.tests:
        verdict = PrivacyVerdict(flagged=score.is_memorizing, text=_VERDICT_MESSAGES[score.is_memorizing])
    (directory / MODEL_DIRECTORY).mkdir(mode=0o700)
    artifact.replace_metadata(verdict=verdict, config=config).save_to_directory(directory / MODEL_DIRECTORY)
    (directory / "best.yaml").write_text(config.to_yaml(exclude={"compute"}), encoding="utf-8")
    return verdict
