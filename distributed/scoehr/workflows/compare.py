"""`scoehr compare`: train several models on one split, and score each as the paper's Tables 2 to 4 do."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from scoehr.common.checkpoint_store import compute_fingerprint
from scoehr.common.errors import ScoehrError
from scoehr.common.executor import DeviceName
from scoehr.common.progress import ProgressReporter
from scoehr.common.storage import (
    PathOrUri,
    check_output_path,
    compute_checksum,
    resolve_local_path,
    stage_output,
    write_bytes,
)
from scoehr.config.root import Config
from scoehr.execution.factory import create_executor
from scoehr.execution.local import LocalExecutor
from scoehr.io.loading import DEFAULT_READ_OPTIONS, ReadOptions
from scoehr.io.partitions import PartitionedTable
from scoehr.metrics import suite
from scoehr.metrics.data.context import EvaluationContext
from scoehr.metrics.utility.tasks import MAX_SUBSAMPLE_ROW_COUNT, SUBSAMPLE_COUNT
from scoehr.preprocessing.prepare import load_and_prepare_table
from scoehr.report.comparison import render_comparison_markdown
from scoehr.report.figures import plot_dimension_wise_probabilities, render_svg
from scoehr.schema.table_schema import Schema, SchemaSource
from scoehr.serialization.artifact import ModelArtifact
from scoehr.synthesizer import Synthesizer
from scoehr.workflows.holdout import split_train_holdout
from scoehr.workflows.single_table import require_single_table

COMPARISON_FILENAME = "comparison.json"
TABLE_FILENAME = "table.md"
FIGURE_FILENAME = "figure_3.svg"
MODELS_DIRECTORY = "models"
SCORES_FILENAME = "scores.json"
DEFAULT_PRESETS = ("default", "medgan", "medbgan", "medwgan")
"""The presets that a CPU can train at full size."""
SHARED_CONFIG_FIELDS = ("seed", "holdout", "drop", "target", "time", "covariates")
_FINGERPRINT_LENGTH = 16

type ComparisonScores = dict[str, Any]


class _ComparisonEntry(NamedTuple):
    name: str
    config: Config
    fingerprint: str


def load_comparison_configs(presets: Sequence[str], files: Sequence[PathOrUri], **overrides: Any) -> dict[str, Config]:
    """Return the configs to compare, by name.

    `SHARED_CONFIG_FIELDS` in any file apply to all models, so a search's best config keeps that search's holdout.

    Args:
        presets: Preset names. With no presets and no files, `DEFAULT_PRESETS` are compared.
        files: YAML configs, each named after its file.
        **overrides: Settings for every model.
    """
    presets = presets if presets or files else DEFAULT_PRESETS
    named_configs = [(name, Config.from_source(preset=name, **overrides)) for name in presets]
    named_configs += [(Path(file).stem, Config.from_source(file, **overrides)) for file in files]
    names = [name.casefold() for name, _ in named_configs]
    duplicate_names = [name for name in names if names.count(name) > 1]
    if duplicate_names:
        raise ScoehrError(f"Two models are named {duplicate_names[0]!r}. A config is named after its file.")
    shared_settings: dict[str, Any] = {}
    for name, config in named_configs:
        for field in config.model_fields_set.intersection(SHARED_CONFIG_FIELDS):
            if shared_settings.setdefault(field, getattr(config, field)) != getattr(config, field):
                raise ScoehrError(f"The models must share one split and analysis: the {field!r} of {name!r} differs.")
    return {name: Config.from_source(config, **shared_settings) for name, config in named_configs}


@dataclass(frozen=True)
class _ComparisonRunner:
    """The state that all models share. It is sent to the workers."""

    evaluation_context: EvaluationContext
    schema: Schema
    subsample_size: int
    output_directory: Path
    device: DeviceName
    quiet: bool

    def train_and_score_model(self, entry: _ComparisonEntry) -> tuple[ModelArtifact, ComparisonScores] | str:
        """Return the model and its scores, or an error message: one model's divergence must not stop the others."""
        synthesizer = Synthesizer(entry.config, quiet=self.quiet)
        synthesizer.executor = LocalExecutor(self.device)
        synthesizer.progress_reporter.log_message(f"Model {entry.name!r}:")
        checkpoint_path = self.output_directory / f"{entry.fingerprint}.checkpoint"
        is_resumed = checkpoint_path.exists()
        durations: dict[str, float] = {}
        try:
            with _record_duration(durations, "train"):
                # A worker on another machine may not see the directory, and then keeps no checkpoint.
                checkpoint = checkpoint_path if self.output_directory.is_dir() else None
                synthesizer.fit_prepared_table(self.evaluation_context.train_table, self.schema, checkpoint, is_resumed)
            with _record_duration(durations, "sample"):
                row_count = SUBSAMPLE_COUNT * self.subsample_size
                synthetic = pa.concat_tables(synthesizer.sample_chunks(row_count, seed=entry.config.seed))
        except ScoehrError as error:
            return str(error)
        scores = {
            "fingerprint": entry.fingerprint,
            "resumed": is_resumed,
            "seconds": durations,
            "settings": entry.config.dump_portable_fields(),
        }
        return synthesizer.artifact, scores | self.score_table(synthetic, ["synthetic"])

    def score_table(self, table: pa.Table, group_names: Sequence[str]) -> ComparisonScores:
        source = PartitionedTable.from_data(table)
        return suite.compute_paper_metrics(source, self.evaluation_context, map, group_names, self.subsample_size)


