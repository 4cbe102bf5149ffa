"""The Python interface: fit a model to a table or a database, and sample synthetic rows from it."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

import numpy as np
import pandas as pd
import pyarrow as pa

from scoehr.common.errors import ScoehrError
from scoehr.common.progress import ProgressReporter
from scoehr.common.seeding import SeedSequence
from scoehr.common.storage import PathOrUri, stage_output
from scoehr.config.root import Config
from scoehr.execution.base import Executor
from scoehr.execution.factory import create_executor, create_ray_executor
from scoehr.execution.model_fitter import ModelFitter, require_database_support
from scoehr.io.database import DatabaseSource, is_database
from scoehr.io.dataframes import convert_arrow_to_frame
from scoehr.io.files import require_writable_table, write_table
from scoehr.io.loading import ReadOptions, TableSource
from scoehr.io.ray_dataset import spill_ray_dataset
from scoehr.preprocessing.database import prepare_database
from scoehr.preprocessing.dataset import TrainingSet
from scoehr.preprocessing.feature_spec import build_feature_spec
from scoehr.preprocessing.prepare import load_and_prepare_table
from scoehr.preprocessing.prepared_database import PreparedDatabase
from scoehr.preprocessing.presence_schema import remove_presence_columns
from scoehr.preprocessing.relational.single_table import SplitTable, split_single_table
from scoehr.preprocessing.streaming import prepare_streaming_dataset, requires_streaming
from scoehr.sampling.factory import ImputationOptions, SampleOptions, create_imputation_sampler, create_sampler
from scoehr.sampling.rejection import RejectionStatistics
from scoehr.sampling.relational.database_sampler import DatabaseSampler, create_database_sampler
from scoehr.sampling.relational.writer import concatenate_chunks, write_database_chunks
from scoehr.sampling.replicates import create_dataset_options, write_datasets
from scoehr.sampling.row_sampler import RowSampler
from scoehr.sampling.shard_writer import is_directory_path, write_shards
from scoehr.schema.database_schema import DatabaseSchema, DatabaseSchemaSource
from scoehr.schema.patient_groups import count_patients
from scoehr.schema.table_schema import Schema, SchemaSource, load_schema
from scoehr.serialization.artifact import METADATA_FILENAME, ModelArtifact, PrivacyVerdict
from scoehr.serialization.database_artifact import DatabaseArtifact, load_artifact
from scoehr.training.sharded_batch_source import ShardedBatchSource

if TYPE_CHECKING:
    from ray.data import Dataset


class Synthesizer:
    """Fits a generative model to a patient table or a database, and samples synthetic rows from it.

    Every sampling or imputation call without a `seed` returns new rows. If `config` states a seed, the sequence of
    calls after `fit` is reproducible. Otherwise, and after `load`, the seeds come from system entropy.

    Args:
        config: A `Config`, a mapping, or the path of a YAML file.
        quiet: Whether to suppress messages and progress bars.
        **overrides: Settings that replace those of `config`, as in `Synthesizer(seed=1, privacy={"k": 10})`.
    """

    def __init__(
        self, config: Config | Mapping[str, Any] | PathOrUri | None = None, *, quiet: bool = False, **overrides: Any
    ) -> None:
        self.config = Config.from_source(config, **overrides)
        self.progress_reporter = ProgressReporter(quiet)
        self._artifact: ModelArtifact | DatabaseArtifact | None = None
        self._seed_sequence = SeedSequence(None)

    @cached_property
    def executor(self) -> Executor:
        """Where training and sampling run."""
        return create_executor(self.config.compute)

    @property
    def trained_model(self) -> ModelArtifact | DatabaseArtifact:
        """The trained weights and their metadata."""
        if self._artifact is None:
            raise ScoehrError("This synthesizer has no model yet. Call fit, or use Synthesizer.load.")
        return self._artifact

    @property
    def artifact(self) -> ModelArtifact:
        """`trained_model`, for an operation that needs the model of one table."""
        if isinstance(self.trained_model, DatabaseArtifact):
            raise ScoehrError(f"This operation does not support {self.trained_model.metadata.describe_source()}.")
        return self.trained_model

    @property
    def database_artifact(self) -> DatabaseArtifact:
        """`trained_model`, for an operation that needs the models of several tables."""
        if not isinstance(self.trained_model, DatabaseArtifact):
            raise ScoehrError("This operation needs the model of a database, but this is the model of one table.")
        return self.trained_model

    @property
    def is_database(self) -> bool:
        """Whether a sample consists of several tables."""
        return isinstance(self.trained_model, DatabaseArtifact) and not self.trained_model.metadata.join_layout

    @property
    def database_schema(self) -> DatabaseSchema:
        """The complete schema of the training database, with everything that was inferred."""
        return self.database_artifact.metadata.database_schema

    @property
    def schema(self) -> Schema:
        """The complete schema of the training table, with everything that was inferred."""
        if isinstance(self.trained_model, DatabaseArtifact):
            if not self.trained_model.metadata.joined_schema:
                raise ScoehrError("This is the model of a database. Its schema is `database_schema`.")
            return self.trained_model.metadata.joined_schema
        return remove_presence_columns(self.artifact.metadata.codec.table_schema)

    @property
    def verdict(self) -> PrivacyVerdict:
        """The outcome of the privacy tests, if `scoehr run` or `scoehr tune` made the model."""
        return self.trained_model.metadata.verdict

    def fit(
        self,
        data: "TableSource | Dataset | DatabaseSource",
        schema: SchemaSource | DatabaseSchemaSource = None,
        *,
        encoding: str | None = None,
        sheet: str | None = None,
        checkpoint: PathOrUri | None = None,
        resume: bool = False,
    ) -> Self:
        """Train the model.

        Args:
            data: A pandas or polars frame, an Arrow table, a Ray dataset, or a path. For a database: a directory, a
                workbook, a list of files, or a mapping from table names to frames.
            schema: A `Schema` or `DatabaseSchema`, a mapping, or a YAML file's path. Whatever it omits is inferred.
            encoding: The encoding of a text file.
            sheet: The name of a workbook's sheet.
            checkpoint: A path at which to keep the latest checkpoint. On a cluster, every node must see it.
            resume: Whether to continue from `checkpoint`.
        """
        config = self.config
        read_options = ReadOptions(encoding, sheet, self.progress_reporter.log_message)
        if is_database(data, read_options):
            require_database_support(config)
            database = prepare_database(
                cast("DatabaseSource", data), cast("DatabaseSchemaSource", schema), config, read_options
            )
            return self.fit_prepared_database(database, checkpoint, resume)
        schema = cast("SchemaSource", schema)
        with spill_ray_dataset(data, config.max_cells_in_memory, checkpoint and f"{checkpoint}.source") as source:
            if config.one_row_per_patient or not requires_streaming(source, config):
                table, complete_schema = load_and_prepare_table(source, schema, config, read_options)
                if split := split_single_table(table, complete_schema, load_schema(schema), config):
                    return self.fit_split_table(split, checkpoint, resume)
                return self.fit_prepared_table(table, complete_schema, checkpoint, resume)
            shard_directory = checkpoint and f"{checkpoint}.rows"
            with prepare_streaming_dataset(source, schema, config, self.executor, shard_directory) as dataset:
                train_data = ShardedBatchSource(dataset.shard_paths, dataset.shard_row_counts, dataset.checksum)
                return self._train_model(dataset.training_set, train_data, dataset.patient_count, checkpoint, resume)

    def fit_prepared_table(self, table: pa.Table, schema: Schema, checkpoint: PathOrUri | None, resume: bool) -> Self:
        """Train on the `table` and `schema` that `prepare_table` returned. See `fit` for `checkpoint` and `resume`."""
        config = self.config
        training_set = TrainingSet.from_table(
            table, schema, config.privacy, config.seed, supports_histories=config.preset_spec.supports_histories
        )
        patient_count = count_patients(len(table), schema.compute_patient_ids(table))
        return self._train_model(training_set, training_set.train_arrays, patient_count, checkpoint, resume)

    def fit_prepared_database(self, database: PreparedDatabase, checkpoint: PathOrUri | None, resume: bool) -> Self:
        """Train on the `database` that `prepare_database` returned. See `fit` for `checkpoint` and `resume`."""
        return self._set_trained_model(self._create_fitter(checkpoint, resume).fit_database(database))

    def fit_split_table(self, split: SplitTable, checkpoint: PathOrUri | None, resume: bool) -> Self:
        """Train on the `split` that `split_single_table` returned. See `fit` for `checkpoint` and `resume`."""
        return self._set_trained_model(self._create_fitter(checkpoint, resume).fit_split_table(split))

    def sample(self, rows: int | None = None, **options: Unpack[SampleOptions]) -> Any:
        """Return synthetic rows with the columns, dtypes and formats of the training data.

        Args:
            rows: The number of rows, in a database those of the root table. Omit it with `patients` or `given`.
            **options: See `SampleOptions`. In a database, `where` and `balance` apply to the root table.

        Returns:
            A `DataFrame`, or for a database a `dict` of them by table name.
        """
        if self.is_database:
            return {name: convert_arrow_to_frame(table) for name, table in self.sample_tables(rows, **options).items()}
        return convert_arrow_to_frame(pa.concat_tables(self.sample_chunks(rows, **options)))

    def sample_tables(self, rows: int | None = None, **options: Unpack[SampleOptions]) -> dict[str, pa.Table]:
        """Return a database's result of `sample` for `rows` and `options` as Arrow tables."""
        chunks = list(self._generate_database_chunks(self._create_database_sampler(rows, options)))
        return {
            name: concatenate_chunks([chunk[name] for chunk in chunks if name in chunk])
            for name in self.database_artifact.metadata.table_names
        }

    def sample_to(
        self,
        location: PathOrUri,
        rows: int | None = None,
        *,
        resume: bool = False,
        overwrite: bool = False,
        **options: Unpack[SampleOptions],
    ) -> None:
        """Stream the rows of `sample` to storage.

        Args:
            location: A file, whose suffix sets the format, or a directory for Parquet shards. For a database, a
                directory, which receives each table in the format of its input.
            rows: The number of rows.
            resume: Whether to keep the shards of an interrupted call. A database does not support it.
            overwrite: Whether to replace an earlier output.
            **options: See `SampleOptions`.
        """
        if not self.is_database:
            self._write_rows(self._create_sampler(rows, options), location, resume, overwrite)
            return
        if resume:
            raise ScoehrError("The sampling of a database cannot be resumed. Omit --resume.")
        chunks = self._generate_database_chunks(self._create_database_sampler(rows, options))
        write_database_chunks(chunks, self.database_artifact.metadata.formats, location, overwrite)

    def sample_datasets(
        self, datasets: int, rows: int | None = None, **options: Unpack[SampleOptions]
    ) -> list[pd.DataFrame]:
        """Return independent results of `sample`, whose analyses `combine_estimates` combines.

        Args:
            datasets: The number of datasets.
            rows: The number of rows of each. By default each has about as many patients as the training table.
            **options: See `SampleOptions`.
        """
        dataset_options = self._create_dataset_options(datasets, rows, options)
        return [self.sample(rows, **seeded_options) for seeded_options in dataset_options]

    def sample_datasets_to(
        self,
        location: PathOrUri,
        datasets: int,
        rows: int | None = None,
        *,
        overwrite: bool = False,
        **options: Unpack[SampleOptions],
    ) -> None:
        """Write the result of `sample_datasets` to the directory `location`, as `synthetic_1.parquet` and so on.

        Each database is a directory, `synthetic_1` and so on. See `sample_datasets` for `datasets`, `rows`
        and `options`, and `sample_to` for `overwrite`.
        """
        write_datasets(
            self._create_dataset_options(datasets, rows, options),
            lambda path, seeded_options: self.sample_to(
                path.with_suffix("") if self.is_database else path, rows, **seeded_options
            ),
            location,
            overwrite,
        )

    def sample_chunks(self, rows: int | None = None, **options: Unpack[SampleOptions]) -> Iterator[pa.Table]:
        """Yield the result of `sample` for `rows` and `options` as Arrow tables of a few thousand rows."""
        return self._generate_chunks(self._create_sampler(rows, options))

    def sample_dataset(self, rows: int | None = None, **options: Unpack[SampleOptions]) -> "Dataset":
        """Return the result of `sample` for `rows` and `options` as a lazy `ray.data.Dataset`.

        The rows are generated when the dataset is consumed, by a pool of `compute.workers` actors, and are the same
        each time. An open Ray connection is used; without one, an embedded Ray starts.
        """
        return create_ray_executor(self.config.compute).sample_dataset(self._create_sampler(rows, options))

    def impute(self, data: TableSource, **options: Unpack[ImputationOptions]) -> pd.DataFrame:
        """Return `data` with its missing values filled. The result contains real records.

        Args:
            data: A table with the training table's columns.
            **options: See `ImputationOptions`.
        """
        chunks = self._generate_chunks(self._create_imputation_sampler(data, options))
        frame = convert_arrow_to_frame(pa.concat_tables(chunks))
        if isinstance(data, pd.DataFrame):
            frame.index = data.index[np.arange(len(frame)) % len(data)]
        return frame

    def impute_to(
        self, location: PathOrUri, data: TableSource, *, overwrite: bool = False, **options: Unpack[ImputationOptions]
    ) -> None:
        """Stream the result of `impute` for `data` and `options` to `location`. See `sample_to` for `overwrite`."""
        self._write_rows(self._create_imputation_sampler(data, options), location, False, overwrite)

    def set_verdict(self, verdict: PrivacyVerdict) -> None:
        """Store the privacy tests' `verdict` with the model."""
        self._artifact = self.trained_model.replace_metadata(verdict=verdict)

    def save(self, location: PathOrUri, *, overwrite: bool = False) -> None:
        """Write the model as a directory. It contains no rows, but treat it as confidential.

        Args:
            location: The directory, as a path or an `s3://` or `gs://` URI.
            overwrite: Whether to replace an earlier model.
        """
        with stage_output(location, overwrite, METADATA_FILENAME) as staging_directory:
            self.trained_model.save_to_directory(staging_directory)

    @classmethod
    def load(cls, location: PathOrUri, *, quiet: bool = False, **overrides: Any) -> Self:
        """Open a model that this or an earlier release saved.

        Args:
            location: The model's directory.
            quiet: Whether to suppress messages and progress bars.
            **overrides: `compute` and `sampler` settings. Training has fixed all others.
        """
        fixed_settings = set(overrides) - {"compute", "sampler"}
        if fixed_settings:
            raise ScoehrError(f"A trained model's {min(fixed_settings)!r} cannot be changed.")
        artifact = load_artifact(location)
        synthesizer = cls(artifact.metadata.config, quiet=quiet, **overrides)
        synthesizer._artifact = artifact.replace_metadata(config=synthesizer.config)
        return synthesizer

    def _create_fitter(self, checkpoint: PathOrUri | None, resume: bool) -> ModelFitter:
        return ModelFitter(self.config, self.executor, self.progress_reporter, checkpoint, resume)

    def _train_model(
        self,
        training_set: TrainingSet,
        train_data: dict[str, np.ndarray] | ShardedBatchSource,
        patient_count: int,
        checkpoint: PathOrUri | None,
        resume: bool,
    ) -> Self:
        fitter = self._create_fitter(checkpoint, resume)
        feature_spec = build_feature_spec(training_set.codec)
        return self._set_trained_model(fitter.fit_table(training_set, feature_spec, train_data, patient_count))

    def _set_trained_model(self, artifact: ModelArtifact | DatabaseArtifact) -> Self:
        self._artifact = artifact
        self._seed_sequence = SeedSequence(self.config.seed if "seed" in self.config.model_fields_set else None)
        return self

    def _create_database_sampler(self, row_count: int | None, options: SampleOptions) -> DatabaseSampler:
        log_message = self.progress_reporter.log_message
        artifact = self.database_artifact
        return create_database_sampler(artifact, self.config, row_count, options, self._seed_sequence, log_message)

    def _create_sampler(self, row_count: int | None, options: SampleOptions) -> RowSampler:
        if self.is_database:
            raise ScoehrError(
                "A sample of a database has several tables. Use `sample`, `sample_tables` or `sample_to`."
            )
        if isinstance(self.trained_model, DatabaseArtifact):
            return self._create_database_sampler(row_count, options)
        log_message = self.progress_reporter.log_message
        return create_sampler(self.artifact, self.config, row_count, options, self._seed_sequence, log_message)

    def _create_dataset_options(
        self, dataset_count: int, row_count: int | None, options: SampleOptions
    ) -> list[SampleOptions]:
        patient_count = self.trained_model.metadata.patient_count
        return create_dataset_options(dataset_count, row_count, options, patient_count, self._seed_sequence)

    def _create_imputation_sampler(self, data: TableSource, options: ImputationOptions) -> RowSampler:
        log_message = self.progress_reporter.log_message
        return create_imputation_sampler(self.artifact, self.config, data, options, self._seed_sequence, log_message)

    def _write_rows(self, sampler: RowSampler, location: PathOrUri, resume: bool, overwrite: bool) -> None:
        if is_directory_path(location):
            write_shards(sampler, location, self.executor, self.progress_reporter, resume, overwrite)
            return
        if resume:
            raise ScoehrError("Only a directory of shards can be resumed. End --out with / to write one.")
        # The column names are checked when the first chunk is written.
        require_writable_table(location, column_names=(), row_count=sampler.row_count)
        with stage_output(location, overwrite) as staging_path:
            write_table(self._generate_chunks(sampler), staging_path)

    def _generate_chunks(self, sampler: RowSampler) -> Iterator[pa.Table]:
        return self._report_progress(sampler, self.executor.sample_chunks(sampler))

    def _generate_database_chunks(self, sampler: DatabaseSampler) -> Iterator[dict[str, pa.Table]]:
        """Yield the tables of patient data of each chunk, and then the copied tables."""
        sampler = replace(sampler, device=self.executor.worker_device)
        chunks = self.executor.map_model_tasks(sampler.sample_tables, range(sampler.chunk_count))
        yield from self._report_progress(sampler, chunks)
        yield sampler.database.copied_tables

    def _report_progress[Chunk](
        self, sampler: RowSampler, chunks: Iterator[tuple[Chunk, RejectionStatistics]]
    ) -> Iterator[Chunk]:
        reporter = self.progress_reporter
        statistics = RejectionStatistics()
        with closing(reporter):
            reporter.update_progress("Sampling", 0, sampler.chunk_count)
            for completed_count, (chunk, chunk_statistics) in enumerate(chunks, 1):
                statistics += chunk_statistics
                yield chunk
                reporter.update_progress("Sampling", completed_count, sampler.chunk_count)
        if summary := statistics.format_summary(sampler.row_count):
            reporter.log_message(summary)
