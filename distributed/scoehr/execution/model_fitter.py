"""Train the model of a table, or one model for each table of a database, on an executor."""

import math
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
from pyarrow.fs import FileType

from scoehr.common import storage
from scoehr.common.checkpoint_store import CheckpointStore
from scoehr.common.column_expression import split_column_expression
from scoehr.common.errors import ScoehrError
from scoehr.common.progress import ProgressReporter
from scoehr.common.storage import PathOrUri
from scoehr.config.features import FeatureSpec
from scoehr.config.model import StageConfig
from scoehr.config.root import Config
from scoehr.execution.base import Executor
from scoehr.io.read_notes import suppress_small_counts
from scoehr.metrics.database.context import DatabaseContext
from scoehr.preprocessing.dataset import TrainingSet
from scoehr.preprocessing.prepared_database import PreparedDatabase
from scoehr.preprocessing.presence_schema import remove_presence_columns
from scoehr.preprocessing.regressors import build_regressors
from scoehr.preprocessing.relational.child_data import ChildCodec, redact_arrow_schema, serialize_arrow_schema
from scoehr.preprocessing.relational.dataset import DatabaseEncoder, TableTrainingSet
from scoehr.preprocessing.relational.single_table import SplitTable
from scoehr.schema.database_schema import DatabaseSchema
from scoehr.schema.table_schema import Schema
from scoehr.serialization.artifact import ModelArtifact, ModelMetadata
from scoehr.serialization.database_artifact import DatabaseArtifact, DatabaseMetadata
from scoehr.training.job import TrainingJob, compute_training_fingerprint
from scoehr.training.monitor import LoggingMonitor
from scoehr.training.plans import compute_autoencoder_step_count, compute_score_network_step_count
from scoehr.training.sharded_batch_source import ShardedBatchSource

CHILD_KL_WEIGHT = 1.5
"""Leaves a child's tokens to the decoder, which follows the plan more exactly than a diffused latent does."""
MAX_NARROW_TOKEN_COUNT = 64
NARROW_DECODER_WIDTH = 128
"""The decoder of a child with few tokens has this hidden size, which trains in less than half of the time."""
MIN_EXTENDED_ROOT_PERSON_COUNT = 5000
"""A smaller root keeps the default training length, at which it is already close to overfitting."""
ROOT_STEP_MULTIPLIER = 2.5
ROOT_BATCH_SIZE = 256


