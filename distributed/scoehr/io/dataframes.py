"""Convert between pandas DataFrames and Arrow tables, preserving dtypes and column labels."""

import json
from collections import Counter
from collections.abc import Hashable, Mapping

import pandas as pd
import pandas.core.arrays.arrow.extension_types  # unless registered, Arrow reads a period as a plain integer
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.common.errors import ScoehrError
from scoehr.io.file_metadata import ColumnMetadata, FileMetadata, PandasTypeMetadata, SerializedScalar
from scoehr.io.pandas_intervals import has_per_row_intervals, join_intervals, split_intervals
from scoehr.io.pandas_types import decode_scalar, decode_series, encode_scalar, encode_series

_SORTABLE_TYPE_EQUIVALENTS = {
    pa.string_view(): pa.large_string(),
    pa.binary_view(): pa.large_binary(),
    pa.float16(): pa.float32(),
}
"""Maps each type that Arrow cannot sort to an equivalent type that it can."""


def convert_frame_to_arrow(frame: pd.DataFrame) -> pa.Table:
    """Convert `frame` to an Arrow table, without its index.

    Each column is named `str(label)`. `convert_arrow_to_frame` restores the labels and dtypes from the metadata.
    """
    labels = frame.columns.tolist()
    names = [str(label) for label in labels]
    require_unique_column_names(names)
    has_plain_labels = frame.columns.names == [None] and all(isinstance(label, str) for label in labels)
    level_names = None if has_plain_labels else list(map(encode_scalar, frame.columns.names))
    frame = frame.set_axis(names, axis="columns")
    metadata_by_column = {}
    for name, label in zip(names, labels, strict=True):
        original_series = frame[name]
        encoded_columns: Mapping[str, tuple[pd.Series, PandasTypeMetadata | None]]
        if has_per_row_intervals(original_series):
            encoded_columns = split_intervals(name, original_series)
        else:
            encoded_columns = {name: encode_series(original_series)}
        for encoded_name, (series, pandas_type) in encoded_columns.items():
            if encoded_name != name:
                require_unique_column_names([*frame.columns, encoded_name])
                frame.insert(frame.columns.get_loc(name), encoded_name, series.array)
            elif series is not original_series:
                frame.isetitem(frame.columns.get_loc(name), series.array)
            if pandas_type or not isinstance(label, str):
                metadata_by_column[encoded_name] = ColumnMetadata(
                    pandas_label=_encode_column_label(label), pandas_type=pandas_type
                )
        if name not in encoded_columns:
            del frame[name]
    try:
        table = sanitize_table(pa.Table.from_pandas(frame, preserve_index=False))
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        # `error.args[0]` contains the cell value; `error.args[-1]` names only the column.
        raise ScoehrError(f"{error.args[-1]}. Cast the column to one type, for example with astype('str').") from None
    file_metadata = FileMetadata(variables=metadata_by_column, pandas_level_names=level_names)
    return file_metadata.attach_to_table(table) if metadata_by_column or level_names else table


def convert_arrow_to_frame(table: pa.Table) -> pd.DataFrame:
    """Convert `table` to a DataFrame, restoring the column labels and dtypes recorded in its metadata."""
    frame = table.to_pandas()
    file_metadata = FileMetadata.from_arrow_schema(table.schema)
    numpy_types = {
        column["field_name"]: column["numpy_type"] for column in (table.schema.pandas_metadata or {}).get("columns", [])
    }
    for column_index, name in enumerate(frame.columns):
        if numpy_types.get(str(name)) == "object":
            frame.isetitem(column_index, frame.iloc[:, column_index].astype(object))
        pandas_type = file_metadata.get_column_metadata(str(name)).pandas_type
        if pandas_type:
            frame.isetitem(column_index, decode_series(frame.iloc[:, column_index], pandas_type))
    frame = join_intervals(frame, file_metadata)
    if file_metadata.pandas_level_names:
        frame.columns = _decode_column_labels(list(frame.columns), file_metadata, file_metadata.pandas_level_names)
    return frame


def _encode_column_label(label: Hashable) -> list[SerializedScalar] | None:
    if isinstance(label, str):
        return None
    return list(map(encode_scalar, label if isinstance(label, tuple) else [label]))


def _decode_column_labels(
    names: list[str], file_metadata: FileMetadata, level_names: list[SerializedScalar]
) -> pd.Index:
    """Rebuild the column index of the source DataFrame for the columns `names`."""
    metadata_by_interval_column = {
        metadata.pandas_type.column: metadata
        for metadata in file_metadata.variables.values()
        if metadata.pandas_type and metadata.pandas_type.column
    }
    labels = []
    for name in names:
        metadata = metadata_by_interval_column.get(name) or file_metadata.get_column_metadata(name)
        labels.append(tuple(map(decode_scalar, metadata.pandas_label or [encode_scalar(name)])))
    decoded_names = list(map(decode_scalar, level_names))
    if len(level_names) == 1:
        flat_labels = [label[0] if len(label) == 1 else label for label in labels]
        return pd.Index(flat_labels, name=decoded_names[0], tupleize_cols=False)
    # An added column, such as the imputation number, has a label on the first level only.
    padded_labels = [label + ("",) * (len(level_names) - len(label)) for label in labels]
    return pd.MultiIndex.from_tuples(padded_labels, names=decoded_names)