def compare_models(
    configs: Mapping[str, Config],
    data: PathOrUri,
    output_directory: PathOrUri,
    *,
    schema: SchemaSource = None,
    subsample_size: int = MAX_SUBSAMPLE_ROW_COUNT,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
    resume: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
) -> ComparisonScores:
    """Write each model as it finishes, and then the table, Figure 3 and `comparison.json`.

    Args:
        configs: The result of `load_comparison_configs`.
        data: The real table.
        output_directory: A local destination.
        schema: What the user stated of the schema.
        subsample_size: The maximum number of rows in each scored subsample.
        read_options: How to read `data`.
        resume: Whether to keep finished models, and continue the others from their checkpoints.
        overwrite: Whether to replace an earlier comparison.
        quiet: Whether to suppress messages.
    """
    require_single_table(data, read_options, "compare")
    first_config = next(iter(configs.values()))
    reporter = ProgressReporter(quiet)
    directory = resolve_local_path(output_directory)
    if (directory / COMPARISON_FILENAME).exists() and not (resume or overwrite):
        raise ScoehrError(
            f"{output_directory} already holds a comparison. Pass --resume to continue, or --overwrite to start again."
        )
    check_output_path(output_directory, resume or overwrite, COMPARISON_FILENAME)
    k = max(config.privacy.k for config in configs.values())
    table, schema = load_and_prepare_table(data, schema, first_config, read_options)
    train, holdout = split_train_holdout(table, schema, first_config.holdout, first_config.seed, k)
    context = EvaluationContext.from_data(
        PartitionedTable.from_data(train),
        train,
        holdout,
        schema,
        first_config.target,
        first_config.covariates,
        k,
        first_config.seed,
        time=first_config.time,
    )
    subsample_size = min(subsample_size, MAX_SUBSAMPLE_ROW_COUNT, len(train), len(holdout))
    protocol = {
        "data_sha256": compute_checksum(data),
        "target": first_config.target,
        "k": k,
        "sets": SUBSAMPLE_COUNT,
        "set_rows": subsample_size,
        "train_rows": len(train),
        "holdout_rows": len(holdout),
    }

    scores_by_name: dict[str, ComparisonScores] = {}
    pending_entries = []
    for name, config in configs.items():
        inputs = [json.dumps(protocol), schema.model_dump_json(), json.dumps(config.dump_portable_fields())]
        fingerprint = compute_fingerprint(inputs).hex()[:_FINGERPRINT_LENGTH]
        scores_path = directory / MODELS_DIRECTORY / name / SCORES_FILENAME
        saved_scores = json.loads(scores_path.read_bytes()) if resume and scores_path.exists() else None
        if saved_scores and saved_scores["fingerprint"] == fingerprint:
            scores_by_name[name] = saved_scores
            reporter.log_message(f"Model {name!r} is already done.")
        elif saved_scores and not overwrite:
            raise ScoehrError(
                f"{name!r} in {output_directory} was trained on other data or settings. "
                "Add --overwrite to train it again."
            )
        else:
            pending_entries.append(_ComparisonEntry(name, config, fingerprint))

    _prepare_output_directory(directory, resume)
    executor = create_executor(first_config.compute)
    runner = _ComparisonRunner(context, schema, subsample_size, directory, executor.worker_device, quiet)
    errors_by_name = {}
    outcomes = executor.map_model_tasks(runner.train_and_score_model, pending_entries)
    for entry, outcome in zip(pending_entries, outcomes, strict=True):
        if isinstance(outcome, str):
            errors_by_name[entry.name] = outcome
            continue
        artifact, scores = outcome
        scores_by_name[entry.name] = scores
        with stage_output(directory / MODELS_DIRECTORY / entry.name, True, SCORES_FILENAME) as staging_directory:
            artifact.save_to_directory(staging_directory)
            write_bytes(staging_directory / SCORES_FILENAME, json.dumps(scores).encode())
        (directory / f"{entry.fingerprint}.checkpoint").unlink(missing_ok=True)
        reporter.log_message(f"Model {entry.name!r} is done.")

    reference_rows = train.slice(0, SUBSAMPLE_COUNT * subsample_size)
    comparison = {
        "protocol": protocol,
        "references": runner.score_table(reference_rows, ["real", "shuffled"])["utility"],
        "models": {name: scores_by_name[name] for name in configs if name in scores_by_name},
        "failed": errors_by_name,
    }
    _write_comparison(directory, comparison)
    return comparison


def _prepare_output_directory(directory: Path, resume: bool) -> None:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_bytes(directory / COMPARISON_FILENAME, b"{}")  # marks the directory as an unfinished comparison
    stale_paths = [directory / TABLE_FILENAME, directory / FIGURE_FILENAME]
    if not resume:
        stale_paths += directory.glob("[0-9a-f]" * _FINGERPRINT_LENGTH + ".checkpoint")
    for path in stale_paths:
        path.unlink(missing_ok=True)


def _write_comparison(directory: Path, comparison: ComparisonScores) -> None:
    write_bytes(directory / TABLE_FILENAME, render_comparison_markdown(comparison).encode())
    probabilities = {name: scores["probabilities"] for name, scores in comparison["models"].items()}
    if probabilities:
        write_bytes(directory / FIGURE_FILENAME, render_svg(plot_dimension_wise_probabilities(probabilities)))
    write_bytes(directory / COMPARISON_FILENAME, json.dumps(comparison, indent=1).encode())


@contextmanager
def _record_duration(durations: dict[str, float], name: str) -> Iterator[None]:
    wall_start = time.monotonic()
    cpu_start = time.process_time()
    yield
    durations[name] = round(time.monotonic() - wall_start, 2)
    durations[f"{name}_cpu"] = round(time.process_time() - cpu_start, 2)