@dataclass(frozen=True)
class ModelFitter:
    """Runs training jobs.

    Args:
        config: The settings of the model.
        executor: Where training runs.
        reporter: Receives notes and progress.
        checkpoint: A path at which to keep the latest checkpoint: a file, or a directory for a database.
        resume: Whether to continue from `checkpoint`.
    """

    config: Config
    executor: Executor
    reporter: ProgressReporter
    checkpoint: PathOrUri | None
    resume: bool

    def fit_table(
        self,
        training_set: TrainingSet,
        feature_spec: FeatureSpec,
        train_data: dict[str, np.ndarray] | ShardedBatchSource,
        patient_count: int,
        matches_associations: bool = True,
    ) -> ModelArtifact:
        """Train one model.

        Args:
            training_set: The codec and the validation rows.
            feature_spec: The model's inputs.
            train_data: The training rows.
            patient_count: The number of patients in the table.
            matches_associations: Whether calibration matches the significant regression coefficients.
        """
        config = self.config
        checkpoint = self.checkpoint
        for note in training_set.notes:
            self.reporter.log_message(note)
        job = TrainingJob(
            feature_spec,
            config,
            config.seed,
            train_data,
            training_set.validation_arrays,
            config.max_minutes and 60 * config.max_minutes,
            regressors=build_regressors(training_set.codec, config) if matches_associations else (),
        )
        checkpoint_store = CheckpointStore(compute_training_fingerprint(job), checkpoint, self.resume, self.reporter)
        monitor = LoggingMonitor(checkpoint_store, self.reporter, config.compute.log_directory)
        with closing(self.reporter):
            weights = self.executor.run_training(job, monitor, checkpoint and f"{checkpoint}.ray")
        metadata = ModelMetadata(
            config=config,
            codec=training_set.codec,
            feature_spec=feature_spec,
            patient_count=_round_down_to_two_digits(patient_count),
            modified_cell_fractions=training_set.modified_fractions,
            notes=suppress_small_counts(training_set.notes, config.privacy.k),
        )
        return ModelArtifact(metadata, weights)

    def fit_database(self, database: PreparedDatabase) -> DatabaseArtifact:
        """Train a model for each table of patient data in `database`.

        Raises:
            ScoehrError: If the preset has no histories, or the target, the time or a covariate is unsuitable.
        """
        config = self.config
        require_database_support(config)
        _validate_analysis(config, database)
        analyses = _assign_analysis(config, database.schema)
        for note in database.notes:
            self.reporter.log_message(note)
        encoder = DatabaseEncoder(database, config.privacy, config.seed)
        notes = [
            f"Table {name!r} has rows of too few patients to learn, so its output is empty."
            for name in encoder.unlearned_tables
        ]
        for note in notes:
            self.reporter.log_message(note)
        if self.checkpoint:
            if storage.get_file_type(self.checkpoint) == FileType.File or not self.resume:
                storage.remove_path(self.checkpoint)
            storage.create_private_directory(self.checkpoint)

        table_sizes = {name: math.sqrt(len(database.tables[name])) for name in database.schema.patient_tables}
        artifacts = {}
        child_codecs = {}
        for table in encoder.iterate_training_sets():
            self.reporter.log_message(f"Table {table.name!r}:")
            time_fraction = table_sizes[table.name] / sum(table_sizes.values())
            artifacts[table.name] = self._fit_database_table(table, database, analyses.get(table.name), time_fraction)
            notes += [f"Table {table.name!r}: {note}" for note in table.training_set.notes]
            if table.child_codec:
                child_codecs[table.name] = table.child_codec
            del table  # releases its arrays before those of the next table are built

        copied_tables = {name: database.tables[name] for name in database.schema.reference_tables}
        for name in encoder.unlearned_tables:
            arrow_schema = database.tables[name].select(list(database.schema.tables[name].columns)).schema
            copied_tables[name] = arrow_schema.remove_metadata().empty_table()
        row_count = sum(len(database.tables[name]) for name in database.schema.patient_tables)
        table_metadata = {name: artifact.metadata for name, artifact in artifacts.items()}
        metadata = DatabaseMetadata(
            config=config,
            database_schema=_sanitize_schema(database.schema, table_metadata, child_codecs),
            table_metadata=table_metadata,
            child_codecs=child_codecs,
            formats=database.formats,
            table_names=[*database.tables, *database.empty_tables],
            rows_per_person=float(f"{row_count / database.person_count:.2g}"),
            patient_count=_round_down_to_two_digits(database.person_count),
            notes=suppress_small_counts([*database.notes, *notes], config.privacy.k),
        )
        table_weights = {name: artifact.serialized_weights for name, artifact in artifacts.items()}
        return DatabaseArtifact(metadata, table_weights, copied_tables | database.empty_tables)

    def fit_split_table(self, split: SplitTable) -> DatabaseArtifact:
        """Train the models of the levels of a single long or joined table, `split`."""
        levels = ", ".join(f"{level.name} ({level.key or 'no key'})" for level in split.layout.levels)
        self.reporter.log_message(f"The table is long or joined, so it is learned as related tables: {levels}.")
        artifact = self.fit_database(split.database)
        arrow_schema = redact_arrow_schema(split.table, split.schema, self.config.privacy.k)
        return artifact.replace_metadata(
            join_layout=split.layout,
            joined_schema=Schema(patient_key=split.schema.patient_key, columns=split.schema.columns),
            serialized_joined_arrow_schema=serialize_arrow_schema(arrow_schema),
            rows_per_person=float(f"{len(split.table) / split.database.person_count:.2g}"),
        )

    def _fit_database_table(
        self,
        table: TableTrainingSet,
        database: PreparedDatabase,
        analysis: dict[str, object] | None,
        time_fraction: float,
    ) -> ModelArtifact:
        config = self.config
        update = {"target": None, "time": None, "covariates": [], **(analysis or {})}
        update["max_minutes"] = config.max_minutes and config.max_minutes * time_fraction
        matches_associations = True
        if table.child_codec:
            update["partial_rows"] = 0.0
            defaults: dict[str, float] = {"kl_weight": CHILD_KL_WEIGHT}
            if sum(map(len, table.feature_spec.token_frequencies)) <= MAX_NARROW_TOKEN_COUNT:
                defaults["memory"] = NARROW_DECODER_WIDTH
            defaults = {key: value for key, value in defaults.items() if key not in config.autoencoder.model_fields_set}
            update["autoencoder"] = config.autoencoder.model_copy(update=defaults)
            is_series = table.child_codec.plan.max_step_count > 1 and not database.schema.get_children(table.name)
            matches_associations = bool(analysis) or not is_series
        elif table.person_count >= MIN_EXTENDED_ROOT_PERSON_COUNT:
            update |= _extend_root_training(config, table)
        index = list(database.tables).index(table.name)
        checkpoint = self.checkpoint and f"{storage.resolve_location(self.checkpoint)}/table-{index}"
        fitter = replace(self, config=config.model_copy(update=update), checkpoint=checkpoint)
        training_set = table.training_set
        return fitter.fit_table(
            training_set, table.feature_spec, training_set.train_arrays, table.person_count, matches_associations
        )