def sanitize_table(table: pa.Table) -> pa.Table:
    """Return `table` with normalized column types, and with no metadata other than its pandas dtypes.

    Other metadata is free text and may contain patient data.
    """
    pandas_metadata = table.schema.pandas_metadata
    metadata = None
    if pandas_metadata:
        index_columns = [name for name in pandas_metadata["index_columns"] if isinstance(name, str)]
        column_entries = [
            column | {"metadata": _redact_dtype_metadata(column["metadata"])} for column in pandas_metadata["columns"]
        ]
        retained_metadata = {
            "index_columns": index_columns,
            "column_indexes": pandas_metadata["column_indexes"],
            "columns": column_entries,
        }
        metadata = {"pandas": json.dumps(retained_metadata)}
    table = pa.table(list(map(_normalize_type, table.columns)), names=table.column_names, metadata=metadata)
    return _encode_extension_columns(table)


def _is_pandas_extension(dtype: pa.DataType) -> bool:
    return getattr(dtype, "extension_name", None) in ("pandas.period", "pandas.interval")


def _encode_extension_columns(table: pa.Table) -> pa.Table:
    """Return `table` with its pandas period and interval columns encoded as in `convert_frame_to_arrow`."""
    names = [field.name for field in table.schema if _is_pandas_extension(field.type)]
    metadata_by_column: dict[str, ColumnMetadata] = {}
    for name in names:
        encoded_table = convert_frame_to_arrow(table.select([name]).to_pandas(ignore_metadata=True))
        metadata_by_column |= FileMetadata.from_arrow_schema(encoded_table.schema).variables
        table = _replace_columns(table, [name], encoded_table)
    return FileMetadata(variables=metadata_by_column).attach_to_table(table) if names else table


def decode_extension_columns(table: pa.Table) -> pa.Table:
    """Return `table` with its periods and intervals in pandas's extension types, for writing to Parquet."""
    file_metadata = FileMetadata.from_arrow_schema(table.schema)
    encoded_names_by_column: dict[str, list[str]] = {}
    for name in table.column_names:
        pandas_type = file_metadata.get_column_metadata(name).pandas_type
        if pandas_type and pandas_type.kind in ("period", "interval", "endpoint"):
            encoded_names_by_column.setdefault(pandas_type.column or name, []).append(name)
    for names in encoded_names_by_column.values():
        encoded_table = FileMetadata(variables=file_metadata.variables).attach_to_table(
            table.select(names).replace_schema_metadata()
        )
        frame = convert_arrow_to_frame(encoded_table)
        dtype = frame.dtypes.iloc[0]
        if isinstance(dtype, pd.IntervalDtype) and dtype.subtype.kind == "f":
            # Missing values turn integer endpoints into floats, and every chunk of a file must have one type.
            stored_dtype = pd.api.types.pandas_dtype(file_metadata.get_column_metadata(names[0]).pandas_type.dtype)  # type: ignore[union-attr]
            stored_type = pa.array(pd.array([], stored_dtype)).type
            storage = pa.array(frame.iloc[:, 0]).storage.cast(stored_type.storage_type)
            decoded_table = pa.table({frame.columns[0]: pa.ExtensionArray.from_storage(stored_type, storage)})
        else:
            decoded_table = pa.Table.from_pandas(frame, preserve_index=False)
        table = _replace_columns(table, names, decoded_table)
    return table


def _replace_columns(table: pa.Table, names: list[str], replacement: pa.Table) -> pa.Table:
    """Replace the columns `names` of `table` with those of `replacement`, and remove their pandas dtype entries."""
    first_index = table.column_names.index(names[0])
    table = table.drop_columns(names)
    for offset, field in enumerate(replacement.schema):
        table = table.add_column(first_index + offset, field, replacement.column(offset))
    pandas_metadata = table.schema.pandas_metadata
    if not pandas_metadata:
        return table
    pandas_metadata["columns"] = [column for column in pandas_metadata["columns"] if column["field_name"] not in names]
    return table.replace_schema_metadata(table.schema.metadata | {b"pandas": json.dumps(pandas_metadata).encode()})


def _normalize_type(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `column` in an equivalent type that Arrow's compute functions and pandas both support."""
    dtype = column.type
    if pa.types.is_run_end_encoded(dtype):
        return _normalize_type(pc.run_end_decode(column))
    if pa.types.is_dictionary(dtype):
        index_type = dtype.index_type if pa.types.is_signed_integer(dtype.index_type) else pa.int32()
        return column.cast(
            pa.dictionary(index_type, _SORTABLE_TYPE_EQUIVALENTS.get(dtype.value_type, dtype.value_type), dtype.ordered)
        )
    if isinstance(dtype, pa.BaseExtensionType):  # not every extension type is hashable
        return column
    return column.cast(_SORTABLE_TYPE_EQUIVALENTS[dtype]) if dtype in _SORTABLE_TYPE_EQUIVALENTS else column


def _redact_dtype_metadata(dtype_metadata: dict[str, object] | None) -> dict[str, object] | None:
    """Remove `num_categories`, which includes the categories that disclosure control suppresses."""
    return dtype_metadata and {key: value for key, value in dtype_metadata.items() if key != "num_categories"}


def require_unique_column_names(names: list[str]) -> None:
    """Raise an error if `names` has duplicates. It reports column numbers, since a name may be a patient's value."""
    for name, count in Counter(names).items():
        if count > 1:
            column_numbers = [str(number) for number, other_name in enumerate(names, 1) if other_name == name]
            raise ScoehrError(f"Columns {' and '.join(column_numbers)} have the same name. Is the first row a header?")
