"""Sample a database in chunks of whole persons. A chunk depends only on the seed and its index."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from scoehr.common.errors import ScoehrError
from scoehr.common.seeding import RandomStream, SeedSequence
from scoehr.config.root import Config
from scoehr.models.base import GenerativeModel
from scoehr.models.determinism import use_single_thread
from scoehr.models.noise import NoiseSource
from scoehr.preprocessing.relational.parent_features import compute_row_features
from scoehr.sampling.batching import get_batch_range
from scoehr.sampling.factory import SampleOptions, create_sampler
from scoehr.sampling.rejection import RejectionStatistics
from scoehr.sampling.relational.child_table import ChildTableGenerator, GeneratedTable
from scoehr.sampling.relational.keys import assign_keys, fill_embedded_keys
from scoehr.sampling.row_sampler import CHUNK_ROW_COUNT, RowSampler, SampledChunk
from scoehr.sampling.sequences.patient_sequences import select_within_row_limit
from scoehr.sampling.sequences.visit_sampler import create_visit_sampler
from scoehr.schema.database_schema import sort_tables
from scoehr.schema_inference.relations.joined_table import join_tables
from scoehr.schema_inference.relations.key_columns import KeyColumn
from scoehr.serialization.database_artifact import DatabaseArtifact

CHUNK_DESCENDANT_COUNT = 2**20
"""The expected number of rows in a chunk, over all tables."""
MIN_CHUNK_PERSON_COUNT = 64
_EXTRA_PERSON_COUNT = 30

type DatabaseChunk = tuple[dict[str, pa.Table], RejectionStatistics]


@dataclass(kw_only=True)
class DatabaseSampler(RowSampler):
    """Samples the tables of patient data. As a `RowSampler`, it samples a single table that was split into levels."""

    database: DatabaseArtifact
    root_template: RowSampler
    """The request for the root table. Its seed and device are replaced by this sampler's."""
    is_joined_row_count: bool
    """Whether `row_count` counts the rows of the single table instead of those of the root."""

    @property
    def chunk_row_count(self) -> int:
        return CHUNK_DESCENDANT_COUNT // 8 if self.is_joined_row_count else self.root_template.chunk_row_count

    @cached_property
    def _root_sampler(self) -> RowSampler:
        return replace(self.root_template, seed=self.seed, device=self.device)

    @cached_property
    def _child_models(self) -> dict[str, GenerativeModel]:
        artifacts = self.database.table_artifacts
        return {
            name: artifacts[name].load_model().to(self.local_device) for name in self.database.metadata.child_codecs
        }

    def describe_request(self) -> dict[str, Any]:
        return self.root_template.describe_request() | {
            "database": hashlib.sha256(self.database.serialize_weights()).hexdigest(),
            "is_joined_row_count": self.is_joined_row_count,
        }

    @torch.inference_mode()
    def sample_tables(self, chunk_index: int) -> DatabaseChunk:
        """Generate every table of patient data for the chunk `chunk_index`, with one torch thread."""
        with use_single_thread():
            row_range = get_batch_range(range(self.row_count), self.chunk_row_count, chunk_index)
            return self._generate_tables(row_range, chunk_index)

    def _sample_row_range(self, row_range: range, chunk_index: int) -> SampledChunk:
        metadata = self.database.metadata
        layout = metadata.join_layout
        assert layout
        person_count = len(row_range)
        if self.is_joined_row_count:
            person_count = math.ceil(len(row_range) / metadata.rows_per_person) + _EXTRA_PERSON_COUNT
        while True:
            tables, statistics = self._generate_tables(row_range[:person_count], chunk_index)
            table = join_tables(tables, layout).replace_schema_metadata(metadata.joined_arrow_schema.metadata)
            if not self.is_joined_row_count or len(table) >= len(row_range):
                break
            person_count *= 2
        if self.is_joined_row_count:
            persons = KeyColumn.from_column(table[layout.levels[0].key])
            order = persons.first_rows.argsort()
            is_selected = select_within_row_limit(persons.row_counts[order], len(row_range))
            table = table.filter(np.isin(persons.codes, order[is_selected]))
            if chunk_index == 0 and not len(table):
                raise ScoehrError(
                    f"No whole patient fits in {self.row_count} rows. Increase --rows, or use --patients."
                )
        return table, replace(statistics, row_count_difference=len(table) - len(row_range))

    def _generate_tables(self, root_range: range, chunk_index: int) -> DatabaseChunk:
        metadata = self.database.metadata
        schema = metadata.database_schema
        root_name = str(schema.root)
        root_table, statistics = self._root_sampler._sample_row_range(root_range, chunk_index)
        root_columns = {name: root_table[name] for name in schema.tables[root_name].columns}
        root_features = compute_row_features(self.artifact.metadata.codec, root_table)
        tables = {root_name: GeneratedTable(root_columns, root_table, {}, features=root_features)}
        fill_embedded_keys(root_name, tables, schema)
        dependencies = {name: list(table_schema.foreign_keys.values()) for name, table_schema in schema.tables.items()}
        for name, child_codec in metadata.child_codecs.items():
            dependencies[name] += child_codec.required_tables
        for table_index, name in enumerate(sort_tables(dependencies)):
            parent_name = str(schema.get_parent(name))
            if name not in metadata.child_codecs or parent_name not in tables:
                continue
            key = (RandomStream.CHILD_TABLES, self.seed.value, chunk_index, table_index)
            rng = NoiseSource(key, 0).rng
            sample_visits = create_visit_sampler(
                self._child_models[name], key, self.local_device, self.micro_batch_size
            )
            codec = self.database.table_artifacts[name].metadata.codec
            generator = ChildTableGenerator(name, schema, codec, metadata.child_codecs[name])
            table, table_statistics = generator.generate_rows(tables, sample_visits, rng)
            statistics += table_statistics
            if not table:
                continue
            tables[name] = table
            identifier_range, total_row_count = self._reserve_identifiers(name, root_range.start, len(table))
            assign_keys(name, tables, schema, codec, identifier_range, total_row_count, self.seed, rng)
            fill_embedded_keys(name, tables, schema)
            if schema.get_children(name):
                parent = tables[parent_name]
                assert parent.features is not None
                parent_features = parent.features[table.ancestor_rows[parent_name]]
                table.features = np.hstack([compute_row_features(codec, table.steps), parent_features])
        output_tables = {name: self._build_output_table(name, tables.get(name)) for name in schema.patient_tables}
        # The summary of a database's statistics counts the rows of all tables.
        row_count = sum(map(len, output_tables.values()))
        return output_tables, replace(statistics, row_count_difference=row_count - len(root_range))

    def _reserve_identifiers(self, name: str, root_start: int, row_count: int) -> tuple[range, int]:
        """Return indices for `row_count` rows of the table `name` that no other chunk uses, and their upper bound."""
        if self.chunk_count == 1:
            return range(row_count), row_count
        metadata = self.database.metadata
        root_statistics = self.artifact.metadata.codec.sequence_statistics
        stride = root_statistics.max_visit_count if root_statistics else 1
        for table_name in [name, *metadata.database_schema.get_ancestors(name)[:-1]]:
            child_codec = metadata.child_codecs[table_name]
            pivot = child_codec.layout.pivot
            stride *= child_codec.plan.max_step_count * (len(pivot.presence_columns) if pivot else 1)
        return range(root_start * stride, root_start * stride + row_count), self.row_count * stride

    def _build_output_table(self, name: str, table: GeneratedTable | None) -> pa.Table:
        arrow_schema = self.database.get_arrow_schema(name)
        if table is None:
            return arrow_schema.empty_table()
        return pa.table(
            {column: table.columns[column] for column in arrow_schema.names}, metadata=arrow_schema.metadata
        )


def create_database_sampler(
    database: DatabaseArtifact,
    config: Config,
    row_count: int | None,
    options: SampleOptions,
    seed_sequence: SeedSequence,
    log_message: Callable[[str], None],
) -> DatabaseSampler:
    """Create the sampler of `database`. The other arguments are those of `create_sampler`, for the root table."""
    metadata = database.metadata
    if options.get("given") is not None:
        raise ScoehrError(f"--given does not support {metadata.describe_source()}.")
    if options.get("one_row_per_patient"):
        raise ScoehrError(f"--one-row-per-patient does not support {metadata.describe_source()}.")
    root_sampler = create_sampler(database.root_artifact, config, row_count, options, seed_sequence, log_message)
    person_count = max(MIN_CHUNK_PERSON_COUNT, int(CHUNK_DESCENDANT_COUNT / metadata.rows_per_person))
    return DatabaseSampler(
        root_sampler.artifact,
        root_sampler.row_count,
        root_sampler.seed,
        root_sampler.device,
        database=database,
        root_template=replace(root_sampler, max_chunk_row_count=min(person_count, CHUNK_ROW_COUNT)),
        is_joined_row_count=bool(metadata.join_layout) and row_count is not None,
    )
