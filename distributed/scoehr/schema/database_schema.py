"""The schema of a database: each table's schema, its keys and its structure in time. Users edit it as YAML."""

import os
from collections.abc import Collection, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, Literal

from scoehr.common.errors import ScoehrError, translate_validation_errors
from scoehr.common.frozen_model import FrozenModel
from scoehr.common.storage import PathOrUri, read_bytes
from scoehr.schema.table_schema import FORMAT_VERSION, Schema

type KeyRole = Literal["parent", "ancestor", "second_parent", "reference"]
type TimeKind = Literal["date", "offset", "elapsed"]


class TimeSpec(FrozenModel):
    """The time of a child table's rows. Omitted fields are inferred."""

    column: str
    """The column that holds the time."""
    kind: TimeKind | None = None
    """`date`, `offset` for a number in any unit, or `elapsed` for `HH:MM` or `HH:MM:SS` text with any hour."""
    start: str | Literal[False] | None = None
    """The column of the parent table that the time does not precede, or false if there is none."""
    end: str | Literal[False] | None = None
    """The column of the parent table that the time does not exceed, or false if there is none."""


class LongFormat(FrozenModel):
    """The layout of a long table, in which each row is one measurement of one item."""

    item: str
    """The column that names what was measured."""
    values: list[str]
    """The columns whose distribution depends on the item: first the value, then others such as a flag or a text."""
    attributes: list[str] = []  # noqa: RUF012 (pydantic copies defaults)
    """The columns that the item determines, such as its unit or label."""


class EmbeddedKey(FrozenModel):
    """Cells of a column that repeat a key. They are set to null before anything is learned."""

    column: str
    """The column that contains the key."""
    table: str
    """The table that the key identifies: the row's own table, or an ancestor."""
    key: str
    """The key column of `table`."""
    when: dict[str, str] = {}  # noqa: RUF012
    """The label, by column name, of the rows that contain the key. Empty if all rows do."""


class TableSchema(Schema):
    """The schema of one table of a database. Omitted fields are inferred."""

    primary_key: str | None = None
    """The column that identifies the table's rows, and to which foreign keys refer."""
    foreign_keys: dict[str, str] = {}  # noqa: RUF012
    """The referenced table, by column name. If stated, no other foreign key of this table is inferred."""
    reference: bool = False
    """Whether the table describes no patient, like a code dictionary, and may be copied to the output."""
    parent_key: str | None = None
    """The foreign key of the owning parent. Inferred as the deepest one that nearly all rows have."""
    one_to_one: bool = False
    """Whether each row of the parent has at most one row in this table."""
    time: TimeSpec | Literal[False] | None = None
    """The time of each row. False declares that there is none."""
    long: LongFormat | Literal[False] | None = None
    """The item and value columns of a long table. False declares that the table is not long."""
    embedded_keys: list[EmbeddedKey] = []  # noqa: RUF012
    """The cells that repeat a key. Detected ones are always added to the stated ones."""
    why: dict[str, str] = {}  # noqa: RUF012
    """The evidence for each inferred key, by column name."""

    def to_single_table_schema(self) -> Schema:
        """Return the fields that a single table's schema has. Unset fields remain unset."""
        return Schema(**{field: getattr(self, field) for field in self.model_fields_set & Schema.model_fields.keys()})


class DatabaseSchema(FrozenModel):
    """The description of a database. It may be partial, but the methods require a complete schema."""

    version: int = FORMAT_VERSION
    """The version of the schema format."""
    root: str | None = None
    """The table from which all tables of patient data descend. Its `patient_key` identifies the person."""
    tables: dict[str, TableSchema] = {}  # noqa: RUF012
    """The schema of each table, by table name."""

    @property
    def topological_order(self) -> list[str]:
        """The names of all tables, each after the tables that it references."""
        return sort_tables({name: table.foreign_keys.values() for name, table in self.tables.items()})

    @property
    def patient_tables(self) -> list[str]:
        """The names of the tables of patient data in topological order. The first is `root`."""
        return [name for name in self.topological_order if not self.tables[name].reference]

    @property
    def reference_tables(self) -> list[str]:
        """The names of the tables that may be copied."""
        return [name for name, table in self.tables.items() if table.reference]

    def get_parent(self, table_name: str) -> str | None:
        """Return the owning parent of `table_name`, or None for the root and for a reference table."""
        table = self.tables[table_name]
        return None if table.parent_key is None else table.foreign_keys[table.parent_key]

    def get_children(self, table_name: str) -> list[str]:
        """Return the tables that `table_name` owns, in topological order."""
        return [name for name in self.patient_tables if self.get_parent(name) == table_name]

    def get_ancestors(self, table_name: str) -> list[str]:
        """Return the chain of owning parents of `table_name`, from its parent to the root."""
        parent = self.get_parent(table_name)
        return [] if parent is None else [parent, *self.get_ancestors(parent)]

    def get_key_role(self, table_name: str, column_name: str) -> KeyRole:
        """Classify the foreign key `column_name` of `table_name`.

        Returns:
            `parent` for the owning parent's key, `ancestor` for a denormalized key of one of that parent's ancestors,
            `reference` for a key of a reference table, and otherwise `second_parent`.
        """
        table = self.tables[table_name]
        target = table.foreign_keys[column_name]
        if column_name == table.parent_key:
            return "parent"
        if self.tables[target].reference:
            return "reference"
        return "ancestor" if target in self.get_ancestors(table_name)[1:] else "second_parent"


type DatabaseSchemaSource = DatabaseSchema | Mapping[str, Any] | PathOrUri | None


def load_database_schema(source: DatabaseSchemaSource) -> DatabaseSchema:
    """Load a schema from `source`: a `DatabaseSchema`, a mapping, a YAML file's path or URI, or None for an empty one.

    Raises:
        ScoehrError: If `source` is not a valid schema, or has a newer format version.
    """
    if isinstance(source, str | os.PathLike):
        schema = DatabaseSchema.from_yaml(read_bytes(source), str(source))
    else:
        with translate_validation_errors("schema"):
            schema = DatabaseSchema.model_validate({} if source is None else source)
    if schema.version > FORMAT_VERSION:
        raise ScoehrError(f"The schema has format version {schema.version}, from a newer ScoEHR. Upgrade to use it.")
    return schema


def sort_tables(parents_by_table: Mapping[str, Collection[str]]) -> list[str]:
    """Return the table names in `parents_by_table`, each after its parents.

    Raises:
        ScoehrError: If the references form a cycle.
    """
    try:
        return list(TopologicalSorter(parents_by_table).static_order())
    except CycleError as error:
        cycle = " -> ".join(map(repr, reversed(error.args[1])))
        raise ScoehrError(
            f"The foreign keys form a cycle: {cycle}. In the schema, state the `foreign_keys` of one of these tables "
            "without the key that closes it."
        ) from None