def require_database_support(config: Config) -> None:
    """Raise `ScoehrError` if the preset of `config` cannot condition a row on its parent."""
    if not config.preset_spec.supports_histories:
        raise ScoehrError(f"A database needs the default preset, but the preset is {config.preset!r}.")


def _extend_root_training(config: Config, table: TableTrainingSet) -> dict[str, StageConfig]:
    """Return the stages of `config` with longer defaults: errors in the root's plans reach every other table."""
    row_count = len(table.training_set.train_arrays["tokens"])
    step_counts = {
        "autoencoder": compute_autoencoder_step_count(config.autoencoder, row_count),
        "score": compute_score_network_step_count(config.score, table.feature_spec, row_count),
    }
    stages = {}
    for name, step_count in step_counts.items():
        stage: StageConfig = getattr(config, name)
        if not (stage.steps or stage.epochs or "batch_size" in stage.model_fields_set):
            update = {"steps": math.ceil(ROOT_STEP_MULTIPLIER * step_count), "batch_size": ROOT_BATCH_SIZE}
            stages[name] = stage.model_copy(update=update)
    return stages


def _validate_analysis(config: Config, database: PreparedDatabase) -> None:
    """Raise `ScoehrError` if the evaluation of `database` would reject the target, time or covariates of `config`."""
    if config.target is not None or config.time is not None or config.covariates:
        tables = database.tables
        context = DatabaseContext.from_tables(tables, tables, tables, database.schema, config.privacy.k, config.seed)
        context.compare_analysis(config.target, config.time, config.covariates)


def _assign_analysis(config: Config, schema: DatabaseSchema) -> dict[str, dict[str, object]]:
    """Return the `target`, `time` and `covariates` of `config` that belong to the table that has the target.

    Each is `COLUMN`, `TABLE.COLUMN` or a statistic of a child table. Statistics and the columns of other tables reach
    the target through the context and the plans.
    """
    if config.target is None:
        return {}
    locations = {
        reference: (name, column_name)
        for name in reversed(schema.patient_tables)
        for column_name in schema.tables[name].columns
        for reference in (f"{name}.{column_name}", column_name)
    }
    target, value = split_column_expression(config.target, locations)
    if target not in locations:  # a statistic
        return {}
    table_name, column_name = locations[target]
    table_schema = schema.tables[table_name]
    if column_name not in table_schema.modeled_columns:
        raise ScoehrError(f"--target names the column {column_name!r}, which is withheld and not modeled.")
    if table_schema.long or (table_schema.time and table_schema.time.column == column_name):
        return {}

    def find_own_column(reference: str | None) -> str | None:
        name = reference and reference.removeprefix(f"{table_name}.")
        is_time = table_schema.time and name == table_schema.time.column
        return name if name in table_schema.modeled_columns and not is_time else None

    analysis = {
        "target": column_name if value is None else f"{column_name}={value}",
        "time": find_own_column(config.time),
        "covariates": list(filter(None, map(find_own_column, config.covariates))),
    }
    return {table_name: dict(analysis)}


def _sanitize_schema(
    schema: DatabaseSchema, table_metadata: dict[str, ModelMetadata], child_codecs: dict[str, ChildCodec]
) -> DatabaseSchema:
    """Return `schema` with the rules and visits of each table's codec, from which rare values are removed."""
    tables = {}
    for name, table_schema in schema.tables.items():
        update: dict[str, object] = {"rules": [], "visits": None, "why": {}}
        if name in table_metadata:
            codec_schema = remove_presence_columns(table_metadata[name].codec.table_schema)
            derived_columns = codec_schema.columns.keys() - table_schema.columns.keys()
            if name in child_codecs and (axis := child_codecs[name].layout.time_axis):
                derived_columns |= {time.column for time in axis.secondary_times}
            codec_schema = codec_schema.drop_columns(derived_columns)
            output_rules = child_codecs[name].layout.output_rules if name in child_codecs else []
            rules = [*codec_schema.rules, *(rule for rule in output_rules if rule not in codec_schema.rules)]
            update |= {"rules": rules, "visits": codec_schema.visits if name == schema.root else None}
        tables[name] = table_schema.model_copy(update=update)
    return schema.model_copy(update={"tables": tables})


def _round_down_to_two_digits(count: int) -> int:
    return count - count % 10 ** max(len(str(count)) - 2, 0)
