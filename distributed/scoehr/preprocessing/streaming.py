"""Encode a Parquet table that does not fit in memory.

The schema, the disclosure controls and the codec are fitted on a random sample of the patients: a value that k
sampled patients have, k patients of the whole table have too. All rows are then encoded, block by block, into private
shard files that training streams.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import safetensors.numpy

from scoehr.common import storage
from scoehr.common.errors import require_columns
from scoehr.common.executor import MapFunction, TaskExecutor
from scoehr.common.storage import PathOrUri
from scoehr.config.root import Config
from scoehr.io.dataframes import sanitize_table
from scoehr.io.loading import TableSource
from scoehr.io.partitions import PartitionedTable, open_large_parquet_dataset
from scoehr.io.patient_id_column import attach_patient_ids
from scoehr.preprocessing.codec import TableCodec
from scoehr.preprocessing.dataset import TrainingSet
from scoehr.preprocessing.prepare import prepare_table
from scoehr.privacy.generalization import generalize_table
from scoehr.privacy.identifier_disjointness import exclude_real_identifiers
from scoehr.schema.column_types import IdentifierType, PseudonymType, TextType
from scoehr.schema.patient_groups import cap_rows_per_patient, count_patients, split_rows_by_patient
from scoehr.schema.table_schema import Schema, SchemaSource, load_schema
from scoehr.schema_inference.infer import apply_grouping, complete_column_type, infer_column_types
from scoehr.schema_inference.record_linkage.factorized_columns import MISSING_CODE, FactorizedColumn
from scoehr.schema_inference.record_linkage.grouping import PatientGrouping
from scoehr.schema_inference.record_linkage.key_candidates import KeyCandidate

ROWS_PER_SHARD = 2048
MAX_SAMPLED_CELLS = 40_000_000
INFERENCE_SAMPLE_ROW_COUNT = 20_000
MAX_REPEATED_VALUES = 1_000
_PATIENT_SAMPLE_STREAM = 3
_BLOCK_ENCODING_STREAM = 4


class _Shard(NamedTuple):
    path: str
    row_count: int
    checksum: bytes


@dataclass(frozen=True)
class StreamingDataset:
    """A training set whose training rows are in shard files."""

    training_set: TrainingSet
    """The codec, the validation rows and the notes. Its `train_arrays` is empty."""
    shard_paths: list[str]
    shard_row_counts: np.ndarray
    checksum: bytes
    """Identifies the content of all shards."""
    patient_count: int


def requires_streaming(data: TableSource, config: Config) -> bool:
    """Return whether `data` is a Parquet table with more cells than `config` allows in memory."""
    dataset = open_large_parquet_dataset(data)
    return dataset is not None and dataset.count_rows() * len(dataset.schema) > config.max_cells_in_memory


@dataclass(frozen=True)
class _StreamingTable:
    dataset: ds.Dataset
    partitions: PartitionedTable
    mapper: MapFunction

    def take_rows(self, row_indices: np.ndarray) -> pa.Table:
        """Return the rows at the sorted `row_indices`, from one pass over the table."""
        blocks = self.partitions.reduce_blocks(partial(_take_block_rows, self.dataset.schema, row_indices), self.mapper)
        return sanitize_table(pa.concat_tables(blocks)).combine_chunks()

    def read_column(self, name: str) -> pa.ChunkedArray:
        return sanitize_table(self.dataset.to_table([name]))[name]


@contextmanager
def prepare_streaming_dataset(
    data: Any, schema: SchemaSource, config: Config, executor: TaskExecutor, shard_directory: PathOrUri | None
) -> Iterator[StreamingDataset]:
    """Encode a table into shard files, which are removed on exit.

    Args:
        data: The path of a table for which `requires_streaming` holds.
        schema: What the user stated of the schema.
        config: The settings.
        executor: Runs the passes over the table.
        shard_directory: Where to write the shards, or None for a temporary directory.
    """
    executor.check_shared_path(data)
    with storage.create_scratch_directory(shard_directory) as directory:
        executor.check_shared_path(directory)
        table = _StreamingTable(open_large_parquet_dataset(data), PartitionedTable.from_data(data), executor.map_tasks)
        yield _encode_table(table, load_schema(schema), config, directory)


def _encode_table(table: _StreamingTable, stated_schema: Schema, config: Config, directory: str) -> StreamingDataset:
    row_count = table.partitions.row_count
    rng = np.random.default_rng([config.seed, _PATIENT_SAMPLE_STREAM])
    schema, patient_ids, linkage_description = _group_rows_by_patient(table, stated_schema, config.drop, rng)
    cell_count = row_count * len(table.partitions.column_names)
    sample_fraction = min(config.max_cells_in_memory, MAX_SAMPLED_CELLS) / cell_count
    other_indices, sample_indices = split_rows_by_patient(row_count, patient_ids, sample_fraction, rng)
    if config.privacy.max_rows_per_patient:
        retained_indices = cap_rows_per_patient(patient_ids, config.privacy.k, config.privacy.max_rows_per_patient, rng)
        other_indices = np.intersect1d(other_indices, retained_indices)
        sample_indices = np.intersect1d(sample_indices, retained_indices)

    sample = attach_patient_ids(table.take_rows(sample_indices), patient_ids[sample_indices], linkage_description)
    sample, schema = prepare_table(sample, schema, config)
    # The whole table's row limit is applied above. The sample's own k-th largest count would be lower.
    privacy = config.privacy.model_copy(update={"max_rows_per_patient": None})
    training_set = TrainingSet.from_table(sample, schema, privacy, config.seed, supports_histories=False)
    del sample

    shards = _write_encoded_shards(training_set.train_arrays, f"{directory}/sample")
    note = (
        "The table has over max_cells_in_memory cells, so it is streamed. Its levels, bounds and rules come from "
        f"{sample_fraction:.1%} of the patients, and the networks train on all of them."
    )
    training_set = replace(training_set, train_arrays={}, notes=[note, *training_set.notes])
    encode_block = partial(_encode_block, training_set.codec, table.dataset.schema, other_indices, directory, config)
    shards += table.partitions.reduce_blocks(encode_block, table.mapper)
    return StreamingDataset(
        training_set,
        shard_paths=[shard.path for shard in shards],
        shard_row_counts=np.array([shard.row_count for shard in shards]),
        checksum=hashlib.sha256(b"".join(shard.checksum for shard in shards)).digest(),
        patient_count=count_patients(row_count, patient_ids),
    )


def _group_rows_by_patient(
    table: _StreamingTable, stated_schema: Schema, dropped_columns: list[str], rng: np.random.Generator
) -> tuple[Schema, np.ndarray, str]:
    """Return the schema with its key and identifiers, each row's patient ID, and a description of the linkage.

    A random sample shows neither which patients return nor the largest identifier, so those columns are read whole.
    """
    row_count = table.partitions.row_count
    sample_size = min(INFERENCE_SAMPLE_ROW_COUNT, row_count)
    sample = table.take_rows(np.sort(rng.choice(row_count, sample_size, replace=False)))
    require_columns(dropped_columns, sample.column_names, "--drop")
    column_types = infer_column_types(sample, stated_schema)

    def factorize_whole_column(name: str) -> FactorizedColumn:
        return FactorizedColumn.from_column(name, table.read_column(name), column_types[name])

    def group_rows(row_indices: np.ndarray) -> PatientGrouping:
        return PatientGrouping.from_table(table.take_rows(row_indices), column_types, stated_schema, dropped_columns)

    candidate_names = [
        name
        for name, column_type in column_types.items()
        if KeyCandidate.from_column(FactorizedColumn.from_column(name, sample[name], column_type))
    ]
    leading_indices = np.arange(sample_size)
    repeated_indices = [_sample_repeated_rows(factorize_whole_column(name).codes, rng) for name in candidate_names]
    grouping = group_rows(np.unique(np.concatenate([leading_indices, *repeated_indices])))
    leading_grouping = group_rows(leading_indices)  # a forward-filled key shows only on consecutive rows
    if any(link.is_forward_filled for link in leading_grouping.linkage.links):
        grouping = leading_grouping

    schema = apply_grouping(grouping, stated_schema, dropped_columns)
    completed_types = {
        name: complete_column_type(name, column_type, table.read_column(name))
        for name, column_type in schema.columns.items()
        if isinstance(column_type, IdentifierType | PseudonymType)
    }
    text_types = {
        name: column_type for name, column_type in schema.columns.items() if isinstance(column_type, TextType)
    }
    stated_types = stated_schema.drop_columns(dropped_columns).columns
    schema = schema.model_copy(update={"columns": stated_types | text_types | completed_types})
    identifier_names = [name for name, completed in completed_types.items() if isinstance(completed, IdentifierType)]
    for name in dict.fromkeys([*dropped_columns, *identifier_names]):
        schema = exclude_real_identifiers(schema, pa.table({name: table.read_column(name)}))
    return schema, grouping.linkage.group_rows(factorize_whole_column, row_count), grouping.linkage.describe_links()


def _sample_repeated_rows(codes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the rows of some of a column's repeated values, which show whether each value is one patient's."""
    counts = np.bincount(codes[codes != MISSING_CODE])
    repeated_codes = rng.permutation(np.flatnonzero((counts > 1) & (counts <= INFERENCE_SAMPLE_ROW_COUNT)))
    repeated_codes = repeated_codes[np.cumsum(counts[repeated_codes]) <= INFERENCE_SAMPLE_ROW_COUNT]
    return np.flatnonzero(np.isin(codes, repeated_codes[:MAX_REPEATED_VALUES]))


