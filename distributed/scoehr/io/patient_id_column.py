"""The auxiliary column that preserves each row's patient ID when a real table is filtered, split or sharded."""

import numpy as np
import pandas as pd
import pyarrow as pa

from scoehr.io.dataframes import convert_frame_to_arrow

PATIENT_ID_COLUMN = "__scoehr_person__"
UNNAMED_INDEX_PREFIX = "index level"
_LINKAGE_METADATA_KEY = b"linked_by"


def attach_patient_ids(table: pa.Table, patient_ids: np.ndarray, linkage_description: str) -> pa.Table:
    """Return `table` with the column `PATIENT_ID_COLUMN` added or replaced.

    Args:
        table: The real table.
        patient_ids: The integer patient ID of each row, shape (row_count,).
        linkage_description: The evidence by which rows were linked, for notes. Empty if no rows were linked.
    """
    if PATIENT_ID_COLUMN in table.column_names:
        table = table.drop_columns(PATIENT_ID_COLUMN)
    return table.append_column(
        pa.field(PATIENT_ID_COLUMN, pa.int64(), metadata={_LINKAGE_METADATA_KEY: linkage_description}), [patient_ids]
    )


def get_linkage_description(table: pa.Table) -> str:
    """Return the linkage description that `attach_patient_ids` stored in `table`, or the empty string."""
    if PATIENT_ID_COLUMN not in table.column_names:
        return ""
    return (table.field(PATIENT_ID_COLUMN).metadata or {}).get(_LINKAGE_METADATA_KEY, b"").decode()


def get_data_columns(table: pa.Table) -> list[str]:
    """Return the column names of `table`, excluding `PATIENT_ID_COLUMN`."""
    return [name for name in table.column_names if name != PATIENT_ID_COLUMN]


def describe_patient_count(table: pa.Table) -> str:
    """Describe the patient count and the linkage method of `table`, which must have `PATIENT_ID_COLUMN`."""
    patient_count = len(table[PATIENT_ID_COLUMN].unique())
    if linkage_description := get_linkage_description(table):
        return f"{patient_count:,} patients by {linkage_description}"
    return "nothing links its rows, so each counts as a patient"


def attach_dataframe_index(table: pa.Table, data: object) -> tuple[pa.Table, list[str]]:
    """Append the index levels of `data` to `table`, if `data` is a DataFrame whose index is not a `RangeIndex`.

    Returns:
        The table, and the names of the appended columns.
    """
    if not isinstance(data, pd.DataFrame) or isinstance(data.index, pd.RangeIndex):
        return table, []
    names = []
    for level, label in enumerate(data.index.names):
        values = data.index.get_level_values(level)
        if values.dtype == object:
            values = values.astype("str")
        name = f"{UNNAMED_INDEX_PREFIX} {level}" if label is None else str(label)
        if name not in table.column_names:
            table = table.append_column(name, convert_frame_to_arrow(pd.DataFrame({name: values})).column(0))
            names.append(name)
    return table, names
