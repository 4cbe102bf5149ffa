"""Format details of a source file, recorded so that the synthetic table can be written in the same format.

`FileMetadata` is stored in the Arrow schema metadata, and therefore in the model. It has no field for free text such as
a title, a sheet name or file notes, and `redact_schema_metadata` removes entries that describe fewer than k patients.
"""

from typing import Literal, Self

import pyarrow as pa
from pydantic import Field

from scoehr.common.frozen_model import FrozenModel

_SCHEMA_METADATA_KEY = b"scoehr"
SPECIAL_MISSING_PATTERN = r"^\.[A-Za-z_]$"
"""Matches the special missing values of Stata and SAS."""

FormatFamily = Literal["text", "excel", "sas", "spss", "stata"]


class CsvDialect(FrozenModel):
    """The formatting conventions of a delimited text file."""

    suffix: str = ".csv"
    delimiter: str = ","
    newline: str = "\n"
    encoding: str = "utf-8"
    byte_order_mark: bool = False
    quoted_header: bool = False


SerializedScalar = tuple[str, str]
"""A Python scalar as the name of its type and its text."""


class PandasTypeMetadata(FrozenModel):
    """The original dtype of a DataFrame column that was converted to a type that can be modeled."""

    kind: Literal["sparse", "period", "interval", "category", "integer", "endpoint"]
    dtype: str = ""
    """The name of the dtype, or of the dtype of the categories."""
    fill_value: SerializedScalar | None = None
    column: str = ""
    """For an endpoint, the name of the column of intervals."""


class ColumnMetadata(FrozenModel):
    """The file's metadata for one column, other than its name and type."""

    label: str | None = None
    format: str | None = None
    """The display format, in the syntax of the program that saved the file."""
    measure: str | None = None
    """The SPSS measurement level: nominal, ordinal or scale."""
    value_labels: list[tuple[float | str, str]] = Field(default_factory=list)
    """The (value, label) pairs of the values that occur in the column."""
    coded: bool = False
    """Whether the column has non-missing values and all of them have a value label."""
    missing: list[tuple[float, float] | tuple[str, str]] = Field(default_factory=list)
    """The ranges of values that SPSS treats as missing."""
    quoted: bool = False
    decimal_comma: bool = False
    mixed: bool = False
    """Whether the column has numbers or dates but is read as text, because it has words or special missing values."""
    pandas_label: list[SerializedScalar] | None = None
    """A DataFrame's column label that is not a string, with one item for each level."""
    pandas_type: PandasTypeMetadata | None = None


class FileMetadata(FrozenModel):
    """The format family, dialect and column metadata of a source file or DataFrame."""

    program: FormatFamily | None = None
    dialect: CsvDialect = CsvDialect()
    variables: dict[str, ColumnMetadata] = Field(default_factory=dict)
    """The metadata of each column, by name. An absent column has the default metadata."""
    pandas_level_names: list[SerializedScalar] | None = None
    """The names of the levels of a DataFrame's column index, if it is not an unnamed index of strings."""

    @classmethod
    def from_arrow_schema(cls, schema: pa.Schema) -> Self:
        """Parse the instance stored in `schema`, or return the default instance if there is none."""
        return cls.model_validate_json((schema.metadata or {}).get(_SCHEMA_METADATA_KEY, b"{}"))

    def get_column_metadata(self, name: str) -> ColumnMetadata:
        """Return the metadata of the column `name`, or the default metadata if it has none."""
        return self.variables.get(name) or ColumnMetadata()

    def build_schema_metadata(self, schema: pa.Schema) -> dict[bytes, bytes]:
        """Return the metadata of `schema` with this instance serialized into it."""
        return {**(schema.metadata or {}), _SCHEMA_METADATA_KEY: self.model_dump_json(exclude_defaults=True).encode()}

    def attach_to_table(self, table: pa.Table) -> pa.Table:
        """Return `table` with this instance in its schema metadata."""
        return table.replace_schema_metadata(self.build_schema_metadata(table.schema))
