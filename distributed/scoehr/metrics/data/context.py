"""Load and encode the real tables once, as the reference against which synthetic tables are measured."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from scoehr.common.errors import ScoehrError
from scoehr.common.parsed_column import ParsedColumns
from scoehr.io.loading import DEFAULT_READ_OPTIONS, ReadOptions, TableSource, load_table
from scoehr.io.partitions import PartitionedTable
from scoehr.io.patient_id_column import PATIENT_ID_COLUMN, attach_dataframe_index, attach_patient_ids
from scoehr.metrics.data.analysis import Analysis, parse_analysis
from scoehr.metrics.data.encoded_table import EncodedTable, MetricColumn
from scoehr.metrics.data.multi_hot import MultiHotEncoder, expand_code_lists
from scoehr.schema.column_types import CodeListType, DateType
from scoehr.schema.table_schema import Schema, SchemaSource, load_schema
from scoehr.schema_inference.infer import apply_grouping, infer_column_types, infer_schema
from scoehr.schema_inference.record_linkage.grouping import PatientGrouping


@dataclass(frozen=True)
class EvaluationEncoder:
    """Converts an Arrow table to an `EncodedTable`. It is pickled and sent to the workers."""

    schema: Schema
    multi_hot_encoders: tuple[MultiHotEncoder, ...]
    columns: tuple[MetricColumn, ...]

    def parse_table(self, table: pa.Table) -> ParsedColumns:
        """Parse the columns of `table`, and expand each code list to multi-hot flags."""
        return expand_code_lists(self.schema.parse_table(table), self.multi_hot_encoders)

    def __call__(self, table: pa.Table, row_offset: int) -> EncodedTable:
        """Encode `table`. Without a patient key, each row is a patient, numbered from `row_offset`."""
        patient_ids = self.schema.compute_patient_ids(table)
        if patient_ids is None:
            patient_ids = row_offset + np.arange(len(table))
        return EncodedTable.from_parsed_columns(self.columns, self.parse_table(table), patient_ids.astype(np.int64))


@dataclass(frozen=True)
class EvaluationContext:
    """The training and holdout tables, in raw and encoded form, and the options of an evaluation."""

    encoder: EvaluationEncoder
    train_table: pa.Table
    holdout_table: pa.Table
    train: EncodedTable
    holdout: EncodedTable
    analysis: Analysis | None
    absent_column_names: list[str]
    """The training table's columns that the synthetic table lacks."""
    min_patient_count: int
    seed: int

    @classmethod
    def from_data(
        cls,
        source: PartitionedTable,
        train: TableSource,
        holdout: TableSource,
        schema: SchemaSource = None,
        target: str | None = None,
        covariates: Sequence[str] = (),
        min_patient_count: int = 5,
        seed: int = 0,
        options: ReadOptions = DEFAULT_READ_OPTIONS,
        time: str | None = None,
    ) -> Self:
        """Load the real tables, and encode the columns that the synthetic table also has.

        Args:
            source: The synthetic table. Only its column names and row count are read.
            train: The table that the generator was trained on.
            holdout: Real rows that the generator was not trained on.
            schema: Overrides of the schema that is inferred from `train`.
            target: The outcome to predict, as `COL` or `COL=VALUE`.
            covariates: The columns of the regression of `target`.
            min_patient_count: The disclosure threshold k. Labels of fewer patients are pooled.
            seed: The seed of every random sample in the evaluation.
            options: How to read `train` and `holdout` if they are files.
            time: The column of follow-up times. `target` is then the event indicator.

        Raises:
            ScoehrError: If a table is empty or lacks required columns, or if the analysis is invalid.
        """
        train_table = load_table(train, options)
        holdout_table = load_table(holdout, options)
        row_counts = {"synthetic": source.row_count, "training": len(train_table), "holdout": len(holdout_table)}
        for table_name, row_count in row_counts.items():
            if not row_count:
                raise ScoehrError(f"The {table_name} table has no rows.")
        full_schema, (train_table, holdout_table) = _group_real_tables(
            [train_table, holdout_table], (train, holdout), load_schema(schema)
        )
        absent_names = [name for name in full_schema.columns if name not in source.column_names]
        shared_schema = full_schema.drop_columns(set(absent_names) - {full_schema.patient_key})
        if not shared_schema.modeled_columns:
            raise ScoehrError("The synthetic table has none of the training table's columns that can be measured.")
        _require_holdout_columns(shared_schema.columns, holdout_table.column_names)
        context = cls.from_grouped_tables(shared_schema, train_table, holdout_table, min_patient_count, seed)
        analysis = parse_analysis(target, time, covariates, context.train, train_table.column_names, min_patient_count)
        return replace(context, analysis=analysis, absent_column_names=absent_names)

    @classmethod
    def from_grouped_tables(
        cls, schema: Schema, train_table: pa.Table, holdout_table: pa.Table, min_patient_count: int, seed: int
    ) -> Self:
        """Encode `train_table` and `holdout_table`, which have patient IDs and the complete `schema`.

        The result has no analysis. See `from_data` for `min_patient_count` and `seed`.
        """
        encoder, (encoded_train, encoded_holdout) = encode_real_tables(
            schema, [train_table, holdout_table], min_patient_count
        )
        return cls(
            encoder=encoder,
            train_table=train_table,
            holdout_table=holdout_table,
            train=encoded_train,
            holdout=encoded_holdout,
            analysis=None,
            absent_column_names=[],
            min_patient_count=min_patient_count,
            seed=seed,
        )

    @property
    def schema(self) -> Schema:
        return self.encoder.schema


