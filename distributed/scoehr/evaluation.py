"""Evaluate any generator's table or database against its training rows and a holdout."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any, cast

import numpy as np
import pyarrow as pa
from pyarrow.fs import FileType

from scoehr.common.errors import ScoehrError
from scoehr.common.executor import MapFunction
from scoehr.common.formatting import format_name_list
from scoehr.common.storage import PathOrUri, compute_checksum, get_file_type, resolve_local_path
from scoehr.common.version import __version__
from scoehr.config.privacy import PrivacyConfig
from scoehr.config.root import Config
from scoehr.io.database import DatabaseSource, is_database, load_database
from scoehr.io.loading import ReadOptions, TableSource, load_table
from scoehr.io.partitions import PartitionedTable
from scoehr.io.patient_id_column import get_linkage_description
from scoehr.io.ray_dataset import spill_ray_dataset
from scoehr.io.read_notes import suppress_small_counts
from scoehr.metrics import suite
from scoehr.metrics.data.analysis import parse_analysis
from scoehr.metrics.data.context import EvaluationContext, encode_real_tables
from scoehr.metrics.data.encoded_table import UndefinedMetricError
from scoehr.metrics.database.context import DatabaseContext
from scoehr.metrics.database.suite import compute_database_metrics, compute_database_quality
from scoehr.metrics.privacy.imputation_attack import ImputeFunction
from scoehr.metrics.privacy.status import FLAGGED, NOT_ASSESSED, convert_to_flag
from scoehr.metrics.sequences import MEAN_LENGTH_TITLE
from scoehr.metrics.suite import QualityResult
from scoehr.metrics.utility.tasks import MAX_SUBSAMPLE_ROW_COUNT, SUBSAMPLE_COUNT
from scoehr.preprocessing.database import prepare_database
from scoehr.release.checks import find_real_identifiers
from scoehr.release.database_values import collect_database_values, iterate_qualified_tables
from scoehr.release.protected_values import collect_protected_values
from scoehr.release.value_search import ProtectedValueScanner
from scoehr.report import summary
from scoehr.schema.database_schema import DatabaseSchemaSource
from scoehr.schema.table_schema import Schema, SchemaSource, load_schema
from scoehr.schema_inference.infer import infer_schema


@dataclass(frozen=True, repr=False)
class EvaluationResult:
    """The result of `evaluate`."""

    metrics: dict[str, Any]
    """Every figure, in JSON types. The report is rendered from these alone."""

    @property
    def privacy_flagged(self) -> bool | None:
        """None if privacy was not assessed, or the tests were inconclusive."""
        return self.metrics["privacy_flagged"]

    @property
    def privacy_status(self) -> str:
        """`passed`, `flagged`, `inconclusive` or `not_assessed`."""
        return self.metrics["privacy_status"]

    @property
    def verdict(self) -> str:
        """The outcome of the privacy tests, in words."""
        return self.metrics["verdict"]

    def format_summary(self) -> str:
        """Return the verdict and the main scores, as the command line prints them."""
        return summary.format_metrics_summary(self.metrics)

    def __repr__(self) -> str:
        return self.format_summary()

    def _repr_html_(self) -> str:
        from scoehr.report.notebook import render_notebook_html  # matplotlib takes half a second to import

        return render_notebook_html(self.metrics)

    def write_metrics(self, path: PathOrUri) -> None:
        """Write `metrics` to `path` as JSON."""
        resolve_local_path(path).write_text(
            json.dumps(self.metrics, indent=1, allow_nan=False) + "\n", encoding="utf-8"
        )

    def write_report(self, path: PathOrUri) -> None:
        """Write the report to `path` as one self-contained HTML page."""
        resolve_local_path(path).write_text(self.render_report(), encoding="utf-8")

    def render_report(self) -> str:
        """Return the report as HTML."""
        from scoehr.report.html import render_html_report  # matplotlib takes half a second to import

        return render_html_report(self.metrics)


def evaluate(
    synthetic: TableSource | DatabaseSource,
    *,
    train: TableSource | DatabaseSource,
    holdout: TableSource | DatabaseSource,
    schema: SchemaSource | DatabaseSchemaSource = None,
    target: str | None = None,
    time: str | None = None,
    covariates: Sequence[str] = (),
    privacy_tests: bool = True,
    k: int = 5,
    seed: int = 0,
    encoding: str | None = None,
    sheet: str | None = None,
    mapper: MapFunction = map,
    provenance: dict[str, Any] | None = None,
    complete: ImputeFunction | None = None,
) -> EvaluationResult:
    """Measure the utility of a synthetic table or database, and test whether it discloses its training patients.

    Each table is a pandas or polars frame, an Arrow table, a Ray dataset, a file, or a directory of Parquet shards.
    A database is a directory, a list of files, a workbook, or a mapping from table names to tables.

    Args:
        synthetic: Any generator's output.
        train: The real rows that the generator was trained on.
        holdout: A random sample of the same population's patients, which the generator never saw.
        schema: The column kinds, patient key and rules. Whatever it omits is inferred from `train`.
        target: The outcome for the prediction metrics and the regression, as `COL` or `COL=VALUE`. In a database,
            a column may also be named `TABLE.COL`.
        time: The column of follow-up times. `target` is then the event indicator, and the regression is Cox's.
        covariates: The columns of the regression.
        privacy_tests: Whether to run the tests that compare synthetic rows with single real records.
        k: Nothing is reported of a value that fewer patients have.
        seed: The seed of all subsamples and classifiers.
        encoding: The encoding of every text file.
        sheet: The sheet of the real tables' workbooks.
        mapper: A function like `map` that runs the tasks.
        provenance: Entries for the report: `data_sha256`, `settings`, `notes`, and `changed`, the fraction of each
            column's cells that was suppressed or clipped.
        complete: Imputes partial rows with the generator. It adds the imputation attack to the privacy tests.
    """
    read_options = ReadOptions(encoding, sheet)
    provenance = dict(provenance or {})
    if is_database(train, read_options):
        if complete:
            raise ScoehrError("`complete` applies to a single table, but `train` is a database.")
        database_schema = cast("DatabaseSchemaSource", schema)
        real = load_database(cast("DatabaseSource", train), read_options)
        config = Config.from_source(privacy={"k": k})
        prepared = prepare_database(real, database_schema, config)
        synthetic_tables = _load_database_tables(synthetic, ReadOptions(encoding), "synthetic")
        holdout_tables = _load_database_tables(holdout, read_options, "holdout")
        database_context = DatabaseContext.from_tables(
            synthetic_tables, prepared.tables, holdout_tables, prepared.schema, k, seed
        )
        metrics = compute_database_metrics(
            database_context, privacy_tests, mapper, target=target, time=time, covariates=covariates
        )
        protected = collect_database_values(real.tables, prepared.schema, config.privacy, database_schema)
        searched_tables = list(iterate_qualified_tables(synthetic_tables, prepared.schema))
        provenance["notes"] = [*suppress_small_counts(prepared.notes, k), *provenance.get("notes", ())]
    else:
        if is_database(synthetic, ReadOptions(encoding)):
            raise ScoehrError("The synthetic data has several tables, but the training data has one.")
        synthetic, train, holdout = cast("tuple[TableSource, ...]", (synthetic, train, holdout))
        schema = cast("SchemaSource", schema)
        # A large dataset is spilled to a local directory, which the workers of another mapper may not see.
        max_cell_count = Config().max_cells_in_memory if mapper is map else sys.maxsize
        with spill_ray_dataset(synthetic, max_cell_count) as synthetic_source:
            source = PartitionedTable.from_data(synthetic_source, ReadOptions(encoding))
            context = EvaluationContext.from_data(
                source, train, holdout, schema, target, covariates, k, seed, read_options, time
            )
            metrics = suite.compute_all_metrics(source, context, privacy_tests, mapper, impute_function=complete)
            searched_tables = [next(source.partitions[0].iterate_tables())]
        metrics["notes"] = build_table_notes(source, context, metrics)
        real_table = context.train_table.select(list(context.schema.columns))
        protected = collect_protected_values(
            real_table, context.schema, PrivacyConfig(k=k), load_schema(schema).columns
        )
    metrics = ProtectedValueScanner(protected).redact_metrics(metrics) | {"notes": metrics["notes"]}
    disclosures = find_real_identifiers(protected, *searched_tables) if privacy_tests else []
    if disclosures:
        metrics["disclosures"] = [asdict(disclosure) for disclosure in disclosures]
    if "data_sha256" not in provenance and isinstance(train, str | os.PathLike):
        provenance["data_sha256"] = compute_checksum(os.fspath(train))
    if isinstance(synthetic, str | os.PathLike):
        provenance |= get_synthetic_file_provenance(os.fspath(synthetic))
    return build_evaluation(metrics, provenance)


def _load_database_tables(source: Any, options: ReadOptions, argument_name: str) -> dict[str, pa.Table]:
    if not is_database(source, options):
        raise ScoehrError(f"The training data has several tables, but the {argument_name} data is not a database.")
    return load_database(source, options).tables


def get_synthetic_file_provenance(location: PathOrUri) -> dict[str, Any]:
    """Return the provenance entries that identify the synthetic file or shard directory at `location`."""
    is_directory = get_file_type(location) == FileType.Directory
    return {"synthetic_sha256": compute_checksum(location), "synthetic_is_directory": is_directory}


def build_evaluation(metrics: dict[str, Any], provenance: dict[str, Any]) -> EvaluationResult:
    """Add the verdict and `provenance` to `metrics`."""
    provenance = provenance | {"date": datetime.now(UTC).date().isoformat(), "version": __version__}
    status = metrics["privacy"]["status"] if metrics["privacy"] else NOT_ASSESSED
    if metrics.get("disclosures"):
        status = FLAGGED
    header = {
        "privacy_flagged": convert_to_flag(status),
        "privacy_status": status,
        "verdict": summary.describe_privacy_verdict(metrics),
        "notes": metrics["notes"],
    }
    return EvaluationResult(header | metrics | {"provenance": suite.convert_to_json_types(provenance)})


def build_table_notes(source: PartitionedTable, context: EvaluationContext, metrics: dict[str, Any]) -> list[str]:
    """Return the caveats on the `metrics` that were computed for the single table `source` in `context`."""
    notes = []
    subsample_size = metrics["protocol"]["set_rows"]
    real_row_count = len(context.train) + len(context.holdout)
    if source.row_count > real_row_count:
        notes.append(
            f"The synthetic table has more rows ({source.row_count:,}) than the real one ({real_row_count:,})."
            " They add no information: confidence intervals and p-values computed from them will be too narrow."
        )
    if subsample_size < MAX_SUBSAMPLE_ROW_COUNT:
        notes.append(
            f"The paper scores {SUBSAMPLE_COUNT} sets of {MAX_SUBSAMPLE_ROW_COUNT:,} rows. These tables allow sets of"
            f" {subsample_size:,}, so compare each score with the real rows' beside it, not with the paper's."
        )
    copy_test = (metrics["privacy"] or {}).get("tests", {}).get("unique_copies")
    if metrics.get("resampled_rows"):
        notes.append(
            "Synthetic patients with a row equal to a unique real record were resampled. The privacy tests ran on the"
            " sample before and after that, and each reports the worse result."
        )
    elif "resampled_rows" not in metrics and copy_test and copy_test["attack"] and not copy_test["control"]:
        notes.append(
            "Some synthetic rows equal a record that only one training patient has, which no held-out row does."
            " `scoehr run` resamples such rows; `evaluate` does not change the table."
        )
    if np.isin(context.holdout.patient_ids, context.train.patient_ids).any():
        linkage_description = get_linkage_description(context.train_table)
        notes.append(
            f"Some patients are in both the training table and the holdout, as linked by {linkage_description}."
            " The privacy tests count them as training patients. Split by patient to avoid this."
        )
    if any(row["title"] == MEAN_LENGTH_TITLE and row["synthetic"]["value"] == 1 for row in metrics["histories"] or ()):
        notes.append(
            "Real patients have several visits, but no synthetic patient has a second. Counts of patients, and"
            " analyses of first visits or of change over time, will be wrong."
        )
    if unmatched_columns := [column["name"] for column in metrics["columns"] if column["unknown"] > 0.2]:
        notes.append(
            f"Many synthetic cells match no real level or format in {format_name_list(unmatched_columns)}. If they"
            " are only spelled differently, respell them: until then the utility scores are too poor."
        )
    if context.absent_column_names:
        notes.append(f"Not in the synthetic table, so not measured: {format_name_list(context.absent_column_names)}.")
    if extra_columns := [name for name in source.column_names if name not in context.schema.columns]:
        notes.append(f"Only in the synthetic table, so neither measured nor tested: {format_name_list(extra_columns)}.")
    return notes


def validate_target(
    table: TableSource,
    schema: Schema | None,
    target: str | None,
    covariates: Sequence[str] = (),
    k: int = 5,
    time: str | None = None,
) -> None:
    """Raise before training if `evaluate` would reject `target`, `time` or `covariates` for `table`, `schema`, `k`."""
    if target is not None or time is not None or covariates:
        real_table = load_table(table)
        _, (encoded_table,) = encode_real_tables(infer_schema(real_table, schema), [real_table], k)
        parse_analysis(target, time, covariates, encoded_table, real_table.column_names, k)


def quality(
    synthetic: TableSource,
    *,
    train: TableSource,
    validation: TableSource,
    schema: SchemaSource = None,
    privacy_tests: bool = True,
    k: int = 5,
    seed: int = 0,
) -> QualityResult:
    """Return a fast, low-variance score by which to rank models, and whether the privacy tests flag this one.

    Args:
        synthetic: The model's sample. More rows lower the score's variance.
        train: The real rows that the model was trained on.
        validation: Other patients' rows.
        schema: As in `evaluate`.
        privacy_tests: As in `evaluate`.
        k: As in `evaluate`.
        seed: As in `evaluate`.
    """
    source = PartitionedTable.from_data(synthetic)
    try:
        return suite.compute_quality_scores(
            source,
            EvaluationContext.from_data(source, train, validation, schema, min_patient_count=k, seed=seed),
            privacy_tests,
        )
    except UndefinedMetricError as reason:
        raise ScoehrError(f"There are too few validation patients to score a model: {reason}.") from None


def score_database(context: DatabaseContext, privacy_tests: bool) -> QualityResult:
    """Return the result of `quality` for the patients' summaries in `context`, with or without `privacy_tests`."""
    try:
        return compute_database_quality(context, privacy_tests)
    except UndefinedMetricError as reason:
        raise ScoehrError(f"There are too few validation patients to score a model: {reason}.") from None


def paper_scores(
    synthetic: TableSource,
    *,
    train: TableSource,
    holdout: TableSource,
    schema: SchemaSource = None,
    target: str | None = None,
    k: int = 5,
    seed: int = 0,
    mapper: MapFunction = map,
) -> dict[str, Any]:
    """Return the paper's Tables 2 to 4 under `utility`, and the points of its Figure 3 under `probabilities`.

    Both have the same form and values as in the metrics of `evaluate`, which also documents `synthetic`, `train`,
    `holdout`, `schema`, `target`, `k`, `seed` and `mapper`.
    """
    source = PartitionedTable.from_data(synthetic)
    return suite.compute_paper_metrics(
        source,
        EvaluationContext.from_data(source, train, holdout, schema, target, min_patient_count=k, seed=seed),
        mapper,
    )
