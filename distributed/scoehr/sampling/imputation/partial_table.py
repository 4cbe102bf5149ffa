"""A partially observed table: which values to sample, and how to merge them with the observed values."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from scoehr.common.errors import ScoehrError, require_columns
from scoehr.common.formatting import format_name_list
from scoehr.common.missing_values import is_missing_label
from scoehr.common.parsed_column import (
    UNKNOWN_LABEL,
    Label,
    ParsedColumn,
    ParsedColumns,
    get_value_dtype,
    is_string_dtype,
)
from scoehr.common.seeding import SampleSeed
from scoehr.preprocessing.codec import TableCodec
from scoehr.sampling.conditions.column_domain import ColumnDomain
from scoehr.sampling.conditions.parser import get_modeled_column_domain
from scoehr.sampling.parsed_rows import find_non_missing
from scoehr.sampling.row_sampler import MessageCallback
from scoehr.schema.column_types import CodeListType
from scoehr.schema.column_types.presence import PRESENT_LABEL
from scoehr.schema.constraints import ParsedTable, get_code_list_constraints


@dataclass(frozen=True, repr=False)  # a generated repr would show patients' values
class PartialTable:
    """The input of a completion (`sample --given`) or of an imputation."""

    arrow_table: pa.Table
    """The observed values as they will be written, cast to the output types."""
    output_schema: pa.Schema
    """The output's columns."""
    parsed_table: ParsedTable
    """Every modeled column, with the model's labels, and with `UNKNOWN_LABEL` for the values to sample."""
    imputed_columns: list[str]
    """The columns whose missing values are imputed. It is empty in a completion, which can sample missing values."""

    def describe_input(self) -> dict[str, Any]:
        """Return a JSON-serializable description, with a checksum instead of the values."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self.arrow_table.schema) as writer:
            writer.write_table(self.arrow_table)
        checksum = hashlib.sha256(sink.getvalue()).hexdigest()
        return {"table_sha256": checksum, "imputed_columns": list(self.imputed_columns)}

    @classmethod
    def prepare_completion(cls, table: pa.Table, codec: TableCodec, log_message: MessageCallback) -> Self:
        """Prepare a completion. The output has the model's columns, and its types if they fit the given values.

        Args:
            table: A subset of the model's columns. Absent columns and missing values are sampled.
            codec: The model's codec.
            log_message: Receives a warning about values outside the model's domain.
        """
        require_columns(table.column_names, codec.output_arrow_schema.names, "--given")
        column_types = codec.table_schema.modeled_columns
        value_columns = [name for name in table.column_names if name not in codec.unmodeled_column_types]
        parsed_columns = _parse_partial_table(table, codec, value_columns, log_message)
        for name in codec.unmodeled_column_types.keys() & parsed_columns.keys() & set(table.column_names):
            # An empty identifier or text column of a template is generated, as an absent one is.
            if not parsed_columns[name].has_label(PRESENT_LABEL).any():
                parsed_columns[name] = ParsedColumn.from_constant(UNKNOWN_LABEL, len(table))
                table = table.drop_columns(name)
        _fill_implied_values(parsed_columns, codec)

        output_schema = codec.output_arrow_schema
        for column_index, name in enumerate(table.column_names):
            column = table[name]
            if name in value_columns:
                is_missing = ~find_non_missing(column_types[name].parse_column(column))
                column = column.take(pa.array(np.arange(len(is_missing)), mask=is_missing))
                column = _cast_to_compatible_type(column, name, codec, is_imputation=False)
            table = table.set_column(column_index, name, column)
            output_schema = output_schema.set(output_schema.get_field_index(name), pa.field(name, column.type))
        return cls(table, output_schema, ParsedTable(parsed_columns, column_types), [])

    @classmethod
    def prepare_imputation(
        cls, table: pa.Table, codec: TableCodec, requested_columns: Sequence[str], log_message: MessageCallback
    ) -> Self:
        """Prepare an imputation. The output has the table's columns, and its types if they fit the sampled values.

        Args:
            table: The table with missing values.
            codec: The model's codec.
            requested_columns: The columns to impute. If it is empty, every imputable column is imputed.
            log_message: Receives warnings about skipped columns, and about values outside the model's domain.
        """
        require_columns(requested_columns, table.column_names, "--column")
        for name in requested_columns:
            get_modeled_column_domain(name, codec, "--column")
            if name in codec.unmodeled_column_types:
                raise ScoehrError(f"--column names {name!r}, an identifier or free text, which cannot be imputed.")
        value_columns = codec.table_schema.modeled_columns.keys() - codec.unmodeled_column_types.keys()
        selected_columns = [name for name in requested_columns or table.column_names if name in value_columns]
        imputable_columns = [name for name in selected_columns if _is_imputable(name, codec, bool(requested_columns))]
        parsed_columns = _parse_partial_table(table, codec, imputable_columns, log_message)

        skipped_columns = [
            name
            for name in selected_columns
            if name not in imputable_columns and not find_non_missing(parsed_columns[name]).all()
        ]
        if skipped_columns:
            log_message(
                f"Did not impute {format_name_list(skipped_columns)}: "
                "an empty cell there means no code, or the model has no value to choose."
            )
        imputed_columns = [name for name in imputable_columns if parsed_columns[name].has_label(UNKNOWN_LABEL).any()]
        for name in imputed_columns:
            column = _cast_to_compatible_type(table[name], name, codec, is_imputation=True)
            table = table.set_column(table.column_names.index(name), name, column)
        parsed_table = ParsedTable(parsed_columns, codec.table_schema.modeled_columns)
        return cls(table, table.schema, parsed_table, imputed_columns)

    def render_completed_rows(
        self,
        sampled_columns: ParsedColumns,
        source_indices: np.ndarray,
        row_range: range,
        total_row_count: int,
        codec: TableCodec,
        seed: SampleSeed,
        write_missing_values: bool,
    ) -> pa.Table:
        """Return input rows with their unobserved values replaced by sampled values.

        Args:
            sampled_columns: The completed modeled columns, with one row for each of `source_indices`.
            source_indices: The input row of each output row, shape (rows,).
            row_range: The indices of the rows in the whole output, which determine generated identifiers.
            total_row_count: The number of rows in the whole output.
            codec: The model's codec.
            seed: The seed of generated identifiers.
            write_missing_values: Whether to write a sampled missing value. If false, the input's is kept.
        """

        def render_values(values: ParsedColumn, field: pa.Field) -> pa.Array:
            column_type = codec.table_schema.modeled_columns[field.name]
            return column_type.render_column(_remove_unused_values(values), field.type)

        def render_output_column(field: pa.Field) -> pa.Array | pa.ChunkedArray:
            name = field.name
            if name not in self.arrow_table.column_names:
                if name in codec.unmodeled_column_types:
                    return codec.generate_unmodeled_column(name, sampled_columns, row_range, total_row_count, seed)
                return render_values(sampled_columns[name], field)
            input_column = self.arrow_table[name].take(source_indices)
            if name not in sampled_columns:
                return input_column
            is_unobserved = self.parsed_table.columns[name].has_label(UNKNOWN_LABEL)[source_indices]
            is_writable = write_missing_values | find_non_missing(sampled_columns[name])
            replaced_indices = np.flatnonzero(is_unobserved & is_writable)
            if not len(replaced_indices):
                return input_column
            replacements = render_values(sampled_columns[name].take_rows(replaced_indices), field)
            selection = np.arange(len(source_indices))
            selection[replaced_indices] = len(source_indices) + np.arange(len(replaced_indices))
            return pa.chunked_array([*input_column.chunks, replacements]).take(selection)

        columns = [render_output_column(field) for field in self.output_schema]
        return pa.table(columns, names=self.output_schema.names, metadata=self.output_schema.metadata)


def _fill_implied_values(columns: ParsedColumns, codec: TableCodec) -> None:
    """Fill, in place, the unobserved values of `columns` that a transform of `codec` infers from observed ones."""
    for transform in codec.transform_pipeline.transforms:
        columns.update(transform.fill_implied_values(columns))


def _is_imputable(column_name: str, codec: TableCodec, is_requested: bool) -> bool:
    """Return whether an empty cell of `column_name` is a missing value that the model can replace.

    An empty position of a code list is not missing, and neither is the blank of a checkbox column. With `is_requested`,
    a checkbox column is imputed anyway, and so is a list position that is modeled as a separate column.
    """
    domain = ColumnDomain.from_codec(codec, column_name)
    transform = codec.transform_pipeline.transform_by_column.get(column_name)
    if (transform and transform.encodes_code_set) or isinstance(domain.column_type, CodeListType):
        return False
    if is_requested:
        return bool(domain.numeric_bounds or domain.non_missing_labels)
    is_list_position = any(
        column_name in constraint.columns for constraint in get_code_list_constraints(codec.table_schema.rules)
    )
    return not is_list_position and bool(
        domain.numeric_bounds or domain.has_unlisted_labels or len(domain.non_missing_labels) > 1
    )


def _parse_partial_table(
    table: pa.Table, codec: TableCodec, sampled_column_names: Sequence[str], log_message: MessageCallback
) -> ParsedColumns:
    """Parse `table`, with `UNKNOWN_LABEL` for absent columns and for the missing values of `sampled_column_names`."""
    column_types = codec.table_schema.modeled_columns
    if not len(table):
        raise ScoehrError("The table has no rows.")
    if not column_types.keys() & table.column_names:
        raise ScoehrError("The table has none of the model's columns.")
    columns = dict.fromkeys(column_types, ParsedColumn.from_constant(UNKNOWN_LABEL, len(table)))
    out_of_domain_counts = {}
    for name in table.column_names:
        if name not in column_types:
            continue
        domain = ColumnDomain.from_codec(codec, name)
        try:
            column = domain.column_type.parse_column(table[name])
        except pa.ArrowException:
            raise ScoehrError(
                f"The column {name!r} has the type {table[name].type}, "
                f"which cannot be read as the kind {domain.column_type.kind}."
            ) from None
        numbers, labels = column.get_distinct_values()
        model_labels = [
            _normalize_label(label, domain, name in sampled_column_names) for label in column.distinct_labels
        ]
        columns[name] = ParsedColumn.from_values(
            numbers, [*labels[: len(column.distinct_numbers)], *model_labels], column.value_indices
        )
        is_out_of_domain = _find_out_of_domain_values(column.distinct_numbers, model_labels, domain)
        if count := int(is_out_of_domain[column.value_indices].sum()):
            out_of_domain_counts[name] = count
    if out_of_domain_counts:
        log_message(
            f"{sum(out_of_domain_counts.values()):,} cells of {format_name_list(list(out_of_domain_counts))} "
            "are outside the model's domain. "
            "They are kept. The model treats such a category as unobserved, and such a number as the nearest bound."
        )
    return columns


def _find_out_of_domain_values(numbers: np.ndarray, labels: list[Label], domain: ColumnDomain) -> np.ndarray:
    """Return whether each of `numbers`, and then each of `labels`, is outside `domain`."""
    lower, upper = domain.numeric_bounds or (np.inf, -np.inf)
    known_labels = set(domain.labels)
    is_open_set = isinstance(domain.column_type, CodeListType) or domain.has_unlisted_labels
    is_unseen_label = [not (is_open_set or is_missing_label(label) or label in known_labels) for label in labels]
    return np.concatenate([(numbers < lower) | (numbers > upper), is_unseen_label])


def _normalize_label(label: Label, domain: ColumnDomain, is_missing_unobserved: bool) -> Label:
    """Return the model's equivalent of `label`, or `label` itself if there is none."""
    if label is not None and not is_missing_label(label):
        if isinstance(domain.column_type, CodeListType):
            return label
        return next(iter(domain.find_matching_labels(label)), label)
    if is_missing_unobserved:
        return UNKNOWN_LABEL
    return label if label in domain.labels else next(filter(is_missing_label, domain.labels), label)


