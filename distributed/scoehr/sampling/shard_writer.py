"""Sample to a directory of Parquet shards. Each shard is written atomically by the worker that samples it."""

import json
import math
import re
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.fs import FileType
from rich.filesize import decimal as format_file_size

from scoehr.common import storage
from scoehr.common.checkpoint_store import CheckpointStore, compute_fingerprint, get_checkpoint_path
from scoehr.common.errors import ScoehrError
from scoehr.common.executor import TaskExecutor
from scoehr.common.progress import ProgressReporter
from scoehr.common.seeding import SampleSeed
from scoehr.common.storage import PathOrUri
from scoehr.io.dataframes import decode_extension_columns
from scoehr.io.files import write_table
from scoehr.sampling.rejection import RejectionStatistics
from scoehr.sampling.row_sampler import RowSampler

CHUNKS_PER_SHARD = 16
SUCCESS_MARKER_FILENAME = "_SUCCESS"
"""Readers of Parquet directories skip names that begin with an underscore."""
_SHARD_FILENAME_PATTERN = re.compile(r"part-\d{6}\.parquet")
_STAGING_FILENAME_PATTERN = re.compile(
    rf"\.?({_SHARD_FILENAME_PATTERN.pattern}|{SUCCESS_MARKER_FILENAME})(\.\w+\.(partial|probe))?"
)


def is_directory_path(location: PathOrUri) -> bool:
    """Return whether the output path `location` names a directory: it ends in a slash or has no file suffix."""
    path = str(location)
    return storage.is_bucket_root(path) or path.endswith("/") or not PurePosixPath(path).suffix


def write_shards(
    sampler: RowSampler,
    output_directory: PathOrUri,
    executor: TaskExecutor,
    reporter: ProgressReporter,
    resume: bool,
    overwrite: bool,
) -> None:
    """Write all rows of `sampler`. The shards collect in a staging directory, and move when all are written.

    Args:
        sampler: The request.
        output_directory: The destination.
        executor: Runs one task per shard.
        reporter: Receives the size estimate and the progress.
        resume: Whether to keep the shards, and the seed, of an interrupted call with the same request.
        overwrite: Whether to replace an earlier output.
    """
    staging_directory = storage.get_sibling_path(output_directory, ".partial")
    staged_names = storage.list_directory(staging_directory)
    checkpoint_path = get_checkpoint_path(output_directory)
    checkpoint_store = CheckpointStore(_compute_request_fingerprint(sampler), checkpoint_path, resume, reporter)
    saved_seed = checkpoint_store.load_checkpoint()
    if saved_seed:
        seed = SampleSeed(**json.loads(saved_seed))
        if sampler.seed.is_explicit and sampler.seed.value != seed.value:
            raise ScoehrError(
                f"{staging_directory} was written for other data or settings: its seed differs. "
                "Omit --seed to resume it."
            )
        sampler = replace(sampler, seed=seed)
    shard_names = [_format_shard_filename(index) for index in range(_count_shards(sampler))]

    is_only_move_pending = saved_seed and SUCCESS_MARKER_FILENAME in staged_names
    if not is_only_move_pending:
        storage.check_output_path(output_directory, overwrite, SUCCESS_MARKER_FILENAME)
        if not saved_seed:
            _remove_stale_staging_directory(staging_directory)
            checkpoint_store.save_checkpoint(json.dumps(asdict(sampler.seed)).encode())
            staged_names = []
        storage.create_private_directory(staging_directory)
        pending_indices = [index for index, name in enumerate(shard_names) if name not in staged_names]
        if pending_indices:
            _write_pending_shards(sampler, staging_directory, pending_indices, executor, reporter)
        missing_names = set(shard_names) - set(storage.list_directory(staging_directory))
        if missing_names:  # a node that joined after the path check wrote them to its own disk
            raise ScoehrError(
                f"{len(missing_names)} of {len(shard_names)} shards are missing from {staging_directory}. "
                "Every node must mount that directory."
            )
        storage.check_output_path(output_directory, overwrite, SUCCESS_MARKER_FILENAME)
        marker = {"rows": sampler.row_count, "seed": sampler.seed.value}
        storage.write_bytes(f"{staging_directory}/{SUCCESS_MARKER_FILENAME}", json.dumps(marker).encode())

    for name in storage.list_directory(staging_directory):
        if name.endswith((".partial", ".probe")):  # left by a killed worker
            storage.remove_path(f"{staging_directory}/{name}")
    earlier_shards = set(filter(_SHARD_FILENAME_PATTERN.fullmatch, storage.list_directory(output_directory)))
    stale_shards = earlier_shards - set(shard_names)
    storage.commit_staged_directory(staging_directory, output_directory, SUCCESS_MARKER_FILENAME, stale_shards)
    storage.remove_path(checkpoint_path)


