"""`scoehr run`: hold out patients, train on the others, sample, evaluate, and release the sample unless flagged."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from scoehr.common.checkpoint_store import get_checkpoint_path
from scoehr.common.errors import ScoehrError
from scoehr.common.storage import PathOrUri, compute_checksum, remove_path, stage_output
from scoehr.config.root import Config
from scoehr.evaluation import (
    EvaluationResult,
    build_evaluation,
    build_table_notes,
    get_synthetic_file_provenance,
    validate_target,
)
from scoehr.io.database import DatabaseSource, is_database
from scoehr.io.dataframes import convert_arrow_to_frame
from scoehr.io.file_metadata import FileMetadata
from scoehr.io.files import infer_output_suffix, require_writable_table, write_table
from scoehr.io.loading import DEFAULT_READ_OPTIONS, ReadOptions, TableSource, load_table
from scoehr.io.partitions import PartitionedTable
from scoehr.io.patient_id_column import attach_dataframe_index
from scoehr.metrics import suite
from scoehr.metrics.data.context import EvaluationContext
from scoehr.metrics.privacy.status import merge_privacy_results
from scoehr.preprocessing.prepare import prepare_table
from scoehr.preprocessing.relational.single_table import split_single_table
from scoehr.release.checks import build_protected_value_scanner
from scoehr.release.documents import decode_html, decode_json, decode_model, decode_table
from scoehr.release.record_copies import UniqueRecords, sample_without_copies
from scoehr.sampling.factory import complete_table
from scoehr.schema.database_schema import DatabaseSchemaSource
from scoehr.schema.table_schema import SchemaSource, load_schema
from scoehr.schema_inference.relations.joined_table import split_joined_table
from scoehr.serialization.artifact import PrivacyVerdict
from scoehr.synthesizer import Synthesizer
from scoehr.workflows.holdout import split_train_holdout
from scoehr.workflows.release_candidate import ReleaseCandidate, RunRequest
from scoehr.workflows.release_files import (
    METRICS_FILENAME,
    MODEL_DIRECTORY,
    RELEASE_DIRECTORY,
    RELEASE_FILE_KEY,
    REPORT_FILENAME,
    get_release_file_name,
    list_previous_outputs,
)
from scoehr.workflows.run_database import (
    describe_database_model,
    evaluate_database_sample,
    generate_database,
)


@dataclass(frozen=True, repr=False)
class RunResult:
    """The result of `run`. It displays the findings and the report in a notebook."""

    evaluation: EvaluationResult
    """The privacy verdict, the metrics and the report."""
    synthesizer: Synthesizer
    """The trained model. Treat it as confidential, and do not use it if the release was refused."""
    _released: pa.Table | dict[str, pa.Table] | None

    @cached_property
    def synthetic(self) -> Any:
        """The `DataFrame` that was evaluated, for a database a `dict` of them, or None if the release was refused."""
        if isinstance(self._released, dict):
            return {name: convert_arrow_to_frame(table) for name, table in self._released.items()}
        return None if self._released is None else convert_arrow_to_frame(self._released)

    def __repr__(self) -> str:
        return repr(self.evaluation)

    def _repr_html_(self) -> str:
        released = self._released
        if isinstance(released, dict):
            outcome = f"Generated {len(released):,} tables with {sum(map(len, released.values())):,} rows."
        else:
            outcome = "Nothing was released." if released is None else f"Generated {len(released):,} synthetic rows."
        return f"<p>{outcome}</p>{self.evaluation._repr_html_()}"


def run(
    data: TableSource | DatabaseSource,
    out: PathOrUri | None = None,
    *,
    rows: int | None = None,
    schema: SchemaSource | DatabaseSchemaSource = None,
    config: Config | Mapping[str, Any] | PathOrUri | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    **overrides: Any,
) -> RunResult:
    """Hold out patients, train on the others, sample and evaluate, as `scoehr run` does.

    A refused release is not an error: the result's `synthetic` is None, and its `evaluation` gives the reason.

    Args:
        data: A pandas or polars frame, an Arrow table, a Ray dataset, or a path. For a database: a directory, a
            workbook, a list of files, or a mapping from table names to frames.
        out: The directory for `model/`, `metrics.json` and `release/`. A table in memory is released as Parquet.
            Without `out`, nothing is left on disk.
        rows: The number of synthetic rows, in a database those of the root table. By default, as many as `data` has.
        schema: A `Schema` or `DatabaseSchema`, a mapping, or a YAML file's path. Whatever it omits is inferred.
        config: A `Config`, a mapping, or the path of a YAML file.
        encoding: The encoding of a text file.
        sheet: The name of a workbook's sheet.
        resume: Whether to continue an interrupted run with the same `out`.
        overwrite: Whether to replace an earlier output.
        quiet: Whether to suppress messages and progress bars.
        **overrides: Settings that replace those of `config`, as in `target="died", covariates=["age"], seed=1`.
    """
    return run_pipeline(
        Synthesizer(config, quiet=quiet, **overrides),
        data,
        out,
        row_count=rows,
        schema=schema,
        read_options=ReadOptions(encoding, sheet),
        resume=resume,
        overwrite=overwrite,
    )


def run_pipeline(
    synthesizer: Synthesizer,
    data: TableSource | DatabaseSource,
    output_directory: PathOrUri | None,
    *,
    row_count: int | None = None,
    schema: SchemaSource | DatabaseSchemaSource = None,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
    resume: bool = False,
    overwrite: bool = False,
) -> RunResult:
    """Write `model/`, `metrics.json` and `release/`.

    If the privacy tests flag the sample, or the output contains protected real values, there is no `release/` and
    `report.html` gives the reason. A model that contains such values is not written either.

    Args:
        synthesizer: An unfitted synthesizer with the settings.
        data: The real table or database.
        output_directory: The destination, or None to keep no file.
        row_count: The number of synthetic rows (of the root table), or None for as many as the real table has.
        schema: What the user stated of the schema.
        read_options: How to read `data`.
        resume: Whether to continue training from the checkpoint.
        overwrite: Whether to replace an earlier output.
    """
    if row_count is not None and row_count < 1:
        raise ScoehrError(f"`rows` must be at least 1, but it is {row_count}.")
    if resume and output_directory is None:
        raise ScoehrError("`resume` needs the `out` of the interrupted run, which locates its checkpoint.")
    checkpoint_path = None if output_directory is None else get_checkpoint_path(output_directory)
    read_options = replace(read_options, note_callback=synthesizer.progress_reporter.log_message)
    with _stage_run_output(output_directory, overwrite) as staging_directory:
        release_directory = staging_directory / RELEASE_DIRECTORY
        release_directory.mkdir()
        request = RunRequest(
            synthesizer=synthesizer,
            data=data,
            schema=schema,
            read_options=read_options,
            row_count=row_count,
            checkpoint_path=checkpoint_path,
            resume=resume,
            release_directory=release_directory,
            keeps_files=output_directory is not None,
        )
        candidate = generate_database(request) if is_database(data, read_options) else _generate_table(request)
        evaluation = _release_candidate(request, candidate, staging_directory)
    if checkpoint_path:
        remove_path(checkpoint_path)
    return RunResult(evaluation, synthesizer, None if evaluation.privacy_flagged else candidate.synthetic)


def _generate_table(request: RunRequest) -> ReleaseCandidate:
    """Hold out patients, train on the others, and sample, evaluate and write the single table of `request`."""
    synthesizer = request.synthesizer
    config = synthesizer.config
    data = request.data
    raw_table, index_columns = attach_dataframe_index(load_table(data, request.read_options), data)
    # The schema is inferred on the whole table, so that generated identifiers also differ from the holdout's.
    table, schema = prepare_table(raw_table, request.schema, config, index_columns)
    row_count = request.row_count or len(table)
    has_input_format = request.keeps_files and isinstance(data, str | os.PathLike)
    filename = get_release_file_name(infer_output_suffix(os.fspath(data)) if has_input_format else ".parquet")
    require_writable_table(filename, list(schema.columns), row_count)
    train, holdout = split_train_holdout(table, schema, config.holdout, config.seed, config.privacy.k)

    if split := split_single_table(train, schema, load_schema(request.schema), config):
        synthesizer.fit_split_table(split, request.checkpoint_path, request.resume)
        synthetic = _sample_table(synthesizer, row_count)
        levels = split_joined_table(synthetic, split.layout)
        holdout_levels = split_joined_table(holdout, split.layout)
        levels, metrics = evaluate_database_sample(synthesizer, levels, split.database, holdout_levels)
        patient_key = str(schema.patient_key)
        retained_keys = levels[split.layout.levels[0].name][patient_key].combine_chunks()
        synthetic = synthetic.filter(pc.is_in(synthetic[patient_key], retained_keys))
        provenance = describe_database_model(synthesizer)
    else:
        validate_target(train, schema, config.target, config.covariates, config.privacy.k, config.time)
        synthesizer.fit_prepared_table(train, schema, request.checkpoint_path, request.resume)
        synthetic = _sample_table(synthesizer, row_count)
        synthesizer.progress_reporter.log_message("Evaluating...")
        context = EvaluationContext.from_data(
            PartitionedTable.from_data(synthetic),
            train,
            holdout,
            schema,
            config.target,
            config.covariates,
            config.privacy.k,
            config.seed,
            time=config.time,
        )
        synthetic, metrics = _resample_and_evaluate(synthesizer, synthetic, context)
        metrics["notes"] = build_table_notes(PartitionedTable.from_data(synthetic), context, metrics)
        metadata = synthesizer.artifact.metadata
        provenance = {"changed": metadata.modified_cell_fractions, "notes": metadata.notes}

    path = request.release_directory / filename
    write_table(synthetic, path)
    encoding = FileMetadata.from_arrow_schema(synthetic.schema).dialect.encoding
    return ReleaseCandidate(
        synthetic=synthetic,
        path=path,
        metrics=metrics,
        provenance={RELEASE_FILE_KEY: filename, **provenance},
        scanner=build_protected_value_scanner(raw_table, schema, config.privacy, request.schema),
        decode_files=lambda: [decode_table(path, encoding)],
    )


def _release_candidate(request: RunRequest, candidate: ReleaseCandidate, directory: Path) -> EvaluationResult:
    """Write the model, the metrics and the report to `directory`, and remove whatever discloses real patients."""
    synthesizer = request.synthesizer
    model_directory = directory / MODEL_DIRECTORY
    has_data_path = isinstance(request.data, str | os.PathLike)
    provenance = {
        **get_synthetic_file_provenance(candidate.path),
        "data_sha256": compute_checksum(os.fspath(request.data)) if has_data_path else None,
        **candidate.provenance,
        "settings": synthesizer.config.dump_portable_fields(),
    }
    evaluation = build_evaluation(candidate.metrics | {"disclosures": []}, provenance)
    _save_model(synthesizer, evaluation, model_directory)
    report = evaluation.render_report()

    model_document = decode_model(model_directory)
    documents = [
        decode_html(REPORT_FILENAME, report),
        decode_json(METRICS_FILENAME, evaluation.metrics),
        model_document,
    ]
    disclosures = candidate.scanner.find_disclosures(chain(candidate.decode_files(), documents))
    if disclosures:
        disclosed_columns = [disclosure.column for disclosure in disclosures]
        metrics = candidate.scanner.redact_metrics(candidate.metrics | {"provenance": provenance}, disclosed_columns)
        metrics["disclosures"] = [asdict(disclosure) for disclosure in disclosures]
        evaluation = build_evaluation(metrics, metrics.pop("provenance"))
        report = evaluation.render_report()
        _save_model(synthesizer, evaluation, model_directory)
        if any(model_document.name in disclosure.files for disclosure in disclosures):
            remove_path(model_directory)

    if evaluation.privacy_flagged:
        remove_path(request.release_directory)
    report_directory = directory if evaluation.privacy_flagged else request.release_directory
    (report_directory / REPORT_FILENAME).write_text(report, encoding="utf-8")
    evaluation.write_metrics(directory / METRICS_FILENAME)
    return evaluation


@contextmanager
def _stage_run_output(output_directory: PathOrUri | None, overwrite: bool) -> Iterator[Path]:
    """Yield the directory in which to build the output. The search for real values reads files, so one is required."""
    if output_directory is None:
        with TemporaryDirectory(prefix="scoehr-") as directory:
            yield Path(directory)
    else:
        stale_paths = list_previous_outputs(output_directory)
        with stage_output(output_directory, overwrite, METRICS_FILENAME, stale_paths) as staging_directory:
            yield staging_directory


def _sample_table(synthesizer: Synthesizer, row_count: int) -> pa.Table:
    return pa.concat_tables(synthesizer.sample_chunks(row_count, seed=synthesizer.config.seed))


def _resample_and_evaluate(
    synthesizer: Synthesizer, sample: pa.Table, context: EvaluationContext
) -> tuple[pa.Table, dict[str, Any]]:
    """Return the table to release, which has no copies of unique real records, and its metrics.

    A sample with copies is tested before they are removed, so that their removal cannot hide a memorizing model.
    With the privacy tests off, no synthetic row is compared with a real record, and so none is resampled.
    """
    config = synthesizer.config
    mapper = synthesizer.executor.map_tasks
    original_privacy = None
    copied_row_count = 0
    if config.privacy.tests:
        unique_records = UniqueRecords.from_context(context)
        copied_row_count = int(unique_records.find_copies(sample)[1].sum())
    if copied_row_count:
        original_privacy = suite.compute_privacy_metrics(PartitionedTable.from_data(sample), context, mapper)
    is_resampled = original_privacy is not None and not original_privacy["flagged"]
    if is_resampled:
        sample_rows = partial(_sample_table, synthesizer)
        sample = sample_without_copies(unique_records, sample_rows, len(sample), copied_row_count)
    impute_function = (
        partial(complete_table, synthesizer.artifact) if config.preset_spec.supports_conditioning else None
    )
    # The model writes the training table's own representation, so any difference in a column is a real one.
    metrics = suite.compute_all_metrics(
        PartitionedTable.from_data(sample),
        context,
        config.privacy.tests,
        mapper,
        impute_function=impute_function,
        check_representation=False,
    )
    if original_privacy:
        metrics["privacy"] = merge_privacy_results(metrics["privacy"], original_privacy, "before resampling")
    return sample, metrics | {"resampled_rows": copied_row_count if is_resampled else 0}


def _save_model(synthesizer: Synthesizer, evaluation: EvaluationResult, directory: Path) -> None:
    sample_sha256 = evaluation.metrics["provenance"]["synthetic_sha256"]
    synthesizer.set_verdict(
        PrivacyVerdict(flagged=evaluation.privacy_flagged, text=evaluation.verdict, sample_sha256=sample_sha256)
    )
    synthesizer.save(directory, overwrite=True)
