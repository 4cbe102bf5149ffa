"""The trained models of a database's tables, saved in the two files of a single table's model."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import safetensors.torch
import torch

from scoehr.common.frozen_model import FrozenModel
from scoehr.common.storage import PathOrUri
from scoehr.config.root import Config
from scoehr.io.database import TableFormat
from scoehr.preprocessing.relational.child_data import ChildCodec, deserialize_arrow_schema
from scoehr.schema.database_schema import DatabaseSchema
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.relations.joined_table import JoinLayout
from scoehr.serialization.artifact import (
    ModelArtifact,
    ModelMetadata,
    PrivacyVerdict,
    read_model_files,
    report_damaged_model,
    write_model_files,
)

_COPIED_TABLE_PREFIX = "copied/"


class DatabaseMetadata(FrozenModel):
    """Everything in a database's model except its weights and its copied tables."""

    config: Config
    database_schema: DatabaseSchema
    """The complete schema, with only the rules that the models keep, and without their rare values."""
    table_metadata: dict[str, ModelMetadata]
    """The model of each table that was learned."""
    child_codecs: dict[str, ChildCodec]
    formats: dict[str, TableFormat]
    table_names: list[str]
    """All tables of the output."""
    rows_per_person: float
    """The mean number of rows over all tables, rounded. For a single table, the mean number of its rows."""
    patient_count: int
    """The number of training patients, rounded down to two significant digits."""
    join_layout: JoinLayout | None = None
    """Set if the input was a single long or joined table, whose levels are the tables."""
    joined_schema: Schema | None = None
    """With `join_layout`: the column types of the single table."""
    serialized_joined_arrow_schema: str | None = None
    notes: list[str]
    verdict: PrivacyVerdict = PrivacyVerdict()

    @cached_property
    def joined_arrow_schema(self) -> pa.Schema:
        return deserialize_arrow_schema(str(self.serialized_joined_arrow_schema))

    def describe_source(self) -> str:
        """Return the kind of the training data, for error messages."""
        if self.join_layout:
            return (
                "a long or joined table that was learned as related tables. "
                "Add `visits: {}` to the schema and train again to learn it as one table"
            )
        return "a database"

    def dump_portable_fields(self) -> dict[str, Any]:
        """Return the fields that are saved, as JSON types: all except the `compute` settings."""
        without_compute = {"config": {"compute"}}
        return self.model_dump(mode="json", exclude=without_compute | {"table_metadata": {"__all__": without_compute}})


@dataclass(frozen=True)
class DatabaseArtifact:
    metadata: DatabaseMetadata
    table_weights: dict[str, bytes]
    """The state dict of each table's model, as safetensors."""
    copied_tables: dict[str, pa.Table]
    """The reference tables, and the empty tables that stand for those that were not learned."""

    @property
    def table_artifacts(self) -> dict[str, ModelArtifact]:
        """The model of each table that was learned, with this model's `sampler` settings."""
        sampler_config = self.metadata.config.sampler
        artifacts = {}
        for name, metadata in self.metadata.table_metadata.items():
            config = metadata.config.model_copy(update={"sampler": sampler_config})
            artifacts[name] = ModelArtifact(metadata, self.table_weights[name]).replace_metadata(config=config)
        return artifacts

    @property
    def root_artifact(self) -> ModelArtifact:
        return self.table_artifacts[str(self.metadata.database_schema.root)]

    def get_arrow_schema(self, name: str) -> pa.Schema:
        """Return the columns and types of the table `name`."""
        metadata = self.metadata
        if name in self.copied_tables:
            return self.copied_tables[name].schema
        if name in metadata.child_codecs:
            return metadata.child_codecs[name].output_arrow_schema
        arrow_schema = metadata.table_metadata[name].codec.output_arrow_schema
        column_types = metadata.database_schema.tables[name].columns
        return pa.schema([field for field in arrow_schema if field.name in column_types], arrow_schema.metadata)

    def replace_metadata(self, **fields: Any) -> Self:
        """Return a copy in which the given `fields` of the metadata are replaced."""
        return replace(self, metadata=self.metadata.model_copy(update=fields))

    def serialize_weights(self) -> bytes:
        """Return safetensors with every table's weights under its index, and the copied tables as Arrow IPC bytes."""
        tensors = {
            f"{self.metadata.table_names.index(name)}/{key}": tensor
            for name, weights in self.table_weights.items()
            for key, tensor in safetensors.torch.load(weights).items()
        }
        for name, table in self.copied_tables.items():
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table)
            key = f"{_COPIED_TABLE_PREFIX}{self.metadata.table_names.index(name)}"
            tensors[key] = torch.frombuffer(bytearray(sink.getvalue()), dtype=torch.uint8)
        return safetensors.torch.save(tensors)

    def save_to_directory(self, directory: Path) -> None:
        """Write the model's two files to `directory`."""
        write_model_files(directory, self.metadata.dump_portable_fields(), self.serialize_weights())

    @classmethod
    def from_fields(cls, fields: dict[str, Any], weights: bytes) -> Self:
        """Return the model with the metadata `fields` and the result of `serialize_weights`, `weights`."""
        metadata = DatabaseMetadata.model_validate(fields)
        tensors = safetensors.torch.load(weights)
        table_weights = {}
        copied_tables = {}
        for index, name in enumerate(metadata.table_names):
            prefix = f"{index}/"
            if name in metadata.table_metadata:
                own_tensors = {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}
                table_weights[name] = safetensors.torch.save(own_tensors)
            else:
                content = tensors[f"{_COPIED_TABLE_PREFIX}{index}"].numpy().tobytes()
                copied_tables[name] = pa.ipc.open_stream(content).read_all()
        return cls(metadata, table_weights, copied_tables)


def load_artifact(location: PathOrUri) -> ModelArtifact | DatabaseArtifact:
    """Read the model of a table or of a database at `location`."""
    fields, weights = read_model_files(location)
    with report_damaged_model(location):
        if "database_schema" in fields:
            return DatabaseArtifact.from_fields(fields, weights)
        return ModelArtifact(ModelMetadata.model_validate(fields), weights)