def _remove_stale_staging_directory(directory: str) -> None:
    names = storage.list_directory(directory)
    if storage.get_file_type(directory) == FileType.File or not all(map(_STAGING_FILENAME_PATTERN.fullmatch, names)):
        raise ScoehrError(f"{directory} is needed for the unfinished shards, but is a file or contains other files.")
    storage.remove_path(directory)


@dataclass(frozen=True)
class _RowCost:
    seconds: float
    byte_count: float


def _write_pending_shards(
    sampler: RowSampler, directory: str, shard_indices: list[int], executor: TaskExecutor, reporter: ProgressReporter
) -> None:
    sampler = replace(sampler, device=executor.worker_device)
    executor.check_shared_path(directory)
    shard_count = _count_shards(sampler)
    # The cost is measured by the first task of the same pool, so that its workers start only once.
    tasks: list[int | None] = [None, *shard_indices] if len(shard_indices) > 1 else [*shard_indices]
    results: Iterator[Any] = executor.map_model_tasks(partial(_run_shard_task, sampler, directory), tasks)
    if tasks[0] is None:
        cost = next(results)
        pending_row_count = sampler.row_count * len(shard_indices) / shard_count
        seconds = cost.seconds * pending_row_count / min(executor.worker_count, len(shard_indices))
        size = format_file_size(round(cost.byte_count * sampler.row_count))
        reporter.log_message(f"Expect about {size} in {shard_count} shards, and about {timedelta(0, round(seconds))}.")

    statistics = RejectionStatistics()
    initial_count = shard_count - len(shard_indices)
    with closing(reporter):
        reporter.update_progress("Sampling", initial_count, shard_count)
        for completed_count, shard_statistics in enumerate(results, initial_count + 1):
            statistics += shard_statistics
            reporter.update_progress("Sampling", completed_count, shard_count)
    if summary := statistics.format_summary(sampler.row_count):
        reporter.log_message(f"Since resuming: {summary}" if initial_count else summary)


def _run_shard_task(sampler: RowSampler, directory: str, shard_index: int | None) -> RejectionStatistics | _RowCost:
    return _measure_row_cost(sampler) if shard_index is None else _write_shard(sampler, directory, shard_index)


def _write_shard(sampler: RowSampler, directory: str, shard_index: int) -> RejectionStatistics:
    chunk_indices = range(sampler.chunk_count)[shard_index * CHUNKS_PER_SHARD :][:CHUNKS_PER_SHARD]
    chunk_statistics = []

    def iterate_tables() -> Iterator[pa.Table]:
        for table, statistics in sampler.sample_chunks_locally(chunk_indices):
            chunk_statistics.append(statistics)
            yield table

    with storage.stage_output(f"{directory}/{_format_shard_filename(shard_index)}", overwrite=True) as staging_path:
        write_table(iterate_tables(), staging_path)
    return sum(chunk_statistics, RejectionStatistics())


def _measure_row_cost(sampler: RowSampler) -> _RowCost:
    """Return the sampling time and the Parquet size per row of the first chunk."""
    sampler.model  # noqa: B018 (loaded before the clock starts)
    start_time = time.monotonic()
    table, _ = sampler.sample_chunk(0)
    sink = pa.MockOutputStream()
    pq.write_table(decode_extension_columns(table), sink)
    return _RowCost((time.monotonic() - start_time) / len(table), sink.size() / len(table))


def _count_shards(sampler: RowSampler) -> int:
    return math.ceil(sampler.chunk_count / CHUNKS_PER_SHARD)


def _format_shard_filename(shard_index: int) -> str:
    return f"part-{shard_index:06}.parquet"


def _compute_request_fingerprint(sampler: RowSampler) -> bytes:
    """The seed is the checkpoint's content instead, because a resumed call without a seed must reuse it."""
    request = json.dumps([sampler.describe_request(), CHUNKS_PER_SHARD])
    metadata = json.dumps(sampler.artifact.metadata.dump_portable_fields())
    return compute_fingerprint([request, metadata, sampler.artifact.serialized_weights])
