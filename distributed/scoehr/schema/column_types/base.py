"""Base classes of the column types."""

from typing import ClassVar, Literal, Self

import pyarrow as pa

from scoehr.common.frozen_model import FrozenModel
from scoehr.common.parsed_column import ParsedColumn
from scoehr.common.seeding import SampleSeed

OutputHead = Literal["choice", "score"]
"""How the model generates a column: as a token sampled by the decoder, or as a diffused Gaussianized value."""


class ColumnType(FrozenModel):
    """An entry of the schema's `columns`. It holds format settings and evidence, never a patient's value."""

    kind: str
    """The tag that selects the column type in a schema file."""
    why: str | None = None
    """The evidence from which the type was inferred. It is null for a type that the user declared."""

    def infer_parameters(self, column: pa.ChunkedArray) -> Self:
        """Return this type with its unset settings inferred from `column`.

        Raises:
            ScoehrError: If the type cannot represent `column`. The caller adds the column name to the message.
        """
        return self


class ModeledType(ColumnType):
    """Base class of the column types whose values the model learns."""

    output_head: ClassVar[OutputHead] = "choice"

    def parse_column(self, column: pa.ChunkedArray) -> ParsedColumn:
        """Convert the Arrow `column` to dictionary-encoded numbers and labels."""
        raise NotImplementedError

    def render_column(self, parsed_column: ParsedColumn, dtype: pa.DataType) -> pa.Array:
        """Convert `parsed_column` to an array of the input's type, `dtype`. This inverts `parse_column`."""
        raise NotImplementedError


class UnmodeledType(ColumnType):
    """Base class of the column types whose values are generated without the model."""

    def generate_values(
        self,
        row_range: range,
        total_row_count: int,
        dtype: pa.DataType,
        seed: SampleSeed | None = None,
        column_name: str = "",
    ) -> pa.Array:
        """Generate the values of one chunk of the output.

        Args:
            row_range: The indices of the chunk's rows in the whole output.
            total_row_count: The number of rows in the whole output.
            dtype: The Arrow type of the input column.
            seed: The sampling seed, which determines the offset of identifiers.
            column_name: The column's name, which gives each identifier column its own offset.
        """
        raise NotImplementedError


def expand_distinct_values(values: pa.Array, parsed_column: ParsedColumn, dtype: pa.DataType) -> pa.Array:
    """Decode a dictionary-encoded column to one value per row.

    Args:
        values: The rendered value of each dictionary entry of `parsed_column`.
        parsed_column: Supplies each row's index into `values`.
        dtype: The type of the result.
    """
    if pa.types.is_null(dtype):
        return pa.nulls(len(parsed_column))
    if not pa.types.is_dictionary(dtype):
        return values.cast(dtype).take(parsed_column.value_indices)
    encoded = values.cast(dtype.value_type).dictionary_encode()
    indices = encoded.indices.cast(dtype.index_type).take(parsed_column.value_indices)
    return pa.DictionaryArray.from_arrays(indices, encoded.dictionary, ordered=dtype.ordered)