def _take_block_rows(
    arrow_schema: pa.Schema, row_indices: np.ndarray, block: pa.Table, row_offset: int
) -> list[pa.Table]:
    start, stop = np.searchsorted(row_indices, [row_offset, row_offset + len(block)])
    return [block.take(row_indices[start:stop] - row_offset).select(arrow_schema.names).cast(arrow_schema)]


def _encode_block(
    codec: TableCodec,
    arrow_schema: pa.Schema,
    row_indices: np.ndarray,
    directory: str,
    config: Config,
    block: pa.Table,
    row_offset: int,
) -> list[_Shard]:
    """Encode the block's rows among `row_indices`. A level that the codec lacks is replaced by a random one."""
    [table] = _take_block_rows(arrow_schema, row_indices, block, row_offset)
    if not len(table):
        return []
    table, schema = generalize_table(sanitize_table(table), codec.table_schema, config.privacy)
    rng = np.random.default_rng([config.seed, _BLOCK_ENCODING_STREAM, row_offset])
    arrays = codec.encode_table(schema.parse_table(table), len(table), rng=rng)
    return _write_encoded_shards(arrays, f"{directory}/{row_offset}")


def _write_encoded_shards(arrays: dict[str, np.ndarray], path_prefix: str) -> list[_Shard]:
    shards = []
    for start in range(0, len(arrays["tokens"]), ROWS_PER_SHARD):
        shard_arrays = {name: array[start : start + ROWS_PER_SHARD] for name, array in arrays.items()}
        content = safetensors.numpy.save(shard_arrays)
        path = f"{path_prefix}-{start}.safetensors"
        storage.write_bytes(path, content)
        shards.append(_Shard(path, len(shard_arrays["tokens"]), hashlib.sha256(content).digest()))
    return shards