def _cast_to_compatible_type(
    column: pa.ChunkedArray, column_name: str, codec: TableCodec, is_imputation: bool
) -> pa.ChunkedArray:
    """Cast `column` to a type that represents both its values and the model's, or else to strings.

    An imputation prefers the column's type, and a completion prefers the model's.
    """
    domain = ColumnDomain.from_codec(codec, column_name)
    input_type = column.type
    model_type = codec.output_arrow_schema.field(column_name).type
    if is_imputation:
        domain = replace(domain, labels=domain.non_missing_labels)
    candidate_types = [input_type, model_type] if is_imputation else [model_type, input_type]
    if is_string_dtype(get_value_dtype(input_type)) and (is_imputation or is_string_dtype(get_value_dtype(model_type))):
        candidate_types = candidate_types[:1]
    for dtype in candidate_types:
        # An input column that happens to contain only integers must not round the sampled values.
        would_round = pa.types.is_integer(dtype) and pa.types.is_floating(model_type)
        if pa.types.is_null(dtype) or would_round:
            continue
        with suppress(pa.ArrowException):
            domain.column_type.render_column(domain.representative_values, dtype)
            return column if dtype == input_type else _cast_column(column, dtype)
    return column.cast(pa.string())


def _cast_column(column: pa.ChunkedArray, dtype: pa.DataType) -> pa.ChunkedArray:
    values = column.cast(get_value_dtype(column.type)).cast(get_value_dtype(dtype))
    return values.dictionary_encode().cast(dtype) if pa.types.is_dictionary(dtype) else values


def _remove_unused_values(column: ParsedColumn) -> ParsedColumn:
    """Remove the distinct values that no row has, because the output type may be unable to represent them."""
    used_indices, value_indices = np.unique(column.value_indices, return_inverse=True)
    numbers, labels = column.get_distinct_values()
    return ParsedColumn.from_values(numbers[used_indices], [labels[index] for index in used_indices], value_indices)
