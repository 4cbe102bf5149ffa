"""A database whose keys are valid and whose rows are assigned to people."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from scoehr.io.database import TableFormat
from scoehr.io.patient_id_column import PATIENT_ID_COLUMN, attach_patient_ids, get_linkage_description
from scoehr.preprocessing.row_links import KeyIndices, compute_ancestor_indices
from scoehr.schema.database_schema import DatabaseSchema
from scoehr.schema_inference.relations.key_columns import take_indices


@dataclass(frozen=True)
class PreparedDatabase:
    """The result of `prepare_database`."""

    tables: dict[str, pa.Table]
    """The tables of `schema`, in topological order. Those of patient data have `PATIENT_ID_COLUMN`."""
    schema: DatabaseSchema
    key_indices: KeyIndices
    """The resolved foreign keys between the tables of patient data."""
    empty_tables: dict[str, pa.Table]
    """The input tables without rows. They are not in `schema`."""
    formats: dict[str, TableFormat]
    """The file format of each table that was read from a file."""
    notes: list[str]
    """What was ignored, removed or changed, with counts."""

    @property
    def person_count(self) -> int:
        return int(self.get_person_indices(str(self.schema.root)).max(initial=-1)) + 1

    def get_person_indices(self, table_name: str) -> np.ndarray:
        """Return the person of each row of `table_name`, from 0 to `person_count` - 1, shape (row_count,)."""
        return self.tables[table_name][PATIENT_ID_COLUMN].to_numpy()

    def get_parent_indices(self, table_name: str) -> np.ndarray:
        """Return each row's row in the owning parent of the child `table_name`, shape (row_count,).

        It is -1 for a row that is linked to its person only by another key.
        """
        return self.key_indices[table_name][str(self.schema.tables[table_name].parent_key)]

    def get_ancestor_indices(self, table_name: str, ancestor: str) -> np.ndarray:
        """Return the row in `ancestor` of each row of `table_name`, or -1, shape (row_count,)."""
        return compute_ancestor_indices(self.schema, self.key_indices, table_name, ancestor)

    def select_persons(self, persons: np.ndarray) -> Self:
        """Return all rows of `persons`, an index array or a boolean mask, and the reference tables.

        Rows and persons keep their order and are renumbered from 0.
        """
        is_selected = np.zeros(self.person_count, bool)
        is_selected[persons] = True
        new_person_indices = np.cumsum(is_selected) - 1
        tables = dict(self.tables)
        new_row_indices = {}
        key_indices = {}
        for name in self.schema.patient_tables:
            person_indices = self.get_person_indices(name)
            row_mask = is_selected[person_indices]
            table = tables[name].filter(row_mask)
            linkage_description = get_linkage_description(table)
            tables[name] = attach_patient_ids(table, new_person_indices[person_indices[row_mask]], linkage_description)
            new_row_indices[name] = np.cumsum(row_mask) - 1
            foreign_keys = self.schema.tables[name].foreign_keys
            key_indices[name] = {
                column_name: take_indices(new_row_indices[foreign_keys[column_name]], indices[row_mask])
                for column_name, indices in self.key_indices[name].items()
            }
        return replace(self, tables=tables, key_indices=key_indices)