def _require_holdout_columns(required_names: Iterable[str], available_names: Collection[str]) -> None:
    for name in required_names:
        if name not in available_names:
            raise ScoehrError(f"The holdout table lacks the training table's column {name!r}.")


def _group_real_tables(
    tables: Sequence[pa.Table], sources: Sequence[TableSource], user_schema: Schema
) -> tuple[Schema, list[pa.Table]]:
    """Return the first table's schema, and the tables with patient IDs from one record linkage across all of them.

    `sources` are the arguments that `tables` were loaded from, whose DataFrame indexes may hold the patient key.
    """
    if _have_patient_ids(tables):
        return infer_schema(tables[0], user_schema), list(tables)
    indexed_tables, index_columns = zip(*map(attach_dataframe_index, tables, sources), strict=True)
    column_types = infer_column_types(indexed_tables[0], user_schema)
    shared_types = {
        name: column_type
        for name, column_type in column_types.items()
        if all(name in table.column_names for table in indexed_tables)
    }
    _require_holdout_columns([*user_schema.columns, *user_schema.key_columns], shared_types)
    combined_table = _concatenate_columns(indexed_tables, list(shared_types))
    grouping = PatientGrouping.from_table(combined_table, shared_types, user_schema, index_columns[0])
    grouped_tables = [
        attach_patient_ids(table, patient_ids, grouping.linkage.describe_links())
        for table, patient_ids in zip(tables, _split_by_table(grouping.patient_ids, tables), strict=True)
    ]
    schema = apply_grouping(grouping, user_schema, index_columns[0])
    # Only the types that the grouping changed are fixed, so that code-list detection still considers the others.
    changed_types = {
        name: column_type for name, column_type in schema.columns.items() if column_type is not column_types[name]
    }
    schema = schema.model_copy(update={"columns": user_schema.columns | changed_types})
    return infer_schema(grouped_tables[0], schema), grouped_tables


def _have_patient_ids(tables: Sequence[pa.Table]) -> bool:
    return all(PATIENT_ID_COLUMN in table.column_names for table in tables)


def _split_by_table(values: np.ndarray, tables: Sequence[pa.Table]) -> list[np.ndarray]:
    """Split `values`, which has one entry per row of the concatenated `tables`, into one array per table."""
    return np.split(values, np.cumsum([len(table) for table in tables])[:-1])


def _concatenate_columns(tables: Sequence[pa.Table], column_names: Sequence[str]) -> pa.Table:
    """Concatenate the named columns of `tables`, cast to strings where their types differ."""
    columns = {}
    for name in column_names:
        arrays = [table[name] for table in tables]
        if len({array.type for array in arrays}) > 1:
            arrays = [array.cast(pa.string()) for array in arrays]
        chunks = [chunk for array in arrays for chunk in array.chunks]
        columns[name] = pa.chunked_array(chunks, arrays[0].type)
    return pa.table(columns)


def create_named_rng(seed: int, stream_name: str) -> np.random.Generator:
    """Create an independent generator from `seed` and `stream_name`, so that adding a metric changes no other."""
    return np.random.default_rng([seed, *stream_name.encode()])


def encode_real_tables(
    schema: Schema, tables: Sequence[pa.Table], min_patient_count: int
) -> tuple[EvaluationEncoder, list[EncodedTable]]:
    """Fit one encoder to all real tables, and encode them with it.

    Training and holdout rows count equally. Categories selected from the training rows alone would make the two
    tables distinguishable, which the privacy tests would report as a leak.

    Args:
        schema: The schema of every table.
        tables: The real tables.
        min_patient_count: Labels of fewer patients are pooled.

    Returns:
        The encoder and the encoded tables. Columns are sorted by name, and patients are numbered from 0 across all
        tables.
    """
    key_names = [PATIENT_ID_COLUMN] if _have_patient_ids(tables) else schema.key_columns
    if key_names:
        patient_ids = pd.factorize(schema.compute_patient_ids(_concatenate_columns(tables, key_names)))[0]
    else:
        patient_ids = np.arange(sum(map(len, tables)))
    parsed_tables = [schema.parse_table(table) for table in tables]
    multi_hot_encoders = tuple(
        MultiHotEncoder.from_parsed_columns(
            name, column_type, [parsed[name] for parsed in parsed_tables], patient_ids, min_patient_count
        )
        for name, column_type in schema.columns.items()
        if isinstance(column_type, CodeListType)
    )
    parsed_tables = [expand_code_lists(parsed, multi_hot_encoders) for parsed in parsed_tables]
    type_names: dict[str, str] = {name: column_type.kind for name, column_type in schema.columns.items()}
    for multi_hot_encoder in multi_hot_encoders:
        type_names |= multi_hot_encoder.output_type_names
    seconds_per_unit = {
        name: column_type.unit_seconds
        for name, column_type in schema.columns.items()
        if isinstance(column_type, DateType)
    }
    columns = tuple(
        MetricColumn.from_parsed_columns(
            name,
            type_names[name],
            [parsed[name] for parsed in parsed_tables],
            patient_ids,
            min_patient_count,
            seconds_per_unit.get(name),
        )
        for name in sorted(parsed_tables[0])
    )
    encoded_tables = [
        EncodedTable.from_parsed_columns(columns, parsed, table_patient_ids)
        for parsed, table_patient_ids in zip(parsed_tables, _split_by_table(patient_ids, tables), strict=True)
    ]
    return EvaluationEncoder(schema, multi_hot_encoders, columns), encoded_tables
